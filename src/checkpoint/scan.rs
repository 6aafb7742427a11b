//! Walks a workspace on several threads, and gives its listings and their hashes.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use blake3::Hash;
use rustix::fs::{AtFlags, FileType};

use super::contents::{Contents, Failure, Storing};
use super::exclusions::{Tracked, hidden_by, is_repository, was_ignored};
use super::report::listed;
use super::stamps::{Cache, Stamp};
use super::store::{Batch, Objects, Record, Turn};
use super::tree::{self, DIRECTORY_BITS, Entry, FILE_BITS, Node, Reason};
use super::workspace::{Identity, Workspace, has_moved, is_mount_point};
use crate::error::{Error, Result};
use crate::host::confined::{READ, SEARCH, kind};
use crate::host::hidden::Finder;
use crate::host::ignored::{MAX_FILE_BYTES, Outer, Rules};
use crate::progress::Progress;
use crate::sync::lock;

pub(super) const MAX_DEPTH: usize = 256;
/// Leaves room for a name within the kernel's limit.
const MAX_PATH_BYTES: usize = 3800;
const MAX_THREADS: usize = 8;

/// A workspace as a scan found it.
pub(super) struct Snapshot {
    pub mode: u32,
    pub tree: Hash,
    pub directories: HashMap<PathBuf, Vec<Entry>>,
    /// In order.
    pub left_out: Vec<(PathBuf, Reason)>,
    /// Links and pipes count too.
    pub files: u64,
    pub bytes: u64,
    /// For the next scan.
    pub stamps: Vec<u8>,
    /// Files that were written each time that they were read.
    pub unsteady: Vec<PathBuf>,
}

impl Snapshot {
    pub fn warning(&self) -> Option<String> {
        let paths = listed(self.unsteady.iter())?;
        Some(format!("written while they were read, so the checkpoint's copies may be torn: {paths}"))
    }
}

/// What a scan covers.
#[derive(Clone, Copy)]
pub(super) enum Extent<'a> {
    /// All of a workspace that git does not ignore, with these rules from outside it.
    Present(&'a [Outer]),
    /// All of a workspace that this checkpoint would not have left out.
    Recorded(&'a Record),
    /// The paths of a repository that this accepts.
    Repository(&'a (dyn Fn(&Path) -> bool + Sync)),
}

/// What the scans for one checkpoint, diff or restore share.
pub(super) struct Scanner<'a> {
    pub turn: &'a Turn<'a>,
    pub objects: &'a Objects,
    /// Without one, nothing is stored.
    pub batch: Option<&'a Batch<'a>>,
    pub progress: &'a Progress,
}

impl Scanner<'_> {
    pub fn scan(
        &self,
        workspace: &Workspace,
        extent: Extent<'_>,
        storing: Option<&(dyn Fn(&Path) -> Storing + Sync)>,
    ) -> Result<Snapshot> {
        let Self { turn, objects, batch, progress } = *self;
        progress.counting(if batch.is_some() { "checkpointing" } else { "comparing" });
        let rules = |outer| Rules::none().with_outer(Path::new(""), outer);
        let (guide, ignored, cache_name) = match extent {
            Extent::Present(outer) => (Guide::Present(rules(outer)), &[][..], "stamps"),
            Extent::Recorded(it) => {
                (Guide::Recorded(Some(it.tree), rules(&it.outer_rules)), &it.ignored[..], "stamps")
            }
            Extent::Repository(_) => (Guide::Everything(None), &[][..], "repository-stamps"),
        };
        let (stamps, doubted, unsteady) = (turn.stamps(cache_name), Default::default(), Default::default());
        let contents = Contents { workspace, objects, batch, storing, progress, doubted, unsteady };
        let scan = Scan {
            contents: &contents,
            extent,
            cache: Cache::parse(&stamps),
            tracked: Tracked::default(),
            ignored,
            hidden_then: match extent {
                Extent::Recorded(record) => hidden_by(record, &workspace.access)?.map(Mutex::new),
                _ => None,
            },
        };
        let snapshot = scan.run(guide).inspect_err(|_| _ = workspace.settle())?;
        if snapshot.stamps != stamps {
            turn.save_stamps(cache_name, &snapshot.stamps);
        }
        let unsteady = contents.unsteady.into_inner().unwrap_or_else(PoisonError::into_inner);
        Ok(Snapshot { unsteady, ..snapshot })
    }
}

