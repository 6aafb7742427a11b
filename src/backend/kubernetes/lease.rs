//! Has the cluster itself delete the pods of a Tideyard that is gone.
//!
//! A pod's own deadline cannot be extended, does not run while the pod waits for a node, and leaves the
//! object behind. So the pods are owned by a Job that runs nothing, whose deadline we keep moving. Once
//! that passes, Kubernetes deletes the Job, and with it the pods.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};

use kube::Config;
use serde_json::{Value, json};
use tokio::sync::{Notify, OnceCell};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::access::Access;
use super::api::{Api, JOBS, PODS, items};
use super::manifest;
use crate::backend::finish_on_own_thread;
use crate::error::{ErrorCode, Result};
use crate::plan::Plan;
use crate::sync::lock;

const DEFAULT_TERM: Duration = Duration::from_secs(90);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long an exit may wait for an API server that does not answer.
const LAST_TIMEOUT: Duration = Duration::from_secs(3);

static LEASES: Mutex<Vec<Weak<Lease>>> = Mutex::new(Vec::new());

/// Shared by the pods in one namespace, and ended with the last of them.
pub(super) struct Lease {
    /// A client's connections belong to one runtime.
    key: (tokio::runtime::Id, Access, Duration),
    held: OnceCell<(Arc<Job>, AbortOnDropHandle<()>)>,
}

pub(super) struct Job {
    pub api: Api,
    pub name: String,
    term: Duration,
    /// One clock stands still while the machine sleeps, and the other can be set back.
    began: (Instant, SystemTime),
    has_lapsed: AtomicBool,
    /// Pods that are still to be deleted.
    leftovers: Mutex<Vec<String>>,
    has_leftovers: Notify,
}

impl Lease {
    /// Returns a lease that has just been renewed, and the reference with which a pod names its owner.
    pub async fn take(access: Access, plan: &Plan) -> Result<(Arc<Self>, Arc<Job>, Value)> {
        let term = plan.provider.kubernetes.lease.unwrap_or(DEFAULT_TERM);
        let key = (tokio::runtime::Handle::current().id(), access, term);
        for _ in 0..2 {
            let lease = Self::shared(&key);
            let begin = async || {
                let job = Arc::new(Job::create(key.1.load(&plan.untrusted).await?, term).await?);
                Ok((job.clone(), AbortOnDropHandle::new(tokio::spawn(job.keep()))))
            };
            let held: Result<_> = lease.held.get_or_try_init(begin).await;
            let job = held?.0.clone();
            if let Some(uid) = job.renew(&job.api).await? {
                let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": job.name, "uid": uid});
                return Ok((lease, job, owner));
            }
        }
        Err(ErrorCode::BackendUnavailable
            .because("the cluster ends the Job that is to own the pods as soon as it is made")
            .advise("exempt the namespace from what does that, or raise --k8s-lease"))
    }

    fn shared(key: &(tokio::runtime::Id, Access, Duration)) -> Arc<Self> {
        let mut known = lock(&LEASES);
        known.retain(|lease| lease.strong_count() > 0);
        let has_lapsed =
            |it: &Self| it.held.get().is_some_and(|(job, _)| job.has_lapsed.load(Ordering::Relaxed));
        let found = known.iter().filter_map(Weak::upgrade).find(|it| it.key == *key && !has_lapsed(it));
        found.unwrap_or_else(|| {
            let lease = Arc::new(Self { key: key.clone(), held: OnceCell::new() });
            known.push(Arc::downgrade(&lease));
            lease
        })
    }

    /// Like dropping it, but without blocking.
    pub async fn release(self: Arc<Self>) {
        if let Some((job, _)) = Arc::into_inner(self).and_then(|mut lease| lease.held.take()) {
            job.end(&job.api).await;
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some((job, _)) = self.held.take() else { return };
        finish_on_own_thread(async || {
            if let Ok(api) = Api::new(job.api.config.clone()).await {
                job.end(&api).await;
            }
        });
    }
}

impl Job {
    async fn create(config: Config, term: Duration) -> Result<Self> {
        let api = Api::new(config.into()).await?;
        let name = format!("tideyard-lease-{}", crate::host::random_hex(6)?);
        let began = (Instant::now(), SystemTime::now());
        api.create(JOBS, &manifest::lease(&name, term.as_secs())).await?;
        let (has_lapsed, leftovers, has_leftovers) = Default::default();
        Ok(Self { api, name, term, began, has_lapsed, leftovers, has_leftovers })
    }

    /// Returns the Job's uid, unless it is too late.
    async fn renew(&self, api: &Api) -> Result<Option<Value>> {
        let age = self.began.0.elapsed().max(self.began.1.elapsed().unwrap_or_default());
        let change = json!({"spec": {"activeDeadlineSeconds": (age + self.term).as_secs() + 1}});
        let has_failed = |job: &Value| {
            items(&job["status"]["conditions"]).any(|it| it["status"] == "True" && it["type"] != "Suspended")
        };
        let job = api.patch(JOBS, &self.name, change).await?;
        let job = job.filter(|job| job["metadata"]["deletionTimestamp"].is_null() && !has_failed(job));
        self.has_lapsed.fetch_or(job.is_none(), Ordering::Relaxed);
        Ok(job.map(|job| job["metadata"]["uid"].clone()))
    }

    async fn keep(self: Arc<Self>) {
        let (api, interval) = (self.api.without_retries(), self.term / 6);
        let mut pause = interval;
        while !self.has_lapsed.load(Ordering::Relaxed) {
            let _ = timeout(pause, self.has_leftovers.notified()).await;
            let is_done = self.renew(&api).await.is_ok() && self.clear(&api).await.is_ok();
            pause = if is_done { interval } else { RETRY_INTERVAL.min(interval) };
        }
    }

    /// What is left of the term at any time, with room for the tries to renew it.
    pub fn endurance(&self) -> Duration {
        self.term * 2 / 3
    }

    /// Deletes a pod as soon as that is possible.
    pub fn discard(&self, pod: &str) {
        lock(&self.leftovers).push(pod.into());
        self.has_leftovers.notify_one();
    }

    async fn clear(&self, api: &Api) -> Result<()> {
        let pods = lock(&self.leftovers).clone();
        for pod in pods {
            api.delete(PODS, &pod).await?;
            lock(&self.leftovers).retain(|it| *it != pod);
        }
        Ok(())
    }

    async fn end(&self, api: &Api) {
        let api = api.without_retries();
        let deleted = async { api.delete(JOBS, &self.name).await.and(self.clear(&api).await) };
        if !matches!(timeout(LAST_TIMEOUT, deleted).await, Ok(Ok(()))) {
            let (name, seconds) = (&self.name, self.term.as_secs());
            crate::operator::warn(format!(
                "cannot delete the Job {name}; the cluster deletes it and its pods within {seconds} s"
            ));
        }
    }
}
