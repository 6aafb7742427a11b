//! Forking, reaping and limiting processes.

use std::ffi::{c_int, c_long};
use std::io;
use std::os::fd::RawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use super::super::wire::LINK_FD;
use super::{c, check, control};

const WNOHANG: c_int = 1;
const WUNTRACED: c_int = 2;
const WALL: c_int = 0x4000_0000;
const RLIMIT_NPROC: c_int = 6;
const RLIMIT_NOFILE: c_int = 7;

/// Runs `body` in a new process in which only the standard descriptors and `keep` are open.
///
/// `body` may use no other descriptor. The parent's copy of it is dropped.
pub fn fork(mut keep: Vec<RawFd>, body: impl FnOnce()) -> io::Result<i32> {
    // SAFETY: the guest's other threads take no lock but the allocator's, which the C library holds across
    // the fork.
    let pid = check(unsafe { c::fork() })?;
    if pid > 0 {
        return Ok(pid);
    }
    keep.sort_unstable();
    let mut first = LINK_FD;
    for fd in keep.into_iter().chain([RawFd::MAX]) {
        close_from(first, fd);
        first = fd.saturating_add(1).max(LINK_FD);
    }
    body();
    exit(0)
}

/// Ends the process at once, with all its threads.
pub fn exit(code: i32) -> ! {
    c::_exit(code)
}

/// Closes all but the standard descriptors. Call it before anything is opened.
pub fn close_inherited() {
    close_from(3, RawFd::MAX);
}

fn close_from(first: RawFd, end: RawFd) {
    const SYS_CLOSE_RANGE: c_long = 436;
    // SAFETY: only a fork calls this, which exits without returning to the owners of these descriptors, and
    // a program that has opened none yet.
    unsafe {
        if first < end && c::syscall(SYS_CLOSE_RANGE, first, end - 1, 0) < 0 {
            let open = limit(RLIMIT_NOFILE)[0].min(1 << 16) as RawFd;
            (first..end.min(open)).for_each(|fd| _ = c::close(fd));
        }
    }
}

/// glibc would give each thread a heap of its own, which takes time to make, and to copy at each fork.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    {
        const M_ARENA_MAX: c_int = -8;
        c::mallopt(M_ARENA_MAX, 1);
    }
}

pub fn new_session() {
    c::setsid();
}

/// Makes orphans below this process its children.
pub fn adopt_orphans() -> io::Result<()> {
    const PR_SET_CHILD_SUBREAPER: c_int = 36;
    control(PR_SET_CHILD_SUBREAPER, 1, 0).map(drop)
}

/// Collects one ended child. `None` means that there is none, or with `block` that no child is left.
pub fn reap(block: bool) -> Option<(i32, ExitStatus)> {
    wait(if block { 0 } else { WNOHANG })
}

/// Waits until a child ends or stops. `None` means that no child is left.
pub fn next_child_change() -> Option<(i32, ExitStatus)> {
    wait(WUNTRACED)
}

/// A child that has ended or stopped, if there is one.
pub fn changed_child() -> Option<(i32, ExitStatus)> {
    wait(WUNTRACED | WNOHANG)
}

fn wait(flags: c_int) -> Option<(i32, ExitStatus)> {
    let mut status = 0;
    loop {
        // SAFETY: `status` outlives the call.
        match check(unsafe { c::waitpid(-1, &mut status, WALL | flags) }) {
            Ok(pid) if pid > 0 => return Some((pid, ExitStatus::from_raw(status))),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            _ => return None,
        }
    }
}

/// Dead ones that are not yet collected count too.
pub fn has_children() -> bool {
    const WEXITED: c_int = 4;
    const WNOWAIT: c_int = 0x0100_0000;
    // SAFETY: a `siginfo_t` is 128 bytes.
    unsafe { c::waitid(0, 0, &mut [0; 16], WEXITED | WNOWAIT | WNOHANG | WALL) == 0 }
}

fn limit(resource: c_int) -> [u64; 2] {
    let mut limit = [u64::MAX; 2];
    // SAFETY: an `rlimit` is two 64-bit numbers.
    unsafe { c::getrlimit(resource, &mut limit) };
    limit
}

/// Lowers the process limit for good.
pub fn limit_processes(count: u64) -> io::Result<()> {
    let count = count.min(limit(RLIMIT_NPROC)[1]);
    // SAFETY: an `rlimit` is two 64-bit numbers.
    check(unsafe { c::setrlimit(RLIMIT_NPROC, &[count; 2]) }).map(drop)
}

/// Sets the soft limit on descriptors, as far as the hard one allows.
pub fn set_descriptor_limit(count: u64) {
    let [_, hard] = limit(RLIMIT_NOFILE);
    // SAFETY: an `rlimit` is two 64-bit numbers.
    unsafe { c::setrlimit(RLIMIT_NOFILE, &[count.min(hard), hard]) };
}

pub fn page_bytes() -> u64 {
    c::getpagesize() as u64
}
