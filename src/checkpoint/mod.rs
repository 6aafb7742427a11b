//! Undo for a workspace: checkpoints of its files, what has changed since, and the way back.
//!
//! All of it works on a directory of the host, blocks, and knows no sandbox. A checkpoint is a tree of
//! listings and contents, each stored once under its hash.

mod apply;
mod compare;
mod contents;
mod difference;
mod exclusions;
mod files;
mod fork;
mod planted;
pub(crate) mod report;
mod repository;
mod restore;
mod room;
mod scan;
mod snapshot;
mod stamps;
mod store;
mod tracker;
mod tree;
mod workspace;
mod writer;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Error, ErrorCode, Result};
use crate::host::file_clock;
use crate::policy::paths::normalize;
use crate::progress::Progress;
pub(crate) use compare::Change;
use difference::Difference;
use files::Files;
#[cfg(any(test, fuzzing))]
pub(crate) use repository::fuzz as reftable_fuzz;
use repository::{Repository, SHOWN_AT};
pub(crate) use restore::Restored;
use scan::{Extent, Scanner};
use snapshot::Snapshot;
pub(crate) use stamps::now;
#[cfg(any(test, fuzzing))]
pub(crate) use store::fuzz;
use store::{Batch, Objects, Turn};
pub(crate) use store::{History, Label, Memory, Origin, Pruned, Record, check_name, prune, unknown};
pub(crate) use tracker::Tracker;
pub(crate) use tree::{DIRECTORY_BITS, FILE_BITS, Node, Reason};
pub(crate) use workspace::{Access, Workspace};
pub(crate) use writer::Writer;

/// The clock that stamps files lags by up to a tick of the kernel's.
const FILE_CLOCK_LAG: Duration = Duration::from_millis(11);

/// A workspace with its history.
pub(crate) struct Checkpoints {
    pub history: History,
    pub workspace: Workspace,
    /// Goes before the names that are made up.
    pub prefix: String,
    pub progress: Progress,
    /// Present where more is to follow in the same workspace.
    pub tracker: Option<Arc<Tracker>>,
}

pub(crate) struct Saved {
    pub record: Record,
    pub left_out: Vec<(PathBuf, Reason)>,
    /// Where `.git` leads, if that is out of the workspace and not in the checkpoint.
    outside_repository: Option<PathBuf>,
    pub warnings: Vec<String>,
}

/// What a diff or a restore goes by.
pub(crate) struct Target {
    pub record: Record,
    /// Relative. None means everything.
    pub paths: Vec<PathBuf>,
    /// Otherwise it is merely the newest.
    pub is_named: bool,
}

/// What has changed since a checkpoint.
pub(crate) struct Diff<'a> {
    /// Each before what it holds.
    pub changes: Vec<Change>,
    /// What the checkpoint leaves out, and has changed.
    pub not_restorable: Vec<PathBuf>,
    /// If nothing has changed, the newest checkpoint that differs.
    pub older: Option<String>,
    pub warning: Option<String>,
    objects: Arc<Objects>,
    workspace: &'a Workspace,
}

impl Checkpoints {
    /// For the user, in a directory of theirs.
    pub fn for_user(history: History, access: Access) -> Result<Self> {
        let progress = Progress::default();
        Ok(Self {
            history,
            workspace: Workspace::open(access)?,
            prefix: String::new(),
            progress,
            tracker: None,
        })
    }

    pub fn save(&self, name: Option<&str>, origin: Origin, memory: Option<Memory>) -> Result<Saved> {
        name.map(check_name).transpose()?;
        let turn = self.history.turn(&self.progress)?;
        let label = turn.label(name, origin, &self.prefix)?;
        let (objects, outer_rules) = (self.objects()?, exclusions::outer_rules(&self.workspace.access));
        let (batch, taken) = (Batch::new(&turn, Some(&*objects))?, stamps::now());
        let (scanner, repository) =
            (self.scanner(&turn, &objects, Some(&batch)), Repository::of(&self.workspace.access)?);
        let scan = |it: &Repository| scanner.scan(&it.files, Extent::Repository(it), None);
        let outside = repository.as_ref().map(scan).transpose()?;
        let snapshot = scanner.scan(&self.workspace, Extent::Present(&outer_rules), None)?;
        let record = self.record(label, &objects, &snapshot, repository.as_ref().zip(outside.as_ref()), None);
        let record = Record { taken, outer_rules, memory, ..record };
        let outside_repository =
            exclusions::outside_repository(&self.workspace).filter(|_| repository.is_none());
        self.workspace.settle();
        let warnings =
            snapshot.warning().into_iter().chain(self.stored_again(&objects, &snapshot, &batch.copied()));
        let warnings = warnings.collect();
        batch.commit()?;
        self.publish(&turn, &record, &snapshot)?;
        if !self.workspace.access.is_scratch {
            turn.keep_spare_room();
        }
        Ok(Saved { record, left_out: snapshot.left_out, outside_repository, warnings })
    }

