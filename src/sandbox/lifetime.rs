//! When a sandbox ends by itself.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::Sandbox;
use crate::error::{Error, ErrorCode, Result};

/// The deadline on the clock that timers use, and the same on the clock that people do.
type Deadline = Option<(Instant, SystemTime)>;

pub(super) struct Lifetime {
    launched: Instant,
    deadline: watch::Sender<Deadline>,
}

fn after(time: Duration) -> Deadline {
    Instant::now().checked_add(time).zip(SystemTime::now().checked_add(time))
}

impl Lifetime {
    pub fn new(limit: Option<Duration>) -> Self {
        Self { launched: Instant::now(), deadline: watch::Sender::new(limit.and_then(after)) }
    }
}

impl Sandbox {
    /// When the sandbox will end by itself, if it will.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.0.lifetime.deadline.borrow().map(|(_, time)| time)
    }

    /// Makes the sandbox end that long from now. The policy's lifetime, counted from the launch, is the limit.
    pub async fn extend(&self, time: Duration) -> Result<SystemTime> {
        self.require_running()?;
        if let Some(limit) = self.policy().limits.lifetime
            && let left = limit.saturating_sub(self.0.lifetime.launched.elapsed())
            && time > left
        {
            return Err(ErrorCode::PermissionDenied
                .because(format!("that is past the operator's --lifetime of {} s", limit.as_secs_f64()))
                .advise(format!("this sandbox has at most {} s left", left.as_secs())));
        }
        let deadline = after(time).ok_or_else(|| Error::invalid("that time is too far away"))?;
        self.0.lifetime.deadline.send_replace(Some(deadline));
        Ok(deadline.1)
    }

    /// Brings the end forward to that long from now, unless it is nearer already.
    pub(super) fn shorten(&self, time: Duration) {
        self.0
            .lifetime
            .deadline
            .send_modify(|deadline| *deadline = deadline.iter().copied().chain(after(time)).min());
    }

    /// Leaves the end to the caller, but for the policy's lifetime.
    #[cfg(feature = "serve")]
    pub(crate) fn keep(&self) {
        let left = |limit: Duration| after(limit.saturating_sub(self.0.lifetime.launched.elapsed()));
        self.0.lifetime.deadline.send_replace(self.policy().limits.lifetime.and_then(left));
    }

    #[cfg(feature = "serve")]
    pub(crate) async fn ended(&self) {
        self.0.link.ended().await;
    }

    pub(super) fn launched(&self) -> std::time::Instant {
        self.0.lifetime.launched.into_std()
    }

    pub(crate) fn has_expired(&self) -> bool {
        self.0.lifetime.deadline.borrow().is_some_and(|(instant, _)| instant <= Instant::now())
    }

    /// Ends the sandbox at its deadline. The timer does not keep it alive.
    pub(super) fn start_timer(&self) {
        let (sandbox, mut deadline) = (Arc::downgrade(&self.0), self.0.lifetime.deadline.subscribe());
        tokio::spawn(async move {
            loop {
                let current = *deadline.borrow_and_update();
                let changed = match current {
                    Some((instant, _)) => timeout_at(instant, deadline.changed()).await,
                    None => Ok(deadline.changed().await),
                };
                match (changed, sandbox.upgrade()) {
                    (Ok(Ok(())), _) => {}
                    (Err(_), Some(inner)) => {
                        return Box::pin(Sandbox(inner).end("its lifetime expired")).await;
                    }
                    _ => return,
                }
            }
        });
    }
}
