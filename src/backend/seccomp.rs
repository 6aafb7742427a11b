//! The system calls that a sandbox may not make, each with its reason.
//!
//! Namespaces and Landlock do the confining. This filter closes the doors that they leave open, and
//! the parts of the kernel where most escapes have been found. It refuses with an error and does not
//! kill, so that programs can fall back.
//!
//! The kernel compiles the filter at every launch, in a time that grows with its length. `seccompiler`
//! makes five times as many instructions of these rules, and lets x32 calls past them.

pub(super) mod notify;
pub(super) mod unshared;

use std::collections::BTreeMap;

use libc::{EAFNOSUPPORT, ENOSYS, EPERM, c_int, c_long};

use crate::guest::wire::supervisor::Subject;

/// Numbers that the libc crate does not have on every architecture.
const SYS_FCHMODAT2: c_long = 452;
const SYS_SETXATTRAT: c_long = 463;
const SYS_OPEN_TREE_ATTR: c_long = 467;
const F_SETSIG: c_int = 10;

const FORBIDDEN: &[&[c_long]] = &[
    // The kernel's keyrings belong to the user, not to a namespace.
    &[libc::SYS_keyctl, libc::SYS_add_key, libc::SYS_request_key],
    &[libc::SYS_setns],
    // Opens a file without walking a path to it.
    &[libc::SYS_open_by_handle_at],
    // The usual tools of kernel exploits, which few other programs need.
    &[libc::SYS_bpf, libc::SYS_perf_event_open, libc::SYS_userfaultfd],
    // The host's log.
    &[libc::SYS_syslog],
];

/// Rearranging mounts could uncover what a guard covers. In a nested user namespace, the kernel locks ours.
const MOUNTS: [c_long; 3] = [libc::SYS_mount, libc::SYS_umount2, libc::SYS_pivot_root];
const NEWER_MOUNTS: [c_long; 6] = [
    libc::SYS_mount_setattr,
    libc::SYS_open_tree,
    SYS_OPEN_TREE_ATTR,
    libc::SYS_move_mount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
];

const SET_ATTRIBUTES: [c_long; 4] =
    [libc::SYS_setxattr, libc::SYS_lsetxattr, libc::SYS_fsetxattr, SYS_SETXATTRAT];

/// Calls whose arguments a filter cannot read. They look absent, so programs use the older ones. Some have no
/// older way than `openat2`, which is therefore left to [`notify`].
const OPAQUE: &[c_long] = &[libc::SYS_clone3, libc::SYS_io_uring_setup];

/// Calls that make a file: the mode's position, and that of the open flags if there are any.
const MAKERS: &[(c_long, u8, Option<u8>)] = &[
    (libc::SYS_mknodat, 2, None),
    (libc::SYS_openat, 3, Some(2)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_creat, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mknod, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 2, Some(1)),
];

/// Calls that change a mode: how they name the file, and the mode's position.
const CHMODS: &[(c_long, Subject, u8)] = &[
    (libc::SYS_fchmod, Subject::Descriptor, 1),
    (libc::SYS_fchmodat, Subject::Relative { flags_at: None }, 2),
    (SYS_FCHMODAT2, Subject::Relative { flags_at: Some(3) }, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, Subject::Path, 1),
];

/// What only some sandboxes are denied.
#[derive(Clone, Copy)]
pub(super) struct Extras {
    /// For all but those with root, whose package managers set it.
    pub no_set_id: bool,
    /// Where the affinity is what limits the CPUs.
    pub no_affinity: bool,
    /// Present if programs may make user namespaces, and mount in them.
    pub nesting: Option<Nesting>,
}

/// What a nested namespace's capabilities would let reach the host, and so is denied.
#[derive(Clone, Copy)]
pub(super) struct Nesting {
    /// Its root can mount the cgroup that it is in, and change that if it is the same user's.
    pub no_cgroups: bool,
    /// Its root can give a file capabilities. Where the sandbox's files are root's, those would hold on the host.
    pub no_attributes: bool,
}

/// The kernel's `sock_filter`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Instruction {
    code: u16,
    skip_if_true: u8,
    skip_if_false: u8,
    operand: u32,
}

/// A piece of a filter that ends in a verdict on every path, or else falls out at its end.
type Block = Vec<Instruction>;

