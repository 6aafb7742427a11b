//! Writes copied files into the layer, with the owner and the mode that the step gives them.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::super::budget::Budget;
use super::super::stream::{Compression, decompressed};
use super::super::unpack::{Attributes, Kind, describe_entry, for_each_entry};
use super::destination::Destination;
use super::tree::Node;
use super::{Transfer, changed_mode};

const TAR_BLOCK: u64 = 512;

pub(super) struct Writer<'a> {
    pub transfer: &'a Transfer,
    pub to: Destination<'a>,
    pub owner: Option<(u32, u32)>,
    /// Where the first copy is, of each file that has several names.
    pub linked: HashMap<(u64, u64), PathBuf>,
}

impl Writer<'_> {
    pub fn make_directory(&mut self, path: &Path) -> io::Result<()> {
        self.to.make_directory(path, self.owner.unwrap_or_default()).map(drop)
    }

    pub fn add(&mut self, path: &Path, node: &Node, contents: &mut dyn Read) -> io::Result<()> {
        let Attributes { uid, gid, mode, modified } = node.attributes;
        let changed =
            self.transfer.mode_changes.as_ref().and_then(|it| changed_mode(it, mode, node.is_directory()));
        let ((uid, gid), mode) =
            (self.owner.unwrap_or((uid, gid)), self.transfer.mode.or(changed).unwrap_or(mode));
        let first = node.shared_inode.and_then(|inode| self.linked.get(&inode));
        let kind = first.map_or(node.kind.clone(), |first| Kind::HardLink(first.clone()));
        let copy = Node { kind, attributes: Attributes { uid, gid, mode, modified }, shared_inode: None };
        let real = self.to.add(path, &copy, contents, self.owner.unwrap_or_default())?;
        // A later file of that name is no copy of an earlier one.
        if node.shared_inode.is_none() && self.transfer.sources.len() > 1 {
            self.linked.retain(|_, first| *first != real);
        }
        self.linked.extend(node.shared_inode.map(|inode| (inode, real)));
        Ok(())
    }

    /// Docker tells a tar file by its contents.
    pub fn add_or_unpack(&mut self, path: &Path, node: &Node, contents: &mut dyn Read) -> io::Result<()> {
        let (Kind::File { size }, true) = (&node.kind, self.transfer.unpacks_archives) else {
            return self.add(path, node, contents);
        };
        // A compressor may give nothing before the end of its first block.
        let mut start = Vec::new();
        (&mut *contents).take(256 << 10).read_to_end(&mut start)?;
        Compression::of(&start)?;
        let (mut header, budget) = (Vec::new(), Budget::new(Some(*size), Default::default()));
        let _ = decompressed(&start[..], &budget).and_then(|it| it.take(TAR_BLOCK).read_to_end(&mut header));
        let mut whole = start.as_slice().chain(contents);
        if !header.get(257..).is_some_and(|it| it.starts_with(b"ustar")) {
            return self.add(path, node, &mut whole);
        }
        let target = Path::new(&self.transfer.target);
        self.make_directory(target)?;
        for_each_entry(decompressed(whole, &budget)?, |inner, entry| {
            let Some((kind, attributes)) = describe_entry(entry)?.filter(|_| inner != Path::new("")) else {
                return Ok(());
            };
            let kind = match kind {
                Kind::HardLink(first) => {
                    let (directory, _) = self.to.resolve(&target.join(first.parent().unwrap_or(&first)))?;
                    Kind::HardLink(directory.join(first.file_name().unwrap_or_default()))
                }
                other => other,
            };
            self.add(&target.join(inner), &Node { kind, attributes, shared_inode: None }, entry)
        })
    }
}
