//! One running interpreter.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::Language;
use super::download::Download;
use super::parking::{Parked, Serving};
use super::program::{self, NEEDS_DOWNLOAD, NO_PROGRAM, Program};
use super::protocol::{Item, Splitter, new_marker};
use crate::error::{ErrorCode, Result};
use crate::sandbox::{Event, Exit, Handle, Killed, Process, Stream};
use crate::session::log::{Log, decode};
use crate::session::python::PythonEnvironment;

const START_TIMEOUT: Duration = Duration::from_secs(40);
/// Of what is written while no cell runs, this much of each stream waits for the next one.
const BACKLOG_CHARACTERS: usize = 20_000;

pub(super) enum Heard {
    Text(Stream, String),
    Reply(Vec<Vec<u8>>),
    Exited(Exit),
}

struct Incoming {
    splitter: Splitter,
    /// The start of a character whose rest has not come.
    fragment: Vec<u8>,
    backlog: Log,
}

impl Incoming {
    fn text(&mut self, bytes: &[u8], complete: bool) -> Option<String> {
        self.fragment.extend(bytes);
        let (text, used) = decode(&self.fragment, usize::MAX, complete);
        self.fragment.drain(..used);
        Some(text).filter(|text| !text.is_empty())
    }
}

/// Dropping it kills the interpreter, its parked copies, and all that its cells started.
pub(super) struct Kernel {
    process: Process,
    pub marker: Vec<u8>,
    pub serving: Serving,
    pub parked: Vec<Parked>,
    /// A revived interpreter's exit has been told on one stream.
    is_exiting: bool,
    /// The kill for memory that the process remembers was an earlier interpreter's.
    was_over_memory: bool,
    incoming: [Incoming; 2],
    heard: VecDeque<Heard>,
    /// The caller's package set that it has been told of.
    pub packages: Option<PathBuf>,
    _download: Option<Download>,
}

impl Kernel {
    /// Returns once it takes cells, and interrupts.
    pub async fn start(python: &Arc<PythonEnvironment>, language: &Language, cwd: &Path) -> Result<Self> {
        let (sandbox, mut download) = (&python.sandbox, None);
        loop {
            let marker = new_marker()?;
            let Program { command, greeting } = Program::new(language, &marker, download.as_ref());
            let command = program::with_account(command.cwd(cwd).unattended(sandbox.policy()), sandbox);
            let command = python.prepare_with(command, true).await?;
            let process = sandbox.spawn(command).await.map_err(|failure| match failure.error.code() {
                ErrorCode::NotFound if failure.program_failed => program::missing(language, sandbox),
                _ => failure.error,
            })?;
            let may_fetch = download.is_none();
            let mut kernel = Self::new(process, marker, download);
            let ready = async {
                // If it reads none of this, its exit says why.
                let _ = kernel.handle().write(&greeting, None).await;
                kernel.idle(|reply| reply == [b"ready"]).await
            };
            let Ok(outcome) = tokio::time::timeout(START_TIMEOUT, ready).await else {
                let cause = format!("it did not answer in {} s. {}", START_TIMEOUT.as_secs(), kernel.said());
                return Err(program::broken(language, &cause));
            };
            download = match outcome? {
                None => return Ok(kernel),
                Some(NEEDS_DOWNLOAD) if may_fetch && *language == Language::TypeScript => {
                    Some(Download::typescript_compiler(sandbox).await?)
                }
                Some(NEEDS_DOWNLOAD) if may_fetch && language.name() == "java" => {
                    Some(Download::java_kernel(sandbox).await?)
                }
                Some(NO_PROGRAM) if kernel.said().is_empty() => {
                    return Err(program::missing(language, sandbox));
                }
                Some(_) if kernel.over_memory() => {
                    return Err(program::broken(language, "it went over the memory limit (--memory)"));
                }
                Some(exit) => return Err(program::exited(language, exit, &kernel.said())),
            };
        }
    }

    fn new(process: Process, marker: Vec<u8>, download: Option<Download>) -> Self {
        let incoming = [(); 2].map(|()| Incoming {
            splitter: Splitter::new(marker.clone()),
            fragment: Vec::new(),
            backlog: Log::default(),
        });
        Self {
            process,
            marker,
            serving: Serving::First,
            parked: Vec::new(),
            is_exiting: false,
            was_over_memory: false,
            incoming,
            heard: VecDeque::new(),
            packages: None,
            _download: download,
        }
    }

