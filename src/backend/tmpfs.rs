//! How large a sandbox's /tmp and /dev/shm are. Their files are memory that no kill frees, so together they
//! may take three quarters of `--memory` at most, and half of the machine's.

use crate::host::machine_memory;
use crate::policy::Limits;

#[derive(Clone, Copy)]
pub(super) struct TmpfsSize {
    pub bytes: u64,
}

impl TmpfsSize {
    pub fn tmp(limits: &Limits) -> Self {
        Self { bytes: (limits.memory.unwrap_or(u64::MAX) / 2).min(machine_memory() / 3) }
    }

    pub fn shm(limits: &Limits) -> Self {
        Self { bytes: Self::tmp(limits).bytes / 2 }
    }

    /// For /var/tmp and /run in a container, where they cannot be parts of the file system of /tmp.
    #[cfg(feature = "containers")]
    pub fn small(limits: &Limits) -> Self {
        Self { bytes: Self::tmp(limits).bytes / 8 }
    }

    /// An inode takes about a kilobyte, which the size does not count.
    pub fn inodes(self) -> u64 {
        self.bytes / 4096
    }
}
