//! What a sandbox sends to the gateway; see [`crate::fuzz`].

#![allow(clippy::unwrap_used, reason = "a panic is how a target reports a finding")]

use std::net::Ipv4Addr;

use hickory_proto::op::{Message, MessageType};

use super::http::{Form, Head};
use super::http2;
use super::inspect::{Inspector, Violation};
use super::proxy::{self, Step};
use super::tls::{self, Hello};
use crate::fuzz_target::{Target, in_pieces, streams};
use crate::policy::network::{Destination, Host};

pub(crate) const TARGETS: &[Target] = &[
    Target {
        name: "dns",
        run: dns,
        samples: || vec![b"id\x01\0\0\x01\0\0\0\0\0\0\x04good\x04test\0\0\x01\0\x01".into()],
    },
    Target { name: "sni", run: sni, samples: hellos },
    Target { name: "http", run: http, samples: requests },
    Target {
        name: "inspector",
        run: inspector,
        samples: || streams([hellos(), requests(), frames()].concat()),
    },
    Target { name: "proxy", run: proxy, samples: openings },
];

fn hellos() -> Vec<Vec<u8>> {
    [7, 1000].map(|record_bytes| tls::sample_hello("good.test", record_bytes)).into()
}

fn requests() -> Vec<Vec<u8>> {
    let requests = [
        "GET / HTTP/1.1\r\nHost: good.test\r\n\r\nGET / HTTP/1.1\r\nHost: evil.test\r\n\r\n",
        "PUT http://good.test/?a HTTP/1.0\r\nContent-Length: 2\r\nProxy-Connection: x\r\n\r\nab",
        "POST / HTTP/1.1\r\nHost: good.test:80\r\nTransfer-Encoding: chunked\r\n\r\n2;x\r\nab\r\n0\r\nA: b\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: good.test\r\nUpgrade: websocket\r\n\r\n\x01\x02",
        "OPTIONS * HTTP/1.1\r\nHost: good.test\r\n\r\n",
        "CONNECT [::1]:443 HTTP/1.1\r\nHost: 10.0.0.1\r\n\r\n",
    ];
    requests.map(Vec::from).into()
}

fn frames() -> Vec<Vec<u8>> {
    let request = http2::sample_request(&mut loona_hpack::Encoder::new(), &[(":authority", "good.test")]);
    vec![[http2::PREFACE, &request].concat()]
}

fn openings() -> Vec<Vec<u8>> {
    let socks =
        [&b"\x05\x02\x02\0"[..], b"\x05\x01\0\x03\x06a.test\x01\xbb", b"\x05\x01\0\x01\x0a\0\0\x01\0\x50"];
    socks.map(Vec::from).into_iter().chain(requests()).collect()
}

/// What is logged of a host, and dialled, is the host that was judged.
fn check_spelling(host: &Host) {
    assert_eq!(Host::parse(&host.to_string()).as_ref(), Ok(host));
}

fn destination() -> Destination {
    Destination { host: Host::parse("good.test").unwrap(), port: 80 }
}

/// A reply is well-formed, answers its own query, and is never answered in turn.
fn dns(packet: &[u8]) {
    let resolve = |host: &Host, _| {
        check_spelling(host);
        Some(Ipv4Addr::LOCALHOST)
    };
    let Some(reply) = super::dns::answer(packet, resolve) else { return };
    let parsed = Message::from_vec(&reply).unwrap();
    assert_eq!((&reply[..2], parsed.metadata.message_type), (&packet[..2], MessageType::Response));
    assert!(reply.len() <= 2 * packet.len() + 512 && super::dns::answer(&reply, resolve).is_none());
}

/// Later bytes never change a verdict.
fn sni(stream: &[u8]) {
    let whole = tls::read_hello(stream);
    for cut in [stream.len() / 2, stream.len().saturating_sub(1)] {
        let early = tls::read_hello(&stream[..cut]);
        assert!(early == Hello::Incomplete || early == whole);
    }
}

/// A head that is written anew is one head, and names the same site and length.
fn http(bytes: &[u8]) {
    let Ok(Some(head)) = Head::parse(bytes) else { return };
    head.target.iter().map(|target| &target.host).chain(&head.host).for_each(check_spelling);
    if head.is_connect {
        return;
    }
    for form in [Form::Origin, Form::Absolute { authorization: String::new() }] {
        let written = head.rewritten(&form, &destination());
        // A head that was at the limit of headers may have one more now.
        if memchr::memchr_iter(b'\n', &written).count() > 256 {
            continue;
        }
        let again = Head::parse(&written).unwrap().unwrap();
        assert_eq!((again.length, &again.host, again.body), (written.len(), &head.host, head.body));
        assert_eq!(again.target, (form != Form::Origin).then(destination));
    }
}

/// How a stream is cut changes no verdict, and what passes is what was sent.
fn inspector(input: &[u8]) {
    fn inspect<'a>(form: Form, mut pieces: impl Iterator<Item = &'a [u8]>) -> Result<Vec<u8>, Violation> {
        let destination = destination();
        let allows = |site: &Host, _| *site == destination.host;
        let mut inspector = Inspector::new(&allows, &destination, form);
        pieces.try_fold(Vec::new(), |out, piece| Ok([out, inspector.feed(piece)?].concat()))
    }
    let (stream, pieces) = in_pieces(input);
    for form in [Form::AsSent, Form::Origin, Form::Absolute { authorization: String::new() }] {
        let whole = inspect(form.clone(), [stream].into_iter());
        let cut = inspect(form.clone(), pieces.clone());
        assert_eq!(cut.as_ref().err(), whole.as_ref().err());
        let (Ok(cut), Ok(whole)) = (cut, whole) else { continue };
        // An unfinished first line goes out at once, and one that arrives whole waits for its head.
        assert!(cut.strip_prefix(&whole[..]).is_some_and(|early| !early.contains(&b'\n')));
        assert!(form != Form::AsSent || stream.starts_with(&cut));
    }
}

/// No more is used than has come, and later bytes change nothing that was decided.
fn proxy(bytes: &[u8]) {
    for greeted in [false, true] {
        let whole = proxy::next_step(bytes, greeted);
        match &whole {
            Step::Open(destination, _, used) => {
                check_spelling(&destination.host);
                assert!(*used <= bytes.len());
            }
            Step::Greeted(used) => assert!(*used <= bytes.len()),
            Step::NeedMore | Step::Invalid => {}
        }
        let early = proxy::next_step(&bytes[..bytes.len().saturating_sub(1)], greeted);
        assert!(early == Step::NeedMore || early == whole);
    }
}
