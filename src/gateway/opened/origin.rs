//! The gateway's own connections to the real server, on behalf of one client's connection.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hyper::body::{Body, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::header::{self, HeaderValue};
use hyper::http::uri::{Authority, PathAndQuery};
use hyper::rt::Executor;
use hyper::{Method, Request, Response, Uri, Version};
use hyper_util::rt::TokioIo;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio_rustls::TlsConnector;

use super::tasks::Spawner;
use super::watched::Watched;
use super::{HANDSHAKE_TIMEOUT, Io, Site};
use crate::error::{describe, root_cause};
use crate::gateway::http::Form;
use crate::guest::wire::CHUNK;
use crate::sync::lock;

/// A server may have given up on a connection that has been silent for longer.
const DIALLED_LIFETIME: Duration = Duration::from_secs(2);

pub(super) enum Failure {
    /// In words for the client and the user.
    Explained(String),
    /// A kept connection broke. The client's own must too, so that it decides whether to try again.
    Broken,
}

enum Sender {
    Http1(http1::SendRequest<Incoming>, Form),
    Http2(http2::SendRequest<Incoming>),
}

impl Sender {
    fn is_closed(&self) -> bool {
        match self {
            Self::Http1(sender, _) => sender.is_closed(),
            Self::Http2(sender) => sender.is_closed(),
        }
    }
}

/// A handshake with the server that is under way.
type Handshake = oneshot::Receiver<Result<Sender, String>>;

pub(super) struct Origin {
    site: Arc<Site>,
    spawner: Spawner,
    /// Made when the client's connection was accepted, and not used yet.
    dialled: Mutex<Option<((TcpStream, Form), Instant)>>,
    /// Started with the client's handshake, and not used yet.
    early: Mutex<Option<(Handshake, Instant)>>,
    kept: Mutex<Vec<Sender>>,
    /// Held while connecting, unless the server is known to need a connection for each request.
    connecting: tokio::sync::Mutex<()>,
    is_http1: AtomicBool,
}

impl Origin {
    /// With TLS, the server's handshake starts at once, and so goes on beside the client's. It carries nothing of the
    /// client's but the name that was dialled.
    pub fn new(site: Arc<Site>, dialled: (TcpStream, Form), spawner: Spawner) -> Arc<Self> {
        let (early, kept, connecting, is_http1) = Default::default();
        let dialled = Some((dialled, Instant::now())).into();
        let this = Arc::new(Self { site, spawner, dialled, early, kept, connecting, is_http1 });
        if this.site.tls_name.is_some() {
            let ((done, early), origin) = (oneshot::channel(), this.clone());
            *lock(&this.early) = Some((early, Instant::now()));
            this.spawner.execute(async move { _ = done.send(origin.connect_in_time(false).await) });
        }
        this
    }

    pub async fn send(
        &self,
        mut request: Request<Incoming>,
        authority: &Authority,
    ) -> Result<Response<Incoming>, Failure> {
        let upgrades = request.headers().contains_key(header::UPGRADE);
        loop {
            let (mut sender, was_kept) = self.sender(upgrades).await.map_err(Failure::Explained)?;
            self.address(&mut request, authority, &sender)
                .map_err(|it| Failure::Explained(it.to_string()))?;
            let outcome = match &mut sender {
                Sender::Http1(sender, _) => sender.try_send_request(request).await,
                Sender::Http2(sender) => sender.try_send_request(request).await,
            };
            let mut error = match outcome {
                Ok(response) => {
                    lock(&self.kept).extend(matches!(sender, Sender::Http1(..)).then_some(sender));
                    return Ok(response);
                }
                Err(error) => error,
            };
            request = match error.take_message() {
                Some(unsent) if was_kept => unsent,
                None if was_kept => return Err(Failure::Broken),
                _ => return Err(Failure::Explained(no_answer(&error.into_error()))),
            };
        }
    }

    /// With whether it has been used before.
    async fn sender(&self, upgrades: bool) -> Result<(Sender, bool), String> {
        let _turn =
            if self.is_http1.load(Ordering::Relaxed) { None } else { Some(self.connecting.lock().await) };
        while let Some(mut sender) = self.take_kept(upgrades) {
            let readiness = match &mut sender {
                Sender::Http1(sender, _) => sender.ready().await,
                Sender::Http2(sender) => sender.ready().await,
            };
            if readiness.is_ok() {
                return Ok((sender, true));
            }
        }
        let sender = match self.take_early(upgrades).await {
            Some(early) => early?,
            None => self.connect_in_time(upgrades).await?,
        };
        match &sender {
            Sender::Http1(..) => self.is_http1.store(true, Ordering::Relaxed),
            Sender::Http2(shared) => lock(&self.kept).push(Sender::Http2(shared.clone())),
        }
        Ok((sender, false))
    }

    /// `None` if there is none, or if a new connection may do better.
    async fn take_early(&self, upgrades: bool) -> Option<Result<Sender, String>> {
        let (early, _) = lock(&self.early).take().filter(|(_, since)| since.elapsed() < DIALLED_LIFETIME)?;
        match early.await.ok()? {
            // It has offered HTTP/2, which cannot upgrade.
            Ok(Sender::Http2(_)) if upgrades => None,
            Ok(sender) if sender.is_closed() => None,
            outcome => Some(outcome),
        }
    }

    fn take_kept(&self, upgrades: bool) -> Option<Sender> {
        let mut kept = lock(&self.kept);
        kept.retain(|sender| !sender.is_closed());
        let at = kept.iter().position(|sender| match sender {
            // A client of HTTP/1 has finished its last request, so the connection is about to be ready.
            Sender::Http1(sender, _) => sender.is_ready() || !self.site.is_http2,
            Sender::Http2(_) => !upgrades,
        })?;
        Some(match &kept[at] {
            Sender::Http1(..) => kept.swap_remove(at),
            Sender::Http2(shared) => Sender::Http2(shared.clone()),
        })
    }

