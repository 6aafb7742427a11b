//! Privileges, seccomp and Landlock.

use std::ffi::{CStr, c_int, c_long, c_ulong};
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::{ENOSYS, EPERM, O_PATH, c, check, control};

/// The version of the calls that read and set capabilities.
pub const CAPABILITY_VERSION_3: u32 = 0x2008_0522;

/// Sets no-new-privileges. `Claim::NoNewPrivileges` checks that it worked.
pub fn forgo_privileges() {
    const PR_SET_NO_NEW_PRIVS: c_int = 38;
    let _ = control(PR_SET_NO_NEW_PRIVS, 1, 0);
}

/// Under no-new-privileges, not even uid 0 gets them back by executing a program.
pub fn drop_capabilities() -> io::Result<()> {
    super::set_capabilities([0; 3])
}

/// The permitted set.
pub fn capabilities() -> io::Result<u64> {
    const SYS_CAPGET: c_long = if cfg!(target_arch = "aarch64") { 90 } else { 125 };
    let (mut header, mut sets) = ([CAPABILITY_VERSION_3, 0], [[u32::MAX; 3]; 2]);
    // SAFETY: these are the version's header, and its two halves of the three sets.
    check(unsafe { c::syscall(SYS_CAPGET, &raw mut header, &raw mut sets) } as c_int)?;
    let [[_, low, _], [_, high, _]] = sets;
    Ok(u64::from(high) << 32 | u64::from(low))
}

pub fn gains_no_privileges() -> bool {
    const PR_GET_NO_NEW_PRIVS: c_int = 39;
    control(PR_GET_NO_NEW_PRIVS, 0, 0).is_ok_and(|flag| flag == 1)
}

/// Loads a seccomp filter, given as the kernel's instructions of eight bytes.
pub fn load_filter(filter: &[u8]) -> io::Result<()> {
    const PR_SET_SECCOMP: c_int = 22;
    const MODE_FILTER: c_ulong = 2;
    let program = [filter.len() / 8, filter.as_ptr().expose_provenance()];
    // SAFETY: that is a little-endian `sock_fprog`, which outlives the call as the instructions do.
    check(unsafe { c::prctl(PR_SET_SECCOMP, MODE_FILTER, &raw const program) }).map(drop)
}

/// Tries a call that our seccomp filter refuses. Seeing that some filter is loaded would prove
/// nothing, since the host may run under one of its own.
pub fn keyring_is_filtered() -> bool {
    const SYS_KEYCTL: c_long = if cfg!(target_arch = "aarch64") { 219 } else { 250 };
    // SAFETY: the operation number is invalid, so an unfiltered call fails too, but with EOPNOTSUPP.
    let result = unsafe { c::syscall(SYS_KEYCTL, c_int::MAX, 0, 0, 0, 0) };
    let error = io::Error::last_os_error().raw_os_error();
    result < 0 && matches!(error, Some(EPERM | ENOSYS))
}

/// Has Landlock refuse connections to Unix sockets that no process of ours listens on.
pub fn close_foreign_sockets(except: &[std::path::PathBuf]) -> io::Result<()> {
    const RESOLVE_UNIX: u64 = 1 << 16;
    /// Any ruleset forbids renames across directories, unless it allows them.
    const REFER: u64 = 1 << 13;
    let ruleset = landlock_ruleset(RESOLVE_UNIX | REFER, 0)?;
    let allowed = except.iter().map(|path| (path.as_path(), RESOLVE_UNIX)).chain([(Path::new("/"), REFER)]);
    for (path, rights) in allowed {
        landlock_allow(&ruleset, &OpenOptions::new().read(true).custom_flags(O_PATH).open(path)?, rights)?;
    }
    landlock_enforce(&ruleset)
}

pub fn landlock_ruleset(rights: u64, scopes: u64) -> io::Result<OwnedFd> {
    const SYS_CREATE_RULESET: c_long = 444;
    // An older kernel accepts the longer structure as long as the fields that it lacks are zero.
    let attributes = [rights, 0, scopes];
    // SAFETY: the attributes outlive the call, the size is theirs, and the descriptor that comes back is new.
    unsafe {
        let fd = c::syscall(SYS_CREATE_RULESET, &raw const attributes, size_of_val(&attributes), 0);
        Ok(OwnedFd::from_raw_fd(check(fd as c_int)?))
    }
}

pub fn landlock_allow(ruleset: &OwnedFd, beneath: &File, rights: u64) -> io::Result<()> {
    const SYS_ADD_RULE: c_long = 445;
    let rule = [rights, beneath.as_raw_fd() as u64];
    // SAFETY: the rule outlives the call, and is no shorter than the kernel's.
    check(unsafe { c::syscall(SYS_ADD_RULE, ruleset.as_raw_fd(), 1, &raw const rule, 0) } as c_int).map(drop)
}

pub fn landlock_enforce(ruleset: &OwnedFd) -> io::Result<()> {
    const SYS_RESTRICT_SELF: c_long = 446;
    // SAFETY: the arguments are numbers.
    check(unsafe { c::syscall(SYS_RESTRICT_SELF, ruleset.as_raw_fd(), 0) } as c_int).map(drop)
}

/// Names the process, and keeps commands, which share our uid, from tracing it or opening its descriptors.
/// Forks inherit both.
pub fn hide(name: &CStr) -> io::Result<()> {
    const PR_SET_NAME: c_int = 15;
    // SAFETY: the name is a C string that outlives the call.
    unsafe { c::prctl(PR_SET_NAME, name.as_ptr()) };
    set_dumpable(false)
}

pub fn set_dumpable(is_dumpable: bool) -> io::Result<()> {
    const PR_SET_DUMPABLE: c_int = 4;
    control(PR_SET_DUMPABLE, is_dumpable.into(), 0).map(drop)
}
