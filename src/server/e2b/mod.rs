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
mod egress_proxy;
mod envd;
mod filesystem;
mod header_rules;
mod https_ports;
mod instance;
mod lifecycle;
mod listing;
mod logs;
mod metrics;
mod process;
mod prometheus;
mod proxy;
mod record;
mod repeats;
mod reply;
mod rpc;
mod secrets;
mod snapshots;
mod start;
pub(crate) mod state;
mod stored;
mod templates;
mod transfer;
mod uploads;
mod user;
mod volumes;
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
use futures_util::future::join_all;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;

use crate::e2b_wire::{ENVD_PORT, INTERPRETER_PORT, header};
use crate::error::Result;
use crate::plan::Workspace;
use crate::policy::Config;
use crate::server::http::{HEALTH_PATH, PortHost, Token, text};
use crate::session::fleet::{Fleet, Wait};
use crate::sync::lock;
use reply::{Refusal, Reply};
use state::StateDirectory;
use stored::StoredSandbox;

pub(crate) struct Server {
    fleet: Fleet,
    key: Token,
    /// What follows `PORT-ID.` in the name of a sandbox's port.
    domain: String,
    /// What `--base-url` says.
    public_url: Option<String>,
    state: Arc<StateDirectory>,
    /// Whether the back end has its sandboxes' files on this machine, so that they can outlast the server.
    has_local_files: bool,
    sandboxes: Mutex<HashMap<String, Arc<StoredSandbox>>>,
    /// Each creation that is under way holds a clone.
    launching: Arc<()>,
    creations: create::Creations,
    answers: repeats::Answers,
    secrets: secrets::Store,
    templates: templates::Templates,
    volumes: volumes::Volumes,
}

impl Server {
    /// Takes over the sandboxes, templates, secrets and volumes in `state`.
    pub fn open(
        config: Config,
        key: Token,
        domain: String,
        public_url: Option<String>,
        state: Arc<StateDirectory>,
    ) -> Result<Arc<Self>> {
        let has_local_files = crate::backend::capabilities(&config)?.workspace == Workspace::Mounted;
        let server = Arc::new(Self {
            secrets: secrets::Store::open(&state),
            templates: templates::Templates::open(&state)?,
            volumes: volumes::Volumes::open(&state, &config.fleet.volumes)?,
            fleet: Fleet::new(config, create::plain_request(&state)),
            key,
            domain,
            public_url,
            state,
            has_local_files,
            sandboxes: Mutex::default(),
            launching: Arc::default(),
            creations: Default::default(),
            answers: Default::default(),
        });
        for record in server.state.sandboxes() {
            server.adopt(record);
        }
        server.sweep_volumes();
        Ok(server)
    }

    /// Proves that a sandbox is confined, and returns what this host cannot give one.
    pub async fn self_check(&self) -> Result<Vec<String>> {
        tokio::task::spawn_blocking(|| {
            crate::host::store::Store::locate().map(|it| it.remove_abandoned_scratch())
        });
        tokio::spawn(state::sweep_images());
        let session = self.fleet.launch(create::plain_request(&self.state), None, &Wait::default()).await?;
        let outcome =
            crate::sandbox::self_check(session.sandbox()).await.map(|()| session.notices().take_texts());
        self.fleet.terminate(session.id()).await.and(outcome)
    }

    /// Ends every process. The sandboxes' files and records stay, for the next server.
    pub async fn close(&self) {
        self.templates.close();
        let stopped = Vec::from_iter(self.all().into_iter().filter_map(|it| Some((it.detach()?, it))));
        let _uploads = join_all(stopped.iter().map(|(instance, _)| instance.hold_uploads())).await;
        self.fleet.close().await;
        stopped.iter().for_each(|(instance, sandbox)| self.keep_log(sandbox, instance));
    }

    /// How many sandboxes there are, running or paused.
    pub fn sandbox_count(&self) -> usize {
        self.all().len()
    }

    /// A sandbox that has not ended. It may be paused.
    fn find(&self, id: &str) -> Option<Arc<StoredSandbox>> {
        lock(&self.sandboxes).get(id).filter(|sandbox| sandbox.exists()).cloned()
    }

    fn all(&self) -> Vec<Arc<StoredSandbox>> {
        lock(&self.sandboxes).values().filter(|sandbox| sandbox.exists()).cloned().collect()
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
    let control = control::routes().layer(from_fn_with_state(server.clone(), repeats::answer_once));
    let control = merge_slashes(control.with_state(server.clone()));
    // A signed URL names no sandbox, so its signature is tried against each.
    let signed_url =
        async |State::<Arc<Server>>(server), request| transfer::serve(&server, &server.all(), request).await;
    let api = Router::new()
        .route(HEALTH_PATH, any("ok\n"))
        .route(transfer::PATH, any(signed_url))
        .route(crate::server::control::metrics::PATH, axum::routing::get(prometheus::page))
        .merge(volumes::content::routes())
        .merge(templates::uploads::routes())
        .fallback_service(control.layer(from_fn_with_state(server.clone(), control::authorize)))
        .with_state(server.clone());
    let envd = envd::routes(&server);
    let services = Services { server, api, envd, interpreter: merge_slashes(code::routes()) };
    // Files have no size limit, and `read_json` has its own.
    Router::new().fallback(dispatch).layer(DefaultBodyLimit::disable()).with_state(services)
}

/// Picks the service by the sandbox and the port that the request names.
async fn dispatch(State(services): State<Services>, request: Request) -> Reply {
    let mut request = request.map(drain::on_drop);
    let Some(PortHost(port, id)) = addressed_port(&request)? else {
        return call(services.api, request).await;
    };
    let sandbox = services.server.find(&id).ok_or_else(|| Refusal::gone(&id, ""))?;
    if port == ENVD_PORT {
        request.extensions_mut().insert(sandbox);
        return call(services.envd, request).await;
    }
    let headers = request.headers();
    let needs_no_traffic_token =
        if port == INTERPRETER_PORT { sandbox.has_access_token(headers) } else { sandbox.is_public() };
    if !needs_no_traffic_token && !sandbox.has_traffic_token(headers) {
        return Err(Refusal::new(StatusCode::FORBIDDEN, "send this sandbox's E2B-Traffic-Access-Token"));
    }
    let instance = services.server.wake(&sandbox).await?;
    if port == INTERPRETER_PORT {
        request.extensions_mut().insert(instance);
        return call(services.interpreter, request).await;
    }
    proxy::forward(&sandbox, &instance, port, services.server.key, request).await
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
