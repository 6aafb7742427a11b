//! Finds secrets' values in what a server sends, and puts their placeholders back. Nothing here does any I/O.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use hyper::body::Bytes;
use hyper::header::{HeaderMap, HeaderValue};
use memchr::memmem::{self, Finder};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// A shorter encoded form would turn up by chance.
const MIN_ENCODED_BYTES: usize = 8;
/// The end of a chunk is held back if it starts as a needle does, judged by this many bytes. If all were compared,
/// a sandbox that has its guesses echoed could learn a value byte by byte, from what is held back.
const COMPARED_BYTES: usize = 2;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(super) fn percent_encoded(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// What keys are usually made of.
fn is_token_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-._~+/=%\\".contains(byte)
}

/// Cut, or filled up, to this length.
fn fitted(bytes: &[u8], length: usize) -> Vec<u8> {
    bytes.iter().copied().chain(std::iter::repeat(b'0')).take(length).collect()
}

/// The forms in which servers commonly quote a text, always in the same order. For most keys several are alike,
/// and [`Needles::add`] keeps one of those.
fn encoded_forms(text: &[u8]) -> Vec<Vec<u8>> {
    let string = String::from_utf8_lossy(text);
    let json = string.replace('\\', r"\\").replace('"', "\\\"");
    let escaped = |signs: &str, escape: fn(u32) -> String| {
        signs.chars().fold(json.clone(), |text, sign| text.replace(sign, &escape(sign.into())))
    };
    let go = escaped("<>&", |code| format!(r"\u{code:04x}"));
    let gson = escaped("<>&'=", |code| format!(r"\u{code:04x}"));
    let dotnet = escaped("<>&'+", |code| format!(r"\u{code:04X}"));
    let url = percent_encoded(&string);
    let python = url.replace("%2F", "/");
    let quoted = [url, python, go, gson, dotnet, json.replace('/', r"\/"), json].map(String::into_bytes);
    // Without its last byte, this is found in either byte order.
    let mut utf16 = Vec::from_iter(string.encode_utf16().flat_map(u16::to_le_bytes));
    utf16.pop();
    // Within a longer text, the groups of base64 may start at any of three places.
    let base64 = [0, 1, 2].map(|offset: usize| {
        let encoded = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..offset], text].concat());
        let own = (8 * offset).div_ceil(6)..8 * (offset + text.len()) / 6;
        encoded.as_bytes().get(own).unwrap_or_default().to_vec()
    });
    quoted.into_iter().chain([utf16]).chain(base64).collect()
}

struct Needle {
    finder: Finder<'static>,
    replacement: Vec<u8>,
    is_token: bool,
}

impl Needle {
    fn len(&self) -> usize {
        self.finder.needle().len()
    }

    /// Where an occurrence may begin that goes on after `bytes`. None holds a line's end.
    fn unfinished_from(&self, bytes: &[u8]) -> Option<usize> {
        let may_be_part = |byte: &&u8| if self.is_token { is_token_byte(byte) } else { **byte != b'\n' };
        let tail = bytes.iter().rev().take(self.len() - 1).take_while(may_be_part).count();
        let starts_alike = |at: &usize| {
            bytes[*at..]
                .iter()
                .zip(self.finder.needle())
                .take(COMPARED_BYTES)
                .all(|(one, other)| one == other)
        };
        (bytes.len() - tail..bytes.len()).find(starts_alike)
    }
}

/// What one response must not hold.
#[derive(Default)]
pub(super) struct Needles {
    all: Vec<Arc<Needle>>,
    on_change: Option<Box<dyn Fn() + Send + Sync>>,
}

impl Needles {
    /// `on_change` hears of each part of a response that was changed.
    pub fn reporting(on_change: impl Fn() + Send + Sync + 'static) -> Self {
        Self { all: Vec::new(), on_change: Some(Box::new(on_change)) }
    }

    fn report_change(&self) {
        if let Some(on_change) = &self.on_change {
            on_change();
        }
    }

    fn has(&self, needle: &[u8]) -> bool {
        self.all.iter().any(|known| known.finder.needle() == needle)
    }

    pub fn add_all(&mut self, others: &Self) {
        for needle in &others.all {
            if !self.has(needle.finder.needle()) {
                self.all.push(needle.clone());
            }
        }
    }

    pub fn add(&mut self, needle: &[u8], replacement: &[u8]) {
        if !needle.is_empty() && !self.has(needle) {
            let (finder, is_token) = (Finder::new(needle).into_owned(), needle.iter().all(is_token_byte));
            self.all.push(Needle { finder, replacement: replacement.into(), is_token }.into());
        }
    }

