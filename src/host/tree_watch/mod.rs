//! Tells which paths of a tree may have changed, so that a scan can pass over all others.
//!
//! A directory's watch is not enough for its files: it hears nothing of a write through another hard link, which
//! anyone can make later, and nothing of a write through a mapping. So each file has a watch of its own, set
//! while nobody has it open for writing, and whoever opens it next ends that. A scan adds the watches from the
//! top down, each before it looks, and must look every time at whatever got none.

mod allowance;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::ops::Bound;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rustix::fs::Stat;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::sys;
use crate::sync::lock;
use allowance::Allowance;

/// Those that change only through this kernel, and only through themselves: ext4, XFS, Btrfs, F2FS, bcachefs
/// and tmpfs. A network, a FUSE server or an overlay's layer changes the others unheard.
const LOCAL_FILE_SYSTEMS: [u32; 6] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0xca45_1a4e, 0x0102_1994];

const DIRECTORY_EVENTS: WatchFlags = (WatchFlags::CREATE.union(WatchFlags::DELETE).union(WatchFlags::MOVE))
    .union(WatchFlags::ATTRIB.union(WatchFlags::DELETE_SELF).union(WatchFlags::MOVE_SELF));
/// `truncate` modifies a file without opening it.
const FILE_EVENTS: WatchFlags = (WatchFlags::OPEN.union(WatchFlags::MODIFY).union(WatchFlags::ATTRIB))
    .union(WatchFlags::MOVE_SELF.union(WatchFlags::ONESHOT));
/// Of an event, without its name.
const EVENT_BYTES: u64 = 16;

/// Paths are relative to the top of the tree.
pub(crate) struct TreeWatch(Mutex<State>);

struct State {
    queue: Arc<OwnedFd>,
    paths: HashMap<i32, Arc<Path>>,
    numbers: BTreeMap<Arc<Path>, i32>,
    /// Absent once the kernel has refused a watch.
    allowance: Option<Allowance>,
    /// Whether each device has one of the [`LOCAL_FILE_SYSTEMS`].
    is_local: HashMap<u64, bool>,
    /// The users of whose files the kernel will not tell us who writes them.
    strangers: HashSet<u32>,
}

/// What may have changed, with all that is below it.
#[derive(Default)]
pub(crate) struct Changes(HashMap<PathBuf, HashSet<OsString>>);

impl Changes {
    pub fn add(&mut self, path: &Path) {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return };
        self.0.entry(parent.into()).or_default().insert(name.into());
        parent.ancestors().skip(1).for_each(|outer| _ = self.0.entry(outer.into()).or_default());
    }

    pub fn include(&self, directory: &Path, name: &OsStr) -> bool {
        self.0.get(directory).is_some_and(|names| names.contains(name))
    }

    pub fn reach_into(&self, directory: &Path) -> bool {
        self.0.contains_key(directory)
    }
}

fn is_local(handle: BorrowedFd<'_>) -> bool {
    rustix::fs::fstatfs(handle).is_ok_and(|it| LOCAL_FILE_SYSTEMS.contains(&(it.f_type as u32)))
}

impl TreeWatch {
    /// `None` where the file system of the `top` cannot be watched, or the user has no watches to spare.
    pub fn new(top: impl AsFd) -> Option<Self> {
        is_local(top.as_fd()).then_some(())?;
        let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
        let allowance = Some(Allowance::new(queue.as_raw_fd())?);
        let (paths, numbers, is_local, strangers) = Default::default();
        Some(Self(Mutex::new(State { queue: queue.into(), paths, numbers, allowance, is_local, strangers })))
    }

    /// Returns whether every later change to its names will be reported.
    pub fn add_directory(&self, path: &Path, handle: impl AsFd, status: &Stat) -> bool {
        let mut state = lock(&self.0);
        state.numbers.contains_key(path) || state.add(path, handle.as_fd(), status, DIRECTORY_EVENTS)
    }

