//! Python that keeps its variables between calls, as a notebook does.
//!
//! A context is one interpreter in a sandbox, which runs `python/`. It starts with its first cell, and
//! again with the first one after it has ended. Cells take turns.

mod cell;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod kernel;
mod memory;
mod parking;
mod protocol;
mod worker;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde_json::json;
use tokio::sync::{mpsc, oneshot, watch};

use super::python::PythonEnvironment;
use crate::error::{Error, ErrorCode, Result};
use crate::sync::lock;
pub(crate) use cell::{Cell, Ending, Event, Exception, Execution, Rich, Source};
use worker::{Audience, Order, Reset, Worker};

/// The name of the context that a caller gets who names none.
pub(crate) const DEFAULT_CONTEXT: &str = "default";
const MAX_CONTEXTS: usize = 128;
const MAX_NAME_CHARACTERS: usize = 128;
/// Events that may wait for their reader.
const QUEUE: usize = 2;

/// A sandbox's contexts, oldest first.
pub(crate) struct Contexts {
    python: Arc<PythonEnvironment>,
    all: Mutex<Vec<Context>>,
}

/// A handle. It does not keep its sandbox alive.
#[derive(Clone)]
pub(crate) struct Context {
    pub id: String,
    orders: mpsc::UnboundedSender<Order>,
    resets: watch::Sender<Reset>,
    /// A cell is running.
    is_busy: watch::Receiver<bool>,
}

impl Context {
    fn new(id: String, cwd: PathBuf, is_disposable: bool) -> Self {
        let ((orders, received), resets) = (mpsc::unbounded_channel(), watch::Sender::new(Reset::Restart));
        let (busy, is_busy) = watch::channel(false);
        tokio::spawn(Worker::new(cwd, is_disposable, resets.subscribe(), busy).serve(received));
        Self { id, orders, resets, is_busy }
    }

    /// Kills its interpreter, even in the middle of a cell. The next cell gets a new one.
    pub fn restart(&self) {
        self.resets.send_if_modified(|reset| *reset == Reset::Restart);
    }
}

impl Contexts {
    pub(super) fn new(python: Arc<PythonEnvironment>) -> Self {
        Self { python, all: Mutex::default() }
    }

    pub fn all(&self) -> Vec<Context> {
        lock(&self.all).clone()
    }

    /// The context of this name, which is made in the workspace if there is none.
    pub fn named(&self, name: &str) -> Result<Context> {
        if name.is_empty() || name.chars().count() > MAX_NAME_CHARACTERS {
            return Err(Error::invalid(format!(
                "a context's name has 1 to {MAX_NAME_CHARACTERS} characters"
            )));
        }
        self.get_or_make(name, self.python.sandbox.workspace())
    }

    fn get_or_make(&self, id: &str, cwd: &Path) -> Result<Context> {
        let mut contexts = lock(&self.all);
        if let Some(context) = contexts.iter().find(|it| it.id == id) {
            return Ok(context.clone());
        }
        if contexts.len() >= MAX_CONTEXTS {
            return Err(ErrorCode::LimitReached
                .because(format!("a sandbox has at most {MAX_CONTEXTS} Python contexts"))
                .advise("use one of those that it has"));
        }
        Ok(contexts.push_mut(Context::new(id.into(), self.python.sandbox.plan().resolve(cwd), false)).clone())
    }

    /// Makes a context with a random id, and starts its interpreter.
    pub async fn create(&self, cwd: &Path) -> Result<Context> {
        let context = self.get_or_make(&crate::host::random_hex(16)?, cwd)?;
        let (reply, replied) = oneshot::channel();
        let _ = context.orders.send(Order::Start(self.python.clone(), reply));
        let started = replied.await.unwrap_or(Ok(()));
        started.inspect_err(|_| _ = self.remove(&context.id)).map(|()| context)
    }

    /// Kills its interpreter, even in the middle of a cell. Returns whether there was such a context.
    pub fn remove(&self, id: &str) -> bool {
        let removed = lock(&self.all).extract_if(.., |it| it.id == id).next();
        removed.inspect(|context| _ = context.resets.send_replace(Reset::Remove)).is_some()
    }

    /// Runs a cell once those before it are over. Without a context it gets an interpreter of its own,
    /// which then exits as it would after a script.
    pub fn execute(&self, context: Option<&Context>, cell: Cell) -> Result<Execution> {
        cell.check()?;
        self.python.sandbox.diagnostics().hide_variables(&cell.env);
        match &cell.source {
            Source::Code(code) => self.python.sandbox.journal_code(code, &cell.env),
            Source::Path(path) => self.python.sandbox.journal_code(&path.to_string_lossy(), &cell.env),
        }
        self.python.sandbox.audit().record("cell", || {
            let (kind, source) = match &cell.source {
                Source::Code(code) => ("code", code.into()),
                Source::Path(path) => ("path", path.to_string_lossy()),
            };
            let names: Vec<_> = cell.env.iter().map(|(name, _)| name.to_string_lossy()).collect();
            json!({"context": context.map(|it| &it.id), kind: source, "args": cell.args, "env": names})
        })?;
        let context = context
            .cloned()
            .unwrap_or_else(|| Context::new(String::new(), self.python.sandbox.workspace().into(), true));
        let ((events, received), interrupts) = (mpsc::channel(QUEUE), watch::Sender::new(false));
        let audience = Audience { events, interrupted: interrupts.subscribe() };
        // If the context was removed, the execution says so.
        let _ = context.orders.send(Order::Run(self.python.clone(), cell, audience));
        Ok(Execution { events: received, interrupted: interrupts })
    }
}
