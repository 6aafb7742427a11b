//! Starts another workspace, and its history, from a checkpoint.

use std::path::Path;

use blake3::Hash;

use super::apply::{apply, explain};
use super::compare::{Change, compare};
use super::report::listed;
use super::scan::Extent;
use super::store::{Batch, Label, Objects, Origin, Record};
use super::tree::{self, Node, Reason};
use super::{Checkpoints, History, stamps};
use crate::error::{Error, Result};

/// Tells of a path, and whether it is a directory, if the new workspace must not get it.
type IsHidden<'a> = dyn FnMut(&Path, bool) -> bool + 'a;

impl Checkpoints {
    /// Fills an empty workspace, whose first checkpoint this becomes. Returns what it has made, and
    /// a warning about what is not there.
    pub fn fork(
        &self,
        source: &History,
        record: &Record,
        is_hidden: &mut IsHidden<'_>,
    ) -> Result<(Vec<Change>, Option<String>)> {
        let turn = self.history.turn(&self.progress)?;
        turn.link_objects(source)?;
        let objects = self.history.objects()?;
        let batch = Batch::new(&turn, Some(&objects))?;
        let tree = without(&objects, &batch, record.tree, Path::new(""), is_hidden)?;
        batch.commit()?;

        let objects = self.history.objects()?;
        let snapshot =
            self.scanner(&turn, &objects, None).scan(&self.workspace, Extent::Present(&[]), None)?;
        if snapshot.top.files > 0 {
            return Err(Error::invalid(
                "`from_checkpoint` needs an empty workspace, and its volume has files",
            )
            .advise("mount the volume at another path"));
        }
        let label = Label { number: 1, origin: Origin::Asked, name: record.label.name.clone() };
        let workspace = self.workspace.access.root.to_string_lossy().into();
        let (taken, ignored) = (stamps::now(), Vec::new());
        let first = Record {
            label,
            workspace,
            mode: snapshot.top.listing.mode,
            tree,
            taken,
            ignored,
            forked: false,
            identity: None,
            repository: None,
            sandbox_written: Vec::new(),
            hide: Vec::new(),
            memory: None,
            ..record.clone()
        };
        let mut comparison = compare(&objects, &first, &snapshot, &[])?;
        comparison.changes.retain(|it| it.then.is_some() && !self.workspace.is_protected(&it.path));
        explain(&apply(&self.workspace, &objects, &comparison.changes, &self.progress))
            .map_or(Ok(()), Err)?;
        turn.publish(&Record { forked: true, ..first })?;
        let missing = listed(comparison.not_restorable.iter());
        let warning =
            missing.map(|paths| format!("not copied, since the checkpoint leaves them out: {paths}"));
        Ok((comparison.changes, warning))
    }
}

/// The listing of the directory at `path`, with the hidden paths left out.
fn without(
    objects: &Objects,
    batch: &Batch<'_>,
    listing: Hash,
    path: &Path,
    is_hidden: &mut IsHidden<'_>,
) -> Result<Hash> {
    let mut entries = objects.tree(&listing)?;
    for entry in &mut entries {
        match (path.join(&entry.name), &mut entry.node) {
            (_, Node::LeftOut(_)) => {}
            (inner, node) if is_hidden(&inner, node.is_directory()) => *node = Node::LeftOut(Reason::Hidden),
            (inner, Node::Directory { tree, .. }) => {
                *tree = without(objects, batch, *tree, &inner, is_hidden)?
            }
            _ => {}
        }
    }
    let bytes = tree::encode(&entries);
    let hash = blake3::hash(&bytes);
    batch.add(hash, &bytes).map(|()| hash)
}
