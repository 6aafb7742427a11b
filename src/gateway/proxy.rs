//! The opening of a connection to the gateway as an HTTP or SOCKS5 proxy.

use std::net::IpAddr;
use std::time::Duration;

use super::http::{Head, MAX_HEAD_BYTES};
use super::stream::End;
use crate::policy::network::{Destination, Host};

const OPENING_TIMEOUT: Duration = Duration::from_secs(10);
const SOCKS: u8 = 5;
const NO_AUTHENTICATION: u8 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    /// The program did not know that it was talking to us.
    Transparent,
    Socks,
    Connect,
    /// An ordinary request with an absolute URL, which is still among the unread bytes.
    Forward,
}

pub(super) struct Opening {
    pub destination: Destination,
    pub dialect: Dialect,
    pub unread: Vec<u8>,
}

impl Opening {
    pub fn transparent(host: Host, port: u16) -> Self {
        Self { destination: Destination { host, port }, dialect: Dialect::Transparent, unread: Vec::new() }
    }
}

impl Dialect {
    pub fn granted(self) -> &'static [u8] {
        match self {
            Self::Transparent | Self::Forward => b"",
            Self::Socks => &[SOCKS, 0, 0, 1, 0, 0, 0, 0, 0, 0],
            Self::Connect => b"HTTP/1.1 200 Connection established\r\n\r\n",
        }
    }

    /// `None` where a reset says it better: a page of ours would pass for the server's answer.
    pub fn refusal(self, by_policy: bool) -> Option<&'static [u8]> {
        match (self, by_policy) {
            (Self::Transparent | Self::Forward, _) => None,
            (Self::Socks, true) => Some(&[SOCKS, 2, 0, 1, 0, 0, 0, 0, 0, 0]),
            (Self::Socks, false) => Some(&[SOCKS, 4, 0, 1, 0, 0, 0, 0, 0, 0]),
            (Self::Connect, true) => {
                Some(b"HTTP/1.1 403 Not allowed by the sandbox\r\nContent-Length: 0\r\n\r\n")
            }
            (Self::Connect, false) => Some(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n"),
        }
    }
}

/// `None` for a client that leaves, stalls, or asks for something other than a connection.
pub(super) async fn read_opening(client: &mut End) -> Option<Opening> {
    tokio::time::timeout(OPENING_TIMEOUT, negotiate(client)).await.ok()?
}

async fn negotiate(client: &mut End) -> Option<Opening> {
    let (mut unread, mut greeted) = (Vec::new(), false);
    loop {
        match next_step(&unread, greeted) {
            Step::NeedMore if unread.len() <= MAX_HEAD_BYTES => {
                unread.extend(client.source.read().await.ok().filter(|bytes| !bytes.is_empty())?);
            }
            Step::NeedMore | Step::Invalid => return None,
            Step::Greeted(used) => {
                client.sink.write(&[SOCKS, NO_AUTHENTICATION]).await.ok()?;
                (unread, greeted) = (unread.split_off(used), true);
            }
            Step::Open(destination, dialect, used) => {
                return Some(Opening { destination, dialect, unread: unread.split_off(used) });
            }
        }
    }
}

/// With the number of bytes that were used.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    NeedMore,
    Invalid,
    Greeted(usize),
    Open(Destination, Dialect, usize),
}

pub(super) fn next_step(unread: &[u8], greeted: bool) -> Step {
    match unread.first() {
        None => Step::NeedMore,
        Some(&SOCKS) if greeted => socks_request(unread),
        Some(&SOCKS) => socks_greeting(unread),
        Some(_) => http_request(unread),
    }
}

fn http_request(bytes: &[u8]) -> Step {
    match Head::parse(bytes) {
        Ok(None) => Step::NeedMore,
        Ok(Some(Head { target: Some(target), is_connect: true, length, .. })) => {
            Step::Open(target, Dialect::Connect, length)
        }
        Ok(Some(Head { target: Some(target), .. })) => Step::Open(target, Dialect::Forward, 0),
        _ => Step::Invalid,
    }
}

fn socks_greeting(bytes: &[u8]) -> Step {
    match bytes.get(1).and_then(|count| bytes.get(2..2 + usize::from(*count))) {
        None => Step::NeedMore,
        Some(methods) if methods.contains(&NO_AUTHENTICATION) => Step::Greeted(2 + methods.len()),
        Some(_) => Step::Invalid,
    }
}

fn socks_request(bytes: &[u8]) -> Step {
    const CONNECT: u8 = 1;
    let (kind, start, length) = match *bytes {
        [_, CONNECT, _, kind @ 1, ..] => (kind, 4, 4),
        [_, CONNECT, _, kind @ 4, ..] => (kind, 4, 16),
        [_, CONNECT, _, kind @ 3, length, ..] => (kind, 5, usize::from(length)),
        [_, _, _, _, _, ..] => return Step::Invalid,
        _ => return Step::NeedMore,
    };
    let Some((address, port)) = bytes.get(start..start + length + 2).and_then(<[u8]>::split_last_chunk)
    else {
        return Step::NeedMore;
    };
    let host = match kind {
        1 => <[u8; 4]>::try_from(address).ok().map(|it| IpAddr::from(it).into()),
        4 => <[u8; 16]>::try_from(address).ok().map(|it| IpAddr::from(it).into()),
        _ => str::from_utf8(address).ok().and_then(|name| Host::parse(name).ok()),
    };
    host.map_or(Step::Invalid, |host| {
        Step::Open(Destination { host, port: u16::from_be_bytes(*port) }, Dialect::Socks, start + length + 2)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socks_request_is_read_only_once_it_is_whole() {
        let request = b"\x05\x01\x00\x03\x06A.test\x01\xbb";
        (1..request.len()).for_each(|cut| assert_eq!(socks_request(&request[..cut]), Step::NeedMore));
        let destination = Destination { host: Host::parse("a.test").unwrap(), port: 443 };
        assert_eq!(socks_request(request), Step::Open(destination, Dialect::Socks, request.len()));
        assert_eq!(socks_request(b"\x05\x01\x00\x03\x08a\0b.test\x01\xbb"), Step::Invalid);
    }
}
