//! A tree as a scan found it. The next scan shares each directory in which nothing has changed.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use blake3::Hash;

use super::planted;
use super::report::listed;
use super::store::Objects;
use super::tree::{Entry, Node, Reason};

pub(super) struct Snapshot {
    pub top: Arc<Directory>,
    /// In order.
    pub left_out: Vec<(PathBuf, Reason)>,
    /// Files that were written each time that they were read.
    pub unsteady: Vec<PathBuf>,
}

/// What a scan found in one directory.
#[derive(Default)]
pub(super) struct Listing {
    pub mode: u32,
    pub entries: Vec<Entry>,
    pub inner: BTreeMap<OsString, Arc<Directory>>,
    /// Of its files, for the next scan.
    pub stamps: Vec<u8>,
    /// The watch reports each change to its names.
    pub is_watched: bool,
    /// The names at which each scan must look all the same.
    pub unwatched: Vec<OsString>,
    /// A digest of the rules from above, unless a checkpoint's exclusions counted instead.
    pub rules: Option<Hash>,
    /// The directories that an ignore rule matches, each with whether git tracked a file in it.
    pub matched: Vec<(OsString, bool)>,
}

/// A listing, and what holds for it together with all below it.
pub(super) struct Directory {
    pub listing: Listing,
    pub tree: Hash,
    /// Links and pipes count too.
    pub files: u64,
    pub bytes: u64,
    pub is_all_watched: bool,
    pub has_matched: bool,
    pub may_have_suspects: bool,
    has_left_out: bool,
    /// The generation of the objects among which all of it was last found.
    stored_in: AtomicU64,
}

impl Directory {
    pub fn new(path: &Path, mut listing: Listing, tree: Hash) -> Self {
        listing.unwatched.sort_unstable();
        let inner = || listing.inner.values();
        let (mut files, mut bytes): (u64, u64) =
            (inner().map(|it| it.files).sum(), inner().map(|it| it.bytes).sum());
        let mut has_left_out = inner().any(|it| it.has_left_out);
        for entry in &listing.entries {
            match entry.node {
                Node::File { size, .. } => (files, bytes) = (files + 1, bytes + size),
                Node::Link { .. } | Node::Pipe { .. } => files += 1,
                Node::LeftOut(_) => has_left_out = true,
                Node::Directory { .. } => {}
            }
        }
        let is_all_watched =
            listing.is_watched && listing.unwatched.is_empty() && inner().all(|it| it.is_all_watched);
        let has_matched = !listing.matched.is_empty() || inner().any(|it| it.has_matched);
        let may_have_suspects =
            inner().any(|it| it.may_have_suspects) || planted::may_hold_suspect(path, &listing.entries);
        let stored_in = AtomicU64::new(0);
        Self {
            listing,
            tree,
            files,
            bytes,
            is_all_watched,
            has_matched,
            may_have_suspects,
            has_left_out,
            stored_in,
        }
    }

    pub fn node(&self) -> Node {
        Node::Directory { mode: self.listing.mode, tree: self.tree }
    }

    /// The file or the directory of this name, if the watch would have reported a change to it.
    pub fn watched(&self, name: &OsStr) -> Option<&Entry> {
        let Listing { entries, is_watched, unwatched, .. } = &self.listing;
        let entry = &entries[entries.binary_search_by(|it| it.name.as_os_str().cmp(name)).ok()?];
        (*is_watched && entry.node.object().is_some() && unwatched.binary_search(&entry.name).is_err())
            .then_some(entry)
    }

    /// Whether a checkpoint may refer to it without storing anything.
    pub fn is_stored(&self, objects: &Objects) -> bool {
        let mut own = self.listing.entries.iter().filter_map(|it| it.node.object()).chain([&self.tree]);
        let is_stored = self.stored_in.load(Ordering::Relaxed) == objects.generation
            || (own.all(|it| objects.contains(it))
                && self.listing.inner.values().all(|it| it.is_stored(objects)));
        self.stored_in.store(if is_stored { objects.generation } else { 0 }, Ordering::Relaxed);
        is_stored
    }

    /// Its listing and those below, by their paths if it is at `path`. Only `wanted` directories are entered.
    pub fn walk(&self, path: &Path, wanted: impl Fn(&Self) -> bool) -> Vec<(PathBuf, &Listing)> {
        let (mut pending, mut found) =
            (Vec::from_iter(wanted(self).then(|| (path.to_owned(), self))), vec![]);
        while let Some((path, Self { listing, .. })) = pending.pop() {
            let inner = listing.inner.iter().filter(|(_, it)| wanted(it));
            pending.extend(inner.map(|(name, it)| (path.join(name), &**it)));
            found.push((path, listing));
        }
        found
    }
}

impl Snapshot {
    pub fn new(top: Arc<Directory>, unsteady: Vec<PathBuf>) -> Self {
        let mut left_out = Vec::new();
        for (path, listing) in top.walk(Path::new(""), |it| it.has_left_out) {
            left_out.extend(listing.entries.iter().filter_map(|entry| match entry.node {
                Node::LeftOut(reason) => Some((path.join(&entry.name), reason)),
                _ => None,
            }));
        }
        left_out.sort_unstable();
        Self { top, left_out, unsteady }
    }

    pub fn directory(&self, path: &Path) -> Option<&Directory> {
        path.iter().try_fold(&*self.top, |outer, name| outer.listing.inner.get(name).map(|it| &**it))
    }

    /// None where there is no directory.
    pub fn entries(&self, path: &Path) -> &[Entry] {
        self.directory(path).map_or(&[][..], |it| it.listing.entries.as_slice())
    }

    /// The listings that hold something which is not among the objects, and those above them.
    pub fn unstored(&self, objects: &Objects) -> Vec<(PathBuf, &Listing)> {
        self.top.walk(Path::new(""), |it| !it.is_stored(objects))
    }

    pub fn warning(&self) -> Option<String> {
        let paths = listed(self.unsteady.iter())?;
        Some(format!("written while they were read, so the checkpoint's copies may be torn: {paths}"))
    }
}
