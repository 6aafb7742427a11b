//! Which failures of a call are worth another try, and when.

use std::time::Duration;

use prost::Message;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use super::messages::{RPCRetryPolicy, RPCStatus};

/// With the pauses between them, these take about three seconds.
const RETRIES: u32 = 7;
const FIRST_PAUSE: Duration = Duration::from_millis(25);
/// How long a call may go on being told to wait.
const THROTTLE_TIMEOUT: Duration = Duration::from_secs(120);

/// The course of one call.
pub(super) struct Tries {
    pub failed: u32,
    pub throttled: u32,
    has_renewed: bool,
    started: Instant,
}

impl Tries {
    pub fn new() -> Self {
        Self { failed: 0, throttled: 0, has_renewed: false, started: Instant::now() }
    }

    /// Whether a new token may help, which it does not if the last try had one.
    pub fn wants_token(&mut self, status: &Status) -> bool {
        let had_new_one = std::mem::replace(&mut self.has_renewed, status.code() == Code::Unauthenticated);
        self.has_renewed && !had_new_one
    }

    /// Waits until the call may be made again, or gives the failure back.
    pub async fn pause(&mut self, status: Status) -> Result<(), Status> {
        // A server that does not answer at all takes long enough the first two times.
        let is_hopeless = self.failed > 0
            && status.code() == Code::DeadlineExceeded
            && self.started.elapsed() > THROTTLE_TIMEOUT;
        match asked_pause(&status) {
            Some(pause) if self.started.elapsed().saturating_add(pause) < THROTTLE_TIMEOUT => {
                self.throttled += 1;
                sleep(pause).await;
            }
            None if is_transient(&status) && self.failed < RETRIES && !is_hopeless => {
                sleep(FIRST_PAUSE * (1 << self.failed)).await;
                self.failed += 1;
            }
            _ => return Err(status),
        }
        Ok(())
    }
}

pub(super) fn is_transient(status: &Status) -> bool {
    matches!(
        status.code(),
        Code::Unavailable | Code::DeadlineExceeded | Code::Cancelled | Code::Internal | Code::Unknown
    )
}

fn asked_pause(status: &Status) -> Option<Duration> {
    let details = RPCStatus::decode(status.details()).ok()?.details;
    let policy = details.into_iter().find(|it| it.type_url.ends_with("/modal.client.RPCRetryPolicy"))?;
    Duration::try_from_secs_f32(RPCRetryPolicy::decode(policy.value).ok()?.retry_after_secs.max(0.1)).ok()
}
