//! One server's HTTP endpoints, and the reaping of the children that their clients have left.
//!
//! A child ends when its client deletes the session or closes its SSE stream, soon after the client has lost its GET
//! stream and sent nothing since, and after `--idle-timeout` with no request and no open stream.

mod headers;
mod streamable;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::sync::mpsc;

use super::activity::Busy;
use super::failure::Failure;
use super::launcher::Launcher;
use super::message::{Frame, Id, METHOD_NOT_FOUND};
use super::pool::{Pool, PooledChild};
use super::session::{self, Input, Source};
use super::{Message, handshake, queue};
use crate::error::{Error, ErrorCode};
use crate::server::rpc::framing::{INVALID_REQUEST, PARSE_ERROR, error_reply};
use crate::server::rpc::http::{SESSION_HEADER, SseSessions, event_stream, json, read_body};
use crate::sync::lock;
use streamable::Session;

/// After this long a response becomes a stream, whose comments keep proxies from closing it.
const STREAM_AFTER: Duration = Duration::from_secs(10);
const REAPING_INTERVAL: Duration = Duration::from_secs(5);

struct Endpoint {
    launcher: Arc<Launcher>,
    sessions: Mutex<HashMap<String, Arc<Session>>>,
    pool: Pool,
    sse: SseSessions<mpsc::Sender<Input>>,
    parameters: headers::Parameters,
    prefix: String,
}

/// `prefix` is what comes before these paths in a client's URL. Stopping the launcher ends all streams.
pub(crate) fn routes(launcher: Arc<Launcher>, prefix: String, idle_timeout: Duration) -> Router {
    let endpoint = Arc::new(Endpoint {
        pool: Pool::new(launcher.clone(), true),
        launcher,
        sessions: Mutex::default(),
        sse: SseSessions::new(),
        parameters: Default::default(),
        prefix,
    });
    tokio::spawn(endpoint.clone().reap(idle_timeout));
    Router::new()
        .route("/mcp", any(streamable_request))
        .route("/sse", get(open_events))
        .route("/message", post(post_message))
        .with_state(endpoint)
}

/// For a server that could not be prepared. Each request is told why.
pub(crate) fn unavailable(failure: Failure) -> Router {
    let answer = async move |request: Request| {
        let (parts, body) = request.into_parts();
        let frame = read_body(&parts.headers, body).await.ok().and_then(|body| Frame::parse(body).ok());
        match frame.as_ref().and_then(|frame| frame.messages.first()?.request_id()) {
            Some(id) => failed(&failure, id),
            None => refusal(StatusCode::SERVICE_UNAVAILABLE, &failure.error.to_string()),
        }
    };
    Router::new().route("/mcp", any(answer.clone())).route("/sse", any(answer))
}

fn refusal(status: StatusCode, reason: &str) -> Response {
    json(status, error_reply(Value::Null, INVALID_REQUEST, reason))
}

fn failed(failure: &Failure, id: &Id) -> Response {
    // Clients show the error in a body only if the status is 200.
    let is_full = failure.error.code() == ErrorCode::LimitReached;
    json(
        if is_full { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK },
        failure.reply(id).into_string(),
    )
}

/// `busy` lasts as long as the client listens.
fn streamed(first: Option<Message>, rest: queue::Receiver, busy: Option<Busy>) -> Response {
    let rest =
        stream::unfold((rest, busy), async |(mut rest, busy)| Some((rest.recv().await?, (rest, busy))));
    event_stream(stream::iter(first).chain(rest).map(Message::into_string))
}

impl Endpoint {
    async fn reap(self: Arc<Self>, idle_timeout: Duration) {
        let interval = REAPING_INTERVAL.min(idle_timeout / 2);
        while tokio::time::timeout(interval, self.launcher.stopping.cancelled()).await.is_err() {
            lock(&self.sessions).retain(|_, session| !session.is_abandoned(idle_timeout));
            let children = self.pool.children();
            let idle = children.iter().filter(|pooled| pooled.activity.idle_for() >= Some(idle_timeout));
            idle.for_each(|pooled| self.pool.remove(pooled));
        }
    }

