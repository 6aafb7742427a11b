//! The policy of a sandbox that a caller asks for. A request can narrow the operator's, and never widen it.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use super::image::{Base, Recipe};
use super::kubernetes::Kubernetes;
use super::modal::Modal;
use super::network::{Network, Secret};
use super::paths::{Resolved, SYSTEM_PATHS, relocated_system_paths};
use super::{Config, GitMode, Home, Kept, Limits, Policy, Provider, SandboxMode, Settings, check_variable};
use crate::error::{Error, ErrorCode, Result};

/// Mount points that every sandbox needs as they are.
const RESERVED: &[&str] = &["/proc", "/sys", "/dev", "/.tideyard"];

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Request {
    pub template: Option<String>,
    /// The template is taken from the config file as that is now.
    pub rereads_templates: bool,
    pub memory: Option<u64>,
    pub disk: Option<u64>,
    pub cpus: Option<f64>,
    pub env: BTreeMap<String, String>,
    pub secrets: BTreeMap<String, String>,
    /// Volumes' names, by where they go.
    pub volumes: BTreeMap<String, String>,
    /// Volumes that the server has made for its callers, and which the operator need not have named.
    pub callers_volumes: Vec<String>,
    pub workdir: Option<String>,
    pub packages: Vec<String>,
    pub apt_packages: Vec<String>,
    pub python_version: Option<String>,
    /// The id of a stored image, in place of the operator's.
    pub image: Option<String>,
    /// That image takes the place of the operator's Python packages too.
    pub has_own_packages: bool,
    pub gpus: super::Gpus,
    pub home: Option<PathBuf>,
    pub kept: Option<Kept>,
    /// See [`Network::may_set_headers`].
    pub may_set_headers: bool,
}

impl Request {
    /// Whether it has nothing of one caller's own, so that a sandbox for it can be set up before anybody asks.
    pub fn is_impersonal(&self) -> bool {
        let Self {
            template: _,
            rereads_templates: _,
            memory: _,
            disk: _,
            cpus: _,
            env,
            secrets,
            volumes,
            callers_volumes: _,
            workdir: _,
            packages,
            apt_packages,
            python_version: _,
            image,
            has_own_packages: _,
            gpus,
            home: _,
            kept,
            may_set_headers: _,
        } = self;
        let has_values = !(env.is_empty() && secrets.is_empty());
        let installs = !(packages.is_empty() && apt_packages.is_empty());
        let has_files = !volumes.is_empty() || image.is_some() || kept.iter().any(|it| it.id.is_some());
        !(has_values || installs || has_files) && gpus.count == 0
    }

    /// The part that a sandbox is started from. The rest reaches the guest over its stream, and so can be
    /// given to a warm sandbox, which is running already.
    pub fn for_warm_sandbox(&self, ceiling: &Policy, has_packages_in_image: bool) -> Self {
        let is_plain = self.template.is_none();
        Self {
            memory: self.memory.or(ceiling.limits.memory.filter(|_| is_plain)),
            disk: self.disk.or(ceiling.limits.disk.filter(|_| is_plain)),
            cpus: self.cpus.or(ceiling.limits.cpus.filter(|_| is_plain)),
            env: BTreeMap::new(),
            secrets: BTreeMap::new(),
            packages: if has_packages_in_image { self.packages.clone() } else { Vec::new() },
            ..self.clone()
        }
    }
}

impl Config {
    /// A sandbox with an empty workspace and a home of its own. `guarded` is what the default sandbox
    /// may not write, although it lies in a grant.
    pub(crate) fn for_request(&self, request: &Request, guarded: &[PathBuf]) -> Result<Self> {
        let mut base = match &request.template {
            Some(name) if request.rereads_templates => self.with_current_templates()?.with_template(name)?,
            Some(name) => self.with_template(name)?,
            None => self.clone(),
        };
        base.fleet.volumes.extend_from_slice(&request.callers_volumes);
        let policy = base.policy.narrowed(&self.policy, request, guarded)?.into();
        Self { policy, ..base }
            .with_volumes(request.volumes.iter().map(|(path, name)| (path.into(), name.clone())))
    }

