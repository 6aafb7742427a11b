//! Stops all of a sandbox's processes for a while.

use std::sync::atomic::Ordering;

use super::{GUEST_TIMEOUT, Sandbox};
use crate::error::{ErrorCode, Result};
use crate::guest::wire::{FileOperation, Outcome, Request, ToGuest, ToHost};
use crate::link::Channel;

/// Every process of the sandbox is stopped until [`Self::thaw`].
pub(crate) struct Frozen(Channel, Sandbox);

impl Sandbox {
    pub fn is_frozen(&self) -> bool {
        self.0.is_frozen.load(Ordering::Relaxed)
    }
}

impl Frozen {
    /// Fails, and stops nothing, if a process could wake itself.
    pub async fn freeze(sandbox: &Sandbox) -> Result<Self> {
        let mut frozen = Self(
            sandbox
                .open(Request::File { operation: FileOperation::Freeze, user: None, overrides_modes: false })
                .await?,
            sandbox.clone(),
        );
        frozen.expect("stop", |it| matches!(it, ToHost::Data { .. })).await?;
        sandbox.0.is_frozen.store(true, Ordering::Relaxed);
        Ok(frozen)
    }

    pub async fn thaw(mut self) -> Result<()> {
        self.1.0.is_frozen.store(false, Ordering::Relaxed);
        self.0.sender().send(&ToGuest::EndOfInput);
        self.expect("continue", |it| matches!(it, ToHost::Finished { outcome: Outcome::Done { .. } })).await
    }

    async fn expect(&mut self, verb: &str, is_answer: fn(&ToHost) -> bool) -> Result<()> {
        let answer = tokio::time::timeout(GUEST_TIMEOUT, self.0.next()).await.ok().transpose()?;
        let cause = match answer {
            Some(answer) if is_answer(&answer) => return Ok(()),
            Some(ToHost::Finished { outcome: Outcome::Failed { errno: libc::EBUSY, .. } }) => {
                ": one keeps running, or has set a timer that would wake it"
            }
            _ => "",
        };
        Err(ErrorCode::Io.because(format!("the sandbox could not {verb} its processes{cause}")))
    }
}
