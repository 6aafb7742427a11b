//! What it takes to copy any kind of file exactly, without following a link.

use std::ffi::{OsString, c_int};
use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{AT_FDCWD, ENXIO, O_CLOEXEC, O_NOFOLLOW, O_PATH, OpenHow, c, c_path, check, open_place, openat2};

const AT_SYMLINK_NOFOLLOW: c_int = 0x100;
const AT_EMPTY_PATH: c_int = 0x1000;

/// Opens the place of a file in `root`. A link on the way is refused, and one at the end is opened itself.
pub fn open_beneath(root: &Path, path: &Path) -> io::Result<File> {
    const NO_SYMLINKS: u64 = 4;
    const BENEATH: u64 = 8;
    let how =
        OpenHow { flags: (O_PATH | O_NOFOLLOW | O_CLOEXEC) as u64, mode: 0, resolve: NO_SYMLINKS | BENEATH };
    openat2(Some(&open_place(root, true)?), &c_path(&Path::new(".").join(path))?, how)
}

/// Unlike `fchown`, this takes a place, and a link's too.
pub fn set_owner(place: &File, uid: u32, gid: u32) -> io::Result<()> {
    // SAFETY: the C string outlives the call.
    check(unsafe { c::fchownat(place.as_raw_fd(), c"".as_ptr(), uid, gid, AT_EMPTY_PATH) }).map(drop)
}

pub fn link_target(link: &File) -> io::Result<PathBuf> {
    let mut target = vec![0; 4096];
    // SAFETY: the C string outlives the call, and the buffer is as long as we say.
    let length = unsafe { c::readlinkat(link.as_raw_fd(), c"".as_ptr(), target.as_mut_ptr(), target.len()) };
    target.truncate(check(length as c_int)? as usize);
    Ok(OsString::from_vec(target).into())
}

/// The mode holds its kind. A device gets the number 0.
pub fn make_node(path: &Path, mode: u32) -> io::Result<()> {
    // SAFETY: the C string outlives the call.
    check(unsafe { c::mknod(c_path(path)?.as_ptr(), mode, 0) }).map(drop)
}

/// Gives a file, or a link, the times of another.
pub fn set_modified(path: &Path, like: &Metadata) -> io::Result<()> {
    let times = [like.atime(), like.atime_nsec(), like.mtime(), like.mtime_nsec()];
    // SAFETY: the C string outlives the call, and the times are two `timespec`s.
    check(unsafe {
        c::utimensat(AT_FDCWD, c_path(path)?.as_ptr(), times.as_ptr().cast(), AT_SYMLINK_NOFOLLOW)
    })
    .map(drop)
}

/// The first stretch from `at` on that is no hole. It moves the file's position.
pub fn next_data(file: &File, at: u64) -> io::Result<Option<Range<u64>>> {
    const SEEK_DATA: c_int = 3;
    const SEEK_HOLE: c_int = 4;
    let seek = |from: u64, whence| {
        u64::try_from(c::lseek(file.as_raw_fd(), from as i64, whence)).map_err(|_| io::Error::last_os_error())
    };
    match seek(at, SEEK_DATA).and_then(|start| Ok(start..seek(start, SEEK_HOLE)?)) {
        Err(error) if error.raw_os_error() == Some(ENXIO) => Ok(None),
        other => other.map(Some),
    }
}
