//! A stream whose reads pass through a function, which may fail them or forgive their failure.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Io;

pub(crate) struct Watched<S, F> {
    stream: S,
    on_read: F,
}

impl<S: Io, F: FnMut(io::Result<&[u8]>) -> io::Result<()>> Watched<S, F> {
    /// Bytes that `on_read` fails are withheld. A failure that it forgives is the end of the stream.
    pub fn new(stream: S, on_read: F) -> Self {
        Self { stream, on_read }
    }
}

impl<S: Io, F: FnMut(io::Result<&[u8]>) -> io::Result<()> + Unpin> AsyncRead for Watched<S, F> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        let outcome = ready!(Pin::new(&mut self.stream).poll_read(cx, buffer));
        let verdict = (self.on_read)(outcome.map(|()| &buffer.filled()[start..]));
        Poll::Ready(verdict.inspect_err(|_| buffer.set_filled(start)))
    }
}

impl<S: Io, F: Unpin> AsyncWrite for Watched<S, F> {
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
