//! Whether this host lets a guest answer its commands' system calls.

use std::sync::OnceLock;

use rustix::thread::SecureComputingMode;

use super::sys;

pub(in crate::backend) fn has_room_for_broker() -> bool {
    static HAS_ROOM: OnceLock<bool> = OnceLock::new();
    *HAS_ROOM.get_or_init(|| may_read_descendants() && may_listen())
}

/// From 2 on, Yama lets nobody without a capability read another process's memory.
fn may_read_descendants() -> bool {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    scope.map_or(true, |scope| matches!(scope.trim(), "0" | "1"))
}

/// A process can have one listener, and some container runtimes and WSL2 take it.
fn may_listen() -> bool {
    // A filter binds only the thread that loads it.
    let attempt = || rustix::thread::set_no_new_privs(true).and_then(|()| sys::try_listener()).is_ok();
    matches!(rustix::thread::secure_computing_mode(), Ok(SecureComputingMode::Disabled))
        || std::thread::Builder::new().spawn(attempt).is_ok_and(|thread| thread.join().unwrap_or(false))
}
