//! The layers that `COPY`, `ADD` and `WORKDIR` make. No program of the image runs for them.

mod accounts;
mod context;
mod destination;
mod mode;
mod tree;
mod walk;
mod writer;

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::budget::Budget;
use super::fetch::unusable;
use super::stream::decompressed;
use super::unpack::{Attributes, Kind, Unpacker, at, describe_entry, for_each_entry};
use super::{Config, Image, Images};
use crate::error::{Error, ErrorCode, Result};
use crate::host::ids::IdMap;
use accounts::look_up_owner;
pub(crate) use context::{Context, Filter};
use destination::Destination;
pub(crate) use mode::changed_mode;
use tree::{ImageFiles, Node, Tree, is_glob, resolve};
use walk::walk;
use writer::Writer;

/// Files to add to an image.
#[derive(Clone, Default)]
pub(crate) struct Transfer {
    /// With none, `target` is a directory to make.
    pub sources: Vec<Source>,
    /// Absolute. It is a directory if it ends with `/`, is one already, or takes several files.
    pub target: String,
    /// `USER[:GROUP]`, by the image's names or by number. By default an image's files keep theirs, and others
    /// are root's.
    pub owner: Option<String>,
    pub mode: Option<u32>,
    /// For each file's own mode, as [`changed_mode`] takes them.
    pub mode_changes: Option<String>,
    /// A source that is a tar file is unpacked, as by `ADD`.
    pub unpacks_archives: bool,
    /// What the image has in `target` is hidden, as by a mount, and that directory is `owner`'s too.
    pub covers: bool,
    /// Of the directory that covers.
    pub top_mode: Option<u32>,
}

/// Of a directory, its contents are copied.
#[derive(Clone)]
pub(crate) enum Source {
    /// With a path or a glob.
    Context(Context, String),
    Image(Image, String),
    /// With a relative path that is no glob. A link there is copied as it is.
    Entry(Image, PathBuf),
    /// A file's name, and its contents.
    Text(String, String),
}

/// What a [`Transfer`] has done.
pub(crate) struct Transferred {
    /// As [`Transfer::digest`], of the files as they were copied. They may have changed in between.
    pub digest: String,
    /// Relative, and without links.
    pub target: PathBuf,
}

impl Transfer {
    /// Stands for all that decides the layer, but for the image below it. Times do not count.
    pub fn digest(&self) -> Result<String> {
        let mut hash = self.hasher();
        for source in &self.sources {
            if let Source::Context(context, glob) = source {
                let mut context = context.clone();
                for path in matches(&mut context, glob)? {
                    walk(&mut context, &path, true, Some(&mut hash), &mut |_, _, _| Ok(()))
                        .map_err(|it| unusable(&it))?;
                }
            }
        }
        Ok(hash.finalize().to_string())
    }

    /// Whether a sandbox has had a hand in an image that it copies from.
    pub fn is_untrusted(&self) -> bool {
        let is_untrusted = |source: &Source| matches!(source, Source::Image(it, _) | Source::Entry(it, _) if it.is_untrusted());
        self.sources.iter().any(is_untrusted)
    }

    /// Makes `files` a layer to lie on `base`.
    pub fn write(&self, base: &Image, files: &Path) -> Result<Transferred> {
        let (budget, failed) = (Budget::default(), |error: io::Error| unusable(&error));
        let mut to = Destination::new(
            ImageFiles::open(base).map_err(failed)?,
            Unpacker::new(files, &budget).map_err(failed)?,
        );
        let owner = self.owner.as_deref().map(|it| look_up_owner(&mut to.base, it)).transpose()?;
        let (mut hash, mut picked) = (self.hasher(), Vec::<(Box<dyn Tree>, Vec<PathBuf>, &Source)>::new());
        for source in &self.sources {
            let mut tree: Box<dyn Tree> = match source {
                Source::Context(context, _) => Box::new(context.clone()),
                Source::Image(image, _) | Source::Entry(image, _) => {
                    Box::new(ImageFiles::open(image).map_err(failed)?)
                }
                Source::Text(_, text) => Box::new(Text(text.clone())),
            };
            let paths = match source {
                Source::Context(_, glob) | Source::Image(_, glob) => matches(&mut *tree, glob)?,
                Source::Entry(_, path) => vec![path.clone()],
                Source::Text(name, _) => vec![PathBuf::from(name)],
            };
            picked.push((tree, paths, source));
        }
        let target = Path::new(&self.target);
        let (real, there) = to.resolve(target).map_err(|error| failed(at(target, &error)))?;
        let is_directory = ["/", "/."].iter().any(|end| self.target.ends_with(end))
            || there.is_some_and(|it| it.is_directory())
            || picked.iter().map(|(_, paths, _)| paths.len()).sum::<usize>() > 1;
        let mut writer = Writer { transfer: self, to, owner, linked: HashMap::new() };
        for (tree, paths, source) in &mut picked {
            let (is_hashed, follows) =
                (matches!(source, Source::Context(..)), !matches!(source, Source::Entry(..)));
            for path in paths.iter() {
                let name = path.file_name().filter(|_| is_directory);
                let mut sink = |inner: &Path, node: &Node, contents: &mut dyn Read| match &node.kind {
                    _ if inner != Path::new("") => writer.add(&target.join(inner), node, contents),
                    Kind::Directory => writer.make_directory(target),
                    _ => writer.add_or_unpack(
                        &name.map_or(real.clone(), |name| target.join(name)),
                        node,
                        contents,
                    ),
                };
                walk(&mut **tree, path, follows, Some(&mut hash).filter(|_| is_hashed), &mut sink)
                    .map_err(failed)?;
            }
        }
        let finish = || -> io::Result<_> {
            if self.sources.is_empty() {
                writer.make_directory(target)?;
            }
            if self.covers
                && let Some(mut top) = writer.to.resolve(&real)?.1.filter(Node::is_directory)
            {
                let Attributes { uid, gid, mode, .. } = &mut top.attributes;
                ((*uid, *gid), *mode) = (owner.unwrap_or((*uid, *gid)), self.top_mode.unwrap_or(*mode));
                writer.to.add(&real, &top, &mut io::empty(), (0, 0))?;
                writer.to.layer.make_opaque(&real)?;
            }
            writer.to.layer.finish()
        };
        IdMap::get().give(files, &finish().map_err(|error| failed(at(target, &error)))?)?;
        Ok(Transferred { digest: hash.finalize().to_string(), target: real })
    }

