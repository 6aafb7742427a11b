//! One sandbox as E2B sees it: its tokens, its timeout, and whether it is paused.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::Instant;

use super::reply::{Refusal, Reply};
use super::warnings::Warnings;
use super::{commands, header_rules, metrics};
use crate::e2b_wire::control::{self, Detail, Lifecycle, NewSandbox};
use crate::e2b_wire::header;
use crate::host::random_hex;
use crate::sandbox::Frozen;
use crate::server::http::{Token, text};
use crate::session::Session;
use crate::sync::lock;

/// The SDKs enable features by envd's version. This one enables them all.
const ENVD_VERSION: &str = "0.6.4";
pub const DEFAULT_TIMEOUT: u32 = 300;

pub struct Instance {
    pub session: Session,
    pub access_token: String,
    traffic_token: String,
    /// What was asked for, with later changes to the network.
    pub requested: Mutex<NewSandbox>,
    pub started: Timestamp,
    pub commands: commands::Table,
    pub watchers: super::watch::Table,
    pub metrics: metrics::History,
    pub warnings: Warnings,
    /// When the operator's --lifetime ends it, paused or not.
    latest_end: Option<Timestamp>,
    is_ending: AtomicBool,
    schedule: watch::Sender<Schedule>,
    /// Held while it is being paused or resumed.
    frozen: tokio::sync::Mutex<Option<Frozen>>,
}

#[derive(Clone, Copy)]
struct Schedule {
    is_paused: bool,
    /// When it times out, or when it was paused: in monotonic and in wall-clock time.
    end: (Instant, Timestamp),
    /// For how many seconds it is kept once it is paused.
    retention: Option<u32>,
}

