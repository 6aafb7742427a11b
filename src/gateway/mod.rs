//! The gateway: the one way in or out of a sandbox's network, and it runs on the host.
//!
//! Connections reach it in one of two ways. Where the back end could redirect them, they arrive on a
//! socket that was made in the sandbox's network namespace. Elsewhere it is a proxy, at ports of the
//! sandbox's loopback. From there on, both take the same path, and in a server they take it on a worker's thread.

mod connections;
mod dial;
mod dns;
#[cfg(feature = "serve")]
mod egress;
#[cfg(feature = "serve")]
mod egress_tls;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod gatekeeper;
mod http;
mod http2;
mod inspect;
#[cfg(feature = "serve")]
mod inward;
mod live;
mod local;
#[cfg(feature = "secrets")]
pub(crate) mod opened;
mod proxy;
mod proxy_ports;
mod publish;
mod questions;
mod relay;
mod sniff;
mod socket_table;
mod ssh_agent;
mod stream;
mod tls;
mod upstream;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::audit::{Audit, Notices, WarningKind};
use crate::backend::Interception;
use crate::error::{Error, ErrorCode, Result};
use crate::link::Link;
#[cfg(feature = "secrets")]
use crate::plan::Variables;
use crate::policy::network::{Host, Network, SecretValues};
use crate::policy::{NetworkMode, Policy};
use crate::sync::lock;
use crate::workers::Lane;
use connections::{Connection, Connections};
#[cfg(feature = "serve")]
pub(crate) use egress::EgressProxy;
#[cfg(feature = "serve")]
pub(crate) use egress_tls::EgressTls;
use gatekeeper::Gatekeeper;
#[cfg(feature = "serve")]
pub(crate) use opened::{HeaderRules, Hidden, steers_request};
use proxy::Opening;
use proxy_ports::ProxyPorts;
pub(crate) use questions::Question;
use socket_table::{Ports, TableSource};
#[cfg(any(test, fuzzing))]
pub(crate) use ssh_agent::request::fuzz as ssh_agent_fuzz;
use stream::Client;
pub(crate) use upstream::Upstream;

const PROXY_PORT: u16 = Network::PROXY_PORT;
/// How long what a finished sandbox has sent may take to go out.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Gateway {
    keeper: Arc<Gatekeeper>,
    link: Link,
    mode: Option<NetworkMode>,
    /// It is a proxy. With the network off, that is how we learn which host was wanted,
    /// where we get no DNS queries.
    has_proxy: bool,
    proxy_ports: Arc<ProxyPorts>,
    is_absent: bool,
    /// Where the connections are served. The listeners stay on the thread that started the sandbox.
    lane: Lane,
    /// Each connection holds a receiver until the sandbox's last byte on it has gone out.
    sending: watch::Sender<()>,
    /// Dropping this ends every listener and connection.
    tasks: Mutex<JoinSet<()>>,
    /// Host ports, by the sandbox's port.
    published: Mutex<BTreeMap<u16, u16>>,
}

/// What the gateway would send for the policy's secrets now. It may run their commands.
pub(crate) async fn secret_values(policy: &Policy) -> Result<SecretValues> {
    #[cfg_attr(not(feature = "secrets"), expect(unused_mut))]
    let mut values = policy.secret_values();
    #[cfg(feature = "secrets")]
    opened::source::add_printed(policy, &mut values).await?;
    Ok(values)
}

impl Gateway {
    pub fn start(
        policy: &Policy,
        #[cfg(feature = "secrets")] certificates: Option<opened::Certificates>,
        sockets: Interception,
        link: &Link,
        audit: &Audit,
        notices: &Notices,
    ) -> Result<Self> {
        let network = &policy.network;
        #[cfg(feature = "secrets")]
        if network.opens_any() && certificates.is_none() {
            return Err(ErrorCode::Internal.because("the sandbox was started without the gateway's CA"));
        }
        let upstream = Upstream::from_environment(network)?;
        let mode = if sockets.connections.is_some() { NetworkMode::Transparent } else { NetworkMode::Proxy };
        let failed = |error| Error::io("start the network gateway", error);
        let handover = sockets.handover.map(|(listener, _)| listener);
        let proxy_ports = Arc::new(ProxyPorts::new(link, sockets.proxies, handover).map_err(failed)?);
        let gateway = Self {
            keeper: Arc::new(Gatekeeper {
                network: network.clone(),
                live: live::Live::new(network),
                narrowing: Mutex::default(),
                #[cfg(feature = "serve")]
                egress: Mutex::default(),
                dialer: dial::Dialer::new(upstream),
                audit: audit.clone(),
                notices: notices.clone(),
                made_up: Mutex::default(),
                #[cfg(feature = "secrets")]
                opener: certificates.map(|it| opened::Opener::new(policy, it)),
            }),
            link: link.clone(),
            mode: (network.is_on() && !sockets.is_absent).then_some(mode),
            has_proxy: !sockets.is_absent
                && if network.is_on() {
                    mode == NetworkMode::Proxy
                } else {
                    sockets.queries.is_none() || sockets.is_proxy
                },
            proxy_ports,
            is_absent: sockets.is_absent,
            lane: Lane::default(),
            sending: watch::Sender::new(()),
            tasks: Mutex::default(),
            published: Mutex::default(),
        };
        Self::check_rules(gateway.mode, network)?;
        if let Some(socket) = sockets.queries {
            gateway.answer_queries(socket).map_err(failed)?;
        }
        if let Some(listener) = sockets.connections {
            gateway.accept_redirected(listener).map_err(failed)?;
        }
        Ok(gateway)
    }

