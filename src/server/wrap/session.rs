//! A client that has a stream of its own each way: stdio, the SSE transport, or the library's.
//!
//! A batch reaches the server one message at a time. A response to no open request is dropped.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::child::{Child, ExitWatch, LAST_REPLIES_TIMEOUT};
use super::failure::Failure;
use super::handshake::{self, LISTEN};
use super::launcher::Launcher;
use super::message::{Frame, Id};
use super::pool::{Pool, PooledChild};
use super::{Message, queue};
use crate::error::{Error, Result};
use crate::server::rpc::batch::Batches;
use crate::server::rpc::framing;

/// After a failure, how long to wait for a request that can be answered with the cause.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// The same once the client has been told, for requests that it had already sent.
const NEXT_REQUEST_TIMEOUT: Duration = Duration::from_millis(50);

/// What the client has sent, or the reply to it if it could not be read.
pub(super) type Input = Result<Frame, Value>;

/// Where a session's children come from.
pub(crate) struct Source {
    launcher: Result<Arc<Launcher>, Failure>,
    /// Started before it is known which kind of client has come.
    spare: Option<Child>,
}

impl Source {
    pub(super) fn lazy(launcher: Arc<Launcher>) -> Self {
        Self { launcher: Ok(launcher), spare: None }
    }

    pub async fn started(launcher: Arc<Launcher>) -> Result<Self> {
        Ok(Self { spare: Some(launcher.spawn().await?), launcher: Ok(launcher) })
    }

    /// For a session that only tells its client why there is no server.
    pub fn failed(error: Error) -> Self {
        Self { launcher: Err(error.into()), spare: None }
    }

    pub(super) fn sandbox_id(&self) -> &str {
        self.spare.as_ref().map_or("", |child| &child.sandbox_id)
    }
}

/// Serves lines of JSON until either side ends. The outer error is of the streams, the inner the server's.
pub(crate) async fn serve_streams(
    source: Source,
    input: impl AsyncRead + Unpin,
    output: impl AsyncWrite + Unpin,
) -> Result<Result<(), Failure>> {
    let ((frames, incoming), (outgoing, lines)) = (mpsc::channel(1), mpsc::channel::<String>(1));
    let read = async move {
        let mut input = BufReader::with_capacity(64 << 10, input);
        while let Some(line) = framing::read_from_client(&mut input).await? {
            let frame = line.map_err(|oversize| framing::too_long(oversize.id)).and_then(Frame::parse);
            let _ = frames.send(frame).await;
        }
        drop(frames);
        std::future::pending().await
    };
    let write = framing::write_lines(lines, output);
    tokio::select! {
        (outcome, written) = async { tokio::join!(serve(source, incoming, outgoing), write) } => written.map(|()| outcome),
        failure = read => failure,
    }
}

/// Serves until the client closes either channel, or a child fails.
pub(super) async fn serve(
    source: Source,
    frames: mpsc::Receiver<Input>,
    lines: mpsc::Sender<String>,
) -> Result<(), Failure> {
    let ((out, mut outgoing), batches) = (queue::new(), Batches::default());
    let client = Client { out, lines: &lines, batches: &batches };
    let run = async {
        match source.launcher {
            Ok(launcher) => Session::new(launcher, source.spare, client).run(frames).await,
            Err(failure) => client.refuse_all(failure, frames).await,
        }
    };
    let write = async {
        while let Some(message) = outgoing.recv().await {
            let line = match message.response_id().cloned() {
                Some(id) => batches.settle(&id, Some(message.into_string())),
                None => Some(message.into_string()),
            };
            if let Some(line) = line {
                let _ = lines.send(line).await;
            }
        }
    };
    tokio::select! {
        biased;
        (outcome, ()) = async { tokio::join!(run, write) } => outcome,
        () = lines.closed() => Ok(()),
    }
}

struct Client<'a> {
    out: queue::Sender,
    lines: &'a mpsc::Sender<String>,
    batches: &'a Batches<Id>,
}

impl Client<'_> {
    async fn open(&self, input: Input) -> Vec<Message> {
        match input {
            Ok(Frame { messages, is_batch }) => {
                if is_batch {
                    self.batches.expect(messages.iter().filter_map(Message::request_id).cloned().collect());
                }
                messages
            }
            Err(reply) => {
                self.out.send(Message::new(reply)).await;
                Vec::new()
            }
        }
    }

    fn refuse(&self, message: &Message, failure: &mut Failure) {
        failure.was_reported |= message.request_id().is_some_and(|id| self.out.push(failure.reply(id)));
    }

    async fn refuse_all(
        self,
        mut failure: Failure,
        mut frames: mpsc::Receiver<Input>,
    ) -> Result<(), Failure> {
        let wait = |failure: &Failure| {
            if failure.was_reported { NEXT_REQUEST_TIMEOUT } else { FIRST_REQUEST_TIMEOUT }
        };
        let end = tokio::time::Instant::now() + FIRST_REQUEST_TIMEOUT;
        while tokio::time::Instant::now() < end
            && let Ok(Some(input)) = timeout(wait(&failure), frames.recv()).await
        {
            self.open(input).await.iter().for_each(|message| self.refuse(message, &mut failure));
        }
        Err(failure)
    }
}

