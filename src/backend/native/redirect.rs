//! The nftables rules that bring a sandbox's connections and DNS queries to the gateway's sockets.
//!
//! One listener serves every address and port, and leaves the sandbox's own ports free. The rules
//! only steer: without them the namespace has no way out at all.

use std::net::{Ipv4Addr, SocketAddrV4};

use super::netlink::{CREATE, Messages, OWN_ADDRESS, attribute};
use crate::policy::network::Network;

/// Both are bound before any of the sandbox's own programs runs, unless its first host is allowed later.
pub(super) const QUERIES: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 53);
pub(super) const CONNECTIONS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1021);

const TABLE: &[u8] = b"tideyard\0";
const CHAIN: &[u8] = b"output\0";
const REGISTER: i32 = libc::NFT_REG_1;

/// Where the gateway listens in place of [`CONNECTIONS`], as a proxy. It refuses a policy with a lower port.
pub(super) fn proxies(network: &Network) -> Vec<SocketAddrV4> {
    let ports = network.proxy_ports().into_iter().filter(|port| *port >= 1024);
    ports.map(|port| SocketAddrV4::new(Ipv4Addr::LOCALHOST, port)).collect()
}

/// In nft's own words:
///
/// ```text
/// type nat hook output priority -100
/// udp dport 53 redirect to :53
/// ip daddr ADDRESS tcp dport PORT redirect to :1021    # for each allowed port of the host's loopback
/// ip daddr != 127.0.0.0/8 ip daddr != 198.18.0.1 meta l4proto tcp redirect to :1021
/// ```
pub(super) fn rules(loopback_ports: &[SocketAddrV4]) -> Messages {
    let (tcp, udp) = (|| protocol(libc::IPPROTO_TCP), || protocol(libc::IPPROTO_UDP));
    let mut rules = vec![[udp(), port(QUERIES.port()), redirect(QUERIES)].concat()];
    for allowed in loopback_ports {
        rules.push(
            [
                tcp(),
                address(libc::NFT_CMP_EQ, &allowed.ip().octets()),
                port(allowed.port()),
                redirect(CONNECTIONS),
            ]
            .concat(),
        );
    }
    let elsewhere =
        [address(libc::NFT_CMP_NEQ, &[127]), address(libc::NFT_CMP_NEQ, &OWN_ADDRESS.octets())].concat();
    rules.push([tcp(), elsewhere, redirect(CONNECTIONS)].concat());

    let mut messages = Messages::default();
    let batch = [0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8];
    messages.push(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, &[&batch]);
    let mut add = |kind: i32, attributes: &[Vec<u8>]| {
        let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
        let header = [libc::NFPROTO_IPV4 as u8, 0, 0, 0];
        messages.push(
            kind,
            CREATE | libc::NLM_F_APPEND as u16,
            &[&header, &attribute(1, TABLE), &attributes.concat()],
        );
    };
    add(libc::NFT_MSG_NEWTABLE, &[]);
    let hook = nested(4, &[number(1, libc::NF_INET_LOCAL_OUT), number(2, libc::NF_IP_PRI_NAT_DST)]);
    add(libc::NFT_MSG_NEWCHAIN, &[attribute(3, CHAIN), hook, attribute(7, b"nat\0")]);
    for expressions in rules {
        add(libc::NFT_MSG_NEWRULE, &[attribute(2, CHAIN), nested(4, &[expressions])]);
    }
    messages.push(libc::NFNL_MSG_BATCH_END as u16, 0, &[&batch]);
    messages
}

// The attribute numbers here and above are those of the NFTA_* lists in linux/netfilter/nf_tables.h.

fn number(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &attributes.concat())
}

fn expression(name: &std::ffi::CStr, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[attribute(1, name.to_bytes_with_nul()), nested(2, attributes)])
}

fn compare(load: Vec<u8>, operator: i32, value: &[u8]) -> Vec<u8> {
    [load, expression(c"cmp", &[number(1, REGISTER), number(2, operator), nested(3, &[attribute(1, value)])])]
        .concat()
}

fn field(header: i32, offset: i32, operator: i32, value: &[u8]) -> Vec<u8> {
    let load = [number(1, REGISTER), number(2, header), number(3, offset), number(4, value.len() as i32)];
    compare(expression(c"payload", &load), operator, value)
}

fn protocol(protocol: i32) -> Vec<u8> {
    field(libc::NFT_PAYLOAD_NETWORK_HEADER, 9, libc::NFT_CMP_EQ, &[protocol as u8])
}

/// Compares the leading bytes of the destination address.
fn address(operator: i32, prefix: &[u8]) -> Vec<u8> {
    field(libc::NFT_PAYLOAD_NETWORK_HEADER, 16, operator, prefix)
}

fn port(port: u16) -> Vec<u8> {
    field(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, libc::NFT_CMP_EQ, &port.to_be_bytes())
}

fn redirect(to: SocketAddrV4) -> Vec<u8> {
    let port = nested(2, &[attribute(1, &to.port().to_be_bytes())]);
    [expression(c"immediate", &[number(1, REGISTER), port]), expression(c"redir", &[number(1, REGISTER)])]
        .concat()
}
