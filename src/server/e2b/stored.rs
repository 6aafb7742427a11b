//! One sandbox as E2B sees it: a record that outlasts the server, and an instance while it has processes.

use std::sync::{Arc, Mutex};

use axum::http::HeaderMap;
use jiff::Timestamp;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::header_rules;
use super::instance::Instance;
use super::record::Record;
use super::reply::{Refusal, Reply};
use crate::e2b_wire::control::{self, Detail, Lifecycle, PauseMode};
use crate::e2b_wire::header;
use crate::image::Image;
use crate::server::http::{Token, text};
use crate::sync::lock;

/// The SDKs enable features by envd's version. This one enables them all.
pub const ENVD_VERSION: &str = "0.6.4";

pub struct StoredSandbox {
    pub id: String,
    pub(super) record: watch::Sender<Arc<Record>>,
    pub(super) instance: Mutex<Option<Arc<Instance>>>,
    pub(super) removed: CancellationToken,
    changing: tokio::sync::Mutex<()>,
    /// Nothing removes it until the sandbox is removed.
    pub(super) image: Mutex<Option<Image>>,
}

/// The right to change a sandbox. While it is held, nobody else pauses, resumes or removes that.
pub type Turn<'a> = tokio::sync::MutexGuard<'a, ()>;

impl StoredSandbox {
    pub fn new(record: Record) -> Self {
        Self {
            id: record.id.clone(),
            image: record.hold_image().into(),
            record: watch::Sender::new(record.into()),
            instance: Mutex::default(),
            removed: CancellationToken::new(),
            changing: Default::default(),
        }
    }

    pub fn record(&self) -> Arc<Record> {
        self.record.borrow().clone()
    }

    pub fn exists(&self) -> bool {
        !self.removed.is_cancelled() && !self.record.borrow().has_expired()
    }

    /// Fails if the sandbox was removed meanwhile.
    pub async fn turn(&self) -> Reply<Turn<'_>> {
        let turn = self.changing.lock().await;
        if self.removed.is_cancelled() { Err(Refusal::no_sandbox(&self.id, "")) } else { Ok(turn) }
    }

    /// It may be frozen.
    pub fn instance(&self) -> Option<Arc<Instance>> {
        lock(&self.instance).clone().filter(|it| it.is_alive())
    }

    pub fn running(&self) -> Option<Arc<Instance>> {
        self.instance().filter(|it| !it.is_paused())
    }

    /// Takes away its instance, which the caller must end.
    pub fn detach(&self) -> Option<Arc<Instance>> {
        lock(&self.instance).take().inspect(|it| it.mark_ending())
    }

    pub fn state(&self) -> &'static str {
        if self.running().is_some() { "running" } else { "paused" }
    }

    pub fn has_access_token(&self, headers: &HeaderMap) -> bool {
        Token::new(Some(&self.record().access_token)).admits(text(headers, header::ACCESS_TOKEN))
    }

    pub fn has_traffic_token(&self, headers: &HeaderMap) -> bool {
        Token::new(Some(&self.record().traffic_token)).admits(text(headers, header::TRAFFIC_TOKEN))
    }

    /// Whether its ports take traffic without a token.
    pub fn is_public(&self) -> bool {
        self.record().requested.network.as_ref().and_then(|it| it.allow_public_traffic) != Some(false)
    }

    /// With its tokens, if `domain` is given.
    pub fn summary(&self, domain: Option<&str>) -> control::Sandbox {
        let record = self.record();
        control::Sandbox {
            template_id: record.template().0.into(),
            sandbox_id: self.id.clone(),
            client_id: "tideyard".into(),
            envd_version: ENVD_VERSION.into(),
            alias: record.template().1.map(String::from),
            envd_access_token: domain.map(|_| record.access_token.clone()),
            traffic_access_token: domain.map(|_| record.traffic_token.clone()),
            domain: domain.map(str::to_owned),
            cpu_count: record.cpu_count,
            memory_mb: record.memory_mb,
            warning: None,
        }
    }

    pub fn detail(&self, domain: Option<&str>) -> Detail {
        let (record, instance) = (self.record(), self.instance());
        let requested = &record.requested;
        let shown =
            |time: Timestamp| format!("{:.6}", record.latest_end.map_or(time, |latest| latest.min(time)));
        let disk_size = instance.as_ref().map_or(0, |it| it.metrics.disk_size());
        let pause_mode = match instance {
            Some(instance) => instance.is_paused().then_some(PauseMode::Full),
            None => Some(PauseMode::Filesystem),
        };
        Detail {
            sandbox: self.summary(domain),
            started_at: shown(record.started),
            end_at: shown(record.end),
            disk_size_mb: (disk_size >> 20).min(i32::MAX as u64) as u32,
            state: self.state().into(),
            pause_mode,
            paused_retention_seconds: requested.paused_retention_seconds,
            expires_at: pause_mode.and(record.expiry()).map(shown),
            metadata: requested.metadata.clone(),
            allow_internet_access: requested.allow_internet_access,
            network: (requested.network.clone()).map(|it| control::Network {
                rules: it.rules.map(header_rules::shown),
                egress_proxy: it.egress_proxy.map(super::egress_proxy::shown),
                ..it
            }),
            lifecycle: Some(Lifecycle {
                auto_resume: record.auto_resumes(),
                on_timeout: if record.pauses_on_timeout() { "pause" } else { "kill" }.into(),
            }),
            volume_mounts: requested.volume_mounts.clone().unwrap_or_default(),
        }
    }
}
