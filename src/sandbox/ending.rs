//! The ways in which a sandbox is ended.

use std::time::Duration;

use super::layout::Storage;
use super::{Inner, Sandbox};
use crate::error::{ErrorCode, Result};
use crate::guest::wire::{ToGuest, ToHost};
use crate::sync::lock;

const CLOSED: &str = "it was closed";
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
const LAST_COPY_TIMEOUT: Duration = Duration::from_secs(600);

impl Sandbox {
    /// Kills every process in the sandbox, and removes what it does not keep. Where the workspace is a copy,
    /// its last changes are copied back first, which dropping the sandbox does not do.
    ///
    /// It fails if that copy did, or if any file could not be written or deleted on the host. The sandbox has
    /// ended all the same, and [`take_warnings`](Self::take_warnings) still answers. What is not meant to come
    /// back gives only a warning: files that git ignores, and changes to a read-only workspace.
    pub async fn close(&self) -> Result<()> {
        self.end(CLOSED).await;
        self.require_no_loss()
    }

    pub(crate) async fn close_or_warn(&self) {
        self.end(CLOSED).await;
    }

    /// Like [`Self::close`], for a process that is about to exit. It does not wait for the kernel to take
    /// the namespaces apart, which takes as long as a short command does.
    pub(crate) async fn leave(&self) {
        if !(self.0.instance.can_be_left() && self.end_processes().await) {
            return self.close_or_warn().await;
        }
        self.0.link.end(CLOSED);
        self.git_guard().iter().for_each(|it| it.finish());
        *lock(&self.0.storage) = None;
        std::mem::forget(self.clone());
    }

    /// Ends the sandbox, and fails, if the host has put something else at its workspace's path.
    pub(super) fn require_workspace(&self) -> Result<()> {
        let Some(reason) = self.0.layout.granted.lost_workspace() else { return Ok(()) };
        self.0.link.end(&reason);
        Err(self.0.link.not_running())
    }

    /// Has the guest kill every process, and lets what they sent go out. Returns whether it did.
    async fn end_processes(&self) -> bool {
        if !self.is_running() {
            return false;
        }
        self.0.jobs.doom_all();
        self.0.control.lock().await.sender().send(&ToGuest::Shutdown);
        let answer = tokio::time::timeout(SHUTDOWN_TIMEOUT, self.next_control_message()).await;
        if self.0.gateway.carries_traffic() {
            self.0.gateway.drain().await;
        }
        answer == Ok(Some(ToHost::Closed))
    }

    pub(super) async fn finish_git_guard(&self) {
        if let Some(guard) = self.git_guard().cloned() {
            let _ = tokio::task::spawn_blocking(move || guard.finish()).await;
        }
    }

    /// `reason` completes "the sandbox is not running: ...".
    pub(crate) async fn end(&self, reason: &str) {
        if tokio::time::timeout(LAST_COPY_TIMEOUT, self.copy_back()).await.is_err() {
            self.note_copy_back(Err(ErrorCode::Io.because("the sandbox took too long to send them")));
        }
        if self.0.gateway.carries_traffic() {
            self.end_processes().await;
        }
        self.0.gateway.stop();
        self.0.link.end(reason);
        self.0.instance.terminate().await;
        self.finish_git_guard().await;
        self.0.jobs.clear();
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
