//! One running copy of a server. Every request that it takes is answered: by the server, by
//! middleware, or with the reason why the server is gone.

mod traffic;

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::failure::Failure;
use super::handshake::LISTEN;
use super::launcher::{Launcher, Slot};
use super::log::Tail;
use super::message::Id;
use super::middleware::Chain;
use super::record::Recorder;
use super::{Message, hints, queue};
use crate::error::{ErrorCode, Result};
use crate::sandbox::Killed;
use crate::session::Session;
use crate::session::child::{Child as Process, ExitStatus};
use crate::sync::lock;

/// How long a server has to exit by itself once its input has ended.
const EXIT_GRACE: Duration = Duration::from_secs(2);
/// And before that, to finish its work for a client that sends all and then reads.
pub(super) const LAST_REPLIES_TIMEOUT: Duration = Duration::from_secs(10);
/// The least time between two checks of the workspace's repository.
const WARNING_INTERVAL: Duration = Duration::from_millis(200);

/// Dropping every clone of `input` ends the server. `output` ends after its sandbox has.
pub(super) struct Child {
    pub input: queue::Sender,
    pub output: queue::Receiver,
    pub exit: ExitWatch,
    pub sandbox_id: String,
}

#[derive(Clone)]
pub(super) struct ExitWatch(watch::Receiver<Option<Result<(), Failure>>>);

impl ExitWatch {
    /// Waits until the sandbox is gone. Fails if the server ended unasked, or never answered.
    pub async fn ended(&self) -> Result<(), Failure> {
        let mut exit = self.0.clone();
        exit.wait_for(Option::is_some).await.ok().and_then(|ending| ending.clone()).unwrap_or(Ok(()))
    }

    pub fn outcome(&self) -> Option<Result<(), Failure>> {
        self.0.borrow().clone()
    }

    pub fn has_ended(&self) -> bool {
        self.0.borrow().is_some()
    }

    /// Waits for the exit, and returns the error for a request that the server can no longer answer.
    pub async fn failure(&self) -> Failure {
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
    ReadyTimeout,
}

struct Relay<'a> {
    launcher: &'a Launcher,
    session: &'a Session,
    chain: Chain,
    output: queue::Sender,
    /// Our own answers to the server's requests.
    refusals: queue::Sender,
    state: watch::Sender<State>,
    tail: Mutex<Tail>,
    answered: Notify,
}

impl Child {
    pub fn supervise(slot: Slot, session: Session, process: Process) -> Self {
        let ((input, mut requests), (answers, output)) = (queue::new(), queue::new());
        let ((ending, exit), sandbox_id) = (watch::channel(None), session.id().to_owned());
        tokio::spawn(async move {
            let (launcher, (refusals, to_refuse)) = (&*slot.0, queue::new());
            let mut chain = launcher.chain.clone();
            if session.audit().is_on() {
                let recorder = Recorder { audit: session.audit().clone(), server: launcher.name.clone() };
                chain.0.push(std::sync::Arc::new(recorder));
            }
            let (state, tail, answered) = Default::default();
            let relay = Relay {
                launcher,
                session: &session,
                chain,
                output: answers,
                refusals,
                state,
                tail,
                answered,
            };
            let status = relay.run(process, &mut requests, to_refuse).await;
            let outcome = relay.shut_down(status, requests).await;
            let output = relay.output;
            *lock(&launcher.last_failure) = outcome.clone().err();
            drop(slot);
            ending.send_replace(Some(outcome));
            drop(output);
        });
        Self { input, output, exit: ExitWatch(exit), sandbox_id }
    }
}

