//! `launch_sandbox(from_checkpoint)`

use std::path::PathBuf;

use super::see_through;
use crate::checkpoint::report::spelled;
use crate::checkpoint::{History, unknown};
use crate::error::{Error, ErrorCode, Result};
use crate::session::Session;
use crate::session::undo::Seed;
use crate::tools::Context;

/// The default sandbox's checkpoint of this name, or else a launched one's. `SANDBOX_ID/NAME` says whose.
pub(in crate::tools) async fn source(context: &mut Context, name: &str) -> Result<Seed> {
    let seed =
        |history: History, name, withheld| Ok(Seed { record: history.find(Some(name))?, history, withheld });
    if let Some((id, name)) = name.split_once('/') {
        let unknown = || ErrorCode::NotFound.because(format!("the sandbox {id:.64?} has no checkpoint"));
        return seed(History::existing(id.as_ref())?.ok_or_else(unknown)?, name, None);
    }
    context.await_image().await?;
    let (default, mut labels) = (context.fleet.default_session().await?, Vec::new());
    let launched = context.fleet.list().into_iter().map(|it| PathBuf::from(it.id()));
    let mut found: Option<(PathBuf, Seed)> = None;
    for owner in [default.undo().history_owner()].into_iter().chain(launched) {
        let Some(history) = History::existing(&owner)? else { continue };
        let (own, is_default) = (history.labels()?, owner == default.undo().history_owner());
        let has_it = own.iter().any(|label| label.name == name);
        labels.extend(own);
        match &found {
            _ if !has_it => {}
            None if is_default => return seed(history, name, Some(default.undo().withheld().await?)),
            None => found = Some((owner, seed(history, name, None)?)),
            // As a sandbox has that was started from it.
            Some((_, first)) if history.find(Some(name))?.has_files_of(&first.record) => {}
            Some((first, _)) => {
                return Err(Error::invalid(format!("several sandboxes have a checkpoint named `{name}`"))
                    .advise(format!("say whose, as in {}/{name}", spelled(first))));
            }
        }
    }
    found.map(|(_, seed)| seed).ok_or_else(|| unknown(Some(name), &labels))
}

/// Fills a sandbox that was just launched, or else ends it.
pub(in crate::tools) async fn fork(context: &Context, session: &Session, seed: Seed) -> Result<()> {
    let (session, fleet) = (session.clone(), context.fleet.clone());
    let work = |progress| async move {
        let outcome = session.undo().start_from(seed, progress).await;
        if outcome.is_err() {
            fleet.terminate(session.id()).await?;
        }
        outcome
    };
    see_through(context, work).await
}
