//! What the tools that run something share: the time limit, the waiting, and the words for a kill.

use std::sync::Arc;
use std::time::Duration;

use super::{Call, seconds};
use crate::error::Result;
use crate::sandbox::{BRIEF_GRACE, Command, Killed};
use crate::session::jobs::Job;

/// In seconds.
pub(super) const DEFAULT_TIMEOUT: f64 = 120.0;
pub(super) const MAX_TIMEOUT: f64 = 3600.0;

pub(super) fn time_limit(timeout_seconds: f64) -> Result<Duration> {
    seconds("timeout_seconds", timeout_seconds, 0.001..=MAX_TIMEOUT)
}

pub(super) fn kill_words(killed: Killed) -> &'static str {
    match killed {
        Killed::Timeout => "killed: timeout; raise timeout_seconds, or use start_process",
        Killed::OutputLimit => "killed: output_limit of 256 MiB; send the output to a file",
        Killed::MemoryLimit => "killed: memory_limit",
        Killed::DiskLimit => "killed: disk_limit",
        Killed::Stopped => "killed: stopped",
    }
}

impl Call {
    /// Waits for the sandbox's packages, and starts a command in a directory of the workspace. `text` is what lists
    /// show. With a `timeout` it is in the foreground.
    pub(super) async fn start_job(
        &mut self,
        text: &str,
        command: Command,
        cwd: Option<String>,
        timeout: Option<Duration>,
    ) -> Result<Arc<Job>> {
        self.prepared().await?;
        let command = command.cwd(cwd.unwrap_or_else(|| ".".into())).cwd_within(self.session.workspace());
        let process = self.session.start(timeout.into_iter().fold(command, Command::timeout)).await?;
        Ok(self.session.jobs()?.add(text, process, timeout.is_some()))
    }

    /// Waits for `done`, but no longer than `limit`, and reports on `job` meanwhile.
    pub(super) async fn wait(&self, job: &Job, limit: Option<Duration>, done: impl Future<Output = ()>) {
        let status = || format!("{} s: {}", job.elapsed().as_secs(), job.state().stdout.last_line());
        self.context.wait(limit, status, done).await;
    }

    /// Waits for a foreground job, which is killed if the call is dropped first.
    pub(super) async fn attend(&self, job: &Job, limit: Option<Duration>) -> Result<()> {
        struct KillOnDrop<'a>(&'a Job);
        impl Drop for KillOnDrop<'_> {
            fn drop(&mut self) {
                self.0.handle.kill(Killed::Stopped, BRIEF_GRACE);
            }
        }
        let guard = KillOnDrop(job);
        self.wait(job, limit, job.finished()).await;
        std::mem::forget(guard);
        job.state().ending.as_ref().and_then(|ending| ending.failure.clone()).map_or(Ok(()), Err)
    }
}
