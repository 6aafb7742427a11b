//! File leases, which no crate that we use has.

use std::fs::File;
use std::os::fd::AsRawFd;

/// Makes whoever else opens the file wait until this one is closed. Returns whether the kernel agreed.
pub(super) fn lease(file: &File) -> bool {
    const F_SETSIG: libc::c_int = 10;
    // SAFETY: the arguments are numbers. The holder of a lease gets a signal when somebody waits, and
    // unlike SIGIO, this one is ignored by default.
    unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) == 0
    }
}
