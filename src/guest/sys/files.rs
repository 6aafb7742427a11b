//! Access to files, their attributes, their file systems, and changes to them.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_int};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::super::wire::Level;
use super::{O_NONBLOCK, c, check};

pub const AT_FDCWD: c_int = -100;
const TMPFS: u64 = 0x0102_1994;
const RAMFS: u64 = 0x8584_58f6;

/// The kernel's limit, for a value and for the list of names alike.
pub const MAX_ATTRIBUTE: usize = 64 * 1024;

pub fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

pub fn may_execute(path: &Path) -> io::Result<()> {
    // SAFETY: the C string outlives the call.
    check(unsafe { c::access(c_path(path)?.as_ptr(), 1) }).map(drop)
}

/// Unlike `access`, this counts the capabilities that operations have where root is allowed.
pub fn may_write(path: &Path) -> io::Result<()> {
    const AT_EACCESS: c_int = 0x200;
    // SAFETY: the C string outlives the call.
    check(unsafe { c::faccessat(AT_FDCWD, c_path(path)?.as_ptr(), 2, AT_EACCESS) }).map(drop)
}

/// Gives a name to a file that was opened with `O_TMPFILE`.
pub fn name_file(file: &File, path: &Path) -> io::Result<()> {
    const AT_SYMLINK_FOLLOW: c_int = 0x400;
    let (from, to) = (CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?, c_path(path)?);
    // SAFETY: both C strings outlive the call.
    check(unsafe { c::linkat(AT_FDCWD, from.as_ptr(), AT_FDCWD, to.as_ptr(), AT_SYMLINK_FOLLOW) }).map(drop)
}

/// Starts to write a part of the file to the disk, and does not wait for that. It is only advice.
pub fn start_writeback(file: &File, offset: u64, length: u64) {
    const SYNC_FILE_RANGE_WRITE: u32 = 2;
    c::sync_file_range(file.as_raw_fd(), offset as i64, length as i64, SYNC_FILE_RANGE_WRITE);
}

/// The kind of the file system at `path`, and its used and its whole size.
fn file_system(path: &CStr) -> (u64, u64, u64) {
    let mut status = [0; 16];
    // SAFETY: a `statfs` is fifteen 64-bit words, and the path is a C string.
    unsafe { c::statfs(path.as_ptr(), &mut status) };
    let [kind, block_bytes, blocks, free, ..] = status;
    (kind, blocks.saturating_sub(free).saturating_mul(block_bytes), blocks.saturating_mul(block_bytes))
}

pub struct Capacity {
    /// In bytes. What the file system keeps for root is not left.
    pub space: Level,
    pub inodes: Level,
    pub is_in_memory: bool,
}

/// Of the file system that holds `file`.
pub fn capacity(file: &File) -> io::Result<Capacity> {
    let mut status = [0; 16];
    // SAFETY: a `statfs` is fifteen 64-bit words.
    check(unsafe { c::fstatfs(file.as_raw_fd(), &mut status) })?;
    let [kind, block_bytes, blocks, _, available, inodes, free_inodes, ..] = status;
    Ok(Capacity {
        space: Level {
            left: available.saturating_mul(block_bytes),
            size: blocks.saturating_mul(block_bytes),
        },
        inodes: Level { left: free_inodes, size: inodes },
        is_in_memory: matches!(kind, TMPFS | RAMFS),
    })
}

/// The used and the whole size of the file system at `path`.
pub fn disk(path: &CStr) -> (u64, u64) {
    let (_, used, size) = file_system(path);
    (used, size)
}

/// How much the file system at `path` holds, if it is one that lives in memory.
pub fn used_bytes(path: &CStr) -> u64 {
    let (kind, used, _) = file_system(path);
    if kind == TMPFS { used } else { 0 }
}

#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Path(&'a Path),
    File(&'a File),
}

