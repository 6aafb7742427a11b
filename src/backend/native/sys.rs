//! The system calls that rustix lacks, and the one place where a process is cloned.
//!
//! Everything here but [`Child`], [`Spawned`] and the last four may run between clone and exec. So it never
//! allocates, and it stays away from the C library, whose `errno` the child would share with its parent.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::Arc;

use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType};
use rustix::process::Pid;
use rustix::thread::UnshareFlags;

use super::low_descriptor::Loan;

const STACK_BYTES: usize = 256 << 10;
/// The guest's stdin, stdout, stderr, link and socket to the git broker.
pub(super) const GUEST_DESCRIPTORS: usize = 5;

/// # Safety
///
/// The arguments must be what the kernel expects for this call.
unsafe fn syscall<const N: usize>(number: c_long, given: [usize; N]) -> Result<usize> {
    let [a, b, c, d, e]: [usize; 5] = std::array::from_fn(|at| given.get(at).copied().unwrap_or_default());
    let result: isize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: this is the architecture's calling convention, and the caller vouches for the arguments.
    unsafe {
        std::arch::asm!(
            "syscall", inlateout("rax") number as isize => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e,
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: this is the architecture's calling convention, and the caller vouches for the arguments.
    unsafe {
        std::arch::asm!(
            "svc 0", in("x8") number, inlateout("x0") a as isize => result,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, options(nostack),
        );
    }
    if (-4095..0).contains(&result) {
        Err(Errno::from_raw_os_error(-result as i32))
    } else {
        Ok(result as usize)
    }
}

fn number(fd: BorrowedFd<'_>) -> usize {
    fd.as_raw_fd() as usize
}

fn address<T: ?Sized>(value: &T) -> usize {
    ptr::from_ref(value).expose_provenance()
}

/// A process that shares our memory until it executes a program or exits. A fork would copy the page
/// tables, at a cost that grows with the host.
pub(super) struct Child {
    pub pid: Pid,
    pub pidfd: OwnedFd,
}

/// What a child does with its end of a socket.
///
/// It must not allocate, lock, unwind or use a thread's own data, since our threads go on running, and it must
/// return or execute a program once its socket has ended. It starts with every signal blocked, and with no other
/// descriptor: one of ours may be another sandbox's lifeline.
pub(super) trait Body: Send + Sync + 'static {
    fn run(&self, socket: BorrowedFd<'_>) -> Result<()>;
}

/// Our end of a child's socket, and what the child uses of our memory. Dropping it waits until the child is done
/// with that.
pub(super) struct Spawned<T> {
    socket: OwnedFd,
    /// With the number of the child's end, and whether the child starts on our own table of descriptors.
    start: Arc<(T, RawFd, bool)>,
    stack: Vec<u128>,
}

impl<T> Drop for Spawned<T> {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Write);
        let receive = || rustix::net::recv(&self.socket, &mut [0; 64], RecvFlags::empty());
        while matches!(receive(), Ok((1.., _)) | Err(Errno::INTR | Errno::CONNRESET)) {}
    }
}

impl<T> Spawned<T> {
    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub fn body(&self) -> &T {
        &self.start.0
    }
}

