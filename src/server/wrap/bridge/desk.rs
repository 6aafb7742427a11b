//! Decides which call a server's question or log message is about, since stdio does not say.
//!
//! Where clients share the child, a question must never reach the wrong one. Its possible owners are all the
//! calls that the server has not answered: running, parked or cancelled. It is passed on only when there is
//! one. To make that the usual case, calls start one at a time, each once the one before has ended, has asked,
//! or has shown that it takes long. A question with several owners waits while all but one may yet end
//! without it, and is otherwise refused. From then on, calls to those tools keep their turn until they have
//! asked, and go to another child while this one has a parked or cancelled call.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::server::wrap::exchange::{Call, Exchange};
use crate::server::wrap::message::{INTERNAL_ERROR, Id};
use crate::server::wrap::{Message, queue};
use crate::sync::lock;

pub(super) const ROOTS: &str = "roots/list";
/// How long a call keeps the next one waiting.
pub(super) const TURN: Duration = Duration::from_millis(250);
const MAX_HELD: usize = 64;
const MAX_HELD_BYTES: usize = 64 << 20;
const MAX_ASKERS: usize = 1024;
/// Past this many, cancelled calls share the number [`NEVER_ANSWERED`].
const MAX_SEATS: usize = 16_384;
const NEVER_ANSWERED: u64 = 0;
const AMBIGUOUS: &str = "several calls asked at once, and none says for which client; call again";
const LEVELS: &[&str] = &["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"];

/// The subjects that are known to ask questions. All children of a server share it.
#[derive(Clone, Default)]
pub(in crate::server::wrap) struct Askers(Arc<Mutex<HashSet<String>>>);

impl Askers {
    fn add(&self, subject: &str) {
        let mut subjects = lock(&self.0);
        if subjects.len() < MAX_ASKERS {
            subjects.insert(subject.into());
        }
    }

    fn contains(&self, subject: &str) -> bool {
        lock(&self.0).contains(subject)
    }
}

pub(super) struct Desk {
    exchange: Arc<Exchange>,
    /// Present if clients share the child, and can be asked.
    askers: Option<Askers>,
    is_shared: bool,
    /// Whether every call takes turns, and not only those that are known to ask.
    takes_turns: bool,
    turns: tokio::sync::Mutex<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    seats: BTreeMap<u64, Occupant>,
    /// Each question without an owner, and the calls that it could belong to.
    held: Vec<(Message, BTreeSet<u64>)>,
    /// Another child takes the new calls.
    is_retired: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Running,
    /// It waits for its client's answers.
    Parked,
    /// Its client has given up, but the server may still be at work on it.
    Cancelled,
}

pub(super) struct Occupant {
    /// The method, and the tool, prompt or resource.
    pub subject: String,
    /// Whether its response may be `input_required`.
    pub can_ask: bool,
    pub log_level: Option<String>,
    pub status: Status,
    pub inbox: queue::Sender,
}

impl State {
    fn has(&self, status: Status) -> bool {
        self.seats.values().any(|it| it.status == status)
    }

    fn occupants<'a>(&'a self, numbers: &'a BTreeSet<u64>) -> impl Iterator<Item = &'a Occupant> {
        numbers.iter().filter_map(|number| self.seats.get(number))
    }
}

fn is_roots(question: &Message) -> bool {
    question.method() == Some(ROOTS)
}

fn rank(level: &str) -> Option<usize> {
    LEVELS.iter().position(|it| *it == level)
}

impl Desk {
    /// `askers` is given if clients share the child. `answerable` are the questions that they take.
    pub fn new(exchange: Arc<Exchange>, askers: Option<Askers>, answerable: &[&str]) -> Self {
        let is_shared = askers.is_some();
        Self {
            exchange,
            askers: askers.filter(|_| !answerable.is_empty()),
            is_shared,
            takes_turns: is_shared && answerable.iter().any(|method| *method != ROOTS),
            turns: Default::default(),
            state: Mutex::default(),
        }
    }

