//! The repository of a linked worktree or a submodule, which lies outside the workspace.
//!
//! A sandbox can write its objects and refs, so a checkpoint holds them. Other work trees share them, so a
//! restore does not simply put back the files: see [`plan`].

mod plan;
mod refs;
mod reftable;

use std::path::{Path, PathBuf};

use blake3::Hash;
use serde::{Deserialize, Serialize};

use super::files::Files;
use super::snapshot::Snapshot;
use super::store::hex;
use super::workspace::{Access, Identity, Workspace};
use crate::error::{Error, Result};
use crate::host::git;
use crate::policy::GitMode;
use crate::policy::paths::{self, Untrusted};
pub(super) use plan::Plan;
#[cfg(any(test, fuzzing))]
pub(crate) use reftable::fuzz;

/// Reports show the repository's files below this path of the workspace.
pub(super) const SHOWN_AT: &str = ".git";
/// What a checkpoint of a linked worktree holds of the common directory, beside the worktree's own entry.
const COMMON: &[&str] = &["HEAD", "config", "lfs", "logs", "objects", "packed-refs", "refs", "reftable"];

/// A repository in a checkpoint's record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Recorded {
    /// The common directory.
    directory: String,
    identity: Option<Identity>,
    /// The workspace's own directory in it, which is empty for a submodule.
    entry: String,
    /// The refs that a restore moves back.
    branches: Vec<String>,
    pub mode: u32,
    #[serde(with = "hex")]
    pub tree: Hash,
}

pub(super) struct Repository {
    /// The common directory.
    pub files: Workspace,
    entry: PathBuf,
}

/// The common directory and the workspace's entry in it, if they point back at the workspace.
fn locate(access: &Access) -> Option<(PathBuf, PathBuf)> {
    let found = match git::Repository::locate(&access.root, &Untrusted(vec![access.root.clone()])) {
        git::Repository::Worktree { entry, common } => {
            (common.clone(), entry.strip_prefix(common).ok()?.into())
        }
        git::Repository::Submodule { directory } => (directory, PathBuf::new()),
        _ => return None,
    };
    // A record is JSON.
    Some(found).filter(|(common, entry)| !access.is_scratch && common.join(entry).to_str().is_some())
}

impl Repository {
    pub fn of(access: &Access) -> Result<Option<Self>> {
        locate(access).map(|(common, entry)| Self::open(access, common, entry)).transpose()
    }

    fn open(access: &Access, common: PathBuf, entry: PathBuf) -> Result<Self> {
        let guarded = access.git_paths.iter().filter_map(|it| it.strip_prefix(&common).ok());
        let files = Workspace::open(Access {
            protected: guarded.map(Into::into).collect(),
            hidden: Vec::new(),
            is_read_only: access.is_read_only || access.git == GitMode::ReadOnly,
            root: common,
            ..access.clone()
        })?;
        Ok(Self { files, entry })
    }

    /// The one that a checkpoint holds. The pointers between it and the workspace may be among what was lost.
    pub fn reopen(access: &Access, recorded: &Recorded) -> Result<Self> {
        let place = (PathBuf::from(&recorded.directory), PathBuf::from(&recorded.entry));
        let this = Self::open(access, place.0.clone(), place.1.clone())?;
        if locate(access) == Some(place) {
            return Ok(this);
        }
        if this.files.identity() != recorded.identity {
            return Err(Error::invalid(format!("{} is another directory by now", recorded.directory)));
        }
        match this.work_tree().filter(|it| *it != access.root) {
            Some(other) => Err(Error::invalid(format!("its entry belongs to {} by now", other.display()))),
            None => Ok(this),
        }
    }

    /// The directory that the entry points back at, if that exists.
    fn work_tree(&self) -> Option<PathBuf> {
        let pointer = String::from_utf8(self.files.read(&self.entry.join("gitdir"), 8192).ok()?).ok()?;
        paths::real(self.files.access.root.join(&self.entry).join(pointer.trim_end()).parent()?).ok()
    }

    /// The workspace's own directory in it, which is empty for a submodule.
    pub fn entry(&self) -> &Path {
        &self.entry
    }

    fn is_submodule(&self) -> bool {
        self.entry.parent().is_none()
    }

    /// Whether a checkpoint holds a path, given that it holds its directory.
    pub fn holds(&self, path: &Path) -> bool {
        match path.iter().next() {
            Some(top) if top == "worktrees" => {
                !self.is_submodule() && (path.starts_with(&self.entry) || self.entry.starts_with(path))
            }
            Some(top) => self.is_submodule() || COMMON.iter().any(|name| top == *name),
            None => true,
        }
    }

    /// `restored` is the checkpoint whose restore this one is to undo.
    pub fn record(&self, snapshot: &Snapshot, restored: Option<&Recorded>) -> Recorded {
        let mut branches = refs::checked_out(&Files::Present(&self.files, snapshot), &self.entry);
        branches.extend(restored.iter().flat_map(|it| it.branches.iter().cloned()));
        branches.sort();
        branches.dedup();
        Recorded {
            directory: self.files.access.root.to_string_lossy().into(),
            identity: self.files.identity(),
            entry: self.entry.to_string_lossy().into(),
            branches,
            mode: snapshot.top.listing.mode,
            tree: snapshot.top.tree,
        }
    }
}

impl Recorded {
    pub fn is_at_place_of(&self, other: &Self) -> bool {
        (&self.directory, &self.entry) == (&other.directory, &other.entry)
    }
}
