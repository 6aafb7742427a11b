//! Makes a workspace's files those of a checkpoint again.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::apply::{apply, explain};
use super::compare::{Change, Comparison, is_chosen};
use super::difference::Difference;
use super::report::{Branches, listed};
use super::repository::{Repository, SHOWN_AT};
use super::room::Room;
use super::store::{Batch, Label, Memory, Objects, Origin, Record, Turn, is_full};
use super::tree::{Node, Reason};
use super::workspace::Workspace;
use super::{Checkpoints, Target, planted, stamps};
use crate::error::{Error, ErrorCode, Result};
use crate::progress::Progress;

/// First as the disks say that there is room, and then as if there were none.
const ATTEMPTS_AT_ROOM: u32 = 2;

pub(crate) struct Restored {
    /// The checkpoint of what was there before.
    pub undo: Record,
    /// What was undone.
    pub changes: Vec<Change>,
    /// If nothing was, the newest checkpoint that differs.
    pub older: Option<String>,
    /// What became of git's branches.
    pub moves: Vec<String>,
    /// A line about what was not looked into, and so may not be as it was.
    pub untouched: Option<String>,
    pub warnings: Vec<String>,
    /// Why some paths are not as they should be. All others are.
    pub failure: Option<Error>,
}

struct Restore<'a> {
    checkpoints: &'a Checkpoints,
    target: &'a Target,
    turn: &'a Turn<'a>,
    repository: Option<&'a Repository>,
    room: Room,
}

/// The present is saved, and nothing has been restored yet.
struct Prepared<'a> {
    objects: Arc<Objects>,
    difference: Difference<'a>,
    undo: Record,
    older: Option<String>,
    warnings: Vec<String>,
}

