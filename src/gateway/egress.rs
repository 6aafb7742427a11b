//! A caller's SOCKS5 proxy (RFC 1928 and 1929), which carries all connections that its sandbox is allowed.
//!
//! The operator must allow the proxy's address too, so it leads nowhere that the sandbox could not get to by
//! speaking to the proxy itself. Nothing here falls back to a direct connection.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::dial::{Dialer, Route};
use super::egress_tls::EgressTls;
use super::gatekeeper::Gatekeeper;
use super::http::Form;
use super::local::is_own_address;
use super::opened::Io;
use super::{Gateway, Upstream};
use crate::error::{Error, ErrorCode, Result, describe};
use crate::policy::network::{Destination, Host, Network, Reach, is_loopback};
use crate::sync::lock;

const TIMEOUT: Duration = Duration::from_secs(30);
const SOCKS: u8 = 5;
const CONNECT: u8 = 1;
const NO_LOGIN: u8 = 0;
const PASSWORD: u8 = 2;
const LOGIN_VERSION: u8 = 1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

/// It holds a password, so it has no `Debug`.
pub(crate) struct EgressProxy {
    pub(super) address: Destination,
    /// The message with the user's name and password.
    login: Option<Vec<u8>>,
    tls: Option<EgressTls>,
}

/// With its length before it, if that fits a byte.
fn counted(text: &str) -> Option<Vec<u8>> {
    Some([&[u8::try_from(text.len()).ok()?][..], text.as_bytes()].concat())
}

fn admits(reach: Reach, address: IpAddr) -> bool {
    reach.admits(address) && (reach > Reach::Public || !is_own_address(address))
}

impl EgressProxy {
    pub fn new(
        address: Destination,
        login: Option<(&str, &str)>,
        tls: Option<EgressTls>,
        ceiling: &Network,
    ) -> Result<Self> {
        let message = |(user, password): (&str, &str)| {
            let message = || Some([vec![LOGIN_VERSION], counted(user)?, counted(password)?].concat());
            message().ok_or_else(|| {
                Error::invalid(
                    "the egress proxy's username or password is over 255 bytes; SOCKS5 takes no more",
                )
            })
        };
        let this = Self { address, login: login.map(message).transpose()?, tls };
        this.reach_under(ceiling).map(|_| this)
    }

    fn reach_under(&self, ceiling: &Network) -> Result<Reach> {
        let (address, port) = (&self.address, Some(self.address.port));
        if ceiling.opens(&address.host, port) {
            return Err(ErrorCode::PermissionDenied
                .because(format!(
                    "the operator has a secret or a request rule for {address}, which takes only HTTP"
                ))
                .advise("put the egress proxy on another host"));
        }
        ceiling.decide(&address.host, port).ok_or_else(|| {
            ErrorCode::PermissionDenied
                .because(format!("the egress proxy {address} is beyond what the operator allows"))
                .advise(format!("they can allow it with --allow-host {address}"))
        })
    }

    /// Refuses a name that leads nowhere, or out of bounds. Each connection checks that again.
    pub async fn check_address(&self, ceiling: &Network) -> Result<()> {
        let (address, reach) = (&self.address, self.reach_under(ceiling)?);
        let dialer = Dialer::new(Upstream::from_environment(ceiling)?);
        let route = dialer.route(address, |it| admits(reach, it)).await;
        match route {
            Ok(Route::Forbidden(found)) => Err(ErrorCode::PermissionDenied
                .because(format!(
                    "the egress proxy {address} is at {found}, which the operator has not allowed"
                ))
                .advise("they can allow that address and port with --allow-host")),
            Ok(_) => Ok(()),
            Err(_) => {
                Err(Error::invalid(format!("the egress proxy {address} does not resolve; check its name")))
            }
        }
    }

