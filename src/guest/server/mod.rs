//! The guest's main loop: frames in, frames out, and the processes that nobody else would reap.

mod enforcement;
mod setup;
mod stream;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::command::{self, Defaults};
use super::files::{self, atomic_file};
use super::limits::Limits;
use super::notify::HiddenPaths;
use super::oom::OomScore;
use super::reserve::{Allowance, Watch};
use super::sys::{self, POLLIN, PollFd};
use super::task::Task;
use super::tree::{self, Tree};
use super::wire::{self, CHUNK, CONTROL, Outcome, Request, Resources, Stage, ToGuest, ToHost};
use super::{proof, root, sockets, supervisor, workspace_copy};
use stream::HostStream;

/// How often orphans are killed again while some remain.
const SWEEP_INTERVAL_MS: i32 = 5;

struct Server {
    stream: HostStream,
    child_events: File,
    /// The frames of this turn.
    unsent: Vec<u8>,
    buffer: Vec<u8>,
    /// Absent until the confinement has been proved; nothing runs without it.
    defaults: Option<Defaults>,
    limits: Limits,
    reserve: Watch,
    oom_score: OomScore,
    tasks: BTreeMap<u32, Task>,
    /// The frames of each channel whose first one [`Self::must_wait`]. The others go on meanwhile.
    postponed: BTreeMap<u32, VecDeque<ToGuest>>,
    /// The reaper that was killed to make room, and until when its tree is waited for.
    evicted: Option<(i32, Instant)>,
    listeners: BTreeMap<u16, sockets::Listener>,
    agent_listener: Option<sockets::Listener>,
    /// Channels on which something may have changed.
    changed: BTreeSet<u32>,
    shutting_down: bool,
    /// The git broker's socket that a native guest inherits, until the set-up takes it.
    broker_socket: Option<UnixStream>,
    hidden: Arc<HiddenPaths>,
    /// Commands may become root.
    has_root: bool,
    /// A TERM has come from outside the sandbox.
    is_stopped: bool,
}

/// Serves the host until it closes the stream or dies, and then kills whatever is left.
pub fn serve(link: [File; 2], broker_socket: Option<UnixStream>) -> io::Result<()> {
    sys::share_one_heap();
    let stream = HostStream::open(link)?;
    let oom_score = OomScore::open();
    sys::hide(super::NAME)?;
    if super::is_supervised() {
        supervisor::reveal()?;
    }
    sys::adopt_orphans()?;
    let mut server = Server {
        stream,
        child_events: sys::child_events()?,
        unsent: Vec::new(),
        buffer: untouched_buffer(),
        defaults: None,
        limits: Limits::new(0, 0, None),
        reserve: Watch::new(Resources::default()),
        oom_score,
        tasks: BTreeMap::new(),
        postponed: BTreeMap::new(),
        evicted: None,
        listeners: BTreeMap::new(),
        agent_listener: None,
        changed: BTreeSet::new(),
        shutting_down: false,
        broker_socket,
        hidden: Arc::default(),
        has_root: false,
        is_stopped: false,
    };
    let mut outcome = Ok(true);
    while let Ok(true) = outcome {
        outcome = server.turn();
    }
    server.tasks.values_mut().for_each(Task::finish_save);
    // When PID 1 exits, the kernel kills the rest of its namespace.
    if std::process::id() != 1 {
        tree::kill(&Tree::scan().take_descendants(std::process::id() as i32));
    }
    if server.has_root {
        if std::process::id() == 1 {
            // Nothing may write after the walk has passed.
            sys::kill(-1, sys::SIGKILL);
            while sys::reap(true).is_some() {}
        }
        root::restore_ownership();
    }
    outcome.map(drop)
}

/// `calloc` clears a small block by writing to it. A large one comes from `mmap`, and costs no page until it
/// is used.
fn untouched_buffer() -> Vec<u8> {
    let mut buffer = vec![0; 4 * CHUNK];
    buffer.truncate(CHUNK);
    buffer
}

