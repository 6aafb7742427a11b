//! One end of a relayed connection: a socket of ours, or one that the guest holds for us.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::pipe::{PipeFlags, SpliceFlags};
use tokio::io::Interest;
use tokio::net::TcpStream;

use crate::guest::wire::{CHUNK, Outcome, ToGuest, ToHost};
use crate::link::{Channel, Sender};

/// Larger pipes mean fewer calls for each byte. The kernel may grant less.
const PIPE_BYTES: usize = 1 << 20;

/// For a socket on the loopback, before it connects or accepts. There is no queue there to protect, yet
/// a host's BBR would pace it, with a timer for each burst. Every kernel has Reno, and lets anyone pick it.
pub(super) fn forgo_pacing(socket: impl AsFd) {
    let _ = rustix::net::sockopt::set_tcp_congestion(socket, "reno");
}

pub(super) enum Source {
    Socket(Arc<TcpStream>),
    Guest(Channel),
}

#[derive(Clone)]
pub(super) enum Sink {
    Socket(Arc<TcpStream>),
    Guest(Sender),
}

pub(super) struct End {
    pub source: Source,
    pub sink: Sink,
}

/// A connection that has been accepted, on its way to the thread that serves it.
pub(super) enum Client {
    Socket(std::net::TcpStream),
    Guest(Channel),
}

impl Client {
    /// Call it on that thread. `None` if the kernel will watch no more sockets.
    pub fn into_end(self) -> Option<End> {
        match self {
            Self::Socket(socket) => TcpStream::from_std(socket).ok().map(End::from),
            Self::Guest(channel) => Some(channel.into()),
        }
    }
}

impl From<TcpStream> for End {
    fn from(socket: TcpStream) -> Self {
        // The sender has decided how to batch; a second Nagle would only add delay.
        let _ = socket.set_nodelay(true);
        let socket = Arc::new(socket);
        Self { source: Source::Socket(socket.clone()), sink: Sink::Socket(socket) }
    }
}

impl From<Channel> for End {
    fn from(channel: Channel) -> Self {
        Self { sink: Sink::Guest(channel.sender()), source: Source::Guest(channel) }
    }
}

impl End {
    /// Ends the connection as failed. A plain close would pass for the end of a complete answer.
    pub fn reset(self) {
        if let Sink::Socket(socket) = &self.sink {
            let _ = rustix::net::sockopt::set_socket_linger(socket, Some(std::time::Duration::ZERO));
        }
    }

    /// Ends the connection once all that was written has been passed on.
    pub async fn close(mut self) {
        self.sink.finish();
        if let Source::Guest(channel) = &mut self.source {
            while channel.next().await.is_ok_and(|message| message != ToHost::Closed) {}
        }
    }
}

impl Source {
    /// Empty at the end. An idle connection holds no buffer.
    pub async fn read(&mut self) -> io::Result<Vec<u8>> {
        match self {
            Self::Socket(socket) => {
                let read = || {
                    let mut bytes = Vec::with_capacity(CHUNK);
                    rustix::io::read(&**socket, rustix::buffer::spare_capacity(&mut bytes))?;
                    Ok(bytes)
                };
                socket.async_io(Interest::READABLE, read).await
            }
            Self::Guest(channel) => match channel.next().await {
                Ok(ToHost::Data { bytes, .. }) => Ok(bytes.0),
                Ok(ToHost::Finished { outcome: Outcome::Done { .. } }) => Ok(Vec::new()),
                _ => Err(io::ErrorKind::ConnectionReset.into()),
            },
        }
    }
}

impl Sink {
    pub async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Socket(socket) => {
                while !bytes.is_empty() {
                    socket.writable().await?;
                    match socket.try_write(bytes) {
                        Ok(length) => bytes = &bytes[length..],
                        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                        Err(error) => return Err(error),
                    }
                }
                Ok(())
            }
            Self::Guest(sender) => sender.write(bytes, None).await.or(Err(io::ErrorKind::BrokenPipe.into())),
        }
    }

    /// Says that no more will come. The other direction stays open.
    pub fn finish(&self) {
        match self {
            Self::Socket(socket) => _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Write),
            Self::Guest(sender) => sender.send(&ToGuest::EndOfInput),
        }
    }
}

/// Moves bytes between two sockets without copying them.
pub(super) struct Splicer {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl Splicer {
    pub fn new() -> Option<Self> {
        let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        // A user who is past their quota of pipe pages gets tiny pipes, and copying is faster than those.
        let size = rustix::pipe::fcntl_setpipe_size(&writer, PIPE_BYTES)
            .or_else(|_| rustix::pipe::fcntl_getpipe_size(&writer));
        size.is_ok_and(|size| size >= CHUNK).then_some(Self { reader, writer })
    }

    /// Takes up to `limit` bytes, which must be drained before the next call. 0 at the end.
    pub async fn fill(&self, from: &TcpStream, limit: u64) -> io::Result<usize> {
        let limit = limit.min(PIPE_BYTES as u64) as usize;
        let splice =
            || Ok(rustix::pipe::splice(from, None, &self.writer, None, limit, SpliceFlags::NONBLOCK)?);
        from.async_io(Interest::READABLE, splice).await
    }

    pub async fn drain(&self, to: &TcpStream, mut count: usize) -> io::Result<()> {
        while count > 0 {
            let splice =
                || Ok(rustix::pipe::splice(&self.reader, None, to, None, count, SpliceFlags::NONBLOCK)?);
            count -= to.async_io(Interest::WRITABLE, splice).await?;
        }
        Ok(())
    }
}
