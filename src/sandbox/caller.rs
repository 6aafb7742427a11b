//! Carries one command between two Tideyard processes, for `exec` and `attach`.
//!
//! The sandbox's owner plays the part of a guest, in the guest's wire format. So the caller gets an ordinary
//! [`Process`], with its flow control, signals and terminal, and none of its descriptors comes near the sandbox.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Semaphore, mpsc};

use super::{Command, Event, Exit, Handle, Process, StartError};
use crate::error::ErrorCode;
use crate::guest::wire::{
    self, Blob, CHUNK, CONTROL, MAX_HOST_FRAME, MIN_FRAME_COST, Outcome, Request, Stage, ToGuest, ToHost,
    WINDOW,
};
use crate::link::{Link, Reader, Writer, read_greeting};

/// The caller's side: has the process at the other end of a stream start `command`.
pub(crate) async fn call(
    (reader, writer): (Reader, Writer),
    command: Command,
) -> Result<Process, StartError> {
    let (link, _control) = Link::start(reader, writer);
    let mut channel = link.open(Request::Spawn { spawn: command.into() })?;
    let (stage, errno) = match channel.next().await? {
        ToHost::Finished { outcome: Outcome::Failed { stage, errno } } => (stage, errno),
        _ => return Ok(Process::of_another(channel)),
    };
    let ToHost::Refused { reason } = channel.next().await? else { return Err(link.not_running().into()) };
    let code = if errno == libc::ENOENT { ErrorCode::NotFound } else { ErrorCode::Io };
    Err(StartError { error: code.because(reason), program_failed: stage == Stage::Execute })
}

/// The owner's side.
pub(crate) struct Caller {
    incoming: Incoming,
    writer: Writer,
    channel: u32,
}

struct Incoming {
    reader: Reader,
    received: Vec<u8>,
}

impl Incoming {
    async fn next(&mut self) -> io::Result<(u32, ToGuest)> {
        loop {
            let mut rest = &self.received[..];
            let frame = wire::take_frame(&mut rest, MAX_HOST_FRAME).or(Err(io::ErrorKind::InvalidData))?;
            let used = self.received.len() - rest.len();
            self.received.drain(..used);
            match frame {
                Some((CONTROL, _)) => {}
                Some(frame) => return Ok(frame),
                None if self.reader.read_buf(&mut self.received).await? > 0 => {}
                None => return Err(io::ErrorKind::UnexpectedEof.into()),
            }
        }
    }
}

async fn send(writer: &mut Writer, channel: u32, message: &ToHost) -> io::Result<()> {
    let mut frame = Vec::new();
    wire::put_frame(channel, message, &mut frame);
    writer.write_all(&frame).await
}

impl Caller {
    pub async fn accept((mut reader, mut writer): (Reader, Writer)) -> io::Result<(Self, Command)> {
        writer.write_all(&wire::GREETING[..]).await?;
        read_greeting(&mut reader).await?;
        let mut incoming = Incoming { reader, received: Vec::with_capacity(CHUNK) };
        let (channel, ToGuest::Open { request: Request::Spawn { spawn } }) = incoming.next().await? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        Ok((Self { incoming, writer, channel }, Command::from_spawn(spawn)))
    }

    pub async fn refuse(mut self, StartError { error, program_failed }: StartError) -> io::Result<()> {
        let stage = if program_failed { Stage::Execute } else { Stage::Prepare };
        let errno = if error.code() == ErrorCode::NotFound { libc::ENOENT } else { libc::EIO };
        let failed = ToHost::Finished { outcome: Outcome::Failed { stage, errno } };
        send(&mut self.writer, self.channel, &failed).await?;
        send(
            &mut self.writer,
            self.channel,
            &ToHost::Refused { reason: format!("{:.4096}", error.to_string()) },
        )
        .await
    }

    /// Gives the caller `events`, and `command` the caller's input and signals, until either side has ended.
    pub async fn relay(self, command: &Handle, mut events: mpsc::Receiver<Event>) {
        let Self { mut incoming, mut writer, channel } = self;
        // The windows bound both queues.
        let ((outbox, mut unsent), (input, mut unread)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let (window, post) = (Semaphore::new(WINDOW as usize), |message| _ = outbox.send(message));
        post(ToHost::Started { pid: 0, cwd: Default::default() });

        let listen = async {
            while let Ok((_, message)) = incoming.next().await {
                match message {
                    ToGuest::Data { bytes } => _ = input.send(Some(bytes.0)),
                    ToGuest::EndOfInput => _ = input.send(None),
                    ToGuest::Credit { bytes } => window.add_permits(bytes.min(2 * WINDOW) as usize),
                    ToGuest::Close | ToGuest::Open { .. } | ToGuest::Setup { .. } | ToGuest::Shutdown => {
                        break;
                    }
                    other => command.sender.send(&other),
                }
            }
        };
        let feed = async {
            while let Some(next) = unread.recv().await {
                let Some(bytes): Option<Vec<u8>> = next else {
                    command.end_input();
                    continue;
                };
                if command.write(&bytes, None).await.is_err() {
                    return post(ToHost::InputClosed);
                }
                post(ToHost::Credit { bytes: bytes.len() as u32 });
            }
        };
        let report = async {
            while let Some(event) = events.recv().await {
                match event {
                    Event::Output(stream, bytes) => {
                        for piece in bytes.chunks(CHUNK) {
                            let cost = MIN_FRAME_COST.max(piece.len() as u32);
                            let _ = window.acquire_many(cost).await.map(|permits| permits.forget());
                            post(ToHost::Data { stream: stream.into(), bytes: Blob(piece.to_vec()) });
                        }
                    }
                    Event::WantsKeys => post(ToHost::WantsKeys),
                    Event::Exited(Exit::Code(code)) => {
                        post(ToHost::Finished { outcome: Outcome::Exited { code } })
                    }
                    Event::Exited(Exit::Signal(signal)) => {
                        post(ToHost::Finished { outcome: Outcome::Signaled { signal } })
                    }
                    Event::Closed => break,
                }
            }
            post(ToHost::Closed);
        };
        let report_stops = async {
            let mut stops = command.stops();
            while stops.changed().await.is_ok() {
                stops.borrow().iter().for_each(|&resumes| post(ToHost::Stopped { resumes }));
            }
        };
        let write = async {
            while let Some(message) = unsent.recv().await
                && send(&mut writer, channel, &message).await.is_ok()
                && message != ToHost::Closed
            {}
        };
        let carry = async {
            tokio::join!(feed, report, report_stops);
            std::future::pending::<()>().await;
        };
        tokio::select! { () = listen => {}, () = write => {}, () = carry => {} }
    }
}
