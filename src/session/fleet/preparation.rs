//! Waiting for an image or a sandbox, for a caller who cannot wait for ever.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::backend;
use crate::error::{ErrorCode, Result};
use crate::policy::Config;
use crate::policy::image::Recipe;
use crate::progress::{self, Progress};
use crate::session::packages;
use crate::sync::lock;

/// By default, a caller waits to the end and hears nothing.
#[derive(Default)]
pub(crate) struct Wait {
    pub limit: Option<Duration>,
    pub progress: Option<Progress>,
}

/// Work that goes on when its callers give up, so that their next try finds it done.
#[derive(Clone)]
pub(super) struct Preparation(watch::Receiver<State>, &'static str);

#[derive(Default)]
struct State {
    last_line: Option<String>,
    outcome: Option<Result<()>>,
}

/// The pulls and builds that are under way.
#[derive(Default)]
pub(super) struct Preparations(Mutex<Vec<(Recipe, Preparation)>>);

impl Preparations {
    /// Joins the one for the policy's image, or starts it, on a back end that has any.
    pub fn join(&self, config: &Config) -> Result<Option<Preparation>> {
        let backend = backend::select(config)?;
        let image = packages::into_image(config, &*backend)?.policy.image.clone();
        let mut known = lock(&self.0);
        known.retain(|(_, preparation)| preparation.outcome().is_none());
        if let Some((_, preparation)) = known.iter().find(|(recipe, _)| *recipe == image) {
            return Ok(Some(preparation.clone()));
        }
        let (preparation, state, progress) = Preparation::new("the sandbox's image");
        let Some(work) = backend.prepare(&image, progress) else { return Ok(None) };
        tokio::spawn(conclude(work, state));
        known.push((image, preparation.clone()));
        Ok(Some(preparation))
    }

    pub async fn finish(&self, config: &Config, wait: &Wait) -> Result<()> {
        match self.join(config)? {
            Some(preparation) => preparation.finish(wait).await,
            None => Ok(()),
        }
    }
}

async fn conclude(work: impl Future<Output = Result<()>>, state: watch::Sender<State>) {
    let outcome = work.await;
    state.send_modify(|state| state.outcome = Some(outcome));
}

impl Preparation {
    /// `subject` completes "still preparing ...".
    fn new(subject: &'static str) -> (Self, watch::Sender<State>, Progress) {
        let (state, this) = watch::channel(State::default());
        let lines = state.clone();
        let report = Arc::new(move |line: String| {
            progress::announce(&line);
            lines.send_modify(|state| state.last_line = Some(line));
        });
        (Self(this, subject), state, report)
    }

    pub fn start<F>(subject: &'static str, work: impl FnOnce(Progress) -> F) -> (Self, JoinHandle<()>)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (this, state, progress) = Self::new(subject);
        (this, tokio::spawn(conclude(work(progress), state)))
    }

    pub async fn finish(mut self, wait: &Wait) -> Result<()> {
        let follow = async {
            loop {
                let (line, outcome) = {
                    let state = self.0.borrow_and_update();
                    (state.last_line.clone(), state.outcome.clone())
                };
                if let Some(outcome) = outcome {
                    return outcome;
                }
                wait.progress.iter().zip(line).for_each(|(report, line)| report(line));
                self.0
                    .changed()
                    .await
                    .map_err(|_| ErrorCode::SandboxNotRunning.because("the launch was cancelled"))?;
            }
        };
        let outcome = tokio::time::timeout(wait.limit.unwrap_or(Duration::MAX), follow).await;
        outcome.unwrap_or_else(|_| {
            let line =
                self.0.borrow().last_line.as_ref().map(|line| format!(" ({line})")).unwrap_or_default();
            Err(ErrorCode::Preparing
                .because(format!("still preparing {}{line}", self.1))
                .advise("nothing was run; the work goes on, so make the same call again"))
        })
    }

    /// Whether it turns out to be slow work such as a pull, and not just a look at what is there.
    pub async fn takes_long(mut self) -> bool {
        let state = self.0.wait_for(|state| state.last_line.is_some() || state.outcome.is_some()).await;
        state.is_ok_and(|state| state.outcome.is_none())
    }

    pub fn outcome(&self) -> Option<Result<()>> {
        self.0.borrow().outcome.clone()
    }
}
