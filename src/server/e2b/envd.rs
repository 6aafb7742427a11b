//! The routes of envd, E2B's agent in each sandbox. Each request has its sandbox as an extension, and
//! once it is admitted, its `Instance`.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::routing::any;
use axum::{Extension, Router};

use super::reply::{Refusal, Reply};
use super::stored::StoredSandbox;
use super::{Server, filesystem, process, transfer};
use crate::e2b_wire as wire;

pub fn routes(server: &Arc<Server>) -> Router {
    let transfer = async |State::<Arc<Server>>(server), Extension(sandbox), request| {
        transfer::serve(&server, &[sandbox], request).await
    };
    Router::new()
        .route("/health", any(StatusCode::NO_CONTENT))
        .nest(wire::process::SERVICE, process::routes())
        .nest(wire::filesystem::SERVICE, filesystem::routes())
        .fallback(async |uri: Uri| Refusal::unsupported(format!("the agent's route {:.100}", uri.path())))
        .layer(from_fn_with_state(server.clone(), authorize))
        // Outside that layer, since it takes a signature in place of the token.
        .route(transfer::PATH, any(transfer).with_state(server.clone()))
}

async fn authorize(
    State(server): State<Arc<Server>>,
    Extension(sandbox): Extension<Arc<StoredSandbox>>,
    mut request: Request,
    next: Next,
) -> Reply {
    if !sandbox.has_access_token(request.headers()) {
        return Err(Refusal::new(StatusCode::UNAUTHORIZED, "send this sandbox's X-Access-Token"));
    }
    let instance = server.wake(&sandbox).await?;
    request.extensions_mut().insert(instance);
    Ok(next.run(request).await)
}
