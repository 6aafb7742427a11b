//! One request's two-way stream.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc};

use super::time_limit::TimeLimit;
use super::{Link, describe_panic};
use crate::error::{ErrorCode, Result};
use crate::guest::wire::{Blob, CHUNK, MIN_FRAME_COST, ToGuest, ToHost, WINDOW};

/// Dropping it kills whatever serves it.
pub(crate) struct Channel {
    sender: Sender,
    events: mpsc::UnboundedReceiver<ToHost>,
    /// Output that was handed on, and that the guest has not been given credit for.
    consumed: u32,
}

#[derive(Clone)]
pub(crate) struct Sender {
    pub(super) link: Link,
    pub(super) id: u32,
    pub(super) credit: Arc<Semaphore>,
    pub(super) time_limit: TimeLimit,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum WriteError {
    /// Nothing reads the input any more.
    Closed,
    /// The reader took this many bytes and then no more.
    Stalled { accepted: usize },
}

impl Channel {
    pub(super) fn new(sender: Sender, events: mpsc::UnboundedReceiver<ToHost>) -> Self {
        Self { sender, events, consumed: 0 }
    }

    pub fn sender(&self) -> Sender {
        self.sender.clone()
    }

    /// The next message, or an error if the sandbox has ended or the request's fork has panicked. Safe to cancel.
    pub async fn next(&mut self) -> Result<ToHost> {
        // Credit goes out in batches, and only once the caller has come back for more.
        if self.consumed >= WINDOW / 4 {
            self.sender.send(&ToGuest::Credit { bytes: std::mem::take(&mut self.consumed) });
        }
        let message = self.events.recv().await.ok_or_else(|| self.sender.link.not_running())?;
        match &message {
            ToHost::Data { bytes, .. } => self.consumed += MIN_FRAME_COST.max(bytes.0.len() as u32),
            ToHost::Stopped { .. } | ToHost::Members { .. } => {
                if let Some(slot) = self.sender.link.state().slots.get_mut(&self.sender.id) {
                    slot.seen.retain(|kind| *kind != std::mem::discriminant(&message));
                }
            }
            ToHost::Panicked { location, message } => {
                let panic = describe_panic(location, message);
                return Err(ErrorCode::Internal.because(format!("the sandbox's guest {panic}")));
            }
            _ => {}
        }
        Ok(message)
    }

    /// Like [`Self::next`], for a request that has no time limit. It fails once the guest has long neither
    /// sent anything nor taken any input.
    pub async fn answer(&mut self) -> Result<ToHost> {
        loop {
            let (timeout, taken) = self.sender.link.progress(self.sender.id);
            match tokio::time::timeout(timeout, self.next()).await {
                Ok(message) => return message,
                Err(_) if self.sender.link.progress(self.sender.id).1 > taken => {}
                Err(_) => {
                    return Err(ErrorCode::Io
                        .because(format!("the sandbox did not answer for {} s", timeout.as_secs()))
                        .advise("its file system may be stuck; try again, or start a new sandbox"));
                }
            }
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.sender.link.close(self.sender.id);
    }
}

impl Sender {
    pub fn send(&self, message: &ToGuest) {
        self.link.send(self.id, message);
    }

    /// Sends input as fast as it is read. With a `timeout`, gives up once none was read for that long.
    pub async fn write(&self, bytes: &[u8], timeout: Option<Duration>) -> Result<(), WriteError> {
        let mut accepted = 0;
        while accepted < bytes.len() {
            let first = self.credit.acquire();
            let first = match timeout {
                Some(timeout) => {
                    tokio::time::timeout(timeout, first).await.or(Err(WriteError::Stalled { accepted }))?
                }
                None => first.await,
            };
            first.or(Err(WriteError::Closed))?.forget();
            // Only now is it known how much credit has come.
            let length = 1 + self.credit.forget_permits((bytes.len() - accepted).min(CHUNK) - 1);
            self.send(&ToGuest::Data { bytes: Blob(bytes[accepted..][..length].to_vec()) });
            accepted += length;
        }
        Ok(())
    }
}
