//! Undo for a workspace: checkpoints of its files, what has changed since, and the way back.
//!
//! All of it works on a directory of the host, blocks, and knows no sandbox. A checkpoint is a tree of
//! listings and contents, each stored once under its hash.

mod compare;
mod contents;
mod exclusions;
mod fork;
mod meter;
pub(crate) mod report;
mod restore;
mod scan;
mod stamps;
mod store;
mod tree;
mod workspace;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::PoisonError;
use std::time::Duration;

use crate::error::{Error, ErrorCode, Result};
use crate::host::ignored::Outer;
use crate::policy::paths::normalize;
use crate::progress::Progress;
pub(crate) use compare::Change;
use contents::Contents;
use meter::Meter;
pub(crate) use restore::Restored;
use scan::{Scan, Snapshot};
#[cfg(any(test, fuzzing))]
pub(crate) use store::fuzz;
use store::{Batch, Objects, Turn};
pub(crate) use store::{History, Label, Memory, Origin, Pruned, Record, check_name, prune, unknown};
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
}

pub(crate) struct Saved {
    pub record: Record,
    pub left_out: Vec<(PathBuf, Reason)>,
    /// Where `.git` leads, if that is out of the workspace.
    outside_repository: Option<PathBuf>,
    pub warning: Option<String>,
}

/// What has changed since a checkpoint.
pub(crate) struct Diff<'a> {
    /// Each before what it holds.
    pub changes: Vec<Change>,
    /// What the checkpoint leaves out, and has changed.
    pub not_restorable: Vec<PathBuf>,
    objects: Objects,
    workspace: &'a Workspace,
}

impl Checkpoints {
    /// For the user, in a directory of theirs.
    pub fn for_user(history: History, access: Access) -> Result<Self> {
        let progress = std::sync::Arc::new(|line: String| crate::progress::announce(line));
        Ok(Self { history, workspace: Workspace::open(access)?, prefix: String::new(), progress })
    }

    pub fn save(&self, name: Option<&str>, origin: Origin, memory: Option<Memory>) -> Result<Saved> {
        name.map(check_name).transpose()?;
        let turn = self.history.turn(&self.progress)?;
        let label = turn.label(name, origin, &self.prefix)?;
        let (objects, outer) = (self.history.objects()?, exclusions::outer_rules(&self.workspace.access));
        let (batch, taken) = (Batch::new(&turn, Some(&objects))?, stamps::now());
        let scanned = self.scan(&turn, &objects, Some(&batch), &outer, None);
        let (snapshot, warning) = scanned.inspect_err(|_| _ = self.workspace.settle())?;
        let record = Record { memory, ..self.record(label, taken, &snapshot, outer) };
        let outside_repository = exclusions::outside_repository(&self.workspace);
        self.workspace.settle();
        batch.commit()?;
        self.publish(&turn, &record, &snapshot)?;
        Ok(Saved { record, left_out: snapshot.left_out, outside_repository, warning })
    }

    /// Of the relative `paths`, or without any of everything. It stores nothing.
    pub fn diff(&self, record: &Record, paths: &[PathBuf]) -> Result<Diff<'_>> {
        let (turn, objects) = (self.history.turn(&self.progress)?, self.history.objects()?);
        let (snapshot, _) = self.scan(&turn, &objects, None, &record.outer_rules, Some(record))?;
        let mut found = compare::compare(&objects, record, &snapshot, paths)?;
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
        Ok(Diff { changes: found.changes, not_restorable, objects, workspace: &self.workspace })
    }

    /// Also returns a warning about files that would not hold still.
    fn scan(
        &self,
        turn: &Turn<'_>,
        objects: &Objects,
        batch: Option<&Batch<'_>>,
        outer: &[Outer],
        recorded: Option<&Record>,
    ) -> Result<(Snapshot, Option<String>)> {
        let meter = Meter::new(if batch.is_some() { "checkpointing" } else { "comparing" }, &self.progress);
        let (stamps, doubted, unsteady) = (turn.stamps(), Default::default(), Default::default());
        let contents = Contents { workspace: &self.workspace, objects, batch, meter, doubted, unsteady };
        let (cache, ignored) = (stamps::Cache::parse(&stamps), recorded.map_or(&[][..], |it| &it.ignored));
        let scan = Scan { contents: &contents, cache, tracked: Default::default(), ignored };
        let snapshot = scan.run(outer, recorded.map(|it| it.tree))?;
        if snapshot.stamps != stamps {
            turn.save_stamps(&snapshot.stamps);
        }
        let unsteady = contents.unsteady.into_inner().unwrap_or_else(PoisonError::into_inner);
        let warning =
            |paths| format!("written while they were read, so the checkpoint's copies may be torn: {paths}");
        Ok((snapshot, report::listed(unsteady.iter()).map(warning)))
    }

    fn record(&self, label: Label, taken: u64, snapshot: &Snapshot, outer_rules: Vec<Outer>) -> Record {
        let Snapshot { mode, tree, files, bytes, .. } = *snapshot;
        let workspace = self.workspace.access.root.to_string_lossy().into();
        let ignored = exclusions::identities(&self.workspace, &snapshot.left_out);
        Record {
            label,
            workspace,
            taken,
            mode,
            tree,
            files,
            bytes,
            outer_rules,
            ignored,
            forked: false,
            memory: None,
        }
    }

    fn publish(&self, turn: &Turn<'_>, record: &Record, snapshot: &Snapshot) -> Result<()> {
        turn.publish(record)?;
        // From now on, a change to what was left out must get a later time than the record has.
        if !snapshot.left_out.is_empty() {
            std::thread::sleep(FILE_CLOCK_LAG.saturating_sub(record.taken().elapsed().unwrap_or_default()));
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
