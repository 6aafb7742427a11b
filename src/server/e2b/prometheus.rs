//! The server's own `/metrics`. A sandbox's, in E2B's form, are in `metrics.rs`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};

use super::Server;
use super::reply::{Refusal, Reply};
use crate::e2b_wire::header;
use crate::server::control::metrics;
use crate::server::http::{bearer, text};

/// Prometheus sends its credentials as a bearer token, so the key is taken in that form too.
pub async fn page(State(server): State<Arc<Server>>, headers: HeaderMap) -> Reply {
    if !server.key.admits(text(&headers, header::API_KEY).or(bearer(&headers))) {
        let advice = "send the API key, as X-API-Key or as `Authorization: Bearer KEY`";
        return Err(Refusal::new(StatusCode::UNAUTHORIZED, advice));
    }
    Ok(metrics::page(server.fleet.config().fleet.max_sandboxes).await)
}
