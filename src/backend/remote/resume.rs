//! The host's end of a stream that outlasts its connections.

use std::collections::VecDeque;
use std::io;
use std::sync::Mutex;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::io::StreamReader;

use crate::backend::BoxFuture;
use crate::error::{ErrorCode, Result};
use crate::guest::wire::session::{HEARTBEAT_SECONDS, Session, TOKEN_BYTES};
use crate::guest::wire::{self, CHUNK};
use crate::link::{Reader, Writer, read_greeting};
use crate::plan::Variables;
use crate::sync::lock;

const HEARTBEAT: Duration = Duration::from_secs(HEARTBEAT_SECONDS);
/// A connection that is silent for this long counts as broken.
const SILENCE: Duration = Duration::from_secs(HEARTBEAT_SECONDS * 5 / 2);
/// How long calls may wait for a new one. The guest waits longer.
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_VARIABLES_BYTES: u32 = 1 << 20;

pub(in crate::backend) trait Attach: Send + Sync + 'static {
    /// Runs the guest with `--attach`, and returns its stdout and stdin. Neither may lose or repeat a
    /// byte: on any doubt, they must end. After an error this is tried again, unless its code is
    /// [`ErrorCode::SandboxNotRunning`]; that one's message completes "the sandbox is not running: ...".
    fn attach(&self) -> BoxFuture<'_, Result<(Reader, Writer)>>;

    /// How long the sandbox is sure to last while nothing reaches it.
    fn endurance(&self) -> Duration {
        Duration::MAX
    }
}

/// Returns the stream to the guest proper, and the variables that it was started with.
pub(in crate::backend) async fn connect(provider: impl Attach) -> Result<(Reader, Writer, Variables)> {
    let (token, (writer, outgoing)) =
        (crate::host::random_hex(TOKEN_BYTES / 2)?, tokio::io::duplex(4 * CHUNK));
    let (incoming, mut pieces) = mpsc::channel(4);
    tokio::spawn(async move {
        let stream = Stream {
            session: Mutex::default(),
            incoming,
            changed: Notify::new(),
            has_room: Notify::new(),
            last_heard: Instant::now().into(),
        };
        tokio::select! {
            reason = stream.keep_attached(&provider, &token) => drop(stream.incoming.send(Err(io::Error::other(reason))).await),
            () = stream.take_in(outgoing) => {}
        }
    });
    let mut reader =
        StreamReader::new(futures_util::stream::poll_fn(move |context| pieces.poll_recv(context)));
    let first_frame = async {
        let length = reader.read_u32_le().await?;
        let mut frame = length.to_le_bytes().to_vec();
        (&mut reader).take(length.min(MAX_VARIABLES_BYTES).into()).read_to_end(&mut frame).await?;
        let taken = wire::take_frame::<Vec<_>>(&mut &frame[..], MAX_VARIABLES_BYTES as usize).ok().flatten();
        taken
            .map(|(_, variables)| variables.into_iter().collect())
            .ok_or_else(|| io::Error::other("its guest broke the protocol"))
    };
    let variables = first_frame.await.map_err(|reason| {
        ErrorCode::BackendUnavailable.because(format!("the sandbox did not start: {reason}"))
    })?;
    Ok((Box::new(reader), Box::new(writer), variables))
}

struct Stream {
    session: Mutex<Session>,
    incoming: mpsc::Sender<io::Result<VecDeque<u8>>>,
    /// There may be a record to write.
    changed: Notify,
    has_room: Notify,
    last_heard: Mutex<Instant>,
}

impl Stream {
    /// Until the link has let go of its writer.
    async fn take_in(&self, mut outgoing: DuplexStream) {
        loop {
            while !lock(&self.session).has_room() {
                tokio::select! {
                    () = self.has_room.notified() => {}
                    () = self.incoming.closed() => return,
                }
            }
            let mut bytes = Vec::with_capacity(CHUNK);
            if !outgoing.read_buf(&mut bytes).await.is_ok_and(|length| length > 0) {
                return;
            }
            lock(&self.session).push(&bytes);
            self.changed.notify_one();
        }
    }

    /// Returns why the sandbox cannot be reached any more.
    async fn keep_attached(&self, provider: &impl Attach, token: &str) -> String {
        let (mut pause, limit) = (Duration::ZERO, TIMEOUT.min(provider.endurance()).max(SILENCE));
        loop {
            let attempted = Instant::now();
            let cause = match timeout(SILENCE, provider.attach()).await {
                Ok(Ok((reader, writer))) => {
                    lock(&self.session).new_connection();
                    let Err(error) = tokio::select! {
                        broken = self.read(reader) => broken,
                        broken = self.write(writer, token) => broken,
                    };
                    if error.kind() == io::ErrorKind::InvalidData {
                        return "its guest broke the protocol".into();
                    }
                    if error.kind() == io::ErrorKind::Unsupported {
                        return error.to_string();
                    }
                    if error.to_string().contains(wire::GUEST_GONE) {
                        return "its guest process ended".into();
                    }
                    error.to_string()
                }
                Ok(Err(error)) if error.code() == ErrorCode::SandboxNotRunning => return error.to_string(),
                Ok(Err(error)) => error.to_string(),
                Err(_) => "there was no answer".into(),
            };
            let last_heard = *lock(&self.last_heard);
            if last_heard.elapsed() > limit {
                return format!("it could not be reached for {} s ({cause})", limit.as_secs());
            }
            pause = if last_heard > attempted {
                Duration::ZERO
            } else {
                (pause * 2).clamp(Duration::from_millis(20), Duration::from_secs(2))
            };
            sleep(pause).await;
        }
    }

    async fn read(&self, mut reader: Reader) -> io::Result<std::convert::Infallible> {
        timeout(SILENCE, read_greeting(&mut reader)).await??;
        loop {
            // Room first: what the session has taken must not be lost when this is cancelled.
            let room = self.incoming.reserve().await.or(Err(io::ErrorKind::BrokenPipe))?;
            let (mut bytes, mut data) = (Vec::with_capacity(CHUNK), Vec::new());
            if timeout(SILENCE, reader.read_buf(&mut bytes)).await?? == 0 {
                return Err(io::Error::other("the stream ended"));
            }
            lock(&self.session).receive(&bytes, &mut data).or(Err(io::ErrorKind::InvalidData))?;
            *lock(&self.last_heard) = Instant::now();
            self.changed.notify_one();
            self.has_room.notify_one();
            if !data.is_empty() {
                room.send(Ok(data.into()));
            }
        }
    }

    async fn write(&self, mut writer: Writer, token: &str) -> io::Result<std::convert::Infallible> {
        let mut record = [token.as_bytes(), &lock(&self.session).next_record()].concat();
        let mut beats = tokio::time::interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
        loop {
            if record.is_empty() {
                tokio::select! {
                    () = self.changed.notified() => {}
                    _ = beats.tick() => lock(&self.session).beat(),
                }
            } else {
                writer.write_all(&record).await?;
                writer.flush().await?;
            }
            record = lock(&self.session).next_record();
        }
    }
}
