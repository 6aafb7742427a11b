//! What a sandbox writes in place of a file that git obeys.
//!
//! It never gets a descriptor for the real file, through which it could write again after the review.
//!
//! It gets a file in memory, and a reviewed copy is installed at the rename, or else when that file is closed. Until
//! then, a lease holds up the real file's readers.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, Mode, OFlags};
use rustix::io::Errno;

use super::super::entry::{Entry, handle, read_all};
use crate::host::sys;

/// Well below the time after which the kernel breaks a lease.
const LONGEST_LEASE: Duration = Duration::from_secs(5);

/// A file in memory.
pub(super) struct Draft(File);

impl Draft {
    fn new(entry: &Entry, text: &[u8]) -> io::Result<Self> {
        let file = File::from(rustix::fs::memfd_create("git-draft", MemfdFlags::CLOEXEC)?);
        file.write_all_at(text, 0)?;
        // Editors copy this mode to the files that they make.
        rustix::fs::fchmod(&file, Mode::from_raw_mode(entry.status()?.st_mode & 0o777 | 0o600))?;
        entry.give_away(file).map(Self)
    }

    /// Each descriptor that is handed out holds a shared lock, by which we learn when the last is closed.
    pub fn open(&self, flags: OFlags) -> io::Result<File> {
        let flags = (flags - OFlags::CREATE - OFlags::EXCL) | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = File::from(rustix::fs::open(handle(&self.0), flags, Mode::empty())?);
        file.try_lock_shared().map_err(|_| Errno::BUSY)?;
        Ok(file)
    }

    pub fn text(&self) -> io::Result<Vec<u8>> {
        read_all(&self.open(OFlags::RDONLY)?)
    }
}

/// A lock such as `config.lock`. The real one is taken too, so that the host's git waits its turn.
pub(super) struct Lock {
    pub entry: Entry,
    pub draft: Draft,
    real: File,
}

impl Lock {
    /// The real lock starts with the file's `current` contents. A sandbox can remove a lock of the host's
    /// git and take it anew, and that git would then install this one.
    pub fn take(entry: Entry, mode: u32, current: &[u8]) -> io::Result<Self> {
        let mut real = entry.open(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, mode | 0o600)?;
        let draft = real.write_all(current).and_then(|()| Draft::new(&entry, b""));
        Ok(Self { draft: draft.inspect_err(|_| _ = entry.unlink())?, entry, real })
    }

    /// Whether the file of that name is still ours.
    pub fn is_held(&self) -> bool {
        self.entry.status().is_ok_and(|now| self.real.metadata().is_ok_and(|ours| ours.ino() == now.st_ino))
    }

    pub fn commit(&self, text: &[u8], target: &Entry) -> io::Result<()> {
        if !self.is_held() {
            return Err(Errno::NOENT.into());
        }
        overwrite(&self.real, text)?;
        self.entry.rename_to(target)
    }
}

/// A file that is being written in place, as a todo list is by an editor.
///
/// No call tells us when the writer is done, and git reads the file at once. So the real file is leased,
/// which holds up its readers until the draft has been closed and installed.
pub(super) struct Rewrite {
    pub entry: Entry,
    pub draft: Draft,
    pub old: Vec<u8>,
    /// The real file was made for this, and is empty.
    pub is_new: bool,
    pub begun: Instant,
    leased: Option<File>,
}

impl Rewrite {
    pub fn begin(entry: Entry, flags: OFlags, mode: u32) -> io::Result<Self> {
        let is_new = entry.status().is_err();
        let real = entry.open(OFlags::RDWR | flags & (OFlags::CREATE | OFlags::EXCL), mode | 0o600)?;
        let old = read_all(&real)?;
        let draft = Draft::new(&entry, &old)?;
        Ok(Self {
            leased: sys::lease(&real).then_some(real),
            entry,
            draft,
            old,
            is_new,
            begun: Instant::now(),
        })
    }

    pub fn is_closed(&mut self) -> bool {
        self.leased.take_if(|_| self.begun.elapsed() > LONGEST_LEASE);
        self.draft.0.try_lock().is_ok() && self.draft.0.unlock().is_ok()
    }

    pub fn install(&self, text: &[u8]) -> io::Result<()> {
        match &self.leased {
            // Those who wait have opened this very file.
            Some(real) => overwrite(real, text),
            None => self.entry.replace(text, 0o644),
        }
    }
}

fn overwrite(file: &File, text: &[u8]) -> io::Result<()> {
    file.write_all_at(text, 0).and_then(|()| file.set_len(text.len() as u64))
}
