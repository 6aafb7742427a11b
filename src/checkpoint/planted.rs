//! Keeps a restore from giving the host's git a setting, a hook or an `exec` line that a sandbox wrote.
//!
//! A sandbox's caller can ask for a checkpoint at the very moment when such a file exists. So that checkpoint
//! notes which of git's control files the sandbox could have written, and a restore judges those by their contents.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::compare::Change;
use super::exclusions::is_repository;
use super::files::Files;
use super::repository::SHOWN_AT;
use super::snapshot::Snapshot;
use super::store::{History, Objects, Record};
use super::tree::{self, Entry, Node};
use super::workspace::Workspace;
use crate::host::git::runs_nothing;
use crate::policy::GitMode;

/// In a git directory.
const CONTROL_FILES: &[&str] = &["commondir", "config", "config.worktree"];
const CONTROL_DIRECTORIES: &[&str] = &["branches", "hooks", "remotes"];
const NESTED: &[&str] = &["modules", "worktrees"];
/// What a rebase or a cherry-pick has still to do.
const STEP_DIRECTORIES: &[&str] = &["rebase-merge", "sequencer"];
const STEP_FILES: &[&str] = &["git-rebase-todo", "opts", "strategy", "todo"];
const MAX_JUDGED_BYTES: u64 = 4 << 20;
/// How far to search for a checkpoint that vouches for a file, and for how many files.
const MAX_EARLIER: usize = 20;
const MAX_SEARCHED: usize = 100;

/// The control files that the sandbox could have written, by the paths that reports show. `shown_at` is
/// empty for the workspace itself.
pub(super) fn suspects(workspace: &Workspace, snapshot: &Snapshot, shown_at: &str) -> Vec<(PathBuf, Node)> {
    let access = &workspace.access;
    let Some(started) = access.sandbox_started.filter(|_| !access.is_scratch && access.git != GitMode::Write)
    else {
        return Vec::new();
    };
    let is_git_directory = |path: Option<&Path>| {
        let has = |name: &str| tree::find(snapshot.entries(path?), name.as_ref());
        // Git needs no `.git` in the name.
        path.is_some_and(|it| is_place_for_git(&Path::new(shown_at).join(it)))
            || has("HEAD").and(has("objects").or(has("commondir"))).is_some()
    };
    let mut found = Vec::new();
    for (directory, listing) in &snapshot.top.walk(Path::new(""), |it| it.may_have_suspects) {
        let is_in = |names: &[&str]| {
            directory.file_name().is_some_and(|it| is_among(it, names))
                && is_git_directory(directory.parent())
        };
        let (is_top, holds_hooks) = (is_git_directory(Some(directory)), is_in(CONTROL_DIRECTORIES));
        let holds_steps = is_in(STEP_DIRECTORIES);
        let is_new = |it: &&Entry| !it.node.is_directory() && it.stamp.is_some_and(|it| it.is_after(started));
        for Entry { name, node, .. } in listing.entries.iter().filter(is_new) {
            let is_control = is_repository(name)
                || (is_top && is_control_name(name))
                || (holds_hooks && !(directory.ends_with("hooks") && is_idle_hook(name, node)));
            let path = directory.join(name);
            if (is_control && !workspace.is_protected(&path)) || (holds_steps && is_among(name, STEP_FILES)) {
                found.push((Path::new(shown_at).join(path), node.clone()));
            }
        }
    }
    found
}

/// By the names alone, so that [`suspects`] can pass over most of a tree.
pub(super) fn may_hold_suspect(directory: &Path, entries: &[Entry]) -> bool {
    directory.file_name().is_some_and(is_control_name)
        || entries
            .iter()
            .any(|it| !it.node.is_directory() && (is_repository(&it.name) || is_control_name(&it.name)))
}

fn is_control_name(name: &OsStr) -> bool {
    [CONTROL_FILES, CONTROL_DIRECTORIES, NESTED, STEP_DIRECTORIES].iter().any(|it| is_among(name, it))
}

/// Whether git would look for a repository there, whatever it holds at the moment.
fn is_place_for_git(path: &Path) -> bool {
    let inner: Vec<_> = path.iter().rev().take_while(|it| !is_repository(it)).collect();
    // A branch may have any name.
    let is_among_refs =
        inner.windows(2).any(|it| it[1] == "refs" && is_among(it[0], &["heads", "remotes", "tags"]));
    path.iter().any(is_repository) && inner.last().is_none_or(|it| is_among(it, NESTED) && !is_among_refs)
}

fn is_idle_hook(name: &OsStr, node: &Node) -> bool {
    name.as_bytes().ends_with(b".sample") || matches!(node, Node::File { mode, .. } if mode & 0o111 == 0)
}