    /// With the templates that the config file has now. One that a sandbox could have written is not read again.
    pub(crate) fn with_current_templates(&self) -> Result<Self> {
        let path = self.file.path.clone().or_else(super::default_config_path);
        let Some(path) = path.filter(|it| it.is_file() && self.policy.untrusted().trusted(it).is_some())
        else {
            return Ok(self.clone());
        };
        Ok(Self { file: super::file::ConfigFile::load(&path)?.into(), ..self.clone() })
    }

    /// The config file is the user's, for all their projects, so a template may well grant what this
    /// server was not meant to have.
    fn with_template(&self, name: &str) -> Result<Self> {
        let template = Settings { workspace: None, ..self.file.template(name)? };
        let mut inherited = Settings::clone(&self.settings);
        // It may bring other programs, so it gets only the secrets that it lists. The built-in one cannot list any.
        if self.file.templates.contains_key(name) {
            (inherited.secret, inherited.git_credential, inherited.ssh_agent) = Default::default();
        }
        let new = Self::from_settings(template.over(inherited), self.file.clone())?;
        let passes_on = new.passed_on().any(|name| self.passed_on().all(|own| own != name));
        let opens_hidden = !self.policy.hide.is_empty()
            && new.policy.roots().any(|root| self.policy.roots().all(|own| own.real != root.real));
        let adds_volume = new.fleet.volumes.iter().any(|volume| !self.fleet.volumes.contains(volume));
        let widened =
            [(passes_on, "env"), (adds_volume, "volume"), (opens_hidden, "readable-root")].into_iter();
        if let Some((_, flag)) =
            widened.chain(new.policy.wider_than(&self.policy)).find(|(is_wider, _)| *is_wider)
        {
            return Err(ErrorCode::PermissionDenied
                .because(format!("the template `{name}` sets {flag} beyond what this server allows"))
                .advise(format!("the operator can allow it with --{flag}, or with --template {name}")));
        }
        Ok(self.derive(|own| new.policy.with_hidden_files(&own.hidden_files)))
    }

    pub(super) fn with_volumes(self, mounts: impl IntoIterator<Item = (PathBuf, String)>) -> Result<Self> {
        let (allowed, mut volumes) = (&self.fleet.volumes, BTreeMap::new());
        for (path, name) in mounts {
            if !allowed.contains(&name) {
                let known = if allowed.is_empty() { "none".into() } else { allowed.join(", ") };
                return Err(ErrorCode::PermissionDenied
                    .because(format!(
                        "the operator has not named the volume {name:.64?} (there are: {known})"
                    ))
                    .advise("they can do so with --volume"));
            }
            let path = mount_point("a volume's path", &path)?;
            if volumes.insert(path.clone(), name).is_some() {
                return Err(Error::invalid(format!("two volumes cannot both be at {}", path.display())));
            }
        }
        Ok(self.derive(|policy| Policy { volumes, ..policy.clone() }))
    }
}

