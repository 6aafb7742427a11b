//! One command in a sandbox, as a stream of events.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use serde_json::json;

use super::reserve::CgroupReports;
use super::{GUEST_TIMEOUT, Inner, Sandbox};
use crate::audit::WarningKind;
use crate::choice::choices;
use crate::error::{Error, ErrorCode, Result, describe};
use crate::guest::wire::{
    Attach, Outcome, Program, Request, Shortage, Spawn, Stage, Stream, ToGuest, ToHost,
};
use crate::link::{Channel, Sender};
use crate::policy::Policy;
use crate::policy::paths::normalize;

/// What a process that ran out of time gets to clean up in, such as git its lock files.
pub(crate) const BRIEF_GRACE: Duration = Duration::from_millis(500);

/// How long after a kill we wait for processes that are stuck in the kernel.
pub(super) const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// A foreground command is killed past this much output.
pub(crate) const OUTPUT_LIMIT: u64 = 256 << 20;

const SHELL: &str = "the shell";

choices! {
    /// Why Tideyard killed a command.
    pub enum Killed {
        /// It ran past its time limit.
        Timeout => "timeout",
        /// It wrote more than 256 MiB.
        OutputLimit => "output_limit",
        /// The sandbox went over its memory limit, filled its /tmp, or grew into the host's reserve of memory.
        MemoryLimit => "memory_limit",
        /// A caller stopped it, or the sandbox ended.
        Stopped => "stopped",
        /// The sandbox went over its disk limit, or grew into the host's reserve of a disk.
        DiskLimit => "disk_limit",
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
    /// Set if the command was over before its start could be reported.
    early_exit: Option<Exit>,
    over_memory: bool,
    kernel_killed: bool,
    shortage: Option<Killed>,
    _cgroup_reports: Option<CgroupReports>,
    /// In the sandbox; 0 if it was over too soon to be told.
    pub pid: u32,
    sandbox: Weak<Inner>,
    pub cwd: PathBuf,
}

pub(crate) struct StartError {
    pub error: Error,
    /// The program is to blame: it is missing, or cannot be executed.
    pub program_failed: bool,
}

impl From<Error> for StartError {
    fn from(error: Error) -> Self {
        Self { error, program_failed: false }
    }
}

impl From<StartError> for Error {
    fn from(error: StartError) -> Self {
        error.error
    }
}

impl Program {
    pub(crate) fn script(text: impl Into<OsString>) -> Self {
        Self::Shell { args: vec!["-c".into(), "--".into(), text.into()] }
    }

    /// The program and its arguments, or the shell's arguments.
    pub(crate) fn words(&self) -> &[OsString] {
        let (Self::Argv { argv: words } | Self::Shell { args: words }) = self;
        words
    }
}

impl Spawn {
    /// In the workspace, with no input, and with stdout and stderr on the channel.
    pub(crate) fn new(program: Program) -> Self {
        Self {
            program,
            cwd: ".".into(),
            cwd_within: None,
            env: Vec::new(),
            stdin: Attach::Null,
            stdout: Attach::Channel,
            stderr: Attach::Channel,
            terminal: None,
            as_root: false,
        }
    }
}

impl Sandbox {
    /// Waits until the sandbox has its packages.
    pub(crate) async fn start(&self, spawn: Spawn) -> Result<Process, StartError> {
        self.copy_in().await?;
        self.start_caught_up(spawn).await
    }

    /// The same for a caller that has just called [`Self::copy_in`], which looks at the whole workspace.
    pub(crate) async fn start_caught_up(&self, mut spawn: Spawn) -> Result<Process, StartError> {
        self.record(&spawn)?;
        self.prepare_command(&mut spawn).await?;
        self.start_now(spawn).await
    }

    /// For helpers of our own, which the audit log leaves out.
    pub(crate) async fn start_now(&self, mut spawn: Spawn) -> Result<Process, StartError> {
        if spawn.as_root && !self.policy().allow_root {
            let refusal = ErrorCode::PermissionDenied.because("commands cannot be root in this sandbox");
            return Err(refusal
                .advise("--allow-root allows it, on a back end such as docker or podman")
                .into());
        }
        for (name, value) in &spawn.env {
            crate::policy::check_variable(name, value)?;
        }
        let words = spawn.program.words();
        if words
            .iter()
            .map(|word| word.as_os_str())
            .chain([spawn.cwd.as_os_str()])
            .any(|it| it.as_encoded_bytes().contains(&0))
        {
            return Err(Error::invalid("a command and its directory cannot hold NUL").into());
        }
        let name = match &spawn.program {
            Program::Argv { argv } => {
                argv.first().ok_or_else(|| Error::invalid("the command is empty"))?.clone()
            }
            Program::Shell { .. } => SHELL.into(),
        };
        let cwd = self.resolve(&spawn.cwd);
        spawn.cwd = cwd.clone();

        let mut channel = self.open(Request::Spawn { spawn })?;
        let unanswered = || ErrorCode::Io.because("the sandbox did not report the command's start");
        let (pid, cwd, early_exit) =
            match tokio::time::timeout(GUEST_TIMEOUT, channel.next()).await.map_err(|_| unanswered())?? {
                ToHost::Started { pid, cwd } => (pid, cwd, None),
                ToHost::Finished { outcome: Outcome::Failed { stage, errno } } => {
                    let error =
                        self.start_error(stage, errno, &name.to_string_lossy(), &cwd.to_string_lossy());
                    return Err(StartError {
                        error,
                        program_failed: stage == Stage::Execute && errno != libc::EAGAIN,
                    });
                }
                ToHost::Finished { outcome } => (0, cwd, Some(exit_of(&outcome))),
                _ => return Err(unanswered().into()),
            };
        Ok(Process {
            // A container is in its engine's cgroup, not in ours.
            _cgroup_reports: self.capabilities().shows_host.then(|| CgroupReports::start(channel.sender())),
            shortage: None,
            channel,
            early_exit,
            over_memory: false,
            kernel_killed: false,
            pid,
            sandbox: Arc::downgrade(&self.0),
            cwd,
        })
    }

    fn record(&self, spawn: &Spawn) -> Result<()> {
        if !self.0.audit.is_on() {
            return Ok(());
        }
        let words = spawn.program.words();
        let argv: Vec<_> = words.iter().map(|word| word.to_string_lossy()).collect();
        let shell = matches!(spawn.program, Program::Shell { .. });
        let names: Vec<_> = spawn.env.iter().map(|(name, _)| name.to_string_lossy()).collect();
        self.0.audit.record(
            "command",
            || json!({"shell": shell, "argv": argv, "cwd": normalize(&self.resolve(&spawn.cwd)).to_string_lossy(), "env": names}),
        )
    }

    fn start_error(&self, stage: Stage, errno: i32, program: &str, cwd: &str) -> Error {
        let cause = describe(&io::Error::from_raw_os_error(errno));
        let workspace = self.workspace().display();
        // Of a path that the sandbox cannot see, "outside" is the more useful truth.
        let outside = !normalize(cwd.as_ref()).starts_with(self.workspace());
        match (stage, errno) {
            (Stage::DirectoryOutside | Stage::ChangeDirectory, _)
                if outside || stage == Stage::DirectoryOutside =>
            {
                ErrorCode::OutsideWorkspace
                    .because(format!("{cwd} is outside the workspace"))
                    .advise(format!("give a directory in {workspace}"))
            }
            (Stage::ChangeDirectory, _) => super::files::code_for(errno)
                .because(format!("cannot enter {cwd}: {cause}"))
                .advise(format!("give an existing directory in {workspace}")),
            (_, libc::EAGAIN | libc::EMFILE | libc::ENOSPC | libc::ENOMEM) => {
                ErrorCode::LimitReached.because(format!("cannot start {program}: {cause}")).advise(format!(
                    "stop some processes; --max-processes is {}",
                    self.policy().limits.processes
                ))
            }
            (_, libc::E2BIG) => ErrorCode::TooLarge
                .because("the command or one of its variables is longer than the kernel takes (128 KiB each)")
                .advise("write it to a file, and run that"),
            (Stage::Execute, libc::ENOENT) if program == SHELL => ErrorCode::NotFound
                .because("the sandbox has no shell")
                .advise("name a program to run, or choose an image that has sh with --image"),
            (Stage::Execute, libc::ENOENT) if program.contains([' ', '=']) => ErrorCode::NotFound
                .because(format!("{program}: command not found"))
                .advise("no shell reads it, so give each argument on its own, or use sh -c"),
            (Stage::Execute, libc::ENOENT) if !self.capabilities().shows_host => ErrorCode::NotFound
                .because(format!("{program}: command not found in the image, or its interpreter is not"))
                .advise("choose an image that has it with --image"),
            (Stage::Execute, libc::ENOENT) => ErrorCode::NotFound
                .because(format!("{program}: command not found in the sandbox, or its interpreter is not"))
                .advise(
                    "if it is installed outside /usr and the known toolchains, grant it with --readable-root",
                ),
            _ => super::files::code_for(errno).because(format!("cannot run {program}: {cause}")),
        }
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
    /// Fails if the sandbox has ended. Safe to cancel.
    pub async fn next(&mut self) -> Result<Event> {
        if let Some(exit) = self.early_exit.take() {
            return Ok(Event::Exited(exit));
        }
        loop {
            let message = self.channel.next().await?;
            let sandbox = || self.sandbox.upgrade().map(Sandbox);
            match message {
                ToHost::Data { stream, bytes } => return Ok(Event::Output(stream, bytes.0)),
                ToHost::WantsKeys => return Ok(Event::WantsKeys),
                ToHost::OutOfProcesses => sandbox()
                    .iter()
                    .for_each(|it| it.notices().add(WarningKind::Limit, &it.process_limit_words())),
                ToHost::KernelKilled => self.kernel_killed = true,
                ToHost::OverMemory => {
                    sandbox()
                        .iter()
                        .for_each(|it| it.notices().add(WarningKind::Limit, &it.memory_limit_words()));
                    self.over_memory = true;
                }
                ToHost::Exhausted { shortage } => {
                    self.warn(|policy| shortage.kill_words(policy));
                    self.shortage = Some(shortage.reason());
                }
                ToHost::RunningLow { shortage } => self.warn(|policy| shortage.warning_words(policy)),
                ToHost::Finished { outcome } => {
                    // It may have exited before the kill reached it.
                    let exit = if self.shortage.is_some() { Exit::KILLED } else { exit_of(&outcome) };
                    // The kernel kills one process. Where that was not the command's own, a shell has noticed.
                    if let Some(sandbox) =
                        sandbox().filter(|it| it.0.instance.take_memory_kill() || self.kernel_killed)
                    {
                        self.warn(|policy| match policy.limits.memory {
                            Some(_) => sandbox.memory_limit_words(),
                            None => Shortage::Memory.kill_words(policy),
                        });
                        self.over_memory = exit.code() == Exit::KILLED.code();
                    }
                    return Ok(Event::Exited(exit));
                }
                _ => return Ok(Event::Closed),
            }
        }
    }

    fn warn(&self, words: impl FnOnce(&Policy) -> String) {
        if let Some(sandbox) = self.sandbox.upgrade() {
            sandbox.notices.add(WarningKind::Limit, &words(&sandbox.policy));
        }
    }

    /// Kills it for what the host has written to `file` on its behalf.
    pub fn kill_for_space(&mut self, file: PathBuf) {
        let shortage = Shortage::Space { path: file };
        if self.shortage.replace(shortage.reason()).is_none() {
            self.warn(|policy| shortage.kill_words(policy));
            self.sender().stop(Duration::ZERO);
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

    /// The limit that has ended it, once it has exited.
    pub fn killed(&self) -> Option<Killed> {
        let timed_out = self.sender().has_timed_out().then_some(Killed::Timeout);
        timed_out.or(self.shortage).or(self.over_memory.then_some(Killed::MemoryLimit))
    }

    pub fn sender(&self) -> Sender {
        self.channel.sender()
    }
}

impl Sender {
    /// TERM for the whole tree, and KILL after `grace`.
    pub(crate) fn stop(&self, grace: Duration) {
        self.send(&ToGuest::Stop { grace_ms: grace.as_millis() as u32 });
    }
}
