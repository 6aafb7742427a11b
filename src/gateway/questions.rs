//! `--ask`: holds a connection to a new host while the operator is asked.
//!
//! The sandbox's own look-up gets a made-up address at once, since resolvers give up within seconds and do not
//! tell the port. The real look-up waits with the connection, so nothing leaves before the answer.

use std::sync::{Mutex, OnceLock};

use tokio::sync::watch;
use tokio::time::Instant;

use super::Gateway;
use super::gatekeeper::Gatekeeper;
use super::local::is_own_address;
use crate::audit::journal::Kind;
use crate::policy::network::{Destination, Host, Rule};
use crate::sync::lock;

/// Beyond these, a new host is denied without a question: a sandbox must not be able to wear the operator down.
const MAX_OPEN: usize = 8;
const MAX_ASKED: usize = 256;

/// Clones are the same question.
#[derive(Clone)]
pub(crate) struct Question {
    /// What would allow the connection.
    pub rule: Rule,
    pub deadline: Instant,
    destination: Destination,
    is_closed: watch::Sender<bool>,
}

impl Question {
    pub fn is_open(&self) -> bool {
        !*self.is_closed.borrow() && Instant::now() < self.deadline
    }

    /// What waits for it is then judged by the rules as they are.
    pub fn close(&self) {
        self.is_closed.send_replace(true);
    }

    pub async fn closed(&self) {
        let _ = tokio::time::timeout_at(self.deadline, self.is_closed.subscribe().wait_for(|it| *it)).await;
    }
}

type Listener = Box<dyn Fn(Question) + Send + Sync>;

#[derive(Default)]
pub(super) struct Questions {
    /// The closed ones stay, so that no host is asked about twice.
    asked: Mutex<Vec<Question>>,
    listener: OnceLock<Listener>,
}

impl Questions {
    pub fn close(&self, is_settled: impl Fn(&Host, Option<u16>) -> bool) {
        let asked = lock(&self.asked);
        asked
            .iter()
            .filter(|it| is_settled(&it.destination.host, Some(it.destination.port)))
            .for_each(Question::close);
    }
}

impl Gatekeeper {
    /// Only about what could be public: the host's loopback and networks are for the operator to bring up.
    pub fn may_ask_about(&self, host: &Host, port: Option<u16>) -> bool {
        let is_new = || self.decide(host, port).is_none() && !self.live.rules.borrow().denies(host, port);
        let is_own = || matches!(host, Host::Address(address) if is_own_address(*address));
        self.live.questions.listener.get().is_some()
            && is_new()
            && !self.is_ruled(host, port)
            && lock(&self.narrowing).admits(host)
            && self.network.asks_about(host)
            && !is_own()
    }

    /// Returns once the operator has answered, the time is up, or there is nothing to ask.
    pub async fn ask_about(&self, destination: &Destination) {
        if let Some(question) = self.question_about(destination) {
            question.closed().await;
        }
    }

    fn question_about(&self, destination: &Destination) -> Option<Question> {
        let (host, port, questions) = (&destination.host, Some(destination.port), &self.live.questions);
        let timeout = self.network.ask?;
        // The rules are read under this lock, so that a change on another thread is either seen or closes the question.
        let mut asked = lock(&questions.asked);
        let rule = Rule::allowing(host, port).filter(|_| self.may_ask_about(host, port))?;
        if let Some(known) = asked.iter().find(|it| it.rule == rule) {
            return Some(known.clone());
        }
        if asked.len() >= MAX_ASKED || asked.iter().filter(|it| it.is_open()).count() >= MAX_OPEN {
            return None;
        }
        let message = format!("{destination} waits for up to {} s for an answer", timeout.as_secs_f64());
        self.notices.journal().add_about(host, port, Kind::Question, message, Some(&rule));
        let (deadline, is_closed) = (Instant::now().checked_add(timeout)?, watch::Sender::new(false));
        let question = Question { rule, deadline, destination: destination.clone(), is_closed };
        asked.push(question.clone());
        drop(asked);
        questions.listener.get()?(question.clone());
        Some(question)
    }
}

impl Gateway {
    /// Until somebody listens, nobody can answer, and a new host is denied at once. `listener` must not block.
    pub fn on_question(&self, listener: impl Fn(Question) + Send + Sync + 'static) {
        if self.keeper.network.ask.is_some() {
            let _ = self.keeper.live.questions.listener.set(Box::new(listener));
        }
    }

    pub fn open_questions(&self) -> Vec<Question> {
        lock(&self.keeper.live.questions.asked).iter().filter(|it| it.is_open()).cloned().collect()
    }
}
