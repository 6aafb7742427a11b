//! A place that is made in the background, and waits there for whoever takes it.

use std::sync::{Arc, Mutex};

use tokio::task::JoinHandle;

use crate::backend;
use crate::error::{Error, Result};
use crate::policy::Policy;
use crate::sandbox::place::Place;
use crate::sandbox::preparation::{Preparation, Preparations, Wait};
use crate::sync::lock;

/// Dropping it ends the work, and the place.
pub(super) struct Pending {
    pub preparation: Preparation,
    place: Arc<Mutex<Option<Place>>>,
    work: JoinHandle<()>,
}

impl Pending {
    pub fn start(policy: &Policy, images: &Preparations) -> Result<Self> {
        let (backend, image) = (backend::select(policy)?, images.join(policy)?);
        let place = Arc::new(Mutex::new(None));
        let (policy, made) = (policy.clone(), place.clone());
        let (preparation, work) = Preparation::start("the sandbox", |progress| async move {
            if let Some(image) = image {
                image.finish(&Wait::default()).await?;
            }
            let place = Place::make(&*backend, &policy, None, Some(progress)).await?;
            *lock(&made) = Some(place);
            Ok(())
        });
        Ok(Self { preparation, place, work })
    }

    /// The place, once, if it has been made and is still there.
    pub fn take(&self) -> Option<Place> {
        lock(&self.place).take_if(|place| place.is_up())
    }

    /// `None` while there is no place.
    pub fn is_up(&self) -> Option<bool> {
        lock(&self.place).as_ref().map(Place::is_up)
    }

    pub fn failure(&self) -> Option<Error> {
        self.preparation.outcome()?.err()
    }

    /// Like dropping it, but returns when all is gone.
    pub async fn discard(mut self) {
        self.work.abort();
        let _ = (&mut self.work).await;
        let place = lock(&self.place).take();
        if let Some(place) = place {
            place.discard().await;
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.work.abort();
    }
}