    fn check_rules(mode: Option<NetworkMode>, network: &Network) -> Result<()> {
        let unsupported = |message: String| Err(ErrorCode::Unsupported.because(message));
        match (mode, network.loopback_ports().iter().find(|it| it.port() < 1024 || *it.ip() != Ipv4Addr::LOCALHOST)) {
            (Some(NetworkMode::Transparent), _) if network.names_ipv6_address() => unsupported(
                "--allow-host names an IPv6 address, which the transparent gateway does not carry; allow the host by \
                 its name, or add --network-mode proxy"
                    .into(),
            ),
            (Some(NetworkMode::Proxy), Some(address)) => unsupported(format!(
                "--allow-host {address}: as a proxy, the gateway offers only localhost's ports from 1024 up; move \
                 the server to one of those"
            )),
            _ => Ok(()),
        }
    }

    /// `None` while the network is off.
    pub fn mode(&self) -> Option<NetworkMode> {
        self.mode.or(self.keeper.live.mode.get().copied())
    }

    /// Replaces the caller's own rules. Connections that are open stay so.
    #[cfg(feature = "serve")]
    pub fn narrow(&self, narrowing: crate::policy::network::Narrowing) {
        *lock(&self.keeper.narrowing) = narrowing;
    }

    /// The ports on which the guest must listen for us.
    pub fn guest_ports(&self) -> Vec<u16> {
        self.first_ports().into_iter().filter(|port| !self.proxy_ports.is_made(*port)).collect()
    }

    fn first_ports(&self) -> Vec<u16> {
        if self.has_proxy { self.keeper.network.proxy_ports() } else { Vec::new() }
    }

    /// No server of the sandbox's can be on a port that leads out of it.
    fn refuse_own_port(&self, port: u16) -> Result<()> {
        if self.keeper.live.rules.borrow().loopback_ports().iter().any(|allowed| allowed.port() == port) {
            return Err(Error::invalid(format!(
                "port {port} leads out of the sandbox to the host's, because of --allow-host localhost:{port}; serve on another"
            )));
        }
        if self.has_proxy && port == PROXY_PORT {
            return Err(Error::invalid(format!(
                "port {port} leads out of the sandbox, as the gateway's proxy; serve on another"
            )));
        }
        Ok(())
    }

