//! Work on the host's directory trees that only a process with all of the user's ids can do.

use std::io::{self, Read, Write};
use std::path::PathBuf;

use super::codec::{Wire, wire};

/// With this argument, the guest's program reads a [`TreeJob`] from stdin, and writes a [`TreeSize`] to stdout.
pub const TREES: &str = "--trees";
/// With this after it, it first makes a user namespace and writes one byte, so that the host can map the ids.
pub const IN_USER_NAMESPACE: &str = "--unshare";

wire! {
    struct Owner {
        /// Relative to the tree's root, which is the empty path.
        path: PathBuf,
        uid: u32,
        gid: u32,
        /// With the set-id and sticky bits. A link has none.
        mode: u32,
    }
}

wire! {
    #[derive(Copy, Default)]
    struct TreeSize {
        bytes: u64,
        files: u64,
        /// As a layer, it has something that the default account can write, for which an overlay needs every id mapped.
        needs_range: bool,
    }
}

wire! {
    /// A directory to copy into a layer, where it hides what the lower layers have.
    struct Graft {
        from: PathBuf,
        /// Relative to the layer.
        to: PathBuf,
        /// Relative to `from`.
        left_out: Vec<PathBuf>,
    }
}

wire! {
    /// Ids are numbered as the process that does the job sees them.
    enum TreeJob {
        0 => Give { root: PathBuf, owners: Vec<Owner> },
        1 => Measure { root: PathBuf, user: Option<u32> },
        2 => CopyLayer { from: Option<PathBuf>, to: PathBuf, left_out: Vec<PathBuf>, grafts: Vec<Graft>, root_ids: (u32, u32) },
        /// Answers each [`TreeQuery`] on stdin, for as long as there are any.
        3 => Read { layers: Vec<PathBuf> },
        4 => Move { from: PathBuf, to: PathBuf },
        5 => Remove { root: PathBuf },
        6 => Fill { layers: Vec<PathBuf>, path: PathBuf, directory: PathBuf },
    }
}

wire! {
    /// Paths are relative, and no link in them is followed.
    enum TreeQuery {
        /// For a [`TreeEntry`], if there is one.
        0 => Entry { path: PathBuf },
        /// For the names in a directory, some of which may be whiteouts.
        1 => Names { path: PathBuf },
        /// For a file's bytes, which come with no count.
        2 => Contents { path: PathBuf },
    }
}

wire! {
    struct TreeEntry {
        /// With the file's type.
        mode: u32,
        ids: (u32, u32),
        size: u64,
        modified: u64,
        /// Of a file that has several names.
        shared_inode: Option<(u64, u64)>,
        /// Of a link.
        target: Option<PathBuf>,
    }
}

/// Jobs, queries and their answers travel after their length.
pub fn write_counted(value: &impl Wire, to: &mut impl Write) -> io::Result<()> {
    let mut bytes = vec![0; 8];
    value.put(&mut bytes);
    let length = bytes.len() as u64 - 8;
    bytes[..8].copy_from_slice(&length.to_le_bytes());
    to.write_all(&bytes)
}

pub fn read_counted<T: Wire>(from: &mut impl Read) -> io::Result<T> {
    let (mut length, mut bytes) = ([0; 8], Vec::new());
    from.read_exact(&mut length)?;
    from.take(u64::from_le_bytes(length)).read_to_end(&mut bytes)?;
    T::take(&mut &bytes[..]).ok_or(io::ErrorKind::UnexpectedEof.into())
}
