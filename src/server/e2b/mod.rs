//! The E2B API, for its unmodified SDKs.
//!
//! One port serves what E2B spreads over many names. A request that names a sandbox and a port, by its
//! host name or by two headers, goes to that sandbox: to envd (commands and files), to its code
//! interpreter, or to a server in it. Any other is for the control API, and needs the API key.

mod code;
mod commands;
mod control;
mod create;
mod drain;
mod envd;
mod filesystem;
mod header_rules;
mod instance;
mod listing;
mod metrics;
mod process;
mod prometheus;
mod proxy;
mod reply;
mod rpc;
mod secrets;
mod transfer;
mod user;
mod warnings;
mod watch;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::middleware::{from_fn_with_state, map_request};
use axum::response::IntoResponse;
use axum::routing::any;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;

use crate::e2b_wire::{ENVD_PORT, INTERPRETER_PORT, header};
use crate::error::Result;
use crate::policy::Config;
use crate::server::http::{HEALTH_PATH, PortHost, Token, text};
use crate::session::fleet::{Fleet, Wait};
use crate::sync::lock;
use instance::Instance;
use reply::{Refusal, Reply};

pub(crate) struct Server {
    fleet: Fleet,
    key: Token,
    /// What follows `PORT-ID.` in the name of a sandbox's port.
    domain: String,
    instances: Mutex<HashMap<String, Arc<Instance>>>,
    creations: create::Creations,
    secrets: secrets::Store,
}

impl Server {
    pub fn new(config: Config, key: Token, domain: String) -> Self {
        Self {
            fleet: Fleet::new(config, create::plain_request()),
            key,
            domain,
            instances: Mutex::default(),
            creations: Default::default(),
            secrets: Default::default(),
        }
    }

    /// Proves that a sandbox is confined, and returns what this host cannot give one.
    pub async fn self_check(&self) -> Result<Vec<String>> {
        tokio::task::spawn_blocking(|| {
            crate::host::store::Store::locate().map(|it| it.remove_abandoned_scratch())
        });
        let session = self.fleet.launch(create::plain_request(), None, &Wait::default()).await?;
        let outcome =
            crate::sandbox::self_check(session.sandbox()).await.map(|()| session.notices().take_texts());
        self.fleet.terminate(session.id()).await.and(outcome)
    }

    pub async fn close(&self) {
        self.all().iter().for_each(|instance| instance.mark_ending());
        self.fleet.close().await;
    }

    /// A sandbox that has not ended. It may be paused.
    fn find(&self, id: &str) -> Option<Arc<Instance>> {
        lock(&self.instances).get(id).filter(|instance| instance.is_alive()).cloned()
    }

    fn all(&self) -> Vec<Arc<Instance>> {
        lock(&self.instances).values().filter(|instance| instance.is_alive()).cloned().collect()
    }
}

/// A router for each of the services that share the port.
#[derive(Clone)]
struct Services {
    server: Arc<Server>,
    api: Router,
    envd: Router,
    interpreter: Router,
}

pub(crate) fn routes(server: Arc<Server>) -> Router {
    let control = merge_slashes(control::routes().with_state(server.clone()));
    // A signed URL names no sandbox, so its signature is tried against each.
    let signed_url =
        async |State::<Arc<Server>>(server), request| transfer::serve(&server.all(), request).await;
    let api = Router::new()
        .route(HEALTH_PATH, any("ok\n"))
        .route(transfer::PATH, any(signed_url))
        .route(crate::server::control::metrics::PATH, axum::routing::get(prometheus::page))
        .fallback_service(control.layer(from_fn_with_state(server.clone(), control::authorize)))
        .with_state(server.clone());
    let services = Services { server, api, envd: envd::routes(), interpreter: merge_slashes(code::routes()) };
    // Files have no size limit, and `read_json` has its own.
    Router::new().fallback(dispatch).layer(DefaultBodyLimit::disable()).with_state(services)
}

/// Picks the service by the sandbox and the port that the request names.
async fn dispatch(State(services): State<Services>, request: Request) -> Reply {
    let mut request = request.map(drain::on_drop);
    let Some(PortHost(port, id)) = addressed_port(&request)? else {
        return call(services.api, request).await;
    };
    let instance = services.server.find(&id).ok_or_else(|| Refusal::gone(&id, ""))?;
    if port == ENVD_PORT {
        request.extensions_mut().insert(instance);
        return call(services.envd, request).await;
    }
    let headers = request.headers();
    let needs_no_traffic_token =
        if port == INTERPRETER_PORT { instance.has_access_token(headers) } else { instance.is_public() };
    if !needs_no_traffic_token && !instance.has_traffic_token(headers) {
        return Err(Refusal::new(StatusCode::FORBIDDEN, "send this sandbox's E2B-Traffic-Access-Token"));
    }
    instance.wake().await?;
    if port == INTERPRETER_PORT {
        request.extensions_mut().insert(instance);
        return call(services.interpreter, request).await;
    }
    proxy::forward(&instance, port, services.server.key, request).await
}

async fn call(routes: Router, request: Request) -> Reply {
    let response = TowerToHyperService::new(routes).call(request);
    Ok(response.await.into_response())
}

/// Ignores repeated and trailing slashes, such as a base URL that ends in one leads to.
fn merge_slashes(routes: Router) -> Router {
    Router::new().fallback_service(routes).layer(map_request(async |mut request: Request| {
        let segments = Vec::from_iter(request.uri().path().split('/').filter(|it| !it.is_empty()));
        let query = request.uri().query().unwrap_or_default();
        if let Ok(uri) = format!("/{}?{query}", segments.join("/")).parse() {
            *request.uri_mut() = uri;
        }
        request
    }))
}

/// The host name counts first, so that a page from one sandbox cannot address anything else.
fn addressed_port(request: &Request) -> Reply<Option<PortHost>> {
    if let Some(port_host) = request.extensions().get::<PortHost>() {
        return Ok(Some(port_host.clone()));
    }
    let Some(id) = text(request.headers(), header::SANDBOX_ID) else { return Ok(None) };
    let port = text(request.headers(), header::SANDBOX_PORT).map_or(Ok(ENVD_PORT), str::parse);
    Ok(Some(PortHost(
        port.map_err(|_| Refusal::invalid("E2b-Sandbox-Port must be a port number"))?,
        id.into(),
    )))
}
