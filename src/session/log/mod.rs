//! A process's output: kept within bounds, and handed out as text without splitting a character.

mod budget;
mod buffer;

use std::sync::Mutex;

use crate::sync::lock;
use budget::{Budget, Key};
use buffer::Buffer;

/// How much of its newest output a process keeps, while the budget allows.
const CAPACITY: usize = 8 << 20;
/// The most characters of output in one reply.
pub(crate) const REPLY_CHARACTERS: usize = 60_000;
const MAX_CHARACTER_BYTES: usize = 4;
/// Room for the line that marks a gap.
const MARKER_CHARACTERS: usize = 200;

/// Holds the bytes of every log, since any write may take room from any other log.
static BUDGET: Mutex<Budget> = Mutex::new(Budget::new());

#[derive(Default)]
pub(crate) struct Log {
    /// Absent until something has been written.
    key: Option<Key>,
    end: u64,
    /// No more is expected, so a character that is cut short will stay so.
    pub complete: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Page {
    pub text: String,
    pub next_offset: u64,
    /// Bytes before the text that are no longer kept.
    pub dropped: u64,
}

/// All of the output, or else its head and its tail.
#[derive(Debug, Default)]
pub(crate) struct Clip {
    pub text: String,
    pub omitted: u64,
    /// Where the first text starts that was not returned.
    pub next_offset: u64,
}

impl Drop for Log {
    fn drop(&mut self) {
        self.key.into_iter().for_each(|key| lock(&BUDGET).remove(key));
    }
}

impl Log {
    /// One that holds these bytes, and to which no more will come.
    pub fn of(bytes: &[u8]) -> Self {
        let mut log = Self { key: None, end: 0, complete: true };
        log.push(bytes);
        log
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn push(&mut self, bytes: &[u8]) {
        for bytes in bytes.chunks(1 << 20) {
            self.key = Some(lock(&BUDGET).append(self.key, bytes));
        }
        self.end += bytes.len() as u64;
    }

    fn read<T>(&self, read: impl FnOnce(&Buffer) -> T) -> T {
        let budget = lock(&BUDGET);
        read(self.key.and_then(|key| budget.get(key)).unwrap_or(&Buffer::default()))
    }

    /// All of it, unless some has been dropped.
    pub fn whole(&self) -> Option<Vec<u8>> {
        self.read(|buffer| (buffer.start() == 0).then(|| buffer.bytes(0, usize::MAX)))
    }

    /// Its newest bytes, up to `limit`.
    pub fn tail(&self, limit: usize) -> Vec<u8> {
        self.read(|buffer| buffer.bytes(self.end.saturating_sub(limit as u64), limit))
    }

    /// The end of it, for a progress report.
    pub fn last_line(&self) -> String {
        let tail = self.tail(200);
        let tail = String::from_utf8_lossy(&tail);
        crate::error::printable(tail.trim_end().rsplit(['\n', '\r']).next().unwrap_or_default())
    }

    /// Clips several to fit one reply. Each gets an equal part, and whatever shorter ones do not need.
    pub fn share<const N: usize>(logs: [&Self; N]) -> [Clip; N] {
        let (mut limit, note) = (REPLY_CHARACTERS, |_| "; to see it all, write it to a file".to_owned());
        let mut order: [usize; N] = std::array::from_fn(|index| index);
        order.sort_by_key(|index| logs[*index].end());
        let mut clips = [(); N].map(|()| Clip::default());
        for (rank, index) in order.into_iter().enumerate() {
            clips[index] = logs[index].clip(limit / (N - rank), note);
            limit = limit.saturating_sub(clips[index].text.chars().count());
        }
        clips
    }

    pub fn page(&self, since: u64) -> Page {
        let span = (REPLY_CHARACTERS + 2) * MAX_CHARACTER_BYTES;
        let (from, bytes) = self.read(|buffer| (since.max(buffer.start()), buffer.bytes(since, span)));
        let skipped = if from > since { leading_fragment(&bytes) } else { 0 };
        let (text, used) = decode(&bytes[skipped..], REPLY_CHARACTERS, self.complete);
        let from = from + skipped as u64;
        Page { text, next_offset: from + used as u64, dropped: from - since }
    }

    /// `note` says how to get at the bytes from an offset on.
    pub fn clip(&self, limit: usize, note: impl Fn(u64) -> String) -> Clip {
        self.read(|buffer| self.clip_buffer(buffer, limit, note))
    }

    fn clip_buffer(&self, buffer: &Buffer, limit: usize, note: impl Fn(u64) -> String) -> Clip {
        let span = (limit + 1) * MAX_CHARACTER_BYTES;
        let first = buffer.head(span);
        let (text, used) = decode(&first, limit, self.complete);
        if buffer.start() == 0 && text.chars().count() < limit || used as u64 == self.end() {
            return Clip { text, omitted: 0, next_offset: used as u64 };
        }
        let half = limit.saturating_sub(MARKER_CHARACTERS) / 2;
        let (head, head_end) = decode(&first, half, false);
        let from = buffer.end().saturating_sub(span as u64).max(buffer.start()).max(head_end as u64);
        let last = buffer.bytes(from, span);
        let mut skipped = leading_fragment(&last);
        let surplus =
            decode(&last[skipped..], usize::MAX, self.complete).0.chars().count().saturating_sub(half);
        skipped += decode(&last[skipped..], surplus, self.complete).1;
        let (tail, _) = decode(&last[skipped..], half, self.complete);
        let omitted = from + skipped as u64 - head_end as u64;
        let text = format!("{head}\n[{omitted} bytes omitted{}]\n{tail}", note(head_end as u64));
        Clip { text, omitted, next_offset: head_end as u64 }
    }
}

/// How many bytes at the front are the rest of a character that began earlier.
fn leading_fragment(bytes: &[u8]) -> usize {
    bytes.iter().take(MAX_CHARACTER_BYTES - 1).take_while(|byte| **byte & 0xc0 == 0x80).count()
}

/// Up to `limit` characters, and how many bytes they took. Bad bytes become U+FFFD; a character that
/// is cut short at the end is left for later, unless the bytes are `complete`.
pub(crate) fn decode(bytes: &[u8], mut limit: usize, complete: bool) -> (String, usize) {
    let (mut text, mut used) = (String::new(), 0);
    for chunk in bytes.utf8_chunks() {
        let valid = chunk.valid();
        let end = valid.char_indices().nth(limit).map_or(valid.len(), |(end, _)| end);
        text.push_str(&valid[..end]);
        limit -= valid[..end].chars().count();
        used += end;
        let unfinished = || str::from_utf8(&bytes[used..]).is_err_and(|error| error.error_len().is_none());
        if limit == 0 || chunk.invalid().is_empty() || (!complete && unfinished()) {
            break;
        }
        text.push(char::REPLACEMENT_CHARACTER);
        limit -= 1;
        used += chunk.invalid().len();
    }
    (text, used)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_head_outlives_the_ring_and_the_loss_is_counted() {
        let mut log = Log::default();
        log.push("€".repeat(CAPACITY / 2).as_bytes());
        assert!(log.read(Buffer::size) < CAPACITY + (1 << 20));

        let clip = log.clip(REPLY_CHARACTERS, |_| String::new());
        let shown = clip.text.matches('€').count();
        assert!(clip.text.chars().count() <= REPLY_CHARACTERS && !clip.text.contains('\u{fffd}'));
        assert_eq!(shown as u64 * 3 + clip.omitted, log.end());

        let page = log.page(0);
        assert_eq!(page.text, "€".repeat(REPLY_CHARACTERS));
        assert_eq!(page.dropped + page.text.len() as u64, page.next_offset);
    }

    #[test]
    fn output_of_exactly_the_limit_is_not_clipped() {
        let mut log = Log::default();
        log.push(&[b'x'; 1000]);
        assert_eq!(log.clip(1000, |_| String::new()).omitted, 0);
        assert_eq!(log.clip(999, |_| String::new()).omitted, 202);
    }

    proptest! {
        #[test]
        fn pages_add_up_to_the_whole_however_the_bytes_arrive(
            pieces in prop::collection::vec(prop::collection::vec(prop::sample::select(b"a\xe2\x82\xac\xf0\xff".to_vec()), 0..5), 0..20),
        ) {
            let (mut log, mut text, mut offset) = (Log::default(), String::new(), 0);
            for piece in pieces.iter().map(Some).chain([None]) {
                log.complete = piece.is_none();
                log.push(piece.map_or(&[], Vec::as_slice));
                let page = log.page(offset);
                text += &page.text;
                offset = page.next_offset;
            }
            prop_assert_eq!(text, String::from_utf8_lossy(&pieces.concat()).into_owned());
        }
    }
}
