//! Calls to envd, in the Connect protocol.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, any};
use axum::{Extension, Json};
use futures_util::StreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::instance::Instance;
use super::reply::{BodySender, MAX_JSON_BYTES, Refusal, read_json, streamed_body};
use crate::backend::BoxFuture;
use crate::e2b_wire::connect::{self, Code, Decoder, Failure, Frame, STREAM_TYPE};
use crate::e2b_wire::header;
use crate::error::{Error, ErrorCode};
use crate::server::http::text;

pub type RpcResult<T = Response> = Result<T, Failure>;

const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(90);

pub struct Call {
    /// Without the name of its service.
    pub method: String,
    pub headers: HeaderMap,
    pub timeout: Option<Duration>,
    began: Instant,
    body: BodyDataStream,
    decoder: Decoder,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.code() {
            ErrorCode::InvalidArgument | ErrorCode::OutsideWorkspace | ErrorCode::TooLarge => {
                Code::InvalidArgument
            }
            ErrorCode::NotFound => Code::NotFound,
            ErrorCode::AlreadyExists => Code::AlreadyExists,
            ErrorCode::PermissionDenied => Code::PermissionDenied,
            ErrorCode::LimitReached => Code::ResourceExhausted,
            ErrorCode::Unsupported => Code::Unimplemented,
            // The SDKs then ask whether the sandbox is there, and say what they find.
            ErrorCode::SandboxNotRunning => Code::Unavailable,
            _ => Code::Internal,
        }
        .because(error)
    }
}

/// The route for one method of a service.
pub fn method<F>(handle: impl Fn(Arc<Instance>, Call) -> F + Copy + Send + Sync + 'static) -> MethodRouter
where
    F: Future<Output = RpcResult> + Send + 'static,
{
    route(Arc::new(move |instance, call| Box::pin(handle(instance, call))))
}

/// Boxed, so that what is done around a method is compiled once.
type Handler = Arc<dyn Fn(Arc<Instance>, Call) -> BoxFuture<'static, RpcResult> + Send + Sync>;

fn route(handle: Handler) -> MethodRouter {
    any(move |Extension(instance): Extension<Arc<Instance>>, request: Request| {
        serve(request, handle, instance)
    })
}

async fn serve(request: Request, handle: Handler, instance: Arc<Instance>) -> Response {
    let (parts, body) = request.into_parts();
    let kind = text(&parts.headers, CONTENT_TYPE).and_then(|it| it.split(';').next()).unwrap_or_default();
    let is_stream = kind == STREAM_TYPE;
    if parts.method != Method::POST || !(is_stream || kind == "application/json") {
        let message = "a call is a POST in Connect's JSON codec; protobuf and gRPC are not supported";
        return Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message).into_response();
    }
    let outcome = match text(&parts.headers, header::TIMEOUT).map(str::parse::<u64>).transpose() {
        Ok(timeout) => {
            // The protocol allows ten digits.
            let timeout = timeout.filter(|ms| (1..10_000_000_000).contains(ms)).map(Duration::from_millis);
            let (body, decoder) = (body.into_data_stream(), Decoder::new(MAX_JSON_BYTES));
            let method = parts.uri.path().trim_start_matches('/').into();
            handle(
                instance,
                Call { method, headers: parts.headers, timeout, began: Instant::now(), body, decoder },
            )
            .await
        }
        Err(_) => Err(Code::InvalidArgument.because("Connect-Timeout-Ms must be a whole number")),
    };
    outcome.unwrap_or_else(|failure| match StatusCode::from_u16(failure.code.http_status()) {
        Ok(status) if !is_stream => (status, Json(failure)).into_response(),
        _ => framed(connect::end(Some(failure))),
    })
}

pub fn framed(frames: impl Into<Body>) -> Response {
    ([(CONTENT_TYPE, STREAM_TYPE)], frames.into()).into_response()
}

pub fn unary(message: impl Serialize) -> RpcResult {
    Ok(Json(message).into_response())
}

pub async fn unknown<T>(_: T, call: Call) -> RpcResult {
    Err(Code::Unimplemented.because(Refusal::unsupported(format!("the method {:.100}", call.method)).message))
}

impl Call {
    /// The request of a unary call.
    pub async fn message<T: DeserializeOwned>(self) -> RpcResult<T> {
        Ok(read_json(Body::from_stream(self.body)).await?)
    }

    /// The next message of a streamed request.
    pub async fn next<T: DeserializeOwned>(&mut self) -> RpcResult<Option<T>> {
        loop {
            if let Some(Frame::Message(message)) = self.decoder.next()? {
                return Ok(Some(message));
            }
            match self.body.next().await {
                Some(Ok(bytes)) => self.decoder.feed(&bytes),
                None if !self.decoder.is_mid_frame() => return Ok(None),
                _ => return Err(Code::InvalidArgument.because("the request was cut")),
            }
        }
    }

    /// The request of a call whose response is a stream.
    pub async fn single_message<T: DeserializeOwned>(&mut self) -> RpcResult<T> {
        match (self.next().await?, self.next::<T>().await?) {
            (Some(message), None) => Ok(message),
            _ => Err(Code::InvalidArgument.because("this method takes exactly one message")),
        }
    }

    /// Fails when the caller's time is up.
    pub fn deadline(&self) -> impl Future<Output = Failure> + use<> {
        let deadline = self.timeout.map(|timeout| self.began + timeout);
        async move {
            match deadline {
                Some(deadline) => tokio::time::sleep_until(deadline).await,
                None => std::future::pending().await,
            }
            Code::DeadlineExceeded.because("the call's deadline has passed")
        }
    }

    /// Answers with the frames that `produce` sends, and with `keepalive` as often as the caller asked.
    /// It ends with a failure once `deadline` completes.
    pub fn stream<F>(
        &self,
        deadline: impl Future<Output = Failure> + Send + 'static,
        keepalive: &impl Serialize,
        produce: impl FnOnce(BodySender) -> F,
    ) -> RpcResult
    where
        F: Future<Output = RpcResult<()>> + Send + 'static,
    {
        let seconds = text(&self.headers, header::KEEPALIVE).and_then(|it| it.parse::<u16>().ok());
        let pause =
            seconds.filter(|it| *it > 0).map_or(DEFAULT_KEEPALIVE, |it| Duration::from_secs(it.into()));
        let keepalive = connect::message(keepalive);
        Ok(framed(streamed_body(|sink| {
            let work = produce(sink.clone());
            async move {
                let failure = tokio::select! {
                    biased;
                    failure = deadline => Some(failure),
                    outcome = work => outcome.err(),
                    never = sink.repeat(keepalive, pause) => never,
                };
                sink.send(connect::end(failure)).await;
                Ok(())
            }
        })))
    }
}
