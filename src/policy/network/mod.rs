//! Where a sandbox may connect to, and the one function that decides it.

mod address;
mod assembly;
mod git_host;
mod host;
mod live;
mod narrowing;
mod path;
mod requests;
mod secret;

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use address::{Class, classify};
pub(crate) use assembly::SecretValues;
pub(crate) use git_host::GitHost;
pub(crate) use host::{Destination, Host, Name};
pub(crate) use live::{LiveRules, Verdict};
pub(crate) use narrowing::Narrowing;
pub(crate) use requests::RequestRule;
#[cfg(feature = "secrets")]
pub(crate) use requests::WEBSOCKET;
#[cfg(feature = "secrets")]
pub(crate) use secret::MAX_VALUE_BYTES;
pub(crate) use secret::{PLACEHOLDER_PREFIX, Secret, SecretFrom, SecretHosts, Source, Value, secret_name};

/// What a rule without a port allows.
pub(crate) const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Clone, Debug, Default, serde::Serialize)]
pub(crate) struct Network {
    /// Any public address, on any port.
    pub open: bool,
    /// With `open`: private addresses and the host's loopback too. No flag sets it.
    pub local: bool,
    /// With the hosts of the secrets and of the request rules.
    pub rules: Vec<Rule>,
    pub secrets: Vec<Secret>,
    pub requests: Vec<RequestRule>,
    /// A caller may have headers set for its hosts while the sandbox runs. No flag sets it.
    pub may_set_headers: bool,
    /// Those of the rules that only `tideyard allow --save` has given.
    pub saved: Vec<Rule>,
    /// How long a connection to any other host waits for the operator's answer.
    pub ask: Option<Duration>,
    /// The hosts that are denied at once all the same. An agent's profile and `tideyard deny --save` name them.
    pub unasked: Vec<Rule>,
}

/// One `--allow-host`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    pattern: Pattern,
    port: Option<u16>,
}

impl serde::Serialize for Rule {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Pattern {
    Exact(Host),
    Below(Name),
}

impl Pattern {
    fn parse(text: &str) -> Result<Self, &'static str> {
        match text.strip_prefix("*.") {
            _ if text == "*" => Err("--network allows every public address"),
            Some(parent) => Name::parse(parent).map(Self::Below),
            None if text.contains('*') => {
                Err("a wildcard stands for whole leading parts, as in *.example.com")
            }
            None => Host::parse(text).map(Self::Exact),
        }
    }

    fn matches(&self, host: &Host) -> bool {
        match self {
            Self::Exact(exact) => exact == host,
            Self::Below(parent) => matches!(host, Host::Name(name) if name.is_below(parent)),
        }
    }
}

/// The addresses that an allowed host may be dialled at. A later one includes more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// The gateway leaves out those that are the host's own.
    Public,
    /// The operator named this host, which may be a company's own.
    PublicOrPrivate,
    /// The host's loopback too.
    Local,
    /// The operator named the address itself.
    AsGiven,
}

impl Reach {
    pub fn admits(self, address: IpAddr) -> bool {
        match classify(address) {
            Class::Public => true,
            Class::Private => self >= Self::PublicOrPrivate,
            Class::Loopback => self >= Self::Local,
            Class::Metadata => self == Self::AsGiven,
            Class::Unusable => false,
        }
    }
}

impl Host {
    pub fn could_be_public(&self) -> bool {
        match self {
            Self::Loopback => false,
            Self::Name(_) => true,
            Self::Address(address) => Reach::Public.admits(*address),
        }
    }
}

impl Network {
    /// Where a sandbox finds the gateway as a proxy.
    pub const PROXY_PORT: u16 = 61080;

    pub fn is_on(&self) -> bool {
        self.open || !self.rules.is_empty() || self.ask.is_some()
    }

    pub fn asks_about(&self, host: &Host) -> bool {
        self.ask.is_some() && host.could_be_public() && !self.unasked.iter().any(|it| it.matches(host, None))
    }

    /// Every look-up, connection, SNI and Host header is put to this. Without a port, it asks about any.
    pub fn decide(&self, host: &Host, port: Option<u16>) -> Option<Reach> {
        let by_rule =
            self.rules.iter().filter(|rule| rule.matches(host, port)).map(|rule| match rule.pattern {
                Pattern::Exact(Host::Name(_)) => Reach::PublicOrPrivate,
                Pattern::Exact(_) => Reach::AsGiven,
                Pattern::Below(_) => Reach::Public,
            });
        let could_be_local = !matches!(host, Host::Address(address) if !Reach::Local.admits(*address));
        let local = (self.open && self.local && could_be_local).then_some(Reach::Local);
        by_rule.chain((self.open && host.could_be_public()).then_some(Reach::Public)).chain(local).max()
    }

    /// Whether the gateway reads the requests to this host, and so ends its TLS. Without a port, it asks about any.
    pub fn opens(&self, host: &Host, port: Option<u16>) -> bool {
        self.secrets.iter().any(|it| it.is_for(host, port)) || self.request_rules(host, port).next().is_some()
    }

    pub fn opens_any(&self) -> bool {
        !self.secrets.is_empty() || !self.requests.is_empty() || self.may_set_headers
    }

    /// The allowed ports of the host's loopback, each with the address that a sandbox finds it at.
    pub fn loopback_ports(&self) -> Vec<std::net::SocketAddrV4> {
        let address = |rule: &Rule| match rule.pattern {
            Pattern::Exact(Host::Loopback) => Some(std::net::Ipv4Addr::LOCALHOST),
            Pattern::Exact(Host::Address(IpAddr::V4(address))) => address.is_loopback().then_some(address),
            _ => None,
        };
        self.rules
            .iter()
            .filter_map(|rule| Some(std::net::SocketAddrV4::new(address(rule)?, rule.port?)))
            .collect()
    }

