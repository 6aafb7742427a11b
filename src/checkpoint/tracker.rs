//! What a server keeps from one checkpoint, diff or restore to the next, so that each costs what has changed.
//!
//! Some costs do not shrink with the change. Each call asks about every ignored directory, and reads git's index if
//! that has changed. A diff also reads the index, and looks through what is left out until it finds a change there.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::exclusions::Tracked;
use super::snapshot::Directory;
use super::store::{History, Objects};
use super::workspace::Workspace;
use crate::error::Result;
use crate::host::tree_watch::{Changes, MIN_FILES, TreeWatch};
use crate::sync::lock;

#[derive(Default)]
pub(crate) struct Tracker {
    objects: Mutex<Option<Arc<Objects>>>,
    pub(super) workspace: Mutex<Tracking>,
    /// The one outside the workspace.
    pub(super) repository: Mutex<Tracking>,
}

impl Tracker {
    pub(super) fn objects(&self, history: &History) -> Result<Arc<Objects>> {
        let mut kept = lock(&self.objects);
        let objects = history.objects_after(kept.take().and_then(Arc::into_inner))?;
        Ok(kept.insert(objects.into()).clone())
    }
}

/// Of one tree.
#[derive(Default)]
pub(super) struct Tracking {
    /// What the last scan found, unless it failed.
    pub last: Option<Arc<Directory>>,
    pub watch: Option<TreeWatch>,
    pub tracked: Tracked,
    surroundings: Option<Surroundings>,
}

/// What a scan's result depends on, and no watch hears of.
#[derive(PartialEq)]
struct Surroundings {
    hidden: Vec<PathBuf>,
    closed: Vec<(u64, u64)>,
    acting_for: Option<Option<(u32, u32)>>,
}

impl Surroundings {
    fn of(Workspace { access, reading, .. }: &Workspace) -> Self {
        Self { hidden: access.hidden.clone(), closed: reading.closed.clone(), acting_for: reading.acting_for }
    }
}

/// For a tree that has not been scanned. What git ignores counts too.
fn seems_large(root: &Path) -> bool {
    let (mut pending, mut count) = (vec![root.to_owned()], 0);
    while let Some(directory) = pending.pop() {
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            count += 1;
            if count >= MIN_FILES {
                return true;
            }
            pending.extend(entry.file_type().is_ok_and(|it| it.is_dir()).then(|| entry.path()));
        }
    }
    false
}

impl Tracking {
    /// What may differ from [`Self::last`], or `None` if anything may. A scan must follow, and replace that.
    pub fn catch_up(&mut self, workspace: &Workspace) -> Option<Changes> {
        self.tracked.refresh();
        let before = self.surroundings.replace(Surroundings::of(workspace));
        let (root, last) = (workspace.access.root.as_path(), self.last.as_ref());
        let is_large = || last.map_or_else(|| seems_large(root), |it| it.files >= MIN_FILES);
        let (top, _) = workspace.directory(Path::new(""), 0).ok()?;
        let changes = TreeWatch::catch_up(&mut self.watch, (root, top.as_fd()), is_large);
        changes.filter(|_| last.is_some() && before == self.surroundings)
    }
}
