//! Turns a request for a sandbox into one, within the operator's ceiling.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::StatusCode;
use tokio::sync::OnceCell;

use super::Server;
use super::header_rules::HeaderRules;
use super::instance::Instance;
use super::reply::{Refusal, Reply};
use super::user::HOME;
use crate::e2b_wire::control::{Network, NewSandbox};
use crate::error::{ErrorCode, suggestion};
use crate::policy::built_in::CODE_INTERPRETER;
use crate::policy::network::Narrowing;
use crate::policy::{Config, Policy, Request};
use crate::session::Session;
use crate::session::fleet::Wait;
use crate::sync::lock;

/// E2B's template ids, each with the Tideyard template that it maps to. The config file's take precedence.
const BUILT_IN: [(&str, Option<&str>); 2] = [("base", None), (CODE_INTERPRETER, Some(CODE_INTERPRETER))];
/// How long a creation waits for packages, before the timeout starts. The SDKs give up after 60 s.
const INSTALL_TIMEOUT: Duration = Duration::from_secs(45);
const ALL_TRAFFIC: &str = "0.0.0.0/0";

/// By idempotency key: the request that made a sandbox, and that sandbox, for as long as it lives.
#[derive(Default)]
pub struct Creations(Mutex<HashMap<String, Arc<Creation>>>);

type Creation = OnceCell<(NewSandbox, Arc<Instance>)>;

pub fn plain_request() -> Request {
    Request {
        workdir: Some(HOME.into()),
        home: Some(HOME.into()),
        may_set_headers: true,
        ..Request::default()
    }
}

impl Server {
    /// A request that repeats an earlier one's `key` gets the same sandbox.
    pub(super) async fn create(
        self: &Arc<Self>,
        requested: NewSandbox,
        default_timeout: u32,
        key: Option<&str>,
    ) -> Reply<Arc<Instance>> {
        let Some(key) = key else { return self.launch(requested, default_timeout, None).await };
        let cell = lock(&self.creations.0).entry(key.into()).or_default().clone();
        let launch = async || {
            let instance = self.launch(requested.clone(), default_timeout, Some(key.into())).await?;
            Reply::Ok((requested.clone(), instance))
        };
        match cell.get_or_try_init(launch).await {
            Ok((first, instance)) if *first == requested => Ok(instance.clone()),
            Ok(_) => Err(Refusal::idempotency_mismatch()),
            Err(refusal) => {
                // Unless another request with the key is waiting for its turn.
                lock(&self.creations.0).retain(|it, cell| it != key || Arc::strong_count(cell) > 2);
                Err(refusal)
            }
        }
    }

    async fn launch(
        self: &Arc<Self>,
        mut requested: NewSandbox,
        default_timeout: u32,
        key: Option<String>,
    ) -> Reply<Arc<Instance>> {
        refuse_unsupported(&requested)?;
        let ceiling = self.fleet.config();
        let network = requested.network.clone().unwrap_or_default();
        let narrowing = narrowing(&network, requested.allow_internet_access, &ceiling.policy)?;
        let headers = HeaderRules::new(network.rules.as_ref(), &ceiling.policy.network, &self.secrets)?;
        let template = template(&requested.template_id, ceiling)?;
        let mounts = requested.volume_mounts.iter().flatten();
        let request = Request {
            template,
            memory: requested.memory_mb.map(|mebibytes| u64::from(mebibytes) << 20),
            cpus: requested.cpu_count.map(f64::from),
            env: std::mem::take(&mut requested.env_vars),
            volumes: mounts.map(|it| (it.path.clone(), it.name.clone())).collect(),
            ..plain_request()
        };
        // The fleet checks this against the operator's --lifetime. After that, `Instance` enforces the timeout.
        let lifetime = requested.timeout.map(|it| Duration::from_secs(it.max(1).into()));
        let launched = self.fleet.launch(request, lifetime, &Wait::default()).await;
        let session = launched.map_err(|error| match error.code() {
            ErrorCode::LimitReached if self.all().len() >= ceiling.fleet.max_sandboxes as usize => Refusal::new(
                StatusCode::TOO_MANY_REQUESTS,
                format!(
                    "{} sandboxes are running or paused, which is the operator's --max-sandboxes; kill one",
                    ceiling.fleet.max_sandboxes
                ),
            ),
            ErrorCode::SandboxNotRunning => Refusal::new(StatusCode::SERVICE_UNAVAILABLE, error),
            _ => error.into(),
        })?;
        let timeout = requested.timeout.unwrap_or(default_timeout);
        session.lifetime().extend_to_limit();
        let installed = match narrow(&session, narrowing, headers) {
            Ok(()) => await_packages(&session).await,
            refused => refused,
        };
        let instance = match installed.and_then(|()| Instance::new(session.clone(), requested, timeout)) {
            Ok(instance) => Arc::new(instance),
            Err(error) => {
                self.fleet.terminate(session.id()).await?;
                return Err(match error.code() {
                    ErrorCode::InstallFailed => error.advise("the template `base` adds no packages").into(),
                    _ => error.into(),
                });
            }
        };
        lock(&self.instances).insert(session.id().into(), instance.clone());
        let (server, supervised) = (self.clone(), instance.clone());
        tokio::spawn(async move {
            supervised.supervise().await;
            lock(&server.instances).remove(session.id());
            key.iter().for_each(|key| _ = lock(&server.creations.0).remove(key));
        });
        Ok(instance)
    }
}

