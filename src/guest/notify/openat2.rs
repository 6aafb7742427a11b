//! Makes a caller's `openat2`, from a copy of its arguments.
//!
//! That call keeps its mode in memory, where no filter can see a set-id bit. The thread that makes it here
//! has the sandbox's mounts, user and Landlock rules, so it can open nothing that the caller could not,
//! but for its own process in /proc. What cannot be done faithfully fails with `ENOSYS`, as on an older
//! kernel.
//!
//! That is so for `O_PATH` on anything but a readable file or directory, for a way into `/proc/self` other than that
//! path itself, and for a caller that has made itself undumpable. Otherwise `O_PATH` gives a descriptor that is open
//! for reading. Landlock rules that a program has given itself do not apply to the call. Where there is no seccomp
//! listener, it always fails with `ENOSYS`, and directories cannot get the setgid bit.

use std::ffi::CString;
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::super::sys::{self, Listener, Notification, OpenHow, Verdict, refusal};
use super::caller::{Caller, as_path, handle, path_of};

const ACCESS_MODE: u64 = 3;
const O_CREAT: u64 = 0o100;
const O_TRUNC: u64 = 0o1000;
const O_NOCTTY: u64 = sys::O_NOCTTY as u64;
const O_NONBLOCK: u64 = sys::O_NONBLOCK as u64;
const O_NOFOLLOW: u64 = sys::O_NOFOLLOW as u64;
const O_CLOEXEC: u64 = sys::O_CLOEXEC as u64;
const O_PATH: u64 = sys::O_PATH as u64;
const O_TMPFILE: u64 = sys::O_TMPFILE as u64;
const NO_MAGIC_LINKS: u64 = 2;
const IN_ROOT: u64 = 0x10;
const SET_ID: u64 = 0o6000;

/// Each open of a named pipe waits for the other end in a thread.
const MAX_WAITING: usize = 16;
static WAITING: AtomicUsize = AtomicUsize::new(0);

struct Request {
    directory: Option<File>,
    name: CString,
    how: OpenHow,
    /// What is at the name now, if anything is.
    found: Option<Metadata>,
    /// The caller's, if a file may be made.
    umask: u64,
}

pub fn answer(listener: &Arc<Listener>, notification: Notification) {
    let request = Request::read(Caller(&notification));
    match request.and_then(|request| listener.check_pending(&notification).map(|()| request)) {
        Ok(request) if request.waits() => answer_later(listener, notification, request),
        Ok(request) => listener.answer(&notification, request.open()),
        Err(error) => listener.answer(&notification, Err(error)),
    }
}

/// Lets the kernel make the call, where sandboxes may be nested: bubblewrap needs real `O_PATH` descriptors, in its
/// own root. A caller that changes the mode meanwhile gets an empty set-id file, and the kernel clears those bits as
/// soon as the file grows.
pub fn screen(caller: Caller<'_>) -> io::Result<Verdict> {
    if read_how(caller)?.mode & SET_ID == 0 { Ok(Verdict::Proceed) } else { refusal(sys::EPERM) }
}

fn answer_later(listener: &Arc<Listener>, notification: Notification, request: Request) {
    let (shared, call) = (listener.clone(), notification.clone());
    let wait = move || {
        shared.answer(&call, request.open());
        WAITING.fetch_sub(1, Ordering::Relaxed);
    };
    if WAITING.fetch_add(1, Ordering::Relaxed) >= MAX_WAITING || super::spawn(wait).is_err() {
        WAITING.fetch_sub(1, Ordering::Relaxed);
        listener.answer(&notification, refusal(sys::EAGAIN));
    }
}

impl Request {
    fn read(caller: Caller<'_>) -> io::Result<Self> {
        let mut how = read_how(caller)?;
        let creates = how.flags & O_CREAT != 0 || how.flags & O_TMPFILE == O_TMPFILE;
        if creates && how.mode & SET_ID != 0 {
            return refusal(sys::EPERM);
        }
        // Landlock asks for no right here, and at first let a file that is opened for reading be truncated.
        if matches!(how.flags & (ACCESS_MODE | O_TRUNC), O_TRUNC) || how.flags & ACCESS_MODE == ACCESS_MODE {
            return refusal(sys::EACCES);
        }
        let mut name = caller.string(caller.argument(1))?;
        let needs_directory = as_path(&name).is_relative() || how.resolve & IN_ROOT != 0;
        let mut directory = None;
        let asked = how.resolve;
        // Through a link in /proc, we could reach our own descriptors.
        how.resolve |= NO_MAGIC_LINKS;
        if needs_directory {
            directory = Some(caller.open_descriptor(caller.argument(0) as i32)?);
        } else if asked & !NO_MAGIC_LINKS == 0 {
            let path = caller.as_we_see(as_path(&name));
            if path.parent() == Some(&caller.process().join("fd")) && !path.ends_with("..") {
                how.resolve = asked;
            }
            name = sys::c_path(&path)?;
        }
        let probe = |resolve| {
            let flags = O_PATH | O_CLOEXEC | how.flags & O_NOFOLLOW;
            sys::openat2(directory.as_ref(), &name, OpenHow { flags, mode: 0, resolve })?.metadata()
        };
        let is_loop = |error: io::Error| error.raw_os_error() == Some(sys::ELOOP);
        let found = match probe(how.resolve).map_err(is_loop) {
            Err(true) if !probe(asked).is_err_and(is_loop) => return refusal(sys::ENOSYS),
            found => found.ok(),
        };
        let umask = if creates { umask_of(&caller.process())? } else { 0 };
        Ok(Self { directory, name, how, found, umask })
    }

