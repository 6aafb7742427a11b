//! The directory that is checkpointed, and the ways into it.
//!
//! A sandbox may change the tree at any moment, so every path is opened from a handle on the root, and
//! no link is followed.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RawDir, Stat, StatxAttributes, StatxFlags};
use rustix::io::Errno;

use super::tree::DIRECTORY_BITS;
use crate::error::{Error, Result};
use crate::host::confined::{Confined, READ, SEARCH, kind, open_at, read_link};
use crate::host::hidden::{Finder, Hidden};
use crate::host::store::Store;
use crate::policy::{GitMode, Policy};
use crate::sync::lock;

/// What may be done in a workspace, and for whom.
#[derive(Clone, Debug, Default)]
pub(crate) struct Access {
    /// Has no links in it.
    pub root: PathBuf,
    /// What is neither read nor written, relative to the root. Tideyard's store is added to it.
    pub hidden: Vec<PathBuf>,
    /// The same, by `--hide`.
    pub hide: Hidden,
    /// What is read, but not written.
    pub protected: Vec<PathBuf>,
    pub is_read_only: bool,
    /// When the sandbox started for which this is done, in nanoseconds since 1970. Root then writes only where
    /// that sandbox could.
    pub sandbox_started: Option<u64>,
    /// What that sandbox may do to the repository, and the absolute paths of git's that it cannot change.
    pub git: GitMode,
    pub git_paths: Vec<PathBuf>,
    /// It is Tideyard's own, and the directories around it say nothing about it.
    pub is_scratch: bool,
}

impl Access {
    /// For the user, in the workspace at `root`, leaving out what no sandbox with this policy sees.
    pub fn for_user(policy: &Policy, root: PathBuf) -> Result<Self> {
        let (hidden, hide) = (Vec::from_iter(policy.log_in_workspace()), Hidden::of(policy).search()?);
        Ok(Self { root, hidden, hide, ..Self::default() })
    }
}

pub(crate) struct Workspace {
    pub access: Access,
    root: OwnedFd,
    pub(super) reading: Confined,
    pub(super) writing: Confined,
    /// The modes that directories are to get once we are done in them.
    pub(super) modes: Mutex<BTreeMap<PathBuf, u32>>,
}

/// `fchmod` takes no handle that was opened without rights.
fn set_mode(handle: &OwnedFd, mode: u32) -> io::Result<()> {
    let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
    Ok(rustix::fs::chmod(path, Mode::from_raw_mode(mode))?)
}

/// The device would not tell: a bind mount keeps it, and a subvolume has its own.
pub(super) fn is_mount_point(directory: &OwnedFd, name: &OsStr) -> bool {
    rustix::fs::statx(directory, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT, StatxFlags::empty())
        .is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// An inode's number and its time of birth, in nanoseconds. Both stay through a move, and the time tells
/// it from a later one that has got its number.
pub(super) type Identity = (u64, u64);

/// Not every file system keeps a time of birth.
pub(super) fn identity(directory: &OwnedFd, name: &OsStr) -> Option<Identity> {
    let (flags, wanted) =
        (AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::EMPTY_PATH, StatxFlags::BTIME);
    let status = rustix::fs::statx(directory, name, flags, wanted | StatxFlags::INO).ok()?;
    let born = Duration::new(status.stx_btime.tv_sec.try_into().ok()?, status.stx_btime.tv_nsec);
    (status.stx_mask & wanted.bits() != 0 && !born.is_zero())
        .then_some((status.stx_ino, born.as_nanos().try_into().ok()?))
}

/// The file system that a directory is on. Sizes are bytes.
#[derive(Clone, Copy)]
pub(super) struct Disk {
    pub size: u64,
    pub available: u64,
    pub device: (u32, u32),
    /// No file can be moved from one mount to another.
    pub mount: u64,
}

impl Disk {
    pub fn of(directory: impl AsFd) -> io::Result<Self> {
        let room = rustix::fs::fstatvfs(&directory)?;
        let status = rustix::fs::statx(&directory, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?;
        Ok(Self {
            size: room.f_blocks.saturating_mul(room.f_frsize),
            available: room.f_bavail.saturating_mul(room.f_frsize),
            device: (status.stx_dev_major, status.stx_dev_minor),
            mount: status.stx_mnt_id,
        })
    }
}

/// Whether the error means that a path is gone, or has become something else.
pub(super) fn has_moved(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::ENXIO))
}

impl Workspace {
    pub fn open(mut access: Access) -> Result<Self> {
        let (root, status) = open_at(CWD, &access.root, OFlags::PATH | OFlags::DIRECTORY)
            .map_err(|error| Error::io(format!("open {}", access.root.display()), error))?;
        let store = Store::locate()?;
        let own = [store.data, store.cache].into_iter().filter_map(|it| it.canonicalize().ok());
        access.hidden.extend(own.filter_map(|it| Some(it.strip_prefix(&access.root).ok()?.to_owned())));
        let found = access.hide.existing().filter_map(|(path, _)| path.strip_prefix(&access.root).ok());
        access.hidden.extend(found.map(Path::to_owned));
        let owner = Some((status.st_uid, status.st_gid));
        let confined = |closed: &[&[PathBuf]]| Confined {
            root: access.root.clone(),
            hidden: Finder::new(access.hide.clone()).into(),
            closed: (closed.iter().copied().flatten())
                .filter_map(|path| access.root.join(path).symlink_metadata().ok())
                .map(|it| (it.dev(), it.ino()))
                .collect(),
            acting_for: rustix::process::geteuid().is_root().then_some(owner),
            ..Confined::default()
        };
        let (reading, writing) =
            (confined(&[&access.hidden]), confined(&[&access.hidden, &access.protected]));
        Ok(Self { access, root, reading, writing, modes: Mutex::default() })
    }

