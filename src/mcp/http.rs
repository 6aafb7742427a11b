//! MCP over HTTP: Streamable HTTP through rmcp, and the older SSE transport, which rmcp lacks.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use futures_util::{StreamExt, stream};
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::Server;
use super::framing::{self, MAX_MESSAGE_BYTES};
use super::transport::{self, Inbox};
use crate::host::random_hex;
use crate::tools::ToolSet;

/// People leave a conversation for hours, and few clients recover from a session that is gone.
const IDLE_SESSION: std::time::Duration = std::time::Duration::from_secs(24 * 3600);

struct Shared {
    server: Server,
    streamable: StreamableHttpService<Server, LocalSessionManager>,
    sessions: Mutex<HashMap<String, Inbox>>,
    path_prefix: String,
    shutdown: CancellationToken,
}

impl Shared {
    fn sessions(&self) -> MutexGuard<'_, HashMap<String, Inbox>> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// `shutdown` ends the streams that clients keep open.
pub(crate) fn routes(tools: Arc<ToolSet>, path_prefix: &str, shutdown: CancellationToken) -> Router {
    let server = Server(tools);
    // Host and Origin are checked for all routes, before a request gets here.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_cancellation_token(shutdown.clone())
        .with_max_request_body_bytes(MAX_MESSAGE_BYTES);
    let mut manager = LocalSessionManager::default();
    manager.session_config.keep_alive = Some(IDLE_SESSION);
    let for_session = server.clone();
    let streamable = StreamableHttpService::new(move || Ok(for_session.clone()), Arc::new(manager), config);
    Router::new()
        .route("/mcp", any(streamable_request))
        .route("/sse", get(open_events))
        .route("/message", post(post_message))
        .with_state(Arc::new(Shared {
            server,
            streamable,
            sessions: Mutex::default(),
            path_prefix: path_prefix.into(),
            shutdown,
        }))
}

fn refusal(status: StatusCode, reply: &Value) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], reply.to_string()).into_response()
}

/// A body that is JSON within the limits, both as bytes and parsed.
async fn read_message(headers: &HeaderMap, body: Body) -> Result<(Bytes, Value), Box<Response>> {
    let too_long = || Box::new(refusal(StatusCode::PAYLOAD_TOO_LARGE, &framing::too_long(Value::Null)));
    let declared =
        headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    let mut refused = declared.is_some_and(|length| length > MAX_MESSAGE_BYTES);
    while !refused && let Some(chunk) = chunks.next().await {
        bytes.extend(chunk.map_err(|_| Box::new(StatusCode::BAD_REQUEST.into_response()))?);
        refused = bytes.len() > MAX_MESSAGE_BYTES;
    }
    if refused {
        // Most clients read no answer before they have sent everything, and closing on them would lose ours.
        if !headers.contains_key(header::EXPECT) {
            tokio::spawn(tokio::time::timeout(std::time::Duration::from_secs(10), chunks.count()));
        }
        return Err(too_long());
    }
    let message =
        framing::parse(&bytes).map_err(|reply| Box::new(refusal(StatusCode::BAD_REQUEST, &reply)))?;
    Ok((bytes.into(), message))
}

async fn streamable_request(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    let (parts, mut body) = request.into_parts();
    if parts.method == Method::POST {
        match read_message(&parts.headers, body).await {
            Ok((bytes, _)) => body = bytes.into(),
            Err(refusal) => return *refusal,
        }
    }
    shared.streamable.handle(Request::from_parts(parts, body)).await.map(Body::new)
}

/// Ends a session when its client's stream goes.
struct Registration(Arc<Shared>, String);

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.sessions().remove(&self.1);
    }
}

async fn open_events(State(shared): State<Arc<Shared>>) -> Response {
    let Ok(id) = random_hex(16) else { return StatusCode::INTERNAL_SERVER_ERROR.into_response() };
    let (inbox, replies, session) = transport::session(shared.server.clone());
    tokio::spawn(session);
    shared.sessions().insert(id.clone(), inbox);
    let endpoint =
        Event::default().event("endpoint").data(format!("{}/message?sessionId={id}", shared.path_prefix));
    let shutdown = shared.shutdown.clone().cancelled_owned();
    let messages =
        stream::unfold((replies, Registration(shared, id)), async |(mut replies, registration)| {
            Some((Event::default().event("message").data(replies.recv().await?), (replies, registration)))
        });
    let events = stream::iter([endpoint]).chain(messages).take_until(shutdown).map(Ok::<_, Infallible>);
    Sse::new(events).keep_alive(KeepAlive::default()).into_response()
}

async fn post_message(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    let (parts, body) = request.into_parts();
    let id =
        parts.uri.query().unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("sessionId="));
    let Some(inbox) = id.and_then(|id| shared.sessions().get(id).cloned()) else {
        return (
            StatusCode::NOT_FOUND,
            "no such session; open /sse, and post to the endpoint that it names\n",
        )
            .into_response();
    };
    match read_message(&parts.headers, body).await {
        Ok((_, message)) => inbox.deliver(Ok(message)).await,
        Err(refusal) => return *refusal,
    }
    StatusCode::ACCEPTED.into_response()
}
