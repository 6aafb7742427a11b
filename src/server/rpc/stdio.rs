//! This process's stdin and stdout, for messages.
//!
//! Tokio's `stdin` and `stdout` use another thread for every operation, which would double the time of a call.
//! Pipes and sockets, which is what clients give us, can be polled directly.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::FileType;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

type Reader = Box<dyn AsyncRead + Send + Unpin>;
type Writer = Box<dyn AsyncWrite + Send + Unpin>;

pub(crate) fn stdin() -> Reader {
    let fd = io::stdin();
    let pipe = || {
        Some(Box::new(pipe::Receiver::from_owned_fd(fd.as_fd().try_clone_to_owned().ok()?).ok()?) as Reader)
    };
    pipe().or_else(|| Some(Box::new(socket(fd.as_fd())?))).unwrap_or_else(|| Box::new(tokio::io::stdin()))
}

pub(crate) fn stdout() -> Writer {
    let fd = io::stdout();
    let pipe =
        || Some(Box::new(pipe::Sender::from_owned_fd(fd.as_fd().try_clone_to_owned().ok()?).ok()?) as Writer);
    pipe().or_else(|| Some(Box::new(socket(fd.as_fd())?))).unwrap_or_else(|| Box::new(tokio::io::stdout()))
}

fn socket(fd: BorrowedFd<'_>) -> Option<UnixStream> {
    rustix::fs::fstat(fd)
        .ok()
        .filter(|status| FileType::from_raw_mode(status.st_mode) == FileType::Socket)?;
    let socket = std::os::unix::net::UnixStream::from(fd.try_clone_to_owned().ok()?);
    socket.set_nonblocking(true).ok()?;
    UnixStream::from_std(socket).ok()
}
