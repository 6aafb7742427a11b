//! Writes and moves files as an ordinary program does, so that a watcher sees nothing else.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::SystemTime;

use super::super::wire::{self, Labels};
use super::{children, remove, status, sys, temporary_directory};

/// How much of a file one system call copies or frees. What wakes on this core meanwhile, such as another sandbox's
/// command, may have to wait for the whole call.
const SLICE: u64 = 512 << 10;

fn make_parents(path: &Path) -> io::Result<&Path> {
    let directory = path.parent().ok_or(io::Error::from_raw_os_error(sys::EISDIR))?;
    match fs::create_dir_all(directory) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            Err(io::Error::from_raw_os_error(sys::ENOTDIR))
        }
        other => other.map(|()| directory),
    }
}

/// Nothing at `path` changes until all of the input is here. Until then it waits in a file without a name.
pub fn save(path: &Path, labels: &Labels, input: &mut impl Read) -> io::Result<u64> {
    let directory = make_parents(path)?;
    let is_new = !path.exists();
    sys::may_write(if is_new { directory } else { path })?;
    let stage = |at: &Path| File::options().read(true).write(true).custom_flags(sys::O_TMPFILE).open(at);
    let size = match stage(directory).or_else(|_| stage(temporary_directory())) {
        Ok(mut staged) => {
            let size = wire::copy_chunks(input, &mut staged)?;
            if sys::name_file(&staged, path).is_err() {
                staged.rewind()?;
                copy_in_slices(&staged, size, &open_emptied(path, size)?)?;
                let _ = empty_in_slices(&staged);
            }
            size
        }
        // Some kernels, such as gVisor's, have no such files.
        Err(_) => wire::copy_chunks(input, &mut File::create(path)?)?,
    };
    if is_new {
        // The mode does not depend on the host's umask. Setting the time is what tells of the write.
        let file = File::options().write(true).open(path)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.set_modified(SystemTime::now())?;
    }
    status::set_labels(path, labels).map(|()| size)
}

/// Leaves the file as it is if `size` bytes would not fit in its place.
fn open_emptied(path: &Path, size: u64) -> io::Result<File> {
    // Opening a file of an image without emptying it copies it, which is worth it only for contents of its size.
    let is_gradual = fs::metadata(path).is_ok_and(|old| old.len() <= size.saturating_mul(2));
    let file = File::options().write(true).create(true).truncate(!is_gradual).open(path)?;
    if is_gradual {
        let freed = file.metadata()?.blocks().saturating_mul(512);
        // A file system that has no size of its own reports none.
        let space = sys::capacity(&file).map(|it| it.space);
        if space.is_ok_and(|it| it.size > 0 && it.left.saturating_add(freed) < size) {
            return Err(io::Error::from_raw_os_error(sys::ENOSPC));
        }
        empty_in_slices(&file)?;
    }
    Ok(file)
}

fn empty_in_slices(file: &File) -> io::Result<()> {
    for slice in (1..file.metadata()?.len().div_ceil(SLICE)).rev() {
        file.set_len(slice * SLICE)?;
        std::thread::yield_now();
    }
    file.set_len(0)
}

fn copy_in_slices(from: &File, size: u64, mut to: &File) -> io::Result<()> {
    for slice in 0..size.div_ceil(SLICE) {
        if slice > 0 {
            // For a file that was emptied, the kernel would do all of this when it is closed.
            sys::start_writeback(to, (slice - 1) * SLICE, SLICE);
            std::thread::yield_now();
        }
        io::copy(&mut from.take(SLICE), &mut to)?;
    }
    Ok(())
}

pub fn relocate(from: &Path, to: &Path) -> io::Result<()> {
    fs::symlink_metadata(from)?;
    make_parents(to)?;
    match fs::rename(from, to) {
        Err(error) if error.raw_os_error() == Some(sys::EXDEV) => {
            sys::may_write(from.parent().unwrap_or(from))?;
            let temporary = to.with_file_name(format!(".tideyard-{}", std::process::id()));
            copy(from, &temporary)
                .and_then(|()| fs::rename(&temporary, to))
                .inspect_err(|_| _ = remove(&temporary, true))?;
            remove(from, true)
        }
        other => other,
    }
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = fs::symlink_metadata(from)?;
    if metadata.is_symlink() {
        return std::os::unix::fs::symlink(fs::read_link(from)?, to);
    }
    if metadata.is_dir() {
        let found = children(from)?;
        fs::create_dir(to)?;
        found.iter().try_for_each(|child| copy(&child.path(), &to.join(child.file_name())))?;
    } else if metadata.is_file() {
        io::copy(&mut File::open(from)?, &mut File::create_new(to)?)?;
    } else {
        return Err(io::Error::from_raw_os_error(sys::ENXIO));
    }
    status::set_labels(to, &status::labels(from))?;
    File::open(to)?.set_modified(metadata.modified()?)?;
    fs::set_permissions(to, metadata.permissions())
}
