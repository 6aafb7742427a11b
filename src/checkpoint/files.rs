//! Looks into a tree by path, whether it is a checkpoint's or one that a scan has just found.

use std::borrow::Cow;
use std::path::Path;

use blake3::Hash;

use super::snapshot::Snapshot;
use super::store::Objects;
use super::tree::{Entry, Node};
use super::workspace::Workspace;

/// What is damaged, or cannot be read, is not there.
pub(super) enum Files<'a> {
    Stored(&'a Objects, Hash),
    Present(&'a Workspace, &'a Snapshot),
}

impl Files<'_> {
    pub fn list(&self, directory: &Path) -> Cow<'_, [Entry]> {
        match self {
            Self::Present(_, snapshot) => snapshot.entries(directory).into(),
            Self::Stored(objects, top) => {
                let tree = match self.entry(directory).map(|it| it.node) {
                    Some(Node::Directory { tree, .. }) => Some(tree),
                    _ => Some(*top).filter(|_| directory.parent().is_none()),
                };
                tree.and_then(|tree| objects.tree(&tree).ok()).unwrap_or_default().into()
            }
        }
    }

    pub fn entry(&self, path: &Path) -> Option<Entry> {
        let (name, entries) = (path.file_name()?, self.list(path.parent()?));
        entries.binary_search_by(|it| it.name.as_os_str().cmp(name)).ok().map(|at| entries[at].clone())
    }

    /// A file of no more than `limit` bytes. A present one need not have been scanned.
    pub fn read(&self, path: &Path, limit: u64) -> Option<Vec<u8>> {
        match self {
            Self::Present(workspace, _) => workspace.read(path, limit).ok(),
            Self::Stored(..) => self.contents(path, &self.entry(path)?.node, limit),
        }
    }

    /// The same, for a caller that has listed its directory.
    pub fn contents(&self, path: &Path, node: &Node, limit: u64) -> Option<Vec<u8>> {
        match (self, node) {
            (Self::Present(..), _) => self.read(path, limit),
            (Self::Stored(objects, _), Node::File { size, content, .. }) if *size <= limit => {
                objects.read(content).ok()
            }
            (Self::Stored(..), _) => None,
        }
    }
}