impl Policy {
    /// `self` is the `ceiling`, or a template that is no [wider](Self::wider_than).
    fn narrowed(&self, ceiling: &Self, request: &Request, guarded: &[PathBuf]) -> Result<Self> {
        let limits = Limits {
            memory: request.memory.or(self.limits.memory),
            disk: request.disk.or(self.limits.disk),
            cpus: request.cpus.or(self.limits.cpus),
            processes: self.limits.processes,
            lifetime: self.limits.lifetime,
        };
        // The guards of the operator's workspace are not set up here, so nothing near it may be writable.
        let overlaps = |root: &Resolved| {
            ceiling
                .workspace
                .iter()
                .any(|it| it.real.starts_with(&root.real) || root.real.starts_with(&it.real))
                || guarded.iter().any(|path| path.starts_with(&root.real))
        };
        let (demoted, writable_roots): (Vec<_>, _) = self.writable_roots.iter().cloned().partition(overlaps);
        let mut env = self.env.clone();
        for (name, value) in request.env.iter().chain(&request.secrets) {
            check_variable(name.as_ref(), value.as_ref())?;
            env.insert(name.into(), value.into());
        }
        let image = match &request.image {
            // The operator's system packages were for the operator's image.
            Some(id) => {
                Recipe { base: Base::Named(id.clone()), apt_packages: Vec::new(), ..self.image.clone() }
            }
            None => self.image.clone(),
        };
        let mut image = Recipe { stored: None, ..image }.with_packages(&request.apt_packages)?;
        if let Some(version) = &request.python_version {
            image = image.with_python(version)?;
        }
        Ok(Self {
            workspace: None,
            workdir: request
                .workdir
                .as_ref()
                .map(|path| mount_point("`workdir`", path.as_ref()))
                .transpose()?,
            mode: self.mode,
            readable_roots: [self.readable_roots.clone(), demoted].concat(),
            writable_roots,
            written_by_others: ceiling.untrusted().0,
            protected_files: self.protected_files.clone(),
            hidden_files: self.hidden_files.clone(),
            hide: self.hide.clone(),
            git: self.git,
            ssh_agent: self.ssh_agent,
            toolchains: self.toolchains,
            caches: false,
            programs: self.programs.clone(),
            agent: None,
            home: Home { is_fresh: true, path: request.home.clone(), ..Home::default() },
            kept: request.kept.clone(),
            volumes: BTreeMap::new(),
            env,
            secrets: self.secrets.iter().chain(request.secrets.values()).cloned().collect(),
            packages: if request.has_own_packages { Vec::new() } else { self.packages.clone() },
            requested_packages: request.packages.clone(),
            preload: self.preload.clone(),
            allow_install: self.allow_install,
            allow_root: self.allow_root,
            allow_nested: self.allow_nested,
            network: Network {
                may_set_headers: request.may_set_headers && self.network.is_on(),
                open: self.network.open,
                local: self.network.local,
                rules: self.network.rules.clone(),
                secrets: self.network.secrets.clone(),
                requests: self.network.requests.clone(),
                saved: self.network.saved.clone(),
                ask: self.network.ask,
                unasked: self.network.unasked.clone(),
            },
            network_mode: self.network_mode,
            publish: Vec::new(),
            limits: limits.within(&ceiling.limits)?,
            gpus: request.gpus.clone(),
            audit_log: self.audit_log.clone(),
            image,
            build_layer: None,
            provider: self.provider.clone(),
        })
    }