/// Why the present was not saved.
enum Setback {
    NoRoom,
    /// An object that it relied on is damaged, and has been marked to be stored anew.
    Damage(Error),
    Failed(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Checkpoints {
    /// Fails only if it has changed nothing, but for deleting a file that had filled the disk.
    pub fn restore(&self, target: &Target, memory: Option<Memory>) -> Result<Restored> {
        let turn = self.history.turn(&self.progress)?;
        let label = turn.label(None, Origin::Restore, &self.prefix)?;
        let (repository, warning) = self.repository_for(target);
        let mut restore = Restore {
            checkpoints: self,
            target,
            turn: &turn,
            repository: repository.as_ref(),
            room: Room::default(),
        };
        let mut prepared = restore.prepare(&label, &memory).map_err(|error| match restore.room.loss() {
            Some(loss) => error.advise(loss),
            None => error,
        })?;
        prepared.warnings.extend(warning);
        Ok(restore.finish(prepared))
    }
}

impl<'a> Restore<'a> {
    fn prepare(&mut self, label: &Label, memory: &Option<Memory>) -> Result<Prepared<'a>> {
        let (mut has_found_damage, mut attempts) = (false, 0);
        loop {
            let setback = match self.save_present(label, memory) {
                Ok(prepared) => return Ok(prepared),
                Err(setback) => setback,
            };
            self.turn.clear_staging();
            match setback {
                Setback::Damage(_) if !std::mem::replace(&mut has_found_damage, true) => continue,
                Setback::Damage(error) => return Err(error.advise("nothing was changed")),
                Setback::Failed(error) if !is_full(&error) || attempts == ATTEMPTS_AT_ROOM => {
                    return Err(error);
                }
                Setback::Failed(_) | Setback::NoRoom => attempts += 1,
            }
            self.turn.release_spare_room();
            let objects = self.checkpoints.objects()?;
            let (difference, _) = self.find(&objects, None)?;
            let (snapshot, changes) = (&difference.snapshot, &difference.found.changes);
            self.room.make(&self.checkpoints.workspace, (self.turn, &*objects), snapshot, changes)?;
        }
    }

    /// What is to be undone, with warnings about what is not. All that it takes is checked.
    fn find(&self, objects: &Objects, batch: Option<&Batch<'_>>) -> Result<(Difference<'a>, Vec<String>)> {
        let (Checkpoints { workspace, progress, .. }, record) = (self.checkpoints, &self.target.record);
        let scanner = self.checkpoints.scanner(self.turn, objects, batch);
        let mut difference = Difference::find(&scanner, workspace, self.repository, self.target, &self.room)?;
        self.require_same_directory(&difference.found.changes)?;
        let changes = &mut difference.found.changes;
        if workspace.access.is_read_only && !changes.is_empty() {
            return Err(ErrorCode::PermissionDenied
                .because("files differ from the checkpoint, and the workspace is read-only (--sandbox-mode)")
                .advise("nothing was changed; the user can run `tideyard restore`"));
        }
        let mut spared = spare_protected(workspace, changes);
        let mut withheld = planted::withhold(changes, record, objects, "");
        if let Some(outside) = &mut difference.outside {
            let (files, plan) = (&outside.repository.files, &mut outside.plan);
            if files.access.is_read_only && (plan.sets_refs() || !plan.changes.is_empty()) {
                *plan = Default::default();
                spared.push(SHOWN_AT.into());
            }
            spared.extend(
                spare_protected(files, &mut plan.changes).iter().map(|it| Path::new(SHOWN_AT).join(it)),
            );
            withheld.extend(planted::withhold(&mut plan.changes, record, objects, SHOWN_AT));
        }
        progress.counting("checking the checkpoint");
        verify_recorded(objects, record, difference.stored_changes(), progress)?;
        let warnings = [
            listed(spared.iter()).map(|paths| {
                format!("not restored, since they are protected: {paths}; the user can run `tideyard restore`")
            }),
            listed(withheld.iter()).map(|paths| {
                format!("not restored, since a sandbox may have written them, and git would run what they say: {paths}")
            }),
        ];
        Ok((difference, warnings.into_iter().flatten().collect()))
    }

    /// Only the user, and only by a checkpoint's name, can have it overwrite another directory than its own.
    fn require_same_directory(&self, changes: &[Change]) -> Result<()> {
        let (workspace, Target { record, is_named, .. }) = (&self.checkpoints.workspace, self.target);
        let is_another = record.identity.zip(workspace.identity()).is_some_and(|(then, now)| then != now);
        let is_insisted = *is_named && workspace.access.sandbox_started.is_none();
        let mut touched = changes.iter().filter(|it| it.now.is_some() && it.path.parent().is_some());
        if !is_another || is_insisted || touched.next().is_none() {
            return Ok(());
        }
        let (root, name) = (workspace.access.root.display(), &record.label.name);
        Err(ErrorCode::PermissionDenied
            .because(format!(
                "{name} is of an earlier directory at {root}, and would overwrite this one's files"
            ))
            .advise(format!("nothing was changed; the user can do it anyway with `tideyard restore {name}`")))
    }

    fn save_present(&self, label: &Label, memory: &Option<Memory>) -> Result<Prepared<'a>, Setback> {
        let (checkpoints, record) = (self.checkpoints, &self.target.record);
        let (objects, taken) = (checkpoints.objects()?, stamps::now());
        let batch = Batch::new(self.turn, Some(&*objects))?;
        // With the same exclusions, so that it holds whatever the restore may touch.
        let (difference, mut warnings) = self.find(&objects, Some(&batch))?;
        let Difference { snapshot, found, outside, .. } = &difference;
        if self.room.is_needed(&checkpoints.workspace, &objects, &found.changes) {
            return Err(Setback::NoRoom);
        }
        // A copy that an earlier checkpoint stored is about to become the only one.
        let progress = checkpoints.progress.counting("checking the checkpoint");
        verify_present(&objects, found, progress).map_err(Setback::Damage)?;
        batch.commit()?;
        let outside = outside.as_ref().map(|it| (it.repository, &it.snapshot));
        let undo = Record {
            taken,
            outer_rules: record.outer_rules.clone(),
            memory: memory.clone(),
            ..checkpoints.record(label.clone(), &objects, snapshot, outside, Some(record))
        };
        checkpoints.publish(self.turn, &undo, snapshot)?;
        warnings.extend(snapshot.warning());
        let older = difference.older(&checkpoints.history, &objects, self.target);
        Ok(Prepared { objects, difference, undo, older, warnings })
    }

