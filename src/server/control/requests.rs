//! Answers a client that has proved itself.

use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::{mpsc, watch};

use super::endpoint::Endpoint;
use super::protocol::{Action, Connection, Reply, Request};
use super::summary::{self, Log};
use crate::error::{Error, ErrorCode, Result};
use crate::policy::network::Rule;
use crate::sandbox::caller::Caller;
use crate::sandbox::{Event, Killed};
use crate::session::{Session, registry};

/// What a command gets between TERM and KILL.
const STOP_GRACE: Duration = Duration::from_secs(2);

type Closing = watch::Receiver<bool>;

async fn closed(closing: &mut Closing) {
    let _ = closing.wait_for(|it| *it).await;
}

pub(super) async fn serve(endpoint: &Endpoint, mut connection: Connection, mut closing: Closing) {
    let (id, action) = loop {
        let request = tokio::select! {
            request = connection.receive::<Request>() => request,
            () = closed(&mut closing) => return,
        };
        let reply = match request {
            Ok(Request::List) => Reply::Sandboxes(summary::list(endpoint).await),
            Ok(Request::Find(start)) => {
                let running = registry::running();
                Reply::Ids(
                    running
                        .iter()
                        .map(Session::id)
                        .filter(|id| id.starts_with(&start))
                        .map(String::from)
                        .collect(),
                )
            }
            Ok(Request::Act { sandbox, action }) => break (sandbox, action),
            Err(_) => return,
        };
        if connection.send(&reply).await.is_err() {
            return;
        }
    };
    let outcome = match (registry::find(&id), action) {
        (None, _) => Err(ErrorCode::SandboxNotRunning.because("the sandbox is not running")),
        (Some(session), Action::Exec { cwd }) => match require_awake(&session) {
            Ok(()) => return exec(&session, connection, cwd.map(PathBuf::from)).await.unwrap_or_default(),
            refusal => refusal,
        },
        (Some(session), Action::Attach) => match endpoint.detached.get() {
            Some((console, _)) => {
                let Some((caller, _)) = switch(&session, connection).await else { return };
                drop(session);
                return caller.relay(&console.command, console.attach()).await;
            }
            None => Err(Error::invalid(
                "the sandbox was not started with --detach, so it has no terminal to give",
            )
            .advise("`tideyard exec` opens a shell in it")),
        },
        (Some(session), Action::Logs { since, follow }) => {
            logs(endpoint, session, &mut connection, &mut closing, since, follow).await
        }
        (Some(session), Action::Allow { rule, save }) => {
            async { session.sandbox().allow_host(parse(&rule)?, save).await }.await
        }
        (Some(session), Action::Deny { rule, save }) => {
            async { session.sandbox().deny_host(parse(&rule)?, save).await }.await
        }
        #[cfg(feature = "images")]
        (Some(session), Action::Snapshot { name }) => {
            session.sandbox().snapshot(Some(&name), crate::sandbox::snapshot::Taker::Operator).await.map(drop)
        }
        (Some(session), Action::Stop) => {
            stop(endpoint, session, &mut closing).await;
            Ok(())
        }
    };
    let _ = connection.send(&outcome.map_or_else(Reply::from, |()| Reply::Done)).await;
}

fn parse(rule: &str) -> Result<Rule> {
    rule.parse().map_err(Error::invalid)
}

fn require_awake(session: &Session) -> Result<()> {
    match session.sandbox().is_frozen() {
        true => Err(ErrorCode::NotRunning
            .because("the sandbox is paused")
            .advise("an SDK's `connect` resumes it")),
        false => session.sandbox().require_running(),
    }
}

async fn switch(session: &Session, mut connection: Connection) -> Option<(Caller, crate::sandbox::Command)> {
    connection.send(&Reply::Switching { position: session.notices().journal().position() }).await.ok()?;
    Caller::accept(connection.into_halves()).await.ok()
}

/// If the caller leaves, the command is killed with all that it started.
async fn exec(session: &Session, connection: Connection, cwd: Option<PathBuf>) -> Option<()> {
    let (caller, command) = switch(session, connection).await?;
    let plan = session.plan();
    let cwd = cwd.filter(|cwd| plan.view.shows(cwd)).map(|cwd| plan.inside(&cwd));
    let command = command.cwd(cwd.filter(|cwd| cwd.starts_with(&plan.workdir)).unwrap_or(".".into()));
    let started = match session.copy_in().await {
        Ok(()) => session.start(command).await,
        Err(error) => Err(error.into()),
    };
    let mut process = match started {
        Ok(process) => process,
        Err(failure) => return caller.refuse(failure).await.ok(),
    };
    let (handle, (events, received)) = (process.handle.clone(), mpsc::channel(1));
    let follow = async move {
        while let Ok(event) = process.next().await
            && !matches!(event, Event::Closed)
            && events.send(event).await.is_ok()
        {}
        drop(process);
        // In a task of its own, so that a caller that leaves does not cut it short.
        let session = session.clone();
        let _ = tokio::spawn(async move { session.copy_back().await }).await;
        drop(events);
        std::future::pending::<()>().await;
    };
    tokio::select! { () = caller.relay(&handle, received) => {}, () = follow => {} }
    Some(())
}

async fn logs(
    endpoint: &Endpoint,
    session: Session,
    connection: &mut Connection,
    closing: &mut Closing,
    mut since: u64,
    mut follow: bool,
) -> Result<()> {
    let (log, link) = (Log::of(&session), session.sandbox().link().clone());
    // Following must not keep it alive.
    drop(session);
    loop {
        let (added, entries) = (log.journal().added(), log.since(since));
        since = entries.last().map_or(since, |last| last.number + 1);
        connection.send(&Reply::Entries(entries)).await?;
        if !follow {
            return Ok(());
        }
        tokio::select! {
            () = added => {}
            () = connection.closed() => return Ok(()),
            () = closed(closing) => follow = false,
            // The process of one command has more to tell after its sandbox's end.
            () = link.ended(), if endpoint.socket.sandbox.is_none() => follow = false,
        }
    }
}

/// Returns when the sandbox is gone, and its name is free.
async fn stop(endpoint: &Endpoint, session: Session, closing: &mut Closing) {
    // It is stopped whether or not that can be recorded.
    let _ = session.sandbox().record_control("stop", None, false);
    match endpoint.command.get() {
        Some(command) => command.kill(Killed::Stopped, STOP_GRACE),
        None => session.end(crate::sandbox::Sandbox::STOPPED).await,
    }
    drop(session);
    if endpoint.socket.sandbox.is_some() {
        closed(closing).await;
    }
}