    /// Each flag, with whether this template's policy grants more by it than the `ceiling` does.
    fn wider_than(&self, ceiling: &Self) -> impl IntoIterator<Item = (bool, &'static str)> {
        let Self {
            mode,
            readable_roots,
            writable_roots,
            git,
            ssh_agent,
            toolchains,
            allow_install,
            allow_root,
            allow_nested,
            network:
                Network {
                    open,
                    rules,
                    secrets: own_secrets,
                    requests,
                    ask,
                    unasked: _,
                    saved: _,
                    local: _,
                    may_set_headers: _,
                },
            audit_log,
            provider:
                Provider {
                    backend,
                    isolation,
                    runtime,
                    kubernetes,
                    modal: Modal { app, secrets },
                    guest_binary: _,
                },
            // `narrowed` replaces these, or holds them to the ceiling.
            workspace: _,
            workdir: _,
            build_layer: _,
            written_by_others: _,
            caches: _,
            home: _,
            kept: _,
            volumes: _,
            requested_packages: _,
            publish: _,
            limits: _,
            gpus: _,
            // No setting takes from these, or adds to them.
            protected_files: _,
            hidden_files: _,
            programs: _,
            agent: _,
            // A template can only add globs, and `with_template` lets it name no root that would open a match.
            hide: _,
            // These are what a template is for. They reach nothing of the host's.
            env: _,
            secrets: _,
            packages: _,
            preload: _,
            network_mode: _,
            image: _,
        } = self;
        let Kubernetes {
            namespace,
            context,
            allow_open_network: _,
            node_selectors: _,
            tolerations: _,
            pull_secrets: _,
            start_timeout: _,
            lease: _,
        } = kubernetes;
        let (own, own_pods) = (&ceiling.provider, &ceiling.provider.kubernetes);
        let covers =
            |roots: &[Resolved], root: &Resolved| roots.iter().any(|it| root.real.starts_with(&it.real));
        let is_writable = |root| covers(&ceiling.writable_roots, root);
        // Without a workspace, the repositories in the writable roots are all that `git` is about.
        let opens_git = *git != ceiling.git && (*git == GitMode::Write || ceiling.git == GitMode::ReadOnly);
        let is_granted = |secret: &Secret| ceiling.network.secrets.iter().any(|it| secret.is_within(it));
        // A host that loses its rules takes any request.
        let loses = |rule| self.network.is_on() && !requests.contains(rule);
        let changes_requests = ceiling.network.requests.iter().any(loses)
            || requests.iter().any(|rule| !ceiling.network.requests.contains(rule));
        [
            (own_secrets.iter().any(|it| it.variable().is_none() && !is_granted(it)), "git-credential"),
            (!own_secrets.iter().all(is_granted), "secret"),
            (changes_requests, "allow-request"),
            (*open && !ceiling.network.open, "network"),
            (rules.iter().any(|rule| !ceiling.network.rules.contains(rule)), "allow-host"),
            (ask.is_some() && ceiling.network.ask.is_none(), "ask"),
            (
                readable_roots.iter().any(|it| !covers(&ceiling.readable_roots, it) && !is_writable(it)),
                "readable-root",
            ),
            (!writable_roots.iter().all(is_writable), "writable-root"),
            (opens_git && !writable_roots.is_empty(), "git"),
            (*ssh_agent && !ceiling.ssh_agent, "ssh-agent"),
            (*toolchains && !ceiling.toolchains, "no-toolchains"),
            (*allow_install && !ceiling.allow_install, "allow-install"),
            (*allow_root && !ceiling.allow_root, "allow-root"),
            (*allow_nested && !ceiling.allow_nested, "allow-nested"),
            (*mode != ceiling.mode && ceiling.mode == SandboxMode::ReadOnly, "sandbox-mode"),
            (*isolation != own.isolation, "isolation"),
            (*backend != own.backend, "backend"),
            (*runtime != own.runtime && own.runtime.is_some(), "runtime"),
            (*app != own.modal.app, "modal-app"),
            (secrets.iter().any(|it| !own.modal.secrets.contains(it)), "modal-secret"),
            (*audit_log != ceiling.audit_log, "audit-log"),
            (*namespace != own_pods.namespace, "k8s-namespace"),
            (*context != own_pods.context, "k8s-context"),
            (kubernetes.allows_open_network() && !own_pods.allows_open_network(), "k8s-allow-open-network"),
        ]
    }
}

/// Checks what can be told from a path alone. The sandbox's layout checks it against the grants.
fn mount_point(what: &str, path: &Path) -> Result<PathBuf> {
    let refuse = |reason: &str| {
        Err(Error::invalid(format!(
            "{what} cannot be {:.200?}: {reason}; use a path such as /data",
            path.to_string_lossy()
        )))
    };
    let is_plain = |part: Component<'_>| part != Component::ParentDir && part.as_os_str().len() <= 255;
    if !path.is_absolute()
        || !path.components().all(is_plain)
        || path.as_os_str().as_encoded_bytes().contains(&0)
        || path.as_os_str().len() > 1024
    {
        return refuse("it must be absolute, of ordinary length, and without `..`");
    }
    let clashes = |taken: &Path| path.starts_with(taken) || taken.starts_with(path);
    let relocated = relocated_system_paths().iter().map(|it| it.real.as_path());
    if SYSTEM_PATHS.iter().chain(RESERVED).map(Path::new).chain(relocated).any(clashes)
        || path == Path::new("/tmp")
    {
        return refuse("that is a system path");
    }
    if path.iter().any(|name| name == ".git") {
        return refuse("that is a protected path");
    }
    Ok(path.components().collect())
}
