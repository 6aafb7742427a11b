//! This process's socket, from its first sandbox to its exit.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use super::console::Console;
use super::directory::{Directory, Socket};
use super::summary::Log;
use super::{peer, questions, requests};
use crate::audit::journal::Kind;
use crate::error::{Error, ErrorCode, Result};
use crate::operator;
use crate::sandbox::Handle;
use crate::session::{Session, registry};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Whoever can see the socket can connect, and must not be able to use up our descriptors.
const MAX_HANDSHAKES: usize = 64;
/// A short command never pays for the sweep.
const SWEEP_DELAY: Duration = Duration::from_secs(1);
/// How long clients get to take their last replies.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// `None` if the socket could not be made.
static ENDPOINT: OnceLock<Option<Endpoint>> = OnceLock::new();

pub(super) struct Endpoint {
    /// Such as `mcp`.
    pub subcommand: String,
    pub socket: Socket,
    directory: Directory,
    /// Where the process is for one command: that command, and if it is detached its terminal and its log.
    pub command: OnceLock<Handle>,
    pub detached: OnceLock<(Arc<Console>, Log)>,
    /// Each client holds a receiver.
    is_closing: watch::Sender<bool>,
}

pub(super) fn current() -> Option<&'static Endpoint> {
    ENDPOINT.get()?.as_ref()
}

fn open(subcommand: &str, sandbox: Option<&str>, name: Option<&str>) -> Result<Endpoint> {
    let (directory, socket) = (Directory::make()?, Socket::ours(sandbox, name)?);
    tokio::spawn(listen(directory.bind(&socket)?));
    let (command, detached, is_closing) = Default::default();
    Ok(Endpoint { subcommand: subcommand.into(), socket, directory, command, detached, is_closing })
}

/// For a server: offers each sandbox that it will have. One that cannot do so serves all the same.
pub(crate) fn offer_all(subcommand: String) {
    registry::observe(move |session| {
        let warn =
            |error: &Error| operator::warn(format!("`tideyard ps` will not list this server: {error}"));
        ENDPOINT.get_or_init(|| open(&subcommand, None, None).inspect_err(warn).ok());
        questions::listen_to(session);
    });
}

/// For a process that has one sandbox, before its command starts.
pub(crate) async fn offer_one(session: &Session, name: Option<&str>) -> Result<()> {
    let endpoint = open("run", Some(session.id()), name)?;
    ENDPOINT.get_or_init(|| Some(endpoint));
    questions::listen_to(session);
    // Of two that take a name at once, at least one finds the other's socket now.
    match name {
        Some(name) => require_free_name(name).await,
        None => Ok(()),
    }
}

pub(crate) async fn require_free_name(name: &str) -> Result<()> {
    let Some(directory) = Directory::find()? else { return Ok(()) };
    for socket in directory.sockets() {
        let is_ours = current().is_some_and(|endpoint| endpoint.socket == socket);
        if socket.name.as_deref() == Some(name)
            && !is_ours
            && !matches!(directory.connect(&socket).await, Ok(None))
        {
            return Err(ErrorCode::AlreadyExists
                .because(format!("--name {name}: a running sandbox has that name"))
                .advise(format!("choose another, or end it with `tideyard stop {name}`")));
        }
    }
    Ok(())
}

/// `stop` then ends this command, and leaves the sandbox's end to whoever waits for it.
pub(crate) fn set_command(command: &Handle) {
    current().into_iter().for_each(|endpoint| _ = endpoint.command.set(command.clone()));
}

pub(crate) fn set_console(session: &Session, console: Arc<Console>) {
    current().into_iter().for_each(|it| _ = it.detached.set((console.clone(), Log::of(session))));
}

/// Call this last. Nobody may have seen how a detached command ended, so its log is kept.
pub(crate) async fn close(code: u8, failure: Option<&Error>) {
    let Some(endpoint) = current() else { return };
    let Socket { sandbox, name, .. } = &endpoint.socket;
    if let Some(((console, log), id)) = endpoint.detached.get().zip(sandbox.as_ref()) {
        console.last_lines().into_iter().for_each(|line| log.journal().add(Kind::Output, line));
        failure.into_iter().for_each(|error| log.journal().add(Kind::Warning, error.to_string()));
        log.journal().add(Kind::Control, format!("exited with {code}"));
        // There is nowhere left to report a failure to.
        let _ = endpoint.directory.save_log(id, name.as_deref(), &log.since(0));
    }
    endpoint.directory.remove(&endpoint.socket);
    if endpoint.is_closing.receiver_count() > 0 {
        endpoint.is_closing.send_replace(true);
        let farewell = async {
            if let Some((console, _)) = endpoint.detached.get() {
                console.finish(code).await;
            }
            endpoint.is_closing.closed().await;
        };
        let _ = timeout(CLOSE_TIMEOUT, farewell).await;
    }
}

async fn listen(listener: UnixListener) {
    let Some(endpoint) = current() else { return };
    let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    let accept = async {
        while let Ok(turn) = handshakes.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                // Out of descriptors, most likely. The connection waits in the queue until one is free.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            tokio::spawn(async move {
                let admitted = timeout(HANDSHAKE_TIMEOUT, peer::admit(stream)).await;
                drop(turn);
                if let Ok(Ok(connection)) = admitted {
                    Box::pin(requests::serve(endpoint, connection, endpoint.is_closing.subscribe())).await;
                }
            });
        }
    };
    let sweep = async {
        tokio::time::sleep(SWEEP_DELAY).await;
        endpoint.directory.sweep().await;
    };
    tokio::join!(accept, sweep);
}
