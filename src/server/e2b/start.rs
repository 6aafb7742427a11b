//! A template's start and ready commands. E2B runs them once and saves the memory; here they run at each start.
//!
//! A ready command that is only a timeout, which is also what a Dockerfile's `CMD` gets, is waited out unless the
//! start command has ended or does nothing. A sandbox that has files of its own waits less, and then starts with a
//! warning.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::instance::Instance;
use super::user::User;
use crate::error::{Error, ErrorCode, Result};
use crate::sandbox::{Command, Event, Exit, Process};
use crate::sync::lock;

/// As on E2B.
const READY_TIMEOUT: Duration = Duration::from_secs(600);
/// What E2B waits for a start command that has no ready command.
const DEFAULT_READY: &str = "sleep 20";
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(5)..Duration::from_millis(500);
/// An exit code that no shell or usual program has.
const NO_PROGRAM: u8 = 217;
const TAIL_LINES: usize = 10;
const MAX_LINE_BYTES: usize = 4096;
/// Dockerfiles end with these, only to keep a container up.
const IDLERS: [&str; 2] = ["sleep infinity", "tail -f /dev/null"];

/// Is given each line that the commands print, until the sandbox is ready.
pub type Sink = Arc<dyn Fn(&str) + Send + Sync>;

/// Its fields are a part of the stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Start {
    pub command: Option<String>,
    pub ready: Option<String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    #[serde(default)]
    pub variables: Vec<(String, String)>,
}

/// How far a command has got.
#[derive(Clone, Copy, Default)]
struct Course {
    exit: Option<Exit>,
    /// It has left no process.
    is_over: bool,
}

impl std::fmt::Display for Start {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let command = self.command.as_deref().unwrap_or("nothing");
        write!(f, "starting {command:.500}, and waiting for {:.500}", self.ready())
    }
}

impl Start {
    fn ready(&self) -> &str {
        self.ready.as_deref().unwrap_or(DEFAULT_READY)
    }

    /// Returns once the sandbox is ready. What the start command has started runs on.
    pub async fn run(&self, instance: &Instance, sink: Sink) -> Result<()> {
        let tail = Arc::new(Mutex::new(VecDeque::<String>::new()));
        let kept = tail.clone();
        let sink: Sink = Arc::new(move |line: &str| {
            sink(line);
            let mut tail = lock(&kept);
            tail.push_back(format!("{line:.300}"));
            if tail.len() > TAIL_LINES {
                tail.pop_front();
            }
        });
        let outcome = tokio::time::timeout(READY_TIMEOUT, self.start(instance, &sink)).await;
        let late = || failure(format!("the ready command '{:.200}' failed for 10 minutes", self.ready()));
        outcome.unwrap_or_else(|_| Err(late())).map_err(|error| match Vec::from(lock(&tail).clone()) {
            said if said.is_empty() => error,
            said => error.advise(format!("the last output was: {}", said.join(" | "))),
        })
    }

