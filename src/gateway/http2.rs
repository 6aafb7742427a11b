//! Finds the sites that requests name on an HTTP/2 connection without TLS, as gRPC often uses.
//!
//! Header blocks are held back until they have been decoded. All other frames pass unread.

use loona_hpack::Decoder;

use super::http::{MAX_HEADERS, parse_host};
use crate::policy::network::Host;

pub(super) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEADER_BYTES: usize = 9;
const HEADERS: u8 = 1;
const PUSH_PROMISE: u8 = 5;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
const PRIORITY_BYTES: usize = 5;
/// The most that a client may make us keep for header compression. Servers offer 4 to 64 KiB.
const MAX_TABLE_BYTES: usize = 64 << 10;
const MALFORMED: &str = "malformed HTTP/2 headers";

pub(super) enum Frames {
    /// The frames of one header block: their length, and the sites that they name.
    Headers(usize, Vec<Host>),
    /// The header of any other frame: its length, and that of the payload to come.
    Other(usize, u64),
}

pub(super) struct Reader(Decoder<'static>);

struct Frame {
    length: usize,
    kind: u8,
    flags: u8,
}

fn take_frame_header(bytes: &mut &[u8]) -> Option<Frame> {
    let (&[a, b, c, kind, flags, ..], rest) = bytes.split_first_chunk::<FRAME_HEADER_BYTES>()?;
    *bytes = rest;
    Some(Frame { length: u32::from_be_bytes([0, a, b, c]) as usize, kind, flags })
}

/// The part of a HEADERS frame's payload that belongs to the header block.
fn fragment(flags: u8, mut payload: &[u8]) -> Option<&[u8]> {
    let padding = if flags & PADDED == 0 { 0 } else { usize::from(*payload.split_off_first()?) };
    let start = if flags & PRIORITY == 0 { 0 } else { PRIORITY_BYTES };
    payload.get(start..payload.len().checked_sub(padding)?)
}

impl Reader {
    pub fn new() -> Self {
        let mut decoder = Decoder::new();
        decoder.set_max_allowed_table_size(MAX_TABLE_BYTES);
        Self(decoder)
    }

    /// Reads from the start of a frame. `None` until enough has arrived.
    pub fn read(&mut self, bytes: &[u8]) -> Result<Option<Frames>, &'static str> {
        let (mut rest, mut fragments) = (bytes, Vec::new());
        loop {
            let Some(Frame { length, kind, flags }) = take_frame_header(&mut rest) else { return Ok(None) };
            match (kind, fragments.is_empty()) {
                (HEADERS, true) | (CONTINUATION, false) => {}
                (PUSH_PROMISE | CONTINUATION, _) | (_, false) => return Err(MALFORMED),
                _ => return Ok(Some(Frames::Other(FRAME_HEADER_BYTES, length as u64))),
            }
            let Some(payload) = rest.split_off(..length) else { return Ok(None) };
            fragments.push(if kind == HEADERS {
                fragment(flags, payload).ok_or(MALFORMED)?
            } else {
                payload
            });
            if flags & END_HEADERS != 0 {
                return Ok(Some(Frames::Headers(bytes.len() - rest.len(), self.sites(&fragments.concat())?)));
            }
        }
    }

    fn sites(&mut self, block: &[u8]) -> Result<Vec<Host>, &'static str> {
        let (mut sites, mut count, mut is_sound) = (Vec::new(), 0, true);
        let decoded = self.0.decode_with_cb(block, |name, value| {
            count += 1;
            is_sound = is_sound && count <= MAX_HEADERS && is_unambiguous(&name, &value);
            if is_sound && matches!(&*name, b":authority" | b"host") {
                sites.push(parse_host(&value));
            }
        });
        decoded.ok().filter(|()| is_sound).ok_or(MALFORMED)?;
        sites.into_iter().collect()
    }
}

/// A proxy that translates to HTTP/1 must not find a line break, or a URL with a host, in a field.
fn is_unambiguous(name: &[u8], value: &[u8]) -> bool {
    let plain_name = name.strip_prefix(b":").unwrap_or(name);
    plain_name.iter().all(|it| it.is_ascii_graphic() && !it.is_ascii_uppercase() && *it != b':')
        && memchr::memchr3(b'\0', b'\r', b'\n', value).is_none()
        && match name {
            b":path" => value == b"*" || value.starts_with(b"/"),
            b":method" | b":scheme" => {
                value.iter().all(|it| it.is_ascii_alphanumeric() || b"+-._".contains(it))
            }
            b"transfer-encoding" => false,
            _ => true,
        }
}

#[cfg(any(test, fuzzing))]
pub(super) fn sample_frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
}

/// A request whose header block is padded, has a priority, and goes on in a second frame.
#[cfg(any(test, fuzzing))]
pub(super) fn sample_request(encoder: &mut loona_hpack::Encoder<'_>, fields: &[(&str, &str)]) -> Vec<u8> {
    let block = encoder.encode(fields.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes())));
    let (first, second) = block.split_at(block.len() / 2);
    let padded = [&[2], &[0; PRIORITY_BYTES][..], first, &[0, 0]].concat();
    let frames =
        [(HEADERS, PADDED | PRIORITY, &padded[..]), (CONTINUATION, END_HEADERS, second), (0, 1, b"data")];
    frames.into_iter().flat_map(|(kind, flags, payload)| sample_frame(kind, flags, payload)).collect()
}
