//! Keeps the guards in place for a caller that has a mount namespace of its own.
//!
//! The kernel refuses to remove or rename a mount point only if it is one in the caller's namespace. A nested
//! process can keep a descriptor of the workspace, let go of all its mounts, and then rename `.git` through that
//! descriptor. So such a caller's removals and renames are made here, where every guard is a mount point.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::super::sys::{self, AT_FDCWD, Listener, OpenHow, Verdict, refusal};
use super::super::wire::notify::FileCall;
use super::caller::{Caller, handle, path_of};

const AT_REMOVEDIR: u64 = 0x200;
const NO_XDEV: u64 = 1;
const NO_MAGIC_LINKS: u64 = 2;
const BENEATH: u64 = 8;
const IN_ROOT: u64 = 0x10;

/// The sandbox's own mount namespace, known by the id of its root. `/proc/PID/ns` is closed for an undumpable
/// process, and no two mounts on a machine have the same id.
pub struct MountNamespace(u32);

impl MountNamespace {
    pub fn own() -> Option<Self> {
        first_mount(Path::new("/proc/self")).map(Self)
    }

    /// A thread cannot change its namespace while it waits, so one of ours may go on by itself.
    pub fn judge(&self, listener: &Listener, caller: Caller<'_>, call: FileCall) -> io::Result<Verdict> {
        if !call.removes_name() || first_mount(&caller.process()) == Some(self.0) {
            return Ok(Verdict::Proceed);
        }
        let is_at = matches!(call, FileCall::Unlink { is_at: true } | FileCall::Rename { is_at: true, .. });
        let first = Entry::read(caller, is_at, 0)?;
        let is_rename = matches!(call, FileCall::Rename { .. });
        let second = is_rename.then(|| Entry::read(caller, is_at, 1)).transpose()?;
        listener.check_pending(caller.0)?;
        match (call, &second) {
            (FileCall::Rename { has_flags, .. }, Some(second)) => {
                sys::rename(&first.path, &second.path, if has_flags { caller.argument(4) as u32 } else { 0 })
            }
            _ if call == FileCall::Rmdir || (is_at && caller.argument(2) & AT_REMOVEDIR != 0) => {
                fs::remove_dir(&first.path)
            }
            _ => fs::remove_file(&first.path),
        }
        .map(|()| Verdict::Done)
    }
}

fn first_mount(process: &Path) -> Option<u32> {
    let mut start = [0; 12];
    File::open(process.join("mountinfo")).ok()?.read_exact(&mut start).ok()?;
    str::from_utf8(start.split(|byte| *byte == b' ').next()?).ok()?.parse().ok()
}

/// A name in a directory, on the caller's mount of it.
struct Entry {
    path: PathBuf,
    _directory: File,
}

impl Entry {
    /// The call's first or second path.
    fn read(caller: Caller<'_>, is_at: bool, number: u8) -> io::Result<Self> {
        let (start, address) = match is_at {
            true => (caller.argument(2 * number) as i32, caller.argument(2 * number + 1)),
            false => (AT_FDCWD, caller.argument(number)),
        };
        let whole = caller.string(address)?;
        let bytes = whole.as_bytes();
        // Slashes at the end stay with the name, where they ask for a directory.
        let Some(last) = bytes.iter().rposition(|byte| *byte != b'/') else { return refusal(sys::ENOENT) };
        let cut = bytes[..last].iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        let [parent, name] = [&bytes[..cut], &bytes[cut..]].map(|part| Path::new(OsStr::from_bytes(part)));
        let directory = open_directory(caller, start, parent)?;
        // The caller's own mount points are none here, and an inner sandbox relies on them too.
        let crossing = open(&directory, name, sys::O_NOFOLLOW, NO_XDEV);
        if crossing.is_err_and(|error| error.raw_os_error() == Some(sys::EXDEV)) {
            return refusal(sys::EBUSY);
        }
        Ok(Self { path: handle(&directory).join(name), _directory: directory })
    }
}

/// As the caller would find it, whose root is not ours.
fn open_directory(caller: Caller<'_>, start: i32, path: &Path) -> io::Result<File> {
    let in_root = |path: &Path| {
        open(&sys::open_place(&caller.process().join("root"), true)?, path, 0, IN_ROOT | NO_MAGIC_LINKS)
    };
    if path.is_absolute() {
        let through_proc = caller.as_we_see(path);
        return if through_proc == path { in_root(path) } else { sys::open_place(&through_proc, true) };
    }
    let start = caller.open_descriptor(start)?;
    match open(&start, &Path::new(".").join(path), 0, BENEATH | NO_MAGIC_LINKS) {
        Err(error) if matches!(error.raw_os_error(), Some(sys::EXDEV | sys::EAGAIN)) => {
            in_root(&path_of(&start)?.join(path))
        }
        outcome => outcome,
    }
}

fn open(start: &File, path: &Path, flags: i32, resolve: u64) -> io::Result<File> {
    /// The kernel gives up on a `..` if anything on the machine is renamed meanwhile.
    const ATTEMPTS: usize = 16;
    let how = OpenHow { flags: (flags | sys::O_PATH | sys::O_CLOEXEC) as u64, mode: 0, resolve };
    let path = sys::c_path(path)?;
    let mut attempts = (0..ATTEMPTS).map(|_| sys::openat2(Some(start), &path, how));
    let is_final =
        |it: &io::Result<File>| !it.as_ref().is_err_and(|it| it.raw_os_error() == Some(sys::EAGAIN));
    attempts.find(is_final).unwrap_or(refusal(sys::EAGAIN))
}
