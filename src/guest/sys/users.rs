//! User ids, and the capabilities that survive a change of them.

use std::ffi::{c_int, c_ulong};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::{CAPABILITY_VERSION_3, EPERM, c, check, control};

pub fn own_ids() -> (u32, u32) {
    (c::getuid(), c::getgid())
}

pub fn add_to_umask(bits: u32) {
    c::umask(c::umask(0) | bits);
}

const PR_CAP_AMBIENT: c_int = 47;

pub fn can_hand_on_capabilities() -> bool {
    const IS_SET: c_ulong = 1;
    control(PR_CAP_AMBIENT, IS_SET, 0).is_ok()
}

/// Becomes another user, and keeps the capabilities, also for the programs that we execute.
pub fn switch_user(uid: u32, gid: u32) -> io::Result<()> {
    const RAISE: c_ulong = 2;
    keep_capabilities()?;
    check(c::setgid(gid))?;
    check(c::setuid(uid))?;
    let permitted = super::capabilities()?;
    set_capabilities([permitted; 3])?;
    (0..32)
        .filter(|bit| permitted >> bit & 1 == 1)
        .try_for_each(|bit| control(PR_CAP_AMBIENT, RAISE, bit).map(drop))
}

/// A change of uid then leaves the permitted set alone.
pub fn keep_capabilities() -> io::Result<()> {
    const PR_SET_KEEPCAPS: c_int = 8;
    control(PR_SET_KEEPCAPS, 1, 0).map(drop)
}

/// The calling thread's effective, permitted and inheritable sets. An ambient capability needs the last two.
pub fn set_capabilities(sets: [u64; 3]) -> io::Result<()> {
    let halves = [0, 32].map(|shift| sets.map(|set| (set >> shift) as u32));
    // SAFETY: version 3 of this call takes the two halves of the three sets.
    check(unsafe { c::capset(&mut [CAPABILITY_VERSION_3, 0], &halves) }).map(drop)
}

/// What root gets when it executes a program.
pub fn bounding_set() -> u64 {
    const PR_CAPBSET_READ: c_int = 23;
    let has = |bit: &c_ulong| control(PR_CAPBSET_READ, *bit, 0).is_ok_and(|it| it == 1);
    (0..64).filter(has).map(|bit| 1 << bit).sum()
}

/// Sets the real, effective and saved ids. Where the namespace has one group, the others cannot be changed.
pub fn set_ids(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    // SAFETY: the list is as long as we say.
    match check(unsafe { c::setgroups(groups.len(), groups.as_ptr()) }) {
        Err(error) if error.raw_os_error() != Some(EPERM) => return Err(error),
        _ => check(c::setgid(gid))?,
    };
    check(c::setuid(uid)).map(drop)
}

/// Has the command's process do [`set_ids`] first.
pub fn run_with_ids(command: &mut Command, uid: u32, gid: u32, groups: Vec<u32>) {
    // SAFETY: it only makes system calls.
    unsafe { command.pre_exec(move || set_ids(uid, gid, &groups)) };
}

/// This process has every capability there, once somebody has mapped its ids.
pub fn enter_new_user_namespace() -> io::Result<()> {
    const CLONE_NEWUSER: c_int = 0x1000_0000;
    check(c::unshare(CLONE_NEWUSER)).map(drop)
}
