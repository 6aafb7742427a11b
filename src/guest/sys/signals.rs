//! Sending, blocking and receiving signals.

use std::ffi::{c_int, c_long};
use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;

use super::{ESRCH, O_CLOEXEC, O_NONBLOCK, c, check};

pub const SIGINT: i32 = 2;
pub const SIGKILL: i32 = 9;
pub const SIGTERM: i32 = 15;
pub const SIGCONT: i32 = 18;
const SIGPIPE: i32 = 13;
pub const SIGCHLD: i32 = 17;
pub const SIGSTOP: i32 = 19;

pub type SignalSet = [u64; 16];

/// Signals a process, or with a negative number a group. One that is already gone is no error.
pub fn kill(pid: i32, signal: i32) {
    c::kill(pid, signal);
}

/// Whether this process may send signals to that one.
pub fn may_signal(pid: i32) -> bool {
    c::kill(pid, 0) == 0
}

pub fn exists(pid: i32) -> bool {
    check(c::kill(pid, 0)).err().and_then(|error| error.raw_os_error()) != Some(ESRCH)
}

fn block_only(mask: u64) -> SignalSet {
    const SIG_SETMASK: c_int = 2;
    let mut set = [0; 16];
    set[0] = mask;
    // SAFETY: the set is as large as a `sigset_t`, and the old mask is not asked for.
    unsafe { c::sigprocmask(SIG_SETMASK, &set, std::ptr::null_mut()) };
    set
}

pub fn block_all_signals() {
    block_only(u64::MAX);
}

/// Not through the C library, which refuses two signals that its `posix_spawn` leaves ignored.
fn dispose(signal: i32, is_ignored: bool) {
    const SYS_RT_SIGACTION: c_long = if cfg!(target_arch = "aarch64") { 134 } else { 13 };
    let action = [u64::from(is_ignored), 0, 0, 0];
    // SAFETY: the kernel's `sigaction` is four words. The first is the handler, and neither 0 nor 1 runs code.
    unsafe {
        c::syscall(SYS_RT_SIGACTION, c_long::from(signal), &raw const action, 0usize, size_of::<u64>())
    };
}

/// A parent may have ignored SIGCHLD, and the kernel would then collect our children unseen.
pub fn expect_children() {
    dispose(SIGCHLD, false);
}

/// Leaves no signal blocked or ignored, for a program that is about to be executed.
pub fn clear_signals() {
    dispose(SIGPIPE, false);
    block_only(0);
}

/// Resets whatever the host ignored, and returns a descriptor that is readable when a child ends or
/// TERM arrives.
pub fn child_events() -> io::Result<File> {
    (1..=64).for_each(|signal| dispose(signal, signal == SIGPIPE));
    let set = block_only(1 << (SIGCHLD - 1) | 1 << (SIGTERM - 1));
    // SAFETY: the set is as large as a `sigset_t`, and the descriptor that comes back is new.
    unsafe { Ok(File::from_raw_fd(check(c::signalfd(-1, &set, O_NONBLOCK | O_CLOEXEC))?)) }
}

/// Empties [`child_events`], and returns whether it held a TERM from outside the sandbox, as from an
/// engine that stops a container. Such a sender has no pid.
pub fn take_stop_signal(events: &mut File) -> bool {
    let (mut signal, mut is_stopped) = ([0; 128], false);
    while io::Read::read(events, &mut signal).is_ok() {
        is_stopped |= signal[0] == SIGTERM as u8 && signal[12..16] == [0; 4];
    }
    is_stopped
}

/// Waits for a signal, while all are blocked. Returns it unless it only says that a child has changed,
/// or is from the terminal, which has sent it to the child too.
pub fn next_signal() -> Option<i32> {
    const SI_KERNEL: i32 = 0x80;
    let mut info = [0; 32];
    // SAFETY: the set is as large as a `sigset_t`, and a `siginfo_t` is 128 bytes.
    let signal = unsafe { c::sigwaitinfo(&[u64::MAX; 16], &mut info) };
    (signal > 0 && signal != SIGCHLD && info[2] != SI_KERNEL).then_some(signal)
}
