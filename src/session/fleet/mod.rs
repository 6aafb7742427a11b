//! A server's sandboxes: the default one, and those that callers launch.

mod default;
mod members;
mod pending;
mod pool;
mod preparation;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::task::JoinSet;

use super::{Session, launch};
use crate::audit::Warning;
use crate::backend::{self, Backend};
use crate::error::{Error, ErrorCode, Result};
use crate::plan::Workspace;
use crate::policy::{Basis, Config, Policy, Request};
use crate::sandbox::Sandbox;
use crate::sync::lock;
use members::Members;
pub(crate) use members::Summary;
use pending::Pending;
use pool::{Pool, Share, Spare};
pub(crate) use preparation::Wait;

const DEFAULT_LIFETIME: Duration = Duration::from_secs(600);
const QUIET: Duration = Duration::from_millis(500);

pub(crate) struct Fleet {
    config: Config,
    default: OnceCell<Session>,
    /// The same until it has started, on a back end that queues launches.
    default_pending: Mutex<Option<Pending>>,
    /// What a caller who asks for nothing special asks for.
    usual: Request,
    /// Whether callers can make contexts in the sandboxes that last.
    has_contexts: bool,
    pool: Arc<Pool>,
    members: Arc<Mutex<Members>>,
}

fn shut_down() -> Error {
    ErrorCode::SandboxNotRunning.because("the sandbox is not running: Tideyard is shutting down")
}

/// Its share is free only once the back end has ended it, since until then it may cost money.
async fn end_and_retire(members: &Mutex<Members>, id: &str, reason: &str) {
    let session = lock(members).running.get(id).map(|(session, _)| session.clone());
    if let Some(session) = session {
        session.end(reason).await;
        lock(members).retire(id);
    }
}

impl Fleet {
    pub fn new(config: Config, usual: Request) -> Self {
        Self {
            pool: Pool::new(config.fleet.clone()),
            usual: usual.for_warm_sandbox(&config.policy, false),
            config,
            default: OnceCell::new(),
            default_pending: Mutex::default(),
            has_contexts: true,
            members: Arc::default(),
        }
    }

    /// Without them, nothing is preloaded but for [`Self::throwaway`].
    pub fn with_contexts(self, has_contexts: bool) -> Self {
        Self { has_contexts, ..self }
    }

