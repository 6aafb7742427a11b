//! Tells what a restore has done to git's branches, from git's files alone.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::{MAX_NAMED, spell, spelled};
use crate::checkpoint::exclusions::is_repository;
use crate::checkpoint::snapshot::Snapshot;
use crate::checkpoint::{Change, Workspace};

const MAX_PACKED_BYTES: u64 = 64 << 20;
const MAX_REF_BYTES: u64 = 4096;
const HEADS: &str = "refs/heads";

/// The repositories whose references are about to change.
pub(in crate::checkpoint) struct Branches(Vec<Repository>);

struct Repository {
    directory: PathBuf,
    /// The branches that have a file of their own, before or after.
    loose: BTreeSet<PathBuf>,
    before: Tips,
    /// Its references are in a form that is not read here.
    has_table: bool,
}

/// Commits by branch, and what `HEAD` says.
type Tips = (BTreeMap<String, String>, Option<String>);

/// The git directory, if a path is one of its references.
fn directory_of(path: &Path) -> Option<&Path> {
    let is_in_git = |it: &&Path| it.iter().any(is_repository) && !it.iter().any(|name| name == "logs");
    let directory = match path.ancestors().filter(|it| it.ends_with(HEADS) || it.ends_with("reftable")).last()
    {
        Some(heads) if heads.ends_with(HEADS) => heads.parent()?.parent(),
        Some(table) => table.parent(),
        None => path.parent().filter(|_| path.ends_with("packed-refs") || path.ends_with(".git/HEAD")),
    };
    directory.filter(is_in_git)
}

impl Branches {
    pub fn before(workspace: &Workspace, snapshot: &Snapshot, changes: &[Change]) -> Self {
        let directories: BTreeSet<&Path> = changes.iter().filter_map(|it| directory_of(&it.path)).collect();
        let repository = |directory: &Path| {
            let heads = directory.join(HEADS);
            let listings = snapshot.directory(&heads).map(|it| it.walk(&heads, |_| true)).unwrap_or_default();
            let present = listings
                .iter()
                .flat_map(|(path, listing)| listing.entries.iter().map(|it| path.join(&it.name)));
            let paths = present.chain(changes.iter().map(|it| it.path.clone()));
            let loose = paths.filter_map(|path| Some(path.strip_prefix(&heads).ok()?.to_owned())).collect();
            let has_table = changes.iter().any(|it| it.path.starts_with(directory.join("reftable")));
            Repository {
                before: tips(workspace, directory, &loose),
                directory: directory.into(),
                loose,
                has_table,
            }
        };
        Self(directories.into_iter().take(100).map(repository).collect())
    }

    pub fn moves(self, workspace: &Workspace) -> Vec<String> {
        let mut lines = Vec::new();
        for Repository { directory, loose, before: (before, old_head), has_table } in self.0 {
            let (after, head) = tips(workspace, &directory, &loose);
            let place = if directory == Path::new(".git") {
                "".into()
            } else {
                format!(" in {}", spelled(&directory))
            };
            for name in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
                let [old, new] = [&before, &after].map(|tips| tips.get(name).map(String::as_str));
                lines.extend(branch_move(name.as_ref(), &place, old, new));
            }
            if let Some((old, new)) = old_head.zip(head).filter(|(old, new)| old != new) {
                lines.push(format!("git's HEAD{place} moved back from {old:.100} to {new:.100}"));
            }
            lines.extend(has_table.then(|| format!("git's branches{place} moved back to where they were")));
        }
        abridged(lines)
    }
}

/// What has become of a branch that was at `old`, if anything has.
pub(in crate::checkpoint) fn branch_move(
    name: &Path,
    place: &str,
    old: Option<&str>,
    new: Option<&str>,
) -> Option<String> {
    let what = match (old, new) {
        (Some(old), Some(new)) if old != new => format!("moved back from {old:.12} to {new:.12}"),
        (Some(old), None) => format!("is gone; it was at {old:.12}"),
        (None, Some(new)) => format!("is back, at {new:.12}"),
        _ => return None,
    };
    Some(format!("the git branch {}{place} {}", spelled(name), spell(what.as_bytes(), &[])))
}

pub(in crate::checkpoint) fn abridged(mut moves: Vec<String>) -> Vec<String> {
    if let Some(more @ 2..) = moves.len().checked_sub(MAX_NAMED) {
        moves.splice(MAX_NAMED.., [format!("{more} more git branches moved")]);
    }
    moves
}

fn tips(workspace: &Workspace, directory: &Path, loose: &BTreeSet<PathBuf>) -> Tips {
    let line = |path: &Path| Some(spell(workspace.read(path, MAX_REF_BYTES).ok()?.trim_ascii(), &[]));
    let packed = workspace.read(&directory.join("packed-refs"), MAX_PACKED_BYTES).unwrap_or_default();
    let packed = spell(&packed, &['\n']);
    let packed = packed.lines().filter_map(|line| line.split_once(" refs/heads/"));
    let loose =
        loose.iter().filter_map(|name| Some((spelled(name), line(&directory.join(HEADS).join(name))?)));
    let head = line(&directory.join("HEAD")).map(|head| head.trim_start_matches("ref: refs/heads/").into());
    (packed.map(|(commit, name)| (name.into(), commit.into())).chain(loose).collect(), head)
}
