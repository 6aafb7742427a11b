//! The messages on their way to a child and back, through the middleware.

use tokio::io::{AsyncWriteExt, BufReader};

use super::Relay;
use crate::server::rpc::framing::{self, INVALID_REQUEST, Outline, error_reply};
use crate::server::wrap::message::{Frame, INTERNAL_ERROR, INVALID_PARAMS};
use crate::server::wrap::middleware::Direction;
use crate::server::wrap::{Message, Verdict, queue};
use crate::session::child::{ChildInput, ChildOutput};
use crate::session::hints::TAIL_BYTES;

const MAX_PENDING: usize = 10_000;

impl Relay<'_> {
    /// What each new command gets: files that the host has replaced are guarded again, and a workspace that is a
    /// copy gets the host's changes.
    async fn catch_up(&self) -> crate::error::Result<()> {
        self.session.sandbox().renew_guards().await?;
        self.session.copy_in().await
    }

    pub(super) async fn feed(
        &self,
        mut stdin: ChildInput,
        requests: &mut queue::Receiver,
        mut refusals: queue::Receiver,
    ) {
        loop {
            let message = tokio::select! {
                Some(refusal) = refusals.recv() => Some(refusal),
                message = requests.recv() => match message {
                    Some(message) => self.admit(message).await,
                    None => return,
                },
            };
            if let Some(message) = message {
                // If the server has ended, the reader finds out how.
                let _ = stdin.write_all(message.as_str().as_bytes()).await.and(stdin.write_all(b"\n").await);
            }
        }
    }

    /// What goes to the server for a message of the client's.
    async fn admit(&self, mut message: Message) -> Option<Message> {
        let id = message.request_id().cloned();
        if let Some(id) = &id {
            let objection = match &self.state.borrow().pending {
                pending if pending.contains_key(id) => Some("a request with this id is still being served"),
                pending if pending.len() == MAX_PENDING => {
                    Some("10000 requests are waiting, which is the limit")
                }
                _ => None,
            };
            if let Some(objection) = objection {
                self.output.send(Message::error(id, INVALID_REQUEST, objection)).await;
                return None;
            }
            self.state.send_modify(|state| _ = state.pending.insert(id.clone(), message.clone()));
        }
        // A server runs for days, in which the host may replace a file that the sandbox must not touch.
        let current = if id.is_some() && self.session.is_running() { self.catch_up().await } else { Ok(()) };
        let verdict = match current {
            Err(error) => Verdict::Refuse(error.to_string()),
            Ok(()) => self.chain.judge(&mut message, Direction::ToServer).await,
        };
        if let Verdict::Refuse(reason) = verdict {
            let Some(id) = id else {
                return message.response_id().map(|id| Message::error(id, INTERNAL_ERROR, &reason));
            };
            self.output.send(Message::error(&id, INVALID_PARAMS, &reason)).await;
            self.state.send_modify(|state| _ = state.pending.remove(&id));
            return None;
        }
        self.state.send_modify(|state| {
            state.was_asked |= id.is_some();
            message.cancels().iter().for_each(|id| _ = state.pending.remove(id));
        });
        Some(message)
    }

    pub(super) async fn read(&self, stdout: ChildOutput) {
        let mut stdout = BufReader::with_capacity(64 << 10, stdout);
        while let Ok(Some(line)) = framing::read_line(&mut stdout).await {
            let messages = match line {
                Ok(line) => self.parse(&line),
                Err(outline) => self.lost(&outline, "it is longer than the limit of 64 MiB"),
            };
            for message in messages {
                self.deliver(message).await;
            }
        }
    }

    fn parse(&self, line: &[u8]) -> Vec<Message> {
        let refusal = match Frame::parse(line) {
            Ok(frame) => return frame.messages,
            Err(refusal) => refusal,
        };
        let (noise, rest) = line.split_at(memchr::memchr(b'{', line).unwrap_or(line.len()));
        // A banner without a line break runs into the first response.
        let first = (!self.state.borrow().has_answered).then(|| Frame::parse(rest).ok()).flatten();
        let first = first.filter(|frame| frame.messages.iter().all(|it| it.response_id().is_some()));
        let logged = if first.is_some() { noise } else { line };
        let start = &logged[..logged.len().min(TAIL_BYTES)];
        self.launcher.log.quote(start, |line| self.note_stderr(&line));
        if logged.len() > start.len() {
            self.launcher.log.say(format!("that line on stdout had {} bytes", logged.len()));
        }
        match first {
            Some(frame) => frame.messages,
            None if noise.is_empty() && memchr::memmem::find(line, b"\"jsonrpc\"").is_some() => {
                self.lost(&framing::outline(line), refusal["error"]["message"].as_str().unwrap_or_default())
            }
            None => Vec::new(),
        }
    }

    /// Nobody must be left waiting because of a message that cannot be passed on.
    fn lost(&self, outline: &Outline, cause: &str) -> Vec<Message> {
        let reason = format!("a message of the server's cannot be passed on: {cause}");
        self.launcher.log.say(&reason);
        let reply =
            Message::new(error_reply(outline.id.clone(), INTERNAL_ERROR, &format!("tideyard: {reason}")));
        match reply.response_id() {
            Some(_) if outline.has_method => _ = self.refusals.offer(reply),
            Some(_) => return vec![reply],
            None => {}
        }
        Vec::new()
    }

    async fn deliver(&self, mut message: Message) {
        let request = message.response_id().map(|id| self.state.borrow().pending.get(id).cloned());
        if matches!(request, Some(None)) {
            // Its request was cancelled, or never made. Middleware could not judge it.
            return;
        }
        let request = request.flatten();
        if request.is_some() {
            self.state.send_if_modified(|state| !std::mem::replace(&mut state.has_answered, true));
            self.answered.notify_one();
            if memchr::memmem::find(message.as_str().as_bytes(), b"rror\"").is_some() {
                self.warn_with_hints(message.as_str());
            }
        }
        let verdict = self.chain.judge(&mut message, Direction::ToClient { request: request.as_ref() }).await;
        let answered = request.as_ref().and_then(Message::request_id);
        if let Verdict::Refuse(reason) = verdict {
            if let Some(id) = message.request_id() {
                self.refusals.offer(Message::error(id, INVALID_PARAMS, &reason));
            }
            let Some(id) = answered else { return };
            message = Message::error(id, INTERNAL_ERROR, &reason);
        }
        answered.iter().for_each(|id| self.state.send_modify(|state| _ = state.pending.remove(id)));
        self.output.send(message).await;
    }
}