    async fn connect_in_time(&self, upgrades: bool) -> Result<Sender, String> {
        let connected = tokio::time::timeout(2 * HANDSHAKE_TIMEOUT, self.connect(upgrades)).await;
        connected.or(Err("the server did not finish its handshake"))?
    }

    async fn connect(&self, upgrades: bool) -> Result<Sender, String> {
        let site = &self.site;
        let slot = site.opener.server_slots.clone().acquire_owned().await;
        let dialled = lock(&self.dialled).take().filter(|(_, since)| since.elapsed() < DIALLED_LIFETIME);
        let (socket, form) = match dialled {
            Some((dialled, _)) => dialled,
            None => {
                site.keeper.open(&site.destination).await.or(Err("the server cannot be reached any more"))?
            }
        };
        let _ = socket.set_nodelay(true);
        let (stream, is_http2) = self.secure(socket, &form, upgrades).await?;
        let (stream, failed) = (TokioIo::new(stream), |error| no_answer(&error));
        if is_http2 {
            let (sender, connection) =
                http2::handshake(self.spawner.clone(), stream).await.map_err(failed)?;
            self.spawner.execute(async move { (connection.await, slot) });
            return Ok(Sender::Http2(sender));
        }
        let mut builder = http1::Builder::new();
        builder
            .preserve_header_case(true)
            .title_case_headers(true)
            .max_headers(crate::gateway::http::MAX_HEADERS);
        let (sender, connection) = builder.handshake(stream).await.map_err(failed)?;
        self.spawner.execute(async move { (connection.with_upgrades().await, slot) });
        Ok(Sender::Http1(sender, form))
    }

    /// Adds TLS if the client used it. Returns whether HTTP/2 is to be spoken.
    async fn secure(
        &self,
        socket: TcpStream,
        form: &Form,
        upgrades: bool,
    ) -> Result<(Box<dyn Io>, bool), String> {
        let Some(name) = self.site.tls_name.clone() else {
            return Ok((Box::new(socket), self.site.is_http2 && *form == Form::AsSent));
        };
        if *form != Form::AsSent {
            return Err("the host's proxy gives no tunnel to that port".into());
        }
        let config = self.site.opener.trust.client_config().await.map_err(|error| error.to_string())?;
        let protocols: &[&str] = match (upgrades, self.site.is_http2) {
            (true, _) => &["http/1.1"],
            (false, true) => &["h2", "http/1.1"],
            (false, false) => &["http/1.1", "h2"],
        };
        let connector = TlsConnector::from(config.clone());
        let connector = connector.with_alpn(protocols.iter().map(|it| Vec::from(*it)).collect());
        // rustls alone would read a few KiB at a time.
        let stream = connector.connect(name, BufReader::with_capacity(CHUNK, socket)).await.map_err(|error| {
            match error.get_ref().and_then(|it| it.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(fault)) => format!(
                    "the server's certificate is not trusted ({fault}); if it is from a private CA, add that to \
                     the host's roots, or name it in Tideyard's SSL_CERT_FILE"
                ),
                _ => format!("TLS with the server failed: {}", describe(&error)),
            }
        })?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        // Many servers close without TLS's own farewell. HTTP's lengths still show a response that was cut.
        let stream = Watched::new(stream, |read| match read {
            Err(error) if error.kind() != std::io::ErrorKind::UnexpectedEof => Err(error),
            _ => Ok(()),
        });
        Ok((Box::new(stream), is_http2))
    }

    /// Gives the request the form that this connection takes.
    fn address(
        &self,
        request: &mut Request<Incoming>,
        authority: &Authority,
        sender: &Sender,
    ) -> hyper::http::Result<()> {
        let path = request.uri().path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
        let scheme = if self.site.tls_name.is_some() { "https" } else { "http" };
        let absolute = |authority: &str| {
            Uri::builder().scheme(scheme).authority(authority).path_and_query(path.clone()).build()
        };
        let Sender::Http1(_, form) = sender else {
            (*request.uri_mut(), *request.version_mut()) = (absolute(authority.as_str())?, Version::HTTP_2);
            request.headers_mut().remove(header::HOST);
            return Ok(());
        };
        (*request.uri_mut(), *request.version_mut()) = (path.clone().into(), Version::HTTP_11);
        if let Form::Absolute { authorization } = form {
            *request.uri_mut() = absolute(&self.site.destination.to_string())?;
            if let Some((_, login)) = authorization.split_once(':') {
                request.headers_mut().insert(header::PROXY_AUTHORIZATION, login.trim().parse()?);
            }
        }
        let has_body = !request.body().is_end_stream();
        let expects_body = [Method::POST, Method::PUT, Method::PATCH].contains(request.method());
        let headers = request.headers_mut();
        headers.insert(header::HOST, authority.as_str().parse()?);
        // HTTP/2 sends each cookie by itself.
        let cookies = Vec::from_iter(headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes));
        if cookies.len() > 1 {
            let joined = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))?;
            headers.insert(header::COOKIE, joined);
        }
        if has_body && !headers.contains_key(header::CONTENT_LENGTH) {
            headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        // Many servers do not read such a body, and would take it for the next request.
        if has_body && !expects_body {
            headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(())
    }
}

fn no_answer(error: &hyper::Error) -> String {
    // HTTP/2's own errors may quote the server, and so a value.
    let cause = root_cause(error).downcast_ref().map_or_else(|| error.to_string(), describe);
    format!("the server gave no answer: {cause}")
}
