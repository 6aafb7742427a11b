//! Waiting for an image or a sandbox, for a caller who cannot wait for ever.

use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::backend;
use crate::error::{ErrorCode, Result};
use crate::policy::Config;
use crate::policy::image::Recipe;
use crate::progress::Progress;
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
pub(super) struct Preparation {
    /// Completes "still preparing ...".
    subject: &'static str,
    progress: Progress,
    outcome: watch::Receiver<Option<Result<()>>>,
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
        let progress = Progress::default();
        let work = backend.prepare(&image, progress.clone());
        #[cfg(feature = "images")]
        let work = work.or_else(|| crate::session::build::prepare(config, progress.clone()));
        let Some(work) = work else { return Ok(None) };
        let (preparation, _) = Preparation::start("the sandbox's image", progress, work);
        known.push((image, preparation.clone()));
        Ok(Some(preparation))
    }
}

impl Preparation {
    /// `work` reports to `progress`.
    pub fn start(
        subject: &'static str,
        progress: Progress,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) -> (Self, JoinHandle<()>) {
        let (done, outcome) = watch::channel(None);
        let this = Self { subject, progress: progress.clone(), outcome };
        let task = tokio::spawn(async move {
            done.send_replace(Some(work.await));
            progress.finish();
        });
        (this, task)
    }

    pub async fn finish(mut self, wait: &Wait) -> Result<()> {
        let mut lines = self.progress.follow();
        let follow = async {
            loop {
                tokio::select! {
                    biased;
                    outcome = self.outcome.wait_for(Option::is_some) => return outcome.ok().and_then(|it| it.clone()),
                    line = lines.next() => wait.progress.iter().for_each(|caller| caller.report(&line)),
                }
            }
        };
        let Ok(outcome) = tokio::time::timeout(wait.limit.unwrap_or(Duration::MAX), follow).await else {
            let line = self.progress.latest().map(|line| format!(" ({line})")).unwrap_or_default();
            return Err(ErrorCode::Preparing
                .because(format!("still preparing {}{line}", self.subject))
                .advise("nothing was run; the work goes on, so make the same call again"));
        };
        outcome.unwrap_or_else(|| Err(ErrorCode::SandboxNotRunning.because("the launch was cancelled")))
    }

    /// Whether it turns out to be slow work such as a pull, and not just a look at what is there.
    pub async fn takes_long(mut self) -> bool {
        tokio::select! {
            biased;
            _ = self.outcome.wait_for(Option::is_some) => false,
            () = self.progress.under_way() => true,
        }
    }

    pub fn outcome(&self) -> Option<Result<()>> {
        self.outcome.borrow().clone()
    }
}
