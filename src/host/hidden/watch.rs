//! Keeps what `--hide` matches covered while a sandbox runs.
//!
//! When the host renames a new file over a hidden one, the kernel detaches the mount that covered it. So every
//! directory that could hold a match is watched with inotify, and each new name is judged at once. Until the
//! next cover is there, the guest refuses the name.
//!
//! A directory is watched before it is listed, and every request to the sandbox waits until the watch has caught up.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::io::{self, PipeReader, PipeWriter};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::git::Substitutes;
use super::{Cause, Finder, Hidden, may_exist, memory};
use crate::error::{Error, Result};
use crate::host::git::{IndexFilter, Reach};
use crate::policy::hide::{copies, originals};
use crate::sync::{lock, on_thread};

/// A mount that a back end adds to a running sandbox.
#[derive(Debug)]
pub(crate) enum Cover {
    /// Something that nobody may open, over whatever is there.
    Hide(PathBuf),
    /// The directory can be neither renamed nor removed.
    Pin(PathBuf),
    /// A read-only file with other contents, in the place of an earlier substitute.
    Substitute { path: PathBuf, contents: Vec<u8>, modified: SystemTime },
}

impl Cover {
    pub fn path(&self) -> &Path {
        let (Self::Hide(path) | Self::Pin(path) | Self::Substitute { path, .. }) = self;
        path
    }

    /// The same at another path.
    pub fn at(&self, path: PathBuf) -> Self {
        match self {
            Self::Hide(_) => Self::Hide(path),
            Self::Pin(_) => Self::Pin(path),
            Self::Substitute { contents, modified, .. } => {
                Self::Substitute { path, contents: contents.clone(), modified: *modified }
            }
        }
    }
}

/// Passes over a path that is gone, and one that is hidden already.
pub(crate) type Coverer = Box<dyn FnMut(Vec<Cover>) -> Result<()> + Send>;

