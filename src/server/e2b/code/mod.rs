//! The code interpreter: cells of Python or bash, in contexts that keep their variables.

mod bash;
mod lines;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Extension, Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::instance::Instance;
use super::reply::{BodySender, Refusal, Reply, read_json, streamed_body};
use super::user::{HOME, User};
use crate::error::{ErrorCode, Result};
use crate::host::random_hex;
use crate::sandbox::Stream;
use crate::sandbox::files::streaming::FileApi;
use crate::session::Session;
use crate::session::interpreter::{self, Cell, DEFAULT_CONTEXT, Event, Execution, Source};
use crate::sync::lock;

const KEEPALIVE: Duration = Duration::from_secs(5);
const MAX_CONTEXTS: usize = 128;

/// Oldest first.
#[derive(Default)]
pub struct Table(Mutex<Vec<Context>>);

#[derive(Clone)]
struct Context {
    id: String,
    cwd: PathBuf,
    /// Cells that name no context go to the default one of their language.
    is_default: bool,
    engine: Engine,
}

#[derive(Clone)]
enum Engine {
    Python(interpreter::Context),
    Bash(bash::Context),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Language {
    Python,
    Bash,
}

enum Running {
    Python(Execution),
    Bash(bash::Execution),
}

#[derive(Deserialize)]
struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

impl Language {
    fn named(name: Option<&str>) -> Reply<Self> {
        match name.unwrap_or_default().trim().to_lowercase().as_str() {
            "" | "python" | "python3" => Ok(Self::Python),
            "bash" | "sh" => Ok(Self::Bash),
            other => Err(Refusal::unsupported(format!("the language {other:.32}, only python and bash"))),
        }
    }
}

impl Context {
    fn language(&self) -> Language {
        if matches!(self.engine, Engine::Python(_)) { Language::Python } else { Language::Bash }
    }

    fn describe(&self) -> Value {
        let language = if self.language() == Language::Python { "python" } else { "bash" };
        json!({"id": self.id, "language": language, "cwd": self.cwd.to_string_lossy()})
    }
}

impl Table {
    fn find(&self, id: &str) -> Reply<Context> {
        let found = lock(&self.0).iter().find(|it| it.id == id).cloned();
        found.ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, format!("Context {id:.64} not found")))
    }

    /// Nothing runs in it until its first cell.
    fn default_for(&self, session: &Session, language: Language) -> Result<Context> {
        let mut contexts = lock(&self.0);
        if let Some(found) = contexts.iter().find(|it| it.is_default && it.language() == language) {
            return Ok(found.clone());
        }
        let engine = match language {
            Language::Python => Engine::Python(session.contexts().named(DEFAULT_CONTEXT)?),
            Language::Bash => Engine::Bash(bash::Context::new(HOME.into())),
        };
        Ok(contexts
            .insert_mut(0, Context { id: random_hex(16)?, cwd: HOME.into(), is_default: true, engine })
            .clone())
    }

    async fn create(&self, session: &Session, new: NewContext) -> Reply<Context> {
        let cwd = User::Ordinary.resolve(new.cwd.as_deref().unwrap_or_default());
        let language = Language::named(new.language.as_deref())?;
        if lock(&self.0).len() >= MAX_CONTEXTS {
            return Err(Refusal::invalid(format!(
                "a sandbox has at most {MAX_CONTEXTS} contexts; remove one"
            )));
        }
        let found =
            FileApi::new(session.sandbox(), false)?.describe(&cwd).await.map(super::filesystem::entry);
        if !found.is_ok_and(|it| it.r#type == Some(crate::e2b_wire::filesystem::FileType::Directory)) {
            return Err(Refusal::invalid(format!("cwd '{}' is no directory", cwd.display())));
        }
        let engine = match language {
            Language::Python => Engine::Python(session.contexts().create(&cwd).await?),
            Language::Bash => Engine::Bash(bash::Context::new(cwd.clone())),
        };
        Ok(lock(&self.0).push_mut(Context { id: random_hex(16)?, cwd, is_default: false, engine }).clone())
    }
}

