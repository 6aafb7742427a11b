//! The task behind a context: it gives cells their turns, and enforces their limits.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep};

use super::background::ProcessTree;
use super::cell::{Cell, Ending, Event, Exception};
use super::kernel::{Heard, Kernel, ending_words};
use super::memory::{Copies, Request};
use super::standby::Standby;
use super::{Language, protocol};
use crate::error::{ErrorCode, Result};
use crate::sandbox::{Exit, Killed, OUTPUT_LIMIT};
use crate::session::python::PythonEnvironment;

/// How long a cell is interrupted for, before its interpreter is killed.
const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// No interpreter has started yet.
    New,
    /// Nor could one, since the sandbox lacks the language.
    Missing,
    /// It has no variables.
    Empty,
    Idle,
    Busy,
}

pub(super) enum Order {
    Start(Arc<PythonEnvironment>, oneshot::Sender<Result<()>>),
    Run(Arc<PythonEnvironment>, Cell, Audience),
    Memory(Request),
}

/// The other end of an `Execution`.
pub(super) struct Audience {
    pub events: mpsc::Sender<Result<Event>>,
    pub interrupted: watch::Receiver<bool>,
}

/// Handled at once, ahead of any queued [`Order`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reset {
    Restart,
    Remove,
}

/// Holds the sandbox only while it starts an interpreter, so that it keeps none alive.
pub(super) struct Worker {
    language: Language,
    cwd: PathBuf,
    /// The interpreter exits after one cell.
    is_disposable: bool,
    standby: Arc<Standby>,
    resets: watch::Receiver<Reset>,
    state: watch::Sender<State>,
    /// What the state is while it has no variables.
    when_empty: State,
    pub kernel: Option<Kernel>,
    pub process_tree: watch::Sender<Option<ProcessTree>>,
    pub copies: Copies,
    pub count: u64,
    /// The interpreter has ended unasked, and no caller has been told.
    pub loss_untold: bool,
}

/// How a cell's run came to its end.
enum Outcome {
    Done,
    Exited(Exit),
    /// Its interpreter must go, for this reason.
    Abandoned(&'static str),
}

impl Worker {
    pub fn new(
        language: Language,
        cwd: PathBuf,
        is_disposable: bool,
        standby: Arc<Standby>,
        resets: watch::Receiver<Reset>,
        state: watch::Sender<State>,
    ) -> Self {
        Self {
            language,
            cwd,
            is_disposable,
            standby,
            resets,
            state,
            when_empty: State::New,
            kernel: None,
            process_tree: watch::Sender::new(None),
            copies: Copies::default(),
            count: 0,
            loss_untold: false,
        }
    }

