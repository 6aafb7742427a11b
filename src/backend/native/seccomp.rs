//! The system calls that a sandbox may not make, each with its reason.
//!
//! Namespaces and Landlock do the confining. This filter closes the doors that they leave open, and
//! the parts of the kernel where most escapes have been found. It refuses with an error and does not
//! kill, so that programs can fall back.

use std::collections::BTreeMap;

use libc::{EAFNOSUPPORT, ENOSYS, EPERM, c_int, c_long};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

/// Numbers that the libc crate does not have on every architecture.
const SYS_FCHMODAT2: c_long = 452;
const SYS_OPEN_TREE_ATTR: c_long = 467;

const FORBIDDEN: &[&[c_long]] = &[
    // The kernel's keyrings belong to the user, not to a namespace.
    &[libc::SYS_keyctl, libc::SYS_add_key, libc::SYS_request_key],
    // Rearranging mounts could uncover what a guard covers.
    &[libc::SYS_mount, libc::SYS_umount2, libc::SYS_pivot_root, libc::SYS_setns, libc::SYS_mount_setattr],
    &[libc::SYS_open_tree, SYS_OPEN_TREE_ATTR, libc::SYS_move_mount, libc::SYS_fsopen, libc::SYS_fspick],
    // Opens a file without walking a path to it.
    &[libc::SYS_open_by_handle_at],
    // The usual tools of kernel exploits, which few other programs need.
    &[libc::SYS_bpf, libc::SYS_perf_event_open, libc::SYS_userfaultfd],
    // The host's log.
    &[libc::SYS_syslog],
];

/// Calls whose arguments a filter cannot read. They look absent, so programs use the older ones.
const OPAQUE: &[c_long] = &[libc::SYS_clone3, libc::SYS_openat2, libc::SYS_io_uring_setup];

/// Calls that give a file its mode: the mode's position, and that of the open flags if there are any.
const MODE_SETTERS: &[(c_long, u8, Option<u8>)] = &[
    (libc::SYS_fchmod, 1, None),
    (libc::SYS_fchmodat, 2, None),
    (SYS_FCHMODAT2, 2, None),
    (libc::SYS_mknodat, 2, None),
    (libc::SYS_openat, 3, Some(2)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_creat, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mknod, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 2, Some(1)),
];

type Rules = BTreeMap<c_long, Vec<SeccompRule>>;
type Test = (u8, SeccompCmpOp, u64);

/// What only some sandboxes are denied.
#[derive(Clone, Copy)]
pub(super) struct Extras {
    /// For root's files. Others keep the bit, since shared project directories carry it, and tools copy
    /// a directory's mode.
    pub no_setgid: bool,
    /// Where the affinity is what limits the CPUs.
    pub no_affinity: bool,
}

pub(super) fn compile(extras: Extras) -> Result<BpfProgram, BackendError> {
    let mut program = refuse_x32();
    for (rules, errno) in [(forbidden(extras)?, EPERM), (families()?, EAFNOSUPPORT), (always(OPAQUE), ENOSYS)]
    {
        let refusal = SeccompAction::Errno(errno as u32);
        let filter =
            SeccompFilter::new(rules, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into()?)?;
        // Each part ends by allowing the calls that it does not name. Without that last instruction
        // they go on to the next part, and one filter costs a third of what three would to load.
        program.pop();
        program.extend(BpfProgram::try_from(filter)?);
    }
    Ok(program)
}

fn always(calls: &[c_long]) -> Rules {
    calls.iter().map(|call| (*call, Vec::new())).collect()
}

fn rule(tests: impl IntoIterator<Item = Test>) -> Result<SeccompRule, BackendError> {
    // The kernel ignores the upper half of each of these arguments, and so must we.
    let condition =
        |(index, operator, value)| SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, value);
    SeccompRule::new(tests.into_iter().map(condition).collect::<Result<_, _>>()?)
}

fn has_bits(index: u8, bits: c_int) -> Test {
    (index, SeccompCmpOp::MaskedEq(bits as u64), bits as u64)
}

fn forbidden(extras: Extras) -> Result<Rules, BackendError> {
    let mut rules = always(&FORBIDDEN.concat());
    rules.extend(extras.no_affinity.then_some((libc::SYS_sched_setaffinity, Vec::new())));
    // A new user namespace gives capabilities back, and with them most of the kernel's attack surface.
    for call in [libc::SYS_clone, libc::SYS_unshare] {
        rules.insert(call, vec![rule([has_bits(0, libc::CLONE_NEWUSER)])?]);
    }
    // These type into a terminal.
    let requests =
        [libc::TIOCSTI, libc::TIOCLINUX].map(|request| rule([(1, SeccompCmpOp::Eq, request as _)]));
    rules.insert(libc::SYS_ioctl, requests.into_iter().collect::<Result<_, _>>()?);
    // A set-id program left in the workspace would give its owner's rights to any user of the host.
    let set_id = [libc::S_ISUID, libc::S_ISGID];
    for bit in &set_id[..if extras.no_setgid { 2 } else { 1 }] {
        for (call, mode, flags) in MODE_SETTERS {
            let (sets_bit, rules) = (has_bits(*mode, *bit as c_int), rules.entry(*call).or_default());
            match flags {
                None => rules.push(rule([sets_bit])?),
                // The mode counts, and is initialised, only when a file is made.
                Some(flags) => {
                    for makes in [libc::O_CREAT, libc::O_TMPFILE] {
                        rules.push(rule([has_bits(*flags, makes), sets_bit.clone()])?);
                    }
                }
            }
        }
    }
    Ok(rules)
}

/// Other families are either outside the network namespace (vsock reaches the hypervisor) or load
/// rarely used modules.
fn families() -> Result<Rules, BackendError> {
    let usual = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
    let unusual_family = rule(usual.map(|family| (0, SeccompCmpOp::Ne, family as u64)))?;
    let unusual_netlink = rule([
        (0, SeccompCmpOp::Eq, libc::AF_NETLINK as u64),
        (2, SeccompCmpOp::Ne, libc::NETLINK_ROUTE as u64),
        (2, SeccompCmpOp::Ne, libc::NETLINK_SOCK_DIAG as u64),
    ])?;
    Ok([
        (libc::SYS_socket, vec![unusual_family.clone(), unusual_netlink]),
        (libc::SYS_socketpair, vec![unusual_family]),
    ]
    .into())
}

/// The x32 calls pass for x86-64 ones but have other numbers, so they would slip past every rule.
fn refuse_x32() -> BpfProgram {
    const X32_BIT: u32 = 0x4000_0000;
    let instruction = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    vec![
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, X32_BIT, 1),
        instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | ENOSYS as u32, 0),
        instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ]
}
