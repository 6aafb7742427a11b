//! How the present differs from a checkpoint, in the workspace and in its repository outside.

use std::path::Path;

use super::Target;
use super::compare::{Change, Comparison, compare, is_chosen};
use super::contents::Storing;
use super::exclusions::{hidden_by, is_repository};
use super::repository::{Plan, Repository};
use super::room::Room;
use super::scan::{Extent, Scanner};
use super::snapshot::Snapshot;
use super::store::{History, Objects, Origin, Record};
use super::tree::Node;
use super::workspace::Workspace;
use crate::error::Result;

pub(super) struct Difference<'a> {
    pub snapshot: Snapshot,
    pub found: Comparison,
    pub outside: Option<Outside<'a>>,
    /// Nothing differs that anyone would want back.
    is_empty: bool,
}

pub(super) struct Outside<'a> {
    pub repository: &'a Repository,
    pub snapshot: Snapshot,
    pub plan: Plan,
}

/// A mere `git status` rewrites the index.
fn matters(change: &Change) -> bool {
    !(change.path.ends_with("index") && change.path.iter().any(is_repository))
}

impl<'a> Difference<'a> {
    pub fn find(
        scanner: &Scanner<'_>,
        workspace: &Workspace,
        repository: Option<&'a Repository>,
        Target { record, paths, .. }: &Target,
        room: &Room,
    ) -> Result<Self> {
        let is_tight = room.is_tight() && scanner.batch.is_some();
        let storing = |path: &Path| room.storing(path);
        let snapshot = scanner.scan(workspace, Extent::Recorded(record), is_tight.then_some(&storing))?;
        let mut found = compare(scanner.objects, record, &snapshot, paths)?;
        // A checkpoint that was made without the glob may hold what the host has deleted since.
        found.changes.retain(|it| {
            !workspace.reading.hides(&it.path, it.then.as_ref().is_some_and(Node::is_directory))
        });
        // The sandbox may have made it, and it may be something that the host runs.
        let mut hidden_then = hidden_by(record, &workspace.access)?;
        let mut is_by_glob = |path: &Path| {
            let whole = workspace.access.root.join(path);
            workspace.reading.hides(path, whole.is_dir())
                || hidden_then.as_mut().is_some_and(|it| it.hides(&whole, whole.is_dir()))
        };
        let new = std::mem::take(&mut found.newly_hidden);
        found.not_restorable.extend(new.into_iter().filter(|it| is_chosen(paths, it) && is_by_glob(it)));
        let mut outside = None;
        if let Some((repository, recorded)) = repository.zip(record.repository.as_ref()) {
            // A restore removes no object, so a new one need not be saved.
            let storing = |path: &Path| match path.starts_with("objects") || path.starts_with("lfs") {
                true => Storing::LeaveOut,
                false => Storing::Copy,
            };
            let extent = Extent::Repository(repository);
            let snapshot = scanner.scan(&repository.files, extent, is_tight.then_some(&storing))?;
            let plan = repository.plan(scanner.objects, recorded, &snapshot)?;
            outside = Some(Outside { repository, snapshot, plan });
        }
        let is_empty = !found.changes.iter().any(matters)
            && !outside.iter().flat_map(|it| it.plan.shown()).any(|it| matters(&it));
        Ok(Self { snapshot, found, outside, is_empty })
    }

    /// Those whose earlier contents come from the store.
    pub fn stored_changes(&self) -> impl Iterator<Item = &Change> {
        self.found.changes.iter().chain(self.outside.iter().flat_map(|it| &it.plan.changes))
    }

    /// Where the newest checkpoint was taken for want of a name, and has nothing to give back: the newest that has.
    pub fn older(&self, history: &History, objects: &Objects, target: &Target) -> Option<String> {
        let newest = &target.record;
        let labels = history.labels().ok().filter(|_| self.is_empty && !target.is_named)?;
        let earlier =
            labels.iter().rev().filter(|it| it.number < newest.label.number && it.origin != Origin::Restore);
        let differs_inside = |record: &Record| {
            !record.has_files_of(newest)
                && compare(objects, record, &self.snapshot, &target.paths)
                    .is_ok_and(|it| it.changes.iter().any(matters))
        };
        let differs_outside = |record: &Record| {
            let (outside, recorded) = (self.outside.as_ref()?, record.repository.as_ref()?);
            newest
                .repository
                .as_ref()
                .filter(|it| it.is_at_place_of(recorded) && it.tree != recorded.tree)?;
            outside.repository.plan(objects, recorded, &outside.snapshot).ok()?.shown().find(matters)
        };
        let mut records = earlier.filter_map(|label| history.read(label).ok());
        records.find(|it| differs_inside(it) || differs_outside(it).is_some()).map(|it| it.label.name)
    }
}
