//! A session of Streamable HTTP, up to 2025-11-25: one child, and the streams that its client has open.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{STREAM_AFTER, refusal, streamed};
use crate::server::rpc::http::{event_stream, json};
use crate::server::wrap::activity::Activity;
use crate::server::wrap::child::{Child, ExitWatch};
use crate::server::wrap::failure::Failure;
use crate::server::wrap::launcher::Launcher;
use crate::server::wrap::message::{Frame, Id, OFFERED_TOKEN, PROGRESS, REPORTED_TOKEN};
use crate::server::wrap::{Message, queue};
use crate::sync::lock;

/// A client that has kept a stream open, has lost it, and is not back after this long, has vanished.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// Dropping it ends the child.
pub(super) struct Session {
    pub revision: String,
    pub activity: Activity,
    pub exit: ExitWatch,
    input: queue::Sender,
    streams: Arc<Streams>,
    /// What belongs to no request, for the stream that GET opens.
    unrelated: Arc<tokio::sync::Mutex<queue::Receiver>>,
    has_lost_stream: Arc<AtomicBool>,
    /// Whether the client has been given an error for the child's end.
    was_reported: AtomicBool,
    _pump: AbortOnDropHandle<()>,
}

struct Streams {
    launcher: Arc<Launcher>,
    /// The oldest first.
    posts: Mutex<Vec<Post>>,
    unrelated: queue::Sender,
    /// Its receivers are the streams that GET has opened. A change ends them.
    listeners: watch::Sender<()>,
}

/// A request that waits for its response.
struct Post {
    id: Id,
    token: Option<Id>,
    stream: queue::Sender,
    takes_events: bool,
}

impl Streams {
    /// The stream for a message of the server's, if it is to go with a request.
    fn post_for(&self, message: &Message) -> Option<queue::Sender> {
        let mut posts = lock(&self.posts);
        let Some(method) = message.method() else {
            let index = posts.iter().position(|post| Some(&post.id) == message.response_id())?;
            return Some(posts.remove(index).stream);
        };
        let mut open = posts.iter().rev().filter(|post| post.takes_events && !post.stream.is_closed());
        let is_change = method.ends_with("/list_changed") || method == "notifications/resources/updated";
        let post = match message.id_at(REPORTED_TOKEN).filter(|_| method == PROGRESS) {
            Some(token) => open.find(|post| post.token.as_ref() == Some(&token)),
            None if is_change && self.listeners.receiver_count() > 0 => None,
            // Stdio does not say which request caused it, and all of these streams lead to one client.
            None => open.next(),
        };
        post.map(|post| post.stream.clone())
    }

    async fn pump(self: Arc<Self>, mut output: queue::Receiver) {
        while let Some(message) = output.recv().await {
            if let Some(stream) = self.post_for(&message) {
                stream.send(message).await;
            } else if message.method().is_some() && !self.unrelated.offer(message) {
                self.launcher
                    .log
                    .warn_once("a client reads no GET stream, so notifications for it are dropped");
            }
        }
        self.listeners.send_replace(());
    }
}

impl Session {
    /// Starts a child, and returns its response to `initialize` too.
    pub async fn open(launcher: &Arc<Launcher>, request: Message) -> Result<(Self, Message), Failure> {
        let Child { input, output, exit, .. } = launcher.start().await?;
        let (unrelated, for_listeners) = queue::new();
        let (posts, listeners) = Default::default();
        let streams = Arc::new(Streams { launcher: launcher.clone(), posts, unrelated, listeners });
        let mut session = Self {
            revision: String::new(),
            activity: Activity::new(),
            exit,
            input,
            unrelated: Arc::new(for_listeners.into()),
            has_lost_stream: Arc::default(),
            was_reported: false.into(),
            _pump: AbortOnDropHandle::new(tokio::spawn(streams.clone().pump(output))),
            streams,
        };
        let Some(init_response) = session.send(vec![request], false).await.recv().await else {
            return Err(session.exit.failure().await);
        };
        session.revision = init_response.string(&["result", "protocolVersion"]).unwrap_or_default();
        session.activity = Activity::new();
        Ok((session, init_response))
    }

