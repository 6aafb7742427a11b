//! The system calls that seccomp hands to the guest, and what the guest then asks of the host's git broker.

use std::path::PathBuf;

use super::codec::{Blob, Wire, wire};
use super::supervisor::Subject;

/// A native guest's end of the broker's socket.
pub const BROKER_FD: i32 = 4;
/// The longest request: two paths.
pub const MAX_BROKER_FRAME: usize = 20 << 10;
/// While a sandbox writes files, the broker hears [`BrokerRequest::Writing`] at least this often.
pub const WRITING_INTERVAL_MS: u64 = 250;
/// `O_WRONLY`, `O_RDWR`, `O_CREAT` and `O_TRUNC`.
pub const FOR_WRITING: i32 = 0o1103;

wire! {
    struct Notify {
        /// The seccomp filter that notifies of the `calls`.
        filter: Blob,
        calls: Vec<(u32, FileCall)>,
        /// Refuses instead, where the kernel gives no listener. It will not do if there is a `broker`.
        fallback: Blob,
        /// Commands may have mount namespaces of their own. The `fallback` will not do then either.
        allows_nested: bool,
        broker: Option<BrokerSetup>,
    }
}

wire! {
    struct BrokerSetup {
        /// A Unix socket to connect to. Without one, [`BROKER_FD`] is connected already.
        address: Option<PathBuf>,
        /// Whether the broker makes the writes in each directory. The innermost counts.
        directories: Vec<(PathBuf, bool)>,
    }
}

wire! {
    /// With `is_at`, each path comes after a directory's descriptor.
    #[derive(Copy)]
    enum FileCall {
        0 => Open { is_at: bool },
        1 => Creat,
        2 => Openat2,
        3 => Mkdir { is_at: bool },
        4 => Unlink { is_at: bool },
        5 => Rmdir,
        6 => Rename { is_at: bool, has_flags: bool },
        7 => Chmod { subject: Subject, mode_at: u8 },
        8 => Access { is_at: bool },
        9 => Symlink { is_at: bool },
        10 => Utimensat,
        /// It may write a file, and git can do without it.
        11 => Other,
        12 => Link { is_at: bool },
    }
}

impl FileCall {
    pub fn removes_name(self) -> bool {
        matches!(self, Self::Unlink { .. } | Self::Rmdir | Self::Rename { .. })
    }

    /// Whether it could reach a hidden file that has no cover.
    pub fn takes_file(self) -> bool {
        matches!(
            self,
            Self::Open { .. } | Self::Creat | Self::Unlink { .. } | Self::Rename { .. } | Self::Link { .. }
        )
    }
}

wire! {
    /// Paths are absolute, as the sandbox sees them. The answer is an errno of four bytes, or 0; for `Open`
    /// a descriptor comes with it.
    enum BrokerRequest {
        /// A call that may write some file is about to go on. Only the first is answered.
        0 => Writing,
        /// A call is about to write in a repository in this directory, or to make one.
        1 => Repository { path: PathBuf },
        2 => Open { path: PathBuf, flags: i32, mode: u32 },
        3 => Mkdir { path: PathBuf, mode: u32 },
        4 => Remove { path: PathBuf, is_directory: bool },
        5 => Rename { from: PathBuf, to: PathBuf, flags: u32 },
        6 => Chmod { path: PathBuf, mode: u32 },
        /// The kernel's two `timespec`s as four numbers, or none for now.
        7 => SetTimes { path: PathBuf, times: Vec<u64> },
        8 => MayWrite { path: PathBuf },
        9 => Symlink { path: PathBuf, target: PathBuf },
    }
}
