//! What differs between a checkpoint and the workspace.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use blake3::Hash;
use rustix::fs::{AtFlags, FileType};

use super::scan::MAX_DEPTH;
use super::snapshot::Snapshot;
use super::stamps::Stamp;
use super::store::{Objects, Record};
use super::tree::{self, Entry, Node, Reason};
use super::workspace::{Workspace, has_moved};
use crate::error::{Error, ErrorCode, Result};
use crate::host::confined::{READ, SEARCH, kind};

/// One path that differs. A directory that is on both sides differs only by its mode.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    /// Empty for the workspace's own directory.
    pub path: PathBuf,
    pub then: Option<Node>,
    pub now: Option<Node>,
    pub(super) stamp: Option<Stamp>,
}

impl Change {
    /// Whether what is there now must go, since a restore cannot simply replace it.
    pub fn is_in_the_way(&self) -> bool {
        let (then, now) = (self.then.as_ref(), self.now.as_ref());
        now.is_some_and(|now| then.is_none_or(|then| then.is_directory() != now.is_directory()))
    }
}

#[derive(Default)]
pub(super) struct Comparison {
    /// Each before what it holds.
    pub changes: Vec<Change>,
    /// What is left out on one side, and missing or readable on the other.
    pub not_restorable: BTreeSet<PathBuf>,
    /// What is hidden, and was not there at the checkpoint.
    pub newly_hidden: Vec<PathBuf>,
    /// The workspace's listings that differ from the checkpoint's.
    pub listings: Vec<Hash>,
}

struct Walk<'a> {
    objects: &'a Objects,
    snapshot: &'a Snapshot,
    is_fork: bool,
    found: Comparison,
}

/// `paths` are relative, and none means everything.
pub(super) fn compare(
    objects: &Objects,
    record: &Record,
    snapshot: &Snapshot,
    paths: &[PathBuf],
) -> Result<Comparison> {
    let walk = Walk { objects, snapshot, is_fork: record.forked, found: Comparison::default() };
    paths.iter().try_for_each(|path| walk.check(record, path))?;
    let mut found = walk.all(&record.root())?;
    // A chosen path comes back with the directories that lead to it.
    let is_needed = |change: &Change| {
        let [then, now] = [&change.then, &change.now].map(|it| it.as_ref().is_some_and(Node::is_directory));
        then && !now && paths.iter().any(|path| path.starts_with(&change.path))
    };
    found.changes.retain(|change| is_chosen(paths, &change.path) || is_needed(change));
    found.not_restorable.retain(|path| is_chosen(paths, path));
    Ok(found)
}

/// For another tree than a workspace's, given by its mode and its listing.
pub(super) fn compare_trees(
    objects: &Objects,
    (mode, tree): (u32, Hash),
    snapshot: &Snapshot,
) -> Result<Vec<Change>> {
    let walk = Walk { objects, snapshot, is_fork: false, found: Comparison::default() };
    Ok(walk.all(&Node::Directory { mode, tree })?.changes)
}

pub(super) fn is_chosen(paths: &[PathBuf], path: &Path) -> bool {
    paths.is_empty() || paths.iter().any(|chosen| path.starts_with(chosen))
}

