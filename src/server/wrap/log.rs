//! Where a server's stderr goes, and what Tideyard has to say about that server.

use std::collections::{HashSet, VecDeque};
use std::fmt::Display;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

use crate::error::printable;
use crate::session::hints::TAIL_BYTES;
use crate::sync::lock;

/// A longer line is logged in pieces.
const MAX_LINE_BYTES: usize = 16 << 10;
const MAX_REMEMBERED: usize = 256;

pub(super) type Sink = Arc<dyn Fn(&str) + Send + Sync>;

pub(super) struct Log {
    sink: Sink,
    name: String,
    said: Mutex<HashSet<String>>,
}

impl Log {
    pub fn new(sink: Sink, name: &str) -> Self {
        Self { sink, name: printable(name), said: Mutex::default() }
    }

    pub fn say(&self, words: impl Display) {
        (self.sink)(&format!("tideyard: {}: {}", self.name, printable(&words.to_string())));
    }

    /// For what every session, or every call, would repeat.
    pub fn warn_once(&self, words: &str) {
        let mut said = lock(&self.said);
        if said.len() == MAX_REMEMBERED {
            said.clear();
        }
        if said.insert(words.into()) {
            drop(said);
            self.say(format!("warning: {words}"));
        }
    }

    /// Logs the server's own words, and shows `each` every line. The brackets keep it from passing them off as ours.
    pub fn quote(&self, bytes: &[u8], mut each: impl FnMut(String)) {
        for line in bytes.trim_ascii_end().chunks(MAX_LINE_BYTES).map(plain) {
            (self.sink)(&format!("[{}] {line}", self.name));
            each(line);
        }
    }

    /// Logs a stream to its end, and shows `each` every line.
    pub async fn follow(&self, stream: impl AsyncRead + Unpin, mut each: impl FnMut(String)) {
        let (mut stream, mut line) = (BufReader::new(stream), Vec::new());
        while let Ok(1..) = (&mut stream).take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line).await {
            self.quote(&std::mem::take(&mut line), &mut each);
        }
    }
}

/// Without colours, and with any other control character spelled out.
fn plain(line: &[u8]) -> String {
    let line = String::from_utf8_lossy(line).replace('\t', "    ");
    let mut pieces = line.split("\x1b[");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece.trim_start_matches(|it: char| it.is_ascii_digit() || it == ';').strip_prefix('m') {
            Some(rest) => text += rest,
            None => text.extend(["\x1b[", piece]),
        }
    }
    printable(&text)
}

/// The last lines of a stream.
#[derive(Default)]
pub(super) struct Tail {
    lines: VecDeque<String>,
    bytes: usize,
}

impl Tail {
    pub fn add(&mut self, line: &str) {
        // An empty line adds no bytes, so any number of them could pile up.
        if line.is_empty() {
            return;
        }
        let line = &line[line.ceil_char_boundary(line.len().saturating_sub(TAIL_BYTES))..];
        self.bytes += line.len();
        self.lines.push_back(line.into());
        while self.bytes > TAIL_BYTES {
            self.bytes -= self.lines.pop_front().map_or(self.bytes, |line| line.len());
        }
    }

    pub fn text(&self) -> String {
        Vec::from(self.lines.clone()).join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_of_colours_alone_do_not_pile_up() {
        let mut tail = Tail::default();
        tail.add("cause");
        (0..2 * TAIL_BYTES).for_each(|_| tail.add(&plain(b"\x1b[0m")));
        assert_eq!(tail.text(), "cause");
    }

    #[test]
    fn colours_go_and_other_escapes_are_spelled_out() {
        assert_eq!(plain(b"\x1b[1;31mred\x1b[0m\x1b[2J\r"), r"red\u{1b}[2J\r");
    }
}
