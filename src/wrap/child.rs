//! One running copy of a server. Every request that it takes is answered: by the server, by
//! middleware, or with the reason why the server is gone.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::failure::Failure;
use super::handshake::LISTEN;
use super::launcher::{Launcher, Slot};
use super::log::Tail;
use super::message::{Frame, INTERNAL_ERROR, INVALID_PARAMS, Id};
use super::middleware::{Chain, Way};
use super::record::Recorder;
use super::{Message, Verdict, hints, queue};
use crate::error::{ErrorCode, Result};
use crate::rpc::framing::{self, INVALID_REQUEST, Oversize};
use crate::sandbox::command::{self, ChildInput, ChildOutput, ExitStatus};
use crate::sandbox::{Sandbox, TAIL_BYTES};
use crate::sync::lock;

/// How long a server has to exit by itself once its input has ended.
const EXIT_GRACE: Duration = Duration::from_secs(2);
/// And before that, to finish its work for a client that sends all and then reads.
pub(super) const LAST_REPLIES: Duration = Duration::from_secs(10);
const MAX_PENDING: usize = 10_000;

/// Dropping every clone of `input` ends the server. `output` ends after its sandbox has.
pub(super) struct Child {
    pub input: queue::Sender,
    pub output: queue::Receiver,
    pub life: Life,
    pub sandbox_id: String,
}

#[derive(Clone)]
pub(super) struct Life(watch::Receiver<Option<Result<(), Failure>>>);

impl Life {
    /// Waits until the sandbox is gone. Fails if the server ended unasked, or never answered.
    pub async fn ended(&self) -> Result<(), Failure> {
        let mut life = self.0.clone();
        life.wait_for(Option::is_some).await.ok().and_then(|ending| ending.clone()).unwrap_or(Ok(()))
    }

    pub fn outcome(&self) -> Option<Result<(), Failure>> {
        self.0.borrow().clone()
    }

    pub fn has_ended(&self) -> bool {
        self.0.borrow().is_some()
    }

    /// What to tell the sender of a request that came too late.
    pub async fn excuse(&self) -> Failure {
        self.ended().await.err().unwrap_or_else(was_stopped)
    }
}

fn was_stopped() -> Failure {
    ErrorCode::NotRunning.because("the server was stopped before it answered").into()
}

#[derive(Default)]
struct State {
    pending: HashMap<Id, Message>,
    was_asked: bool,
    has_answered: bool,
    cause: Option<Cause>,
}

impl State {
    /// A subscription is never answered.
    fn is_idle(&self) -> bool {
        self.pending.values().all(|request| request.method() == Some(LISTEN))
    }
}

/// Why we are ending the server.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    NotNeeded,
    Silence,
}

struct Relay<'a> {
    launcher: &'a Launcher,
    sandbox: &'a Sandbox,
    chain: Chain,
    output: queue::Sender,
    /// Our own answers to the server's requests.
    refusals: queue::Sender,
    state: watch::Sender<State>,
    tail: Mutex<Tail>,
}

impl Child {
    pub fn attend(slot: Slot, sandbox: Sandbox, process: command::Child) -> Self {
        let ((input, mut requests), (answers, output)) = (queue::new(), queue::new());
        let ((ending, life), sandbox_id) = (watch::channel(None), sandbox.id().to_owned());
        tokio::spawn(async move {
            let (launcher, (refusals, to_refuse)) = (&*slot.0, queue::new());
            let mut chain = launcher.chain.clone();
            if sandbox.audit().is_on() {
                let recorder = Recorder { audit: sandbox.audit().clone(), server: launcher.name.clone() };
                chain.0.push(std::sync::Arc::new(recorder));
            }
            let (state, tail) = Default::default();
            let relay = Relay { launcher, sandbox: &sandbox, chain, output: answers, refusals, state, tail };
            let status = relay.run(process, &mut requests, to_refuse).await;
            let outcome = relay.conclude(status, requests).await;
            let output = relay.output;
            launcher.note(outcome.clone().err());
            drop(slot);
            ending.send_replace(Some(outcome));
            drop(output);
        });
        Self { input, output, life: Life(life), sandbox_id }
    }
}

