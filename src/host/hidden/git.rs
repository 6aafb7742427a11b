//! Has git in a sandbox pass over hidden files, with no change to the host's repository.
//!
//! Git cannot read them, so `git add -A` and `git stash` would fail. The sandbox therefore sees an `info/exclude`
//! that lists them, and an index in which the tracked ones are marked `skip-worktree`.
//!
//! No substitute is made for a split index, so there `git add -A` and `git stash` fail on a tracked hidden file.
//!
//! The substitutes are mounts, made anew when the host's files change. The broker unmarks an index before it
//! installs that.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{CWD, OFlags};

use super::watch::{Cover, News};
use super::{Cause, Hidden, Visitor};
use crate::error::Result;
use crate::host::confined::open_at;
use crate::host::git::{Reach, Right, WorkTree, set_skip_worktree};

/// A substitute is held in memory.
const MAX_BYTES: u64 = 64 << 20;

/// Hidden paths, from the top of their work tree.
type Paths = BTreeSet<PathBuf>;

pub(super) struct Substitutes {
    reach: Reach,
    /// By the path that each stands in for.
    made: BTreeMap<PathBuf, Made>,
    /// The tracked paths that were reported.
    told: BTreeSet<PathBuf>,
}

#[derive(PartialEq)]
struct Source {
    /// The host's file: its inode, size and time of change.
    stamp: (u64, u64, i64, i64),
    hidden: Paths,
}

struct Made {
    source: Source,
    /// The entries of an index that the substitute has marked, and the host has not.
    marked: Paths,
}

/// Whether git tracks a path of the host's, or something below it.
pub(crate) fn is_tracked(path: &Path) -> bool {
    let top = WorkTree::top_of(path.parent().unwrap_or(path));
    let tracked = WorkTree::at(top).tracked().zip(path.strip_prefix(top).ok());
    tracked.is_some_and(|(tracked, below)| tracked.contains(below, path.is_dir()))
}

impl Substitutes {
    pub fn new(reach: Reach) -> Self {
        Self { reach, made: BTreeMap::new(), told: BTreeSet::new() }
    }

