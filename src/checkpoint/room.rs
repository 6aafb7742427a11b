//! Makes room for a restore on a full disk.
//!
//! A restore saves the present first, and so would copy the very file that has filled the disk. Here such a
//! file is moved into the store instead. Only if that leaves too little room is it deleted without being saved.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use blake3::Hash;

use super::compare::Change;
use super::contents::Storing;
use super::report::{listed, sized};
use super::snapshot::Snapshot;
use super::store::{LARGE, Objects, Turn};
use super::tree::Node;
use super::workspace::{Disk, Workspace};
use super::writer::Writer;
use crate::error::{Error, Result};

const BLOCK_BYTES: u64 = 4096;
/// For a checkpoint's listings and its record.
const OVERHEAD_BYTES: u64 = 256 << 10;
/// Files that have grown by less than this together, and by less than an eighth of their disk, have not filled it.
const RUNAWAY_BYTES: u64 = 64 << 20;

/// How a restore deals with the large files that it removes or replaces.
#[derive(Default)]
pub(super) struct Room {
    /// Absent until the disk has proved too full to copy them all.
    storing: Option<HashMap<PathBuf, Storing>>,
    /// With the bytes that each took.
    deleted: Vec<(Change, u64)>,
}

/// A large file that the restore removes or replaces, or a small one that it removes.
struct Doomed<'a> {
    change: &'a Change,
    allocated: u64,
    /// Since the checkpoint, if that is enough to count.
    growth: u64,
    storing: Storing,
    /// What saving it takes.
    cost: u64,
}

fn content_if_large(node: &Option<Node>) -> Option<&Hash> {
    node.as_ref().filter(|it| matches!(it, Node::File { size: LARGE.., .. }))?.object()
}

fn size_on_disk(node: &Option<Node>) -> u64 {
    match node {
        Some(Node::File { size, .. }) => size.next_multiple_of(BLOCK_BYTES),
        Some(Node::Directory { .. }) => BLOCK_BYTES,
        _ => 0,
    }
}

/// What the files that come back take, holes aside.
fn incoming(objects: &Objects, changes: &[Change]) -> u64 {
    let size = |it: &Change| {
        content_if_large(&it.then).and_then(|it| objects.allocated(it)).unwrap_or(size_on_disk(&it.then))
    };
    changes.iter().map(size).sum()
}

impl Room {
    pub fn is_tight(&self) -> bool {
        self.storing.is_some()
    }

    /// One that the restore does not touch need not be saved.
    pub fn storing(&self, path: &Path) -> Storing {
        self.storing.as_ref().map_or(Storing::Copy, |it| it.get(path).copied().unwrap_or(Storing::LeaveOut))
    }

    /// Whether the workspace's disk is too full for these changes, in a way that [`Self::make`] could mend.
    pub fn is_needed(&self, workspace: &Workspace, objects: &Objects, changes: &[Change]) -> bool {
        let is_large = |it: &&Change| content_if_large(&it.now).is_some();
        // A file that is replaced goes only once its successor is there.
        let freed =
            changes.iter().filter(|it| it.is_in_the_way() || !is_large(it)).map(|it| size_on_disk(&it.now));
        !self.is_tight()
            && changes.iter().any(|it| is_large(&it))
            && workspace
                .disk()
                .is_ok_and(|disk| incoming(objects, changes) > disk.available + freed.sum::<u64>())
    }

