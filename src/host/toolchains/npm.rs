//! Where the user's npm gets packages from.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use super::logins::{WITHHELD_FROM_IMAGE, without_logins};
use super::npmrc::{assignment, from_variables, is_source};
use super::read_trusted;
use crate::error::Result;
use crate::policy::network::SecretValues;
use crate::policy::paths::{self, Untrusted, expand_home};

const OTHERS: &[&str] = &["_auth", "ca", "ca[]", "cert", "key", "legacy-peer-deps", "strict-ssl"];
/// Settings that name a file, with or without a host before them.
const FILES: &[&str] = &["cafile", "certfile", "keyfile"];

/// Holds credentials.
#[derive(Default)]
pub(crate) struct Registry {
    /// The later of two counts, except in a list.
    settings: Vec<(String, String)>,
    /// What to write in the installer's directory, by name.
    pub files: BTreeMap<String, Vec<u8>>,
    /// The settings that could not be followed, and why.
    pub caveats: Vec<String>,
}

fn variable(setting: &str) -> Option<PathBuf> {
    let name = format!("npm_config_{setting}");
    [name.to_uppercase(), name].iter().find_map(env::var_os).map(PathBuf::from)
}

impl Registry {
    /// `npx` is the host's. Takes nothing from a file that a sandbox could have written.
    pub fn read(untrusted: &Untrusted, npx: Option<&Path>) -> Self {
        let prefix =
            variable("prefix").or_else(|| Some(npx?.parent()?.canonicalize().ok()?.parent()?.into()));
        let global = variable("globalconfig").or(prefix.map(|it| it.join("etc/npmrc")));
        let user = variable("userconfig").or(paths::home().map(|it| it.join(".npmrc")));
        let mut this = Self::default();
        for file in [Some("/etc/npmrc".into()), global, user].into_iter().flatten() {
            let text = read_trusted(untrusted, &file).and_then(|it| String::from_utf8(it).ok());
            let lines = text.iter().flat_map(|text| text.trim_start_matches('\u{feff}').lines());
            lines.filter_map(assignment).for_each(|(name, value)| this.add(&name, value, untrusted));
        }
        from_variables().for_each(|(name, value)| this.add(&name, value, untrusted));
        this
    }

    pub fn add(&mut self, name: &str, mut value: String, untrusted: &Untrusted) {
        if FILES.contains(&name.rsplit(':').next().unwrap_or(name)) {
            let Some(contents) = read_trusted(untrusted, &expand_home(value.as_ref())) else {
                return self
                    .caveats
                    .push(format!("{value} is not used: it is missing, or a sandbox could write it"));
            };
            value = format!("npm-{}.pem", self.files.len());
            self.files.insert(value.clone(), contents);
        } else if ["proxy", "https-proxy"].contains(&name) {
            return self
                .caveats
                .push(format!("npm's `{name}` setting is not used: set HTTPS_PROXY for Tideyard"));
        } else if !(is_source(name)
            || OTHERS.contains(&name)
            || name.starts_with("//")
            || name.starts_with("fetch-"))
        {
            return;
        }
        self.settings.retain(|(other, _)| other != name || name.ends_with("[]"));
        self.settings.push((name.into(), value));
    }

    pub fn is_empty(&self) -> bool {
        self.settings.is_empty()
    }

    /// Leaves out each setting that holds a secret, and says why. A source must not make way for the public one,
    /// so that is an error.
    pub fn withhold_secrets(&mut self, secrets: &SecretValues) -> Result<Vec<String>> {
        let mut reasons = Vec::new();
        for (name, value) in std::mem::take(&mut self.settings) {
            match secrets.refuse_in(&format!("npm's `{name}`"), &format!("{name}={value}")) {
                Ok(()) => self.settings.push((name, value)),
                Err(error) if is_source(&name) => return Err(error),
                Err(error) => reasons.push(format!("a setting is left out: {error}")),
            }
        }
        self.caveats.extend(reasons.iter().cloned());
        Ok(reasons)
    }

    /// Leaves out every token, password and key, for an npm that could be anybody's.
    pub fn withhold_logins(&mut self) {
        let is_login = |name: &str| name.starts_with("//") || ["_auth", "key", "keyfile"].contains(&name);
        let harmless = self.settings.iter().filter(|(name, _)| !is_login(name));
        let kept = Vec::from_iter(harmless.map(|(name, value)| (name.clone(), without_logins(value))));
        self.files.retain(|file, _| kept.iter().any(|(_, value)| value == file));
        self.caveats.extend((kept != self.settings).then(|| WITHHELD_FROM_IMAGE.to_owned()));
        self.settings = kept;
    }

    /// The settings that tell one source of packages from another.
    pub fn sources(&self) -> String {
        let sources: BTreeMap<_, _> =
            self.settings.iter().filter(|(name, _)| is_source(name)).cloned().collect();
        sources.into_iter().map(|(name, value)| format!("{name}={} ", value.trim_end_matches('/'))).collect()
    }

    /// As a file for npm.
    pub fn npmrc(&self) -> String {
        let line = |(name, value): &(String, String)| match value.as_str() {
            "true" | "false" => format!("{name}={value}\n"),
            _ => format!("{name}={}\n", serde_json::Value::from(value.as_str())),
        };
        self.settings.iter().map(line).collect()
    }
}