fn is_among(name: &OsStr, names: &[&str]) -> bool {
    names.iter().any(|it| name.eq_ignore_ascii_case(it))
}

/// For a record. A file that a restore has put back is new too, so an earlier checkpoint can vouch for one.
pub(super) fn unvouched(suspects: Vec<(PathBuf, Node)>, history: &History, objects: &Objects) -> Vec<String> {
    if suspects.is_empty() {
        return Vec::new();
    }
    let labels = history.labels().unwrap_or_default();
    let earlier: Vec<_> =
        labels.iter().rev().take(MAX_EARLIER).filter_map(|it| history.read(it).ok()).collect();
    let vouches = |record: &Record, path: &Path, node: &Node| {
        let (tree, inner) = match (&record.repository, path.strip_prefix(SHOWN_AT)) {
            (Some(repository), Ok(inner)) if inner.parent().is_some() => (repository.tree, inner),
            _ => (record.tree, path),
        };
        !is_noted(record, path)
            && Files::Stored(objects, tree).entry(inner).is_some_and(|it| it.node == *node)
    };
    let is_vouched =
        |at, path: &Path, node: &Node| at < MAX_SEARCHED && earlier.iter().any(|it| vouches(it, path, node));
    let left = suspects.iter().enumerate().filter(|(at, (path, node))| !is_vouched(*at, path, node));
    let mut paths: Vec<String> = left.map(|(_, (path, _))| path.to_string_lossy().into()).collect();
    paths.sort_unstable();
    paths
}

fn is_noted(record: &Record, path: &Path) -> bool {
    record.sandbox_written.binary_search_by(|it| it.as_str().cmp(&path.to_string_lossy())).is_ok()
}

/// Takes out the changes that would bring back what a sandbox planted, and returns their shown paths.
pub(super) fn withhold(
    changes: &mut Vec<Change>,
    record: &Record,
    objects: &Objects,
    shown_at: &str,
) -> Vec<PathBuf> {
    let shown = |change: &Change| Path::new(shown_at).join(&change.path);
    let is_planted = |change: &mut Change| match &change.then {
        Some(node) if !record.sandbox_written.is_empty() && is_noted(record, &shown(change)) => {
            let text = Files::Stored(objects, record.tree).contents(&change.path, node, MAX_JUDGED_BYTES);
            !text.is_some_and(|text| is_inert(&shown(change), &text))
        }
        _ => false,
    };
    changes.extract_if(.., is_planted).map(|change| shown(&change)).collect()
}

/// Whether a control file with these contents is known to make git run nothing.
fn is_inert(path: &Path, text: &[u8]) -> bool {
    if path.parent().and_then(Path::file_name).is_some_and(|it| is_among(it, CONTROL_DIRECTORIES)) {
        return false;
    }
    match path.file_name().and_then(OsStr::to_str).unwrap_or_default() {
        "commondir" => {
            text.trim_ascii_end() == b"../.." && path.iter().nth_back(2).is_some_and(|it| it == "worktrees")
        }
        ".git" => text.strip_prefix(b"gitdir: ").is_some_and(|target| {
            // Where git itself keeps the directories of submodules and worktrees.
            let parts = Path::new(OsStr::from_bytes(target.trim_ascii_end())).components();
            let inner: Vec<_> = parts.skip_while(|it| !is_repository(it.as_os_str())).collect();
            inner.get(1).is_some_and(|it| is_among(it.as_os_str(), NESTED))
                && inner.iter().all(|it| matches!(it, Component::Normal(_)))
        }),
        _ => runs_nothing(path, text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_git_writes_by_itself_is_told_from_what_runs_a_program() {
        let pairs = [
            ("n/.git/config", "[core]\nbare = false\n", "[core]\nfsmonitor = x\n"),
            (".git/rebase-merge/git-rebase-todo", "pick 12 exec\n# exec\n", "pick 12\n \tx\ttrue\n"),
            (".git/rebase-merge/strategy", "ort\n", "../x\n"),
            (".git/worktrees/a/commondir", "../..\n", "../../c\n"),
            ("sub/.git", "gitdir: ../.git/modules/sub\n", "gitdir: ../.git/modules/../../x\n"),
        ];
        for (path, harmless, harmful) in pairs {
            assert_eq!(
                [harmless, harmful].map(|it| is_inert(path.as_ref(), it.as_bytes())),
                [true, false],
                "{path}"
            );
        }
        assert!(
            !is_inert(".git/hooks/config".as_ref(), b"") && !is_inert(".git/commondir".as_ref(), b"../..")
        );
    }
}
