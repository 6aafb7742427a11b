//! Work on the host's directory trees that only a process with all of the user's ids can do.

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
        3 => Export { layers: Vec<PathBuf>, path: PathBuf, to: PathBuf },
        4 => Move { from: PathBuf, to: PathBuf },
        5 => Remove { root: PathBuf },
        6 => Fill { layers: Vec<PathBuf>, path: PathBuf, directory: PathBuf },
    }
}
