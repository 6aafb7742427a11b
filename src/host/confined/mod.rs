//! Reads and writes the host's files on a sandbox's behalf, within one granted directory.
//!
//! Every step goes through a directory handle and follows no link, so nothing that a sandbox does to
//! the tree meanwhile can lead us out of it.

mod copy;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, ResolveFlags, Stat, Uid};
use rustix::io::Errno;

use super::hidden::Finder;
use super::reserve::{DiskMeter, Metered};
use crate::sync::lock;
pub(crate) use copy::Copied;

pub(crate) const READ: u32 = 4;
pub(crate) const WRITE: u32 = 2;
pub(crate) const SEARCH: u32 = 1;

/// A place on the host, and the rules that hold there.
#[derive(Debug, Default)]
pub(crate) struct Confined {
    /// A directory without links in its path.
    pub root: PathBuf,
    /// Below `root`.
    pub path: PathBuf,
    /// What may not be entered or replaced, by device and inode: a name can be spelled in several ways.
    pub closed: Vec<(u64, u64)>,
    /// Set when we are root and the sandbox is not. Whose files it has, if anyone's.
    pub acting_for: Option<Option<(u32, u32)>>,
    pub meter: DiskMeter,
    /// What is closed by its name, and so also if it comes or is replaced during a copy.
    pub hidden: Mutex<Finder>,
}

pub(crate) enum Found {
    Directory,
    /// With its mode.
    File(File, u32),
    Link(PathBuf),
}

