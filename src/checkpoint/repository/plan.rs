//! What a restore does in a repository that other work trees share.
//!
//! The workspace's own files, such as `HEAD` and the index, go back as any others do, and so does its branch.
//! Of the rest, what has gone missing comes back, and nothing is removed or moved.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::refs::{self, Refs};
use super::{Recorded, Repository, SHOWN_AT, reftable};
use crate::checkpoint::compare::{Change, compare_trees};
use crate::checkpoint::files::Files;
use crate::checkpoint::report::{abridged, branch_move, listed};
use crate::checkpoint::snapshot::Snapshot;
use crate::checkpoint::store::Objects;
use crate::checkpoint::tree::Node;
use crate::checkpoint::workspace::Workspace;
use crate::checkpoint::writer::Writer;
use crate::error::Result;

/// The kinds of file in `objects/pack` that git cannot make again from the others.
const PACK_FILES: &[&str] = &["pack", "idx", "promisor", "mtimes"];
/// Each work tree has its own of these.
const PRIVATE_REFS: &[&str] = &["refs/bisect", "refs/rewritten", "refs/worktree"];

#[derive(Default)]
pub(in crate::checkpoint) struct Plan {
    /// Each before what it holds. Paths start at the common directory.
    pub changes: Vec<Change>,
    /// The refs to set, and what they are now.
    updates: Refs,
    present: Refs,
    has_table: bool,
    /// Those that differ from the checkpoint, and stay as they are.
    kept: Vec<PathBuf>,
}

impl Repository {
    pub fn plan(&self, objects: &Objects, recorded: &Recorded, snapshot: &Snapshot) -> Result<Plan> {
        let mut plan = Plan::default();
        let differences = compare_trees(objects, (recorded.mode, recorded.tree), snapshot)?;
        if differences.is_empty() {
            return Ok(plan);
        }
        let (then, now) = (Files::Stored(objects, recorded.tree), Files::Present(&self.files, snapshot));
        let (old, present) = (refs::all(&then).unwrap_or_default(), refs::all(&now));
        plan.has_table = refs::has_table(&then);
        // What git could not read either goes back as it was.
        let is_broken = present.is_none() || (plan.has_table && !refs::has_table(&now));
        plan.present =
            present.unwrap_or_else(|| if plan.has_table { Refs::new() } else { refs::loose(&now) });
        if !(is_broken && plan.has_table) {
            let taken = self.branches_of_others(&then, &now);
            let is_own = |name: &Path| {
                let name = name.to_string_lossy().into_owned();
                (name == "HEAD" && self.is_submodule())
                    || (recorded.branches.contains(&name) && !taken.contains(&name))
            };
            plan.choose_refs(&old, is_own);
        }
        let is_wanted = |change: &Change| {
            let Change { path, then, now, .. } = change;
            let (top, depth) =
                (path.iter().next().and_then(|it| it.to_str()).unwrap_or(""), path.iter().count());
            let is_shared = matches!(
                top,
                "" | "lfs" | "logs" | "objects" | "packed-refs" | "refs" | "reftable" | "shallow"
            );
            if path.starts_with(&self.entry) && (!is_shared || (self.is_submodule() && path == "logs/HEAD")) {
                return true;
            }
            match (then, now) {
                (None, _) => false,
                (Some(Node::Directory { .. }), Some(Node::Directory { mode, .. })) => mode & 0o700 != 0o700,
                (Some(Node::Directory { .. }), _) if depth == 1 => true,
                (Some(Node::Directory { .. }), None) => {
                    depth == 2 && ["heads", "tags", "pack", "info"].iter().any(|it| path.ends_with(it))
                }
                _ => match top {
                    "objects" | "lfs" => holds_objects(path),
                    "logs" => {
                        now.is_none()
                            && path.strip_prefix(top).is_ok_and(|it| it == "HEAD" || plan.will_have(it))
                    }
                    "packed-refs" | "reftable" => is_broken,
                    "HEAD" | "config" => now.is_none(),
                    _ => false,
                },
            }
        };
        let wanted: Vec<bool> = differences.iter().map(is_wanted).collect();
        plan.changes = with_their_ways(differences, &wanted);
        Ok(plan)
    }

    /// Those that other work trees have checked out.
    fn branches_of_others(&self, then: &Files<'_>, now: &Files<'_>) -> Vec<String> {
        let (top, others) = (Path::new(""), Path::new("worktrees"));
        let names =
            self.files.directory(others, 0).and_then(|it| Workspace::names(&it.0)).unwrap_or_default();
        let entries = names.iter().map(|name| others.join(name)).filter(|it| *it != self.entry);
        let mut taken: Vec<_> = entries.flat_map(|entry| refs::checked_out(now, &entry)).collect();
        if !self.is_submodule() {
            // The `HEAD` of a bare repository may have named the workspace's branch all along.
            let before = refs::checked_out(then, top);
            taken.extend(refs::checked_out(now, top).into_iter().filter(|it| !before.contains(it)));
        }
        taken
    }
}

/// Whether a path in `objects` or `lfs` is named after its contents, or says where others are borrowed from.
fn holds_objects(path: &Path) -> bool {
    let names: Vec<_> = path.iter().map(|it| it.to_str().unwrap_or_default()).collect();
    let is_hex = |name: &str| name.bytes().all(|it| it.is_ascii_hexdigit());
    match names[..] {
        ["objects", "pack", name] => name.rsplit_once('.').is_some_and(|it| PACK_FILES.contains(&it.1)),
        ["objects", "info", "alternates"] | ["lfs", "objects", ..] => true,
        ["objects", ref parts @ ..] => parts.iter().all(|it| is_hex(it)),
        _ => false,
    }
}

