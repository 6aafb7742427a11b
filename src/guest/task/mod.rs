//! The guest's side of one channel: a helper process with its pipes, or a connection.

mod pump;
mod reporter;

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::mem::{Discriminant, discriminant};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use super::limits::parked;
use super::side_terminal::SideTerminal;
use super::sockets::{Listener, Socket};
use super::sys;
use super::tree::{self, Process, Pruning, Tree};
use super::wire::{Member, Outcome, Stream, ToGuest, ToHost};
pub use reporter::Reporter;

/// How long a reaper gets, once the time is up, to report a command that has ended.
const REPORT_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a save gets to write what it has received, once the host is gone.
const SAVE_TIMEOUT_MS: i32 = 10_000;

#[derive(Default)]
enum Phase {
    /// Output waits, so that the host hears of the start first.
    Starting,
    #[default]
    Running,
    /// The outcome is known, and waits for the output that was written before it.
    Draining(Outcome, usize),
    Reported,
}

#[derive(Default)]
pub struct Task {
    /// The reaper or file worker, until it has been collected.
    helper: Option<i32>,
    /// The command's own process, while it runs.
    leader: Option<i32>,
    /// The helper was killed, and its orphans may still be alive.
    pub orphaned: bool,
    pub is_command: bool,
    /// Its helper writes a file in place, so a kill could leave half of that.
    pub is_save: bool,
    /// What is reported to the host only once, and has been. `None` until the command's start has been.
    told: Option<Vec<Discriminant<ToHost>>>,
    /// The host has been told whether a limit ended the command. Its outcome waits for that.
    pub is_judged: bool,
    pruning: Option<Pruning>,
    /// The command has stopped, and this much of its output has been sent since. The report waits for the rest.
    stopped: Option<usize>,
    /// How many SIGCONTs the host has sent.
    resumes: u32,
    phase: Phase,
    reports: Option<File>,
    unparsed_reports: Vec<u8>,
    input: Option<File>,
    input_is_terminal: bool,
    input_ended: bool,
    unwritten: VecDeque<u8>,
    outputs: Vec<(Stream, File)>,
    /// Output that the host has not yet given credit for.
    unacknowledged: u32,
    terminal: Option<File>,
    /// Present until the host has been told that the command wants its keys.
    side_terminal: Option<SideTerminal>,
    kill_at: Option<Instant>,
    /// When the reaper is killed, unless it has reported the command's end.
    report_by: Option<Instant>,
    /// Present until a connection has been accepted from it.
    listener: Option<Listener>,
    socket: Option<Socket>,
}

fn nonblocking(fd: impl Into<OwnedFd>) -> io::Result<File> {
    let file = File::from(fd.into());
    sys::set_nonblocking(&file)?;
    Ok(file)
}

impl Task {
    pub fn for_command() -> Self {
        Self { phase: Phase::Starting, is_command: true, ..Self::default() }
    }

    pub fn for_listener(listener: &Listener) -> io::Result<Self> {
        Ok(Self { listener: Some(listener.try_clone()?), ..Self::default() })
    }

    pub fn for_socket(socket: Socket) -> io::Result<Self> {
        let (input, output) = (nonblocking(socket.duplicate()?)?, nonblocking(socket.duplicate()?)?);
        Ok(Self {
            input: Some(input),
            outputs: vec![(Stream::Stdout, output)],
            socket: Some(socket),
            ..Self::default()
        })
    }

    /// Waits for a save's helper, which changes nothing if its input is not whole.
    pub fn finish_save(&mut self) {
        if let Some(reports) = self.reports.as_ref().filter(|_| self.is_save) {
            self.input = None;
            let _ = sys::poll(
                &mut [sys::PollFd { fd: reports.as_raw_fd(), events: 0, revents: 0 }],
                SAVE_TIMEOUT_MS,
            );
        }
    }

    pub fn is_connection(&self) -> bool {
        self.listener.is_some() || self.socket.is_some()
    }

    /// Returns the end that the helper reads.
    pub fn pipe_input(&mut self) -> io::Result<OwnedFd> {
        let (reader, writer) = io::pipe()?;
        self.input = Some(nonblocking(writer)?);
        Ok(reader.into())
    }

    /// Returns the end that the helper writes.
    pub fn pipe_output(&mut self, stream: Stream) -> io::Result<OwnedFd> {
        let (reader, writer) = io::pipe()?;
        self.outputs.push((stream, nonblocking(reader)?));
        Ok(writer.into())
    }

    pub fn attach_side_terminal(&mut self, master: File, device: OwnedFd) -> io::Result<()> {
        self.side_terminal = Some(SideTerminal::new(&master, device)?);
        self.attach_terminal(master, Stream::Terminal, true)
    }

    pub fn attach_terminal(&mut self, master: File, stream: Stream, takes_input: bool) -> io::Result<()> {
        self.outputs.push((stream, nonblocking(master.try_clone()?)?));
        if takes_input {
            self.input = Some(master.try_clone()?);
            self.input_is_terminal = true;
        }
        self.terminal = Some(master);
        Ok(())
    }

    /// Starts the helper, which may use no descriptors but those in `keep`.
    pub fn fork(&mut self, mut keep: Vec<RawFd>, body: impl FnOnce(Reporter)) -> io::Result<()> {
        let (reader, writer) = io::pipe()?;
        self.reports = Some(nonblocking(reader)?);
        keep.push(writer.as_raw_fd());
        self.helper = Some(sys::fork(keep, || {
            let reporter = Reporter::new(writer);
            sys::new_session();
            body(reporter);
        })?);
        Ok(())
    }