    /// At the limit, ends the child that has been idle longest.
    async fn make_room(&self) {
        if !self.launcher.is_full() {
            return;
        }
        let exit = {
            let mut sessions = lock(&self.sessions);
            sessions.retain(|_, session| !session.exit.has_ended());
            let session =
                sessions.iter().filter_map(|(id, it)| Some((it.activity.idle_for()?, id.clone()))).max();
            let children = self.pool.children().into_iter().filter(|pooled| !pooled.exit().has_ended());
            let pooled =
                children.filter_map(|it| Some((it.activity.idle_for()?, it))).max_by_key(|(idle, _)| *idle);
            match (session, pooled) {
                (session, Some((idle, pooled))) if session.as_ref().is_none_or(|it| it.0 < idle) => {
                    self.pool.remove(&pooled);
                    Some(pooled.exit().clone())
                }
                (session, _) => session.and_then(|(_, id)| sessions.remove(&id)).map(|it| it.exit.clone()),
            }
        };
        if let Some(exit) = exit {
            let _ = exit.ended().await;
        }
    }

    async fn post(self: Arc<Self>, headers: &HeaderMap, frame: Frame) -> Response {
        let single = frame.messages.first().filter(|_| !frame.is_batch);
        if headers.contains_key(SESSION_HEADER) && !single.is_some_and(handshake::is_stateless) {
            return match self.session(headers) {
                Ok(session) => session.post(frame, headers::takes_events(headers)).await,
                Err(refusal) => *refusal,
            };
        }
        match (single, single.and_then(Message::request_id)) {
            (Some(message), _) if headers::is_stateless(headers, message) => {
                self.stateless(headers, message.clone()).await
            }
            (Some(request), Some(id)) if request.method() == Some("initialize") => {
                self.initialize(request.clone(), id).await
            }
            _ => refusal(
                StatusCode::BAD_REQUEST,
                "send `initialize` first, and then the Mcp-Session-Id that it gives",
            ),
        }
    }

    fn session(&self, headers: &HeaderMap) -> Result<Arc<Session>, Box<Response>> {
        let id = headers.get(SESSION_HEADER).and_then(|id| id.to_str().ok()).unwrap_or_default();
        match lock(&self.sessions).get(id) {
            Some(session) if !headers::fits_session(headers, &session.revision) => {
                Err(refusal(StatusCode::BAD_REQUEST, "MCP-Protocol-Version is not the session's").into())
            }
            Some(session) if !session.is_over() => Ok(session.clone()),
            _ => {
                Err(refusal(StatusCode::NOT_FOUND, "that session has ended; send `initialize` for a new one")
                    .into())
            }
        }
    }

    async fn initialize(&self, request: Message, id: &Id) -> Response {
        self.make_room().await;
        let opened =
            async { Ok((crate::host::random_hex(16)?, Session::open(&self.launcher, request).await?)) };
        let (name, (session, init_response)) = match opened.await {
            Ok(opened) => opened,
            Err(failure) => return failed(&failure, id),
        };
        let header = HeaderValue::from_str(&name).ok().filter(|_| init_response.raw(&["result"]).is_some());
        let mut response = json(StatusCode::OK, init_response.into_string());
        if let Some(header) = header {
            response.headers_mut().insert(SESSION_HEADER, header);
            lock(&self.sessions).insert(name, Arc::new(session));
        }
        response
    }

    async fn child_for(self: &Arc<Self>, request: &Message) -> Result<Arc<PooledChild>, Failure> {
        if let Some(pooled) = self.pool.find(request) {
            return Ok(pooled);
        }
        // A start goes on if its client gives up, so that the next try finds the child ready.
        let (this, request) = (self.clone(), request.clone());
        let start = tokio::spawn(async move { this.pool.child_for(&request, this.make_room()).await });
        start.await.unwrap_or_else(|error| Err(Error::internal(error).into()))
    }

    /// Serves a request until it is answered, or its client hangs up.
    async fn relay(self: Arc<Self>, mut pooled: Arc<PooledChild>, request: Message, client: queue::Sender) {
        loop {
            tokio::select! {
                biased;
                was_served = pooled.serve(request.clone(), &client) => if was_served { return },
                () = client.closed() => break,
            }
            pooled = match self.child_for(&request).await {
                Ok(other) => other,
                Err(failure) => {
                    return request.request_id().iter().for_each(|id| _ = client.push(failure.reply(id)));
                }
            };
        }
        if request.method() != Some(handshake::LISTEN) {
            self.pool.replace_if_stuck(&pooled).await;
        }
    }

