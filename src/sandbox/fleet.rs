//! A server's sandboxes: the default one, and those that callers launch.

mod default;
mod members;
mod pending;
mod pool;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::task::JoinSet;

use super::Sandbox;
use super::preparation::Wait;
use crate::audit::Warning;
use crate::backend::{self, Backend};
use crate::error::{Error, ErrorCode, Result};
use crate::policy::{Policy, Request};
use crate::sync::lock;
use members::Members;
pub(crate) use members::Summary;
use pending::Pending;
use pool::{Pool, Share, Spare};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(600);
const QUIET: Duration = Duration::from_millis(500);

pub(crate) struct Fleet {
    policy: Policy,
    default: OnceCell<Sandbox>,
    /// Its place, until it has started, on a back end that queues launches.
    default_place: Mutex<Option<Pending>>,
    /// What a caller who asks for nothing special asks for.
    usual: Request,
    pool: Arc<Pool>,
    members: Arc<Mutex<Members>>,
}

fn shut_down() -> Error {
    ErrorCode::SandboxNotRunning.because("the sandbox is not running: Tideyard is shutting down")
}

/// Its share is free only once the back end has ended it, since until then it may cost money.
async fn clear_away(members: &Mutex<Members>, id: &str, reason: &str) {
    let sandbox = lock(members).running.get(id).map(|(sandbox, _)| sandbox.clone());
    if let Some(sandbox) = sandbox {
        sandbox.end(reason).await;
        lock(members).retire(id);
    }
}