fn after(time: Duration) -> (Instant, Timestamp) {
    (Instant::now() + time, Timestamp::now().saturating_add(time).unwrap_or(Timestamp::MAX))
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

fn auto_resumes(requested: &NewSandbox) -> bool {
    requested.auto_resume.as_ref().is_some_and(|it| it.enabled)
}

impl Schedule {
    fn due(&self) -> Option<Instant> {
        if self.is_paused { self.retention.map(|it| self.end.0 + seconds(it)) } else { Some(self.end.0) }
    }
}

impl Instance {
    pub fn new(session: Session, requested: NewSandbox, timeout: u32) -> crate::error::Result<Self> {
        let retention = requested.paused_retention_seconds;
        Ok(Self {
            access_token: random_hex(32)?,
            traffic_token: random_hex(32)?,
            requested: requested.into(),
            started: Timestamp::now(),
            commands: Default::default(),
            watchers: Default::default(),
            metrics: Default::default(),
            warnings: Warnings::new(session.notices()),
            latest_end: session.expires_at().and_then(|time| time.try_into().ok()),
            schedule: watch::Sender::new(Schedule {
                is_paused: false,
                end: after(seconds(timeout)),
                retention,
            }),
            is_ending: false.into(),
            frozen: Default::default(),
            session,
        })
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

    pub fn is_paused(&self) -> bool {
        self.schedule.borrow().is_paused
    }

    pub fn state(&self) -> &'static str {
        if self.is_paused() { "paused" } else { "running" }
    }

    pub fn has_access_token(&self, headers: &HeaderMap) -> bool {
        Token::new(Some(&self.access_token)).admits(text(headers, header::ACCESS_TOKEN))
    }

    pub fn has_traffic_token(&self, headers: &HeaderMap) -> bool {
        Token::new(Some(&self.traffic_token)).admits(text(headers, header::TRAFFIC_TOKEN))
    }

    /// Whether its ports take traffic without a token.
    pub fn is_public(&self) -> bool {
        lock(&self.requested).network.as_ref().and_then(|it| it.allow_public_traffic) != Some(false)
    }

    pub fn cpu_count(&self) -> u32 {
        static CORES: std::sync::LazyLock<u32> =
            std::sync::LazyLock::new(|| std::thread::available_parallelism().map_or(1, |it| it.get() as u32));
        self.session.policy().limits.cpus.map_or_else(|| *CORES, |cpus| cpus.ceil() as u32)
    }

    pub fn memory(&self) -> u64 {
        self.session.policy().limits.memory.unwrap_or_default()
    }

    /// With its tokens, if `domain` is given.
    pub fn summary(&self, domain: Option<&str>) -> control::Sandbox {
        let template = lock(&self.requested).template_id.clone();
        control::Sandbox {
            template_id: template.clone(),
            sandbox_id: self.session.id().into(),
            client_id: "tideyard".into(),
            envd_version: ENVD_VERSION.into(),
            alias: Some(template),
            envd_access_token: domain.map(|_| self.access_token.clone()),
            traffic_access_token: domain.map(|_| self.traffic_token.clone()),
            domain: domain.map(str::to_owned),
            cpu_count: self.cpu_count(),
            memory_mb: (self.memory() >> 20) as u32,
        }
    }

    pub fn detail(&self, domain: Option<&str>) -> Detail {
        let (sandbox, schedule, requested) =
            (self.summary(domain), *self.schedule.borrow(), lock(&self.requested));
        let shown =
            |time: Timestamp| format!("{:.6}", self.latest_end.map_or(time, |latest| latest.min(time)));
        let kept_until = schedule.retention.and_then(|it| schedule.end.1.checked_add(seconds(it)).ok());
        Detail {
            sandbox,
            started_at: shown(self.started),
            end_at: shown(schedule.end.1),
            disk_size_mb: (self.metrics.disk_size() >> 20).min(i32::MAX as u64) as u32,
            state: self.state().into(),
            paused_retention_seconds: schedule.retention,
            expires_at: kept_until.or(self.latest_end).filter(|_| schedule.is_paused).map(shown),
            metadata: requested.metadata.clone(),
            allow_internet_access: requested.allow_internet_access,
            network: (requested.network.clone())
                .map(|it| control::Network { rules: it.rules.map(header_rules::shown), ..it }),
            lifecycle: Some(Lifecycle {
                auto_resume: auto_resumes(&requested),
                on_timeout: if requested.auto_pause == Some(true) { "pause" } else { "kill" }.into(),
            }),
            volume_mounts: requested.volume_mounts.clone().unwrap_or_default(),
        }
    }

    /// Makes it time out that many seconds from now.
    pub fn set_timeout(&self, timeout: u32) -> Reply<()> {
        let end = after(seconds(timeout));
        if let Some(latest) = self.latest_end.filter(|latest| *latest < end.1) {
            let left = latest.duration_since(Timestamp::now()).as_secs().max(0);
            let message =
                format!("that is past the operator's --lifetime; this sandbox has at most {left} s left");
            return Err(Refusal::new(StatusCode::FORBIDDEN, message));
        }
        self.schedule.send_modify(|schedule| schedule.end = end);
        Ok(())
    }

    pub fn set_retention(&self, retention: Option<u32>) {
        self.schedule.send_modify(|schedule| schedule.retention = retention);
    }

    /// Returns whether it was running.
    pub async fn pause(&self) -> crate::error::Result<bool> {
        let mut frozen = self.frozen.lock().await;
        if frozen.is_some() {
            return Ok(false);
        }
        let before = *self.schedule.borrow();
        // First, so that nothing new is let in.
        self.schedule.send_modify(|it| (it.is_paused, it.end) = (true, after(Duration::ZERO)));
        *frozen = Some(
            Frozen::freeze(self.session.sandbox())
                .await
                .inspect_err(|_| _ = self.schedule.send_replace(before))?,
        );
        Ok(true)
    }

    /// Leaves it running for at least `timeout` seconds, as far as the operator allows. Returns whether it
    /// was paused.
    pub async fn resume(&self, timeout: u32) -> crate::error::Result<bool> {
        let mut frozen = self.frozen.lock().await;
        let was_paused = frozen.is_some();
        let thawed = match frozen.take() {
            Some(frozen) => frozen.thaw().await,
            None => Ok(()),
        };
        if thawed.is_err() {
            self.session.end("it could not be resumed").await;
        }
        self.schedule.send_modify(|it| (it.is_paused, it.end) = (false, it.end.max(after(seconds(timeout)))));
        thawed.map(|()| was_paused)
    }

    /// Before any traffic: resumes a sandbox that asked for that, and refuses for another that is paused.
    pub async fn wake(self: &Arc<Self>) -> Reply<()> {
        if !self.is_paused() {
            return Ok(());
        }
        if !auto_resumes(&lock(&self.requested)) {
            return Err(Refusal::gone(self.session.id(), ": it is paused, and connecting resumes it"));
        }
        // In a task of its own, so that a client that gives up does not leave it half done.
        let (this, timeout) = (self.clone(), lock(&self.requested).timeout.unwrap_or_default());
        let resumed = tokio::spawn(async move { this.resume(timeout.max(DEFAULT_TIMEOUT)).await }).await;
        Ok(resumed.unwrap_or(Ok(true)).map(drop)?)
    }

    /// Sleeps until the sandbox has been running for that long.
    pub async fn runs_for(&self, mut time: Duration) {
        let mut schedule = self.schedule.subscribe();
        loop {
            let _ = schedule.wait_for(|it| !it.is_paused).await;
            let began = Instant::now();
            if tokio::time::timeout(time, schedule.wait_for(|it| it.is_paused)).await.is_err() {
                return;
            }
            time = time.saturating_sub(began.elapsed());
        }
    }

    /// Records metrics and enforces the timeout. Returns when the sandbox has ended, for whatever reason.
    pub async fn supervise(&self) {
        tokio::select! {
            () = self.session.sandbox().link().ended() => {}
            never = self.metrics.record(self) => never,
            reason = self.timed_out() => {
                self.mark_ending();
                self.session.end(reason).await;
            }
        }
    }

    async fn timed_out(&self) -> &'static str {
        let mut changes = self.schedule.subscribe();
        loop {
            let schedule = *changes.borrow_and_update();
            let Some(due) = schedule.due() else {
                let _ = changes.changed().await;
                continue;
            };
            if tokio::time::timeout_at(due, changes.changed()).await.is_ok() {
                continue;
            }
            if schedule.is_paused {
                return "it was paused for longer than it was to be kept";
            }
            let pauses = lock(&self.requested).auto_pause == Some(true);
            if !pauses || self.pause().await.is_err() {
                return "it reached its timeout";
            }
        }
    }
}
