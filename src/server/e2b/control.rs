//! The control API: the REST routes that make, find, pause and end sandboxes.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::IntoResponse;
use axum::routing::{any, get, post, put};
use axum::{Extension, Json, Router};
use serde::Deserialize;

use super::lifecycle::DEFAULT_TIMEOUT;
use super::reply::{Refusal, Reply, read_json, read_query};
use super::stored::StoredSandbox;
use super::{Server, listing, logs, secrets, snapshots, templates, volumes};
use crate::e2b_wire::control::{Change, PauseMode, Sandbox};
use crate::e2b_wire::header;
use crate::server::http::text;

type ServerState = State<Arc<Server>>;

/// Each route is served without a version, and under `/v2`.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Version {
    prefix: &'static str,
    /// In seconds.
    default_timeout: u32,
}

const V1: Version = Version { prefix: "", default_timeout: 15 };
const V2: Version = Version { prefix: "/v2", default_timeout: DEFAULT_TIMEOUT };

pub fn routes() -> Router<Arc<Server>> {
    routes_of(V1).nest(V2.prefix, routes_of(V2)).merge(templates::v3_routes())
}

fn routes_of(version: Version) -> Router<Arc<Server>> {
    Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route("/sandboxes", get(list).post(create))
        .route("/sandboxes/metrics", get(latest_metrics))
        .route("/sandboxes/{id}", get(detail).delete(kill))
        .route("/sandboxes/{id}/metrics", get(metrics))
        .route("/sandboxes/{id}/logs", get(logs))
        .route("/sandboxes/{id}/connect", post(connect))
        .route("/sandboxes/{id}/resume", post(resume))
        .route("/sandboxes/{id}/pause", post(pause))
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/refreshes", post(refresh))
        .route("/sandboxes/{id}/paused-retention", put(set_retention))
        .route("/sandboxes/{id}/network", put(update_network))
        .route("/sandboxes/{id}/snapshots", post(snapshot))
        .route("/sandboxes/{id}/fork", post(fork))
        .route("/sandboxes/{id}/{action}", any(unknown))
        .route("/snapshots", get(list_snapshots))
        .merge(templates::routes())
        .merge(secrets::routes())
        .merge(volumes::routes())
        .method_not_allowed_fallback(unknown)
        .fallback(unknown)
        .layer(Extension(version))
}

/// Checks the API key, and runs the handler in a task, so that a client that gives up leaves nothing half done.
pub async fn authorize(State(server): ServerState, request: Request, next: Next) -> Reply {
    if !server.key.admits(text(request.headers(), header::API_KEY)) {
        let advice = "send X-API-Key (the SDKs' E2B_API_KEY), with TIDEYARD_TOKEN or the key in the server's first lines";
        return Err(Refusal::new(StatusCode::UNAUTHORIZED, advice));
    }
    tokio::spawn(next.run(request))
        .await
        .map_err(|error| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error))
}

#[derive(Deserialize)]
struct SandboxPath {
    id: String,
}

/// Extracts the sandbox that `{id}` names, or answers 404.
struct Target(Arc<StoredSandbox>);

impl FromRequestParts<Arc<Server>> for Target {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Reply<Self> {
        let path = Path::<SandboxPath>::from_request_parts(parts, server).await;
        let id = path.map(|path| path.0.id).unwrap_or_default();
        server.find(&id).map(Self).ok_or_else(|| Refusal::no_sandbox(&id, ""))
    }
}

async fn list(State(server): ServerState, version: Extension<Version>, uri: Uri) -> Reply {
    listing::list(server.all(), &uri, *version == V2)
}

async fn create(
    State(server): ServerState,
    version: Extension<Version>,
    headers: HeaderMap,
    body: Body,
) -> Reply {
    let key = text(&headers, header::IDEMPOTENCY_KEY);
    let sandbox = server.create(read_json(body).await?, version.default_timeout, key).await?;
    Ok((StatusCode::CREATED, Json(sandbox.summary(Some(&server.domain)))).into_response())
}

async fn detail(server: ServerState, Target(sandbox): Target) -> Reply {
    if let Some(instance) = sandbox.instance().filter(|it| it.metrics.disk_size() == 0) {
        instance.metrics.refresh(&instance).await;
    }
    Ok(Json(sandbox.detail(Some(&server.domain))).into_response())
}

