//! The operations that the guest performs in a fork, and what they answer.

use std::path::PathBuf;

use super::codec::{Wire, wire};

/// The longest record that an operation sends. Records are frames of channel 0.
pub const MAX_RECORD: usize = 256 * 1024;

/// What [`FileOperation::Write`] sends if the file had other hard links, which keep the old contents.
pub const SPLIT_LINK: &[u8] = b"split";

/// Names and values that stay with a file, as its extended attributes under `user.e2b.`.
pub type Labels = Vec<(String, String)>;

wire! {
    enum FileOperation {
        /// Sends up to `max_bytes` from the start of a line. Done with the file's size.
        0 => Read { path: PathBuf, skip_lines: u64, max_bytes: u64 },
        /// Replaces the file with the input, which is in [`super::write_chunk`]'s form. Done with its size.
        1 => Write { path: PathBuf },
        /// Sends up to `limit` encoded [`Entry`] values, upper levels first.
        2 => List { path: PathBuf, depth: u32, limit: u32 },
        3 => MakeDirectory { path: PathBuf, parents: bool },
        4 => Remove { path: PathBuf, recursive: bool },
        /// Sends a file or a directory as an [`super::archive`].
        5 => Pack { path: PathBuf },
        /// Merges the [`super::archive`] on its input into the path.
        6 => Unpack { path: PathBuf },
        /// Like `Write`, but the file stays the same one, as those who watch it expect.
        7 => Save { path: PathBuf, labels: Labels },
        /// Sends a [`Status`] record.
        8 => Describe { path: PathBuf },
        /// Sends a [`Status`] record for all that is in a directory, each directory before its contents.
        9 => Walk { path: PathBuf, depth: u32 },
        /// Makes missing parents, and works across file systems.
        10 => Move { from: PathBuf, to: PathBuf },
        /// Sends [`Change`] records until its input ends.
        11 => Watch { path: PathBuf, recursive: bool, describe: bool },
        /// Sends a [`Usage`] record.
        12 => Measure,
        /// Stops every process, sends one byte, and lets them go on when its input ends.
        13 => Freeze,
    }
}

wire! {
    struct Entry {
        /// Relative to the directory that was asked for.
        path: PathBuf,
        kind: EntryKind,
        size: u64,
    }
}

wire! {
    #[derive(Copy)]
    enum EntryKind {
        0 => File,
        1 => Directory,
        2 => Symlink,
        3 => Other,
    }
}

wire! {
    struct Status {
        path: PathBuf,
        /// With the file's type. Of a link, it is the link's own.
        mode: u32,
        size: u64,
        /// Seconds, as two's complement, and nanoseconds.
        modified: (u64, u32),
        owner: String,
        group: String,
        /// Where a link leads, and the mode of what is there.
        target: Option<(PathBuf, Option<u32>)>,
        labels: Labels,
    }
}

wire! {
    enum Change {
        /// All earlier changes have been sent. It comes first, and then once for each byte of input.
        0 => CaughtUp,
        /// `name` is relative to the directory that is watched.
        1 => Seen { kind: ChangeKind, name: PathBuf, status: Option<Status> },
        /// The kernel's queue was full.
        2 => Lost,
    }
}

wire! {
    #[derive(Copy)]
    enum ChangeKind {
        0 => Created,
        1 => Written,
        2 => Removed,
        3 => MovedAway,
        4 => Attributes,
    }
}

wire! {
    /// What a sandbox uses, in bytes. The disk is the one that holds its workspace.
    #[derive(Copy)]
    struct Usage {
        /// Since the launch.
        cpu_ms: u64,
        memory: u64,
        /// Mapped files, which the kernel can drop.
        cached: u64,
        disk_used: u64,
        disk_size: u64,
    }
}
