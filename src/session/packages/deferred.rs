//! A template's large and seldom used packages. They are a set of their own, which is installed in the
//! background, so that a first sandbox is of use within a minute. `deferred.py` makes an import wait for it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde_json::json;

use super::{Order, Python, Set, site_line};
use crate::error::{Error, Result};
use crate::policy::built_in::Deferred;
use crate::progress::Progress;
use crate::sandbox::Sandbox;
use crate::sync::lock;

const MODULE: &str = "_tideyard_deferred";
/// After a failure, new sandboxes do without them for this long.
const RETRY_AFTER: Duration = Duration::from_secs(300);
/// By the Python that they were for.
static FAILURES: Mutex<BTreeMap<String, (Instant, Error)>> = Mutex::new(BTreeMap::new());

/// Once the set is there: where a sandbox sees it.
#[derive(Clone, Default)]
pub(crate) struct DeferredSet(Arc<OnceLock<(Set, PathBuf)>>);

impl DeferredSet {
    /// Returns at once. The install goes on even if the sandbox ends.
    pub async fn begin(
        sandbox: &Sandbox,
        wanted: &[Deferred],
        python: Python,
        below: Arc<Set>,
    ) -> Result<Self> {
        let this = Self::default();
        if wanted.is_empty() {
            return Ok(this);
        }
        let requirements: Vec<_> = wanted.iter().map(|it| it.requirement.to_owned()).collect();
        let (order, config) = (Order::new(&requirements, sandbox.policy())?, sandbox.config().clone());
        let file = python.layer_site.join(MODULE);
        let mut install = Box::pin(async move {
            let earlier = lock(&FAILURES).get(&python.identity).cloned();
            if let Some((_, error)) = earlier.filter(|(time, _)| time.elapsed() < RETRY_AFTER) {
                return Err(error);
            }
            order.fill(&config, &python, Some(&below), &Progress::default()).await.inspect_err(|error| {
                crate::operator::warn(format!("a template lacks some of its packages: {error}"));
                lock(&FAILURES).insert(python.identity.clone(), (Instant::now(), error.clone()));
            })
        });
        // One that is in the cache is there without a wait.
        let outcome = tokio::select! {
            biased;
            outcome = &mut install => Some(outcome),
            () = std::future::ready(()) => None,
        };
        let files = sandbox.files();
        if let Some(Ok(set)) = outcome {
            files.write(file.with_extension("pth"), site_line(&this.show(sandbox, set).await?)).await?;
            return Ok(this);
        }
        let (awaited, is_pending) = (Vec::from_iter(wanted.iter().map(|it| it.module)), outcome.is_none());
        let state = move |site: Option<&Path>, failure: Option<Error>| {
            let (site, failure) = (site.map(Path::to_string_lossy), failure.map(|it| it.to_string()));
            json!({"awaited": awaited, "site": site, "failure": failure}).to_string()
        };
        files.write(file.with_extension("json"), state(None, outcome.and_then(Result::err))).await?;
        files.write(file.with_extension("py"), include_str!("deferred.py")).await?;
        files.write(file.with_extension("pth"), format!("import {MODULE}\n")).await?;
        if is_pending {
            let (this, sandbox) = (this.clone(), sandbox.downgrade());
            tokio::spawn(async move {
                let outcome = install.await;
                let Some(sandbox) = sandbox.upgrade() else { return };
                let shown = async { this.show(&sandbox, outcome?).await }.await;
                let state = state(shown.as_deref().ok(), shown.as_ref().err().cloned());
                // A sandbox that has ended, or has removed the directory, has nothing that waits.
                let _ = sandbox.files().write(file.with_extension("json"), state).await;
            });
        }
        Ok(this)
    }

    /// Returns its directory of packages.
    async fn show(&self, sandbox: &Sandbox, set: Set) -> Result<PathBuf> {
        let inside = sandbox.files().share(&set.cached.path).await?;
        let site = inside.join(&set.site);
        self.0.get_or_init(|| (set, inside));
        Ok(site)
    }

    pub fn inside(&self) -> Option<&PathBuf> {
        self.0.get().map(|(_, inside)| inside)
    }
}
