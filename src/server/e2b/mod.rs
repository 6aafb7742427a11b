//! The E2B API, for its unmodified SDKs.
//!
//! One port serves what E2B spreads over many names. A request that names a sandbox and a port, by its
//! host name or by two headers, goes to that sandbox: to its agent (commands and files), to its code
//! interpreter, or to a server in it. Any other is for the control plane, and needs the API key.

mod code;
mod commands;
mod control;
mod create;
mod drain;
mod filesystem;
mod hosted;
mod listing;
mod metrics;
mod process;
mod proxy;
mod reply;
mod rpc;
mod transfer;
mod user;
mod warnings;
mod watch;

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use crate::e2b_wire::{self as wire, ENVD_PORT, INTERPRETER_PORT, header};
use crate::error::Result;
use crate::policy::Policy;
use crate::sandbox::fleet::Fleet;
use crate::server::http::{HEALTH_PATH, Site, Token, text};
use crate::sync::lock;
use hosted::Hosted;
use reply::{Refusal, Reply};

pub(crate) struct Server {
    fleet: Fleet,
    key: Token,
    /// What follows `PORT-ID.` in the name of a sandbox's port.
    domain: String,
    hosted: Mutex<HashMap<String, Arc<Hosted>>>,
    creations: create::Creations,
    /// Their package could not be installed, and sandboxes do without it.
    lacks_charts: AtomicBool,
}

impl Server {
    pub fn new(policy: Policy, key: Token, domain: String) -> Self {
        Self {
            fleet: Fleet::new(policy, create::plain_request()),
            key,
            domain,
            hosted: Mutex::default(),
            creations: Default::default(),
            lacks_charts: false.into(),
        }
    }

    /// Proves that a sandbox is confined, and returns what this host cannot give one.
    pub async fn self_check(&self) -> Result<Vec<String>> {
        tokio::task::spawn_blocking(|| {
            crate::host::store::Store::locate().map(|it| it.remove_abandoned_scratch())
        });
        let sandbox = self.fleet.launch(create::plain_request(), None).await?;
        let outcome = sandbox.self_check().await.map(|()| sandbox.notices().take_texts());
        self.fleet.terminate(sandbox.id()).await.and(outcome)
    }

    pub async fn close(&self) {
        self.all().iter().for_each(|hosted| hosted.doom());
        self.fleet.close().await;
    }

    /// A sandbox that has not ended. It may be paused.
    fn find(&self, id: &str) -> Option<Arc<Hosted>> {
        lock(&self.hosted).get(id).filter(|hosted| hosted.is_alive()).cloned()
    }

    fn all(&self) -> Vec<Arc<Hosted>> {
        lock(&self.hosted).values().filter(|hosted| hosted.is_alive()).cloned().collect()
    }
}

pub(crate) fn routes(server: Arc<Server>) -> Router {
    let answer = async |State(server), request: Request| {
        route(server, request.map(drain::on_drop)).await.into_response()
    };
    // Files have no limit, and all else is read with one.
    Router::new().fallback(answer).layer(DefaultBodyLimit::disable()).with_state(server)
}

async fn route(server: Arc<Server>, request: Request) -> Reply {
    let Some(Site(port, id)) = site_of(&request)? else {
        return match request.uri().path() {
            HEALTH_PATH => Ok("ok\n".into_response()),
            // A signed URL names no sandbox. Its signature tells.
            transfer::PATH => transfer::serve(&server.all(), request).await,
            _ if server.key.admits(text(request.headers(), header::API_KEY)) => {
                control::serve(server, request).await
            }
            _ => Err(Refusal::new(
                StatusCode::UNAUTHORIZED,
                "send X-API-Key (the SDKs' E2B_API_KEY), with TIDEYARD_TOKEN or the key in the server's first lines",
            )),
        };
    };
    let hosted = server.find(&id).ok_or_else(|| Refusal::gone(&id, ""))?;
    let (headers, path) = (request.headers(), request.uri().path());
    let has_access = Token::new(Some(&hosted.access_token)).admits(text(headers, header::ACCESS_TOKEN));
    let has_traffic = Token::new(Some(&hosted.traffic_token)).admits(text(headers, header::TRAFFIC_TOKEN));
    match port {
        ENVD_PORT if path == transfer::PATH => return transfer::serve(&[hosted], request).await,
        ENVD_PORT if !has_access => {
            return Err(Refusal::new(StatusCode::UNAUTHORIZED, "send this sandbox's X-Access-Token"));
        }
        ENVD_PORT => {}
        INTERPRETER_PORT if has_access => {}
        _ if has_traffic || (port != INTERPRETER_PORT && hosted.is_public()) => {}
        _ => return Err(Refusal::new(StatusCode::FORBIDDEN, "send this sandbox's E2B-Traffic-Access-Token")),
    }
    hosted.wake().await?;
    match port {
        ENVD_PORT => agent(hosted, request).await,
        INTERPRETER_PORT => Ok(code::serve(hosted, request).await),
        _ => proxy::forward(&hosted, port, server.key, request).await,
    }
}

/// The host name counts first, so that a page from one sandbox cannot address anything else.
fn site_of(request: &Request) -> Reply<Option<Site>> {
    if let Some(site) = request.extensions().get::<Site>() {
        return Ok(Some(site.clone()));
    }
    let Some(id) = text(request.headers(), header::SANDBOX_ID) else { return Ok(None) };
    let port = text(request.headers(), header::SANDBOX_PORT).map_or(Ok(ENVD_PORT), str::parse);
    Ok(Some(Site(port.map_err(|_| Refusal::invalid("E2b-Sandbox-Port must be a port number"))?, id.into())))
}

async fn agent(hosted: Arc<Hosted>, request: Request) -> Reply<Response> {
    let path = request.uri().path().to_owned();
    if let Some(method) = path.strip_prefix(wire::process::SERVICE) {
        Ok(rpc::serve(request, async |call| process::serve(hosted, method, call).await).await)
    } else if let Some(method) = path.strip_prefix(wire::filesystem::SERVICE) {
        Ok(rpc::serve(request, async |call| filesystem::serve(hosted, method, call).await).await)
    } else if path == "/health" {
        Ok(StatusCode::NO_CONTENT.into_response())
    } else {
        Err(Refusal::unsupported(format!("the agent's route {path:.100}")))
    }
}