    /// The sandbox's ports that lead to the gateway where that is a proxy.
    pub fn proxy_ports(&self) -> Vec<u16> {
        let mut ports =
            Vec::from_iter(self.loopback_ports().iter().map(|it| it.port()).chain([Self::PROXY_PORT]));
        ports.sort_unstable();
        ports.dedup();
        ports
    }

    pub fn names_ipv6_address(&self) -> bool {
        self.rules.iter().any(|rule| matches!(rule.pattern, Pattern::Exact(Host::Address(IpAddr::V6(_)))))
    }
}

impl Rule {
    /// The narrowest rule that an operator could give for a destination, if there is one.
    pub fn allowing(host: &Host, port: Option<u16>) -> Option<Self> {
        let port = port.filter(|port| !WEB_PORTS.contains(port) || is_loopback(host));
        Self { pattern: Pattern::Exact(host.clone()), port }.checked().ok()
    }

    /// Without a port, it asks about any.
    pub fn matches(&self, host: &Host, port: Option<u16>) -> bool {
        self.pattern.matches(host) && port.is_none_or(|port| self.covers(port))
    }

    fn covers(&self, port: u16) -> bool {
        self.port.map_or(WEB_PORTS.contains(&port), |allowed| allowed == port)
    }

    fn checked(self) -> Result<Self, &'static str> {
        match &self.pattern {
            Pattern::Exact(host) if is_loopback(host) && self.port.is_none() => {
                Err("the host's loopback needs a port, as in localhost:5432")
            }
            Pattern::Exact(Host::Address(address)) if !Reach::AsGiven.admits(*address) => {
                Err("that address names no single host; for a server on this machine, write localhost:PORT")
            }
            Pattern::Below(parent) if Host::parse(parent.as_str()) == Ok(Host::Loopback) => {
                Err("write localhost:PORT, which includes its subdomains")
            }
            _ => Ok(self),
        }
    }
}

pub(crate) fn is_loopback(host: &Host) -> bool {
    matches!(host, Host::Loopback)
        || matches!(host, Host::Address(address) if classify(*address) == Class::Loopback)
}

impl FromStr for Rule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, port) = host::split_port(text)?;
        Self { pattern: Pattern::parse(host)?, port }.checked()
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pattern {
            Pattern::Exact(host) => write!(f, "{host}")?,
            Pattern::Below(parent) => write!(f, "*.{}", parent.as_str())?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

/// One `--publish`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Publication {
    /// 0 lets the kernel pick.
    pub host_port: u16,
    pub port: u16,
}

impl FromStr for Publication {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host_port, port) = text.split_once(':').unwrap_or((text, text));
        if port.contains(':') {
            return Err("write PORT or HOSTPORT:PORT; it is always published on the host's loopback");
        }
        Ok(Self {
            port: host::parse_port(port)?,
            host_port: if host_port == "0" { 0 } else { host::parse_port(host_port)? },
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn network(open: bool, rules: &[&str]) -> Network {
        Network {
            open,
            rules: rules.iter().map(|rule| rule.parse().unwrap()).collect(),
            ..Network::default()
        }
    }

    #[test]
    fn each_kind_of_rule_reaches_what_it_should() {
        let network =
            network(false, &["*.example.com", "Mirror.example.com.:8443", "localhost:5432", "10.0.0.7"]);
        for (host, port, expected) in [
            ("a.b.example.com", 443, Some(Reach::Public)),
            ("a.example.com", 8443, None),
            ("example.com", 443, None),
            ("evilexample.com", 443, None),
            ("mirror.example.com", 8443, Some(Reach::PublicOrPrivate)),
            ("mirror.example.com", 443, Some(Reach::Public)),
            ("[::1]", 5432, Some(Reach::AsGiven)),
            ("localhost", 80, None),
            ("[::ffff:10.0.0.7]", 80, Some(Reach::AsGiven)),
            ("10.0.0.8", 80, None),
        ] {
            assert_eq!(network.decide(&Host::parse(host).unwrap(), Some(port)), expected, "{host}:{port}");
        }
    }

    #[test]
    fn no_name_leads_to_the_loopback_or_to_a_clouds_credentials() {
        for address in
            ["127.0.0.2", "0.0.0.0", "::", "169.254.169.254", "::ffff:169.254.169.254", "fd00:ec2::254"]
        {
            assert!(!Reach::PublicOrPrivate.admits(address.parse().unwrap()), "{address}");
        }
    }

    proptest! {
        #[test]
        fn an_empty_list_allows_nothing(address: IpAddr, name in "[a-z]{1,8}\\.[a-z]{2,3}", port: Option<u16>) {
            for host in [address.into(), Host::parse(&name).unwrap(), Host::Loopback] {
                prop_assert_eq!(network(false, &[]).decide(&host, port), None);
            }
        }

        #[test]
        fn broad_grants_reach_public_addresses_only(address: IpAddr, port: u16) {
            let decision = network(true, &["*.com"]).decide(&address.into(), Some(port));
            prop_assert_eq!(decision, (classify(address) == Class::Public).then_some(Reach::Public));
        }

        #[test]
        fn the_suggested_flag_allows_what_was_denied(address: IpAddr, port in prop::sample::select(vec![80, 443, 8080])) {
            if let Some(rule) = Rule::allowing(&address.into(), Some(port)) {
                let reach = network(false, &[&rule.to_string()]).decide(&address.into(), Some(port));
                prop_assert!(reach.is_some_and(|reach| reach.admits(address)));
            }
        }
    }
}
