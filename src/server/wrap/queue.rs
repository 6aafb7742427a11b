//! A queue of messages that is bounded by their size: many small ones fit, or a single large one.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::Message;

const BUDGET_BYTES: usize = 4 << 20;
const OVERHEAD_BYTES: usize = 256;

type Entry = (Message, Option<OwnedSemaphorePermit>);

#[derive(Clone)]
pub(super) struct Sender {
    entries: mpsc::UnboundedSender<Entry>,
    room: Arc<Semaphore>,
}

pub(super) struct Receiver(mpsc::UnboundedReceiver<Entry>);

pub(super) fn new() -> (Sender, Receiver) {
    let (entries, receiver) = mpsc::unbounded_channel();
    (Sender { entries, room: Semaphore::new(BUDGET_BYTES).into() }, Receiver(receiver))
}

fn cost(message: &Message) -> u32 {
    (message.as_str().len() + OVERHEAD_BYTES).min(BUDGET_BYTES) as u32
}

/// Each way to send returns whether the message was taken.
impl Sender {
    /// Waits for room.
    pub async fn send(&self, message: Message) -> bool {
        let room = self.room.clone().acquire_many_owned(cost(&message)).await.ok();
        self.entries.send((message, room)).is_ok()
    }

    /// For a sender that serves others too, and so may not wait.
    pub fn offer(&self, message: Message) -> bool {
        let room = self.room.clone().try_acquire_many_owned(cost(&message));
        room.is_ok_and(|room| self.entries.send((message, Some(room))).is_ok())
    }

    /// Needs no room. For messages whose number is bounded otherwise, such as the response to a request.
    pub fn push(&self, message: Message) -> bool {
        self.entries.send((message, None)).is_ok()
    }

    pub fn is_closed(&self) -> bool {
        self.entries.is_closed()
    }

    pub async fn closed(&self) {
        self.entries.closed().await;
    }
}

impl Receiver {
    /// `None` once every sender is gone. Safe to cancel.
    pub async fn recv(&mut self) -> Option<Message> {
        self.0.recv().await.map(|(message, _)| message)
    }

    pub fn try_recv(&mut self) -> Option<Message> {
        self.0.try_recv().ok().map(|(message, _)| message)
    }

    /// Takes no more. What is queued can still be received.
    pub fn close(&mut self) {
        self.0.close();
    }
}