impl Server {
    fn turn(&mut self) -> io::Result<bool> {
        let (link_ready, children_ended) = self.wait()?;
        if children_ended {
            self.collect_children();
        }
        if link_ready {
            let Some(frames) = self.stream.receive(&mut self.buffer)? else { return Ok(false) };
            frames.into_iter().for_each(|(channel, message)| self.accept(channel, message));
        }
        self.sweep_orphans();
        self.tasks.values_mut().for_each(Task::prune);
        if self.reserve.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            self.keep_reserve();
        }
        for (channel, frames) in std::mem::take(&mut self.postponed) {
            frames.into_iter().for_each(|message| self.accept(channel, message));
        }
        self.check_limits();
        for channel in std::mem::take(&mut self.changed) {
            self.pump(channel);
        }
        // Every orphan becomes our child, so having none shows that the sandbox is empty.
        if self.shutting_down && self.tasks.values().all(Task::is_connection) && !sys::has_children() {
            self.shutting_down = false;
            self.send(CONTROL, &ToHost::Closed);
        }
        self.stream.flush(&mut self.unsent)?;
        Ok(!self.is_stopped)
    }

    fn pump(&mut self, channel: u32) {
        let Some(task) = self.tasks.get_mut(&channel) else { return };
        let send = &mut |message: &ToHost| wire::put_frame(channel, message, &mut self.unsent);
        let mut is_open = task.pump(&mut self.buffer, send);
        if let Some(outcome) = task.unjudged()
            && let Some(mut news) = self.reserve.conclude(channel, outcome)
        {
            if self.defaults.as_ref().is_some_and(|it| it.memory_is_limited) && self.limits.take_kernel_kill()
            {
                news = Some(ToHost::KernelKilled);
            }
            news.into_iter().for_each(|message| task.tell(message, &mut self.buffer, send));
            task.is_judged = true;
            is_open = task.pump(&mut self.buffer, send);
        }
        if !is_open {
            self.tasks.remove(&channel);
            self.reserve.forget(channel);
        }
    }

    /// Sleeps until there is work. Returns whether the link is ready and whether a child has ended.
    fn wait(&mut self) -> io::Result<(bool, bool)> {
        let [input, output] = self.stream.interests();
        let own = [input, (self.child_events.as_raw_fd(), POLLIN), output];
        let (channels, mut fds): (Vec<u32>, Vec<PollFd>) = (own
            .into_iter()
            .map(|interest| (CONTROL, interest)))
        .chain(self.tasks.iter().flat_map(|(channel, task)| task.interests().map(|it| (*channel, it))))
        .map(|(channel, (fd, events))| (channel, PollFd { fd, events, revents: 0 }))
        .unzip();
        sys::poll(&mut fds, self.timeout_ms())?;

        let ready = channels.iter().zip(&fds).filter(|(_, fd)| fd.revents != 0).map(|(channel, _)| channel);
        let is_waiting = |task: &Task| task.deadline().is_some() || task.unjudged().is_some();
        let waiting = self.tasks.iter().filter(|(_, task)| is_waiting(task)).map(|(channel, _)| channel);
        self.changed.extend(ready.chain(waiting));
        Ok((fds[0].revents != 0, fds[1].revents != 0))
    }

    fn timeout_ms(&self) -> i32 {
        let after = |ms: i32| Instant::now() + Duration::from_millis(ms as u64);
        let is_sweeping = !self.postponed.is_empty() || self.may_have_orphans();
        let next = (self.tasks.values().filter_map(Task::deadline))
            .chain(self.commands().next().map(|_| self.limits.next_check))
            .chain(self.reserve.deadline())
            .chain(is_sweeping.then(|| after(SWEEP_INTERVAL_MS)))
            .chain(self.tasks.values().any(Task::is_pruning).then(|| after(1)))
            .min();
        next.map_or(-1, |it| it.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000) as i32)
    }

    fn accept(&mut self, channel: u32, message: ToGuest) {
        if self.postponed.contains_key(&channel) || self.must_wait(channel, &message) {
            self.postponed.entry(channel).or_default().push_back(message);
        } else {
            self.handle(channel, message);
        }
    }

    fn must_wait(&mut self, channel: u32, message: &ToGuest) -> bool {
        let ToGuest::Open { request } = message else {
            return self.tasks.get(&channel).is_some_and(Task::is_pruning);
        };
        match request {
            Request::Ping | Request::Connect { .. } | Request::Accept { .. } | Request::AcceptAgent => false,
            _ if self.tasks.values().any(Task::is_pruning) => true,
            Request::Spawn { .. } => !self.reserve.is_ready(false) || !self.make_room(),
            Request::File { operation, .. } => {
                self.reserve.governs(operation) && !self.reserve.is_ready(true)
            }
            Request::Probe { .. } | Request::Mirror { .. } => false,
        }
    }

    fn handle(&mut self, channel: u32, message: ToGuest) {
        self.changed.insert(channel);
        match message {
            ToGuest::Setup { mut setup } => {
                let seeds = std::mem::take(&mut setup.seeds);
                if let Err(reason) = self.set_up(setup) {
                    return self.send(CONTROL, &ToHost::Refused { reason });
                }
                // The host goes on while the files are written. No request is taken before they are, and a
                // broken stream shows at the next turn.
                self.send(CONTROL, &ToHost::Ready);
                let _ = self.stream.flush(&mut self.unsent);
                for (path, contents) in &seeds {
                    // A home may be in any state that an earlier run left it in, and that must not keep this
                    // one from starting. The files are conveniences, not a part of the confinement.
                    let _ = atomic_file::seed(path, &contents.0);
                }
            }
            ToGuest::Open { request } => match self.open(channel, request) {
                Ok(task) => _ = self.tasks.insert(channel, task),
                Err(error) => {
                    self.reserve.forget(channel);
                    self.send(
                        channel,
                        &ToHost::Finished { outcome: Outcome::failed(Stage::Prepare, &error) },
                    );
                    self.send(channel, &ToHost::Closed);
                }
            },
            ToGuest::Expire { grace_ms } => {
                let send = &mut |message: &ToHost| wire::put_frame(channel, message, &mut self.unsent);
                if let Some(task) = self.tasks.get_mut(&channel) {
                    task.expire(grace_ms, &mut self.buffer, send);
                }
            }
            ToGuest::ListMembers => {
                if let Some(members) = self.tasks.get(&channel).map(Task::list_members) {
                    self.send(channel, &members);
                }
            }
            ToGuest::Hide { paths } => self.hidden.add(paths),
            ToGuest::CgroupMemory { level } => self.reserve.set_cgroup_level(level),
            ToGuest::Shutdown => {
                (self.shutting_down, self.defaults) = (true, None);
                self.changed.extend(self.tasks.keys());
                let helpers = self.tasks.values_mut().filter(|task| !task.is_connection());
                helpers.for_each(|task| task.handle(ToGuest::Close));
                if std::process::id() == 1 {
                    // The whole PID namespace in one call, which no fork can outrun.
                    sys::kill(-1, sys::SIGKILL);
                }
            }
            message => {
                if let Some(task) = self.tasks.get_mut(&channel) {
                    if task.is_command && matches!(message, ToGuest::Data { .. }) {
                        self.reserve.wake();
                    }
                    task.handle(message);
                }
            }
        }
    }

    fn open(&mut self, channel: u32, request: Request) -> io::Result<Task> {
        let defaults = || self.defaults.as_ref().ok_or(io::Error::from_raw_os_error(sys::EACCES));
        match request {
            Request::Spawn { spawn } => {
                let defaults = defaults()?;
                self.reserve.begin(channel);
                self.limits.expect_forks();
                self.oom_score.for_command(|| command::start(spawn, defaults))
            }
            Request::File { operation, user, overrides_modes } => {
                defaults()?;
                let is_limited = self.reserve.governs(&operation);
                let allowance = if is_limited { self.reserve.allowance() } else { Allowance::default() };
                let is_save = matches!(operation, wire::FileOperation::Save { .. });
                let mut task = files::start(operation, user, overrides_modes, allowance)?;
                task.is_save = is_save;
                Ok(task)
            }
            Request::Probe { file, variables, port } => proof::probe(&file, &variables, port, defaults()?),
            Request::Mirror { root, step } => defaults().and_then(|_| workspace_copy::start(root, step)),
            Request::Ping => Ok(Task::default()),
            Request::Connect { port } => Task::for_socket(sockets::connect(port)?),
            Request::Accept { port } => {
                // A port that was allowed after the set-up.
                if self.defaults.is_some() && !self.listeners.contains_key(&port) {
                    self.listeners.insert(port, sockets::listen(port)?);
                }
                Task::for_listener(self.listeners.get(&port).ok_or(io::ErrorKind::NotFound)?)
            }
            Request::AcceptAgent => {
                Task::for_listener(self.agent_listener.as_ref().ok_or(io::ErrorKind::NotFound)?)
            }
        }
    }

    /// The reapers of the commands that still have processes.
    fn commands(&self) -> impl Iterator<Item = i32> {
        self.tasks.values().filter(|task| task.is_command).filter_map(Task::helper)
    }

    fn collect_children(&mut self) {
        self.is_stopped |= sys::take_stop_signal(&mut self.child_events);
        while let Some((pid, status)) = sys::reap(false) {
            self.changed.extend(
                self.tasks
                    .iter_mut()
                    .find_map(|(channel, task)| task.child_ended(pid, status).then_some(*channel)),
            );
        }
    }

    fn may_have_orphans(&self) -> bool {
        self.shutting_down || self.tasks.values().any(|task| task.orphaned)
    }

    /// Kills the trees of dead reapers. A dead orphan stays listed until it is collected, which cannot
    /// happen during the scan, so one that keeps forking and exiting cannot make the list look empty.
    fn sweep_orphans(&mut self) {
        if !self.may_have_orphans() {
            return;
        }
        let helpers: BTreeSet<i32> = self.tasks.values().filter_map(Task::helper).collect();
        let mut processes = if sys::has_children() { Tree::scan() } else { Tree::default() };
        let mut orphans = processes.children(std::process::id() as i32).to_vec();
        orphans.retain(|process| !helpers.contains(&process.pid));
        if !orphans.is_empty() {
            return tree::kill(&processes.take_with_descendants(orphans));
        }
        for (channel, task) in self.tasks.iter_mut().filter(|(_, task)| task.orphaned) {
            task.orphaned = false;
            self.changed.insert(*channel);
        }
    }

    fn send(&mut self, channel: u32, message: &ToHost) {
        wire::put_frame(channel, message, &mut self.unsent);
    }
}