struct Session<'a> {
    launcher: Arc<Launcher>,
    client: Client<'a>,
    spare: Option<Child>,
    /// The child that speaks the client's own revision.
    direct: Option<(queue::Sender, ExitWatch)>,
    pool: Pool,
    /// The translated requests, and whether each is a subscription.
    calls: HashMap<Id, (AbortOnDropHandle<()>, bool)>,
    endings: JoinSet<Result<(), Failure>>,
}

impl<'a> Session<'a> {
    fn new(launcher: Arc<Launcher>, spare: Option<Child>, client: Client<'a>) -> Self {
        let (pool, calls, endings) = (Pool::new(launcher.clone(), false), HashMap::new(), JoinSet::new());
        Self { launcher, client, spare, direct: None, pool, calls, endings }
    }

    async fn run(mut self, mut frames: mpsc::Receiver<Input>) -> Result<(), Failure> {
        let outcome = self.relay(&mut frames).await;
        let Self { client, spare, direct, pool, calls, mut endings, .. } = self;
        // A failure of the spare child is reported even though the client has left.
        let spare = spare.map(|child| (child.exit, child.output));
        drop(direct);
        let calls: Vec<_> = calls.into_values().filter(|(_, listens)| !listens || outcome.is_err()).collect();
        let _ =
            timeout(LAST_REPLIES_TIMEOUT, futures_util::future::join_all(calls.into_iter().map(|it| it.0)))
                .await;
        drop(pool);
        if let Err(failure) = outcome {
            return client.refuse_all(failure, frames).await;
        }
        while let Some(ending) = endings.join_next().await {
            ending.unwrap_or(Ok(()))?;
        }
        match spare {
            Some((exit, _output)) => exit.ended().await,
            None => Ok(()),
        }
    }

    async fn relay(&mut self, frames: &mut mpsc::Receiver<Input>) -> Result<(), Failure> {
        loop {
            let spare_ended = async {
                match &self.spare {
                    Some(child) => child.exit.ended().await,
                    None => std::future::pending().await,
                }
            };
            let input = tokio::select! {
                biased;
                Some(ending) = self.endings.join_next() => return ending.unwrap_or(Ok(())),
                ending = spare_ended => return ending,
                input = frames.recv() => input,
            };
            let Some(input) = input else { return Ok(()) };
            let mut messages = self.client.open(input).await.into_iter();
            while let Some(message) = messages.next() {
                if let Err(mut failure) = self.take(&message).await {
                    [message]
                        .into_iter()
                        .chain(messages)
                        .for_each(|it| self.client.refuse(&it, &mut failure));
                    return Err(failure);
                }
            }
        }
    }

    async fn take(&mut self, message: &Message) -> Result<(), Failure> {
        if let Some(id) = message.cancels() {
            // No reply will come for that request, so its batch must not wait for one.
            if let Some(line) = self.client.batches.settle(&id, None) {
                let _ = self.client.lines.send(line).await;
            }
            if self.calls.remove(&id).is_some() || self.direct.is_none() {
                return Ok(());
            }
        }
        match message.request_id() {
            _ if self.direct.is_some() => {}
            Some(id) if handshake::is_stateless(message) => {
                if let Err(refusal) = handshake::check_envelope(message, id) {
                    self.client.out.send(refusal).await;
                    return Ok(());
                }
                if let Some(pooled) = self.child_for(message).await? {
                    self.translate(pooled, id, message.clone());
                    return Ok(());
                }
            }
            None if !self.pool.children().is_empty() => {
                self.pool.notify(message);
                return Ok(());
            }
            _ => {
                let child = self.next_child().await?;
                self.attach(child);
            }
        }
        match &self.direct {
            Some((input, exit)) if !input.send(message.clone()).await => Err(exit.failure().await),
            _ => Ok(()),
        }
    }

    async fn next_child(&mut self) -> Result<Child, Failure> {
        match self.spare.take() {
            Some(child) => Ok(child),
            None => self.launcher.start().await,
        }
    }

    /// `None` if the server turns out to need no translation.
    async fn child_for(&mut self, request: &Message) -> Result<Option<Arc<PooledChild>>, Failure> {
        if let Some(pooled) = self.pool.find(request) {
            return Ok(Some(pooled));
        }
        let child = self.next_child().await?;
        let (child, init_response) = handshake::negotiate(&self.launcher, child, request).await?;
        if init_response.is_none() {
            self.attach(child);
            return Ok(None);
        }
        let exit = child.exit.clone();
        self.endings.spawn(async move { exit.ended().await });
        Ok(Some(self.pool.adopt(child, init_response, request).await))
    }

    fn translate(&mut self, pooled: Arc<PooledChild>, id: &Id, request: Message) {
        let (out, listens) = (self.client.out.clone(), request.method() == Some(LISTEN));
        let call = tokio::spawn(async move { _ = pooled.serve(request, &out).await });
        self.calls.retain(|_, (call, _)| !call.is_finished());
        self.calls.insert(id.clone(), (AbortOnDropHandle::new(call), listens));
    }

    fn attach(&mut self, child: Child) {
        let (Child { input, mut output, exit, .. }, out) = (child, self.client.out.clone());
        self.direct = Some((input, exit.clone()));
        self.endings.spawn(async move {
            while let Some(message) = output.recv().await {
                if !handshake::is_late_response(&message) {
                    out.send(message).await;
                }
            }
            exit.ended().await
        });
    }
}
