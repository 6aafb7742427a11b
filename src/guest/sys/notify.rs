//! Seccomp notifications, and the calls that answering them takes.

use std::ffi::{CStr, c_int, c_long, c_ulong};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use super::super::wire::notify::BROKER_FD;
use super::{AT_FDCWD, EPERM, O_PATH, POLLIN, PollFd, c, check, poll};

pub const ESRCH: i32 = 3;
pub const E2BIG: i32 = 7;
pub const EBADF: i32 = 9;
pub const EFAULT: i32 = 14;
pub const EINVAL: i32 = 22;
pub const ENAMETOOLONG: i32 = 36;
pub const O_NOFOLLOW: i32 = if cfg!(target_arch = "aarch64") { 0o100000 } else { 0o400000 };

const fn by_architecture(x86_64: c_long, aarch64: c_long) -> c_long {
    if cfg!(target_arch = "aarch64") { aarch64 } else { x86_64 }
}

pub fn refusal<T>(errno: i32) -> io::Result<T> {
    Err(io::Error::from_raw_os_error(errno))
}

/// Opens a file only to refer to it, which has no effect on a device or a pipe.
pub fn open_place(path: &Path, follows: bool) -> io::Result<File> {
    File::options().read(true).custom_flags(O_PATH | if follows { 0 } else { O_NOFOLLOW }).open(path)
}

/// Where the calls arrive that a filter notifies of.
pub struct Listener(OwnedFd);

/// The kernel's `seccomp_notif`: a call that waits for an answer.
#[repr(C)]
#[derive(Clone, Default)]
pub struct Notification {
    id: u64,
    pub thread: i32,
    flags: u32,
    pub call: u32,
    architecture: u32,
    instruction: u64,
    arguments: [u64; 6],
}

impl Notification {
    pub fn argument(&self, at: u8) -> u64 {
        self.arguments.get(usize::from(at)).copied().unwrap_or_default()
    }
}

pub enum Verdict {
    /// The kernel makes the call.
    Proceed,
    /// We have made it.
    Done,
    /// Its result is a descriptor for this file.
    Descriptor { file: File, flags: i32 },
}

