//! MCP over stdin and stdout.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::FileType;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

use super::{Server, framing, transport};
use crate::link::{Reader, Writer};
use crate::tools::ToolSet;

/// How long calls may go on after the input has ended, for a client that sends all and then reads.
const LAST_REPLIES: Duration = Duration::from_secs(1);

/// Serves one client until it closes either stream.
pub(crate) async fn serve(tools: Arc<ToolSet>) {
    let (inbox, mut replies, session) = transport::session(Server(tools));
    let read = async move {
        let mut input = BufReader::with_capacity(64 << 10, stdin());
        while let Ok(Some(message)) = framing::read(&mut input).await {
            inbox.deliver(message).await;
        }
        drop(inbox);
        tokio::time::sleep(LAST_REPLIES).await;
    };
    let write = async move {
        let mut output = stdout();
        while let Some(line) = replies.recv().await {
            if output.write_all((line + "\n").as_bytes()).await.is_err() || output.flush().await.is_err() {
                break;
            }
        }
    };
    tokio::spawn(session);
    tokio::select! {
        () = read => {}
        () = write => {}
    }
}

// Tokio's own stdin and stdout hand every operation to another thread, which would double the time
// of a call. Pipes and sockets, which is what clients give us, can be polled directly.

fn stdin() -> Reader {
    let fd = io::stdin();
    let pipe = || {
        Some(Box::new(pipe::Receiver::from_owned_fd(fd.as_fd().try_clone_to_owned().ok()?).ok()?) as Reader)
    };
    pipe().or_else(|| Some(Box::new(socket(fd.as_fd())?))).unwrap_or_else(|| Box::new(tokio::io::stdin()))
}

fn stdout() -> Writer {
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