/// What takes too long goes on in the background, and commands wait for it.
async fn await_packages(session: &Session) -> crate::error::Result<()> {
    tokio::time::timeout(INSTALL_TIMEOUT, session.python().installed(false)).await.unwrap_or(Ok(()))
}

fn template(id: &str, ceiling: &Config) -> Reply<Option<String>> {
    // A tag picks one of a template's builds, and ours have one.
    let name = id.strip_suffix(":latest").or(id.strip_suffix(":default")).unwrap_or(id);
    if ceiling.templates().any(|known| known == name) {
        return Ok(Some(name.into()));
    }
    if let Some((_, ours)) = BUILT_IN.iter().find(|(known, _)| *known == name) {
        return Ok(ours.map(str::to_owned));
    }
    if id.is_empty() {
        return Err(Refusal::invalid("`templateID` is required; `base` is the plain one"));
    }
    let known = Vec::from_iter(BUILT_IN.iter().map(|(name, _)| *name).chain(ceiling.templates()));
    let id = String::from_iter(id.chars().take(100));
    let message = format!(
        "template '{id}' not found (there are: {}); [templates.NAME] in the config file makes one{}",
        known.join(", "),
        suggestion(&id, known.iter().copied())
    );
    Err(Refusal::new(StatusCode::NOT_FOUND, message))
}

fn refuse_unsupported(requested: &NewSandbox) -> Reply<()> {
    if requested.mcp.is_some() {
        // In the words that the SDKs have for this.
        let refusal = Refusal::unsupported("`mcp`, whose job `tideyard wrap` does");
        return Err(Refusal::new(
            refusal.status,
            format!("Failed to start MCP gateway: {}", refusal.message),
        ));
    }
    if requested.iam.as_ref().and_then(|iam| iam.get("tokens")?.as_object()).is_some_and(|it| !it.is_empty())
    {
        return Err(Refusal::unsupported("workload identity (`iam`)"));
    }
    refuse_reboot(requested.auto_pause_memory)
}

pub fn refuse_reboot(keeps_memory: Option<bool>) -> Reply<()> {
    match keeps_memory {
        Some(false) => {
            Err(Refusal::unsupported("filesystem-only pauses and reboots, as a pause keeps the memory"))
        }
        _ => Ok(()),
    }
}

pub fn narrow(session: &Session, narrowing: Narrowing, headers: HeaderRules) -> crate::error::Result<()> {
    if session.sandbox().bypasses_gateway() && (narrowing.denies_any() || !headers.is_empty()) {
        return Err(ErrorCode::Unsupported
            .because("this back end lets traffic out by itself, so a sandbox's own network rules cannot be enforced")
            .advise("with --network-mode proxy they can"));
    }
    if session.sandbox().has_open_network() && narrowing.denies_any() {
        return Err(ErrorCode::Unsupported
            .because("this sandbox's network is open, so its own network rules cannot be enforced")
            .advise("they take a cluster that enforces NetworkPolicies"));
    }
    session.sandbox().gateway().narrow(narrowing);
    session.sandbox().gateway().set_header_rules(Arc::new(headers));
    Ok(())
}

/// Internet access means what the operator allows, and is never refused, since some SDKs always ask for it.
pub fn narrowing(network: &Network, internet: Option<bool>, ceiling: &Policy) -> Reply<Narrowing> {
    let unsupported = [
        (network.egress_proxy.is_some(), "egressProxy"),
        (network.dns_servers.as_ref().is_some_and(|it| !it.is_empty()), "dnsServers"),
        (network.https_ports.as_ref().is_some_and(|it| !it.is_empty()), "httpsPorts"),
        (network.expose_localhost_ports == Some(false), "exposeLocalhostPorts"),
    ];
    if let Some((_, name)) = unsupported.iter().find(|(is_set, _)| *is_set) {
        return Err(Refusal::unsupported(format!("the network setting `{name}`")));
    }
    if network.mask_request_host.as_ref().is_some_and(|it| !it.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Err(Refusal::invalid("`maskRequestHost` must be a host, such as localhost:${PORT}"));
    }
    let mut denied = network.deny_out.clone().unwrap_or_default();
    denied.extend((internet == Some(false)).then(|| ALL_TRAFFIC.into()));
    Ok(Narrowing::new(network.allow_out.as_deref().unwrap_or_default(), &denied, &ceiling.network)?)
}