/// What judges each call, by its number. Each block ends in a verdict on every path.
type Cases = BTreeMap<c_long, Block>;

const ARCHITECTURE: u32 = if cfg!(target_arch = "aarch64") { 0xc000_00b7 } else { 0xc000_003e };
/// Calls with this bit pass for x86-64 ones, but have other numbers.
const X32: c_int = 0x4000_0000;

pub(super) fn compile(extras: Extras) -> Vec<Instruction> {
    let unless_allowed = |test: Block| [test, allow()].concat();
    // A 32-bit program's calls have other numbers too, and none of them could be allowed.
    let native_only = vec![jump(libc::BPF_JEQ, ARCHITECTURE, 1, 0), verdict(libc::SECCOMP_RET_KILL_PROCESS)];
    let mut cases = Cases::new();
    let mut judge =
        |calls: &[c_long], block: Block| cases.extend(calls.iter().map(|call| (*call, block.clone())));

    // A set-id program left in the workspace would give its owner's rights to any user of the host.
    // Directories may have the setgid bit, so a `chmod` with that one is left to [`notify`] too.
    let made = MAKERS.iter().map(|&(call, mode, flags)| (call, mode, flags, libc::S_ISUID | libc::S_ISGID));
    let changed = CHMODS.iter().map(|&(call, _, mode)| (call, mode, None, libc::S_ISUID));
    for (call, mode, flags, bits) in made.chain(changed).filter(|_| extras.no_set_id) {
        let mut test = [argument(mode), if_any_bit(bits as c_int, refuse(EPERM))].concat();
        if let Some(flags) = flags {
            // The mode counts, and is initialised, only when a file is made.
            test = [argument(flags), if_any_bit(libc::O_CREAT | libc::O_TMPFILE & !libc::O_DIRECTORY, test)]
                .concat();
        }
        judge(&[call], unless_allowed(test));
    }
    // These type into a terminal.
    let injects =
        [argument(1), if_any_of([libc::TIOCSTI, libc::TIOCLINUX].map(|it| it as u32), refuse(EPERM))];
    judge(&[libc::SYS_ioctl], unless_allowed(injects.concat()));
    // With either as the signal for I/O, a stopped sandbox could wake while nothing watches it.
    let wakes = [argument(2), if_any_of([libc::SIGCONT, libc::SIGKILL], refuse(EPERM))];
    let wakes = [argument(1), if_any_of([F_SETSIG], wakes.concat())];
    judge(&[libc::SYS_fcntl], unless_allowed(wakes.concat()));
    // A new user namespace gives capabilities back, and with them most of the kernel's attack surface.
    let namespaces = match extras.nesting {
        None => libc::CLONE_NEWUSER,
        Some(Nesting { no_cgroups: true, .. }) => libc::CLONE_NEWCGROUP,
        Some(_) => 0,
    };
    let nests = [argument(0), if_any_bit(namespaces, refuse(EPERM))];
    judge(&[libc::SYS_clone, libc::SYS_unshare], unless_allowed(nests.concat()));
    judge(&[libc::SYS_socket, libc::SYS_socketpair], usual_families());

    let affinity = extras.no_affinity.then_some(libc::SYS_sched_setaffinity);
    let (mut forbidden, mut absent) = (FORBIDDEN.concat(), OPAQUE.to_vec());
    match extras.nesting {
        None => forbidden.extend(MOUNTS.into_iter().chain(NEWER_MOUNTS)),
        Some(_) => absent.extend(NEWER_MOUNTS),
    }
    if extras.nesting.is_some_and(|it| it.no_attributes) {
        judge(&SET_ATTRIBUTES, refuse(libc::EOPNOTSUPP));
    }
    forbidden.extend(affinity);
    judge(&forbidden, refuse(EPERM));
    judge(&absent, refuse(ENOSYS));
    [load(4), native_only, load(0), if_any_bit(X32, refuse(ENOSYS)), by_number(cases)].concat()
}

