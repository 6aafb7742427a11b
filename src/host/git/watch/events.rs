//! Learns from inotify which sites must be surveyed again, and where new ones have appeared.
//!
//! A site is a directory in which git could find a repository: it has a `.git` or a `HEAD`.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::policy::paths::{self, Untrusted};

/// How many of the directories that were there are watched, from the top down.
const MAX_OLD_DIRECTORIES: usize = 4096;
/// And how many with those that are made meanwhile. The user's other programs need watches too.
const MAX_DIRECTORIES: usize = 4 * MAX_OLD_DIRECTORIES;

const NEW_NAMES: WatchFlags = WatchFlags::CREATE.union(WatchFlags::MOVED_TO);
const NAMES: WatchFlags = NEW_NAMES.union(WatchFlags::DELETE).union(WatchFlags::MOVED_FROM);
/// A write through a mapping shows only when that is closed.
const CHANGES: WatchFlags = WatchFlags::MODIFY.union(WatchFlags::CLOSE_WRITE);

#[derive(Default)]
struct Watched {
    /// Where it is, if it is watched for new sites.
    directory: Option<PathBuf>,
    /// The sites that depend on a name in it, or with no name on all of it.
    dependents: HashMap<Option<OsString>, BTreeSet<PathBuf>>,
}

pub(super) struct Events {
    pub queue: Option<OwnedFd>,
    watched: HashMap<i32, Watched>,
    /// Some site depends on a file that is not watched.
    pub has_gaps: bool,
    trees: Vec<PathBuf>,
    old: VecDeque<PathBuf>,
    old_listed: usize,
    new: VecDeque<PathBuf>,
}

impl Events {
    /// New sites are looked for in the `trees`. Without a `queue`, nothing is watched.
    pub fn new(trees: Vec<PathBuf>, queue: Option<OwnedFd>) -> Self {
        let (watched, new, old) = (HashMap::new(), VecDeque::new(), trees.iter().cloned().collect());
        Self { has_gaps: queue.is_none(), queue, watched, trees, old, old_listed: 0, new }
    }

    /// A user may have only so many.
    pub fn open_queue() -> Option<OwnedFd> {
        inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()
    }

    fn watch(&mut self, path: &Path, flags: WatchFlags) -> Result<&mut Watched, Errno> {
        let queue = self.queue.as_ref().ok_or(Errno::MFILE)?;
        Ok(self.watched.entry(inotify::add_watch(queue, path, flags | WatchFlags::MASK_ADD)?).or_default())
    }

    fn depend(&mut self, site: &Path, path: &Path, flags: WatchFlags, name: Option<&OsStr>) {
        match self.watch(path, flags) {
            Ok(watched) => _ = watched.dependents.entry(name.map(fold)).or_default().insert(site.into()),
            // The directory above tells when that changes.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => {}
            Err(_) => self.has_gaps = true,
        }
    }

    /// Has a site reported when the file at `path` changes, or anything on the way to it does. With `lists`,
    /// also when the names in it do. The ways in `done` are watched already.
    pub fn subscribe(
        &mut self,
        site: &Path,
        (path, lists): (&Path, bool),
        untrusted: &Untrusted,
        done: &mut BTreeSet<PathBuf>,
    ) {
        let (resolved, _) = paths::resolve_partly(path);
        let links = resolved
            .links
            .iter()
            .flat_map(|it| [it.path.clone(), it.path.with_file_name("").join(&it.target)]);
        for way in links.chain([path.to_owned()]) {
            let steps: Vec<_> = way.ancestors().take_while(|it| done.insert(it.into())).collect();
            // From the top, so that a directory that is made meanwhile is not missed.
            for (parent, name) in steps.iter().rev().filter_map(|it| it.parent().zip(it.file_name())) {
                if paths::real(parent).is_ok_and(|real| untrusted.contains(&real)) {
                    self.depend(site, parent, NAMES | WatchFlags::ONLYDIR, Some(name));
                }
            }
        }
        // A file itself, since it can be written under another name.
        match paths::real(path).ok().filter(|real| untrusted.contains(real)) {
            Some(real) if !real.is_dir() => self.depend(site, &real, CHANGES, None),
            Some(real) if lists => self.depend(site, &real, NAMES, None),
            _ => {}
        }
    }

    /// Gives `each` the sites of what has happened since the last call. Returns false if some of that was lost.
    pub fn drain(&mut self, mut each: impl FnMut(&Path)) -> bool {
        const MAX_EVENTS: usize = 1 << 16;
        let Some(queue) = &self.queue else { return true };
        let (mut buffer, mut is_whole) = ([MaybeUninit::uninit(); 8192], true);
        let mut reader = inotify::Reader::new(queue, &mut buffer);
        // The bound is above the queue's, so all that was there at the start is read.
        for count in 0.. {
            if count >= MAX_EVENTS && reader.is_buffer_empty() {
                break;
            }
            let Ok(event) = reader.next() else { break };
            let (flags, name) =
                (event.events(), event.file_name().map(|it| OsStr::from_bytes(it.to_bytes())));
            is_whole &= !flags.contains(ReadFlags::QUEUE_OVERFLOW);
            let Some(watched) = self.watched.get(&event.wd()) else { continue };
            if !watched.dependents.is_empty() {
                let sites = [None, name.map(fold)].map(|key| watched.dependents.get(&key));
                sites.into_iter().flatten().flatten().for_each(|site| each(site));
            }
            if let Some((directory, name)) = watched.directory.as_ref().zip(name)
                && flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO)
            {
                if marks_site(name) {
                    each(directory);
                } else if flags.contains(ReadFlags::ISDIR) {
                    self.new.push_back(directory.join(name));
                }
            }
            if flags.contains(ReadFlags::IGNORED) {
                self.watched.remove(&event.wd());
            }
        }
        is_whole
    }

    pub fn is_drained(&self) -> bool {
        self.queue.as_ref().is_none_or(|queue| rustix::io::ioctl_fionread(queue) == Ok(0))
    }

    pub fn has_new_directories(&self) -> bool {
        !self.new.is_empty()
    }

    pub fn is_walking(&self) -> bool {
        !(self.new.is_empty() && self.old.is_empty())
    }

    /// Lists the trees again from their tops.
    pub fn restart_walk(&mut self) {
        (self.old, self.old_listed) = (self.trees.iter().cloned().collect(), 0);
    }

    /// Watches and lists the next directory. Returns it if it is a site.
    pub fn walk(&mut self) -> Option<PathBuf> {
        let is_new = !self.new.is_empty();
        let directory = self.new.pop_front().or_else(|| self.old.pop_front())?;
        if self.watched.len() < MAX_DIRECTORIES
            && let Ok(watched) =
                self.watch(&directory, NEW_NAMES | WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW)
        {
            watched.directory = Some(directory.clone());
        }
        let entries = match directory.read_dir() {
            // Git needs no right to list it.
            Err(error) => return (error.kind() == io::ErrorKind::PermissionDenied).then_some(directory),
            Ok(entries) => entries,
        };
        let mut is_site = false;
        for entry in entries.flatten() {
            if marks_site(&entry.file_name()) {
                is_site = true;
            } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                if is_new {
                    self.new.push_back(entry.path());
                } else if self.old_listed < MAX_OLD_DIRECTORIES {
                    self.old_listed += 1;
                    self.old.push_back(entry.path());
                }
            }
        }
        is_site.then_some(directory)
    }
}

fn marks_site(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case(".git") || name.eq_ignore_ascii_case("HEAD")
}

/// Some file systems take any case.
fn fold(name: &OsStr) -> OsString {
    name.to_ascii_lowercase()
}
