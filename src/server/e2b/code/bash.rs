//! Contexts for bash: one shell that lasts, and that sources each cell.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::lines::error;
use crate::error::{Error, ErrorCode, Result};
use crate::host::random_hex;
use crate::sandbox::{self, Command, Process, Stream};
use crate::session::Session;
use crate::session::interpreter::{Ending, Event};
use crate::session::log::decode;
use crate::sync::lock;

const DRIVER: &str = include_str!("driver.sh");
const STATUS_DIGITS: usize = 3;
/// How long an interrupted cell gets to end, before its shell is killed.
const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(2);

type Events = mpsc::Sender<Result<Event>>;

#[derive(Clone)]
pub struct Context {
    cwd: PathBuf,
    current: Arc<Mutex<Arc<Generation>>>,
}

/// A context between two restarts.
#[derive(Default)]
struct Generation {
    /// Locked while a cell runs.
    shell: tokio::sync::Mutex<Option<Shell>>,
    restarted: CancellationToken,
}

struct Shell {
    process: Process,
    /// NUL and a nonce.
    mark: Vec<u8>,
    count: u64,
    /// Of stdout and of stderr, what is not yet known to be whole characters of a cell's output.
    held: [Vec<u8>; 2],
}

/// Dropping it interrupts the cell.
pub struct Execution(mpsc::Receiver<Result<Event>>);

impl Execution {
    pub async fn next(&mut self) -> Result<Event> {
        let gone = || Err(ErrorCode::NotRunning.because("the context was restarted or removed"));
        self.0.recv().await.unwrap_or_else(gone)
    }
}

impl Context {
    pub fn new(cwd: PathBuf) -> Self {
        Self { cwd, current: Arc::default() }
    }

    /// Kills its shell, even in the middle of a cell.
    pub fn restart(&self) {
        std::mem::take(&mut *lock(&self.current)).restarted.cancel();
    }

    pub fn execute(
        &self,
        session: &Session,
        code: &str,
        env: &BTreeMap<String, String>,
    ) -> Result<Execution> {
        let request = request(code, env)?;
        let fields =
            || serde_json::json!({"language": "bash", "code": code, "env": Vec::from_iter(env.keys())});
        session.sandbox().diagnostics().hide(env.values());
        session.audit().record("cell", fields)?;
        let (events, received) = mpsc::channel(2);
        let (generation, session, cwd) = (lock(&self.current).clone(), session.clone(), self.cwd.clone());
        tokio::spawn(async move {
            let run = async {
                let mut turn = generation.shell.lock().await;
                if !events.is_closed() {
                    let shell = match turn.take() {
                        Some(shell) => shell,
                        None => Shell::start(&session, &cwd).await?,
                    };
                    *turn = shell.run(&request, &events).await?;
                }
                Ok(Event::Ended(Ending::default()))
            };
            if let Some(last) = generation.restarted.run_until_cancelled(run).await {
                let _ = events.send(last).await;
            }
        });
        Ok(Execution(received))
    }
}

fn request(code: &str, env: &BTreeMap<String, String>) -> Result<Vec<u8>> {
    let mut variables = String::new();
    for (name, value) in env {
        crate::policy::check_variable(name.as_ref(), value.as_ref())?;
        if name.starts_with(|it: char| it.is_ascii_digit())
            || !name.bytes().all(|it| it == b'_' || it.is_ascii_alphanumeric())
        {
            return Err(Error::invalid(format!("bash cannot have a variable named {name:.64?}")));
        }
        variables += &format!("{name}='{}' ", value.replace('\'', r"'\''"));
    }
    if code.contains('\0') {
        return Err(Error::invalid("a cell of bash cannot hold NUL"));
    }
    Ok(format!("{variables}\0{code}\0").into())
}

impl Shell {
    async fn start(session: &Session, cwd: &Path) -> Result<Self> {
        let nonce = random_hex(16)?;
        session.copy_in().await?;
        let process =
            session.start(Command::new("bash").args(["-l", "-c", DRIVER, "bash", &nonce]).cwd(cwd)).await?;
        Ok(Self { process, mark: format!("\0{nonce}").into(), count: 0, held: Default::default() })
    }

