//! The directories that take a sandbox's writes to the host's caches.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags};

use super::children;
use super::store::{make_private, remove_tree};

const SPENT: &str = "spent-";
/// From so many on, which take 12 MB, a launch removes more than it adds, on another thread.
const MANY_SPENT: u64 = 1024;
/// That thread ends with a short run. If it falls so far behind, the launch waits.
const MAX_SPENT: u64 = 4 * MANY_SPENT;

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

/// A mount leaves three directories in `work`, with a mark at which the next would be refused. Removing them can take
/// longer than a whole launch, on a disk that discards freed blocks at once, so they are set aside for [`sweep_aside`].
pub(crate) fn prepare(store: &Path) -> io::Result<()> {
    let work = store.join("work");
    let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    match fs::rename(work.join("work"), work.join(format!("{SPENT}{}", now.as_nanos()))) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            [store.join("upper"), work].iter().try_for_each(|it| make_private(it))
        }
        Err(error) => Err(error),
        Ok(()) => {
            // Most file systems count a directory's subdirectories among its links. Btrfs always says 1.
            match work.metadata()?.nlink() {
                2..MANY_SPENT => {}
                MAX_SPENT.. => sweep(store, 2),
                _ => sweep_aside(store.into(), 2),
            }
            Ok(())
        }
    }
}

/// Not on one of the runtime's threads, for which its end would wait.
pub(crate) fn sweep_aside(store: PathBuf, limit: usize) {
    let _ = std::thread::Builder::new().name("sweep".into()).spawn(move || sweep(&store, limit));
}

/// Removes what earlier mounts have left, up to a limit. What cannot be removed now is tried again.
pub(crate) fn sweep(store: &Path, limit: usize) {
    let is_spent =
        |path: &PathBuf| path.file_name().is_some_and(|it| it.as_bytes().starts_with(SPENT.as_bytes()));
    for spent in children(&store.join("work")).filter(is_spent).take(limit) {
        let _ =
            fs::set_permissions(&spent, fs::Permissions::from_mode(0o700)).and_then(|()| remove_tree(&spent));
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
    // SQLite would apply the copy's logs to the original.
    for suffix in ["-journal", "-wal", "-shm", ""].into_iter().filter(|_| is_outdated) {
        let _ =
            rustix::fs::unlinkat(&parent, [name.as_bytes(), suffix.as_bytes()].concat(), AtFlags::empty());
    }
    Some(())
}
