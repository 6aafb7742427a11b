//! The code interpreter: cells, in contexts that keep their variables.

pub mod inside;
mod lines;

use std::collections::BTreeMap;
use std::sync::Arc;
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
use super::user::User;
use crate::error::{ErrorCode, Result};
use crate::sandbox::Stream;
use crate::sandbox::files::streaming::FileApi;
use crate::session::interpreter::{Cell, Context, DEFAULT_CONTEXT, Event, Execution, Language, Source};

const KEEPALIVE: Duration = Duration::from_secs(5);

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

fn language(name: Option<&str>) -> Result<Language> {
    Language::named(name.unwrap_or_default())
}

fn describe(context: &Context) -> Value {
    json!({"id": context.id, "language": context.language.name(), "cwd": context.cwd.to_string_lossy()})
}

fn find(instance: &Instance, id: &str) -> Reply<Context> {
    let found = instance.session.contexts().all().into_iter().find(|it| it.id == id);
    found.ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, format!("Context {id:.64} not found")))
}

fn health() -> Router {
    Router::new().route("/health", get(Json("OK")))
}

/// Each request has its sandbox as an extension.
pub fn routes() -> Router {
    let unknown = async || (StatusCode::NOT_FOUND, "the code interpreter has no such route");
    health()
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

/// E2B always has the default contexts of these two languages, and lists them first. Nothing runs in one until its
/// first cell.
async fn list_contexts(instance: Extension<Arc<Instance>>) -> TextReply {
    for language in [Language::Python, Language::JavaScript] {
        // Unless the sandbox has all the contexts that it may.
        let _ = instance.session.contexts().named(None, Some(&language));
    }
    let mut all = instance.session.contexts().all();
    all.sort_by_key(|it| (it.id != it.language.default_context(), it.id != DEFAULT_CONTEXT));
    Ok(Json(all.iter().map(describe).collect()))
}

async fn create_context(instance: Extension<Arc<Instance>>, body: Body) -> TextReply {
    let new: NewContext = read_json(body).await?;
    let cwd = User::ordinary(&instance).resolve(new.cwd.as_deref().unwrap_or_default());
    let (session, language) = (&instance.session, language(new.language.as_deref())?);
    let found = FileApi::new(session.sandbox(), false)?.describe(&cwd).await.map(super::filesystem::entry);
    if !found.is_ok_and(|it| it.r#type == Some(crate::e2b_wire::filesystem::FileType::Directory)) {
        let remedy = match cwd.starts_with("/root") && !session.policy().allow_root {
            true => "root and its home need the operator's --allow-root",
            false => "make it first",
        };
        return Err(Refusal::invalid(format!("cwd '{}' is no directory; {remedy}", cwd.display())).into());
    }
    Ok(Json(describe(&session.contexts().create(&language, &cwd).await?)))
}

async fn restart_context(instance: Extension<Arc<Instance>>, Path(id): Path<String>) -> TextReply {
    find(&instance, &id)?.restart();
    Ok(Json(Value::Null))
}

async fn remove_context(instance: Extension<Arc<Instance>>, Path(id): Path<String>) -> TextReply {
    instance.session.contexts().remove(&find(&instance, &id)?.id);
    Ok(Json(Value::Null))
}

async fn execute(Extension(instance): Extension<Arc<Instance>>, body: Body) -> TextReply<Response> {
    Ok(run_cell(instance, read_json(body).await?).await?)
}

async fn run_cell(instance: Arc<Instance>, request: Execute) -> Reply {
    let contexts = instance.session.contexts();
    let context = match (request.context_id.as_deref(), request.language.as_deref()) {
        (Some(_), Some(_)) => return Err(Refusal::invalid("give context_id or language, not both")),
        (Some(id), None) => find(&instance, id)?,
        (None, name) => contexts.named(None, Some(&language(name)?))?,
    };
    // A kernel that the sandbox lacks fails the request, and not the cell.
    if matches!(context.language, Language::Jupyter(_)) {
        contexts.start(&context).await?;
    }
    let env =
        request.env_vars.into_iter().flatten().map(|(name, value)| (name.into(), value.into())).collect();
    let running =
        contexts.execute(&context, Cell { env, all_forms: true, ..Cell::new(Source::Code(request.code)) })?;
    let body = streamed_body(async move |sink| {
        tokio::select! {
            outcome = report(&instance, running, &sink) => outcome,
            never = sink.repeat(lines::marker("keepalive"), KEEPALIVE) => never,
        }
    });
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}

/// The timeout is the client's: it hangs up, and dropping `running` interrupts the cell.
async fn report(instance: &Instance, mut running: Execution, sink: &BodySender) -> Result<()> {
    let mut warnings = instance.warnings.listen();
    loop {
        let event = tokio::select! {
            event = running.next() => event,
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
    instance.session.sandbox().gateway().catch_up().await;
    if let Some(lines) = warnings.rest() {
        sink.send(lines::of(Event::Output(Stream::Stderr, lines))).await;
    }
    sink.send(lines::marker("end_of_execution")).await;
    Ok(())
}