    /// A connection that leads to the destination, which the caller has found to be allowed.
    pub(super) async fn open(
        &self,
        keeper: &Gatekeeper,
        destination: &Destination,
    ) -> io::Result<(TcpStream, Form)> {
        let attempt = async {
            let mut socket = self.dial(keeper).await?;
            let Some(tls) = &self.tls else {
                self.negotiate(&mut socket, destination).await?;
                return Ok(socket);
            };
            let mut secured = tls.secure(socket, keeper).await?;
            self.negotiate(&mut secured, destination).await?;
            tls.as_socket(secured).await
        };
        let outcome = tokio::time::timeout(TIMEOUT, attempt).await;
        match outcome.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
            Ok(socket) => Ok((socket, Form::AsSent)),
            Err(error) => {
                Err(io::Error::other(format!("the egress proxy {}: {}", self.address, describe(&error))))
            }
        }
    }

    /// Under the operator's rules as they are now. The caller's own are for destinations only.
    async fn dial(&self, keeper: &Gatekeeper) -> io::Result<TcpStream> {
        let Destination { host, port } = &self.address;
        let forbidden = || io::Error::other("the operator does not allow its address");
        let reach = keeper.decide(host, Some(*port)).ok_or_else(forbidden)?;
        if let Some(opener) = &keeper.opener
            && opener.bypassed_by(keeper, host).await.is_some()
        {
            return Err(forbidden());
        }
        let route = keeper.dialer.route(&self.address, |it| admits(reach, it)).await?;
        if matches!(route, Route::Forbidden(_)) {
            return Err(forbidden());
        }
        let fields = || json!({"host": host.to_string(), "port": port, "decision": "allowed"});
        keeper.audit.record("connection", fields).map_err(|error| io::Error::other(error.to_string()))?;
        let (socket, form) = route.connect(&self.address).await?;
        if form != Form::AsSent {
            return Err(io::Error::other("the host's proxy gives no tunnel to that port"));
        }
        let _ = socket.set_nodelay(true);
        Ok(socket)
    }

    /// Reads no byte past the proxy's last answer, since what follows is the server's.
    async fn negotiate(&self, proxy: &mut impl Io, destination: &Destination) -> io::Result<()> {
        let not_socks = || io::Error::other("it does not speak SOCKS5");
        let greeting: &[u8] =
            if self.login.is_some() { &[SOCKS, 2, NO_LOGIN, PASSWORD] } else { &[SOCKS, 1, NO_LOGIN] };
        match (ask(proxy, greeting).await?, &self.login) {
            ([SOCKS, NO_LOGIN], _) => {}
            ([SOCKS, PASSWORD], Some(login)) => {
                let [_, status] = ask(proxy, login).await?;
                if status != 0 {
                    return Err(io::Error::other("it refused the username and password"));
                }
            }
            ([SOCKS, _], None) => return Err(io::Error::other("it wants a login")),
            ([SOCKS, _], Some(_)) => return Err(io::Error::other("it takes no login by password")),
            _ => return Err(not_socks()),
        }
        let (kind, host) = match &destination.host {
            Host::Address(IpAddr::V4(address)) => (IPV4, address.octets().to_vec()),
            Host::Address(IpAddr::V6(address)) => (IPV6, address.octets().to_vec()),
            name => (NAME, counted(&name.to_string()).ok_or(io::ErrorKind::InvalidInput)?),
        };
        let request = [vec![SOCKS, CONNECT, 0, kind], host, destination.port.to_be_bytes().to_vec()].concat();
        match ask(proxy, &request).await? {
            [SOCKS, 0] => {}
            [SOCKS, status] => return Err(io::Error::other(failure(status))),
            _ => return Err(not_socks()),
        }
        // A reserved byte, and then the address and the port that it has connected from.
        let length = match proxy.read_u16().await?.to_be_bytes() {
            [_, IPV4] => 4,
            [_, IPV6] => 16,
            [_, NAME] => usize::from(proxy.read_u8().await?),
            _ => return Err(not_socks()),
        };
        let mut rest = vec![0; length + 2];
        proxy.read_exact(&mut rest).await.map(drop)
    }
}

/// Returns the first two bytes of the answer.
async fn ask(proxy: &mut impl Io, message: &[u8]) -> io::Result<[u8; 2]> {
    proxy.write_all(message).await?;
    proxy.flush().await?;
    proxy.read_u16().await.map(u16::to_be_bytes).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => io::Error::other("it hung up without an answer in SOCKS5"),
        _ => error,
    })
}

fn failure(status: u8) -> String {
    match status {
        2 => "its rules forbid that destination".into(),
        3 | 4 | 6 => "it cannot reach that destination".into(),
        5 => "the destination refused its connection".into(),
        _ => format!("it failed with SOCKS5's status {status}"),
    }
}

impl Gatekeeper {
    /// To a proxy, the loopback would be its own. It is also the one place where secrets go without TLS.
    pub(super) fn egress_for(&self, host: &Host) -> Option<Arc<EgressProxy>> {
        lock(&self.egress).clone().filter(|_| !is_loopback(host))
    }
}

impl Gateway {
    /// Connections that are open keep their way.
    pub fn set_egress_proxy(&self, proxy: Option<EgressProxy>) {
        *lock(&self.keeper.egress) = proxy.map(Arc::new);
    }
}
