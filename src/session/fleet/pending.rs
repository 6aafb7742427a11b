//! A sandbox that is started in the background, and waits there for whoever takes it.

use std::sync::{Arc, Mutex};

use tokio::task::JoinHandle;

use super::preparation::{Preparation, Preparations, Wait};
use crate::backend;
use crate::error::{Error, Result};
use crate::policy::Config;
use crate::progress::Progress;
use crate::sandbox::WarmSandbox;
use crate::session::launch;
use crate::sync::lock;

/// Dropping it ends the work, and the sandbox.
pub(super) struct Pending {
    pub preparation: Preparation,
    warm: Arc<Mutex<Option<WarmSandbox>>>,
    work: JoinHandle<()>,
}

impl Pending {
    pub fn start(config: &Config, images: &Preparations) -> Result<Self> {
        let (backend, image) = (backend::select(config)?, images.join(config)?);
        let warm = Arc::new(Mutex::new(None));
        let (config, made, progress) = (config.clone(), warm.clone(), Progress::default());
        let (preparation, work) = Preparation::start("the sandbox", progress.clone(), async move {
            if let Some(image) = image {
                image.finish(&Wait::default()).await?;
            }
            let warm = launch::start(&*backend, &config, None, progress).await?;
            *lock(&made) = Some(warm);
            Ok(())
        });
        Ok(Self { preparation, warm, work })
    }

    /// The sandbox, once, if it has been made and is still there.
    pub fn take(&self) -> Option<WarmSandbox> {
        lock(&self.warm).take_if(|warm| warm.is_up())
    }

    /// `None` while there is no sandbox.
    pub fn is_up(&self) -> Option<bool> {
        lock(&self.warm).as_ref().map(WarmSandbox::is_up)
    }

    pub fn failure(&self) -> Option<Error> {
        self.preparation.outcome()?.err()
    }

    /// Like dropping it, but returns when all is gone.
    pub async fn discard(mut self) {
        self.work.abort();
        let _ = (&mut self.work).await;
        let warm = lock(&self.warm).take();
        if let Some(warm) = warm {
            warm.discard().await;
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.work.abort();
    }
}
