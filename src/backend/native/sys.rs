//! The system calls that rustix lacks, and the one place where a process is cloned.
//!
//! Everything here but [`Child::spawn`] may run between clone and exec, and so never allocates.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;

use rustix::io::{Errno, Result};
use rustix::process::Pid;

const STACK_BYTES: usize = 256 << 10;

fn check(result: c_long) -> Result<c_long> {
    if result >= 0 {
        return Ok(result);
    }
    Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::INVAL))
}

/// A process that shares our memory until it executes a program or exits. A fork would copy the page
/// tables, at a cost that grows with the host.
pub(super) struct Child {
    pub pid: Pid,
    pub pidfd: OwnedFd,
}

impl Child {
    /// Runs `body` in a new process with every signal blocked, and `meanwhile` in this thread.
    ///
    /// `body` must not allocate, lock or unwind, since other threads go on running. The two share
    /// `errno`, so while `body` is active, `meanwhile` may make system calls through rustix only.
    /// `meanwhile` gets a socket whose other end `body` has, and which ends when `body` does.
    pub fn spawn<T>(
        flags: c_int,
        body: &mut dyn FnMut(BorrowedFd<'_>) -> c_int,
        meanwhile: impl FnOnce(&Self, BorrowedFd<'_>) -> T,
    ) -> Result<(Self, T)> {
        use rustix::net::{AddressFamily, RecvFlags, Shutdown, SocketFlags, SocketType};
        type Start<'a> = (&'a mut dyn FnMut(BorrowedFd<'_>) -> c_int, RawFd);

        extern "C" fn enter(start: *mut c_void) -> c_int {
            // SAFETY: this is the `Start` below, which outlives the child's use of it and which
            // nothing else touches. The child has its own copy of the descriptor.
            unsafe {
                let (body, socket) = &mut *start.cast::<Start<'_>>();
                body(BorrowedFd::borrow_raw(*socket))
            }
        }

        /// Keeps the child's stack and closure alive until it is done with them, even on a panic.
        struct Outlive(OwnedFd, libc::sigset_t);
        impl Drop for Outlive {
            fn drop(&mut self) {
                let _ = rustix::net::shutdown(&self.0, Shutdown::Write);
                while matches!(
                    rustix::net::recv(&self.0, &mut [0; 64], RecvFlags::empty()),
                    Ok((1.., _)) | Err(Errno::INTR | Errno::CONNRESET)
                ) {}
                // SAFETY: the set is the one that the kernel filled in.
                unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.1, ptr::null_mut()) };
            }
        }

        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        // Out of the way of the numbers that `execute` assigns.
        let low = theirs;
        let theirs = rustix::io::fcntl_dupfd_cloexec(&low, 4)?;
        drop(low);
        let mut stack = Box::<[u128]>::new_uninit_slice(STACK_BYTES / size_of::<u128>());
        let mut start: Start<'_> = (body, theirs.as_raw_fd());
        let mut pidfd: RawFd = -1;
        // SAFETY: the signal sets are filled in before they are read; with every signal blocked, none of
        // the host's handlers can run in the child. The stack and `start` are declared before `outlive`,
        // so they are freed after it has seen the socket end, and the kernel closes the child's end
        // only after the child has let go of our memory.
        let (outlive, pid) = unsafe {
            let (mut all, mut former) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), former.as_mut_ptr());
            let outlive = Outlive(ours, former.assume_init());
            let flags = flags | libc::CLONE_VM | libc::CLONE_PIDFD | libc::SIGCHLD;
            let top = stack.as_mut_ptr_range().end.cast();
            (outlive, libc::clone(enter, top, flags, (&raw mut start).cast(), &raw mut pidfd))
        };
        let pid = check(pid.into());
        drop(theirs);
        let pid = Pid::from_raw(pid? as c_int).ok_or(Errno::SRCH)?;
        // SAFETY: a successful clone stored a new descriptor there.
        let child = Self { pid, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } };
        let value = meanwhile(&child, std::os::fd::AsFd::as_fd(&outlive.0));
        Ok((child, value))
    }
}

