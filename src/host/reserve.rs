//! Keeps what Tideyard itself writes for a sandbox out of the host's reserve of a disk.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::io::Errno;

use crate::guest::wire::Level;

/// Counts the bytes of one copy, or of one command's output.
#[derive(Debug, Default)]
pub(crate) struct DiskMeter {
    written: AtomicU64,
}

impl DiskMeter {
    /// The guest's rule for commands: the disk is in its reserve, and the writer has taken more than is left.
    pub fn admits(&self, file: impl AsFd, length: usize) -> bool {
        let written = self.written.fetch_add(length as u64, Ordering::Relaxed) + length as u64;
        let Ok(disk) = rustix::fs::fstatvfs(file) else { return true };
        let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
        let level = Level { left: bytes(disk.f_bavail), size: bytes(disk.f_blocks) };
        !level.is_in_reserve() || written <= level.left
    }

    /// Writes to `file` fail as on a full disk once the meter refuses them.
    pub fn watch<'a>(&'a self, file: &'a File) -> Metered<'a> {
        Metered { meter: self, file }
    }
}

pub(crate) struct Metered<'a> {
    meter: &'a DiskMeter,
    file: &'a File,
}

impl Write for Metered<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.meter.admits(self.file, bytes.len()) {
            self.file.write(bytes)
        } else {
            Err(Errno::NOSPC.into())
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
