//! Commands whose output is kept, so that a caller can leave them running and come back.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::hints::{self, TAIL_BYTES};
use super::log::Log;
use crate::error::{Error, ErrorCode, Result};
use crate::link::WriteError;
use crate::sandbox::{Event, Exit, Handle, KILL_TIMEOUT, Killed, Members, OUTPUT_LIMIT, Process, Stream};
use crate::sync::lock;

const STOP_GRACE: Duration = Duration::from_secs(2);
/// How long a process may leave its input unread before a sender is told so.
const INPUT_TIMEOUT: Duration = Duration::from_secs(1);
/// Of the jobs that are over, the newest are remembered.
const ENDED_JOBS: usize = 256;
const COMMAND_CHARACTERS: usize = 1000;

pub(crate) struct Job {
    pub id: String,
    pub command: String,
    pub cwd: PathBuf,
    started: Instant,
    pub handle: Handle,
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
pub(crate) struct Jobs(Mutex<Table>);

#[derive(Default)]
struct Table {
    last: u64,
    jobs: BTreeMap<u64, Arc<Job>>,
    /// Those that have no process left.
    closed: BTreeSet<u64>,
}

impl Jobs {
    /// Keeps a process's output under a new id. `command` is what lists show. A job in the foreground has a limit
    /// on its output.
    pub fn add(self: &Arc<Self>, command: &str, process: Process, is_foreground: bool) -> Arc<Job> {
        let mut shown: String = command.chars().take(COMMAND_CHARACTERS).collect();
        shown.extend((shown.len() < command.len()).then_some(" [...]"));
        let Table { last, jobs, .. } = &mut *lock(&self.0);
        *last += 1;
        let job = Arc::new(Job {
            id: format!("p{last}"),
            command: shown,
            cwd: process.cwd.clone(),
            started: process.started,
            handle: process.handle.clone(),
            input_open: process.has_input.into(),
            is_terminal: process.has_terminal,
            state: watch::Sender::default(),
        });
        jobs.insert(*last, job.clone());
        tokio::spawn(job.clone().follow(*last, process, is_foreground, Arc::downgrade(self)));
        job
    }

    pub fn all(&self) -> Vec<Arc<Job>> {
        lock(&self.0).jobs.values().cloned().collect()
    }

    pub fn get(&self, id: &str) -> Result<Arc<Job>> {
        lock(&self.0).jobs.values().find(|job| job.id == id).cloned().ok_or_else(|| {
            ErrorCode::UnknownProcess
                .because(format!("no process has the id {id:.64?}"))
                .advise(format!("list_processes shows the running ones and the last {ENDED_JOBS} that ended"))
        })
    }

    pub fn clear(&self) {
        lock(&self.0).jobs.clear();
    }

    /// Notes that a job has no process left, and forgets the oldest of those.
    fn retire(&self, number: u64) {
        let Table { jobs, closed, .. } = &mut *lock(&self.0);
        closed.insert(number);
        let oldest = Vec::from_iter(closed.iter().take(closed.len().saturating_sub(ENDED_JOBS)).copied());
        for number in oldest {
            // A call that is still reading a job holds a reference, and may yet name it to its caller.
            if jobs.get(&number).is_none_or(|job| Arc::strong_count(job) == 1) {
                jobs.remove(&number);
                closed.remove(&number);
            }
        }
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
        let survivors_gone =
            self.until(|state| state.closed || state.ending.as_ref().is_some_and(|it| it.killed.is_none()));
        let _ = tokio::time::timeout(STOP_GRACE + KILL_TIMEOUT, survivors_gone).await;
    }

    /// What a command that has ended has left running, such as a daemon.
    pub async fn background(&self) -> Result<Members> {
        let has_none = |state: &State| state.closed || state.ending.is_none();
        tokio::select! {
            biased;
            () = self.until(has_none) => Ok(Members::default()),
            members = self.handle.members() => members,
        }
    }

    /// Returns false if nothing was left to stop.
    pub async fn stop(&self) -> Result<bool> {
        if self.state().closed {
            return Ok(false);
        }
        self.handle.kill(Killed::Stopped, STOP_GRACE);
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
            let _ = job.handle.write(&bytes, None).await;
            job.handle.end_input();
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
        self.handle.write(bytes, Some(INPUT_TIMEOUT)).await.map_err(|error| match error {
            WriteError::Closed => closed(),
            WriteError::Stalled { accepted } => blocked(accepted),
        })?;
        if close {
            // A terminal has no end, only Ctrl-D, and after part of a line the first one just sends that.
            if self.is_terminal && bytes.last().is_some_and(|last| !b"\r\n".contains(last)) {
                self.handle.end_input();
            }
            self.handle.end_input();
            *open = self.is_terminal;
        }
        Ok(())
    }

    /// Records the process's events. It must not keep the sandbox alive.
    async fn follow(
        self: Arc<Self>,
        number: u64,
        mut process: Process,
        mut is_limited: bool,
        jobs: Weak<Jobs>,
    ) {
        let failure = loop {
            match process.next().await {
                Ok(Event::Output(stream, bytes)) => {
                    if self.record(stream, &bytes) > OUTPUT_LIMIT && std::mem::take(&mut is_limited) {
                        self.handle.kill(Killed::OutputLimit, Duration::ZERO);
                    }
                }
                Ok(Event::Exited(exit)) => {
                    is_limited = false;
                    self.conclude(&process, exit, process.killed(), None);
                }
                Ok(Event::WantsKeys) => {}
                Ok(Event::Closed) => break None,
                Err(error) => break Some(error),
            }
        };
        if self.state().ending.is_none() {
            self.conclude(&process, Exit::KILLED, process.killed().or(Some(Killed::Stopped)), failure);
        }
        self.state.send_modify(|state| state.closed = true);
        jobs.upgrade().iter().for_each(|jobs| jobs.retire(number));
    }

    /// Returns how much has been written in all.
    fn record(&self, stream: Stream, bytes: &[u8]) -> u64 {
        self.state.send_modify(|state| match stream {
            Stream::Stdout => state.stdout.push(bytes),
            Stream::Stderr | Stream::Terminal => state.stderr.push(bytes),
        });
        let state = self.state();
        state.stdout.end() + state.stderr.end()
    }

    fn conclude(&self, process: &Process, exit: Exit, killed: Option<Killed>, failure: Option<Error>) {
        let sandbox = process.sandbox.upgrade();
        self.state.send_modify(|state| {
            (state.stdout.complete, state.stderr.complete) = (true, true);
            let output = [state.stdout.tail(TAIL_BYTES), state.stderr.tail(TAIL_BYTES)].concat();
            let attempt = hints::Attempt { command: &self.command, cwd: &self.cwd };
            let hints = sandbox.iter().flat_map(|it| hints::for_attempt(it, &attempt, &output)).collect();
            state.ending = Some(Ending { exit, killed, elapsed: self.started.elapsed(), hints, failure });
        });
    }
}
