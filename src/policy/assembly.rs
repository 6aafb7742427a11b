//! Makes a config from its settings, and refuses those that contradict each other.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;

use super::file::ConfigFile;
use super::grants::{existing, grant, workspace};
use super::hide::Hide;
use super::network::Network;
use super::paths::{self, Resolved};
use super::settings::Keys;
use super::variables::variable;
use super::{
    Backend, Config, FleetLimits, Gpus, Home, Limits, Policy, Provider, SandboxMode, Settings, distinct,
    image, limits, modal,
};
use crate::error::{Error, Result};

impl Config {
    pub(crate) fn new(flags: Settings) -> Result<Self> {
        Self::with_defaults(flags, Settings::default())
    }

    /// Flags beat the template, which beats an agent's section, which beats the config file, which beats `defaults`.
    pub(crate) fn with_defaults(flags: Settings, defaults: Settings) -> Result<Self> {
        let config = flags
            .config
            .as_deref()
            .map(|path| ConfigFile::load(&paths::expand_home(path)))
            .transpose()?
            .unwrap_or_default();
        let section = flags.agent.as_ref().and_then(|name| config.agents.get(name));
        let in_file = section.map(|it| it.settings.clone()).unwrap_or_default().over(config.settings.clone());
        let template =
            flags.template.as_ref().or(in_file.template.as_ref()).map(|name| config.template(name));
        let asks_for_checkpoint = flags.checkpoint == Some(true);
        let without_file = flags.clone().over(defaults.clone());
        let settings = flags.over(template.transpose()?.unwrap_or_default().over(in_file.over(defaults)));
        // An agent's secrets are not known yet.
        if settings.agent.is_none() {
            without_file.refuse_unused_secret_flags(&settings)?;
        }
        // In the config file, it is for the commands that have a workspace.
        if asks_for_checkpoint && settings.workspace.is_none() {
            return Err(Error::invalid("--checkpoint has no project to save; name one with --workspace"));
        }
        let config = Arc::new(config);
        Self::from_settings(settings, config.clone()).map_err(|error| match &config.path {
            Some(file)
                if Self::from_settings(without_file, config.clone()).err().as_ref() != Some(&error) =>
            {
                error.advise(format!("the setting may be from {}", file.display()))
            }
            _ => error,
        })
    }

    /// The config with one more flag, which is named without its dashes.
    pub(crate) fn with_flag(&self, name: &str, value: &OsStr) -> Result<Self> {
        let flag = Keys::new().parse(name, value).map_err(Error::invalid)?;
        Self::from_settings(flag.over(Settings::clone(&self.settings)), self.file.clone())
    }

    pub(super) fn from_settings(settings: Settings, file: Arc<ConfigFile>) -> Result<Self> {
        Ok(Self {
            policy: Policy::new(&settings, &file)?.into(),
            fleet: FleetLimits::new(&settings)?,
            credentials: Default::default(),
            first_checkpoint: (settings.checkpoint == Some(true)).then(Arc::default),
            settings: settings.into(),
            file,
        })
    }
}

impl FleetLimits {
    fn new(settings: &Settings) -> Result<Self> {
        let usual = limits::default_max_sandboxes(settings.backend.unwrap_or_default());
        let (warm, most) = (settings.warm.unwrap_or_default(), settings.max_sandboxes.unwrap_or(usual));
        if warm > most {
            return Err(Error::invalid(format!("--warm {warm} is more than the --max-sandboxes of {most}"))
                .advise("warm sandboxes count towards that limit, so raise it, or keep fewer"));
        }
        let (max_gpus, volumes) = (settings.max_gpus.unwrap_or_default(), distinct(&settings.volume));
        Ok(Self { max_sandboxes: most, warm, max_gpus, volumes })
    }
}

impl Home {
    fn new(settings: &Settings, file: &ConfigFile) -> Result<Self> {
        let is_fresh = settings.fresh_home == Some(true);
        if is_fresh && settings.home.is_some() {
            return Err(Error::invalid("--home contradicts --fresh-home; drop one of them"));
        }
        // The builder's has passed no parser.
        let chosen =
            settings.home.as_deref().map(super::grants::home_name).transpose().map_err(Error::invalid)?;
        Ok(Self { is_fresh, is_chosen_for_all: chosen == file.settings.home, chosen, ..Self::default() })
    }
}

