//! A new layer, written as if the files went into the image below it.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::super::unpack::{Attributes, Kind, Unpacker};
use super::tree::{ImageFiles, Node, Tree, resolve};

pub(super) struct Destination<'a> {
    pub base: ImageFiles,
    pub layer: Unpacker<'a>,
    /// The directories and links that have been looked up or added.
    known: HashMap<PathBuf, Node>,
    /// The layer's directories, each with whether the base has it too.
    added: HashMap<PathBuf, bool>,
    /// Names that were the base's links, and are files now.
    replaced: HashSet<PathBuf>,
}

impl<'a> Destination<'a> {
    pub fn new(base: ImageFiles, layer: Unpacker<'a>) -> Self {
        Self {
            base,
            layer,
            known: HashMap::new(),
            added: [(PathBuf::new(), true)].into(),
            replaced: HashSet::new(),
        }
    }

    pub fn resolve(&mut self, path: &Path) -> io::Result<(PathBuf, Option<Node>)> {
        resolve(|it| self.entry(it), path)
    }

    /// Makes it and its parents, as `owner`'s, where they are missing. Returns its real path.
    pub fn make_directory(&mut self, path: &Path, (uid, gid): (u32, u32)) -> io::Result<PathBuf> {
        let (real, _) = self.resolve(path)?;
        let missing: Vec<_> = real.ancestors().take_while(|it| !self.added.contains_key(*it)).collect();
        for directory in missing.into_iter().rev() {
            // An overlay shows the attributes of the uppermost directory, so the base's are repeated.
            let attributes = match self.entry(directory)? {
                Some(node) if node.is_directory() => node.attributes,
                Some(_) => return Err(Errno::NOTDIR.into()),
                None => Attributes {
                    uid,
                    gid,
                    modified: jiff::Timestamp::now().as_second(),
                    ..Attributes::IMPLIED
                },
            };
            self.add_at(directory, &Node { attributes, ..Node::ROOT }, &mut io::empty())?;
        }
        Ok(real)
    }

    /// Returns its real path. A directory merges with one that is there, also through a link.
    pub fn add(
        &mut self,
        path: &Path,
        node: &Node,
        contents: &mut dyn Read,
        owner: (u32, u32),
    ) -> io::Result<PathBuf> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(Errno::ISDIR.into());
        };
        let real = self.make_directory(parent, owner)?.join(name);
        match self.entry(&real)? {
            Some(there) if there.is_directory() && !node.is_directory() => Err(Errno::ISDIR.into()),
            Some(Node { kind: Kind::Symlink(_), .. })
                if node.is_directory() && self.resolve(&real)?.1.is_some_and(|it| it.is_directory()) =>
            {
                self.make_directory(&real, owner)
            }
            _ => self.add_at(&real, node, contents).map(|()| real),
        }
    }

    fn add_at(&mut self, real: &Path, node: &Node, contents: &mut dyn Read) -> io::Result<()> {
        if node.is_directory() && !self.added.contains_key(real) {
            let is_in_base = self.entry(real)?.is_some_and(|it| it.is_directory());
            self.added.insert(real.into(), is_in_base);
        }
        if matches!(node.kind, Kind::Directory | Kind::Symlink(_)) {
            self.known.insert(real.into(), node.clone());
        } else if self.known.remove(real).is_some() {
            self.replaced.insert(real.into());
        }
        self.layer.add(real, &node.kind, node.attributes, contents)
    }

    /// The layer's own files are not known here, but the unpacker refuses to use one as a directory.
    fn entry(&mut self, real: &Path) -> io::Result<Option<Node>> {
        if let Some(node) = self.known.get(real) {
            return Ok(Some(node.clone()));
        }
        if self.replaced.contains(real) || real.parent().and_then(|it| self.added.get(it)) == Some(&false) {
            return Ok(None);
        }
        let found = self.base.entry(real)?;
        let kept = found.clone().filter(|it| matches!(it.kind, Kind::Directory | Kind::Symlink(_)));
        self.known.extend(kept.map(|node| (real.to_owned(), node)));
        Ok(found)
    }
}
