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
use crate::sandbox::{Command, Killed, Members};
use crate::session::jobs::State;
use crate::session::log::{Page, REPLY_CHARACTERS};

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
    let list = "List the running processes and the most recent ended ones, with the daemons that those and run_code have left.";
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
}

impl Status {
    fn of(state: &State) -> Self {
        let ending = state.ending.as_ref();
        Self {
            running: ending.is_none(),
            exit_code: ending.filter(|it| it.killed.is_none()).map(|it| it.exit.code()),
            killed: ending.and_then(|it| it.killed).map(Word),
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

fn hints(state: &State) -> Vec<String> {
    state.ending.iter().flat_map(|ending| ending.hints.clone()).collect()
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

async fn run_command(mut call: Call, args: RunCommand) -> Result<Reply<Ran>> {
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
    let last_line = match status.running {
        true => format!(
            "[still running; go on with read_output(process_id=\"{}\", since={}, wait_seconds=40)]",
            job.id, clip.next_offset
        ),
        false => format!("[{}]", status.words()),
    };
    let ran = Ran {
        next_offset: (status.running || clip.omitted > 0).then_some(clip.next_offset),
        status,
        cwd: shown(&job.cwd),
        output: clip.text,
        process_id: job.id.clone(),
        execution_time,
        omitted_bytes: clip.omitted,
    };
    Ok(Reply::new(append_line(ran.output.clone(), &last_line), ran).with_warnings(hints(&state)))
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

async fn start_process(mut call: Call, args: StartProcess) -> Result<Reply<Started>> {
    let mut command = shell(&call, &args.command, args.env)?;
    if args.pty == Some(true) {
        command = command.terminal((40, 120));
    }
    let job = call.start_job(&args.command, command, args.cwd, None).await?;
    let running = job.state().ending.is_none();
    let (process_id, cwd) = (job.id.clone(), shown(&job.cwd));
    Ok(Reply::new(format!("Started {process_id} in {cwd}."), Started { process_id, cwd, running }))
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
}

async fn read_output(call: Call, args: ReadOutput) -> Result<Reply<Output>> {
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
    let Page { text: output, next_offset, dropped } = state.stdout.page(since);
    let (status, unread) = (Status::of(&state), state.stdout.end() - next_offset);
    let gap = match dropped {
        0 => String::new(),
        count => format!("[{count} earlier bytes are no longer kept]\n"),
    };
    let more = if unread > 0 { format!("; {unread} more bytes are waiting") } else { String::new() };
    let text = append_line(gap + &output, &format!("[{}; next_offset {next_offset}{more}]", status.words()));
    let reply = Reply::new(text, Output { output, next_offset, status, dropped_bytes: dropped });
    Ok(if unread == 0 { reply.with_warnings(hints(&state)) } else { reply })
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

async fn send_input(call: Call, args: SendInput) -> Result<Reply<Sent>> {
    let (job, sent) = (call.session.jobs()?.get(&args.process_id)?, args.text.len());
    job.send_input(args.text.as_bytes(), args.close == Some(true)).await?;
    Ok(Reply::new(format!("Sent {sent} bytes."), Sent { sent }))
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

async fn stop_process(call: Call, args: StopProcess) -> Result<Reply<Stopped>> {
    Ok(match call.session.jobs()?.get(&args.process_id)?.stop().await? {
        true => Reply::new("Stopped.", Stopped { status: StopStatus::Stopped }),
        false => Reply::new("It had already exited.", Stopped { status: StopStatus::AlreadyExited }),
    })
}

#[derive(Serialize, JsonSchema)]
struct Listed {
    process_id: String,
    command: String,
    cwd: String,
    #[serde(flatten)]
    status: Status,
    /// What it has left running after its own end, up to 20. stop_process ends them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    background: Vec<Daemon>,
}

#[derive(Serialize, JsonSchema)]
struct Daemon {
    pid: u32,
    command: String,
}

#[derive(Serialize, JsonSchema)]
struct ListedContext {
    context: String,
    /// What its cells have started, up to 20. A restart of the context ends them.
    background: Vec<Daemon>,
}

#[derive(Serialize, JsonSchema)]
struct Processes {
    processes: Vec<Listed>,
    /// Those of run_code that have something running.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    contexts: Vec<ListedContext>,
}

/// Adds a line for each.
fn daemons(left: Members, lines: &mut Vec<String>) -> Vec<Daemon> {
    lines.extend(left.first.iter().map(|(pid, command)| format!("  pid {pid}: {:.120}", printable(command))));
    left.first.into_iter().map(|(pid, command)| Daemon { pid, command }).collect()
}

async fn list_processes(call: Call, _: NoArguments) -> Result<Reply<Processes>> {
    let (mut processes, mut lines) = (Vec::new(), Vec::new());
    for job in call.session.jobs()?.all() {
        let left = job.background().await?;
        let status = Status::of(&job.state());
        lines.push(format!("{} [{}] {:.120}", job.id, status.words(), printable(&job.command)));
        if left.count > 0 {
            lines.push(format!("  {} still running, which stop_process(\"{}\") ends:", left.count, job.id));
        }
        processes.push(Listed {
            process_id: job.id.clone(),
            command: job.command.clone(),
            cwd: shown(&job.cwd),
            status,
            background: daemons(left, &mut lines),
        });
    }
    let mut contexts = Vec::new();
    for context in call.session.contexts().all() {
        let left = context.background().await?;
        if left.count > 0 {
            let (name, count) = (printable(&context.id), left.count);
            lines.push(format!("run_code's context {name} has {count} running, which its `restart` ends:"));
            contexts.push(ListedContext { context: context.id, background: daemons(left, &mut lines) });
        }
    }
    let text = if lines.is_empty() { "No processes.".into() } else { lines.join("\n") };
    Ok(Reply::new(text, Processes { processes, contexts }))
}

#[derive(Deserialize, JsonSchema)]
struct ExposePort {
    port: u16,
}

#[derive(Serialize, JsonSchema)]
struct Exposed {
    url: String,
}

async fn expose_port(call: Call, args: ExposePort) -> Result<Reply<Exposed>> {
    let url = format!("http://{}", call.session.expose_port(args.port).await?);
    Ok(Reply::new(url.clone(), Exposed { url }))
}
