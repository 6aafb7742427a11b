//! A volume's files, which a sandbox may be changing at any moment.
//!
//! The kernel resolves each path as if the volume were the root, so neither `..` nor a link leads out of it.
//! After that, all is done through a handle, or by one name in a directory that is open.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rustix::fs::{CWD, Mode, OFlags, RenameFlags, ResolveFlags, XattrFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::host::confined::open_at;
use crate::host::ids::RESERVED_ID;
use crate::host::random_hex;
use crate::host::store::{Lease, make_private};

/// As at E2B, so that every account of a sandbox can write.
const DIRECTORY_MODE: u32 = 0o777;
const FILE_MODE: u32 = 0o666;
/// Holds `UID:GID` as a caller has set them. An ordinary user cannot give a file away.
const OWNER_ATTRIBUTE: &str = "user.tideyard-owner";
pub const MAX_LISTED: usize = 100_000;
/// A lookup with `..` in it fails if anything on the machine is renamed meanwhile.
const LOOKUP_TRIES: usize = 64;

pub struct Tree {
    root: File,
    /// Beside the files, and so on their file system but out of every sandbox's reach.
    staging: PathBuf,
    _lease: Lease,
}

#[derive(Clone, Copy, Default, Deserialize)]
pub struct Attributes {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

#[derive(Serialize)]
pub struct Entry {
    name: String,
    path: String,
    r#type: &'static str,
    size: u64,
    mode: u32,
    uid: u32,
    gid: u32,
    atime: Timestamp,
    mtime: Timestamp,
    ctime: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
}

/// A file that is in the volume only once it is whole.
pub struct Upload {
    pub file: File,
    staged: PathBuf,
}

impl Drop for Upload {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.staged);
    }
}

