//! Commands whose output is kept, so that a caller can leave them running and come back.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::log::Log;
use super::process::{BRIEF_GRACE, Event, Exit, KILL_TIMEOUT, Killed, OUTPUT_LIMIT, Process};
use super::{Inner, Sandbox, TAIL_BYTES};

use crate::error::{Error, ErrorCode, Result};
use crate::guest::wire::{Attach, Spawn, Stream, ToGuest};
use crate::link::{Sender, WriteError};
use crate::sync::lock;

const STOP_GRACE: Duration = Duration::from_secs(2);
/// How long a process may leave its input unread before a sender is told so.
const INPUT_TIMEOUT: Duration = Duration::from_secs(1);
/// Of the jobs that are over, the newest are remembered.
const ENDED_JOBS: usize = 256;
const COMMAND_CHARACTERS: usize = 1000;
/// Without these, a Python server's output would sit in its buffer, git would wait in an editor, and npm's
/// look for a newer self would be reported as a denied connection.
const UNATTENDED: &[(&str, &str)] =
    &[("PYTHONUNBUFFERED", "1"), ("GIT_EDITOR", "true"), ("npm_config_update_notifier", "false")];

pub(crate) struct Job {
    pub id: String,
    pub command: String,
    pub cwd: PathBuf,
    started: Instant,
    sender: Sender,
    /// Held while sending, so that two texts are not mixed. False once the input is closed.
    input_open: tokio::sync::Mutex<bool>,
    is_terminal: bool,
    state: watch::Sender<State>,
}

#[derive(Default)]
pub(crate) struct State {
    /// Also holds stderr, unless the command was given a separate one.
    pub stdout: Log,
    pub stderr: Log,
    pub ending: Option<Ending>,
    /// Set before the kill is sent, so that the exit that follows is put down to it.
    doomed: Option<Killed>,
    /// Every process that the command started is gone.
    closed: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Ending {
    pub exit: Exit,
    pub killed: Option<Killed>,
    pub elapsed: Duration,
    /// What the output suggests that the caller ran into.
    pub hints: Vec<String>,
    /// Set if the sandbox ended under the command.
    pub failure: Option<Error>,
}

#[derive(Default)]
pub(super) struct Table(Mutex<(u64, BTreeMap<u64, Arc<Job>>)>);

impl Table {
    fn insert(&self, make: impl FnOnce(String) -> Job) -> Arc<Job> {
        let (last, jobs) = &mut *lock(&self.0);
        *last += 1;
        jobs.entry(*last).or_insert(Arc::new(make(format!("p{last}")))).clone()
    }

    /// Puts the exits that follow down to the sandbox's end.
    pub fn doom_all(&self) {
        lock(&self.0).1.values().for_each(|job| job.doom(Killed::Stopped));
    }

    pub fn clear(&self) {
        lock(&self.0).1.clear();
    }

    fn trim(&self) {
        let jobs = &mut lock(&self.0).1;
        let ended = jobs.iter().rev().filter(|(_, job)| job.state().closed);
        // A call that is still reading a job holds a reference, and may yet name it to its caller.
        let unused = ended.skip(ENDED_JOBS).filter(|(_, job)| Arc::strong_count(job) == 1);
        let forgotten: Vec<u64> = unused.map(|(number, _)| *number).collect();
        forgotten.iter().for_each(|number| _ = jobs.remove(number));
    }
}

impl Sandbox {
    /// The variables for a program that nobody watches, but for those that the operator has set.
    pub(crate) fn unattended(&self) -> Vec<(OsString, OsString)> {
        let all = UNATTENDED.iter().map(|(name, value)| (OsString::from(name), value.into()));
        all.filter(|(name, _)| !self.policy().env.contains_key(name)).collect()
    }