    /// The end of what it has written to stderr outside a cell.
    fn said(&self) -> String {
        String::from_utf8_lossy(&self.incoming[Stream::Stderr as usize].backlog.tail(600)).into()
    }

    pub fn handle(&self) -> Handle {
        self.process.handle.clone()
    }

    /// Of the interpreter that the guest started.
    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    pub fn shortage(&self) -> Option<Killed> {
        self.process.shortage()
    }

    pub fn over_memory(&self) -> bool {
        self.process.over_memory() && !self.was_over_memory
    }

    /// Makes a revived interpreter the one that is heard, and forgets what earlier ones have said.
    pub fn follow(&mut self, serving: Serving) {
        (self.serving, self.packages, self.is_exiting) = (serving, None, false);
        self.was_over_memory = self.process.over_memory();
        self.incoming.iter_mut().for_each(|it| it.backlog = Log::default());
    }

    /// Fails if the sandbox has ended. Safe to cancel.
    pub async fn next(&mut self) -> Result<Heard> {
        loop {
            if let Some(heard) = self.heard.pop_front() {
                return Ok(heard);
            }
            match self.process.next().await? {
                Event::Output(stream, bytes) => {
                    let incoming = &mut self.incoming[usize::from(stream != Stream::Stdout)];
                    for item in incoming.splitter.push(&bytes) {
                        // No character goes on across a reply.
                        let text = match &item {
                            Item::Output(bytes) => incoming.text(bytes, false),
                            Item::Reply(_) => incoming.text(&[], true),
                        };
                        self.heard.extend(text.map(|text| Heard::Text(stream, text)));
                        let Item::Reply(fields) = item else { continue };
                        match self.serving.exit_in(&fields) {
                            Some(_) if !std::mem::replace(&mut self.is_exiting, true) => {}
                            Some(exit) => self.heard.push_back(Heard::Exited(exit)),
                            None => self.heard.push_back(Heard::Reply(fields)),
                        }
                    }
                }
                Event::Exited(exit) if self.serving == Serving::First => self.end(exit),
                Event::Closed => {
                    self.parked.clear();
                    self.end(Exit::KILLED);
                }
                Event::Exited(_) | Event::WantsKeys => {}
            }
        }
    }

    fn end(&mut self, exit: Exit) {
        for (stream, incoming) in [Stream::Stdout, Stream::Stderr].into_iter().zip(&mut self.incoming) {
            let rest = incoming.splitter.finish();
            self.heard.extend(incoming.text(&rest, true).map(|text| Heard::Text(stream, text)));
        }
        self.heard.push_back(Heard::Exited(exit));
    }

    /// Keeps what threads and child processes write, until a reply is the `awaited` one or the
    /// interpreter exits. Safe to cancel.
    pub async fn idle(&mut self, mut awaited: impl FnMut(&[Vec<u8>]) -> bool) -> Result<Option<Exit>> {
        loop {
            match self.next().await? {
                Heard::Text(stream, text) => {
                    self.incoming[usize::from(stream != Stream::Stdout)].backlog.push(text.as_bytes())
                }
                Heard::Reply(fields) if awaited(&fields) => return Ok(None),
                Heard::Reply(_) => {}
                Heard::Exited(exit) => return Ok(Some(exit)),
            }
        }
    }

    /// Drops what was heard of an interpreter that is gone.
    pub fn forget(&mut self) {
        self.heard.clear();
    }

    /// Makes what [`Self::idle`] has kept the next thing to be heard.
    pub fn replay(&mut self) {
        for (stream, incoming) in [Stream::Stdout, Stream::Stderr].into_iter().zip(&mut self.incoming) {
            let log = std::mem::take(&mut incoming.backlog);
            if log.end() > 0 {
                let text = log.clip(BACKLOG_CHARACTERS, |_| " between cells".into()).text;
                self.heard.push_front(Heard::Text(stream, text));
            }
        }
    }
}

pub(super) fn ending_words(exit: Exit) -> String {
    let name = |signal| match i32::from(signal) {
        libc::SIGSEGV => " (segmentation fault)",
        libc::SIGABRT => " (abort)",
        libc::SIGBUS => " (bus error)",
        libc::SIGKILL => " (kill)",
        _ => "",
    };
    match exit {
        Exit::Code(code) => format!("the interpreter exited with code {code}"),
        Exit::Signal(signal) => format!("the interpreter was ended by signal {signal}{}", name(signal)),
    }
}
