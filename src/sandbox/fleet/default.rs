//! The default sandbox, which holds the workspace.

use std::sync::Arc;

use super::pending::Pending;
use super::{Fleet, shut_down};
use crate::backend;
use crate::checkpoint::History;
use crate::error::{ErrorCode, Result};
use crate::host::store::Store;
use crate::sandbox::Sandbox;
use crate::sandbox::preparation::{Preparation, Wait};
use crate::sync::lock;

impl Sandbox {
    /// A place that cannot be reached any more would otherwise be renewed for as long as the server runs.
    fn give_up_place_when_lost(&self) {
        let (link, sandbox) = (self.0.link.clone(), Arc::downgrade(&self.0));
        tokio::spawn(async move {
            link.ended().await;
            if let Some(sandbox) = sandbox.upgrade() {
                sandbox.instance.terminate().await;
            }
        });
    }
}

impl Fleet {
    /// What the default sandbox may have to wait for: its image, or its place in a queue.
    fn default_preparation(&self) -> Result<Option<Preparation>> {
        if !backend::select(&self.policy)?.queues_launches() {
            return self.pool.images.join(&self.policy);
        }
        let mut place = lock(&self.default_place);
        if place.is_none() && !self.default.initialized() && !self.pool.is_closed() {
            *place = Some(Pending::start(&self.policy, &self.pool.images)?);
        }
        Ok(place.as_ref().map(|it| it.preparation.clone()))
    }

    /// Starts the default sandbox, unless that must wait for a pull, a build or a node, which then goes on.
    pub async fn start_unless_slow(&self) -> Result<Option<Sandbox>> {
        if let Some(preparation) = self.default_preparation()?
            && preparation.takes_long().await
        {
            return Ok(None);
        }
        self.default_sandbox().await.map(Some)
    }

    /// Fails with [`ErrorCode::Preparing`] if the default sandbox cannot be started in time.
    pub async fn await_default(&self, patience: &Wait) -> Result<()> {
        if self.default.initialized() {
            return Ok(());
        }
        let Some(preparation) = self.default_preparation()? else { return Ok(()) };
        let outcome = preparation.finish(patience).await;
        if outcome.as_ref().is_err_and(|error| error.code() != ErrorCode::Preparing) {
            // Now that a caller has been told, the next one tries again.
            lock(&self.default_place).take_if(|it| it.failure().is_some());
        }
        outcome
    }

    /// The first call starts it, and checks it with canaries.
    pub async fn default_sandbox(&self) -> Result<Sandbox> {
        if let Some(sandbox) = self.default.get() {
            return Ok(sandbox.clone());
        }
        let outcome = self.default.get_or_try_init(|| self.launch_default()).await.cloned();
        lock(&self.default_place).take_if(|it| it.preparation.outcome().is_some());
        outcome.inspect(|_| self.keep_warm())
    }

    async fn launch_default(&self) -> Result<Sandbox> {
        if self.pool.is_closed() {
            return Err(shut_down());
        }
        self.await_default(&Wait::default()).await?;
        let place = lock(&self.default_place).as_ref().and_then(Pending::take);
        let sandbox = match place {
            Some(place) => Sandbox::launch_in(place).await?,
            None => Sandbox::launch(&self.policy).await?,
        };
        // Taking scratch space does this too.
        if self.policy.workspace.is_some() {
            tokio::task::spawn_blocking(|| Store::locate().map(|store| store.remove_abandoned_scratch()));
        }
        sandbox.self_check().await?;
        // A history that cannot be opened is reported when it is used.
        if let Ok(Some(history)) = History::existing(&sandbox.history_owner()) {
            sandbox.0.checkpoints.hold(&history);
        }
        if !sandbox.capabilities().mounts_host {
            sandbox.give_up_place_when_lost();
        }
        if self.pool.is_closed() { Err(shut_down()) } else { Ok(sandbox) }
    }
}
