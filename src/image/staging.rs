//! Locked directories in the store, for layers and files that are not complete yet.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Images;
use super::store::{failed, short_hash};
use crate::error::Result;
use crate::host::store::{make_private, remove_tree, remove_unless_leased};
use crate::host::{children, random_hex};

const STAGING: &str = "staging";

/// Room for work in progress. It goes when it is dropped, or with a later pull if this process is killed.
pub(crate) struct Staged {
    directory: PathBuf,
    _lock: File,
}

impl Staged {
    /// Empty at first, and on the store's file system.
    pub fn path(&self) -> &Path {
        &self.directory
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = remove_tree(&self.directory);
    }
}

impl Images {
    pub fn stage(&self) -> Result<Staged> {
        self.stage_as(&random_hex(8)?)
    }

    /// Waits for any other build that is at the step which `key` stands for.
    pub fn stage_step(&self, key: &str) -> Result<Staged> {
        self.stage_as(&short_hash(key))
    }

    /// Waits for whoever else has that name.
    pub(super) fn stage_as(&self, name: &str) -> Result<Staged> {
        let directory = self.root.join(STAGING).join(name);
        let attempt = || {
            make_private(&directory)?;
            let lock = File::open(&directory)?;
            lock.lock()?;
            if lock.metadata()?.ino() != directory.metadata()?.ino() {
                return Err(io::ErrorKind::NotFound.into());
            }
            if children(&directory).next().is_some() {
                return remove_tree(&directory).and(Err(io::ErrorKind::NotFound.into()));
            }
            Ok(Staged { directory: directory.clone(), _lock: lock })
        };
        loop {
            match attempt() {
                // Its last holder has removed it, or was killed and has left it to us.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                outcome => return outcome.map_err(|error| failed(&directory, error)),
            }
        }
    }

    pub fn remove_abandoned_work(&self) {
        children(&self.root.join(STAGING)).for_each(|path| _ = remove_unless_leased(&path));
    }
}
