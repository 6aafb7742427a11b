//! A call across the bridge. When the server asks something, the client gets `input_required`, and the
//! call waits here until the client repeats it with the answers.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::call_router::{CallRouter, OpenCall, Status, TURN_TIMEOUT};
use super::{Bridge, without_envelope};
use crate::host::random_hex;
use crate::server::wrap::handshake::LOG_LEVEL;
use crate::server::wrap::message::{INTERNAL_ERROR, INVALID_PARAMS, Id};
use crate::server::wrap::multiplexer::{Call, Caller};
use crate::server::wrap::{Message, json, queue};
use crate::sync::lock;

pub(super) const STATE: &[&str] = &["params", "requestState"];
pub(super) const ANSWERS: &[&str] = &["params", "inputResponses"];
const CAN_ASK: &[&str] = &["tools/call", "prompts/get", "resources/read"];
/// A person may have to fill in a form.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const MAX_PARKED: usize = 256;

struct PendingCall {
    call: Call,
    router: Arc<CallRouter>,
    subject: String,
    has_started: bool,
    has_ended: bool,
    /// What the client has been asked, each under its key.
    questions: Vec<(String, Message)>,
    asked: usize,
}

pub(super) struct Parked {
    pending: PendingCall,
    since: Instant,
    _expiry: AbortOnDropHandle<()>,
}

impl PendingCall {
    fn add(&mut self, question: Message) {
        self.asked += 1;
        self.questions.push((format!("input-{}", self.asked), question));
    }
}

impl Drop for PendingCall {
    fn drop(&mut self) {
        let unseen: Vec<_> = std::iter::from_fn(|| self.call.try_next()).collect();
        let has_ended = self.has_ended || unseen.iter().any(|message| message.method().is_none());
        let given = self.questions.drain(..).map(|(_, question)| question);
        let unanswered = given.chain(unseen.into_iter().filter(Message::is_request));
        self.router.unregister(&self.call, self.has_started && !has_ended, unanswered);
    }
}

fn subject_of(request: &Message) -> String {
    let name = request.string(&["params", "name"]).or_else(|| request.string(&["params", "uri"]));
    format!("{} {:.1024}", request.method().unwrap_or_default(), name.unwrap_or_default())
}

fn continues(request: &Message) -> bool {
    request.raw(STATE).is_some_and(|state| state != "null")
}

impl Bridge {
    /// Whether this child can serve a request.
    pub(in crate::server::wrap) fn admits(&self, request: &Message) -> bool {
        self.router.admits(&subject_of(request))
    }

    /// Whether the request continues a call that waits here.
    pub(in crate::server::wrap) fn has_parked(&self, request: &Message) -> bool {
        let parked = lock(&self.parked);
        !parked.is_empty() && request.string(STATE).is_some_and(|state| parked.contains_key(&state))
    }

    /// Sends the call's notifications to `client`, and returns the response for it. `None` if by its turn the
    /// call must go to another child.
    pub(super) async fn forward(
        &self,
        request: Message,
        caller: &Caller,
        client: &queue::Sender,
    ) -> Option<Message> {
        let (subject, log_level) = (subject_of(&request), request.string(LOG_LEVEL));
        let can_ask = request.method().is_some_and(|method| CAN_ASK.contains(&method));
        if log_level.is_some() {
            self.enable_logging().await;
        }
        let mut turn = if can_ask { self.router.take_turn(&subject).await } else { None };
        if !continues(&request) && !self.router.admits(&subject) {
            return None;
        }
        let Some(mut pending) = self.begin_or_resume(&request, &subject) else {
            let reason = "this `requestState` is unknown, or has expired; make the call again without it";
            return Some(Message::error(&caller.id, INVALID_PARAMS, reason));
        };
        let inbox = pending.call.inbox.clone();
        self.router.register(
            &pending.call,
            OpenCall { subject, can_ask, log_level, status: Status::Running, inbox },
        );
        pending.questions.retain(|(key, question)| {
            let answer = request.raw(&[ANSWERS, &[key]].concat()).filter(|answer| answer.starts_with('{'));
            question.request_id().zip(answer).map(|(id, it)| self.mux.tell(Message::result(id, it))).is_none()
        });
        let (mut request, mut end_of_turn) = (Some(request), pin!(tokio::time::sleep(TURN_TIMEOUT)));
        let yields_turn = !self.router.is_known_to_ask(&pending.subject);
        loop {
            let message = match pending.call.try_next() {
                Some(message) => message,
                None if !pending.questions.is_empty() => return Some(self.park(pending, &caller.id)),
                None => {
                    if let Some(request) = request.take().filter(|_| !pending.has_started) {
                        pending.has_started = true;
                        pending.call.start(without_envelope(request)).await;
                    }
                    tokio::select! {
                        message = pending.call.next() => message,
                        () = &mut end_of_turn, if yields_turn && turn.is_some() => {
                            turn = None;
                            continue;
                        }
                    }
                }
            };
            if message.is_request() {
                pending.add(message);
            } else if message.method().is_none() {
                pending.has_ended = true;
                return Some(message.with_id(&caller.id));
            } else if let Some(notification) = caller.address(message) {
                // A client that does not read must not keep the others from their turns.
                match turn {
                    Some(_) => self.mux.notify(client, notification),
                    None => _ = client.send(notification).await,
                }
            }
        }
    }

    /// A new pending call, or the one that the request continues.
    fn begin_or_resume(&self, request: &Message, subject: &str) -> Option<PendingCall> {
        if !continues(request) {
            let (call, router, subject) = (self.mux.call(), self.router.clone(), subject.into());
            return Some(PendingCall {
                call,
                router,
                subject,
                has_started: false,
                has_ended: false,
                questions: Vec::new(),
                asked: 0,
            });
        }
        let (state, mut parked) = (request.string(STATE)?, lock(&self.parked));
        parked.get(&state).filter(|it| it.pending.subject == subject)?;
        parked.remove(&state).map(|it| it.pending)
    }

    fn park(&self, pending: PendingCall, id: &Id) -> Message {
        let state = match random_hex(16) {
            Ok(state) => state,
            Err(error) => return Message::error(id, INTERNAL_ERROR, &error.to_string()),
        };
        let mut result = format!(r#"{{"resultType":"input_required","requestState":"{state}"}}"#);
        for (key, question) in &pending.questions {
            for member in ["method", "params"] {
                result = json::edit(&result, &["inputRequests", key, member], question.raw(&[member]));
            }
        }
        self.router.park(&pending.call);
        let (parked, key) = (Arc::downgrade(&self.parked), state.clone());
        let expiry = tokio::spawn(async move {
            tokio::time::sleep(ANSWER_TIMEOUT).await;
            if let Some(parked) = parked.upgrade() {
                lock(&parked).remove(&key);
            }
        });
        let mut parked = lock(&self.parked);
        if parked.len() == MAX_PARKED {
            let oldest = parked.values().map(|it| it.since).min();
            parked.retain(|_, it| Some(it.since) != oldest);
        }
        parked.insert(
            state,
            Parked { pending, since: Instant::now(), _expiry: AbortOnDropHandle::new(expiry) },
        );
        Message::result(id, result)
    }
}