    pub async fn take_turn(&self, subject: &str) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        if self.takes_turns || self.is_known_to_ask(subject) { Some(self.turns.lock().await) } else { None }
    }

    pub fn is_known_to_ask(&self, subject: &str) -> bool {
        self.askers.as_ref().is_some_and(|askers| askers.contains(subject))
    }

    /// Whether a new call may start here. Many servers never answer a cancelled call, so the first call
    /// that one of those stands in the way of retires the child.
    pub fn admits(&self, subject: &str) -> bool {
        let (mut state, asks) = (lock(&self.state), self.is_known_to_ask(subject));
        state.is_retired |= asks && state.has(Status::Cancelled);
        !(state.is_retired || asks && state.has(Status::Parked))
    }

    /// Whether no client will come back to it.
    pub fn is_spent(&self) -> bool {
        let state = lock(&self.state);
        state.is_retired && !state.has(Status::Parked)
    }

    pub fn seat(&self, call: &Call, occupant: Occupant) {
        let mut state = lock(&self.state);
        state.seats.insert(call.number, occupant);
        self.assign(&mut state);
    }

    pub fn park(&self, call: &Call) {
        let mut state = lock(&self.state);
        state.seats.entry(call.number).and_modify(|occupant| occupant.status = Status::Parked);
        self.assign(&mut state);
    }

    /// The server has answered a call. That clears it of the questions that wait, unless it could well have
    /// asked one and then given up.
    pub fn take_response(&self, response: &Message) {
        let mut state = lock(&self.state);
        let number = response.response_id().and_then(Id::number).filter(|it| *it != NEVER_ANSWERED);
        let Some((number, ended)) = number.and_then(|it| state.seats.remove_entry(&it)) else { return };
        for (question, mut candidates) in std::mem::take(&mut state.held) {
            let is_suspect = candidates.remove(&number)
                && (response.raw(&["error"]).is_some()
                    || response.raw(&["result", "isError"]) == Some("true")
                    || self.is_known_to_ask(&ended.subject)
                    || state.occupants(&candidates).any(|other| other.subject == ended.subject));
            match is_suspect {
                true => self.refuse_as_ambiguous(&question, state.occupants(&candidates)),
                false => state.held.push((question, candidates)),
            }
        }
        self.assign(&mut state);
    }

    /// `unanswered` are the questions that the call was given in vain.
    pub fn leave(&self, call: &Call, is_cancelled: bool, unanswered: impl Iterator<Item = Message>) {
        let mut state = lock(&self.state);
        let left = state.seats.remove(&call.number).filter(|_| is_cancelled && self.askers.is_some());
        if let Some(occupant) = left {
            let number = if state.seats.len() < MAX_SEATS { call.number } else { NEVER_ANSWERED };
            state.seats.insert(number, Occupant { status: Status::Cancelled, ..occupant });
        }
        state.held.extend(unanswered.map(|question| (question, BTreeSet::new())));
        self.assign(&mut state);
    }

    pub fn take_question(&self, question: Message) {
        let mut state = lock(&self.state);
        let bytes = state.held.iter().map(|(held, _)| held.as_str().len()).sum::<usize>();
        if state.held.len() >= MAX_HELD || bytes > MAX_HELD_BYTES {
            return self.refuse(&question, "too many requests are waiting for a client");
        }
        let could_own = |it: &Occupant| it.can_ask || self.is_shared && !is_roots(&question);
        let seated = || state.seats.iter().filter(|(_, it)| could_own(it));
        let candidates = match self.is_shared {
            true => seated().map(|(number, _)| *number).collect(),
            // All calls are one client's, so any of them will do.
            false if is_roots(&question) => BTreeSet::new(),
            false => seated()
                .max_by_key(|(_, it)| it.status == Status::Running)
                .map(|it| *it.0)
                .into_iter()
                .collect(),
        };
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
            if candidates.len() > 1 {
                // Calls may all be waiting for the same roots, and one that is not running will not end soon.
                let running = state.occupants(&candidates).filter(|it| it.status == Status::Running);
                match running.count() == candidates.len() && !is_roots(&question) {
                    true => contested.push((question, candidates)),
                    false => self.refuse_as_ambiguous(&question, state.occupants(&candidates)),
                }
                continue;
            }
            // Roots that are asked for between calls are for the child as a whole, and wait for any call.
            let is_unowned = is_roots(&question) && candidates.is_empty();
            let owner = match is_unowned {
                true => state.seats.values().rev().find(|it| it.can_ask && it.status == Status::Running),
                false => candidates.first().and_then(|number| state.seats.get(number)),
            };
            if let Some((askers, owner)) = self.askers.as_ref().zip(owner)
                && owner.can_ask
                && !is_roots(&question)
            {
                askers.add(&owner.subject);
            }
            match owner {
                Some(it)
                    if it.can_ask && it.status != Status::Cancelled && it.inbox.offer(question.clone()) => {}
                None if is_unowned => state.held.push((question, candidates)),
                _ => self
                    .refuse(&question, "a client of 2026-07-28 can be asked only while it waits for a call"),
            }
        }
        let stuck: BTreeSet<u64> = contested.iter().flat_map(|(_, candidates)| candidates).copied().collect();
        if contested.len() < stuck.len() {
            return state.held.append(&mut contested);
        }
        for (question, candidates) in contested {
            self.refuse_as_ambiguous(&question, state.occupants(&candidates));
        }
    }

    /// When the calls are made again, they are kept apart.
    fn refuse_as_ambiguous<'a>(&self, question: &Message, owners: impl Iterator<Item = &'a Occupant>) {
        if let Some(askers) = &self.askers {
            owners.filter(|it| it.can_ask).for_each(|owner| askers.add(&owner.subject));
        }
        self.refuse(question, AMBIGUOUS);
    }

    fn refuse(&self, question: &Message, reason: &str) {
        let reason = format!("tideyard: {reason}");
        if let Some(id) = question.request_id() {
            self.exchange.reply(Message::error(id, INTERNAL_ERROR, &reason));
        }
    }

    pub fn take_log(&self, message: Message) {
        let (state, level) = (lock(&self.state), message.string(&["params", "level"]));
        let running = || state.seats.values().filter(|it| it.status == Status::Running);
        let wants = |it: &&Occupant| {
            it.log_level
                .as_deref()
                .and_then(rank)
                .is_some_and(|least| level.as_deref().and_then(rank) >= Some(least))
        };
        match running().find(wants) {
            Some(owner) if !self.is_shared || state.seats.len() == 1 => {
                self.exchange.notify(&owner.inbox, message)
            }
            _ => self.exchange.log_unsent(&message),
        }
    }
}