impl Listener {
    /// Loads a filter into the calling thread alone.
    pub fn load(filter: &[u8]) -> io::Result<Self> {
        const SET_MODE_FILTER: c_ulong = 1;
        const NEW_LISTENER: c_ulong = 1 << 3;
        /// Since Linux 5.19: a signal does not interrupt a call that we are working on.
        const WAIT_KILLABLE: c_ulong = 1 << 5;
        const SET_FLAGS: c_ulong = 0x4008_2104;
        /// Since Linux 6.6: the caller and we take turns on one core, which is several times as fast.
        const SYNC_WAKE_UP: c_ulong = 1;
        let program = [filter.len() / 8, filter.as_ptr().expose_provenance()];
        let load = |flags: c_ulong| {
            let seccomp = by_architecture(317, 277);
            // SAFETY: that is a little-endian `sock_fprog`, which outlives the call as the instructions do.
            check(unsafe { c::syscall(seccomp, SET_MODE_FILTER, flags, &raw const program) } as c_int)
        };
        match load(NEW_LISTENER | WAIT_KILLABLE).or_else(|_| load(NEW_LISTENER))? {
            // SAFETY: the descriptor is new, and the request takes a number.
            fd @ 3.. => unsafe {
                c::ioctl(fd, SET_FLAGS, SYNC_WAKE_UP);
                Ok(Self(OwnedFd::from_raw_fd(fd)))
            },
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Waits for a call. `None` once no process is left that could make one.
    pub fn next(&self) -> Option<Notification> {
        const RECEIVE: c_ulong = 0xc050_2100;
        const POLLHUP: i16 = 0x10;
        loop {
            let mut notification = Notification::default();
            // SAFETY: the request gets a pointer to the type that the kernel defines for it, zeroed.
            if unsafe { c::ioctl(self.0.as_raw_fd(), RECEIVE, &raw mut notification) } == 0 {
                return Some(notification);
            }
            // Mostly a caller was killed or interrupted meanwhile.
            let mut state = [PollFd { fd: self.0.as_raw_fd(), events: POLLIN, revents: 0 }];
            if poll(&mut state, 0).is_err() || state[0].revents & POLLHUP != 0 {
                return None;
            }
        }
    }

    /// Fails if the caller has stopped waiting. Its pid may then have gone to another process, and all that
    /// was read under that pid is that one's.
    pub fn check_pending(&self, notification: &Notification) -> io::Result<()> {
        const IS_VALID: c_ulong = 0x4008_2102;
        // SAFETY: the request gets a pointer to a 64-bit number.
        check(unsafe { c::ioctl(self.0.as_raw_fd(), IS_VALID, &raw const notification.id) }).map(drop)
    }

    /// A caller that has stopped waiting needs no answer, so this cannot fail.
    pub fn answer(&self, notification: &Notification, verdict: io::Result<Verdict>) {
        const SEND: c_ulong = 0xc018_2101;
        const ADD_DESCRIPTOR: c_ulong = 0x4018_2103;
        const CONTINUE: u32 = 1;
        #[repr(C)]
        struct Response(u64, i64, i32, u32);
        #[repr(C)]
        struct Gift(u64, u32, RawFd, RawFd, i32);

        let (listener, id) = (self.0.as_raw_fd(), notification.id);
        // Our copy of a file is closed before the caller goes on, since it may execute that file next.
        let outcome = verdict.and_then(|verdict| match verdict {
            Verdict::Proceed => Ok((0, CONTINUE)),
            Verdict::Done => Ok((0, 0)),
            Verdict::Descriptor { file, flags } => {
                let gift = Gift(id, 0, file.as_raw_fd(), 0, flags);
                // SAFETY: the request gets a pointer to the type that the kernel defines for it.
                check(unsafe { c::ioctl(listener, ADD_DESCRIPTOR, &raw const gift) }).map(|fd| (fd, 0))
            }
        });
        let response = match outcome {
            Ok((value, flags)) => Response(id, value.into(), 0, flags),
            Err(error) => Response(id, 0, -error.raw_os_error().unwrap_or(EPERM), 0),
        };
        // SAFETY: the request gets a pointer to the type that the kernel defines for it.
        unsafe { c::ioctl(listener, SEND, &raw const response) };
    }
}

/// Reads another process's memory. The range must lie in one page, or it may be read in part.
pub fn read_memory(pid: i32, address: u64, buffer: &mut [u8]) -> io::Result<()> {
    let local = [buffer.as_mut_ptr().expose_provenance(), buffer.len()];
    let remote = [address as usize, buffer.len()];
    let (call, one, no_flags) = (by_architecture(310, 270), 1usize, 0usize);
    // SAFETY: both are `iovec`s, and the one that is written to describes the buffer.
    let read = unsafe { c::syscall(call, pid, &raw const local, one, &raw const remote, one, no_flags) };
    check(read as c_int).map(drop)
}

/// Has the calling thread use files as another user, if it has the capability.
pub fn set_file_system_ids(uid: u32, gid: u32) {
    // SAFETY: the arguments are numbers.
    unsafe {
        c::syscall(by_architecture(123, 152), gid);
        c::syscall(by_architecture(122, 151), uid);
    }
}

/// The kernel's `open_how`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct OpenHow {
    pub flags: u64,
    pub mode: u64,
    pub resolve: u64,
}

pub fn openat2(directory: Option<&File>, name: &CStr, how: OpenHow) -> io::Result<File> {
    const SYS_OPENAT2: c_long = 437;
    let directory = directory.map_or(AT_FDCWD, File::as_raw_fd);
    // SAFETY: the name and the structure outlive the call, and the descriptor that comes back is new.
    unsafe {
        let fd = c::syscall(SYS_OPENAT2, directory, name.as_ptr(), &raw const how, size_of_val(&how));
        Ok(File::from_raw_fd(check(fd as c_int)?))
    }
}

/// With the flags of `renameat2`.
pub fn rename(from: &Path, to: &Path, flags: u32) -> io::Result<()> {
    const SYS_RENAMEAT2: c_long = by_architecture(316, 276);
    let (from, to) = (super::c_path(from)?, super::c_path(to)?);
    // SAFETY: both names outlive the call.
    check(unsafe { c::syscall(SYS_RENAMEAT2, AT_FDCWD, from.as_ptr(), AT_FDCWD, to.as_ptr(), flags) } as c_int).map(drop)
}

/// Sets the flags that can change after a file was opened, such as `O_NONBLOCK`.
pub fn set_status_flags(file: &File, flags: i32) -> io::Result<()> {
    const F_SETFL: c_int = 4;
    // SAFETY: the argument is a number.
    check(unsafe { c::fcntl(file.as_raw_fd(), F_SETFL, flags) }).map(drop)
}

pub fn is_in_proc(file: &File) -> io::Result<bool> {
    const PROCFS: u64 = 0x9fa0;
    let mut status = [0u64; 16];
    // SAFETY: a `statfs` is fifteen 64-bit words.
    check(unsafe { c::syscall(by_architecture(138, 44), file.as_raw_fd(), &raw mut status) } as c_int)?;
    Ok(status[0] == PROCFS)
}

/// Takes over the descriptor that a native guest has for the broker. Call it once.
pub fn take_broker_socket() -> io::Result<UnixStream> {
    // SAFETY: the back end starts the guest with this descriptor open, and nothing else here uses it.
    // The copy is closed on exec, so no command inherits it.
    unsafe { UnixStream::from_raw_fd(BROKER_FD) }.try_clone()
}

/// A `cmsghdr` with room for one descriptor.
#[repr(C)]
#[derive(Default)]
struct Control(usize, c_int, c_int, RawFd);

/// Sends one byte with a descriptor, without waiting.
pub fn send_descriptor(socket: &UnixStream, fd: RawFd) -> io::Result<()> {
    const MSG_DONTWAIT: c_int = 0x40;
    const MSG_NOSIGNAL: c_int = 0x4000;
    const SOL_SOCKET: c_int = 1;
    const SCM_RIGHTS: c_int = 1;

    let length = std::mem::offset_of!(Control, 3) + size_of::<RawFd>();
    let (byte, control) = (0u8, Control(length, SOL_SOCKET, SCM_RIGHTS, fd));
    let body = [(&raw const byte).expose_provenance(), 1];
    let (body, control_at) =
        ((&raw const body).expose_provenance(), (&raw const control).expose_provenance());
    let message = [0, 0, body, 1, control_at, size_of::<Control>(), 0];
    let (call, flags) = (by_architecture(46, 211), MSG_DONTWAIT | MSG_NOSIGNAL);
    // SAFETY: the message is a `msghdr` whose buffers outlive the call.
    check(unsafe { c::syscall(call, socket.as_raw_fd(), &raw const message, flags) } as c_int).map(drop)
}

/// Receives a number, and the descriptor that may come with it.
pub fn receive_answer(socket: &UnixStream) -> io::Result<(i32, Option<File>)> {
    const MSG_WAITALL: c_int = 0x100;
    const MSG_CMSG_CLOEXEC: c_int = 0x4000_0000;

    let (mut number, mut control) = (0i32, Control::default());
    let body = [(&raw mut number).expose_provenance(), size_of_val(&number)];
    let (body, control_at) = ((&raw const body).expose_provenance(), (&raw mut control).expose_provenance());
    let mut message = [0, 0, body, 1, control_at, size_of::<Control>(), 0];
    let (call, flags) = (by_architecture(47, 212), MSG_WAITALL | MSG_CMSG_CLOEXEC);
    // SAFETY: the message is a `msghdr` whose buffers outlive the call, and a descriptor in it is new.
    unsafe {
        match check(c::syscall(call, socket.as_raw_fd(), &raw mut message, flags) as c_int)? {
            4 => Ok((number, (control.0 > 0).then(|| File::from_raw_fd(control.3)))),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}
