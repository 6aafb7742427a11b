//! Tideyard's own directories: homes, volumes and checkpoints under the data directory, scratch space
//! and packages under the cache.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use super::ids::IdMap;
use super::{children, directory_from, random_hex};
use crate::error::{Error, ErrorCode, Result};
use crate::policy::paths;
use crate::sync::lock;

/// The layout of the data directory; see docs/storage.md.
const FORMAT: &str = "1";

/// Beside a home's files, the list of the mount points that launches have made in it. It also claims the home:
/// release 0.1.0 wrote none.
pub(crate) const MOUNT_POINTS: &str = "mount-points";

pub(crate) struct StoredHome {
    pub name: String,
    pub last_used: Option<SystemTime>,
    pub is_claimed: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Store {
    pub data: PathBuf,
    pub cache: PathBuf,
}

impl Store {
    /// Makes nothing yet.
    pub fn locate() -> Result<Self> {
        let home = paths::home().ok_or_else(|| Error::invalid("there is no home directory; set HOME"))?;
        Ok(Self {
            data: directory_from("XDG_DATA_HOME", &home, ".local/share").join("tideyard"),
            cache: directory_from("XDG_CACHE_HOME", &home, ".cache").join("tideyard"),
        })
    }

    pub fn home(&self, name: &str) -> PathBuf {
        self.data.join("homes").join(name)
    }

    /// Whoever holds the lock may rename the homes that are not claimed, and claim one.
    pub fn lock_homes(&self) -> Result<File> {
        check_format(&self.data, FORMAT)?;
        let path = self.data.join("homes");
        let file = make_private(&path).and_then(|()| File::open(&path));
        file.and_then(|file| file.lock().map(|()| file))
            .map_err(|error| unusable(&path, error, "XDG_DATA_HOME"))
    }

    /// The homes whose names differ from this [`labelled`] one in the digest at most.
    pub fn homes_labelled_like(&self, like: &str) -> Vec<StoredHome> {
        let label =
            |name: &str| name.rsplit_once('-').map(|(label, digest)| (label.to_owned(), digest.len()));
        let describe = |path: PathBuf| {
            let name = path.file_name()?.to_str().filter(|name| label(name) == label(like))?.to_owned();
            Some(StoredHome {
                name,
                last_used: last_use(&path),
                is_claimed: path.join(MOUNT_POINTS).exists(),
            })
        };
        children(&self.data.join("homes")).filter_map(describe).collect()
    }

    /// Where the checkpoints of a workspace are, if it has any.
    pub fn checkpoints_of(&self, owner: &Path) -> PathBuf {
        self.data.join("checkpoints").join(labelled(owner, &blake3::hash(owner.as_os_str().as_bytes())))
    }

    /// Where the saved hosts of a workspace are, if it has any.
    pub fn hosts_of(&self, owner: &Path) -> PathBuf {
        self.data.join("hosts").join(labelled(owner, &blake3::hash(owner.as_os_str().as_bytes())))
    }

    pub fn checkpoints(&self, owner: &Path) -> Result<Lease> {
        self.lease(self.checkpoints_of(owner))
    }

    /// Where what a sandbox has planted in a workspace is kept.
    pub fn quarantine(&self, owner: &Path) -> Result<Lease> {
        self.lease(Path::new("quarantine").join(labelled(owner, &blake3::hash(owner.as_os_str().as_bytes()))))
    }

    pub fn volume_name(name: &str) -> PathBuf {
        Path::new("volumes").join(name)
    }

    /// Refuses data of another format, and marks nothing.
    pub fn check(&self) -> Result<()> {
        let is_marked = self.data.join("FORMAT").metadata().is_ok_and(|it| it.len() > 0);
        if is_marked { check_format(&self.data, FORMAT) } else { Ok(()) }
    }

    /// A directory that has a format of its own.
    pub fn area(&self, name: &str) -> Result<PathBuf> {
        check_format(&self.data, FORMAT).map(|()| self.data.join(name))
    }

    /// All homes, all volumes, or all workspaces' checkpoints.
    pub fn stored(&self, kind: &str) -> Result<Vec<PathBuf>> {
        if self.data.exists() {
            check_format(&self.data, FORMAT)?;
        }
        Ok(children(&self.data.join(kind)).collect())
    }

