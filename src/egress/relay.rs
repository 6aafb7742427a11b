//! Carries a connection's bytes both ways.

use super::inspect::{Inspector, Violation};
use super::stream::{End, Sink, Source, Splicer};
use crate::guest::wire::CHUNK;

enum Abort {
    Broken,
    Violation(Violation),
}

/// Relays until both sides are done. `early` was read from the sandbox already. `on_violation` is
/// called before the sandbox can notice the cut, and `sent` is dropped once its last byte has gone out.
pub(super) async fn relay(
    mut inner: End,
    mut outer: End,
    early: Vec<u8>,
    inspector: Option<Inspector<'_>>,
    sent: impl Sized,
    on_violation: impl FnOnce(Violation),
) {
    let outbound = async {
        let _sent = sent;
        pump(&mut inner.source, &outer.sink, early, inspector).await
    };
    match tokio::try_join!(outbound, pump(&mut outer.source, &inner.sink, Vec::new(), None)) {
        Ok(_) => inner.close().await,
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
async fn pump(
    from: &mut Source,
    to: &Sink,
    mut bytes: Vec<u8>,
    mut inspector: Option<Inspector<'_>>,
) -> Result<(), Abort> {
    let mut splicer = None;
    loop {
        // Only a connection that moves bulk is worth two more descriptors.
        if bytes.len() >= CHUNK / 4
            && splicer.is_none()
            && matches!((&*from, to), (Source::Socket(_), Sink::Socket(_)))
        {
            splicer = Splicer::new();
        }
        let passed = match &mut inspector {
            Some(inspector) if inspector.unchecked() != u64::MAX => {
                inspector.feed(&bytes).map_err(Abort::Violation)?
            }
            _ => bytes,
        };
        if to.write(&{ passed }).await.is_err() {
            return Ok(());
        }
        while let (Some(splicer), Source::Socket(from), Sink::Socket(to)) = (&splicer, &*from, to)
            && let limit @ 1.. = inspector.as_ref().map_or(u64::MAX, Inspector::unchecked)
            && let count @ 1.. = splicer.fill(from, limit).await.or(Err(Abort::Broken))?
        {
            inspector.iter_mut().for_each(|inspector| inspector.skip(count as u64));
            if splicer.drain(to, count).await.is_err() {
                return Ok(());
            }
        }
        bytes = from.read().await.or(Err(Abort::Broken))?;
        if bytes.is_empty() {
            to.finish();
            return Ok(());
        }
    }
}
