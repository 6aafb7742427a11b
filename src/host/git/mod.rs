//! Git repositories, as far as a sandbox could turn them against the host.
//!
//! A git directory that exists at the launch is read-only in the sandbox, and the [`Broker`] makes the writes
//! that run nothing. Everything else is left to the [`Watch`]. The host's own git is never run here: it would
//! obey whatever a sandbox had planted.

mod broker;
mod config;
mod entry;
mod formats;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod hazard;
mod index;
mod reach;
mod report;
mod settings;
mod survey;
mod user;
mod watch;
mod work_tree;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::read_bounded;
use crate::policy::paths::{self, Untrusted};
pub(crate) use broker::{Broker, Brokered, Endpoint, Opener, Rules, Writes, is_for_worktrees};
pub(crate) use entry::open_directory;
pub(crate) use hazard::runs_nothing;
pub(crate) use index::{IndexFilter, Tracked, set_skip_worktree, take_varint};
pub(crate) use reach::{Reach, Right};
pub(crate) use report::{Report, Reporter};
pub(crate) use survey::{Survey, looks_bare};
pub(crate) use user::{GitSettings, UserConfig};
pub(crate) use watch::{Scope, Watch};
pub(crate) use work_tree::WorkTree;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Repository {
    None,
    /// `.git` is a directory, or leads to one in the workspace.
    Own,
    /// A linked worktree, whose main repository points back at it.
    Worktree {
        entry: PathBuf,
        common: PathBuf,
    },
    /// A submodule, whose directory in the superproject points back at it.
    Submodule {
        directory: PathBuf,
    },
    /// `.git` leads out of the workspace to something that does not point back, and so grants nothing.
    Unverified,
    /// The workspace is a subfolder of this repository.
    Above {
        root: PathBuf,
    },
}

impl Repository {
    pub fn locate(workspace: &Path, untrusted: &Untrusted) -> Self {
        let dot_git = workspace.join(".git");
        let Ok(metadata) = dot_git.symlink_metadata() else {
            let root = workspace.ancestors().skip(1).find(|directory| directory.join(".git").exists());
            return root.map_or(Self::None, |root| Self::Above { root: root.to_owned() });
        };
        if metadata.is_dir() {
            return Self::Own;
        }
        let Some(directory) = git_directory(workspace) else { return Self::Unverified };
        if untrusted.contains(&directory) {
            return Self::Own;
        }
        // Both ways back are read from outside the sandbox's reach, and compared without following
        // `.git`, which a sandbox could link to another worktree's.
        let points_here = |path: PathBuf| {
            paths::resolve(&path)
                .is_ok_and(|it| it.real == workspace && untrusted.planted_link(&it).is_none())
        };
        let back = read_pointer(&directory.join("gitdir"), "").filter(|path| path.ends_with(".git"));
        if back.and_then(|path| Some(path.parent()?.to_owned())).is_some_and(points_here)
            && let Some(common) =
                directory.parent().filter(|it| it.ends_with("worktrees")).and_then(Path::parent)
        {
            return Self::Worktree { common: common.to_owned(), entry: directory };
        }
        let config = config::File::read(&directory.join("config"));
        if config.values("core.worktree").last().is_some_and(|path| points_here(directory.join(path))) {
            return Self::Submodule { directory };
        }
        Self::Unverified
    }

    /// The directory that holds the repository's `HEAD`, for a repository that the sandbox can see.
    pub fn directory(&self, workspace: &Path) -> Option<PathBuf> {
        match self {
            Self::Own => git_directory(workspace),
            Self::Worktree { entry: directory, .. } | Self::Submodule { directory } => {
                Some(directory.clone())
            }
            _ => None,
        }
    }
}

/// Where the host's git would look for the repository of the work tree `root`.
fn git_directory(root: &Path) -> Option<PathBuf> {
    let dot_git = root.join(".git");
    let named = if dot_git.is_dir() { dot_git } else { read_pointer(&dot_git, "gitdir: ")? };
    paths::real(&named).ok()
}

/// Reads a file that holds one path, which may be relative to the file's directory.
fn read_pointer(file: &Path, prefix: &str) -> Option<PathBuf> {
    let bytes = read_bounded(file, 1 << 20)?;
    let path = bytes.strip_prefix(prefix.as_bytes())?.split(|byte| *byte == 0).next()?;
    let end = path.iter().rposition(|byte| !b"\r\n".contains(byte))? + 1;
    Some(file.parent()?.join(OsStr::from_bytes(&path[..end])))
}
