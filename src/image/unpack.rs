//! Turns a layer's tar file into a directory that overlayfs can use.
//!
//! The kernel never follows a link here. Each entry is made by its last name in an open directory, and where its
//! path has a link, this code follows it, with the layer as the root.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;
use tar::{Entry, EntryType};

use super::budget::{Budget, MAX_HEADER_BYTES, past_limit};
use super::stream::{CHUNK_BYTES, Counted};
use crate::error::describe;
use crate::host::ids::Owner;
use crate::host::store::remove_tree;

pub(super) const OPAQUE_ATTRIBUTE: &str = "user.overlay.opaque";
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE_MARK: &[u8] = b".wh..wh..opq";
/// The names that aufs kept for itself, which old layers still have.
const AUFS_NAMES: &[u8] = b".wh..wh.";
const MAX_PATH_BYTES: usize = 4095;
pub(super) const MAX_LINKS: usize = 40;
const PRIVATE: Mode = Mode::RWXU;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Attributes {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    pub modified: i64,
}

impl Attributes {
    /// Of a directory that no entry describes.
    pub const IMPLIED: Self = Self { uid: 0, gid: 0, mode: 0o755, modified: 0 };
}

/// What an entry is, apart from its contents.
#[derive(Clone)]
pub(crate) enum Kind {
    File { size: u64 },
    Directory,
    Symlink(PathBuf),
    HardLink(PathBuf),
    Pipe,
}

/// Fills one layer. Its files stay private to this process's user, until they are given their owners and modes.
pub(crate) struct Unpacker<'a> {
    top: &'a Path,
    root: Rc<OwnedFd>,
    budget: &'a Budget,
    /// The directory of the last entry, and how that named it.
    last: Option<(PathBuf, Directory)>,
    /// By their real paths, with whether each is a directory.
    entries: BTreeMap<PathBuf, (Attributes, bool)>,
    buffer: Vec<u8>,
}

#[derive(Clone)]
struct Directory {
    /// Has no links in it.
    path: PathBuf,
    file: Rc<OwnedFd>,
}

