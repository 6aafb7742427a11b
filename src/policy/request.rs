//! The policy of a sandbox that a caller asks for. A request can narrow the operator's, and never widen it.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use super::paths::{Resolved, SYSTEM_PATHS, relocated_system_paths};
use super::{Limits, Policy, Settings, check_variable};
use crate::error::{Error, ErrorCode, Result};

/// Mount points that every sandbox needs as they are.
const RESERVED: &[&str] = &["/proc", "/sys", "/dev", "/.tideyard"];

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Request {
    pub template: Option<String>,
    pub memory: Option<u64>,
    pub disk: Option<u64>,
    pub cpus: Option<f64>,
    pub env: BTreeMap<String, String>,
    pub secrets: BTreeMap<String, String>,
    /// Volumes' names, by where they go.
    pub volumes: BTreeMap<String, String>,
    pub workdir: Option<String>,
    pub packages: Vec<String>,
    pub apt_packages: Vec<String>,
    pub python_version: Option<String>,
    pub gpus: super::Gpus,
    pub home: Option<PathBuf>,
}

impl Request {
    /// The part that a place is made from. The rest reaches the guest over its stream, and so can be
    /// given to a place that is running already.
    pub fn for_place(&self, ceiling: &Policy, has_packages_in_image: bool) -> Self {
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

impl Policy {
    /// A sandbox with an empty workspace and a home of its own. `guarded` is what the default sandbox
    /// may not write, although it lies in a grant.
    pub(crate) fn for_request(&self, request: Request, guarded: &[PathBuf]) -> Result<Self> {
        let mut policy = match &request.template {
            Some(name) => self.with_template(name)?,
            None => self.clone(),
        };
        policy.limits = Limits {
            memory: request.memory.or(policy.limits.memory),
            disk: request.disk.or(policy.limits.disk),
            cpus: request.cpus.or(policy.limits.cpus),
            ..policy.limits
        }
        .within(&self.limits)?;

        // The guards of the operator's workspace are not set up here, so nothing near it may be writable.
        let overlaps = |root: &Resolved| {
            self.workspace.iter().any(|it| it.real.starts_with(&root.real) || root.real.starts_with(&it.real))
        };
        policy.readable_roots.extend(policy.writable_roots.extract_if(.., |root| {
            overlaps(root) || guarded.iter().any(|path| path.starts_with(&root.real))
        }));
        policy.written_by_others = self.untrusted().0;
        (policy.workspace, policy.publish, policy.mounts) = Default::default();
        (policy.home_name, policy.home) = (None, request.home);
        policy.gpus = request.gpus;
        policy.image = policy.image.with_packages(&request.apt_packages)?;
        if let Some(version) = &request.python_version {
            policy.image = policy.image.with_python(version)?;
        }

        policy.requested_packages = request.packages;

        policy.secrets.extend(request.secrets.values().cloned());
        for (name, value) in request.env.into_iter().chain(request.secrets) {
            check_variable(name.as_ref(), value.as_ref())?;
            policy.env.insert(name.into(), value.into());
        }
        if let Some(path) = request.workdir {
            policy.workdir = Some(mount_point("`workdir`", Path::new(&path))?);
        }
        policy.mount_volumes(request.volumes.into_iter().map(|(path, name)| (path.into(), name)))?;
        Ok(policy)
    }

    /// The config file is the user's, for all their projects, so a template may well grant what this
    /// server was not meant to have.
    fn with_template(&self, name: &str) -> Result<Self> {
        let (own, config) = &*self.sources;
        let template = Settings { workspace: None, ..config.template(name)? };
        let passes_on = template
            .env
            .iter()
            .any(|entry| !entry.as_encoded_bytes().contains(&b'=') && !own.env.contains(entry));
        let policy = Self::from_settings(template.over(own.clone()), config.clone())?;
        let policy =
            Self { credentials: self.credentials.clone(), hidden_files: self.hidden_files.clone(), ..policy };
        let covers =
            |roots: &[Resolved], root: &Resolved| roots.iter().any(|it| root.real.starts_with(&it.real));
        let (pods, own_pods) = (&policy.kubernetes, &self.kubernetes);
        let widened = [
            (passes_on, "env"),
            (policy.network.open && !self.network.open, "network"),
            (policy.network.rules.iter().any(|rule| !self.network.rules.contains(rule)), "allow-host"),
            (
                policy
                    .readable_roots
                    .iter()
                    .any(|it| !covers(&self.readable_roots, it) && !covers(&self.writable_roots, it)),
                "readable-root",
            ),
            (policy.writable_roots.iter().any(|it| !covers(&self.writable_roots, it)), "writable-root"),
            (policy.volumes.iter().any(|volume| !self.volumes.contains(volume)), "volume"),
            (policy.toolchains && !self.toolchains, "no-toolchains"),
            (policy.allow_install && !self.allow_install, "allow-install"),
            (policy.allow_root && !self.allow_root, "allow-root"),
            (policy.mode != self.mode && self.mode == super::SandboxMode::ReadOnly, "sandbox-mode"),
            (policy.isolation != self.isolation, "isolation"),
            (policy.backend != self.backend, "backend"),
            (policy.runtime != self.runtime && self.runtime.is_some(), "runtime"),
            (policy.modal.app != self.modal.app, "modal-app"),
            (policy.modal.secrets.iter().any(|it| !self.modal.secrets.contains(it)), "modal-secret"),
            (policy.audit_log != self.audit_log, "audit-log"),
            (pods.namespace != own_pods.namespace, "k8s-namespace"),
            (pods.context != own_pods.context, "k8s-context"),
            (pods.allows_open_network() && !own_pods.allows_open_network(), "k8s-allow-open-network"),
        ];
        match widened.into_iter().find(|(wider, _)| *wider) {
            Some((_, flag)) => Err(ErrorCode::PermissionDenied
                .because(format!("the template `{name}` sets {flag} beyond what this server allows"))
                .advise(format!("the operator can allow it with --{flag}, or with --template {name}"))),
            None => Ok(policy),
        }
    }

    pub(super) fn mount_volumes(
        &mut self,
        mounts: impl IntoIterator<Item = (PathBuf, String)>,
    ) -> Result<()> {
        for (path, name) in mounts {
            if !self.volumes.contains(&name) {
                let known = if self.volumes.is_empty() { "none".into() } else { self.volumes.join(", ") };
                return Err(ErrorCode::PermissionDenied
                    .because(format!(
                        "the operator has not named the volume {name:.64?} (there are: {known})"
                    ))
                    .advise("they can do so with --volume"));
            }
            let path = mount_point("a volume's path", &path)?;
            if self.mounts.insert(path.clone(), name).is_some() {
                return Err(Error::invalid(format!("two volumes cannot both be at {}", path.display())));
            }
        }
        Ok(())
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
