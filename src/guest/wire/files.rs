//! The operations that the guest performs in a fork, and what they answer.

use std::path::PathBuf;

use super::codec::{Wire, wire};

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
