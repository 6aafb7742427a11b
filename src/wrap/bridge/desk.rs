//! Decides which call a server's question or log message is about, since stdio does not say.
//!
//! Where clients share the child, a question must never reach the wrong one. So calls start one at a
//! time, each once the one before has ended, has asked, or has shown that it takes long. A question that
//! still has several possible owners waits until all but one have ended, and is refused if they are all
//! waiting. From then on, calls to those tools keep their turn until they have asked.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::sync::lock;
use crate::wrap::exchange::{Call, Exchange};
use crate::wrap::message::{INTERNAL_ERROR, Id};
use crate::wrap::{Message, queue};

pub(super) const ROOTS: &str = "roots/list";
/// How long a call keeps the next one waiting.
pub(super) const TURN: Duration = Duration::from_millis(250);
const MAX_HELD: usize = 64;
const MAX_HELD_BYTES: usize = 64 << 20;
const MAX_ASKERS: usize = 1024;
const LEVELS: &[&str] = &["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"];

pub(super) struct Desk {
    exchange: Arc<Exchange>,
    is_shared: bool,
    turns: Option<tokio::sync::Mutex<()>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    seats: BTreeMap<u64, Occupant>,
    /// Each question without an owner, and the calls that it could belong to.
    held: Vec<(Message, BTreeSet<u64>)>,
    askers: HashSet<String>,
}

pub(super) struct Occupant {
    /// The method, and the tool, prompt or resource.
    pub subject: String,
    /// Whether its response may be `input_required`.
    pub can_ask: bool,
    pub log_level: Option<String>,
    pub is_parked: bool,
    pub inbox: queue::Sender,
}

fn rank(level: &str) -> Option<usize> {
    LEVELS.iter().position(|it| *it == level)
}

impl Desk {
    pub fn new(exchange: Arc<Exchange>, is_shared: bool, takes_turns: bool) -> Self {
        Self {
            exchange,
            is_shared,
            turns: (is_shared && takes_turns).then(Default::default),
            state: Mutex::default(),
        }
    }

    pub async fn take_turn(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        Some(self.turns.as_ref()?.lock().await)
    }

    pub fn is_known_to_ask(&self, subject: &str) -> bool {
        lock(&self.state).askers.contains(subject)
    }

    pub fn seat(&self, call: &Call, occupant: Occupant) {
        let mut state = lock(&self.state);
        state.seats.insert(call.number, occupant);
        self.assign(&mut state);
    }

    pub fn park(&self, call: &Call) {
        lock(&self.state).seats.entry(call.number).and_modify(|occupant| occupant.is_parked = true);
    }

    /// `unanswered` are the questions that the call was given in vain.
    pub fn leave(&self, call: &Call, unanswered: impl Iterator<Item = Message>) {
        let mut state = lock(&self.state);
        state.seats.remove(&call.number);
        state.held.iter_mut().for_each(|(_, candidates)| _ = candidates.remove(&call.number));
        state.held.extend(unanswered.map(|question| (question, BTreeSet::new())));
        self.assign(&mut state);
    }

    pub fn take_question(&self, question: Message) {
        let mut state = lock(&self.state);
        let bytes = state.held.iter().map(|(held, _)| held.as_str().len()).sum::<usize>();
        if state.held.len() >= MAX_HELD || bytes > MAX_HELD_BYTES {
            return self.refuse(&question, "too many requests are waiting for a client");
        }
        let seated = |parked| state.seats.iter().filter(move |(_, it)| it.can_ask && it.is_parked == parked);
        let mut candidates: BTreeSet<u64> = seated(false).map(|(number, _)| *number).collect();
        if candidates.is_empty() {
            candidates.extend(seated(true).map(|(number, _)| *number));
        }
        state.held.push((question, candidates));
        self.assign(&mut state);
    }

    /// The server no longer wants an answer.
    pub fn withdraw(&self, id: &Id) {
        lock(&self.state).held.retain(|(question, _)| question.request_id() != Some(id));
    }

    fn assign(&self, state: &mut State) {
        let mut contested = Vec::new();
        for (question, candidates) in std::mem::take(&mut state.held) {
            // The roots are the child's, whichever call needs them, so they wait for any that can ask.
            let is_roots = question.method() == Some(ROOTS);
            let owner = match candidates.len() {
                _ if is_roots => state.seats.values().rev().find(|it| it.can_ask && !it.is_parked),
                2.. if self.is_shared => {
                    contested.push((question, candidates));
                    continue;
                }
                _ => candidates.last().and_then(|number| state.seats.get(number)),
            };
            match owner {
                Some(owner) if owner.inbox.offer(question.clone()) => {
                    if !is_roots && state.askers.len() < MAX_ASKERS {
                        state.askers.insert(owner.subject.clone());
                    }
                }
                None if is_roots => state.held.push((question, BTreeSet::new())),
                _ => self
                    .refuse(&question, "a client of 2026-07-28 can be asked only while it waits for a call"),
            }
        }
        let stuck: BTreeSet<u64> = contested.iter().flat_map(|(_, candidates)| candidates).copied().collect();
        if contested.len() < stuck.len() {
            return state.held.append(&mut contested);
        }
        let subjects = stuck.iter().filter_map(|number| state.seats.get(number)).map(|it| it.subject.clone());
        state.askers.extend(subjects.take(MAX_ASKERS.saturating_sub(state.askers.len())));
        for (question, _) in contested {
            self.refuse(&question, "several calls asked at once, and none says for which client; call again");
        }
    }

    fn refuse(&self, question: &Message, reason: &str) {
        let reason = format!("tideyard: {reason}");
        if let Some(id) = question.request_id() {
            self.exchange.reply(Message::error(id, INTERNAL_ERROR, &reason));
        }
    }

    pub fn take_log(&self, message: Message) {
        let (state, level) = (lock(&self.state), message.string(&["params", "level"]));
        let running = || state.seats.values().filter(|it| !it.is_parked);
        let wants = |it: &&Occupant| {
            it.log_level
                .as_deref()
                .and_then(rank)
                .is_some_and(|least| level.as_deref().and_then(rank) >= Some(least))
        };
        match running().find(wants) {
            Some(owner) if !self.is_shared || running().count() == 1 => {
                self.exchange.notify(&owner.inbox, message)
            }
            _ => self.exchange.log_unsent(&message),
        }
    }
}