    /// For a sandbox that has [caught up](Self::copy_in), as one from a fleet has. With a `timeout` the
    /// job is in the foreground, and also has a limit on its output.
    pub(crate) async fn start_job(
        &self,
        command: &str,
        spawn: Spawn,
        timeout: Option<Duration>,
    ) -> Result<Arc<Job>> {
        let (started, input) = (Instant::now(), spawn.stdin);
        let process = self.start_caught_up(spawn).await?;
        let mut shown: String = command.chars().take(COMMAND_CHARACTERS).collect();
        shown.extend((shown.len() < command.len()).then_some(" [...]"));
        let job = self.0.jobs.insert(|id| Job {
            id,
            command: shown,
            cwd: process.cwd.clone(),
            started,
            sender: process.sender(),
            input_open: (input != Attach::Null).into(),
            is_terminal: input == Attach::Terminal,
            state: watch::Sender::default(),
        });
        tokio::spawn(job.clone().follow(process, timeout, Arc::downgrade(&self.0)));
        Ok(job)
    }

    pub(crate) fn jobs(&self) -> Result<Vec<Arc<Job>>> {
        self.require_running()?;
        Ok(lock(&self.0.jobs.0).1.values().cloned().collect())
    }

    pub(crate) fn job(&self, id: &str) -> Result<Arc<Job>> {
        self.jobs()?.into_iter().find(|job| job.id == id).ok_or_else(|| {
            ErrorCode::UnknownProcess
                .because(format!("no process has the id {id:.64?}"))
                .advise(format!("list_processes shows the running ones and the last {ENDED_JOBS} that ended"))
        })
    }
}

impl Job {
    pub fn state(&self) -> watch::Ref<'_, State> {
        self.state.borrow()
    }

    pub fn elapsed(&self) -> Duration {
        self.state().ending.as_ref().map_or_else(|| self.started.elapsed(), |ending| ending.elapsed)
    }

    pub async fn until(&self, condition: impl FnMut(&State) -> bool) {
        // This cannot fail, since `self` keeps the sending side alive.
        let _ = self.state.subscribe().wait_for(condition).await;
    }

    /// Until the command has ended, and if it was killed, until all that it started has too.
    pub async fn finished(&self) {
        self.until(|state| state.ending.is_some()).await;
        let survivors_gone = self.until(|state| state.doomed.is_none() || state.closed);
        let _ = tokio::time::timeout(STOP_GRACE + KILL_TIMEOUT, survivors_gone).await;
    }

    fn doom(&self, reason: Killed) {
        self.state.send_modify(|state| _ = state.doomed.get_or_insert(reason));
    }

    pub fn kill(&self, reason: Killed, grace: Duration) {
        self.doom(reason);
        self.sender.stop(grace);
    }

    /// Returns false if nothing was left to stop.
    pub async fn stop(&self) -> Result<bool> {
        if self.state().closed {
            return Ok(false);
        }
        self.kill(Killed::Stopped, STOP_GRACE);
        match tokio::time::timeout(STOP_GRACE + KILL_TIMEOUT, self.until(|state| state.closed)).await {
            Ok(()) => Ok(true),
            Err(_) => {
                Err(ErrorCode::Io.because(format!("{} was sent KILL, but is stuck in the kernel", self.id)))
            }
        }
    }

    /// Sends all of `bytes` and closes the input, for as long as that takes.
    pub fn feed(self: &Arc<Self>, bytes: Vec<u8>) {
        let job = self.clone();
        tokio::spawn(async move {
            let mut open = job.input_open.lock().await;
            *open = false;
            // A command is free not to read its input.
            let _ = job.sender.write(&bytes, None).await;
            job.sender.send(&ToGuest::EndOfInput);
        });
    }

