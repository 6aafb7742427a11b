//! What `--hide` hides on this host: the matches of its globs, and the other names that those have.
//!
//! A [`Finder`] searches once, or judges single paths. A [`Watch`] follows the host's changes, and has each
//! find covered in a running sandbox.

mod git;
mod memory;
mod watch;

use std::collections::{BTreeMap, HashMap};
use std::fs::{DirEntry, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::ignored::Ignored;
use crate::error::{Error, ErrorCode, Result};
use crate::policy::hide::{Glob, Hide, originals};
use crate::policy::{Policy, paths};
pub(crate) use git::is_tracked;
pub(crate) use memory::marker;
pub(crate) use watch::{Cover, Coverer, News, Watch};

/// Each is a mount, and the kernel allows 100,000.
const MAX_HIDDEN: usize = 20_000;
/// Leaves room for a name within the kernel's limit.
const MAX_PATH_BYTES: usize = 3800;
/// `ignored:` globs are for the user's own secrets. A package's `.env.example` is none, and hiding it would keep
/// the package from being removed.
const PACKAGE_DIRECTORIES: &[&str] = &["node_modules", "site-packages", "vendor", "target"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Glob {
        text: String,
        only_if_ignored: bool,
    },
    /// An `ignored:` glob matches it, and git ignored it in an earlier run.
    OnceIgnored,
    /// It is a hard link to this hidden file, or its new name, or where that link leads.
    SameAs(PathBuf),
    /// A sandbox could make it readable again, and it may hold a match.
    Unsearchable,
}

/// The globs, and what was found with them. A path stays hidden, even if git comes not to ignore it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Hidden {
    pub hide: Hide,
    pub paths: BTreeMap<PathBuf, Cause>,
    /// The granted directories that lie in no other.
    tops: Vec<PathBuf>,
}

impl Hidden {
    /// With nothing found yet.
    pub fn new(hide: Hide, mut tops: Vec<PathBuf>) -> Self {
        tops.sort();
        tops.dedup_by(|inner, outer| inner.starts_with(outer));
        Self { hide, paths: BTreeMap::new(), tops }
    }

    pub fn of(policy: &Policy) -> Self {
        let roots = policy.roots().filter(|it| !policy.hide.is_empty() && it.is_directory);
        Self::new(policy.hide.clone(), roots.map(|it| it.real.clone()).collect())
    }

    pub fn search(self) -> Result<Self> {
        let mut finder = Finder::new(self);
        finder.search_all(&mut |_| Ok(()))?;
        finder.hide_unsearched();
        Ok(finder.hidden)
    }

    /// The found paths that are there now.
    pub fn existing(&self) -> impl Iterator<Item = (&PathBuf, &Cause)> {
        self.paths.iter().filter(|(path, _)| may_exist(path))
    }
}

/// Is called with each directory before that is listed.
type Visitor<'a> = dyn FnMut(&Path) -> Result<()> + 'a;

/// All paths are absolute, and have no links in them.
#[derive(Default)]
pub(crate) struct Finder {
    hidden: Hidden,
    /// Git's rules, by root.
    ignored: HashMap<PathBuf, Ignored>,
    /// The hidden files, by device and inode.
    inodes: HashMap<(u64, u64), PathBuf>,
    /// One of those has more names, which nobody has looked for yet.
    has_hard_links: bool,
    /// What was found since this was last emptied. A path comes again when its file is replaced.
    fresh: Vec<PathBuf>,
    unsearched: Vec<PathBuf>,
}

impl std::fmt::Debug for Finder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.hidden.fmt(f)
    }
}

impl Finder {
    pub fn new(hidden: Hidden) -> Self {
        Self { hidden, ..Self::default() }
    }

