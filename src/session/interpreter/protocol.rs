//! What the host and the program of a context say to each other.
//!
//! A field is a 32-bit length and that many bytes. A request is a count, and that many fields: names and
//! values by turns. A reply is a run of fields, of which the first names its kind.
//!
//! Replies travel among the cells' own output, in pieces that a pipe writes in one step. Each piece is
//! the marker, a byte of flags, a 16-bit length and the bytes. The marker is random so that no output is
//! taken for a piece by accident. A cell can still forge one, so nothing here is trusted.

use memchr::memmem;

use crate::error::Result;

const MAX_PIECE_BYTES: usize = 4096;
const MAX_REPLY_BYTES: usize = 32 << 20;
const MAX_FIELDS: usize = 256;
const HEADER_BYTES: usize = 3;
const FIRST: u8 = 1;
const LAST: u8 = 2;

/// Starts with a byte that UTF-8 lacks, so that text is never held back as the start of one.
pub(super) fn new_marker() -> Result<Vec<u8>> {
    Ok([&[0xff], crate::host::random_hex(8)?.as_bytes()].concat())
}

pub(super) fn request(pairs: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut bytes = (2 * pairs.len() as u32).to_le_bytes().to_vec();
    for field in pairs.iter().flat_map(|(name, value)| [name.as_bytes(), value]) {
        bytes.extend((field.len() as u32).to_le_bytes());
        bytes.extend(field);
    }
    bytes
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Item {
    Output(Vec<u8>),
    Reply(Vec<Vec<u8>>),
}

/// Takes one stream apart into output and replies.
pub(super) struct Splitter {
    marker: Vec<u8>,
    unread: Vec<u8>,
    /// The reply so far, unless it has grown too long.
    reply: Option<Vec<u8>>,
}

impl Splitter {
    pub fn new(marker: Vec<u8>) -> Self {
        Self { marker, unread: Vec::new(), reply: None }
    }

    pub fn push(&mut self, bytes: &[u8]) -> Vec<Item> {
        let mut all = std::mem::take(&mut self.unread);
        all.extend(bytes);
        let (mut rest, mut items) = (&all[..], Vec::new());
        loop {
            let could_begin = |at: &usize| self.marker.starts_with(&rest[*at..]);
            let tail = || (rest.len().saturating_sub(self.marker.len())..rest.len()).find(could_begin);
            let output;
            (output, rest) =
                rest.split_at(memmem::find(rest, &self.marker).or_else(tail).unwrap_or(rest.len()));
            items.extend((!output.is_empty()).then(|| Item::Output(output.to_vec())));

            let header = rest.get(self.marker.len()..).and_then(<[u8]>::split_first_chunk::<HEADER_BYTES>);
            let Some((&[flags, low, high], body)) = header else { break };
            let length = usize::from(u16::from_le_bytes([low, high])).min(MAX_PIECE_BYTES);
            let Some((piece, after)) = body.split_at_checked(length) else { break };
            items.extend(self.add(flags, piece));
            rest = after;
        }
        self.unread = rest.to_vec();
        items
    }

    /// An interrupt may cut a reply short, and the next one then takes its place.
    fn add(&mut self, flags: u8, piece: &[u8]) -> Option<Item> {
        let so_far = if flags & FIRST == 0 { self.reply.take() } else { Some(Vec::new()) };
        self.reply = so_far.filter(|it| it.len() + piece.len() <= MAX_REPLY_BYTES);
        self.reply.as_mut()?.extend(piece);
        let whole = self.reply.take_if(|_| flags & LAST != 0)?;
        let mut rest = &whole[..];
        let fields = std::iter::from_fn(|| {
            let (length, after) = rest.split_first_chunk()?;
            let field;
            (field, rest) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            Some(field.to_vec())
        });
        Some(Item::Reply(fields.take(MAX_FIELDS).collect()))
    }

    /// What was held back as the possible start of a marker.
    pub fn finish(&mut self) -> Vec<u8> {
        Some(std::mem::take(&mut self.unread)).filter(|it| !it.starts_with(&self.marker)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MARKER: &[u8] = b"\xffmark";

    fn piece(flags: u8, bytes: &[u8]) -> Vec<u8> {
        [MARKER, &[flags], &(bytes.len() as u16).to_le_bytes(), bytes].concat()
    }

    #[test]
    fn a_reply_that_never_ends_takes_bounded_memory_and_the_next_is_read() {
        let mut splitter = Splitter::new(MARKER.into());
        splitter.push(&piece(FIRST, b"x"));
        for _ in 0..=MAX_REPLY_BYTES / 4000 {
            assert_eq!(splitter.push(&piece(0, &[0; 4000])), []);
        }
        assert_eq!((splitter.push(&piece(LAST, b"")), &splitter.reply), (vec![], &None));
        assert_eq!(splitter.push(&piece(FIRST | LAST, b"\x01\0\0\0a")), [Item::Reply(vec![b"a".into()])]);
    }

    proptest! {
        #[test]
        fn output_and_replies_come_apart_wherever_the_stream_is_cut(
            outputs in prop::array::uniform3(prop::collection::vec(prop::sample::select(b"\xffmar".to_vec()), 0..9)),
            step in 1usize..20,
        ) {
            let stream =
                [&outputs[0][..], &piece(FIRST, b"\x04\0\0\0do"), &outputs[1], &piece(LAST, b"ne"), &outputs[2]].concat();
            let (mut splitter, mut output, mut replies) = (Splitter::new(MARKER.into()), Vec::new(), Vec::new());
            for item in stream.chunks(step).flat_map(|chunk| splitter.push(chunk)) {
                match item {
                    Item::Output(bytes) => output.extend(bytes),
                    Item::Reply(fields) => replies.push((output.len(), fields)),
                }
            }
            output.extend(splitter.finish());
            prop_assert_eq!(output, outputs.concat());
            prop_assert_eq!(replies, [(outputs[0].len() + outputs[1].len(), vec![b"done".to_vec()])]);
        }
    }
}
