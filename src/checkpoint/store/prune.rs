//! Deletes old checkpoints, and then what only they referred to.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use blake3::Hash;

use super::objects::Place;
use super::{Batch, FORMAT, History, LARGE_FILES, PACKS, RECORDS, Record, failed, names_in, pack, sync};
use crate::checkpoint::tree::Node;
use crate::error::Result;
use crate::host::store::{check_format, remove_tree};
use crate::progress::Progress;

pub(crate) enum Pruned {
    InUse,
    /// With the names of those that went.
    Some(Vec<String>),
    All,
}

/// Of the history in a directory, deletes the checkpoints that are at least this old, or without an age all.
pub(crate) fn prune(directory: &Path, age: Option<Duration>) -> Result<Pruned> {
    let lock = File::open(directory).map_err(|error| failed("open", directory, error))?;
    if lock.try_lock().is_err() {
        return Ok(Pruned::InUse);
    }
    check_format(directory, FORMAT)?;
    let history = History { directory: directory.into(), lease: None };
    let (mut old, mut kept) = (Vec::new(), Vec::new());
    for label in history.labels()? {
        let (path, record) = (history.record_path(&label), history.read(&label));
        let taken = record.as_ref().map(Record::taken).or_else(|_| path.metadata()?.modified());
        let is_older = |age| taken.is_ok_and(|taken| taken.elapsed().is_ok_and(|it| it >= age));
        if age.is_none_or(is_older) { old.push(label) } else { kept.push(record) }
    }
    // The records go first, so that none outlasts its objects.
    for path in old.iter().map(|label| history.record_path(label)) {
        fs::remove_file(&path).map_err(|error| failed("remove", &path, error))?;
    }
    if !old.is_empty() {
        sync(&directory.join(RECORDS))?;
    }
    if kept.is_empty() {
        return remove_tree(directory)
            .map(|()| Pruned::All)
            .map_err(|error| failed("remove", directory, error));
    }
    // What a damaged checkpoint needs cannot be told, so then all objects stay.
    collect(&history, &kept.into_iter().collect::<Result<Vec<_>>>()?)?;
    Ok(Pruned::Some(old.into_iter().map(|label| label.name).collect()))
}

fn collect(history: &History, kept: &[Record]) -> Result<()> {
    let (turn, objects) = (history.turn(&Progress::quiet())?, history.objects()?);
    let mut pending: Vec<Node> = kept.iter().map(Record::root).collect();
    let repositories = kept.iter().filter_map(|it| it.repository.as_ref());
    pending.extend(repositories.map(|it| Node::Directory { mode: it.mode, tree: it.tree }));
    // A file can have the very bytes of a listing.
    let (mut needed, mut listed) = (HashSet::new(), HashSet::new());
    while let Some(node) = pending.pop() {
        needed.extend(node.object().copied());
        if let Node::Directory { tree, .. } = node
            && listed.insert(tree)
        {
            pending.extend(objects.tree(&tree)?.into_iter().map(|entry| entry.node));
        }
    }
    let remove = |path: &Path| fs::remove_file(path).map_err(|error| failed("remove", path, error));
    let large = history.directory.join(LARGE_FILES);
    for name in names_in(&large)?.iter().filter(|it| it.parse().is_ok_and(|it: Hash| !needed.contains(&it))) {
        remove(&large.join(name))?;
    }
    // One pack at a time, so that this takes little room on a disk that is nearly full.
    let mut packs = Vec::new();
    for (number, name) in (0..).zip(&objects.packs) {
        let path = history.directory.join(PACKS).join(name);
        let index = File::open(&path).and_then(|file| pack::read_index(&file));
        let entries = index.map_err(|error| failed("read", &path, error))?.entries;
        let is_here = |hash: &Hash| matches!(objects.places.get(hash), Some(Place::Packed { pack, .. }) if *pack == number);
        let (used, unused): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|(hash, _)| needed.contains(hash) && is_here(hash));
        packs.extend((!unused.is_empty()).then_some((path, used)));
    }
    packs.sort_by_cached_key(|(_, used)| used.iter().map(|(_, span)| span.length).sum::<u64>());
    for (path, mut used) in packs {
        used.sort_by_key(|(_, span)| span.offset);
        if !used.is_empty() {
            let batch = Batch::new(&turn, None)?;
            used.iter().try_for_each(|(hash, _)| batch.add(*hash, &objects.read(hash)?))?;
            batch.commit()?;
        }
        remove(&path)?;
    }
    Ok(())
}