    /// Why a path is hidden, and which of it and its directories that is about. It need not exist.
    pub fn cause<'a>(&mut self, path: &'a Path, is_directory: bool) -> Option<(&'a Path, Cause)> {
        let hide = &self.hidden.hide;
        if hide.is_empty() || hide.holds_root(path) {
            return None;
        }
        let root = hide.root_of(path)?;
        let mut way = path.ancestors().take_while(|it| *it != root);
        way.find_map(|it| Some((it, self.own_cause(it, is_directory || it != path)?)))
    }

    /// There are no globs.
    pub fn is_idle(&self) -> bool {
        self.hidden.hide.is_empty()
    }

    pub fn hides(&mut self, path: &Path, is_directory: bool) -> bool {
        self.cause(path, is_directory).is_some()
    }

    /// Whether more than its name could decide that a path is hidden, such as git's rules.
    pub fn may_hide(&self, path: &Path, is_directory: bool) -> bool {
        let matches = |path: &Path| self.hidden.hide.globs.iter().any(|it| it.matches(path, is_directory));
        matches(path) || (!is_directory && originals(path).any(|it| matches(&it)))
    }

    fn own_cause(&mut self, path: &Path, is_directory: bool) -> Option<Cause> {
        let copied = |this: &mut Self| originals(path).find_map(|it| this.cause_by_name(&it, false));
        self.cause_by_name(path, is_directory).or_else(|| (!is_directory).then(|| copied(self))?)
    }

    fn cause_by_name(&mut self, path: &Path, is_directory: bool) -> Option<Cause> {
        let Self { hidden: Hidden { hide, paths, .. }, ignored, .. } = self;
        let mut is_ignored = || {
            let root = hide.root_of(path.parent()?)?;
            let below = path.strip_prefix(root).ok().filter(|it| !is_in_package(it))?;
            Some(ignored.entry(root.into()).or_insert_with(|| Ignored::new(root)).contains(below, false))
        };
        let mut globs = hide.globs.iter().filter(|it| it.matches(path, is_directory)).peekable();
        let is_spelled_so = globs.peek().is_some();
        let cause = match globs.find(|it| !it.only_if_ignored || is_ignored() == Some(true)) {
            Some(glob) => Cause::Glob { text: glob.text.clone(), only_if_ignored: glob.only_if_ignored },
            None if is_spelled_so && memory::was_ignored(path) => Cause::OnceIgnored,
            None => paths.get(path)?.clone(),
        };
        // A link to a path that the operator has opened is open too.
        let is_opened = |it: &Path| hide.root_of(it) == Some(it);
        let leads_to_opened = || paths::resolve(path).is_ok_and(|it| is_opened(&it.real));
        (!(is_opened(path) || path.is_symlink() && leads_to_opened())).then_some(cause)
    }

    fn search_all(&mut self, visitor: &mut Visitor<'_>) -> Result<()> {
        self.hidden.tops.clone().into_iter().try_for_each(|top| self.search(top, visitor))?;
        self.search_hard_links();
        Ok(())
    }

    fn search(&mut self, top: PathBuf, visitor: &mut Visitor<'_>) -> Result<()> {
        let mut pending = vec![top];
        while let Some(directory) = pending.pop() {
            visitor(&directory)?;
            let entries = match list(&directory) {
                Ok(entries) => entries,
                Err(error) if is_gone(&error) => continue,
                Err(error)
                    if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidFilename) =>
                {
                    self.unsearched.push(directory);
                    continue;
                }
                Err(error) => {
                    return Err(Error::io(format!("search {} for --hide", directory.display()), error));
                }
            };
            let is_near_root = self.hidden.hide.holds_root(&directory);
            for entry in entries {
                let (path, is_directory) = (directory.join(entry.file_name()), is_directory(&entry));
                // A match that holds a root stays visible, so what else is in it must be hidden one by one.
                let cause = match is_near_root {
                    true => self.cause(&path, is_directory).map(|it| it.1),
                    false => self.own_cause(&path, is_directory),
                };
                match cause {
                    Some(cause) => self.add(path, cause),
                    None if is_directory && self.may_hold_match(&path) => pending.push(path),
                    None => {}
                }
            }
            self.require_room()?;
        }
        Ok(())
    }

    fn may_hold_match(&self, directory: &Path) -> bool {
        let hide = &self.hidden.hide;
        let name = Path::new(directory.file_name().unwrap_or_default());
        let reaches = |glob: &Glob| {
            glob.may_match_below(directory)
                && (name != ".git" || glob.text.contains(".git/"))
                && !(glob.only_if_ignored && is_in_package(name))
        };
        hide.globs.iter().any(reaches) || hide.holds_root(directory)
    }

    fn require_room(&self) -> Result<()> {
        if self.hidden.paths.len() <= MAX_HIDDEN {
            return Ok(());
        }
        Err(ErrorCode::LimitReached
            .because(format!("--hide matches more than {MAX_HIDDEN} paths"))
            .advise("hide the directories that hold them"))
    }

    fn add(&mut self, path: PathBuf, cause: Cause) {
        self.hidden.paths.entry(path.clone()).or_insert(cause);
        self.fresh.push(path.clone());
        if path.is_symlink() {
            return self.add_target_of(path);
        }
        each_file(path, |file, metadata| {
            self.has_hard_links |= metadata.nlink() > 1;
            self.inodes.insert((metadata.dev(), metadata.ino()), file);
        });
    }

    fn add_target_of(&mut self, link: PathBuf) {
        let Ok(target) = paths::real(&link) else { return };
        let is_granted = self.hidden.tops.iter().any(|top| target.starts_with(top));
        if is_granted && !self.hidden.hide.holds_root(&target) && !link.starts_with(&target) {
            self.add(target, Cause::SameAs(link));
        }
    }

    /// The hidden file of which this is another name.
    fn hard_link_to(&self, metadata: &Metadata) -> Option<PathBuf> {
        let inode = (metadata.dev(), metadata.ino());
        let file = self.inodes.get(&inode).filter(|_| metadata.nlink() > 1)?;
        // File systems reuse an inode's number at once.
        file.symlink_metadata().is_ok_and(|it| (it.dev(), it.ino()) == inode).then(|| file.clone())
    }

    fn search_hard_links(&mut self) {
        if !std::mem::take(&mut self.has_hard_links) {
            return;
        }
        for top in self.hidden.tops.clone() {
            each_file(top, |path, metadata| {
                if let Some(file) = self.hard_link_to(metadata)
                    && !self.hidden.hide.holds_root(&path)
                    && self.cause(&path, false).is_none_or(|(at, _)| !self.hidden.paths.contains_key(at))
                {
                    self.hidden.paths.insert(path.clone(), Cause::SameAs(file));
                    self.fresh.push(path);
                }
            });
        }
    }

    /// At a start. Otherwise one run could `chmod 0` a directory, and the next could read what is in it.
    fn hide_unsearched(&mut self) {
        for directory in std::mem::take(&mut self.unsearched) {
            let is_ours =
                directory.symlink_metadata().is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw());
            if is_ours || rustix::fs::access(&directory, rustix::fs::Access::EXEC_OK).is_ok() {
                self.add(directory, Cause::Unsearchable);
            }
        }
    }
}

fn is_in_package(path: &Path) -> bool {
    path.iter().any(|name| PACKAGE_DIRECTORIES.iter().any(|it| name == *it))
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP))
}

fn may_exist(path: &Path) -> bool {
    !path.symlink_metadata().is_err_and(|error| is_gone(&error))
}

fn is_directory(entry: &DirEntry) -> bool {
    entry.file_type().is_ok_and(|it| it.is_dir())
}

/// Also fails for a directory that can be listed, but not entered.
fn list(directory: &Path) -> io::Result<Vec<DirEntry>> {
    if directory.as_os_str().len() > MAX_PATH_BYTES {
        return Err(ErrorKind::InvalidFilename.into());
    }
    directory.join(".").read_dir()?.collect()
}

/// The regular files at or below a path.
fn each_file(top: PathBuf, mut each: impl FnMut(PathBuf, &Metadata)) {
    let mut pending = vec![top];
    while let Some(path) = pending.pop() {
        match path.symlink_metadata() {
            Ok(metadata) if metadata.is_file() => each(path, &metadata),
            Ok(metadata) if metadata.is_dir() => pending.extend(super::children(&path)),
            _ => {}
        }
    }
}
