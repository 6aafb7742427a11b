//! Undoes what a sandbox plants for the host's git, editors and agents, where no mount can prevent it.
//!
//! A mount protects only a path that exists, and a nested repository can appear anywhere. So a thread waits
//! for changes, and moves what the host would run into the store. It cannot tell who wrote a file. So it
//! touches only what the sandbox can write, and only if that has changed while the sandbox had processes.
//!
//! Until then a plant is live. Of 1,000 plants of each of three kinds, half were undone within 1.4 ms, and the slowest
//! after 5.1 ms; `scripts/bench git` measures that.
//!
//! The watch starts at the sandbox's first write. It surveys each repository, subscribes by inotify to every path that
//! the survey read, and compares what would run with what was there while the sandbox was idle.

mod events;
mod journal;
mod judge;
mod patrol;
mod quarantine;
mod signing;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use rustix::event::{EventfdFlags, PollFd, PollFlags};

use super::broker::Writes;
use super::reach::{Identity, Reach};
use super::report::Reporter;
use super::user::UserConfig;
use crate::policy::paths::{self, Untrusted};
use crate::sync::lock;
use events::Events;
use journal::Journal;
use judge::Blame;
use patrol::Patrol;

/// How long a caller waits while repositories are looked for. The thread does the rest.
const SHORT_WALK: Duration = Duration::from_millis(5);
const LAST_WALK: Duration = Duration::from_secs(1);
const FIRST_WALK: Duration = Duration::from_secs(10);
/// How many of the directories that were there are listed in one go.
const NEAREST: usize = 64;
const ALL: usize = usize::MAX;
/// How often to look where inotify cannot be had.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long after the guest has let a call go on the kernel may make its file, on a busy machine.
const CALL_DELAY: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub(crate) struct Scope {
    /// The workspace, if there is one, and the writable roots.
    pub tops: Vec<PathBuf>,
    /// Those of them in which nested repositories are looked for.
    pub trees: Vec<PathBuf>,
    pub user: UserConfig,
    pub untrusted: Untrusted,
    pub reach: Reach,
    /// As they were before they were mounted.
    pub guards: BTreeMap<PathBuf, Identity>,
    /// The git directories in which only the broker writes.
    pub brokered: Vec<PathBuf>,
    /// The files from which editors and agents start programs.
    pub client_settings: Vec<PathBuf>,
    /// The writable roots in the workspace, in which such files are left alone.
    pub opened: Vec<PathBuf>,
    /// Otherwise what is planted for git is only reported.
    pub undoes_git: bool,
    /// The reflog of `HEAD`, if the user's config asks for signed commits.
    pub signed_log: Option<PathBuf>,
}

impl Scope {
    fn owner(&self) -> &Path {
        self.tops.first().map_or(Path::new("/"), PathBuf::as_path)
    }
}

#[derive(Clone)]
pub(crate) struct Watch(Arc<Shared>);

struct Shared {
    scope: Arc<Scope>,
    report: Reporter,
    /// Present where the guest tells of every write. Until the first, the watch costs nothing.
    writes: Option<Arc<Writes>>,
    /// How many requests have processes.
    busy: AtomicUsize,
    state: Mutex<State>,
    wake: OnceLock<OwnedFd>,
    is_finished: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct State {
    patrol: Option<Patrol>,
    /// When the sandbox got processes, until all that they may have done has been looked at.
    busy_since: Option<SystemTime>,
}

/// A request that has processes. If it is dropped without [`Self::release`], they may live on.
pub(crate) struct Busy(Watch);

impl Busy {
    pub fn release(self) {
        if self.0.0.busy.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.0.wake();
        }
    }
}

impl Watch {
    /// Reports at once what has appeared since a Tideyard was killed here.
    pub fn new(scope: Scope, writes: Option<Arc<Writes>>, report: Reporter) -> Self {
        let scope = Arc::new(scope);
        if let Some((since, known)) = Journal::take_abandoned(scope.owner()) {
            let blame = || Blame::Earlier { since };
            Patrol::new(&scope, &report, None, known).go(blame, LAST_WALK, ALL);
        }
        let (busy, state, wake, is_finished, thread) = Default::default();
        Self(Arc::new(Shared { scope, report, writes, busy, state, wake, is_finished, thread }))
    }

    /// Call this before a request is sent. What has changed while the sandbox was idle is the user's.
    pub fn enter(&self) -> io::Result<Busy> {
        if self.0.writes.is_none() {
            self.start()?;
        }
        let mut state = lock(&self.0.state);
        if self.0.busy.load(Ordering::SeqCst) == 0 {
            self.patrol(&mut state, SHORT_WALK, 0);
        }
        self.0.busy.fetch_add(1, Ordering::SeqCst);
        if state.busy_since.is_none() {
            state.busy_since = Some(SystemTime::now());
            state.patrol.iter().flat_map(|it| &it.judge.journal).for_each(|it| it.set_busy(true));
        }
        if state.patrol.as_ref().is_some_and(|it| it.events.has_gaps) {
            self.wake();
        }
        Ok(Busy(self.clone()))
    }

