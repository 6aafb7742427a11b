//! The tools that an agent gets. They take and return JSON, and know no protocol.

mod files;
mod info;
mod record;
mod schema;
mod terminal;

use std::sync::Arc;
use std::time::Duration;

use clap::ValueEnum;
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::audit::Audit;
use crate::backend::BoxFuture;
use crate::error::{Error, ErrorCode, Result, printable, suggestion};
use crate::policy::Policy;
use crate::sandbox::Sandbox;
use schema::Object;

/// Tools that are offered or withheld together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum ToolGroup {
    /// Run commands and manage processes
    Terminal,
    /// Read, write and list files
    Files,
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
    pub name: &'static str,
    /// What it does under this policy, written for a model.
    pub description: String,
    /// The JSON Schema of its arguments.
    pub input_schema: Object,
    /// The JSON Schema of [`ToolOutput::structured`].
    pub output_schema: Object,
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
    pub media_type: &'static str,
    /// The file's contents.
    pub bytes: Vec<u8>,
}

/// Tells a waiting client what a call is doing.
pub(crate) type Progress = Arc<dyn Fn(String) + Send + Sync>;

/// What a tool works with.
struct Call {
    sandbox: Sandbox,
    yield_after: Option<Duration>,
    progress: Option<Progress>,
}

/// A tool's typed result.
trait Reply: Serialize + JsonSchema {
    fn text(&self) -> String;

    fn take_images(&mut self) -> Vec<Image> {
        Vec::new()
    }

    /// Warnings about this call in particular.
    fn warnings(&self) -> &[String] {
        &[]
    }
}

type Handler = Box<dyn Fn(Call, Object) -> BoxFuture<'static, Result<ToolOutput>> + Send + Sync>;

#[derive(Default)]
struct Registry {
    tools: Vec<Tool>,
    handlers: Vec<Handler>,
}

impl Registry {
    fn add<A, R, F>(
        &mut self,
        name: &'static str,
        side_effect: SideEffect,
        description: impl Into<String>,
        run: fn(Call, A) -> F,
    ) where
        A: DeserializeOwned + JsonSchema + Send + 'static,
        R: Reply + Send + 'static,
        F: Future<Output = Result<R>> + Send + 'static,
    {
        let (mut input_schema, mut output_schema) = (schema::for_arguments::<A>(), schema::for_result::<R>());
        input_schema.insert("additionalProperties".into(), false.into());
        schema::add_property(
            &mut output_schema,
            "warnings",
            json!({"type": "array", "items": {"type": "string"}}),
        );
        self.tools.push(Tool {
            name,
            description: description.into(),
            input_schema,
            output_schema,
            side_effect,
        });
        self.handlers.push(Box::new(move |call, arguments| {
            Box::pin(async move {
                let sandbox = call.sandbox.clone();
                let reply = run(call, schema::parse(arguments)?).await?;
                render(reply, sandbox.take_warnings().await)
            })
        }));
    }
}

fn render(mut reply: impl Reply, mut warnings: Vec<String>) -> Result<ToolOutput> {
    let mut structured = serde_json::to_value(&reply).map_err(|error| ErrorCode::Internal.because(error))?;
    let mut text = reply.text();
    warnings.extend(reply.warnings().iter().map(|warning| printable(warning)));
    for warning in &warnings {
        text = append_line(text, &format!("warning: {warning}"));
    }
    if !warnings.is_empty() {
        structured["warnings"] = warnings.into();
    }
    Ok(ToolOutput { structured, text, images: reply.take_images() })
}

fn append_line(mut text: String, line: &str) -> String {
    if !text.is_empty() && !text.ends_with('\n') {
        text.push('\n');
    }
    text + line
}

/// Checks an argument that is a number of seconds.
fn seconds(name: &str, value: f64, allowed: std::ops::RangeInclusive<f64>) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(value).ok().filter(|_| allowed.contains(&value));
    duration.ok_or_else(|| {
        Error::invalid(format!("`{name}` must be from {} to {}, not {value}", allowed.start(), allowed.end()))
    })
}

/// Paths are shown as text even if they are not UTF-8, since JSON has nothing else.
fn shown(path: &std::path::Path) -> String {
    path.to_string_lossy().into_owned()
}

/// A set of tools, and the sandbox that they work in.
pub struct ToolSet {
    registry: Registry,
    policy: Policy,
    audit: Audit,
    yield_after: Option<Duration>,
    sandbox: tokio::sync::OnceCell<Sandbox>,
}

impl ToolSet {
    pub(crate) fn with(policy: Policy, groups: &[ToolGroup], yield_after: Option<Duration>) -> Result<Self> {
        let mut registry = Registry::default();
        for group in ToolGroup::value_variants().iter().filter(|group| groups.contains(group)) {
            match group {
                ToolGroup::Terminal => terminal::register(&mut registry, &policy, yield_after),
                ToolGroup::Files => files::register(&mut registry),
            }
        }
        Ok(Self { registry, audit: Audit::open(&policy)?, policy, yield_after, sandbox: Default::default() })
    }

    /// The tools, to be described to a model.
    pub fn tools(&self) -> &[Tool] {
        &self.registry.tools
    }

    pub(crate) fn policy(&self) -> &Policy {
        &self.policy
    }

    /// What a model should know of the sandbox, for its system prompt.
    pub fn instructions(&self) -> String {
        info::instructions(&self.policy)
    }

    /// The sandbox that the tools work in. The first call starts it, and checks it with canaries.
    pub async fn sandbox(&self) -> Result<Sandbox> {
        let launch = || async {
            let sandbox = Sandbox::launch(&self.policy).await?;
            sandbox.self_check().await.map(|()| sandbox)
        };
        self.sandbox.get_or_try_init(launch).await.cloned()
    }

    /// Calls a tool. Calls may overlap, and dropping one kills what it started.
    pub async fn call(&self, name: &str, arguments: Value) -> Result<ToolOutput> {
        self.call_with(name, arguments, None).await
    }

    pub(crate) async fn call_with(
        &self,
        name: &str,
        arguments: Value,
        progress: Option<Progress>,
    ) -> Result<ToolOutput> {
        record::tool_call(&self.audit, name, &arguments)?;
        let Some(index) = self.tools().iter().position(|tool| tool.name == name) else {
            let name = format!("{name:.64}");
            let nearest = suggestion(&name, self.tools().iter().map(|tool| tool.name));
            return Err(ErrorCode::UnknownTool.because(format!("unknown tool `{name}`{nearest}")));
        };
        let arguments = match arguments {
            Value::Object(arguments) => arguments,
            Value::Null => Object::new(),
            _ => return Err(Error::invalid("the arguments must be a JSON object")),
        };
        schema::refuse_unknown(name, &self.tools()[index].input_schema, &arguments)?;
        let call = Call { sandbox: self.sandbox().await?, yield_after: self.yield_after, progress };
        self.registry.handlers[index](call, arguments).await
    }

    /// Ends the sandbox, and returns the warnings that no call has reported.
    pub async fn close(&self) -> Vec<String> {
        let Some(sandbox) = self.sandbox.get() else { return Vec::new() };
        sandbox.close().await;
        sandbox.take_warnings().await
    }
}
