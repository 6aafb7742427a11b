//! File leases, which no crate that we use has.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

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
