//! Lets many clients use one child. Each request goes to it under a number of our own, which also stands
//! in for its progress token, and what comes back under that number gets the client's own again.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::json;

use super::child::ExitWatch;
use super::handshake::{LISTEN, SUBSCRIPTION_KEY};
use super::launcher::Launcher;
use super::message::{CANCELLED, CANCELLED_ID, Id, LOG_MESSAGE, OFFERED_TOKEN, PROGRESS, REPORTED_TOKEN};
use super::{Message, queue};
use crate::sync::lock;

pub(super) const NOTIFIED_SUBSCRIPTION: &[&str] = &["params", "_meta", SUBSCRIPTION_KEY];
const ENDED_SUBSCRIPTION: &[&str] = &["result", "_meta", SUBSCRIPTION_KEY];

pub(super) struct Multiplexer {
    pub launcher: Arc<Launcher>,
    pub exit: ExitWatch,
    /// Gone once the child has been told to end.
    input: Mutex<Option<queue::Sender>>,
    /// The requests that the child has not answered, and whether each is a subscription.
    calls: Mutex<HashMap<u64, (queue::Sender, bool)>>,
    last_number: AtomicU64,
}

/// One request. Dropping it before the response cancels that.
pub(super) struct Call {
    pub number: u64,
    /// For adding to what [`Call::next`] returns.
    pub inbox: queue::Sender,
    events: queue::Receiver,
    mux: Arc<Multiplexer>,
    is_refused: bool,
}

impl Multiplexer {
    pub fn new(launcher: Arc<Launcher>, input: queue::Sender, exit: ExitWatch) -> Arc<Self> {
        Arc::new(Self {
            launcher,
            exit,
            input: Some(input).into(),
            calls: Mutex::default(),
            last_number: 0.into(),
        })
    }

    pub fn call(self: &Arc<Self>) -> Call {
        let (number, (inbox, events)) = (self.last_number.fetch_add(1, Ordering::Relaxed) + 1, queue::new());
        Call { number, inbox, events, mux: self.clone(), is_refused: false }
    }

    /// Makes a request of our own, and returns the response.
    pub async fn ask(self: &Arc<Self>, request: Message) -> Message {
        let mut call = self.call();
        call.start(request).await;
        loop {
            let message = call.next().await;
            if message.method().is_none() {
                return message;
            }
        }
    }

    pub fn ask_and_forget(self: &Arc<Self>, request: Message) {
        self.tell(request.with_id(&self.call().number.into()));
    }

    /// Queues a message that a client has caused, even if the queue is full.
    pub fn tell(&self, message: Message) {
        if let Some(input) = &*lock(&self.input) {
            input.push(message);
        }
    }

    /// Queues a reply to the server. It is dropped if the queue is full, since the server is not reading.
    pub fn reply(&self, message: Message) {
        if let Some(input) = &*lock(&self.input) {
            input.offer(message);
        }
    }

    /// Whether the child is working for anyone.
    pub fn has_callers(&self) -> bool {
        lock(&self.calls).values().any(|(_, is_subscription)| !is_subscription)
    }

    pub fn close(&self) {
        *lock(&self.input) = None;
    }

    /// Hands a message of the child's to its call, and returns one that belongs to none.
    pub fn route(&self, message: Message) -> Option<Message> {
        let mut calls = lock(&self.calls);
        let is_subscription = |id: &Id| id.number().and_then(|it| calls.get(&it)).is_some_and(|call| call.1);
        let owner = match message.method() {
            None => message.response_id().cloned(),
            Some(PROGRESS) => message.id_at(REPORTED_TOKEN),
            Some(_) if message.is_request() => return Some(message),
            // Other cancellations are of the server's own requests, whose ids are not our numbers.
            Some(CANCELLED) => message.cancels().filter(is_subscription),
            Some(_) => message.id_at(NOTIFIED_SUBSCRIPTION),
        };
        let Some(number) = owner.and_then(|id| id.number()).filter(|number| calls.contains_key(number))
        else {
            return Some(message).filter(|it| it.method().is_some_and(|method| method != PROGRESS));
        };
        if message.method().is_none_or(|method| method == CANCELLED) {
            calls.remove(&number)?.0.push(message);
        } else {
            self.notify(&calls.get(&number)?.0, message);
        }
        None
    }

    /// Stdio does not say which request a notification is about. With more than one open it could reach
    /// the wrong client, so then it goes to the log.
    pub fn pass_to_sole_call(&self, notification: Message) {
        let is_about_a_call =
            notification.raw(NOTIFIED_SUBSCRIPTION).is_none() && notification.cancels().is_none();
        let calls = lock(&self.calls);
        let mut open = calls.values().filter(|(_, is_subscription)| !is_subscription);
        match (open.next(), open.next()) {
            (Some((inbox, _)), None) if is_about_a_call => {
                self.notify(inbox, notification);
            }
            _ => self.log_unsent(&notification),
        }
    }

    pub fn log_unsent(&self, notification: &Message) {
        if notification.method() == Some(LOG_MESSAGE) {
            self.launcher.log.quote(notification.raw(&["params"]).unwrap_or_default().as_bytes(), drop);
        }
    }

    /// One client that does not read must not hold up the others.
    pub fn notify(&self, inbox: &queue::Sender, notification: Message) {
        if !inbox.offer(notification) && !inbox.is_closed() {
            self.launcher.log.warn_once("a client is megabytes behind, so notifications for it are dropped");
        }
    }
}

impl Call {
    pub async fn start(&mut self, request: Message) {
        let mut request = request.with_id(&self.number.into());
        if request.raw(OFFERED_TOKEN).is_some() {
            request.set(OFFERED_TOKEN, self.number);
        }
        lock(&self.mux.calls).insert(self.number, (self.inbox.clone(), request.method() == Some(LISTEN)));
        let input = lock(&self.mux.input).clone();
        self.is_refused = !match input {
            Some(input) => input.send(request).await,
            None => false,
        };
    }

    /// Ends with a response. Safe to cancel.
    pub async fn next(&mut self) -> Message {
        if !self.is_refused
            && let Some(message) = self.events.recv().await
        {
            return message;
        }
        self.mux.exit.failure().await.reply(&self.number.into())
    }

    pub fn try_next(&mut self) -> Option<Message> {
        self.events.try_recv()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if lock(&self.mux.calls).remove(&self.number).is_some() {
            self.mux.tell(Message::call(CANCELLED, json!({"requestId": self.number})));
        }
    }
}

/// A client's own id and progress token for its request.
pub(super) struct Caller {
    pub id: Id,
    token: Option<Id>,
}

impl Caller {
    pub fn of(request: &Message, id: &Id) -> Self {
        Self { id: id.clone(), token: request.id_at(OFFERED_TOKEN) }
    }

    /// A message of a call, as this client must see it.
    pub fn address(&self, mut message: Message) -> Option<Message> {
        let (place, name) = match message.method() {
            None => {
                message = message.with_id(&self.id);
                (ENDED_SUBSCRIPTION, &self.id)
            }
            Some(PROGRESS) => (REPORTED_TOKEN, self.token.as_ref()?),
            Some(CANCELLED) => (CANCELLED_ID, &self.id),
            Some(_) => (NOTIFIED_SUBSCRIPTION, &self.id),
        };
        if message.raw(place).is_some() {
            message.edit(place, Some(name.as_json()));
        }
        Some(message)
    }
}
