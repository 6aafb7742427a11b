//! Walks a workspace on several threads, and gives its listings and their hashes.
//!
//! With a watch, it takes from the last scan whatever cannot have changed, and gives the same as without one.
//!
//! A comparison passes over every directory whose hash is the same. A scan does not enter what it leaves out: a diff
//! finds changes there by their times.

mod guide;
mod queue;

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use blake3::Hash;
use rustix::fs::{AtFlags, FileType, Stat};

use super::contents::{Contents, Failure, Storing};
use super::exclusions::{Tracked, hidden_by, is_repository, was_ignored};
use super::repository::Repository;
use super::snapshot::{Directory, Listing, Snapshot};
use super::stamps::{self, Cache, Known, Stamp};
use super::store::{Batch, Objects, Record, Turn};
use super::tracker::{Tracker, Tracking};
use super::tree::{self, DIRECTORY_BITS, Entry, FILE_BITS, Node, Reason};
use super::workspace::{Identity, Workspace, has_moved, is_mount_point};
use crate::error::{Error, Result};
use crate::host::confined::{READ, SEARCH, kind};
use crate::host::hidden::Finder;
use crate::host::ignored::Outer;
use crate::host::tree_watch::Changes;
use crate::progress::Progress;
use crate::sync::lock;
use guide::Guide;

pub(super) const MAX_DEPTH: usize = 256;

/// What a scan covers.
#[derive(Clone, Copy)]
pub(super) enum Extent<'a> {
    /// All of a workspace that git does not ignore, with these rules from outside it.
    Present(&'a [Outer]),
    /// All of a workspace that this checkpoint would not have left out.
    Recorded(&'a Record),
    /// What a checkpoint holds of a repository outside the workspace.
    Repository(&'a Repository),
}

/// What the scans for one checkpoint, diff or restore share.
pub(super) struct Scanner<'a> {
    pub turn: &'a Turn<'a>,
    pub objects: &'a Objects,
    /// Without one, nothing is stored.
    pub batch: Option<&'a Batch<'a>>,
    pub progress: &'a Progress,
    pub tracker: Option<&'a Tracker>,
}

impl Scanner<'_> {
    pub fn scan(
        &self,
        workspace: &Workspace,
        extent: Extent<'_>,
        storing: Option<&(dyn Fn(&Path) -> Storing + Sync)>,
    ) -> Result<Snapshot> {
        let Self { turn, objects, batch, progress, tracker } = *self;
        progress.counting(if batch.is_some() { "checkpointing" } else { "comparing" });
        let (cache_name, kept) = match extent {
            Extent::Repository(_) => ("repository-stamps", tracker.map(|it| &it.repository)),
            _ => ("stamps", tracker.map(|it| &it.workspace)),
        };
        // What a scan leaves out for want of room is nothing for the next one to go by.
        let (mut kept, mut unkept) = (kept.filter(|_| storing.is_none()).map(lock), Tracking::default());
        let mut changes = kept.as_mut().and_then(|it| it.catch_up(workspace));
        let tracking = kept.as_deref_mut().unwrap_or(&mut unkept);
        let (last, tracked, watch) = (tracking.last.take(), &tracking.tracked, tracking.watch.as_ref());
        if let (Extent::Present(_), Some(last), Some(changes)) = (extent, &last, &mut changes) {
            tracked.note_changes(&workspace.access, last, changes);
        }
        let stamps = if last.is_none() { turn.stamps(cache_name) } else { Vec::new() };
        let (doubted, unsteady) = Default::default();
        let contents = Contents { workspace, objects, batch, storing, progress, watch, doubted, unsteady };
        let (ignored, hidden_then) = match extent {
            Extent::Recorded(it) => (&it.ignored[..], hidden_by(it, &workspace.access)?.map(Mutex::new)),
            _ => (&[][..], None),
        };
        let (cache, changes) = (Cache::parse(&stamps), changes.as_ref());
        let scan = Scan { contents: &contents, extent, cache, tracked, ignored, hidden_then };
        let (guide, rules) = Guide::first(extent);
        let first = Job { path: PathBuf::new(), guide, rules, before: last.as_ref(), changes };
        let top = scan.run(first).inspect_err(|_| _ = workspace.settle())?;
        // Writing them costs the size of the tree. Older ones only have another process read more.
        if changes.is_none() {
            let all = top.walk(Path::new(""), |_| true);
            let present = Cache::encode(all.iter().map(|(path, it)| (path.as_path(), &it.stamps[..])));
            if present != stamps {
                turn.save_stamps(cache_name, &present);
            }
        }
        let unsteady = std::mem::take(&mut *lock(&contents.unsteady));
        tracking.last = Some(top.clone());
        Ok(Snapshot::new(top, unsteady))
    }
}

/// A directory that is to be listed.
struct Job<'a> {
    path: PathBuf,
    guide: Guide,
    /// A digest of all that the guide goes by, unless that is a checkpoint.
    rules: Option<Hash>,
    /// What the last scan found at its path.
    before: Option<&'a Arc<Directory>>,
    /// Present if it is that very directory, and all that has changed since is known.
    changes: Option<&'a Changes>,
}

