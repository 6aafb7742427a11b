//! One client's session, between JSON and rmcp's types.
//!
//! rmcp's own stream transport drops bad input without a word, and has no batches, which the revision
//! of 2025-03-26 requires.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rmcp::RoleServer;
use rmcp::model::{ClientJsonRpcMessage, RequestId, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::mpsc;

use super::Server;
use super::backpressure::Backpressure;
use crate::server::rpc::batch::{self, Batches, MAX_BATCH};
use crate::server::rpc::framing::{INVALID_REQUEST, error_reply};

const QUEUE: usize = 16;

/// Takes a client's messages. Dropping every clone ends the session.
#[derive(Clone)]
pub(super) struct Inbox {
    messages: mpsc::Sender<ClientJsonRpcMessage>,
    outbox: Outbox,
}

#[derive(Clone)]
struct Outbox {
    lines: mpsc::Sender<String>,
    batches: Batches<Value>,
    /// We have sent a request of our own.
    has_asked: Arc<AtomicBool>,
}

struct Session {
    messages: mpsc::Receiver<ClientJsonRpcMessage>,
    outbox: Outbox,
    backpressure: Backpressure,
}

/// Returns the inbox, the messages for the client, and the future that runs the session.
pub(super) fn session(server: Server) -> (Inbox, mpsc::Receiver<String>, impl Future<Output = ()>) {
    let ((messages, incoming), (lines, outgoing)) = (mpsc::channel(QUEUE), mpsc::channel(QUEUE));
    let outbox = Outbox { lines, batches: Batches::default(), has_asked: Arc::default() };
    let session =
        Session { messages: incoming, outbox: outbox.clone(), backpressure: Backpressure::default() };
    let work = async move {
        // An error here means that the client left before the handshake.
        if let Ok(running) = rmcp::serve_server(server, session).await {
            let _ = running.waiting().await;
        }
    };
    (Inbox { messages, outbox }, outgoing, work)
}

fn request_id(message: &Value) -> Option<Value> {
    message.get("method").and(message.get("id")).filter(|id| id.is_string() || id.is_number()).cloned()
}

impl Inbox {
    /// Takes a message, or the reply to one that could not be read.
    pub async fn deliver(&self, message: Result<Value, Value>) {
        match message {
            Ok(Value::Array(batch)) if batch.len() > MAX_BATCH => {
                _ = self.outbox.send(batch::wrong_length()).await
            }
            Ok(Value::Array(batch)) if !batch.is_empty() => {
                self.outbox.batches.expect(batch.iter().filter_map(request_id).collect());
                for message in batch {
                    self.deliver_one(message).await;
                }
            }
            Ok(message) => self.deliver_one(message).await,
            Err(reply) => _ = self.outbox.send(reply).await,
        }
    }

    async fn deliver_one(&self, message: Value) {
        if message["method"] == "notifications/cancelled" {
            // No reply will come for that request, so its batch must not wait for one.
            let _ = self.outbox.settle(&message["params"]["requestId"], None).await;
        }
        match ClientJsonRpcMessage::deserialize(&message) {
            // Nothing waits for this, and before the handshake rmcp would end the session for it.
            Ok(ClientJsonRpcMessage::Response(_) | ClientJsonRpcMessage::Error(_))
                if !self.outbox.has_asked.load(Ordering::Relaxed) => {}
            Ok(parsed) => {
                drop(message);
                let _ = self.messages.send(parsed).await;
            }
            Err(_) if message["method"].is_string() && message.get("id").is_none() => {}
            Err(_) => {
                let advice = "not a JSON-RPC request: it needs \"jsonrpc\": \"2.0\", a string or integer `id`, a \
                              `method`, and `params` that are an object";
                let id = message.get("id").filter(|id| id.is_string() || id.is_number()).cloned();
                let _ = self.outbox.send(error_reply(id.unwrap_or_default(), INVALID_REQUEST, advice)).await;
            }
        }
    }
}

impl Outbox {
    async fn send(&self, message: Value) -> io::Result<()> {
        self.settle(&message["id"], Some(message.to_string())).await
    }

    /// Sends a message, unless it belongs to a batch that is not complete.
    async fn settle(&self, id: &Value, message: Option<String>) -> io::Result<()> {
        let Some(line) = self.batches.settle(id, message) else { return Ok(()) };
        self.lines.send(line).await.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl Transport<RoleServer> for Session {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let is_request = matches!(message, ServerJsonRpcMessage::Request(_));
        self.outbox.has_asked.fetch_or(is_request, Ordering::Relaxed);
        // As text, a message that has to wait takes a fraction of the memory.
        let prepared = serde_json::to_value(message).map(|message| {
            // Our own ids have nothing to do with the client's.
            let (id, text) =
                (if is_request { Value::Null } else { message["id"].clone() }, message.to_string());
            (self.backpressure.sending(text.len(), RequestId::deserialize(&id).ok()), id, text)
        });
        let outbox = self.outbox.clone();
        async move {
            let (_unsent, id, text) = prepared?;
            outbox.settle(&id, Some(text)).await
        }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        self.backpressure.room().await;
        self.messages.recv().await.inspect(|message| self.backpressure.received(message))
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}
