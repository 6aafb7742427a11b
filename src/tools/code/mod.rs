//! The `code` tool: cells that keep their variables.

mod description;
mod runs;
mod transcript;

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::running::{DEFAULT_TIMEOUT, time_limit};
use super::{Call, Context, Registry, Reply, SideEffect};
use crate::error::{Error, Result};
use crate::policy::Policy;
use crate::session::Session;
use crate::session::interpreter::{Cell, Language, Source};
pub(super) use description::environment;
pub(super) use runs::Runs;
use runs::{Run, Work};
use transcript::Ran;

pub(super) const NAME: &str = "run_code";

pub(super) fn register(registry: &mut Registry, policy: &Policy, yields: bool, is_stateless: bool) {
    let description = description::of_tool(policy, yields, is_stateless);
    if is_stateless {
        registry.add_general(NAME, SideEffect::Execute, description, run_stateless);
        let properties = registry.tools.last_mut().and_then(|tool| tool.input_schema.get_mut("properties"));
        if let Some(properties) = properties.and_then(|it| it.as_object_mut()) {
            properties.shift_remove("restart");
            properties["context"]["description"] =
                "Only to wait: the one that a running cell's reply gave.".into();
        }
    } else {
        registry.add(NAME, SideEffect::Execute, description, run_code);
    }
}

#[derive(Deserialize, JsonSchema)]
struct RunCode {
    code: Option<String>,
    /// python (the default), javascript, typescript, bash, or the name of a Jupyter kernel in the sandbox.
    language: Option<String>,
    /// In place of code, a script to run; in a throw-away context unless one is named.
    path: Option<String>,
    /// Each name has its own variables; by default, each language has one.
    context: Option<String>,
    /// Use a throw-away context.
    fresh: Option<bool>,
    /// As in sys.argv[1:]
    args: Option<Vec<String>>,
    /// Text files to write first, by path.
    files: Option<BTreeMap<String, String>>,
    /// Python packages to install first, such as "rich==13.7.1".
    packages: Option<Vec<String>>,
    /// Interrupt it after this long, keeping the variables: 120 by default, at most 3600.
    timeout_seconds: Option<f64>,
    /// Interrupt the context's running cell first.
    interrupt: Option<bool>,
    /// Restart the context first, which clears its variables.
    restart: Option<bool>,
}

impl RunCode {
    fn language(&self) -> Result<Option<Language>> {
        self.language.as_deref().map(Language::named).transpose()
    }

    /// Nothing, if the call is only to wait.
    fn work(&mut self) -> Result<Option<Work>> {
        let timeout = time_limit(self.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT))?;
        if self.fresh == Some(true) && self.context.is_some() {
            return Err(Error::invalid(
                "`fresh` asks for a throw-away context; give it or `context`, not both",
            ));
        }
        let [args, packages] = [&mut self.args, &mut self.packages].map(|it| it.take().unwrap_or_default());
        let files = self.files.take().unwrap_or_default();
        let source = match (self.code.take(), self.path.take()) {
            (Some(_), Some(_)) => return Err(Error::invalid("give `code` or `path`, not both")),
            (Some(code), None) => Source::Code(code),
            (None, Some(path)) => Source::Path(path.into()),
            (None, None) if !args.is_empty() => return Err(Error::invalid("`args` needs `code` or `path`")),
            (None, None) if files.is_empty() && packages.is_empty() && self.restart != Some(true) => {
                return Ok(None);
            }
            (None, None) => Source::Code(String::new()),
        };
        Ok(Some(Work { cell: Cell { args, timeout: Some(timeout), ..Cell::new(source) }, files, packages }))
    }
}

async fn run_code(Call { session, context: call }: Call, mut args: RunCode) -> Result<Reply<Ran>> {
    let Some(work) = args.work()? else { return rejoin(&call, Some(&session), &args).await };
    session.policy().check_packages(&work.packages)?;
    let is_script = matches!(work.cell.source, Source::Path(_)) && args.context.is_none();
    let displaces = args.restart == Some(true) || args.interrupt == Some(true);
    if args.fresh == Some(true) || is_script {
        if displaces {
            return Err(Error::invalid("`restart` and `interrupt` are for a context that lasts; name one"));
        }
        let context = session.contexts().throw_away(args.language()?.unwrap_or_default());
        return attend(&call, call.runs.start(&session, context, work, None)?).await;
    }
    let context = session.contexts().named(args.context.as_deref(), args.language()?.as_ref())?;
    call.runs.make_way(&session, &context.id, displaces)?;
    if args.restart == Some(true) {
        context.restart();
    }
    attend(&call, call.runs.start(&session, context, work, None)?).await
}

async fn run_stateless(mut call: Context, mut args: RunCode) -> Result<Reply<Ran>> {
    let Some(work) = args.work()? else { return rejoin(&call, None, &args).await };
    if args.context.is_some() || args.restart == Some(true) || args.interrupt == Some(true) {
        return Err(Error::invalid("this server is --stateless, so there is no context to name or restart")
            .advise("give each call all the code that it needs"));
    }
    call.fleet.policy().check_packages(&work.packages)?;
    let language = args.language()?.unwrap_or_default();
    call.await_image().await?;
    let slot = call.runs.reserve()?;
    let session = call.fleet.throwaway().await?;
    let context = session.contexts().throw_away(language);
    attend(&call, call.runs.start(&session, context, work, Some(slot))?).await
}

/// Waits for a run that this call has started, and interrupts it if the call is dropped first.
async fn attend(call: &Context, run: Arc<Run>) -> Result<Reply<Ran>> {
    struct InterruptOnDrop<'a>(&'a Runs, &'a Arc<Run>);
    impl Drop for InterruptOnDrop<'_> {
        fn drop(&mut self) {
            self.0.abandon(self.1);
        }
    }
    let guard = InterruptOnDrop(&call.runs, &run);
    let reply = follow(call, &run).await;
    std::mem::forget(guard);
    reply
}

async fn rejoin(call: &Context, session: Option<&Session>, args: &RunCode) -> Result<Reply<Ran>> {
    let run = call.runs.find(session, args.context.as_deref(), args.language()?)?;
    if args.interrupt == Some(true) {
        run.interrupt();
    }
    follow(call, &run).await
}

async fn follow(call: &Context, run: &Arc<Run>) -> Result<Reply<Ran>> {
    call.wait(call.yield_after, || run.status(), run.finished()).await;
    call.runs.report(run)
}
