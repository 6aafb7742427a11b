//! Copies trees with their owners, modes, times, attributes, hard links and holes.
//!
//! A sandbox may be writing the source, so each directory is held open and no link is followed.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, OsStr};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use super::super::notify::caller::handle;
use super::super::sys::{self, Subject};
use super::super::wire::Graft;
use super::make_directory;

/// On a layer's directory, it hides the lower layers' directories of that name.
const OPAQUE: &CStr = c"user.overlay.opaque";
/// So much is copied between two looks at the disk's reserve.
const PIECE: u64 = 32 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    /// Its whiteouts and opaque directories stay what they are.
    Layer,
    /// They are applied.
    Layers,
    Plain,
}

struct Copier {
    source: Source,
    /// By the paths that their copies would have.
    left_out: BTreeSet<PathBuf>,
    /// The first copy of each file that has several names.
    linked: BTreeMap<(u64, u64), PathBuf>,
    written: u64,
}

pub fn layer(
    from: Option<&Path>,
    to: &Path,
    left_out: &[PathBuf],
    grafts: &[Graft],
    root_ids: (u32, u32),
) -> io::Result<()> {
    let copy = |source, from: &Path, to: &Path, left_out: &[PathBuf]| {
        let left_out = left_out.iter().map(|it| to.join(it)).collect();
        Copier::new(source, left_out).copy(vec![sys::open_place(from, false)?], to)
    };
    match from {
        Some(from) => copy(Source::Layer, from, to, left_out)?,
        None => make_directory(to, root_ids)?,
    }
    for graft in grafts {
        let (mut place, mut names) = (to.to_owned(), graft.to.iter().peekable());
        while let Some(name) = names.next() {
            place.push(name);
            match place.symlink_metadata() {
                Ok(found) if found.is_dir() && names.peek().is_some() => continue,
                Ok(_) => super::remove_tree(&place)?,
                Err(_) => {}
            }
            names.peek().map_or(Ok(()), |_| make_directory(&place, root_ids))?;
        }
        copy(Source::Plain, &graft.from, &place, &graft.left_out)?;
        sys::set_attribute(&place, OPAQUE, b"y", 0)?;
    }
    Ok(())
}

/// Copies what an overlay of `layers` would show at `path`.
pub fn export(layers: &[PathBuf], path: &Path, to: &Path) -> io::Result<()> {
    Copier::new(Source::Layers, BTreeSet::new()).copy(locate(layers, path)?, to)
}

/// The places of what an overlay of `layers` would show at `path`: a file, or directories, of which the first counts.
pub fn locate(layers: &[PathBuf], path: &Path) -> io::Result<Vec<File>> {
    let mut found =
        layers.iter().rev().map(|it| sys::open_place(it, false)).collect::<io::Result<Vec<_>>>()?;
    for part in path.components().filter(|it| !matches!(it, Component::RootDir | Component::CurDir)) {
        let Component::Normal(name) = part else { return sys::refusal(sys::EINVAL) };
        found = Source::Layers.look_up(&found, name)?;
    }
    if found.is_empty() { sys::refusal(sys::ENOENT) } else { Ok(found) }
}

fn is_whiteout(metadata: &Metadata) -> bool {
    metadata.file_type().is_char_device() && metadata.rdev() == 0
}

impl Source {
    /// What counts of a name in these directories, uppermost first: one file, the directories to merge, or nothing.
    pub(super) fn look_up(self, directories: &[File], name: &OsStr) -> io::Result<Vec<File>> {
        let mut found = Vec::new();
        for directory in directories {
            let file = match sys::open_beneath(&handle(directory), name.as_ref()) {
                Err(error) if matches!(error.raw_os_error(), Some(sys::ENOENT | sys::ENOTDIR)) => continue,
                other => other?,
            };
            let metadata = file.metadata()?;
            let is_last = !metadata.is_dir() || sys::attribute(&handle(&file), Some(OPAQUE)) == b"y";
            let is_hidden = is_whiteout(&metadata) && self != Source::Layer;
            found.extend((metadata.is_dir() || (found.is_empty() && !is_hidden)).then_some(file));
            if is_last {
                break;
            }
        }
        Ok(found)
    }
}

impl Copier {
    fn new(source: Source, left_out: BTreeSet<PathBuf>) -> Self {
        Self { source, left_out, linked: BTreeMap::new(), written: 0 }
    }

    fn copy(&mut self, sources: Vec<File>, to: &Path) -> io::Result<()> {
        let Some(first) = sources.first() else { return Ok(()) };
        let (from, metadata) = (handle(first), first.metadata()?);
        if !metadata.is_dir() && metadata.nlink() > 1 && !is_whiteout(&metadata) {
            let original = self.linked.entry((metadata.dev(), metadata.ino())).or_insert(to.into());
            if original.as_path() != to {
                return fs::hard_link(original, to);
            }
        }
        match metadata.file_type() {
            kind if kind.is_dir() => self.copy_directory(&sources, to)?,
            kind if kind.is_file() => {
                self.copy_contents(File::open(&from)?, &metadata, File::create_new(to)?)?
            }
            kind if kind.is_symlink() => symlink(sys::link_target(first)?, to)?,
            kind if kind.is_fifo() || is_whiteout(&metadata) => sys::make_node(to, metadata.mode())?,
            // A socket is of no use without the process that listened on it.
            _ => return Ok(()),
        }
        lchown(to, Some(metadata.uid()), Some(metadata.gid()))?;
        if !metadata.is_symlink() {
            for (name, value) in sys::attributes(Subject::Path(&from))?.iter().filter(|it| self.keeps(it.0)) {
                sys::set_attribute(to, name, value, 0)?;
            }
            fs::set_permissions(to, Permissions::from_mode(metadata.mode()))?;
        }
        sys::set_modified(to, &metadata)
    }

    /// The overlay's other attributes describe a mount that is gone, or were forged.
    fn keeps(&self, attribute: &CStr) -> bool {
        match attribute.to_bytes() {
            name if name.starts_with(b"user.overlay.") => attribute == OPAQUE && self.source == Source::Layer,
            name => name.starts_with(b"user.") || name.starts_with(b"system.posix_acl_"),
        }
    }

    fn copy_directory(&mut self, sources: &[File], to: &Path) -> io::Result<()> {
        fs::create_dir(to)?;
        let mut names = BTreeSet::new();
        for source in sources {
            for entry in fs::read_dir(handle(source))? {
                names.insert(entry?.file_name());
            }
        }
        names.retain(|name| !self.left_out.contains(&to.join(name)));
        names.iter().try_for_each(|name| self.copy(self.source.look_up(sources, name)?, &to.join(name)))
    }

    fn copy_contents(&mut self, mut from: File, metadata: &Metadata, mut to: File) -> io::Result<()> {
        let mut at = 0;
        while let Some(data) = sys::next_data(&from, at)?.filter(|it| it.start < metadata.len()) {
            at = data.end.min(metadata.len()).min(data.start + PIECE);
            self.written += at - data.start;
            // The rule for a command: in the host's reserve, it may not have taken more than is left.
            let space = sys::capacity(&to)?.space;
            if space.is_in_reserve() && self.written > space.left {
                return sys::refusal(sys::ENOSPC);
            }
            from.seek(SeekFrom::Start(data.start))?;
            to.seek(SeekFrom::Start(data.start))?;
            io::copy(&mut (&from).take(at - data.start), &mut to)?;
        }
        to.set_len(metadata.len())
    }
}
