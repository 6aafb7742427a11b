//! A sandbox's processes, from one launch to its end. A stored sandbox gets a new instance at each cold start.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{RwLockWriteGuard, watch};
use tokio::time::Instant;

use super::templates::catalog::Origin;
use super::uploads::Uploads;
use super::warnings::Warnings;
use super::{commands, metrics};
use crate::error::Result;
use crate::policy::Limits;
use crate::sandbox::Frozen;
use crate::session::Session;

pub struct Instance {
    pub session: Session,
    pub started: Timestamp,
    /// This and the directory are the template's, for the calls that name none.
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub commands: commands::Table,
    pub watchers: super::watch::Table,
    pub metrics: metrics::History,
    pub warnings: Warnings,
    pub uploads: Uploads,
    is_ending: AtomicBool,
    is_paused: watch::Sender<bool>,
    /// Held while it is being frozen or thawed.
    frozen: tokio::sync::Mutex<Option<Frozen>>,
}

pub fn cores(limits: &Limits) -> u32 {
    static CORES: std::sync::LazyLock<u32> =
        std::sync::LazyLock::new(|| std::thread::available_parallelism().map_or(1, |it| it.get() as u32));
    limits.cpus.map_or_else(|| *CORES, |cpus| cpus.ceil() as u32)
}

impl Instance {
    pub fn new(session: Session, Origin { user, workdir, .. }: Origin) -> Self {
        Self {
            user,
            workdir,
            started: Timestamp::now(),
            commands: Default::default(),
            watchers: Default::default(),
            metrics: Default::default(),
            warnings: Warnings::new(session.notices()),
            uploads: Default::default(),
            is_ending: false.into(),
            is_paused: watch::Sender::new(false),
            frozen: Default::default(),
            session,
        }
    }

    /// False as soon as it begins to end. Its processes are killed first, and that is not their failure.
    pub fn is_alive(&self) -> bool {
        self.session.is_running()
            && !self.session.lifetime().has_expired()
            && !self.is_ending.load(Ordering::Relaxed)
    }

    /// Call this before ending it, so that `is_alive` is false by the time its processes die.
    pub fn mark_ending(&self) {
        self.is_ending.store(true, Ordering::Relaxed);
    }

    /// Hold this while ending it, if its files are to stay, so that no upload leaves half a file.
    pub async fn hold_uploads(&self) -> Option<RwLockWriteGuard<'_, ()>> {
        self.uploads.hold().await
    }

    pub fn is_paused(&self) -> bool {
        *self.is_paused.borrow()
    }

    pub fn cpu_count(&self) -> u32 {
        cores(&self.session.policy().limits)
    }

    pub fn memory(&self) -> u64 {
        self.session.policy().limits.memory.unwrap_or_default()
    }

    /// Stops every process, unless they are stopped.
    pub async fn freeze(&self) -> Result<()> {
        let mut frozen = self.frozen.lock().await;
        if frozen.is_none() {
            // First, so that nothing new is let in.
            self.is_paused.send_replace(true);
            let outcome = Frozen::freeze(self.session.sandbox()).await;
            *frozen = Some(outcome.inspect_err(|_| _ = self.is_paused.send_replace(false))?);
        }
        Ok(())
    }

    /// If this fails, the instance has ended.
    pub async fn thaw(&self) -> Result<()> {
        let mut frozen = self.frozen.lock().await;
        let Some(stopped) = frozen.take() else { return Ok(()) };
        let thawed = stopped.thaw().await;
        if thawed.is_err() {
            self.session.end("it could not be resumed").await;
        }
        self.is_paused.send_replace(false);
        thawed
    }

    /// Sleeps until the sandbox has been running for that long.
    pub async fn runs_for(&self, mut time: Duration) {
        let mut is_paused = self.is_paused.subscribe();
        loop {
            let _ = is_paused.wait_for(|it| !it).await;
            let began = Instant::now();
            if tokio::time::timeout(time, is_paused.wait_for(|it| *it)).await.is_err() {
                return;
            }
            time = time.saturating_sub(began.elapsed());
        }
    }
}
