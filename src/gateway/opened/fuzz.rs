//! What the sandbox and its servers send on an opened connection; see [`crate::fuzz`].

#![allow(clippy::unwrap_used, reason = "a panic is how a target reports a finding")]

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::Request;
use memchr::memmem;
use percent_encoding::percent_decode_str;

use super::response::Envelopes;
use super::scrub::{Needles, Scrubber};
use super::websocket::{Frames, write_frame};
use super::{request, swap};
use crate::fuzz_target::{Target, in_pieces, streams};
use crate::policy::network::{Destination, Host, Network, Secret, Source, Value};

const VALUE: &str = "sk-real/sk-value+123";

pub(crate) const TARGETS: &[Target] = &[
    Target { name: "opened-request", run: opened_request, samples: heads },
    Target {
        name: "scrubber",
        run: scrubber,
        samples: || streams([format!("sk-{VALUE}{VALUE}\ns {}", BASE64_STANDARD.encode(VALUE))]),
    },
    Target { name: "websocket", run: websocket, samples: || streams([frames()]) },
    Target { name: "grpc", run: grpc, samples: || streams([b"\0\0\0\0\x02ab\0\0\0\0\0\x02\0\0\0\x01c"]) },
];

fn secret() -> (Secret, Value) {
    let value = Value::new(VALUE.as_bytes()).unwrap();
    (Secret::new("KEY".into(), Vec::new(), Source::Given(value.clone())), value)
}

fn needles() -> Arc<Needles> {
    let mut needles = Needles::default();
    needles.add_in_every_form(VALUE, "placeholder");
    needles.into()
}

fn heads() -> Vec<Vec<u8>> {
    let placeholder = secret().0.placeholder;
    let login = BASE64_STANDARD.encode(format!("me:{placeholder}"));
    let heads = [
        format!("GET /open/a%2eb/%2e%2e.x?_method=get\nhost:good.test:443\nauthorization:Basic {login}"),
        format!("GET https://good.test/open/...a\nx-key:{placeholder}\ncookie:{placeholder}"),
    ];
    heads.map(Vec::from).into()
}

fn frames() -> Vec<u8> {
    let (start, end) = VALUE.as_bytes().split_at(5);
    let mut out = Vec::new();
    for (first, payload) in [(0x01, start), (0x89, VALUE.as_bytes()), (0x80, end), (0x82, &[7; 130])] {
        write_frame(first, payload, &mut out);
    }
    out
}

/// What passes is for the host that was dialled, and stays within its rule however it is decoded. A value is put
/// in just where one was wanted, and a header that is echoed comes back without it.
fn opened_request(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let mut lines = text.split('\n');
    let Some((method, target)) = lines.next().and_then(|line| line.split_once(' ')) else { return };
    let start = Request::builder().method(method).uri(target);
    let built =
        lines.filter_map(|it| it.split_once(':')).fold(start, |it, (name, value)| it.header(name, value));
    let Ok((mut head, ())) = built.body(()).map(Request::into_parts) else { return };

    let network = Network { requests: vec!["GET good.test/open/**".parse().unwrap()], ..Network::default() };
    let destination = Destination { host: Host::parse("good.test").unwrap(), port: 443 };
    let Ok(authority) = request::judge(&head, &network, &destination) else { return };
    assert_eq!((head.method.as_str(), authority.host()), ("GET", "good.test"));
    let once = percent_decode_str(head.uri.path()).decode_utf8_lossy();
    let twice = percent_decode_str(&once).decode_utf8_lossy();
    let segments = Vec::from_iter(twice.split(['/', '\\', ';']));
    assert!(segments[1] == "open" && !segments.contains(&".."));

    let ((secret, value), before, mut needles) = (secret(), head.headers.clone(), Needles::default());
    needles.add_in_every_form(VALUE, &secret.placeholder);
    let is_wanted = swap::is_wanted(&head, &secret);
    swap::apply(&mut head, &[(&secret, value)], &mut needles).unwrap();
    assert_eq!((head.headers != before, head.headers.get("cookie")), (is_wanted, before.get("cookie")));
    Arc::new(needles).scrub_headers(&mut head.headers);
    assert!(head.headers.values().all(|it| memmem::find(it.as_bytes(), VALUE.as_bytes()).is_none()));
}

/// How a stream is cut changes nothing, and the value never comes out.
fn scrubber(input: &[u8]) {
    let (stream, pieces) = in_pieces(input);
    for keeps_length in [false, true] {
        let whole = Scrubber::new(needles(), keeps_length).push(stream.to_vec().into(), true);
        let mut scrubber = Scrubber::new(needles(), keeps_length);
        let mut cut = Vec::from_iter(pieces.clone().flat_map(|it| scrubber.push(it.to_vec().into(), false)));
        cut.extend(scrubber.push(Default::default(), true));
        assert_eq!(cut, whole);
        assert!(
            memmem::find(&cut, VALUE.as_bytes()).is_none() && (!keeps_length || cut.len() == stream.len())
        );
    }
}

/// How a stream is cut changes nothing, and what comes out is well-formed.
fn websocket(input: &[u8]) {
    let (stream, mut pieces) = in_pieces(input);
    let (whole, mut frames) = (Frames::new(needles()).push(stream), Frames::new(needles()));
    assert_eq!(pieces.try_fold(Vec::new(), |out, piece| Ok([out, frames.push(piece)?].concat())), whole);
    if let Ok(whole) = whole {
        assert_eq!(Frames::new(Arc::default()).push(&whole).as_ref(), Ok(&whole));
    }
}

/// How a stream is cut does not change where its messages end.
fn grpc(input: &[u8]) {
    let (stream, mut pieces) = in_pieces(input);
    let mut envelopes = Envelopes::default();
    let cut = pieces.try_fold(true, |_, piece| envelopes.ends_message(piece));
    assert_eq!(cut.ok(), Envelopes::default().ends_message(stream).ok());
}
