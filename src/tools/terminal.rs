//! The `terminal` tools: commands in the foreground and in the background.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::running::{DEFAULT_TIMEOUT, MAX_TIMEOUT, kill_words, time_limit};
use super::{Call, NoArguments, Registry, Reply, SideEffect, append_line, info, is_zero, seconds, shown};
use crate::backend::Capabilities;
use crate::choice::Word;
use crate::error::{Error, Result, printable};
use crate::plan::Workspace;
use crate::policy::Policy;
use crate::sandbox::{Command, Killed};
use crate::session::jobs::{Job, State};
use crate::session::log::REPLY_CHARACTERS;

pub(super) fn register(
    registry: &mut Registry,
    policy: &Policy,
    can: &Capabilities,
    yield_after: Option<Duration>,
) {
    let yields = yield_after.map_or(String::new(), |after| {
        format!(
            " After {} s it returns `running: true` and goes on; follow it with read_output.",
            after.as_secs_f64()
        )
    });
    let has_loopback = can.workspace != Workspace::InPlace;
    let lasting = if has_loopback { "a dev server" } else { "a long build" };
    let run = format!(
        "Run a shell command (bash) in the sandbox and wait for it. Returns its exit code, and stdout and stderr in \
         order. Each call is a new shell. Long output keeps its head and tail; read_output has the rest.{yields} For \
         {lasting} or a REPL use start_process. {}",
        info::summary(policy, can)
    );
    registry.add("run_command", SideEffect::Execute, run, run_command);
    let start = format!(
        "Start a shell command in the background, such as {lasting} or a REPL, and return at once. It runs \
         until it exits or is stopped. Use read_output, send_input and stop_process with its id."
    );
    registry.add("start_process", SideEffect::Execute, start, start_process);
    let read = "Read a process's output from a byte offset. Pass the returned `next_offset` as `since` to go on. A \
                process keeps its newest 8 MiB.";
    registry.add("read_output", SideEffect::ReadOnly, read, read_output);
    let send = "Write text to the input of a process from start_process. End a line with \\n.";
    registry.add("send_input", SideEffect::Execute, send, send_input);
    let stop = "Stop a process and all that it started: TERM, then KILL after 2 s.";
    registry.add("stop_process", SideEffect::Destructive, stop, stop_process);
    let list = "List the running processes and the most recent ended ones.";
    registry.add("list_processes", SideEffect::ReadOnly, list, list_processes);
    let expose = if has_loopback {
        "Make a server in the sandbox reachable from the user's machine, and return the URL to give them. \
         Commands in the sandbox need no such thing: they reach it at localhost."
    } else {
        "Always fails here: this sandbox has no network, not even a loopback."
    };
    registry.add("expose_port", SideEffect::Additive, expose, expose_port);
    info::register(registry);
}

/// How a job is doing, as every result says it.
#[derive(Serialize, JsonSchema)]
struct Status {
    running: bool,
    /// Null while it runs, and if Tideyard killed it.
    exit_code: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    killed: Option<Word<Killed>>,
    #[serde(skip)]
    hints: Vec<String>,
}

impl Status {
    fn of(state: &State) -> Self {
        let ending = state.ending.as_ref();
        Self {
            running: ending.is_none(),
            exit_code: ending.filter(|it| it.killed.is_none()).map(|it| it.exit.code()),
            killed: ending.and_then(|it| it.killed).map(Word),
            hints: ending.map(|it| it.hints.clone()).unwrap_or_default(),
        }
    }

    fn words(&self) -> String {
        match (self.killed, self.exit_code) {
            (Some(Word(killed)), _) => kill_words(killed).into(),
            (None, Some(code)) => format!("exit code {code}"),
            (None, None) => "running".into(),
        }
    }
}

fn shell(call: &Call, script: &str, env: Option<BTreeMap<String, String>>) -> Result<Command> {
    if script.trim().is_empty() {
        return Err(Error::invalid("`command` is empty"));
    }
    Ok(Command::script(script)
        .unattended(call.session.policy())
        .envs(env.into_iter().flatten())
        .merge_stderr())
}

