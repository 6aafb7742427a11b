//! The code interpreter: cells of Python or bash, in contexts that keep their variables.

mod bash;
mod lines;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use super::hosted::Hosted;
use super::reply::{Outlet, Refusal, Reply, produced, read_json};
use super::user::{HOME, User};
use crate::Sandbox;
use crate::error::{ErrorCode, Result};
use crate::guest::wire::Stream;
use crate::host::random_hex;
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
    fn default_for(&self, sandbox: &Sandbox, language: Language) -> Result<Context> {
        let mut contexts = lock(&self.0);
        if let Some(found) = contexts.iter().find(|it| it.is_default && it.language() == language) {
            return Ok(found.clone());
        }
        let engine = match language {
            Language::Python => Engine::Python(sandbox.context(DEFAULT_CONTEXT)?),
            Language::Bash => Engine::Bash(bash::Context::new(HOME.into())),
        };
        Ok(contexts
            .insert_mut(0, Context { id: random_hex(16)?, cwd: HOME.into(), is_default: true, engine })
            .clone())
    }

    async fn create(&self, sandbox: &Sandbox, new: NewContext) -> Reply<Context> {
        let cwd = User::Ordinary.resolve(new.cwd.as_deref().unwrap_or_default());
        let language = Language::named(new.language.as_deref())?;
        if lock(&self.0).len() >= MAX_CONTEXTS {
            return Err(Refusal::invalid(format!(
                "a sandbox has at most {MAX_CONTEXTS} contexts; remove one"
            )));
        }
        let found = sandbox.files(false)?.describe(&cwd).await.map(super::filesystem::entry);
        if !found.is_ok_and(|it| it.r#type == Some(crate::e2b_wire::filesystem::FileType::Directory)) {
            return Err(Refusal::invalid(format!("cwd '{}' is no directory", cwd.display())));
        }
        let engine = match language {
            Language::Python => Engine::Python(sandbox.create_context(Some(&cwd)).await?),
            Language::Bash => Engine::Bash(bash::Context::new(cwd.clone())),
        };
        Ok(lock(&self.0).push_mut(Context { id: random_hex(16)?, cwd, is_default: false, engine }).clone())
    }
}

/// Here E2B's errors are plain text.
pub async fn serve(hosted: Arc<Hosted>, request: Request) -> Response {
    route(hosted, request).await.unwrap_or_else(|refusal| (refusal.status, refusal.message).into_response())
}

async fn route(hosted: Arc<Hosted>, request: Request) -> Reply {
    let (parts, body) = request.into_parts();
    let (table, sandbox) = (&hosted.contexts, &hosted.sandbox);
    let segments = Vec::from_iter(parts.uri.path().split('/').filter(|it| !it.is_empty()));
    let answer = match (parts.method.as_str(), &segments[..]) {
        ("POST", ["execute"]) => return execute(hosted, read_json(body).await?),
        ("GET", ["health"]) => "OK".into(),
        ("POST", ["contexts"]) => table.create(sandbox, read_json(body).await?).await?.describe(),
        ("GET", ["contexts"]) => {
            table.default_for(sandbox, Language::Python)?;
            lock(&table.0).iter().map(Context::describe).collect()
        }
        ("POST", ["contexts", id, "restart"]) => {
            match table.find(id)?.engine {
                Engine::Python(context) => context.restart(),
                Engine::Bash(context) => context.restart(),
            }
            Value::Null
        }
        ("DELETE", ["contexts", id]) => {
            match table.find(id)?.engine {
                Engine::Python(context) => _ = sandbox.remove_context(&context.id),
                Engine::Bash(context) => context.restart(),
            }
            lock(&table.0).retain(|it| it.id != *id);
            Value::Null
        }
        _ => return Err(Refusal::new(StatusCode::NOT_FOUND, "the code interpreter has no such route")),
    };
    Ok(Json(answer).into_response())
}

fn execute(hosted: Arc<Hosted>, request: Execute) -> Reply {
    let context = match (request.context_id.as_deref(), request.language.as_deref()) {
        (Some(_), Some(_)) => return Err(Refusal::invalid("give context_id or language, not both")),
        (Some(id), None) => hosted.contexts.find(id)?,
        (None, language) => hosted.contexts.default_for(&hosted.sandbox, Language::named(language)?)?,
    };
    let env = request.env_vars.unwrap_or_default();
    let running = match &context.engine {
        Engine::Python(context) => {
            let env = env.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
            let cell = Cell { env, all_forms: true, ..Cell::new(Source::Code(request.code)) };
            Running::Python(hosted.sandbox.execute(Some(context), cell)?)
        }
        Engine::Bash(context) => Running::Bash(context.execute(&hosted.sandbox, &request.code, &env)?),
    };
    let body = produced(async move |outlet| {
        tokio::select! {
            outcome = report(&hosted, running, &outlet) => outcome,
            never = outlet.repeat(lines::bare("keepalive"), KEEPALIVE) => never,
        }
    });
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}

/// The timeout is the client's: it hangs up, and dropping `running` interrupts the cell.
async fn report(hosted: &Hosted, mut running: Running, outlet: &Outlet) -> Result<()> {
    let mut warnings = hosted.warnings.listen();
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
            // The SDKs take a cut connection for that.
            _ if !hosted.is_alive() => {
                return Err(ErrorCode::SandboxNotRunning.because("the sandbox has ended"));
            }
            Ok(Event::Ended(_)) => break,
            Ok(event) => outlet.send(lines::of(event)).await,
            Err(error) => {
                break outlet.send(lines::of(lines::error("SandboxError", error.to_string()))).await;
            }
        }
    }
    if let Some(lines) = warnings.rest() {
        outlet.send(lines::of(Event::Output(Stream::Stderr, lines))).await;
    }
    outlet.send(lines::bare("end_of_execution")).await;
    Ok(())
}
