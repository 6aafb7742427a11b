//! Files to copy from, or to copy among: a directory of the host's, or an image's.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobSet};
use rustix::fs::FileType;
use rustix::io::Errno;

use super::super::unpack::{Attributes, Kind, MAX_LINKS};
use crate::guest::wire::{TreeEntry, TreeQuery};
use crate::host::dockerignore::without_alternatives;
use crate::host::ids::{IdMap, TreeReader};
use crate::image::Image;

#[derive(Clone)]
pub(super) struct Node {
    pub kind: Kind,
    pub attributes: Attributes,
    /// Present if the file has several names.
    pub shared_inode: Option<(u64, u64)>,
}

impl Node {
    pub const ROOT: Self =
        Self { kind: Kind::Directory, attributes: Attributes::IMPLIED, shared_inode: None };

    /// Absent for a socket or a device.
    pub fn new(
        TreeEntry { mode, ids: (uid, gid), size, modified, shared_inode, target }: TreeEntry,
    ) -> Option<Self> {
        let kind = match FileType::from_raw_mode(mode) {
            FileType::RegularFile => Kind::File { size },
            FileType::Directory => Kind::Directory,
            FileType::Symlink => Kind::Symlink(target?),
            FileType::Fifo => Kind::Pipe,
            _ => return None,
        };
        Some(Self {
            kind,
            attributes: Attributes { uid, gid, mode: mode & 0o7777, modified: modified as i64 },
            shared_inode,
        })
    }

    pub fn is_directory(&self) -> bool {
        matches!(self.kind, Kind::Directory)
    }
}

/// Paths are relative, and have no link before their last name.
pub(super) trait Tree {
    fn entry(&mut self, path: &Path) -> io::Result<Option<Node>>;

    /// Sorted. Some may turn out to have no [`Self::entry`].
    fn names(&mut self, directory: &Path) -> io::Result<Vec<OsString>>;

    /// It must be read to its end, which is at `size`.
    fn open(&mut self, file: &Path, size: u64) -> io::Result<Box<dyn Read + '_>>;

    /// What each of a glob's parts matches in turn. A plain path is its own match, if it exists.
    fn matches(&mut self, glob: &str) -> io::Result<Vec<PathBuf>> {
        let mut found = vec![PathBuf::new()];
        for part in glob.split('/').filter(|part| !matches!(*part, "" | ".")) {
            if !is_glob(part) {
                found.iter_mut().for_each(|path| path.push(part));
                continue;
            }
            let matcher = GlobBuilder::new(&without_alternatives(part)).build();
            // A single glob's matcher panics if the pattern is too large.
            let matcher = matcher.and_then(|glob| GlobSet::new([glob])).map_err(|error| {
                io::Error::new(
                    io::ErrorKind::InvalidInput,
                    format!("cannot use the pattern {part:.80}: {}", error.kind()),
                )
            })?;
            for parent in std::mem::take(&mut found) {
                if let (real, Some(Node { kind: Kind::Directory, .. })) =
                    resolve(|it| self.entry(it), &parent)?
                {
                    found.extend(
                        self.names(&real)?.iter().filter(|it| matcher.is_match(it)).map(|it| real.join(it)),
                    );
                }
            }
        }
        let exists = |path: PathBuf| {
            resolve(|it| self.entry(it), &path).map(|(_, node)| node.map(|_| path)).transpose()
        };
        found.into_iter().filter_map(exists).collect()
    }

    /// A file's text, if it is there and is no longer than `limit`.
    fn read_small(&mut self, path: &Path, limit: u64) -> io::Result<Option<Vec<u8>>> {
        let (real, Some(Node { kind: Kind::File { size }, .. })) = resolve(|it| self.entry(it), path)? else {
            return Ok(None);
        };
        if size > limit {
            return Err(Errno::FBIG.into());
        }
        let mut bytes = Vec::new();
        self.open(&real, size)?.read_to_end(&mut bytes).map(|_| Some(bytes))
    }
}

pub(super) fn is_glob(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Follows links as a process with the tree for its root would. The last names may be missing.
pub(super) fn resolve(
    mut entry: impl FnMut(&Path) -> io::Result<Option<Node>>,
    path: &Path,
) -> io::Result<(PathBuf, Option<Node>)> {
    let (mut real, mut links) = (PathBuf::new(), 0);
    let mut ahead: Vec<OsString> = path.iter().rev().map(OsString::from).collect();
    while let Some(name) = ahead.pop() {
        match name.as_bytes() {
            b"/" => real.clear(),
            b"." => {}
            b".." => _ = real.pop(),
            _ => match entry(&real.join(&name))?.map(|node| node.kind) {
                Some(Kind::Symlink(_)) if links == MAX_LINKS => return Err(Errno::LOOP.into()),
                Some(Kind::Symlink(target)) => {
                    ahead.extend(target.iter().rev().map(OsString::from));
                    links += 1;
                }
                _ => real.push(name),
            },
        }
    }
    let node = if real == Path::new("") { Some(Node::ROOT) } else { entry(&real)? };
    Ok((real, node))
}

/// What an image's layers add up to.
pub(super) struct ImageFiles(TreeReader);

impl ImageFiles {
    pub fn open(image: &Image) -> io::Result<Self> {
        IdMap::get().read_layers(&image.layer_paths()).map(Self)
    }
}

impl Tree for ImageFiles {
    fn entry(&mut self, path: &Path) -> io::Result<Option<Node>> {
        let (found, ids): (Option<TreeEntry>, _) =
            (self.0.ask(&TreeQuery::Entry { path: path.into() })?, IdMap::get());
        Ok(found
            .and_then(|it| Node::new(TreeEntry { ids: (ids.of_job(it.ids.0), ids.of_job(it.ids.1)), ..it })))
    }

    fn names(&mut self, directory: &Path) -> io::Result<Vec<OsString>> {
        self.0.ask(&TreeQuery::Names { path: directory.into() })
    }

    fn open(&mut self, file: &Path, size: u64) -> io::Result<Box<dyn Read + '_>> {
        Ok(Box::new(self.0.send(&TreeQuery::Contents { path: file.into() })?.take(size)))
    }
}
