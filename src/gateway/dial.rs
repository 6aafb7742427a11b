//! Resolves an allowed name once, vets the answer, and dials what was vetted.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::{OnceCell, Semaphore};
use tokio::task::JoinSet;

use super::http::Form;
use super::upstream::{Proxy, Upstream};
use crate::policy::network::{Destination, Host, Name};
use crate::sync::lock;

/// A package manager opens many connections to one host at once. They share one look-up.
const ANSWER_LIFETIME: Duration = Duration::from_secs(10);
const MAX_ANSWERS: usize = 1024;
/// Each takes a thread, and those serve every sandbox.
const CONCURRENT_LOOKUPS: usize = 8;
/// How long one address gets before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Behind a proxy, the host's resolver may never answer for outside names.
const PROXIED_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

type Answer = Arc<OnceCell<Vec<IpAddr>>>;

pub(super) struct Dialer {
    upstream: Upstream,
    /// With the network off, the host's proxy is not looked for until a host is allowed.
    late_upstream: OnceLock<Upstream>,
    answers: Mutex<HashMap<Name, (Instant, Answer)>>,
    lookups: Semaphore,
}

pub(super) enum Route<'a> {
    Direct(Vec<IpAddr>),
    Proxy(&'a Proxy),
    /// The name leads to this address, which its rule does not admit.
    Forbidden(IpAddr),
}

impl Dialer {
    pub fn new(upstream: Upstream) -> Self {
        let (late_upstream, answers) = Default::default();
        Self { upstream, late_upstream, answers, lookups: Semaphore::new(CONCURRENT_LOOKUPS) }
    }

    pub fn replace_upstream(&self, upstream: Upstream) {
        let _ = self.late_upstream.set(upstream);
    }

    pub async fn route(
        &self,
        destination: &Destination,
        admits: impl Fn(IpAddr) -> bool,
    ) -> io::Result<Route<'_>> {
        if let Some(proxy) = self.late_upstream.get().unwrap_or(&self.upstream).proxy_for(destination) {
            let forbidden = self.forbidden_address(&destination.host, admits).await;
            return Ok(forbidden.map_or(Route::Proxy(proxy), Route::Forbidden));
        }
        let addresses = self.addresses(&destination.host).await?;
        let (admitted, others): (Vec<_>, Vec<_>) = addresses.into_iter().partition(|it| admits(*it));
        Ok(others
            .first()
            .filter(|_| admitted.is_empty())
            .map_or(Route::Direct(admitted), |it| Route::Forbidden(*it)))
    }

    /// A proxy wants the name, and picks the address. This finds what we can see to be wrong.
    pub async fn forbidden_address(&self, host: &Host, admits: impl Fn(IpAddr) -> bool) -> Option<IpAddr> {
        self.known_addresses(host).await.into_iter().find(|address| !admits(*address))
    }

    /// Those that can be learnt without a long wait.
    pub async fn known_addresses(&self, host: &Host) -> Vec<IpAddr> {
        let answer = tokio::time::timeout(PROXIED_LOOKUP_TIMEOUT, self.addresses(host)).await;
        answer.ok().and_then(Result::ok).unwrap_or_default()
    }

    async fn addresses(&self, host: &Host) -> io::Result<Vec<IpAddr>> {
        let name = match host {
            Host::Loopback => return Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]),
            Host::Address(address) => return Ok(vec![*address]),
            Host::Name(name) => name,
        };
        let answer = {
            let mut answers = lock(&self.answers);
            if answers.len() >= MAX_ANSWERS {
                answers.clear();
            }
            let (asked, answer) =
                answers.entry(name.clone()).or_insert_with(|| (Instant::now(), Answer::default()));
            if asked.elapsed() > ANSWER_LIFETIME {
                (*asked, *answer) = (Instant::now(), Answer::default());
            }
            answer.clone()
        };
        let look_up = || async {
            let _turn = self.lookups.acquire().await;
            io::Result::Ok(tokio::net::lookup_host((name.as_str(), 0)).await?.map(|it| it.ip()).collect())
        };
        answer.get_or_try_init(look_up).await.cloned()
    }
}

impl Route<'_> {
    pub async fn connect(self, destination: &Destination) -> io::Result<(TcpStream, Form)> {
        let attempt = async {
            match self {
                Self::Direct(addresses) => Ok((race(&addresses, destination.port).await?, Form::AsSent)),
                Self::Proxy(proxy) => proxy.open(destination).await,
                Self::Forbidden(_) => Err(io::ErrorKind::PermissionDenied.into()),
            }
        };
        tokio::time::timeout(CONNECT_TIMEOUT, attempt).await.map_err(|_| io::ErrorKind::TimedOut)?
    }
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if address.ip().is_loopback() {
        super::stream::forgo_pacing(&socket);
    }
    socket.connect(address).await
}

/// The program inside saw one address, so the falling back from a dead one is up to us.
async fn race(addresses: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    let (mut attempts, mut untried, mut failure) = (JoinSet::new(), addresses.iter(), None);
    loop {
        if let Some(address) = untried.next() {
            attempts.spawn(connect(SocketAddr::new(*address, port)));
        }
        tokio::select! {
            attempt = attempts.join_next() => match attempt.transpose()? {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(error)) => _ = failure.get_or_insert(error),
                None => return Err(failure.unwrap_or_else(|| io::ErrorKind::NotFound.into())),
            },
            () = tokio::time::sleep(HEAD_START), if untried.len() > 0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_connection_on_the_loopback_is_not_paced_whatever_the_hosts_default() {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let stream = connect(listener.local_addr().unwrap()).await.unwrap();
        assert_eq!(rustix::net::sockopt::tcp_congestion(&stream).unwrap(), "reno");
    }
}
