//! What a context's cells have left running.

use super::Context;
use super::kernel::Kernel;
use super::parking::Serving;
use crate::error::Result;
use crate::sandbox::{Handle, Members};

/// An interpreter's processes.
#[derive(Clone)]
pub(super) struct ProcessTree {
    handle: Handle,
    /// The interpreter itself, and its parked copies.
    own: Vec<u32>,
}

impl Kernel {
    pub fn process_tree(&self) -> ProcessTree {
        let serving = match self.serving {
            Serving::Revived { pid, parent } => [pid as u32, parent as u32],
            _ => [self.pid(); 2],
        };
        let own = self.parked.iter().map(|it| it.pid as u32).chain(serving).collect();
        ProcessTree { handle: self.handle(), own }
    }
}

impl Context {
    pub async fn background(&self) -> Result<Members> {
        let mut current = self.process_tree.clone();
        loop {
            let Some(ProcessTree { handle, own }) = current.borrow_and_update().clone() else {
                return Ok(Members::default());
            };
            let mut members = tokio::select! {
                members = handle.members() => members?,
                // An interpreter that has gone never answers.
                change = current.changed() => match change {
                    Ok(()) => continue,
                    Err(_) => Members::default(),
                },
            };
            let ours = members.first.extract_if(.., |(pid, _)| own.contains(pid)).count();
            return Ok(Members { count: members.count.saturating_sub(ours as u32), ..members });
        }
    }
}
