//! MCP over HTTP: Streamable HTTP through rmcp, and the older SSE transport, which rmcp lacks.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, BodyDataStream, Bytes};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::Response;
use axum::routing::{any, get, post};
use futures_util::{StreamExt, stream};
use rmcp::transport::streamable_http_server::session::SessionManager;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use tokio_util::sync::CancellationToken;

use super::Server;
use super::transport::{self, Inbox};
use crate::server::control::metrics;
use crate::server::rpc::framing::{self, MAX_MESSAGE_BYTES};
use crate::server::rpc::http::{SESSION_HEADER, SseSessions, json, read_body};
use crate::sync::lock;
use crate::tools::ToolSet;

/// People leave a conversation for hours, and few clients recover from a session that is gone.
const SESSION_IDLE_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// Many clients never end their sessions. Past this many, the one that has been idle longest is ended.
const MAX_IDLE_SESSIONS: usize = 1000;

struct Shared {
    server: Server,
    streamable: StreamableHttpService<Server, LocalSessionManager>,
    manager: Arc<LocalSessionManager>,
    /// For each Streamable HTTP session: when it was last used, and a handle that its open responses share.
    uses: Mutex<HashMap<String, (Instant, Arc<()>)>>,
    sse: SseSessions<Inbox>,
    path_prefix: String,
    shutdown: CancellationToken,
}

/// `shutdown` ends the streams that clients keep open.
pub(crate) fn routes(tools: Arc<ToolSet>, path_prefix: &str, shutdown: CancellationToken) -> Router {
    let (limit, server) = (tools.max_sandboxes(), Server(tools));
    // Host and Origin are checked for all routes, before a request gets here.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_cancellation_token(shutdown.clone())
        .with_max_request_body_bytes(MAX_MESSAGE_BYTES);
    let mut manager = LocalSessionManager::default();
    manager.session_config.keep_alive = Some(SESSION_IDLE_TIMEOUT);
    let (manager, for_session) = (Arc::new(manager), server.clone());
    let streamable = StreamableHttpService::new(move || Ok(for_session.clone()), manager.clone(), config);
    Router::new()
        .route("/mcp", any(streamable_request))
        .route("/sse", get(open_events))
        .route("/message", post(post_message))
        .route(metrics::PATH, get(move || metrics::page(limit)))
        .with_state(Arc::new(Shared {
            server,
            streamable,
            manager,
            uses: Mutex::default(),
            sse: SseSessions::new(),
            path_prefix: path_prefix.into(),
            shutdown,
        }))
}

impl Shared {
    /// Marks a session as in use, until the handle is dropped.
    fn occupy(&self, id: &str) -> Option<Arc<()>> {
        let mut uses = lock(&self.uses);
        let (last_used, handle) = uses.get_mut(id)?;
        *last_used = Instant::now();
        Some(handle.clone())
    }

    async fn admit(&self, id: String) {
        let live = self.manager.sessions.read().await;
        let abandoned = {
            let mut uses = lock(&self.uses);
            uses.retain(|id, _| live.contains_key(id.as_str()));
            let idle = || uses.iter().filter(|(_, (_, handle))| Arc::strong_count(handle) == 1);
            let oldest = idle().min_by_key(|(_, (last_used, _))| *last_used).map(|(id, _)| id.clone());
            let abandoned = oldest.filter(|_| idle().count() >= MAX_IDLE_SESSIONS);
            abandoned.iter().for_each(|id| _ = uses.remove(id));
            uses.insert(id, (Instant::now(), Arc::default()));
            abandoned
        };
        drop(live);
        if let Some(id) = abandoned {
            let _ = self.manager.close_session(&id.into()).await;
        }
    }
}

fn session_of(headers: &HeaderMap) -> Option<String> {
    headers.get(SESSION_HEADER)?.to_str().ok().map(String::from)
}

async fn streamable_request(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    let (parts, mut body) = request.into_parts();
    let session = session_of(&parts.headers);
    let in_use = session.as_deref().and_then(|id| shared.occupy(id));
    if parts.method == Method::POST {
        let bytes = match read_body(&parts.headers, body).await {
            Ok(bytes) => bytes,
            Err(refusal) => return *refusal,
        };
        if let Err(reply) = framing::parse(&bytes) {
            return json(StatusCode::BAD_REQUEST, reply);
        }
        body = bytes.into();
    }
    let response = shared.streamable.handle(Request::from_parts(parts, body)).await.map(Body::new);
    if let Some(id) = session_of(response.headers()).filter(|_| session.is_none()) {
        shared.admit(id).await;
    }
    let Some((in_use, session)) = in_use.zip(session).filter(|_| response.status() == StatusCode::OK) else {
        return response;
    };
    let events = |body: Body| Events {
        body: body.into_data_stream(),
        request: None,
        session,
        shared,
        _in_use: in_use,
    };
    response.map(|body| Body::from_stream(stream::unfold(events(body), Events::next)))
}

/// A response within a session. rmcp keeps its messages for a minute, in case the client comes back with
/// `Last-Event-ID`. That is needed only if the stream was cut, so they are freed when it has run to its end.
struct Events {
    body: BodyDataStream,
    /// rmcp's number for the request, once its response has gone out.
    request: Option<u64>,
    session: String,
    shared: Arc<Shared>,
    _in_use: Arc<()>,
}

impl Events {
    async fn next(mut self) -> Option<(Result<Bytes, axum::Error>, Self)> {
        if let Some(event) = self.body.next().await {
            self.request = self.request.or_else(|| answered_request(event.as_ref().ok()?));
            return Some((event, self));
        }
        let session = self.shared.manager.sessions.read().await.get(self.session.as_str()).cloned()?;
        let _ = session.close_request_wise_channel(self.request?).await;
        None
    }
}

/// `None` unless the event is a response: a stream also ends when the client resumes it on another
/// connection. An event's id is `INDEX/REQUEST`.
fn answered_request(event: &[u8]) -> Option<u64> {
    event.strip_prefix(br#"data: {"jsonrpc":"2.0","id":"#)?;
    let id = event.rsplit(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(b"id:"))?;
    str::from_utf8(id).ok()?.split_once('/')?.1.parse().ok()
}

async fn open_events(State(shared): State<Arc<Shared>>) -> Response {
    let (inbox, mut replies, session) = transport::session(shared.server.clone());
    tokio::spawn(session);
    let messages = stream::poll_fn(move |context| replies.poll_recv(context));
    shared.sse.open(
        &shared.path_prefix,
        inbox,
        messages.take_until(shared.shutdown.clone().cancelled_owned()),
    )
}

async fn post_message(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    let deliver = |inbox: Inbox, body: Vec<u8>| async move {
        let message = framing::parse(&body)?;
        drop(body);
        inbox.deliver(Ok(message)).await;
        Ok(())
    };
    shared.sse.post(request, deliver).await
}