    /// A warning about the large files of which the last checkpoint has a copy too, as of a log that grows.
    fn stored_again(
        &self,
        objects: &Objects,
        snapshot: &Snapshot,
        copied: &HashSet<blake3::Hash>,
    ) -> Option<String> {
        let labels = self.history.labels().ok().filter(|_| !copied.is_empty())?;
        let last = Files::Stored(objects, self.history.read(labels.last()?).ok()?.tree);
        let mut again = Vec::new();
        for (directory, listing) in
            snapshot.unstored(objects).iter().filter(|it| !it.0.iter().any(exclusions::is_repository))
        {
            for entry in &listing.entries {
                if let Node::File { size, content, .. } = &entry.node
                    && copied.contains(content)
                    && let path = directory.join(&entry.name)
                    && last.entry(&path).is_some_and(|it| matches!(it.node, Node::File { .. }))
                {
                    again.push((*size, path));
                }
            }
        }
        again.sort_unstable();
        let files = report::listed(again.iter().rev().map(|(size, path)| report::sized(path, *size)))?;
        Some(format!(
            "stored whole once more, as at each checkpoint after a change: {files}; to leave such a file out, keep it \
             in a directory that git ignores"
        ))
    }

    /// It stores nothing.
    pub fn diff(&self, target: &Target) -> Result<Diff<'_>> {
        let (turn, objects) = (self.history.turn(&self.progress)?, self.objects()?);
        let (scanner, (repository, warning)) =
            (self.scanner(&turn, &objects, None), self.repository_for(target));
        let difference =
            Difference::find(&scanner, &self.workspace, repository.as_ref(), target, &Default::default())?;
        let older = difference.older(&self.history, &objects, target);
        let (Difference { snapshot, mut found, outside, .. }, Target { record, paths, .. }) =
            (difference, target);
        found.changes.extend(outside.iter().flat_map(|it| it.plan.shown()));
        for (path, reason) in snapshot.left_out {
            if !matches!(reason, Reason::Hidden | Reason::Special)
                && compare::is_chosen(paths, &path)
                && !found.not_restorable.contains(&path)
                && compare::is_touched(&self.workspace, &path, record.taken)
            {
                found.not_restorable.insert(path);
            }
        }
        self.workspace.settle();
        let not_restorable = found.not_restorable.into_iter().collect();
        Ok(Diff {
            changes: found.changes,
            not_restorable,
            older,
            warning,
            objects,
            workspace: &self.workspace,
        })
    }

    fn objects(&self) -> Result<Arc<Objects>> {
        match &self.tracker {
            Some(tracker) => tracker.objects(&self.history),
            None => self.history.objects().map(Arc::new),
        }
    }

    fn scanner<'a>(
        &'a self,
        turn: &'a Turn<'a>,
        objects: &'a Objects,
        batch: Option<&'a Batch<'a>>,
    ) -> Scanner<'a> {
        Scanner { turn, objects, batch, progress: &self.progress, tracker: self.tracker.as_deref() }
    }

    /// The repository outside the workspace, if the target takes it in, or else a warning if it cannot be had.
    fn repository_for(&self, target: &Target) -> (Option<Repository>, Option<String>) {
        let recorded = target
            .record
            .repository
            .as_ref()
            .filter(|_| compare::is_chosen(&target.paths, SHOWN_AT.as_ref()));
        match recorded.map(|it| Repository::reopen(&self.workspace.access, it)).transpose() {
            Ok(repository) => (repository, None),
            Err(error) => {
                (None, Some(format!("the git repository outside the workspace is passed over: {error}")))
            }
        }
    }

    /// The caller fills in the time, the rules and the memory. `restored` is the checkpoint that it is to undo.
    fn record(
        &self,
        label: Label,
        objects: &Objects,
        snapshot: &Snapshot,
        outside: Option<(&Repository, &Snapshot)>,
        restored: Option<&Record>,
    ) -> Record {
        let top = &snapshot.top;
        let mut suspects = planted::suspects(&self.workspace, snapshot, "");
        suspects.extend(
            outside.iter().flat_map(|(it, snapshot)| planted::suspects(&it.files, snapshot, SHOWN_AT)),
        );
        let restored = restored.and_then(|it| it.repository.as_ref());
        Record {
            label,
            workspace: self.workspace.access.root.to_string_lossy().into(),
            taken: 0,
            mode: top.listing.mode,
            tree: top.tree,
            files: top.files,
            bytes: top.bytes,
            outer_rules: Vec::new(),
            ignored: exclusions::identities(&self.workspace, &snapshot.left_out),
            forked: false,
            identity: self.workspace.identity(),
            repository: outside.map(|(repository, snapshot)| repository.record(snapshot, restored)),
            sandbox_written: planted::unvouched(suspects, &self.history, objects),
            hide: self.workspace.access.hide.hide.texts(),
            memory: None,
        }
    }

    fn publish(&self, turn: &Turn<'_>, record: &Record, snapshot: &Snapshot) -> Result<()> {
        turn.publish(record)?;
        // From now on, a change to what was left out must get a later time than the record has.
        while !snapshot.left_out.is_empty()
            && file_clock() <= Duration::from_nanos(record.taken)
            && record.taken().elapsed().is_ok_and(|it| it < FILE_CLOCK_LAG)
        {
            std::thread::sleep(Duration::from_micros(250));
        }
        Ok(())
    }
}

/// A path as a caller wrote it, relative to the workspace at `root`.
pub(crate) fn relative(root: &Path, path: &Path) -> Result<PathBuf> {
    if path.as_os_str().is_empty() {
        return Err(Error::invalid("a path is empty; `.` is the workspace"));
    }
    normalize(&root.join(path)).strip_prefix(root).map(Path::to_owned).map_err(|_| {
        ErrorCode::OutsideWorkspace
            .because(format!("{:.200} is outside the workspace", path.to_string_lossy()))
            .advise(format!("a checkpoint holds only {}", root.display()))
    })
}