    /// A session whose child has died stays until its client has learnt why.
    pub fn is_over(&self) -> bool {
        self.exit.outcome().is_some_and(|outcome| {
            self.was_reported.load(Ordering::Relaxed) || !outcome.is_err_and(|failure| !failure.was_reported)
        })
    }

    pub fn is_abandoned(&self, idle_timeout: Duration) -> bool {
        let has_vanished = self.has_lost_stream.load(Ordering::Relaxed) && !self.exit.has_ended();
        let limit = if has_vanished { RECONNECT_TIMEOUT.min(idle_timeout) } else { idle_timeout };
        self.is_over() || self.activity.idle_for() >= Some(limit)
    }

    /// The receiver ends after the last response.
    async fn send(&self, messages: Vec<Message>, takes_events: bool) -> queue::Receiver {
        let (stream, receiver) = queue::new();
        for message in messages {
            let (id, cancelled) = (message.request_id().cloned(), message.cancels());
            {
                let mut posts = lock(&self.streams.posts);
                posts.retain(|post| Some(&post.id) != cancelled.as_ref());
                if let Some(id) = id.clone() {
                    let token = message.id_at(OFFERED_TOKEN);
                    posts.push(Post { id, token, stream: stream.clone(), takes_events });
                }
            }
            if !self.input.send(message).await
                && let Some(id) = id
            {
                lock(&self.streams.posts).retain(|post| post.id != id);
                stream.push(self.exit.failure().await.reply(&id));
                self.was_reported.store(true, Ordering::Relaxed);
            }
        }
        receiver
    }

    pub async fn post(self: Arc<Self>, frame: Frame, takes_events: bool) -> Response {
        let ids: Vec<_> = frame.messages.iter().filter_map(Message::request_id).collect();
        if lock(&self.streams.posts).iter().any(|post| ids.contains(&&post.id)) {
            return refusal(StatusCode::BAD_REQUEST, "a request with this id is still being served");
        }
        let (busy, expected) = (self.activity.begin(), ids.len());
        self.has_lost_stream.store(false, Ordering::Relaxed);
        let mut messages = self.send(frame.messages, takes_events).await;
        // Ending the session must end this response too.
        drop(self);
        if expected == 0 {
            return StatusCode::ACCEPTED.into_response();
        }
        if takes_events {
            return match tokio::time::timeout(STREAM_AFTER, messages.recv()).await.ok().flatten() {
                // In one piece, which saves the client a wake-up.
                Some(only) if expected == 1 && only.method().is_none() => {
                    let body = format!("event: message\ndata: {}\n\n", only.as_str());
                    ([(header::CONTENT_TYPE, "text/event-stream")], body).into_response()
                }
                first => streamed(first, messages, Some(busy)),
            };
        }
        let mut responses = Vec::new();
        while let Some(response) = messages.recv().await {
            responses.push(response.into_string());
        }
        match responses.join(",") {
            none if none.is_empty() => StatusCode::ACCEPTED.into_response(),
            all => json(StatusCode::OK, if frame.is_batch { format!("[{all}]") } else { all }),
        }
    }

    /// Answers GET. A new stream takes the place of the last, which may be dead without our knowing.
    pub fn listen(&self) -> Response {
        if self.exit.has_ended() {
            return refusal(StatusCode::METHOD_NOT_ALLOWED, "the server has ended; a request is told why");
        }
        self.streams.listeners.send_replace(());
        let listener = Listener {
            source: self.unrelated.clone(),
            replaced: self.streams.listeners.subscribe(),
            is_lost: self.has_lost_stream.clone(),
        };
        event_stream(stream::unfold((listener, self.activity.begin()), async |(mut listener, busy)| {
            Some((listener.next().await?.into_string(), (listener, busy)))
        }))
    }
}

struct Listener {
    source: Arc<tokio::sync::Mutex<queue::Receiver>>,
    replaced: watch::Receiver<()>,
    is_lost: Arc<AtomicBool>,
}

impl Listener {
    async fn next(&mut self) -> Option<Message> {
        tokio::select! {
            biased;
            _ = self.replaced.changed() => None,
            message = async { self.source.lock().await.recv().await } => message,
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.is_lost.store(true, Ordering::Relaxed);
    }
}
