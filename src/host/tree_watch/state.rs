//! Which inode is watched for which path, and what each reader of a watch has yet to hear.
//!
//! No path ceases to be watched without every reader hearing of it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::fanotify::{Event, Group};

/// Past so many paths, a reader that has not come for them is told that anything may have changed.
const MAX_UNREAD: usize = 100_000;

/// Names an inode, as events do.
pub(super) type Handle = Arc<[u8]>;

#[derive(Default)]
pub(super) struct Unread {
    /// Each with all that is below it.
    pub changed: HashSet<Arc<Path>>,
    /// Directories, without what is in them.
    pub touched: HashSet<Arc<Path>>,
}

#[derive(Default)]
pub(super) struct State {
    pub paths: HashMap<Handle, Arc<Path>>,
    pub handles: BTreeMap<Arc<Path>, Handle>,
    /// The files that somebody may have mapped for writing. Each scan must look at them.
    pub opened: HashSet<Handle>,
    /// Those of them that have not been checked for a writer since they were last opened, with that time.
    pub unchecked: HashMap<Handle, Instant>,
    /// How often each was checked since the last scan.
    pub checks: HashMap<Handle, u8>,
    /// By the reader's number. `None` if anything may have changed.
    pub unread: HashMap<u64, Option<Unread>>,
    /// A mark was refused since the last scan.
    pub is_full: bool,
    /// The operator has heard that the marks have run out.
    pub has_warned: bool,
}

impl State {
    /// The last reader has gone, and no other may come.
    pub fn has_ended(&self) -> bool {
        self.unread.is_empty()
    }

    pub fn catch_up(&mut self, group: &Group) {
        group.read(|event| match event {
            Event::Renamed(directory, name) => {
                if let Some(path) = self.paths.get(directory).map(|it| it.join(name)) {
                    self.forget(&path);
                }
            }
            Event::Left(inode) => {
                if let Some(path) = self.paths.get(inode).cloned() {
                    self.forget(&path);
                }
            }
            Event::Changed(inode) => {
                if let Some(path) = self.paths.get(inode).cloned() {
                    self.report(&path);
                }
            }
            Event::Touched(inode) => {
                if let Some(path) = self.paths.get(inode) {
                    // Only a scan adds to those that are watched, so this needs no limit.
                    self.unread.values_mut().flatten().for_each(|it| _ = it.touched.insert(path.clone()));
                }
            }
            Event::Opened(inode) => {
                if let Some(handle) = self.paths.get_key_value(inode).map(|it| it.0.clone()) {
                    self.note_opened(handle);
                }
            }
            Event::Lost => {
                self.forget(Path::new(""));
                group.remove_marks();
            }
        });
    }

    pub fn note_opened(&mut self, file: Handle) {
        self.opened.insert(file.clone());
        self.unchecked.insert(file, Instant::now());
    }

    fn report(&mut self, path: &Arc<Path>) {
        for unread in self.unread.values_mut() {
            match unread {
                Some(Unread { changed, .. }) if path.parent().is_some() && changed.len() < MAX_UNREAD => {
                    changed.insert(path.clone());
                }
                _ => *unread = None,
            }
        }
    }

    /// Reports a path, and stops watching it and all below it. The kernel takes no handle to remove a mark, so
    /// the marks stay, and serve again if a scan finds their inodes.
    pub fn forget(&mut self, top: &Path) {
        self.report(&Arc::<Path>::from(top));
        let from_top = self.handles.range::<Path, _>((Bound::Included(top), Bound::Unbounded));
        let below: Vec<Handle> =
            from_top.take_while(|it| it.0.starts_with(top)).map(|it| it.1.clone()).collect();
        for handle in below {
            if let Some(path) = self.paths.remove(&handle) {
                self.handles.remove(&path);
            }
            self.opened.remove(&handle);
            self.unchecked.remove(&handle);
            self.checks.remove(&handle);
        }
    }
}
