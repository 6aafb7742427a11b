//! How long something has gone unused.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::sync::lock;

/// How many uses are going on, and when the last one ended.
pub(super) struct Activity(Arc<Mutex<(usize, Instant)>>);

/// One use, until it is dropped.
pub(super) struct Busy(Activity);

impl Activity {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new((0, Instant::now()))))
    }

    pub fn begin(&self) -> Busy {
        lock(&self.0).0 += 1;
        Busy(Self(self.0.clone()))
    }

    /// `None` while it is in use.
    pub fn idle_for(&self) -> Option<Duration> {
        let (uses, since) = *lock(&self.0);
        (uses == 0).then(|| since.elapsed())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut state = lock(&self.0.0);
        *state = (state.0 - 1, Instant::now());
    }
}