impl Child {
    /// Runs `body` in a new process.
    pub fn spawn<T: Body>(flags: c_int, body: T) -> Result<(Self, Spawned<T>)> {
        extern "C" fn enter<T: Body>(start: *mut c_void) -> c_int {
            // SAFETY: this is the `start` below, which outlives the child's use of it. From the first
            // call on, its descriptor table is a copy, and it never returns to the owners of what it closes.
            let outcome = unsafe {
                let &(ref body, number, is_awaited) = &*start.cast::<(T, RawFd, bool)>();
                let socket = BorrowedFd::borrow_raw(number);
                let tell =
                    |_| if is_awaited { rustix::net::send(socket, &[0], SendFlags::NOSIGNAL) } else { Ok(0) };
                let above = [number as usize + 1, u32::MAX as usize, libc::CLOSE_RANGE_UNSHARE as usize];
                syscall(libc::SYS_close_range, above)
                    .and_then(tell)
                    .and_then(|_| syscall(libc::SYS_close_range, [0, number as usize - 1]))
                    .and_then(|_| body.run(socket))
            };
            outcome.is_err().into()
        }

        let (socket, low) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        // Out of the way of the numbers that `execute` assigns.
        let theirs = rustix::io::fcntl_dupfd_cloexec(low, GUEST_DESCRIPTORS as RawFd)?;
        let stack = Vec::with_capacity(STACK_BYTES / size_of::<u128>());
        let loan = Loan::of(theirs.as_fd(), GUEST_DESCRIPTORS as RawFd);
        let (number, flags) = match &loan {
            Some(loan) => (loan.number, flags | libc::CLONE_FILES),
            None => (theirs.as_raw_fd(), flags),
        };
        let mut spawned = Spawned { socket, start: Arc::new((body, number, loan.is_some())), stack };
        let (start, stack) =
            (Arc::as_ptr(&spawned.start).cast_mut().cast(), spawned.stack.spare_capacity_mut());
        // SAFETY: the stack and `start` are on the heap, and are freed only after `spawned` has seen the socket end.
        // The kernel closes the child's end only after the child has let go of our memory.
        let child = unsafe { Self::start(flags | libc::SIGCHLD, enter::<T>, stack, start) };
        // In either case the loan is over before `spawned` can be dropped, which waits for the socket's end.
        match (loan, &child) {
            (Some(loan), Ok(child)) => loan.end(&spawned.socket, &child.pidfd),
            unused => drop(unused),
        }
        drop(theirs);
        Ok((child?, spawned))
    }

    /// A child that has ended at once in a new user namespace, which lasts until it is collected. It
    /// sends no signal, so nothing but a wait with `__WALL` collects it.
    pub fn hold_user_namespace() -> Result<Self> {
        extern "C" fn end(_: *mut c_void) -> c_int {
            0
        }
        let mut stack = [MaybeUninit::uninit(); 256];
        let flags = libc::CLONE_NEWUSER | libc::CLONE_FILES | libc::CLONE_VFORK;
        // SAFETY: this thread stands still until the child has ended.
        unsafe { Self::start(flags, end, &mut stack, ptr::null_mut()) }
    }

    /// # Safety
    ///
    /// The stack, and what `argument` points to, must outlive the child's use of our memory.
    unsafe fn start(
        flags: c_int,
        enter: extern "C" fn(*mut c_void) -> c_int,
        stack: &mut [MaybeUninit<u128>],
        argument: *mut c_void,
    ) -> Result<Self> {
        let (top, flags) = (stack.as_mut_ptr_range().end.cast(), flags | libc::CLONE_VM | libc::CLONE_PIDFD);
        let mut pidfd: RawFd = -1;
        // SAFETY: the signal sets are filled in before they are read, and with every signal blocked, none
        // of the host's handlers can run in the child. The caller vouches for the rest.
        let (pid, error) = unsafe {
            let (mut all, mut former) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), former.as_mut_ptr());
            let cloned =
                (libc::clone(enter, top, flags, argument, &raw mut pidfd), std::io::Error::last_os_error());
            libc::pthread_sigmask(libc::SIG_SETMASK, former.as_ptr(), ptr::null_mut());
            cloned
        };
        let pid =
            Pid::from_raw(pid.max(0)).ok_or_else(|| Errno::from_io_error(&error).unwrap_or(Errno::INVAL))?;
        // SAFETY: a successful clone stored a new descriptor there.
        Ok(Self { pid, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } })
    }
}

/// In a child: executes `program` with `descriptors` from 0 up, and no variables.
pub(super) fn execute(
    program: OwnedFd,
    name: &CStr,
    descriptors: [OwnedFd; GUEST_DESCRIPTORS],
) -> Result<()> {
    // Everything moves out of the way first, since any of them may sit on a number that is needed.
    let lift = |fd| rustix::io::fcntl_dupfd_cloexec(fd, GUEST_DESCRIPTORS as RawFd);
    let (program, lifted) = (lift(program)?, descriptors.map(lift));
    for (wanted, fd) in lifted.into_iter().enumerate() {
        // SAFETY: the child's table is a copy, and nothing that is used from here on has this number.
        unsafe { syscall(libc::SYS_dup3, [number(fd?.as_fd()), wanted]) }?;
    }
    let (argv, envp) = ([name.as_ptr(), ptr::null()], [ptr::null::<c_void>()]);
    let arguments =
        [number(program.as_fd()), address(c""), address(&argv), address(&envp), libc::AT_EMPTY_PATH as usize];
    // SAFETY: both lists end with a null pointer, and all that they point to outlives the call.
    unsafe { syscall(libc::SYS_execveat, arguments) }.map(drop)
}