/// In a child: closes every descriptor but those in `keep`, which is sorted, and `socket`.
pub(super) fn close_others(keep: &[RawFd], socket: BorrowedFd<'_>) -> Result<()> {
    let (below, above) = keep.split_at(keep.partition_point(|fd| *fd < socket.as_raw_fd()));
    let mut first = 0;
    for fd in below.iter().chain(&[socket.as_raw_fd()]).chain(above).chain(&[RawFd::MAX]) {
        if first < *fd {
            // SAFETY: the child's table is a copy, and it never returns to the owners of these descriptors.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, fd - 1, 0) })?;
        }
        first = fd.saturating_add(1);
    }
    Ok(())
}

/// In a child: executes `program` with `descriptors` as 0, 1, 2 and so on, and no variables.
pub(super) fn execute(program: BorrowedFd<'_>, name: &CStr, descriptors: [BorrowedFd<'_>; 4]) -> Errno {
    let attempt = || -> Result<()> {
        // Everything moves out of the way first, since any of them may sit on a number that is needed.
        let lift = |fd| rustix::io::fcntl_dupfd_cloexec(fd, descriptors.len() as RawFd);
        let program = lift(program)?;
        let lifted = descriptors.map(lift);
        for (number, fd) in (0..).zip(&lifted) {
            // SAFETY: the child's table is a copy, and nothing that is used from here on has this number.
            check(unsafe { libc::dup2(fd.as_ref().map_err(|errno| *errno)?.as_raw_fd(), number) }.into())?;
        }
        let (argv, envp) = ([name.as_ptr(), ptr::null()], [ptr::null::<c_void>()]);
        // SAFETY: both lists end with a null pointer, and all that they point to outlives the call.
        check(unsafe {
            libc::syscall(
                libc::SYS_execveat,
                program.as_raw_fd(),
                c"".as_ptr(),
                argv.as_ptr(),
                envp.as_ptr(),
                libc::AT_EMPTY_PATH,
            )
        })
        .map(drop)
    };
    attempt().err().unwrap_or(Errno::INVAL)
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
        userns_fd: idmap.map_or(0, |fd| fd.as_raw_fd() as u64),
    };
    let at = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: the path and the attributes outlive the call, and the size is theirs.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            at,
            &raw const attributes,
            size_of_val(&attributes),
        )
    })
    .map(drop)
}

/// In a child: gives it a mount namespace of its own.
pub(super) fn unshare_mounts() -> Result<()> {
    // SAFETY: the descriptor table stays as it is, which is what could make this call unsound.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNS) }
}

/// The version of Landlock that the kernel speaks.
pub(super) fn landlock_abi() -> Result<u32> {
    const VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads no memory.
    check(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, ptr::null::<c_void>(), 0usize, VERSION) })
        .map(|abi| abi as u32)
}

pub(super) fn landlock_ruleset(file_rights: u64, scopes: u64) -> Result<OwnedFd> {
    // An older kernel accepts the longer structure as long as the fields that it lacks are zero.
    let attributes = [file_rights, 0, scopes];
    // SAFETY: the attributes outlive the call, and the size is theirs.
    let fd = check(unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, &raw const attributes, size_of_val(&attributes), 0)
    })?;
    // SAFETY: the kernel returned a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

pub(super) fn landlock_allow(ruleset: BorrowedFd<'_>, beneath: BorrowedFd<'_>, rights: u64) -> Result<()> {
    const PATH_BENEATH: c_int = 1;
    #[repr(C, packed)]
    struct Rule(u64, RawFd);
    let rule = Rule(rights, beneath.as_raw_fd());
    // SAFETY: the rule has the kernel's layout and outlives the call.
    check(unsafe {
        libc::syscall(libc::SYS_landlock_add_rule, ruleset.as_raw_fd(), PATH_BENEATH, &raw const rule, 0)
    })
    .map(drop)
}

pub(super) fn landlock_enforce(ruleset: BorrowedFd<'_>) -> Result<()> {
    // SAFETY: both arguments are numbers.
    check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) }).map(drop)
}

pub(super) fn load_filter(filter: &[seccompiler::sock_filter]) -> Result<()> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut().cast() };
    // SAFETY: the instructions have the kernel's layout, and it copies them without writing.
    check(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program) })
        .map(drop)
}

/// Empties the bounding set. The other sets are emptied by executing a program under a non-zero uid.
pub(super) fn drop_capability_bounds() -> Result<()> {
    for capability in 0..64 as libc::c_ulong {
        // SAFETY: the argument is a number.
        match check(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability) }.into()) {
            Err(Errno::INVAL) => break,
            other => other.map(drop)?,
        }
    }
    Ok(())
}