    pub fn policy(&self) -> &Policy {
        &self.config.policy
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    fn config_for(&self, request: &Request) -> Result<Config> {
        // What the default sandbox may not write, in the roots that it shares with the others.
        let guarded = self.default.get().filter(|_| self.shares_roots()).map(|it| &it.plan().git_paths[..]);
        self.config.for_request(request, guarded.unwrap_or_default())
    }

    fn shares_roots(&self) -> bool {
        self.policy().workspace.is_some() && !self.policy().writable_roots.is_empty()
    }

    /// Called once a sandbox has started, so that a host that cannot make any is not asked for many.
    fn keep_warm(&self) {
        if self.config.fleet.warm > 0 {
            self.pool
                .keep_warm(|| self.config_for(&self.usual).ok().map(|config| (self.usual.clone(), config)));
        }
    }

    /// Has the next launch like this one find its interpreter ready. Not on another machine, which costs money.
    fn keep_preloaded(&self, request: Request, like: &Session) {
        if !like.policy().preload.is_empty()
            && like.plan().workspace != Workspace::Copied
            && let Ok(config) = self.config_for(&request)
        {
            self.pool.keep_preloaded(request, config);
        }
    }

    async fn take_preloaded(&self, request: &Request, config: &Config) -> Option<(Session, Share)> {
        if config.policy.preload.is_empty() {
            return None;
        }
        let Spare { pending, share, .. } = self.pool.take_preloaded(request, &Basis::of(config))?;
        Some((pending.claim().await?, share))
    }

    /// The running sandbox with this id, or without one the default sandbox, with the host's latest changes.
    pub async fn get(&self, id: Option<&str>) -> Result<Session> {
        let session = match id {
            Some(id) => self.find(id)?,
            None => self.default_session().await?,
        };
        let remedy = if id.is_some() {
            "launch_sandbox starts a new one"
        } else {
            "only a restart of the server brings the default one back"
        };
        (session.sandbox().require_workspace())
            .and_then(|()| session.sandbox().require_running())
            .map_err(|error| error.advise(remedy))?;
        session.copy_in().await.map(|()| session)
    }

    pub fn find(&self, id: &str) -> Result<Session> {
        lock(&self.members).find(id)
    }

    pub async fn launch(&self, request: Request, lifetime: Option<Duration>, wait: &Wait) -> Result<Session> {
        if self.shares_roots() {
            self.default_session().await?;
        }
        let installs = !(request.packages.is_empty() && request.apt_packages.is_empty());
        let config = self.config_for(&request)?;
        let policy = &config.policy;
        let ceiling = policy.limits.lifetime.unwrap_or(Duration::MAX);
        if lifetime.is_some_and(|lifetime| lifetime > ceiling) {
            return Err(ErrorCode::PermissionDenied
                .because(format!(
                    "that is more than the operator's --lifetime of {} s",
                    ceiling.as_secs_f64()
                ))
                .advise("ask for that much or less"));
        }
        // First what the back end cannot do at all, since no flag would help with that.
        let backend = backend::select(&config)?;
        if installs && !self.policy().allow_install {
            return Err(ErrorCode::PermissionDenied.because("the operator has not allowed callers to install packages").advise("they can do so with --allow-install, or name the packages with --package and --apt-package"));
        }
        let (session, share) = self.obtain(&request, &config, &*backend, wait).await?;
        self.keep_warm();
        session.python().begin_installs()?;
        if self.has_contexts {
            session.contexts().preload();
            if request.is_impersonal() {
                self.keep_preloaded(request.for_warm_sandbox(self.policy(), false), &session);
            }
        }
        // A template's own lifetime takes the place of the default one.
        let usual =
            if policy.limits.lifetime == self.policy().limits.lifetime { DEFAULT_LIFETIME } else { ceiling };
        session.lifetime().shorten(lifetime.unwrap_or(usual));

        let mut members = lock(&self.members);
        if self.pool.is_closed() {
            return Err(shut_down());
        }
        members.running.insert(session.id().into(), (session.clone(), share));
        // However it comes to end, it is retired. Waiting for that keeps nothing alive.
        let (link, id, members) =
            (session.sandbox().link().clone(), session.id().to_owned(), Arc::downgrade(&self.members));
        tokio::spawn(async move {
            link.ended().await;
            if let Some(members) = members.upgrade() {
                Box::pin(end_and_retire(&members, &id, Sandbox::CLOSED)).await;
            }
            // After the last of a run of endings, the memory that they have freed goes back to the host.
            drop(link);
            let retired = || members.upgrade().map(|members| lock(&members).retired);
            let before = retired();
            tokio::time::sleep(QUIET).await;
            if before.is_some() && before == retired() {
                backend::release_memory();
            }
        });
        Ok(session)
    }

    /// Takes a warm sandbox that fits, or else starts a new one.
    async fn obtain(
        &self,
        request: &Request,
        config: &Config,
        backend: &dyn Backend,
        wait: &Wait,
    ) -> Result<(Session, Share)> {
        let wanted = request.for_warm_sandbox(self.policy(), backend.installs_packages());
        if request.is_impersonal()
            && let Some(preloaded) = self.take_preloaded(&wanted, config).await
        {
            return Ok(preloaded);
        }
        let (spare, is_new) = match self.pool.take(&wanted, config) {
            Some(spare) => (spare, false),
            None => {
                let share = self.share(config.policy.gpus.count).await?;
                if let Some(image) = self.pool.images.join(config)? {
                    image.finish(wait).await?;
                }
                if !backend.queues_launches() {
                    return Ok((Session::launch(config).await?, share));
                }
                // Without the caller's variables, since another caller may come to take it.
                let plain = self.config_for(&wanted)?;
                (Spare::new(wanted, Pending::start(&plain, &self.pool.images)?, share), true)
            }
        };
        match spare.pending.preparation.clone().finish(wait).await {
            Err(error) if error.code() == ErrorCode::Preparing => {
                self.pool.put_back(spare);
                return Err(error);
            }
            outcome => outcome?,
        }
        let session = match take_over(&spare.pending, &config.policy).await {
            Some(outcome) if is_new || outcome.is_ok() => outcome?,
            // It may have been lost so lately that nothing had noticed.
            _ => Session::launch(config).await?,
        };
        Ok((session, spare.share))
    }

    /// If none is free, this waits for those of the sandboxes that are ending.
    async fn share(&self, gpus: u32) -> Result<Share> {
        loop {
            let outcome = self.pool.share(gpus).await;
            let is_full = outcome.as_ref().is_err_and(|error| error.code() == ErrorCode::LimitReached);
            let Some(id) = is_full.then(|| lock(&self.members).ending()).flatten() else { return outcome };
            Box::pin(end_and_retire(&self.members, &id, Sandbox::CLOSED)).await;
        }
    }

    /// A sandbox like the default one, for one call. The caller counts it, and ends it.
    pub async fn throwaway(&self) -> Result<Session> {
        let config = self.config.derive(Policy::throwaway);
        let policy = &config.policy;
        // A workspace's guards and volumes are no part of a warm sandbox.
        if policy.workspace.is_some() || !policy.volumes.is_empty() {
            return Session::launch(&config).await;
        }
        let session = match self.take_for_one_call(policy).await {
            Some(session) => session,
            None => Session::launch(&config).await?,
        };
        self.keep_preloaded(self.usual.clone(), &session);
        Ok(session)
    }

    async fn take_for_one_call(&self, policy: &Policy) -> Option<Session> {
        if let Some((session, _)) = self.take_preloaded(&self.usual, &self.config).await {
            return Some(session);
        }
        let spare = self.pool.take(&self.usual, &self.config);
        self.keep_warm();
        let spare = spare?;
        spare.pending.preparation.clone().finish(&Wait::default()).await.ok()?;
        take_over(&spare.pending, policy).await?.ok()
    }

    /// Ending one that has ended is no error.
    pub async fn terminate(&self, id: &str) -> Result<()> {
        match self.find(id) {
            Err(error) if error.code() == ErrorCode::UnknownSandbox => return Err(error),
            _ => end_and_retire(&self.members, id, "it was terminated").await,
        }
        Ok(())
    }

    pub fn list(&self) -> Vec<Summary> {
        lock(&self.members).list()
    }

    /// Ends every sandbox, and returns the default one's last warnings.
    pub async fn close(&self) -> Vec<Warning> {
        let (spares, default_pending) = (self.pool.close(), lock(&self.default_pending).take());
        let launched: Vec<Session> =
            lock(&self.members).running.values().map(|(session, _)| session.clone()).collect();
        let all = launched.into_iter().chain(self.default.get().cloned());
        let mut endings: JoinSet<()> =
            all.map(|it| async move { it.end("Tideyard is shutting down").await }).collect();
        endings.spawn(spares);
        endings.extend(default_pending.map(Pending::discard));
        endings.join_all().await;
        match self.default.get() {
            Some(session) => session.sandbox().take_warnings().await,
            None => Vec::new(),
        }
    }
}

/// `None` if the warm sandbox has been lost.
async fn take_over(pending: &Pending, policy: &Policy) -> Option<Result<Session>> {
    let warm = pending.take()?;
    Some(async { launch::finish(warm.assign(policy)?).await }.await)
}