    pub(super) fn identity(&self) -> Option<Identity> {
        identity(&self.root, "".as_ref())
    }

    pub(super) fn disk(&self) -> io::Result<Disk> {
        Disk::of(&self.root)
    }

    pub(super) fn is_protected(&self, path: &Path) -> bool {
        self.access.protected.iter().chain(&self.access.hidden).any(|it| path.starts_with(it))
    }

    /// `chmod 0` must not put anything beyond undoing, so we lend ourselves the `rights` that an owner lacks.
    fn would_lend(&self, path: &Path, status: &Stat, rights: u32) -> bool {
        status.st_mode & rights << 6 != rights << 6
            && self.reading.acting_for.is_none()
            && status.st_uid == rustix::process::geteuid().as_raw()
            && !self.access.is_read_only
            && !self.is_protected(path)
    }

    fn handle(&self, path: &Path) -> io::Result<(OwnedFd, Stat)> {
        match path.parent() {
            Some(_) => open_at(&self.root, path, OFlags::PATH | OFlags::DIRECTORY),
            None => Ok((self.root.try_clone()?, rustix::fs::fstat(&self.root)?)),
        }
    }

    /// A handle on a directory, in which we have these `rights` until [`Self::settle`]. The status has
    /// the mode that it is meant to have.
    pub(super) fn directory(&self, path: &Path, rights: u32) -> io::Result<(OwnedFd, Stat)> {
        let (handle, mut status) = match (self.handle(path), path.parent()) {
            (Err(error), Some(parent)) if error.kind() == io::ErrorKind::PermissionDenied => {
                self.directory(parent, SEARCH).and_then(|_| self.handle(path))?
            }
            (opened, _) => opened?,
        };
        self.reading.admit(&status, rights & (READ | SEARCH))?;
        let (mut modes, mode) = (lock(&self.modes), status.st_mode & DIRECTORY_BITS);
        if self.would_lend(path, &status, rights) && set_mode(&handle, mode | rights << 6).is_ok() {
            modes.entry(path.to_owned()).or_insert(mode);
        }
        status.st_mode = modes.get(path).map_or(status.st_mode, |mode| libc::S_IFDIR | mode);
        Ok((handle, status))
    }

    /// Gives directories their modes, the innermost first. Returns those where that failed.
    pub fn settle(&self) -> Vec<(PathBuf, io::Error)> {
        let modes = std::mem::take(&mut *lock(&self.modes));
        let set = |(path, mode): (PathBuf, u32)| {
            let outcome = self.handle(&path).and_then(|(handle, status)| {
                if status.st_mode & DIRECTORY_BITS == mode { Ok(()) } else { set_mode(&handle, mode) }
            });
            outcome.err().filter(|error| !has_moved(error)).map(|error| (path, error))
        };
        modes.into_iter().rev().filter_map(set).collect()
    }

    /// A directory's names, in order.
    pub(super) fn names(directory: &OwnedFd) -> io::Result<Vec<std::ffi::OsString>> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let (mut buffer, mut names) = (Vec::with_capacity(32 << 10), Vec::new());
        let readable = rustix::fs::openat(directory, c".", flags, Mode::empty())?;
        let mut listing = RawDir::new(readable, buffer.spare_capacity_mut());
        while let Some(entry) = listing.next().transpose()? {
            let name = entry.file_name().to_bytes();
            names.extend((!matches!(name, b"." | b"..")).then(|| OsStr::from_bytes(name).to_owned()));
        }
        names.sort_unstable();
        // A name that is removed and made again during the listing may come twice.
        names.dedup();
        Ok(names)
    }

    /// Opens a regular file in a `directory`, which is at `parent`.
    pub(super) fn file(&self, directory: &OwnedFd, parent: &Path, name: &OsStr) -> io::Result<(File, Stat)> {
        let open = || open_at(directory, name.as_ref(), OFlags::NONBLOCK | OFlags::NOCTTY);
        let (file, status) = match open() {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                let (handle, status) = open_at(directory, name.as_ref(), OFlags::PATH)?;
                if kind(&status) != FileType::RegularFile
                    || !self.would_lend(&parent.join(name), &status, READ)
                {
                    return Err(error);
                }
                set_mode(&handle, status.st_mode | READ << 6).map_err(|_| error)?;
                let opened = open();
                set_mode(&handle, status.st_mode)?;
                let (file, _) = opened?;
                let status = rustix::fs::fstat(&file)?;
                (file, status)
            }
            opened => opened?,
        };
        if kind(&status) != FileType::RegularFile {
            return Err(Errno::NXIO.into());
        }
        self.reading.admit(&status, READ).map(|()| (file.into(), status))
    }

    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::ISDIR)?;
        Ok(self.file(&self.directory(parent, SEARCH)?.0, parent, name)?.0)
    }

    pub(super) fn read(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open_file(path)?.take(limit + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > limit { Err(Errno::FBIG.into()) } else { Ok(bytes) }
    }

    pub(super) fn link(directory: &OwnedFd, name: &OsStr) -> io::Result<PathBuf> {
        match read_link(directory, name) {
            // It is no link any more.
            Err(Errno::INVAL) => Err(Errno::NXIO.into()),
            target => Ok(target?),
        }
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        self.settle();
    }
}
