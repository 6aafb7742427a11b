//! A Python context's part in checkpoints: which copies of its interpreters it keeps, and the way back to one.

use tokio::sync::oneshot;

use super::Context;
use super::kernel::Kernel;
use super::parking::{Failure, Parked, Serving};
use super::worker::{Order, State, Worker};
use crate::sandbox::Sandbox;

/// Each context keeps its newest copies.
const MAX_COPIES: usize = 8;
/// Those that restores make are counted apart, or restoring again and again would push out its own source.
const MAX_UNDO_COPIES: usize = 2;

/// What a copy does not bring back, or `None` if the context has no interpreter.
type Outcome = Result<Option<Vec<String>>, Failure>;

pub(super) enum Request {
    Park { tag: String, is_undo: bool, memory: Option<u64>, reply: oneshot::Sender<Outcome> },
    Revive { sandbox: Sandbox, tag: Option<String>, reply: oneshot::Sender<Outcome> },
    Trim { unwanted: Option<String> },
}

/// A context's parked copies.
#[derive(Default)]
pub(super) struct Copies {
    /// Oldest first.
    records: Vec<CopyRecord>,
    /// Interpreters that have ended, and have left copies.
    ended: Vec<Kernel>,
}

struct CopyRecord {
    tag: String,
    is_undo: bool,
    /// Of the cells that had run.
    count: u64,
}

impl Copies {
    pub fn keep(&mut self, kernel: Option<Kernel>) {
        if let Some(mut kernel) = kernel.filter(|it| !it.parked.is_empty()) {
            kernel.stop_serving();
            self.ended.push(kernel);
        }
    }
}

impl Context {
    pub fn is_busy(&self) -> bool {
        *self.state.borrow() == State::Busy
    }

    /// Does not wait for a cell, which may run for an hour.
    async fn ask(&self, request: impl FnOnce(oneshot::Sender<Outcome>) -> Request) -> Outcome {
        let ((reply, replied), mut state) = (oneshot::channel(), self.state.clone());
        let _ = self.orders.send(Order::Memory(request(reply)));
        tokio::select! {
            biased;
            outcome = replied => outcome.unwrap_or(Ok(None)),
            Ok(_) = state.wait_for(|it| *it == State::Busy) => Err("it is running a cell".into()),
        }
    }

    /// Keeps a copy of its interpreter under this tag. [`Self::trim`] must follow.
    pub async fn park(&self, sandbox: &Sandbox, tag: &str, is_undo: bool) -> Outcome {
        let memory = sandbox.policy().limits.memory;
        self.ask(|reply| Request::Park { tag: tag.into(), is_undo, memory, reply }).await
    }

    /// Ends its interpreter, and with a tag has that copy's fork take its place. The copy stays.
    pub async fn revive(&self, sandbox: &Sandbox, tag: Option<&str>) -> Outcome {
        self.ask(|reply| Request::Revive { sandbox: sandbox.clone(), tag: tag.map(Into::into), reply }).await
    }

    /// Ends the copies that are too many, and the `unwanted` one.
    pub fn trim(&self, unwanted: Option<&str>) {
        let _ = self.orders.send(Order::Memory(Request::Trim { unwanted: unwanted.map(Into::into) }));
    }
}

impl Worker {
    pub(super) async fn attend(&mut self, request: Request) {
        match request {
            Request::Park { reply, .. } | Request::Revive { reply, .. } if reply.is_closed() => {}
            Request::Park { tag, is_undo, memory, reply } => {
                _ = reply.send(self.park(tag, is_undo, memory).await)
            }
            Request::Revive { sandbox, tag: Some(tag), reply } => {
                _ = reply.send(self.revive(&sandbox, &tag).await)
            }
            Request::Revive { tag: None, reply, .. } => {
                let _ = reply.send(Ok(self.kernel.as_ref().map(|_| Vec::new())));
                self.retire(false);
            }
            Request::Trim { unwanted } => {
                unwanted.iter().for_each(|tag| self.release(tag));
                for (is_undo, most) in [(false, MAX_COPIES), (true, MAX_UNDO_COPIES)] {
                    let newest = self.copies.records.iter().rev().filter(|it| it.is_undo == is_undo);
                    let surplus: Vec<_> = newest.skip(most).map(|it| it.tag.clone()).collect();
                    surplus.iter().for_each(|tag| self.release(tag));
                }
            }
        }
    }

    async fn park(&mut self, tag: String, is_undo: bool, memory: Option<u64>) -> Outcome {
        let Some(kernel) = &mut self.kernel else { return Ok(None) };
        let parked = kernel.park(&tag, memory).await;
        if kernel.serving == Serving::None {
            self.retire(true);
            // It has died, so a restore has no variables to save, and must not wait for them.
            if is_undo {
                return Ok(None);
            }
        }
        let Parked { losses, .. } = parked?;
        self.copies.records.push(CopyRecord { tag, is_undo, count: self.count });
        Ok(Some(losses))
    }

    async fn revive(&mut self, sandbox: &Sandbox, tag: &str) -> Outcome {
        let record = self.copies.records.iter().find(|it| it.tag == tag);
        let count = record.map(|it| it.count).ok_or_else(|| {
            format!("only its last {MAX_COPIES} checkpoints, and those of the last {MAX_UNDO_COPIES} restores, keep them")
        })?;
        let holds_it = |kernel: &Kernel| kernel.parked.iter().find(|it| it.tag == tag).cloned();
        let killed = "its parked copy was killed, as the oldest are when memory runs short";
        let parked = self.kernel.iter().chain(&self.copies.ended).find_map(holds_it).ok_or(killed)?;
        // Before the present variables are given up for it. One that has given way may be another program by now.
        let command =
            sandbox.files().read_part(format!("/proc/{}/cmdline", parked.pid).as_ref(), 0, 8192).await;
        if !command.is_ok_and(|(words, _)| memchr::memmem::find(&words, b"'<tideyard>'").is_some()) {
            return Err(killed.into());
        }
        let had_variables = self.kernel.is_some();
        self.retire(false);
        let mut kernel =
            self.copies.ended.extract_if(.., |it| holds_it(it).is_some()).next().ok_or(killed)?;
        match kernel.revive(&parked).await {
            Ok(missing) => {
                (self.kernel, self.count) = (Some(kernel), count);
                Ok(Some([parked.losses, missing].concat()))
            }
            Err(failure) => {
                // Its input may still hold this attempt's start, which a second one would take for its own.
                kernel.release(tag);
                self.copies.keep(Some(kernel));
                self.loss_untold = had_variables;
                Err(failure)
            }
        }
    }

    fn release(&mut self, tag: &str) {
        self.copies.records.retain(|it| it.tag != tag);
        self.kernel.iter_mut().chain(&mut self.copies.ended).for_each(|kernel| kernel.release(tag));
        self.copies.ended.retain(|kernel| !kernel.parked.is_empty());
    }
}