    pub fn scratch_areas(&self) -> impl Iterator<Item = PathBuf> {
        children(&self.cache.join("scratch"))
    }

    /// A directory of the package cache, which may be new.
    pub fn package_entry(&self, name: &str) -> Result<Lease> {
        let path = self.cache.join("packages").join(name);
        Lease::take(&path).map_err(|error| unusable(&path, error, "XDG_CACHE_HOME"))
    }

    pub fn package_entries(&self) -> impl Iterator<Item = PathBuf> {
        children(&self.cache.join("packages"))
    }

    pub fn lease(&self, name: PathBuf) -> Result<Lease> {
        check_format(&self.data, FORMAT)?;
        let path = self.data.join(name);
        let lease = Lease::take(&path);
        lease.map_err(|error| unusable(&path, error, "XDG_DATA_HOME"))
    }

    /// An empty directory that is removed when it is dropped, or by a later Tideyard if this one is killed.
    pub fn scratch(&self) -> Result<Scratch> {
        static AREA: Mutex<Weak<Area>> = Mutex::new(Weak::new());
        let parent = self.cache.join("scratch");
        let mut shared = lock(&AREA);
        let area = match shared.upgrade().filter(|area| area.lease.path.starts_with(&parent)) {
            Some(area) => area,
            None => {
                self.remove_abandoned_scratch();
                let lease = Lease::take(&parent.join(random_hex(8)?));
                let lease = lease.map_err(|error| unusable(&parent, error, "XDG_CACHE_HOME"))?;
                Arc::new(Area { lease, next: AtomicU64::new(0) })
            }
        };
        *shared = Arc::downgrade(&area);
        drop(shared);
        let path = area.lease.path.join(area.next.fetch_add(1, Ordering::Relaxed).to_string());
        make_private(&path).map_err(|error| unusable(&parent, error, "XDG_CACHE_HOME"))?;
        Ok(Scratch { path, _area: area })
    }

    pub fn remove_abandoned_scratch(&self) {
        self.scratch_areas().for_each(|area| _ = remove_unless_leased(&area));
    }
}

/// Refuses a directory that has another format, and marks one that has none yet.
pub(crate) fn check_format(directory: &Path, format: &str) -> Result<()> {
    let marker = directory.join("FORMAT");
    match fs::read_to_string(&marker) {
        Ok(found) if found.trim() == format => Ok(()),
        // An empty one is what a loss of power leaves of a new one.
        Ok(found) if !found.is_empty() => Err(ErrorCode::Io.because(format!(
            "{} has format {}, and this Tideyard reads format {format}; upgrade Tideyard, or point \
             XDG_DATA_HOME elsewhere",
            directory.display(),
            found.trim()
        ))),
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(unusable(directory, error, "XDG_DATA_HOME"))
        }
        _ => {
            // Renamed into place, so that a second Tideyard starting now never reads half of it.
            let staged = directory.join(format!(".FORMAT-{}", random_hex(8)?));
            make_private(directory)
                .and_then(|()| fs::write(&staged, format!("{format}\n")))
                .and_then(|()| fs::rename(&staged, &marker))
                .map_err(|error| unusable(directory, error, "XDG_DATA_HOME"))
        }
    }
}

/// A name that tells people whose directory it is, and that `digest` makes unique.
pub(crate) fn labelled(workspace: &Path, digest: &blake3::Hash) -> String {
    let label = workspace.file_name().unwrap_or_default().as_bytes().iter();
    let label: String =
        label.take(32).map(|byte| if byte.is_ascii_alphanumeric() { *byte as char } else { '_' }).collect();
    format!("{label}-{}", &digest.to_hex()[..24])
}

/// Of a leased directory. A Tideyard that was killed could not mark the end of its use, so its files count too.
pub(crate) fn last_use(path: &Path) -> Option<SystemTime> {
    [path, &path.join("files")].iter().filter_map(|it| it.symlink_metadata().ok()?.modified().ok()).max()
}

fn unusable(path: &Path, error: io::Error, variable: &str) -> Error {
    Error::io(format!("use {}", path.display()), error)
        .advise(format!("point HOME or {variable} at a writable directory"))
}

