//! What a sandbox's processes use, and stopping them all for a while.

#![cfg(feature = "serve")]

use std::path::Path;

use super::files::access::Operation;
use super::{GUEST_TIMEOUT, Sandbox};
use crate::error::{ErrorCode, Result};
use crate::guest::wire::{FileOperation, ToGuest, Usage};

/// Every process of the sandbox is stopped until [`Self::thaw`].
pub(crate) struct Frozen(Operation);

async fn patiently<T>(answer: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(GUEST_TIMEOUT, answer).await;
    answer.map_err(|_| ErrorCode::Io.because("the sandbox did not answer"))?
}

impl Sandbox {
    fn on_all_processes(&self, verb: &'static str, operation: FileOperation) -> Result<Operation> {
        self.files(false)?.begin(verb, Path::new("/proc"), |_| operation)
    }

    pub(crate) async fn usage(&self) -> Result<Usage> {
        patiently(self.on_all_processes("measure", FileOperation::Measure)?.records().first()).await
    }

    /// This saves work, and is no boundary: a program can have the kernel wake it.
    pub(crate) async fn freeze(&self) -> Result<Frozen> {
        let mut operation = self.on_all_processes("freeze", FileOperation::Freeze)?;
        patiently(operation.next()).await.map(|_| Frozen(operation))
    }
}

impl Frozen {
    pub async fn thaw(self) -> Result<()> {
        self.0.sender().send(&ToGuest::EndOfInput);
        patiently(self.0.done()).await
    }
}
