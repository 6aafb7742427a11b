//! Waiting for an image, for a caller who cannot wait for ever.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::backend;
use crate::error::{ErrorCode, Result};
use crate::policy::Policy;
use crate::progress::{self, Progress};

/// By default, a caller waits to the end and hears nothing.
#[derive(Default)]
pub(crate) struct Patience {
    pub limit: Option<Duration>,
    pub progress: Option<Progress>,
}

/// A pull or a build. It goes on when its callers give up, so that their next try finds it done.
#[derive(Clone)]
pub(super) struct Preparation(watch::Receiver<State>);

#[derive(Default)]
struct State {
    last_line: Option<String>,
    outcome: Option<Result<()>>,
}

impl Preparation {
    pub fn start(policy: &Policy) -> Result<Option<Self>> {
        let (state, this) = watch::channel(State::default());
        let lines = state.clone();
        let report = Arc::new(move |line: String| {
            progress::announce(&line);
            lines.send_modify(|state| state.last_line = Some(line));
        });
        let Some(work) = backend::select(policy)?.prepare(policy, report) else { return Ok(None) };
        tokio::spawn(async move {
            let outcome = work.await;
            state.send_modify(|state| state.outcome = Some(outcome));
        });
        Ok(Some(Self(this)))
    }

    pub async fn finish(mut self, patience: &Patience) -> Result<()> {
        let follow = async {
            loop {
                let (line, outcome) = {
                    let state = self.0.borrow_and_update();
                    (state.last_line.clone(), state.outcome.clone())
                };
                if let Some(outcome) = outcome {
                    return outcome;
                }
                patience.progress.iter().zip(line).for_each(|(report, line)| report(line));
                self.0.changed().await.map_err(|error| ErrorCode::Internal.because(error))?;
            }
        };
        let outcome = tokio::time::timeout(patience.limit.unwrap_or(Duration::MAX), follow).await;
        outcome.unwrap_or_else(|_| {
            let line =
                self.0.borrow().last_line.as_ref().map(|line| format!(" ({line})")).unwrap_or_default();
            Err(ErrorCode::Preparing
                .because(format!("still preparing the sandbox's image{line}"))
                .advise("nothing was run; the work goes on, so make the same call again"))
        })
    }

    /// Whether it turns out to be a pull or a build, and not just a look at what is there.
    pub async fn takes_long(mut self) -> bool {
        let state = self.0.wait_for(|state| state.last_line.is_some() || state.outcome.is_some()).await;
        state.is_ok_and(|state| state.outcome.is_none())
    }

    pub fn has_ended(&self) -> bool {
        self.0.borrow().outcome.is_some()
    }
}
