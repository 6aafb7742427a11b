//! Keeps a host with request rules from being reached under its address, or under another name.

use std::net::IpAddr;

use tokio::net::TcpStream;

use super::Opener;
use crate::gateway::gatekeeper::Gatekeeper;
use crate::policy::network::{Destination, Host, RequestRule, WEB_PORTS, is_loopback};
use crate::sync::lock;

const MAX_ADDRESSES: usize = 4096;

fn has_rules(keeper: &Gatekeeper, host: &Host) -> bool {
    keeper.network.request_rules(host, None).next().is_some()
}

impl Opener {
    /// The host with rules that `host` is the address of, or a name for the address of.
    pub async fn bypassed_by(&self, keeper: &Gatekeeper, host: &Host) -> Option<Host> {
        let mut ruled = keeper.network.requests.iter().filter_map(RequestRule::known_host);
        match host {
            _ if keeper.network.requests.is_empty() || is_loopback(host) || has_rules(keeper, host) => None,
            Host::Address(address) => self.ruled_host_at(keeper, *address).await,
            _ if !ruled.clone().any(|it| matches!(it, Host::Address(_))) => None,
            _ => {
                let addresses = keeper.dialer.known_addresses(host).await;
                ruled.find(|it| matches!(it, Host::Address(address) if addresses.contains(address)))
            }
        }
    }

    /// A name that only `--network` allows may be the sandbox's own, and point at a host with rules. It may as
    /// well be that host's neighbour, so it is not denied but opened, and its `Host` is checked.
    pub(super) async fn may_be_alias(
        &self,
        keeper: &Gatekeeper,
        Destination { host, port }: &Destination,
        server: &TcpStream,
    ) -> bool {
        let network = &keeper.network;
        if network.requests.is_empty() || network.rules.iter().any(|rule| rule.matches(host, Some(*port))) {
            return false;
        }
        // Any address may be one of a wildcard's hosts.
        if matches!(host, Host::Address(_)) {
            return WEB_PORTS.contains(port) && network.requests.iter().any(RequestRule::is_wildcard);
        }
        // The peer may be the host's proxy, and the name's answer may have changed since the dial.
        let peer = server.peer_addr().map(|it| it.ip());
        for address in keeper.dialer.known_addresses(host).await.into_iter().chain(peer) {
            if self.ruled_host_at(keeper, address).await.is_some() {
                return true;
            }
        }
        false
    }

    /// A wildcard's hosts cannot be listed, and a name's addresses change.
    pub(super) async fn note_address(&self, keeper: &Gatekeeper, Destination { host, .. }: &Destination) {
        if matches!(host, Host::Name(_)) && has_rules(keeper, host) {
            let addresses = keeper.dialer.known_addresses(host).await;
            let mut known = lock(&self.ruled_addresses);
            let room = MAX_ADDRESSES.saturating_sub(known.len());
            known.extend(addresses.into_iter().take(room).map(|it| (it.to_canonical(), host.clone())));
        }
    }

    async fn ruled_host_at(&self, keeper: &Gatekeeper, address: IpAddr) -> Option<Host> {
        let address = address.to_canonical();
        if let Some(host) = lock(&self.ruled_addresses).get(&address) {
            return Some(host.clone());
        }
        let look_up = |host: Host| async move {
            keeper.dialer.known_addresses(&host).await.contains(&address).then_some(host)
        };
        let hosts = Vec::from_iter(keeper.network.requests.iter().filter_map(RequestRule::known_host));
        futures_util::future::join_all(hosts.into_iter().map(look_up)).await.into_iter().flatten().next()
    }
}
