//! What `tideyard agent` knows of a coding agent. `agents.toml` explains each key, and has the built-in
//! profiles.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use serde::Deserialize;
use serde_json::Value;

use super::network::{Network, Rule, secret_name};
use super::{Config, Policy, Settings};
use crate::error::{Error, Result, suggestion};

const BUILT_IN: &str = include_str!("agents.toml");

/// The keys of `[agents.NAME]` that are no sandbox flags.
pub(super) const PROFILE_KEYS: &[&str] = &[
    "args",
    "commands-without-args",
    "files",
    "install",
    "installed-at",
    "instructions",
    "login",
    "moved",
    "own-providers",
    "passed",
    "plain-commands",
    "program",
    "project-settings",
    "providers",
    "settings",
    "shown",
    "unasked-hosts",
    "variables",
    "variables-in",
];

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Profile {
    pub program: Option<String>,
    pub installed_at: Vec<String>,
    /// The command that installs it.
    pub install: Option<String>,
    pub args: Vec<String>,
    /// First arguments that ask no model, and so need no key and none of `args`.
    pub plain_commands: Vec<String>,
    /// First arguments that start a session, and cannot follow `args`.
    pub commands_without_args: Vec<String>,
    pub providers: BTreeMap<String, Provider>,
    pub own_providers: Option<OwnProviders>,
    /// It calls them by itself at each start, and does without them.
    pub unasked_hosts: Vec<Parsed<Rule>>,
    /// Where the user's variables are looked up, in order: `environment`, or `FILE[#PATH]`.
    pub variables_in: Vec<String>,
    pub passed: Vec<String>,
    pub variables: BTreeMap<String, String>,
    /// Where the host has a path of the home, if the variable that this starts with is set.
    pub moved: BTreeMap<Below, String>,
    pub settings: BTreeMap<Below, SettingsFile>,
    pub files: BTreeMap<Below, String>,
    /// The agent reads the first that exists.
    pub instructions: Vec<Below>,
    pub shown: Vec<Below>,
    pub project_settings: Vec<Below>,
    pub login: Option<Login>,
}