/// Adds flags to a mount, and with `recursive` to those below it, and stops it from propagating.
pub(super) fn restrict_mount(
    mount: BorrowedFd<'_>,
    flags: u64,
    idmap: Option<BorrowedFd<'_>>,
    recursive: bool,
) -> Result<()> {
    let attributes = libc::mount_attr {
        attr_set: flags | idmap.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        // A clone of a shared mount is its peer: what we mounted on it would show up on the host.
        propagation: libc::MS_PRIVATE,
        userns_fd: idmap.map_or(0, |fd| number(fd) as u64),
    };
    set_attributes(mount, &attributes, recursive)
}

/// Has the calling thread, and the children that it makes, run as soon as they wake on a busy machine. They get
/// no more CPU time by it. Before Linux 6.12 it has no effect.
pub(crate) fn shorten_time_slice() {
    const KEEP_POLICY: u64 = 8;
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: 0,
        sched_flags: KEEP_POLICY,
        sched_nice: rustix::process::getpriority_process(None).unwrap_or_default(),
        sched_priority: 0,
        // In nanoseconds, and the least that the kernel takes.
        sched_runtime: 100_000,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the attributes outlive the call, and state their own size.
    let _ = unsafe { syscall(libc::SYS_sched_setattr, [0, address(&attributes), 0]) };
}

/// Makes one mount writable again.
pub(super) fn unseal_mount(mount: BorrowedFd<'_>) -> Result<()> {
    let attributes =
        libc::mount_attr { attr_set: 0, attr_clr: libc::MOUNT_ATTR_RDONLY, propagation: 0, userns_fd: 0 };
    set_attributes(mount, &attributes, false)
}

fn set_attributes(mount: BorrowedFd<'_>, attributes: &libc::mount_attr, recursive: bool) -> Result<()> {
    let at = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let arguments = [number(mount), address(c""), at as usize, address(attributes), size_of_val(attributes)];
    // SAFETY: the path and the attributes outlive the call, and the size is theirs.
    unsafe { syscall(libc::SYS_mount_setattr, arguments) }.map(drop)
}

/// In a child: gives it namespaces of its own.
pub(super) fn unshare(namespaces: UnshareFlags) -> Result<()> {
    // SAFETY: the descriptor table stays as it is, which is what could make this call unsound.
    unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }
}

/// The version of Landlock that the kernel speaks.
pub(super) fn landlock_abi() -> Result<u32> {
    const VERSION: usize = 1;
    // SAFETY: with this flag the kernel reads no memory.
    unsafe { syscall(libc::SYS_landlock_create_ruleset, [0, 0, VERSION]) }.map(|abi| abi as u32)
}

pub(super) fn landlock_ruleset(file_rights: u64, scopes: u64) -> Result<OwnedFd> {
    // An older kernel accepts the longer structure as long as the fields that it lacks are zero.
    let attributes = [file_rights, 0, scopes];
    // SAFETY: the attributes outlive the call, the size is theirs, and the descriptor that comes back is new.
    unsafe {
        let fd =
            syscall(libc::SYS_landlock_create_ruleset, [address(&attributes), size_of_val(&attributes)])?;
        Ok(OwnedFd::from_raw_fd(fd as RawFd))
    }
}

pub(super) fn landlock_allow(ruleset: BorrowedFd<'_>, beneath: BorrowedFd<'_>, rights: u64) -> Result<()> {
    const PATH_BENEATH: usize = 1;
    #[repr(C, packed)]
    struct Rule(u64, RawFd);
    let rule = Rule(rights, beneath.as_raw_fd());
    // SAFETY: the rule has the kernel's layout and outlives the call.
    unsafe { syscall(libc::SYS_landlock_add_rule, [number(ruleset), PATH_BENEATH, address(&rule)]) }.map(drop)
}

