//! gRPC to one of Modal's servers.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use prost::Message;
use prost::bytes::{Buf, BufMut, Bytes};
use tonic::client::Grpc;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::metadata::MetadataMap;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Uri};
use tonic::{Extensions, Request, Status, Streaming};

use super::messages::{Many, Method};
use crate::error::root_cause;
use crate::host::enable_tls;
use crate::sync::lock;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than any wait that a server is asked for.
pub(super) const REPLY_TIMEOUT: Duration = Duration::from_secs(75);
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 32 << 20;

/// A server that a token may be sent to.
#[derive(Clone)]
pub(super) struct ServerUrl(Uri);

impl ServerUrl {
    /// The complaint leaves out the URL, which may hold a password.
    pub fn parse(url: &str) -> Result<Self, &'static str> {
        let is_plain = |uri: &Uri| uri.host().is_some_and(|it| !it.is_empty()) && !url.contains('@');
        let server = url.parse().ok().filter(is_plain).map(Self);
        match server.as_ref().and_then(|it| Some((it, it.0.scheme_str()?))) {
            Some((server, "https")) => Ok(server.clone()),
            Some((server, "http")) if server.is_local() => Ok(server.clone()),
            Some((_, "http")) => Err("would carry the token unencrypted; use https, or the loopback"),
            _ => Err("is no server's URL; write it as https://HOST[:PORT]"),
        }
    }

    pub fn host(&self) -> &str {
        self.0.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn is_local(&self) -> bool {
        self.host() == "localhost" || self.host().parse().is_ok_and(|it: IpAddr| it.is_loopback())
    }
}

impl std::fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0.to_string().trim_end_matches('/'))
    }
}

/// It connects again by itself, and works only on the runtime that opened it.
#[derive(Clone)]
pub(super) struct Channel(Grpc<tonic::transport::Channel>);

impl Channel {
    pub async fn open(server: &ServerUrl, certificates: Option<&str>) -> Result<Self, Status> {
        let mut endpoint = Endpoint::from(server.0.clone())
            .user_agent(concat!("tideyard/", env!("CARGO_PKG_VERSION")))
            .map_err(unreachable)?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT);
        if server.0.scheme_str() == Some("https") {
            enable_tls();
            let roots = ClientTlsConfig::new().with_native_roots().domain_name(server.host());
            let roots = roots.ca_certificates(certificates.map(Certificate::from_pem));
            endpoint = endpoint.tls_config(roots.timeout(CONNECT_TIMEOUT)).map_err(unreachable)?;
        }
        let channel = match Matcher::from_env().intercept(&server.0).filter(|_| !server.is_local()) {
            Some(proxy) => {
                let mut direct = HttpConnector::new();
                direct.set_nodelay(true);
                let tunnel = Tunnel::new(proxy.uri().clone(), direct);
                let tunnel = proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
                endpoint.connect_with_connector(tunnel).await
            }
            None => endpoint.connect().await,
        };
        Ok(Self(Grpc::new(channel.map_err(unreachable)?).max_decoding_message_size(MAX_REPLY_BYTES)))
    }

    pub async fn call<Q: Message, R: Message + Default>(
        &self,
        method: &Method<Q, R>,
        request: &Q,
        headers: MetadataMap,
    ) -> Result<R, Status> {
        let mut replies = self.send(method.path, request.encode_to_vec(), headers).await?;
        let reply =
            in_time(replies.message()).await?.ok_or_else(|| Status::internal("the reply is empty"))?;
        // The status comes last.
        in_time(replies.trailers()).await?.iter().for_each(pass_on_warnings);
        decode(reply)
    }

    pub async fn stream<Q: Message, R>(
        &self,
        method: &Method<Q, Many<R>>,
        request: &Q,
        headers: MetadataMap,
    ) -> Result<Streaming<Bytes>, Status> {
        self.send(method.path, request.encode_to_vec(), headers).await
    }

    async fn send(
        &self,
        path: &'static str,
        body: Vec<u8>,
        headers: MetadataMap,
    ) -> Result<Streaming<Bytes>, Status> {
        let (mut client, request) = (self.0.clone(), Request::from_parts(headers, Extensions::new(), body));
        in_time(async {
            client.ready().await.map_err(unreachable)?;
            let path = path.parse().map_err(|_| Status::unimplemented(path))?;
            Ok(client.server_streaming(request, path, Verbatim).await?.into_inner())
        })
        .await
    }
}

/// A warning, as of an API that is going away, may come with every reply and every failure.
fn pass_on_warnings(trailers: &MetadataMap) {
    const MOST: usize = 32;
    static TOLD: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    for warning in trailers.get_all("x-modal-warning") {
        let text =
            format!("{:.500}", percent_encoding::percent_decode(warning.as_bytes()).decode_utf8_lossy());
        let mut told = lock(&TOLD);
        if told.len() < MOST && told.insert(text.clone()) {
            crate::operator::warn(format!("Modal says: {text}"));
        }
    }
}

pub(super) async fn in_time<T>(work: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    let late = |_| Err(Status::deadline_exceeded("there was no answer"));
    let outcome = tokio::time::timeout(REPLY_TIMEOUT, work).await.unwrap_or_else(late);
    outcome.inspect_err(|status| pass_on_warnings(status.metadata()))
}

pub(super) fn decode<R: Message + Default>(bytes: Bytes) -> Result<R, Status> {
    R::decode(bytes).map_err(|_| Status::unimplemented("the reply is not one of Modal's"))
}

fn unreachable(error: tonic::transport::Error) -> Status {
    Status::unavailable(root_cause(&error).to_string())
}

/// Leaves the messages to the caller, so that tonic's client is compiled once and not for each call.
struct Verbatim;

impl Codec for Verbatim {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Verbatim {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, item: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&item);
        Ok(())
    }
}

impl Decoder for Verbatim {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_travels_encrypted_or_on_the_loopback() {
        for good in ["https://a.test", "https://a.test:8443/", "http://127.0.0.1:1", "http://[::1]:1"] {
            assert_eq!(ServerUrl::parse(good).unwrap().to_string(), good.trim_end_matches('/'));
        }
        for bad in ["", "a.test", "a.test:443", "http://a.test", "unix:///a", "https://me:pw@a.test"] {
            assert!(ServerUrl::parse(bad).is_err(), "{bad}");
        }
    }
}
