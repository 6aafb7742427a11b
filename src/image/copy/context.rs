//! The directory of the host's that a build copies from.
//!
//! A sandbox may be changing it meanwhile, so the kernel is never let follow a link.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{CWD, Dir, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::tree::{Node, Tree};
use crate::error::{Error, Result};
use crate::guest::wire::TreeEntry;
use crate::host::dockerignore::{Exclusions, IGNORE_FILES};
use crate::policy::{MAX_TEXT_BYTES, decode_text};

/// Says of a real path of the host's whether a build may have it.
pub(crate) type Filter = Arc<dyn Fn(&Path) -> bool + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Context {
    /// Has no links in it.
    root: PathBuf,
    exclusions: Arc<Exclusions>,
    is_visible: Filter,
}

impl Context {
    /// The directory of a Dockerfile, whose path has no links in it, less what its `.dockerignore` lists.
    pub fn beside(dockerfile: &Path, is_visible: Filter) -> Result<Self> {
        let root = dockerfile.parent().unwrap_or(dockerfile).to_owned();
        let mut whole = Self { root, exclusions: Arc::default(), is_visible };
        let own =
            IGNORE_FILES.map(|end| format!("{}{end}", dockerfile.file_name().unwrap_or_default().display()));
        for name in own.iter().map(String::as_str).chain(IGNORE_FILES) {
            let path = whole.root.join(name);
            let wrong = |error: io::Error| {
                Error::invalid(format!("{}: {}", path.display(), crate::error::describe(&error)))
            };
            let Some(bytes) = whole.read_small(name.as_ref(), MAX_TEXT_BYTES).map_err(wrong)? else {
                continue;
            };
            let exclusions = Exclusions::parse(&decode_text("the file", &path, &bytes)?).map_err(wrong)?;
            return Ok(Self { exclusions: exclusions.into(), ..whole });
        }
        Ok(whole)
    }

    fn open_with(&self, path: &Path, flags: OFlags) -> rustix::io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        rustix::fs::openat2(CWD, self.root.join(path), flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
            .map(File::from)
    }

    fn has_entry_in(&mut self, directory: &Path) -> io::Result<bool> {
        let names = self.names(directory)?;
        names
            .iter()
            .find_map(|name| self.entry(&directory.join(name)).transpose())
            .transpose()
            .map(|it| it.is_some())
    }
}

impl Tree for Context {
    fn entry(&mut self, path: &Path) -> io::Result<Option<Node>> {
        let is_excluded = self.exclusions.exclude(path);
        if is_excluded && !self.exclusions.may_spare_some_of(path) {
            return Ok(None);
        }
        let file = match self.open_with(path, OFlags::PATH) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
            other => other?,
        };
        let it = file.metadata()?;
        // The filter would judge a link by where it leads on the host.
        let judged = if it.is_symlink() { path.parent().unwrap_or(path) } else { path };
        if !(self.is_visible)(&self.root.join(judged))
            || (is_excluded && !(it.is_dir() && self.has_entry_in(path)?))
        {
            return Ok(None);
        }
        let target = it.is_symlink().then(|| rustix::fs::readlinkat(&file, "", Vec::new())).transpose()?;
        Ok(Node::new(TreeEntry {
            mode: it.mode(),
            ids: (0, 0),
            size: it.len(),
            modified: it.mtime() as u64,
            shared_inode: (it.is_file() && it.nlink() > 1).then(|| (it.dev(), it.ino())),
            target: target.map(|it| OsString::from_vec(it.into_bytes()).into()),
        }))
    }

    fn names(&mut self, directory: &Path) -> io::Result<Vec<OsString>> {
        let entries = Dir::new(self.open_with(directory, OFlags::RDONLY | OFlags::DIRECTORY)?)?;
        let names = entries.map(|entry| entry.map(|it| OsString::from_vec(it.file_name().to_bytes().into())));
        let mut names = names.collect::<Result<Vec<_>, _>>()?;
        names.retain(|name| name != "." && name != "..");
        names.sort();
        Ok(names)
    }

    fn open(&mut self, file: &Path, size: u64) -> io::Result<Box<dyn Read + '_>> {
        Ok(Box::new(self.open_with(file, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?.take(size)))
    }
}
