//! Warnings that wait until a caller asks for them.

use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::error::printable;
use crate::sync::lock;

/// A sandbox decides how many there are, and a reply has room for only a few.
const MAX_PENDING: usize = 20;

#[derive(Clone, Default)]
pub(crate) struct Notices(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// The warnings, and how many more there was no room for.
    pending: Mutex<(Vec<String>, usize)>,
    added: Notify,
}

impl Notices {
    pub fn add(&self, warning: &str) {
        let warning = printable(warning);
        let (pending, overflow) = &mut *lock(&self.0.pending);
        match pending.contains(&warning) {
            true => {}
            false if pending.len() < MAX_PENDING => pending.push(warning),
            false => *overflow += 1,
        }
        self.0.added.notify_one();
    }

    pub fn take(&self) -> Vec<String> {
        let (mut warnings, overflow) = std::mem::take(&mut *lock(&self.0.pending));
        warnings.extend(
            (overflow > 0).then(|| format!("{overflow} more warnings; --audit-log records every denial")),
        );
        warnings
    }

    /// Waits until there may be something to take.
    pub async fn added(&self) {
        self.0.added.notified().await;
    }
}