/// Each request has its sandbox as an extension.
pub fn routes() -> Router {
    let unknown = async || (StatusCode::NOT_FOUND, "the code interpreter has no such route");
    Router::new()
        .route("/health", get(Json("OK")))
        .route("/execute", post(execute))
        .route("/contexts", get(list_contexts).post(create_context))
        .route("/contexts/{id}", delete(remove_context))
        .route("/contexts/{id}/restart", post(restart_context))
        .method_not_allowed_fallback(unknown)
        .fallback(unknown)
}

/// Unlike E2B's other services, the code interpreter sends its errors as plain text.
struct TextError(Refusal);

impl<E: Into<Refusal>> From<E> for TextError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for TextError {
    fn into_response(self) -> Response {
        (self.0.status, self.0.message).into_response()
    }
}

type TextReply<T = Json<Value>> = Result<T, TextError>;

async fn list_contexts(instance: Extension<Arc<Instance>>) -> TextReply {
    instance.contexts.default_for(&instance.session, Language::Python)?;
    Ok(Json(lock(&instance.contexts.0).iter().map(Context::describe).collect()))
}

async fn create_context(instance: Extension<Arc<Instance>>, body: Body) -> TextReply {
    Ok(Json(instance.contexts.create(&instance.session, read_json(body).await?).await?.describe()))
}

async fn restart_context(instance: Extension<Arc<Instance>>, Path(id): Path<String>) -> TextReply {
    match instance.contexts.find(&id)?.engine {
        Engine::Python(context) => context.restart(),
        Engine::Bash(context) => context.restart(),
    }
    Ok(Json(Value::Null))
}

async fn remove_context(instance: Extension<Arc<Instance>>, Path(id): Path<String>) -> TextReply {
    match instance.contexts.find(&id)?.engine {
        Engine::Python(context) => _ = instance.session.contexts().remove(&context.id),
        Engine::Bash(context) => context.restart(),
    }
    lock(&instance.contexts.0).retain(|it| it.id != id);
    Ok(Json(Value::Null))
}

async fn execute(Extension(instance): Extension<Arc<Instance>>, body: Body) -> TextReply<Response> {
    Ok(run_cell(instance, read_json(body).await?)?)
}

fn run_cell(instance: Arc<Instance>, request: Execute) -> Reply {
    let context = match (request.context_id.as_deref(), request.language.as_deref()) {
        (Some(_), Some(_)) => return Err(Refusal::invalid("give context_id or language, not both")),
        (Some(id), None) => instance.contexts.find(id)?,
        (None, language) => instance.contexts.default_for(&instance.session, Language::named(language)?)?,
    };
    let env = request.env_vars.unwrap_or_default();
    let running = match &context.engine {
        Engine::Python(context) => {
            let env = env.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
            let cell = Cell { env, all_forms: true, ..Cell::new(Source::Code(request.code)) };
            Running::Python(instance.session.contexts().execute(Some(context), cell)?)
        }
        Engine::Bash(context) => Running::Bash(context.execute(&instance.session, &request.code, &env)?),
    };
    let body = streamed_body(async move |sink| {
        tokio::select! {
            outcome = report(&instance, running, &sink) => outcome,
            never = sink.repeat(lines::marker("keepalive"), KEEPALIVE) => never,
        }
    });
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}

/// The timeout is the client's: it hangs up, and dropping `running` interrupts the cell.
async fn report(instance: &Instance, mut running: Running, sink: &BodySender) -> Result<()> {
    let mut warnings = instance.warnings.listen();
    loop {
        let next = async {
            match &mut running {
                Running::Python(execution) => execution.next().await,
                Running::Bash(execution) => execution.next().await,
            }
        };
        let event = tokio::select! {
            event = next => event,
            lines = warnings.next() => Ok(Event::Output(Stream::Stderr, lines)),
        };
        match event {
            // The SDKs read a cut connection as the end of the sandbox.
            _ if !instance.is_alive() => {
                return Err(ErrorCode::SandboxNotRunning.because("the sandbox has ended"));
            }
            Ok(Event::Ended(_)) => break,
            Ok(event) => sink.send(lines::of(event)).await,
            Err(error) => {
                break sink.send(lines::of(lines::error("SandboxError", error.to_string()))).await;
            }
        }
    }
    if let Some(lines) = warnings.rest() {
        sink.send(lines::of(Event::Output(Stream::Stderr, lines))).await;
    }
    sink.send(lines::marker("end_of_execution")).await;
    Ok(())
}
