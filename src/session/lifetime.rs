//! When a sandbox ends by itself.

use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::error::{Error, ErrorCode, Result};

/// The deadline on the clock that timers use, and the same on the clock that people do.
type Deadline = Option<(Instant, SystemTime)>;

pub(crate) struct Lifetime {
    pub launched: Instant,
    /// The policy's, counted from the launch.
    limit: Option<Duration>,
    deadline: watch::Sender<Deadline>,
}

fn after(time: Duration) -> Deadline {
    Instant::now().checked_add(time).zip(SystemTime::now().checked_add(time))
}

impl Lifetime {
    pub(super) fn new(limit: Option<Duration>) -> Self {
        Self { launched: Instant::now(), limit, deadline: watch::Sender::new(limit.and_then(after)) }
    }

    fn most_left(&self) -> Option<Duration> {
        self.limit.map(|limit| limit.saturating_sub(self.launched.elapsed()))
    }

    pub fn expires_at(&self) -> Option<SystemTime> {
        self.deadline.borrow().map(|(_, time)| time)
    }

    pub fn has_expired(&self) -> bool {
        self.deadline.borrow().is_some_and(|(instant, _)| instant <= Instant::now())
    }

    pub fn extend(&self, time: Duration) -> Result<SystemTime> {
        if let Some((limit, left)) = self.limit.zip(self.most_left()).filter(|(_, left)| time > *left) {
            return Err(ErrorCode::PermissionDenied
                .because(format!("that is past the operator's --lifetime of {} s", limit.as_secs_f64()))
                .advise(format!("this sandbox has at most {} s left", left.as_secs())));
        }
        let deadline = after(time).ok_or_else(|| Error::invalid("that time is too far away"))?;
        self.deadline.send_replace(Some(deadline));
        Ok(deadline.1)
    }

    /// Brings the end forward to that long from now, unless it is nearer already.
    pub fn shorten(&self, time: Duration) {
        self.deadline.send_modify(|deadline| *deadline = deadline.iter().copied().chain(after(time)).min());
    }

    /// Leaves the end to the caller, but for the policy's limit.
    #[cfg(feature = "serve")]
    pub fn extend_to_limit(&self) {
        self.deadline.send_replace(self.most_left().and_then(after));
    }

    /// Gives true at the deadline, wherever that has been moved, and false once `self` is dropped.
    pub(super) fn expiry(&self) -> impl Future<Output = bool> + use<> {
        let mut deadline = self.deadline.subscribe();
        async move {
            loop {
                let current = *deadline.borrow_and_update();
                let changed = match current {
                    Some((instant, _)) => timeout_at(instant, deadline.changed()).await,
                    None => Ok(deadline.changed().await),
                };
                if !matches!(changed, Ok(Ok(()))) {
                    return changed.is_err();
                }
            }
        }
    }
}