    fn hasher(&self) -> blake3::Hasher {
        let Self { sources, target, owner, mode, mode_changes, unpacks_archives, covers, top_mode } = self;
        let sources = sources.iter().map(|source| match source {
            Source::Context(_, glob) => ["context", glob, ""],
            Source::Image(image, glob) => ["image", glob, image.id()],
            Source::Entry(image, path) => ["entry", path.to_str().unwrap_or_default(), image.id()],
            Source::Text(name, text) => ["text", name, text],
        });
        let (sources, modes) = (Vec::from_iter(sources), (mode, mode_changes, top_mode));
        let all = serde_json::json!([sources, target, owner, modes, unpacks_archives, covers]);
        blake3::Hasher::new().update(all.to_string().as_bytes()).clone()
    }
}

impl Images {
    /// An image of just the files of a tar file, plain or compressed, to copy from.
    pub fn add_tar(&self, tar: impl Read, size: u64) -> Result<Image> {
        let (staged, budget) = (self.stage()?, Budget::new(Some(size), Default::default()));
        let files = staged.path().join("files");
        let unpack = || {
            let mut unpacker = Unpacker::new(&files, &budget)?;
            for_each_entry(decompressed(tar, &budget)?, |path, entry| {
                describe_entry(entry)?
                    .map_or(Ok(()), |(kind, attributes)| unpacker.add(&path, &kind, attributes, entry))
            })?;
            unpacker.finish()
        };
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::Other | io::ErrorKind::UnexpectedEof => {
                Error::invalid(format!("that is no whole tar file: {:.200}", error.to_string()))
            }
            _ => unusable(&error),
        };
        IdMap::get().give(&files, &unpack().map_err(failed)?)?;
        self.commit(None, Some(&files), Config::default())
    }
}

impl Image {
    pub fn has_directory(&self, path: &Path) -> Result<bool> {
        let found = ImageFiles::open(self).and_then(|mut files| resolve(|it| files.entry(it), path));
        found
            .map(|(_, node)| node.is_some_and(|it| it.is_directory()))
            .map_err(|error| unusable(&at(path, &error)))
    }
}

fn matches(tree: &mut dyn Tree, glob: &str) -> Result<Vec<PathBuf>> {
    let found = tree.matches(glob).map_err(|error| unusable(&at(glob.as_ref(), &error)))?;
    if found.is_empty() && !is_glob(glob) {
        return Err(ErrorCode::NotFound.because(format!("there is no {glob:.200} to copy")).advise(
            "a path starts at the Dockerfile's directory, which lacks what .dockerignore lists and what the sandbox cannot read",
        ));
    }
    Ok(found)
}

/// One file, under any name.
struct Text(String);

impl Tree for Text {
    fn entry(&mut self, _: &Path) -> io::Result<Option<Node>> {
        let attributes =
            Attributes { mode: 0o644, modified: jiff::Timestamp::now().as_second(), ..Attributes::IMPLIED };
        Ok(Some(Node { kind: Kind::File { size: self.0.len() as u64 }, attributes, shared_inode: None }))
    }

    fn names(&mut self, _: &Path) -> io::Result<Vec<std::ffi::OsString>> {
        Ok(Vec::new())
    }

    fn open(&mut self, _: &Path, _: u64) -> io::Result<Box<dyn Read + '_>> {
        Ok(Box::new(self.0.as_bytes()))
    }
}