    /// Returns itself if it can take another cell.
    async fn run(mut self, request: &[u8], events: &Events) -> Result<Option<Self>> {
        self.count += 1;
        let _ = events.send(Ok(Event::Started { count: self.count })).await;
        let handle = self.process.handle.clone();
        let interrupt = async {
            // If the shell has ended, its events say so.
            let _ = handle.write(request, None).await;
            events.closed().await;
            // A trap leaves only the innermost function, and the first signal may come before the cell.
            for _ in 0..10 {
                handle.signal(libc::SIGINT, true);
                tokio::time::sleep(INTERRUPT_TIMEOUT / 10).await;
            }
        };
        let outcome = tokio::select! {
            outcome = self.relay(events) => outcome?,
            () = interrupt => return Ok(None),
        };
        let failure = match outcome {
            Ok(0) => return Ok(Some(self)),
            Ok(status) => error("ExitStatus", status.to_string()),
            Err(status) => error(
                "ShellExit",
                format!("the shell ended with status {status}, and its variables are gone"),
            ),
        };
        let _ = events.send(Ok(failure)).await;
        Ok(outcome.is_ok().then_some(self))
    }

    /// Returns the cell's status, or as `Err` the shell's.
    async fn relay(&mut self, events: &Events) -> Result<Result<u8, u8>> {
        let (mut statuses, mut exit) = ([None; 2], None);
        loop {
            for (at, stream) in [Stream::Stdout, Stream::Stderr].into_iter().enumerate() {
                if statuses[at].is_none() {
                    let text;
                    (text, statuses[at]) = take_output(&mut self.held[at], &self.mark, exit.is_some());
                    if !text.is_empty() {
                        let _ = events.send(Ok(Event::Output(stream, text))).await;
                    }
                }
            }
            match (statuses, exit) {
                (_, Some(status)) => return Ok(Err(status)),
                ([Some(status), Some(_)], _) => return Ok(Ok(status)),
                // Only a cell that forges marks can get so far ahead on one stream.
                _ if self.held.iter().any(|held| held.len() > 8 << 20) => return Ok(Err(u8::MAX)),
                _ => {}
            }
            match self.process.next().await? {
                sandbox::Event::Output(stream, bytes) => {
                    self.held[usize::from(stream == Stream::Stderr)].extend(bytes)
                }
                sandbox::Event::Exited(status) => exit = Some(status.code()),
                sandbox::Event::Closed => exit = Some(u8::MAX),
                sandbox::Event::WantsKeys => {}
            }
        }
    }
}

/// Takes the text that is certain to be the cell's, and its status if the mark has come.
fn take_output(held: &mut Vec<u8>, mark: &[u8], is_all: bool) -> (String, Option<u8>) {
    let whole = mark.len() + STATUS_DIGITS;
    let could_be_mark = |at: &usize| held[*at..].iter().zip(mark).all(|(ours, theirs)| ours == theirs);
    let mark_at = memchr::memchr_iter(0, held).find(could_be_mark);
    let (length, status) = match mark_at {
        Some(at) if held.len() >= at + whole => {
            let digits = str::from_utf8(&held[at + mark.len()..at + whole]).ok();
            (at, Some(digits.and_then(|it| it.parse().ok()).unwrap_or(u8::MAX)))
        }
        Some(at) if !is_all => (at, None),
        _ => (held.len(), None),
    };
    let (text, used) = decode(&held[..length], usize::MAX, is_all || mark_at.is_some());
    held.drain(..used + status.map_or(0, |_| whole));
    (text, status)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_and_status_survive_any_cut() {
        let stream = "a\0m€\0mark007later".as_bytes();
        for size in 1..=stream.len() {
            let (mut held, mut text, mut pieces) = (Vec::new(), String::new(), stream.chunks(size));
            let status = loop {
                held.extend(pieces.next().unwrap());
                let (more, status) = take_output(&mut held, b"\0mark", false);
                text += &more;
                if let Some(status) = status {
                    break status;
                }
            };
            held.extend(pieces.flatten());
            assert_eq!((text.as_str(), status, &held[..]), ("a\0m€", 7, &b"later"[..]));
        }
    }
}
