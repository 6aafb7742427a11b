//! The mounts that are also made in a sandbox that is already running.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::super::identity::Identity;
use super::super::step::{MountPoint, Origin, Ownership, Step};
use super::{EMPTY_DIRECTORY, EMPTY_FILE, Exists, READ_ONLY, UNREADABLE_FILE, WRITABLE, c_path, on_host};
use crate::plan::{Guard, SHARED, Source};

pub(super) fn scrubbed_copy(target: &Path) -> PathBuf {
    let digest = blake3::hash(target.as_os_str().as_bytes()).to_hex();
    Path::new("/.tideyard/scrubbed").join(&digest[..32])
}

/// How to bind a source that must be bound again when the host replaces its file.
pub(in crate::backend::native) fn renewable(
    target: &Path,
    source: &Source,
    supplied: bool,
    exists: Exists<'_>,
) -> Option<(Origin, u64)> {
    let inside = |path: &Path| Origin::Inside(c_path(path));
    Some(match source {
        Source::Tracked { path } if exists(path) => (on_host(path, Ownership::Owner, supplied), READ_ONLY),
        Source::Scrubbed { .. } => (inside(&scrubbed_copy(target)), READ_ONLY),
        Source::Tracked { .. } => (inside(Path::new(EMPTY_FILE)), READ_ONLY),
        Source::Guard { guard: Guard::Pin, .. } => (inside(target), WRITABLE),
        Source::Guard { guard: Guard::ReadOnly | Guard::Brokered, .. } => (inside(target), READ_ONLY),
        Source::Guard { guard: Guard::Writable, path } => {
            (on_host(path, Ownership::Owner, supplied), WRITABLE)
        }
        Source::Guard { guard: Guard::HideFile, .. } => (inside(Path::new(UNREADABLE_FILE)), READ_ONLY),
        Source::Guard { guard: Guard::HideDirectory, .. } => (inside(Path::new(EMPTY_DIRECTORY)), READ_ONLY),
        _ => return None,
    })
}

pub(in crate::backend::native) fn share(directory: &Path, target: &Path, identity: &Identity) -> Step {
    let name = c_path(Path::new(target.file_name().unwrap_or_default()));
    Step::Rebind {
        origin: on_host(directory, Ownership::Owner, identity.leaves_root),
        target: c_path(target),
        flags: READ_ONLY,
        make: Some(MountPoint { parent: c_path(Path::new(SHARED)), name, owner: identity.inside }),
    }
}
