//! What a sandbox's processes use.

use std::path::Path;
use std::sync::Arc;

use tokio::sync::watch;

use super::files::records::Record;
use super::files::streaming::FileApi;
use super::{GUEST_TIMEOUT, Sandbox};
use crate::error::{ErrorCode, Result};
use crate::guest::wire::{self, FileOperation, Request};

/// In bytes. The disk is the one that holds the workspace.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    /// Since the launch.
    pub cpu_ms: u64,
    pub memory: u64,
    /// Mapped files, which the kernel can drop.
    pub cached: u64,
    pub disk_used: u64,
    pub disk_size: u64,
}

impl Record for Usage {
    type Encoded = wire::Usage;

    fn decode(wire::Usage { cpu_ms, memory, cached, disk_used, disk_size }: wire::Usage) -> Self {
        Self { cpu_ms, memory, cached, disk_used, disk_size }
    }
}

/// Tells when a measurement could differ from the last, since each costs a fork.
#[derive(Default)]
pub(super) struct Activity {
    /// Each `Process` has a clone, and what a command has started does not outlive that.
    pub running: Arc<()>,
    requests: watch::Sender<()>,
}

impl Activity {
    pub fn note(&self, request: &Request) {
        if !matches!(request, Request::File { operation: FileOperation::Measure, .. }) {
            self.requests.send_replace(());
        }
    }
}

#[cfg(feature = "serve")]
impl Sandbox {
    pub fn has_processes(&self) -> bool {
        Arc::strong_count(&self.0.activity.running) > 1
    }

    /// Changes with each later request, other than a measurement.
    pub fn requests(&self) -> watch::Receiver<()> {
        self.0.activity.requests.subscribe()
    }
}

pub(crate) async fn measure(sandbox: &Sandbox) -> Result<Usage> {
    let operation = FileApi::new(sandbox, false)?
        .begin("measure", Path::new("/proc"), |_| FileOperation::Measure)
        .await?;
    let answer = tokio::time::timeout(GUEST_TIMEOUT, operation.records().first()).await;
    answer.map_err(|_| ErrorCode::Io.because("the sandbox did not answer"))?
}
