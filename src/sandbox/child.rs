//! A running command, as a Rust program holds it: its streams and its end.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf};
use tokio::sync::watch;

use super::Sandbox;
use super::command::Command;
use super::process::{BRIEF_GRACE, Event, Exit, KILL_TIMEOUT, Killed, OUTPUT_LIMIT, Process};
use crate::error::{Error, ErrorCode, Result};
use crate::guest::wire::{CHUNK, Stream, ToGuest};
use crate::link::{Link, Sender};

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExitStatus {
    /// As a shell reports it: 128+N for signal N.
    pub code: i32,
    /// Set if Tideyard killed it.
    pub killed: Option<Killed>,
}

impl ExitStatus {
    /// Whether it exited by itself, with 0.
    pub fn success(self) -> bool {
        self.code == 0 && self.killed.is_none()
    }
}

/// All that a command wrote, and how it ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// What it wrote to stdout.
    pub stdout: Vec<u8>,
    /// What it wrote to stderr.
    pub stderr: Vec<u8>,
}

/// A running command. Dropping it before the command has ended kills that, and all that it started.
///
/// As with pipes, the command waits while its output is not read. Drop a stream to discard it; after a
/// kill, one that is not read for a second is ended. The streams end when the command does; what it left
/// in the background runs on, unheard.
#[non_exhaustive]
pub struct Child {
    /// Dropping it ends the input.
    pub stdin: Option<ChildInput>,
    /// Its standard output.
    pub stdout: Option<ChildOutput>,
    /// Its standard error.
    pub stderr: Option<ChildOutput>,
    sender: Sender,
    state: watch::Sender<State>,
    sandbox: Sandbox,
}

#[derive(Default)]
struct State {
    doomed: Option<Killed>,
    ending: Option<Result<ExitStatus>>,
}

/// A [`Child`]'s stdin.
pub struct ChildInput(pub(crate) DuplexStream);

/// A [`Child`]'s stdout or stderr.
pub struct ChildOutput(pub(crate) DuplexStream);

impl Sandbox {
    /// Runs a command to its end. It is killed if it writes more than 256 MiB to one stream.
    pub async fn run(&self, command: Command) -> Result<Output> {
        let mut child = self.spawn(command).await?;
        child.stdin = None;
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let (stdout, stderr) = tokio::try_join!(child.collect(stdout), child.collect(stderr))?;
        let mut status = child.wait().await?;
        // It may have exited before the kill reached it.
        if stdout.len().max(stderr.len()) as u64 > OUTPUT_LIMIT {
            status.killed = Some(Killed::OutputLimit);
        }
        Ok(Output { status, stdout, stderr })
    }

    /// Starts a command, and returns its streams.
    pub async fn spawn(&self, command: Command) -> Result<Child> {
        let process = self.start(command.spawn).await?;
        let [(stdin, input), (stdout, out), (stderr, errors)] = [(); 3].map(|()| tokio::io::duplex(CHUNK));
        let child = Child {
            stdin: Some(ChildInput(stdin)),
            stdout: Some(ChildOutput(stdout)),
            stderr: Some(ChildOutput(stderr)),
            sender: process.sender(),
            state: watch::Sender::default(),
            sandbox: self.clone(),
        };
        let (sender, state, link) = (process.sender(), child.state.clone(), self.0.link.clone());
        tokio::spawn(async move {
            let limit = async {
                if let Some(timeout) = command.timeout {
                    tokio::time::sleep(timeout).await;
                    sender.expire(BRIEF_GRACE);
                    if !sender.has_ended_in_time().await {
                        state.send_modify(|state| _ = state.doomed.get_or_insert(Killed::Timeout));
                    }
                }
            };
            // A process may be stuck in the kernel, or the guest may not report its end.
            let give_up = async {
                drop(state.subscribe().wait_for(|state| state.doomed.is_some()).await);
                tokio::time::sleep(BRIEF_GRACE + KILL_TIMEOUT).await;
                state.send_modify(|state| {
                    let code = Exit::KILLED.code().into();
                    state.ending.get_or_insert(Ok(ExitStatus { code, killed: state.doomed }));
                });
            };
            let attend = async {
                tokio::join!(limit, feed(&sender, command.input, input));
                std::future::pending().await
            };
            tokio::select! {
                () = follow(process, [out, errors], &state, &link) => {}
                () = attend => {}
                () = give_up => {}
            }
        });
        Ok(child)
    }
}

