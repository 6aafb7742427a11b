//! The guest's side of one channel: a helper process with its pipes, or a connection, and flow control.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::{Discriminant, discriminant};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use super::limits::parked;
use super::side_terminal::SideTerminal;
use super::sys::{self, POLLIN, POLLOUT};
use super::tree::{self, Process, Pruning, Tree};
use super::wire::{
    self, Blob, CHUNK, CONTROL, MAX_GUEST_FRAME, MIN_FRAME_COST, Outcome, Stream, ToGuest, ToHost, WINDOW,
};

/// How much output may come between a command's end and the report of it. A pipe holds no more, so
/// anything beyond this is from a background process, which must not delay the report for ever.
const DRAIN_LIMIT: usize = 1 << 20;

/// How long what a sandbox's one command leaves behind gets to finish, as the `tee` of
/// `exec > >(tee log)` must.
const LINGER: Duration = Duration::from_millis(250);

/// A helper's way to tell the guest how it is doing.
pub struct Reporter(io::PipeWriter);

impl Reporter {
    pub fn send(&mut self, message: &ToHost) {
        let mut frame = Vec::new();
        wire::put_frame(CONTROL, message, &mut frame);
        // This fails only if the guest is gone, and then nobody is left to tell.
        let _ = self.0.write_all(&frame);
    }

    pub fn finish(&mut self, outcome: Outcome) {
        self.send(&ToHost::Finished { outcome });
    }
}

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
    /// The limits that the host has been told of, once it has heard of the command's start.
    told: Option<Vec<Discriminant<ToHost>>>,
    /// The host has been told whether a limit ended the command. Its outcome waits for that.
    pub is_judged: bool,
    pruning: Option<Pruning>,
    /// To be reported once the orphans are gone too.
    last_outcome: Option<Outcome>,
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
    /// Present until a connection has been accepted from it.
    listener: Option<TcpListener>,
    socket: Option<TcpStream>,
}

fn nonblocking(fd: impl Into<OwnedFd>) -> io::Result<File> {
    let file = File::from(fd.into());
    sys::set_nonblocking(&file)?;
    Ok(file)
}

fn own_pid() -> i32 {
    std::process::id() as i32
}