/// A directory that is being listed.
struct Visit<'a> {
    /// With the guide and the rules for its entries.
    job: Job<'a>,
    directory: OwnedFd,
    /// What the checkpoint that the scan goes by has in it.
    recorded: Vec<Entry>,
    known: Known<'a>,
    listing: Listing,
}

/// How a scan knows of an entry.
enum Seen<'a> {
    /// It is a file or a directory, and has not changed since the last scan.
    Before(&'a Entry),
    Now(Stat),
}

/// What stands in a listing for a directory or a file that could not be read: nothing, if it is gone.
type Missing = Option<Reason>;

struct Scan<'a> {
    contents: &'a Contents<'a>,
    extent: Extent<'a>,
    /// Empty where there is a last scan to ask instead.
    cache: Cache<'a>,
    tracked: &'a Tracked,
    /// The directories that the checkpoint whose exclusions count has left out as ignored.
    ignored: &'a [Identity],
    /// What that checkpoint would have hidden. A restore must not take a secret that came later for a stray file.
    hidden_then: Option<Mutex<Finder>>,
}

impl<'a> Scan<'a> {
    /// What a listing shows for a path that failed, unless the failure ends the scan.
    fn classify(&self, path: &Path, failure: Failure) -> Result<Missing> {
        match failure {
            Failure::Store(error) => Err(error),
            Failure::Workspace(error) if has_moved(&error) => Ok(None),
            Failure::Workspace(error) => match error.kind() {
                io::ErrorKind::ReadOnlyFilesystem => Ok(Some(Reason::Hidden)),
                io::ErrorKind::PermissionDenied => Ok(Some(Reason::Unreadable)),
                _ => {
                    let path = self.contents.workspace.access.root.join(path);
                    Err(Error::io(format!("read {}", path.display()), error))
                }
            },
        }
    }