    /// `snapshot` has stored nothing. A second call believes no disk that says that it has room, as under a quota.
    pub fn make(
        &mut self,
        workspace: &Workspace,
        (turn, objects): (&Turn<'_>, &Objects),
        snapshot: &Snapshot,
        changes: &[Change],
    ) -> Result<()> {
        let measure = || Ok((workspace.disk()?, turn.disk()?));
        let (mut disk, mut store) =
            measure().map_err(|error: io::Error| Error::io("measure the disk", error))?;
        if self.is_tight() {
            (disk.available, store.available) = (0, 0);
        }
        let examine = |change| Doomed::of(change, workspace, snapshot, objects, disk.mount == store.mount);
        let mut doomed: Vec<_> = changes.iter().filter_map(examine).collect();
        doomed.sort_by_key(|it| std::cmp::Reverse(it.growth));
        let listings = snapshot.top.walk(Path::new(""), |_| true);
        let stamps: usize = listings.iter().map(|(_, it)| it.stamps.len()).sum();
        let unsaved = listings.iter().flat_map(|(_, it)| &it.entries).filter_map(|entry| match &entry.node {
            Node::File { size: size @ ..LARGE, content, .. } if !objects.contains(content) => Some(size),
            _ => None,
        });
        let doomed_small =
            doomed.iter().filter(|it| content_if_large(&it.change.now).is_none()).map(|it| it.cost);
        let saving = OVERHEAD_BYTES + stamps as u64 + unsaved.sum::<u64>() - doomed_small.sum::<u64>();
        let replaced = changes.iter().filter(|it| it.then.is_some() && content_if_large(&it.now).is_none());
        let writing =
            incoming(objects, changes).saturating_sub(replaced.map(|it| size_on_disk(&it.now)).sum());
        let fits = |count: usize| {
            let (deleted, kept) = doomed.split_at(count);
            let freed: u64 = deleted.iter().map(|it| it.allocated).sum();
            let removed: u64 =
                kept.iter().filter(|it| it.storing == Storing::Copy).map(|it| it.allocated).sum();
            let saving = saving + kept.iter().map(|it| it.cost).sum::<u64>();
            let shared = if disk.device == store.device { saving } else { 0 };
            // Two devices may be subvolumes of one disk.
            saving <= store.available + freed && writing + shared <= disk.available + freed + removed
        };
        // As few as will do, and none if no number will.
        let counts = Vec::from_iter(0..=runaways(&doomed, disk));
        let count = counts.get(counts.partition_point(|count| !fits(*count))).copied().unwrap_or(0);

        let mut writer = Writer::new(workspace);
        for Doomed { change, allocated, .. } in doomed.drain(..count) {
            writer
                .discard(&change.path)
                .map_err(|it| Error::io(format!("remove {}", change.path.display()), it))?;
            self.deleted.push((change.clone(), allocated));
        }
        self.storing = Some(doomed.iter().map(|it| (it.change.path.clone(), it.storing)).collect());
        Ok(())
    }

    /// Takes the large files out of the workspace, once the checkpoint that holds them exists. Returns a line about
    /// each that was moved, and those that failed.
    pub fn clear(
        &self,
        workspace: &Workspace,
        (turn, objects): (&Turn<'_>, &Objects),
        changes: &[Change],
    ) -> (Vec<String>, Vec<(PathBuf, io::Error)>) {
        let (mut writer, mut lines, mut failures) = (Writer::new(workspace), Vec::new(), Vec::new());
        for Change { path, now, stamp, .. } in changes.iter().filter(|_| self.is_tight()) {
            let Some(content) = content_if_large(now) else { continue };
            let outcome = writer.expect(path, *stamp).and_then(|()| {
                if self.storing(path) != Storing::Move || objects.contains(content) {
                    return writer.remove(path);
                }
                let stored = turn.adopt(content, |to| writer.move_out(path, to))?;
                lines.push(format!(
                    "there was no room to copy {}, so it was moved into the checkpoint, and still takes its room; \
                     to give it up, delete {}",
                    sized(path, size_on_disk(now)),
                    stored.display()
                ));
                Ok(())
            });
            failures.extend(outcome.err().map(|error| (path.clone(), error)));
        }
        (lines, failures)
    }

    /// The new files that went before the present was saved.
    pub fn removed(&self) -> impl Iterator<Item = Change> {
        self.deleted.iter().map(|it| it.0.clone()).filter(|it| it.then.is_none())
    }

    pub fn loss(&self) -> Option<String> {
        let files = listed(self.deleted.iter().map(|(change, bytes)| sized(&change.path, *bytes)))?;
        Some(format!("deleted without being saved, since they had filled the disk: {files}"))
    }
}

/// How many of the files, which are in the order of their growth, may be what has filled the disk.
fn runaways(doomed: &[Doomed<'_>], disk: Disk) -> usize {
    let grown = &doomed[..doomed.partition_point(|it| it.growth > 0)];
    let growth: u64 = grown.iter().map(|it| it.growth).sum();
    if growth >= RUNAWAY_BYTES.min(disk.size / 8) { grown.len() } else { 0 }
}

impl<'a> Doomed<'a> {
    fn of(
        change: &'a Change,
        workspace: &Workspace,
        snapshot: &Snapshot,
        objects: &Objects,
        is_one_mount: bool,
    ) -> Option<Self> {
        let Some(Node::File { size, content, .. }) = &change.now else { return None };
        let is_stored = objects.contains(content);
        if *size < LARGE {
            let (allocated, cost) =
                (size_on_disk(&change.now).max(BLOCK_BYTES), if is_stored { 0 } else { *size });
            let new = Self { change, allocated, growth: allocated, storing: Storing::Copy, cost };
            return Some(new).filter(|_| change.then.is_none());
        }
        let status = workspace.open_file(&change.path).and_then(|file| file.metadata()).ok()?;
        let allocated = status.blocks() * 512;
        // Through another name, or by whatever is writing it, the stored file would change.
        let can_move = is_one_mount && status.nlink() == 1 && !snapshot.unsteady.contains(&change.path);
        Some(Self {
            change,
            allocated,
            growth: allocated.checked_sub(size_on_disk(&change.then)).filter(|it| *it >= LARGE).unwrap_or(0),
            storing: if can_move && !is_stored { Storing::Move } else { Storing::Copy },
            cost: if can_move || is_stored { 0 } else { allocated },
        })
    }
}
