//! Turns a request for a sandbox into one, within the operator's ceiling.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::StatusCode;
use jiff::Timestamp;
use tokio::sync::OnceCell;

use super::header_rules::HeaderRules;
use super::instance::Instance;
use super::lifecycle::COLD_STARTS;
use super::record::{Creation, Record};
use super::reply::{Refusal, Reply};
use super::state::StateDirectory;
use super::stored::StoredSandbox;
use super::user::HOME;
use super::{Server, egress_proxy};
use crate::audit::WarningKind;
use crate::e2b_wire::control::{Network, NewSandbox};
use crate::error::ErrorCode;
use crate::gateway::EgressProxy;
use crate::policy::built_in::CODE_INTERPRETER;
use crate::policy::network::Narrowing;
use crate::policy::{Kept, Policy, Request};
use crate::session::Session;
use crate::session::fleet::Wait;
use crate::sync::lock;

/// How long a creation waits for packages, before the timeout starts. The SDKs give up after 60 s.
const INSTALL_TIMEOUT: Duration = Duration::from_secs(45);
/// How long a sandbox that has files of its own waits for its start command.
const RESTART_TIMEOUT: Duration = Duration::from_secs(45);
const ALL_TRAFFIC: &str = "0.0.0.0/0";

/// By idempotency key: the sandbox that was made with it, for as long as that exists.
#[derive(Default)]
pub struct Creations(Mutex<HashMap<String, Arc<OnceCell<Arc<StoredSandbox>>>>>);

impl Creations {
    pub fn remember(&self, sandbox: &Arc<StoredSandbox>) {
        if let Some(creation) = &sandbox.record().creation {
            lock(&self.0).entry(creation.key.clone()).or_insert_with(|| Arc::new(sandbox.clone().into()));
        }
    }

    pub fn forget(&self, sandbox: &StoredSandbox) {
        sandbox.record().creation.iter().for_each(|it| _ = lock(&self.0).remove(&it.key));
    }
}

/// What a caller has set for its sandbox's way out.
pub struct NetworkRules {
    narrowing: Narrowing,
    headers: HeaderRules,
    proxy: Option<EgressProxy>,
}

