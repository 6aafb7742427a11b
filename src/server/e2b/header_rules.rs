//! E2B's `network.rules`: headers that the gateway sets on a sandbox's HTTPS requests.
//!
//! A rule allows no host, and the operator's `--allow-request` still binds. An update replaces all rules, but a
//! connection that was made while its host had none stays without. Since rules can come at any time, every sandbox
//! that has a network trusts the gateway's CA.
//!
//! A rule may also be for a sibling's port, by the name that `get_host` gives, which may have this server's port in it.
//!
//! No rule can set `Host`, a length, or a header that overrides the method or the path.

use std::collections::BTreeMap;

use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::reply::{Refusal, Reply};
use super::secrets::{BY_NAME, RANDOMIZED, Store};
use crate::e2b_wire::control::Rules;
use crate::gateway::{self, Hidden};
use crate::policy::network::{Destination, Host, Network, Rule};

const IDENTITY_TOKEN: &str = "${e2b.identity.";
/// Another port of the same host may carry something other than HTTP.
const HTTPS_PORT: u16 = 443;
const REDACTED: &str = "[redacted]";
const MAX_DOMAINS: usize = 64;
const MAX_HEADERS: usize = 64;
const MAX_VALUE_BYTES: usize = 8 << 10;
/// With the secrets' values in it.
const MAX_FILLED_BYTES: usize = 64 << 10;
/// A shorter value would be found all over ordinary responses.
const MIN_SCRUBBED_BYTES: usize = 4;

pub struct HeaderRules {
    /// The most specific first, since one alone applies.
    domains: Vec<(Domain, Vec<(HeaderName, String)>)>,
    secrets: Store,
}

/// What a rule is for.
struct Domain {
    hosts: Rule,
    port: u16,
    /// All names below `localhost` are one host to the gateway, so each request's own name must be this one.
    site: Option<String>,
}

impl Domain {
    /// `own` is what follows `PORT-ID.` in the name of a sandbox's port.
    fn parse(text: &str, ceiling: &Network, own: &str) -> Reply<Self> {
        let lower = text.to_ascii_lowercase();
        let is_sibling = lower.ends_with(&format!(".{}", own.to_ascii_lowercase()));
        let hosts =
            text.parse::<Rule>().ok().filter(|_| is_sibling || !text.contains(':')).ok_or_else(|| {
                Refusal::invalid(format!("{text:.128?} is no domain; write api.example.com or *.example.com"))
            })?;
        let (name, port) = lower.split_once(':').unwrap_or((lower.as_str(), ""));
        let port = port.parse().unwrap_or(HTTPS_PORT);
        let site = hosts.matches(&Host::Loopback, None).then(|| name.to_owned());
        let forbid =
            |why: &str| Err(Refusal::new(StatusCode::FORBIDDEN, format!("{lower} can have no rule: {why}")));
        if site.is_some() && ceiling.decide(&Host::Loopback, Some(port)).is_none() {
            return forbid(&format!(
                "sandboxes cannot reach each other; the operator can allow that with --listen {port} --allow-host {hosts}"
            ));
        }
        if !ceiling.open && !ceiling.rules.iter().any(|allowed| allowed.shares_a_host_with(&hosts)) {
            return forbid(
                "it is beyond what the operator allows; they can allow it with --allow-host or --network",
            );
        }
        // A value of the caller's that overlaps the operator's in a response would keep that from being scrubbed.
        if ceiling.secrets.iter().flat_map(|it| &it.hosts).any(|own| own.shares_a_host_with(&hosts)) {
            return forbid("the operator has a --secret or a --git-credential there; use that");
        }
        Ok(Self { hosts, port, site })
    }

    /// Without a port, it asks about any.
    fn is_at(&self, host: &Host, port: Option<u16>) -> bool {
        self.hosts.matches(host, None) && port.is_none_or(|port| port == self.port)
    }

    fn is_for(&self, site: &str) -> bool {
        self.site.as_ref().is_none_or(|own| own.eq_ignore_ascii_case(site))
    }
}

impl HeaderRules {
    pub fn new(rules: Option<&Rules>, ceiling: &Network, own_domain: &str, secrets: &Store) -> Reply<Self> {
        let mut domains = BTreeMap::new();
        for (domain, rules) in rules.into_iter().flatten() {
            let invalid = |why: &str| Refusal::invalid(format!("the rules for {domain:.128?}: {why}"));
            let parsed = Domain::parse(domain, ceiling, own_domain)?;
            let mut headers = Vec::<(HeaderName, String)>::new();
            for (name, value) in
                rules.iter().filter_map(|it| it.transform.as_ref()?.headers.as_ref()).flatten()
            {
                if value.contains(IDENTITY_TOKEN) {
                    return Err(Refusal::unsupported("workload identity (`iam`)"));
                }
                let (name, value) = header(name, value).map_err(|why| invalid(&why))?;
                if let Some(at) = headers.iter().position(|(earlier, _)| *earlier == name)
                    && (headers.remove(at).1.contains(RANDOMIZED) || value.contains(RANDOMIZED))
                {
                    return Err(invalid(&format!(
                        "{name} has a randomized placeholder, so it cannot repeat"
                    )));
                }
                headers.push((name, value));
                if headers.len() > MAX_HEADERS {
                    return Err(invalid(&format!("a domain has at most {MAX_HEADERS} headers")));
                }
            }
            let name = parsed.site.clone().unwrap_or_else(|| parsed.hosts.to_string());
            let order = (domain.starts_with('*'), std::cmp::Reverse(name.len()), name);
            if domains.insert(order, (parsed, headers)).is_some() {
                return Err(invalid("that domain is there twice"));
            }
            if domains.len() > MAX_DOMAINS {
                return Err(Refusal::invalid(format!(
                    "a sandbox has rules for at most {MAX_DOMAINS} domains"
                )));
            }
        }
        Ok(Self { domains: domains.into_values().collect(), secrets: secrets.clone() })
    }

