//! Watches what a sandbox sends on an allowed connection for the name of another site.
//!
//! One address often serves many sites, and the SNI or the Host header picks among them. Bytes that
//! could name one are held back until they have been checked; other protocols pass untouched. Nothing
//! here does any I/O.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::http::{Body, Form, Head, MAX_HEAD_BYTES, is_harmless_trailer};
use super::http2::{self, Frames};
use super::sniff::{Line, Sniffer, is_space};
use super::tls::{self, Hello};
use crate::policy::network::{Destination, Host};

/// A first line of text is followed this far, which is well past any server's limit on a request line.
const MAX_FIRST_LINE_BYTES: usize = 16 << 20;
const TOO_LONG: Violation = Violation::Unclear("a request head or a TLS hello of over 128 KiB");

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Violation {
    Site(Host),
    /// Completes "the connection carried ...".
    Unclear(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The protocol is not known yet.
    Start,
    /// In lines of which any may turn out to start an HTTP request.
    Lines,
    Hello,
    Head,
    Body(u64),
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailer,
    Frame,
    Payload(u64),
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
    lines: Lines,
    /// Present in a body that the server might not read.
    body_sniffer: Option<Sniffer>,
    http2: Option<Box<http2::Reader>>,
    other_protocol: Arc<AtomicBool>,
}

/// How far [`State::Lines`] has come.
#[derive(Default)]
struct Lines {
    sniffer: Sniffer,
    bytes: usize,
    is_past_first: bool,
    /// The start of the current line is no longer held.
    is_overlong: bool,
}

/// Whether a server's first bytes show that what the client sends from now on is not read as HTTP/1.
pub(super) fn is_other_protocol(answer: &[u8]) -> bool {
    !b"HTTP/".starts_with(&answer[..answer.len().min(5)]) || answer.starts_with(b"HTTP/1.1 101 ")
}

impl<'a> Inspector<'a> {
    pub fn new(allows: Allows<'a>, destination: &'a Destination, form: Form) -> Self {
        let state = if form == Form::AsSent { State::Start } else { State::Head };
        let (held, sent, lines, body_sniffer, http2, other_protocol) = Default::default();
        Self {
            allows,
            destination,
            form,
            state,
            next: State::Head,
            held,
            sent,
            lines,
            body_sniffer,
            http2,
            other_protocol,
        }
    }

    /// For the relay to set, by [`is_other_protocol`].
    pub fn other_protocol(&self) -> Arc<AtomicBool> {
        self.other_protocol.clone()
    }

    pub fn is_http2(&self) -> bool {
        self.http2.is_some()
    }

    /// How many of the next bytes need not be looked at. Report those that pass with [`Self::skip`].
    pub fn unchecked(&self) -> u64 {
        match self.state {
            State::Opaque => u64::MAX,
            State::Body(left) | State::Chunk(left) | State::Payload(left) if self.body_sniffer.is_none() => {
                left
            }
            _ => 0,
        }
    }

    pub fn skip(&mut self, count: u64) {
        self.state = match self.state {
            State::Body(left) if left <= count => self.next,
            State::Body(left) => State::Body(left - count),
            State::Chunk(left) if left <= count => State::ChunkEnd,
            State::Chunk(left) => State::Chunk(left - count),
            State::Payload(left) if left <= count => State::Frame,
            State::Payload(left) => State::Payload(left - count),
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
            return Err(TOO_LONG);
        }
        self.held = if rest.len() == held.len() { held } else { rest.to_vec() };
        Ok(out)
    }

    /// Returns how many bytes were dealt with, or `None` if more must come first.
    fn advance(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> Result<Option<usize>, Violation> {
        let (used, state) = match self.state {
            State::Opaque => (bytes.len(), State::Opaque),
            State::Body(left) | State::Chunk(left) | State::Payload(left) => {
                let used = left.min(bytes.len() as u64) as usize;
                if self.body_sniffer.as_mut().is_some_and(|sniffer| sniffer.finds_request(&bytes[..used])) {
                    return Err(Violation::Unclear(
                        "an HTTP request in a body that the server might not read",
                    ));
                }
                self.skip(used as u64);
                (used, self.state)
            }
            // Servers pass over white space before a request.
            State::Start if is_space(bytes[0]) => {
                (bytes.iter().take_while(|byte| is_space(**byte)).count(), State::Start)
            }
            State::Start => match tls::recognise(bytes) {
                None => return Ok(None),
                Some(is_tls) => (0, if is_tls { State::Hello } else { State::Lines }),
            },
            State::Lines => return self.sniff(bytes, out),
            State::Frame => match self
                .http2
                .get_or_insert_with(|| http2::Reader::new().into())
                .read(bytes)
                .map_err(Violation::Unclear)?
            {
                None => return Ok(None),
                Some(Frames::Other(used, 0)) => (used, State::Frame),
                Some(Frames::Other(used, payload)) => (used, State::Payload(payload)),
                Some(Frames::Headers(used, sites)) => {
                    sites.iter().try_for_each(|site| self.check(site, Some(self.destination.port)))?;
                    (used, State::Frame)
                }
            },
            State::Hello => match tls::read_hello(bytes) {
                Hello::Incomplete => return Ok(None),
                Hello::Malformed => return Err(Violation::Unclear("a malformed TLS hello")),
                Hello::Names(names) => {
                    names.iter().try_for_each(|name| self.check_server_name(name))?;
                    // To a server that speaks no TLS, it may be the start of a method.
                    (0, State::Lines)
                }
            },
            State::Head if self.form == Form::AsSent && bytes.starts_with(http2::PREFACE) => {
                self.body_sniffer = None;
                (http2::PREFACE.len(), State::Frame)
            }
            State::Head if http2::PREFACE.starts_with(bytes) => return Ok(None),
            State::Head => return self.head(bytes, out),
            State::ChunkSize | State::ChunkEnd | State::Trailer => {
                let Some(line) = memchr::memchr(b'\n', bytes).map(|end| &bytes[..=end]) else {
                    return Ok(None);
                };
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

    /// An unfinished line goes out at once, up to the point where it looks like a request: other protocols
    /// may wait for an answer to it.
    fn sniff(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> Result<Option<usize>, Violation> {
        let lines = &mut self.lines;
        let is_settled = match lines.is_past_first || lines.sniffer.is_binary() {
            true => lines.bytes > MAX_HEAD_BYTES || self.other_protocol.load(Ordering::Relaxed),
            false => lines.bytes > MAX_FIRST_LINE_BYTES,
        };
        if is_settled {
            self.state = State::Opaque;
            return Ok(Some(0));
        }
        let fresh = &bytes[self.sent..];
        let line = lines.sniffer.scan(fresh);
        let used = match line {
            Line::Request if lines.is_overlong => return Err(TOO_LONG),
            Line::Request => {
                self.state = State::Head;
                return Ok(Some(0));
            }
            Line::Unfinished if bytes.len() <= MAX_HEAD_BYTES => {
                out.extend_from_slice(fresh);
                (lines.bytes, self.sent) = (lines.bytes + fresh.len(), bytes.len());
                return Ok(None);
            }
            Line::Unfinished => fresh.len(),
            Line::Other(used) => used,
            // It names no site, but some servers read headers after it all the same.
            Line::SimpleRequest(used) => {
                self.state = State::Head;
                used
            }
        };
        lines.bytes += used;
        lines.is_overlong = line == Line::Unfinished;
        lines.is_past_first |= !lines.is_overlong;
        let used = self.sent + used;
        self.release(&bytes[..used], out);
        Ok(Some(used))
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
            (self.form, self.lines) = (Form::AsSent, Lines::default());
        }
        self.body_sniffer = (!head.expects_body()).then(Sniffer::default);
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
            (State::Trailer, _) if text.is_empty() => Some(self.next),
            // A server that knows no chunks, or no trailers, would read these lines as requests.
            _ if Sniffer::default().finds_request(line) => None,
            (State::Trailer, _) => is_harmless_trailer(line).then_some(State::Trailer),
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::policy::network::Network;

    const GOOD: &str = "GET / HTTP/1.1\r\nHost: good.test\r\n\r\n";
    const EVIL: &str = "GET / HTTP/1.1\r\nHost: evil.test\r\n\r\n";

    /// What goes out when the stream arrives in pieces, and why it was cut, if it was.
    fn inspect(form: Form, stream: &[u8], piece: usize) -> (Vec<u8>, Option<Violation>) {
        let network = Network { rules: vec!["good.test".parse().unwrap()], ..Network::default() };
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
        fn other_protocols_pass_without_waiting(stream in "[ -F\\r\\n\\x00]{0,60}", piece in 1usize..20) {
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
    fn no_spelling_lets_another_sites_name_out() {
        let (host, good) = ("Host: evil.test\r\n\r\n", "Host: good.test\r\n");
        let (length, chunked) =
            (EVIL.len(), format!("POST / HTTP/1.1\r\n{good}Transfer-Encoding: chunked\r\n\r\n"));
        let mut streams = vec![
            format!("GET /\r\n{host}"),
            format!("POST /\r\n{host}"),
            format!("GET /a b c HTTP/1.1\r\n{host}"),
            format!("GET /a b HTTP/1.1 c\r\n{host}"),
            format!("GET / HTTP/1.1\r{host}"),
            format!("GET /\r{host}"),
            format!("GET\x1c/\x1fhttp/1.0\r\n{host}"),
            "GET http://evil.test/ HTTP/1.1".into(),
            "GET other://evil.test/".into(),
            format!("PROXY TCP4 10.0.0.1 10.0.0.2 1 2\r\n{EVIL}"),
            format!("GET / HTTP/1.1\r\n{good}Upgrade: a\r\n\r\n\0\n{EVIL}"),
            format!("GET / HTTP/1.1\r\n{good}Content-Length: {length}\r\n\r\n{EVIL}"),
            format!("CONNECT good.test:80 HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{EVIL}"),
            format!("POST / HTTP/1.1\r\n{good}A: b\nContent-Length: {length}\r\n\r\n{EVIL}"),
            format!(
                "POST / HTTP/1.1\r\n{good}Transfer_Encoding: chunked\r\nContent-Length: {length}\r\n\r\n{EVIL}"
            ),
            format!("{chunked}0\r\n{host}"),
            format!("{chunked}0\r\nA: b\r\n{EVIL}"),
            format!("{chunked}ACE ;/ HTTP/1.1\r\n{host}"),
        ];
        let prefixes =
            ["A".repeat(65), "\0".into(), "\u{feff}".into(), "\x0b ".into(), "(é)".into(), "\r\n \n".into()];
        streams.extend(prefixes.map(|prefix| prefix + EVIL));
        for (stream, piece) in streams.iter().flat_map(|stream| [1, 7, 999].map(|piece| (stream, piece))) {
            let (out, violation) = inspect(Form::AsSent, stream.as_bytes(), piece);
            assert!(!String::from_utf8_lossy(&out).contains("evil"), "{stream:?} in pieces of {piece}");
            assert!(violation.is_some() || !stream.ends_with('\n'), "{stream:?} in pieces of {piece}");
        }
        let after_hello = [tls::sample_hello("good.test", 999), EVIL.into()].concat();
        assert!(inspect(Form::AsSent, &after_hello, 7).1.is_some());
        for stream in ["A".repeat(1 << 20) + EVIL, format!("GET /{} HTTP/1.1\r\n{host}", "a".repeat(1 << 20))]
        {
            assert_eq!(inspect(Form::AsSent, stream.as_bytes(), 60_000).1, Some(TOO_LONG));
        }
    }

    #[test]
    fn protocols_that_resemble_http_pass() {
        for stream in [
            "SSH-2.0-OpenSSH_9.6 Ubuntu\r\n\0\0\x01",
            "get /page\r\nset http://a.test/ 0 0 1\r\nx\r\n",
            "CONNECT\nhost:broker\n\n\0",
            "OPTIONS rtsp://camera.test/ RTSP/1.0\r\nCSeq: 1\r\n\r\n",
            "10.0.0.1 - - [today] \"GET / HTTP/1.1\" 200 5\n",
            "GET /\r\n",
            "GET /_search HTTP/1.1\r\nHost: good.test\r\nContent-Length: 3\r\n\r\n{}\n",
        ] {
            for piece in [1, 999] {
                assert_eq!(
                    inspect(Form::AsSent, stream.as_bytes(), piece),
                    (stream.into(), None),
                    "{stream:?}"
                );
            }
        }
    }

    #[test]
    fn every_request_of_http2_is_checked() {
        let upgrade = "GET / HTTP/1.1\r\nHost: good.test\r\nUpgrade: h2c\r\n\r\n";
        let bad_fields = [
            (":authority", "evil.test"),
            ("host", "evil.test"),
            (":path", "http://evil.test/"),
            ("a", "\nHost: evil.test"),
        ];
        for (start, field) in
            ["", upgrade, GOOD].into_iter().flat_map(|it| bad_fields.map(|field| (it, field)))
        {
            let mut encoder = loona_hpack::Encoder::new();
            let mut request = |field| http2::sample_request(&mut encoder, &[(":method", "GET"), field]);
            let site = (":authority", "good.test:80");
            let good = [start.as_bytes(), http2::PREFACE, &request(site), &request(site)].concat();
            let (out, violation) = inspect(Form::AsSent, &[&good[..], &request(field)].concat(), 1);
            assert!(out == good && violation.is_some(), "{start:?} {field:?}");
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