    async fn stateless(self: Arc<Self>, headers: &HeaderMap, request: Message) -> Response {
        let Some(id) = request.request_id().cloned() else {
            // A client cancels by hanging up. Nothing says whose id a notification means.
            if request.method().is_some() && request.cancels().is_none() {
                self.pool.notify(&request);
            }
            return StatusCode::ACCEPTED.into_response();
        };
        let checked = handshake::check_envelope(&request, &id);
        if let Err(refusal) = checked.and_then(|()| headers::check(headers, &request, &id, &self.parameters))
        {
            return json(StatusCode::BAD_REQUEST, refusal.into_string());
        }
        if request.method() == Some("initialize") {
            let refusal = Message::error(&id, METHOD_NOT_FOUND, "this revision has no `initialize`");
            return json(StatusCode::NOT_FOUND, refusal.into_string());
        }
        let pooled = match self.child_for(&request).await {
            Ok(pooled) => pooled,
            Err(failure) => return failed(&failure, &id),
        };
        let ((client, mut messages), lists_tools) = (queue::new(), request.method() == Some("tools/list"));
        tokio::spawn(self.clone().relay(pooled, request, client));
        let takes_events = headers::takes_events(headers);
        loop {
            match tokio::time::timeout(STREAM_AFTER, messages.recv()).await {
                Ok(Some(response)) if response.method().is_none() => {
                    if lists_tools {
                        self.parameters.learn(&response);
                    }
                    return json(status_of(&response), response.into_string());
                }
                Ok(None) => return StatusCode::ACCEPTED.into_response(),
                first if takes_events => return streamed(first.ok().flatten(), messages, None),
                _ => {}
            }
        }
    }
}

/// From 2026-07-28 on, some errors have a status of their own.
fn status_of(response: &Message) -> StatusCode {
    match response.error_code() {
        Some(METHOD_NOT_FOUND) => StatusCode::NOT_FOUND,
        Some(PARSE_ERROR | INVALID_REQUEST | -32022..=-32020) => StatusCode::BAD_REQUEST,
        _ => StatusCode::OK,
    }
}

async fn streamable_request(State(endpoint): State<Arc<Endpoint>>, request: Request) -> Response {
    let (parts, body) = request.into_parts();
    if parts.method == Method::POST {
        if !headers::sends_json(&parts.headers) {
            return refusal(StatusCode::UNSUPPORTED_MEDIA_TYPE, "Content-Type must be application/json");
        }
        return match read_body(&parts.headers, body).await.map(Frame::parse) {
            Ok(Ok(frame)) => endpoint.post(&parts.headers, frame).await,
            Ok(Err(reply)) => json(StatusCode::BAD_REQUEST, reply),
            Err(refusal) => *refusal,
        };
    }
    if !parts.headers.contains_key(SESSION_HEADER) || ![Method::GET, Method::DELETE].contains(&parts.method) {
        let refusal =
            refusal(StatusCode::METHOD_NOT_ALLOWED, "use POST, or GET or DELETE with an Mcp-Session-Id");
        return ([(header::ALLOW, "POST")], refusal).into_response();
    }
    match endpoint.session(&parts.headers) {
        Ok(session) if parts.method == Method::GET => session.listen(),
        Ok(session) => {
            lock(&endpoint.sessions).retain(|_, it| !Arc::ptr_eq(it, &session));
            StatusCode::OK.into_response()
        }
        Err(refusal) => *refusal,
    }
}

async fn open_events(State(endpoint): State<Arc<Endpoint>>) -> Response {
    endpoint.make_room().await;
    let ((inbox, frames), (outbox, mut lines)) = (mpsc::channel(1), mpsc::channel(1));
    tokio::spawn(session::serve(Source::lazy(endpoint.launcher.clone()), frames, outbox));
    endpoint.sse.open(&endpoint.prefix, inbox, stream::poll_fn(move |context| lines.poll_recv(context)))
}

async fn post_message(State(endpoint): State<Arc<Endpoint>>, request: Request) -> Response {
    let deliver = |inbox: mpsc::Sender<Input>, body| async move {
        let _ = inbox.send(Ok(Frame::parse(body)?)).await;
        Ok(())
    };
    endpoint.sse.post(request, deliver).await
}
