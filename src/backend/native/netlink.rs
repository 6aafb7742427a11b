//! Builds the netlink messages that set up a sandbox's network namespace.

use std::net::Ipv4Addr;

/// A second address for `lo`: with 127.0.0.1 alone, `getaddrinfo` with `AI_ADDRCONFIG` finds nothing.
pub(super) const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const LOOPBACK_INDEX: u32 = 1;
pub(super) const CREATE: u16 = libc::NLM_F_CREATE as u16;

/// Messages for one `send`. None asks for an acknowledgement, so any reply is an error.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Messages(pub Vec<u8>);

impl std::fmt::Debug for Messages {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

impl Messages {
    pub fn push(&mut self, kind: u16, flags: u16, parts: &[&[u8]]) {
        const HEADER_BYTES: usize = 16;
        let body = parts.concat();
        self.0.extend(((HEADER_BYTES + body.len()) as u32).to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend((flags | libc::NLM_F_REQUEST as u16).to_ne_bytes());
        self.0.extend([0; 8]);
        self.0.extend(body);
    }
}

pub(super) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub(super) fn loopback() -> Messages {
    let (index, up) = (LOOPBACK_INDEX.to_ne_bytes(), (libc::IFF_UP as u32).to_ne_bytes());
    let mut messages = Messages::default();
    messages.push(libc::RTM_NEWLINK, 0, &[&[0; 4], &index, &up, &up]);
    let header = [libc::AF_INET as u8, 32, 0, libc::RT_SCOPE_UNIVERSE];
    messages.push(
        libc::RTM_NEWADDR,
        CREATE,
        &[&header, &index, &attribute(libc::IFA_LOCAL, &OWN_ADDRESS.octets())],
    );
    messages
}

/// Lets packets for anywhere get as far as the redirect rules.
pub(super) fn default_route() -> Messages {
    let header = [
        libc::AF_INET as u8,
        0,
        0,
        0,
        libc::RT_TABLE_MAIN,
        libc::RTPROT_BOOT,
        libc::RT_SCOPE_LINK,
        libc::RTN_UNICAST,
    ];
    let (device, source) = (
        attribute(libc::RTA_OIF, &LOOPBACK_INDEX.to_ne_bytes()),
        attribute(libc::RTA_PREFSRC, &OWN_ADDRESS.octets()),
    );
    let mut messages = Messages::default();
    messages.push(libc::RTM_NEWROUTE, CREATE, &[&header, &[0; 4], &device, &source]);
    messages
}