    pub async fn send_input(&self, bytes: &[u8], close: bool) -> Result<()> {
        let gone = |what| ErrorCode::NotRunning.because(format!("{} {what}", self.id));
        let closed = || gone("has no open input").advise("start_process starts a process that has one");
        let blocked = |accepted| {
            ErrorCode::InputBlocked
                .because(format!(
                    "{} is not reading its input: {accepted} of {} bytes were queued",
                    self.id,
                    bytes.len()
                ))
                .advise("send the rest once it reads, or stop it with stop_process")
        };
        if self.state().ending.is_some() {
            return Err(gone("has exited").advise("read_output has what it wrote"));
        }
        let mut open =
            tokio::time::timeout(INPUT_TIMEOUT, self.input_open.lock()).await.map_err(|_| blocked(0))?;
        if !*open {
            return Err(closed());
        }
        self.sender.write(bytes, Some(INPUT_TIMEOUT)).await.map_err(|error| match error {
            WriteError::Closed => closed(),
            WriteError::Stalled { accepted } => blocked(accepted),
        })?;
        if close {
            // A terminal has no end, only Ctrl-D, and after part of a line the first one just sends that.
            let presses = if self.is_terminal && bytes.last().is_some_and(|last| !b"\r\n".contains(last)) {
                2
            } else {
                1
            };
            (0..presses).for_each(|_| self.sender.send(&ToGuest::EndOfInput));
            *open = self.is_terminal;
        }
        Ok(())
    }

    /// Records the process's events and enforces its limits. It must not keep the sandbox alive.
    async fn follow(self: Arc<Self>, mut process: Process, timeout: Option<Duration>, sandbox: Weak<Inner>) {
        let mut deadline = timeout.map(|timeout| self.started + timeout);
        let failure = loop {
            let event = tokio::select! {
                event = process.next() => event,
                () = sleep_until(deadline.unwrap_or(self.started)), if deadline.is_some() => {
                    if self.sender.has_timed_out() {
                        break None;
                    }
                    self.sender.expire(BRIEF_GRACE);
                    deadline = Some(Instant::now() + STOP_GRACE + KILL_TIMEOUT);
                    continue;
                }
            };
            match event {
                Ok(Event::Output(stream, bytes)) => self.record(stream, &bytes, deadline.is_some()),
                Ok(Event::Exited(exit)) => {
                    deadline = None;
                    process.killed().into_iter().for_each(|reason| self.doom(reason));
                    self.conclude(exit, None, &sandbox);
                }
                Ok(Event::WantsKeys) => {}
                Ok(Event::Closed) => break None,
                Err(error) => break Some(error),
            }
        };
        if self.state().ending.is_none() {
            self.doom(process.killed().unwrap_or(Killed::Stopped));
            self.conclude(Exit::KILLED, failure, &sandbox);
        }
        self.state.send_modify(|state| state.closed = true);
        sandbox.upgrade().iter().for_each(|inner| inner.jobs.trim());
    }

    fn record(&self, stream: Stream, bytes: &[u8], limited: bool) {
        let mut flooded = false;
        self.state.send_modify(|state| {
            match stream {
                Stream::Stdout => state.stdout.push(bytes),
                Stream::Stderr | Stream::Terminal => state.stderr.push(bytes),
            }
            flooded =
                limited && state.doomed.is_none() && state.stdout.end() + state.stderr.end() > OUTPUT_LIMIT;
        });
        if flooded {
            self.kill(Killed::OutputLimit, Duration::ZERO);
        }
    }

    fn conclude(&self, exit: Exit, failure: Option<Error>, sandbox: &Weak<Inner>) {
        let sandbox = sandbox.upgrade().map(Sandbox);
        self.state.send_modify(|state| {
            (state.stdout.complete, state.stderr.complete) = (true, true);
            let output = [state.stdout.tail(TAIL_BYTES), state.stderr.tail(TAIL_BYTES)].concat();
            let hints = sandbox.as_ref().map(|sandbox| sandbox.hints(&output)).unwrap_or_default();
            state.ending =
                Some(Ending { exit, killed: state.doomed, elapsed: self.started.elapsed(), hints, failure });
        });
    }
}
