//! The system calls that only a supervisor needs, beside those of the rest of the guest.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;

pub use super::super::super::sys::*;

pub const ENOTTY: i32 = 25;
pub const POLLRDHUP: i16 = 0x2000;

/// Call this before anything is opened.
pub fn close_inherited() {
    close_from(3, RawFd::MAX);
}

pub fn duplicate_input() -> io::Result<File> {
    io::stdin().as_fd().try_clone_to_owned().map(File::from)
}

/// Under a name that `pkill tideyard` passes over, so that it is still there to clear up.
pub fn hide_as_supervisor() -> io::Result<()> {
    const PR_SET_NAME: c_int = 15;
    // SAFETY: the name is a C string that outlives the call.
    unsafe { c::prctl(PR_SET_NAME, c"sandbox-supervisor".as_ptr()) };
    set_dumpable(false)
}

/// Under no-new-privileges, not even uid 0 gets them back by executing a program.
pub fn drop_capabilities() -> io::Result<()> {
    // SAFETY: version 3 of this call takes two triples: the effective, permitted and inheritable sets.
    check(unsafe { c::capset(&mut [CAPABILITY_VERSION_3, 0], &[[0; 3]; 2]) }).map(drop)
}

pub fn exists(pid: i32) -> bool {
    check(c::kill(pid, 0)).err().and_then(|error| error.raw_os_error()) != Some(ESRCH)
}

pub fn may_make_socket(family: u8) -> bool {
    const SOCK_DGRAM: c_int = 2;
    // SAFETY: the descriptor is new.
    check(c::socket(family.into(), SOCK_DGRAM, 0)).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).is_ok()
}

pub fn set_times(path: &Path, times: Option<&[u8; 32]>) -> io::Result<()> {
    let times = times.map_or(std::ptr::null(), |times| times.as_ptr());
    // SAFETY: the C string outlives the call, and the times are null or two `timespec`s.
    check(unsafe { c::utimensat(AT_FDCWD, c_path(path)?.as_ptr(), times, 0) }).map(drop)
}

pub fn touch(path: &Path) -> io::Result<()> {
    set_times(path, None)
}

pub fn truncate(path: &Path, length: i64) -> io::Result<()> {
    // SAFETY: the C string outlives the call.
    check(unsafe { c::truncate(c_path(path)?.as_ptr(), length) }).map(drop)
}