async fn kill(server: ServerState, Target(sandbox): Target) -> Reply<StatusCode> {
    server.kill(&sandbox).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Range {
    start: Option<i64>,
    end: Option<i64>,
}

async fn metrics(Target(sandbox): Target, uri: Uri) -> Reply {
    let Range { start, end } = read_query(&uri)?;
    let Some(instance) = sandbox.instance() else { return Ok(Json([(); 0]).into_response()) };
    instance.metrics.refresh(&instance).await;
    Ok(Json(instance.metrics.between(&instance, start, end)).into_response())
}

#[derive(Deserialize)]
struct Several {
    sandbox_ids: String,
}

/// Those that are not running are left out.
async fn latest_metrics(server: ServerState, uri: Uri) -> Reply {
    let Several { sandbox_ids } = read_query(&uri)?;
    let mut all = BTreeMap::new();
    for id in sandbox_ids.split(',') {
        let Some(instance) = server.find(id).and_then(|it| it.running()) else { continue };
        instance.metrics.refresh(&instance).await;
        all.extend(instance.metrics.between(&instance, None, None).pop().map(|it| (id, it)));
    }
    Ok(Json(serde_json::json!({"sandboxes": all})).into_response())
}

async fn snapshot(server: ServerState, Target(sandbox): Target, body: Body) -> Reply {
    server.snapshot(&sandbox, read_json(body).await?).await
}

async fn list_snapshots(server: ServerState, uri: Uri) -> Reply {
    snapshots::list(&server, &uri)
}

async fn fork(
    server: ServerState,
    version: Extension<Version>,
    Target(sandbox): Target,
    body: Body,
) -> Reply {
    server.fork(&sandbox, read_json(body).await?, version.default_timeout).await
}

async fn logs(server: ServerState, version: Extension<Version>, Target(sandbox): Target, uri: Uri) -> Reply {
    logs::page(server.log_of(&sandbox), &uri, *version == V2)
}

async fn connect(
    server: ServerState,
    version: Extension<Version>,
    Target(sandbox): Target,
    body: Body,
) -> Reply {
    let change: Change = read_json(body).await?;
    let timeout = change.timeout.unwrap_or(version.default_timeout);
    let resumed = server.resume(&sandbox, timeout, &change).await?;
    let status = if resumed.was_paused { StatusCode::CREATED } else { StatusCode::OK };
    let summary = Sandbox { warning: resumed.warning, ..sandbox.summary(Some(&server.domain)) };
    Ok((status, Json(summary)).into_response())
}

/// The same as `connect`, but with 201 for a running sandbox too.
async fn resume(server: ServerState, version: Extension<Version>, target: Target, body: Body) -> Reply {
    Ok((StatusCode::CREATED, connect(server, version, target, body).await?).into_response())
}

async fn pause(server: ServerState, Target(sandbox): Target, body: Body) -> Reply<StatusCode> {
    let mode = PauseMode::keeping_memory(read_json::<Change>(body).await?.memory);
    server.pause(&sandbox, mode).await.map(|()| StatusCode::NO_CONTENT)
}

async fn set_timeout(server: ServerState, Target(sandbox): Target, body: Body) -> Reply<StatusCode> {
    let timeout = read_json::<Change>(body).await?.timeout;
    let timeout = timeout.ok_or_else(|| Refusal::invalid("`timeout` is required"))?;
    server.amend(&sandbox, |record| record.set_timeout(timeout)).await
}

async fn refresh(server: ServerState, Target(sandbox): Target, body: Body) -> Reply<StatusCode> {
    let duration = read_json::<Change>(body).await?.duration.unwrap_or_default().max(V1.default_timeout);
    server.amend(&sandbox, |record| record.refuse_paused().map(|()| record.run_for(duration))).await
}

async fn set_retention(server: ServerState, Target(sandbox): Target, body: Body) -> Reply<StatusCode> {
    let retention = read_json::<Change>(body).await?.paused_retention_seconds;
    server
        .amend(&sandbox, |record| {
            record.requested.paused_retention_seconds = retention;
            Ok(())
        })
        .await
}

async fn update_network(server: ServerState, Target(sandbox): Target, body: Body) -> Reply<StatusCode> {
    server.update_network(&sandbox, read_json(body).await?).await.map(|()| StatusCode::NO_CONTENT)
}

/// Answers an unknown path or a wrong method. If the path names a missing sandbox, that is reported first.
async fn unknown(
    server: ServerState,
    version: Extension<Version>,
    sandbox: Result<Path<SandboxPath>, PathRejection>,
    method: Method,
    uri: Uri,
) -> Refusal {
    if let Some(missing) = sandbox.ok().filter(|it| server.find(&it.id).is_none()) {
        return Refusal::no_sandbox(&missing.id, "");
    }
    let (method, path) = (method.as_str(), [version.prefix, uri.path()].concat());
    match path.split('/').any(|it| it == "events") {
        true => Refusal::unsupported("sandbox events; --audit-log records each command"),
        false => Refusal::new(StatusCode::NOT_FOUND, format!("there is no route {method:.20} {path:.200}")),
    }
}
