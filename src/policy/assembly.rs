//! Makes a policy from its settings, and refuses those that contradict each other.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::config::Config;
use super::grants::{existing, grant, workspace};
use super::network::Network;
use super::paths::{self, Resolved};
use super::variables::variable;
use super::{Backend, Gpus, Limits, Policy, SandboxMode, Settings, distinct, image, limits, modal};
use crate::error::{Error, Result};

impl Policy {
    pub(crate) fn new(flags: Settings) -> Result<Self> {
        Self::with_defaults(flags, Settings::default())
    }

    /// Flags beat the template, which beats the config file, which beats `defaults`.
    pub(crate) fn with_defaults(flags: Settings, defaults: Settings) -> Result<Self> {
        let config = flags
            .config
            .as_deref()
            .map(|path| Config::load(&paths::expand_home(path)))
            .transpose()?
            .unwrap_or_default();
        let template =
            flags.template.as_ref().or(config.settings.template.as_ref()).map(|name| config.template(name));
        let asks_for_checkpoint = flags.checkpoint == Some(true);
        let settings = flags
            .over(template.transpose()?.unwrap_or_default().over(config.settings.clone().over(defaults)));
        // In the config file, it is for the commands that have a workspace.
        if asks_for_checkpoint && settings.workspace.is_none() {
            return Err(Error::invalid("--checkpoint has no project to save; name one with --workspace"));
        }
        let file = config.path.clone();
        Self::from_settings(settings, Arc::new(config)).map_err(|error| match file {
            Some(file) => error.advise(format!("the setting may be from {}", file.display())),
            None => error,
        })
    }

    pub(super) fn from_settings(settings: Settings, config: Arc<Config>) -> Result<Self> {
        let roots =
            |flag, paths: &[PathBuf]| paths.iter().map(|path| grant(flag, path)).collect::<Result<Vec<_>>>();
        let network = Network {
            open: settings.network == Some(true),
            rules: distinct(&settings.allow_host),
            ..Network::default()
        };
        if network.is_on() && settings.no_network == Some(true) {
            return Err(Error::invalid(
                "--no-network contradicts --allow-host and --network; drop one of them",
            ));
        }
        let limits = Limits {
            memory: settings.memory,
            disk: settings.disk,
            cpus: settings.cpus,
            processes: settings.max_processes.unwrap_or(limits::DEFAULT_MAX_PROCESSES),
            lifetime: settings.lifetime.or(settings.backend.and_then(Backend::default_lifetime)),
        };
        let mut policy = Self {
            workspace: settings.workspace.as_deref().map(workspace).transpose()?,
            workdir: None,
            mode: settings.sandbox_mode.unwrap_or_default(),
            readable_roots: distinct(&roots("--readable-root", &settings.readable_root)?),
            writable_roots: distinct(&roots("--writable-root", &settings.writable_root)?),
            written_by_others: Vec::new(),
            git: settings.git.unwrap_or_default(),
            toolchains: settings.no_toolchains != Some(true),
            env: settings.env.iter().map(|entry| variable(entry)).collect::<Result<_>>()?,
            passed_on: settings
                .env
                .iter()
                .filter(|it| !it.as_encoded_bytes().contains(&b'='))
                .cloned()
                .collect(),
            secrets: Vec::new(),
            fresh_home: settings.fresh_home == Some(true),
            checkpoint: (settings.checkpoint == Some(true)).then(Arc::default),
            home_name: None,
            home: None,
            packages: distinct(&settings.package),
            requested_packages: Vec::new(),
            allow_install: settings.allow_install == Some(true),
            allow_root: settings.allow_root == Some(true),
            network,
            network_mode: settings.network_mode,
            publish: distinct(&settings.publish),
            limits: limits.checked()?,
            volumes: distinct(&settings.volume),
            mounts: BTreeMap::new(),
            max_sandboxes: settings
                .max_sandboxes
                .unwrap_or(limits::default_max_sandboxes(settings.backend.unwrap_or_default())),
            warm: settings.warm.unwrap_or_default(),
            audit_log: None,
            backend: settings.backend.unwrap_or_default(),
            isolation: settings.isolation.unwrap_or_default(),
            image: image::Recipe::new(&settings)?,
            runtime: settings.runtime.clone(),
            kubernetes: settings.kubernetes.clone(),
            guest_binary: settings
                .guest_binary
                .as_deref()
                .map(|path| existing("--guest-binary", path).map(|it| it.real))
                .transpose()?,
            max_gpus: settings.max_gpus.unwrap_or_default(),
            modal: modal::Modal::new(&settings),
            gpus: Gpus::default(),
            credentials: Arc::default(),
            programs: Vec::new(),
            hidden_files: Vec::new(),
            sources: Arc::new((settings, config)),
        };
        policy.roots().try_for_each(|root| policy.refuse_planted_link(root))?;
        policy.secrets = policy.env.values().map(|value| value.to_string_lossy().into()).collect();
        policy.refuse_contradictions()?;
        policy.audit_log =
            policy.sources.0.audit_log.as_deref().map(|path| policy.log_path(path)).transpose()?;
        Ok(policy)
    }

    fn refuse_contradictions(&self) -> Result<()> {
        if let (warm, most) = (self.warm, self.max_sandboxes)
            && warm > most
        {
            return Err(Error::invalid(format!("--warm {warm} is more than the --max-sandboxes of {most}"))
                .advise("warm sandboxes count towards that limit, so raise it, or keep fewer"));
        }
        let is_writable = |root: &&Resolved| self.writable_roots.iter().any(|other| other.real == root.real);
        match self.workspace.iter().find(is_writable) {
            Some(root) if self.mode == SandboxMode::ReadOnly => Err(Error::invalid(format!(
                "--writable-root {} contradicts --sandbox-mode read-only; drop one of them",
                root.real.display()
            ))),
            _ => Ok(()),
        }
    }
}
