//! Notices when the host replaces a file that is mounted in a sandbox.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::SystemTime;

use crate::error::Result;
use crate::plan::{Mount, Source};
use crate::sync::lock;

/// Tells a file from its replacement. File systems reuse an inode's number at once.
type Stamp = Option<(u64, Option<SystemTime>)>;

/// The mounts that the kernel drops, or leaves stale, when the host renames a new file over their
/// source. Git does that to its config on every change.
pub(super) struct Replaceable(Mutex<Vec<(Mount, Stamp)>>);

impl Replaceable {
    /// Call this before the mounts are made, so that no replacement can go unnoticed.
    pub fn among(mounts: &[Mount]) -> Self {
        let mut stamped: Vec<_> =
            mounts.iter().filter_map(|it| Some((it.clone(), stamp(host_path(it)?)))).collect();
        stamped.sort_by(|a, b| a.0.target.cmp(&b.0.target));
        Self(Mutex::new(stamped))
    }

    /// Hands over each whose source was replaced since `handle` last took it.
    pub fn each_replaced(&self, mut handle: impl FnMut(&Mount) -> Result<()>) -> Result<()> {
        for (mount, old) in lock(&self.0).iter_mut() {
            let new = host_path(mount).and_then(stamp);
            if new.is_some() && new != *old {
                handle(mount)?;
                *old = new;
            }
        }
        Ok(())
    }
}

fn host_path(mount: &Mount) -> Option<&Path> {
    match &mount.source {
        Source::Tracked { path } | Source::Guard { path, .. } => Some(path),
        Source::Scrubbed { .. } => Some(&mount.target),
        _ => None,
    }
}

fn stamp(path: &Path) -> Stamp {
    let metadata = path.symlink_metadata().ok()?;
    let modified = || metadata.modified().ok().filter(|_| metadata.is_file());
    Some((metadata.ino(), metadata.created().ok().or_else(modified)))
}