    fn waits(&self) -> bool {
        self.how.flags & (O_NONBLOCK | O_PATH) == 0
            && self.found.as_ref().is_some_and(|found| found.file_type().is_fifo())
    }

    fn open(&self) -> io::Result<Verdict> {
        let OpenHow { flags, mode, resolve } = self.how;
        // Nothing may stall this thread, not even a pipe that has just taken the file's place.
        let added = match flags & O_PATH {
            0 if self.waits() => O_NOCTTY,
            0 => O_NOCTTY | O_NONBLOCK,
            _ => 0,
        };
        let how = OpenHow { flags: flags | added | O_CLOEXEC, mode: mode & !self.umask, resolve };
        let mut file = sys::openat2(self.directory.as_ref(), &self.name, how)?;
        if sys::is_in_proc(&file)? && is_ours(&path_of(&file)?) {
            return refusal(sys::ENOSYS);
        }
        if flags & O_PATH != 0 {
            file = reopen_for_reading(&file)?;
        } else if added & !flags & O_NONBLOCK != 0 {
            sys::set_status_flags(&file, flags as i32)?;
        }
        if flags & O_CREAT != 0 && self.found.is_none() {
            // The kernel has applied our own umask too.
            let lost = how.mode & umask_of(Path::new("/proc/self"))?;
            if lost != 0 {
                let made = file.metadata()?.mode() & 0o777;
                file.set_permissions(Permissions::from_mode(made | lost as u32))?;
            }
        }
        Ok(Verdict::Descriptor { file, flags: (flags & O_CLOEXEC) as i32 })
    }
}

fn read_how(caller: Caller<'_>) -> io::Result<OpenHow> {
    const KNOWN: usize = size_of::<OpenHow>();
    let bytes = match caller.argument(3) as usize {
        ..KNOWN => return refusal(sys::EINVAL),
        4097.. => return refusal(sys::E2BIG),
        size => caller.fill(caller.argument(2), vec![0; size]),
    };
    let bytes = bytes.or_else(|error| match error.raw_os_error() {
        Some(sys::EACCES) => refusal(sys::ENOSYS),
        _ => Err(error),
    })?;
    match (bytes[..KNOWN].as_chunks().0, bytes[KNOWN..].iter().all(|byte| *byte == 0)) {
        (&[flags, mode, resolve], true) => {
            let [flags, mode, resolve] = [flags, mode, resolve].map(u64::from_ne_bytes);
            Ok(OpenHow { flags, mode, resolve })
        }
        _ => refusal(sys::E2BIG),
    }
}

fn umask_of(process: &Path) -> io::Result<u64> {
    let status = fs::read(process.join("status"))?;
    let digits = status.split(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(b"Umask:\t"));
    let umask = digits.and_then(|digits| u64::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
    umask.map_or(refusal(sys::ENOSYS), |umask| Ok(umask & 0o777))
}

/// Whether a file of procfs may describe our own process, whose memory the kernel opens for any of its threads.
fn is_ours(path: &Path) -> bool {
    let Ok(below) = path.strip_prefix("/proc") else { return true };
    below.iter().next().is_some_and(|name| Path::new("/proc/self/task").join(name).exists())
}

/// The kernel hands no `O_PATH` descriptor to another process. One for reading does all that it does.
fn reopen_for_reading(place: &File) -> io::Result<File> {
    match place.metadata()? {
        kind if kind.is_dir() || kind.is_file() => {
            let how = OpenHow { flags: O_CLOEXEC | O_NONBLOCK, mode: 0, resolve: 0 };
            sys::openat2(None, &sys::c_path(&handle(place))?, how).or(refusal(sys::ENOSYS))
        }
        _ => refusal(sys::ENOSYS),
    }
}
