//! The filter for calls that numbers alone do not decide. It hands them to a thread of the guest.
//!
//! The usual filter, which is loaded too, refuses other architectures' calls.

use libc::{ENOSYS, EPERM, c_int, c_long};

use super::{Block, CHMODS, Cases, allow, argument, by_number, encode, if_any_bit, load, refuse, verdict};
use crate::guest::wire::Blob;
use crate::guest::wire::notify::{BrokerSetup, FOR_WRITING, FileCall, Notify};
use crate::guest::wire::supervisor::Subject;

/// Without root, the usual filter has refused the first of these already.
const SET_ID: c_int = (libc::S_ISUID | libc::S_ISGID) as c_int;

/// With the `chmod`s, every call that makes or removes a name, or that opens a file for writing.
const WRITES: &[(c_long, FileCall)] = &[
    (libc::SYS_openat, FileCall::Open { is_at: true }),
    (libc::SYS_mkdirat, FileCall::Mkdir { is_at: true }),
    (libc::SYS_unlinkat, FileCall::Unlink { is_at: true }),
    (SYS_RENAMEAT, FileCall::Rename { is_at: true, has_flags: false }),
    (libc::SYS_renameat2, FileCall::Rename { is_at: true, has_flags: true }),
    (libc::SYS_symlinkat, FileCall::Symlink { is_at: true }),
    (libc::SYS_linkat, FileCall::Link { is_at: true }),
    (libc::SYS_mknodat, FileCall::Other),
    (libc::SYS_utimensat, FileCall::Utimensat),
    // Editors ask before they save.
    (libc::SYS_faccessat, FileCall::Access { is_at: true }),
    (libc::SYS_faccessat2, FileCall::Access { is_at: true }),
];
const SYS_RENAMEAT: c_long = if cfg!(target_arch = "aarch64") { 38 } else { 264 };

#[cfg(target_arch = "x86_64")]
const OLDER_WRITES: &[(c_long, FileCall)] = &[
    (libc::SYS_open, FileCall::Open { is_at: false }),
    (libc::SYS_creat, FileCall::Creat),
    (libc::SYS_mkdir, FileCall::Mkdir { is_at: false }),
    (libc::SYS_unlink, FileCall::Unlink { is_at: false }),
    (libc::SYS_rmdir, FileCall::Rmdir),
    (libc::SYS_rename, FileCall::Rename { is_at: false, has_flags: false }),
    (libc::SYS_symlink, FileCall::Symlink { is_at: false }),
    (libc::SYS_link, FileCall::Link { is_at: false }),
    (libc::SYS_mknod, FileCall::Other),
    (libc::SYS_access, FileCall::Access { is_at: false }),
];
#[cfg(not(target_arch = "x86_64"))]
const OLDER_WRITES: &[(c_long, FileCall)] = &[];

/// `None` if the sandbox needs no such filter. Writes are handed over only where there is a broker, and reads
/// only where it `hides` files, since each then takes some microseconds longer.
pub(in crate::backend) fn compile(
    no_set_id: bool,
    allows_nested: bool,
    hides: bool,
    broker: Option<BrokerSetup>,
) -> Option<Notify> {
    let chmods =
        CHMODS.iter().map(|&(number, subject, mode_at)| (number, FileCall::Chmod { subject, mode_at }));
    let mut calls: Vec<(c_long, FileCall)> = chmods.collect();
    calls.extend(no_set_id.then_some((libc::SYS_openat2, FileCall::Openat2)));
    let fallback =
        filter(&calls, false, false, |call| refuse(if call == FileCall::Openat2 { ENOSYS } else { EPERM }));
    calls.extend((hides && !no_set_id).then_some((libc::SYS_openat2, FileCall::Openat2)));
    let is_wanted = |(_, call): &&(c_long, FileCall)| {
        broker.is_some() || (allows_nested && call.removes_name()) || (hides && call.takes_file())
    };
    calls.extend(WRITES.iter().chain(OLDER_WRITES).filter(is_wanted));
    (no_set_id || hides || broker.is_some()).then(|| Notify {
        filter: filter(&calls, broker.is_some(), hides, |_| vec![verdict(libc::SECCOMP_RET_USER_NOTIF)]),
        calls: calls.iter().map(|(number, call)| (*number as u32, *call)).collect(),
        fallback,
        allows_nested,
        broker,
    })
}

fn filter(
    calls: &[(c_long, FileCall)],
    has_broker: bool,
    hides: bool,
    action: impl Fn(FileCall) -> Block,
) -> Blob {
    let mut cases = Cases::new();
    for &(number, call) in calls {
        let only_if = |at: u8, bits| [argument(at), if_any_bit(bits, action(call)), allow()].concat();
        let test = match call {
            FileCall::Open { is_at } if hides => {
                let without_contents = if_any_bit(libc::O_DIRECTORY | libc::O_PATH, allow());
                [
                    argument(1 + u8::from(is_at)),
                    if_any_bit(FOR_WRITING, action(call)),
                    without_contents,
                    action(call),
                ]
                .concat()
            }
            FileCall::Open { is_at } => only_if(1 + u8::from(is_at), FOR_WRITING),
            FileCall::Access { is_at } => only_if(1 + u8::from(is_at), libc::W_OK),
            FileCall::Chmod { subject, mode_at } if subject == Subject::Descriptor || !has_broker => {
                only_if(mode_at, SET_ID)
            }
            // Without a path, it is about a descriptor.
            FileCall::Utimensat => only_if(1, -1),
            _ => action(call),
        };
        cases.insert(number, test);
    }
    Blob(encode(&[load(0), by_number(cases)].concat()))
}
