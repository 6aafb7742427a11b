//! Decides which call a server's question or log message is about, since stdio does not say.
//!
//! Where clients share the child, a question must never reach the wrong one. Its possible owners are all the
//! calls that the server has not answered: running, parked or cancelled. It is passed on only when there is
//! one. To make that the usual case, calls start one at a time, each once the one before has ended, has asked,
//! or has shown that it takes long. A question with several owners waits while all but one may yet end
//! without it, and is otherwise refused. From then on, calls to those tools keep their turn until they have
//! asked, and go to another child while this one has a parked or cancelled call.
//!
//! Two mix-ups cannot be detected: a question for a call that has already succeeded looks like the current call's,
//! and a server may keep one client's roots for the next.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::server::wrap::message::{INTERNAL_ERROR, Id};
use crate::server::wrap::multiplexer::{Call, Multiplexer};
use crate::server::wrap::{Message, queue};
use crate::sync::lock;

pub(super) const ROOTS: &str = "roots/list";
/// How long a call keeps the next one waiting.
pub(super) const TURN_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_HELD: usize = 64;
const MAX_HELD_BYTES: usize = 64 << 20;
const MAX_ASKERS: usize = 1024;
/// Past this many, cancelled calls share the number [`NEVER_ANSWERED`].
const MAX_CALLS: usize = 16_384;
const NEVER_ANSWERED: u64 = 0;
const AMBIGUOUS: &str = "several calls asked at once, and none says for which client; call again";
const LEVELS: &[&str] = &["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"];

/// The subjects that are known to ask questions. All children of a server share it.
#[derive(Clone, Default)]
pub(in crate::server::wrap) struct KnownAskers(Arc<Mutex<HashSet<String>>>);

impl KnownAskers {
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

pub(super) struct CallRouter {
    mux: Arc<Multiplexer>,
    /// Present if clients share the child, and can be asked.
    askers: Option<KnownAskers>,
    is_shared: bool,
    /// Whether every call takes turns, and not only those that are known to ask.
    takes_turns: bool,
    turns: tokio::sync::Mutex<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    calls: BTreeMap<u64, OpenCall>,
    /// Each question without an owner, and the calls that it could belong to.
    held: Vec<(Message, BTreeSet<u64>)>,
    /// Another child takes the new calls.
    is_retiring: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Running,
    /// It waits for its client's answers.
    Parked,
    /// Its client has given up, but the server may still be at work on it.
    Cancelled,
}

pub(super) struct OpenCall {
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
        self.calls.values().any(|it| it.status == status)
    }

    fn calls_in<'a>(&'a self, numbers: &'a BTreeSet<u64>) -> impl Iterator<Item = &'a OpenCall> {
        numbers.iter().filter_map(|number| self.calls.get(number))
    }
}

fn is_roots(question: &Message) -> bool {
    question.method() == Some(ROOTS)
}

fn rank(level: &str) -> Option<usize> {
    LEVELS.iter().position(|it| *it == level)
}

