//! The commands that run in a sandbox. Each outlives the call that started it, and has any number of readers.
//!
//! While a command's process runs, a timeout kills all that it started, and `kill` its process group. After that,
//! `kill` ends all that it has left.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Bytes;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::instance::Instance;
use super::reply::BodySender;
use super::rpc::RpcResult;
use super::user::User;
use super::warnings::{self, Listener};
use crate::e2b_wire::connect::{self, Code, Failure};
use crate::e2b_wire::process::{self as wire, End, Info, Input, Output, Selector, Size, Start, Update};
use crate::error::{ErrorCode, Result};
use crate::sandbox::{self, Event, Exit, Handle, Process, Stream};
use crate::session::hints::TAIL_BYTES;
use crate::sync::lock;

/// How long a kill waits to see the end. That comes after the output, which a reader may be holding up.
const KILL_TIMEOUT: Duration = Duration::from_secs(1);
/// The kernel's limit on one argument, without its NUL.
const MAX_ARGUMENT_BYTES: usize = (128 << 10) - 1;

/// Each stays until all that it started has ended, but callers see it only until its own end.
#[derive(Default)]
pub struct Table(Mutex<Vec<Arc<Command>>>);

pub struct Command {
    pub info: Info,
    has_terminal: bool,
    handle: Handle,
    /// Whether it takes input. Held while some is written, which keeps that in order.
    input_is_open: tokio::sync::Mutex<bool>,
    /// Each takes frames, and is told whether one is the last.
    readers: Mutex<Vec<mpsc::Sender<(Bytes, bool)>>>,
    /// Its own process has exited, and has left others that hold its output open. As on E2B, it ends with that.
    held_open: CancellationToken,
    /// It was killed or has timed out, so those others are not waited for.
    released: CancellationToken,
    ended: CancellationToken,
    /// It has left no process.
    closed: CancellationToken,
}

pub struct Reader {
    pid: u32,
    handle: Handle,
    held_open: CancellationToken,
    frames: mpsc::Receiver<(Bytes, bool)>,
}

impl Table {
    pub fn list(&self) -> Vec<Info> {
        lock(&self.0).iter().filter(|it| !it.ended.is_cancelled()).map(|it| it.info.clone()).collect()
    }

    /// The command line of a process that a caller has started, also if its command has left it behind.
    pub async fn any_process(&self) -> Result<Option<String>> {
        let all = lock(&self.0).clone();
        for command in all {
            if !command.ended.is_cancelled() {
                let config = &command.info.config;
                return Ok(Some(
                    config.args.last().filter(|it| !it.starts_with('-')).unwrap_or(&config.cmd).clone(),
                ));
            }
            let members = tokio::select! {
                () = command.closed.cancelled() => continue,
                members = command.handle.members() => members?,
            };
            if let Some((_, line)) = members.first.into_iter().next() {
                return Ok(Some(line));
            }
        }
        Ok(None)
    }

    pub fn find(&self, selector: Option<&Selector>) -> RpcResult<Arc<Command>> {
        let selector =
            selector.ok_or_else(|| Code::InvalidArgument.because("`process` needs a pid or a tag"))?;
        let is_it = |command: &&Arc<Command>| match selector {
            Selector::Pid(pid) => command.info.pid == *pid,
            Selector::Tag(tag) => command.info.tag.as_ref() == Some(tag),
        };
        lock(&self.0).iter().filter(|it| !it.ended.is_cancelled()).find(is_it).cloned().ok_or_else(|| {
            Code::NotFound.because(match selector {
                Selector::Pid(pid) => format!("process with pid {pid} not found"),
                Selector::Tag(tag) => format!("process with tag {tag:.100} not found"),
            })
        })
    }
}

/// The SDKs send a whole command line as the script of `bash -l -c`. One that is too long for an argument goes as
/// several, which the shell joins.
fn split_script(program: &str, arguments: &[String]) -> Option<Vec<String>> {
    let [flags @ .., dash_c, script] = arguments else { return None };
    let is_shell = matches!(program.rsplit('/').next(), Some("bash" | "sh"));
    let is_script = dash_c == "-c" && flags.iter().all(|it| it == "-l");
    if !is_shell || !is_script || script.len() <= MAX_ARGUMENT_BYTES {
        return None;
    }
    let (mut pieces, mut rest) = (Vec::new(), script.as_str());
    while !rest.is_empty() {
        let end = (1..=MAX_ARGUMENT_BYTES).rfind(|at| rest.is_char_boundary(*at))?;
        pieces.push(rest[..end].to_owned());
        rest = &rest[end..];
    }
    let joined = String::from_iter((1..=pieces.len()).map(|number| format!("${{{number}}}")));
    let own = [dash_c.clone(), format!("eval \"set --; {joined}\""), program.to_owned()];
    Some(flags.iter().cloned().chain(own).chain(pieces).collect())
}

