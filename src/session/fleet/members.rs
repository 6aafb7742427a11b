//! The launched sandboxes, and those that have ended, with the reason.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::sync::Arc;
use std::time::SystemTime;

use super::pool::Share;
use crate::error::{Error, ErrorCode, Result};
use crate::sandbox::ID_BYTES;
use crate::session::Session;

/// How many ended sandboxes are remembered, with the reason.
const REMEMBERED: usize = 1024;
/// How many of those are listed.
const LISTED: usize = 100;

#[derive(Default)]
pub(super) struct Members {
    pub running: HashMap<String, (Session, Share)>,
    /// Nothing here is an allocation of its own, which would keep a page of the heap from being freed.
    ended: VecDeque<(Summary, Arc<Error>)>,
    /// These keep `tideyard clean` from the checkpoints of the listed ones.
    holds: VecDeque<File>,
    pub retired: u64,
}

#[derive(Clone)]
pub(crate) struct Summary {
    id: [u8; ID_BYTES],
    pub running: bool,
    pub backend: &'static str,
    pub expires_at: Option<SystemTime>,
    launched: tokio::time::Instant,
}

impl Summary {
    pub fn id(&self) -> &str {
        str::from_utf8(&self.id).unwrap_or_default()
    }

    fn of(session: &Session) -> Self {
        Self {
            id: session.id().as_bytes().try_into().unwrap_or([0; ID_BYTES]),
            running: session.is_running(),
            backend: session.sandbox().capabilities().name,
            expires_at: session.expires_at(),
            launched: session.lifetime().launched,
        }
    }
}

impl Members {
    /// Lets go of a sandbox that has ended, which frees its slot.
    pub fn retire(&mut self, id: &str) {
        // A sandbox that was resumed has a later session under the same id.
        if self.running.get(id).is_some_and(|(session, _)| session.is_running()) {
            return;
        }
        let Some((session, _slot)) = self.running.remove(id) else { return };
        self.ended.truncate(REMEMBERED - 1);
        let reason = session.sandbox().link().not_running();
        let known = self.ended.iter().map(|(_, known)| known).find(|known| ***known == reason).cloned();
        self.ended.push_front((Summary::of(&session), known.unwrap_or_else(|| reason.into())));
        session.undo().share_hold().into_iter().for_each(|hold| self.holds.push_front(hold));
        self.holds.truncate(LISTED);
        self.retired += 1;
    }

    /// One that has stopped running, and still holds its share.
    pub fn ending(&self) -> Option<String> {
        self.running.iter().find(|(_, (session, _))| !session.is_running()).map(|(id, _)| id.clone())
    }

    pub fn find(&self, id: &str) -> Result<Session> {
        let ended = || self.ended.iter().find(|(summary, _)| summary.id() == id);
        let reason = match self.running.get(id) {
            Some((session, _)) if session.is_running() => return Ok(session.clone()),
            Some((session, _)) => session.sandbox().link().not_running(),
            None if let Some((_, reason)) = ended() => Error::clone(reason),
            None => {
                let unknown = ErrorCode::UnknownSandbox.because(format!("no sandbox has the id {id:.64?}"));
                return Err(unknown.advise("list_sandboxes shows the ids"));
            }
        };
        Err(reason.advise("launch_sandbox starts a new one"))
    }

    /// In the order of their launch.
    pub fn list(&self) -> Vec<Summary> {
        let running = self.running.values().map(|(session, _)| Summary::of(session));
        let mut all: Vec<Summary> =
            running.chain(self.ended.iter().take(LISTED).map(|(summary, _)| summary.clone())).collect();
        all.sort_by_key(|summary| summary.launched);
        all
    }
}
