//! Notices lines that some server could take for the start of an HTTP request.
//!
//! It is lenient on purpose: whatever it notices goes to the strict parser in [`super::http`], which
//! passes it or cuts the connection. It keeps only the start of each word, so a line may be of any length.

/// Enough for a method, a version, or a URL's scheme.
const WORD_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Line {
    Unfinished,
    /// It is no request, and ended after this many of the bytes just scanned.
    Other(usize),
    /// HTTP/0.9's `GET /path`, which has no headers, ended after this many of the bytes just scanned.
    SimpleRequest(usize),
    Request,
}

#[derive(Default)]
pub(super) struct Sniffer {
    word: [u8; WORD_BYTES],
    word_length: usize,
    /// The words of this line that have ended.
    words: usize,
    is_get: bool,
    /// In the first word. Methods have none, and the commands of many other protocols do.
    has_lowercase: bool,
    has_path: bool,
    ends_with_version: bool,
    /// The current word follows a carriage return, which ends a line for some servers.
    follows_return: bool,
    /// A line with a path has been seen since the last blank line, so these lines could be its headers.
    in_headers: bool,
    has_nul: bool,
}

/// Servers that split the line as Latin-1 text take all of these for spaces.
pub(super) fn is_space(byte: u8) -> bool {
    matches!(byte, b'\t'..=b'\r' | 0x1c..=b' ' | 0x85 | 0xa0)
}

impl Sniffer {
    /// Whether a NUL has been seen, which no text protocol has.
    pub fn is_binary(&self) -> bool {
        self.has_nul
    }

    /// Goes on from where the last call stopped, and stops at the end of a line.
    pub fn scan(&mut self, bytes: &[u8]) -> Line {
        for (index, &byte) in bytes.iter().enumerate() {
            if !is_space(byte) {
                self.has_nul |= byte == 0;
                if self.word_length < WORD_BYTES {
                    self.has_lowercase |= self.words == 0 && byte.is_ascii_lowercase();
                    self.word[self.word_length] = byte.to_ascii_lowercase();
                    self.word_length += 1;
                    if self.word_reveals_request() {
                        return Line::Request;
                    }
                }
                continue;
            }
            self.end_word();
            self.follows_return = byte == b'\r';
            if matches!(byte, b'\r' | b'\n') && self.ends_with_version {
                return Line::Request;
            }
            if byte == b'\n' {
                let is_simple = self.words == 2 && self.is_get && !self.has_lowercase && self.has_path;
                let in_headers = self.words > 0 && (self.in_headers || self.has_path);
                *self = Self { in_headers, has_nul: self.has_nul, ..Self::default() };
                return if is_simple { Line::SimpleRequest(index + 1) } else { Line::Other(index + 1) };
            }
        }
        Line::Unfinished
    }

    /// Whether any of these lines could start a request.
    pub fn finds_request(&mut self, mut bytes: &[u8]) -> bool {
        loop {
            match self.scan(bytes) {
                Line::Unfinished => return false,
                Line::Other(used) => bytes = &bytes[used..],
                Line::SimpleRequest(_) | Line::Request => return true,
            }
        }
    }

    /// A server may act on a line that the end of the stream cuts short, so a target that names a site is
    /// noticed before the name.
    fn word_reveals_request(&self) -> bool {
        let word = &self.word[..self.word_length];
        let could_be_header = if self.follows_return {
            self.in_headers || self.has_path
        } else {
            self.in_headers && self.words == 0
        };
        match (self.words, word) {
            (_, b"host:") => could_be_header,
            (1 | 2, b"http/") => true,
            (1, b"http:/" | b"https:/") => self.is_get || !self.has_lowercase,
            (1, [first, .., b':', b'/', b'/']) => self.is_get && !self.has_lowercase && *first != b'/',
            _ => false,
        }
    }

    fn end_word(&mut self) {
        let word = &self.word[..std::mem::take(&mut self.word_length)];
        match (self.words, word) {
            (_, []) => return,
            (0, b"get") => self.is_get = true,
            (1, [b'/' | b'*', ..]) => self.has_path = true,
            _ => {}
        }
        // Some servers take spaces in the target, and find the version at the line's end.
        let is_version = |number: &[u8]| number.iter().all(|it| it.is_ascii_digit() || *it == b'.');
        self.ends_with_version = self.words > 0 && word.strip_prefix(b"http/").is_some_and(is_version);
        self.words += 1;
    }
}