    async fn start(&self, instance: &Instance, sink: &Sink) -> Result<()> {
        let user = User::find(instance, self.user.as_deref().unwrap_or(crate::plan::USER)).await;
        let user = user.map_err(|it| failure(format!("the start command cannot run: {}", it.message)))?;
        let directory = self.workdir.as_deref().unwrap_or("~");
        let in_shell = |script: &str| {
            let shell =
                Command::interactive_shell().args(["-l", "-c", script]).has_input(false).merge_stderr();
            user.command(shell, directory).envs(self.variables.iter().cloned())
        };
        let Some(command) = &self.command else { return self.await_ready(instance, &in_shell, sink).await };
        let mut course = follow(instance.session.start(in_shell(command)).await?, sink);
        // To wait only for time to pass is of no use once nothing is left that could get ready.
        let only_sleeps = self.ready().strip_prefix("sleep ").is_some_and(|it| it.parse::<f64>().is_ok());
        if only_sleeps && IDLERS.contains(&command.trim()) {
            return Ok(());
        }
        let has_failed = |it: &Course| it.exit.is_some_and(|exit| exit != Exit::Code(0));
        let ended = async {
            let ended =
                course.wait_for(|it| has_failed(it) || (only_sleeps && it.is_over)).await.map(|it| *it);
            match ended {
                Ok(ended) => ended,
                Err(_) => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            ended = ended => match ended.exit.unwrap_or(Exit::KILLED).code() {
                0 => Ok(()),
                code => Err(failure(format!("the start command '{command:.200}' exited with {code}"))),
            },
            ready = self.await_ready(instance, &in_shell, sink) => ready,
        }
    }

    async fn await_ready(
        &self,
        instance: &Instance,
        in_shell: &(impl Fn(&str) -> Command + Sync),
        sink: &Sink,
    ) -> Result<()> {
        let (mut pause, (script, program)) = (PAUSES.start, ready_script(self.ready()));
        loop {
            // Not as a caller's command, since each try would be a line of the sandbox's log.
            let command = instance.session.python().prepare(in_shell(&script)).await?;
            let mut course = follow(instance.session.sandbox().spawn(command).await?, sink);
            let exit = course.wait_for(|it| it.exit.is_some()).await.ok().and_then(|it| it.exit);
            match exit.map(Exit::code) {
                Some(0) => return Ok(()),
                Some(NO_PROGRAM) if program.is_some() => {
                    let program = program.unwrap_or_default();
                    return Err(failure(format!(
                        "the ready command takes `{program}`, which the image lacks"
                    ))
                    .advise("install it in a step, or wait for a port or a file"));
                }
                _ => tokio::time::sleep(pause).await,
            }
            pause = (pause * 3 / 2).min(PAUSES.end);
        }
    }
}

/// The SDKs' ready commands count on programs that E2B adds to every image, and a server without a network cannot.
/// So the test for a port reads /proc, and the others end with [`NO_PROGRAM`] if the program that is returned is missing.
fn ready_script(ready: &str) -> (String, Option<&'static str>) {
    let port = ready.strip_prefix(r#"[ -n "$(ss -Htuln sport = :"#).and_then(|it| it.strip_suffix(r#")" ]"#));
    if let Some(port) = port.and_then(|it| it.parse::<u16>().ok()) {
        // A listening TCP socket, or a UDP one with no peer.
        let tables = "/proc/net/tcp /proc/net/tcp6 /proc/net/udp /proc/net/udp6";
        return (format!("grep -qsE ':{port:04X} 0+:0000 0[A7] ' {tables}"), None);
    }
    match ["curl", "pgrep", "ss"].into_iter().find(|it| ready.split(' ').next() == Some(*it)) {
        Some(name) => (format!("command -v {name} >/dev/null || exit {NO_PROGRAM}\n{ready}"), Some(name)),
        None => (ready.into(), None),
    }
}

fn failure(cause: String) -> Error {
    ErrorCode::Io.because(cause)
}

/// Reads a command's output until all of its processes have ended, since dropping `process` would kill them.
fn follow(mut process: Process, sink: &Sink) -> watch::Receiver<Course> {
    let ((course, followed), sink) = (watch::channel(Course::default()), Arc::downgrade(sink));
    tokio::spawn(async move {
        let mut line = Vec::new();
        let emit = |line: &mut Vec<u8>| {
            if let Some(sink) = sink.upgrade().filter(|_| !line.is_empty()) {
                sink(String::from_utf8_lossy(line).trim_end());
            }
            line.clear();
        };
        loop {
            match process.next().await {
                Ok(Event::Output(_, bytes)) => {
                    for part in bytes.split_inclusive(|byte| *byte == b'\n') {
                        line.extend(part);
                        if line.ends_with(b"\n") || line.len() > MAX_LINE_BYTES {
                            emit(&mut line);
                        }
                    }
                }
                Ok(Event::Exited(exit)) => {
                    emit(&mut line);
                    course.send_modify(|it| it.exit = Some(exit));
                }
                Ok(Event::WantsKeys) => {}
                Ok(Event::Closed) | Err(_) => break,
            }
        }
        course.send_modify(|it| *it = Course { exit: it.exit.or(Some(Exit::KILLED)), is_over: true });
    });
    followed
}