/// Names the very file that is open, whatever has become of its path.
fn by_handle(file: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// Of a link, the link itself.
fn child(directory: &File, name: &OsStr) -> io::Result<File> {
    Ok(open_at(directory, name.as_ref(), OFlags::PATH | OFlags::NOFOLLOW)?.0.into())
}

fn unused_in(directory: &Path) -> io::Result<PathBuf> {
    Ok(directory.join(random_hex(8).map_err(io::Error::other)?))
}

/// Paths are absolute, and have no `..`.
impl Tree {
    pub fn open(lease: Lease, staging: &str) -> io::Result<Self> {
        let (files, staging) = (lease.path.join("files"), lease.path.join(staging));
        make_private(&files).and_then(|()| make_private(&staging))?;
        // New files get this directory's owner. A launch by root makes the same change, where that id exists.
        if files.metadata()?.uid() == 0 {
            let _ = chown(&files, Some(RESERVED_ID), Some(RESERVED_ID));
        }
        let root = open_at(CWD, &files, OFlags::PATH | OFlags::DIRECTORY)?.0.into();
        Ok(Self { root, staging, _lease: lease })
    }

    /// The handle only names the file, so a pipe or a device is not opened.
    fn find(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        let (flags, within) =
            (flags | OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS);
        let tries =
            (0..LOOKUP_TRIES).map(|_| rustix::fs::openat2(&self.root, path, flags, Mode::empty(), within));
        Ok({ tries }.find(|it| !matches!(it, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))?.into())
    }

    /// With `make`, missing directories are made, with that owner.
    fn parent_of<'a>(&self, path: &'a Path, make: Option<Attributes>) -> io::Result<(File, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EXIST)?;
        if let Some(attributes) = make {
            let missing = parent.ancestors().take_while(|it| self.find(it, OFlags::empty()).is_err());
            for directory in Vec::from_iter(missing).into_iter().rev() {
                match self.make_directory(directory, Attributes { mode: None, ..attributes }, false) {
                    Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                    _ => {}
                }
            }
        }
        Ok((self.find(parent, OFlags::DIRECTORY)?, name))
    }

    fn set_up(&self, new: &File, attributes: Attributes, usual_mode: u32) -> io::Result<()> {
        if rustix::process::geteuid().is_root() {
            let owner = self.root.metadata()?;
            chown(by_handle(new), Some(owner.uid()), Some(owner.gid()))?;
        }
        apply(new, Attributes { mode: attributes.mode.or(Some(usual_mode)), ..attributes })
    }

    pub fn describe(&self, path: &Path) -> io::Result<Entry> {
        entry(path, &self.find(path, OFlags::NOFOLLOW)?)
    }

    /// In the order of the names, each directory before what it holds. It does not descend through links.
    pub fn list(&self, path: &Path, depth: u32) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        list_into(&mut entries, path, &self.find(path, OFlags::DIRECTORY)?, depth).map(|()| entries)
    }

    /// With `force`, its parents are made too, and it may exist.
    pub fn make_directory(&self, path: &Path, attributes: Attributes, force: bool) -> io::Result<Entry> {
        if force && let Ok(directory) = self.find(path, OFlags::DIRECTORY) {
            return entry(path, &directory);
        }
        let (parent, name) = self.parent_of(path, force.then_some(attributes))?;
        rustix::fs::mkdirat(&parent, name, Mode::RWXU)?;
        let directory = open_at(&parent, name.as_ref(), OFlags::PATH | OFlags::DIRECTORY)?.0.into();
        self.set_up(&directory, attributes, DIRECTORY_MODE).and_then(|()| entry(path, &directory))
    }

    pub fn read(&self, path: &Path) -> io::Result<File> {
        let found = self.find(path, OFlags::empty())?;
        match found.metadata()? {
            metadata if metadata.is_file() => File::open(by_handle(&found)),
            metadata => Err(if metadata.is_dir() { Errno::ISDIR } else { Errno::INVAL }.into()),
        }
    }

    /// Without `force`, it fails at once where [`Self::finish_upload`] would.
    pub fn begin_upload(&self, path: &Path, force: bool) -> io::Result<Upload> {
        if !force && self.parent_of(path, None).map(|(parent, name)| child(&parent, name))?.is_ok() {
            return Err(Errno::EXIST.into());
        }
        let staged = unused_in(&self.staging)?;
        Ok(Upload { file: File::create_new(&staged)?, staged })
    }

    /// With `force`, its parents are made, and a file or a link at `path` is replaced.
    pub fn finish_upload(
        &self,
        upload: &Upload,
        path: &Path,
        attributes: Attributes,
        force: bool,
    ) -> io::Result<Entry> {
        self.set_up(&upload.file, attributes, FILE_MODE)?;
        let (parent, name) = self.parent_of(path, force.then_some(attributes))?;
        let flags = if force { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
        rustix::fs::renameat_with(CWD, &upload.staged, parent, name, flags)?;
        entry(path, &upload.file)
    }

    pub fn update(&self, path: &Path, attributes: Attributes) -> io::Result<Entry> {
        let found = self.find(path, OFlags::empty())?;
        apply(&found, attributes).and_then(|()| entry(path, &found))
    }

    /// Removes a file, a link, or a directory with all that it holds.
    pub fn remove(&self, path: &Path) -> io::Result<()> {
        let ((parent, name), trash) = (self.parent_of(path, None)?, unused_in(&self.staging)?);
        make_private(&trash)?;
        unlink_or_move(&by_handle(&parent).join(name), &trash).and(purge(&trash))
    }
}

/// The owner that a caller has set, or else the real one.
fn owner(file: &File, metadata: &Metadata) -> (u32, u32) {
    let mut value = [0; 32];
    let mut recorded = || {
        let length = rustix::fs::getxattr(by_handle(file), OWNER_ATTRIBUTE, &mut value[..]).ok()?;
        let (uid, gid) = str::from_utf8(&value[..length]).ok()?.split_once(':')?;
        uid.parse().ok().zip(gid.parse().ok())
    };
    (!metadata.is_symlink()).then(&mut recorded).flatten().unwrap_or((metadata.uid(), metadata.gid()))
}

