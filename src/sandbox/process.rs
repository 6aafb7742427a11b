//! One command in a sandbox, as a stream of events.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::task::JoinHandle;

use super::reserve::CgroupReports;
use super::start_error::{SHELL, StartError};
use super::{
    BRIEF_GRACE, Command, GUEST_TIMEOUT, Handle, KILL_TIMEOUT, Killed, Sandbox, WeakSandbox, advice,
};
use crate::audit::WarningKind;
use crate::error::{Error, ErrorCode, Result};
use crate::guest::wire::{self, Attach, Outcome, Request, Shortage, Stage, ToHost};
use crate::link::Channel;
use crate::policy::Policy;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
    /// What is written to a terminal that is not stdout.
    Terminal,
}

impl From<wire::Stream> for Stream {
    fn from(stream: wire::Stream) -> Self {
        match stream {
            wire::Stream::Stdout => Self::Stdout,
            wire::Stream::Stderr => Self::Stderr,
            wire::Stream::Terminal => Self::Terminal,
        }
    }
}

impl From<Stream> for wire::Stream {
    fn from(stream: Stream) -> Self {
        match stream {
            Stream::Stdout => Self::Stdout,
            Stream::Stderr => Self::Stderr,
            Stream::Terminal => Self::Terminal,
        }
    }
}

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Code(u8),
    Signal(u8),
}

impl Exit {
    pub const KILLED: Self = Self::Signal(libc::SIGKILL as u8);

    /// As a shell reports it: 128+N for signal N.
    pub fn code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal | 128,
        }
    }
}

pub(crate) enum Event {
    Output(Stream, Vec<u8>),
    /// It reads keys from its terminal, which is not its stdin. Input now goes there.
    WantsKeys,
    /// The command itself has ended. What it left in the background may go on.
    Exited(Exit),
    /// All of its processes have ended.
    Closed,
}

/// Dropping it kills the command and all that it started.
pub(crate) struct Process {
    channel: Channel,
    number: u64,
    pub handle: Handle,
    /// In the sandbox; 0 if it was over too soon to be told.
    pub pid: u32,
    pub cwd: PathBuf,
    pub started: Instant,
    pub has_input: bool,
    pub has_terminal: bool,
    pub sandbox: WeakSandbox,
    /// In a task, since the reader of the events may be held up by its own reader.
    timer: Option<JoinHandle<()>>,
    /// Set if the command was over before its start could be reported.
    early_exit: Option<Exit>,
    has_exited: bool,
    over_memory: bool,
    kernel_killed: bool,
    shortage: Option<Killed>,
    _cgroup_reports: Option<CgroupReports>,
    /// Counts it among the sandbox's processes.
    _running: Arc<()>,
}

impl Sandbox {
    /// Every process in a sandbox starts here.
    pub async fn spawn(&self, command: Command) -> Result<Process, StartError> {
        let user = command.spawn.user.clone();
        user.iter().try_for_each(|user| self.require_root("commands cannot be", user))?;
        for (name, value) in &command.spawn.env {
            crate::policy::check_variable(name, value)?;
        }
        let has_nul = |word: &OsStr| word.as_encoded_bytes().contains(&0);
        if command.words().iter().any(|word| has_nul(word)) || has_nul(command.directory().as_os_str()) {
            return Err(Error::invalid("a command and its directory cannot hold NUL").into());
        }
        let name = match command.words().first() {
            _ if command.is_shell() => SHELL.to_owned(),
            Some(program) => program.to_string_lossy().into_owned(),
            None => return Err(Error::invalid("the command is empty").into()),
        };
        let (cwd, stdin) = (self.plan().resolve(command.directory()), command.spawn.stdin);

        let number = self.0.commands.fetch_add(1, Ordering::Relaxed) + 1;
        self.diagnostics().hide_variables(&command.spawn.env);
        self.diagnostics().command(|| {
            // Unquoted, since a secret that was escaped would not be recognised.
            let shell = if command.is_shell() { " (shell)" } else { "" };
            let words = command.words().join(" ".as_ref());
            format!("command {number}{shell}: {}", words.to_string_lossy().trim_start_matches("-c -- "))
        });

        let (started, timeout, running) = (Instant::now(), command.timeout, self.0.activity.running.clone());
        let mut channel =
            self.open(Request::Spawn { spawn: wire::Spawn { cwd: cwd.clone(), ..command.into() } }).await?;
        let unanswered = || ErrorCode::Io.because("the sandbox did not report the command's start");
        let (pid, cwd, early_exit) =
            match tokio::time::timeout(GUEST_TIMEOUT, channel.next()).await.map_err(|_| unanswered())?? {
                ToHost::Started { pid, cwd } => (pid, cwd, None),
                ToHost::Finished { outcome: Outcome::Failed { stage: Stage::Account, errno } } => {
                    return Err(super::account_error(&user.unwrap_or_default(), errno).into());
                }
                ToHost::Finished { outcome: Outcome::Failed { stage, errno } } => {
                    let error = self.start_error(stage, errno, &name, &cwd.to_string_lossy());
                    self.diagnostics()
                        .command(|| format!("command {number} did not start: {}", error.code()));
                    return Err(StartError {
                        error,
                        program_failed: stage == Stage::Execute && errno != libc::EAGAIN,
                    });
                }
                ToHost::Finished { outcome } => (0, cwd, Some(exit_of(&outcome))),
                _ => return Err(unanswered().into()),
            };
        let handle = Handle::new(channel.sender());
        let timer = timeout.map(|timeout| {
            let handle = handle.clone();
            tokio::spawn(async move {
                tokio::time::sleep(timeout).await;
                handle.expire(BRIEF_GRACE).await;
            })
        });
        Ok(Process {
            // A container is in its engine's cgroup, not in ours.
            _cgroup_reports: self.plan().is_built_here().then(|| CgroupReports::start(channel.sender())),
            _running: running,
            channel,
            number,
            handle,
            pid,
            cwd,
            started,
            has_input: stdin != Attach::Null,
            has_terminal: stdin == Attach::Terminal,
            sandbox: self.downgrade(),
            timer,
            early_exit,
            has_exited: false,
            over_memory: false,
            kernel_killed: false,
            shortage: None,
        })
    }
}