    /// Those that are new or out of date. `watch` gets the directories in which a change calls for this again.
    pub fn renew(
        &mut self,
        hidden: &Hidden,
        watch: &mut Visitor<'_>,
        report: &dyn Fn(News<'_>),
    ) -> Result<Vec<Cover>> {
        let mut trees = BTreeMap::<&Path, Paths>::new();
        let is_ignored = |cause: &Cause| matches!(cause, Cause::Glob { only_if_ignored: true, .. });
        for (path, _) in hidden.existing().filter(|(_, cause)| !is_ignored(cause)) {
            let top = WorkTree::top_of(path.parent().unwrap_or(path));
            trees.entry(top).or_default().extend(path.strip_prefix(top).map(Path::to_owned));
        }
        let (mut covers, mut excluded) = (Vec::new(), BTreeMap::<PathBuf, Paths>::new());
        for (top, paths) in trees {
            let tree = WorkTree::at(top);
            let own = top.join(".git");
            let (directory, common) = tree.directory().zip(tree.common()).unwrap_or((&own, &own));
            // A sandbox can write the `.git` file that says where these are, so it must be able to read them.
            let (index, exclude) = (directory.join("index"), common.join("info/exclude"));
            if self.reach.right(&exclude).is_some() {
                [common, &common.join("info")].into_iter().try_for_each(&mut *watch)?;
                excluded.entry(exclude).or_default().extend(paths.iter().cloned());
            }
            if self.reach.right(&index).is_some() {
                watch(directory)?;
                covers.extend(self.index(top, index, paths, report));
            }
        }
        covers.extend(excluded.into_iter().filter_map(|(path, hidden)| self.exclude(path, hidden)));
        Ok(covers)
    }

    /// Reads the host's file, unless its substitute is up to date.
    fn read_changed(&self, path: &Path, hidden: Paths) -> Option<(Source, Vec<u8>, SystemTime)> {
        let file = File::from(open_at(CWD, path, OFlags::NONBLOCK | OFlags::NOCTTY).ok()?.0);
        let metadata = file.metadata().ok()?;
        let stamp = (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec());
        let source = Source { stamp, hidden };
        if self.made.get(path).is_some_and(|it| it.source == source) {
            return None;
        }
        Some((source, read(&file).ok()?, metadata.modified().ok()?))
    }

    fn exclude(&mut self, path: PathBuf, hidden: Paths) -> Option<Cover> {
        let (source, mut contents, modified) = self.read_changed(&path, hidden)?;
        contents.extend(b"\n# Only in the sandbox: what --hide hides.\n");
        for hidden in &source.hidden {
            contents.push(b'/');
            for byte in hidden.as_os_str().as_bytes() {
                match byte {
                    b'\n' | b'\r' => contents.push(b'?'),
                    b'*' | b'?' | b'[' | b'\\' | b' ' => contents.extend([b'\\', *byte]),
                    _ => contents.push(*byte),
                }
            }
            contents.push(b'\n');
        }
        self.made.insert(path.clone(), Made { source, marked: Paths::new() });
        Some(Cover::Substitute { path, contents, modified })
    }

    fn index(
        &mut self,
        top: &Path,
        path: PathBuf,
        hidden: Paths,
        report: &dyn Fn(News<'_>),
    ) -> Option<Cover> {
        let (source, index, modified) = self.read_changed(&path, hidden)?;
        let (mut marked, mut tracked) = (Paths::new(), Paths::new());
        let contents = set_skip_worktree(&index, |entry, is_set| {
            let entry = Path::new(OsStr::from_bytes(entry));
            let Some(hidden) = entry.ancestors().find(|it| source.hidden.contains(*it)) else {
                return is_set;
            };
            tracked.insert(top.join(hidden));
            marked.extend((!is_set).then(|| entry.to_owned()));
            true
        });
        if contents.is_none() {
            let untold = source.hidden.iter().map(|it| top.join(it)).filter(|it| !self.told.contains(it));
            tracked.extend(untold.filter(|it| is_tracked(it)));
        }
        // Git renames its next index over this one, which a mount would refuse. Only the broker gets past that.
        let contents = contents.filter(|_| self.reach.right(&path) != Some(Right::Write));
        for path in tracked.iter().filter(|it| self.told.insert((*it).clone())) {
            report(News::Tracked { path, is_skipped: contents.is_some() });
        }
        // A git that is running may have read an earlier substitute.
        let earlier = self.made.remove(&path).map(|it| it.marked).unwrap_or_default();
        let contents = contents.filter(|_| !marked.is_empty());
        let marked = if contents.is_some() { marked } else { earlier };
        self.made.insert(path.clone(), Made { source, marked });
        Some(Cover::Substitute { path, contents: contents?, modified })
    }

    /// Takes the substitute's marks out of the file that is about to become this index.
    pub fn unmark(&self, index: &Path, open_new: &dyn Fn() -> io::Result<File>) -> io::Result<()> {
        let Some(Made { marked, .. }) = self.made.get(index).filter(|it| !it.marked.is_empty()) else {
            return Ok(());
        };
        let file = open_new()?;
        let is_ours = |entry: &[u8]| marked.contains(Path::new(OsStr::from_bytes(entry)));
        let contents = set_skip_worktree(&read(&file)?, |entry, is_set| is_set && !is_ours(entry));
        // Git compares an index's time with its entries' to find changes that it could have missed.
        let (contents, modified) = (contents.ok_or(rustix::io::Errno::PERM)?, file.metadata()?.modified()?);
        file.write_all_at(&contents, 0)?;
        file.set_len(contents.len() as u64)?;
        file.set_modified(modified)
    }
}

fn read(file: &File) -> io::Result<Vec<u8>> {
    let (metadata, mut bytes) = (file.metadata()?, Vec::new());
    if !metadata.is_file() || metadata.len() > MAX_BYTES {
        return Err(rustix::io::Errno::FBIG.into());
    }
    file.take(MAX_BYTES).read_to_end(&mut bytes).map(|_| bytes)
}
