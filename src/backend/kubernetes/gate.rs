//! A stream to the guest that takes nothing until a check has passed.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::AsyncWrite;

use crate::backend::BoxFuture;
use crate::error::Result;
use crate::link::Writer;

/// The check begins with the first write, which is when a caller first uses the pod.
pub(super) fn after(check: impl Future<Output = Result<()>> + Send + 'static, writer: Writer) -> Writer {
    Box::new(Gate::Checking(Box::pin(async { check.await.map(|()| writer) })))
}

enum Gate {
    Checking(BoxFuture<'static, Result<Writer>>),
    Decided(Result<Writer>),
}

impl Gate {
    fn pass<T>(
        &mut self,
        context: &mut Context<'_>,
        act: impl FnOnce(Pin<&mut Writer>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        loop {
            match self {
                Self::Checking(check) => *self = Self::Decided(ready!(check.as_mut().poll(context))),
                Self::Decided(Ok(writer)) => return act(Pin::new(writer), context),
                Self::Decided(Err(error)) => return Poll::Ready(Err(io::Error::other(error.to_string()))),
            }
        }
    }
}

impl AsyncWrite for Gate {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().pass(context, |writer, context| writer.poll_write(context, bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().pass(context, |writer, context| writer.poll_flush(context))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().pass(context, |writer, context| writer.poll_shutdown(context))
    }
}
