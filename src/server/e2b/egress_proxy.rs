//! E2B's `network.egressProxy`: a SOCKS5 proxy of the caller's for all that a sandbox sends out.
//!
//! If the proxy fails, so does the connection. Only an allowed port of the host's loopback is reached directly. The
//! password is stored with the sandbox and never shown. An update that leaves the proxy out removes it.

use super::reply::{Refusal, Reply};
use crate::e2b_wire::control::{self, ProxyTls};
use crate::gateway::{EgressProxy, EgressTls};
use crate::policy::network::{Destination, Host, Network};

fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|it| !it.is_empty())
}

pub fn parse(network: Option<&control::Network>, ceiling: &Network) -> Reply<Option<EgressProxy>> {
    let Some(proxy) = network.and_then(|it| it.egress_proxy.as_ref()) else { return Ok(None) };
    // The message leaves out the value, which may hold a password.
    let Ok((host, Some(port))) = Host::parse_authority(&proxy.address) else {
        return Err(Refusal::invalid(
            "the egress proxy's `address` is not HOST:PORT; write it as proxy.example.com:1080, without a scheme or \
             a login",
        ));
    };
    let login = match (given(&proxy.username), given(&proxy.password)) {
        (None, Some(_)) => {
            return Err(Refusal::invalid("the egress proxy has a `password` alone; add its `username`"));
        }
        (user, password) => user.map(|user| (user, password.unwrap_or_default())),
    };
    let tls = match proxy.tls.as_ref().map(|it| (it.enabled, given(&it.server_name), given(&it.ca_cert))) {
        Some((true, name, roots)) => Some(EgressTls::new(name.unwrap_or(&host.to_string()), roots)?),
        None | Some((false, None, None)) => None,
        Some(_) => {
            return Err(Refusal::invalid("the egress proxy's `tls` has settings, but is off; set `enabled`"));
        }
    };
    Ok(Some(EgressProxy::new(Destination { host, port }, login, tls, ceiling)?))
}

/// For a proxy that a caller has just named. A stored sandbox resumes even if its proxy's name no longer resolves.
pub async fn check(network: Option<&control::Network>, ceiling: &Network) -> Reply<()> {
    let Some(proxy) = parse(network, ceiling)? else { return Ok(()) };
    Ok(proxy.check_address(ceiling).await?)
}

/// As a sandbox's details have it: without the password and the CA.
pub fn shown(proxy: control::EgressProxy) -> control::EgressProxy {
    control::EgressProxy {
        password: None,
        tls: proxy.tls.map(|it| ProxyTls { ca_cert: None, ..it }),
        ..proxy
    }
}
