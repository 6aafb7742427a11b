//! What can be done to a running command, from any task: input, signals, and the kill.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::Stream;
use crate::choice::choices;
use crate::error::{Error, ErrorCode};
use crate::guest::wire::{TerminalSize, ToGuest};
use crate::link::{Sender, WriteError};

const LIST_TIMEOUT: Duration = Duration::from_secs(30);

/// What a process that ran out of time gets to clean up in, such as git its lock files.
pub(crate) const BRIEF_GRACE: Duration = Duration::from_millis(500);
/// How long after a KILL we wait for processes that are stuck in the kernel.
pub(crate) const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// A foreground command is killed past this much output.
pub(crate) const OUTPUT_LIMIT: u64 = 256 << 20;

choices! {
    /// Why Tideyard killed a command.
    pub enum Killed {
        /// It ran past its time limit.
        Timeout => "timeout",
        /// It wrote more than 256 MiB.
        OutputLimit => "output_limit",
        /// The sandbox went over its memory limit, filled its /tmp, or grew into the host's reserve of memory.
        MemoryLimit => "memory_limit",
        /// A caller stopped it, or the sandbox ended.
        Stopped => "stopped",
        /// The sandbox went over its disk limit, or grew into the host's reserve of a disk.
        DiskLimit => "disk_limit",
    }
}

#[derive(Clone)]
pub(crate) struct Handle {
    pub(super) sender: Sender,
    /// The first reason for a kill, and when the KILL is due.
    kill: watch::Sender<Option<(Killed, Instant)>>,
    pub(super) stops: watch::Sender<Option<u32>>,
    pub(super) members: watch::Sender<Members>,
    pub(super) has_output: watch::Sender<bool>,
}

/// The processes in a command's tree.
#[derive(Clone, Default)]
pub(crate) struct Members {
    /// Each one's pid and the start of its command line, parents first. There may be more.
    pub first: Vec<(u32, String)>,
    pub count: u32,
}

impl Handle {
    pub(super) fn new(sender: Sender) -> Self {
        let (kill, stops, members) = Default::default();
        Self { sender, kill, stops, members, has_output: watch::Sender::new(true) }
    }

    /// Sends input as fast as it is read. With a `timeout`, gives up once none was read for that long.
    pub async fn write(&self, bytes: &[u8], timeout: Option<Duration>) -> Result<(), WriteError> {
        self.sender.write(bytes, timeout).await
    }

    /// On a terminal, this is one Ctrl-D.
    pub fn end_input(&self) {
        self.sender.send(&ToGuest::EndOfInput);
    }

    /// The command's next write there raises SIGPIPE.
    pub fn close_output(&self, stream: Stream) {
        self.sender.send(&ToGuest::CloseOutput { stream: stream.into() });
    }

    pub fn resize(&self, (rows, columns): (u16, u16)) {
        self.sender.send(&ToGuest::Resize { size: TerminalSize { rows, columns } });
    }

    /// To the command itself, or with `group` to its whole process group.
    pub fn signal(&self, signal: i32, group: bool) {
        self.sender.send(&ToGuest::Signal { signal, group });
    }

    /// The same for another process of its tree.
    pub fn signal_member(&self, pid: i32, signal: i32, group: bool) {
        self.sender.send(&ToGuest::SignalMember { pid, signal, group });
    }

    /// Changes when a signal stops a command that has job control, to the number of SIGCONTs that it had been sent.
    pub fn stops(&self) -> watch::Receiver<Option<u32>> {
        self.stops.subscribe()
    }

    /// Its events must be read meanwhile. It never completes once all of its processes have ended.
    pub async fn members(&self) -> Result<Members, Error> {
        let mut answer = self.members.subscribe();
        self.sender.send(&ToGuest::ListMembers);
        let answered = tokio::time::timeout(LIST_TIMEOUT, answer.changed()).await.is_ok();
        let silence = || ErrorCode::Io.because("the sandbox did not list its processes");
        answered.then(|| answer.borrow().clone()).ok_or_else(silence)
    }

    /// Completes once no process holds its output open, and all of that has been read from its events.
    #[cfg(feature = "serve")]
    pub async fn output_ended(&self) {
        // This cannot fail, since `self` keeps the sending side alive.
        let _ = self.has_output.subscribe().wait_for(|it| !it).await;
    }

    /// Kills the whole tree but these very processes.
    pub fn kill_all_but(&self, spared: Vec<i32>) {
        self.sender.send(&ToGuest::Prune { spared });
    }

    /// Has the guest kill this process first when memory runs short. `memory` is the sandbox's limit.
    pub fn mark_expendable(&self, pid: i32, memory: Option<u64>) {
        self.sender.send(&ToGuest::Parked { pid, memory });
    }

    /// Lets what it has written by now be read, for work whose end shows only in its output.
    pub async fn catch_up(&self) {
        self.sender.catch_up().await;
    }

    /// TERM for the whole tree, and KILL after `grace`. The exit that follows is put down to `reason`.
    pub fn kill(&self, reason: Killed, grace: Duration) {
        self.mark(reason, grace);
        self.sender.send(&ToGuest::Stop { grace_ms: grace.as_millis() as u32 });
    }

    /// Kills what a command that has exited by itself has left in the background.
    pub fn kill_background(&self) {
        self.sender.send(&ToGuest::Stop { grace_ms: 0 });
    }

    /// Its time is up. Kills it likewise, unless the guest finds that it has ended.
    pub async fn expire(&self, grace: Duration) {
        self.sender.expire(grace);
        if !self.has_ended_in_time().await {
            self.mark(Killed::Timeout, grace);
        }
    }

    /// For a command whose time is up: waits for the guest's word on it.
    pub async fn has_ended_in_time(&self) -> bool {
        self.sender.has_ended_in_time().await
    }

    pub(super) fn mark(&self, reason: Killed, grace: Duration) {
        self.kill.send_modify(|kill| _ = kill.get_or_insert((reason, Instant::now() + grace)));
    }

    pub fn killed(&self) -> Option<Killed> {
        let reason = self.kill.borrow().map(|(reason, _)| reason);
        reason.or(self.sender.has_timed_out().then_some(Killed::Timeout))
    }

    /// Completes that long after it has been sent KILL, and never otherwise.
    pub async fn killed_for(&self, time: Duration) {
        // This cannot fail, since `self` keeps the sending side alive.
        let kill = self.kill.subscribe().wait_for(Option::is_some).await.ok().and_then(|kill| *kill);
        if let Some((_, due)) = kill {
            tokio::time::sleep_until(due + time).await;
        }
    }
}