impl Relay<'_> {
    async fn run(
        &self,
        mut process: Process,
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
                () = self.launcher.stopping.cancelled() => Cause::NotNeeded,
                () = self.output.closed() => Cause::NotNeeded,
                () = self.ready_timeout() => Cause::ReadyTimeout,
            };
            self.state.send_modify(|state| state.cause = Some(cause));
            if cause == Cause::NotNeeded {
                let last_replies = async {
                    self.until(|state| state.has_answered || state.is_idle()).await;
                    let _ = timeout(LAST_REPLIES_TIMEOUT, self.until(State::is_idle)).await;
                };
                tokio::select! {
                    () = last_replies => {}
                    () = self.launcher.stopping.cancelled() => {}
                    () = self.output.closed() => {}
                    () = self.ready_timeout() => self.state.send_modify(|state| state.cause = Some(Cause::ReadyTimeout)),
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
    async fn ready_timeout(&self) {
        self.until(|state| state.was_asked).await;
        if timeout(self.launcher.ready_timeout, self.until(|state| state.has_answered)).await.is_ok() {
            std::future::pending().await
        }
    }

    async fn report_warnings(&self) {
        loop {
            let after_a_call = async {
                self.answered.notified().await;
                sleep(WARNING_INTERVAL).await;
            };
            tokio::select! {
                () = self.session.notices().added() => {}
                () = after_a_call => {}
            }
            self.session.copy_back().await;
            for warning in self.session.sandbox().take_warning_texts().await {
                self.launcher.log.warn_once(&warning);
                lock(&self.tail).add(&format!("tideyard: {warning}"));
            }
        }
    }

    fn note_stderr(&self, line: &str) {
        lock(&self.tail).add(line);
        self.warn_with_hints(line);
    }

    fn warn_with_hints(&self, text: &str) {
        hints::for_error(self.session, text).iter().for_each(|hint| self.launcher.log.warn_once(hint));
    }

    /// Ends the sandbox, and answers whoever still waits.
    async fn shut_down(
        &self,
        status: Result<ExitStatus>,
        mut requests: queue::Receiver,
    ) -> Result<(), Failure> {
        self.session.copy_back().await;
        let warnings = self.session.sandbox().take_warning_texts().await;
        warnings.iter().for_each(|warning| self.launcher.log.warn_once(warning));
        let state = self.state.send_replace(State::default());
        let has_crashed = status.as_ref().is_ok_and(|it| it.code != 0 && it.killed != Some(Killed::Stopped));
        let outcome = match state.cause {
            cause if has_crashed && !state.is_idle() => Err(self.explain(status, cause, &state, warnings)),
            Some(Cause::NotNeeded) if state.has_answered || state.pending.is_empty() => Ok(()),
            cause => Err(self.explain(status, cause, &state, warnings)),
        };
        self.session.close_or_warn().await;
        self.session.notices().take_texts().iter().for_each(|warning| self.launcher.log.warn_once(warning));
        requests.close();
        let unread = std::iter::from_fn(|| requests.try_recv()).filter_map(|it| it.request_id().cloned());
        let failure = outcome.clone().err().unwrap_or_else(was_stopped);
        let waiting: Vec<Id> = state.pending.into_keys().chain(unread).collect();
        waiting.iter().for_each(|id| _ = self.output.push(failure.reply(id)));
        outcome.map_err(|failure| Failure { was_reported: !waiting.is_empty(), ..failure })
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
            _ if cause == Some(Cause::ReadyTimeout) => ErrorCode::NotRunning
                .because(format!(
                    "the server did not answer within {} s",
                    self.launcher.ready_timeout.as_secs_f64()
                ))
                .advise("it must speak MCP on stdin and stdout, and --ready-timeout gives it longer"),
            Ok(status) if status.killed == Some(Killed::Stopped) => was_stopped().error,
            Ok(status) => {
                ErrorCode::NotRunning.because(format!("the server exited with code {}{when}", status.code))
            }
            Err(error) => error,
        };
        let stderr = lock(&self.tail).text();
        let mut advice = if state.has_answered { Vec::new() } else { lock(&self.launcher.cautions).clone() };
        for hint in warnings.into_iter().chain(hints::for_output(self.session, &stderr)) {
            if !advice.contains(&hint) {
                advice.push(hint);
            }
        }
        let error = advice.into_iter().fold(error, |error, hint| error.advise(hint));
        self.launcher.log.say(&error);
        Failure { exit_code, stderr, ..error.into() }
    }
}
