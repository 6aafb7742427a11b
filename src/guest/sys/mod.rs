//! The system calls that the standard library lacks. Constants are those of x86-64 and arm64.

mod c;
mod confinement;
mod descriptors;
mod files;
mod notify;
mod processes;
mod signals;
mod spawn;
mod terminal;
mod trees;
mod users;

use std::ffi::{c_int, c_ulong};
use std::io;

pub use confinement::*;
pub use descriptors::*;
pub use files::*;
pub use notify::*;
pub use processes::*;
pub use signals::*;
pub use spawn::*;
pub use terminal::*;
pub use trees::*;
pub use users::*;

pub const EPERM: i32 = 1;
pub const ENOSYS: i32 = 38;
pub const ENOENT: i32 = 2;
pub const ENXIO: i32 = 6;
pub const EAGAIN: i32 = 11;
pub const ENOEXEC: i32 = 8;
pub const EACCES: i32 = 13;
pub const EBUSY: i32 = 16;
pub const EXDEV: i32 = 18;
pub const ENOTDIR: i32 = 20;
pub const EISDIR: i32 = 21;
pub const ENOTTY: i32 = 25;
pub const ENOSPC: i32 = 28;
pub const ELOOP: i32 = 40;
pub const EDQUOT: i32 = 122;

pub const O_NONBLOCK: i32 = 0o4000;
pub const O_TMPFILE: i32 = if cfg!(target_arch = "aarch64") { 0o20040000 } else { 0o20200000 };
pub const O_NOCTTY: i32 = 0o400;
pub const O_CLOEXEC: i32 = 0o2000000;
pub const O_PATH: i32 = 0o10000000;

pub fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// The guest's entry point. Rust's own would install signal handlers, which [`Execution`] must not meet, and
/// take a lock at each thread's start, which a [`fork`] could inherit while it is held.
#[cfg(tideyard_guest)]
#[unsafe(no_mangle)]
extern "C" fn main(count: c_int, words: *const *const std::ffi::c_char) -> c_int {
    use std::os::unix::ffi::OsStrExt;
    // SAFETY: the C library passes `count` C strings.
    let word = |at| unsafe { std::ffi::CStr::from_ptr(*words.add(at)) };
    let arguments = (0..count as usize).map(|at| std::ffi::OsStr::from_bytes(word(at).to_bytes()).into());
    super::run(&arguments.collect::<Vec<_>>())
}

pub fn control(option: c_int, first: c_ulong, second: c_ulong) -> io::Result<c_int> {
    // SAFETY: every caller gives an option that takes numbers.
    check(unsafe { c::prctl(option, first, second, 0 as c_ulong, 0 as c_ulong) })
}
