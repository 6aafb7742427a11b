//! A running command, as a Rust program holds it: its streams and its end.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf};
use tokio::sync::watch;

use super::Session;
use crate::error::{Error, ErrorCode, Result};
use crate::guest::wire::CHUNK;
use crate::link::Link;
use crate::sandbox::{BRIEF_GRACE, Event, Handle, Killed, OUTPUT_LIMIT, Process, Stream};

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
    handle: Handle,
    ending: watch::Receiver<Ending>,
    session: Session,
}

type Ending = Option<Result<ExitStatus>>;

/// A [`Child`]'s stdin.
pub struct ChildInput(pub(crate) DuplexStream);

/// A [`Child`]'s stdout or stderr.
pub struct ChildOutput(pub(crate) DuplexStream);

async fn feed(handle: Handle, mut bytes: Vec<u8>, mut input: DuplexStream) {
    while handle.write(&bytes, None).await.is_ok() {
        bytes = Vec::with_capacity(CHUNK);
        if !input.read_buf(&mut bytes).await.is_ok_and(|length| length > 0) {
            return handle.end_input();
        }
    }
}

async fn follow(mut process: Process, outputs: [DuplexStream; 2], ending: watch::Sender<Ending>, link: Link) {
    let (mut outputs, handle) = (Some(outputs), process.handle.clone());
    // Output that nobody reads must not hide the end of a command that was killed.
    let given_up = || async {
        tokio::select! {
            () = handle.killed_for(Duration::ZERO) => {}
            () = link.ended() => {}
        }
        tokio::time::sleep(BRIEF_GRACE * 2).await;
    };
    loop {
        let status = match process.next().await {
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
            Ok(Event::Exited(exit)) => Ok(ExitStatus { code: exit.code().into(), killed: process.killed() }),
            Ok(Event::Closed) => Err(ErrorCode::Io.because("the sandbox did not report the command's end")),
            Err(error) => Err(error),
        };
        let is_last = status.is_err();
        ending.send_modify(|ending| _ = ending.get_or_insert(status));
        outputs = None;
        if is_last {
            return;
        }
    }
}

impl Child {
    /// `input` is what it reads first.
    pub(super) fn new(session: Session, process: Process, input: Vec<u8>) -> Self {
        let [(stdin, fed), (stdout, out), (stderr, errors)] = [(); 3].map(|()| tokio::io::duplex(CHUNK));
        let (handle, (report, ending)) = (process.handle.clone(), watch::channel(None));
        let feeding = tokio::spawn(feed(handle.clone(), input, fed));
        let following = follow(process, [out, errors], report, session.sandbox().link().clone());
        tokio::spawn(async move {
            following.await;
            feeding.abort();
        });
        Self {
            stdin: Some(ChildInput(stdin)),
            stdout: Some(ChildOutput(stdout)),
            stderr: Some(ChildOutput(stderr)),
            handle,
            ending,
            session,
        }
    }

    /// Closes `stdin`, if it is still here, and waits for the command's end.
    pub async fn wait(&mut self) -> Result<ExitStatus> {
        self.stdin = None;
        let ending = self.ending.wait_for(Option::is_some).await.ok().and_then(|ending| ending.clone());
        self.session.copy_back().await;
        ending.unwrap_or_else(|| Err(ErrorCode::Internal.because("the command's end was lost")))
    }

    /// Sends TERM to the command and all that it started, and KILL half a second later.
    pub fn kill(&self) {
        self.kill_for(Killed::Stopped);
    }

    /// What a command that has ended has left in the background runs on.
    fn kill_for(&self, reason: Killed) {
        if self.ending.borrow().is_none() {
            self.handle.kill(reason, BRIEF_GRACE);
        }
    }

    pub(super) async fn output(mut self) -> Result<Output> {
        self.stdin = None;
        let (stdout, stderr) = (self.stdout.take(), self.stderr.take());
        let (stdout, stderr) = tokio::try_join!(self.collect(stdout), self.collect(stderr))?;
        let mut status = self.wait().await?;
        // It may have exited before the kill reached it.
        if stdout.len().max(stderr.len()) as u64 > OUTPUT_LIMIT {
            status.killed = Some(Killed::OutputLimit);
        }
        Ok(Output { status, stdout, stderr })
    }

    async fn collect(&self, stream: Option<ChildOutput>) -> Result<Vec<u8>> {
        let (Some(stream), mut bytes) = (stream, Vec::new()) else { return Ok(Vec::new()) };
        stream
            .take(OUTPUT_LIMIT + 1)
            .read_to_end(&mut bytes)
            .await
            .map_err(|error| Error::io("read the output", error))?;
        if bytes.len() as u64 > OUTPUT_LIMIT {
            self.kill_for(Killed::OutputLimit);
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