    pub async fn serve(mut self, mut orders: mpsc::UnboundedReceiver<Order>) {
        while *self.resets.borrow() != Reset::Remove {
            self.settle();
            self.process_tree.send_replace(self.kernel.as_ref().map(Kernel::process_tree));
            let ended = async {
                match &mut self.kernel {
                    Some(kernel) => drop(kernel.idle(|_| false).await),
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                // An interpreter that floods its output yields now and then, as all of Tokio's channels do.
                biased;
                Ok(()) = self.resets.changed() => self.retire(false),
                order = orders.recv() => match order {
                    Some(Order::Start(python, reply)) => {
                        let started = self.start(&python).await;
                        self.settle();
                        let _ = reply.send(started);
                    }
                    Some(Order::Run(python, cell, mut audience)) => {
                        self.state.send_replace(State::Busy);
                        let last = Box::pin(self.run(python, cell, &mut audience)).await;
                        self.settle();
                        self.tell(last, audience);
                    }
                    Some(Order::Memory(request)) => Box::pin(self.attend(request)).await,
                    None => return,
                },
                () = ended => self.retire(true),
            }
        }
    }

    /// Publishes its state between cells.
    fn settle(&self) {
        self.state.send_replace(if self.kernel.is_some() && self.count > 0 {
            State::Idle
        } else {
            self.when_empty
        });
    }

    /// Ends the interpreter, but not its parked copies.
    pub fn retire(&mut self, loss_untold: bool) {
        self.copies.keep(self.kernel.take());
        self.loss_untold = loss_untold;
    }

    /// Does not wait for a slow reader, since the next cell need not.
    fn tell(&mut self, last: Result<(Option<Exception>, Ending)>, audience: Audience) {
        if audience.events.is_closed() {
            self.loss_untold |= last.is_ok_and(|(_, ending)| ending.state_lost);
            return;
        }
        tokio::spawn(async move {
            if let Ok((Some(exception), _)) = &last {
                let _ = audience.events.send(Ok(Event::Error(exception.clone()))).await;
            }
            let _ = audience.events.send(last.map(|(_, ending)| Event::Ended(ending))).await;
        });
    }

    async fn start(&mut self, python: &Arc<PythonEnvironment>) -> Result<()> {
        if self.kernel.is_none() {
            let started = Box::pin(self.standby.start(python, &self.language, &self.cwd)).await;
            let is_missing = matches!(self.language, Language::Jupyter(_))
                && started.as_ref().is_err_and(|it| it.code() == ErrorCode::NotFound);
            if is_missing && self.when_empty == State::New {
                self.when_empty = State::Missing;
            }
            (self.kernel, self.count, self.when_empty) = (Some(started?), 0, State::Empty);
        }
        Ok(())
    }

    async fn run(
        &mut self,
        python: Arc<PythonEnvironment>,
        cell: Cell,
        audience: &mut Audience,
    ) -> Result<(Option<Exception>, Ending)> {
        tokio::select! {
            biased;
            _ = audience.interrupted.wait_for(|it| *it) => {}
            started = self.start(&python) => started?,
        }
        let Some(kernel) = self.kernel.as_mut().filter(|_| !*audience.interrupted.borrow()) else {
            return Ok((None, Ending { killed: Some(Killed::Stopped), ..Ending::default() }));
        };
        let packages = python.added_packages().filter(|it| Some(it) != kernel.packages.as_ref());
        kernel.packages = packages.clone().or(kernel.packages.take());
        drop(python);
        self.process_tree.send_replace(Some(kernel.process_tree()));
        self.count += 1;
        let (started, timeout, handle) = (Instant::now(), cell.timeout, kernel.handle());
        let (serving, language) = (kernel.serving, &self.language);
        let request = cell.request(language, self.count, self.is_disposable, packages.as_deref());
        let _ = audience.events.send(Ok(Event::Started { count: self.count })).await;

        let (mut killed, (flood, flooded)) = (None, oneshot::channel());
        let supervise = async {
            let interrupted = Notify::new();
            // A request is never left half written, so an interpreter that reads none is killed.
            let overrun = async {
                sleep(timeout.unwrap_or_default()).await;
                // The cell may have ended while we were suspended or busy.
                handle.catch_up().await;
            };
            let limit = async {
                killed = Some(tokio::select! {
                    () = overrun, if timeout.is_some() => Killed::Timeout,
                    Ok(()) = flooded => Killed::OutputLimit,
                    _ = audience.interrupted.wait_for(|it| *it) => Killed::Stopped,
                });
                // A trap of bash's leaves only the innermost function.
                let times = if *language == Language::Bash { 15 } else { 3 };
                for _ in 0..times {
                    // As Ctrl-C does, this also reaches the program that a cell is waiting for.
                    serving.interrupt(&handle);
                    interrupted.notify_one();
                    sleep(INTERRUPT_TIMEOUT / times).await;
                }
            };
            let write = async {
                let _ = handle.write(&request, None).await;
                // Node hears no signal while it computes, but one of its threads reads requests.
                while language.runs_on_node() {
                    interrupted.notified().await;
                    let _ = handle.write(&protocol::request(&[("interrupt", Vec::new())]), None).await;
                }
                std::future::pending().await
            };
            tokio::select! { biased; () = write => {}, () = limit => {} }
        };
        let outcome = tokio::select! {
            biased;
            () = supervise => Outcome::Abandoned("the cell could not be interrupted, so the interpreter was killed"),
            Ok(()) = self.resets.changed() => Outcome::Abandoned("the context was restarted or removed"),
            outcome = relay(kernel, &audience.events, flood) => outcome?,
        };

        let cause = match outcome {
            Outcome::Done => None,
            Outcome::Exited(_) if kernel.shortage().is_some() => {
                killed = kernel.shortage();
                Some("the interpreter was killed, as it was using up memory or disk; see the warnings".into())
            }
            Outcome::Exited(_) if kernel.over_memory() => {
                killed = Some(Killed::MemoryLimit);
                Some("the interpreter was killed, as the sandbox went over its memory limit".into())
            }
            Outcome::Exited(Exit::Code(0)) if self.is_disposable => None,
            Outcome::Exited(exit) => Some(ending_words(exit)),
            Outcome::Abandoned(cause) => {
                killed.get_or_insert(Killed::Stopped);
                Some(cause.into())
            }
        };
        if cause.is_some() || self.is_disposable {
            self.retire(self.loss_untold);
        }
        let state_lost = std::mem::take(&mut self.loss_untold) || (cause.is_some() && !self.is_disposable);
        let name = if self.language == Language::Bash { "ShellExit" } else { "InterpreterExit" };
        let exception = cause.map(|cause| Exception::plain(name, cause));
        Ok((exception, Ending { killed, state_lost, elapsed: started.elapsed() }))
    }
}

/// Passes on what a cell produces, until the end of the cell has come on both streams.
async fn relay(
    kernel: &mut Kernel,
    events: &mpsc::Sender<Result<Event>>,
    flood: oneshot::Sender<()>,
) -> Result<Outcome> {
    let (mut ends, mut written, mut flood) = (0, 0, Some(flood));
    kernel.replay();
    while ends < 2 {
        let event = match kernel.next().await? {
            Heard::Text(stream, text) => {
                written += text.len() as u64;
                Some(Event::Output(stream, text))
            }
            Heard::Reply(fields) => {
                ends += u8::from(fields == [b"done"]);
                written += fields.iter().map(|it| it.len() as u64).sum::<u64>();
                Event::from_reply(fields)
            }
            Heard::Exited(exit) => return Ok(Outcome::Exited(exit)),
        };
        if let Some(flood) = flood.take_if(|_| written > OUTPUT_LIMIT) {
            let _ = flood.send(());
        }
        if let Some(event) = event {
            // With no reader left, the cell is being interrupted, and must still be heard to its end.
            let _ = events.send(Ok(event)).await;
        }
    }
    Ok(Outcome::Done)
}
