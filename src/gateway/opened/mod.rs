//! The path for hosts that have a secret or a rule for requests: the gateway ends their TLS, and reads their HTTP.
//!
//! Each request is parsed, judged, and written anew on a connection of the gateway's own. Nothing on this path
//! falls back to relaying bytes, so whatever is not understood does not pass.
//!
//! `exchange.rs` takes each request through `request.rs` (the rules), `swap.rs`, `origin.rs` (the real server, whose
//! handshake runs beside the client's) and `response.rs` (the scrubber). The plan holds only placeholders, and the CA's
//! certificate reaches a guest as plain files.

mod aliases;
pub(crate) mod authority;
mod client;
mod exchange;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod git_credential;
mod origin;
mod request;
mod response;
mod scrub;
pub(super) mod source;
mod swap;
mod tasks;
pub(crate) mod trust;
mod vault;
pub(crate) mod watched;
mod websocket;

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use hyper::HeaderMap;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::{LazyConfigAcceptor, StartHandshake};

use super::connections::{Connection, MAX_CONNECTIONS};
use super::gatekeeper::Gatekeeper;
use super::http::Form;
use super::inspect::Violation;
use super::proxy::{Dialect, Opening};
use super::stream::End;
use crate::audit::WarningKind;
use crate::backend::Files;
use crate::error::{Result, describe};
use crate::policy::Policy;
use crate::policy::network::{Destination, Host};
use crate::sync::lock;
use authority::Authority;
use exchange::Exchange;
#[cfg(feature = "serve")]
pub(crate) use request::steers_request;
use tasks::Tasks;
use trust::Trust;
pub(super) use trust::set_variables;
use vault::Vault;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Headers that a caller has set for its sandbox's HTTPS requests.
pub(crate) trait HeaderRules: Send + Sync {
    /// Without a port, it asks about any.
    fn opens(&self, host: &Host, port: Option<u16>) -> bool;
    /// Returns what the response is to be scrubbed of, or why the request cannot be sent. `site` is the name that
    /// the server will see, which on the loopback says more than `destination` does.
    fn apply(
        &self,
        destination: &Destination,
        site: &str,
        headers: &mut HeaderMap,
    ) -> Result<Vec<Hidden>, String>;
}

/// A value that must not come back, and what takes its place.
pub(crate) struct Hidden {
    pub value: String,
    pub placeholder: String,
}

/// What one sandbox's opened connections share.
pub(super) struct Opener {
    authority: &'static Authority,
    trust: Arc<Trust>,
    vault: Vault,
    header_rules: Mutex<Option<Arc<dyn HeaderRules>>>,
    /// The addresses at which hosts with rules have been reached.
    ruled_addresses: Mutex<HashMap<IpAddr, Host>>,
    /// Each stream of HTTP/2 may need a connection to its server, so those have a limit of their own.
    server_slots: Arc<Semaphore>,
    first_change: Once,
}

/// One opened connection: where it leads, and how the client speaks on it.
struct Site {
    keeper: Arc<Gatekeeper>,
    opener: Arc<Opener>,
    destination: Destination,
    /// What the server's certificate must be for. Absent for plain HTTP.
    tls_name: Option<ServerName<'static>>,
    is_http2: bool,
}

/// A client that has sent its first bytes, and has had no answer yet.
enum Start {
    Plain(Box<dyn Io>),
    Tls(Box<StartHandshake<client::Stream>>, Arc<rustls::ServerConfig>),
}

/// The host's roots as they were at a launch, and the process's CA.
pub(crate) struct Certificates {
    authority: &'static Authority,
    trust: Arc<Trust>,
}

impl Certificates {
    /// It reads the host's files, so it may block.
    pub fn read(policy: &Policy) -> Result<Self> {
        Ok(Self { authority: Authority::shared()?, trust: Trust::of_host(&policy.untrusted()) })
    }

    /// What the sandbox's programs need in order to trust both.
    pub fn files(&self) -> Files {
        self.trust.files(self.authority).clone()
    }
}

impl Opener {
    pub fn new(policy: &Policy, Certificates { authority, trust }: Certificates) -> Arc<Self> {
        Arc::new(Self {
            authority,
            trust,
            vault: Vault::new(&policy.network.secrets, policy.untrusted()),
            header_rules: Mutex::default(),
            ruled_addresses: Mutex::default(),
            server_slots: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            first_change: Once::new(),
        })
    }

    #[cfg(feature = "serve")]
    pub fn set_header_rules(&self, rules: Arc<dyn HeaderRules>) {
        *lock(&self.header_rules) = Some(rules);
    }

    /// For a client that trusts the host's roots.
    #[cfg(feature = "serve")]
    pub async fn host_trust(&self) -> Result<Arc<rustls::ClientConfig>> {
        self.trust.client_config().await.cloned()
    }

    fn header_rules(&self, Destination { host, port }: &Destination) -> Option<Arc<dyn HeaderRules>> {
        lock(&self.header_rules).clone().filter(|rules| rules.opens(host, Some(*port)))
    }