fn apply(file: &File, Attributes { uid, gid, mode }: Attributes) -> io::Result<()> {
    let metadata = file.metadata()?;
    let set_mode = |mode| fs::set_permissions(by_handle(file), Permissions::from_mode(mode));
    let record_owner = || {
        // An attribute is read and written with the same rights as the contents.
        set_mode(metadata.mode() | 0o600)?;
        let old = owner(file, &metadata);
        let value = format!("{}:{}", uid.unwrap_or(old.0), gid.unwrap_or(old.1));
        io::Result::Ok(rustix::fs::setxattr(
            by_handle(file),
            OWNER_ATTRIBUTE,
            value.as_bytes(),
            XattrFlags::empty(),
        )?)
    };
    let recorded = if uid.or(gid).is_some() { record_owner() } else { Ok(()) };
    recorded.and(set_mode(mode.unwrap_or(metadata.mode())))
}

fn entry(path: &Path, file: &File) -> io::Result<Entry> {
    let metadata = file.metadata()?;
    let time = |seconds, nanoseconds: i64| Timestamp::new(seconds, nanoseconds as i32).unwrap_or_default();
    let ((uid, gid), kind) = (owner(file, &metadata), metadata.file_type());
    let kinds = [(kind.is_file(), "file"), (kind.is_dir(), "directory"), (kind.is_symlink(), "symlink")];
    let target = kind.is_symlink().then(|| rustix::fs::readlinkat(file, "", Vec::new())).transpose()?;
    Ok(Entry {
        name: path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into(),
        path: path.to_string_lossy().into(),
        r#type: kinds.iter().find(|(is_it, _)| *is_it).map_or("unknown", |(_, name)| name),
        size: metadata.len(),
        mode: metadata.mode() & 0o777,
        uid,
        gid,
        atime: time(metadata.atime(), metadata.atime_nsec()),
        mtime: time(metadata.mtime(), metadata.mtime_nsec()),
        ctime: time(metadata.ctime(), metadata.ctime_nsec()),
        target: target.map(|it| it.to_string_lossy().into()),
    })
}

fn list_into(entries: &mut Vec<Entry>, path: &Path, directory: &File, depth: u32) -> io::Result<()> {
    let names = fs::read_dir(by_handle(directory))?.take(MAX_LISTED + 1).map(|it| Ok(it?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    for name in names {
        if entries.len() == MAX_LISTED {
            return Err(Errno::TOOBIG.into());
        }
        let (file, path) = match child(directory, &name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            found => (found?, path.join(name)),
        };
        if entries.push_mut(entry(&path, &file)?).r#type == "directory" && depth > 1 {
            list_into(entries, &path, &file, depth - 1)?;
        }
    }
    Ok(())
}

/// Unlinks anything but a directory, which it moves into `trash`. Only the last name of `path` may be a sandbox's
/// to change, and neither call follows that.
fn unlink_or_move(path: &Path, trash: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::IsADirectory => {
            // Moving it writes its `..`, and emptying it takes the other rights.
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let directory = rustix::fs::open(path, flags, Mode::empty())?;
            fs::set_permissions(by_handle(&directory), Permissions::from_mode(0o700))?;
            fs::rename(path, unused_in(trash)?)
        }
        outcome => outcome,
    }
}

/// Removes a directory whose own entries no sandbox can change, though a process may still be inside one of them.
/// Each directory is moved to the top before it is emptied, so no path is long or leads through a link.
pub fn purge(trash: &Path) -> io::Result<()> {
    loop {
        let entries = fs::read_dir(trash)?.collect::<io::Result<Vec<_>>>()?;
        if entries.is_empty() {
            return fs::remove_dir(trash);
        }
        for entry in entries {
            if !entry.file_type()?.is_dir() {
                fs::remove_file(entry.path())?;
                continue;
            }
            fs::read_dir(entry.path())?.try_for_each(|it| unlink_or_move(&it?.path(), trash))?;
            fs::remove_dir(entry.path())?;
        }
    }
}
