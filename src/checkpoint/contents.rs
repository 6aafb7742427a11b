//! Hashes the files that a scan finds, and stores them if it is for a checkpoint.
//!
//! A file is read again only if its stamp differs, or was too young to rely on. A write through a mapping can go unseen
//! on tmpfs, whose pages never become clean, and where more than [`MAX_DOUBTED`] small files are that young.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use blake3::Hash;
use rustix::fs::Stat;

use super::stamps::{self, Known, Stamp};
use super::store::{Batch, LARGE, Objects, large};
use super::tree::{FILE_BITS, Node, Reason};
use super::workspace::Workspace;
use crate::error::{Error, Result};
use crate::host::confined::READ;
use crate::host::tree_watch::TreeWatch;
use crate::progress::Progress;
use crate::sync::lock;

/// How often a file is read that keeps changing meanwhile.
const ATTEMPTS: u32 = 3;
/// A write through a mapping changes no time while the page is dirty, which it stays for about this long.
const WRITE_BACK: Duration = Duration::from_secs(40);
/// Of small files that young, this many are read again by the next scan. More is a checkout or a build.
const MAX_DOUBTED: u32 = 256;

/// Trouble with one of the workspace's files need not end a scan. Trouble with the store does.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(super) enum Failure {
    Workspace(#[from] io::Error),
    Store(#[from] Error),
}

impl From<rustix::io::Errno> for Failure {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Workspace(errno.into())
    }
}

/// What a checkpoint does with a large file that is not stored yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Storing {
    Copy,
    /// It is only hashed, and the caller moves it into the store.
    Move,
    LeaveOut,
}

pub(super) struct Contents<'a> {
    pub workspace: &'a Workspace,
    pub objects: &'a Objects,
    pub batch: Option<&'a Batch<'a>>,
    /// Absent where there is room to copy them all.
    pub storing: Option<&'a (dyn Fn(&Path) -> Storing + Sync)>,
    pub progress: &'a Progress,
    pub watch: Option<&'a TreeWatch>,
    pub doubted: AtomicU32,
    /// Files that were written each time that they were read.
    pub unsteady: Mutex<Vec<PathBuf>>,
}

impl Contents<'_> {
    pub fn keep(&self, bytes: &[u8]) -> Result<Hash> {
        let hash = blake3::hash(bytes);
        self.batch.map_or(Ok(()), |batch| batch.add(hash, bytes)).map(|()| hash)
    }

    /// The file is given by its directory, that directory's path, and its name. Adds it to `stamps`, if
    /// the next scan may rely on that. Also returns whether the watch will report its next change, which the
    /// caller may know already.
    pub fn of_file(
        &self,
        (directory, parent, name): (&OwnedFd, &Path, &OsStr),
        (status, is_watched): (&Stat, Option<bool>),
        known: &mut Known<'_>,
        stamps: &mut Vec<u8>,
    ) -> Result<(Node, Stamp, bool), Failure> {
        self.workspace.reading.admit(status, READ)?;
        let stamp = Stamp::of(status);
        let chosen = self.storing.filter(|_| stamp.size >= LARGE).map(|choose| choose(&parent.join(name)));
        let storing = chosen.unwrap_or(Storing::Copy);
        let batch = self.batch.filter(|_| storing == Storing::Copy);
        let node = |status: &Stat, size, content| match storing {
            Storing::LeaveOut if !self.objects.contains(&content) => Node::LeftOut(Reason::Unreadable),
            _ => Node::File { mode: status.st_mode & FILE_BITS, size, content },
        };
        let is_kept = |content: &Hash| batch.is_none() || self.objects.contains(content);
        let watch = |status: &Stat| {
            is_watched.unwrap_or_else(|| {
                self.watch.is_some_and(|it| it.add_file((directory, parent, name), status))
            })
        };
        if let Some(content) = known.content(name, stamp).filter(is_kept) {
            stamps::remember(name, stamp, &content, stamps);
            let is_watched = watch(status);
            return Ok((node(status, stamp.size, content), stamp, is_watched));
        }
        let (file, mut status) = self.workspace.file(directory, parent, name)?;
        let (is_watched, mut attempts) = (watch(&status), 1);
        loop {
            let (stamp, now) = (Stamp::of(&status), stamps::now());
            let is_young = stamp.age(now) < WRITE_BACK;
            // Once its pages are clean, the next write through a mapping shows.
            let is_clean = !is_young || (stamp.size >= LARGE && file.sync_data().is_ok());
            let (content, size) = self.read(&file, stamp.size, batch)?;
            let node = node(&status, size, content);
            status = rustix::fs::fstat(&file)?;
            if Stamp::of(&status) == stamp {
                let is_doubted = !is_clean && self.doubted.fetch_add(1, Ordering::Relaxed) < MAX_DOUBTED;
                if stamp.is_settled(now) && size == stamp.size && !is_doubted {
                    stamps::remember(name, stamp, &content, stamps);
                }
                return Ok((node, stamp, is_watched));
            }
            if attempts == ATTEMPTS {
                lock(&self.unsteady).push(parent.join(name));
                return Ok((node, stamp, is_watched));
            }
            attempts += 1;
        }
    }

    /// Gives a file the hash that a checkpoint has for the same contents, where that is of the earlier kind.
    pub fn as_recorded(&self, node: Node, then: Option<&Node>) -> Node {
        match (&node, then) {
            (&Node::File { mode, size, content }, Some(&Node::File { size: old_size, content: old, .. }))
                if size == old_size
                    && size > large::MAX_HASHED_ZEROS
                    && content != old
                    && self.objects.allocated(&old).is_some_and(|it| it < size)
                    && self.objects.rehash(&old, self.progress) == Some(content) =>
            {
                Node::File { mode, size, content: old }
            }
            _ => node,
        }
    }

    /// Reads no more than `size`, however the file grows. The hash is of the very bytes that are stored.
    fn read(&self, file: &File, size: u64, batch: Option<&Batch<'_>>) -> Result<(Hash, u64), Failure> {
        if size >= LARGE {
            return match batch {
                Some(batch) => batch.add_large(file, size, self.progress),
                None => large::pass(file, size, self.progress, |_, _| Ok(())),
            };
        }
        let mut bytes = vec![0; size as usize];
        let length = large::read_fully(file, &mut bytes, 0)?;
        self.progress.count(0, length as u64);
        Ok((self.keep(&bytes[..length])?, length as u64))
    }
}
