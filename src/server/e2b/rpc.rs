//! Calls to a sandbox's agent, in the Connect protocol.

use std::time::Duration;

use axum::Json;
use axum::body::{Body, BodyDataStream};
use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::reply::{MAX_JSON_BYTES, Outlet, Refusal, produced, read_json};
use crate::e2b_wire::connect::{self, Code, Decoder, Failure, Frame, STREAM_TYPE};
use crate::e2b_wire::header;
use crate::error::{Error, ErrorCode};
use crate::server::http::text;

pub type Answer<T = Response> = Result<T, Failure>;

const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(90);

pub struct Call {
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

pub async fn serve<F: Future<Output = Answer>>(request: Request, handle: impl FnOnce(Call) -> F) -> Response {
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
            handle(Call { headers: parts.headers, timeout, began: Instant::now(), body, decoder }).await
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

pub fn unary(message: impl Serialize) -> Answer {
    Ok(Json(message).into_response())
}

pub fn unknown(method: &str) -> Failure {
    Code::Unimplemented.because(Refusal::unsupported(format!("the method {method:.100}")).message)
}

impl Call {
    /// The request of a unary call.
    pub async fn whole<T: DeserializeOwned>(self) -> Answer<T> {
        Ok(read_json(Body::from_stream(self.body)).await?)
    }

    /// The next message of a streamed request.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Answer<Option<T>> {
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
    pub async fn only<T: DeserializeOwned>(&mut self) -> Answer<T> {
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
    pub fn stream<F>(self, keepalive: &impl Serialize, produce: impl FnOnce(Outlet) -> F) -> Answer
    where
        F: Future<Output = Answer<()>> + Send + 'static,
    {
        let deadline = self.deadline();
        self.stream_until(deadline, keepalive, produce)
    }

    /// The same, with another deadline than the call's own.
    pub fn stream_until<F>(
        self,
        deadline: impl Future<Output = Failure> + Send + 'static,
        keepalive: &impl Serialize,
        produce: impl FnOnce(Outlet) -> F,
    ) -> Answer
    where
        F: Future<Output = Answer<()>> + Send + 'static,
    {
        let seconds = text(&self.headers, header::KEEPALIVE).and_then(|it| it.parse::<u16>().ok());
        let pause =
            seconds.filter(|it| *it > 0).map_or(DEFAULT_KEEPALIVE, |it| Duration::from_secs(it.into()));
        let keepalive = connect::message(keepalive);
        Ok(framed(produced(|outlet| {
            let work = produce(outlet.clone());
            async move {
                let failure = tokio::select! {
                    biased;
                    failure = deadline => Some(failure),
                    outcome = work => outcome.err(),
                    never = outlet.repeat(keepalive, pause) => never,
                };
                outlet.send(connect::end(failure)).await;
                Ok(())
            }
        })))
    }
}
