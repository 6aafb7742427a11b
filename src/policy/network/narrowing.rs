//! A caller's own rules for one sandbox. They apply on top of the operator's, so they can only take away.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Host, Network, Pattern, Reach, Rule};
use crate::error::{Error, ErrorCode, Result};

const MAX_ENTRIES: usize = 1024;

/// What is allowed beats what is denied, and what is neither is left to the operator's rules.
#[derive(Clone, Debug, Default)]
pub(crate) struct Narrowing {
    names: Vec<Pattern>,
    any_name: bool,
    allowed: Vec<IpNet>,
    denied: Vec<IpNet>,
}

fn range(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(|address| address.to_canonical().into()))
}

/// 0.0.0.0/0 stands for all traffic, IPv6 included.
fn is_all(range: &IpNet) -> bool {
    range.prefix_len() == 0 && range.addr().is_ipv4()
}

fn holds(ranges: &[IpNet], address: IpAddr) -> bool {
    ranges.iter().any(|range| is_all(range) || range.contains(&address.to_canonical()))
}

impl Narrowing {
    /// Entries are addresses and ranges, and those that allow may also be names and `*.` names. One that
    /// allows what `ceiling` does not is refused, since it could have no effect.
    pub fn new(allow: &[String], deny: &[String], ceiling: &Network) -> Result<Self> {
        if allow.len() + deny.len() > MAX_ENTRIES {
            return Err(Error::invalid(format!("a sandbox can have at most {MAX_ENTRIES} network rules")));
        }
        let mut this = Self::default();
        for entry in deny {
            let invalid = || Error::invalid(format!("cannot deny {entry:.300?}: give an address or a range"));
            this.denied.push(range(entry).ok_or_else(invalid)?);
        }
        for entry in allow {
            let is_possible = match range(entry) {
                Some(range) => {
                    this.allowed.push(range);
                    ceiling.reaches_into(range)
                }
                None if entry == "*" => {
                    this.any_name = true;
                    true
                }
                None => {
                    let invalid = |why| Error::invalid(format!("cannot allow {entry:.300?}: {why}"));
                    let pattern = Pattern::parse(entry).map_err(invalid)?;
                    this.names.push(pattern.clone());
                    ceiling.includes(&pattern)
                }
            };
            if !is_possible {
                return Err(ErrorCode::PermissionDenied
                    .because(format!("{entry} is beyond what the operator allows"))
                    .advise("they can allow a host with --allow-host, and all public ones with --network"));
            }
        }
        if this.allows_names() && !this.denies_all() {
            return Err(Error::invalid(
                "allowing a name has no effect unless the rest is denied; deny 0.0.0.0/0",
            ));
        }
        Ok(this)
    }

    pub fn allows_names(&self) -> bool {
        self.any_name || !self.names.is_empty()
    }

    pub fn denies_any(&self) -> bool {
        !self.denied.is_empty()
    }

    fn denies_all(&self) -> bool {
        self.denied.iter().any(is_all) && !self.allowed.iter().any(is_all)
    }

    fn names(&self, host: &Host) -> bool {
        (self.any_name && matches!(host, Host::Name(_))) || self.names.iter().any(|it| it.matches(host))
    }

    /// Whether a host is worth looking up. With all else denied, a name that was not given never is.
    pub fn admits(&self, host: &Host) -> bool {
        match host {
            Host::Name(_) => self.names(host) || !self.denies_all(),
            Host::Loopback => self.admits_at(host, std::net::Ipv4Addr::LOCALHOST.into()),
            Host::Address(address) => self.admits_at(host, *address),
        }
    }

    /// Whether a host may be dialled at this address of it.
    pub fn admits_at(&self, host: &Host, address: IpAddr) -> bool {
        self.names(host) || holds(&self.allowed, address) || !holds(&self.denied, address)
    }
}

impl Rule {
    /// On any port.
    pub fn shares_a_host_with(&self, other: &Self) -> bool {
        match (&self.pattern, &other.pattern) {
            (Pattern::Exact(host), pattern) | (pattern, Pattern::Exact(host)) => pattern.matches(host),
            (Pattern::Below(one), Pattern::Below(other)) => {
                one == other || one.is_below(other) || other.is_below(one)
            }
        }
    }
}

impl Network {
    fn reaches_into(&self, range: IpNet) -> bool {
        let names_one = |rule: &Rule| match rule.pattern {
            Pattern::Exact(Host::Address(address)) => range.contains(&address),
            Pattern::Exact(Host::Loopback) => range.contains(&IpAddr::from(std::net::Ipv4Addr::LOCALHOST)),
            _ => false,
        };
        let is_public = Reach::Public.admits(range.network()) || Reach::Public.admits(range.broadcast());
        range.prefix_len() == 0 || (self.open && is_public) || self.rules.iter().any(names_one)
    }

    fn includes(&self, pattern: &Pattern) -> bool {
        match pattern {
            Pattern::Exact(host) => self.decide(host, None).is_some(),
            Pattern::Below(name) => {
                let covers =
                    |own: &Pattern| matches!(own, Pattern::Below(it) if it == name || name.is_below(it));
                self.open || self.rules.iter().any(|rule| covers(&rule.pattern))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn narrowing(allow: &[&str], deny: &[&str], open: bool, rules: &[&str]) -> Result<Narrowing> {
        let own = |entries: &[&str]| Vec::from_iter(entries.iter().map(|it| it.to_string()));
        let rules = rules.iter().map(|rule| rule.parse().unwrap()).collect();
        Narrowing::new(&own(allow), &own(deny), &Network { open, rules, ..Network::default() })
    }

    #[test]
    fn allowing_beats_denying() {
        let rules = narrowing(&["*.a.test", "8.8.8.0/24"], &["0.0.0.0/0"], true, &[]).unwrap();
        for (host, expected) in [
            ("x.a.test", true),
            ("a.test", false),
            ("8.8.8.8", true),
            ("8.8.4.4", false),
            ("[2a00::1]", false),
            ("localhost", false),
        ] {
            assert_eq!(rules.admits(&Host::parse(host).unwrap()), expected, "{host}");
        }
    }

    #[test]
    fn a_name_does_not_lead_to_a_denied_address() {
        let (rules, host) =
            (narrowing(&[], &["8.8.8.8"], true, &[]).unwrap(), Host::parse("a.test").unwrap());
        assert!(rules.admits(&host) && rules.admits_at(&host, [8, 8, 4, 4].into()));
        assert!(!rules.admits_at(&host, [8, 8, 8, 8].into()));
        assert!(!rules.admits_at(&host, "::ffff:8.8.8.8".parse().unwrap()));
    }

    #[test]
    fn only_what_the_operator_allows_can_be_asked_for() {
        for (entry, open, expected) in [
            ("x.a.test", false, true),
            ("*.x.a.test", false, true),
            ("*.test", false, false),
            ("*.b.test", false, false),
            ("10.0.0.0/8", false, true),
            ("8.8.8.8", false, false),
            ("8.8.8.8", true, true),
            ("192.168.0.0/16", true, false),
            ("localhost", true, false),
        ] {
            let outcome = narrowing(&[entry], &["0.0.0.0/0"], open, &["*.a.test", "b.test", "10.0.0.7"]);
            assert_eq!(outcome.is_ok(), expected, "{entry}");
        }
    }
}
