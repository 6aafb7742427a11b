//! A cell, and the events of its run.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::{mpsc, watch};

use super::{Language, bash, protocol};
use crate::error::{Error, ErrorCode, Result};
use crate::sandbox::{Killed, Stream};

pub(crate) enum Source {
    Code(String),
    /// A script, which runs as the main program.
    Path(PathBuf),
}

pub(crate) struct Cell {
    pub source: Source,
    /// The program's arguments.
    pub args: Vec<String>,
    /// Variables for this cell alone.
    pub env: Vec<(OsString, OsString)>,
    /// Files that were just written. A module among them must be imported anew.
    pub rewritten: Vec<PathBuf>,
    /// Counts from when the cell starts to run.
    pub timeout: Option<Duration>,
    /// Asks for HTML, JSON and the rest, and not only for text and pictures.
    pub all_forms: bool,
}

impl Cell {
    pub fn new(source: Source) -> Self {
        Self {
            source,
            args: Vec::new(),
            env: Vec::new(),
            rewritten: Vec::new(),
            timeout: None,
            all_forms: false,
        }
    }

    pub(super) fn check(&self, language: &Language) -> Result<()> {
        if self.args.iter().any(|it| it.contains('\0')) {
            return Err(Error::invalid("`args` cannot hold NUL"));
        }
        self.env.iter().try_for_each(|(name, value)| crate::policy::check_variable(name, value))?;
        match language {
            Language::Bash => bash::check(self),
            Language::Jupyter(_) if !self.args.is_empty() => {
                Err(Error::invalid("a Jupyter kernel takes no `args`").advise("put the values in the code"))
            }
            _ => Ok(()),
        }
    }

    /// With `is_last`, the interpreter exits afterwards, as it does after a script.
    pub(super) fn request(
        mut self,
        language: &Language,
        count: u64,
        is_last: bool,
        packages: Option<&Path>,
    ) -> Vec<u8> {
        match language {
            Language::Bash => return bash::request(&self),
            Language::Python => self.rewritten.retain(|it| it.extension().is_some_and(|it| it == "py")),
            _ => {}
        }
        let path = |path: &Path| path.as_os_str().as_encoded_bytes().to_vec();
        let mut pairs = vec![("count", count.to_string().into())];
        pairs.push(match self.source {
            Source::Code(code) => ("code", code.into()),
            Source::Path(script) => ("path", path(&script)),
        });
        pairs.extend(self.args.into_iter().map(|it| ("argument", it.into())));
        let variable = |(name, value): (OsString, OsString)| [name.into_vec(), value.into_vec()].join(&b'=');
        pairs.extend(self.env.into_iter().map(|it| ("env", variable(it))));
        pairs.extend(self.rewritten.iter().map(|it| ("rewritten", path(it))));
        pairs.extend(packages.map(|it| ("packages", path(it))));
        let switches = [("all_forms", self.all_forms), ("last", is_last)];
        pairs.extend(switches.into_iter().filter(|(_, on)| *on).map(|(name, _)| (name, Vec::new())));
        protocol::request(&pairs)
    }
}

pub(crate) enum Event {
    /// The cell has its turn. `count` is 1 for an interpreter's first cell.
    Started {
        count: u64,
    },
    Output(Stream, String),
    Rich(Rich),
    Error(Exception),
    Ended(Ending),
}

/// A value that the cell displayed, or that of its last expression.
pub(crate) struct Rich {
    /// It is the last expression's.
    pub is_main: bool,
    /// By MIME type. Pictures and PDF are the file's bytes, and all else is UTF-8. `application/json`,
    /// `e2b/data` (a DataFrame's columns) and `e2b/chart` are JSON, unless a cell forged them.
    pub forms: BTreeMap<String, Vec<u8>>,
}

#[derive(Clone, Debug, serde::Serialize, schemars::JsonSchema)]
pub(crate) struct Exception {
    pub name: String,
    pub value: String,
    pub traceback: String,
}

impl Exception {
    /// One that did not come from a cell.
    pub fn plain(name: &str, value: String) -> Self {
        Self { traceback: format!("{name}: {value}\n"), name: name.into(), value }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ending {
    /// Why it was interrupted or killed.
    pub killed: Option<Killed>,
    /// The context's variables are gone, since its interpreter ended during this cell or before it.
    pub state_lost: bool,
    pub elapsed: Duration,
}

impl Event {
    pub(super) fn from_reply(fields: Vec<Vec<u8>>) -> Option<Self> {
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        let mut fields = fields.into_iter();
        match &fields.next()?[..] {
            kind @ (b"result" | b"display") => {
                let forms = std::iter::from_fn(|| Some((text(fields.next()?), fields.next()?))).collect();
                Some(Self::Rich(Rich { is_main: kind == b"result", forms }))
            }
            b"error" => {
                let mut next = || fields.next().map(text);
                Some(Self::Error(Exception { name: next()?, value: next()?, traceback: next()? }))
            }
            b"status" => {
                let status = text(fields.next()?).parse::<u8>().ok().filter(|it| *it != 0)?;
                Some(Self::Error(Exception::plain("ExitStatus", status.to_string())))
            }
            _ => None,
        }
    }
}

/// A cell that runs, or waits for its turn. Dropping it interrupts or withdraws the cell.
///
/// A reader that is slow holds the cell up.
pub(crate) struct Execution {
    pub(super) events: mpsc::Receiver<Result<Event>>,
    pub(super) interrupted: watch::Sender<bool>,
}

impl Execution {
    /// [`Event::Ended`] is the last, unless an error is: the interpreter could not start, or the sandbox has
    /// ended. Safe to cancel.
    pub async fn next(&mut self) -> Result<Event> {
        let gone = || Err(ErrorCode::NotRunning.because("the context was removed"));
        self.events.recv().await.unwrap_or_else(gone)
    }

    /// Interrupts the cell, as Ctrl-C would. If that does not end it soon, the interpreter is killed.
    pub fn interrupt(&self) {
        self.interrupted.send_replace(true);
    }
}

impl Drop for Execution {
    fn drop(&mut self) {
        self.interrupt();
    }
}
