//! What a sandbox sees of the host.

use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) struct Mount {
    /// The path inside.
    pub target: PathBuf,
    #[serde(flatten)]
    pub source: Source,
}

impl std::fmt::Display for Mount {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ", self.target.display())?;
        match &self.source {
            Source::Host { path, access, .. } => write!(f, "from {} ({access:?})", path.display()),
            Source::Tracked { path } | Source::Private { path } => write!(f, "from {}", path.display()),
            Source::Overlaid { path, .. } => write!(f, "from {} (copy on write)", path.display()),
            Source::Empty { .. } | Source::Copy { .. } | Source::Scrubbed { .. } => write!(f, "in memory"),
            Source::Guard { guard, .. } => write!(f, "guarded ({guard:?})"),
        }
    }
}

/// Host paths have no links in them, and a back end must not follow one that has appeared since.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Source {
    /// A file or directory of the user's. Nothing is ever made in it.
    Host { path: PathBuf, is_directory: bool, access: Access },
    /// A read-only file of the user's that follows the host when it replaces or makes the file.
    Tracked { path: PathBuf },
    /// A writable directory that Tideyard keeps for the sandbox.
    Private { path: PathBuf },
    /// A directory of the user's, as one of the plan's overlays shows it: writes go to the sandbox's own copy. If
    /// the kernel refuses the overlay, the directory is left out, or else shown as it is.
    Overlaid { path: PathBuf, or_read_only: bool },
    /// Covers a toolchain's file at the target with one that lacks its credentials.
    Scrubbed {
        #[serde(skip)]
        contents: Vec<u8>,
    },
    /// A directory in memory, to hold other mounts.
    Empty { writable: bool },
    /// A writable directory that starts with these files, and goes with the sandbox.
    Copy {
        #[serde(skip)]
        files: Vec<CopiedFile>,
    },
    /// Restricts what another mount shows at the target. `path` is the same file on the host.
    Guard { path: PathBuf, guard: Guard },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CopiedFile {
    pub name: String,
    pub mode: u32,
    pub contents: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Access {
    /// Readable as far as any user could read it, or as its owner could if it [`is_private`].
    Read,
    /// Readable as its owner could read it.
    ReadAsOwner,
    Write,
}

/// Whether nobody but the owner could even look inside, so that a grant to others would be void.
pub(crate) fn is_private(metadata: &std::fs::Metadata) -> bool {
    let open_to_all = if metadata.is_dir() { 0o5 } else { 0o4 };
    std::os::unix::fs::MetadataExt::mode(metadata) & open_to_all != open_to_all
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Guard {
    /// Cannot be renamed, replaced or removed, and so neither can the way to what lies below.
    Pin,
    ReadOnly,
    /// Read-only too, but the git broker makes some writes there.
    Brokered,
    /// An exception in a directory that is read-only.
    Writable,
    HideFile,
    HideDirectory,
}