    /// Whether an allowed connection takes this path.
    pub async fn takes(&self, keeper: &Gatekeeper, destination: &Destination, server: &TcpStream) -> bool {
        self.note_address(keeper, destination).await;
        keeper.network.opens(&destination.host, Some(destination.port))
            || self.header_rules(destination).is_some()
            || self.may_be_alias(keeper, destination, server).await
    }

    /// Serves one connection to its end. `dialled` leads to its server already.
    pub async fn serve(
        self: &Arc<Self>,
        keeper: &Arc<Gatekeeper>,
        inner: End,
        Opening { destination, dialect, unread }: Opening,
        dialled: (TcpStream, Form),
        connection: &Connection,
        sent: impl Sized,
    ) {
        let (keeper, opener) = (keeper.clone(), self.clone());
        let mut site = Site { keeper, opener, destination, tls_name: None, is_http2: false };
        let converse = |stream| async move {
            let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
            let Ok(Some(start)) = timeout_at(deadline, site.read_start(stream)).await else { return };
            let (site, tasks) = (Arc::new(site), Tasks::default());
            let exchange = Exchange::new(site.clone(), dialled, dialect == Dialect::Forward, tasks.spawner());
            if let Ok(Some(stream)) = timeout_at(deadline, site.accept(start)).await {
                exchange.serve(stream).await;
            }
        };
        client::carry(inner, unread, connection, sent, converse).await;
    }
}

impl Site {
    /// Finds out how the client speaks.
    async fn read_start(&mut self, mut stream: client::Stream) -> Option<Start> {
        let start = stream.reader_mut().fill_buf().await.ok()?;
        if *start.first()? != super::tls::HANDSHAKE {
            self.is_http2 = start.starts_with(b"PRI ");
            return Some(Start::Plain(Box::new(stream)));
        }
        let hello = LazyConfigAcceptor::new(Default::default(), stream).await;
        let hello = hello.inspect_err(|_| self.cut(Violation::Unclear("a malformed TLS hello"))).ok()?;
        let name = self.agreed_name(hello.client_hello().server_name()).map_err(|it| self.cut(it)).ok()?;
        let config =
            self.opener.authority.server_config(&name).map_err(|it| self.warn(&it.to_string())).ok()?;
        // Our own order decides, and has it first.
        self.is_http2 = hello.client_hello().alpn().is_some_and(|mut offered| offered.any(|it| it == b"h2"));
        self.tls_name = Some(name);
        Some(Start::Tls(Box::new(hello), config))
    }

    /// Ends the client's TLS, if it has any.
    async fn accept(&self, start: Start) -> Option<Box<dyn Io>> {
        match start {
            Start::Plain(stream) => Some(stream),
            Start::Tls(hello, config) => {
                let stream = hello.into_stream(config).await;
                Some(Box::new(stream.map_err(|error| self.warn_of_handshake(&error)).ok()?))
            }
        }
    }

    /// The SNI must name the host that was dialled. An address has none.
    fn agreed_name(&self, sni: Option<&str>) -> Result<ServerName<'static>, Violation> {
        let name = match (sni, &self.destination.host) {
            (None, Host::Address(address)) => return Ok((*address).into()),
            (None, Host::Loopback) => return Ok(std::net::Ipv4Addr::LOCALHOST.into()),
            (Some(name), host) if Host::parse(name).as_ref() == Ok(host) => name.trim_end_matches('.'),
            _ => return Err(Violation::Unclear("a TLS hello that does not name this host")),
        };
        name.to_owned().try_into().or(Err(Violation::Unclear("a TLS hello with a malformed name")))
    }

    fn warn_of_handshake(&self, error: &io::Error) {
        let destination = &self.destination;
        self.warn(&match error.get_ref().and_then(|it| it.downcast_ref()) {
            Some(rustls::Error::PeerIncompatible(_) | rustls::Error::NoApplicationProtocol) => format!(
                "a client of {destination} does not speak HTTP over TLS 1.2 or 1.3 ({error}), which a host with a \
                 secret or a request rule needs; use --allow-host alone for it"
            ),
            _ => format!(
                "a client refused the gateway's certificate for {destination} ({}). Tideyard ends the TLS of hosts \
                 that have a secret or a request rule; have the client trust {}, which SSL_CERT_FILE names",
                describe(error),
                trust::bundle_path().display()
            ),
        });
    }

    fn warn_of_change(&self) {
        self.opener.first_change.call_once(|| {
            self.warn(&format!(
                "a response from {} was changed: it held a secret's value, which became the placeholder, as it \
                 will in later ones; if that was no echo, use a value that ordinary text does not hold",
                self.destination
            ));
        });
    }

    fn warn(&self, message: &str) {
        self.keeper.notices.add(WarningKind::Network, message);
    }

    fn cut(&self, violation: Violation) {
        self.keeper.cut(&self.destination, &violation);
    }
}
