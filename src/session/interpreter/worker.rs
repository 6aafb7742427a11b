//! The task behind a context: it gives cells their turns, and enforces their limits.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep};

use super::cell::{Cell, Ending, Event, Exception};
use super::kernel::{Heard, Kernel, ending_words};
use super::memory::{Copies, Request};
use super::parking::Serving;
use crate::error::Result;
use crate::sandbox::{Exit, Handle, Killed, OUTPUT_LIMIT};
use crate::session::python::PythonEnvironment;

/// A cell is interrupted this many times, this far apart, before its interpreter is killed.
const INTERRUPTS: [Duration; 3] = [Duration::from_secs(1); 3];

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
    cwd: PathBuf,
    /// The interpreter exits after one cell.
    is_disposable: bool,
    resets: watch::Receiver<Reset>,
    is_busy: watch::Sender<bool>,
    pub kernel: Option<Kernel>,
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
        cwd: PathBuf,
        is_disposable: bool,
        resets: watch::Receiver<Reset>,
        is_busy: watch::Sender<bool>,
    ) -> Self {
        Self {
            cwd,
            is_disposable,
            resets,
            is_busy,
            kernel: None,
            copies: Copies::default(),
            count: 0,
            loss_untold: false,
        }
    }

    pub async fn serve(mut self, mut orders: mpsc::UnboundedReceiver<Order>) {
        while *self.resets.borrow() != Reset::Remove {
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
                    Some(Order::Start(python, reply)) => _ = reply.send(self.start(&python).await),
                    Some(Order::Run(python, cell, mut audience)) => {
                        self.is_busy.send_replace(true);
                        let last = Box::pin(self.run(python, cell, &mut audience)).await;
                        self.is_busy.send_replace(false);
                        self.tell(last, audience);
                    }
                    Some(Order::Memory(request)) => Box::pin(self.attend(request)).await,
                    None => return,
                },
                () = ended => self.retire(true),
            }
        }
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
            (self.kernel, self.count) = (Some(Box::pin(Kernel::start(python, &self.cwd)).await?), 0);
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
        self.count += 1;
        let (started, timeout, handle) = (Instant::now(), cell.timeout, kernel.handle());
        let serving = kernel.serving;
        let request = cell.request(self.count, self.is_disposable, packages.as_deref());
        let _ = audience.events.send(Ok(Event::Started { count: self.count })).await;

        let (mut killed, (flood, flooded)) = (None, oneshot::channel());
        let supervise = async {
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
                interrupt(&handle, serving).await;
            };
            let write = async {
                let _ = handle.write(&request, None).await;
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
        let exception = cause.map(|cause| Exception::plain("InterpreterExit", cause));
        Ok((exception, Ending { killed, state_lost, elapsed: started.elapsed() }))
    }
}

/// As Ctrl-C does, this also reaches the program that a cell is waiting for.
async fn interrupt(handle: &Handle, serving: Serving) {
    for pause in INTERRUPTS {
        serving.interrupt(handle);
        sleep(pause).await;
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