#[derive(Deserialize, JsonSchema)]
struct RunCommand {
    command: String,
    /// A directory in the workspace; its root by default.
    cwd: Option<String>,
    /// Kill it after this long: 120 by default, at most 3600.
    timeout_seconds: Option<f64>,
    /// Its whole input; none by default.
    stdin: Option<String>,
    /// Extra variables.
    env: Option<BTreeMap<String, String>>,
}

#[derive(Serialize, JsonSchema)]
struct Ran {
    #[serde(flatten)]
    status: Status,
    cwd: String,
    output: String,
    process_id: String,
    /// In seconds.
    execution_time: f64,
    #[serde(skip_serializing_if = "is_zero")]
    omitted_bytes: u64,
    /// Where read_output goes on, if there is more.
    #[serde(skip_serializing_if = "Option::is_none")]
    next_offset: Option<u64>,
}

impl Reply for Ran {
    fn text(&self) -> String {
        let status = match self.next_offset.filter(|_| self.status.running) {
            Some(since) => format!(
                "[still running; go on with read_output(process_id=\"{}\", since={since}, wait_seconds=40)]",
                self.process_id
            ),
            None => format!("[{}]", self.status.words()),
        };
        append_line(self.output.clone(), &status)
    }

    fn warnings(&self) -> &[String] {
        &self.status.hints
    }
}

async fn run_command(mut call: Call, args: RunCommand) -> Result<Ran> {
    let timeout = time_limit(args.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT))?;
    let command = shell(&call, &args.command, args.env)?.has_input(args.stdin.is_some());
    let job = call.start_job(&args.command, command, args.cwd, Some(timeout)).await?;
    args.stdin.into_iter().for_each(|text| job.feed(text.into_bytes()));
    call.attend(&job, call.context.yield_after).await?;

    let execution_time = job.elapsed().as_secs_f64();
    let state = job.state();
    let status = Status::of(&state);
    let note =
        |since| format!("; read_output(process_id=\"{}\", since={since}) has what is still kept", job.id);
    let clip = state.stdout.clip(REPLY_CHARACTERS, note);
    Ok(Ran {
        next_offset: (status.running || clip.omitted > 0).then_some(clip.next_offset),
        status,
        cwd: shown(&job.cwd),
        output: clip.text,
        process_id: job.id.clone(),
        execution_time,
        omitted_bytes: clip.omitted,
    })
}

#[derive(Deserialize, JsonSchema)]
struct StartProcess {
    command: String,
    /// A directory in the workspace; its root by default.
    cwd: Option<String>,
    /// Extra variables.
    env: Option<BTreeMap<String, String>>,
    /// Give it a terminal, for programs that prompt or that buffer their output without one.
    pty: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
struct Started {
    process_id: String,
    cwd: String,
    running: bool,
}

impl Reply for Started {
    fn text(&self) -> String {
        format!("Started {} in {}.", self.process_id, self.cwd)
    }
}

async fn start_process(mut call: Call, args: StartProcess) -> Result<Started> {
    let mut command = shell(&call, &args.command, args.env)?;
    if args.pty == Some(true) {
        command = command.terminal((40, 120));
    }
    let job = call.start_job(&args.command, command, args.cwd, None).await?;
    let running = job.state().ending.is_none();
    Ok(Started { process_id: job.id.clone(), cwd: shown(&job.cwd), running })
}

#[derive(Deserialize, JsonSchema)]
struct ReadOutput {
    process_id: String,
    /// A byte offset; 0 by default.
    since: Option<u64>,
    /// How long to wait for new output or the exit; 0 by default.
    wait_seconds: Option<f64>,
}

#[derive(Serialize, JsonSchema)]
struct Output {
    output: String,
    next_offset: u64,
    #[serde(flatten)]
    status: Status,
    #[serde(skip_serializing_if = "is_zero")]
    dropped_bytes: u64,
    #[serde(skip)]
    unread: u64,
}

impl Reply for Output {
    fn text(&self) -> String {
        let dropped = match self.dropped_bytes {
            0 => String::new(),
            count => format!("[{count} earlier bytes are no longer kept]\n"),
        };
        let more =
            if self.unread > 0 { format!("; {} more bytes are waiting", self.unread) } else { String::new() };
        append_line(
            dropped + &self.output,
            &format!("[{}; next_offset {}{more}]", self.status.words(), self.next_offset),
        )
    }

