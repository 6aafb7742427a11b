//! Tells which paths of a tree may have changed, so that a scan can pass over all others.
//!
//! A directory's mark is not enough for its files: it hears nothing of a write through another hard link, which
//! anyone can make later and anywhere. So each file has a mark of its own. A write through a mapping raises no
//! event at all, so a file counts as changed from each opening until it is seen to have no writer.
//!
//! A scan adds paths from the top down, each before it looks there, and must look every time at those that were
//! refused. All who watch one tree in this process share the marks.
//!
//! Everything is scanned where fanotify is refused, as in a Docker container by default, and in a Btrfs subvolume
//! before Linux 6.8. A user has about 9,000 marks for each GiB of memory (`fs.fanotify.max_user_marks`), and the files
//! that get none are looked at by every scan. Only root may mark a whole file system or a mount instead.

mod changes;
mod fanotify;
mod follower;
mod state;

use std::ffi::{CStr, CString, OsStr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rustix::event::EventfdFlags;
use rustix::fs::{AtFlags, Stat, StatxFlags};

use super::sys;
use crate::sync::lock;
pub(crate) use changes::Changes;
use fanotify::{DIRECTORY_EVENTS, FILE_EVENTS, Group};
use state::{Handle, State, Unread};

/// A smaller tree is scanned in a few milliseconds, and so is not worth a thread and one of the user's groups.
pub(crate) const MIN_FILES: u64 = 1000;

/// Those that change only through this kernel, and only through themselves: ext4, XFS, Btrfs, F2FS and tmpfs.
/// A network, a FUSE server or an overlay's layer changes the others unheard.
const LOCAL_FILE_SYSTEMS: [u32; 5] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x0102_1994];

static WATCHED: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());
static NEXT_READER: AtomicU64 = AtomicU64::new(0);

/// One reader's part in the watch of a tree. Paths are relative to the top of that.
pub(crate) struct TreeWatch {
    shared: Arc<Shared>,
    number: u64,
    /// As they were at its last scan. No mark hears of them.
    mounts: Option<Vec<Vec<u8>>>,
}

struct Shared {
    /// While it is open, no other directory can get its [`Place`].
    top: OwnedFd,
    place: Place,
    user: u32,
    group: Group,
    /// For the thread.
    wake: OwnedFd,
    state: Mutex<State>,
    /// Keeps the user's other processes from watching the tree too. Each would take the other's checks for use.
    _claim: UnixListener,
}

#[derive(Clone, Copy, PartialEq)]
struct Place {
    device: u64,
    inode: u64,
    mount: u64,
}

impl Place {
    fn of(directory: BorrowedFd<'_>) -> Option<Self> {
        let status = rustix::fs::fstat(directory).ok()?;
        let mount =
            rustix::fs::statx(directory, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID).ok()?.stx_mnt_id;
        Some(Self { device: status.st_dev, inode: status.st_ino, mount })
    }
}

/// The kernel's lines about the mounts in a tree.
fn mounts_in(root: &Path) -> Option<Vec<Vec<u8>>> {
    let escape = |byte: &u8| match byte {
        b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
        _ => vec![*byte],
    };
    let root: Vec<u8> = root.as_os_str().as_bytes().iter().flat_map(escape).collect();
    let is_inside =
        |line: &&[u8]| line.split(|it| *it == b' ').nth(4).is_some_and(|it| it.starts_with(&root));
    let table = std::fs::read("/proc/self/mountinfo").ok()?;
    Some(table.split(|it| *it == b'\n').filter(is_inside).map(<[u8]>::to_vec).collect())
}

impl Shared {
    fn start(top: BorrowedFd<'_>, place: Place, first_reader: u64) -> Option<Arc<Self>> {
        rustix::fs::fstatfs(top).ok().filter(|it| LOCAL_FILE_SYSTEMS.contains(&(it.f_type as u32)))?;
        let user = rustix::process::geteuid().as_raw();
        let name = format!("tideyard-watch-{user}-{}-{}", place.device, place.inode);
        let claim = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()?;
        let this = Arc::new(Self {
            top: top.try_clone_to_owned().ok()?,
            place,
            user,
            group: Group::new().ok()?,
            wake: rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?,
            state: Mutex::new(State { unread: [(first_reader, None)].into(), ..State::default() }),
            _claim: claim,
        });
        let shared = this.clone();
        std::thread::Builder::new()
            .name("tree-watch".into())
            .spawn(move || follower::follow(&shared))
            .ok()?;
        Some(this)
    }

    fn admit(&self, reader: u64) -> bool {
        let mut state = lock(&self.state);
        !state.has_ended() && state.unread.insert(reader, None).is_none()
    }