impl Fleet {
    pub fn new(policy: Policy, usual: Request) -> Self {
        Self {
            pool: Pool::new(&policy),
            usual: usual.for_place(&policy, false),
            policy,
            default: OnceCell::new(),
            default_place: Mutex::default(),
            members: Arc::default(),
        }
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// What the default sandbox may not write, in the roots that it shares with the others.
    fn guarded<'a>(&self, default: Option<&'a Sandbox>) -> &'a [PathBuf] {
        default.filter(|_| self.shares_roots()).map_or(&[], |it| &it.0.layout.git_paths)
    }

    fn shares_roots(&self) -> bool {
        self.policy.workspace.is_some() && !self.policy.writable_roots.is_empty()
    }

    /// Called once a sandbox has started, so that a host that cannot make any is not asked for many.
    fn keep_warm(&self) {
        if self.policy.warm > 0 {
            let policy = || self.policy.for_request(self.usual.clone(), self.guarded(self.default.get()));
            self.pool.keep_warm(|| policy().ok().map(|policy| (self.usual.clone(), policy)));
        }
    }

    /// The running sandbox with this id, or without one the default sandbox, with the host's latest changes.
    pub async fn get(&self, id: Option<&str>) -> Result<Sandbox> {
        let sandbox = match id {
            Some(id) => self.find(id)?,
            None => self.default_sandbox().await?,
        };
        let remedy = if id.is_some() {
            "launch_sandbox starts a new one"
        } else {
            "only a restart of the server brings the default one back"
        };
        sandbox
            .require_workspace()
            .and_then(|()| sandbox.require_running())
            .map_err(|error| error.advise(remedy))?;
        sandbox.copy_in().await.map(|()| sandbox)
    }

    pub fn find(&self, id: &str) -> Result<Sandbox> {
        lock(&self.members).find(id)
    }

    pub async fn launch(&self, request: Request, lifetime: Option<Duration>) -> Result<Sandbox> {
        self.launch_within(request, lifetime, &Wait::default()).await
    }

    pub async fn launch_within(
        &self,
        request: Request,
        lifetime: Option<Duration>,
        patience: &Wait,
    ) -> Result<Sandbox> {
        if self.shares_roots() {
            self.default_sandbox().await?;
        }
        let installs = !(request.packages.is_empty() && request.apt_packages.is_empty());
        let policy = self.policy.for_request(request.clone(), self.guarded(self.default.get()))?;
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
        let backend = backend::select(&policy)?;
        if installs && !self.policy.allow_install {
            return Err(ErrorCode::PermissionDenied.because("the operator has not allowed callers to install packages").advise("they can do so with --allow-install, or name the packages with --package and --apt-package"));
        }
        let (sandbox, share) = self.obtain(&request, &policy, &*backend, patience).await?;
        self.keep_warm();
        sandbox.begin_installs()?;
        // A template's own lifetime takes the place of the default one.
        let usual =
            if policy.limits.lifetime == self.policy.limits.lifetime { DEFAULT_LIFETIME } else { ceiling };
        sandbox.shorten(lifetime.unwrap_or(usual));

        let mut members = lock(&self.members);
        if self.pool.is_closed() {
            return Err(shut_down());
        }
        members.running.insert(sandbox.id().into(), (sandbox.clone(), share));
        // However it comes to end, it is cleared away. Waiting for that keeps nothing alive.
        let (link, id, members) =
            (sandbox.0.link.clone(), sandbox.id().to_owned(), Arc::downgrade(&self.members));
        tokio::spawn(async move {
            link.ended().await;
            if let Some(members) = members.upgrade() {
                Box::pin(clear_away(&members, &id, "it was closed")).await;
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
        Ok(sandbox)
    }

    /// Starts a sandbox in a place that is there for it, or else in a new one.
    async fn obtain(
        &self,
        request: &Request,
        policy: &Policy,
        backend: &dyn Backend,
        patience: &Wait,
    ) -> Result<(Sandbox, Share)> {
        let wanted = request.for_place(&self.policy, backend.installs_packages());
        let (spare, is_new) = match self.pool.take(&wanted) {
            Some(spare) => (spare, false),
            None => {
                let share = self.share(policy).await?;
                self.pool.images.finish(policy, patience).await?;
                if !backend.queues_launches() {
                    return Ok((Sandbox::launch(policy).await?, share));
                }
                // Without the caller's variables, since another caller may come to take it.
                let bare = self.policy.for_request(wanted.clone(), self.guarded(self.default.get()))?;
                (Spare::new(wanted, Pending::start(&bare, &self.pool.images)?, share), true)
            }
        };
        match spare.pending.preparation.clone().finish(patience).await {
            Err(error) if error.code() == ErrorCode::Preparing => {
                self.pool.put_back(spare);
                return Err(error);
            }
            outcome => outcome?,
        }
        let sandbox = match Sandbox::in_spare(&spare.pending, policy).await {
            Some(outcome) if is_new || outcome.is_ok() => outcome?,
            // It may have been lost so lately that nothing had noticed.
            _ => Sandbox::launch(policy).await?,
        };
        Ok((sandbox, spare.share))
    }

    /// If none is free, this waits for those of the sandboxes that are ending.
    async fn share(&self, policy: &Policy) -> Result<Share> {
        loop {
            let outcome = self.pool.share(policy, &self.policy).await;
            let is_full = outcome.as_ref().is_err_and(|error| error.code() == ErrorCode::LimitReached);
            let Some(id) = is_full.then(|| lock(&self.members).ending()).flatten() else { return outcome };
            Box::pin(clear_away(&self.members, &id, "it was closed")).await;
        }
    }

    /// A sandbox like the default one, for one call. The caller counts it, and ends it.
    pub async fn throwaway(&self) -> Result<Sandbox> {
        let mut policy = self.policy.clone();
        (policy.fresh_home, policy.publish) = (true, Vec::new());
        // A workspace's guards and volumes are no part of a warm place.
        if policy.workspace.is_none() && policy.mounts.is_empty() {
            let spare = self.pool.take(&self.usual);
            self.keep_warm();
            if let Some(Spare { pending, .. }) = &spare
                && pending.preparation.clone().finish(&Wait::default()).await.is_ok()
                && let Some(Ok(sandbox)) = Sandbox::in_spare(pending, &policy).await
            {
                return Ok(sandbox);
            }
        }
        Sandbox::launch(&policy).await
    }

    /// Ending one that has ended is no error.
    pub async fn terminate(&self, id: &str) -> Result<()> {
        match self.find(id) {
            Err(error) if error.code() == ErrorCode::UnknownSandbox => return Err(error),
            _ => clear_away(&self.members, id, "it was terminated").await,
        }
        Ok(())
    }

    pub fn list(&self) -> Vec<Summary> {
        lock(&self.members).list()
    }

    /// Ends every sandbox, and returns the default one's last warnings.
    pub async fn close(&self) -> Vec<Warning> {
        let (spares, default_place) = (self.pool.close(), lock(&self.default_place).take());
        let launched: Vec<Sandbox> =
            lock(&self.members).running.values().map(|(sandbox, _)| sandbox.clone()).collect();
        let all = launched.into_iter().chain(self.default.get().cloned());
        let mut endings: JoinSet<()> =
            all.map(|it| async move { it.end("Tideyard is shutting down").await }).collect();
        endings.spawn(spares);
        endings.extend(default_place.map(Pending::discard));
        endings.join_all().await;
        match self.default.get() {
            Some(sandbox) => sandbox.take_warnings().await,
            None => Vec::new(),
        }
    }
}

impl Sandbox {
    /// `None` if the place has been lost.
    async fn in_spare(pending: &Pending, policy: &Policy) -> Option<Result<Self>> {
        let place = pending.take()?;
        Some(async { Self::launch_in(place.complete(policy)?).await }.await)
    }
}
