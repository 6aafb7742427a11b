//! Puts secrets' values in the place of their placeholders, in the head of a request.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use hyper::header::{HeaderName, HeaderValue};
use hyper::http::request::Parts;
use memchr::memmem;

use super::scrub::{Needles, percent_encoded};
use crate::policy::network::{Secret, Value};

/// Servers log, store, reflect or pass on these, so a value in one would turn up elsewhere.
const EXPOSED: [&str; 16] = [
    "baggage",
    "cookie",
    "destination",
    "forwarded",
    "from",
    "host",
    "idempotency-key",
    "link",
    "origin",
    "referer",
    "slug",
    "traceparent",
    "tracestate",
    "user-agent",
    "via",
    "x-real-ip",
];
const EXPOSED_PREFIXES: [&str; 7] =
    ["accept", "access-control-", "content-", "if-", "x-b3-", "x-forwarded-", "x-original-"];
const EXPOSED_PARTS: [&str; 5] = ["-meta-", "correlation-id", "request-id", "trace-id", "user-agent"];

pub(super) type Swap<'a> = (&'a Secret, Value);

fn is_exposed(name: &HeaderName) -> bool {
    let name = name.as_str().replace('_', "-");
    EXPOSED.contains(&&*name)
        || EXPOSED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || EXPOSED_PARTS.iter().any(|part| name.contains(part))
}

/// The token of Basic authentication, and the `USER:PASSWORD` in it.
fn basic(value: &HeaderValue) -> Option<(&str, Vec<u8>)> {
    let (_, token) = value.to_str().ok()?.split_once(' ').filter(|it| it.0.eq_ignore_ascii_case("basic"))?;
    Some((token.trim(), BASE64_STANDARD_NO_PAD.decode(token.trim().trim_end_matches('=')).ok()?))
}

/// Whether the placeholder is anywhere that [`apply`] would replace it.
pub(super) fn is_wanted(head: &Parts, secret: &Secret) -> bool {
    let holds = |bytes: &[u8]| memmem::find(bytes, secret.placeholder.as_bytes()).is_some();
    let in_header =
        |value: &HeaderValue| holds(value.as_bytes()) || basic(value).is_some_and(|it| holds(&it.1));
    head.headers.iter().any(|(name, value)| in_header(value) && !is_exposed(name))
        || (secret.in_query && head.uri.query().is_some_and(|query| holds(query.as_bytes())))
}

/// Each token of Basic authentication that it makes is added to `needles`.
pub(super) fn apply(head: &mut Parts, swaps: &[Swap<'_>], needles: &mut Needles) -> hyper::http::Result<()> {
    for (_, value) in head.headers.iter_mut().filter(|(name, _)| !is_exposed(name)) {
        let in_basic = basic(value).and_then(|(old, login)| {
            let new = BASE64_STANDARD.encode(swapped_login(&login, swaps)?);
            needles.add(new.as_bytes(), old.as_bytes());
            Some(format!("Basic {new}").into_bytes())
        });
        if let Some(bytes) = in_basic.or_else(|| swapped(value.as_bytes(), swaps)) {
            *value = HeaderValue::from_bytes(&bytes)?;
            // Kept out of HPACK's table, where the sandbox's own headers could probe for it.
            value.set_sensitive(true);
        }
    }
    for (secret, value) in swaps.iter().filter(|(secret, _)| secret.in_query) {
        if let Some(query) = head.uri.query() {
            let query = query.replace(&secret.placeholder, &percent_encoded(&value.text));
            head.uri = format!("{}?{query}", head.uri.path()).parse()?;
        }
    }
    Ok(())
}

fn swapped_login(login: &[u8], swaps: &[Swap<'_>]) -> Option<Vec<u8>> {
    let password = login.splitn(2, |byte| *byte == b':').nth(1);
    let whole = swaps.iter().find_map(|(secret, value)| {
        let user = value.user.as_ref().filter(|_| password == Some(secret.placeholder.as_bytes()))?;
        Some(format!("{user}:{}", value.text).into_bytes())
    });
    whole.or_else(|| swapped(login, swaps))
}

/// `None` if there is nothing to replace.
fn swapped(mut rest: &[u8], swaps: &[Swap<'_>]) -> Option<Vec<u8>> {
    let first = |bytes: &[u8]| {
        let places =
            swaps.iter().filter_map(|it| Some((memmem::find(bytes, it.0.placeholder.as_bytes())?, it)));
        places.min_by_key(|(at, _)| *at)
    };
    first(rest)?;
    let mut out = Vec::new();
    // A header of nothing but placeholders must not grow without bound.
    for _ in 0..4 * swaps.len() {
        let Some((at, (secret, value))) = first(rest) else { break };
        out.extend([&rest[..at], value.text.as_bytes()].concat());
        rest = &rest[at + secret.placeholder.len()..];
    }
    Some([&out, rest].concat())
}