/// Goes to the case for the number that was loaded, and allows a call that has none. It is a binary search, since
/// the kernel loads a filter by running it for every number, to learn which calls it need never ask about.
fn by_number(mut cases: Cases) -> Block {
    const FEW: usize = 4;
    let Some(&middle) = cases.keys().nth(cases.len() / 2).filter(|_| cases.len() > FEW) else {
        return cases.into_iter().flat_map(|(call, block)| if_any_of([call], block)).chain(allow()).collect();
    };
    let above = by_number(cases.split_off(&middle));
    let below = by_number(cases);
    [vec![jump(libc::BPF_JGE, middle as u32, below.len(), 0)], below, above].concat()
}

/// The filter as a guest takes it.
pub(super) fn encode(filter: &[Instruction]) -> Vec<u8> {
    let bytes = |it: &Instruction| {
        [&it.code.to_le_bytes()[..], &[it.skip_if_true, it.skip_if_false], &it.operand.to_le_bytes()].concat()
    };
    filter.iter().flat_map(bytes).collect()
}

/// Other families are either outside the network namespace (vsock reaches the hypervisor) or load
/// rarely used modules.
fn usual_families() -> Block {
    let netlink = [
        argument(2),
        if_any_of([libc::NETLINK_ROUTE, libc::NETLINK_SOCK_DIAG], allow()),
        refuse(EAFNOSUPPORT),
    ];
    let usual = if_any_of([libc::AF_UNIX, libc::AF_INET, libc::AF_INET6], allow());
    [argument(0), usual, if_any_of([libc::AF_NETLINK], netlink.concat()), refuse(EAFNOSUPPORT)].concat()
}

fn jump(test: u32, operand: u32, skip_if_true: usize, skip_if_false: usize) -> Instruction {
    let code = (libc::BPF_JMP | libc::BPF_K | test) as u16;
    Instruction { code, skip_if_true: skip_if_true as u8, skip_if_false: skip_if_false as u8, operand }
}

fn statement(code: u32, operand: u32) -> Instruction {
    Instruction { code: code as u16, skip_if_true: 0, skip_if_false: 0, operand }
}

fn verdict(action: u32) -> Instruction {
    statement(libc::BPF_RET | libc::BPF_K, action)
}

fn allow() -> Block {
    vec![verdict(libc::SECCOMP_RET_ALLOW)]
}

fn refuse(errno: c_int) -> Block {
    vec![verdict(libc::SECCOMP_RET_ERRNO | errno as u32)]
}

/// Loads a word of the kernel's `seccomp_data`.
fn load(offset: u32) -> Block {
    vec![statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset)]
}

/// The lower half only: the kernel ignores the upper half of these arguments, and so must we.
fn argument(index: u8) -> Block {
    load(16 + 8 * u32::from(index))
}

fn if_any_bit(bits: c_int, then: Block) -> Block {
    [vec![jump(libc::BPF_JSET, bits as u32, 0, then.len())], then].concat()
}

fn if_any_of(values: impl IntoIterator<Item = impl Into<i64>>, then: Block) -> Block {
    let values: Vec<i64> = values.into_iter().map(Into::into).collect();
    let test = |(value, left): (&i64, usize)| {
        jump(libc::BPF_JEQ, *value as u32, left, if left == 0 { then.len() } else { 0 })
    };
    [values.iter().zip((0..values.len()).rev()).map(test).collect(), then.clone()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_each_case_and_allows_the_rest() {
        let has_case = |number: c_long| number % 7 < 2;
        let case = |number: c_long| if has_case(number) { refuse(number as c_int) } else { allow() };
        let filter = by_number((0..100).filter(|it| has_case(*it)).map(|it| (it, case(it))).collect());
        for number in 0..100 {
            let mut at = 0;
            while u32::from(filter[at].code) != libc::BPF_RET {
                let Instruction { code, skip_if_true, skip_if_false, operand } = filter[at];
                let is_split = u32::from(code) == libc::BPF_JMP | libc::BPF_JGE;
                let holds = if is_split { number >= operand } else { number == operand };
                at += 1 + usize::from(if holds { skip_if_true } else { skip_if_false });
            }
            assert_eq!(filter[at], case(c_long::from(number))[0]);
        }
    }

    #[test]
    fn every_jump_fits_its_byte() {
        for nesting in [None, Some(Nesting { no_cgroups: true, no_attributes: true })] {
            assert!(compile(Extras { no_set_id: true, no_affinity: true, nesting }).len() < 256);
        }
    }
}
