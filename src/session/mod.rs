//! What lives on a sandbox: its deadline, its jobs, its Python, the copy of its workspace, and undo.
//!
//! Each part is a type of its own that holds the [`Sandbox`]. A [`Session`] puts them together, and a
//! [`fleet::Fleet`] keeps a server's sessions.

mod api;
#[cfg(feature = "images")]
pub(crate) mod build;
pub(crate) mod child;
pub(crate) mod fleet;
pub(crate) mod hints;
pub(crate) mod interpreter;
pub(crate) mod jobs;
pub(crate) mod launch;
mod lifetime;
pub(crate) mod log;
#[cfg(test)]
mod lying_guest;
pub(crate) mod packages;
pub(crate) mod python;
pub(crate) mod registry;
pub(crate) mod undo;
mod workspace_copy;

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::audit::{Audit, Notices};
use crate::error::{ErrorCode, Result};
use crate::plan::Plan;
use crate::policy::Policy;
use crate::sandbox::files::Files;
use crate::sandbox::{Command, Process, Sandbox, StartError};
use interpreter::Contexts;
use jobs::Jobs;
use lifetime::Lifetime;
use python::PythonEnvironment;
use undo::Undo;
use workspace_copy::WorkspaceCopy;

const LAST_COPY_TIMEOUT: Duration = Duration::from_secs(600);

/// A running sandbox. Clones refer to the same one, which ends when the last is dropped.
// The library exports it as `Sandbox`, with the methods in `api.rs`.
#[derive(Clone)]
pub struct Session(Arc<Inner>);

struct Inner {
    sandbox: Sandbox,
    lifetime: Lifetime,
    jobs: Arc<Jobs>,
    python: Arc<PythonEnvironment>,
    contexts: Arc<Contexts>,
    copy: Option<Arc<WorkspaceCopy>>,
    undo: Undo,
}

/// The parts that can be at work before there is a caller. Its lifetime has not begun, and nothing lists it.
struct Unclaimed {
    sandbox: Sandbox,
    python: Arc<PythonEnvironment>,
    contexts: Arc<Contexts>,
}

impl Unclaimed {
    fn new(sandbox: Sandbox) -> Self {
        let python = Arc::new(PythonEnvironment::new(sandbox.clone()));
        Self { contexts: Arc::new(Contexts::new(python.clone())), sandbox, python }
    }
}

impl Session {
    pub(crate) fn new(sandbox: Sandbox) -> Self {
        Self::claim(Unclaimed::new(sandbox))
    }

    fn claim(Unclaimed { sandbox, python, contexts }: Unclaimed) -> Self {
        let copy = WorkspaceCopy::of(&sandbox);
        let this = Self(Arc::new(Inner {
            lifetime: Lifetime::new(sandbox.policy().limits.lifetime),
            undo: Undo::new(sandbox.clone(), copy.clone(), contexts.clone()),
            jobs: Arc::default(),
            sandbox,
            python,
            contexts,
            copy,
        }));
        registry::add(&this);
        let (weak, expiry) = (Arc::downgrade(&this.0), this.lifetime().expiry());
        tokio::spawn(async move {
            if expiry.await
                && let Some(session) = weak.upgrade().map(Self)
            {
                Box::pin(session.end("its lifetime expired")).await;
            }
        });
        this
    }

    pub(crate) fn sandbox(&self) -> &Sandbox {
        &self.0.sandbox
    }

    pub(crate) fn policy(&self) -> &Policy {
        self.sandbox().policy()
    }

    pub(crate) fn plan(&self) -> &Plan {
        self.sandbox().plan()
    }

    pub(crate) fn files(&self) -> Files<'_> {
        self.sandbox().files()
    }

    pub(crate) fn notices(&self) -> &Notices {
        self.sandbox().notices()
    }

    pub(crate) fn audit(&self) -> &Audit {
        self.sandbox().audit()
    }

    pub(crate) fn lifetime(&self) -> &Lifetime {
        &self.0.lifetime
    }

    pub(crate) fn jobs(&self) -> Result<&Arc<Jobs>> {
        self.sandbox().require_running().map(|()| &self.0.jobs)
    }

    pub(crate) fn python(&self) -> &Arc<PythonEnvironment> {
        &self.0.python
    }

    pub(crate) fn contexts(&self) -> &Contexts {
        &self.0.contexts
    }

    pub(crate) fn undo(&self) -> &Undo {
        &self.0.undo
    }

    /// Starts a caller's command: it goes into the audit log, and waits for the sandbox's packages.
    pub(crate) async fn start(&self, command: Command) -> Result<Process, StartError> {
        self.audit().record("command", || command.audit_fields(self.plan()))?;
        self.sandbox().journal_command(&command);
        self.sandbox().spawn(self.python().prepare(command).await?).await
    }

    /// Copies in what the host has changed. Where the workspace is mounted, this only checks that it is still there.
    pub(crate) async fn copy_in(&self) -> Result<()> {
        match &self.0.copy {
            Some(copy) => {
                let began = Instant::now();
                copy.copy_in().await.map(|()| _ = self.sandbox().diagnostics().step("copy in", began))
            }
            None => self.sandbox().require_workspace(),
        }
    }

    /// Where the workspace is a copy, copies back what the sandbox has changed, or warns that it could not.
    pub(crate) async fn copy_back(&self) {
        if let Some(copy) = &self.0.copy {
            copy.copy_back().await;
        }
    }

    /// Fails if the latest copy back did, or if any has left a change behind.
    pub(crate) fn require_no_loss(&self) -> Result<()> {
        self.0.copy.iter().try_for_each(|copy| copy.require_no_loss())
    }

    /// Copies back the last changes, and ends the sandbox. `reason` completes "the sandbox is not running: ...".
    pub(crate) async fn end(&self, reason: &str) {
        if let Some(copy) = &self.0.copy
            && tokio::time::timeout(LAST_COPY_TIMEOUT, copy.copy_back()).await.is_err()
        {
            copy.note_copy_back(Err(ErrorCode::Io.because("the sandbox took too long to send them")));
        }
        self.sandbox().end(reason).await;
        self.0.jobs.clear();
    }

    /// What is lost by it becomes a warning.
    pub(crate) async fn close_or_warn(&self) {
        self.end(Sandbox::CLOSED).await;
    }
}
