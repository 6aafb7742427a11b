//! The code interpreter's port, as programs in its own sandbox see it.
//!
//! On E2B a server listens there, and templates' ready commands wait for its health check. Ours runs on the host,
//! so the sandbox gets that one route, and no way to make the host do work.

use axum::http::StatusCode;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;

use crate::e2b_wire::INTERPRETER_PORT;
use crate::sandbox::Sandbox;

const REFUSAL: &str =
    "inside its sandbox the code interpreter answers only /health; run cells with the SDK\n";

pub fn answer_health_checks(sandbox: &Sandbox) {
    let routes = super::health().fallback((StatusCode::FORBIDDEN, REFUSAL));
    sandbox.gateway().answer_inside(INTERPRETER_PORT, move |stream| {
        let service = TowerToHyperService::new(routes.clone());
        async move {
            let mut builder = http1::Builder::new();
            builder.keep_alive(false).half_close(true);
            // A failure is the client's, and concerns nobody else.
            let _ = builder.serve_connection(TokioIo::new(stream), service).await;
        }
    });
}
