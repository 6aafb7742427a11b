//! The guest's main loop: frames in, frames out, and the processes that nobody else would reap.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::away::{mirror, root};
use super::command::{self, Defaults};
use super::files::{self, atomic_file};
use super::limits::Supervisor;
use super::oom::OomScore;
use super::reserve::{Allowance, Verdict, Watch};
use super::sys::{self, POLLIN, POLLOUT, PollFd};
use super::task::Task;
use super::tree::{self, Tree};
use super::wire::{
    self, CHUNK, CONTROL, MAX_HOST_FRAME, Outcome, Request, Resources, Setup, Stage, ToGuest, ToHost,
};
use super::{IS_LEAN, notify, proof, sockets};

/// How often orphans are killed again while some remain.
const SWEEP_INTERVAL_MS: i32 = 5;
/// How long a new command waits for the processes of one that was killed to make room for it.
const ROOM_TIMEOUT: Duration = Duration::from_secs(2);

struct Server {
    input: File,
    output: File,
    child_events: File,
    received: Vec<u8>,
    unsent: Vec<u8>,
    buffer: Vec<u8>,
    /// Absent until the confinement has been proved; nothing runs without it.
    defaults: Option<Defaults>,
    supervisor: Supervisor,
    watch: Watch,
    oom_score: OomScore,
    tasks: BTreeMap<u32, Task>,
    /// The frames of each channel whose first one [`Self::must_wait`]. The others go on meanwhile.
    postponed: BTreeMap<u32, VecDeque<ToGuest>>,
    /// The reaper that was killed to make room, and until when its tree is waited for.
    evicted: Option<(i32, Instant)>,
    listeners: BTreeMap<u16, TcpListener>,
    /// Channels on which something may have changed.
    stirred: BTreeSet<u32>,
    shutting_down: bool,
    /// A native guest's, until the set-up.
    broker_socket: Option<UnixStream>,
    /// Commands may become root.
    has_root: bool,
    is_stopped: bool,
}

/// Serves the host until it closes the stream or dies, and then kills whatever is left.
pub fn serve(link: io::Result<[File; 2]>) -> io::Result<()> {
    let broker_socket = IS_LEAN.then(sys::take_broker_socket).transpose()?;
    let oom_score = OomScore::open();
    sys::hide()?;
    if super::is_supervised() {
        super::away::supervisor::reveal()?;
    }
    sys::adopt_orphans()?;
    let [input, output] = link?;
    let mut server = Server {
        input,
        output,
        child_events: sys::child_events()?,
        received: Vec::new(),
        unsent: Vec::new(),
        buffer: untouched_buffer(),
        defaults: None,
        supervisor: Supervisor::new(0, 0, None),
        watch: Watch::new(Resources::default()),
        oom_score,
        tasks: BTreeMap::new(),
        postponed: BTreeMap::new(),
        evicted: None,
        listeners: BTreeMap::new(),
        stirred: BTreeSet::new(),
        shutting_down: false,
        broker_socket,
        has_root: false,
        is_stopped: false,
    };
    let mut outcome = Ok(true);
    while let Ok(true) = outcome {
        outcome = server.turn();
    }
    // The end of PID 1 is the end of all others anyway.
    if std::process::id() != 1 || server.has_root {
        tree::kill(&Tree::scan().take_descendants(std::process::id() as i32));
    }
    if !IS_LEAN && server.has_root {
        root::hand_back();
    }
    outcome.map(drop)
}