pub(crate) enum News<'a> {
    /// Hidden paths, and those that their editors' copies would have. None need exist, and each may come again.
    Names(&'a [PathBuf]),
    /// It was not there at the start.
    Appeared(&'a Path),
    Unsearchable(&'a Path),
    OnceIgnored(&'a Path),
    /// The host replaced it, and some process, here or there, read it before it was covered again.
    Read(&'a Path),
    /// `is_skipped`: git in the sandbox takes it for unchanged.
    Tracked {
        path: &'a Path,
        is_skipped: bool,
    },
    /// A match may be uncovered, so the sandbox must end.
    Failed(&'a Error),
}

/// Its thread ends when it is dropped.
pub(crate) struct Watch {
    state: Arc<Mutex<State>>,
    /// As of the last catching up. Unlike `state`, it is never locked for long.
    found: Arc<Mutex<Hidden>>,
    _stop: PipeWriter,
}

struct State {
    finder: Finder,
    found: Arc<Mutex<Hidden>>,
    directories: Directories,
    /// Absent where the sandbox has a copy of the workspace, which is made without what is hidden.
    mounts: Option<(Coverer, Substitutes)>,
    pinned: BTreeSet<PathBuf>,
    announced: BTreeSet<PathBuf>,
    /// Those that were replaced, until the events from before their new covers have been read.
    exposed: BTreeSet<PathBuf>,
    /// The last hidden path that was renamed, with the number that its new name comes with.
    renamed: Option<(u32, PathBuf)>,
    report: Box<dyn Fn(News<'_>) + Send>,
    failure: Option<Error>,
}

/// The watched directories.
struct Directories {
    queue: Arc<OwnedFd>,
    /// Each with whether it is searched for matches. The others are git's.
    watched: HashMap<i32, (PathBuf, bool)>,
}

impl Directories {
    /// It is watched already, and holds a hidden file.
    fn watch_reads(&self, directory: &Path) {
        let how = WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW | WatchFlags::MASK_ADD;
        // Only a warning depends on it.
        let _ = inotify::add_watch(&*self.queue, directory, WatchFlags::ACCESS | how);
    }

    fn watch(&mut self, directory: &Path, is_searched: bool) -> Result<()> {
        let own =
            if is_searched { WatchFlags::MOVED_FROM | WatchFlags::ATTRIB } else { WatchFlags::CLOSE_WRITE };
        let how = WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW | WatchFlags::MASK_ADD;
        match inotify::add_watch(&*self.queue, directory, WatchFlags::CREATE | WatchFlags::MOVED_TO | own | how) {
            Ok(number) => {
                let was_searched = self.watched.get(&number).is_some_and(|it| it.1);
                self.watched.insert(number, (directory.into(), is_searched || was_searched));
                Ok(())
            }
            // Listing it fails too.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS | Errno::NAMETOOLONG) => Ok(()),
            Err(errno) => Err(Error::io(format!("watch {} for --hide", directory.display()), errno).advise(
                "raise the sysctl fs.inotify.max_user_watches, or start the globs with a directory, as in ./.env",
            )),
        }
    }
}

impl Watch {
    /// Returns once all that is there is covered. Its thread first calls `prioritise`.
    pub fn start(
        hidden: Hidden,
        mounts: Option<(Coverer, Reach)>,
        prioritise: fn(),
        report: impl Fn(News<'_>) + Send + 'static,
    ) -> Result<Self> {
        let queue =
            Arc::new(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(|errno| {
                Error::io("watch the files for --hide", errno)
                    .advise("raise the sysctl fs.inotify.max_user_instances")
            })?);
        let found = Arc::new(Mutex::new(hidden.clone()));
        let mut state = State {
            found: found.clone(),
            finder: Finder::new(hidden),
            directories: Directories { queue: queue.clone(), watched: HashMap::new() },
            mounts: mounts.map(|(coverer, reach)| (coverer, Substitutes::new(reach))),
            pinned: BTreeSet::new(),
            announced: BTreeSet::new(),
            exposed: BTreeSet::new(),
            renamed: None,
            report: Box::new(report),
            failure: None,
        };
        state.search_all()?;
        state.finder.hide_unsearched();
        for (path, cause) in &state.finder.hidden.paths {
            state.announced.insert(path.clone());
            match cause {
                Cause::Unsearchable => (state.report)(News::Unsearchable(path)),
                Cause::OnceIgnored => (state.report)(News::OnceIgnored(path)),
                _ => {}
            }
        }
        state.cover(true)?;
        state.publish();

        let state = Arc::new(Mutex::new(state));
        let spawn = |(stopped, stop), state: Arc<Mutex<State>>| {
            let thread = std::thread::Builder::new().name("hide".into());
            thread
                .spawn(move || {
                    prioritise();
                    follow(&state, &queue, &stopped)
                })
                .map(|_| stop)
        };
        let stop = io::pipe().and_then(|pipe| spawn(pipe, state.clone()));
        Ok(Self {
            state,
            found,
            _stop: stop.map_err(|error| Error::io("watch the files for --hide", error))?,
        })
    }

    /// Returns once all that the host did before the call has been dealt with. That can take a search of the whole
    /// tree, so only the look at whether there is anything to do is made on the caller's thread.
    pub async fn catch_up(&self) -> Result<()> {
        if self.state.try_lock().is_ok_and(|it| it.is_up_to_date()) {
            return Ok(());
        }
        let state = self.state.clone();
        on_thread(move || lock(&state).catch_up()).await
    }

    pub fn found(&self) -> Hidden {
        lock(&self.found).clone()
    }

    /// For the git broker, so that the host's index never gets the marks that the sandbox's has.
    pub fn index_filter(&self) -> IndexFilter {
        let state = self.state.clone();
        IndexFilter::new(move |index, open_new, install| {
            let mut state = lock(&state);
            if let Some((_, substitutes)) = &state.mounts {
                substitutes.unmark(index, open_new)?;
            }
            install()?;
            state.catch_up().map_err(io::Error::other)
        })
    }
}

fn follow(state: &Mutex<State>, queue: &OwnedFd, stopped: &PipeReader) {
    loop {
        let mut sources = [PollFd::new(queue, PollFlags::IN), PollFd::new(stopped, PollFlags::IN)];
        // After a failure, looking too often does no harm.
        let _ = rustix::event::poll(&mut sources, None);
        if !sources[1].revents().is_empty() || lock(state).catch_up().is_err() {
            return;
        }
    }
}

impl State {
    fn catch_up(&mut self) -> Result<()> {
        if self.failure.is_none() {
            self.failure = self.drain().err().inspect(|error| (self.report)(News::Failed(error)));
            self.publish();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn is_up_to_date(&self) -> bool {
        self.failure.is_none() && rustix::io::ioctl_fionread(&*self.directories.queue) == Ok(0)
    }

    fn publish(&self) {
        let mut found = lock(&self.found);
        // Paths are only ever added.
        if found.paths.len() != self.finder.hidden.paths.len() {
            found.clone_from(&self.finder.hidden);
        }
    }

    fn search_all(&mut self) -> Result<()> {
        self.pinned.clear();
        self.finder.search_all(&mut |it| self.directories.watch(it, true))
    }

    /// Reads as many events as are there now, so that a flood of them holds up no caller for ever.
    fn drain(&mut self) -> Result<()> {
        const EVENT_BYTES: u64 = 16;
        let failed = |errno: Errno| Error::io("watch the files for --hide", errno);
        let (queue, mut buffer) = (self.directories.queue.clone(), [MaybeUninit::uninit(); 4096]);
        let mut left = rustix::io::ioctl_fionread(&*queue).map_err(failed)?;
        let (mut reader, mut has_git_changed) = (inotify::Reader::new(&*queue, &mut buffer), false);
        while left > 0 || !reader.is_buffer_empty() {
            let event = match reader.next() {
                Err(Errno::AGAIN) => break,
                event => event.map_err(failed)?,
            };
            let name = OsStr::from_bytes(event.file_name().unwrap_or_default().to_bytes());
            left = left.saturating_sub(EVENT_BYTES + name.len() as u64);
            let is_read = event.events().contains(ReadFlags::ACCESS);
            let is_among = |names: &[&str]| !is_read && names.iter().any(|it| name == *it);
            has_git_changed |= is_among(&[".git", "info", "exclude", "index"]);
            if is_among(&[".gitignore", "exclude"]) {
                self.finder.ignored.values_mut().for_each(|it| it.refresh());
            }
            match (event.events(), self.directories.watched.get(&event.wd())) {
                (flags, _) if flags.contains(ReadFlags::QUEUE_OVERFLOW) => {
                    has_git_changed = true;
                    self.search_all()?
                }
                (flags, _) if flags.contains(ReadFlags::IGNORED) => {
                    _ = self.directories.watched.remove(&event.wd())
                }
                (_, Some((directory, _))) if is_read => self
                    .exposed
                    .take(&directory.join(name))
                    .iter()
                    .for_each(|it| (self.report)(News::Read(it))),
                (flags, Some((directory, true))) if !name.is_empty() => {
                    self.look_at(directory.join(name), flags, event.cookie())?
                }
                _ => {}
            }
            if reader.is_buffer_empty() {
                let has_gap = !self.finder.fresh.is_empty() && !self.exposed.is_empty();
                self.cover(std::mem::take(&mut has_git_changed))?;
                if has_gap {
                    left = rustix::io::ioctl_fionread(&*queue).map_err(failed)?;
                }
            }
        }
        self.exposed.clear();
        Ok(())
    }

    fn look_at(&mut self, path: PathBuf, flags: ReadFlags, cookie: u32) -> Result<()> {
        let (finder, is_directory) = (&mut self.finder, flags.contains(ReadFlags::ISDIR));
        if flags.contains(ReadFlags::MOVED_FROM) {
            if finder.hidden.paths.contains_key(&path) {
                self.renamed = Some((cookie, path));
            }
            return Ok(());
        }
        let unsearched = finder.unsearched.iter().position(|it| *it == path);
        match unsearched {
            Some(at) => _ = finder.unsearched.swap_remove(at),
            None if flags.contains(ReadFlags::ATTRIB) => return Ok(()),
            None => {}
        }
        // It may have been renamed before it was covered.
        let renamed = self.renamed.take_if(|it| it.0 == cookie && !finder.hidden.hide.holds_root(&path));
        let cause = (finder.cause(&path, is_directory).map(|it| it.1))
            .or(renamed.map(|(_, old)| Cause::SameAs(old)))
            .or_else(|| {
                let metadata =
                    path.symlink_metadata().ok().filter(|_| !finder.hidden.hide.holds_root(&path))?;
                finder.hard_link_to(&metadata).map(Cause::SameAs)
            });
        match cause {
            Some(cause) => {
                if self.mounts.is_some() && self.announced.contains(&path) {
                    self.exposed.insert(path.clone());
                }
                finder.add(path, cause)
            }
            None if is_directory => {
                self.pinned.retain(|it| !it.starts_with(&path));
                if finder.may_hold_match(&path) {
                    finder.search(path, &mut |it| self.directories.watch(it, true))?;
                }
            }
            None => {}
        }
        finder.require_room()
    }

    /// The fresh finds first, since they are open until then.
    fn cover(&mut self, mut has_git_changed: bool) -> Result<()> {
        while !self.finder.fresh.is_empty() {
            let mut fresh = std::mem::take(&mut self.finder.fresh);
            fresh.retain(|it| may_exist(it));
            self.hide(&fresh)?;
            for path in &fresh {
                path.parent().iter().for_each(|it| self.directories.watch_reads(it));
                if let Some(Cause::Glob { only_if_ignored: true, .. }) = self.finder.hidden.paths.get(path) {
                    memory::remember(path)?;
                }
            }
            has_git_changed = true;
            let is_copy = |path: &Path| originals(path).any(|it| self.finder.hidden.paths.contains_key(&it));
            for path in fresh.iter().filter(|it| !is_copy(it) && self.announced.insert((*it).clone())) {
                (self.report)(News::Appeared(path));
            }
            self.finder.search_hard_links();
        }
        let Some((coverer, substitutes)) = self.mounts.as_mut().filter(|_| has_git_changed) else {
            return Ok(());
        };
        let covers = substitutes.renew(
            &self.finder.hidden,
            &mut |it| self.directories.watch(it, false),
            &self.report,
        )?;
        if covers.is_empty() { Ok(()) } else { coverer(covers) }
    }

    fn hide(&mut self, paths: &[PathBuf]) -> Result<()> {
        let Some((coverer, _)) = self.mounts.as_mut().filter(|_| !paths.is_empty()) else { return Ok(()) };
        let Hidden { hide, tops, .. } = &self.finder.hidden;
        let files = paths.iter().filter(|it| !it.is_dir());
        let unopened = files.flat_map(|it| copies(it)).filter(|it| !hide.holds_root(it));
        (self.report)(News::Names(&Vec::from_iter(paths.iter().cloned().chain(unopened))));
        let above =
            |path| Path::ancestors(path).skip(1).take_while(|it| !tops.iter().any(|top| top.starts_with(it)));
        let pins = paths.iter().flat_map(|it| above(it.as_path())).filter(|it| self.pinned.insert(it.into()));
        coverer(paths.iter().cloned().map(Cover::Hide).chain(pins.map(|it| Cover::Pin(it.into()))).collect())
    }
}
