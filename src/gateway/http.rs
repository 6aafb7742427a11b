//! Reads the head of an HTTP/1 request: which sites it names, and where it ends.
//!
//! Wherever two servers could disagree about either, the request is refused.

use crate::policy::network::{Destination, Host};

pub(super) const MAX_HEADERS: usize = 256;
/// The longest request head or TLS hello that is examined.
pub(super) const MAX_HEAD_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Body {
    Length(u64),
    Chunked,
}

/// How a request's target is written on its way out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum Form {
    #[default]
    AsSent,
    /// A request to our proxy, for the server itself. The connection serves that one request.
    Origin,
    /// For the host's own proxy, with the header lines that it wants.
    Absolute { authorization: String },
}

#[derive(Debug)]
pub(super) struct Head {
    /// In bytes.
    pub length: usize,
    pub is_connect: bool,
    /// What a `CONNECT` or an absolute URL names.
    pub target: Option<Destination>,
    pub host: Option<Host>,
    pub body: Body,
    /// Another protocol may follow.
    pub upgrades: bool,
    method: String,
    path: String,
    version: u8,
    headers: Vec<(String, Vec<u8>)>,
}

impl Head {
    /// `None` until all of it has arrived.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, &'static str> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(length) = request.parse(bytes).or(Err("a malformed HTTP request"))?
        else {
            return Ok(None);
        };
        let single = |name: &str| {
            let mut values = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
            match (values.next(), values.next()) {
                (first, None) => Ok(first.map(|header| String::from_utf8_lossy(header.value))),
                _ => Err("an HTTP request that repeats its Host or its length"),
            }
        };
        let body = match (single("content-length")?, single("transfer-encoding")?) {
            (None, None) => Some(Body::Length(0)),
            (Some(length), None) => {
                length.parse().ok().filter(|_| !length.starts_with('+')).map(Body::Length)
            }
            (None, Some(coding)) if request.version == Some(1) => {
                coding.eq_ignore_ascii_case("chunked").then_some(Body::Chunked)
            }
            _ => None,
        };
        let (method, written) = (request.method.unwrap_or_default(), request.path.unwrap_or_default());
        let is_connect = method == "CONNECT";
        let (target, path) =
            split_target(written, is_connect).ok_or("an HTTP request with a malformed target")?;
        let host = single("host")?.map(|host| parse_host(host.as_bytes())).transpose()?;
        let body = body.ok_or("an HTTP request of unclear length")?;
        // A proxy takes what follows a CONNECT for the tunnel's first bytes, whatever length is given.
        let is_disputed = is_connect || mixes_line_endings(&bytes[..length]);
        let has_lookalike = request.headers.iter().any(|header| looks_like_framing(header.name));
        if has_lookalike || is_disputed && body != Body::Length(0) {
            return Err("an HTTP request of unclear length");
        }
        Ok(Some(Self {
            length,
            is_connect,
            target,
            host,
            body,
            upgrades: is_connect
                || request.headers.iter().any(|header| header.name.eq_ignore_ascii_case("upgrade")),
            method: method.into(),
            path,
            version: request.version.unwrap_or_default(),
            headers: request.headers.iter().map(|header| (header.name.into(), header.value.into())).collect(),
        }))
    }

    /// Many servers do not read the body of any other request, and then take it for the next one.
    pub fn expects_body(&self) -> bool {
        matches!(&*self.method, "POST" | "PUT" | "PATCH")
    }

    pub fn rewritten(&self, form: &Form, destination: &Destination) -> Vec<u8> {
        let closes = *form == Form::Origin && !self.upgrades;
        let (origin, extra) = match form {
            Form::Absolute { authorization } => (format!("http://{destination}"), authorization.as_str()),
            _ => (String::new(), if closes { "Connection: close\r\n" } else { "" }),
        };
        // A URL names the server as a whole by having no path.
        let path = if self.path == "*" && !origin.is_empty() { "" } else { &self.path };
        let mut head = format!("{} {origin}{path} HTTP/1.{}\r\n", self.method, self.version).into_bytes();
        for (name, value) in &self.headers {
            let lower = name.to_ascii_lowercase();
            if !(lower.starts_with("proxy-") || closes && (lower == "connection" || lower == "keep-alive")) {
                head.extend([name.as_bytes(), b": ", value, b"\r\n"].concat());
            }
        }
        [&head, extra.as_bytes(), b"\r\n"].concat()
    }
}

pub(super) fn parse_host(value: &[u8]) -> Result<Host, &'static str> {
    let parsed = str::from_utf8(value).ok().and_then(|text| Host::parse_authority(text).ok());
    parsed.map(|(host, _)| host).ok_or("an HTTP request with a malformed Host")
}

/// A server that ends lines only at CRLF would see fewer headers than we do.
fn mixes_line_endings(head: &[u8]) -> bool {
    let count = |byte| memchr::memchr_iter(byte, head).count();
    ![0, count(b'\n')].contains(&count(b'\r'))
}

/// Servers in the CGI tradition make no difference between `_` and `-`.
fn looks_like_framing(name: &str) -> bool {
    ["content_length", "transfer_encoding"].iter().any(|it| name.eq_ignore_ascii_case(it))
}

/// Whether a line after a chunked body is a field, and one that no server could route or frame by.
pub(super) fn is_harmless_trailer(line: &[u8]) -> bool {
    let (block, mut field) = ([line, b"\r\n"].concat(), [httparse::EMPTY_HEADER]);
    let Ok(httparse::Status::Complete((_, [field]))) = httparse::parse_headers(&block, &mut field) else {
        return false;
    };
    !["host", "content-length", "transfer-encoding"].iter().any(|it| field.name.eq_ignore_ascii_case(it))
}

/// The destination that a request's target names, if any, and its path.
fn split_target(target: &str, is_connect: bool) -> Option<(Option<Destination>, String)> {
    if is_connect {
        let (host, port) = Host::parse_authority(target).ok()?;
        return Some((Some(Destination { host, port: port? }), String::new()));
    }
    if target.starts_with('/') || target == "*" {
        return Some((None, target.into()));
    }
    let (_, rest) = target.split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("http"))?;
    let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let (host, port) = Host::parse_authority(authority).ok()?;
    let path = if path.starts_with('/') { path.into() } else { format!("/{path}") };
    Some((Some(Destination { host, port: port.unwrap_or(80) }), path))
}
