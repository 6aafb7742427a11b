//! What a sandbox's processes use, and stopping them all for a while.

use std::path::Path;

use super::files::records::Record;
use super::files::streaming::{FileApi, Operation};
use super::{GUEST_TIMEOUT, Sandbox};
use crate::error::{ErrorCode, Result};
use crate::guest::wire::{self, FileOperation, ToGuest};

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

/// Every process of the sandbox is stopped until [`Self::thaw`].
pub(crate) struct Frozen(Operation);

async fn within_timeout<T>(answer: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(GUEST_TIMEOUT, answer).await;
    answer.map_err(|_| ErrorCode::Io.because("the sandbox did not answer"))?
}

fn on_all_processes(sandbox: &Sandbox, verb: &'static str, operation: FileOperation) -> Result<Operation> {
    FileApi::new(sandbox, false)?.begin(verb, Path::new("/proc"), |_| operation)
}

pub(crate) async fn measure(sandbox: &Sandbox) -> Result<Usage> {
    within_timeout(on_all_processes(sandbox, "measure", FileOperation::Measure)?.records().first()).await
}

impl Frozen {
    /// This saves work, and is no boundary: a program can have the kernel wake it.
    pub async fn freeze(sandbox: &Sandbox) -> Result<Self> {
        let mut operation = on_all_processes(sandbox, "freeze", FileOperation::Freeze)?;
        within_timeout(operation.next()).await.map(|_| Self(operation))
    }

    pub async fn thaw(self) -> Result<()> {
        self.0.sender().send(&ToGuest::EndOfInput);
        within_timeout(self.0.done()).await
    }
}