/// Calls `visit` for each entry, with a limit on what the tar reader gathers in between.
pub(crate) fn for_each_entry(
    tar: impl Read,
    mut visit: impl FnMut(PathBuf, &mut Entry<'_, &mut dyn Read>) -> io::Result<()>,
) -> io::Result<()> {
    let left = Cell::new(0u64);
    let mut limited = Counted(tar, |bytes: usize| {
        let rest = left.get().checked_sub(bytes as u64);
        rest.map(|it| left.set(it))
            .ok_or_else(|| past_limit("an entry's headers are larger than the limit of 256 KiB"))
    });
    let mut archive = tar::Archive::new(&mut limited as &mut dyn Read);
    let mut entries = archive.entries()?;
    loop {
        left.set(MAX_HEADER_BYTES);
        let Some(mut entry) = entries.next().transpose()? else { return Ok(()) };
        left.set(u64::MAX);
        let name = PathBuf::from(OsStr::from_bytes(&entry.path_bytes()));
        let outcome = match entry.header().entry_type() {
            EntryType::XGlobalHeader => Ok(()),
            _ => refuse_sparse(&mut entry)
                .and_then(|()| confined(&name))
                .and_then(|path| visit(path, &mut entry)),
        };
        outcome.and_then(|()| io::copy(&mut entry, &mut io::sink())).map_err(|error| at(&name, &error))?;
    }
}

/// Absent for a device, which no sandbox could open.
pub(crate) fn describe_entry<R: Read>(entry: &Entry<'_, R>) -> io::Result<Option<(Kind, Attributes)>> {
    let header = entry.header();
    let target = || PathBuf::from(OsStr::from_bytes(&entry.link_name_bytes().unwrap_or_default()));
    let kind = match header.entry_type() {
        EntryType::Directory => Kind::Directory,
        // The first tar programs had no type for those.
        EntryType::Regular if entry.path_bytes().ends_with(b"/") => Kind::Directory,
        EntryType::Regular | EntryType::Continuous => Kind::File { size: entry.size() },
        EntryType::Symlink => Kind::Symlink(target()),
        EntryType::Link => Kind::HardLink(confined(&target())?),
        EntryType::Fifo => Kind::Pipe,
        EntryType::Char | EntryType::Block => return Ok(None),
        other => return Err(refused(format!("its type {:?} is not known", char::from(other.as_byte())))),
    };
    // Some programs leave these fields blank.
    let id = |id: io::Result<u64>| {
        let id = u32::try_from(id.unwrap_or_default()).ok().filter(|id| *id != u32::MAX);
        id.ok_or_else(|| refused("its owner is out of range"))
    };
    let attributes = Attributes {
        uid: id(header.uid())?,
        gid: id(header.gid())?,
        mode: header.mode()? & 0o7777,
        modified: header.mtime().ok().and_then(|it| it.try_into().ok()).unwrap_or_default(),
    };
    Ok(Some((kind, attributes)))
}

impl<'a> Unpacker<'a> {
    /// Makes `top`, where nobody else may write.
    pub fn new(top: &'a Path, budget: &'a Budget) -> io::Result<Self> {
        fs::mkdir(top, PRIVATE)?;
        let root = Rc::new(File::open(top)?.into());
        Ok(Self { top, root, budget, last: None, entries: BTreeMap::new(), buffer: vec![0; CHUNK_BYTES] })
    }

    /// Adds a layer's entries, with its whiteouts in overlayfs's form. Extended attributes are dropped, since
    /// overlayfs takes orders from some.
    pub fn add_layer(&mut self, tar: impl Read) -> io::Result<()> {
        for_each_entry(tar, |path, entry| {
            let (parent, name) =
                (path.parent().unwrap_or(&path), path.file_name().unwrap_or_default().as_bytes());
            if name == OPAQUE_MARK {
                self.make_opaque(parent)
            } else if path.as_os_str().as_bytes().starts_with(AUFS_NAMES) {
                Ok(())
            } else if let Some(hidden) = name.strip_prefix(WHITEOUT) {
                self.add_whiteout(parent, OsStr::from_bytes(hidden))
            } else {
                describe_entry(entry)?
                    .map_or(Ok(()), |(kind, attributes)| self.add(&path, &kind, attributes, entry))
            }
        })
    }

    /// Takes the place of an earlier entry, unless both are directories. `path` is relative, and has no `..`.
    pub fn add(
        &mut self,
        path: &Path,
        kind: &Kind,
        attributes: Attributes,
        contents: &mut dyn Read,
    ) -> io::Result<()> {
        self.budget.add_entry(&self.root)?;
        // The root's own mode and owner are those of a mount's upper directory.
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        let directory = self.directory(parent)?;
        let (parent, real) = (&*directory.file, confined(&directory.path.join(name))?);
        let times = times(attributes);
        let mut entry = Some((attributes, matches!(kind, Kind::Directory)));
        match kind {
            Kind::Directory => self.make_directory(&directory, name)?,
            Kind::File { size } => {
                self.budget.expect_file(*size)?;
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = File::from(self.replacing(&real, || fs::openat(parent, name, flags, PRIVATE))?);
                self.fill(&file, *size, contents)?;
                fs::futimens(&file, &times)?;
            }
            Kind::Symlink(target) => {
                self.replacing(&real, || fs::symlinkat(target, parent, name))?;
                fs::utimensat(parent, name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
            }
            Kind::Pipe => {
                self.replacing(&real, || fs::mknodat(parent, name, FileType::Fifo, PRIVATE, 0))?;
                fs::utimensat(parent, name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
            }
            Kind::HardLink(target) => {
                let (from, original) =
                    (target.parent().unwrap_or(target), target.file_name().unwrap_or_default());
                let from = self.directory(from)?;
                if from.path.join(original) == real {
                    return Ok(());
                }
                entry = self.entries.get(&from.path.join(original)).copied();
                let link = || fs::linkat(&from.file, original, parent, name, AtFlags::empty());
                self.replacing(&real, link).map_err(|error| match error.kind() {
                    io::ErrorKind::NotFound => {
                        refused("it is a hard link to a file that is not in its layer")
                    }
                    _ => error,
                })?;
            }
        }
        entry.map_or(Ok(()), |entry| self.remember(real, entry))
    }

    /// Makes a directory hide what the lower layers have in it.
    pub fn make_opaque(&mut self, path: &Path) -> io::Result<()> {
        self.budget.add_entry(&self.root)?;
        make_opaque(&self.directory(path)?.file, ".".as_ref())
    }

    /// Gives the directories their times. Returns each entry's owner and mode, before those of its directory.
    pub fn finish(self) -> io::Result<Vec<Owner>> {
        for (path, (attributes, _)) in self.entries.iter().filter(|(_, (_, is_directory))| *is_directory) {
            fs::utimensat(&self.root, path, &times(*attributes), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        let all = self.entries.into_iter().rev().map(|(path, (attributes, _))| (path, attributes));
        let all = all.chain([(PathBuf::new(), Attributes::IMPLIED)]);
        Ok(all.map(|(path, Attributes { uid, gid, mode, .. })| Owner { path, uid, gid, mode }).collect())
    }

    /// It hides what lower layers have, and nothing of this one's.
    fn add_whiteout(&mut self, parent: &Path, name: &OsStr) -> io::Result<()> {
        if matches!(name.as_bytes(), b"" | b"." | b"..") {
            return Err(refused("it is a whiteout of no name"));
        }
        self.budget.add_entry(&self.root)?;
        let parent = self.directory(parent)?.file;
        match fs::mknodat(&parent, name, FileType::CharacterDevice, Mode::empty(), 0) {
            Err(Errno::EXIST) if type_of(&parent, name)? == FileType::Directory => make_opaque(&parent, name),
            Err(Errno::EXIST) => Ok(()),
            other => Ok(other?),
        }
    }

    fn make_directory(&mut self, parent: &Directory, name: &OsStr) -> io::Result<()> {
        let make = || fs::mkdirat(&parent.file, name, PRIVATE);
        match make() {
            Err(Errno::EXIST) if type_of(&parent.file, name)? == FileType::Directory => Ok(()),
            // What it replaces has hidden the lower layers' directory.
            Err(Errno::EXIST) => {
                self.replacing(&parent.path.join(name), make).and_then(|()| make_opaque(&parent.file, name))
            }
            other => Ok(other?),
        }
    }

    fn replacing<T>(&mut self, real: &Path, make: impl Fn() -> rustix::io::Result<T>) -> io::Result<T> {
        match make() {
            Err(Errno::EXIST) => {
                remove_tree(&self.top.join(real))?;
                let from = self.entries.range(real.to_owned()..).map(|(path, _)| path);
                let gone: Vec<_> = from.take_while(|path| path.starts_with(real)).cloned().collect();
                gone.iter().for_each(|path| _ = self.entries.remove(path));
                self.last = None;
                Ok(make()?)
            }
            other => Ok(other?),
        }
    }

    fn remember(&mut self, real: PathBuf, what: (Attributes, bool)) -> io::Result<()> {
        self.budget.add_remembered(real.as_os_str().len() + size_of::<(PathBuf, Attributes, u64)>())?;
        self.entries.insert(real, what);
        Ok(())
    }

    /// Leaves holes for the zeros.
    fn fill(&mut self, file: &File, size: u64, contents: &mut dyn Read) -> io::Result<()> {
        let (mut offset, mut ends_in_hole) = (0, false);
        while offset < size {
            let chunk = &mut self.buffer[..(size - offset).min(CHUNK_BYTES as u64) as usize];
            contents.read_exact(chunk).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => refused("it is cut short"),
                _ => error,
            })?;
            static ZEROS: [u8; 4096] = [0; 4096];
            ends_in_hole = chunk.chunks(ZEROS.len()).all(|page| page == ZEROS);
            if !ends_in_hole {
                self.budget.add_written(file, chunk.len())?;
                file.write_all_at(chunk, offset)?;
            }
            offset += chunk.len() as u64;
        }
        if ends_in_hole { file.set_len(size) } else { Ok(()) }
    }

    /// Makes what is missing of it.
    fn directory(&mut self, path: &Path) -> io::Result<Directory> {
        if let Some((_, directory)) = self.last.as_ref().filter(|(named, _)| named == path) {
            return Ok(directory.clone());
        }
        let directory = match open_directory(&self.root, path) {
            Ok(file) => Directory { path: path.into(), file: file.into() },
            Err(Errno::NOENT | Errno::LOOP | Errno::NOTDIR) => self.walk(path)?,
            Err(error) => return Err(error.into()),
        };
        self.last = Some((path.into(), directory.clone()));
        Ok(directory)
    }

    fn walk(&mut self, path: &Path) -> io::Result<Directory> {
        let top = Directory { path: PathBuf::new(), file: self.root.clone() };
        let (mut here, mut links) = (top.clone(), 0);
        let mut ahead: Vec<OsString> = path.iter().rev().map(OsString::from).collect();
        while let Some(name) = ahead.pop() {
            // A step takes about as long as so many bytes do.
            self.budget.add_unpacked(4096)?;
            match name.as_bytes() {
                b"/" => here = top.clone(),
                b"." => {}
                b".." => {
                    if here.path.pop() {
                        here.file = fs::openat(&here.file, "..", DIRECTORY, Mode::empty())?.into();
                    }
                }
                _ => match type_of(&here.file, &name) {
                    Ok(FileType::Symlink) if links == MAX_LINKS => return Err(Errno::LOOP.into()),
                    Ok(FileType::Symlink) => {
                        let target = fs::readlinkat(&here.file, &name, Vec::new())?;
                        let target = PathBuf::from(OsString::from_vec(target.into_bytes()));
                        ahead.extend(target.iter().rev().map(OsString::from));
                        links += 1;
                    }
                    found => here = self.enter(&here, &name, found)?,
                },
            }
        }
        Ok(here)
    }

    fn enter(
        &mut self,
        parent: &Directory,
        name: &OsStr,
        found: rustix::io::Result<FileType>,
    ) -> io::Result<Directory> {
        let path = confined(&parent.path.join(name))?;
        if let Err(Errno::NOENT) | Ok(FileType::CharacterDevice) = found {
            self.budget.add_entry(&self.root)?;
            self.make_directory(parent, name)?;
            self.remember(path.clone(), (Attributes::IMPLIED, true))?;
        }
        Ok(Directory { path, file: open_directory(&parent.file, name.as_ref())?.into() })
    }
}

const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

fn open_directory(from: &OwnedFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    let path = if path == Path::new("") { Path::new(".") } else { path };
    fs::openat2(from, path, DIRECTORY, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)
}

fn type_of(parent: &OwnedFd, name: &OsStr) -> rustix::io::Result<FileType> {
    fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).map(|it| FileType::from_raw_mode(it.st_mode))
}

fn make_opaque(parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
    Ok(fs::fsetxattr(open_directory(parent, name.as_ref())?, OPAQUE_ATTRIBUTE, b"y", XattrFlags::empty())?)
}

fn times(attributes: Attributes) -> Timestamps {
    let time = Timespec { tv_sec: attributes.modified, tv_nsec: 0 };
    Timestamps { last_access: time, last_modification: time }
}

/// The same path, relative to the layer.
fn confined(path: &Path) -> io::Result<PathBuf> {
    if path.as_os_str().len() > MAX_PATH_BYTES {
        return Err(past_limit("its path is longer than the limit of 4,095 bytes"));
    }
    let names = path.components().filter_map(|part| match part {
        Component::Normal(name) => Some(Ok(name)),
        Component::ParentDir => Some(Err(refused("it has `..` in a path"))),
        _ => None,
    });
    names.collect()
}

/// No builder writes them, and the tar reader would take the map of a PAX one for its contents.
fn refuse_sparse<R: Read>(entry: &mut Entry<'_, R>) -> io::Result<()> {
    let is_gnu = entry.header().entry_type().is_gnu_sparse();
    let mut records = entry.pax_extensions()?.into_iter().flatten().flatten();
    if is_gnu || records.any(|it| it.key_bytes().starts_with(b"GNU.sparse.")) {
        return Err(refused("it is stored as a sparse file; pack it without tar's --sparse"));
    }
    Ok(())
}

fn refused(cause: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.into())
}

pub(crate) fn at(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{:.200}: {}", path.to_string_lossy(), describe(error)))
}
