//! The one parser of host names. What it returns is what is checked, logged and dialled.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Host {
    /// `localhost`, its subdomains, 127.0.0.1 and ::1.
    Loopback,
    Name(Name),
    /// Never an IPv4-mapped one.
    Address(IpAddr),
}

/// Lower-case ASCII labels without a final dot, which no resolver could read as an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Name(String);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Destination {
    pub host: Host,
    pub port: u16,
}

impl Name {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        if !name.is_ascii() {
            return Err("write an international name in its xn-- form");
        }
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
        };
        if name.len() > 253 || !name.split('.').all(is_label) {
            return Err("a host name is letters, digits and hyphens, with dots between its parts");
        }
        // The C library reads 0x7f.1, 2130706433 and 127.0.0.01 as addresses.
        let last = name.rsplit('.').next().unwrap_or_default();
        let is_hex =
            last.strip_prefix("0x").is_some_and(|digits| digits.bytes().all(|it| it.is_ascii_hexdigit()));
        if is_hex || last.bytes().all(|it| it.is_ascii_digit()) {
            return Err("write an address as four decimal numbers");
        }
        Ok(Self(name))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_below(&self, parent: &Self) -> bool {
        self.0.strip_suffix(&parent.0).is_some_and(|rest| rest.ends_with('.'))
    }
}

impl Host {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        if let Some(inner) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            return inner
                .parse::<Ipv6Addr>()
                .map(|it| IpAddr::V6(it).into())
                .or(Err("that is no IPv6 address"));
        }
        if let Ok(address) = text.parse::<IpAddr>() {
            return Ok(address.into());
        }
        let name = Name::parse(text)?;
        Ok(if name.0.rsplit('.').next() == Some("localhost") { Self::Loopback } else { Self::Name(name) })
    }

    /// Parses `HOST` or `HOST:PORT`.
    pub fn parse_authority(text: &str) -> Result<(Self, Option<u16>), &'static str> {
        let (host, port) = split_port(text)?;
        Ok((Self::parse(host)?, port))
    }
}

pub(super) fn split_port(text: &str) -> Result<(&str, Option<u16>), &'static str> {
    if text.contains('/') {
        return Err("give a host, as in api.example.com or api.example.com:8443, not a URL or a range");
    }
    match text.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']')) {
        Some((host, port)) => Ok((host, Some(parse_port(port)?))),
        None => Ok((text, None)),
    }
}

pub(super) fn parse_port(text: &str) -> Result<u16, &'static str> {
    let port = text.parse().ok().filter(|port| *port > 0 && !text.starts_with('+'));
    port.ok_or("a port is a number from 1 to 65535")
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        match address.to_canonical() {
            IpAddr::V4(Ipv4Addr::LOCALHOST) | IpAddr::V6(Ipv6Addr::LOCALHOST) => Self::Loopback,
            address => Self::Address(address),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Loopback => f.write_str("localhost"),
            Self::Name(name) => f.write_str(&name.0),
            Self::Address(IpAddr::V4(address)) => write!(f, "{address}"),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn number(value: u32) -> impl Strategy<Value = String> {
        prop::sample::select(vec![
            format!("{value}"),
            format!("0{value:o}"),
            format!("0x{value:x}"),
            format!("0X{value:X}"),
        ])
    }

    /// An address in each of the forms that `inet_aton` takes.
    fn spelling() -> impl Strategy<Value = (Ipv4Addr, String)> {
        (any::<u32>(), 0usize..4, any::<bool>()).prop_flat_map(|(bits, leading, final_dot)| {
            let mut parts: Vec<_> =
                bits.to_be_bytes()[..leading].iter().map(|byte| number((*byte).into())).collect();
            parts.push(number(bits & u32::MAX >> (8 * leading)));
            parts.prop_map(move |parts| {
                (Ipv4Addr::from_bits(bits), parts.join(".") + if final_dot { "." } else { "" })
            })
        })
    }

    proptest! {
        #[test]
        fn an_address_is_never_taken_for_a_name((address, text) in spelling()) {
            prop_assert!(Host::parse(&text).ok().is_none_or(|host| host == IpAddr::V4(address).into()));
        }

        #[test]
        fn what_is_printed_parses_to_the_same_host(text in r"[a-fA-F0-9x:\.\[\]%@_\\ \x00-]{0,12}") {
            if let Ok(host) = Host::parse(&text) {
                prop_assert!(!host.to_string().contains(['%', '@', '\\', ' ', '\0']));
                prop_assert_eq!(Host::parse(&host.to_string()), Ok(host));
            }
        }
    }

    #[test]
    fn every_name_of_the_loopback_is_one_host() {
        for text in ["LocalHost.", "app.localhost", "127.0.0.1", "[::1]", "::1", "[::ffff:7f00:1]"] {
            assert_eq!(Host::parse(text), Ok(Host::Loopback), "{text}");
        }
    }
}
