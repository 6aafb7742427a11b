//! Watches what a sandbox sends on an allowed connection for the name of another site.
//!
//! One address often serves many sites, and the SNI or the Host header picks among them. Bytes that
//! could name one are held back until they have been checked; other protocols pass untouched. Nothing
//! here does any I/O.

use super::http::{Body, Form, Head, MAX_HEAD_BYTES};
use super::tls::{self, Hello};
use crate::policy::network::{Destination, Host};

const MAX_METHOD_BYTES: usize = 64;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n";

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Violation {
    Site(Host),
    /// Completes "it sent ...".
    Unclear(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The protocol is not known yet.
    Start,
    /// In a line that may turn out to be an HTTP request's first.
    FirstLine,
    Hello,
    Head,
    Body(u64),
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailer,
    Opaque,
}

/// Whether a site may be asked for.
type Allows<'a> = &'a (dyn Fn(&Host, Option<u16>) -> bool + Sync);

pub(super) struct Inspector<'a> {
    allows: Allows<'a>,
    destination: &'a Destination,
    form: Form,
    state: State,
    /// What follows the current request.
    next: State,
    held: Vec<u8>,
    /// How much of `held` has gone out already.
    sent: usize,
}

impl<'a> Inspector<'a> {
    pub fn new(allows: Allows<'a>, destination: &'a Destination, form: Form) -> Self {
        let state = if form == Form::AsSent { State::Start } else { State::Head };
        Self { allows, destination, form, state, next: State::Head, held: Vec::new(), sent: 0 }
    }

    /// How many of the next bytes need not be looked at. Report those that pass with [`Self::skip`].
    pub fn unchecked(&self) -> u64 {
        match self.state {
            State::Opaque => u64::MAX,
            State::Body(left) | State::Chunk(left) => left,
            _ => 0,
        }
    }

    pub fn skip(&mut self, count: u64) {
        self.state = match self.state {
            State::Body(left) if left <= count => self.next,
            State::Body(left) => State::Body(left - count),
            State::Chunk(left) if left <= count => State::ChunkEnd,
            State::Chunk(left) => State::Chunk(left - count),
            other => other,
        };
    }

