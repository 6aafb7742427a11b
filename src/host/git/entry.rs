//! One name in a directory that a sandbox can change, reached without following a link.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, RenameFlags, ResolveFlags, Stat, Uid};
use rustix::io::Errno;

use crate::host::random_hex;

/// A todo list of a hundred thousand commits fits.
pub(super) const MAX_CHECKED_BYTES: u64 = 16 << 20;

pub(super) struct Entry {
    /// On the host, for messages and as a key.
    pub path: PathBuf,
    pub parent: OwnedFd,
    pub name: OsString,
}

pub(super) fn open_beneath(root: impl AsFd, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(rustix::fs::openat2(root, Path::new(".").join(path), flags | OFlags::CLOEXEC, Mode::empty(), resolve)?)
}

/// Opens a directory whose path had no links when it was looked at.
pub(crate) fn open_directory(directory: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(CWD, directory, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

pub(super) fn read_all(file: &File) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    file.take(MAX_CHECKED_BYTES + 1).read_to_end(&mut text)?;
    if text.len() as u64 > MAX_CHECKED_BYTES { Err(Errno::FBIG.into()) } else { Ok(text) }
}

/// A name that leads to exactly this file.
pub(super) fn handle(file: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

impl Entry {
    pub fn at(real: &Path) -> io::Result<Self> {
        let (parent, name) = real.parent().zip(real.file_name()).ok_or(Errno::ISDIR)?;
        Ok(Self { path: real.into(), parent: open_directory(parent)?, name: name.into() })
    }

    pub fn status(&self) -> io::Result<Stat> {
        Ok(rustix::fs::statat(&self.parent, &self.name, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    pub fn is(&self, kind: FileType) -> io::Result<bool> {
        Ok(FileType::from_raw_mode(self.status()?.st_mode) == kind)
    }

    /// Opens a regular file, and refuses to write one that has another name, under which git might obey it.
    pub fn open(&self, flags: OFlags, mode: u32) -> io::Result<File> {
        let wary = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let attempt = |flags| rustix::fs::openat(&self.parent, &self.name, flags | wary, permitted(mode));
        if flags.contains(OFlags::CREATE) {
            match attempt(flags | OFlags::EXCL) {
                Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => {}
                made => return made.map(File::from).map_err(Into::into).and_then(|it| self.give_away(it)),
            }
        }
        let file = File::from(attempt(flags - OFlags::CREATE - OFlags::TRUNC)?);
        let status = rustix::fs::fstat(&file)?;
        let writes = flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        match FileType::from_raw_mode(status.st_mode) {
            FileType::RegularFile if writes && status.st_nlink > 1 => Err(Errno::ROFS.into()),
            FileType::RegularFile if writes && flags.contains(OFlags::TRUNC) => {
                file.set_len(0).map(|()| file)
            }
            FileType::RegularFile => Ok(file),
            FileType::Directory => Err(Errno::ISDIR.into()),
            _ => Err(Errno::ROFS.into()),
        }
    }

    /// A file that is missing is empty.
    pub fn read(&self) -> io::Result<Vec<u8>> {
        match self.open(OFlags::RDONLY, 0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            other => read_all(&other?),
        }
    }

    /// Puts a new file in its place, which the sandbox has never had open. Until then its name is one that
    /// the broker refuses.
    pub fn replace(&self, text: &[u8], mode: u32) -> io::Result<()> {
        let staged = self.stage(text, mode)?;
        staged.rename_to(self).inspect_err(|_| _ = staged.unlink())
    }

    /// The same, and returns what the very file held that it has displaced, where the file system can tell.
    pub fn exchange(&self, text: &[u8], mode: u32) -> io::Result<Option<Vec<u8>>> {
        let staged = self.stage(text, mode)?;
        let flags = RenameFlags::EXCHANGE;
        let displaced =
            match rustix::fs::renameat_with(&self.parent, &staged.name, &self.parent, &self.name, flags) {
                Ok(()) => Ok(staged.read().ok()),
                Err(_) => staged.rename_to(self).map(|()| None),
            };
        let _ = staged.unlink();
        displaced
    }

    fn stage(&self, text: &[u8], mode: u32) -> io::Result<Self> {
        let staged = self.sibling(format!(".staged-{}", random_hex(8).map_err(io::Error::other)?))?;
        let mut file = staged.open(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, 0o600)?;
        let mode = permitted(self.status().map_or(mode | 0o600, |old| old.st_mode));
        file.write_all(text)
            .and_then(|()| Ok(rustix::fs::fchmod(&file, mode)?))
            .inspect_err(|_| _ = staged.unlink())
            .map(|()| staged)
    }

    pub fn sibling(&self, name: impl Into<OsString>) -> io::Result<Self> {
        let name = name.into();
        Ok(Self { path: self.path.with_file_name(&name), parent: self.parent.try_clone()?, name })
    }

    pub fn rename_to(&self, other: &Self) -> io::Result<()> {
        Ok(rustix::fs::renameat(&self.parent, &self.name, &other.parent, &other.name)?)
    }

    pub fn unlink(&self) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.parent, &self.name, AtFlags::empty())?)
    }

    pub fn make_directory(&self, mode: u32) -> io::Result<()> {
        rustix::fs::mkdirat(&self.parent, &self.name, permitted(mode | 0o700))?;
        self.give_away(self.place()?).map(drop)
    }

    /// The owner keeps the rights that git needs, and others get no right to write that they did not have.
    pub fn set_mode(&self, mode: u32) -> io::Result<()> {
        let place = self.place()?;
        let old = rustix::fs::fstat(&place)?;
        let mode = match FileType::from_raw_mode(old.st_mode) {
            FileType::Directory => mode & 0o2777 | 0o700,
            FileType::RegularFile if old.st_nlink == 1 => mode & 0o777 | 0o400,
            _ => return Err(Errno::ROFS.into()),
        };
        Ok(rustix::fs::chmod(handle(&place), Mode::from_raw_mode(mode & (old.st_mode | !0o002)))?)
    }

    fn place(&self) -> io::Result<OwnedFd> {
        open_beneath(&self.parent, self.name.as_ref(), OFlags::PATH)
    }

    /// What root makes for a sandbox belongs to the directory's owner, as the sandbox's own files do.
    pub fn give_away<T: AsFd>(&self, made: T) -> io::Result<T> {
        if rustix::process::geteuid().is_root() {
            let parent = rustix::fs::fstat(&self.parent)?;
            let (uid, gid) = (Uid::from_raw(parent.st_uid), Gid::from_raw(parent.st_gid));
            rustix::fs::chownat(&made, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH)?;
        }
        Ok(made)
    }
}

fn permitted(mode: u32) -> Mode {
    Mode::from_raw_mode(mode & 0o777)
}