pub fn plain_request(state: &StateDirectory) -> Request {
    Request {
        workdir: Some(HOME.into()),
        home: Some(HOME.into()),
        kept: Some(Kept { parent: state.files(), id: None }),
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
    ) -> Reply<Arc<StoredSandbox>> {
        let creation = key.map(|key| Creation::new(key, &requested));
        let launch = async || {
            self.refuse_unsupported(&requested)?;
            egress_proxy::check(requested.network.as_ref(), &self.fleet.policy().network).await?;
            let timeout = requested.timeout.unwrap_or(default_timeout);
            let volumes = self.volumes.to_mount(requested.volume_mounts.as_deref().unwrap_or_default())?;
            let record = Record { volumes, creation: creation.clone(), ..self.record_for(requested).await? };
            self.launch_new(record, timeout).await
        };
        let Some(key) = key else { return launch().await };
        let cell = lock(&self.creations.0).entry(key.into()).or_default().clone();
        match cell.get_or_try_init(launch).await {
            Ok(sandbox) if sandbox.record().creation == creation => Ok(sandbox.clone()),
            Ok(_) => Err(Refusal::idempotency_mismatch()),
            Err(refusal) => {
                // Unless another request with the key is waiting for its turn.
                lock(&self.creations.0).retain(|it, cell| it != key || Arc::strong_count(cell) > 2);
                Err(refusal)
            }
        }
    }

    /// Starts a sandbox, and stores it. A `record` that has an id starts on the files under that id, which
    /// are removed if this fails.
    pub(super) async fn launch_new(
        self: &Arc<Self>,
        mut record: Record,
        timeout: u32,
    ) -> Reply<Arc<StoredSandbox>> {
        // The fleet checks this against the operator's --lifetime. After that, the record has the timeout.
        let lifetime = record.requested.timeout.map(|it| Duration::from_secs(it.max(1).into()));
        let launched = async {
            let _place = self.reserve_place()?;
            let instance = self.launch(&mut record, lifetime).await?;
            record.started = Timestamp::now();
            record.latest_end = instance.session.expires_at().and_then(|time| time.try_into().ok());
            record.run_for(timeout);
            if let Err(error) = self.save(&record).await {
                self.fleet.terminate(&record.id).await?;
                return Err(error.into());
            }
            let sandbox = self.adopt(record.clone());
            self.attach(&sandbox, instance);
            Ok(sandbox)
        };
        let launched: Reply<_> = launched.await;
        if launched.is_err() && !record.id.is_empty() {
            self.state.remove_files(&record.id).await;
        }
        launched
    }

    /// The fleet counts the sandboxes that have processes, and this also builds and those that have only files.
    pub(super) fn reserve_place(&self) -> Reply<Arc<()>> {
        let (place, most) = (self.launching.clone(), self.fleet.config().fleet.max_sandboxes);
        let launching = Arc::strong_count(&place) - 1;
        let is_over = |count: usize| count + launching > most as usize;
        // To leave out those that have expired takes a look at each.
        let listed = lock(&self.sandboxes).len();
        if is_over(listed) && is_over(self.sandbox_count()) { Err(self.too_many()) } else { Ok(place) }
    }

    /// Some clients wait for a place only on E2B's words, "maximum number of concurrent".
    fn too_many(&self) -> Refusal {
        let most = self.fleet.config().fleet.max_sandboxes;
        let message = format!(
            "{most} sandboxes are running, paused or being built, which is the maximum number of concurrent ones \
             under the operator's --max-sandboxes; kill one"
        );
        Refusal::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    /// Boots a sandbox, and runs its template's start command. Where the sandbox has files of its own, a failure of
    /// that is only a warning, so that they can still be reached.
    pub(super) async fn launch(
        self: &Arc<Self>,
        record: &mut Record,
        lifetime: Option<Duration>,
    ) -> Reply<Arc<Instance>> {
        let origin = record.origin.clone().unwrap_or_default();
        let is_pristine = record.id.is_empty() && origin.source.is_none();
        let instance = self.boot(record, lifetime).await?;
        let Some(start) = origin.start else { return Ok(instance) };
        let limit = if is_pristine { Duration::MAX } else { RESTART_TIMEOUT };
        let started = tokio::time::timeout(limit, start.run(&instance, Arc::new(|_: &str| {}))).await;
        match started
            .unwrap_or_else(|_| Err(ErrorCode::Io.because("the template's ready command still fails")))
        {
            Ok(()) => {}
            Err(error) if is_pristine => {
                self.discard(&record.id).await;
                return Err(error.into());
            }
            Err(error) => instance.session.notices().add(WarningKind::Files, &error.to_string()),
        }
        Ok(instance)
    }

    /// Ends a sandbox that has no record, and removes its files.
    pub(super) async fn discard(&self, id: &str) {
        // This fails only if the fleet has let go of it long ago.
        let _ = self.fleet.terminate(id).await;
        self.state.remove_files(id).await;
    }

    /// Starts the processes of a new or a stored sandbox, if this server's ceiling allows all that `record` asks
    /// for. It fills in what the sandbox has got.
    pub(super) async fn boot(
        self: &Arc<Self>,
        record: &mut Record,
        lifetime: Option<Duration>,
    ) -> Reply<Arc<Instance>> {
        let (ceiling, requested) = (self.fleet.config(), &record.requested);
        let rules = self.network_rules(requested, &ceiling.policy)?;
        let origin = record.origin.as_ref();
        let request = Request {
            has_own_packages: origin.is_some_and(|it| it.has_own_packages),
            memory: requested.memory_mb.map(|mebibytes| u64::from(mebibytes) << 20),
            cpus: requested.cpu_count.map(f64::from),
            env: requested.env_vars.clone(),
            image: record.image.clone(),
            volumes: record.volumes.clone(),
            callers_volumes: self.volumes.made_by_callers(record.volumes.values()),
            kept: Some(Kept {
                parent: self.state.files(),
                id: Some(record.id.clone()).filter(|it| !it.is_empty()),
            }),
            ..self.settings_of(origin.map_or(&requested.template_id, |it| &it.settings))?
        };
        let is_code_interpreter = request.template.as_deref() == Some(CODE_INTERPRETER);
        let launched = self.fleet.launch(request, lifetime, &Wait::default()).await;
        let session = launched.map_err(|error| match error.code() {
            ErrorCode::LimitReached if self.sandbox_count() >= ceiling.fleet.max_sandboxes as usize => {
                self.too_many()
            }
            ErrorCode::SandboxNotRunning => Refusal::new(StatusCode::SERVICE_UNAVAILABLE, error),
            _ => error.into(),
        })?;
        session.lifetime().extend_to_limit();
        let installed = match narrow(&session, rules) {
            Ok(()) => await_packages(&session).await,
            refused => refused,
        };
        if let Err(error) = installed.and_then(|()| session.sandbox().claim_kept_files()) {
            self.fleet.terminate(session.id()).await?;
            return Err(match error.code() {
                ErrorCode::InstallFailed => error.advise("the template `base` adds no packages").into(),
                _ => error.into(),
            });
        }
        if is_code_interpreter {
            super::code::inside::answer_health_checks(session.sandbox());
        }
        let instance = Instance::new(session, record.origin.clone().unwrap_or_default());
        record.id = instance.session.id().into();
        record.image = instance.session.sandbox().image().map(|it| it.id().into());
        record.backend = instance.session.sandbox().capabilities().name.into();
        (record.cpu_count, record.memory_mb) = (instance.cpu_count(), (instance.memory() >> 20) as u32);
        Ok(instance.into())
    }

    pub(super) fn network_rules(&self, requested: &NewSandbox, ceiling: &Policy) -> Reply<NetworkRules> {
        let network = requested.network.clone().unwrap_or_default();
        let narrowing = narrowing(&network, requested.allow_internet_access, ceiling)?;
        let headers =
            HeaderRules::new(network.rules.as_ref(), &ceiling.network, &self.domain, &self.secrets)?;
        Ok(NetworkRules { narrowing, headers, proxy: egress_proxy::parse(Some(&network), &ceiling.network)? })
    }

    fn refuse_unsupported(&self, requested: &NewSandbox) -> Reply<()> {
        refuse_cloud_services(requested)?;
        if requested.auto_pause_memory != Some(false) {
            return Ok(());
        }
        if requested.auto_resume.as_ref().is_some_and(|it| it.enabled) {
            return Err(Refusal::invalid(
                "traffic does not resume a filesystem-only pause, so drop `autoResume`",
            ));
        }
        self.require_all_files_kept(COLD_STARTS)
    }
}

/// What takes too long goes on in the background, and commands wait for it.
async fn await_packages(session: &Session) -> crate::error::Result<()> {
    tokio::time::timeout(INSTALL_TIMEOUT, session.python().installed(false)).await.unwrap_or(Ok(()))
}

fn refuse_cloud_services(requested: &NewSandbox) -> Reply<()> {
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
    Ok(())
}

pub fn narrow(session: &Session, rules: NetworkRules) -> crate::error::Result<()> {
    let NetworkRules { narrowing, headers, proxy } = rules;
    let confines = narrowing.denies_any() || proxy.is_some();
    if session.sandbox().bypasses_gateway() && (confines || !headers.is_empty()) {
        return Err(ErrorCode::Unsupported
            .because("this back end lets traffic out by itself, so a sandbox's own network rules cannot be enforced")
            .advise("with --network-mode proxy they can"));
    }
    if session.sandbox().has_open_network() && confines {
        return Err(ErrorCode::Unsupported
            .because("this sandbox's network is open, so its own network rules cannot be enforced")
            .advise("they take a cluster that enforces NetworkPolicies"));
    }
    // First, so that no host that the new rules allow is reached without it.
    session.sandbox().gateway().set_egress_proxy(proxy);
    session.sandbox().gateway().narrow(narrowing);
    session.sandbox().gateway().set_header_rules(Arc::new(headers));
    Ok(())
}

/// Internet access means what the operator allows, and is never refused, since some SDKs always ask for it.
fn narrowing(network: &Network, internet: Option<bool>, ceiling: &Policy) -> Reply<Narrowing> {
    if network.https_ports.iter().flatten().any(|port| [0, crate::e2b_wire::ENVD_PORT].contains(port)) {
        return Err(Refusal::invalid(
            "`httpsPorts` cannot hold 0 or the agent's port; list your own servers'",
        ));
    }
    let servers = network.dns_servers.as_deref().unwrap_or_default();
    if servers.iter().any(|it| it.parse::<std::net::Ipv4Addr>().is_err()) {
        return Err(Refusal::invalid("`dnsServers` must be IPv4 addresses, such as 1.1.1.1"));
    }
    if network.mask_request_host.as_ref().is_some_and(|it| !it.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Err(Refusal::invalid("`maskRequestHost` must be a host, such as localhost:${PORT}"));
    }
    let mut denied = network.deny_out.clone().unwrap_or_default();
    denied.extend((internet == Some(false)).then(|| ALL_TRAFFIC.into()));
    let mut allowed = network.allow_out.clone().unwrap_or_default();
    if Narrowing::new(&allowed, &denied, &ceiling.network)?.allows_names() {
        allowed.extend_from_slice(servers);
    }
    Ok(Narrowing::new(&allowed, &denied, &ceiling.network)?)
}