    /// Returns the bytes that may go out now.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<Vec<u8>, Violation> {
        let mut held = std::mem::take(&mut self.held);
        held.extend_from_slice(bytes);
        let (mut rest, mut out) = (&held[..], Vec::new());
        while !rest.is_empty()
            && let Some(used) = self.advance(rest, &mut out)?
        {
            rest = &rest[used..];
        }
        if rest.len() > MAX_HEAD_BYTES {
            return Err(Violation::Unclear("a request head or a TLS hello of over 128 KiB"));
        }
        self.held = rest.to_vec();
        Ok(out)
    }

    /// Returns how many bytes were dealt with, or `None` if more must come first.
    fn advance(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> Result<Option<usize>, Violation> {
        let line = memchr::memchr(b'\n', bytes).map(|end| &bytes[..=end]);
        let (used, state) = match self.state {
            State::Opaque | State::Body(_) | State::Chunk(_) => {
                let used = self.unchecked().min(bytes.len() as u64);
                self.skip(used);
                (used as usize, self.state)
            }
            // Servers pass over white space before a request.
            State::Start if bytes[0].is_ascii_whitespace() => {
                (bytes.len() - bytes.trim_ascii_start().len(), State::Start)
            }
            State::Start => match tls::recognise(bytes) {
                None => return Ok(None),
                Some(is_tls) => (0, if is_tls { State::Hello } else { State::FirstLine }),
            },
            State::FirstLine => return self.first_line(bytes, line, out),
            State::Hello => match tls::read_hello(bytes) {
                Hello::Incomplete => return Ok(None),
                Hello::Malformed => return Err(Violation::Unclear("a malformed TLS hello")),
                Hello::Names(names) => (
                    names.iter().try_for_each(|name| self.check_server_name(name)).map(|()| 0)?,
                    State::Opaque,
                ),
            },
            State::Head => return self.head(bytes, out),
            State::ChunkSize | State::ChunkEnd | State::Trailer => {
                let Some(line) = line else { return Ok(None) };
                (line.len(), self.after_chunk_line(line).ok_or(Violation::Unclear("a malformed HTTP chunk"))?)
            }
        };
        self.release(&bytes[..used], out);
        self.state = state;
        Ok(Some(used))
    }

    fn release(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        let already = self.sent.min(bytes.len());
        out.extend_from_slice(&bytes[already..]);
        self.sent -= already;
    }

    /// An unfinished line goes out at once: other protocols may wait for an answer to it, and no HTTP
    /// server acts before the line has ended.
    fn first_line(
        &mut self,
        bytes: &[u8],
        line: Option<&[u8]>,
        out: &mut Vec<u8>,
    ) -> Result<Option<usize>, Violation> {
        let is_token = |byte: &&u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
        let method = bytes.iter().take(MAX_METHOD_BYTES).take_while(is_token).count();
        let could_be_request =
            method > 0 && bytes.get(method).is_none_or(|next| b" \t\x0b\x0c\r".contains(next));
        self.state = match line {
            _ if !could_be_request => State::Opaque,
            // On other ports, a line this long is more likely data than a request.
            None if bytes.len() > MAX_HEAD_BYTES && self.destination.port != 80 => State::Opaque,
            None => {
                out.extend_from_slice(&bytes[self.sent..]);
                self.sent = bytes.len();
                return Ok(None);
            }
            // Its site is named in compressed headers. That is usual for gRPC, but not for the web.
            Some(HTTP2_PREFACE) if self.destination.port == 80 => {
                return Err(Violation::Unclear("HTTP/2 without TLS"));
            }
            Some(HTTP2_PREFACE) => State::Opaque,
            Some(line) if looks_like_request(line) => State::Head,
            Some(_) => State::Opaque,
        };
        Ok(Some(0))
    }

    fn head(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> Result<Option<usize>, Violation> {
        let Some(head) = Head::parse(bytes).map_err(Violation::Unclear)? else { return Ok(None) };
        // An allowed host may be a proxy, and be asked for a tunnel to any allowed port.
        let port = (!head.is_connect).then_some(self.destination.port);
        for site in head.target.iter().map(|target| &target.host).chain(&head.host) {
            self.check(site, port)?;
        }
        match &self.form {
            Form::AsSent => self.release(&bytes[..head.length], out),
            _ if head.is_connect || head.target.as_ref().is_some_and(|target| target != self.destination) => {
                return Err(Violation::Unclear("a request for another server on the same connection"));
            }
            form => out.extend(head.rewritten(form, self.destination)),
        }
        // The server may refuse an upgrade, so what follows one is examined afresh. The host's proxy
        // would send that wherever it says, so there it must still be a request.
        let may_switch = head.upgrades && !matches!(self.form, Form::Absolute { .. });
        self.next = if may_switch { State::Start } else { State::Head };
        if may_switch {
            self.form = Form::AsSent;
        }
        self.state = match head.body {
            Body::Length(0) => self.next,
            Body::Length(length) => State::Body(length),
            Body::Chunked => State::ChunkSize,
        };
        Ok(Some(head.length))
    }

    fn after_chunk_line(&self, line: &[u8]) -> Option<State> {
        let text = line.strip_suffix(b"\r\n").filter(|text| !text.contains(&b'\r'))?;
        match (self.state, httparse::parse_chunk_size(line)) {
            (State::ChunkEnd, _) => text.is_empty().then_some(State::ChunkSize),
            (State::Trailer, _) => Some(if text.is_empty() { self.next } else { State::Trailer }),
            (_, Ok(httparse::Status::Complete((_, size)))) if text.first()?.is_ascii_hexdigit() => {
                Some(if size == 0 { State::Trailer } else { State::Chunk(size) })
            }
            _ => None,
        }
    }

    fn check_server_name(&self, name: &[u8]) -> Result<(), Violation> {
        let site = str::from_utf8(name).ok().and_then(|name| Host::parse(name).ok());
        self.check(
            &site.ok_or(Violation::Unclear("a TLS hello with a malformed name"))?,
            Some(self.destination.port),
        )
    }

    fn check(&self, site: &Host, port: Option<u16>) -> Result<(), Violation> {
        (self.allows)(site, port).then_some(()).ok_or_else(|| Violation::Site(site.clone()))
    }
}

/// Lenient on purpose: whatever a server might take for a request must go to the strict parser.
fn looks_like_request(line: &[u8]) -> bool {
    let line = line.to_ascii_uppercase();
    let mut words =
        line.split(|byte| byte.is_ascii_whitespace() || *byte == 0x0b).filter(|word| !word.is_empty());
    let (method, target) = (words.next(), words.next().unwrap_or_default());
    words.any(|word| word.starts_with(b"HTTP/")) || method == Some(b"GET") && target.starts_with(b"HTTP")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::policy::network::Network;

    const GOOD: &str = "GET / HTTP/1.1\r\nHost: good.test\r\n\r\n";
    const EVIL: &str = "GET / HTTP/1.1\r\nHost: evil.test\r\n\r\n";

    /// What goes out when the stream arrives in pieces, and why it was cut, if it was.
    fn inspect(form: Form, stream: &[u8], piece: usize) -> (Vec<u8>, Option<Violation>) {
        let network = Network { open: false, local: false, rules: vec!["good.test".parse().unwrap()] };
        let destination = Destination { host: Host::parse("good.test").unwrap(), port: 80 };
        let allows = |site: &Host, port| network.decide(site, port).is_some();
        let (mut inspector, mut out) = (Inspector::new(&allows, &destination, form), Vec::new());
        let violation =
            stream.chunks(piece).try_for_each(|bytes| inspector.feed(bytes).map(|passed| out.extend(passed)));
        (out, violation.err())
    }

    fn innocent() -> impl Strategy<Value = String> {
        let post = "POST / HTTP/1.1\r\nhost: GOOD.test:80\r\n";
        let requests = prop::sample::select(vec![
            GOOD.to_owned(),
            format!("\r\n{GOOD}"),
            format!("{post}Content-Length: 3\r\n\r\nGET"),
            format!("{post}Transfer-Encoding: chunked\r\n\r\n2;x\r\n\r\n\r\n0\r\nA: b\r\n\r\n"),
            format!("{post}Upgrade: websocket\r\n\r\n"),
        ]);
        prop::collection::vec(requests, 0..4).prop_map(|requests| requests.concat())
    }

    proptest! {
        #[test]
        fn allowed_requests_pass_unchanged(stream in innocent(), piece in 1usize..200) {
            prop_assert_eq!(inspect(Form::AsSent, stream.as_bytes(), piece), (stream.into_bytes(), None));
        }

        #[test]
        fn another_sites_name_never_goes_out(stream in innocent(), piece in 1usize..200) {
            let (out, violation) = inspect(Form::AsSent, (stream + EVIL).as_bytes(), piece);
            prop_assert_eq!(violation, Some(Violation::Site(Host::parse("evil.test").unwrap())));
            prop_assert!(!String::from_utf8_lossy(&out).contains("evil"));
        }

        #[test]
        fn a_hello_is_held_until_its_name_is_known(record_bytes in 1usize..100, piece in 1usize..200) {
            let good = tls::sample_hello("good.test", record_bytes);
            prop_assert_eq!(inspect(Form::AsSent, &good, piece), (good, None));
            let (out, violation) = inspect(Form::AsSent, &tls::sample_hello("evil.test", record_bytes), piece);
            prop_assert!(out.is_empty() && violation.is_some());
        }

        #[test]
        fn other_protocols_pass_without_waiting(stream in "[ -G\\r\\n\\x00]{0,60}", piece in 1usize..20) {
            prop_assert_eq!(inspect(Form::AsSent, stream.as_bytes(), piece), (stream.into_bytes(), None));
        }
    }

    #[test]
    fn a_request_that_servers_could_read_in_two_ways_is_cut() {
        let post = "POST / HTTP/1.1\r\nHost: good.test\r\n";
        for stream in [
            format!("{post}Content-Length: 40\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n{EVIL}"),
            format!("{post}Content-Length: 40\r\nContent-Length: 0\r\n\r\n{EVIL}"),
            format!("{post}Transfer-Encoding: chunked\r\n\r\n40\n{EVIL}"),
            format!("{post} .evil.test\r\n\r\n"),
            "GET\t/\tHTTP/1.1\r\nHost: evil.test\r\n\r\n".into(),
            "GET http://good.test@evil.test/ HTTP/1.1\r\n\r\n".into(),
            "GET http://evil.test/\r\n".into(),
        ] {
            assert!(
                matches!(inspect(Form::AsSent, stream.as_bytes(), 999), (out, Some(_)) if out.is_empty()),
                "{stream}"
            );
        }
    }

    #[test]
    fn a_request_is_rewritten_for_the_next_hop() {
        let request =
            b"GET http://good.test?q HTTP/1.1\r\nProxy-Connection: x\r\nConnection: keep-alive\r\n\r\n";
        assert_eq!(inspect(Form::Origin, request, 9).0, b"GET /?q HTTP/1.1\r\nConnection: close\r\n\r\n");
        let absolute = inspect(Form::Absolute { authorization: "P: q\r\n".into() }, GOOD.as_bytes(), 9).0;
        assert_eq!(absolute, b"GET http://good.test:80/ HTTP/1.1\r\nHost: good.test\r\nP: q\r\n\r\n");
    }
}
