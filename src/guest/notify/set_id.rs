//! Lets a sandbox with root make set-id programs among its own files, and nowhere that the host could run them.
//!
//! Only `chmod` needs this. A file that is made with those bits loses them as soon as it is written.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use super::super::sys::{self, refusal};
use super::super::wire::OWNED_LIST;
use super::caller::{Caller, handle};
use super::{SET_ID, SETGID};

/// Does the caller's `chmod`, with the kernel's checks, since this thread has root's rights.
pub fn set_mode(caller: Caller<'_>, file: &File, mut mode: u32) -> io::Result<()> {
    let (metadata, status) = (file.metadata()?, fs::read(caller.process().join("status"))?);
    let status = String::from_utf8_lossy(&status);
    let numbers = |name| {
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
        line.split_whitespace().filter_map(|it| it.parse::<u32>().ok())
    };
    // The last of the four ids is the one for files.
    let uid = numbers("Uid:").next_back();
    if uid != Some(0) && uid != Some(metadata.uid()) {
        return refusal(sys::EPERM);
    }
    let mut groups = numbers("Gid:").next_back().into_iter().chain(numbers("Groups:"));
    if uid != Some(0) && !groups.any(|gid| gid == metadata.gid()) {
        mode &= !SETGID;
    }
    // The root file system alone honours the bits, and /tmp is in the same memory as our own files.
    let is_own = sys::honours_set_id(file)? || metadata.dev() == fs::metadata(OWNED_LIST)?.dev();
    if !is_own && !metadata.is_dir() {
        mode &= !SET_ID;
    }
    fs::set_permissions(handle(file), Permissions::from_mode(mode))
}
