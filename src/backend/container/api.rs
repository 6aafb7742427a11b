//! Requests to the Engine API. Objects are plain JSON, of which few fields are read.
//!
//! The `bollard` crate reads replies with no limit, and an image or a build has a say in them. Its generated types
//! also take long to compile. Paths have no version, so each engine answers in its newest. Each request has a
//! connection of its own, so any runtime may make one.

use std::io;
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::upgrade::Upgraded;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_util::codec::{FramedRead, LinesCodec, LinesCodecError};
use tokio_util::io::StreamReader;

use crate::error::{describe, root_cause};
use crate::json_limit::has_too_many_values;

/// For a whole reply. A build or a pull must start in this time, and may then take as long as it needs.
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);
/// Of a reply, and of one report on a build or a pull.
const MAX_REPLY_BYTES: usize = 16 << 20;
/// Docker's, without TLS.
const DEFAULT_PORT: u16 = 2375;

#[derive(Debug, thiserror::Error)]
pub(super) enum ApiError {
    /// A build or a pull that fails after its start has no status.
    #[error("{message:.2000}")]
    Refused { status: Option<u16>, message: String },
    #[error("{}", describe(.0))]
    Broken(#[from] io::Error),
    #[error("its reply is larger than the limit of {} MiB", MAX_REPLY_BYTES >> 20)]
    TooLarge,
    #[error("its reply has more JSON values than the limit of 32768, plus one for every 256 bytes")]
    TooManyValues,
    #[error("its reply takes longer than the limit of {} s", REPLY_TIMEOUT.as_secs())]
    Late,
    #[error("its reply is not the Engine API's")]
    Malformed,
}

impl ApiError {
    pub fn status(&self) -> Option<u16> {
        if let Self::Refused { status, .. } = self { *status } else { None }
    }
}

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

#[derive(Clone)]
pub(super) enum Api {
    Unix(String),
    /// `HOST:PORT`
    Tcp(String),
}

impl Api {
    pub fn at(url: &str) -> Self {
        match url.strip_prefix("unix://") {
            Some(socket) => Self::Unix(socket.into()),
            None => {
                let address = url.trim_start_matches("tcp://").split('/').next().unwrap_or_default();
                let has_port = address.contains(':') && !address.ends_with(']');
                Self::Tcp(if has_port { address.into() } else { format!("{address}:{DEFAULT_PORT}") })
            }
        }
    }

    pub async fn get(&self, target: &str) -> Result<Value, ApiError> {
        self.call(Method::GET, target, None).await
    }

    /// For a reply that may have very many values. Those that `T` leaves out take no memory.
    pub async fn get_fields<T: DeserializeOwned>(&self, target: &str) -> Result<T, ApiError> {
        let exchange = async { read(self.send(Method::GET, target, &[], Vec::new()).await?).await };
        serde_json::from_slice(&in_time(exchange).await?).map_err(|_| ApiError::Malformed)
    }

    pub async fn post(&self, target: &str, body: Option<&Value>) -> Result<Value, ApiError> {
        self.call(Method::POST, target, body).await
    }

    pub async fn delete(&self, target: &str) -> Result<Value, ApiError> {
        self.call(Method::DELETE, target, None).await
    }

    /// Starts a build or a pull.
    pub async fn follow(
        &self,
        target: &str,
        headers: &[(&str, &str)],
        body: Vec<u8>,
    ) -> Result<Reports, ApiError> {
        let response = in_time(self.send(Method::POST, target, headers, body)).await?;
        let pieces = response.into_body().into_data_stream().map_err(|error| broken(&error));
        let lines = LinesCodec::new_with_max_length(MAX_REPLY_BYTES);
        Ok(Reports(Box::pin(FramedRead::new(StreamReader::new(pieces), lines))))
    }

    /// The connection, once the engine has stopped speaking HTTP on it.
    pub async fn upgrade(&self, target: &str) -> Result<TokioIo<Upgraded>, ApiError> {
        let headers = [("connection", "Upgrade"), ("upgrade", "tcp")];
        let response = in_time(self.send(Method::POST, target, &headers, Vec::new())).await?;
        Ok(TokioIo::new(hyper::upgrade::on(response).await.map_err(|error| broken(&error))?))
    }

    async fn call(&self, method: Method, target: &str, body: Option<&Value>) -> Result<Value, ApiError> {
        let body = body.map(|it| it.to_string().into_bytes()).unwrap_or_default();
        let exchange = async {
            let response = self.send(method, target, &[("content-type", "application/json")], body).await?;
            parse(&read(response).await?)
        };
        in_time(exchange).await
    }

