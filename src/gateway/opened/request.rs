//! Judges the head of a request, and takes out of it what must not go on.

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::{Method, Version};
use percent_encoding::percent_decode_str;

use crate::policy::network::{Destination, Host, Network, WEBSOCKET};

/// Frameworks take these for the request's method, and those for its path.
const METHOD_OVERRIDES: [&str; 5] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-method",
    "x-forwarded-method",
];
const PATH_OVERRIDES: [&str; 5] =
    ["x-original-url", "x-original-uri", "x-rewrite-url", "x-forwarded-uri", "x-forwarded-prefix"];
const METHOD_PARAMETERS: [&str; 3] = ["_method", "$httpmethod", "x-http-method-override"];
const HOP_BY_HOP: [&str; 10] = [
    "connection",
    "expect",
    "http2-settings",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// Whether a header that is set after a request was judged could undo that judgement.
#[cfg(feature = "serve")]
pub(crate) fn steers_request(name: &HeaderName) -> bool {
    let lists = [&["host", "content-length"][..], &METHOD_OVERRIDES, &PATH_OVERRIDES, &HOP_BY_HOP];
    lists.concat().contains(&&*name.as_str().replace('_', "-"))
}

/// The items of a header that is a list, in lower case.
pub(super) fn items(headers: &HeaderMap, name: HeaderName) -> Vec<String> {
    let values = headers.get_all(name).into_iter().flat_map(|it| it.as_bytes().split(|byte| *byte == b','));
    let items = values.map(|item| String::from_utf8_lossy(item.trim_ascii()).to_ascii_lowercase());
    items.filter(|item| !item.is_empty()).collect()
}

/// Any other upgrade is dropped, since no rule could bind what follows it.
pub(super) fn is_websocket(head: &Parts) -> bool {
    (&head.method, head.version) == (&Method::GET, Version::HTTP_11)
        && items(&head.headers, header::UPGRADE) == ["websocket"]
}

/// As rules and the audit log know it.
pub(super) fn method(head: &Parts) -> &str {
    if is_websocket(head) { WEBSOCKET } else { head.method.as_str() }
}

/// Returns the authority to send, or why the request is refused.
pub(super) fn judge(head: &Parts, network: &Network, destination: &Destination) -> Result<Authority, String> {
    if head.method == Method::CONNECT {
        return Err("a host with a secret or a request rule cannot be asked for a tunnel".into());
    }
    if ["content_length", "transfer_encoding"].iter().any(|name| head.headers.contains_key(*name)) {
        return Err("its length is unclear".into());
    }
    let authority = agreed_authority(head, destination).ok_or("its Host is not the one that was dialled")?;
    if network.request_rules(&destination.host, Some(destination.port)).next().is_none() {
        return Ok(authority);
    }
    let decide = |method: &str| network.decide_request(destination, method, head.uri.path());
    decide(method(head))?;
    let decide_override = |method: &str| {
        decide(&method.trim().to_ascii_uppercase())
            .map_err(|why| format!("it overrides its method, and {why}"))
    };
    for (name, value) in &head.headers {
        // Servers in the CGI tradition make no difference between `_` and `-`.
        let name = name.as_str().replace('_', "-");
        if METHOD_OVERRIDES.contains(&&*name) {
            decide_override(&String::from_utf8_lossy(value.as_bytes()))?;
        } else if PATH_OVERRIDES.contains(&&*name) {
            return Err(format!("its {name} could lead to a path that --allow-request does not allow"));
        }
    }
    for (name, value) in
        head.uri.query().unwrap_or_default().split(['&', ';']).filter_map(|it| it.split_once('='))
    {
        // PHP reads a dot in a name as an underscore.
        let name = percent_decode_str(name).decode_utf8_lossy().to_ascii_lowercase().replace('.', "_");
        if METHOD_PARAMETERS.contains(&name.trim_matches([' ', '+'])) {
            decide_override(&percent_decode_str(value).decode_utf8_lossy())?;
        }
    }
    Ok(authority)
}

/// The target and each `Host` must name the destination. It is spelled anew, so a server reads what we judged.
fn agreed_authority(head: &Parts, destination: &Destination) -> Option<Authority> {
    let hosts = head.headers.get_all(header::HOST).into_iter().map(|it| it.to_str().unwrap_or_default());
    let mut agreed = None;
    for written in head.uri.authority().map(Authority::as_str).into_iter().chain(hosts) {
        let (host, port) = Host::parse_authority(written).ok()?;
        if host != destination.host || port.is_some_and(|port| port != destination.port) {
            return None;
        }
        agreed = Some(match (host, port) {
            (Host::Loopback, _) => written.to_owned(),
            (host, None) => host.to_string(),
            (_, Some(_)) => destination.to_string(),
        });
    }
    agreed.unwrap_or_else(|| destination.to_string()).parse().ok()
}

/// Of a request or a response.
pub(super) fn remove_hop_by_hop(headers: &mut HeaderMap) {
    for name in items(headers, header::CONNECTION).iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

pub(super) fn prepare_for_next_hop(head: &mut Parts) {
    let upgrades = is_websocket(head);
    let takes_trailers = items(&head.headers, header::TE).iter().any(|it| it == "trailers");
    remove_hop_by_hop(&mut head.headers);
    if takes_trailers {
        head.headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    if upgrades {
        ask_for_websocket(&mut head.headers);
    }
}

pub(super) fn ask_for_websocket(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

/// A value could not be recognised in a part of a response, or under an encoding.
pub(super) fn ask_for_plain_response(headers: &mut HeaderMap) {
    let is_unwanted = |name: &&HeaderName| {
        let name = name.as_str().replace('_', "-");
        ["range", "if-range", "request-range", "x-ms-range", "accept-charset", "sec-websocket-extensions"]
            .contains(&&*name)
            || name.ends_with("accept-encoding")
    };
    for name in Vec::from_iter(headers.keys().filter(is_unwanted).cloned()) {
        headers.remove(name);
    }
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
}
