//! What a server keeps from one checkpoint, diff or restore to the next, so that each costs what has changed.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::exclusions::Tracked;
use super::snapshot::Directory;
use super::store::{History, Objects};
use super::workspace::Workspace;
use crate::error::Result;
use crate::host::tree_watch::{Changes, TreeWatch};
use crate::sync::lock;

/// A smaller tree is scanned in a few milliseconds, and so is not worth one of the user's few inotify queues.
const MIN_FILES: u64 = 1000;
/// The most scans that go without a watch, before another is tried.
const MAX_PAUSE: u32 = 15;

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
    /// How many more scans go without a watch.
    pause: u32,
    /// The pause after the next loss. Setting a watch up costs more than a scan, so it grows while none lasts.
    next_pause: u32,
}

/// What a scan's result depends on, and no watch hears of.
#[derive(PartialEq)]
struct Surroundings {
    /// The top's device, inode and mount.
    top: (u64, u64, u64),
    /// The kernel's lines about those in the tree.
    mounts: Vec<Vec<u8>>,
    hidden: Vec<PathBuf>,
    closed: Vec<(u64, u64)>,
    acting_for: Option<Option<(u32, u32)>>,
}

impl Surroundings {
    fn of(workspace: &Workspace) -> Option<Self> {
        let (Workspace { access, reading, .. }, (_, top)) =
            (workspace, workspace.directory(Path::new(""), 0).ok()?);
        Some(Self {
            top: (top.st_dev, top.st_ino, workspace.disk().ok()?.mount),
            mounts: mounts_in(&access.root)?,
            hidden: access.hidden.clone(),
            closed: reading.closed.clone(),
            acting_for: reading.acting_for,
        })
    }
}

fn mounts_in(root: &Path) -> Option<Vec<Vec<u8>>> {
    let escape = |byte: &u8| match byte {
        b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
        _ => vec![*byte],
    };
    let root: Vec<u8> = root.as_os_str().as_bytes().iter().flat_map(escape).collect();
    let is_inside =
        |line: &&[u8]| line.split(|it| *it == b' ').nth(4).is_some_and(|it| it.starts_with(&root));
    let table = std::fs::read("/proc/self/mountinfo").ok()?;
    Some(table.split(|it| *it == b'\n').filter(is_inside).map(<[u8]>::to_vec).collect())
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
        let before = std::mem::replace(&mut self.surroundings, Surroundings::of(workspace));
        if let Some(watch) = self.watch.take() {
            let is_comparable = self.last.is_some() && before.is_some() && before == self.surroundings;
            if is_comparable && let Some(changes) = watch.changes() {
                (self.watch, self.next_pause) = (Some(watch), 0);
                return Some(changes);
            }
            (self.pause, self.next_pause) = (self.next_pause, (2 * self.next_pause + 1).min(MAX_PAUSE));
        }
        let last = self.last.as_ref();
        if self.pause > 0 {
            self.pause -= 1;
        } else if last.map_or_else(|| seems_large(&workspace.access.root), |it| it.files >= MIN_FILES) {
            self.watch = workspace.directory(Path::new(""), 0).ok().and_then(|(top, _)| TreeWatch::new(top));
            self.pause = if self.watch.is_some() { 0 } else { MAX_PAUSE };
        }
        None
    }
}
