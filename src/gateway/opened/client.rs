//! The sandbox's end of an opened connection, as a stream that rustls and hyper can use.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use hyper::body::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, Join, ReadBuf};
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;

use super::{Io, Site};
use crate::gateway::connections::{Connection, Phase};
use crate::gateway::http::Form;
use crate::gateway::inspect::Inspector;
use crate::gateway::stream::{End, Sink, Source};
use crate::policy::network::{Destination, Host};

/// How long a client's last request gets to go out, if the sandbox is ending.
const LAST_REQUEST_GRACE: Duration = Duration::from_millis(500);
/// Closing a socket that has unread bytes resets it, and a client that is still sending would miss its refusal.
const LINGER: Duration = Duration::from_secs(5);

pub(super) type Stream = Join<StreamReader<BoxStream<'static, io::Result<Bytes>>, Bytes>, Writer>;

/// Runs `converse` on the connection, until that ends or the client is gone.
pub(super) async fn carry<F: Future<Output = ()>>(
    End { mut source, sink }: End,
    unread: Vec<u8>,
    connection: &Connection,
    sent: impl Sized,
    converse: impl FnOnce(Stream) -> F,
) {
    // Reading ahead shows that a client has finished, even while hyper waits for a server.
    let (queue, mut queued) = mpsc::channel(1);
    let read = async {
        let mut next = if unread.is_empty() { None } else { Some(unread) };
        let is_reset = loop {
            connection.enter(Phase::Reading);
            let bytes = match next.take() {
                Some(bytes) => Ok(bytes),
                None => source.read().await,
            };
            if bytes.as_ref().is_ok_and(Vec::is_empty) {
                break false;
            }
            connection.enter(Phase::Delivering);
            let is_reset = bytes.is_err();
            if queue.send(bytes.map(Bytes::from)).await.is_err() || is_reset {
                break is_reset;
            }
        };
        drop(queue);
        connection.enter(Phase::Delivered);
        tokio::time::sleep(LAST_REQUEST_GRACE).await;
        drop(sent);
        if !is_reset {
            std::future::pending::<()>().await;
        }
    };
    let bytes: BoxStream<'_, _> = Box::pin(futures_util::stream::poll_fn(move |cx| queued.poll_recv(cx)));
    let stream = tokio::io::join(StreamReader::new(bytes), Writer { sink: sink.clone(), pending: None });
    tokio::select! {
        biased;
        () = read => return,
        () = converse(stream) => {}
        () = connection.abandoned() => return,
    }
    if matches!(source, Source::Guest(_)) {
        return End { source, sink }.close().await;
    }
    sink.finish();
    let discard = async { while source.read().await.is_ok_and(|bytes| !bytes.is_empty()) {} };
    let _ = tokio::time::timeout(LINGER, discard).await;
}

pub(super) struct Writer {
    sink: Sink,
    /// What the guest has not taken yet.
    pending: Option<BoxFuture<'static, io::Result<()>>>,
}

impl AsyncWrite for Writer {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        while let Sink::Socket(socket) = &self.sink {
            ready!(socket.poll_write_ready(cx))?;
            match socket.try_write_vectored(slices) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => return Poll::Ready(written),
            }
        }
        ready!(self.as_mut().poll_flush(cx))?;
        let (sink, bytes) = (self.sink.clone(), Vec::from_iter(slices.iter().map(|it| &**it)).concat());
        let length = bytes.len();
        self.pending = Some(Box::pin(async move { sink.write(&bytes).await }));
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(pending) = &mut self.pending else { return Poll::Ready(Ok(())) };
        let written = ready!(pending.as_mut().poll(cx));
        self.pending = None;
        Poll::Ready(written)
    }

    /// [`carry`] closes the connection.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}

/// Fails at an HTTP/1 request that servers could read in two ways. hyper would settle on one of them.
pub(super) struct Strict {
    stream: Box<dyn Io>,
    inspector: Inspector<'static>,
    site: Arc<Site>,
    is_upgraded: Arc<AtomicBool>,
}

impl Strict {
    pub fn new(stream: Box<dyn Io>, site: Arc<Site>, is_upgraded: Arc<AtomicBool>) -> Self {
        // The sites that requests name are checked later, where they can be answered.
        static ANYWHERE: Destination = Destination { host: Host::Loopback, port: 0 };
        Self { stream, inspector: Inspector::new(&|_, _| true, &ANYWHERE, Form::AsSent), site, is_upgraded }
    }
}

impl AsyncRead for Strict {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        if self.is_upgraded.load(Ordering::Relaxed) {
            return Poll::Ready(Ok(()));
        }
        let fresh = &buffer.filled()[start..];
        let unchecked = self.inspector.unchecked().min(fresh.len() as u64);
        self.inspector.skip(unchecked);
        Poll::Ready(self.inspector.feed(&fresh[unchecked as usize..]).map(drop).map_err(|violation| {
            buffer.set_filled(start);
            self.site.cut(violation);
            io::ErrorKind::InvalidData.into()
        }))
    }
}

impl AsyncWrite for Strict {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
