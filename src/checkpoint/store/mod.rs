//! One workspace's checkpoints on disk. docs/storage.md describes the format.
//!
//! Nothing that has its final name is ever changed. A checkpoint exists once its record does, and that is
//! written after all that it refers to is on the disk. So a crash leaves at most unused files.
//!
//! The history of a scratch workspace is named after its sandbox's id. A sandbox that starts from a checkpoint shares
//! that history's objects by hard links. In `damaged/`, an object of a pack is an empty file `PACK.HASH`, and a large
//! file is the file itself. A pack's index is in no order.

mod batch;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
pub(super) mod large;
mod objects;
mod pack;
mod prune;
mod record;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use blake3::Hash;
use rustix::fs::FallocateFlags;

use super::workspace::Disk;
use crate::error::{Error, ErrorCode, Result, suggestion};
use crate::host::store::{Lease, Store, check_format, make_private, remove_tree};
use crate::progress::Progress;
pub(super) use batch::Batch;
pub(super) use objects::Objects;
pub(crate) use prune::{Pruned, prune};
pub(super) use record::hex;
pub(crate) use record::{Label, Memory, Origin, Record, check_name};

const FORMAT: &str = "1";
/// A file of this size gets a file of its own in the store, which may then share its blocks.
pub(super) const LARGE: u64 = 1 << 20;

const RECORDS: &str = "records";
const PACKS: &str = "packs";
const LARGE_FILES: &str = "large";
const DAMAGED: &str = "damaged";
const STAGING: &str = "staging";
const SPARE_ROOM: &str = "spare-room";
const SPARE_BYTES: u64 = 256 << 10;

const FULL_DISK_REMEDY: &str = "no checkpoint was lost: free some space, as `tideyard clean --checkpoints --older-than 7d` does, and try again";

/// While it is open, `tideyard clean` leaves it alone.
pub(crate) struct History {
    directory: PathBuf,
    lease: Option<Lease>,
}

/// The right to add to a history, and to change its workspace. It goes with its holder, however that ends.
pub(super) struct Turn<'a> {
    history: &'a History,
    _lock: File,
}

fn failed(verb: &str, path: &Path, error: io::Error) -> Error {
    let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
    let error = Error::io(format!("{verb} {}", path.display()), error);
    if is_full { error.advise(FULL_DISK_REMEDY) } else { error }
}

/// Whether the store has failed for lack of room.
pub(super) fn is_full(error: &Error) -> bool {
    error.to_string().ends_with(FULL_DISK_REMEDY)
}

fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|it| it.sync_all()).map_err(|error| failed("write", path, error))
}

fn names_in(directory: &Path) -> Result<Vec<String>> {
    let names = fs::read_dir(directory).and_then(|entries| {
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    });
    match names {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        names => names.map_err(|error| failed("read", directory, error)),
    }
}

impl History {
    /// `owner` is a workspace's real path, or the id of a sandbox whose workspace is its own.
    pub fn open(owner: &Path) -> Result<Self> {
        let lease = Store::locate()?.checkpoints(owner)?;
        check_format(&lease.path, FORMAT)?;
        Ok(Self { directory: lease.path.clone(), lease: Some(lease) })
    }

    /// The same, but makes nothing.
    pub fn existing(owner: &Path) -> Result<Option<Self>> {
        let store = Store::locate()?;
        if store.checkpoints_of(owner).exists() {
            return Self::open(owner).map(Some);
        }
        // A later layout, which this refuses, may keep them elsewhere.
        store.stored("checkpoints").map(|_| None)
    }

    /// Keeps `tideyard clean` away for as long as the file is open.
    pub fn hold(&self) -> Option<File> {
        self.lease.as_ref()?.share().ok()
    }

    /// Oldest first.
    pub fn labels(&self) -> Result<Vec<Label>> {
        let names = names_in(&self.directory.join(RECORDS))?;
        let mut labels: Vec<_> = names.iter().filter_map(|name| Label::parse(name)).collect();
        labels.sort_by_key(|label| label.number);
        Ok(labels)
    }