pub(crate) fn make_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Replaces a file whole, so that a kill leaves the old one or the new. Only the user can read it. The caller
/// must be its only writer.
#[cfg(feature = "serve")]
pub(crate) fn replace_private(path: &Path, contents: &[u8]) -> Result<()> {
    use std::io::Write;
    use std::os::unix::fs::OpenOptionsExt;
    let staged = path.with_extension("new");
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&staged);
    let written = file.and_then(|mut file| file.write_all(contents)).and_then(|()| fs::rename(&staged, path));
    written
        .inspect_err(|_| _ = fs::remove_file(&staged))
        .map_err(|error| Error::io(format!("write {}", path.display()), error))
}

/// A directory that is in use. The lock that says so goes with its holder, however that ends.
#[derive(Debug)]
pub(crate) struct Lease {
    /// Has no links in it.
    pub path: PathBuf,
    lock: File,
}

impl Lease {
    /// The directory stays in use for as long as this file is open, too.
    pub fn share(&self) -> io::Result<File> {
        self.lock.try_clone()
    }

    /// Does the work only if nobody else has a lease, and lets nobody take one meanwhile.
    pub fn if_alone(&self, work: impl FnOnce()) -> io::Result<bool> {
        let is_alone = self.lock.try_lock().map(|()| work()).is_ok();
        // Even a failed attempt has given up the shared lock.
        self.lock.lock_shared().map(|()| is_alone)
    }

    fn take(path: &Path) -> io::Result<Self> {
        loop {
            make_private(path)?;
            let attempt = File::open(path).and_then(|lock| {
                lock.lock_shared()?;
                // Marks the last use, for `tideyard clean --older-than`.
                lock.set_modified(SystemTime::now())?;
                Ok(Self { path: path.canonicalize()?, lock })
            });
            // Another Tideyard may have removed it between its making and the lock.
            if !attempt.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
                return attempt;
            }
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A server that ran for a month has not left its home unused for a month.
        let _ = self.lock.set_modified(SystemTime::now());
    }
}

/// Removes a directory unless a [`Lease`] holds it. Returns whether it did.
pub(crate) fn remove_unless_leased(path: &Path) -> io::Result<bool> {
    let lock = File::open(path)?;
    if lock.try_lock().is_err() {
        return Ok(false);
    }
    remove_tree(path).map(|()| true)
}

/// One process's scratch directories, which share one lock.
#[derive(Debug)]
struct Area {
    lease: Lease,
    next: AtomicU64,
}

impl Drop for Area {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.lease.path);
    }
}

#[derive(Debug)]
pub(crate) struct Scratch {
    pub path: PathBuf,
    _area: Arc<Area>,
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What cannot be removed now is tried again as abandoned.
        let _ = remove_tree(&self.path);
    }
}

/// Removes what a dead sandbox left, whichever of its accounts that belongs to.
pub(crate) fn remove_tree(root: &Path) -> io::Result<()> {
    match crate::guest::trees::remove_tree(root) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && IdMap::get().has_range() => {
            IdMap::get().remove_tree(root)
        }
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn store(root: &tempfile::TempDir) -> Store {
        Store { data: root.path().join("data"), cache: root.path().join("cache") }
    }

    #[test]
    fn scratch_in_use_stays_and_abandoned_scratch_goes() {
        let root = tempfile::tempdir().unwrap();
        let abandoned = store(&root).cache.join("scratch/old/0/locked");
        fs::create_dir_all(abandoned.join("inner")).unwrap();
        fs::set_permissions(&abandoned, fs::Permissions::from_mode(0o000)).unwrap();

        let scratch = store(&root).scratch().unwrap();
        store(&root).remove_abandoned_scratch();
        assert!(scratch.path.is_dir());
        drop(scratch);
        assert_eq!(children(&store(&root).cache.join("scratch")).count(), 0);
    }

    #[test]
    fn a_newer_format_is_refused() {
        let root = tempfile::tempdir().unwrap();
        let home = || store(&root).lease(store(&root).home("project"));
        home().unwrap();
        fs::write(store(&root).data.join("FORMAT"), "2\n").unwrap();
        assert!(home().unwrap_err().to_string().contains("upgrade"));
    }
}
