//! The ways in which a sandbox is ended.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{Inner, Sandbox};
use crate::error::Result;
use crate::guest::wire::{ToGuest, ToHost};
use crate::plan::Storage;
use crate::sync::lock;

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

impl Sandbox {
    /// The reason for an end that was asked for.
    pub const CLOSED: &str = "it was closed";
    /// The reason for `tideyard stop`.
    pub const STOPPED: &str = "the operator stopped it";

    /// Leaves the directory that [`Policy::kept`](crate::policy::Policy::kept) names for the caller to remove.
    #[cfg(feature = "serve")]
    pub fn claim_kept_files(&self) -> Result<()> {
        self.require_running()?;
        lock(&self.0.storage).iter_mut().for_each(Storage::claim_kept);
        Ok(())
    }

    /// Like [`Self::end`], for a process that is about to exit. It does not wait for the kernel to take the
    /// namespaces apart, which takes as long as a short command does. Returns false where that is not safe.
    pub async fn leave(&self) -> bool {
        if !(self.0.instance.can_be_left() && self.end_processes().await) {
            return false;
        }
        self.0.link.end(Self::CLOSED);
        self.0.instance.hasten_exit(self.git_guard().and_then(|it| it.watch.queue()));
        self.git_guard().iter().for_each(|it| it.finish());
        *lock(&self.0.storage) = None;
        std::mem::forget(self.clone());
        true
    }

    /// Ends the sandbox, and fails, if the host has put something else at its workspace's path.
    pub fn require_workspace(&self) -> Result<()> {
        let Some(reason) = self.0.granted.lost_workspace() else { return Ok(()) };
        self.0.link.end(&reason);
        Err(self.0.link.not_running())
    }

    /// Has the guest kill every process, and lets what they sent go out. Returns whether it did.
    async fn end_processes(&self) -> bool {
        if !self.is_running() {
            return false;
        }
        self.0.is_shutting_down.store(true, Ordering::Relaxed);
        self.0.control.lock().await.sender().send(&ToGuest::Shutdown);
        let answer = tokio::time::timeout(SHUTDOWN_TIMEOUT, self.next_control_message()).await;
        if self.0.gateway.carries_traffic() {
            self.0.gateway.drain().await;
        }
        answer == Ok(Some(ToHost::Closed))
    }

    pub(super) async fn finish_git_guard(&self) {
        if let Some(guard) = self.0.git_guard.clone() {
            let _ = tokio::task::spawn_blocking(move || guard.finish()).await;
        }
    }

    /// Kills every process, and removes what the sandbox does not keep. `reason` completes "the sandbox is not
    /// running: ...".
    pub async fn end(&self, reason: &str) {
        if self.0.gateway.carries_traffic() {
            self.end_processes().await;
        }
        self.0.gateway.stop();
        self.0.link.end(reason);
        self.0.instance.terminate().await;
        self.finish_git_guard().await;
        // Whoever else is ending it waits here too, so that none returns before the directories are gone.
        let storage = self.0.storage.clone();
        let remove = move || *lock(&storage) = None;
        if self.0.storage.try_lock().is_ok_and(|it| !it.as_ref().is_some_and(Storage::has_scratch)) {
            remove();
        } else {
            let _ = tokio::task::spawn_blocking(remove).await;
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.link.end("it was dropped");
    }
}