    /// Without a name, the newest that no restore has made.
    pub fn find(&self, name: Option<&str>) -> Result<Record> {
        let labels = self.labels()?;
        let is_meant = |it: &&Label| name.map_or(it.origin != Origin::Restore, |name| it.name == name);
        labels.iter().rfind(is_meant).map_or_else(|| Err(unknown(name, &labels)), |label| self.read(label))
    }

    pub fn read(&self, label: &Label) -> Result<Record> {
        let path = self.record_path(label);
        let bytes = fs::read(&path).map_err(|error| failed("read", &path, error))?;
        Record::parse(label.clone(), &bytes).ok_or_else(|| {
            ErrorCode::Io
                .because(format!("the checkpoint {} is damaged ({})", label.name, path.display()))
                .advise("name another one")
        })
    }

    fn record_path(&self, label: &Label) -> PathBuf {
        self.directory.join(RECORDS).join(label.file_name())
    }

    /// Waits for any other Tideyard that is at work here.
    pub(super) fn turn(&self, progress: &Progress) -> Result<Turn<'_>> {
        let path = self.directory.join("lock");
        let take = || {
            let lock = File::options().create(true).append(true).open(&path)?;
            if lock.try_lock().is_err() {
                progress.report("waiting for another checkpoint or restore of this workspace");
                lock.lock()?;
                progress.finish();
            }
            Ok(lock)
        };
        let lock = take().map_err(|error| failed("lock", &path, error))?;
        let turn = Turn { history: self, _lock: lock };
        // Of one that was killed.
        turn.clear_staging();
        Ok(turn)
    }

    pub(super) fn objects(&self) -> Result<Objects> {
        self.objects_after(None)
    }

    /// The same, for less if the `earlier` ones are this history's.
    pub(super) fn objects_after(&self, earlier: Option<Objects>) -> Result<Objects> {
        Objects::load(&self.directory, earlier)
    }
}

/// That no checkpoint has this name, or that there is none.
pub(crate) fn unknown(name: Option<&str>, labels: &[Label]) -> Error {
    let names = || labels.iter().rev().map(|label| label.name.as_str());
    let newest = names().take(10).collect::<Vec<_>>().join(", ");
    ErrorCode::NotFound.because(match name.map(|name| format!("{name:.100}")) {
        _ if labels.is_empty() => "this workspace has no checkpoint".into(),
        Some(name) => {
            format!(
                "no checkpoint is named `{name}` (the newest are: {newest}){}",
                suggestion(&name, names())
            )
        }
        None => format!("only restores have made checkpoints here; name one of: {newest}"),
    })
}