fn kill(state: &watch::Sender<State>, sender: &Sender, reason: Killed) {
    if state.borrow().ending.is_none() {
        state.send_modify(|state| _ = state.doomed.get_or_insert(reason));
        sender.stop(BRIEF_GRACE);
    }
}

async fn feed(sender: &Sender, mut bytes: Vec<u8>, mut input: DuplexStream) {
    while sender.write(&bytes, None).await.is_ok() {
        bytes = Vec::with_capacity(CHUNK);
        if !input.read_buf(&mut bytes).await.is_ok_and(|length| length > 0) {
            return sender.send(&ToGuest::EndOfInput);
        }
    }
}

async fn follow(mut process: Process, outputs: [DuplexStream; 2], state: &watch::Sender<State>, link: &Link) {
    let mut outputs = Some(outputs);
    // Output that nobody reads must not hide the end of a command that was killed.
    let given_up = || async {
        let mut state = state.subscribe();
        tokio::select! {
            () = async { drop(state.wait_for(|state| state.doomed.is_some()).await) } => {}
            () = link.ended() => {}
        }
        tokio::time::sleep(BRIEF_GRACE * 2).await;
    };
    loop {
        let ending = match process.next().await {
            Ok(Event::Output(stream, bytes)) => {
                if let Some([stdout, stderr]) = &mut outputs {
                    let output = if stream == Stream::Stdout { stdout } else { stderr };
                    tokio::select! {
                        // This fails for a stream that was dropped, whose bytes nobody wants.
                        _ = output.write_all(&bytes) => {}
                        () = given_up() => outputs = None,
                    }
                }
                continue;
            }
            Ok(Event::WantsKeys) => continue,
            Ok(Event::Exited(exit)) => {
                let killed = state.borrow().doomed.or(process.killed());
                Ok(ExitStatus { code: exit.code().into(), killed })
            }
            Ok(Event::Closed) => Err(ErrorCode::Io.because("the sandbox did not report the command's end")),
            Err(error) => Err(error),
        };
        let is_last = ending.is_err();
        state.send_modify(|state| _ = state.ending.get_or_insert(ending));
        outputs = None;
        if is_last {
            return;
        }
    }
}

impl Child {
    /// Closes `stdin`, if it is still here, and waits for the command's end.
    pub async fn wait(&mut self) -> Result<ExitStatus> {
        self.stdin = None;
        let mut state = self.state.subscribe();
        let ending =
            state.wait_for(|state| state.ending.is_some()).await.ok().and_then(|state| state.ending.clone());
        self.sandbox.copy_back().await;
        ending.unwrap_or_else(|| Err(ErrorCode::Internal.because("the command's end was lost")))
    }

    /// Sends TERM to the command and all that it started, and KILL half a second later.
    pub fn kill(&self) {
        kill(&self.state, &self.sender, Killed::Stopped);
    }

    async fn collect(&self, stream: Option<ChildOutput>) -> Result<Vec<u8>> {
        let (Some(stream), mut bytes) = (stream, Vec::new()) else { return Ok(Vec::new()) };
        stream
            .take(OUTPUT_LIMIT + 1)
            .read_to_end(&mut bytes)
            .await
            .map_err(|error| Error::io("read the output", error))?;
        if bytes.len() as u64 > OUTPUT_LIMIT {
            kill(&self.state, &self.sender, Killed::OutputLimit);
        }
        Ok(bytes)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

impl AsyncRead for ChildOutput {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for ChildInput {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