pub(super) fn landlock_enforce(ruleset: BorrowedFd<'_>) -> Result<()> {
    // SAFETY: the argument is a number.
    unsafe { syscall(libc::SYS_landlock_restrict_self, [number(ruleset)]) }.map(drop)
}

pub(super) fn load_filter(filter: &[crate::backend::seccomp::Instruction]) -> Result<()> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut().cast() };
    // SAFETY: the instructions have the kernel's layout, and it copies them without writing.
    unsafe { syscall(libc::SYS_seccomp, [libc::SECCOMP_SET_MODE_FILTER as usize, 0, address(&program)]) }
        .map(drop)
}

/// Loads a filter that allows everything into the calling thread, to see whether it can have a listener.
pub(super) fn try_listener() -> Result<OwnedFd> {
    let mut allow =
        libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
    let program = libc::sock_fprog { len: 1, filter: &raw mut allow };
    let arguments = [
        libc::SECCOMP_SET_MODE_FILTER as usize,
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as usize,
        address(&program),
    ];
    // SAFETY: the instruction outlives the call, and the descriptor that comes back is new.
    unsafe { syscall(libc::SYS_seccomp, arguments).map(|fd| OwnedFd::from_raw_fd(fd as RawFd)) }
}

/// Leaves only these in the bounding set. The other sets are emptied by executing a program under a non-zero uid.
pub(super) fn drop_capability_bounds(kept: u64) -> Result<()> {
    for capability in (0..64).filter(|bit| kept >> bit & 1 == 0) {
        // SAFETY: the arguments are numbers.
        match unsafe { syscall(libc::SYS_prctl, [libc::PR_CAPBSET_DROP as usize, capability]) } {
            Err(Errno::INVAL) => break,
            other => other.map(drop)?,
        }
    }
    Ok(())
}

/// Stops as Ctrl-Z would stop a process with no handler, and returns once it is continued. In an orphaned process
/// group, which no shell could continue, the kernel discards the signal. `whole_job` sends it to that group too.
pub(crate) fn stop_as_job(whole_job: bool) {
    // SAFETY: all zeros are the default action, and the handler that is put back is the one that was there.
    unsafe {
        let (mut action, mut former): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        // Ignored at first, since another thread might take the group's signal only after we have gone on.
        action.sa_sigaction = libc::SIG_IGN;
        libc::sigaction(libc::SIGTSTP, &action, &mut former);
        if former.sa_sigaction != libc::SIG_IGN {
            if whole_job {
                libc::kill(0, libc::SIGTSTP);
            }
            libc::signal(libc::SIGTSTP, libc::SIG_DFL);
            libc::raise(libc::SIGTSTP);
        }
        libc::sigaction(libc::SIGTSTP, &former, ptr::null_mut());
    }
}

/// Keeps glibc to one malloc arena. Call it before any thread starts.
pub(crate) fn prepare_process() {
    // Otherwise each short-lived thread leaves a heap of its own behind.
    #[cfg(target_env = "gnu")]
    // SAFETY: the arguments are numbers.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

/// Gives the heap's free pages back to the kernel, which glibc does by itself only at the heap's end.
pub(crate) fn release_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the argument is a number.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Lets go of the pages that hold the embedded guest, once that has been copied. A later read maps them again.
pub(super) fn release_embedded_guest() {
    /// No supported system has larger pages.
    const PAGE: usize = 64 << 10;
    let range = crate::host::guest_file::EMBEDDED.as_ptr_range();
    let (start, end) = (range.start.addr().next_multiple_of(PAGE), range.end.addr() / PAGE * PAGE);
    let first = range.start.with_addr(start).cast_mut().cast();
    // SAFETY: the pages lie within a constant of the program's file, so they come back with the same contents.
    unsafe { libc::madvise(first, end.saturating_sub(start), libc::MADV_DONTNEED) };
}