/// The value of an extended attribute, or without a name all names, each ended by NUL.
fn read_attribute(subject: Subject<'_>, name: Option<&CStr>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(MAX_ATTRIBUTE);
    let (to, room) = (bytes.as_mut_ptr(), MAX_ATTRIBUTE);
    // SAFETY: the strings outlive the call, which fills as many bytes as it returns, up to the capacity.
    unsafe {
        let length = match (subject, name) {
            (Subject::Path(path), Some(name)) => c::getxattr(c_path(path)?.as_ptr(), name.as_ptr(), to, room),
            (Subject::Path(path), None) => c::listxattr(c_path(path)?.as_ptr(), to, room),
            (Subject::File(file), Some(name)) => c::fgetxattr(file.as_raw_fd(), name.as_ptr(), to, room),
            (Subject::File(file), None) => c::flistxattr(file.as_raw_fd(), to, room),
        };
        bytes.set_len(check(length as c_int)? as usize);
    }
    Ok(bytes)
}

/// Like [`read_attribute`], and empty on failure.
pub fn attribute(path: &Path, name: Option<&CStr>) -> Vec<u8> {
    read_attribute(Subject::Path(path), name).unwrap_or_default()
}

/// All extended attributes, ACLs among them, by name.
pub fn attributes(subject: Subject<'_>) -> io::Result<BTreeMap<CString, Vec<u8>>> {
    let names = match read_attribute(subject, None) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Vec::new(),
        other => other?,
    };
    let names = names.split_inclusive(|byte| *byte == 0).filter_map(|it| CStr::from_bytes_with_nul(it).ok());
    names.map(|name| Ok((name.into(), read_attribute(subject, Some(name))?))).collect()
}

/// Sets an extended attribute, or without a value removes it.
pub fn change_attribute(file: &File, name: &CStr, value: Option<&[u8]>) -> io::Result<()> {
    // SAFETY: the C string outlives the call, and the value is as long as we say.
    check(unsafe {
        match value {
            Some(value) => c::fsetxattr(file.as_raw_fd(), name.as_ptr(), value.as_ptr(), value.len(), 0),
            None => c::fremovexattr(file.as_raw_fd(), name.as_ptr()),
        }
    })
    .map(drop)
}

pub fn set_attribute(path: &Path, name: &CStr, value: &[u8], flags: i32) -> io::Result<()> {
    // SAFETY: the C strings outlive the call, and the value is as long as we say.
    check(unsafe { c::setxattr(c_path(path)?.as_ptr(), name.as_ptr(), value.as_ptr(), value.len(), flags) })
        .map(drop)
}

pub fn remove_attribute(path: &Path, name: &CStr) -> io::Result<()> {
    // SAFETY: the C strings outlive the call.
    check(unsafe { c::removexattr(c_path(path)?.as_ptr(), name.as_ptr()) }).map(drop)
}

/// A queue of changes, which does not block.
pub fn watcher() -> io::Result<File> {
    let fd = check(c::inotify_init1(O_NONBLOCK))?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { File::from_raw_fd(fd) })
}

pub fn add_watch(watcher: c_int, path: &Path, mask: u32) -> io::Result<i32> {
    // SAFETY: the C string outlives the call.
    check(unsafe { c::inotify_add_watch(watcher, c_path(path)?.as_ptr(), mask) })
}

pub fn remove_watch(watcher: c_int, watch: i32) {
    c::inotify_rm_watch(watcher, watch);
}

/// `None` sets both times to now.
pub fn set_times(path: &Path, times: Option<&[u8; 32]>) -> io::Result<()> {
    let times = times.map_or(std::ptr::null(), |times| times.as_ptr());
    // SAFETY: the C string outlives the call, and the times are null or two `timespec`s.
    check(unsafe { c::utimensat(AT_FDCWD, c_path(path)?.as_ptr(), times, 0) }).map(drop)
}

pub fn truncate(path: &Path, length: i64) -> io::Result<()> {
    // SAFETY: the C string outlives the call.
    check(unsafe { c::truncate(c_path(path)?.as_ptr(), length) }).map(drop)
}

/// Whether the file's mount lets set-id bits take effect.
pub fn honours_set_id(file: &File) -> io::Result<bool> {
    const ST_NOSUID: u64 = 2;
    let mut status = [0; 16];
    // SAFETY: a `statfs` is fifteen 64-bit words, of which the eleventh has the mount's flags.
    check(unsafe { c::fstatfs(file.as_raw_fd(), &mut status) })?;
    Ok(status[10] & ST_NOSUID == 0)
}
