//! Directories that are made once, whoever else wants them at the time and wherever the making is killed.
//!
//! An entry holds a lock for its maker, the directory itself, and a mark that is written last and
//! removed first.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::Semaphore;

use crate::error::{Error, Result};
use crate::host::store::{Lease, Store, remove_tree};
use crate::progress::Progress;

const COMPLETE: &str = "complete";
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Each making has a sandbox that no limit of the operator's counts.
static MAKERS: Semaphore = Semaphore::const_new(4);

/// `tideyard clean` leaves the directory alone for as long as this is kept.
pub(crate) struct Cached {
    /// Its last name is unique, as `Files::share` needs.
    pub path: PathBuf,
    _lease: Lease,
}

impl Cached {
    /// Changes when the directory is made anew under the same name, as it is after `tideyard clean`.
    pub(super) fn version(&self) -> String {
        let made = self.path.with_file_name(COMPLETE).metadata().and_then(|it| it.modified()).ok();
        digest(&(self.path.file_name(), made))
    }
}

/// The directory for this `key`. If there is none, `make` must create it at the path that it is given.
pub(crate) async fn cached<F: Future<Output = Result<()>>>(
    kind: &str,
    key: &impl serde::Serialize,
    progress: &Progress,
    make: impl FnOnce(PathBuf) -> F,
) -> Result<Cached> {
    let name = format!("{kind}-{}", digest(key));
    let lease = Store::locate()?.package_entry(&name)?;
    let (entry, path) = (lease.path.clone(), lease.path.join(name));
    let failed = |error| Error::io(format!("use {}", entry.display()), error);
    let is_complete = || entry.join(COMPLETE).exists() && path.is_dir();
    if !is_complete() {
        let _turn = lock(&entry.join("lock"), progress).await.map_err(failed)?;
        if !is_complete() {
            let _slot = MAKERS.acquire().await;
            in_background(&entry, clear).await.map_err(failed)?;
            // A name of its own, since a making that was cancelled may still be writing.
            let partial = entry.join(format!("partial-{}", crate::host::random_hex(8)?));
            if let Err(error) = make(partial.clone()).await {
                let _ = in_background(&entry, clear).await;
                return Err(error);
            }
            // The files reach the disk before the mark does.
            let sync = |entry: &Path| Ok(rustix::fs::syncfs(File::open(entry)?)?);
            in_background(&entry, sync).await.map_err(failed)?;
            fs::rename(&partial, &path).and_then(|()| fs::write(entry.join(COMPLETE), "")).map_err(failed)?;
        }
    }
    Ok(Cached { path, _lease: lease })
}

pub(super) fn is_cached(kind: &str, key: &impl serde::Serialize) -> bool {
    let entry = Store::locate().and_then(|store| store.package_entry(&format!("{kind}-{}", digest(key))));
    entry.is_ok_and(|it| it.path.join(COMPLETE).exists())
}

pub(crate) fn digest(key: &impl serde::Serialize) -> String {
    blake3::hash(&serde_json::to_vec(key).unwrap_or_default()).to_hex()[..32].into()
}

pub(super) async fn lock(path: &Path, progress: &Progress) -> io::Result<File> {
    let (file, mut told) = (File::create(path)?, false);
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if std::mem::replace(&mut told, true) => {}
            Err(TryLockError::WouldBlock) => {
                progress.report("waiting for another install of the same packages")
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Removes what earlier makings left.
fn clear(entry: &Path) -> io::Result<()> {
    let _ = fs::remove_file(entry.join(COMPLETE));
    let left = fs::read_dir(entry)?.flatten().filter(|it| it.file_name() != "lock");
    left.map(|it| it.path()).try_for_each(|path| remove_tree(&path))
}

async fn in_background(entry: &Path, work: fn(&Path) -> io::Result<()>) -> io::Result<()> {
    let entry = entry.to_owned();
    tokio::task::spawn_blocking(move || work(&entry)).await?
}
