//! All that an operator has set: a sandbox's policy, and what is about no one sandbox.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::OnceCell;

use super::file::ConfigFile;
use super::network::{Network, Rule};
use super::{IsolationLevel, Policy, PolicyBuilder, Settings};

/// What a sandbox may do. The default is an empty workspace, the system's programs and the user's
/// toolchains, and no network.
// The library exports it as `Policy`.
#[derive(Clone)]
pub struct Config {
    pub(crate) policy: Arc<Policy>,
    pub(crate) fleet: FleetLimits,
    pub(crate) credentials: Credentials,
    /// Present for `--checkpoint`. The first launch fills it, with its checkpoint's name and the lock that
    /// keeps that from `clean`.
    pub(crate) first_checkpoint: Option<Arc<OnceCell<FirstCheckpoint>>>,
    /// What it was made from, so that a template can be laid over that.
    pub(super) settings: Arc<Settings>,
    pub(super) file: Arc<ConfigFile>,
}

type FirstCheckpoint = (String, Option<File>);

/// What a server's callers may have, all together.
#[derive(Clone)]
pub(crate) struct FleetLimits {
    pub max_sandboxes: u32,
    /// How many of those are started before anybody asks.
    pub warm: u32,
    pub max_gpus: u32,
    /// The names of those that may be mounted.
    pub volumes: Vec<String>,
}

/// What a program has given in place of variables such as `E2B_API_KEY`.
#[derive(Clone, Default)]
pub(crate) struct Credentials(pub(super) Arc<BTreeMap<String, String>>);

impl Credentials {
    /// The variables that tell a back end where to go, or as whom.
    pub(super) const NAMES: [&str; 14] = [
        "E2B_API_KEY",
        "E2B_API_URL",
        "E2B_DOMAIN",
        "E2B_SANDBOX_URL",
        "KUBECONFIG",
        "MODAL_CONFIG_PATH",
        "MODAL_ENVIRONMENT",
        "MODAL_EXTRA_CA_CERT_FILE",
        "MODAL_IMAGE_BUILDER_VERSION",
        "MODAL_PROFILE",
        "MODAL_SANDBOX_V2",
        "MODAL_SERVER_URL",
        "MODAL_TOKEN_ID",
        "MODAL_TOKEN_SECRET",
    ];

    /// What was given for one of [`Self::NAMES`], or else this process's variable.
    pub fn get(&self, name: &str) -> Option<String> {
        debug_assert!(Self::NAMES.contains(&name), "{name} is not listed");
        self.0.get(name).cloned().or_else(|| std::env::var(name).ok()).filter(|value| !value.is_empty())
    }
}

impl Config {
    /// Starts from the default policy.
    pub fn builder() -> PolicyBuilder {
        PolicyBuilder::default()
    }

    /// The same, for a sandbox whose policy is derived from this one's.
    pub(crate) fn derive(&self, derive: impl FnOnce(&Policy) -> Policy) -> Self {
        Self { policy: Arc::new(derive(&self.policy)), ..self.clone() }
    }

    /// Whether no host may be allowed later either.
    pub(crate) fn forbids_network(&self) -> bool {
        self.settings.no_network == Some(true)
    }

    /// Adds the workspace's saved hosts, unless the network was turned off, or has no gateway.
    pub(crate) fn with_saved_hosts(self, mut saved: Vec<Rule>) -> Self {
        saved.retain(|rule| !self.policy.network.rules.contains(rule));
        let is_off = self.forbids_network() || self.settings.network == Some(false);
        if saved.is_empty() || is_off || self.policy.provider.isolation == IsolationLevel::Landlock {
            return self;
        }
        self.derive(|policy| {
            let rules = [&policy.network.rules[..], &saved].concat();
            Policy { network: Network { rules, saved, ..policy.network.clone() }, ..policy.clone() }
        })
    }

    /// Adds the hosts that the operator does not want to be asked about again.
    pub(crate) fn with_saved_denials(self, unasked: Vec<Rule>) -> Self {
        if unasked.is_empty() {
            return self;
        }
        self.derive(|policy| Policy {
            network: Network { unasked, ..policy.network.clone() },
            ..policy.clone()
        })
    }

    /// `flag` as the highest layer that `gives` it has it: among `flags`, in the template, or in the file.
    pub(crate) fn origin(
        &self,
        flags: &Settings,
        flag: &str,
        gives: impl Fn(&Settings) -> bool,
    ) -> Option<String> {
        let template = self.settings.template.as_ref();
        if gives(flags) {
            Some(flag.into())
        } else if let Some(name) = template.filter(|name| self.file.template(name).is_ok_and(|it| gives(&it)))
        {
            Some(format!("{flag} in template {name}"))
        } else if let Some(file) = self.file().filter(|_| gives(&self.file.settings)) {
            Some(format!("{flag} in {}", file.display()))
        } else {
            let agent = self.policy.agent.as_ref()?;
            let section = self.file.agents.get(&agent.name).map(|it| &it.settings);
            section
                .into_iter()
                .chain([&agent.grants])
                .any(gives)
                .then(|| format!("{flag} for agent {}", agent.name))
        }
    }

    /// Whether `git` was asked for, and is not just the default.
    pub(crate) fn names_git_mode(&self) -> bool {
        self.settings.git.is_some()
    }

    /// The variables whose values come from our own environment.
    pub(crate) fn passed_on(&self) -> impl Iterator<Item = &OsString> {
        self.settings.env.iter().filter(|entry| !entry.as_encoded_bytes().contains(&b'='))
    }

    pub(crate) fn file(&self) -> Option<&PathBuf> {
        self.file.path.as_ref()
    }

    pub(crate) fn templates(&self) -> impl Iterator<Item = &str> {
        self.file.template_names()
    }
}

impl std::fmt::Debug for Config {
    /// Shows no variable, since those may be secrets.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Policy")
            .field("roots", &self.policy.roots().map(|root| &root.real).collect::<Vec<_>>())
            .field("mode", &self.policy.mode)
            .field("network", &self.policy.network)
            .field("limits", &self.policy.limits)
            .finish_non_exhaustive()
    }
}
