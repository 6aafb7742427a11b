//! Turns a typed function into a tool: its schemas, its arguments and its result.

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::schema::{self, Object};
use super::{Call, Context, Reply, SideEffect, Tool, ToolOutput};
use crate::backend::BoxFuture;
use crate::error::{Error, Result};

const SANDBOX_ID: &str = "sandbox_id";

pub(super) trait Arguments: DeserializeOwned + JsonSchema + Send + 'static {}

impl<T: DeserializeOwned + JsonSchema + Send + 'static> Arguments for T {}

/// The type of a tool's structured result.
pub(super) trait Structured: Serialize + JsonSchema + Send + 'static {}

impl<T: Serialize + JsonSchema + Send + 'static> Structured for T {}

/// What a tool's function returns.
pub(super) trait Work<R>: Future<Output = Result<Reply<R>>> + Send + 'static {}

impl<R, F: Future<Output = Result<Reply<R>>> + Send + 'static> Work<R> for F {}

type Handler = Box<dyn Fn(Context, Object) -> BoxFuture<'static, Result<ToolOutput>> + Send + Sync>;

/// A tool's function with its arguments. What is done around it is then compiled once, and not for each tool.
type Ready = Box<dyn FnOnce(Call) -> BoxFuture<'static, Result<Reply<Value>>> + Send>;

pub(super) struct Registry {
    pub tools: Vec<Tool>,
    handlers: Vec<Handler>,
    /// Whether there can be other sandboxes than the default one.
    has_others: bool,
}

impl Registry {
    pub fn new(has_others: bool) -> Self {
        Self { tools: Vec::new(), handlers: Vec::new(), has_others }
    }

    pub async fn call(&self, index: usize, context: Context, arguments: Object) -> Result<ToolOutput> {
        schema::refuse_unknown(&self.tools[index].name, &self.tools[index].input_schema, &arguments)?;
        self.handlers[index](context, arguments).await
    }

    fn describe(
        &mut self,
        name: &'static str,
        side_effect: SideEffect,
        description: String,
        [mut input_schema, mut output_schema]: [Object; 2],
    ) -> &mut Object {
        input_schema.insert("additionalProperties".into(), false.into());
        let warnings = json!({"type": "array", "items": {"type": "string"}});
        schema::add_property(&mut output_schema, "warnings", warnings);
        let tool = Tool { name: name.into(), description, input_schema, output_schema, side_effect };
        &mut self.tools.push_mut(tool).input_schema
    }

    /// A tool that acts in no particular sandbox.
    pub fn add_general<A: Arguments, R: Structured, F: Work<R>>(
        &mut self,
        name: &'static str,
        effect: SideEffect,
        description: impl Into<String>,
        run: fn(Context, A) -> F,
    ) {
        self.describe(name, effect, description.into(), schemas::<A, R>());
        self.handlers.push(Box::new(move |context, arguments| {
            Box::pin(async move {
                Ok(run(context, schema::parse(arguments)?).await?.into_json()?.render(Vec::new()))
            })
        }));
    }

    /// A tool that acts in the default sandbox, unless it is given another's id.
    pub fn add<A: Arguments, R: Structured, F: Work<R>>(
        &mut self,
        name: &'static str,
        effect: SideEffect,
        description: impl Into<String>,
        run: fn(Call, A) -> F,
    ) {
        let id = json!({"type": "string", "description": if self.has_others { "From launch_sandbox; omit it for the default sandbox." } else { "Omit it." }});
        schema::add_property(
            self.describe(name, effect, description.into(), schemas::<A, R>()),
            SANDBOX_ID,
            id,
        );
        self.handlers.push(in_sandbox(run, false));
    }

    /// A tool that must be given a sandbox's id.
    pub fn add_addressed<A: Arguments, R: Structured, F: Work<R>>(
        &mut self,
        name: &'static str,
        effect: SideEffect,
        description: impl Into<String>,
        run: fn(Call, A) -> F,
    ) {
        let input_schema = self.describe(name, effect, description.into(), schemas::<A, R>());
        schema::add_property(input_schema, SANDBOX_ID, json!({"type": "string"}));
        if let Value::Array(required) = input_schema.entry("required").or_insert(json!([])) {
            required.insert(0, SANDBOX_ID.into());
        }
        self.handlers.push(in_sandbox(run, true));
    }
}

fn schemas<A: Arguments, R: Structured>() -> [Object; 2] {
    [schema::for_arguments::<A>(), schema::for_result::<R>()]
}

fn in_sandbox<A: Arguments, R: Structured, F: Work<R>>(run: fn(Call, A) -> F, needs_id: bool) -> Handler {
    Box::new(move |context, mut arguments| {
        let id = take_id(&mut arguments, needs_id);
        let ready = schema::parse::<A>(arguments).map(|arguments| -> Ready {
            Box::new(move |call| Box::pin(async move { run(call, arguments).await?.into_json() }))
        });
        Box::pin(run_in_sandbox(context, id, ready))
    })
}

fn take_id(arguments: &mut Object, needs_id: bool) -> Result<Option<String>> {
    match arguments.remove(SANDBOX_ID).unwrap_or_default() {
        Value::String(id) => Ok(Some(id)),
        Value::Null if needs_id => {
            Err(Error::invalid("missing argument `sandbox_id`; launch_sandbox gives one"))
        }
        Value::Null => Ok(None),
        _ => Err(Error::invalid("`sandbox_id`: expected a string")),
    }
}

async fn run_in_sandbox(
    mut context: Context,
    id: Result<Option<String>>,
    run: Result<Ready>,
) -> Result<ToolOutput> {
    let (id, run) = (id?, run?);
    if id.is_none() {
        context.await_image().await?;
    }
    let session = context.fleet.get(id.as_deref()).await?;
    let reply = run(Call { session: session.clone(), context }).await?;
    session.copy_back().await;
    Ok(reply.render(session.sandbox().take_warning_texts().await))
}