    /// Takes note of a child of the guest that has ended. Returns whether it was this task's.
    pub fn child_ended(&mut self, pid: i32, status: ExitStatus) -> bool {
        let is_ours = self.helper == Some(pid);
        if is_ours {
            (self.helper, self.kill_at, self.orphaned) = (None, None, !status.success());
        }
        is_ours
    }

    pub fn helper(&self) -> Option<i32> {
        self.helper
    }

    /// Tells the host of a limit, once. A command that has exhausted the reserve keeps nothing in the background.
    pub fn tell(&mut self, limit: ToHost, buffer: &mut [u8], send: &mut impl FnMut(&ToHost)) {
        if matches!(limit, ToHost::Exhausted { .. }) {
            self.kill();
        }
        // Its start comes first.
        self.read_reports(buffer, send);
        self.tell_once(limit, send);
    }

    /// Does nothing unless a command's start has been reported.
    fn tell_once(&mut self, message: ToHost, send: &mut impl FnMut(&ToHost)) {
        if let Some(told) = self.told.as_mut().filter(|told| !told.contains(&discriminant(&message))) {
            send(&message);
            told.push(discriminant(&message));
        }
    }

    /// The outcome of a command that has ended, while [`Self::is_judged`] is false.
    pub fn unjudged(&self) -> Option<&Outcome> {
        match &self.phase {
            Phase::Draining(outcome, _) if self.is_command && !self.is_judged => Some(outcome),
            _ => None,
        }
    }

    pub fn is_pruning(&self) -> bool {
        self.pruning.is_some()
    }

    /// Goes on with a [`ToGuest::Prune`], if one is under way.
    pub fn prune(&mut self) {
        let Some(mut pruning) = self.pruning.take() else { return };
        match pruning.round(self.members()) {
            None => self.pruning = Some(pruning),
            Some(true) => {}
            Some(false) => self.kill(),
        }
    }

    /// Stops a command that is out of time. Only the guest can tell: the host may have been suspended, or
    /// may not yet have taken the output that comes before the report of the end.
    pub fn expire(&mut self, grace_ms: u32, buffer: &mut [u8], send: &mut impl FnMut(&ToHost)) {
        self.read_reports(buffer, send);
        let is_running = |leader| !tree::find(leader).is_some_and(|it| it.is_zombie);
        if self.helper.is_some() && self.leader.is_some_and(is_running) {
            send(&ToHost::TimedOut);
            self.handle(ToGuest::Stop { grace_ms });
        } else {
            send(&ToHost::InTime);
            // A command can stop its reaper with SIGSTOP, and must not escape its time limit that way.
            self.report_by = self.leader.map(|_| Instant::now() + REPORT_TIMEOUT);
        }
    }

    /// Whether the command has ended, and that is yet to be reported.
    pub fn is_ending(&mut self, buffer: &mut [u8], send: &mut impl FnMut(&ToHost)) -> bool {
        self.read_reports(buffer, send);
        self.is_command && matches!(self.phase, Phase::Draining(_, 0))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.kill_at.into_iter().chain(self.report_by).min()
    }

    /// Kills the helper. That hands its whole tree to the guest, which kills every orphan it gets.
    pub fn kill(&mut self) {
        self.kill_at = None;
        self.helper.iter().for_each(|helper| sys::kill(*helper, sys::SIGKILL));
    }

    pub fn handle(&mut self, message: ToGuest) {
        match message {
            ToGuest::Data { bytes } if self.input.is_some() => self.unwritten.extend(bytes.0),
            ToGuest::EndOfInput if self.input_is_terminal => self.unwritten.push_back(b'\x04'),
            ToGuest::EndOfInput => self.input_ended = true,
            ToGuest::Credit { bytes } => self.unacknowledged = self.unacknowledged.saturating_sub(bytes),
            ToGuest::Signal { signal, group } => {
                self.resumes = self.resumes.wrapping_add((signal == sys::SIGCONT).into());
                self.leader.iter().for_each(|pid| sys::kill(if group { -pid } else { *pid }, signal));
            }
            ToGuest::SignalMember { pid, signal, group } if self.members().iter().any(|it| it.pid == pid) => {
                sys::kill(if group { -pid } else { pid }, signal)
            }
            ToGuest::Parked { pid, memory } => parked::copies().add(pid, memory),
            ToGuest::Prune { spared } => self.pruning = Some(Pruning::new(spared)),
            ToGuest::Resize { size } => {
                self.terminal.iter().for_each(|master| sys::resize_terminal(master, size))
            }
            ToGuest::Stop { grace_ms: 0 } => self.kill(),
            ToGuest::Stop { grace_ms } => self.terminate(Duration::from_millis(grace_ms.into())),
            ToGuest::CloseOutput { stream } => self.outputs.retain(|(kind, _)| *kind != stream),
            ToGuest::Close => {
                self.kill();
                (self.input, self.listener) = (None, None);
                self.outputs.clear();
                self.unacknowledged = 0;
            }
            _ => {}
        }
    }

    /// The answer to [`ToGuest::ListMembers`].
    pub fn list_members(&self) -> ToHost {
        const LISTED: usize = 20;
        let mut members = self.members();
        members.retain(|it| !it.is_zombie);
        let describe = |it: &Process| Member { pid: it.pid as u32, command: tree::command_line(it.pid) };
        ToHost::Members {
            first: members.iter().take(LISTED).map(describe).collect(),
            count: members.len() as u32,
        }
    }

    fn members(&self) -> Vec<Process> {
        self.helper.map(|helper| Tree::scan().take_descendants(helper)).unwrap_or_default()
    }

    fn terminate(&mut self, grace: Duration) {
        if self.helper.is_none() {
            return;
        }
        for process in self.members() {
            sys::kill(process.pid, sys::SIGTERM);
            sys::kill(process.pid, sys::SIGCONT);
        }
        self.kill_at.get_or_insert(Instant::now() + grace);
    }
}
