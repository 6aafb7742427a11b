//! Works out which hosts an agent needs, and with which keys, from the user's variables and settings.

use std::collections::BTreeMap;
use std::ffi::OsStr;

use serde_json::Value;

use super::keys::{MIN_KEY_BYTES, is_passed};
use super::{UserFiles, document, login};
use crate::error::{Error, Result};
use crate::policy::Config;
use crate::policy::agent::{Agent, OwnProviders, Profile};
use crate::policy::network::{self, Host, Rule, SecretFrom, SecretHosts, Source, secret_name};

/// What full-screen programs go by, besides `TERM`.
const TERMINAL_VARIABLES: &[&str] = &[
    "COLORFGBG",
    "COLORTERM",
    "EDITOR",
    "FORCE_COLOR",
    "NO_COLOR",
    "TERM_PROGRAM",
    "TERM_PROGRAM_VERSION",
    "VISUAL",
];

/// An agent, and what the operator should hear about it.
pub(crate) struct Found {
    pub agent: Agent,
    /// There is a key, a login, or a server that may need neither.
    pub can_ask_model: bool,
    pub warnings: Vec<String>,
}

/// A provider that the agent's own settings define.
#[derive(Default)]
struct Own {
    url: Option<String>,
    keys: Vec<String>,
}

struct Search<'a> {
    config: &'a Config,
    variables: BTreeMap<String, String>,
    found: Found,
}

/// A command that `is_plain` may be one that logs in, which a key must not get in the way of.
pub(crate) fn find(config: &Config, name: &str, profile: &Profile, is_plain: bool) -> Result<Found> {
    let files = UserFiles::new(profile, config.policy.untrusted());
    let has_login = !config.policy.home.is_fresh && login::exists(name, profile)?;
    let agent = Agent { name: name.into(), profile: profile.clone(), has_login, ..Agent::default() };
    let found =
        Found { agent, can_ask_model: has_login || profile.providers.is_empty(), warnings: Vec::new() };
    let mut search = Search { config, variables: variables(&files, profile)?, found };

    let (mut own, is_own_chosen) = match &profile.own_providers {
        Some(place) => search.own_providers(&files, place)?,
        None => Default::default(),
    };
    let uses_login = has_login && profile.login.as_ref().is_some_and(|it| it.beats_key);
    for (id, provider) in profile.providers.iter().filter(|_| !is_own_chosen && !uses_login) {
        let mut own = own.remove(id).unwrap_or_default();
        own.keys.extend(provider.keys.iter().map(|it| it.0.clone()));
        let named = provider.url.iter().find_map(|it| Some((&it.0, search.variable(&it.0)?)));
        let (origin, url) = match own.url {
            Some(url) => (format!("the base URL of the provider {id}"), Some(url)),
            None => named.clone().map(|(name, url)| (name.clone(), Some(url))).unwrap_or_default(),
        };
        let server = url.as_deref().map(server).transpose();
        let server = server.map_err(|cause| Error::invalid(format!("{origin}: {cause}")))?;
        let keys = search.available(own.keys);
        let is_used = url.is_some() || !keys.is_empty() || provider.needs_key == Some(false);
        let usual = provider.host.as_ref().map(|host| (host.0.clone(), true));
        if let Some(server) = server.or(usual).filter(|_| is_used) {
            let agent = &mut search.found.agent;
            agent.passed.extend(named.map(|(name, url)| (name.clone(), url)));
            if agent.key.is_none() {
                (agent.key, agent.url) = (keys.first().cloned(), url);
            }
            search.allow(server, &keys)?;
        }
    }
    for (id, Own { url, keys }) in own {
        match url.as_deref().map(server) {
            Some(Ok(server)) => search.allow(server, &search.available(keys))?,
            Some(Err(cause)) => search.found.warnings.push(format!("the provider {id} is left out: {cause}")),
            None => {}
        }
    }

    let Search { variables, mut found, .. } = search;
    found.agent.key.take_if(|_| is_plain);
    if is_plain || (found.agent.key.is_none() && !is_own_chosen) {
        found
            .agent
            .grants
            .allow_host
            .extend(profile.login.iter().flat_map(|it| &it.hosts).map(|it| it.0.clone()));
    }
    let comes_along = |(name, value): &(String, String)| {
        is_passed(&profile.passed, name, value) || is_passed(TERMINAL_VARIABLES, name, value)
    };
    found.agent.passed.extend(variables.into_iter().filter(comes_along));
    Ok(found)
}

/// A setting such as `openai-api-key` counts as the variable `OPENAI_API_KEY`.
fn variables(files: &UserFiles<'_>, profile: &Profile) -> Result<BTreeMap<String, String>> {
    let mut all = BTreeMap::new();
    let sources = profile.variables_in.iter().map(String::as_str);
    for source in sources.chain(profile.variables_in.is_empty().then_some("environment")).rev() {
        let mut add = |name: &str, value: &str| {
            if !value.trim().is_empty() {
                let name = if source == "environment" {
                    name.into()
                } else {
                    name.to_ascii_uppercase().replace('-', "_")
                };
                all.insert(name, value.trim().to_owned());
            }
        };
        if source == "environment" {
            crate::host::toolchains::text_variables().for_each(|(name, value)| add(&name, &value));
            continue;
        }
        match files.setting(source)? {
            Some(Value::String(text)) => {
                text.lines().filter_map(document::assignment).for_each(|(name, value)| add(name, value));
            }
            Some(Value::Object(fields)) => {
                fields.iter().for_each(|(name, value)| add(name, value.as_str().unwrap_or_default()));
            }
            _ => {}
        }
    }
    Ok(all)
}

