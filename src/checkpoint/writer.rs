//! Changes a workspace, one path at a time. No file is written in place, so none is ever half there, and
//! nothing is written through a hard link.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::stamps::Stamp;
use super::workspace::Workspace;
use crate::host::confined::{SEARCH, WRITE, kind, unlink, write_new};
use crate::sync::lock;

/// Directories get their modes from [`Workspace::settle`].
pub(crate) struct Writer<'a> {
    workspace: &'a Workspace,
    /// The directory that was last written in.
    current: Option<(PathBuf, OwnedFd)>,
}

impl<'a> Writer<'a> {
    pub fn new(workspace: &'a Workspace) -> Self {
        Self { workspace, current: None }
    }

    /// Asks about every directory on the way, since a protected one can be spelled in several ways.
    fn enter(&self, directory: &Path, rights: u32) -> io::Result<(OwnedFd, Stat)> {
        let Workspace { access, writing, .. } = self.workspace;
        if access.is_read_only {
            return Err(Errno::ROFS.into());
        }
        for outer in directory.ancestors().skip(1).filter(|_| !writing.closed.is_empty()) {
            writing.admit(&self.workspace.directory(outer, SEARCH)?.1, 0)?;
        }
        let (handle, status) = self.workspace.directory(directory, rights)?;
        writing.admit(&status, if access.sandbox_started.is_some() { WRITE } else { 0 })?;
        Ok((handle, status))
    }

    /// A path's directory and name, and what is there.
    fn reach<'b>(&mut self, path: &'b Path) -> io::Result<(&OwnedFd, &'b OsStr, Option<Stat>)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::ISDIR)?;
        let current = match self.current.take().filter(|(current, _)| current == parent) {
            Some(current) => current,
            None => (parent.to_owned(), self.enter(parent, WRITE | SEARCH)?.0),
        };
        let (_, directory) = self.current.insert(current);
        let found = match rustix::fs::statat(&*directory, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => None,
            found => Some(found?),
        };
        found.iter().try_for_each(|found| self.workspace.writing.admit(found, 0))?;
        Ok((directory, name, found))
    }

    /// Fails if a path holds something that has come, or been written, since it was seen with this `stamp`.
    pub(super) fn expect(&mut self, path: &Path, stamp: Option<Stamp>) -> io::Result<()> {
        match self.reach(path)?.2.filter(|found| kind(found) != FileType::Directory) {
            Some(found) if !stamp.is_some_and(|stamp| Stamp::of(&found).has_contents_of(&stamp)) => {
                Err(io::Error::other("something wrote it during the restore"))
            }
            _ => Ok(()),
        }
    }

    /// Removes what is there, if anything is. A directory must be empty.
    pub fn remove(&mut self, path: &Path) -> io::Result<()> {
        let (directory, name, Some(found)) = self.reach(path)? else { return Ok(()) };
        unlink(directory, name, &found)?;
        lock(&self.workspace.modes).remove(path);
        Ok(())
    }

    /// Removes a file, and frees its room even while a program has it open.
    pub(super) fn discard(&mut self, path: &Path) -> io::Result<()> {
        let (directory, name, _) = self.reach(path)?;
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = rustix::fs::openat(directory, name, flags, Mode::empty());
        self.remove(path)?;
        match file {
            Ok(file) if rustix::fs::fstat(&file)?.st_nlink == 0 => Ok(rustix::fs::ftruncate(file, 0)?),
            _ => Ok(()),
        }
    }

    /// Moves a file out of the workspace.
    pub(super) fn move_out(&mut self, path: &Path, to: &Path) -> io::Result<()> {
        let (directory, name, _) = self.reach(path)?;
        Ok(rustix::fs::renameat(directory, name, CWD, to)?)
    }

    pub fn directory(&mut self, path: &Path, mode: u32) -> io::Result<()> {
        let workspace = self.workspace;
        if workspace.directory(path, 0).is_err() {
            let (directory, name, _) = self.reach(path)?;
            rustix::fs::mkdirat(directory, name, Mode::RWXU)?;
            workspace.writing.hand_over(directory, name)?;
        }
        let (_, status) = self.enter(path, 0)?;
        // Root could set the mode of a directory that a sandbox may only write in.
        let is_foreign = workspace.writing.acting_for.flatten().is_some_and(|(uid, _)| uid != status.st_uid);
        if is_foreign && workspace.access.sandbox_started.is_some() {
            return Err(Errno::PERM.into());
        }
        lock(&workspace.modes).insert(path.to_owned(), mode);
        Ok(())
    }

    pub fn file(
        &mut self,
        path: &Path,
        mode: u32,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        self.put(path, |directory, staged| {
            write_new(directory, staged, 0o600, |file| {
                fill(file)?;
                Ok(rustix::fs::fchmod(file, Mode::from_raw_mode(mode))?)
            })
        })
    }

    pub fn link(&mut self, path: &Path, target: &Path) -> io::Result<()> {
        self.put(path, |directory, staged| Ok(rustix::fs::symlinkat(target, directory, staged)?))
    }

    pub(super) fn pipe(&mut self, path: &Path, mode: u32) -> io::Result<()> {
        self.put(path, |directory, staged| {
            rustix::fs::mknodat(directory, staged, FileType::Fifo, Mode::RUSR, 0)?;
            let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::NOCTTY | OFlags::CLOEXEC;
            let pipe = rustix::fs::openat(directory, staged, flags, Mode::empty())?;
            if kind(&rustix::fs::fstat(&pipe)?) != FileType::Fifo {
                return Err(Errno::EXIST.into());
            }
            Ok(rustix::fs::fchmod(pipe, Mode::from_raw_mode(mode))?)
        })
    }

    fn put(&mut self, path: &Path, make: impl FnOnce(&OwnedFd, &OsStr) -> io::Result<()>) -> io::Result<()> {
        let writing = &self.workspace.writing;
        let (directory, name, _) = self.reach(path)?;
        writing.stage(directory, name, |staged| make(directory, staged))
    }
}
