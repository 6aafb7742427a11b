//! The directories that take a sandbox's writes to the host's caches.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags};

use super::store::{make_private, remove_tree};

/// The first of `NAME-0`, `NAME-1` and so on that no running sandbox has, with the lock that says so. Two mounts of
/// one upper directory would corrupt it.
pub(crate) fn claim(parent: &Path, name: &str) -> io::Result<(PathBuf, File)> {
    let mut number = 0;
    loop {
        let path = parent.join(format!("{name}-{number}"));
        let lock = File::open(&path).or_else(|_| make_private(&path).and_then(|()| File::open(&path)))?;
        match lock.try_lock() {
            Ok(()) => return prepare(&path).map(|()| (path, lock)),
            Err(TryLockError::WouldBlock) => number += 1,
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}

/// A `volatile` mount leaves a mark in its work directory, at which the next one would be refused.
fn prepare(store: &Path) -> io::Result<()> {
    let used = store.join("work/work");
    match fs::set_permissions(&used, fs::Permissions::from_mode(0o700)) {
        // The kernel clears away the rest.
        Ok(()) => {
            let mark = used.join("incompat/volatile");
            let outcome = fs::remove_file(mark.join("dirty")).and_then(|()| fs::remove_dir(&mark));
            outcome.or_else(|_| remove_tree(&used))
        }
        Err(_) => ["upper", "work"].iter().try_for_each(|name| make_private(&store.join(name))),
    }
}

/// Removes the copy at `relative` in `upper` if the host has changed its `original` since the copy was made.
pub(crate) fn drop_outdated(upper: &Path, relative: &Path, original: &Path) -> Option<()> {
    // The sandbox has chosen what is in `upper`, so no link there is followed.
    let (flags, name) = (OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, relative.file_name()?);
    let parent = upper.join(relative.parent()?);
    let parent = rustix::fs::openat2(CWD, parent, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).ok()?;
    let copy = rustix::fs::statx(&parent, name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::BTIME).ok()?;
    let original = rustix::fs::statx(CWD, original, AtFlags::empty(), StatxFlags::CTIME).ok()?;
    let made = if copy.stx_mask & StatxFlags::BTIME.bits() == 0 { copy.stx_ctime } else { copy.stx_btime };
    let is_outdated = (made.tv_sec, made.tv_nsec) <= (original.stx_ctime.tv_sec, original.stx_ctime.tv_nsec);
    is_outdated.then(|| rustix::fs::unlinkat(&parent, name, AtFlags::empty()).ok())?
}
