//! Rules for requests. A host that has any gets only the requests that one of them allows.

use std::fmt;
use std::str::FromStr;

use super::path::{Glob, Segments};
use super::{Destination, Host, Network, Pattern, Rule, WEB_PORTS, is_loopback};

/// The method that rules know a WebSocket's handshake by. It is a GET, but anything may be sent after it.
pub(crate) const WEBSOCKET: &str = "WEBSOCKET";

/// One `--allow-request`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RequestRule {
    /// Empty for any.
    methods: Vec<String>,
    pub host: Rule,
    path: Glob,
}

impl RequestRule {
    /// A host's other ports lead to the same data, but those of the loopback are different servers.
    fn binds(&self, host: &Host, port: Option<u16>) -> bool {
        self.host.matches(host, port.filter(|_| is_loopback(host)))
    }

    pub fn binds_all_of(&self, rule: &Rule) -> bool {
        match &rule.pattern {
            Pattern::Exact(host) => self.binds(host, rule.port),
            wildcard => *wildcard == self.host.pattern,
        }
    }

    pub fn shares_port_with(&self, rule: &Rule) -> bool {
        WEB_PORTS.into_iter().chain(rule.port).any(|port| rule.covers(port) && self.host.covers(port))
    }

    /// The one machine that it is about, unless it is for a wildcard or the loopback.
    pub fn known_host(&self) -> Option<Host> {
        match &self.host.pattern {
            Pattern::Exact(host) if !is_loopback(host) => Some(host.clone()),
            _ => None,
        }
    }

    pub fn is_wildcard(&self) -> bool {
        matches!(self.host.pattern, Pattern::Below(_))
    }
}

impl Network {
    /// Without a port, it asks about any.
    pub fn request_rules(&self, host: &Host, port: Option<u16>) -> impl Iterator<Item = &RequestRule> {
        self.requests.iter().filter(move |rule| rule.binds(host, port))
    }

    /// Every request to a host that is opened is put to this. The error says why not, and what would allow it.
    pub fn decide_request(&self, destination: &Destination, method: &str, path: &str) -> Result<(), String> {
        let (host, port) = (&destination.host, Some(destination.port));
        let (rules, segments) = (Vec::from_iter(self.request_rules(host, port)), Segments::parse(path));
        let allows = |rule: &&RequestRule| {
            rule.host.matches(host, port)
                && (rule.methods.is_empty() || rule.methods.iter().any(|it| it == method))
                && (rule.path.matches_all() || segments.as_ref().is_ok_and(|it| rule.path.matches(it)))
        };
        if rules.is_empty() || rules.iter().any(allows) {
            return Ok(());
        }
        let rules = Vec::from_iter(rules.iter().map(|rule| format!("'{rule}'"))).join(", ");
        let remedy = match (segments, Rule::allowing(host, port)) {
            (Err(fault), _) => format!(", and its path has {fault}"),
            (Ok(_), Some(host)) if !path.contains(['\'', '*']) && path.len() <= 200 => {
                format!("; start Tideyard with --allow-request '{method:.20} {host}{path}' to allow it")
            }
            (Ok(_), _) => "; another --allow-request can allow it".into(),
        };
        Err(format!("--allow-request allows only {rules}{remedy}"))
    }
}

impl FromStr for RequestRule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const USAGE: &str = "write 'METHOD HOST/PATH', as in 'GET,HEAD api.example.com/v1/**'";
        let (methods, target) =
            text.trim().rsplit_once(' ').filter(|_| !text.contains("://")).ok_or(USAGE)?;
        let (host, path) = target.split_at(target.find('/').ok_or("add a path; /** stands for all")?);
        let method = |name: &str| match name.trim().to_ascii_uppercase() {
            name if name == "CONNECT" => Err("no rule could bind what a CONNECT carries; use --allow-host"),
            name if !name.is_empty() && name.bytes().all(|it| it.is_ascii_uppercase() || it == b'-') => {
                Ok(name)
            }
            _ => Err(USAGE),
        };
        let methods = match methods.trim() {
            "*" => Vec::new(),
            list => list.split(',').map(method).collect::<Result<_, _>>()?,
        };
        Ok(Self { methods, host: host.parse()?, path: Glob::parse(path)? })
    }
}

impl fmt::Display for RequestRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let methods = if self.methods.is_empty() { "*".into() } else { self.methods.join(",") };
        write!(f, "{methods} {}{}", self.host, self.path.as_str())
    }
}

impl serde::Serialize for RequestRule {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
