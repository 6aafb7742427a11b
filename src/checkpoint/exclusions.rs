//! Decides which directories a scan leaves out.
//!
//! A new checkpoint goes by git's rules as they are. A scan that is compared with a checkpoint goes by
//! what that one recorded, since whoever changed the files could change the rules too.
//!
//! An ignored directory that was renamed is known by its inode and time of birth, and stays under its new name. It
//! counts as new, and so a restore removes it, where the checkpoint has something else at that path, where the host may
//! run the new name, and on a file system that keeps no times of birth.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::report::Hazards;
use super::snapshot::Directory;
use super::stamps::{self, Stamp};
use super::store::Record;
use super::tree::Reason;
use super::workspace::{Access, Identity, Workspace, identity};
use crate::error::Result;
use crate::host::confined::SEARCH;
use crate::host::git::WorkTree;
use crate::host::hidden::{Finder, Hidden};
use crate::host::ignored::{Indexes, Outer, read_file};
use crate::host::tree_watch::Changes;
use crate::policy::hide::Hide;
use crate::policy::paths::normalize;
use crate::sync::lock;

/// The rules from outside the workspace's `.gitignore` files, in order of precedence.
pub(super) fn outer_rules(access: &Access) -> Vec<Outer> {
    let top = if access.is_scratch { &access.root } else { WorkTree::top_of(&access.root) };
    let mut outer = Outer::all(&access.root, top, read_file);
    // Where the workspace itself is ignored, as below a home that is a repository, all of it would be.
    outer.retain(|it| !it.ignores_all());
    outer
}

/// The globs of `--hide` with which a checkpoint was made, if it had any.
pub(super) fn hidden_by(record: &Record, access: &Access) -> Result<Option<Finder>> {
    let hide = Hide::new(&record.hide, vec![access.root.clone()])?;
    Ok((!hide.is_empty()).then(|| Finder::new(Hidden::new(hide, Vec::new()))))
}

/// The ignored directories among what a scan has left out, in order.
pub(super) fn identities(workspace: &Workspace, left_out: &[(PathBuf, Reason)]) -> Vec<Identity> {
    let find =
        |path: &Path| identity(&workspace.directory(path.parent()?, SEARCH).ok()?.0, path.file_name()?);
    let ignored = left_out.iter().filter(|(_, reason)| *reason == Reason::Ignored);
    let mut found: Vec<_> = ignored.filter_map(|(path, _)| find(path)).collect();
    found.sort_unstable();
    found
}

/// Whether the directory at a new `path`, which is in `parent`, is one of the `ignored` under another name.
/// That must not be a way to keep a restore from removing what the host would run.
pub(super) fn was_ignored(ignored: &[Identity], parent: &OwnedFd, path: &Path) -> bool {
    let found = || identity(parent, path.file_name()?);
    !ignored.is_empty()
        && found().is_some_and(|it| ignored.binary_search(&it).is_ok())
        && !Hazards::default().include(path)
}

/// Where the workspace's `.git` leads, if that is out of it, as in a linked worktree.
pub(super) fn outside_repository(workspace: &Workspace) -> Option<PathBuf> {
    let (root, name) = (&workspace.access.root, Path::new(".git"));
    let target = match workspace.read(name, 8192) {
        Ok(text) => OsStr::from_bytes(text.strip_prefix(b"gitdir: ")?.trim_ascii_end()).into(),
        Err(_) => root.join(name).read_link().ok()?,
    };
    Some(normalize(&root.join(target))).filter(|it| !it.starts_with(root))
}

pub(super) fn is_repository(name: &OsStr) -> bool {
    name == ".git"
}

/// The directories that hold files which git tracks, and so does not ignore whatever the rules say.
#[derive(Default)]
pub(super) struct Tracked(Mutex<HashMap<PathBuf, (Option<Stamp>, Indexes)>>);

/// Of the index of the work tree at `top`, if any change is sure to give another.
fn index_stamp(top: &Path) -> Option<Stamp> {
    let now = stamps::now();
    let status = rustix::fs::stat(WorkTree::at(top).directory()?.join("index")).ok()?;
    Some(Stamp::of(&status)).filter(|it| it.is_settled(now))
}

impl Tracked {
    /// Where the index cannot be read, any directory may hold some.
    pub fn contains(&self, access: &Access, directory: &Path) -> bool {
        let path = access.root.join(directory);
        let nearest = WorkTree::top_of(path.parent().unwrap_or(&path));
        let top =
            if access.is_scratch && !nearest.starts_with(&access.root) { &access.root } else { nearest };
        let mut all = lock(&self.0);
        let (stamp, index) =
            all.entry(top.to_owned()).or_insert_with(|| (index_stamp(top), Indexes::default()));
        index.track(top, &path, true).unwrap_or_else(|| {
            // The next scan tries again.
            *stamp = None;
            true
        })
    }

    /// Forgets the indexes that may have changed.
    pub fn refresh(&self) {
        lock(&self.0).retain(|top, (stamp, _)| stamp.is_some() && *stamp == index_stamp(top));
    }

    /// Adds the directories for which the answer is no longer the one that the `last` scan got.
    pub fn note_changes(&self, access: &Access, last: &Directory, changes: &mut Changes) {
        for (parent, listing) in last.walk(Path::new(""), |it| it.has_matched) {
            for (name, was_tracked) in &listing.matched {
                let path = parent.join(name);
                if self.contains(access, &path) != *was_tracked {
                    changes.add(&path);
                }
            }
        }
    }
}
