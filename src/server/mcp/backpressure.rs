//! Holds a client's messages back while the replies to its earlier ones would take too much memory.

use std::time::Duration;

use rmcp::model::{ClientJsonRpcMessage, ClientRequest, RequestId};
use tokio::sync::watch;
use tokio::time::Instant;

/// Of replies that wait for the client to read them.
const MAX_UNSENT_BYTES: usize = 16 << 20;
/// A request of a hundred bytes can read a file of megabytes, so only this many run at once.
const MAX_READS: usize = 8;
/// Reads that take longer are stuck or were cancelled, and must not hold up the session.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub(super) struct Backpressure(watch::Sender<Load>);

#[derive(Default)]
struct Load {
    unsent_bytes: usize,
    /// Each with the time at which it stops counting, the oldest first.
    reads: Vec<(RequestId, Instant)>,
}

/// A message on its way to the client, until this is dropped.
pub(super) struct Unsent(Backpressure, usize);

impl Backpressure {
    /// Waits until another message may be taken. Safe to cancel.
    pub async fn room(&self) {
        let mut load = self.0.subscribe();
        let oldest = load.borrow().reads.first().map(|(_, expiry)| *expiry);
        if let Some(expiry) = oldest {
            let _ = tokio::time::timeout_at(expiry, load.wait_for(|load| load.reads.len() < MAX_READS)).await;
            self.0.send_modify(|load| load.reads.retain(|(_, expiry)| *expiry > Instant::now()));
        }
        let _ = load.wait_for(|load| load.unsent_bytes < MAX_UNSENT_BYTES).await;
    }

    pub fn received(&self, message: &ClientJsonRpcMessage) {
        let ClientJsonRpcMessage::Request(message) = message else { return };
        let is_read = match &message.request {
            ClientRequest::ReadResourceRequest(_) => true,
            ClientRequest::CallToolRequest(call) => call.params.name == "read_file",
            _ => false,
        };
        if is_read {
            self.0.send_modify(|load| load.reads.push((message.id.clone(), Instant::now() + READ_TIMEOUT)));
        }
    }

    /// `answers` is the request that the message replies to.
    pub fn sending(&self, bytes: usize, answers: Option<RequestId>) -> Unsent {
        self.0.send_modify(|load| {
            load.unsent_bytes += bytes;
            load.reads.retain(|(id, _)| Some(id) != answers.as_ref());
        });
        Unsent(self.clone(), bytes)
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.0.0.send_modify(|load| load.unsent_bytes -= self.1);
    }
}