impl Relay<'_> {
    async fn run(
        &self,
        mut process: command::Child,
        requests: &mut queue::Receiver,
        refusals: queue::Receiver,
    ) -> Result<ExitStatus> {
        let (stdin, stdout, stderr) = (process.stdin.take(), process.stdout.take(), process.stderr.take());
        let (Some(stdin), Some(stdout), Some(stderr)) = (stdin, stdout, stderr) else {
            return Err(ErrorCode::Internal.because("the server has no streams"));
        };
        let supervise = async {
            let cause = tokio::select! {
                () = self.feed(stdin, requests, refusals) => Cause::NotNeeded,
                () = self.launcher.stopped() => Cause::NotNeeded,
                () = self.output.closed() => Cause::NotNeeded,
                () = self.silence() => Cause::Silence,
            };
            self.state.send_modify(|state| state.cause = Some(cause));
            if cause == Cause::NotNeeded {
                tokio::select! {
                    _ = timeout(LAST_REPLIES, self.until(State::is_idle)) => {}
                    () = self.launcher.stopped() => {}
                    () = self.output.closed() => {}
                }
                sleep(EXIT_GRACE).await;
            }
            process.kill();
            // A client that does not read must not keep the sandbox.
            sleep(EXIT_GRACE).await;
        };
        let errors = self.launcher.log.follow(stderr, |line| self.note_stderr(&line));
        tokio::select! {
            _ = async { tokio::join!(self.read(stdout), errors) } => {}
            () = supervise => {}
            () = self.report_warnings() => {}
        }
        process.wait().await
    }

    async fn until(&self, condition: impl FnMut(&State) -> bool) {
        let _ = self.state.subscribe().wait_for(condition).await;
    }

    /// Completes only if the server's first answer does not come in time.
    async fn silence(&self) {
        self.until(|state| state.was_asked).await;
        if timeout(self.launcher.ready_timeout, self.until(|state| state.has_answered)).await.is_ok() {
            std::future::pending().await
        }
    }

    async fn report_warnings(&self) {
        loop {
            self.sandbox.notices().added().await;
            for warning in self.sandbox.notices().take() {
                self.launcher.log.warn_once(&warning);
                lock(&self.tail).add(&format!("tideyard: {warning}"));
            }
        }
    }

    fn note_stderr(&self, line: &str) {
        lock(&self.tail).add(line);
        self.note_complaint(line);
    }

    fn note_complaint(&self, text: &str) {
        hints::for_complaint(self.sandbox, text).iter().for_each(|hint| self.launcher.log.warn_once(hint));
    }

    async fn feed(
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
        let verdict = self.chain.judge(&mut message, Way::ToServer).await;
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

    async fn read(&self, stdout: ChildOutput) {
        let mut stdout = BufReader::with_capacity(64 << 10, stdout);
        while let Ok(Some(line)) = framing::read_line(&mut stdout).await {
            for message in line.map_or_else(|oversize| self.too_long(&oversize), |line| self.parse(line)) {
                self.deliver(message).await;
            }
        }
    }

    fn parse(&self, line: Vec<u8>) -> Vec<Message> {
        let (start, length) = (line[..line.len().min(TAIL_BYTES)].to_vec(), line.len());
        let refusal = match Frame::parse(line) {
            Ok(frame) => return frame.messages,
            Err(refusal) => Message::new(refusal),
        };
        self.launcher.log.quote(&start).iter().for_each(|line| self.note_stderr(line));
        if length > start.len() {
            self.launcher.log.say(format!("that line on stdout had {length} bytes, and was no message"));
        }
        // It may have been meant as a response, for which the client would wait in vain.
        let cause = refusal.string(&["error", "message"]).unwrap_or_default();
        let reason = format!("tideyard: the server's response cannot be passed on: {cause}");
        refusal.response_id().map(|id| Message::error(id, INTERNAL_ERROR, &reason)).into_iter().collect()
    }

    fn too_long(&self, oversize: &Oversize) -> Vec<Message> {
        const REASON: &str = "the server sent a message that is longer than the limit of 64 MiB";
        self.launcher.log.say(REASON);
        let error = json!({"code": INTERNAL_ERROR, "message": format!("tideyard: {REASON}")});
        let reply = Message::new(json!({"jsonrpc": "2.0", "id": oversize.id, "error": error}));
        match reply.response_id() {
            Some(_) if oversize.has_method => _ = self.refusals.offer(reply),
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
            if memchr::memmem::find(message.as_str().as_bytes(), b"rror\"").is_some() {
                self.note_complaint(message.as_str());
            }
        }
        let verdict = self.chain.judge(&mut message, Way::ToClient { request: request.as_ref() }).await;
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

    /// Ends the sandbox, and answers whoever still waits.
    async fn conclude(
        &self,
        status: Result<ExitStatus>,
        mut requests: queue::Receiver,
    ) -> Result<(), Failure> {
        let warnings = self.sandbox.take_warnings().await;
        warnings.iter().for_each(|warning| self.launcher.log.warn_once(warning));
        let state = self.state.send_replace(State::default());
        let outcome = match state.cause {
            Some(Cause::NotNeeded) if state.has_answered || state.pending.is_empty() => Ok(()),
            cause => Err(self.explain(status, cause, &state, warnings)),
        };
        self.sandbox.close().await;
        requests.close();
        let unread = std::iter::from_fn(|| requests.try_recv()).filter_map(|it| it.request_id().cloned());
        let failure = outcome.clone().err().unwrap_or_else(was_stopped);
        state.pending.into_keys().chain(unread).for_each(|id| _ = self.output.push(failure.reply(&id)));
        outcome
    }

    fn explain(
        &self,
        status: Result<ExitStatus>,
        cause: Option<Cause>,
        state: &State,
        warnings: Vec<String>,
    ) -> Failure {
        let exit_code = status.as_ref().ok().filter(|it| it.killed.is_none()).map(|it| it.code);
        let when = if state.has_answered { "" } else { " before it was ready" };
        let error = match status {
            _ if cause == Some(Cause::Silence) => ErrorCode::NotRunning
                .because(format!(
                    "the server did not answer within {} s",
                    self.launcher.ready_timeout.as_secs_f64()
                ))
                .advise("it must speak MCP on stdin and stdout, and --ready-timeout gives it longer"),
            Ok(status) => {
                ErrorCode::NotRunning.because(format!("the server exited with code {}{when}", status.code))
            }
            Err(error) => error,
        };
        let stderr = lock(&self.tail).text();
        let advice = warnings.into_iter().chain(hints::for_output(self.sandbox, &stderr));
        let error = advice.fold(error, |error, hint| error.advise(hint));
        self.launcher.log.say(&error);
        Failure { error, exit_code, stderr, was_told: !state.pending.is_empty() }
    }
}
