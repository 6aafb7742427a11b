//! User ids, and the capabilities that survive a change of them.

use std::ffi::{c_int, c_ulong};
use std::io;

use super::{CAPABILITY_VERSION_3, c, check, control};

pub fn own_ids() -> (u32, u32) {
    (c::getuid(), c::getgid())
}

const PR_CAP_AMBIENT: c_int = 47;

pub fn can_hand_on_capabilities() -> bool {
    const IS_SET: c_ulong = 1;
    control(PR_CAP_AMBIENT, IS_SET, 0).is_ok()
}

/// Becomes another user, and keeps the capabilities, also for the programs that we execute.
pub fn switch_user(uid: u32, gid: u32) -> io::Result<()> {
    const PR_SET_KEEPCAPS: c_int = 8;
    const RAISE: c_ulong = 2;
    control(PR_SET_KEEPCAPS, 1, 0)?;
    check(c::setgid(gid))?;
    check(c::setuid(uid))?;
    let (mut header, mut sets) = ([CAPABILITY_VERSION_3, 0], [[0; 3]; 2]);
    // SAFETY: version 3 of these calls takes two triples: the effective, permitted and inheritable sets.
    unsafe {
        check(c::capget(&mut header, &mut sets))?;
        sets = sets.map(|[_, permitted, _]| [permitted; 3]);
        check(c::capset(&mut header, &sets))?;
    }
    (0..32)
        .filter(|bit| sets[0][1] >> bit & 1 == 1)
        .try_for_each(|bit| control(PR_CAP_AMBIENT, RAISE, bit).map(drop))
}

/// This process has every capability there, once somebody has mapped its ids.
pub fn enter_new_user_namespace() -> io::Result<()> {
    const CLONE_NEWUSER: c_int = 0x1000_0000;
    check(c::unshare(CLONE_NEWUSER)).map(drop)
}
