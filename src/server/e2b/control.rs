//! The control plane: the REST routes that make, find, pause and end sandboxes.

use std::sync::Arc;

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde::Deserialize;

use super::create::{narrow, narrowing, refuse_reboot};
use super::hosted::{DEFAULT_TIMEOUT, Hosted};
use super::reply::{Refusal, Reply, read_json, read_query};
use super::{Server, listing};
use crate::e2b_wire::control::{Change, Network};
use crate::e2b_wire::header;
use crate::server::http::text;
use crate::sync::lock;

/// That of the routes without a version.
const OLD_DEFAULT_TIMEOUT: u32 = 15;

/// By a part of the path, what E2B has and we do not.
const UNSUPPORTED: [(&str, &str); 8] = [
    ("snapshots", "snapshots"),
    ("fork", "forks, which are snapshots"),
    ("templates", "template builds and snapshots; [templates.NAME] in the config file makes a template"),
    ("volumes", "the volume API; --volume NAME makes a volume that sandboxes can mount"),
    ("volumecontent", "the volume API; --volume NAME makes a volume that sandboxes can mount"),
    ("secrets", "stored secrets"),
    ("logs", "sandbox logs; --audit-log records each command"),
    ("events", "sandbox events; --audit-log records each command"),
];

pub async fn serve(server: Arc<Server>, request: Request) -> Reply {
    // In a task of its own, so that a client that gives up leaves nothing half done.
    let answer = tokio::spawn(route(server, request)).await;
    answer.map_err(|error| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error))?
}

async fn route(server: Arc<Server>, request: Request) -> Reply {
    let (parts, body) = request.into_parts();
    let (method, path) = (parts.method.as_str(), parts.uri.path());
    let (is_current, route) = path.strip_prefix("/v2").map_or((false, path), |rest| (true, rest));
    let default_timeout = if is_current { DEFAULT_TIMEOUT } else { OLD_DEFAULT_TIMEOUT };
    let segments = Vec::from_iter(route.split('/').filter(|it| !it.is_empty()));
    let domain = Some(server.domain.as_str());
    let (id, action) = match (method, &segments[..]) {
        ("POST", ["sandboxes"]) => {
            let key = text(&parts.headers, header::IDEMPOTENCY_KEY);
            let hosted = server.create(read_json(body).await?, default_timeout, key).await?;
            return Ok((StatusCode::CREATED, Json(hosted.summary(domain))).into_response());
        }
        ("GET", ["sandboxes"]) => return listing::list(server.all(), &parts.uri, is_current),
        ("GET", ["sandboxes", "metrics"]) => {
            return Err(Refusal::unsupported("the metrics of many sandboxes at once"));
        }
        ("GET", ["health"]) => return Ok(StatusCode::NO_CONTENT.into_response()),
        (_, ["sandboxes", id]) => (*id, ""),
        (_, ["sandboxes", id, action]) => (*id, *action),
        _ => return Err(unknown(method, path)),
    };
    let not_found =
        |why| Refusal::new(StatusCode::NOT_FOUND, format!("the sandbox {id:.64} was not found{why}"));
    let hosted = server.find(id).ok_or_else(|| not_found(""))?;
    // It may end while a call is under way.
    let failed = |error: crate::Error| if hosted.is_alive() { error.into() } else { not_found("") };
    match (method, action) {
        ("GET", "") => {
            if hosted.metrics.disk_size() == 0 {
                hosted.metrics.refresh(&hosted).await;
            }
            return Ok(Json(hosted.detail(domain)).into_response());
        }
        ("GET", "metrics") => {
            let Range { start, end } = read_query(&parts.uri)?;
            hosted.metrics.refresh(&hosted).await;
            return Ok(Json(hosted.metrics.between(&hosted, start, end)).into_response());
        }
        ("POST", "connect" | "resume") => {
            let change: Change = read_json(body).await?;
            refuse_resizing(&hosted, &change)?;
            let was_paused =
                hosted.resume(change.timeout.unwrap_or(default_timeout)).await.map_err(failed)?;
            let status = if was_paused || action == "resume" { StatusCode::CREATED } else { StatusCode::OK };
            return Ok((status, Json(hosted.summary(domain))).into_response());
        }
        ("DELETE", "") => {
            hosted.doom();
            server.fleet.terminate(id).await?;
        }
        ("POST", "pause") => {
            refuse_reboot(read_json::<Change>(body).await?.memory)?;
            if !hosted.pause().await.map_err(failed)? {
                return Err(Refusal::new(
                    StatusCode::CONFLICT,
                    format!("the sandbox {id} is paused already"),
                ));
            }
        }
        ("POST", "timeout" | "refreshes") => {
            let change: Change = read_json(body).await?;
            match change.timeout {
                _ if hosted.is_paused() => return Err(not_found(": it is paused")),
                _ if action == "refreshes" => {
                    hosted
                        .resume(change.duration.unwrap_or_default().max(OLD_DEFAULT_TIMEOUT))
                        .await
                        .map_err(failed)?;
                }
                Some(timeout) => hosted.set_timeout(timeout)?,
                None => return Err(Refusal::invalid("`timeout` is required")),
            }
        }
        ("PUT", "paused-retention") => {
            hosted.set_retention(read_json::<Change>(body).await?.paused_retention_seconds)
        }
        ("PUT", "network") => update_network(&hosted, read_json(body).await?)?,
        _ => return Err(unknown(method, path)),
    }
    Ok(StatusCode::NO_CONTENT.into_response())
}

#[derive(Deserialize)]
struct Range {
    start: Option<i64>,
    end: Option<i64>,
}

fn refuse_resizing(hosted: &Hosted, change: &Change) -> Reply<()> {
    let now = hosted.summary(None);
    let differs = |wanted: Option<u32>, now| wanted.is_some_and(|wanted| wanted != now);
    if differs(change.cpu_count, now.cpu_count) || differs(change.memory_mb, now.memory_mb) {
        return Err(Refusal::unsupported("changing a sandbox's cores or memory"));
    }
    refuse_reboot(change.memory.filter(|_| hosted.is_paused()))
}

/// Replaces the rules for what goes out, and keeps those for what comes in.
fn update_network(hosted: &Hosted, update: Network) -> Reply<()> {
    narrow(&hosted.sandbox, narrowing(&update, update.allow_internet_access, hosted.sandbox.policy())?)?;
    let mut asked = lock(&hosted.asked);
    asked.allow_internet_access = update.allow_internet_access;
    let network = asked.network.get_or_insert_default();
    (network.allow_out, network.deny_out, network.dns_servers) =
        (update.allow_out, update.deny_out, update.dns_servers);
    Ok(())
}

fn unknown(method: &str, path: &str) -> Refusal {
    match UNSUPPORTED.iter().find(|(part, _)| path.split('/').any(|it| it == *part)) {
        Some((_, feature)) => Refusal::unsupported(feature),
        None => Refusal::new(StatusCode::NOT_FOUND, format!("there is no route {method:.20} {path:.200}")),
    }
}