    /// What tells programs of the proxy, if it is one.
    pub fn variables(&self) -> Vec<(OsString, OsString)> {
        if !self.has_proxy {
            return Vec::new();
        }
        let (http, socks) =
            (format!("http://127.0.0.1:{PROXY_PORT}"), format!("socks5h://127.0.0.1:{PROXY_PORT}"));
        let named = [
            ("HTTP_PROXY", &*http),
            ("HTTPS_PROXY", &http),
            ("ALL_PROXY", &socks),
            ("NO_PROXY", "localhost,127.0.0.1,::1"),
        ];
        let both_cases =
            named.into_iter().flat_map(|(name, value)| [(name.into(), value), (name.to_lowercase(), value)]);
        both_cases
            .chain([("NODE_USE_ENV_PROXY".into(), "1")])
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    /// Replaces a caller's rules for headers. It takes a policy with `may_set_headers`.
    #[cfg(feature = "serve")]
    pub fn set_header_rules(&self, rules: Arc<dyn HeaderRules>) {
        self.keeper.opener.iter().for_each(|opener| opener.set_header_rules(rules.clone()));
    }

    /// Points programs at [`opened::Certificates::files`], if the gateway opens any host. The operator's own
    /// variables, `given`, stay as they are.
    #[cfg(feature = "secrets")]
    pub fn add_trust(&self, env: &mut Variables, given: &Variables) {
        if self.keeper.opener.is_some() {
            opened::set_variables(env, given, self.has_proxy.then_some(PROXY_PORT));
        }
    }

    fn answer_queries(&self, socket: OwnedFd) -> io::Result<()> {
        let (socket, keeper) = (UdpSocket::from_std(socket.into())?, self.keeper.clone());
        lock(&self.tasks).spawn(async move {
            while socket.readable().await.is_ok() {
                let mut packet = [0; 1500];
                if let Ok((length, asker)) = socket.try_recv_from(&mut packet)
                    && let Some(reply) =
                        dns::answer(&packet[..length], |host, wanted| keeper.look_up(host, wanted))
                {
                    // As on any network, a reply that does not fit is lost.
                    let _ = rustix::net::sendto(&socket, &reply, rustix::net::SendFlags::DONTWAIT, &asker);
                }
                tokio::task::coop::consume_budget().await;
            }
        });
        Ok(())
    }

    fn accept_redirected(&self, listener: OwnedFd) -> io::Result<()> {
        stream::forgo_pacing(&listener);
        let (listener, keeper) = (Arc::new(TcpListener::from_std(listener.into())?), self.keeper.clone());
        let clients = TableSource::Sandbox(self.link.clone());
        let accept = move || next_redirected(listener.clone());
        self.listen(clients, accept, move |(socket, wanted), connection, sent| {
            let keeper = keeper.clone();
            async move {
                let opening = Opening::transparent(keeper.host_at(*wanted.ip()), wanted.port());
                if let Some(client) = Client::Socket(socket).into_end() {
                    keeper.serve_until_denied(client, opening, &connection, sent).await;
                }
            }
        });
        Ok(())
    }

    /// Call this once the guest has been told of [`Self::guest_ports`].
    pub fn accept_from_guest(&self) {
        self.accept_on(self.first_ports());
    }

    fn accept_on(&self, ports: Vec<u16>) {
        for port in ports {
            let (proxy_ports, keeper) = (self.proxy_ports.clone(), self.keeper.clone());
            let accept = move || proxy_ports.clone().accept(port);
            let clients = TableSource::Sandbox(self.link.clone());
            self.listen(clients, accept, move |client: Client, connection, sent| {
                let keeper = keeper.clone();
                async move {
                    let Some(mut client) = client.into_end() else { return };
                    let opening = match port {
                        PROXY_PORT => proxy::read_opening(&mut client).await,
                        _ => Some(Opening::transparent(Host::Loopback, port)),
                    };
                    if let Some(opening) = opening {
                        keeper.serve_until_denied(client, opening, &connection, sent).await;
                    }
                }
            });
        }
    }

    /// Serves each accepted connection in a task of its own, until `accept` yields none.
    fn listen<C, A, S>(
        &self,
        clients: TableSource,
        accept: impl Fn() -> A + Send + Sync + 'static,
        serve: impl Fn(C, Arc<Connection>, watch::Receiver<()>) -> S + Send + Sync + 'static,
    ) where
        A: Future<Output = Option<(C, Ports)>> + Send + 'static,
        S: Future<Output = ()> + Send + 'static,
        C: Send + 'static,
    {
        let (connections, sending) =
            (Connections::new(clients, self.keeper.notices.clone()), self.sending.clone());
        let lane = self.lane.clone();
        let serve = move |client, connection| lane.run(serve(client, connection, sending.subscribe()));
        lock(&self.tasks).spawn(connections.serve(accept, serve));
    }

    /// Whether connections may be under way that [`Self::drain`] would wait for.
    pub fn carries_traffic(&self) -> bool {
        self.mode().is_some() || !lock(&self.published).is_empty()
    }

    /// Returns once the connections have seen what has happened so far, such as a new rule or a client's last bytes,
    /// and have left their warnings.
    pub async fn catch_up(&self) {
        self.lane.catch_up().await;
    }

    /// A program may send and exit at once, trusting the kernel to deliver. Here that is our job, so
    /// once the processes are gone, this waits for their last bytes to go out.
    pub async fn drain(&self) {
        // Lets the listeners take what is waiting for them.
        tokio::task::yield_now().await;
        self.catch_up().await;
        self.keeper.live.questions.close(|_, _| true);
        if tokio::time::timeout(DRAIN_TIMEOUT, self.sending.closed()).await.is_err() {
            self.keeper.notices.add(
                WarningKind::Network,
                "a connection was cut at the sandbox's end, before all that was sent on it had gone out",
            );
        }
    }

    pub fn stop(&self) {
        lock(&self.tasks).abort_all();
    }
}

/// The next connection, with the address that its client wanted.
async fn next_redirected(listener: Arc<TcpListener>) -> Option<((TcpStream, SocketAddrV4), Ports)> {
    loop {
        let (socket, client) = accept(listener.clone()).await;
        if let Ok(wanted) = rustix::net::sockopt::ip_original_dst(&socket) {
            return Some(((socket, wanted), Ports { local: client.port(), remote: wanted.port() }));
        }
    }
}

/// The socket belongs to no runtime, since it may be served on another.
async fn accept(listener: Arc<TcpListener>) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await.and_then(|(socket, client)| Ok((socket.into_std()?, client))) {
            Ok(accepted) => return accepted,
            // Out of descriptors, most likely. The connection waits in the queue until one is free.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}
