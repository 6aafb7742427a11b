//! A command: the one description of what a sandbox is to run.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use crate::guest::wire::{Attach, Program, Spawn, Terminal, TerminalSize};
use crate::plan::Plan;
use crate::policy::Policy;
use crate::policy::paths::normalize;

/// Without these, a Python server's output would sit in its buffer, git would wait in an editor, and npm's
/// look for a newer self would be reported as a denied connection.
const UNATTENDED: &[(&str, &str)] =
    &[("PYTHONUNBUFFERED", "1"), ("GIT_EDITOR", "true"), ("npm_config_update_notifier", "false")];

/// A program to run in a sandbox.
#[derive(Clone)]
#[must_use]
pub struct Command {
    pub(super) spawn: Spawn,
    pub(super) timeout: Option<Duration>,
    input: Vec<u8>,
}

impl Command {
    /// A program, which is looked for on the sandbox's `PATH`. No shell sees its arguments.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self::of(Program::Argv { argv: vec![program.as_ref().into()] })
    }

    /// A script for bash, or for sh where there is no bash.
    pub fn shell(script: impl AsRef<OsStr>) -> Self {
        Self::script(script).arg("sh")
    }

    /// A program with its arguments, which may be empty.
    pub(crate) fn from_argv(argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self::of(Program::Argv { argv: Vec::new() }).args(argv)
    }

    pub(crate) fn interactive_shell() -> Self {
        Self::of(Program::Shell { args: Vec::new() })
    }

    /// Like [`Self::shell`], but the shell keeps its own name as `$0`.
    pub(crate) fn script(script: impl AsRef<OsStr>) -> Self {
        Self::interactive_shell().args(["-c", "--"]).arg(script)
    }

    fn of(program: Program) -> Self {
        let spawn = Spawn {
            program,
            cwd: ".".into(),
            cwd_within: None,
            env: Vec::new(),
            stdin: Attach::Channel,
            stdout: Attach::Channel,
            stderr: Attach::Channel,
            terminal: None,
            user: None,
            has_job_control: false,
        };
        Self::from_spawn(spawn)
    }

    pub(super) fn from_spawn(spawn: Spawn) -> Self {
        Self { spawn, timeout: None, input: Vec::new() }
    }

    /// Adds arguments. For a script, the first is `$1`.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.words_mut().extend(args.into_iter().map(|arg| OsString::from(arg.as_ref())));
        self
    }

    /// Adds one argument.
    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    /// Where to run it; by default, and for a relative path, the workspace.
    pub fn cwd(mut self, directory: impl Into<PathBuf>) -> Self {
        self.spawn.cwd = directory.into();
        self
    }

    /// Sets a variable. Its value is never logged.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.spawn.env.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// What it reads first on stdin.
    pub fn input(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { input: bytes.into(), ..self }
    }

    /// Kills it, and all that it started, after this long. There is no limit by default.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: Some(limit), ..self }
    }

    /// Refuses to start if the directory, with its links resolved, is not in `top`.
    pub(crate) fn cwd_within(mut self, top: &Path) -> Self {
        self.spawn.cwd_within = Some(top.into());
        self
    }

    pub(crate) fn envs(self, all: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>) -> Self {
        all.into_iter().fold(self, |command, (name, value)| command.env(name, value))
    }

    /// Sets the variables for a program that nobody watches, but for those that the operator has set.
    pub(crate) fn unattended(self, policy: &Policy) -> Self {
        self.envs(UNATTENDED.iter().copied().filter(|(name, _)| !policy.env.contains_key(OsStr::new(name))))
    }

    /// Without input, its stdin is /dev/null.
    pub(crate) fn has_input(mut self, has_input: bool) -> Self {
        self.spawn.stdin = if has_input { Attach::Channel } else { Attach::Null };
        self
    }

    /// Sends stderr wherever stdout goes, which keeps the two in order.
    pub(crate) fn merge_stderr(mut self) -> Self {
        self.spawn.stderr = Attach::Stdout;
        self
    }

    /// Gives it a terminal of so many rows and columns, for all three streams.
    pub(crate) fn terminal(self, size: (u16, u16)) -> Self {
        self.attach([Attach::Terminal; 3], || size)
    }

    /// Connects stdin, stdout and stderr each in its own way.
    pub(crate) fn attach(
        mut self,
        [stdin, stdout, stderr]: [Attach; 3],
        size: impl FnOnce() -> (u16, u16),
    ) -> Self {
        let terminal = [stdin, stdout].contains(&Attach::Terminal).then(size).map(|(rows, columns)| {
            Terminal { size: TerminalSize { rows, columns }, raw_output: stdin != stdout }
        });
        self.spawn = Spawn { stdin, stdout, stderr, terminal, ..self.spawn };
        self
    }

    /// Lets Ctrl-Z stop it. Its caller must follow [`Handle::stops`](super::Handle::stops), and continue it.
    pub(crate) fn with_job_control(mut self) -> Self {
        self.spawn.has_job_control = true;
        self
    }

    /// Runs it as `USER[:GROUP]`, each a name or a number, with that account's groups and `HOME`. It takes root.
    pub(crate) fn user(mut self, user: Option<&str>) -> Self {
        self.spawn.user = user.map(String::from);
        self
    }

    pub(crate) fn take_input(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.input)
    }

    pub(crate) fn is_shell(&self) -> bool {
        matches!(self.spawn.program, Program::Shell { .. })
    }

    /// The program and its arguments, or the shell's arguments.
    pub(crate) fn words(&self) -> &[OsString] {
        let (Program::Argv { argv: words } | Program::Shell { args: words }) = &self.spawn.program;
        words
    }

    pub(crate) fn words_mut(&mut self) -> &mut Vec<OsString> {
        let (Program::Argv { argv: words } | Program::Shell { args: words }) = &mut self.spawn.program;
        words
    }

    pub(crate) fn directory(&self) -> &Path {
        &self.spawn.cwd
    }

    /// The value that it sets for a variable.
    pub(crate) fn variable(&self, name: &str) -> Option<&OsString> {
        self.spawn.env.iter().rfind(|(it, _)| it == name).map(|(_, value)| value)
    }

    /// Of its variables, only the names.
    pub(crate) fn audit_fields(&self, plan: &Plan) -> Value {
        let argv: Vec<_> = self.words().iter().map(|word| word.to_string_lossy()).collect();
        let names: Vec<_> = self.spawn.env.iter().map(|(name, _)| name.to_string_lossy()).collect();
        let cwd = normalize(&plan.resolve(self.directory()));
        json!({"shell": self.is_shell(), "argv": argv, "cwd": cwd.to_string_lossy(), "env": names})
    }
}

impl From<Command> for Spawn {
    fn from(command: Command) -> Self {
        command.spawn
    }
}