/// Whose word counts on what is left out of a directory.
#[derive(Clone)]
enum Guide {
    /// Its own `.gitignore`, and those above it.
    Present(Arc<Rules>),
    /// A checkpoint's listing of it, if there is one, and that checkpoint's rules.
    Recorded(Option<Hash>, Arc<Rules>),
    /// Nothing is: it is git's own, or stands where a checkpoint has a file.
    Everything(Option<Hash>),
}

struct Listing {
    mode: u32,
    entries: Vec<Entry>,
    stamps: Vec<u8>,
}

/// What stands in a listing for a directory or a file that could not be read: nothing, if it is gone.
type Missing = Option<Reason>;

#[derive(Default)]
struct Queue {
    waiting: Vec<(PathBuf, Guide)>,
    running: usize,
    done: HashMap<PathBuf, Result<Listing, Missing>>,
    failure: Option<Error>,
}

struct Scan<'a> {
    contents: &'a Contents<'a>,
    extent: Extent<'a>,
    cache: Cache<'a>,
    tracked: Tracked,
    /// The directories that the checkpoint whose exclusions count has left out as ignored.
    ignored: &'a [Identity],
    /// What that checkpoint would have hidden. A restore must not take a secret that came later for a stray file.
    hidden_then: Option<Mutex<Finder>>,
}

