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
use tokio::io::{AsyncWrite, Join};
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;

use super::watched::Watched;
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
pub(super) fn strict(stream: Box<dyn Io>, site: Arc<Site>, is_upgraded: Arc<AtomicBool>) -> impl Io {
    // The sites that requests name are checked later, where they can be answered.
    static ANYWHERE: Destination = Destination { host: Host::Loopback, port: 0 };
    let mut inspector = Inspector::new(&|_, _| true, &ANYWHERE, Form::AsSent);
    Watched::new(stream, move |read| {
        let bytes = read?;
        if is_upgraded.load(Ordering::Relaxed) {
            return Ok(());
        }
        let unchecked = inspector.unchecked().min(bytes.len() as u64);
        inspector.skip(unchecked);
        inspector.feed(&bytes[unchecked as usize..]).map(drop).map_err(|violation| {
            site.cut(violation);
            io::ErrorKind::InvalidData.into()
        })
    })
}
