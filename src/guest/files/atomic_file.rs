//! Replaces a file so that a reader, or a crash, sees either all of the old one or all of the new.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use super::{attributes, sys, temporary_directory};

pub struct Replaced<T> {
    pub value: T,
    /// The file had other names, which still lead to the old contents.
    pub split_link: bool,
}

/// Makes `path` hold what `fill` writes, keeping its owner, mode and attributes. Where a new file could not
/// have those, the old one is overwritten, once all of the contents are here.
///
/// It writes through links, makes missing parents, and refuses where writing in place would be refused.
pub fn replace<T>(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<T>) -> io::Result<Replaced<T>> {
    let path = follow_links(path)?;
    let directory = path.parent().ok_or(io::Error::from_raw_os_error(sys::EISDIR))?;
    let old = fs::metadata(&path).ok();
    match &old {
        Some(_) => sys::may_write(&path)?,
        None if directory.is_dir() => {}
        // What exists but is no directory is a dangling link, or a file. Let the kernel say which.
        None => fs::create_dir_all(directory).or_else(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => fs::read_dir(directory).map(drop),
            _ => Err(error),
        })?,
    }
    let nonce = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
    let temporary = directory.join(format!(".tideyard-{}-{nonce:x}", std::process::id()));

    // An unnamed file leaves nothing behind if we are killed, but not every file system has them.
    let unnamed = OpenOptions::new().read(true).write(true).custom_flags(sys::O_TMPFILE).open(directory);
    let (mut file, named) = match unnamed.or_else(|_| File::create_new(&temporary)) {
        Ok(file) => (file, temporary.exists()),
        Err(_) if old.is_some() => return overwrite(&path, fill),
        Err(error) => return Err(error),
    };
    let result = fill(&mut file).and_then(|value| {
        if old.as_ref().is_some_and(|old| attributes::copy(&path, old, &file).is_err()) {
            return copy_over(&mut file, &path).map(|()| Replaced { value, split_link: false });
        }
        if !named {
            sys::name_file(&file, &temporary)?;
        }
        match fs::rename(&temporary, &path) {
            // The file is a mount of its own.
            Err(error) if error.raw_os_error() == Some(sys::EBUSY) => {
                copy_over(&mut file, &path).map(|()| Replaced { value, split_link: false })
            }
            other => other.map(|()| Replaced { value, split_link: old.is_some_and(|old| old.nlink() > 1) }),
        }
    });
    let _ = fs::remove_file(&temporary);
    result
}

/// For a writable file in a directory that is not: the old contents stay until the new are all here.
fn overwrite<T>(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<T>) -> io::Result<Replaced<T>> {
    let mut staged =
        OpenOptions::new().read(true).write(true).custom_flags(sys::O_TMPFILE).open(temporary_directory())?;
    let value = fill(&mut staged)?;
    copy_over(&mut staged, path).map(|()| Replaced { value, split_link: false })
}

/// What makes the file longer is written first, so that a full disk leaves it as it was.
fn copy_over(source: &mut File, path: &Path) -> io::Result<()> {
    let mut target = OpenOptions::new().write(true).open(path)?;
    let (old, new) = (target.metadata()?.len(), source.metadata()?.len());
    let mut copy = |from: u64, to: u64| {
        source.seek(SeekFrom::Start(from))?;
        target.seek(SeekFrom::Start(from))?;
        io::copy(&mut Read::take(&mut *source, to.saturating_sub(from)), &mut target)
    };
    let copied = copy(old, new).and_then(|_| copy(0, old.min(new)));
    target.set_len(if copied.is_ok() { new } else { old }).and(copied.map(drop))
}

/// Like `canonicalize`, but the last link may dangle and directories may be missing.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = Path::new(".").join(path);
    for _ in 0..40 {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(io::Error::from_raw_os_error(sys::ELOOP))
}

/// Writes a settings file into the home, unless it is already as it should be.
pub fn seed(path: &Path, contents: &[u8]) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(old) if !old.is_file() => fs::remove_file(path)?,
        Ok(old) if old.len() == contents.len() as u64 && fs::read(path)? == contents => return Ok(()),
        _ => {}
    }
    replace(path, |file| {
        // ssh refuses a config that a umask such as 002 has left writable by the group.
        if path.iter().any(|name| name == ".ssh" || name == "ssh") {
            file.set_permissions(fs::Permissions::from_mode(0o600))?;
        }
        file.write_all(contents)
    })
    .map(drop)
}
