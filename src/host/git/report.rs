//! What the broker and the watch tell the sandbox's owner.

use std::path::PathBuf;
use std::sync::Arc;

pub(crate) type Reporter = Arc<dyn Fn(Report) + Send + Sync>;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Report {
    /// The broker has not made a write.
    Refused { path: PathBuf, what: String },
    /// It has made one that runs nothing, but that the user would not expect.
    Changed { path: PathBuf, what: String },
    /// Something that the host would run was taken out of this file, and is `kept` in another.
    Undone { path: PathBuf, what: String, kept: Option<PathBuf>, is_gits: bool },
    /// The same was found, and is still there.
    Found { path: PathBuf, what: String },
    /// It has appeared since a Tideyard was killed while its sandbox ran.
    Left { path: PathBuf, what: String },
    /// A commit was made, and the user's config asks for a signature.
    Unsigned,
    /// The host has replaced a path that a mount protected.
    GuardLost,
    /// The sandbox must end. The words complete "the sandbox is not running: ...".
    End { reason: String },
}