fn command_for(start: &Start, user: &User) -> sandbox::Command {
    let config = &start.process;
    let split = split_script(&config.cmd, &config.args);
    let command = sandbox::Command::new(&config.cmd).args(split.as_ref().unwrap_or(&config.args));
    let command = user.command(command, config.cwd.as_deref().unwrap_or_default()).envs(&config.envs);
    match &start.pty {
        Some(pty) => command.terminal((pty.size.rows, pty.size.cols)),
        None => command.has_input(start.stdin != Some(false)),
    }
}

/// Starts a command, which is killed with all that it started if it runs for longer than `timeout`.
pub async fn start(
    instance: Arc<Instance>,
    start: Start,
    user: User,
    timeout: Option<Duration>,
) -> RpcResult<Reader> {
    let (command, warnings) = (command_for(&start, &user), instance.warnings.listen());
    let cwd = command.directory().to_owned();
    instance.session.copy_in().await?;
    let process = instance.session.start(command).await.map_err(|failure| match failure.error.code() {
        _ if failure.program_failed => Code::InvalidArgument.because(failure.error),
        ErrorCode::NotFound | ErrorCode::OutsideWorkspace => Code::InvalidArgument
            .because(format!("cwd '{}' does not exist, or cannot be entered", cwd.display())),
        _ => failure.error.into(),
    })?;
    let command = Arc::new(Command {
        has_terminal: start.pty.is_some(),
        info: Info { config: start.process, pid: process.pid, tag: start.tag },
        handle: process.handle.clone(),
        input_is_open: process.has_input.into(),
        readers: Mutex::default(),
        held_open: CancellationToken::new(),
        released: CancellationToken::new(),
        ended: CancellationToken::new(),
        closed: CancellationToken::new(),
    });
    lock(&instance.commands.0).push(command.clone());
    let reader = command.read();
    tokio::spawn(async move {
        // Not the command's own timer, since this clock stops while the sandbox is paused.
        let enforce_timeout = async {
            if let Some(timeout) = timeout {
                tokio::select! {
                    () = instance.runs_for(timeout) => {
                        command.handle.expire(Duration::ZERO).await;
                        command.released.cancel();
                    }
                    () = command.ended.cancelled() => {}
                }
            }
        };
        let relay = async {
            let _ = command.relay(&instance, process, warnings).await;
            lock(&instance.commands.0).retain(|other| !Arc::ptr_eq(other, &command));
            command.ended.cancel();
            command.closed.cancel();
            lock(&command.readers).clear();
        };
        tokio::join!(enforce_timeout, relay);
    });
    Ok(reader)
}

fn end_of(exit: Exit) -> End {
    match exit {
        Exit::Code(code) => {
            let status = format!("exit status {code}");
            End { exit_code: code.into(), exited: true, error: (code != 0).then(|| status.clone()), status }
        }
        Exit::Signal(signal) => {
            let status = match i32::from(signal) {
                libc::SIGKILL => "signal: killed".into(),
                libc::SIGTERM => "signal: terminated".into(),
                libc::SIGINT => "signal: interrupt".into(),
                libc::SIGSEGV => "signal: segmentation fault".into(),
                other => format!("signal: {other}"),
            };
            End { exit_code: -1, exited: false, error: Some(status.clone()), status }
        }
    }
}

pub fn update(event: wire::Event) -> Update {
    Update { event: Some(event) }
}

impl Command {
    /// Gets the output from now on. Output that has no reader is dropped, as on E2B.
    pub fn read(&self) -> Reader {
        let (sender, frames) = mpsc::channel(2);
        let mut readers = lock(&self.readers);
        readers.retain(|reader| !reader.is_closed());
        readers.push(sender);
        Reader { pid: self.info.pid, handle: self.handle.clone(), held_open: self.held_open.clone(), frames }
    }

