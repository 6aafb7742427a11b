//! Which of the host's files a sandbox can write.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Right {
    /// A grant for reading.
    Read,
    Write,
    /// Read-only although it lies in a writable grant, for as long as the host does not replace it.
    Guarded,
}

/// By paths without links. The innermost counts.
#[derive(Clone, Debug, Default)]
pub(crate) struct Reach(pub BTreeMap<PathBuf, Right>);

/// Tells a file from its replacement. File systems reuse an inode's number at once.
pub(super) type Identity = Option<(u64, Option<SystemTime>)>;

pub(super) fn identity(path: &Path) -> Identity {
    path.symlink_metadata().ok().map(|it| (it.ino(), it.created().ok()))
}

impl Reach {
    /// What each guard is on now.
    pub fn guards(&self) -> BTreeMap<PathBuf, Identity> {
        let guarded = self.0.iter().filter(|(_, right)| **right == Right::Guarded);
        guarded.map(|(path, _)| (path.clone(), identity(path))).collect()
    }

    /// The innermost entry that holds the path, of those that `counts`.
    pub fn enclosing(&self, real: &Path, counts: impl Fn(&Path) -> bool) -> Option<(&Path, Right)> {
        let mut entries = real.ancestors().filter_map(|it| self.0.get_key_value(it));
        entries.find(|(path, _)| counts(path)).map(|(path, right)| (path.as_path(), *right))
    }

    pub fn right(&self, real: &Path) -> Option<Right> {
        self.enclosing(real, |_| true).map(|(_, right)| right)
    }
}
