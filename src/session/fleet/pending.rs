//! A sandbox that is started in the background, and waits there for whoever takes it.

use std::sync::{Arc, Mutex};

use tokio::task::JoinHandle;

use super::preparation::{Preparation, Preparations, Wait};
use crate::backend;
use crate::error::{Error, Result};
use crate::policy::Config;
use crate::progress::Progress;
use crate::sandbox::{Sandbox, WarmSandbox};
use crate::session::{Session, Unclaimed, launch};
use crate::sync::lock;

/// Dropping it ends the work, and the sandbox.
pub(super) struct Pending {
    pub preparation: Preparation,
    made: Arc<Mutex<Option<Made>>>,
    work: JoinHandle<()>,
}

enum Made {
    Warm(Box<WarmSandbox>),
    /// It is set up, and so can take no caller's variables. An interpreter in it makes the imports of `--preload`.
    Preloaded(Unclaimed),
}

impl Made {
    fn is_up(&self) -> bool {
        match self {
            Self::Warm(warm) => warm.is_up(),
            Self::Preloaded(unclaimed) => unclaimed.sandbox.is_running(),
        }
    }
}

impl Pending {
    pub fn start(config: &Config, images: &Preparations) -> Result<Self> {
        Self::start_as(config, images, false)
    }

    pub fn start_preloaded(config: &Config, images: &Preparations) -> Result<Self> {
        Self::start_as(config, images, true)
    }

    fn start_as(config: &Config, images: &Preparations, preloads: bool) -> Result<Self> {
        let (backend, image) = (backend::select(config)?, images.join(config)?);
        let made = Arc::new(Mutex::new(None));
        let (config, slot, progress) = (config.clone(), made.clone(), Progress::default());
        let (preparation, work) = Preparation::start("the sandbox", progress.clone(), async move {
            if let Some(image) = image {
                image.finish(&Wait::default()).await?;
            }
            let warm = launch::start(&*backend, &config, None, progress).await?;
            let made = if preloads {
                let unclaimed = Unclaimed::new(Sandbox::begin(warm).await?);
                unclaimed.sandbox.proved().await?;
                unclaimed.contexts.preload();
                Made::Preloaded(unclaimed)
            } else {
                Made::Warm(warm.into())
            };
            *lock(&slot) = Some(made);
            Ok(())
        });
        Ok(Self { preparation, made, work })
    }

    /// The sandbox, once, if it has been made and is still there.
    pub fn take(&self) -> Option<WarmSandbox> {
        match lock(&self.made).take_if(|it| it.is_up())? {
            Made::Warm(warm) => Some(*warm),
            Made::Preloaded(_) => None,
        }
    }

    /// The same for one of [`Self::start_preloaded`], once it has been made.
    pub async fn claim(&self) -> Option<Session> {
        self.preparation.clone().finish(&Wait::default()).await.ok()?;
        let made = lock(&self.made).take_if(|it| it.is_up())?;
        match made {
            Made::Warm(_) => None,
            Made::Preloaded(unclaimed) => Some(Session::claim(unclaimed)),
        }
    }

    /// `None` while there is no sandbox.
    pub fn is_up(&self) -> Option<bool> {
        lock(&self.made).as_ref().map(Made::is_up)
    }

    pub fn failure(&self) -> Option<Error> {
        self.preparation.outcome()?.err()
    }

    /// Like dropping it, but returns when all is gone.
    pub async fn discard(mut self) {
        self.work.abort();
        let _ = (&mut self.work).await;
        let made = lock(&self.made).take();
        match made {
            Some(Made::Warm(warm)) => warm.discard().await,
            Some(Made::Preloaded(unclaimed)) => unclaimed.sandbox.end("it was not used").await,
            None => {}
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.work.abort();
    }
}
