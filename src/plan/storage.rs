//! The directories on the host that stand behind a sandbox's private ones.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::host::store::{Lease, Scratch, Store, make_private};

/// Makes the directories that a plan names, and holds them for as long as its sandbox runs. It is the planner's
/// only way to write.
#[derive(Default)]
pub(crate) struct Storage {
    scratch: Option<Scratch>,
    leases: Vec<Lease>,
}

impl Storage {
    pub fn has_scratch(&self) -> bool {
        self.scratch.is_some()
    }

    /// An empty directory that goes with the sandbox.
    pub(super) fn scratch(&mut self, store: &Store, name: &str) -> Result<PathBuf> {
        let scratch = match &mut self.scratch {
            Some(scratch) => scratch,
            none => none.insert(store.scratch()?),
        };
        let path = scratch.path.join(name);
        self.make(&path).map(|()| path)
    }

    pub(super) fn home(&mut self, store: &Store, label: &Path, identity: &blake3::Hash) -> Result<PathBuf> {
        self.keep(store.home(label, identity)?)
    }

    pub(super) fn volume(&mut self, store: &Store, name: &str) -> Result<PathBuf> {
        self.keep(store.volume(name)?)
    }

    /// A directory in a leased one, whose own mode and owner thus stay out of the sandbox's hands.
    fn keep(&mut self, lease: Lease) -> Result<PathBuf> {
        let path = lease.path.join("files");
        self.leases.push(lease);
        self.make(&path).map(|()| path)
    }

    pub(super) fn make(&self, path: &Path) -> Result<()> {
        make_private(path).map_err(|error| Error::io(format!("make {}", path.display()), error))
    }
}
