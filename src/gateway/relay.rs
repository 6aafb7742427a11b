//! Carries a connection's bytes both ways.

use std::sync::atomic::Ordering;

use super::connections::{Connection, Phase};
use super::inspect::{self, Inspector, Violation};
use super::stream::{End, Sink, Source, Splicer};
use crate::guest::wire::CHUNK;

/// Decoding HTTP/2's headers is slow, so other tasks get a turn after this many bytes.
const HTTP2_TURN_BYTES: usize = 4096;

enum Abort {
    Broken,
    Violation(Violation),
}

/// Relays a connection that the sandbox made, until both sides are done. `early` was read from the sandbox
/// already. `on_violation` is called before the sandbox can notice the cut, and `sent` is dropped once its
/// last byte has gone out.
pub(super) async fn outbound(
    [mut inner, mut outer]: [End; 2],
    connection: &Connection,
    early: Vec<u8>,
    inspector: Inspector<'_>,
    sent: impl Sized,
    on_violation: impl FnOnce(Violation),
) {
    let other_protocol = inspector.other_protocol();
    let requests = async {
        let _sent = sent;
        pump(&mut inner.source, &outer.sink, early, Some(inspector), Some(connection)).await
    };
    let answers = async {
        let first = outer.source.read().await.or(Err(Abort::Broken))?;
        if first.is_empty() {
            inner.sink.finish();
            return Ok(());
        }
        other_protocol.store(inspect::is_other_protocol(&first), Ordering::Relaxed);
        pump(&mut outer.source, &inner.sink, first, None, None).await
    };
    let outcome = both(requests, answers, connection).await;
    conclude([inner, outer], outcome, on_violation).await;
}

/// The same for a connection to a published port.
pub(super) async fn inbound([mut inner, mut outer]: [End; 2], connection: &Connection, sent: impl Sized) {
    let requests = pump(&mut outer.source, &inner.sink, Vec::new(), None, Some(connection));
    let answers = async {
        let _sent = sent;
        pump(&mut inner.source, &outer.sink, Vec::new(), None, None).await
    };
    let outcome = both(requests, answers, connection).await;
    conclude([inner, outer], outcome, drop).await;
}

/// Returns whether the client is still there.
async fn both(
    requests: impl Future<Output = Result<(), Abort>>,
    answers: impl Future<Output = Result<(), Abort>>,
    connection: &Connection,
) -> Result<bool, Abort> {
    tokio::select! {
        outcome = async { tokio::try_join!(requests, answers) } => outcome.map(|_| true),
        // Part of a request must not pass for the whole.
        () = connection.abandoned() => (connection.phase() == Phase::Delivered).then_some(false).ok_or(Abort::Broken),
    }
}

async fn conclude(
    [inner, outer]: [End; 2],
    outcome: Result<bool, Abort>,
    on_violation: impl FnOnce(Violation),
) {
    match outcome {
        Ok(true) => inner.close().await,
        Ok(false) => {}
        Err(abort) => {
            if let Abort::Violation(violation) = abort {
                on_violation(violation);
            }
            inner.reset();
            outer.reset();
        }
    }
}

/// A side that stops reading ends this direction only: what it has sent may still be on its way.
/// `client` is given for the direction that starts at the client.
async fn pump(
    from: &mut Source,
    to: &Sink,
    mut bytes: Vec<u8>,
    mut inspector: Option<Inspector<'_>>,
    client: Option<&Connection>,
) -> Result<(), Abort> {
    let enter = |phase| client.iter().for_each(|client| client.enter(phase));
    let mut splicer = None;
    'stream: loop {
        // Only a connection that moves bulk is worth two more descriptors.
        if bytes.len() >= CHUNK / 4
            && splicer.is_none()
            && matches!((&*from, to), (Source::Socket(_), Sink::Socket(_)))
        {
            splicer = Splicer::new();
        }
        let passed = match &mut inspector {
            Some(inspector) if inspector.unchecked() != u64::MAX => {
                inspected(inspector, bytes).await.map_err(Abort::Violation)?
            }
            _ => bytes,
        };
        enter(Phase::Delivering);
        if to.write(&{ passed }).await.is_err() {
            break;
        }
        enter(Phase::Reading);
        while let (Some(splicer), Source::Socket(from), Sink::Socket(to)) = (&splicer, &*from, to)
            && let limit @ 1.. = inspector.as_ref().map_or(u64::MAX, Inspector::unchecked)
            && let count @ 1.. = splicer.fill(from, limit).await.or(Err(Abort::Broken))?
        {
            inspector.iter_mut().for_each(|inspector| inspector.skip(count as u64));
            enter(Phase::Delivering);
            if splicer.drain(to, count).await.is_err() {
                break 'stream;
            }
            enter(Phase::Reading);
        }
        bytes = from.read().await.or(Err(Abort::Broken))?;
        if bytes.is_empty() {
            to.finish();
            break;
        }
    }
    enter(Phase::Delivered);
    Ok(())
}

async fn inspected(inspector: &mut Inspector<'_>, bytes: Vec<u8>) -> Result<Vec<u8>, Violation> {
    if !inspector.is_http2() {
        return inspector.feed(&bytes);
    }
    let mut passed = Vec::with_capacity(bytes.len());
    for piece in bytes.chunks(HTTP2_TURN_BYTES) {
        let is_payload = inspector.unchecked() >= piece.len() as u64;
        passed.extend(inspector.feed(piece)?);
        if !is_payload {
            tokio::task::yield_now().await;
        }
    }
    Ok(passed)
}
