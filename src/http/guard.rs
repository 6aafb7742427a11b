//! Decides who may talk to a server: the token, and the checks that keep web pages out.
//!
//! Any page can make a browser send requests to the loopback, which the `Origin` check stops, and can
//! point its own name at the loopback, which the `Host` check stops.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::Origin;
use crate::policy::network::Host;

pub(super) const HEALTH_PATH: &str = "/healthz";

pub(super) struct Guard {
    /// Compared as a digest, which takes the same time however much of it matches.
    pub token: Option<blake3::Hash>,
    pub on_loopback: bool,
    pub public: Option<Origin>,
    pub cors: Vec<Origin>,
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    let mut values = headers.get_all(name).iter();
    values.next().filter(|_| values.next().is_none())?.to_str().ok()
}

impl Guard {
    fn admits_host(&self, authority: &str) -> bool {
        Host::parse_authority(authority).is_ok_and(|(host, _)| match &host {
            _ if self.public.as_ref().is_some_and(|public| public.host == host) => true,
            Host::Loopback => true,
            // Only a name can be pointed somewhere else.
            Host::Address(address) => !self.on_loopback || address.is_loopback(),
            Host::Name(_) => false,
        })
    }

    fn admits_origin(&self, origin: &Origin, authority: &str) -> bool {
        let is_own = Origin::parse(&format!("http://{authority}")).is_ok_and(|own| own == *origin);
        is_own || self.cors.contains(origin) || self.public.as_ref() == Some(origin)
    }

    fn admits_token(&self, headers: &HeaderMap) -> bool {
        let given = text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        self.token.is_none_or(|token| {
            given.is_some_and(|(_, given)| blake3::hash(given.trim().as_bytes()) == token)
        })
    }
}

fn refusal(status: StatusCode, message: &'static str) -> Response {
    // The body was not read, so the connection cannot be used again.
    (status, [(header::CONNECTION, "close")], message).into_response()
}

pub(super) async fn check(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let Some(authority) = text(headers, header::HOST).filter(|authority| guard.admits_host(authority)) else {
        return refusal(
            StatusCode::FORBIDDEN,
            "this server does not answer to that Host; --base-url gives it a public name\n",
        );
    };
    let origin = headers.get(header::ORIGIN).cloned();
    let parsed = text(headers, header::ORIGIN).and_then(|origin| Origin::parse(origin).ok());
    if origin.is_some() && !parsed.is_some_and(|origin| guard.admits_origin(&origin, authority)) {
        return refusal(StatusCode::FORBIDDEN, "that Origin is not admitted; --cors admits one\n");
    }
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        preflight(headers)
    } else if request.uri().path() == HEALTH_PATH || guard.admits_token(headers) {
        next.run(request).await
    } else {
        let advice = "send `Authorization: Bearer TOKEN`, with the token from TIDEYARD_TOKEN or the server's first lines\n";
        ([(header::WWW_AUTHENTICATE, "Bearer")], refusal(StatusCode::UNAUTHORIZED, advice)).into_response()
    };
    if let Some(origin) = origin {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        let exposed = "Mcp-Session-Id, MCP-Protocol-Version, WWW-Authenticate";
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(exposed));
        headers.append(header::VARY, HeaderValue::from_static("Origin"));
    }
    response
}

/// A browser asks first, and sends no token with that question.
fn preflight(request: &HeaderMap) -> Response {
    let mut headers = HeaderMap::new();
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST, DELETE"));
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    if let Some(wanted) = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, wanted.clone());
    }
    (StatusCode::NO_CONTENT, headers).into_response()
}
