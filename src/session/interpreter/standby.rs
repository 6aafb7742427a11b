//! Starts interpreters that have made the imports of `--preload`. `python/preload.py` is the other side.
//!
//! A sandbox's standby is one that starts before a context needs it. It is an ordinary command, so it is confined
//! as any is. A context takes it only if an interpreter that started now would import the same.
//!
//! Standbys are not forks of one common interpreter. A Landlock domain, a seccomp listener and a reaper pass only from
//! parent to child, so a fork that joined a sandbox's namespaces would have none of that sandbox's own.
//!
//! A standby imports nothing from the workspace, except through a `.venv` or `PYTHONPATH`. It is stale once a package
//! was installed, a module's file has changed, another Python was chosen, the workspace has a module of a name that
//! was looked for, or matplotlib's settings or fonts have changed. Other files that a module reads on import are not
//! watched. Interpreters share no memory but the libraries' files, so each one with the templates' modules
//! holds about 70 MB.

use std::ffi::OsString;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinHandle;

use super::kernel::{Kernel, ending_words};
use super::parking::Failure;
use super::{Language, protocol};
use crate::audit::WarningKind;
use crate::error::Result;
use crate::plan::SHARED;
use crate::sandbox::Command;
use crate::session::python::PythonEnvironment;
use crate::sync::lock;

const TIMEOUT: Duration = Duration::from_secs(60);

/// The values of those that lead to a sandbox's Python and its packages.
type Variables = [Option<OsString>; 3];

#[derive(Default)]
pub(super) struct Standby(Mutex<State>);

#[derive(Default)]
struct State {
    early: Option<EarlyStart>,
    /// A context has had an interpreter with the imports.
    has_served: bool,
    /// The imports have killed an interpreter, or never ended, so the later ones do without.
    has_failed: bool,
}

/// Dropping it kills the interpreter.
struct EarlyStart(JoinHandle<Option<(Kernel, Variables)>>);

impl Standby {
    /// Returns at once.
    pub fn begin(&self, python: &Arc<PythonEnvironment>) {
        if !python.sandbox.policy().preload.is_empty() {
            lock(&self.0).early.get_or_insert_with(|| EarlyStart::begin(python.clone()));
        }
    }

    /// The interpreter for a context.
    pub async fn start(
        &self,
        python: &Arc<PythonEnvironment>,
        language: &Language,
        cwd: &Path,
    ) -> Result<Kernel> {
        let (sandbox, policy) = (&python.sandbox, python.sandbox.policy());
        if *language != Language::Python || policy.preload.is_empty() || lock(&self.0).has_failed {
            return Kernel::start(python, language, cwd).await;
        }
        let early = lock(&self.0).early.take_if(|_| cwd == sandbox.workspace());
        let mut kernel = match early {
            Some(early) => early.finish(python).await,
            None => None,
        };
        if kernel.is_none() {
            let mut new = Kernel::start(python, language, cwd).await?;
            match new.preload("now", policy.preload.join(" ")).await {
                Ok(_) => kernel = Some(new),
                Err(cause) => {
                    sandbox.require_running()?;
                    let warning = format!(
                        "the imports of --preload failed, so this sandbox's contexts start without them: {cause}"
                    );
                    sandbox.notices().add(WarningKind::Limit, &warning);
                    lock(&self.0).has_failed = true;
                }
            }
        }
        let Some(kernel) = kernel else { return Kernel::start(python, language, cwd).await };
        // Most sandboxes need one interpreter. One that has needed two is likely to need a third, but a limit
        // on its memory is for the caller to spend.
        let has_served = std::mem::replace(&mut lock(&self.0).has_served, true);
        if has_served && policy.limits.memory.is_none() {
            self.begin(python);
        }
        Ok(kernel)
    }
}

impl EarlyStart {
    /// A failure is not told here. The context's own start meets it again.
    fn begin(python: Arc<PythonEnvironment>) -> Self {
        Self(tokio::spawn(async move {
            python.installed(false).await.ok()?;
            let variables = variables(&python).await?;
            let mut kernel =
                Kernel::start(&python, &Language::Python, python.sandbox.workspace()).await.ok()?;
            let modules = python.sandbox.policy().preload.join(" ");
            drop(python);
            kernel.preload("early", modules).await.ok()?;
            Some((kernel, variables))
        }))
    }

    /// Waits for the imports. `None` if they have failed, or are out of date.
    async fn finish(mut self, python: &Arc<PythonEnvironment>) -> Option<Kernel> {
        let (mut kernel, then) = (&mut self.0).await.ok()??;
        let is_current =
            variables(python).await? == then && kernel.preload("check", String::new()).await.ok()?;
        is_current.then_some(kernel)
    }
}

impl Drop for EarlyStart {
    fn drop(&mut self) {
        self.0.abort();
    }
}

async fn variables(python: &Arc<PythonEnvironment>) -> Option<Variables> {
    let command = python.prepare_with(Command::new("python3"), true).await.ok()?;
    Some(["PATH", "PYTHONPATH", "VIRTUAL_ENV"].map(|name| command.variable(name).cloned()))
}

impl Kernel {
    /// Takes a step of `Kernel.preload` in `kernel.py`, and returns whether the interpreter may serve. What the
    /// modules print comes with its first cell.
    async fn preload(&mut self, step: &str, modules: String) -> Result<bool, Failure> {
        let immutable = format!("{SHARED}/").into();
        let request = protocol::request(&[
            ("preload", step.into()),
            ("modules", modules.into()),
            ("immutable", immutable),
        ]);
        let (handle, mut may_serve) = (self.handle(), false);
        let is_answer = |reply: &[Vec<u8>]| {
            may_serve = reply == [b"preloaded"];
            may_serve || reply == [b"outdated"]
        };
        let answer = async { tokio::join!(handle.write(&request, None), self.idle(is_answer)).1 };
        let outcome = tokio::time::timeout(TIMEOUT, answer).await;
        match outcome {
            Ok(Ok(None)) => Ok(may_serve),
            Ok(Ok(Some(_))) if self.over_memory() => Err("they went over the memory limit (--memory)".into()),
            Ok(Ok(Some(exit))) => Err(ending_words(exit)),
            Ok(Err(error)) => Err(error.to_string()),
            Err(_) => Err(format!("they did not end in {} s", TIMEOUT.as_secs())),
        }
    }
}
