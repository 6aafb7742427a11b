//! Decides who may talk to a server: the token, and the checks that keep web pages out.
//!
//! Any page can make a browser send requests to the loopback, which the `Origin` check stops, and can
//! point its own name at the loopback, which the `Host` check stops.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, AsHeaderName, HeaderMap, HeaderValue};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::Origin;
use crate::policy::network::Host;

pub(crate) const HEALTH_PATH: &str = "/healthz";

/// A secret, kept as a digest: comparing those takes the same time however much matches.
#[derive(Clone, Copy)]
pub(crate) struct Token(Option<blake3::Hash>);

impl Token {
    /// Without a secret, it admits everyone.
    pub fn new(secret: Option<&str>) -> Self {
        Self(secret.map(|secret| blake3::hash(secret.as_bytes())))
    }

    /// Tells one secret from another, without showing either.
    #[cfg(feature = "serve")]
    pub fn digest(&self) -> Option<String> {
        self.0.map(|it| it.to_string())
    }

    pub fn admits(&self, given: Option<&str>) -> bool {
        self.0.is_none() || self.is(given)
    }

    pub fn is(&self, given: Option<&str>) -> bool {
        self.0.zip(given).is_some_and(|(token, given)| blake3::hash(given.trim().as_bytes()) == token)
    }
}

/// On a request to a name such as `3000-NAME.localhost`: the port, and the name after it.
#[derive(Clone)]
pub(crate) struct PortHost(pub u16, pub String);

pub(super) struct Guard {
    pub token: Token,
    /// Whether a [`PortHost`] is admitted. Its requests skip the `Origin` and token checks here.
    pub has_port_hosts: bool,
    pub on_loopback: bool,
    pub public: Option<Origin>,
    pub cors: Vec<Origin>,
}

/// A header that was sent exactly once.
pub(crate) fn text(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    let mut values = headers.get_all(name).iter();
    values.next().filter(|_| values.next().is_none())?.to_str().ok()
}

impl Guard {
    fn admits_host(&self, authority: &str) -> bool {
        Host::parse_authority(authority).is_ok_and(|(host, _)| match &host {
            _ if self.public.as_ref().is_some_and(|public| public.host == host) => true,
            Host::Loopback => true,
            // DNS rebinding needs a name.
            Host::Address(address) => !self.on_loopback || address.is_loopback(),
            Host::Name(name) => {
                self.has_port_hosts
                    && self.public.iter().any(|it| matches!(&it.host, Host::Name(own) if name.is_below(own)))
            }
        })
    }

    fn port_host(&self, authority: &str) -> Option<PortHost> {
        let (label, rest) = authority.split_once('.').filter(|_| self.has_port_hosts)?;
        let (port, name) = label.split_once('-').filter(|_| self.admits_host(rest))?;
        Some(PortHost(port.parse().ok()?, name.to_ascii_lowercase()))
    }

    fn admits_origin(&self, origin: &Origin, authority: &str) -> bool {
        let is_own =
            |scheme| Origin::parse(&format!("{scheme}://{authority}")).is_ok_and(|own| own == *origin);
        let is_own = is_own("http") || is_own("https");
        is_own || self.cors.contains(origin) || self.public.as_ref() == Some(origin)
    }
}

pub(crate) fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = text(headers, header::AUTHORIZATION)?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

fn refusal(status: StatusCode, message: &'static str) -> Response {
    // The body was not read, so the connection cannot be used again.
    (status, [(header::CONNECTION, "close")], message).into_response()
}

pub(super) async fn check(State(guard): State<Arc<Guard>>, mut request: Request, next: Next) -> Response {
    let headers = request.headers();
    let Some(authority) = text(headers, header::HOST).filter(|authority| guard.admits_host(authority)) else {
        return refusal(
            StatusCode::FORBIDDEN,
            "this server does not answer to that Host; --base-url gives it a public name\n",
        );
    };
    if let Some(port_host) = guard.port_host(authority) {
        request.extensions_mut().insert(port_host);
        return next.run(request).await;
    }
    let origin = headers.get(header::ORIGIN).cloned();
    let parsed = text(headers, header::ORIGIN).and_then(|origin| Origin::parse(origin).ok());
    if origin.is_some() && !parsed.is_some_and(|origin| guard.admits_origin(&origin, authority)) {
        return refusal(StatusCode::FORBIDDEN, "that Origin is not admitted; --cors admits one\n");
    }
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        preflight(headers)
    } else if request.uri().path() == HEALTH_PATH || guard.token.admits(bearer(headers)) {
        next.run(request).await
    } else {
        let advice = "send `Authorization: Bearer TOKEN`, with the token from TIDEYARD_TOKEN or the server's first lines\n";
        ([(header::WWW_AUTHENTICATE, "Bearer")], refusal(StatusCode::UNAUTHORIZED, advice)).into_response()
    };
    if let Some(origin) = origin {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        let exposed = "Mcp-Session-Id, MCP-Protocol-Version, WWW-Authenticate, X-Next-Token";
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(exposed));
        headers.append(header::VARY, HeaderValue::from_static("Origin"));
    }
    response
}

/// A CORS preflight request carries no token.
fn preflight(request: &HeaderMap) -> Response {
    let mut headers = HeaderMap::new();
    headers.insert(
        header::ACCESS_CONTROL_ALLOW_METHODS,
        HeaderValue::from_static("GET, POST, PUT, PATCH, DELETE"),
    );
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    if let Some(wanted) = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, wanted.clone());
    }
    (StatusCode::NO_CONTENT, headers).into_response()
}
