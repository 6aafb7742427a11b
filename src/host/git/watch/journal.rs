//! What a watch knew to be the user's, for the next start if Tideyard is killed.
//!
//! The file is a byte that says whether the sandbox has processes, and then the digest of each known item.
//! Its lock goes with its holder, however that ends.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use blake3::Hash;

use crate::host::store::{Store, make_private};
use crate::host::{children, random_hex};

pub(super) struct Journal {
    path: PathBuf,
    file: File,
}

/// The directory of all journals, and how the names of this workspace's begin.
fn locate(owner: &Path) -> io::Result<(PathBuf, String)> {
    let directory = Store::locate().map_err(io::Error::other)?.cache.join("watches");
    Ok((directory, blake3::hash(owner.as_os_str().as_bytes()).to_hex()[..24].into()))
}

impl Journal {
    pub fn create(owner: &Path) -> io::Result<Self> {
        let (directory, start) = locate(owner)?;
        let path = directory.join(start + &random_hex(8).map_err(io::Error::other)?);
        let mut file = make_private(&directory).and_then(|()| File::create_new(&path))?;
        file.lock()?;
        file.write_all(&[0]).map(|()| Self { path, file })
    }

    /// A write that fails costs only a report after a kill, so no write stops the watch.
    pub fn set_busy(&self, is_busy: bool) {
        let _ = self.file.write_all_at(&[is_busy.into()], 0);
    }

    pub fn add(&self, digest: &Hash) {
        let _ = (&self.file).write_all(digest.as_bytes());
    }

    /// Removes the journals that killed Tideyards have left for this workspace. If a sandbox of theirs was
    /// at work, returns when the first began, and all that they knew.
    pub fn take_abandoned(owner: &Path) -> Option<(SystemTime, HashSet<Hash>)> {
        let (directory, start) = locate(owner).ok()?;
        let is_ours =
            |path: &PathBuf| path.file_name().is_some_and(|it| it.as_bytes().starts_with(start.as_bytes()));
        let take = |path: PathBuf| {
            let (mut file, mut bytes) = (File::open(&path).ok()?, Vec::new());
            file.try_lock().ok().and_then(|()| file.read_to_end(&mut bytes).ok())?;
            // An empty one is being made.
            let (is_busy, digests) = bytes.split_first()?;
            let made = file.metadata().and_then(|it| it.created()).unwrap_or(SystemTime::UNIX_EPOCH);
            fs::remove_file(path).ok().filter(|()| *is_busy != 0)?;
            Some((made, digests.as_chunks().0.iter().copied().map(Hash::from_bytes).collect::<HashSet<_>>()))
        };
        children(&directory).filter(is_ours).filter_map(take).reduce(|a, b| (a.0.min(b.0), &a.1 | &b.1))
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
