//! File leases, fanotify, file handles and the coarse clock, which no crate that we use has.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

/// A handle starts with the length of the rest, and its type.
pub(super) const HANDLE_HEADER_BYTES: usize = 8;
const MAX_HANDLE_BYTES: usize = 128;

fn set_lease(file: BorrowedFd<'_>, kind: libc::c_int) -> io::Result<()> {
    const F_SETSIG: libc::c_int = 10;
    // SAFETY: the arguments are numbers. The holder of a lease gets a signal when somebody waits, and
    // unlike SIGIO, this one is ignored by default.
    let is_set = unsafe {
        (kind == libc::F_UNLCK || libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0)
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, kind) == 0
    };
    if is_set { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Makes whoever else opens the file wait until this one is closed. Returns whether the kernel agreed.
pub(super) fn lease(file: impl AsFd) -> bool {
    set_lease(file.as_fd(), libc::F_WRLCK).is_ok()
}

/// Whether any process has the file open, or mapped, for writing: the kernel then refuses a lease for reading.
pub(super) fn has_writer(file: impl AsFd) -> io::Result<bool> {
    match set_lease(file.as_fd(), libc::F_RDLCK) {
        Ok(()) => set_lease(file.as_fd(), libc::F_UNLCK).map(|()| false),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(true),
        Err(error) => Err(error),
    }
}

pub(super) fn fanotify_init(flags: libc::c_uint) -> io::Result<OwnedFd> {
    // SAFETY: the arguments are numbers.
    let group = unsafe { libc::fanotify_init(flags, 0) };
    if group < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nobody else has it.
    Ok(unsafe { OwnedFd::from_raw_fd(group) })
}

pub(super) fn fanotify_mark(
    group: BorrowedFd<'_>,
    flags: libc::c_uint,
    events: u64,
    directory: BorrowedFd<'_>,
    name: &CStr,
) -> io::Result<()> {
    // SAFETY: the name ends with a zero, and the other arguments are numbers.
    let result = unsafe {
        libc::fanotify_mark(group.as_raw_fd(), flags, events, directory.as_raw_fd(), name.as_ptr())
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The `struct file_handle` of what has this name, or with an empty name of the descriptor, and the id of its mount.
/// No link is followed.
pub(super) fn file_handle(directory: BorrowedFd<'_>, name: &CStr) -> io::Result<(Vec<u8>, u64)> {
    let (mut handle, mut mount) = ([0u8; HANDLE_HEADER_BYTES + MAX_HANDLE_BYTES], 0i32);
    handle[..4].copy_from_slice(&(MAX_HANDLE_BYTES as u32).to_ne_bytes());
    // SAFETY: the name ends with a zero, and the handle has the room that its header states.
    let result = unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            directory.as_raw_fd(),
            name.as_ptr(),
            handle.as_mut_ptr(),
            &raw mut mount,
            libc::AT_EMPTY_PATH,
        )
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    let length = u32::from_ne_bytes([handle[0], handle[1], handle[2], handle[3]]) as usize;
    Ok((handle[..HANDLE_HEADER_BYTES + length.min(MAX_HANDLE_BYTES)].to_vec(), mount as u64))
}

/// Since 1970, by the clock that stamps files, which lags by up to a tick of the kernel's.
pub(crate) fn file_clock() -> Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes one `timespec`, or after a failure nothing.
    unsafe { libc::clock_gettime(libc::CLOCK_REALTIME_COARSE, &raw mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}