    fn finish(&self, prepared: Prepared<'_>) -> Restored {
        let Prepared { objects, difference, undo, older, mut warnings } = prepared;
        let Difference { snapshot, found: Comparison { mut changes, not_restorable, .. }, outside, .. } =
            difference;
        let Checkpoints { workspace, progress, .. } = self.checkpoints;
        let branches = Branches::before(workspace, &snapshot, &changes);
        let (moved, mut failures) = self.room.clear(workspace, (self.turn, &*objects), &changes);
        changes.retain(|change| !failures.iter().any(|(path, _)| *path == change.path));
        failures.extend(apply(workspace, &objects, &changes, progress));
        let mut moves = branches.moves(workspace);
        workspace.settle();
        changes.extend(self.room.removed());
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        if let Some(mut outside) = outside {
            let files = &outside.repository.files;
            let mut failed = apply(files, &objects, &outside.plan.changes, progress);
            failed.extend(outside.plan.set_refs(files, &outside.snapshot));
            failures.extend(failed.into_iter().map(|(path, error)| (Path::new(SHOWN_AT).join(path), error)));
            changes.extend(outside.plan.shown());
            moves.extend(outside.plan.moves());
        }
        let failed: HashSet<&Path> = failures.iter().map(|(path, _)| path.as_path()).collect();
        changes.retain(|change| !failed.contains(change.path.as_path()));
        warnings.extend(self.room.loss().into_iter().chain(moved));
        warnings.extend(
            listed(not_restorable.iter())
                .map(|paths| format!("not restored, since the checkpoint leaves them out: {paths}")),
        );
        let untouched = snapshot.left_out.iter().filter(|(path, reason)| {
            !matches!(reason, Reason::Hidden | Reason::Special)
                && is_chosen(&self.target.paths, path)
                && !not_restorable.contains(path)
        });
        let untouched = listed(untouched.map(|(path, _)| path))
            .map(|paths| format!("left as they are, since the checkpoint does not hold them: {paths}"));
        let failure = explain(&failures)
            .map(|error| error.advise(format!("{} has what was there before the restore", undo.label.name)));
        Restored { undo, changes, older, moves, untouched, warnings, failure }
    }
}

/// Takes out the changes that may not be undone, and returns their paths.
fn spare_protected(workspace: &Workspace, changes: &mut Vec<Change>) -> Vec<PathBuf> {
    let is_spared = |change: &mut Change| {
        let mut closed = workspace.access.protected.iter().chain(&workspace.access.hidden);
        let mut holds_one = || closed.any(|path| path.starts_with(&change.path));
        workspace.is_protected(&change.path) || (change.is_in_the_way() && holds_one())
    };
    changes.extract_if(.., is_spared).map(|change| change.path).collect()
}

fn verify_recorded<'a>(
    objects: &Objects,
    record: &Record,
    changes: impl Iterator<Item = &'a Change>,
    progress: &Progress,
) -> Result<()> {
    let mut damaged = changes.filter_map(|change| match &change.then {
        Some(Node::File { content, .. }) => Some((&change.path, objects.verify(content, progress).err()?)),
        _ => None,
    });
    let Some((first, error)) = damaged.next() else { return Ok(()) };
    let paths = listed([first].into_iter().chain(damaged.map(|(path, _)| path))).unwrap_or_default();
    Err(ErrorCode::Io
        .because(format!("{} cannot give back {paths}: {error}", record.label.name))
        .advise("nothing was changed; restore other paths, or another checkpoint"))
}

/// Goes on past the first failure, so that each damaged object is marked, and then stored anew.
fn verify_present(objects: &Objects, comparison: &Comparison, progress: &Progress) -> Result<()> {
    let present = comparison.changes.iter().filter_map(|change| change.now.as_ref()?.object());
    let stored = present.chain(&comparison.listings).filter(|hash| objects.contains(hash));
    stored
        .filter_map(|hash| objects.verify(hash, progress).err())
        .reduce(|first, _| first)
        .map_or(Ok(()), Err)
}