    fn wake(&self) {
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    /// Returns whether what has that `name` now is watched for the `path`.
    fn add(&self, path: &Path, directory: BorrowedFd<'_>, name: &CStr, events: u64) -> bool {
        let mut state = lock(&self.state);
        let has_room = !state.is_full && state.paths.len() < self.group.max_marks;
        let known = state.handles.get(path).cloned();
        if known.is_none() && !(has_room && path.parent().is_none_or(|it| state.handles.contains_key(it))) {
            return false;
        }
        let handle = match sys::file_handle(directory, name) {
            Ok((handle, mount)) if mount == self.place.mount => Handle::from(handle),
            // A mount that comes during this scan and goes before the next would be in neither one's table.
            _ => return false,
        };
        match known {
            Some(known) if known == handle => return true,
            Some(_) => state.forget(path),
            None => {}
        }
        // No inode is watched for two paths.
        if state.paths.contains_key(&handle) {
            return false;
        }
        if let Err(error) = self.group.mark(directory, name, events) {
            state.is_full |= matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::ENOMEM));
            if error.raw_os_error() == Some(libc::ENOSPC) && !std::mem::replace(&mut state.has_warned, true) {
                crate::operator::warn(format!(
                    "only {} of a workspace's files and directories can be watched, so the rest are scanned each \
                     time; to make that fast, raise the sysctl fs.fanotify.max_user_marks",
                    state.paths.len()
                ));
            }
            return false;
        }
        let path = Arc::<Path>::from(path);
        state.paths.insert(handle.clone(), path.clone());
        state.handles.insert(path, handle.clone());
        if events == FILE_EVENTS {
            if state.unchecked.is_empty() {
                self.wake();
            }
            // It may have been mapped long ago.
            state.note_opened(handle);
        }
        true
    }
}

impl TreeWatch {
    /// To be called before each scan of the tree at `root`, whose directory is `top`. Returns what may have changed
    /// since the last call, or `None` if anything may. It starts a watch where one is possible and worth it.
    pub fn catch_up(
        watch: &mut Option<Self>,
        (root, top): (&Path, BorrowedFd<'_>),
        is_large: impl FnOnce() -> bool,
    ) -> Option<Changes> {
        let place = Place::of(top);
        watch.take_if(|it| place != Some(it.shared.place));
        if watch.is_none() && is_large() {
            *watch = Self::join(top, place?);
        }
        watch.as_mut()?.changes(root)
    }

    fn join(top: BorrowedFd<'_>, place: Place) -> Option<Self> {
        let (mut watched, number) = (lock(&WATCHED), NEXT_READER.fetch_add(1, Ordering::Relaxed));
        watched.retain(|it| it.strong_count() > 0);
        let running =
            watched.iter().filter_map(Weak::upgrade).find(|it| it.place == place && it.admit(number));
        let shared = running
            .or_else(|| Shared::start(top, place, number).inspect(|it| watched.push(Arc::downgrade(it))))?;
        Some(Self { shared, number, mounts: None })
    }

    fn changes(&mut self, root: &Path) -> Option<Changes> {
        let mounts = std::mem::replace(&mut self.mounts, mounts_in(root));
        let (mut guard, mut changes) = (lock(&self.shared.state), Changes::default());
        let state = &mut *guard;
        state.catch_up(&self.shared.group);
        let unread = state.unread.insert(self.number, Some(Unread::default())).flatten();
        state.is_full = false;
        state.opened.shrink_to_fit();
        // Each gets another chance to be found without a writer.
        for file in std::mem::take(&mut state.checks).into_keys().filter(|it| state.opened.contains(it)) {
            state.unchecked.entry(file).or_insert_with(std::time::Instant::now);
        }
        if !state.unchecked.is_empty() {
            self.shared.wake();
        }
        let unread = unread.filter(|_| mounts.is_some() && mounts == self.mounts)?;
        let opened: Vec<Arc<Path>> =
            state.opened.iter().filter_map(|it| state.paths.get(it).cloned()).collect();
        drop(guard);
        unread.changed.iter().for_each(|path| changes.add(path));
        unread.touched.iter().for_each(|path| changes.add_touched(path));
        opened.iter().for_each(|path| changes.add_opened(path));
        Some(changes)
    }

    /// Returns whether it still has this `status`, and every later change to that or to its names will be reported.
    pub fn add_directory(&self, path: &Path, directory: impl AsFd, status: &Stat) -> bool {
        let rights = |it: &Stat| (it.st_mode, it.st_uid, it.st_gid);
        status.st_dev == self.shared.place.device
            && self.shared.add(path, directory.as_fd(), c".", DIRECTORY_EVENTS)
            && rustix::fs::fstat(&directory).is_ok_and(|now| rights(&now) == rights(status))
    }

    /// For a regular file in a `directory`, which is at `parent`. Returns whether it still has this `status`, and
    /// every later change to it will be reported.
    pub fn add_file(&self, (directory, parent, name): (&OwnedFd, &Path, &OsStr), status: &Stat) -> bool {
        let Shared { place, user, .. } = &*self.shared;
        let stamp = |it: &Stat| (it.st_ino, it.st_mode, it.st_uid, it.st_size, it.st_ctime, it.st_ctime_nsec);
        let add = |text: CString| self.shared.add(&parent.join(name), directory.as_fd(), &text, FILE_EVENTS);
        // The kernel tells only root and a file's owner whether it has a writer.
        (*user == 0 || *user == status.st_uid)
            && status.st_dev == place.device
            && CString::new(name.as_bytes()).is_ok_and(add)
            && rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)
                .is_ok_and(|now| stamp(&now) == stamp(status))
    }
}

impl Drop for TreeWatch {
    fn drop(&mut self) {
        lock(&self.shared.state).unread.remove(&self.number);
        self.shared.wake();
    }
}
