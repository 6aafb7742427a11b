//! The routes of envd, E2B's agent in each sandbox. Each request has its sandbox as an extension.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{StatusCode, Uri};
use axum::middleware::{Next, from_fn};
use axum::routing::any;
use axum::{Extension, Router};

use super::instance::Instance;
use super::reply::{Refusal, Reply};
use super::{filesystem, process, transfer};
use crate::e2b_wire as wire;

pub fn routes() -> Router {
    Router::new()
        .route("/health", any(StatusCode::NO_CONTENT))
        .nest(wire::process::SERVICE, process::routes())
        .nest(wire::filesystem::SERVICE, filesystem::routes())
        .fallback(async |uri: Uri| Refusal::unsupported(format!("the agent's route {:.100}", uri.path())))
        .layer(from_fn(authorize))
        // Outside that layer, since it takes a signature in place of the token.
        .route(
            transfer::PATH,
            any(async |Extension(instance), request| transfer::serve(&[instance], request).await),
        )
}

async fn authorize(Extension(instance): Extension<Arc<Instance>>, request: Request, next: Next) -> Reply {
    if !instance.has_access_token(request.headers()) {
        return Err(Refusal::new(StatusCode::UNAUTHORIZED, "send this sandbox's X-Access-Token"));
    }
    instance.wake().await?;
    Ok(next.run(request).await)
}
