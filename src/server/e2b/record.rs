//! All that is stored of a sandbox besides its files, and the deadlines that follow from it.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::http::StatusCode;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::reply::{Refusal, Reply};
use super::templates::catalog::Origin;
use crate::e2b_wire::control::{NewSandbox, PauseMode};
use crate::error::Result;
use crate::host::random_hex;
use crate::host::store::Store;
use crate::image::{Image, Images};

/// Its fields are a part of the stored format, which `state.rs` describes. A new one must be optional.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    /// Empty until the first launch.
    pub id: String,
    pub access_token: String,
    pub traffic_token: String,
    /// What was asked for, with later changes to the network, the sizes and the retention.
    pub requested: NewSandbox,
    /// The volumes' names in the store, by their paths inside.
    pub volumes: BTreeMap<String, String>,
    pub creation: Option<Creation>,
    /// The id of the stored image that its writable layer lies on, whatever image a later server has.
    pub image: Option<String>,
    /// Absent if its template is one of the operator's.
    pub origin: Option<Origin>,
    /// This and the sizes are those of its latest launch.
    pub backend: String,
    pub cpu_count: u32,
    pub memory_mb: u32,
    pub started: Timestamp,
    /// When it times out, or when it was paused.
    pub end: Timestamp,
    /// When the operator's --lifetime ends it, paused or not.
    pub latest_end: Option<Timestamp>,
    /// Set by a caller or a timeout. A sandbox that has only lost its server has none, so its timeout runs on.
    pub pause: Option<PauseMode>,
}

/// A request with an `Idempotency-Key`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Creation {
    pub key: String,
    digest: String,
}

impl Creation {
    pub fn new(key: &str, requested: &NewSandbox) -> Self {
        let digest = blake3::hash(&serde_json::to_vec(requested).unwrap_or_default());
        Self { key: key.into(), digest: digest.to_string() }
    }
}

impl PauseMode {
    /// From the field `memory` of a request.
    pub fn keeping_memory(memory: Option<bool>) -> Self {
        if memory == Some(false) { Self::Filesystem } else { Self::Full }
    }
}

pub fn later(time: Timestamp, by: Duration) -> Timestamp {
    time.saturating_add(by).unwrap_or(Timestamp::MAX)
}

/// Zero for a time that has passed.
pub fn until(time: Timestamp) -> Duration {
    time.duration_since(Timestamp::now()).try_into().unwrap_or_default()
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

impl Record {
    /// With new tokens. A launch fills in the rest.
    pub fn new(requested: NewSandbox) -> Result<Self> {
        let now = Timestamp::now();
        Ok(Self {
            id: String::new(),
            access_token: random_hex(32)?,
            traffic_token: random_hex(32)?,
            requested,
            volumes: BTreeMap::new(),
            creation: None,
            image: None,
            origin: None,
            backend: String::new(),
            cpu_count: 0,
            memory_mb: 0,
            started: now,
            end: now,
            latest_end: None,
            pause: None,
        })
    }

    /// Nothing removes the image while the result is held.
    pub fn hold_image(&self) -> Option<Image> {
        let id = self.image.as_ref()?;
        Images::open(&Store::locate().ok()?).ok()?.find(id).ok()?
    }

    /// The id of its template, and the name.
    pub fn template(&self) -> (&str, Option<&str>) {
        match &self.origin {
            Some(origin) => (&origin.template_id, origin.name.as_deref()),
            None => (&self.requested.template_id, Some(&self.requested.template_id)),
        }
    }

    pub fn auto_resumes(&self) -> bool {
        self.requested.auto_resume.as_ref().is_some_and(|it| it.enabled)
    }

    pub fn pauses_on_timeout(&self) -> bool {
        self.requested.auto_pause == Some(true)
    }

    /// When its timeout will pause it.
    pub fn next_pause(&self) -> Option<Timestamp> {
        (self.pause.is_none() && self.pauses_on_timeout()).then_some(self.end)
    }

    /// When it is removed with its files, unless a caller comes first.
    pub fn expiry(&self) -> Option<Timestamp> {
        let own = match self.pause.is_some() || self.pauses_on_timeout() {
            true => self.requested.paused_retention_seconds.map(|it| later(self.end, seconds(it))),
            false => Some(self.end),
        };
        own.into_iter().chain(self.latest_end).min()
    }

    pub fn has_expired(&self) -> bool {
        self.expiry().is_some_and(|it| it <= Timestamp::now())
    }

    /// Leaves it running for at least that many seconds, as far as the operator allows.
    pub fn run_for(&mut self, timeout: u32) {
        (self.pause, self.end) = (None, self.end.max(later(Timestamp::now(), seconds(timeout))));
    }

    /// Makes it time out that many seconds from now.
    pub fn set_timeout(&mut self, timeout: u32) -> Reply<()> {
        self.refuse_paused()?;
        let end = later(Timestamp::now(), seconds(timeout));
        if let Some(latest) = self.latest_end.filter(|latest| *latest < end) {
            let left = until(latest).as_secs();
            let message =
                format!("that is past the operator's --lifetime; this sandbox has at most {left} s left");
            return Err(Refusal::new(StatusCode::FORBIDDEN, message));
        }
        self.end = end;
        Ok(())
    }

    pub fn refuse_paused(&self) -> Reply<()> {
        self.pause.map_or(Ok(()), |_| Err(Refusal::no_sandbox(&self.id, ": it is paused")))
    }
}