    /// Takes all that is there for the user's, so the sandbox must not have written yet.
    pub(super) fn start(&self) -> io::Result<()> {
        let mut state = lock(&self.0.state);
        if state.patrol.is_some() || self.0.is_finished.load(Ordering::SeqCst) {
            return Ok(());
        }
        let wake = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let queue = Events::open_queue();
        let sources = queue.iter().chain([&wake]).map(OwnedFd::try_clone).collect::<io::Result<Vec<_>>>()?;
        let mut patrol = Patrol::new(&self.0.scope, &self.0.report, queue, Default::default());
        patrol.judge.journal = Journal::create(self.0.scope.owner()).ok();
        // Without the guest's word before each write in a repository, only this shows what the user had there.
        patrol.go(|| Blame::User, FIRST_WALK, if self.0.writes.is_some() { NEAREST } else { ALL });
        patrol.judge.journal.iter().for_each(|it| it.set_busy(state.busy_since.is_some()));
        let this = self.clone();
        let thread =
            std::thread::Builder::new().name("git-watch".into()).spawn(move || this.follow(&sources))?;
        let _ = self.0.wake.set(wake);
        (state.patrol, *lock(&self.0.thread)) = (Some(patrol), Some(thread));
        Ok(())
    }

    /// Surveys a directory in which the sandbox is about to write a repository's files.
    pub(super) fn look_at(&self, directory: &Path) {
        let is_watched = |site: &PathBuf| self.0.scope.trees.iter().any(|tree| site.starts_with(tree));
        let Some(site) = paths::real(directory).ok().filter(is_watched) else { return };
        let mut state = lock(&self.0.state);
        if state.patrol.as_mut().is_some_and(|patrol| patrol.add_unknown(&site)) {
            self.patrol(&mut state, LAST_WALK, 0);
        }
    }

    /// Whether a [`Self::check`] is sure to find nothing. This is cheap.
    pub fn is_current(&self) -> bool {
        let is_current = |it: &Patrol| !it.has_work() && !it.events.has_gaps && it.events.is_drained();
        self.0.state.try_lock().is_ok_and(|state| state.patrol.as_ref().is_none_or(is_current))
    }

    /// Returns when all that has been written so far has been looked at.
    pub fn check(&self) {
        self.patrol(&mut lock(&self.0.state), 10 * SHORT_WALK, 0);
    }

    /// The guards that the host had replaced have been mounted anew.
    pub fn restore_guards(&self) {
        lock(&self.0.state).patrol.iter_mut().for_each(|it| it.judge.restore_guards());
    }

    /// Another descriptor for the inotify queue, if the watch has started.
    pub fn queue(&self) -> Option<OwnedFd> {
        lock(&self.0.state).patrol.as_ref()?.events.queue.as_ref()?.try_clone().ok()
    }

    /// Call this once the sandbox's processes are gone.
    pub fn finish(&self) {
        self.0.is_finished.store(true, Ordering::SeqCst);
        self.wake();
        let thread = lock(&self.0.thread).take();
        let _ = thread.map(JoinHandle::join);
        let mut state = lock(&self.0.state);
        self.0.busy.store(0, Ordering::SeqCst);
        if state.busy_since.is_some() {
            self.patrol(&mut state, LAST_WALK, if self.0.writes.is_some() { 0 } else { ALL });
        }
        *state = State::default();
    }

    fn wake(&self) {
        self.0.wake.get().iter().for_each(|wake| _ = rustix::io::write(wake, &1u64.to_ne_bytes()));
    }

    /// Returns whether anything was surveyed.
    fn patrol(&self, state: &mut State, time: Duration, old: usize) -> bool {
        let (is_idle, since) = (self.0.busy.load(Ordering::SeqCst) == 0, state.busy_since);
        let Some(patrol) = &mut state.patrol else {
            state.busy_since.take_if(|_| is_idle);
            return false;
        };
        let latest = |writes: &Arc<Writes>| writes.latest().unwrap_or(SystemTime::UNIX_EPOCH) + CALL_DELAY;
        let blame = || {
            since.map_or(Blame::User, |since| Blame::Sandbox {
                since,
                made_by: self.0.writes.as_ref().map(latest),
            })
        };
        let is_last = is_idle && since.is_some();
        let is_blind = is_last && patrol.events.has_gaps && !patrol.events.is_walking();
        if is_blind {
            patrol.events.restart_walk();
        }
        let has_surveyed =
            if is_blind { patrol.go(blame, LAST_WALK, ALL) } else { patrol.go(blame, time, old) };
        if is_last
            && !patrol.has_work()
            && (self.0.writes.is_some() || is_blind || !patrol.events.is_walking())
        {
            state.busy_since = None;
            patrol.judge.journal.iter().for_each(|it| it.set_busy(false));
        }
        has_surveyed
    }

    fn follow(&self, sources: &[OwnedFd]) {
        const PAUSE: Duration = Duration::from_millis(1);
        while !self.0.is_finished.load(Ordering::SeqCst) {
            let mut state = lock(&self.0.state);
            let started = Instant::now();
            let has_surveyed = self.patrol(&mut state, PAUSE, ALL);
            let timeout = state.patrol.as_ref().and_then(|patrol| match patrol.events.has_gaps {
                _ if patrol.has_work() || patrol.events.is_walking() => Some(Duration::ZERO),
                true => state.busy_since.map(|_| POLL_INTERVAL.max(10 * started.elapsed())),
                false => None,
            });
            drop(state);
            // A build makes thousands of files a second, and none needs a look of its own.
            let pause = if has_surveyed { started.elapsed().min(10 * PAUSE) / 2 } else { PAUSE };
            let mut fds: Vec<_> = sources.iter().map(|it| PollFd::new(it, PollFlags::IN)).collect();
            let last = fds.len() - 1;
            let _ = rustix::event::poll(&mut fds[last..], pause.try_into().ok().as_ref());
            let _ = rustix::event::poll(&mut fds, timeout.and_then(|it| it.try_into().ok()).as_ref());
            let _ = rustix::io::read(&sources[last], &mut [0; 8]);
        }
    }
}