fn exit_of(outcome: &Outcome) -> Exit {
    match *outcome {
        Outcome::Exited { code } => Exit::Code(code),
        Outcome::Signaled { signal } => Exit::Signal(signal),
        _ => Exit::KILLED,
    }
}

impl Process {
    /// One that another Tideyard process has started, and relays.
    pub(super) fn of_another(channel: Channel) -> Self {
        Self {
            handle: Handle::new(channel.sender()),
            channel,
            number: 0,
            pid: 0,
            cwd: PathBuf::new(),
            started: Instant::now(),
            has_input: true,
            has_terminal: false,
            sandbox: WeakSandbox(Default::default()),
            timer: None,
            early_exit: None,
            has_exited: false,
            over_memory: false,
            kernel_killed: false,
            shortage: None,
            _cgroup_reports: None,
            _running: Arc::default(),
        }
    }

    /// Fails if the sandbox has ended. Safe to cancel.
    pub async fn next(&mut self) -> Result<Event> {
        if let Some(exit) = self.early_exit.take() {
            return Ok(self.exited(exit));
        }
        loop {
            let message = tokio::select! {
                biased;
                // A process may be stuck in the kernel, or the guest may not report its end.
                () = self.handle.killed_for(KILL_TIMEOUT), if !self.has_exited => return Ok(self.exited(Exit::KILLED)),
                message = self.channel.next() => message?,
            };
            match message {
                ToHost::Data { stream, bytes } => return Ok(Event::Output(stream.into(), bytes.0)),
                ToHost::WantsKeys => return Ok(Event::WantsKeys),
                ToHost::Stopped { resumes } => _ = self.handle.stops.send_replace(Some(resumes)),
                ToHost::Members { first, count } => {
                    let first = first.into_iter().map(|it| (it.pid, it.command)).collect();
                    self.handle.members.send_replace(super::Members { first, count });
                }
                ToHost::OutputEnded => _ = self.handle.has_output.send_replace(false),
                ToHost::OutOfProcesses => self.warn(advice::process_limit),
                ToHost::KernelKilled => self.kernel_killed = true,
                ToHost::OverMemory => {
                    self.warn(advice::memory_limit);
                    self.over_memory = true;
                }
                ToHost::Exhausted { shortage } => {
                    self.warn(|policy| shortage.kill_words(policy));
                    self.shortage = Some(shortage.reason());
                }
                ToHost::RunningLow { shortage } => self.warn(|policy| shortage.warning_words(policy)),
                ToHost::Finished { .. } if self.has_exited => {}
                ToHost::Finished { outcome } => {
                    // It may have exited before the kill reached it.
                    let exit = if self.shortage.is_some() { Exit::KILLED } else { exit_of(&outcome) };
                    return Ok(self.exited(exit));
                }
                _ => return Ok(Event::Closed),
            }
        }
    }

    fn exited(&mut self, exit: Exit) -> Event {
        self.has_exited = true;
        let Some(sandbox) = self.sandbox.upgrade() else { return Event::Exited(exit) };
        if sandbox.0.is_shutting_down.load(Ordering::Relaxed) {
            self.handle.mark(Killed::Stopped, Duration::ZERO);
        }
        // The kernel kills one process. Where that was not the command's own, a shell has noticed.
        if sandbox.instance().take_memory_kill() || self.kernel_killed {
            self.warn(|policy| match policy.limits.memory {
                Some(_) => advice::memory_limit(policy),
                None => Shortage::Memory.kill_words(policy),
            });
            self.over_memory = exit.code() == Exit::KILLED.code();
        }
        sandbox.diagnostics().command(|| {
            let killed = self.killed().map(|reason| format!(" ({reason})")).unwrap_or_default();
            let (number, code, time) = (self.number, exit.code(), self.started.elapsed());
            format!("command {number} exited with {code}{killed} after {time:.1?}")
        });
        Event::Exited(exit)
    }

    fn warn(&self, words: impl FnOnce(&Policy) -> String) {
        if let Some(sandbox) = self.sandbox.upgrade() {
            sandbox.notices().add(WarningKind::Limit, &words(sandbox.policy()));
        }
    }

    /// Kills it for what the host has written to `file` on its behalf.
    pub fn kill_for_space(&mut self, file: PathBuf) {
        let shortage = Shortage::Space { path: file };
        if self.shortage.replace(shortage.reason()).is_none() {
            self.warn(|policy| shortage.kill_words(policy));
            self.handle.kill(shortage.reason(), Duration::ZERO);
        }
    }

    /// Set if its whole tree was killed for the host's reserve, or for `--disk`.
    pub fn shortage(&self) -> Option<Killed> {
        self.shortage
    }

    /// Whether it was killed because the sandbox ran out of memory.
    pub fn over_memory(&self) -> bool {
        self.over_memory
    }

    /// Why it was killed. Ask at its exit, since what it left in the background may be killed later.
    pub fn killed(&self) -> Option<Killed> {
        self.handle.killed().or(self.shortage).or(self.over_memory.then_some(Killed::MemoryLimit))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.timer.iter().for_each(JoinHandle::abort);
    }
}