fn would_block(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

impl Task {
    pub fn for_command() -> Self {
        Self { phase: Phase::Starting, is_command: true, ..Self::default() }
    }

    pub fn for_listener(listener: &TcpListener) -> io::Result<Self> {
        Ok(Self { listener: Some(listener.try_clone()?), ..Self::default() })
    }

    pub fn for_socket(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        let (input, output) = (nonblocking(socket.try_clone()?)?, nonblocking(socket.try_clone()?)?);
        Ok(Self {
            input: Some(input),
            outputs: vec![(Stream::Stdout, output)],
            socket: Some(socket),
            ..Self::default()
        })
    }

    pub fn is_connection(&self) -> bool {
        self.listener.is_some() || self.socket.is_some()
    }

    fn may_send(&self) -> bool {
        self.unacknowledged < WINDOW && !matches!(self.phase, Phase::Starting)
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
            sys::new_session();
            body(Reporter(writer));
        })?);
        Ok(())
    }

    /// Makes the guest itself the helper, of a command that it has just tried to start.
    pub fn reap_here(&mut self, started: Result<(u32, std::path::PathBuf), Outcome>) {
        let report = match started {
            Ok((pid, cwd)) => {
                (self.helper, self.leader) = (Some(own_pid()), Some(pid as i32));
                ToHost::Started { pid, cwd }
            }
            Err(outcome) => ToHost::Finished { outcome },
        };
        wire::put_frame(CONTROL, &report, &mut self.unparsed_reports);
    }

    /// Takes note of a child of the guest that has ended. Returns whether it was this task's.
    pub fn child_ended(&mut self, pid: i32, status: ExitStatus) -> bool {
        if self.helper == Some(pid) {
            (self.helper, self.kill_at, self.orphaned) = (None, None, !status.success());
        } else if self.helper == Some(own_pid()) {
            if self.leader == Some(pid) {
                (self.leader, self.last_outcome) = (None, Some(Outcome::of(status)));
                self.kill_at.get_or_insert(Instant::now() + LINGER);
            }
            if self.leader.is_none() && !sys::has_children() {
                self.kill();
            }
        } else {
            return false;
        }
        true
    }

    pub fn helper(&self) -> Option<i32> {
        self.helper
    }

    /// Tells the host of a limit, once. A command that is called exhausted keeps nothing in the background.
    pub fn tell(&mut self, limit: ToHost, buffer: &mut [u8], send: &mut impl FnMut(&ToHost)) {
        if matches!(limit, ToHost::Exhausted { .. }) {
            self.kill();
        }
        // Its start comes first.
        self.read_reports(buffer, send);
        if let Some(told) = self.told.as_mut().filter(|told| !told.contains(&discriminant(&limit))) {
            send(&limit);
            told.push(discriminant(&limit));
        }
    }

    /// How the command has ended, until it [`Self::is_judged`].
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
        }
    }

    /// Whether the command has ended, and that is yet to be reported.
    pub fn is_ending(&mut self, buffer: &mut [u8], send: &mut impl FnMut(&ToHost)) -> bool {
        self.read_reports(buffer, send);
        self.is_command && matches!(self.phase, Phase::Draining(_, 0))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.kill_at
    }

    /// Kills the helper. That hands its whole tree to the guest, which kills every orphan it gets.
    pub fn kill(&mut self) {
        self.kill_at = None;
        match self.helper {
            Some(helper) if helper == own_pid() => (self.helper, self.orphaned) = (None, true),
            Some(helper) => sys::kill(helper, sys::SIGKILL),
            None => {}
        }
    }

    pub fn handle(&mut self, message: ToGuest) {
        match message {
            ToGuest::Data { bytes } if self.input.is_some() => self.unwritten.extend(bytes.0),
            ToGuest::EndOfInput if self.input_is_terminal => self.unwritten.push_back(b'\x04'),
            ToGuest::EndOfInput => self.input_ended = true,
            ToGuest::Credit { bytes } => self.unacknowledged = self.unacknowledged.saturating_sub(bytes),
            ToGuest::Signal { signal, group } => {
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

    /// The descriptors whose readiness would let [`Self::pump`] do something.
    pub fn interests(&self) -> impl Iterator<Item = (RawFd, i16)> {
        let input = self.input.iter().filter(|_| !self.unwritten.is_empty());
        let outputs = self.outputs.iter().map(|(_, file)| file).filter(|_| self.may_send());
        let readable = self.reports.iter().chain(outputs).map(File::as_raw_fd);
        let readable = readable.chain(self.listener.iter().map(TcpListener::as_raw_fd));
        let side_terminal = self.side_terminal.iter().filter(|_| self.may_send());
        let readable = readable.chain(side_terminal.map(SideTerminal::descriptor));
        input.map(|file| (file.as_raw_fd(), POLLOUT)).chain(readable.map(|fd| (fd, POLLIN)))
    }

    /// Moves whatever can move without blocking. Returns false once the channel has closed.
    pub fn pump(&mut self, buffer: &mut [u8], send: &mut impl FnMut(&ToHost)) -> bool {
        let open = if self.is_connection() {
            self.pump_connection(buffer, send)
        } else {
            self.pump_helper(buffer, send)
        };
        if !open {
            send(&ToHost::Closed);
        }
        open
    }

    fn pump_connection(&mut self, buffer: &mut [u8], send: &mut impl FnMut(&ToHost)) -> bool {
        if let Some(listener) = &self.listener {
            let Ok((socket, client)) = listener.accept() else { return true };
            let Ok(accepted) = Self::for_socket(socket) else { return true };
            *self = accepted;
            send(&ToHost::Connected { client_port: client.port() });
        }
        self.write_input(send);
        self.read_outputs(buffer, send);
        if self.outputs.is_empty() && matches!(self.phase, Phase::Running) {
            self.phase = Phase::Reported;
            send(&ToHost::Finished { outcome: Outcome::Done { size: 0 } });
        }
        self.input.is_some() || !self.outputs.is_empty()
    }

    fn pump_helper(&mut self, buffer: &mut [u8], send: &mut impl FnMut(&ToHost)) -> bool {
        if self.kill_at.is_some_and(|deadline| deadline <= Instant::now()) {
            self.kill();
        }
        self.read_reports(buffer, send);
        self.write_input(send);
        let gone = self.helper.is_none() && !self.orphaned;
        if gone && matches!(self.phase, Phase::Starting | Phase::Running) {
            self.phase = Phase::Draining(
                self.last_outcome.take().unwrap_or(Outcome::Signaled { signal: sys::SIGKILL as u8 }),
                0,
            );
        }
        let (moved, emptied) = if self.may_send() { self.read_outputs(buffer, send) } else { (0, false) };
        if (moved > 0 || self.input_ended)
            && !self.input_is_terminal
            && self.input.is_none()
            && let Some(master) = self.terminal.as_ref().filter(|master| sys::reads_keys(master))
        {
            (self.input, self.input_is_terminal, self.input_ended) = (master.try_clone().ok(), true, false);
            send(&ToHost::WantsKeys);
        }
        if gone && emptied {
            // Whoever else still holds a pipe was handed it by this tree, and is not waited for.
            self.outputs.clear();
        }
        if self.unjudged().is_some() {
            return true;
        }
        if let Phase::Draining(outcome, drained) = &mut self.phase {
            *drained += moved;
            if emptied || *drained > DRAIN_LIMIT {
                send(&ToHost::Finished { outcome: outcome.clone() });
                self.phase = Phase::Reported;
            }
        }
        !(gone && self.outputs.is_empty())
    }

    fn read_reports(&mut self, buffer: &mut [u8], send: &mut impl FnMut(&ToHost)) {
        while let Some(reports) = &mut self.reports {
            match reports.read(buffer) {
                Ok(length @ 1..) => self.unparsed_reports.extend_from_slice(&buffer[..length]),
                Err(error) if would_block(&error) => break,
                _ => self.reports = None,
            }
        }
        let mut rest = &self.unparsed_reports[..];
        while let Ok(Some((_, report))) = wire::take_frame(&mut rest, MAX_GUEST_FRAME) {
            match report {
                ToHost::Finished { outcome } => {
                    (self.leader, self.phase) = (None, Phase::Draining(outcome, 0))
                }
                ToHost::Started { pid, .. } => {
                    (self.leader, self.phase) = (Some(pid as i32), Phase::Running);
                    self.told = Some(Vec::new());
                    send(&report);
                }
                _ => {}
            }
        }
        self.unparsed_reports = rest.to_vec();
    }

    fn write_input(&mut self, send: &mut impl FnMut(&ToHost)) {
        while let Some(input) = &mut self.input
            && !self.unwritten.is_empty()
        {
            match input.write(self.unwritten.as_slices().0) {
                Ok(length) => {
                    self.unwritten.drain(..length);
                    send(&ToHost::Credit { bytes: length as u32 });
                }
                Err(error) if would_block(&error) => return,
                Err(_) => {
                    (self.input, self.unwritten) = (None, VecDeque::new());
                    send(&ToHost::InputClosed);
                }
            }
        }
        if self.input_ended && self.input.take().is_some() {
            self.socket.iter().for_each(|socket| _ = socket.shutdown(Shutdown::Write));
        }
    }

    /// Returns how many bytes were sent, and whether every output was seen empty.
    fn read_outputs(&mut self, buffer: &mut [u8], send: &mut impl FnMut(&ToHost)) -> (usize, bool) {
        let (mut moved, mut emptied) = (0, true);
        let mut watch_terminal = |send: &mut dyn FnMut(&ToHost)| {
            if self.side_terminal.take_if(|terminal| terminal.reads_keys()).is_some() {
                send(&ToHost::WantsKeys);
            }
        };
        watch_terminal(send);
        self.outputs.retain_mut(|(stream, file)| {
            while self.unacknowledged < WINDOW {
                let room = CHUNK.min((WINDOW - self.unacknowledged) as usize);
                match file.read(&mut buffer[..room]) {
                    Ok(length @ 1..) => {
                        self.unacknowledged += MIN_FRAME_COST.max(length as u32);
                        watch_terminal(send);
                        moved += length;
                        send(&ToHost::Data { stream: *stream, bytes: Blob(buffer[..length].to_vec()) });
                    }
                    Err(error) if would_block(&error) => return true,
                    // A terminal reports its end as an error.
                    _ => return false,
                }
            }
            emptied = false;
            true
        });
        // Take turns, so that a flood on one stream cannot use up all the credit.
        self.outputs.reverse();
        (moved, emptied)
    }
}