    pub fn is_empty(&self) -> bool {
        self.domains.is_empty()
    }

    fn headers_for(&self, Destination { host, port }: &Destination, site: &str) -> &[(HeaderName, String)] {
        let found = self.domains.iter().find(|(it, _)| it.is_at(host, Some(*port)) && it.is_for(site));
        found.map_or(&[], |(_, headers)| headers)
    }

    /// The secrets of the siblings other than `site`. Each sibling answers to more than one spelling of its name, and
    /// could echo an earlier request under any.
    fn hidden_for_siblings(&self, Destination { host, port }: &Destination, site: &str) -> Vec<Hidden> {
        let others = self.domains.iter().filter(|(it, _)| it.is_at(host, Some(*port)) && !it.is_for(site));
        let placeholders = others
            .flat_map(|(_, headers)| headers)
            .flat_map(|(_, value)| pieces(value))
            .filter_map(|it| it.1);
        let values = placeholders.flat_map(|it| self.secrets.values_of(it));
        let scrubbed = values.filter(|value| value.len() >= MIN_SCRUBBED_BYTES);
        scrubbed.map(|value| Hidden { value, placeholder: REDACTED.into() }).collect()
    }
}

impl gateway::HeaderRules for HeaderRules {
    fn opens(&self, host: &Host, port: Option<u16>) -> bool {
        let mut domains = self.domains.iter().filter(|(it, _)| it.is_at(host, port));
        match host {
            Host::Loopback => domains.any(|(_, headers)| !headers.is_empty()),
            _ => domains.next().is_some_and(|(_, headers)| !headers.is_empty()),
        }
    }

    fn apply(
        &self,
        destination: &Destination,
        site: &str,
        headers: &mut HeaderMap,
    ) -> Result<Vec<Hidden>, String> {
        let mut hidden = Vec::new();
        for (name, configured) in self.headers_for(destination, site) {
            let is_set = !configured.contains(RANDOMIZED) || headers.get_all(name).iter().eq([configured]);
            headers.remove(name);
            let mut filled = String::new();
            for (text, placeholder) in pieces(configured) {
                filled += text;
                let Some(placeholder) = placeholder else { continue };
                let values = self.secrets.values_of(placeholder);
                if is_set {
                    let missing =
                        || format!("a secret that the rule for {name} names does not exist; create it");
                    filled += values.first().ok_or_else(missing)?;
                }
                if filled.len() > MAX_FILLED_BYTES {
                    return Err(format!("with its secrets, {name} is longer than 64 KiB"));
                }
                // A server can echo what an earlier request has sent. One that did not know a randomized
                // placeholder must not learn it that way.
                let shown = if is_set { placeholder } else { REDACTED };
                let scrubbed = values.into_iter().filter(|value| value.len() >= MIN_SCRUBBED_BYTES);
                hidden.extend(scrubbed.map(|value| Hidden { value, placeholder: shown.into() }));
            }
            if is_set {
                let mut value = HeaderValue::try_from(filled).map_err(|error| error.to_string())?;
                value.set_sensitive(true);
                headers.insert(name, value);
            }
        }
        hidden.extend(self.hidden_for_siblings(destination, site));
        Ok(hidden)
    }
}

/// As a sandbox's details have them: in lower case, and without the headers that hold a randomized placeholder.
pub fn shown(rules: Rules) -> Rules {
    let mut rules = Rules::from_iter(rules.into_iter().map(|(domain, rules)| (domain.to_lowercase(), rules)));
    for headers in rules.values_mut().flatten().filter_map(|it| it.transform.as_mut()?.headers.as_mut()) {
        headers.retain(|_, value| !value.contains(RANDOMIZED));
    }
    rules
}

fn header(name: &str, value: &str) -> Result<(HeaderName, String), String> {
    let name = HeaderName::try_from(name).map_err(|_| format!("{name:.64?} is no header's name"))?;
    if gateway::steers_request(&name) {
        return Err(format!("{name} decides how a request is routed or framed, so no rule can set it"));
    }
    if value.len() > MAX_VALUE_BYTES || HeaderValue::from_str(value).is_err() {
        return Err(format!("the value of {name} must be one line of at most 8 KiB"));
    }
    Ok((name, value.trim_matches([' ', '\t']).into()))
}

/// Each stretch of plain text, with the placeholder that follows it.
fn pieces(value: &str) -> impl Iterator<Item = (&str, Option<&str>)> {
    value.split_inclusive('}').map(|piece| match piece.rfind(BY_NAME).filter(|_| piece.ends_with('}')) {
        Some(at) => (&piece[..at], Some(&piece[at..])),
        None => (piece, None),
    })
}
