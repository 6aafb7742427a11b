//! The tools that an agent gets. They take and return JSON, and know no protocol.

mod call;
mod checkpoints;
mod code;
mod files;
mod info;
mod picture;
#[cfg(feature = "mcp")]
mod prompts;
mod record;
mod registry;
mod reply;
#[cfg(feature = "mcp")]
mod resources;
mod running;
mod sandboxes;
mod schema;
mod terminal;

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};

use crate::audit::{Audit, Warning};
use crate::backend::{self, Capabilities};
use crate::choice::{Choice, choices};
use crate::error::{Error, ErrorCode, Result, suggestion};
use crate::policy::{Config, Policy, PolicyBuilder};
use crate::progress::Progress;
use crate::session::Session;
use crate::session::fleet::Fleet;
use call::{Call, Context};
use registry::Registry;
use reply::{Reply, append_line, is_zero, shown};
use schema::{NoArguments, Object, seconds};

/// The resource that lists the installed packages.
const PACKAGES_URI: &str = "tideyard://packages";

choices! {
    /// Tools that are offered or withheld together.
    pub enum ToolGroup {
        /// Run commands and manage processes
        Terminal => "terminal",
        /// Read, write and list files
        Files => "files",
        /// Run Python and other languages, which keep their variables
        Code => "code",
        /// Launch more sandboxes, and move files to and from them
        Sandboxes => "sandboxes",
        /// Save files and Python variables, see what has changed, and go back
        Checkpoints => "checkpoints",
    }
}

/// What calling a tool can do, so that a framework can decide which calls need approval.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SideEffect {
    /// Changes nothing.
    ReadOnly,
    /// Adds something, and destroys nothing.
    Additive,
    /// May change or remove files or processes.
    Destructive,
    /// Runs code of the caller's choosing, which can do whatever the policy allows.
    Execute,
}

/// A tool as a model is told of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tool {
    /// The name to call it by.
    pub name: String,
    /// What it does under this policy, written for a model.
    pub description: String,
    /// The JSON Schema of its arguments.
    pub input_schema: Map<String, Value>,
    /// The JSON Schema of [`ToolOutput::structured`].
    pub output_schema: Map<String, Value>,
    /// What it can do.
    pub side_effect: SideEffect,
}

/// The result of a tool call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ToolOutput {
    /// The result as JSON.
    pub structured: Value,
    /// The same, in a form that is easy for a model to read.
    pub text: String,
    /// Pictures that belong to it.
    pub images: Vec<Image>,
}

/// A picture in a tool's result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Image {
    /// Such as `image/png`.
    pub media_type: String,
    /// The file's contents.
    pub bytes: Vec<u8>,
}

/// Builds a [`ToolSet`].
#[must_use]
pub struct ToolSetBuilder {
    config: Config,
    groups: Vec<ToolGroup>,
    yield_after: Option<Duration>,
    is_stateless: bool,
}

impl ToolSetBuilder {
    /// Offers only these groups, in place of all.
    pub fn groups(self, groups: impl IntoIterator<Item = ToolGroup>) -> Self {
        Self { groups: groups.into_iter().collect(), ..self }
    }

    /// Makes `run_command` and `run_code` answer after this long, and leave their work running. By
    /// default, and with zero, they wait to the end.
    pub fn yield_after(self, time: Duration) -> Self {
        Self { yield_after: Some(time).filter(|time| !time.is_zero()), ..self }
    }

    /// Whether each call of `run_code` gets a new sandbox, which is removed afterwards.
    pub fn stateless(self, is_stateless: bool) -> Self {
        Self { is_stateless, ..self }
    }

    /// Refuses settings that contradict each other, or that the back end cannot honour.
    pub(crate) fn check(&self) -> Result<Capabilities> {
        if self.is_stateless && !self.groups.contains(&ToolGroup::Code) {
            return Err(Error::invalid(
                "--stateless is about run_code, which --tools leaves out; add `code` to it",
            ));
        }
        let takes_warm = self.is_stateless && self.config.policy.workspace.is_none();
        if self.config.fleet.warm > 0 && !takes_warm && !self.groups.contains(&ToolGroup::Sandboxes) {
            return Err(Error::invalid(
                "--warm is about launch_sandbox, which --tools leaves out; add `sandboxes` to it",
            ));
        }
        backend::capabilities(&self.config)
    }

    /// Starts no sandbox yet, but fails if the back end cannot honour the policy.
    pub fn build(self) -> Result<ToolSet> {
        let (can, policy) = (self.check()?, &self.config.policy);
        let has_contexts = self.groups.contains(&ToolGroup::Code) && !self.is_stateless;
        let mut registry = Registry::new(self.groups.contains(&ToolGroup::Sandboxes));
        for group in ToolGroup::ALL.iter().filter(|group| self.groups.contains(group)) {
            match group {
                ToolGroup::Terminal => terminal::register(&mut registry, policy, &can, self.yield_after),
                ToolGroup::Files => files::register(&mut registry),
                ToolGroup::Code => {
                    code::register(&mut registry, policy, self.yield_after.is_some(), self.is_stateless)
                }
                ToolGroup::Checkpoints => checkpoints::register(&mut registry),
                ToolGroup::Sandboxes => sandboxes::register(&mut registry, &self.config, &can),
            }
        }
        let audit = Audit::open(policy)?;
        let context = Context {
            yield_after: self.yield_after,
            runs: Arc::new(code::Runs::new(self.config.fleet.max_sandboxes)),
            fleet: Arc::new(Fleet::new(self.config, Default::default()).with_contexts(has_contexts)),
            progress: None,
        };
        Ok(ToolSet { registry, can, audit, groups: self.groups, context })
    }
}

