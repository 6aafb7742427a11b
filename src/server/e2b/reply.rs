//! Reading a request's JSON, and answering: with an error, or with a body that is made as it is read.

use std::fmt::Display;
use std::io;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::Query;
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::e2b_wire::SANDBOX_NOT_FOUND;
use crate::e2b_wire::control::Failure;
use crate::error::{Error, ErrorCode};
use crate::json_limit::{TOO_MANY_VALUES, has_too_many_values};

pub const MAX_JSON_BYTES: usize = 64 << 20;

pub type Reply<T = Response> = Result<T, Refusal>;

/// An error in the form of E2B's REST routes.
#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
    details: Vec<(&'static str, Value)>,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), details: Vec::new() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unsupported(feature: impl Display) -> Self {
        let message = format!("`tideyard serve` does not support {feature}; docs/e2b.md lists what it does");
        Self::new(StatusCode::NOT_IMPLEMENTED, message)
    }

    pub fn idempotency_mismatch() -> Self {
        Self::new(StatusCode::CONFLICT, "that Idempotency-Key came with another request")
            .with("error_code", "idempotency_request_mismatch")
    }

    /// For the control API.
    pub fn no_sandbox(id: &str, why: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("the sandbox {id:.64} was not found{why}"))
    }

    /// For traffic to a sandbox. The SDKs know these words.
    pub fn gone(id: &str, more: &str) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, format!("{SANDBOX_NOT_FOUND}{more}")).with("sandboxId", id)
    }

    pub fn with(mut self, name: &'static str, value: impl Into<Value>) -> Self {
        self.details.push((name, value.into()));
        self
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.code() {
            ErrorCode::InvalidArgument | ErrorCode::OutsideWorkspace => StatusCode::BAD_REQUEST,
            ErrorCode::PermissionDenied => StatusCode::FORBIDDEN,
            ErrorCode::NotFound | ErrorCode::UnknownSandbox => StatusCode::NOT_FOUND,
            ErrorCode::AlreadyExists => StatusCode::CONFLICT,
            ErrorCode::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorCode::LimitReached => StatusCode::TOO_MANY_REQUESTS,
            ErrorCode::Unsupported => StatusCode::NOT_IMPLEMENTED,
            ErrorCode::SandboxNotRunning => {
                return Self::new(StatusCode::BAD_GATEWAY, format!("{SANDBOX_NOT_FOUND}: {error}"));
            }
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut body = json!(Failure { code: self.status.as_u16(), message: self.message });
        self.details.into_iter().for_each(|(name, value)| body[name] = value);
        let mut response = (self.status, Json(body)).into_response();
        if self.status == StatusCode::PAYLOAD_TOO_LARGE {
            response.headers_mut().insert(header::CONNECTION, header::HeaderValue::from_static("close"));
        }
        response
    }
}

/// An empty body counts as `{}`.
pub async fn read_json<T: DeserializeOwned>(body: Body) -> crate::error::Result<T> {
    let bytes = read_json_text(body).await?;
    let mut reader = serde_json::Deserializer::from_slice(if bytes.is_empty() { b"{}" } else { &bytes });
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| wrong_body(&error))?;
    reader.end().map(|()| value).map_err(|error| wrong_body(&error))
}

fn wrong_body(error: &dyn Display) -> Error {
    Error::invalid(format!("the body is not what this route takes: {:.500}", error.to_string()))
}

async fn read_json_text(body: Body) -> crate::error::Result<Vec<u8>> {
    let too_large = || ErrorCode::TooLarge.because("a JSON body is at most 64 MiB");
    if axum::body::HttpBody::size_hint(&body).lower() > MAX_JSON_BYTES as u64 {
        return Err(too_large());
    }
    let (mut pieces, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(piece) = pieces.next().await {
        bytes
            .extend_from_slice(&piece.map_err(|error| Error::invalid(format!("the body was cut: {error}")))?);
        if bytes.len() > MAX_JSON_BYTES {
            return Err(too_large());
        }
    }
    if has_too_many_values(&bytes) {
        return Err(ErrorCode::TooLarge.because(TOO_MANY_VALUES));
    }
    Ok(bytes)
}

pub fn read_query<T: DeserializeOwned>(uri: &Uri) -> Reply<T> {
    Query::try_from_uri(uri).map(|Query(query)| query).map_err(|error| Refusal::invalid(error.body_text()))
}

/// The writing end of a streamed body. Sending waits for the client.
#[derive(Clone)]
pub struct BodySender(mpsc::Sender<io::Result<Bytes>>);

impl BodySender {
    pub async fn send(&self, piece: impl Into<Bytes>) {
        // If the client has gone, the sender is about to be dropped.
        let _ = self.0.send(Ok(piece.into())).await;
    }

    /// Keeps a quiet connection open. It never returns.
    pub async fn repeat<T>(&self, piece: impl Into<Bytes>, pause: std::time::Duration) -> T {
        let piece = piece.into();
        loop {
            tokio::time::sleep(pause).await;
            self.send(piece.clone()).await;
        }
    }
}

/// `produce` is dropped if the client goes away. If it fails, the connection is cut, so that a part does
/// not pass for the whole.
pub fn streamed_body<F>(produce: impl FnOnce(BodySender) -> F) -> Body
where
    F: Future<Output = crate::error::Result<()>> + Send + 'static,
{
    let (sender, mut receiver) = mpsc::channel(2);
    let work = produce(BodySender(sender.clone()));
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            outcome = work => if let Err(error) = outcome {
                // Lets the pieces that are queued reach the client first.
                let _ = sender.reserve_many(2).await;
                tokio::task::yield_now().await;
                let _ = sender.send(Err(io::Error::other(error))).await;
            }
        }
    });
    Body::from_stream(futures_util::stream::poll_fn(move |context| receiver.poll_recv(context)))
}
