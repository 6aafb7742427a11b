//! Code that keeps its variables between calls, as a notebook does.
//!
//! A context is one interpreter in a sandbox, which runs its language's program (`program.rs`). It starts with
//! its first cell, and again with the first one after it has ended. Cells take turns.

mod background;
mod bash;
mod cell;
mod download;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod kernel;
mod language;
mod memory;
mod parking;
mod program;
mod protocol;
mod standby;
mod worker;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;
use tokio::sync::{mpsc, oneshot, watch};

use super::python::PythonEnvironment;
use crate::error::{Error, ErrorCode, Result};
use crate::sync::lock;
pub(crate) use cell::{Cell, Ending, Event, Exception, Execution, Rich, Source};
pub(crate) use language::Language;
use standby::Standby;
use worker::{Audience, Order, Reset, State, Worker};

/// The name of the context that a caller gets who names none, and no other language than Python.
pub(crate) const DEFAULT_CONTEXT: &str = "default";
const MAX_CONTEXTS: usize = 128;
const MAX_NAME_CHARACTERS: usize = 128;
/// Events that may wait for their reader.
const QUEUE: usize = 2;

/// A sandbox's contexts, oldest first.
pub(crate) struct Contexts {
    python: Arc<PythonEnvironment>,
    standby: Arc<Standby>,
    all: Mutex<Vec<Context>>,
}

/// A handle. It does not keep its sandbox alive.
#[derive(Clone)]
pub(crate) struct Context {
    pub id: String,
    pub language: Language,
    /// Where its interpreter starts.
    pub cwd: PathBuf,
    orders: mpsc::UnboundedSender<Order>,
    resets: watch::Sender<Reset>,
    state: watch::Receiver<State>,
    process_tree: watch::Receiver<Option<background::ProcessTree>>,
}

impl Context {
    fn new(id: String, language: Language, cwd: PathBuf, is_disposable: bool, standby: Arc<Standby>) -> Self {
        let ((orders, received), resets) = (mpsc::unbounded_channel(), watch::Sender::new(Reset::Restart));
        let (states, state) = watch::channel(State::New);
        let worker =
            Worker::new(language.clone(), cwd.clone(), is_disposable, standby, resets.subscribe(), states);
        let process_tree = worker.process_tree.subscribe();
        tokio::spawn(worker.serve(received));
        Self { id, language, cwd, orders, resets, state, process_tree }
    }

    /// Its interpreter has run a cell, or is running one.
    pub fn has_variables(&self) -> bool {
        matches!(*self.state.borrow(), State::Idle | State::Busy)
    }

    /// Kills its interpreter, even in the middle of a cell. The next cell gets a new one.
    pub fn restart(&self) {
        self.resets.send_if_modified(|reset| *reset == Reset::Restart);
    }
}

impl Contexts {
    pub(super) fn new(python: Arc<PythonEnvironment>) -> Self {
        Self { python, standby: Arc::default(), all: Mutex::default() }
    }

    /// Begins the imports of `--preload`, for the next Python context.
    pub fn preload(&self) {
        self.standby.begin(&self.python);
    }

    /// Drops those that were made for a kernel that the sandbox lacks.
    fn lock(&self) -> MutexGuard<'_, Vec<Context>> {
        let mut contexts = lock(&self.all);
        contexts.retain(|it| *it.state.borrow() != State::Missing);
        contexts
    }

    pub fn all(&self) -> Vec<Context> {
        self.lock().clone()
    }

    /// The context of this name, or else the language's default one. If there is none, it is made in the workspace,
    /// by default for Python.
    pub fn named(&self, name: Option<&str>, language: Option<&Language>) -> Result<Context> {
        let wanted = language.cloned().unwrap_or_default();
        let name = name.unwrap_or(wanted.default_context());
        if name.is_empty() || name.chars().count() > MAX_NAME_CHARACTERS {
            return Err(Error::invalid(format!(
                "a context's name has 1 to {MAX_NAME_CHARACTERS} characters"
            )));
        }
        let other = |own: &Language| {
            Error::invalid(format!("the context {name:?} is for {own}, not for {wanted}"))
                .advise("name another context, or none")
        };
        if name == DEFAULT_CONTEXT && wanted != Language::Python {
            return Err(other(&Language::Python));
        }
        let context = self.get_or_make(name, &wanted, self.python.sandbox.workspace())?;
        if language.is_some_and(|it| *it != context.language) {
            Err(other(&context.language))
        } else {
            Ok(context)
        }
    }

    fn get_or_make(&self, id: &str, language: &Language, cwd: &Path) -> Result<Context> {
        let mut contexts = self.lock();
        if let Some(context) = contexts.iter().find(|it| it.id == id) {
            return Ok(context.clone());
        }
        if contexts.len() >= MAX_CONTEXTS {
            return Err(ErrorCode::LimitReached
                .because(format!("a sandbox has at most {MAX_CONTEXTS} contexts"))
                .advise("use one of those that it has"));
        }
        let cwd = self.python.sandbox.plan().resolve(cwd);
        Ok(contexts
            .push_mut(Context::new(id.into(), language.clone(), cwd, false, self.standby.clone()))
            .clone())
    }

    /// Makes a context with a random id, and starts its interpreter.
    pub async fn create(&self, language: &Language, cwd: &Path) -> Result<Context> {
        let context = self.get_or_make(&crate::host::random_hex(16)?, language, cwd)?;
        self.start(&context).await.inspect_err(|_| _ = self.remove(&context.id)).map(|()| context)
    }

    /// Starts its interpreter now, and not with its next cell.
    pub async fn start(&self, context: &Context) -> Result<()> {
        if context.has_variables() {
            return Ok(());
        }
        let (reply, replied) = oneshot::channel();
        let _ = context.orders.send(Order::Start(self.python.clone(), reply));
        replied.await.unwrap_or(Ok(()))
    }

    /// One for a single cell, after which its interpreter exits as it would after a script. Its id is empty.
    pub fn throw_away(&self, language: Language) -> Context {
        Context::new(
            String::new(),
            language,
            self.python.sandbox.workspace().into(),
            true,
            self.standby.clone(),
        )
    }

    /// Kills its interpreter, even in the middle of a cell. Returns whether there was such a context.
    pub fn remove(&self, id: &str) -> bool {
        let removed = lock(&self.all).extract_if(.., |it| it.id == id).next();
        removed.inspect(|context| _ = context.resets.send_replace(Reset::Remove)).is_some()
    }

    /// Runs a cell once those before it are over.
    pub fn execute(&self, context: &Context, cell: Cell) -> Result<Execution> {
        cell.check(&context.language)?;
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
            let (id, language) = (Some(&context.id).filter(|it| !it.is_empty()), context.language.name());
            json!({"context": id, "language": language, kind: source, "args": cell.args, "env": names})
        })?;
        let ((events, received), interrupts) = (mpsc::channel(QUEUE), watch::Sender::new(false));
        let audience = Audience { events, interrupted: interrupts.subscribe() };
        // If the context was removed, the execution says so.
        let _ = context.orders.send(Order::Run(self.python.clone(), cell, audience));
        Ok(Execution { events: received, interrupted: interrupts })
    }
}
