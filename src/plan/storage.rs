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
    is_dry: bool,
}

impl Storage {
    /// Only names the directories, for a plan that is to be read and never launched.
    pub fn dry() -> Self {
        Self { is_dry: true, ..Self::default() }
    }

    pub(super) fn is_dry(&self) -> bool {
        self.is_dry
    }

    pub fn has_scratch(&self) -> bool {
        self.scratch.is_some()
    }

    /// An empty directory that goes with the sandbox.
    pub(super) fn scratch(&mut self, store: &Store, name: &str) -> Result<PathBuf> {
        if self.is_dry {
            return Ok(store.cache.join("scratch/ID").join(name));
        }
        let scratch = match &mut self.scratch {
            Some(scratch) => scratch,
            none => none.insert(store.scratch()?),
        };
        let path = scratch.path.join(name);
        self.make(&path).map(|()| path)
    }

    pub(super) fn home(&mut self, store: &Store, label: &Path, identity: &blake3::Hash) -> Result<PathBuf> {
        self.keep(store, Store::home_name(label, identity))
    }

    pub(super) fn volume(&mut self, store: &Store, name: &str) -> Result<PathBuf> {
        self.keep(store, Store::volume_name(name))
    }

    /// A directory in a leased one, whose own mode and owner thus stay out of the sandbox's hands.
    fn keep(&mut self, store: &Store, name: PathBuf) -> Result<PathBuf> {
        if self.is_dry {
            return store.check().map(|()| store.data.join(name).join("files"));
        }
        let lease = store.lease(name)?;
        let path = lease.path.join("files");
        self.leases.push(lease);
        self.make(&path).map(|()| path)
    }

    pub(super) fn make(&self, path: &Path) -> Result<()> {
        if self.is_dry {
            return Ok(());
        }
        make_private(path).map_err(|error| Error::io(format!("make {}", path.display()), error))
    }
}
