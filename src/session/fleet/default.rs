//! The default sandbox, which holds the workspace.

use super::pending::Pending;
use super::preparation::{Preparation, Wait};
use super::{Fleet, shut_down};
use crate::backend;
use crate::checkpoint::History;
use crate::error::{ErrorCode, Result};
use crate::host::store::Store;
use crate::plan::Workspace;
use crate::sandbox::{Sandbox, self_check};
use crate::session::{Session, launch};
use crate::sync::lock;

/// A remote sandbox that cannot be reached any more would otherwise be renewed for as long as the server runs.
fn terminate_when_lost(sandbox: &Sandbox) {
    let (link, sandbox) = (sandbox.link().clone(), sandbox.downgrade());
    tokio::spawn(async move {
        link.ended().await;
        if let Some(sandbox) = sandbox.upgrade() {
            sandbox.instance().terminate().await;
        }
    });
}

impl Fleet {
    /// What the default sandbox may have to wait for: its image, or its place in a queue.
    fn default_preparation(&self) -> Result<Option<Preparation>> {
        if !backend::select(&self.config)?.queues_launches() {
            return self.pool.images.join(&self.config);
        }
        let mut pending = lock(&self.default_pending);
        if pending.is_none() && !self.default.initialized() && !self.pool.is_closed() {
            *pending = Some(Pending::start(&self.config, &self.pool.images)?);
        }
        Ok(pending.as_ref().map(|it| it.preparation.clone()))
    }

    /// Starts the default sandbox, unless that must wait for a pull, a build or a node, which then goes on.
    pub async fn start_unless_slow(&self) -> Result<Option<Session>> {
        if let Some(preparation) = self.default_preparation()?
            && preparation.takes_long().await
        {
            return Ok(None);
        }
        self.default_session().await.map(Some)
    }

    /// Fails with [`ErrorCode::Preparing`] if the default sandbox cannot be started in time.
    pub async fn await_default(&self, wait: &Wait) -> Result<()> {
        if self.default.initialized() {
            return Ok(());
        }
        let Some(preparation) = self.default_preparation()? else { return Ok(()) };
        let outcome = preparation.finish(wait).await;
        if outcome.as_ref().is_err_and(|error| error.code() != ErrorCode::Preparing) {
            // Now that a caller has been told, the next one tries again.
            lock(&self.default_pending).take_if(|it| it.failure().is_some());
        }
        outcome
    }

    /// The first call starts it, and checks it with canaries.
    pub async fn default_session(&self) -> Result<Session> {
        if let Some(session) = self.default.get() {
            return Ok(session.clone());
        }
        let outcome = self.default.get_or_try_init(|| self.launch_default()).await.cloned();
        lock(&self.default_pending).take_if(|it| it.preparation.outcome().is_some());
        outcome.inspect(|session| {
            self.keep_warm();
            if self.has_contexts && self.config.fleet.warm > 0 {
                self.keep_preloaded(self.usual.clone(), session);
            }
        })
    }

    async fn launch_default(&self) -> Result<Session> {
        if self.pool.is_closed() {
            return Err(shut_down());
        }
        self.await_default(&Wait::default()).await?;
        let pending = lock(&self.default_pending).as_ref().and_then(Pending::take);
        let session = match pending {
            Some(pending) => launch::finish(pending).await?,
            None => Session::launch(&self.config).await?,
        };
        // Taking scratch space does this too.
        if self.policy().workspace.is_some() {
            tokio::task::spawn_blocking(|| Store::locate().map(|store| store.remove_abandoned_scratch()));
        }
        self_check(session.sandbox()).await?;
        // A history that cannot be opened is reported when it is used.
        if let Ok(Some(history)) = History::existing(&session.undo().history_owner()) {
            session.undo().hold(&history);
        }
        if session.plan().workspace == Workspace::Copied {
            terminate_when_lost(session.sandbox());
        }
        if self.has_contexts {
            session.contexts().preload();
        }
        if self.pool.is_closed() { Err(shut_down()) } else { Ok(session) }
    }
}