    /// Whether it is worth opening a file for [`Self::add_file`].
    pub fn wants_file(&self, status: &Stat) -> bool {
        let mut state = lock(&self.0);
        // To open it by one name would end the watch that it has by another.
        status.st_nlink == 1 && !state.strangers.contains(&status.st_uid) && state.has_room()
    }

    /// It was opened for reading. Returns whether every later change to it will be reported.
    pub fn add_file(&self, path: &Path, file: impl AsFd, status: &Stat) -> bool {
        if !(self.wants_file(status) && lock(&self.0).add(path, file.as_fd(), status, FILE_EVENTS)) {
            return false;
        }
        // Only now, so that a writer is either found here or heard of.
        let has_writer = sys::has_writer(&file);
        if matches!(has_writer, Ok(false)) {
            return true;
        }
        let mut state = lock(&self.0);
        state.strangers.extend(has_writer.is_err().then_some(status.st_uid));
        state.remove(path);
        false
    }

    /// Ends the watches at and below a path.
    pub fn remove(&self, path: &Path) {
        lock(&self.0).remove(path);
    }

    /// Since the last call. What is among them is no longer watched. `None` if anything may have changed, after
    /// which the watch is of no use.
    pub fn changes(&self) -> Option<Changes> {
        let (mut state, mut changes) = (lock(&self.0), Changes::default());
        let (queue, mut buffer) = (state.queue.clone(), [MaybeUninit::uninit(); 16 << 10]);
        // No more than are there now, so that a flood holds nobody up.
        let mut left = rustix::io::ioctl_fionread(&*queue).ok()?;
        let mut reader = inotify::Reader::new(&*queue, &mut buffer);
        while left > 0 || !reader.is_buffer_empty() {
            let event = match reader.next() {
                Err(Errno::AGAIN) => break,
                event => event.ok().filter(|it| !it.events().contains(ReadFlags::QUEUE_OVERFLOW))?,
            };
            let name = OsStr::from_bytes(event.file_name().unwrap_or_default().to_bytes());
            left = left.saturating_sub(EVENT_BYTES + name.len() as u64);
            let Some(watched) = state.paths.get(&event.wd()) else { continue };
            let path = if name.is_empty() { watched.to_path_buf() } else { watched.join(name) };
            // The top itself has moved, or has another mode.
            path.parent()?;
            state.remove(&path);
            changes.add(&path);
        }
        state.allowance.is_some().then_some(changes)
    }
}

impl State {
    fn has_room(&mut self) -> bool {
        self.allowance.as_mut().is_some_and(|it| it.has_more_than(self.paths.len()))
    }

    fn add(&mut self, path: &Path, handle: BorrowedFd<'_>, status: &Stat, events: WatchFlags) -> bool {
        self.remove(path);
        if !(path.parent().is_none_or(|it| self.numbers.contains_key(it))
            && *self.is_local.entry(status.st_dev).or_insert_with(|| is_local(handle))
            && self.has_room())
        {
            return false;
        }
        // By its handle, since a sandbox can change where the path leads. No inode is watched for two paths.
        let link = format!("/proc/self/fd/{}", handle.as_raw_fd());
        match inotify::add_watch(&*self.queue, link, events | WatchFlags::MASK_CREATE) {
            Ok(number) => {
                let path = Arc::<Path>::from(path);
                self.paths.insert(number, path.clone());
                self.numbers.insert(path, number);
                true
            }
            // Processes that we cannot see have the rest, and may need more.
            Err(Errno::NOSPC | Errno::NOMEM) => {
                self.allowance = None;
                self.remove(Path::new(""));
                false
            }
            Err(_) => false,
        }
    }

    fn remove(&mut self, top: &Path) {
        let from_top = self.numbers.range::<Path, _>((Bound::Included(top), Bound::Unbounded));
        let numbers: Vec<i32> = from_top.take_while(|it| it.0.starts_with(top)).map(|it| *it.1).collect();
        for number in numbers {
            // It fails for one that has ended by itself.
            let _ = inotify::remove_watch(&*self.queue, number);
            self.paths.remove(&number).and_then(|path| self.numbers.remove(&path));
        }
    }
}