impl Walk<'_> {
    fn all(mut self, recorded: &Node) -> Result<Comparison> {
        let root = Entry { name: "".into(), node: self.snapshot.top.node(), stamp: None };
        self.visit(Path::new(""), Some(recorded), Some(&root), false).map(|_| self.found)
    }

    /// A misspelled path must not look like one that has not changed.
    fn check(&self, record: &Record, path: &Path) -> Result<()> {
        let (mut then, mut now, mut here) = (Some(record.root()), Some(record.root()), PathBuf::new());
        for name in path {
            let listing = then.as_ref().filter(|it| it.is_directory()).and_then(Node::object);
            let listing = listing.map(|tree| self.objects.tree(tree)).transpose()?.unwrap_or_default();
            then = tree::find(&listing, name).cloned();
            now = tree::find(self.snapshot.entries(&here), name).cloned();
            here.push(name);
            if [&then, &now]
                .iter()
                .any(|it| matches!(it, Some(Node::LeftOut(why)) if *why != Reason::Special))
            {
                let (here, name) = (here.display(), &record.label.name);
                return Err(Error::invalid(format!("{here} is left out of {name}, and stays as it is")));
            }
        }
        if then.is_some() || now.is_some() {
            return Ok(());
        }
        Err(ErrorCode::NotFound
            .because(format!("{} is neither in {} nor in the workspace", path.display(), record.label.name))
            .advise("paths start at the workspace"))
    }

    /// `is_doomed`: it lies in a directory that the checkpoint lacks. Returns whether something stays there.
    fn visit(
        &mut self,
        path: &Path,
        then: Option<&Node>,
        now: Option<&Entry>,
        is_doomed: bool,
    ) -> Result<bool> {
        let then = then.filter(|it| **it != Node::LeftOut(Reason::Special));
        let (stamp, now) = (now.and_then(|it| it.stamp), now.map(|it| &it.node));
        match (then, now) {
            (None, None) | (Some(Node::LeftOut(_)), Some(_)) => return Ok(true),
            (Some(Node::LeftOut(_)), None) if self.is_fork => return Ok(false),
            (None, Some(Node::LeftOut(Reason::Special))) if !is_doomed => return Ok(true),
            (None, Some(Node::LeftOut(Reason::Hidden))) => {
                self.found.newly_hidden.push(path.to_owned());
                return Ok(true);
            }
            (_, Some(Node::LeftOut(reason))) | (Some(Node::LeftOut(reason)), None)
                if *reason != Reason::Special =>
            {
                self.found.not_restorable.extend((*reason != Reason::Hidden).then(|| path.to_owned()));
                return Ok(now.is_some());
            }
            _ => {}
        }
        let parts = |node: Option<&Node>| match node {
            Some(Node::Directory { mode, tree }) => Some((*mode, *tree)),
            _ => None,
        };
        let ((old_mode, old), (new_mode, new), at) =
            (parts(then).unzip(), parts(now).unzip(), self.found.changes.len());
        if old_mode.is_none() || old_mode != new_mode {
            self.found.changes.push(Change {
                path: path.into(),
                then: then.cloned(),
                now: now.cloned(),
                stamp,
            });
        }
        if old == new {
            return Ok(false);
        }
        if path.iter().count() > MAX_DEPTH {
            return Err(ErrorCode::Io.because("the checkpoint is damaged: it nests deeper than any can"));
        }
        self.found.listings.extend(new);
        let recorded = old.map(|tree| self.objects.tree(&tree)).transpose()?.unwrap_or_default();
        let present = self.snapshot.entries(path);
        let mut stays = false;
        let (mut recorded, mut present) = (recorded.iter().peekable(), present.iter().peekable());
        while let Some(name) = recorded.peek().into_iter().chain(present.peek()).map(|&it| &it.name).min() {
            let (then, now) =
                (recorded.next_if(|it| it.name == *name), present.next_if(|it| it.name == *name));
            if then.map(|it| &it.node) != now.map(|it| &it.node) {
                stays |= self.visit(&path.join(name), then.map(|it| &it.node), now, old.is_none())?;
            }
        }
        // A new directory cannot go while it holds something that is left out.
        if stays && then.is_none() {
            self.found.changes.remove(at);
        }
        Ok(stays)
    }
}

/// Whether anything at or below a path has changed since a time. A checkpoint thus need not look into
/// what it leaves out: whatever is made, written, moved or removed gives some inode a new change time.
pub(super) fn is_touched(workspace: &Workspace, path: &Path, since: u64) -> bool {
    let mut pending = Vec::new();
    let look =
        |directory: &Path, only: Option<&OsStr>, pending: &mut Vec<PathBuf>| -> std::io::Result<bool> {
            let (handle, _) = workspace.directory(directory, 0)?;
            for name in only.map_or_else(|| Workspace::names(&handle), |name| Ok(vec![name.into()]))? {
                let status = rustix::fs::statat(&handle, &name, AtFlags::SYMLINK_NOFOLLOW)?;
                if workspace.reading.admit(&status, 0).is_ok() && Stamp::of(&status).is_after(since) {
                    return Ok(true);
                }
                if kind(&status) == FileType::Directory
                    && workspace.reading.admit(&status, READ | SEARCH).is_ok()
                {
                    pending.push(directory.join(name));
                }
            }
            Ok(false)
        };
    let mut outcome = look(path.parent().unwrap_or(path), path.file_name(), &mut pending);
    while !outcome.unwrap_or_else(|error| has_moved(&error)) {
        let Some(directory) = pending.pop() else { return false };
        outcome = look(&directory, None, &mut pending);
    }
    true
}