impl Scan<'_> {
    fn run(&self, guide: Guide) -> Result<Snapshot> {
        let queue = Mutex::new(Queue { waiting: vec![(PathBuf::new(), guide)], ..Queue::default() });
        let (threads, changed) =
            (std::thread::available_parallelism().map_or(1, usize::from), Condvar::new());
        std::thread::scope(|scope| {
            // Where no thread can be had, this one does it all.
            for _ in 1..threads.min(MAX_THREADS) {
                let _ = std::thread::Builder::new().spawn_scoped(scope, || self.work(&queue, &changed));
            }
            self.work(&queue, &changed);
        });
        let Queue { mut done, failure, .. } = queue.into_inner().unwrap_or_else(PoisonError::into_inner);
        failure.map_or(Ok(()), Err)?;
        let (directories, left_out, stamps, unsteady) = Default::default();
        let mut snapshot = Snapshot {
            mode: 0,
            tree: [0; 32].into(),
            directories,
            left_out,
            files: 0,
            bytes: 0,
            stamps,
            unsteady,
        };
        let mut stamps = Vec::new();
        let Some(Node::Directory { mode, tree }) =
            self.seal(PathBuf::new(), &mut done, &mut snapshot, &mut stamps)?
        else {
            let root = self.contents.workspace.access.root.display();
            return Err(Error::io(format!("read {root}"), rustix::io::Errno::ACCESS));
        };
        let stamps = Cache::encode(stamps.iter().map(|(path, files)| (path.as_path(), &files[..])));
        Ok(Snapshot { mode, tree, stamps, ..snapshot })
    }

    fn work(&self, queue: &Mutex<Queue>, changed: &Condvar) {
        let mut state = lock(queue);
        while state.failure.is_none() && (state.running > 0 || !state.waiting.is_empty()) {
            let Some((path, guide)) = state.waiting.pop() else {
                state = changed.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            state.running += 1;
            drop(state);
            let found = |inner, guide| {
                lock(queue).waiting.push((inner, guide));
                changed.notify_one();
            };
            let listed = match self.list(&path, guide, found) {
                Ok(listing) => Ok(Ok(listing)),
                Err(failure) => self.classify(&path, failure).map(Err),
            };
            state = lock(queue);
            state.running -= 1;
            match listed {
                Ok(listed) => _ = state.done.insert(path, listed),
                Err(error) => state.failure = Some(error),
            }
        }
        changed.notify_all();
    }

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

    fn list(
        &self,
        path: &Path,
        mut guide: Guide,
        found: impl Fn(PathBuf, Guide),
    ) -> Result<Listing, Failure> {
        let Contents { workspace, objects, .. } = self.contents;
        let (directory, status) = workspace.directory(path, READ | SEARCH)?;
        let mut names = Workspace::names(&directory)?;
        if let Extent::Repository(accepts) = self.extent {
            names.retain(|name| accepts(&path.join(name)));
        }
        let recorded = match &guide {
            Guide::Recorded(Some(tree), _) | Guide::Everything(Some(tree)) => objects.tree(tree)?,
            _ => Vec::new(),
        };
        // A nested repository goes by its own rules alone.
        match &mut guide {
            _ if path.parent().is_none() => {}
            Guide::Present(rules) if names.iter().any(|name| is_repository(name)) => *rules = Rules::none(),
            Guide::Recorded(_, rules) if tree::find(&recorded, ".git".as_ref()).is_some() => {
                *rules = Rules::none()
            }
            _ => {}
        }
        match (&mut guide, tree::find(&recorded, ".gitignore".as_ref())) {
            (Guide::Present(rules), _) if names.iter().any(|name| name == ".gitignore") => {
                let text = workspace.read(&path.join(".gitignore"), MAX_FILE_BYTES).unwrap_or_default();
                *rules = rules.clone().with(path, text);
            }
            (Guide::Recorded(_, rules), Some(Node::File { size: ..=MAX_FILE_BYTES, content, .. })) => {
                *rules = rules.clone().with(path, objects.read(content)?);
            }
            _ => {}
        }
        let (mut known, mut stamps) = (self.cache.directory(path), Vec::new());
        let mut entries = Vec::with_capacity(names.len());
        for name in names {
            let (then, mut stamp) = (tree::find(&recorded, &name), None);
            let mut look = || {
                let status = rustix::fs::statat(&directory, &name, AtFlags::SYMLINK_NOFOLLOW)?;
                stamp = Some(Stamp::of(&status));
                workspace.reading.admit(&status, 0)?;
                if self.hides(path, &name, kind(&status) == FileType::Directory, then.is_none()) {
                    return Ok(Node::LeftOut(Reason::Hidden));
                }
                Ok(match (kind(&status), then) {
                    (_, Some(Node::LeftOut(reason))) if *reason != Reason::Special => Node::LeftOut(*reason),
                    (FileType::RegularFile, _) => {
                        let place = (&directory, path, name.as_os_str());
                        let (node, read) = self.contents.of_file(place, &status, &mut known, &mut stamps)?;
                        stamp = Some(read);
                        self.contents.as_recorded(node, then)
                    }
                    (FileType::Directory, _) => {
                        let inner = path.join(&name);
                        // A sandbox that we run in mounts parts of `.git` onto themselves.
                        let is_in_git = || {
                            matches!(self.extent, Extent::Repository(_)) || inner.iter().any(is_repository)
                        };
                        if is_mount_point(&directory, &name) && !is_in_git() {
                            return Ok(Node::LeftOut(Reason::Mounted));
                        }
                        let is_new = then.is_none() && matches!(guide, Guide::Recorded(..));
                        if is_new && was_ignored(self.ignored, &directory, &inner) {
                            return Ok(Node::LeftOut(Reason::Ignored));
                        }
                        self.guide_for(&inner, &guide, then).map_or_else(Node::LeftOut, |guide| {
                            found(inner, guide);
                            Node::Directory { mode: 0, tree: [0; 32].into() }
                        })
                    }
                    (FileType::Symlink, _) => Node::Link { target: Workspace::link(&directory, &name)? },
                    (FileType::Fifo, _) => Node::Pipe { mode: status.st_mode & FILE_BITS },
                    _ => Node::LeftOut(Reason::Special),
                })
            };
            let node = match look() {
                Ok(node) => Some(node),
                Err(failure) => self.classify(&path.join(&name), failure)?.map(Node::LeftOut),
            };
            entries.extend(node.map(|node| Entry { name, node, stamp }));
        }
        self.contents.progress.count(entries.len() as u64, 0);
        Ok(Listing { mode: status.st_mode & DIRECTORY_BITS, entries, stamps })
    }

    /// `is_new`: the checkpoint that the scan goes by has nothing there.
    fn hides(&self, directory: &Path, name: &OsStr, is_directory: bool, is_new: bool) -> bool {
        let Workspace { access, reading, .. } = self.contents.workspace;
        let by_record =
            |finder| lock::<Finder>(finder).hides(&access.root.join(directory).join(name), is_directory);
        (!access.hide.hide.is_empty() && reading.hides(&directory.join(name), is_directory))
            || (is_new && self.hidden_then.as_ref().is_some_and(by_record))
    }

    /// For a directory in one that has the `outer` guide. `then` is what a checkpoint has there.
    fn guide_for(&self, path: &Path, outer: &Guide, then: Option<&Node>) -> Result<Guide, Reason> {
        if path.as_os_str().len() > MAX_PATH_BYTES || path.iter().count() >= MAX_DEPTH {
            return Err(Reason::TooDeep);
        }
        let tree = then.filter(|it| it.is_directory()).and_then(Node::object).copied();
        let is_tracked = || self.tracked.contains(&self.contents.workspace.access, path);
        match outer {
            _ if path.file_name().is_some_and(is_repository) => Ok(Guide::Everything(tree)),
            Guide::Present(rules) if rules.ignore_directory(path) && !is_tracked() => Err(Reason::Ignored),
            Guide::Present(_) => Ok(outer.clone()),
            Guide::Recorded(_, rules) if then.is_none() && rules.ignore_directory(path) => {
                Err(Reason::Ignored)
            }
            Guide::Recorded(_, rules) if then.is_none() || tree.is_some() => {
                Ok(Guide::Recorded(tree, rules.clone()))
            }
            _ => Ok(Guide::Everything(tree)),
        }
    }

    /// Hashes a directory's listing, after those of the directories in it.
    fn seal(
        &self,
        path: PathBuf,
        done: &mut HashMap<PathBuf, Result<Listing, Missing>>,
        snapshot: &mut Snapshot,
        all_stamps: &mut Vec<(PathBuf, Vec<u8>)>,
    ) -> Result<Option<Node>> {
        let Listing { mode, mut entries, stamps } = match done.remove(&path).unwrap_or(Err(None)) {
            Ok(listing) => listing,
            Err(missing) => return Ok(missing.map(Node::LeftOut)),
        };
        let mut gone = Vec::new();
        for (at, Entry { name, node, .. }) in entries.iter_mut().enumerate() {
            if node.is_directory() {
                match self.seal(path.join(&*name), done, snapshot, all_stamps)? {
                    Some(sealed) => *node = sealed,
                    None => gone.push(at),
                }
            }
            match node {
                Node::LeftOut(reason) => snapshot.left_out.push((path.join(name), *reason)),
                Node::File { size, .. } => {
                    (snapshot.files, snapshot.bytes) = (snapshot.files + 1, snapshot.bytes + *size)
                }
                Node::Link { .. } | Node::Pipe { .. } => snapshot.files += 1,
                Node::Directory { .. } => {}
            }
        }
        gone.into_iter().rev().for_each(|at| _ = entries.remove(at));
        let tree = self.contents.keep(&tree::encode(&entries))?;
        all_stamps.push((path.clone(), stamps));
        snapshot.directories.insert(path, entries);
        Ok(Some(Node::Directory { mode, tree }))
    }
}