    fn warnings(&self) -> &[String] {
        if self.unread == 0 { &self.status.hints } else { &[] }
    }
}

async fn read_output(call: Call, args: ReadOutput) -> Result<Output> {
    let wait =
        seconds("wait_seconds", args.wait_seconds.unwrap_or_default().min(MAX_TIMEOUT), 0.0..=MAX_TIMEOUT)?;
    let job = call.session.jobs()?.get(&args.process_id)?;
    let (since, end) = (args.since.unwrap_or_default(), job.state().stdout.end());
    if since > end {
        return Err(Error::invalid(format!(
            "`since` is {since}, but {} has written {end} bytes; pass a `next_offset`",
            job.id
        )));
    }
    if !wait.is_zero() {
        let news = job.until(|state| state.ending.is_some() || state.stdout.page(since).next_offset > since);
        call.wait(&job, Some(call.context.yield_after.map_or(wait, |cap| cap.min(wait))), news).await;
    }
    let state = job.state();
    let page = state.stdout.page(since);
    Ok(Output {
        unread: state.stdout.end() - page.next_offset,
        output: page.text,
        next_offset: page.next_offset,
        status: Status::of(&state),
        dropped_bytes: page.dropped,
    })
}

#[derive(Deserialize, JsonSchema)]
struct SendInput {
    process_id: String,
    text: String,
    /// End the input afterwards (on a terminal, Ctrl-D).
    close: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
struct Sent {
    /// In bytes.
    sent: usize,
}

impl Reply for Sent {
    fn text(&self) -> String {
        format!("Sent {} bytes.", self.sent)
    }
}

async fn send_input(call: Call, args: SendInput) -> Result<Sent> {
    call.session
        .jobs()?
        .get(&args.process_id)?
        .send_input(args.text.as_bytes(), args.close == Some(true))
        .await?;
    Ok(Sent { sent: args.text.len() })
}

#[derive(Deserialize, JsonSchema)]
struct StopProcess {
    process_id: String,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum StopStatus {
    Stopped,
    AlreadyExited,
}

#[derive(Serialize, JsonSchema)]
struct Stopped {
    status: StopStatus,
}

impl Reply for Stopped {
    fn text(&self) -> String {
        match self.status {
            StopStatus::Stopped => "Stopped.".into(),
            StopStatus::AlreadyExited => "It had already exited.".into(),
        }
    }
}

async fn stop_process(call: Call, args: StopProcess) -> Result<Stopped> {
    let stopped = call.session.jobs()?.get(&args.process_id)?.stop().await?;
    Ok(Stopped { status: if stopped { StopStatus::Stopped } else { StopStatus::AlreadyExited } })
}

#[derive(Serialize, JsonSchema)]
struct Listed {
    process_id: String,
    command: String,
    cwd: String,
    #[serde(flatten)]
    status: Status,
}

#[derive(Serialize, JsonSchema)]
struct Processes {
    processes: Vec<Listed>,
}

impl Reply for Processes {
    fn text(&self) -> String {
        let line = |it: &Listed| {
            format!("{} [{}] {:.120}", it.process_id, it.status.words(), printable(&it.command))
        };
        let lines: Vec<String> = self.processes.iter().map(line).collect();
        if lines.is_empty() { "No processes.".into() } else { lines.join("\n") }
    }
}

async fn list_processes(call: Call, _: NoArguments) -> Result<Processes> {
    let describe = |job: &Job| Listed {
        process_id: job.id.clone(),
        command: job.command.clone(),
        cwd: shown(&job.cwd),
        status: Status::of(&job.state()),
    };
    Ok(Processes { processes: call.session.jobs()?.all().iter().map(|job| describe(job)).collect() })
}

#[derive(Deserialize, JsonSchema)]
struct ExposePort {
    port: u16,
}

#[derive(Serialize, JsonSchema)]
struct Exposed {
    url: String,
}

impl Reply for Exposed {
    fn text(&self) -> String {
        self.url.clone()
    }
}

async fn expose_port(call: Call, args: ExposePort) -> Result<Exposed> {
    Ok(Exposed { url: format!("http://{}", call.session.expose_port(args.port).await?) })
}
