//! The embedded guest, as a file that can be executed.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;

pub(crate) static EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));

/// One file serves all of a process's sandboxes, so that their guests share its pages. It is sealed,
/// so none of them can change it for the others.
pub(crate) fn open() -> io::Result<BorrowedFd<'static>> {
    static FILE: OnceLock<File> = OnceLock::new();
    if let Some(file) = FILE.get() {
        return Ok(file.as_fd());
    }
    let create = |flags| {
        rustix::fs::memfd_create("tideyard-guest", flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
    };
    let mut file = File::from(match create(MemfdFlags::EXEC) {
        // Kernels before 6.3 lack the flag, and do not need it.
        Err(Errno::INVAL) => create(MemfdFlags::empty())?,
        other => other?,
    });
    // The child's unmount waits for this core to leave the kernel, which one long write would put off.
    EMBEDDED.chunks(64 << 10).try_for_each(|piece| file.write_all(piece))?;
    // Unlike the plain write seal, this one cannot fail because the kernel is still busy with a page.
    rustix::fs::fcntl_add_seals(
        &file,
        SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::FUTURE_WRITE,
    )?;
    Ok(FILE.get_or_init(|| file).as_fd())
}