    pub fn add_in_every_form(&mut self, value: &str, placeholder: &str) {
        self.add(value.as_bytes(), placeholder.as_bytes());
        let replacements = encoded_forms(&fitted(placeholder.as_bytes(), value.len()));
        for (needle, replacement) in encoded_forms(value.as_bytes()).iter().zip(replacements) {
            if needle.len() >= MIN_ENCODED_BYTES {
                self.add(needle, &fitted(&replacement, needle.len()));
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn keep_length(&self) -> bool {
        self.all.iter().all(|needle| needle.len() == needle.replacement.len())
    }

    /// A header whose name holds a value is dropped.
    pub fn scrub_headers(self: &Arc<Self>, headers: &mut HeaderMap) {
        let lowered = Vec::from_iter(self.all.iter().map(|it| it.finder.needle().to_ascii_lowercase()));
        let holds = |name: &str| {
            lowered.iter().any(|it| it.len() <= name.len() && memmem::find(name.as_bytes(), it).is_some())
        };
        for name in Vec::from_iter(headers.keys().filter(|name| holds(name.as_str())).cloned()) {
            headers.remove(name);
            self.report_change();
        }
        for value in headers.values_mut() {
            if self.all.iter().any(|needle| needle.finder.find(value.as_bytes()).is_some()) {
                let scrubbed =
                    Scrubber::new(self.clone(), false).push(value.as_bytes().to_vec().into(), true);
                *value = HeaderValue::from_maybe_shared(scrubbed).unwrap_or(HeaderValue::from_static(""));
            }
        }
    }
}

/// Scrubs one stream, however it is cut into chunks.
pub(super) struct Scrubber {
    needles: Arc<Needles>,
    /// The stream may state lengths within itself, so each replacement is fitted to what it replaces.
    keeps_length: bool,
    held: Vec<u8>,
}

impl Scrubber {
    pub fn new(needles: Arc<Needles>, keeps_length: bool) -> Self {
        Self { needles, keeps_length, held: Vec::new() }
    }

    /// Returns what may go on now. After a chunk that `ends` a message, nothing is held back.
    pub fn push(&mut self, chunk: Bytes, ends: bool) -> Bytes {
        let bytes = if self.held.is_empty() { chunk } else { [&self.held[..], &chunk].concat().into() };
        let needles = &self.needles.all;
        let hold_from = |from: usize| {
            let starts = needles.iter().filter(|_| !ends).filter_map(|it| it.unfinished_from(&bytes[from..]));
            starts.min().map_or(bytes.len(), |at| from + at)
        };
        let find = |needle: &Needle, from: usize| needle.finder.find(&bytes[from..]).map(|at| from + at);
        let mut places = Vec::from_iter(needles.iter().map(|needle| find(needle, 0)));
        let (mut out, mut done, mut end) = (Vec::new(), 0, hold_from(0));
        // The first occurrence, and of those at one place the longest.
        while let Some((at, needle)) = (places.iter().zip(needles))
            .filter_map(|(at, needle)| Some((at.filter(|at| *at < end)?, needle)))
            .min_by_key(|(at, needle)| (*at, usize::MAX - needle.len()))
        {
            out.extend_from_slice(&bytes[done..at]);
            let length = if self.keeps_length { needle.len() } else { needle.replacement.len() };
            out.extend(fitted(&needle.replacement, length));
            done = at + needle.len();
            if done > end {
                end = hold_from(done);
            }
            for (place, needle) in places.iter_mut().zip(needles) {
                if place.is_some_and(|at| at < done) {
                    *place = find(needle, done);
                }
            }
        }
        if done > 0 {
            self.needles.report_change();
        }
        self.held = bytes[end..].to_vec();
        if done == 0 { bytes.slice(..end) } else { [&out, &bytes[done..end]].concat().into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrubber() -> Scrubber {
        let mut needles = Needles::default();
        needles.add_in_every_form("sk-real/value-123", "placeholder");
        Scrubber::new(needles.into(), false)
    }

    #[test]
    fn what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one() {
        for guess in ["say sk-real/v", "say sk-wrong/"] {
            assert_eq!(scrubber().push(guess.into(), false), "say ");
        }
    }

    #[test]
    fn a_finished_event_is_never_held_back() {
        for event in ["data: sk-real\n\n", r#"{"task":"sk-"}"#] {
            assert_eq!(scrubber().push(event.into(), false), event);
        }
    }

    #[test]
    fn a_value_is_found_within_base64_at_any_offset() {
        for user in ["", "a", "ab"] {
            let token = BASE64_STANDARD_NO_PAD.encode(format!("{user}:sk-real/value-123 and more"));
            let login = BASE64_STANDARD_NO_PAD.decode(scrubber().push(token.into(), true)).unwrap();
            assert!(String::from_utf8_lossy(&login).contains("laceholder"), "{user}");
        }
    }
}
