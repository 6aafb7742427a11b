//! The control API: the REST routes that make, find, pause and end sandboxes.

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

use super::create::{narrow, narrowing, refuse_reboot};
use super::header_rules::HeaderRules;
use super::instance::{DEFAULT_TIMEOUT, Instance};
use super::reply::{Refusal, Reply, read_json, read_query};
use super::{Server, listing, secrets};
use crate::e2b_wire::control::{Change, Network};
use crate::e2b_wire::header;
use crate::server::http::text;
use crate::sync::lock;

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

/// The features of E2B that Tideyard lacks, each by a segment of its path.
const UNSUPPORTED: [(&str, &str); 7] = [
    ("snapshots", "snapshots"),
    ("fork", "forks, which are snapshots"),
    ("templates", "template builds and snapshots; [templates.NAME] in the config file makes a template"),
    ("volumes", "the volume API; --volume NAME makes a volume that sandboxes can mount"),
    ("volumecontent", "the volume API; --volume NAME makes a volume that sandboxes can mount"),
    ("logs", "sandbox logs; --audit-log records each command"),
    ("events", "sandbox events; --audit-log records each command"),
];

pub fn routes() -> Router<Arc<Server>> {
    routes_of(V1).nest(V2.prefix, routes_of(V2))
}

fn routes_of(version: Version) -> Router<Arc<Server>> {
    Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route("/sandboxes", get(list).post(create))
        .route(
            "/sandboxes/metrics",
            get(async || Refusal::unsupported("the metrics of many sandboxes at once")),
        )
        .route("/sandboxes/{id}", get(detail).delete(kill))
        .route("/sandboxes/{id}/metrics", get(metrics))
        .route("/sandboxes/{id}/connect", post(connect))
        .route("/sandboxes/{id}/resume", post(resume))
        .route("/sandboxes/{id}/pause", post(pause))
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/refreshes", post(refresh))
        .route("/sandboxes/{id}/paused-retention", put(set_retention))
        .route("/sandboxes/{id}/network", put(update_network))
        .route("/sandboxes/{id}/{action}", any(unknown))
        .merge(secrets::routes())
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
struct Target(Arc<Instance>);

impl FromRequestParts<Arc<Server>> for Target {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Reply<Self> {
        let path = Path::<SandboxPath>::from_request_parts(parts, server).await;
        let id = path.map(|path| path.0.id).unwrap_or_default();
        server.find(&id).map(Self).ok_or_else(|| not_found(&id, ""))
    }
}

fn not_found(id: &str, why: &str) -> Refusal {
    Refusal::new(StatusCode::NOT_FOUND, format!("the sandbox {id:.64} was not found{why}"))
}

/// A sandbox that has ended during the call is reported as not found.
fn failed(instance: &Instance, error: crate::error::Error) -> Refusal {
    if instance.is_alive() { error.into() } else { not_found(instance.session.id(), "") }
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
    let instance = server.create(read_json(body).await?, version.default_timeout, key).await?;
    Ok((StatusCode::CREATED, Json(instance.summary(Some(&server.domain)))).into_response())
}

async fn detail(server: ServerState, Target(instance): Target) -> Reply {
    if instance.metrics.disk_size() == 0 {
        instance.metrics.refresh(&instance).await;
    }
    Ok(Json(instance.detail(Some(&server.domain))).into_response())
}

async fn kill(server: ServerState, Target(instance): Target) -> Reply<StatusCode> {
    instance.mark_ending();
    server.fleet.terminate(instance.session.id()).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Range {
    start: Option<i64>,
    end: Option<i64>,
}

async fn metrics(Target(instance): Target, uri: Uri) -> Reply {
    let Range { start, end } = read_query(&uri)?;
    instance.metrics.refresh(&instance).await;
    Ok(Json(instance.metrics.between(&instance, start, end)).into_response())
}

async fn connect(
    server: ServerState,
    version: Extension<Version>,
    Target(instance): Target,
    body: Body,
) -> Reply {
    let change: Change = read_json(body).await?;
    refuse_resizing(&instance, &change)?;
    let resumed = instance.resume(change.timeout.unwrap_or(version.default_timeout)).await;
    let was_paused = resumed.map_err(|error| failed(&instance, error))?;
    let status = if was_paused { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(instance.summary(Some(&server.domain)))).into_response())
}

/// The same as `connect`, but with 201 for a running sandbox too.
async fn resume(server: ServerState, version: Extension<Version>, target: Target, body: Body) -> Reply {
    Ok((StatusCode::CREATED, connect(server, version, target, body).await?).into_response())
}

async fn pause(Target(instance): Target, body: Body) -> Reply<StatusCode> {
    refuse_reboot(read_json::<Change>(body).await?.memory)?;
    if !instance.pause().await.map_err(|error| failed(&instance, error))? {
        let id = instance.session.id();
        return Err(Refusal::new(StatusCode::CONFLICT, format!("the sandbox {id} is paused already")));
    }
    Ok(StatusCode::NO_CONTENT)
}

async fn set_timeout(Target(instance): Target, body: Body) -> Reply<StatusCode> {
    let change: Change = read_json(body).await?;
    refuse_paused(&instance)?;
    instance.set_timeout(change.timeout.ok_or_else(|| Refusal::invalid("`timeout` is required"))?)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn refresh(Target(instance): Target, body: Body) -> Reply<StatusCode> {
    let duration = read_json::<Change>(body).await?.duration.unwrap_or_default();
    refuse_paused(&instance)?;
    instance.resume(duration.max(V1.default_timeout)).await.map_err(|error| failed(&instance, error))?;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_retention(Target(instance): Target, body: Body) -> Reply<StatusCode> {
    instance.set_retention(read_json::<Change>(body).await?.paused_retention_seconds);
    Ok(StatusCode::NO_CONTENT)
}

fn refuse_paused(instance: &Instance) -> Reply<()> {
    if instance.is_paused() { Err(not_found(instance.session.id(), ": it is paused")) } else { Ok(()) }
}

fn refuse_resizing(instance: &Instance, change: &Change) -> Reply<()> {
    let now = instance.summary(None);
    let differs = |wanted: Option<u32>, now| wanted.is_some_and(|wanted| wanted != now);
    if differs(change.cpu_count, now.cpu_count) || differs(change.memory_mb, now.memory_mb) {
        return Err(Refusal::unsupported("changing a sandbox's cores or memory"));
    }
    refuse_reboot(change.memory.filter(|_| instance.is_paused()))
}

/// Replaces the rules for what goes out, and keeps those for what comes in.
async fn update_network(server: ServerState, Target(instance): Target, body: Body) -> Reply<StatusCode> {
    let update: Network = read_json(body).await?;
    let (policy, mut requested) = (instance.session.policy(), lock(&instance.requested));
    let headers = HeaderRules::new(update.rules.as_ref(), &policy.network, &server.secrets)?;
    narrow(&instance.session, narrowing(&update, update.allow_internet_access, policy)?, headers)?;
    requested.allow_internet_access = update.allow_internet_access;
    let network = requested.network.get_or_insert_default();
    (network.allow_out, network.deny_out, network.dns_servers, network.rules) =
        (update.allow_out, update.deny_out, update.dns_servers, update.rules);
    Ok(StatusCode::NO_CONTENT)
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
        return not_found(&missing.id, "");
    }
    let (method, path) = (method.as_str(), [version.prefix, uri.path()].concat());
    match UNSUPPORTED.iter().find(|(part, _)| path.split('/').any(|it| it == *part)) {
        Some((_, feature)) => Refusal::unsupported(feature),
        None => Refusal::new(StatusCode::NOT_FOUND, format!("there is no route {method:.20} {path:.200}")),
    }
}
