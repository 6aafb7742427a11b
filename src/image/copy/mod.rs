//! The layers that `COPY`, `ADD` and `WORKDIR` make. No program of the image runs for them.

mod context;
mod destination;
mod mode;
mod tree;

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::budget::Budget;
use super::fetch::unusable;
use super::stream::{Compression, decompressed};
use super::unpack::{Attributes, Kind, Unpacker, at, describe_entry, for_each_entry};
use super::{Config, Image, Images};
use crate::error::{Error, ErrorCode, Result};
use crate::host::ids::{IdMap, USER_ID};
pub(crate) use context::{Context, Filter};
use destination::Destination;
pub(crate) use mode::changed_mode;
use tree::{ImageFiles, Node, Tree, is_glob, resolve};

const MAX_ACCOUNTS_BYTES: u64 = 16 << 20;
const TAR_BLOCK: u64 = 512;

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

/// Takes each file of a source, by its path in that source.
type Sink<'a> = dyn FnMut(&Path, &Node, &mut dyn Read) -> io::Result<()> + 'a;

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
        IdMap::get().give(&files, &unpack().map_err(|error| unusable(&error))?)?;
        self.commit(None, Some(&files), Config::default())
    }
}

impl Image {
    /// The text of its /etc/passwd.
    #[cfg(feature = "serve")]
    pub fn accounts(&self) -> Result<String> {
        let path = Path::new("/etc/passwd");
        let text = ImageFiles::open(self).and_then(|mut files| files.read_small(path, MAX_ACCOUNTS_BYTES));
        let text = text.map_err(|error| unusable(&at(path, &error)))?;
        Ok(String::from_utf8_lossy(&text.unwrap_or_default()).into())
    }

    pub fn has_directory(&self, path: &Path) -> Result<bool> {
        let found = ImageFiles::open(self).and_then(|mut files| resolve(|it| files.entry(it), path));
        found
            .map(|(_, node)| node.is_some_and(|it| it.is_directory()))
            .map_err(|error| unusable(&at(path, &error)))
    }
}

struct Writer<'a> {
    transfer: &'a Transfer,
    to: Destination<'a>,
    owner: Option<(u32, u32)>,
    /// Where the first copy is, of each file that has several names.
    linked: HashMap<(u64, u64), PathBuf>,
}

impl Writer<'_> {
    fn make_directory(&mut self, path: &Path) -> io::Result<()> {
        self.to.make_directory(path, self.owner.unwrap_or_default()).map(drop)
    }

    fn add(&mut self, path: &Path, node: &Node, contents: &mut dyn Read) -> io::Result<()> {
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
    fn add_or_unpack(&mut self, path: &Path, node: &Node, contents: &mut dyn Read) -> io::Result<()> {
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

fn matches(tree: &mut dyn Tree, glob: &str) -> Result<Vec<PathBuf>> {
    let found = tree.matches(glob).map_err(|error| unusable(&at(glob.as_ref(), &error)))?;
    if found.is_empty() && !is_glob(glob) {
        return Err(ErrorCode::NotFound.because(format!("there is no {glob:.200} to copy")).advise(
            "a path starts at the Dockerfile's directory, which lacks what .dockerignore lists and what the sandbox cannot read",
        ));
    }
    Ok(found)
}

/// Hands `sink` what is at `top`, where a link is followed if it `follows`, and then all below it, where none is.
fn walk(
    tree: &mut dyn Tree,
    top: &Path,
    follows: bool,
    mut hash: Option<&mut blake3::Hasher>,
    sink: &mut Sink,
) -> io::Result<()> {
    let mut find = || -> io::Result<_> {
        let (Some(parent), Some(name), false) = (top.parent(), top.file_name(), follows) else {
            return resolve(|it| tree.entry(it), top);
        };
        let real = resolve(|it| tree.entry(it), parent)?.0.join(name);
        let node = tree.entry(&real)?.ok_or(rustix::io::Errno::NOENT)?;
        Ok((real, Some(node)))
    };
    let (real, node) = find().map_err(|error| at(top, &error))?;
    let mut pending = vec![(PathBuf::new(), node)];
    while let Some((inner, node)) = pending.pop() {
        let Some(node) = node else { continue };
        let path: PathBuf = real.iter().chain(&inner).collect();
        let mut visit = || -> io::Result<()> {
            let (size, target) = match &node.kind {
                Kind::File { size } => (Some(*size), None),
                Kind::Symlink(target) => (None, Some(target)),
                _ => (None, None),
            };
            if let Some(hash) = &mut hash {
                let facts = (top, &inner, node.is_directory(), size, target, node.attributes.mode);
                hash.update(format!("{facts:?}").as_bytes());
            }
            let contents: Box<dyn Read + '_> = match size {
                Some(size) => tree.open(&path, size)?,
                None => Box::new(io::empty()),
            };
            let mut contents = Hashed(contents, hash.as_deref_mut());
            sink(&inner, &node, &mut contents)?;
            io::copy(&mut contents, &mut io::sink())?;
            drop(contents);
            let names = if node.is_directory() { tree.names(&path)? } else { Vec::new() };
            for name in names.iter().rev() {
                pending.push((inner.join(name), tree.entry(&path.join(name))?));
            }
            Ok(())
        };
        visit().map_err(|error| at(&path, &error))?;
    }
    Ok(())
}

struct Hashed<'a, R>(R, Option<&'a mut blake3::Hasher>);

impl<R: Read> Read for Hashed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.iter_mut().for_each(|hash| _ = hash.update(&buffer[..length]));
        Ok(length)
    }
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

/// Without a group, a name has its account's, and a number the same number.
fn look_up_owner(files: &mut ImageFiles, owner: &str) -> Result<(u32, u32)> {
    let mut ids = |name: &str, file: &str| -> Result<(u32, u32)> {
        if let Some(id) = name.parse::<u32>().ok().or((name == "root").then_some(0)) {
            return Ok((id, id));
        }
        let text = files
            .read_small(file.as_ref(), MAX_ACCOUNTS_BYTES)
            .map_err(|error| unusable(&at(file.as_ref(), &error)))?;
        let text = String::from_utf8_lossy(text.as_deref().unwrap_or_default());
        let found = text.lines().find_map(|line| {
            let mut fields =
                line.strip_prefix(name)?.strip_prefix(':')?.split(':').skip(1).map(str::parse::<u32>);
            let id = fields.next()?.ok()?;
            Some((id, fields.next().and_then(Result::ok).unwrap_or(id)))
        });
        found.ok_or_else(|| {
            Error::invalid(format!("the image's {file} has no {name:.64}"))
                .advise("add it first, or give its number")
        })
    };
    let (user, group) = owner.split_once(':').unwrap_or((owner, ""));
    let (uid, gid) = ids(user, "/etc/passwd")?;
    let gid = if group.is_empty() { gid } else { ids(group, "/etc/group")?.0 };
    if ![uid, gid].iter().all(|id| [0, USER_ID].contains(id)) {
        IdMap::get().require_range(&format!("giving files to {owner:.64}"))?;
    }
    Ok((uid, gid))
}
