//! The system calls that only file operations need, beside those of the rest of the guest.

use std::ffi::{CStr, CString, c_char, c_int};
use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub use super::super::sys::*;

pub const SIGSTOP: i32 = 19;
pub const EXDEV: i32 = 18;
pub const ENOTDIR: i32 = 20;

/// The kernel's limit, for a value and for the list of names alike.
const MAX_ATTRIBUTE: usize = 64 * 1024;

unsafe extern "C" {
    safe fn inotify_init1(flags: c_int) -> c_int;
    safe fn inotify_rm_watch(fd: c_int, watch: c_int) -> c_int;
    fn inotify_add_watch(fd: c_int, path: *const c_char, mask: u32) -> c_int;
    fn faccessat(directory: c_int, path: *const c_char, mode: c_int, flags: c_int) -> c_int;
    fn statfs(path: *const c_char, status: *mut [u64; 16]) -> c_int;
    fn listxattr(path: *const c_char, list: *mut u8, size: usize) -> isize;
    fn getxattr(path: *const c_char, name: *const c_char, value: *mut u8, size: usize) -> isize;
    fn setxattr(
        path: *const c_char,
        name: *const c_char,
        value: *const u8,
        size: usize,
        flags: c_int,
    ) -> c_int;
    fn removexattr(path: *const c_char, name: *const c_char) -> c_int;
}

fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn terminated(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

/// Unlike `access`, this counts the capabilities that operations have where root is allowed.
pub fn may_write(path: &Path) -> io::Result<()> {
    const AT_FDCWD: c_int = -100;
    const AT_EACCESS: c_int = 0x200;
    // SAFETY: the C string outlives the call.
    checked(unsafe { faccessat(AT_FDCWD, terminated(path)?.as_ptr(), 2, AT_EACCESS) }).map(drop)
}

/// A queue of changes, which does not block.
pub fn watcher() -> io::Result<File> {
    let fd = checked(inotify_init1(O_NONBLOCK))?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { File::from_raw_fd(fd) })
}

pub fn add_watch(watcher: c_int, path: &Path, mask: u32) -> io::Result<i32> {
    // SAFETY: the C string outlives the call.
    checked(unsafe { inotify_add_watch(watcher, terminated(path)?.as_ptr(), mask) })
}

pub fn remove_watch(watcher: c_int, watch: i32) {
    inotify_rm_watch(watcher, watch);
}

/// The used and the whole size of the file system at `path`.
pub fn disk(path: &CStr) -> (u64, u64) {
    let mut status = [0; 16];
    // SAFETY: a `statfs` is fifteen 64-bit words, and the path is a C string.
    unsafe { statfs(path.as_ptr(), &mut status) };
    let [_, block_bytes, blocks, free, ..] = status;
    (blocks.saturating_sub(free).saturating_mul(block_bytes), blocks.saturating_mul(block_bytes))
}

/// The value of an extended attribute, or without a name all names, each ended by NUL. Empty on failure.
pub fn attribute(path: &Path, name: Option<&CStr>) -> Vec<u8> {
    let Ok(path) = terminated(path) else { return Vec::new() };
    let mut bytes = Vec::with_capacity(MAX_ATTRIBUTE);
    // SAFETY: the strings outlive the call, which fills as many bytes as it returns, up to the capacity.
    unsafe {
        let length = match name {
            Some(name) => getxattr(path.as_ptr(), name.as_ptr(), bytes.as_mut_ptr(), MAX_ATTRIBUTE),
            None => listxattr(path.as_ptr(), bytes.as_mut_ptr(), MAX_ATTRIBUTE),
        };
        bytes.set_len(length.max(0) as usize);
    }
    bytes
}

/// Sets an extended attribute, or without a value removes it.
pub fn set_attribute(path: &Path, name: &CStr, value: Option<&[u8]>) -> io::Result<()> {
    let path = terminated(path)?;
    // SAFETY: the strings and the value outlive the call.
    checked(unsafe {
        match value {
            Some(value) => setxattr(path.as_ptr(), name.as_ptr(), value.as_ptr(), value.len(), 0),
            None => removexattr(path.as_ptr(), name.as_ptr()),
        }
    })
    .map(drop)
}