    /// Returns when all of its processes have ended.
    async fn relay(&self, instance: &Instance, mut process: Process, mut warnings: Listener) -> Result<()> {
        let (mut tail, mut exited) = (Vec::new(), None);
        let exit = loop {
            let over = async move {
                let Some(exit) = exited else { return std::future::pending().await };
                let held = async {
                    self.held_open.cancel();
                    self.released.cancelled().await;
                };
                tokio::select! { biased; () = self.handle.output_ended() => exit, () = held => exit }
            };
            tokio::select! {
                biased;
                exit = over => break exit,
                lines = warnings.next() => self.warn(lines).await,
                event = process.next() => match event? {
                    Event::Output(stream, bytes) => {
                        if stream == Stream::Stderr {
                            tail.extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
                            tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
                        }
                        self.output(stream, bytes).await;
                    }
                    Event::Exited(exit) => exited = Some(exit),
                    Event::Closed => match exited {
                        Some(exit) => break exit,
                        None => return Ok(()),
                    },
                    Event::WantsKeys => {}
                },
            }
        };
        if !instance.is_alive() {
            return Ok(());
        }
        self.ended.cancel();
        instance.session.sandbox().gateway().catch_up().await;
        let hints = (exit != Exit::Code(0)).then(|| warnings::hints(&instance.session, &{ tail })).flatten();
        for lines in hints.into_iter().chain({ warnings }.rest()) {
            self.warn(lines).await;
        }
        self.broadcast(|| connect::message(&update(wire::Event::End(end_of(exit)))), true).await;
        lock(&self.readers).clear();
        // Dropping `process` would kill what it left in the background.
        while !matches!(process.next().await?, Event::Closed) {}
        Ok(())
    }

    async fn warn(&self, lines: String) {
        self.output(
            Stream::Stderr,
            if self.has_terminal { lines.replace('\n', "\r\n") } else { lines }.into(),
        )
        .await;
    }

    async fn output(&self, stream: Stream, bytes: Vec<u8>) {
        let kind = match stream {
            _ if self.has_terminal => Output::Pty,
            Stream::Stdout => Output::Stdout,
            Stream::Stderr | Stream::Terminal => Output::Stderr,
        };
        self.broadcast(move || kind(wire::Bytes(bytes)).frame(), false).await;
    }

    /// Waits for the slowest reader, so the command does too.
    async fn broadcast(&self, encode: impl FnOnce() -> Vec<u8>, is_last: bool) {
        let readers = Vec::from_iter(lock(&self.readers).iter().filter(|it| !it.is_closed()).cloned());
        if !readers.is_empty() {
            let frame = Bytes::from(encode());
            for reader in readers {
                let _ = reader.send((frame.clone(), is_last)).await;
            }
        }
    }

    pub async fn write(&self, input: Input) -> RpcResult<()> {
        let bytes = match (input, self.has_terminal) {
            (Input::Stdin(bytes), false) | (Input::Pty(bytes), true) => bytes.0,
            (_, true) => {
                return Err(Code::FailedPrecondition.because("it has a terminal; send the input to the pty"));
            }
            (_, false) => {
                return Err(Code::FailedPrecondition.because("it has no terminal; send the input to stdin"));
            }
        };
        let is_open = self.input_is_open.lock().await;
        if !*is_open {
            return Err(Code::FailedPrecondition
                .because("its stdin is not enabled or closed; start it with stdin on"));
        }
        let written = self.handle.write(&bytes, None).await;
        written.map_err(|_| Code::FailedPrecondition.because("it has ended, or has closed its stdin"))
    }

    pub async fn close_input(&self) -> RpcResult<()> {
        if self.has_terminal {
            return Err(Code::FailedPrecondition.because("it has a terminal; send Ctrl+D (0x04) to the pty"));
        }
        *self.input_is_open.lock().await = false;
        self.handle.end_input();
        Ok(())
    }

    pub fn resize(&self, size: &Size) -> RpcResult<()> {
        if !self.has_terminal {
            return Err(Code::FailedPrecondition.because("it has no terminal to resize"));
        }
        self.handle.resize((size.rows, size.cols));
        Ok(())
    }

    /// Signals its whole group, since the command itself is often only the shell.
    pub async fn signal(&self, signal: i32) {
        self.handle.signal(signal, true);
        if self.held_open.is_cancelled() && signal == libc::SIGKILL {
            self.handle.kill_background();
        }
        self.released.cancel();
        if signal == libc::SIGKILL {
            let _ = tokio::time::timeout(KILL_TIMEOUT, self.ended.cancelled()).await;
        }
    }
}

impl Reader {
    /// Fails when the time that the command was started with is up, unless it has ended by then.
    pub fn deadline<F: Future<Output = Failure>>(
        &self,
        of_call: F,
    ) -> impl Future<Output = Failure> + use<F> {
        let (handle, held_open) = (self.handle.clone(), self.held_open.clone());
        async move {
            let failure = of_call.await;
            if handle.has_ended_in_time().await {
                held_open.cancelled().await;
            }
            failure
        }
    }

    pub async fn copy_to(mut self, sink: BodySender) -> RpcResult<()> {
        sink.send(connect::message(&update(wire::Event::Start { pid: self.pid }))).await;
        while let Some((frame, is_last)) = self.frames.recv().await {
            sink.send(frame).await;
            if is_last {
                return Ok(());
            }
        }
        // Newer SDKs ask whether the sandbox is there, and then say this themselves. Older ones pass it on.
        Err(Code::Unavailable
            .because("the sandbox was killed or reached its end of life before the command ended"))
    }
}