/// The rule for a base URL, and whether the gateway can put a key into requests there.
fn server(url: &str) -> Result<(Rule, bool), &'static str> {
    let (is_secure, rest) = match url.split_once("://") {
        Some(("https", rest)) => (true, rest),
        Some(("http", rest)) => (false, rest),
        _ => return Err("a base URL starts with https:// or http://"),
    };
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    if authority.contains('@') {
        return Err("the URL holds a login, which the sandbox would see; put that in the key's variable");
    }
    let (host, port) = Host::parse_authority(authority)?;
    let rule = Rule::allowing(&host, port.or(Some(if is_secure { 443 } else { 80 })));
    Ok((rule.ok_or("no sandbox may reach that address")?, is_secure || host == Host::Loopback))
}

impl Search<'_> {
    /// The operator's `--env` beats the user's own.
    fn variable(&self, name: &str) -> Option<String> {
        let given = self.config.policy.env.get(OsStr::new(name)).map(|it| it.to_string_lossy().into());
        given.or_else(|| self.variables.get(name).cloned())
    }

    fn has_own_source(&self, key: &str) -> bool {
        self.config.settings().secret_from.iter().any(|it| it.name == key)
    }

    fn available(&self, mut keys: Vec<String>) -> Vec<String> {
        keys.retain(|key| self.variable(key).is_some() || self.has_own_source(key));
        keys
    }

    /// Also returns whether the settings pick one of them. A key that is written out gets a variable's name here.
    fn own_providers(
        &mut self,
        files: &UserFiles<'_>,
        place: &OwnProviders,
    ) -> Result<(BTreeMap<String, Own>, bool)> {
        let mut all = BTreeMap::new();
        for address in &place.at {
            let Some(Value::Object(providers)) = files.setting(address)? else { continue };
            for (id, provider) in &providers {
                let field = |path: Option<&String>| document::find(provider, path?.split('/'))?.as_str();
                let named = |text: &str| Some(text.strip_prefix("{env:")?.strip_suffix('}')?.to_owned());
                let mut url = field(Some(&place.url)).map(String::from);
                if let Some(name) = url.as_deref().and_then(named) {
                    url = self.variable(&name);
                    self.found
                        .agent
                        .passed
                        .extend(url.clone().filter(|it| server(it).is_ok()).map(|it| (name, it)));
                }
                let mut keys = Vec::from_iter(field(place.key_variable.as_ref()).map(String::from));
                match field(place.key.as_ref()).map(|key| (key, named(key))) {
                    Some((_, Some(name))) => keys.push(name),
                    Some((key, None)) if key.len() >= MIN_KEY_BYTES && !key.starts_with('{') => {
                        let id = id.to_ascii_uppercase().replace(|it: char| !it.is_ascii_alphanumeric(), "_");
                        keys.push(format!("PROVIDER_{id}_KEY"));
                        self.variables.extend(keys.last().map(|name| (name.clone(), key.into())));
                    }
                    _ => {}
                }
                keys.retain(|it| secret_name(it).is_ok());
                all.insert(id.clone(), Own { url, keys });
            }
        }
        let chosen = place.chosen.as_ref().map(|it| files.setting(it)).transpose()?.flatten();
        let is_chosen = chosen.is_some_and(|it| it.as_str().is_some_and(|id| all.contains_key(id)));
        Ok((all, is_chosen))
    }

    fn allow(&mut self, (rule, takes_secrets): (Rule, bool), keys: &[String]) -> Result<()> {
        self.found.can_ask_model = true;
        self.found.agent.grants.allow_host.push(rule.clone());
        for key in keys.iter().filter(|key| !self.config.policy.env.contains_key(OsStr::new(key))) {
            let value = self.variables.get(key).filter(|_| !self.has_own_source(key));
            if let Some(dummy) = value.filter(|it| it.len() < MIN_KEY_BYTES) {
                self.found.agent.passed.insert(key.clone(), dummy.clone());
            } else if takes_secrets {
                let grants = &mut self.found.agent.grants;
                grants.secret.push(SecretHosts { name: key.clone(), hosts: vec![rule.clone()] });
                if let Some(value) = value.filter(|it| std::env::var(key).as_ref() != Ok(it)) {
                    let value = network::Value::new(value.as_bytes());
                    let value = value.map_err(|cause| Error::invalid(format!("{key}: {cause}")))?;
                    grants.secret_from.push(SecretFrom { name: key.clone(), source: Source::Given(value) });
                }
            } else {
                self.found.warnings.push(format!(
                    "{key} is not sent to {rule}, since that would be over plain HTTP; use https://, or let the \
                     sandbox see the key with --env {key}"
                ));
            }
        }
        Ok(())
    }
}
