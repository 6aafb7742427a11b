//! The pipe on which a helper process reports its start, its outcome or its panic to the guest.

use std::io::{PipeWriter, Write};
use std::sync::Arc;

use super::super::panic;
use super::super::wire::{self, CONTROL, Outcome, ToHost};

#[derive(Clone)]
pub struct Reporter(Arc<PipeWriter>);

impl Reporter {
    /// Call it first in the fork, whose panics it then reports.
    pub(super) fn new(pipe: PipeWriter) -> Self {
        let reporter = Self(Arc::new(pipe));
        let for_hook = reporter.clone();
        panic::report_with(move |report| for_hook.send(report));
        reporter
    }

    pub fn send(&self, message: &ToHost) {
        let mut frame = Vec::new();
        wire::put_frame(CONTROL, message, &mut frame);
        // This fails only if the guest is gone, and then nobody is left to tell.
        let _ = (&*self.0).write_all(&frame);
    }

    pub fn finish(&self, outcome: Outcome) {
        self.send(&ToHost::Finished { outcome });
    }
}
