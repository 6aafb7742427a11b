//! What a tool works with, and how it waits within the time that a call has.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::{ErrorCode, Result};
use crate::progress::Progress;
use crate::session::Session;
use crate::session::fleet::{Fleet, Wait};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// What every tool works with.
#[derive(Clone)]
pub(super) struct Context {
    pub fleet: Arc<Fleet>,
    pub runs: Arc<super::code::Runs>,
    pub yield_after: Option<Duration>,
    pub progress: Option<Progress>,
}

/// What a tool works with that acts in one running sandbox.
pub(super) struct Call {
    pub session: Session,
    pub context: Context,
}

impl Context {
    pub fn wait_limit(&self) -> Wait {
        Wait { limit: self.yield_after, progress: self.progress.clone() }
    }

    /// Waits for the default sandbox's image. The time that this takes is taken off the call's own.
    pub async fn await_image(&mut self) -> Result<()> {
        let began = Instant::now();
        self.fleet.await_default(&self.wait_limit()).await.map(|()| self.spend(began))
    }

    fn spend(&mut self, since: Instant) {
        self.yield_after = self.yield_after.map(|limit| limit.saturating_sub(since.elapsed()));
    }

    /// Waits for `done`, but no longer than `limit`, and reports the `status` meanwhile.
    pub async fn wait<T>(
        &self,
        limit: Option<Duration>,
        status: impl Fn() -> String,
        done: impl Future<Output = T>,
    ) -> Option<T> {
        let report = async {
            while let Some(progress) = &self.progress {
                tokio::time::sleep(PROGRESS_INTERVAL).await;
                progress.report(status());
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            value = done => Some(value),
            () = tokio::time::sleep(limit.unwrap_or_default()), if limit.is_some() => None,
            never = report => never,
        }
    }
}

impl Call {
    /// Waits for the sandbox's packages. The time that this takes is taken off the call's own.
    pub async fn prepared(&mut self) -> Result<()> {
        let (began, progress) = (Instant::now(), &self.session.python().progress);
        let step = || progress.latest().unwrap_or("looking for its Python packages".into());
        let limit = self.context.yield_after;
        self.context.wait(limit, step, self.session.python().installed(true)).await.unwrap_or_else(|| {
            Err(ErrorCode::Preparing
                .because(format!("the sandbox is still preparing: {}", step()))
                .advise("nothing was run; call again"))
        })?;
        self.context.spend(began);
        Ok(())
    }
}