/// The C library clears a small block by writing to it. A large one is mapped afresh, and costs no page
/// until it is used.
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
        if link_ready && !self.receive()? {
            return Ok(false);
        }
        self.sweep_orphans();
        self.tasks.values_mut().for_each(Task::prune);
        if self.watch.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            self.keep_reserve();
        }
        for (channel, frames) in std::mem::take(&mut self.postponed) {
            frames.into_iter().for_each(|message| self.accept(channel, message));
        }
        if self.commands().next().is_some() {
            if self.a_command_is_ending() {
                // The command, and the program in it that could not fork, have just made room.
                self.enforce_limits(3);
            } else if self.supervisor.next_check <= Instant::now() {
                self.enforce_limits(1);
            }
        }
        for channel in std::mem::take(&mut self.stirred) {
            self.pump(channel);
        }
        if self.shutting_down && self.tasks.values().all(Task::is_connection) {
            self.shutting_down = false;
            self.send(CONTROL, &ToHost::Closed);
        }
        self.flush()?;
        Ok(!self.is_stopped)
    }

    fn pump(&mut self, channel: u32) {
        let Some(task) = self.tasks.get_mut(&channel) else { return };
        let send = &mut |message: &ToHost| wire::put_frame(channel, message, &mut self.unsent);
        let mut is_open = task.pump(&mut self.buffer, send);
        if let Some(outcome) = task.unjudged()
            && let Some(mut news) = self.watch.conclude(channel, outcome)
        {
            if self.defaults.as_ref().is_some_and(|it| it.memory_is_limited)
                && self.supervisor.take_kernel_kill()
            {
                news = Some(ToHost::KernelKilled);
            }
            news.into_iter().for_each(|message| task.tell(message, &mut self.buffer, send));
            task.is_judged = true;
            is_open = task.pump(&mut self.buffer, send);
        }
        if !is_open {
            self.tasks.remove(&channel);
            self.watch.forget(channel);
        }
    }

    /// Sleeps until there is work. Returns whether the link is ready and whether a child has ended.
    fn wait(&mut self) -> io::Result<(bool, bool)> {
        // `poll` passes over a negative descriptor.
        let output = if self.unsent.is_empty() { -1 } else { self.output.as_raw_fd() };
        let own =
            [(self.input.as_raw_fd(), POLLIN), (self.child_events.as_raw_fd(), POLLIN), (output, POLLOUT)];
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
        self.stirred.extend(ready.chain(waiting));
        Ok((fds[0].revents != 0, fds[1].revents != 0))
    }

    fn timeout_ms(&self) -> i32 {
        let after = |ms: i32| Instant::now() + Duration::from_millis(ms as u64);
        let is_sweeping = !self.postponed.is_empty() || self.tasks.values().any(|task| task.orphaned);
        let next = (self.tasks.values().filter_map(Task::deadline))
            .chain(self.commands().next().map(|_| self.supervisor.next_check))
            .chain(self.watch.deadline())
            .chain(is_sweeping.then(|| after(SWEEP_INTERVAL_MS)))
            .chain(self.tasks.values().any(Task::is_pruning).then(|| after(1)))
            .min();
        next.map_or(-1, |it| it.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000) as i32)
    }

    /// Returns false once the host is gone.
    fn receive(&mut self) -> io::Result<bool> {
        match self.input.read(&mut self.buffer) {
            Ok(0) => return Ok(false),
            Ok(length) => self.received.extend_from_slice(&self.buffer[..length]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        let mut received = std::mem::take(&mut self.received);
        let mut rest = &received[..];
        while let Some((channel, message)) =
            wire::take_frame(&mut rest, MAX_HOST_FRAME).map_err(|_| io::ErrorKind::InvalidData)?
        {
            self.accept(channel, message);
        }
        received.drain(..received.len() - rest.len());
        self.received = received;
        Ok(true)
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
            Request::Ping | Request::Connect { .. } | Request::Accept { .. } => false,
            _ if self.tasks.values().any(Task::is_pruning) => true,
            Request::Spawn { .. } => !self.watch.is_ready(false) || !self.make_room(),
            Request::File { operation } => self.watch.governs(operation) && !self.watch.is_ready(true),
            Request::Probe { .. } | Request::Mirror { .. } => false,
        }
    }

    fn handle(&mut self, channel: u32, message: ToGuest) {
        self.stirred.insert(channel);
        match message {
            ToGuest::Setup { mut setup } => {
                let seeds = std::mem::take(&mut setup.seeds);
                if let Err(reason) = self.set_up(setup) {
                    return self.send(CONTROL, &ToHost::Refused { reason });
                }
                // The host goes on while the files are written. No request is taken before they are, and a
                // broken stream shows at the next turn.
                self.send(CONTROL, &ToHost::Ready);
                let _ = self.flush();
                for (path, contents) in &seeds {
                    // A home may be in any state that an earlier run left it in, and that must not keep this
                    // one from starting. The files are conveniences, not a part of the confinement.
                    let _ = atomic_file::seed(path, &contents.0);
                }
            }
            ToGuest::Open { request } => match self.open(channel, request) {
                Ok(task) => _ = self.tasks.insert(channel, task),
                Err(error) => {
                    self.watch.forget(channel);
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
            ToGuest::CgroupMemory { level } => self.watch.set_cgroup_level(level),
            ToGuest::Shutdown => {
                (self.shutting_down, self.defaults) = (true, None);
                self.stirred.extend(self.tasks.keys());
                let helpers = self.tasks.values_mut().filter(|task| !task.is_connection());
                helpers.for_each(|task| task.handle(ToGuest::Close));
            }
            message => {
                if let Some(task) = self.tasks.get_mut(&channel) {
                    if task.is_command && matches!(message, ToGuest::Data { .. }) {
                        self.watch.wake();
                    }
                    task.handle(message);
                }
            }
        }
    }

    fn set_up(&mut self, setup: Setup) -> Result<(), String> {
        if setup.forgoes_privileges {
            sys::forgo_privileges();
        }
        if !setup.filter.0.is_empty() {
            sys::load_filter(&setup.filter.0)
                .map_err(|error| format!("cannot load the seccomp filter: {error}"))?;
        }
        if let Some(open) = &setup.host_sockets {
            // SECURITY.md says on which kernels this works.
            let _ = sys::close_foreign_sockets(open);
        }
        proof::check(&setup.claims)?;
        if let Some(account) = setup.account.as_ref().filter(|_| !IS_LEAN) {
            self.has_root = true;
            // A change of uid may undo the hiding.
            root::settle(account)
                .and_then(|()| sys::hide())
                .map_err(|error| format!("cannot set up sudo: {error}"))?;
        }
        // After all else that confines, which its thread must inherit.
        let (socket, has_root) = (self.broker_socket.take(), self.has_root);
        let has_thread = setup.notify.map_or(Ok(false), |notify| notify::start(notify, socket, has_root))?;
        if super::is_supervised() {
            setup
                .env
                .iter()
                .filter(|(name, _)| name == "TMPDIR")
                .for_each(|(_, path)| files::set_temporary_directory(path));
        }
        std::env::set_current_dir(&setup.workdir)
            .map_err(|error| format!("cannot enter {}: {error}", setup.workdir.display()))?;

        for port in setup.ports {
            let listener =
                sockets::listen(port).map_err(|error| format!("cannot listen on port {port}: {error}"))?;
            self.listeners.insert(port, listener);
        }
        let process_limit =
            u64::from(setup.max_processes) + u64::from(wire::own_processes(setup.one_command, has_thread));
        self.supervisor = Supervisor::new(setup.max_processes, process_limit, setup.memory);
        self.watch = Watch::new(setup.resources);
        self.defaults = Some(Defaults {
            env: setup.env.into_iter().collect(),
            process_limit: process_limit + u64::from(setup.process_slack),
            one_command: setup.one_command,
            memory_is_limited: setup.memory_is_limited,
            descriptor_limit: setup.descriptor_limit,
        });
        sys::set_descriptor_limit(u64::MAX);
        Ok(())
    }

    fn open(&mut self, channel: u32, request: Request) -> io::Result<Task> {
        let defaults = || self.defaults.as_ref().ok_or(io::Error::from_raw_os_error(sys::EACCES));
        match request {
            Request::Spawn { spawn } => {
                let defaults = defaults()?;
                self.watch.begin(channel);
                self.supervisor.expect_forks();
                self.oom_score.for_command(|| command::start(spawn, defaults))
            }
            Request::File { operation } => {
                defaults()?;
                let is_limited = self.watch.governs(&operation);
                files::start(
                    operation,
                    if is_limited { self.watch.allowance() } else { Allowance::default() },
                )
            }
            Request::Probe { file, variables, port } => proof::probe(&file, &variables, port, defaults()?),
            Request::Mirror { .. } if IS_LEAN => Err(io::ErrorKind::Unsupported.into()),
            Request::Mirror { root, step } => defaults().and_then(|_| mirror::start(root, step)),
            Request::Ping => Ok(Task::default()),
            Request::Connect { port } => Task::for_socket(sockets::connect(port)?),
            Request::Accept { port } => {
                Task::for_listener(self.listeners.get(&port).ok_or(io::ErrorKind::NotFound)?)
            }
        }
    }

    /// The reapers of the commands that still have processes.
    fn commands(&self) -> impl Iterator<Item = i32> {
        self.tasks.values().filter(|task| task.is_command).filter_map(Task::helper)
    }

    /// A command that fails for a limit is often over before the next check is due.
    fn a_command_is_ending(&mut self) -> bool {
        self.stirred.iter().any(|channel| {
            let send = &mut |message: &ToHost| wire::put_frame(*channel, message, &mut self.unsent);
            self.tasks.get_mut(channel).is_some_and(|task| task.is_ending(&mut self.buffer, send))
        })
    }

    /// Kills for memory. If `room` more processes would not fit, returns who holds most, and how many.
    fn enforce_limits(&mut self, room: u64) -> Option<(i32, u64)> {
        let excess = self.supervisor.check(&self.commands().collect::<Vec<_>>(), room);
        for (channel, task) in self.tasks.iter_mut().filter(|(_, task)| task.helper().is_some()) {
            let send = &mut |message: &ToHost| wire::put_frame(*channel, message, &mut self.unsent);
            let helper = task.helper();
            if helper == excess.processes.map(|(reaper, _)| reaper) {
                task.tell(ToHost::OutOfProcesses, &mut self.buffer, send);
                if excess.is_past_process_limit {
                    task.kill();
                }
            }
            if helper == excess.memory {
                task.tell(ToHost::OverMemory, &mut self.buffer, send);
                task.kill();
            }
        }
        excess.processes
    }

    fn keep_reserve(&mut self) {
        let commands = self.tasks.iter().filter(|(_, task)| task.is_command);
        let reapers = commands.filter_map(|(channel, task)| Some((*channel, task.helper()?))).collect();
        for Verdict { channel, shortage, processes } in self.watch.check(&reapers) {
            let Some(task) = self.tasks.get_mut(&channel) else { continue };
            // The reaper goes first, so that it reports no shell's own account of the kill.
            task.kill();
            tree::kill(&processes);
            let send = &mut |message: &ToHost| wire::put_frame(channel, message, &mut self.unsent);
            task.tell(ToHost::Exhausted { shortage }, &mut self.buffer, send);
        }
    }

    /// One runaway command must not lock out all others, so it is killed when another needs room. Returns
    /// false until its processes are gone.
    fn make_room(&mut self) -> bool {
        if let Some((reaper, until)) = self.evicted {
            let is_dying = self.tasks.values().any(|task| task.orphaned || task.helper() == Some(reaper));
            if is_dying && Instant::now() < until {
                return false;
            }
            self.evicted = None;
        } else if self.commands().next().is_some() {
            let limit = self.supervisor.max_processes();
            let largest = self.enforce_limits((limit / 8).clamp(2, 8)).filter(|(_, held)| *held > limit / 2);
            self.evicted = largest.map(|(reaper, _)| (reaper, Instant::now() + ROOM_TIMEOUT));
            self.evicted.iter().for_each(|(reaper, _)| sys::kill(*reaper, sys::SIGKILL));
        }
        self.evicted.is_none()
    }

    fn collect_children(&mut self) {
        self.is_stopped |= sys::take_stop_signal(&mut self.child_events);
        while let Some((pid, status)) = sys::reap(false) {
            self.stirred.extend(
                self.tasks
                    .iter_mut()
                    .find_map(|(channel, task)| task.child_ended(pid, status).then_some(*channel)),
            );
        }
    }

    /// Kills the trees of dead reapers. A dead orphan stays listed until it is collected, which cannot
    /// happen during the scan, so one that keeps forking and exiting cannot make the list look empty.
    fn sweep_orphans(&mut self) {
        if !self.tasks.values().any(|task| task.orphaned) {
            return;
        }
        let helpers: BTreeSet<i32> = self.tasks.values().filter_map(Task::helper).collect();
        let mut processes = if sys::has_children() { Tree::scan() } else { Tree::default() };
        let mut orphans = processes.children(std::process::id() as i32).to_vec();
        orphans.retain(|process| !helpers.contains(&process.pid));
        // While the guest is the reaper of the one command, its children are that command's.
        if !orphans.is_empty() && !helpers.contains(&(std::process::id() as i32)) {
            return tree::kill(&processes.take_with_descendants(orphans));
        }
        for (channel, task) in self.tasks.iter_mut().filter(|(_, task)| task.orphaned) {
            task.orphaned = false;
            self.stirred.insert(*channel);
        }
    }

    fn send(&mut self, channel: u32, message: &ToHost) {
        wire::put_frame(channel, message, &mut self.unsent);
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.unsent.is_empty() {
            return Ok(());
        }
        match self.output.write(&self.unsent) {
            Ok(length) => _ = self.unsent.drain(..length),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
