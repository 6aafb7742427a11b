//! The second filter of a sandbox that has no namespaces: what those would have kept apart is refused
//! here, or referred to the supervisor.

use libc::{EACCES, EAFNOSUPPORT, ENETUNREACH, ENOSYS, EPERM, c_long};

use super::{
    Block, Instruction, SYS_FCHMODAT2, allow, argument, if_any_bit, if_any_of, jump, load, refuse, statement,
    verdict,
};
use crate::guest::wire::supervisor::{Call, Change, Subject};

/// Newer calls than this may be further ways to change a file, as `file_setattr` is.
const LAST_KNOWN: u32 = 462;

const FORBIDDEN: &[&[c_long]] = &[
    // The host's IPC objects.
    &[libc::SYS_shmget, libc::SYS_shmat, libc::SYS_shmctl, libc::SYS_mq_open, libc::SYS_mq_unlink],
    &[libc::SYS_semget, libc::SYS_semop, libc::SYS_semtimedop, libc::SYS_semctl],
    &[libc::SYS_msgget, libc::SYS_msgsnd, libc::SYS_msgrcv, libc::SYS_msgctl],
    // The guest's descriptors.
    &[libc::SYS_pidfd_getfd],
    // Older ways to set times, which no C library uses any more.
    #[cfg(target_arch = "x86_64")]
    &[libc::SYS_utime, libc::SYS_utimes, libc::SYS_futimesat],
];

/// Requests that change a file through a descriptor that is only for reading: its flags, its project,
/// its generation (two numbers), fs-verity and encryption.
const FILE_CHANGING_IOCTLS: [u32; 6] =
    [0x4008_6602, 0x401c_5820, 0x4008_7602, 0x4008_6604, 0x4080_6685, 0x800c_6613];
const TIOCGPTPEER: u32 = 0x5441;
/// These name a process that the kernel is to signal when a descriptor is ready.
const OWNER_IOCTLS: [u32; 2] = [0x8901, 0x8902];
const OWNER_FCNTLS: [i32; 2] = [libc::F_SETOWN, 15];

/// What this kernel's Landlock governs by itself, and what the sandbox may do.
#[derive(Clone, Copy)]
pub(in crate::backend) struct Covered {
    pub truncation: bool,
    pub signals: bool,
    pub unix_sockets: bool,
    pub has_network: bool,
}

/// The calls that always go to the supervisor.
fn referred(covered: Covered) -> Vec<(c_long, Call)> {
    let file = |subject, change, at| Call::File { subject, change, at };
    let relative = |flags_at| Subject::Relative { flags_at };
    let mut calls = vec![
        (libc::SYS_kill, Call::Signal),
        (libc::SYS_openat2, Call::Openat2),
        (libc::SYS_setpriority, Call::Priority { one_process: 0 }),
        (libc::SYS_ioprio_set, Call::Priority { one_process: 1 }),
        (libc::SYS_fchmod, file(Subject::Descriptor, Change::Mode, 1)),
        (libc::SYS_fchmodat, file(relative(None), Change::Mode, 2)),
        (SYS_FCHMODAT2, file(relative(Some(3)), Change::Mode, 2)),
        (libc::SYS_fchown, file(Subject::Descriptor, Change::Owner, 1)),
        (libc::SYS_fchownat, file(relative(Some(4)), Change::Owner, 2)),
        (libc::SYS_utimensat, file(relative(Some(3)), Change::Times, 2)),
        (libc::SYS_setxattr, file(Subject::Path, Change::SetAttribute, 1)),
        (libc::SYS_lsetxattr, file(Subject::Link, Change::SetAttribute, 1)),
        (libc::SYS_fsetxattr, file(Subject::Descriptor, Change::SetAttribute, 1)),
        (libc::SYS_removexattr, file(Subject::Path, Change::RemoveAttribute, 1)),
        (libc::SYS_lremovexattr, file(Subject::Link, Change::RemoveAttribute, 1)),
        (libc::SYS_fremovexattr, file(Subject::Descriptor, Change::RemoveAttribute, 1)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_chmod, file(Subject::Path, Change::Mode, 1)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_chown, file(Subject::Path, Change::Owner, 1)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_lchown, file(Subject::Link, Change::Owner, 1)),
    ];
    calls.extend(
        (!covered.truncation).then_some((libc::SYS_truncate, file(Subject::Path, Change::Length, 1))),
    );
    calls
}

/// The calls whose first argument is a process. With 0 they mean the caller, and need no referring.
const ON_A_PROCESS: [c_long; 11] = [
    libc::SYS_tkill,
    libc::SYS_tgkill,
    libc::SYS_rt_sigqueueinfo,
    libc::SYS_rt_tgsigqueueinfo,
    libc::SYS_prlimit64,
    libc::SYS_sched_setaffinity,
    libc::SYS_sched_setattr,
    libc::SYS_sched_setparam,
    libc::SYS_sched_setscheduler,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
];

