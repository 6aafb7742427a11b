//! The limits on what an image may unpack to.
//!
//! Apart from these, the zstd decoder refuses a window over its default of 128 MiB.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::error::{Error, ErrorCode};
use crate::host::reserve::DiskMeter;

/// As Docker's. So many names also fit the one page that a mount's options have.
pub(super) const MAX_LAYERS: usize = 127;
/// Of a manifest, an index or a config.
pub(super) const MAX_DOCUMENT_BYTES: u64 = 8 << 20;
/// Of one entry's headers: its long names, PAX records and sparse map.
pub(super) const MAX_HEADER_BYTES: u64 = 256 << 10;
const MAX_ENTRIES: u64 = 2_000_000;
/// Of the paths that are remembered until their layers' ends.
const MAX_REMEMBERED_BYTES: u64 = 384 << 20;
/// Real images grow about threefold. One may grow by this factor, and by the allowance besides.
const MAX_GROWTH: u64 = 100;
const ALLOWANCE: u64 = 1 << 30;
/// What a name counts as, since a directory takes a block.
const ENTRY_BYTES: u64 = 4096;

/// What the layers of one image have taken so far.
#[derive(Default)]
pub(crate) struct Budget {
    /// The size that the source claims for them all. Absent for files that were never packed.
    declared: Option<u64>,
    packed: AtomicU64,
    unpacked: AtomicU64,
    entries: AtomicU64,
    remembered: AtomicU64,
    disk: DiskMeter,
    /// By whoever waits for the image, for which another source may be tried after this one.
    is_cancelled: Arc<AtomicBool>,
    has_failed: AtomicBool,
}

impl Budget {
    pub fn new(declared: Option<u64>, is_cancelled: Arc<AtomicBool>) -> Self {
        Self { declared, is_cancelled, ..Self::default() }
    }

    pub fn packed(&self) -> u64 {
        self.packed.load(Relaxed)
    }

    pub fn add_packed(&self, bytes: usize) -> io::Result<()> {
        self.packed.fetch_add(bytes as u64, Relaxed);
        self.go_on()
    }

    pub fn add_unpacked(&self, bytes: u64) -> io::Result<()> {
        self.check_growth(self.unpacked.fetch_add(bytes, Relaxed) + bytes, self.packed())
    }

    /// Refuses a file by its header, before any of it is read.
    pub fn expect_file(&self, size: u64) -> io::Result<()> {
        self.check_growth(size, self.declared.unwrap_or_default())
    }

    pub fn add_entry(&self, directory: impl AsFd) -> io::Result<()> {
        if self.entries.fetch_add(1, Relaxed) >= MAX_ENTRIES {
            return Err(past_limit("it has more than the limit of 2,000,000 entries"));
        }
        self.add_unpacked(ENTRY_BYTES)?;
        self.add_written(directory, ENTRY_BYTES as usize)
    }

    pub fn add_remembered(&self, bytes: usize) -> io::Result<()> {
        match self.remembered.fetch_add(bytes as u64, Relaxed) < MAX_REMEMBERED_BYTES {
            true => Ok(()),
            false => Err(past_limit("its paths take more than the limit of 384 MiB")),
        }
    }

    pub fn add_written(&self, file: impl AsFd, bytes: usize) -> io::Result<()> {
        match self.disk.admits(file, bytes) {
            true => Ok(()),
            false => {
                Err(io::Error::new(io::ErrorKind::StorageFull, "the disk is down to the host's reserve"))
            }
        }
    }

    /// Makes the other layers' work fail soon. Returns whether this is the first call.
    pub fn cancel(&self) -> bool {
        !self.has_failed.swap(true, Relaxed)
    }

    pub fn go_on(&self) -> io::Result<()> {
        if self.is_cancelled.load(Relaxed) || self.has_failed.load(Relaxed) {
            Err(io::Error::other("it was cancelled"))
        } else {
            Ok(())
        }
    }

    fn check_growth(&self, unpacked: u64, packed: u64) -> io::Result<()> {
        if self.declared.is_some() && unpacked > packed.saturating_mul(MAX_GROWTH).saturating_add(ALLOWANCE) {
            return Err(past_limit("it unpacks to more than the limit of 1 GiB plus 100 times its size"));
        }
        self.go_on()
    }
}

pub(super) fn past_limit(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::FileTooLarge, cause)
}

pub(super) fn too_many_layers() -> Error {
    ErrorCode::TooLarge
        .because(format!("it has more than the limit of {MAX_LAYERS} layers"))
        .advise("join some of its steps, or copy the result into a new stage")
}