/// Follows no link.
pub(crate) fn open_at(directory: impl AsFd, path: &Path, flags: OFlags) -> io::Result<(OwnedFd, Stat)> {
    let flags = flags | OFlags::CLOEXEC;
    let fd = rustix::fs::openat2(directory, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    let status = rustix::fs::fstat(&fd)?;
    Ok((fd, status))
}

pub(crate) fn kind(status: &Stat) -> FileType {
    FileType::from_raw_mode(status.st_mode)
}

pub(crate) fn read_link(directory: &OwnedFd, name: &OsStr) -> rustix::io::Result<PathBuf> {
    Ok(OsStr::from_bytes(rustix::fs::readlinkat(directory, name, Vec::new())?.as_bytes()).into())
}

/// Removes what has this `status`. A directory must be empty.
pub(crate) fn unlink(directory: &OwnedFd, name: &OsStr, status: &Stat) -> io::Result<()> {
    let flags = if kind(status) == FileType::Directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
    Ok(rustix::fs::unlinkat(directory, name, flags)?)
}

impl Confined {
    /// A closed file fails as a read-only mount would.
    pub fn admit(&self, status: &Stat, access: u32) -> io::Result<()> {
        if self.closed.contains(&(status.st_dev, status.st_ino)) {
            return Err(Errno::ROFS.into());
        }
        match self.acting_for {
            Some(owner)
                if owner.is_none_or(|(uid, _)| uid != status.st_uid) && status.st_mode & access != access =>
            {
                Err(Errno::ACCESS.into())
            }
            _ => Ok(()),
        }
    }

    /// Takes a path below the root.
    pub fn hides(&self, path: &Path, is_directory: bool) -> bool {
        let mut finder = lock(&self.hidden);
        !finder.is_idle() && finder.hides(&self.root.join(path), is_directory)
    }

    fn admit_name(&self, path: &Path, is_directory: bool) -> io::Result<()> {
        if self.hides(path, is_directory) { Err(Errno::ROFS.into()) } else { Ok(()) }
    }

    fn open(
        &self,
        directory: impl AsFd,
        name: &OsStr,
        flags: OFlags,
        access: u32,
    ) -> io::Result<(OwnedFd, Stat)> {
        let (fd, status) = open_at(directory, name.as_ref(), flags | OFlags::NONBLOCK | OFlags::NOCTTY)?;
        self.admit(&status, access).map(|()| (fd, status))
    }

    /// Opens a directory below the root. With a mode, makes what is missing.
    fn descend(&self, path: &Path, make: Option<u32>) -> io::Result<(OwnedFd, Stat)> {
        self.admit_name(path, true)?;
        let mut directory = self.open(CWD, self.root.as_os_str(), OFlags::DIRECTORY, SEARCH)?;
        for name in path {
            directory = match (self.open(&directory.0, name, OFlags::DIRECTORY, SEARCH), make) {
                (Err(error), Some(mode)) if error.kind() == io::ErrorKind::NotFound => {
                    self.admit(&directory.1, WRITE)?;
                    rustix::fs::mkdirat(&directory.0, name, Mode::from_raw_mode(mode & 0o777 | 0o700))?;
                    self.hand_over(&directory.0, name)?;
                    self.open(&directory.0, name, OFlags::DIRECTORY, SEARCH)?
                }
                (opened, _) => opened?,
            };
        }
        Ok(directory)
    }

    pub fn hand_over(&self, directory: &OwnedFd, name: &OsStr) -> io::Result<()> {
        let Some(Some((uid, gid))) = self.acting_for else { return Ok(()) };
        let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
        Ok(rustix::fs::chownat(directory, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// This and the next few take a path below the root. Returns what `fill` does.
    pub fn put_file(
        &self,
        path: &Path,
        mode: u32,
        fill: impl FnOnce(&mut Metered<'_>) -> io::Result<u64>,
    ) -> io::Result<u64> {
        let mut size = 0;
        self.replace(path, |directory, staged, old| {
            write_new(directory, staged, mode & 0o775, |file| {
                size = fill(&mut self.meter.watch(file))?;
                // Who may read and write an existing file is not for the sandbox to change.
                let kept = old.map(|old| old & 0o666 | mode & (old & 0o444) >> 2);
                Ok(kept.map_or(Ok(()), |kept| rustix::fs::fchmod(file, Mode::from_raw_mode(kept)))?)
            })
        })?;
        Ok(size)
    }

    pub fn put_link(&self, path: &Path, target: &Path) -> io::Result<()> {
        self.replace(path, |directory, staged, _| Ok(rustix::fs::symlinkat(target, directory, staged)?))
    }

    pub fn put_directory(&self, path: &Path) -> io::Result<()> {
        self.descend(path, Some(0o755)).map(drop)
    }

    /// Removes a file, a link or an empty directory.
    pub fn remove(&self, path: &Path) -> io::Result<()> {
        let (directory, name) = self.parent_of(path, WRITE)?;
        let status = rustix::fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
        self.admit(&status, 0)?;
        unlink(&directory, name, &status)
    }

    /// Opens what is at a path, if anything is.
    pub fn find(&self, path: &Path) -> io::Result<Option<Found>> {
        let found = self.parent_of(path, 0).and_then(|(directory, name)| {
            let status = rustix::fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
            match kind(&status) {
                FileType::Directory => self.admit(&status, 0).map(|()| Found::Directory),
                FileType::Symlink => Ok(Found::Link(read_link(&directory, name)?)),
                FileType::RegularFile => Ok(Found::File(
                    self.open(directory, name, OFlags::RDONLY, READ)?.0.into(),
                    status.st_mode & 0o777,
                )),
                _ => Err(Errno::NXIO.into()),
            }
        });
        match found {
            Err(error)
                if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP)) =>
            {
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    fn parent_of<'a>(&self, path: &'a Path, access: u32) -> io::Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::ISDIR)?;
        self.admit_name(path, false)?;
        let (directory, status) = self.descend(parent, None)?;
        self.admit(&status, access).map(|()| (directory, name))
    }

    /// Has `make` put something under a temporary name, and then moves that into place. It is
    /// told the mode of the file that is there.
    fn replace(
        &self,
        path: &Path,
        make: impl FnOnce(&OwnedFd, &OsStr, Option<u32>) -> io::Result<()>,
    ) -> io::Result<()> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::ISDIR)?;
        self.admit_name(path, false)?;
        let (directory, status) = self.descend(parent, Some(0o755))?;
        self.admit(&status, WRITE)?;
        let old = rustix::fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        if let Some(old) = old {
            self.admit(&old, 0)?;
            if kind(&old) == FileType::Directory {
                return Err(Errno::ISDIR.into());
            }
        }
        let mode = old.filter(|old| kind(old) == FileType::RegularFile).map(|old| old.st_mode);
        self.stage(&directory, name, |staged| make(&directory, staged, mode))
    }

    /// The same in a directory that is open, and that has been admitted.
    pub fn stage(
        &self,
        directory: &OwnedFd,
        name: &OsStr,
        make: impl FnOnce(&OsStr) -> io::Result<()>,
    ) -> io::Result<()> {
        let staged = OsString::from(format!(".tideyard-{}", super::random_hex(8).map_err(io::Error::other)?));
        make(&staged)
            .and_then(|()| self.hand_over(directory, &staged))
            .and_then(|()| Ok(rustix::fs::renameat(directory, &staged, directory, name)?))
            .inspect_err(|_| _ = rustix::fs::unlinkat(directory, &staged, AtFlags::empty()))
    }
}

/// Where the file system allows, the file gets its name only once it is whole, so that a kill leaves nothing.
/// `fill` can also read it.
pub(crate) fn write_new(
    directory: &OwnedFd,
    name: &OsStr,
    mode: u32,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let open = |name: &OsStr, flags| {
        rustix::fs::openat(directory, name, flags | OFlags::RDWR | OFlags::CLOEXEC, Mode::from_raw_mode(mode))
    };
    let Ok(mut file) = open(".".as_ref(), OFlags::TMPFILE).map(File::from) else {
        return fill(&mut open(name, OFlags::CREATE | OFlags::EXCL)?.into());
    };
    fill(&mut file)?;
    let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok(rustix::fs::linkat(CWD, unnamed, directory, name, AtFlags::SYMLINK_FOLLOW)?)
}