/// The wanted changes, with the directories that lead to them, and the removal of what stands in their way.
fn with_their_ways(changes: Vec<Change>, wanted: &[bool]) -> Vec<Change> {
    let (mut ways, mut cleared) = (HashSet::<PathBuf>::new(), HashSet::new());
    for (change, _) in changes.iter().zip(wanted).filter(|(change, wanted)| **wanted && change.then.is_some())
    {
        change.path.ancestors().skip(1).all(|it| ways.insert(it.into()));
        cleared.extend(change.is_in_the_way().then(|| change.path.clone()));
    }
    let is_needed = |change: &Change| match change.then {
        Some(_) => ways.contains(&change.path) && !change.now.as_ref().is_some_and(Node::is_directory),
        None => change.path.ancestors().any(|it| cleared.contains(it)),
    };
    changes
        .into_iter()
        .zip(wanted)
        .filter(|(change, wanted)| **wanted || is_needed(change))
        .map(|it| it.0)
        .collect()
}

impl Plan {
    fn choose_refs(&mut self, old: &Refs, is_own: impl Fn(&Path) -> bool) {
        for (name, value) in old.iter().filter(|(name, value)| self.present.get(*name) != Some(value)) {
            if !name.starts_with("refs") && !is_own(name)
                || PRIVATE_REFS.iter().any(|it| name.starts_with(it))
            {
                continue;
            }
            // Git cannot have both `a` and `a/b`.
            let next = self.present.range(name.clone()..).next();
            let is_taken = name.ancestors().any(|it| self.present.contains_key(it))
                || next.is_some_and(|it| it.0.starts_with(name));
            if !is_taken || (is_own(name) && self.present.contains_key(name)) {
                self.updates.insert(name.clone(), value.clone());
            } else if !name.starts_with("refs/remotes") {
                self.kept.push(name.clone());
            }
        }
    }

    fn will_have(&self, name: &Path) -> bool {
        self.present.contains_key(name) || self.updates.contains_key(name)
    }

    pub fn sets_refs(&self) -> bool {
        !self.updates.is_empty()
    }

    /// All that it changes, at the paths that reports show.
    pub fn shown(&self) -> impl Iterator<Item = Change> {
        let node =
            |value: &String| Node::File { mode: 0o644, size: 0, content: blake3::hash(value.as_bytes()) };
        let refs = self.updates.iter().map(move |(name, value)| Change {
            path: name.clone(),
            then: Some(node(value)),
            now: self.present.get(name).map(node),
            stamp: None,
        });
        self.changes
            .iter()
            .cloned()
            .chain(refs)
            .map(|it| Change { path: Path::new(SHOWN_AT).join(it.path), ..it })
    }

    /// What has become of the refs, in words.
    pub fn moves(&self) -> Vec<String> {
        let line = |(name, value): (&PathBuf, &String)| {
            let (old, new) = (self.present.get(name).map(String::as_str), Some(value.as_str()));
            branch_move(name.strip_prefix("refs/heads").ok()?, "", old, new)
        };
        let mut lines = abridged(self.updates.iter().filter_map(line).collect());
        let is_branch = |name: &&PathBuf| name.starts_with("refs/heads");
        lines.extend(
            listed(self.updates.keys().filter(|it| !is_branch(it)))
                .map(|it| format!("git's refs are back: {it}")),
        );
        lines.extend(listed(self.kept.iter()).map(|names| {
            format!("git's refs that have changed, and stay so since other work trees share them: {names}")
        }));
        lines
    }

    /// Call it once the objects are back. Returns the paths that could not be written.
    pub fn set_refs(&mut self, files: &Workspace, snapshot: &Snapshot) -> Vec<(PathBuf, io::Error)> {
        let (mut writer, now) = (Writer::new(files), Files::Present(files, snapshot));
        let mut put = |path: &Path, bytes: &[u8]| {
            let directories: Vec<_> = path.ancestors().skip(1).collect();
            // As in a repository that a group shares, all gets the rights of the directory that it is in.
            let mut mode = 0;
            for directory in directories.into_iter().rev() {
                match files.directory(directory, 0) {
                    Ok((_, status)) => mode = status.st_mode & crate::checkpoint::DIRECTORY_BITS,
                    Err(_) => writer.directory(directory, mode)?,
                }
            }
            writer.expect(path, now.entry(path).and_then(|it| it.stamp))?;
            if files.directory(path, 0).is_ok() {
                writer.remove(path)?;
            }
            writer.file(path, mode & 0o666, |file| file.write_all(bytes))
        };
        let mut failures = Vec::new();
        if !self.has_table {
            self.updates.retain(|name, value| {
                put(name, format!("{value}\n").as_bytes())
                    .map_err(|it| failures.push((name.clone(), it)))
                    .is_ok()
            });
        } else if self.sets_refs() {
            let written = reftable::appended(&now, &self.updates)
                .and_then(|files| files.iter().try_for_each(|(path, bytes)| put(path, bytes)));
            failures.extend(
                written.inspect_err(|_| self.updates.clear()).err().map(|it| ("reftable".into(), it)),
            );
        }
        failures.extend(files.settle());
        failures
    }
}