/// The filter, and what the supervisor must know of each call that it refers. The usual filter, which is
/// loaded too, refuses other architectures' calls.
pub(in crate::backend) fn compile(covered: Covered) -> (Vec<Instruction>, Vec<(u32, Call)>) {
    let refer = || vec![verdict(libc::SECCOMP_RET_USER_NOTIF)];
    let unless_allowed = |tests: &[Block]| [tests.concat(), allow()].concat();
    let mut calls = referred(covered);
    let mut filter = [load(0), vec![jump(libc::BPF_JGT, LAST_KNOWN, 0, 1)], refuse(ENOSYS)].concat();
    filter.extend(if_any_of(FORBIDDEN.concat(), refuse(EPERM)));
    filter.extend(if_any_of(calls.iter().map(|(call, _)| *call), refer()));
    filter.extend(if_any_of(ON_A_PROCESS, [argument(0), if_any_of([0], allow()), refer()].concat()));
    let attaches = [libc::PTRACE_ATTACH, libc::PTRACE_SEIZE];
    filter
        .extend(if_any_of([libc::SYS_ptrace], unless_allowed(&[argument(0), if_any_of(attaches, refer())])));

    // Should the supervisor be killed, a listener of the sandbox's own could answer in its place.
    let listens = [argument(1), if_any_bit(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as i32, refuse(EPERM))];
    filter.extend(if_any_of([libc::SYS_seccomp], unless_allowed(&listens)));

    let owners = if covered.signals { &[][..] } else { &OWNER_IOCTLS };
    let requests = [
        argument(1),
        if_any_of([TIOCGPTPEER], refer()),
        if_any_of([&FILE_CHANGING_IOCTLS, owners].concat(), refuse(EPERM)),
    ];
    filter.extend(if_any_of([libc::SYS_ioctl], unless_allowed(&requests)));
    if !covered.signals {
        // It looks absent, so programs use `kill`.
        filter.extend(if_any_of([libc::SYS_pidfd_send_signal], refuse(ENOSYS)));
        let commands = [argument(1), if_any_of(OWNER_FCNTLS, refuse(EPERM))];
        filter.extend(if_any_of([libc::SYS_fcntl], unless_allowed(&commands)));
    }
    filter.extend(if_any_of([libc::SYS_openat], opening(2, covered)));
    #[cfg(target_arch = "x86_64")]
    filter.extend(if_any_of([libc::SYS_open], opening(1, covered)));
    filter.extend(sockets(covered));
    filter.extend(allow());

    calls.extend(ON_A_PROCESS.map(|call| (call, Call::Process { at: 0 })));
    calls.extend([(libc::SYS_ptrace, Call::Process { at: 1 }), (libc::SYS_ioctl, Call::TerminalPeer)]);
    (filter, calls.into_iter().map(|(number, call)| (number as u32, call)).collect())
}

fn masked(position: u8, mask: i32) -> Block {
    [argument(position), vec![statement(libc::BPF_ALU | libc::BPF_AND | libc::BPF_K, mask as u32)]].concat()
}

/// Landlock asks for no right where a file is opened for neither reading nor writing, as a device can be
/// for `ioctl`. And at first it let a file that is opened for reading be truncated.
fn opening(flags_at: u8, covered: Covered) -> Block {
    const NEITHER: i32 = 3;
    let mut refused = vec![NEITHER, NEITHER | libc::O_TRUNC];
    refused.extend((!covered.truncation).then_some(libc::O_RDONLY | libc::O_TRUNC));
    [masked(flags_at, NEITHER | libc::O_TRUNC), if_any_of(refused, refuse(EACCES)), allow()].concat()
}

/// A connected pair of stream sockets leads nowhere else, and event loops need one. A datagram socket
/// can send to any address.
fn sockets(covered: Covered) -> Block {
    let only_if = |is_allowed, errno| if is_allowed { allow() } else { refuse(errno) };
    let families = [
        argument(0),
        if_any_of([libc::AF_UNIX], only_if(covered.unix_sockets, EACCES)),
        if_any_of([libc::AF_INET, libc::AF_INET6], only_if(covered.has_network, ENETUNREACH)),
        only_if(covered.has_network, EAFNOSUPPORT),
    ];
    let pairs = [
        masked(1, 0xf),
        if_any_of([libc::SOCK_STREAM, libc::SOCK_SEQPACKET], allow()),
        only_if(covered.unix_sockets, EACCES),
    ];
    [if_any_of([libc::SYS_socket], families.concat()), if_any_of([libc::SYS_socketpair], pairs.concat())]
        .concat()
}
