//! A pod of ours, and its end.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::api::PODS;
use super::guest::Guest;
use super::lease::{Job, Lease};
use super::network;
use crate::backend::{BoxFuture, Enforcement, Instance};
use crate::error::Result;

const REMOVAL_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it deletes the pod, if that was ever made.
pub(super) struct Pod {
    pub name: String,
    pub guest: Guest,
    /// The pod as the API server described it, if its network was closed at its start.
    pub proved_closed: Option<Value>,
    job: Arc<Job>,
    /// Until the pod is deleted.
    lease: Mutex<Option<Arc<Lease>>>,
}

impl Pod {
    pub fn claim(lease: Arc<Lease>, job: Arc<Job>) -> Result<Self> {
        let name = format!("tideyard-{}", crate::host::random_hex(8)?);
        Ok(Self {
            guest: Guest::new(&job.api, &name, job.endurance()),
            name,
            proved_closed: None,
            job,
            lease: Some(lease).into(),
        })
    }
}

impl Instance for Pod {
    fn enforcement(&self) -> Enforcement {
        Enforcement {
            memory: "sampling by the guest, and the container's limit",
            cpus: "the container's limit",
            processes: "sampling by the guest",
        }
    }

    fn recheck_isolation(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            match &self.proved_closed {
                Some(pod) => network::recheck(&self.job.api, pod).await,
                None => Ok(()),
            }
        })
    }

    fn terminate(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            let mut lease = self.lease.lock().await;
            if lease.is_none() {
                return;
            }
            match timeout(REMOVAL_TIMEOUT, self.job.api.without_retries().delete(PODS, &self.name)).await {
                Ok(Ok(())) => _ = timeout(REMOVAL_TIMEOUT, self.guest.detached()).await,
                _ => self.job.discard(&self.name),
            }
            if let Some(lease) = lease.take() {
                lease.release().await;
            }
        })
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        if self.lease.get_mut().is_some() {
            self.job.discard(&self.name);
        }
    }
}