impl Profile {
    pub fn built_in() -> Result<BTreeMap<String, Self>> {
        let profiles: toml::Table = BUILT_IN.parse().map_err(Error::internal)?;
        BTreeMap::deserialize(profiles).map_err(Error::internal)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Provider {
    pub host: Option<Parsed<Rule>>,
    pub keys: Vec<Variable>,
    /// The variables that name a base URL, which takes the host's place.
    pub url: Vec<Variable>,
    pub needs_key: Option<bool>,
}

/// Where the agent's settings define further providers, and the paths of the fields in each.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct OwnProviders {
    pub at: Vec<String>,
    /// The setting that picks one, and so turns the built-in ones off.
    pub chosen: Option<String>,
    pub url: String,
    pub key: Option<String>,
    pub key_variable: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct SettingsFile {
    pub only: Option<Vec<String>>,
    pub without: Vec<String>,
    pub set: serde_json::Map<String, Value>,
    pub with_key: serde_json::Map<String, Value>,
    pub with_login: serde_json::Map<String, Value>,
    /// What to set if the user's file lacks a key.
    pub unless: BTreeMap<String, serde_json::Map<String, Value>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Login {
    /// Each is a link to the shared directory, unless `variable` tells the agent of that directory.
    pub files: Vec<Below>,
    pub variable: Option<Variable>,
    pub hosts: Vec<Parsed<Rule>>,
    pub how: Option<String>,
    /// Once there is a login, the agent is given no key.
    pub beats_key: bool,
}

/// A relative path that cannot leave its directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Below(pub String);

impl TryFrom<String> for Below {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_plain = Path::new(&text).components().all(|part| matches!(part, Component::Normal(_)));
        match is_plain && !text.is_empty() && !text.starts_with('~') && !text.contains('\0') {
            true => Ok(Self(text)),
            false => {
                Err(format!("{text:.64?} must be a relative path without `~` or `..`, as in .name/skills"))
            }
        }
    }
}

impl Below {
    pub fn path(&self) -> &Path {
        Path::new(&self.0)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Variable(pub String);

impl TryFrom<String> for Variable {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let name = secret_name(&text).ok();
        // The text may be a key that was put where its variable's name belongs.
        name.map(Self).ok_or("expected a variable's name: letters, digits and underscores".into())
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Parsed<T>(pub T);

impl<'de, T: std::str::FromStr<Err: std::fmt::Display>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(serde::de::Error::custom)
    }
}

/// One `[agents.NAME]`.
#[derive(Debug, Default)]
pub(super) struct Section {
    pub settings: Settings,
    /// Each key replaces that of a built-in profile of the same name.
    pub profile: toml::Table,
}

/// A profile, with what the user's variables and files say about it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Agent {
    pub name: String,
    pub profile: Profile,
    /// The user's variables that come along.
    pub passed: BTreeMap<String, String>,
    /// The variable that has the key for the first of the profile's providers that is in use, and its base URL.
    pub key: Option<String>,
    pub url: Option<String>,
    pub has_login: bool,
    /// The flags that reach its providers.
    pub grants: Settings,
}

impl Agent {
    pub fn sets(&self, variable: &str) -> bool {
        let for_login = self.profile.login.as_ref().and_then(|it| it.variable.as_ref());
        self.profile.variables.contains_key(variable)
            || self.passed.contains_key(variable)
            || for_login.is_some_and(|it| it.0 == variable)
    }
}

impl Config {
    pub(crate) fn agent_profile(&self, name: &str) -> Result<Profile> {
        let mut built_in: toml::Table = BUILT_IN.parse().map_err(Error::internal)?;
        let own = self.file.agents.get(name);
        if let Some(file) =
            self.file().filter(|it| own.is_some() && self.policy.untrusted().trusted(it).is_none())
        {
            return Err(Error::invalid(format!(
                "[agents.{name}] is in {}, which a sandbox can write, and a profile decides where your keys go",
                file.display()
            ))
            .advise("move it to ~/.config/tideyard/config.toml"));
        }
        let mut table = match built_in.remove(name) {
            Some(toml::Value::Table(table)) => table,
            _ if own.is_some() => toml::Table::new(),
            _ => {
                let (name, known) = (format!("{name:.64}"), self.agent_names());
                let guess = suggestion(&name, known.iter().map(String::as_str));
                return Err(Error::invalid(format!(
                    "there is no agent `{name}` (there are: {})",
                    known.join(", ")
                ))
                .advise(format!("[agents.NAME] in the config file adds one{guess}")));
            }
        };
        table.extend(own.iter().flat_map(|it| it.profile.clone()));
        table.try_into().map_err(Error::internal)
    }

    pub(crate) fn agent_names(&self) -> Vec<String> {
        let built_in = BUILT_IN.parse::<toml::Table>().unwrap_or_default().into_iter().map(|(name, _)| name);
        let names = std::collections::BTreeSet::from_iter(built_in.chain(self.file.agents.keys().cloned()));
        names.into_iter().collect()
    }

    /// The operator's settings, all layers together.
    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The same config for this agent, whose grants are the lowest layer.
    pub(crate) fn with_agent(&self, agent: Agent, program: Option<&Path>, flags: &Settings) -> Result<Self> {
        let settings = Settings::clone(&self.settings).over(agent.grants.clone());
        flags.refuse_unused_secret_flags(&settings)?;
        let config = Self::from_settings(settings, self.file.clone())?;
        let own = agent.profile.unasked_hosts.iter().map(|it| it.0.clone());
        let unasked = own.chain(self.policy.network.unasked.iter().cloned()).collect();
        Ok(config.with_saved_hosts(self.policy.network.saved.clone()).derive(|policy| Policy {
            programs: Vec::from_iter(program.map(Into::into)),
            network: Network { unasked, ..policy.network.clone() },
            agent: Some(agent.into()),
            ..policy.clone()
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_profile_is_valid_and_could_be_written_in_a_config_file() {
        let config = Config::builder().build().unwrap();
        assert_eq!(config.agent_names(), ["aider", "claude", "codex", "gemini", "opencode"]);
        for (name, table) in BUILT_IN.parse::<toml::Table>().unwrap() {
            config.agent_profile(&name).unwrap();
            assert!(table.as_table().unwrap().keys().all(|key| PROFILE_KEYS.contains(&key.as_str())));
        }
    }
}