    async fn send(
        &self,
        method: Method,
        target: &str,
        headers: &[(&str, &str)],
        body: Vec<u8>,
    ) -> Result<Response<Incoming>, ApiError> {
        let socket: Box<dyn Socket> = match self {
            Self::Unix(path) => Box::new(UnixStream::connect(path).await?),
            Self::Tcp(address) => {
                let socket = TcpStream::connect(address.as_str()).await?;
                socket.set_nodelay(true)?;
                Box::new(socket)
            }
        };
        let host = if let Self::Tcp(address) = self { address.as_str() } else { "engine" };
        let mut request = Request::builder().method(method).uri(target).header("host", host);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let request = request.body(Full::new(Bytes::from(body))).map_err(|error| broken(&error))?;
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await;
        let (mut sender, connection) = handshake.map_err(|error| broken(&error))?;
        tokio::spawn(connection.with_upgrades());
        let response = sender.send_request(request).await.map_err(|error| broken(&error))?;
        let status = response.status().as_u16();
        // 304 says that there was nothing to do.
        if matches!(status, 101 | 200..300 | 304) {
            return Ok(response);
        }
        let body = read(response).await?;
        let message = match (parse(&body).unwrap_or_default()["message"].as_str(), body.trim_ascii()) {
            (Some(message), _) => message.trim().into(),
            (None, []) => format!("it answers with the status {status}"),
            (None, words) => String::from_utf8_lossy(words).into(),
        };
        Err(ApiError::Refused { status: Some(status), message })
    }
}

/// What an engine says of a build or a pull as it goes.
pub(super) struct Reports(BoxStream<'static, Result<String, LinesCodecError>>);

impl Reports {
    pub async fn next(&mut self) -> Result<Option<Value>, ApiError> {
        let report = match self.0.next().await {
            None => return Ok(None),
            Some(Ok(line)) => parse(line.as_bytes())?,
            Some(Err(LinesCodecError::MaxLineLengthExceeded)) => return Err(ApiError::TooLarge),
            Some(Err(LinesCodecError::Io(error))) => return Err(error.into()),
        };
        let failure = report["errorDetail"]["message"].as_str().or(report["error"].as_str());
        match failure.map(str::trim).filter(|it| !it.is_empty()) {
            Some(message) => Err(ApiError::Refused { status: None, message: message.into() }),
            None => Ok(Some(report)),
        }
    }
}

async fn in_time<T>(exchange: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    tokio::time::timeout(REPLY_TIMEOUT, exchange).await.unwrap_or(Err(ApiError::Late))
}

async fn read(response: Response<Incoming>) -> Result<Vec<u8>, ApiError> {
    let (mut body, mut bytes) = (response.into_body(), Vec::new());
    while let Some(frame) = body.frame().await {
        let data = frame.map_err(|error| broken(&error))?.into_data().unwrap_or_default();
        if bytes.len() + data.len() > MAX_REPLY_BYTES {
            return Err(ApiError::TooLarge);
        }
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}

fn parse(json: &[u8]) -> Result<Value, ApiError> {
    match json.trim_ascii() {
        [] => Ok(Value::Null),
        json if has_too_many_values(json) => Err(ApiError::TooManyValues),
        json => serde_json::from_slice(json).map_err(|_| ApiError::Malformed),
    }
}

fn broken(error: &(dyn std::error::Error + 'static)) -> io::Error {
    io::Error::other(root_cause(error).to_string())
}

/// A path with a query.
pub(super) fn target(path: &str, query: &[(&str, &str)]) -> String {
    let pairs = Vec::from_iter(query.iter().map(|(name, value)| format!("{name}={}", escaped(value))));
    format!("{path}?{}", pairs.join("&"))
}

/// For a path or a query. An image's name stays as it is.
pub(super) fn escaped(text: &str) -> String {
    const SPECIAL: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'/').remove(b':').remove(b'@').remove(b'.').remove(b'-').remove(b'_');
    utf8_percent_encode(text, SPECIAL).to_string()
}

/// A field that may be missing.
pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_lack_a_port_or_have_a_path() {
        for (url, expected) in [
            ("tcp://localhost", "localhost:2375"),
            ("tcp://[::1]/", "[::1]:2375"),
            ("tcp://[::1]:9/v1.41", "[::1]:9"),
        ] {
            assert!(matches!(Api::at(url), Api::Tcp(address) if address == expected), "{url}");
        }
    }
}
