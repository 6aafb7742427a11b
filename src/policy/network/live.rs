//! A running sandbox's rules: those that it started with, and what the operator has allowed and denied since.

use super::{Host, Network, Pattern, Reach, Rule};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Allow,
    Deny,
}

#[derive(Debug)]
pub(crate) struct LiveRules {
    /// With every rule that was allowed at any time.
    network: Network,
    /// The oldest first, and each rule once.
    changes: Vec<(Verdict, Rule)>,
}

impl LiveRules {
    pub fn new(network: Network) -> Self {
        Self { network, changes: Vec::new() }
    }

    pub fn change(&mut self, verdict: Verdict, rule: Rule) {
        if verdict == Verdict::Allow && !self.network.rules.contains(&rule) {
            self.network.rules.push(rule.clone());
        }
        self.changes.retain(|(_, known)| *known != rule);
        self.changes.push((verdict, rule));
    }

    /// [`Network::decide`], after the changes.
    pub fn decide(&self, host: &Host, port: Option<u16>) -> Option<Reach> {
        self.network.decide(host, port).filter(|_| !self.denies(host, port))
    }

    /// A denial without a port is for every port. Only a later rule that is no wider makes an exception to it,
    /// so that allowing `*.example.com` does not bring back a name that was denied.
    pub fn denies(&self, host: &Host, port: Option<u16>) -> bool {
        self.changes.iter().enumerate().any(|(at, (verdict, denied))| {
            let excepts = |(verdict, later): &(Verdict, Rule)| {
                *verdict == Verdict::Allow
                    && later.pattern.matches(host)
                    && later.pattern.is_within(&denied.pattern)
                    && port.is_none_or(|port| later.covers(port))
            };
            *verdict == Verdict::Deny
                && denied.pattern.matches(host)
                && (denied.port.is_none() || denied.port == port)
                && !self.changes[at..].iter().any(excepts)
        })
    }

    /// The rules that allow, but for those that were taken back.
    pub fn allowed(&self) -> impl Iterator<Item = &Rule> {
        self.network.rules.iter().filter(|rule| match &rule.pattern {
            Pattern::Exact(host) => !self.denies(host, rule.port),
            Pattern::Below(_) => !self.changes.contains(&(Verdict::Deny, (*rule).clone())),
        })
    }

    /// Those that lead to the gateway. One that was denied again still does.
    pub fn loopback_ports(&self) -> Vec<std::net::SocketAddrV4> {
        self.network.loopback_ports()
    }
}

impl Rule {
    /// Whether it allows all of the hosts that `denied` names, on some port that is denied.
    pub fn beats(&self, denied: &Self) -> bool {
        denied.pattern.is_within(&self.pattern) && denied.port.is_none_or(|port| self.covers(port))
    }
}

impl Pattern {
    fn is_within(&self, outer: &Self) -> bool {
        match (self, outer) {
            (Self::Exact(host), _) => outer.matches(host),
            (Self::Below(name), Self::Below(parent)) => name == parent || name.is_below(parent),
            (Self::Below(_), Self::Exact(_)) => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_yields_only_to_a_later_rule_that_is_no_wider() {
        for (changes, port, expected) in [
            ("+a.b.test", 443, true),
            ("+a.b.test", 8443, false),
            ("+a.b.test:8443 -a.b.test", 8443, false),
            ("+a.b.test -a.b.test:80", 443, true),
            ("+a.b.test -*.test", 443, false),
            ("-*.test +a.b.test", 443, true),
            ("-*.test +*.b.test", 443, true),
            ("-a.b.test +*.b.test", 443, false),
            ("+a.b.test -a.b.test +a.b.test", 443, true),
            ("+a.b.test -a.b.test +a.b.test:8443", 443, false),
        ] {
            let mut rules = LiveRules::new(Network::default());
            for change in changes.split(' ') {
                let verdict = if change.starts_with('+') { Verdict::Allow } else { Verdict::Deny };
                rules.change(verdict, change[1..].parse().unwrap());
            }
            let decision = rules.decide(&Host::parse("a.b.test").unwrap(), Some(port));
            assert_eq!(decision.is_some(), expected, "{changes} on {port}");
        }
    }
}
