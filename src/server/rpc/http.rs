//! Messages over HTTP: bodies within the limits, streams of events, and the SSE transport of 2024.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde_json::Value;

use super::framing::{self, MAX_MESSAGE_BYTES};
use crate::host::random_hex;
use crate::sync::lock;

pub(crate) const SESSION_HEADER: &str = "mcp-session-id";

pub(crate) fn json(status: StatusCode, body: impl ToString) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

/// A body that is within the limit, or the refusal of it.
pub(crate) async fn read_body(headers: &HeaderMap, body: Body) -> Result<Vec<u8>, Box<Response>> {
    let declared =
        headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    let mut refused = declared.is_some_and(|length| length > MAX_MESSAGE_BYTES);
    while !refused && let Some(chunk) = chunks.next().await {
        bytes.extend_from_slice(&chunk.map_err(|_| Box::new(StatusCode::BAD_REQUEST.into_response()))?);
        refused = bytes.len() > MAX_MESSAGE_BYTES;
    }
    if !refused {
        return Ok(bytes);
    }
    // Most clients read no answer before they have sent everything, and closing on them would lose ours.
    if !headers.contains_key(header::EXPECT) {
        tokio::spawn(tokio::time::timeout(Duration::from_secs(10), chunks.count()));
    }
    Err(Box::new(json(StatusCode::PAYLOAD_TOO_LARGE, framing::too_long(Value::Null))))
}

fn event(message: String) -> Event {
    Event::default().event("message").data(message)
}

/// The comments that keep it open also show when the client has vanished.
fn respond(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default()).into_response()
}

#[cfg(feature = "wrap")]
pub(crate) fn event_stream(messages: impl Stream<Item = String> + Send + 'static) -> Response {
    respond(messages.map(event))
}

/// The sessions of the SSE transport. Each has an inbox, which is dropped when the client's stream closes.
pub(crate) struct SseSessions<Inbox>(Arc<Mutex<HashMap<String, Inbox>>>);

struct Registration<Inbox>(SseSessions<Inbox>, String);

impl<Inbox> Drop for Registration<Inbox> {
    fn drop(&mut self) {
        lock(&self.0.0).remove(&self.1);
    }
}

impl<Inbox: Clone + Send + 'static> SseSessions<Inbox> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// Answers `GET /sse`. `prefix` is what comes before `/message` in the client's URL.
    pub fn open(
        &self,
        prefix: &str,
        inbox: Inbox,
        messages: impl Stream<Item = String> + Send + 'static,
    ) -> Response {
        let Ok(id) = random_hex(16) else { return StatusCode::INTERNAL_SERVER_ERROR.into_response() };
        let endpoint = Event::default().event("endpoint").data(format!("{prefix}/message?sessionId={id}"));
        lock(&self.0).insert(id.clone(), inbox);
        let registration = Registration(Self(self.0.clone()), id);
        respond(stream::iter([endpoint]).chain(messages.map(move |message| {
            let _lives_as_long_as_the_stream = &registration;
            event(message)
        })))
    }

    /// Answers `POST /message`. `deliver` fails with the reply to a body that cannot be read.
    pub async fn post<Delivery: Future<Output = Result<(), Value>>>(
        &self,
        request: Request,
        deliver: impl FnOnce(Inbox, Vec<u8>) -> Delivery,
    ) -> Response {
        let (parts, body) = request.into_parts();
        let mut pairs = parts.uri.query().unwrap_or_default().split('&');
        let id = pairs.find_map(|pair| pair.strip_prefix("sessionId="));
        let Some(inbox) = id.and_then(|id| lock(&self.0).get(id).cloned()) else {
            let advice = "no such session; open /sse, and post to the endpoint that it names\n";
            return (StatusCode::NOT_FOUND, advice).into_response();
        };
        let body = match read_body(&parts.headers, body).await {
            Ok(body) => body,
            Err(refusal) => return *refusal,
        };
        match deliver(inbox, body).await {
            Ok(()) => StatusCode::ACCEPTED.into_response(),
            Err(reply) => json(StatusCode::BAD_REQUEST, reply),
        }
    }
}