    fn list(&self, mut job: Job<'a>, found: &dyn Fn(Job<'a>)) -> Result<Listing, Failure> {
        let Contents { workspace, objects, watch, progress, .. } = self.contents;
        let (directory, status) = workspace.directory(&job.path, READ | SEARCH)?;
        let is_watched = watch.is_some_and(|it| it.add_directory(&job.path, &directory, &status));
        let mut names = Workspace::names(&directory)?;
        if let Extent::Repository(repository) = self.extent {
            names.retain(|name| repository.holds(&job.path.join(name)));
        }
        let recorded = job.guide.recorded().map(|tree| objects.tree(tree)).transpose()?.unwrap_or_default();
        let (mode, entries) = (status.st_mode & DIRECTORY_BITS, Vec::with_capacity(names.len()));
        let listing = Listing { mode, entries, is_watched, rules: job.rules, ..Listing::default() };
        let own_rules = self.add_rules(&mut job, &names, &recorded)?;
        let known =
            job.before.map_or_else(|| self.cache.directory(&job.path), |it| Known(&it.listing.stamps));
        let mut visit = Visit { job, directory, recorded, known, listing };
        for name in names {
            let mut stamp = None;
            let (node, is_watched) = match self.look(&mut visit, &name, &mut stamp, found) {
                Ok((node, is_watched)) => (Some(node), is_watched),
                Err(failure) => {
                    (self.classify(&visit.job.path.join(&name), failure)?.map(Node::LeftOut), false)
                }
            };
            // It may have been written between its reading for the rules and the start of its watch.
            let has_other_rules = name == ".gitignore"
                && own_rules.is_some_and(|it| node.as_ref().and_then(Node::object) != Some(&it));
            if visit.listing.is_watched && (!is_watched || has_other_rules) {
                visit.listing.unwatched.push(name.clone());
            }
            visit.listing.entries.extend(node.map(|node| Entry { name, node, stamp }));
        }
        progress.count(visit.listing.entries.len() as u64, 0);
        Ok(visit.listing)
    }

    /// What is at a name, and whether the watch will report whatever makes that something else.
    fn look(
        &self,
        visit: &mut Visit<'a>,
        name: &OsStr,
        stamp: &mut Option<Stamp>,
        found: &dyn Fn(Job<'a>),
    ) -> Result<(Node, bool), Failure> {
        let Contents { workspace, objects, batch, .. } = self.contents;
        let Visit { job, directory, recorded, known, listing } = visit;
        let (path, directory, then) = (job.path.as_path(), &*directory, tree::find(recorded, name));
        let is_kept = |it: &&Entry| match &it.node {
            Node::File { content, .. } => batch.is_none() || objects.contains(content),
            _ => true,
        };
        let changes = job.changes.filter(|it| !it.include(path, name));
        let unchanged = changes.and(job.before).and_then(|it| it.watched(name)).filter(is_kept);
        let (seen, file_type) = match unchanged {
            Some(entry) => {
                *stamp = entry.stamp;
                let is_directory = entry.node.is_directory();
                (Seen::Before(entry), if is_directory { FileType::Directory } else { FileType::RegularFile })
            }
            None => {
                let status = rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
                *stamp = Some(Stamp::of(&status));
                workspace.reading.admit(&status, 0)?;
                (Seen::Now(status), kind(&status))
            }
        };
        let is_directory = file_type == FileType::Directory;
        if self.hides(path, name, is_directory, then.is_none()) {
            return Ok((Node::LeftOut(Reason::Hidden), false));
        }
        let (node, is_watched) = match (seen, file_type, then) {
            (_, _, Some(Node::LeftOut(reason))) if *reason != Reason::Special => {
                (Node::LeftOut(*reason), *reason == Reason::Ignored)
            }
            (_, FileType::Directory, _) => {
                let inner = path.join(name);
                // A sandbox that we run in mounts parts of `.git` onto themselves.
                let is_in_git =
                    || matches!(self.extent, Extent::Repository(_)) || inner.iter().any(is_repository);
                if unchanged.is_none() && is_mount_point(directory, name) && !is_in_git() {
                    return Ok((Node::LeftOut(Reason::Mounted), false));
                }
                let is_new = then.is_none() && matches!(job.guide, Guide::Recorded(..));
                let guide = match is_new && was_ignored(self.ignored, directory, &inner) {
                    true => Err(Reason::Ignored),
                    false => self.guide_for(&inner, &job.guide, then, listing),
                };
                let node = guide.map_or_else(Node::LeftOut, |guide| {
                    let before = job.before.and_then(|it| it.listing.inner.get(name));
                    let changes = unchanged.and(changes);
                    let inner = Job { path: inner, guide, rules: job.rules, before, changes };
                    match self.as_before(&inner) {
                        Some(same) => _ = listing.inner.insert(name.to_owned(), same.clone()),
                        None => found(inner),
                    }
                    Node::Directory { mode: 0, tree: [0; 32].into() }
                });
                (node, true)
            }
            (Seen::Before(entry), ..) => {
                if let Some(stamp) = entry.stamp
                    && let Some(content) = known.content(name, stamp)
                {
                    stamps::remember(name, stamp, &content, &mut listing.stamps);
                }
                (entry.node.clone(), true)
            }
            (Seen::Now(status), FileType::RegularFile, _) => {
                let place = (directory, path, name);
                let is_still_watched = job.changes.is_some_and(|it| it.is_only_opened(path, name))
                    && job.before.is_some_and(|it| it.watched(name).is_some());
                let is_watched =
                    if listing.is_watched { is_still_watched.then_some(true) } else { Some(false) };
                let (node, read, is_watched) =
                    self.contents.of_file(place, (&status, is_watched), known, &mut listing.stamps)?;
                *stamp = Some(read);
                (node, is_watched)
            }
            // It can only be replaced.
            (_, FileType::Symlink, _) => (Node::Link { target: Workspace::link(directory, name)? }, true),
            (Seen::Now(status), FileType::Fifo, _) => {
                (Node::Pipe { mode: status.st_mode & FILE_BITS }, false)
            }
            _ => (Node::LeftOut(Reason::Special), false),
        };
        let recorded = self.contents.as_recorded(node.clone(), then);
        let is_watched = is_watched && recorded == node && !self.may_hide(path, name, is_directory);
        Ok((recorded, is_watched))
    }

    /// The last scan's directory, if listing it and all below it would give just that.
    fn as_before(&self, job: &Job<'a>) -> Option<&'a Arc<Directory>> {
        let (before, changes) = job.before.zip(job.changes)?;
        let has_same_exclusions = match job.rules {
            Some(rules) => before.listing.rules == Some(rules),
            None => job.guide.recorded() == Some(&before.tree),
        };
        let is_kept = || self.contents.batch.is_none() || before.is_stored(self.contents.objects);
        (has_same_exclusions && before.is_all_watched && !changes.reach_into(&job.path) && is_kept())
            .then_some(before)
    }

    fn may_hide(&self, directory: &Path, name: &OsStr, is_directory: bool) -> bool {
        let Workspace { access, reading, .. } = self.contents.workspace;
        self.contents.watch.is_some()
            && !access.hide.hide.is_empty()
            && lock(&reading.hidden).may_hide(&access.root.join(directory).join(name), is_directory)
    }

    /// `is_new`: the checkpoint that the scan goes by has nothing there.
    fn hides(&self, directory: &Path, name: &OsStr, is_directory: bool, is_new: bool) -> bool {
        let Workspace { access, reading, .. } = self.contents.workspace;
        let by_record =
            |finder| lock::<Finder>(finder).hides(&access.root.join(directory).join(name), is_directory);
        (!access.hide.hide.is_empty() && reading.hides(&directory.join(name), is_directory))
            || (is_new && self.hidden_then.as_ref().is_some_and(by_record))
    }
}