/// The tools of `tideyard mcp`, for an agent framework to call with JSON.
///
/// The sandbox starts on first use, and is reused. Calls may overlap. Dropping the set ends its sandboxes.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> tideyard::Result<()> {
/// let tools = tideyard::ToolSet::builder(tideyard::Policy::builder().build()?).build()?;
/// assert!(tools.tools().iter().any(|tool| tool.name == "run_command"));
///
/// let output = tools.call("run_command", serde_json::json!({"command": "echo $((6 * 7))"})).await?;
/// assert_eq!(output.structured["output"], "42\n");
/// assert_eq!(tools.sandbox().await?.isolation(), tideyard::Isolation::Process);
/// # Ok(()) }
/// ```
pub struct ToolSet {
    registry: Registry,
    can: Capabilities,
    audit: Audit,
    groups: Vec<ToolGroup>,
    context: Context,
}

impl ToolSet {
    /// Starts from all tools, under this policy.
    pub fn builder(policy: Config) -> ToolSetBuilder {
        ToolSetBuilder {
            config: policy,
            groups: ToolGroup::ALL.into(),
            yield_after: None,
            is_stateless: false,
        }
    }

    /// All tools, under the policy that the `TIDEYARD_*` variables give; see [`PolicyBuilder::from_env`].
    pub fn from_env() -> Result<Self> {
        Self::builder(PolicyBuilder::from_env().build()?).build()
    }

    /// The tools, to be described to a model.
    pub fn tools(&self) -> &[Tool] {
        &self.registry.tools
    }

    /// The same, with the Python version and the main packages in `run_code`'s description. To read
    /// those it starts the sandbox, but it does not wait for a long install.
    pub async fn describe(&self) -> Vec<Tool> {
        let mut tools = self.tools().to_vec();
        if let Some(tool) = tools.iter_mut().find(|tool| tool.name == code::NAME) {
            tool.description += &code::environment(self.start().await).await;
        }
        tools
    }

    /// Whether a description depends on an install.
    #[cfg(feature = "mcp")]
    pub(crate) fn awaits_packages(&self) -> bool {
        self.groups.contains(&ToolGroup::Code) && !self.policy().packages.is_empty()
    }

    /// Waits for the install, and returns whether there was one.
    #[cfg(feature = "mcp")]
    pub(crate) async fn description_changed(&self) -> bool {
        let Ok(session) = self.sandbox().await else { return false };
        tokio::select! {
            biased;
            () = session.python().progress.under_way() => {}
            _ = session.python().installed(false) => return false,
        }
        let _ = session.python().installed(false).await;
        true
    }

    /// The policy that is the ceiling for every call.
    pub(crate) fn policy(&self) -> &Policy {
        self.context.fleet.policy()
    }

    #[cfg(feature = "http")]
    pub(crate) fn max_sandboxes(&self) -> u32 {
        self.context.fleet.config().fleet.max_sandboxes
    }

    /// What a model should know of the sandbox, for its system prompt.
    pub fn instructions(&self) -> String {
        info::instructions(self.policy(), &self.can)
    }

    /// The default sandbox. The first use starts it, and checks it with canaries.
    pub async fn sandbox(&self) -> Result<Session> {
        self.context.fleet.default_session().await
    }

    /// Starts the default sandbox and its installs, unless its image takes long to get.
    pub(crate) async fn start(&self) -> Result<Option<Session>> {
        let session = self.context.fleet.start_unless_slow().await?;
        session.iter().try_for_each(|it| it.python().begin_installs()).map(|()| session)
    }

    /// Calls a tool. Dropping the call kills what it started.
    ///
    /// An error is meant for the model too: show it the [code](Error::code) and the message.
    pub async fn call(&self, name: &str, arguments: Value) -> Result<ToolOutput> {
        self.call_with(name, arguments, None).await
    }

    pub(crate) async fn call_with(
        &self,
        name: &str,
        arguments: Value,
        progress: Option<Progress>,
    ) -> Result<ToolOutput> {
        record::tool_call(&self.audit, &self.context.fleet, name, &arguments)?;
        let Some(index) = self.tools().iter().position(|tool| tool.name == name) else {
            let name = format!("{name:.64}");
            let nearest = suggestion(&name, self.tools().iter().map(|tool| tool.name.as_str()));
            return Err(ErrorCode::UnknownTool.because(format!("unknown tool `{name}`{nearest}")));
        };
        let arguments = match arguments {
            Value::Object(arguments) => arguments,
            Value::Null => Object::new(),
            _ => return Err(Error::invalid("the arguments must be a JSON object")),
        };
        self.registry.call(index, Context { progress, ..self.context.clone() }, arguments).await
    }

    /// Ends every sandbox, and returns the warnings that no call has reported.
    #[must_use = "a warning may tell of lost changes"]
    pub async fn close(&self) -> Vec<Warning> {
        self.context.runs.close().await;
        self.context.fleet.close().await
    }
}