impl Provider {
    fn new(settings: &Settings) -> Result<Self> {
        let guest = settings.guest_binary.as_deref().map(|path| existing("--guest-binary", path));
        Ok(Self {
            backend: settings.backend.unwrap_or_default(),
            isolation: settings.isolation.unwrap_or_default(),
            runtime: settings.runtime.clone(),
            guest_binary: guest.transpose()?.map(|it| it.real),
            kubernetes: settings.kubernetes.clone(),
            modal: modal::Modal::new(settings),
        })
    }
}

impl Policy {
    fn new(settings: &Settings, file: &ConfigFile) -> Result<Self> {
        let roots =
            |flag, paths: &[PathBuf]| paths.iter().map(|path| grant(flag, path)).collect::<Result<Vec<_>>>();
        let network = Network::new(settings)?;
        if network.is_on() && settings.no_network == Some(true) {
            return Err(Error::invalid(
                "--no-network contradicts --allow-host and --network, as well as --ask, --secret, --git-credential and --allow-request; drop one of them",
            ));
        }
        let limits = Limits {
            memory: settings.memory,
            disk: settings.disk,
            cpus: settings.cpus,
            processes: settings.max_processes.unwrap_or(limits::DEFAULT_MAX_PROCESSES),
            lifetime: settings.lifetime.or(settings.backend.and_then(Backend::default_lifetime)),
        };
        let layers = file.templates.values().chain([settings]);
        let recipes = layers.flat_map(|it| it.containerfile.iter().chain(&it.guest_binary));
        let mut policy = Self {
            workspace: settings.workspace.as_deref().map(workspace).transpose()?,
            workdir: None,
            mode: settings.sandbox_mode.unwrap_or_default(),
            readable_roots: distinct(&roots("--readable-root", &settings.readable_root)?),
            writable_roots: distinct(&roots("--writable-root", &settings.writable_root)?),
            written_by_others: Vec::new(),
            protected_files: file.path.iter().chain(recipes).cloned().collect(),
            hidden_files: Vec::new(),
            hide: Hide::default(),
            git: settings.git.unwrap_or_default(),
            ssh_agent: settings.ssh_agent == Some(true),
            toolchains: settings.no_toolchains != Some(true),
            caches: true,
            build_layer: None,
            programs: Vec::new(),
            agent: None,
            home: Home::new(settings, file)?,
            kept: None,
            volumes: Default::default(),
            env: settings.env.iter().map(|entry| variable(entry)).collect::<Result<_>>()?,
            secrets: Vec::new(),
            packages: distinct(&settings.package),
            requested_packages: Vec::new(),
            preload: super::preload::modules(settings)?,
            allow_install: settings.allow_install == Some(true),
            allow_root: settings.allow_root == Some(true),
            allow_nested: settings.allow_nested == Some(true),
            network,
            network_mode: settings.network_mode,
            publish: distinct(&settings.publish),
            limits: limits.checked()?,
            gpus: Gpus::default(),
            audit_log: None,
            image: image::Recipe::new(settings)?,
            provider: Provider::new(settings)?,
        };
        policy.roots().try_for_each(|root| policy.refuse_planted_link(root))?;
        if let Some(path) = &settings.containerfile {
            policy.refuse_link_out(&super::grants::existing("--containerfile", path)?)?;
        }
        policy.secrets = policy.env.values().map(|value| value.to_string_lossy().into()).collect();
        policy.hide =
            Hide::new(&distinct(&settings.hide), policy.roots().map(|it| it.real.clone()).collect())?;
        policy.refuse_contradictions()?;
        policy.guard_secrets()?;
        policy.audit_log = settings.audit_log.as_deref().map(|path| policy.log_path(path)).transpose()?;
        Ok(policy)
    }

    fn refuse_contradictions(&self) -> Result<()> {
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