impl Turn<'_> {
    /// A directory of the history, which is made if it is missing.
    fn place(&self, name: &str) -> Result<PathBuf> {
        let path = self.history.directory.join(name);
        make_private(&path).map(|()| path.clone()).map_err(|error| failed("make", &path, error))
    }

    pub fn clear_staging(&self) {
        let _ = remove_tree(&self.history.directory.join(STAGING));
    }

    /// Sets aside enough for a small restore, for when the disk is full of what no restore may remove.
    pub fn keep_spare_room(&self) {
        let file = File::options().create(true).append(true).open(self.history.directory.join(SPARE_ROOM));
        let _ = file.map(|file| rustix::fs::fallocate(file, FallocateFlags::empty(), 0, SPARE_BYTES));
    }

    pub fn release_spare_room(&self) {
        let _ = fs::remove_file(self.history.directory.join(SPARE_ROOM));
    }

    pub fn disk(&self) -> io::Result<Disk> {
        Disk::of(File::open(&self.history.directory)?)
    }

    /// Has `rename` move a large file to its place in the store, and returns that.
    pub fn adopt(&self, hash: &Hash, rename: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<PathBuf> {
        let directory = self.place(LARGE_FILES).map_err(io::Error::other)?;
        let path = directory.join(hash.to_string());
        rename(&path)?;
        // A sandbox may have put a link in its place at the last moment.
        if !path.symlink_metadata()?.is_file() {
            return remove_tree(&path).and(Err(io::Error::other("something replaced it during the restore")));
        }
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
        [&path, &directory].into_iter().try_for_each(|it| File::open(it)?.sync_all())?;
        Ok(path)
    }

    /// Each tree that a checkpoint holds has a cache, by its own name.
    pub fn stamps(&self, name: &str) -> Vec<u8> {
        fs::read(self.history.directory.join(name)).unwrap_or_default()
    }

    /// It is only a cache, and has a checksum.
    pub fn save_stamps(&self, name: &str, bytes: &[u8]) {
        let path = self.history.directory.join(name);
        // ext4 would write a file out at once that was truncated, or renamed over another.
        let _ = fs::remove_file(&path);
        let _ = fs::write(&path, bytes).inspect_err(|_| _ = fs::remove_file(&path));
    }

    /// The label for the next checkpoint. One without a name gets its origin and number, after `prefix`.
    pub fn label(&self, name: Option<&str>, origin: Origin, prefix: &str) -> Result<Label> {
        // The user takes these for the state before an agent's work, so no agent may forge one.
        if let Some(name) = name.filter(|name| Origin::Run.claims(name) || Origin::Restore.claims(name)) {
            return Err(Error::invalid(format!(
                "names such as `{name}` are for the checkpoints that Tideyard makes"
            ))
            .advise("pick another name, or give none"));
        }
        let labels = self.history.labels()?;
        let is_taken = |name: &str| labels.iter().any(|label| label.name == name);
        let mut number = labels.last().map_or(1, |last| last.number.saturating_add(1));
        let made_up = |number| format!("{prefix}{}-{number}", origin.stem());
        while name.is_none() && is_taken(&made_up(number)) {
            number += 1;
        }
        match name.map_or_else(|| made_up(number), Into::into) {
            name if is_taken(&name) => Err(ErrorCode::AlreadyExists
                .because(format!("there is a checkpoint named `{name}`, and none is ever replaced"))
                .advise("pick another name, or give none")),
            name => Ok(Label { number, origin, name }),
        }
    }

    /// Makes the checkpoint exist. Its objects must have been committed.
    pub fn publish(&self, record: &Record) -> Result<()> {
        let (staged, records) = (self.place(STAGING)?.join("record"), self.place(RECORDS)?);
        let write = || {
            let mut file = File::create(&staged)?;
            file.write_all(&record.encode()?)?;
            file.sync_all()?;
            fs::rename(&staged, self.history.record_path(&record.label))
        };
        write().map_err(|error| failed("write", &staged, error))?;
        // The directories that lead here may be new too. One that we cannot open is not.
        let outer = records.ancestors().skip(1).take(if record.label.number == 1 { 4 } else { 0 });
        outer.for_each(|directory| _ = sync(directory));
        sync(&records)
    }

    /// Shares all of another history's objects, which takes no space.
    pub fn link_objects(&self, other: &History) -> Result<()> {
        for kind in [DAMAGED, PACKS, LARGE_FILES] {
            let (from, to) = (other.directory.join(kind), self.place(kind)?);
            for name in names_in(&from)?.iter().filter(|name| !to.join(name).exists()) {
                let (from, to, staged) = (from.join(name), to.join(name), self.place(STAGING)?.join(name));
                let copy = || {
                    fs::copy(&from, &staged)?;
                    File::open(&staged)?.sync_all().and_then(|()| fs::rename(&staged, &to))
                };
                fs::hard_link(&from, &to).or_else(|_| copy()).map_err(|error| failed("write", &to, error))?;
            }
            sync(&to)?;
        }
        Ok(())
    }
}

impl Drop for Turn<'_> {
    /// A checkpoint that found the disk full must not keep it so.
    fn drop(&mut self) {
        self.clear_staging();
    }
}