impl CallRouter {
    /// `askers` is given if clients share the child. `answerable` are the questions that they take.
    pub fn new(mux: Arc<Multiplexer>, askers: Option<KnownAskers>, answerable: &[&str]) -> Self {
        let is_shared = askers.is_some();
        Self {
            mux,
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

    /// Whether a new call may start here. Many servers never answer a cancelled call, so the child is
    /// retired as soon as such a call could be confused with a new one.
    pub fn admits(&self, subject: &str) -> bool {
        let (mut state, asks) = (lock(&self.state), self.is_known_to_ask(subject));
        state.is_retiring |= asks && state.has(Status::Cancelled);
        !(state.is_retiring || asks && state.has(Status::Parked))
    }

    /// Whether the child takes no new calls, and has no parked one that a client could resume.
    pub fn is_retired(&self) -> bool {
        let state = lock(&self.state);
        state.is_retiring && !state.has(Status::Parked)
    }

    pub fn register(&self, call: &Call, open_call: OpenCall) {
        let mut state = lock(&self.state);
        state.calls.insert(call.number, open_call);
        self.assign(&mut state);
    }

    pub fn park(&self, call: &Call) {
        let mut state = lock(&self.state);
        state.calls.entry(call.number).and_modify(|open_call| open_call.status = Status::Parked);
        self.assign(&mut state);
    }

    /// The server has answered a call. It is ruled out as the owner of the held questions, unless it may have
    /// asked one and then given up, in which case that question is refused.
    pub fn take_response(&self, response: &Message) {
        let mut state = lock(&self.state);
        let number = response.response_id().and_then(Id::number).filter(|it| *it != NEVER_ANSWERED);
        let Some((number, ended)) = number.and_then(|it| state.calls.remove_entry(&it)) else { return };
        for (question, mut candidates) in std::mem::take(&mut state.held) {
            let is_suspect = candidates.remove(&number)
                && (response.raw(&["error"]).is_some()
                    || response.raw(&["result", "isError"]) == Some("true")
                    || self.is_known_to_ask(&ended.subject)
                    || state.calls_in(&candidates).any(|other| other.subject == ended.subject));
            match is_suspect {
                true => self.refuse_as_ambiguous(&question, state.calls_in(&candidates)),
                false => state.held.push((question, candidates)),
            }
        }
        self.assign(&mut state);
    }

    /// `unanswered` are the questions that were routed to the call, and that its client never answered.
    pub fn unregister(&self, call: &Call, is_cancelled: bool, unanswered: impl Iterator<Item = Message>) {
        let mut state = lock(&self.state);
        let left = state.calls.remove(&call.number).filter(|_| is_cancelled && self.askers.is_some());
        if let Some(open_call) = left {
            let number = if state.calls.len() < MAX_CALLS { call.number } else { NEVER_ANSWERED };
            state.calls.insert(number, OpenCall { status: Status::Cancelled, ..open_call });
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
        let could_own = |it: &OpenCall| it.can_ask || self.is_shared && !is_roots(&question);
        let eligible = || state.calls.iter().filter(|(_, it)| could_own(it));
        let candidates = match self.is_shared {
            true => eligible().map(|(number, _)| *number).collect(),
            // All calls are one client's, so any of them will do.
            false if is_roots(&question) => BTreeSet::new(),
            false => eligible()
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
                let running = state.calls_in(&candidates).filter(|it| it.status == Status::Running);
                match running.count() == candidates.len() && !is_roots(&question) {
                    true => contested.push((question, candidates)),
                    false => self.refuse_as_ambiguous(&question, state.calls_in(&candidates)),
                }
                continue;
            }
            // Roots that are asked for between calls are for the child as a whole, and wait for any call.
            let is_unowned = is_roots(&question) && candidates.is_empty();
            let owner = match is_unowned {
                true => state.calls.values().rev().find(|it| it.can_ask && it.status == Status::Running),
                false => candidates.first().and_then(|number| state.calls.get(number)),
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
            self.refuse_as_ambiguous(&question, state.calls_in(&candidates));
        }
    }

    /// When the calls are made again, they are kept apart.
    fn refuse_as_ambiguous<'a>(&self, question: &Message, owners: impl Iterator<Item = &'a OpenCall>) {
        if let Some(askers) = &self.askers {
            owners.filter(|it| it.can_ask).for_each(|owner| askers.add(&owner.subject));
        }
        self.refuse(question, AMBIGUOUS);
    }

    fn refuse(&self, question: &Message, reason: &str) {
        let reason = format!("tideyard: {reason}");
        if let Some(id) = question.request_id() {
            self.mux.reply(Message::error(id, INTERNAL_ERROR, &reason));
        }
    }

    pub fn take_log(&self, message: Message) {
        let (state, level) = (lock(&self.state), message.string(&["params", "level"]));
        let running = || state.calls.values().filter(|it| it.status == Status::Running);
        let wants = |it: &&OpenCall| {
            it.log_level
                .as_deref()
                .and_then(rank)
                .is_some_and(|least| level.as_deref().and_then(rank) >= Some(least))
        };
        match running().find(wants) {
            Some(owner) if !self.is_shared || state.calls.len() == 1 => {
                self.mux.notify(&owner.inbox, message)
            }
            _ => self.mux.log_unsent(&message),
        }
    }
}
