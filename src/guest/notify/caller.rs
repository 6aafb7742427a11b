//! Reads the arguments of a process whose system call waits for us.
//!
//! A caller can change its memory and its descriptors while it waits, but not its registers. So what is
//! read here may decide a call that we make ourselves, and never that the kernel may go on with one.

use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::super::sys::{self, AT_FDCWD, Notification, refusal};
use super::super::wire::supervisor::Subject;

const MAX_PATH: usize = 4096;
/// No page is smaller.
const PAGE: u64 = 4096;
pub const AT_SYMLINK_NOFOLLOW: u64 = 0x100;
const AT_EMPTY_PATH: u64 = 0x1000;

#[derive(Clone, Copy)]
pub struct Caller<'a>(pub &'a Notification);

/// A name that leads to exactly this file, whatever has been renamed since it was opened.
pub fn handle(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

pub fn path_of(file: &File) -> io::Result<PathBuf> {
    fs::read_link(handle(file))
}

pub fn as_path(name: &CString) -> &Path {
    Path::new(OsStr::from_bytes(name.as_bytes()))
}

impl Caller<'_> {
    pub fn argument(self, at: u8) -> u64 {
        self.0.argument(at)
    }

    /// Its directory in /proc.
    pub fn process(self) -> PathBuf {
        format!("/proc/{}", self.0.thread).into()
    }

    /// Fails with `EACCES` if the caller has made itself undumpable, or is another user's.
    pub fn fill<T: AsMut<[u8]>>(self, mut address: u64, mut buffer: T) -> io::Result<T> {
        let mut rest = buffer.as_mut();
        while !rest.is_empty() {
            let (piece, after) = rest.split_at_mut(rest.len().min((PAGE - address % PAGE) as usize));
            match sys::read_memory(self.0.thread, address, piece) {
                // An engine's seccomp profile may refuse that call.
                Err(error) if error.raw_os_error() != Some(sys::EFAULT) => {
                    let memory = File::open(self.process().join("mem")).or(refusal(sys::EACCES))?;
                    memory.read_exact_at(piece, address).or(refusal(sys::EFAULT))?;
                }
                other => other?,
            }
            (address, rest) = (address.wrapping_add(piece.len() as u64), after);
        }
        Ok(buffer)
    }

    pub fn string(self, address: u64) -> io::Result<CString> {
        const USUAL_LENGTH: u64 = 256;
        let mut bytes = Vec::new();
        while bytes.len() < MAX_PATH {
            let (start, next) = (bytes.len(), address.wrapping_add(bytes.len() as u64));
            // The page after the string's end need not be mapped.
            bytes.resize(start + USUAL_LENGTH.min(PAGE - next % PAGE) as usize, 0);
            self.fill(next, &mut bytes[start..])?;
            if let Some(length) = bytes[start..].iter().position(|byte| *byte == 0) {
                bytes.truncate(start + length);
                return Ok(CString::new(bytes)?);
            }
        }
        refusal(sys::ENAMETOOLONG)
    }

    /// The link in /proc to one of its descriptors, or with `AT_FDCWD` to its working directory.
    pub fn link_to(self, fd: i32) -> PathBuf {
        let thread = self.0.thread;
        if fd == AT_FDCWD { format!("/proc/{thread}/cwd") } else { format!("/proc/{thread}/fd/{fd}") }.into()
    }

    pub fn open_descriptor(self, fd: i32) -> io::Result<File> {
        sys::open_place(&self.link_to(fd), true).or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => refusal(sys::EBADF),
            _ => Err(error),
        })
    }

    /// Opens the file that the call's first arguments name. A mistake here could only pick another file,
    /// so check the result.
    pub fn locate(self, subject: Subject) -> io::Result<File> {
        let first = self.argument(0);
        let (directory, address, flags) = match subject {
            Subject::Descriptor if first as i32 == AT_FDCWD => return refusal(sys::EBADF),
            Subject::Descriptor => (first as i32, None, 0),
            Subject::Path => (AT_FDCWD, Some(first), 0),
            Subject::Link => (AT_FDCWD, Some(first), AT_SYMLINK_NOFOLLOW),
            Subject::Relative { flags_at } => (
                first as i32,
                Some(self.argument(1)).filter(|address| *address != 0 || first as i32 == AT_FDCWD),
                flags_at.map_or(0, |at| self.argument(at)),
            ),
        };
        let name = address.map(|address| self.string(address)).transpose()?;
        let follows = flags & AT_SYMLINK_NOFOLLOW == 0;
        match name.as_ref().map(as_path) {
            Some(name) if name.is_absolute() => sys::open_place(&self.as_we_see(name), follows),
            Some(name) if !name.as_os_str().is_empty() => {
                let directory = self.open_descriptor(directory)?;
                sys::open_place(&handle(&directory).join(name), follows)
            }
            Some(_) if flags & AT_EMPTY_PATH == 0 => refusal(sys::ENOENT),
            _ => self.open_descriptor(directory),
        }
    }

    /// The C library itself goes through /proc/self, which from here would be our own.
    pub fn as_we_see(self, path: &Path) -> PathBuf {
        const ALIASES: [(&str, &str); 6] = [
            ("/proc/self", ""),
            ("/proc/thread-self", ""),
            ("/dev/fd", "fd"),
            ("/dev/stdin", "fd/0"),
            ("/dev/stdout", "fd/1"),
            ("/dev/stderr", "fd/2"),
        ];
        let translate = |(alias, real): (&str, &str)| {
            let rest = path.strip_prefix(alias).ok()?;
            Some(self.process().iter().chain(Path::new(real)).chain(rest).collect())
        };
        ALIASES.into_iter().find_map(translate).unwrap_or_else(|| path.into())
    }
}
