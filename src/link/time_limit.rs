//! Whether a command ran out of time. The host keeps the clock, but only the guest knows whether the command
//! had ended: the host may have been suspended, or behind with the command's output.

use std::time::Duration;

use tokio::sync::watch;

use super::Sender;
use crate::guest::wire::{Request, ToGuest, ToHost};

/// A guest that takes longer to answer is not waited for.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// For the readers of other channels to take what has arrived, and to give credit for the rest.
const READING_TIME: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Running,
    /// The guest was told that the time is up, and has not answered.
    Asked,
    TimedOut,
    InTime,
}

/// The link sets it as messages arrive, so it does not wait behind output that nobody has read.
#[derive(Clone, Default)]
pub(super) struct TimeLimit(watch::Sender<State>);

impl TimeLimit {
    /// Returns whether the message is about the time limit alone, and so is not for the channel.
    pub fn hear(&self, message: &ToHost) -> bool {
        match message {
            ToHost::TimedOut => self.advance(&[State::Asked], State::TimedOut),
            ToHost::InTime | ToHost::Finished { .. } => {
                self.advance(&[State::Running, State::Asked], State::InTime)
            }
            _ => false,
        };
        matches!(message, ToHost::TimedOut | ToHost::InTime)
    }

    fn advance(&self, from: &[State], to: State) -> bool {
        self.0.send_if_modified(|state| from.contains(state) && std::mem::replace(state, to) != to)
    }
}

impl Sender {
    /// Sends the tree TERM, and KILL after `grace`, unless the command itself has ended by now.
    pub fn expire(&self, grace: Duration) {
        if self.time_limit.advance(&[State::Running], State::Asked) {
            self.send(&ToGuest::Expire { grace_ms: grace.as_millis() as u32 });
        }
    }

    /// Whether [`Self::expire`] has stopped the command. It is final once the command's end has arrived.
    pub fn has_timed_out(&self) -> bool {
        matches!(*self.time_limit.0.borrow(), State::Asked | State::TimedOut)
    }

    /// For a command whose time is up: waits for the guest to say whether it had ended.
    pub async fn has_ended_in_time(&self) -> bool {
        let mut state = self.time_limit.0.subscribe();
        let answer = async { drop(state.wait_for(|it| matches!(it, State::TimedOut | State::InTime)).await) };
        let _ = tokio::time::timeout(ANSWER_TIMEOUT, answer).await;
        *state.borrow() == State::InTime
    }

    /// Lets what commands have written by now be read, for work whose end shows only in their output.
    pub async fn catch_up(&self) {
        // The second round brings what had no room in the window.
        for _ in 0..2 {
            let Ok(mut ping) = self.link.open(Request::Ping) else { return };
            if tokio::time::timeout(ANSWER_TIMEOUT, ping.next()).await.is_err() {
                return;
            }
            tokio::time::sleep(READING_TIME).await;
        }
    }
}
