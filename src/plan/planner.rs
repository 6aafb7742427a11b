//! Works out a plan, step by step.

use std::env;
use std::path::{Path, PathBuf};

use super::environment::inherited;
use super::view::View;
use super::{
    Access, Guard, IMAGE_HOME, IMAGE_WORKSPACE, Overlay, Plan, Reason, Rootfs, Source, Storage, Target,
    Workspace,
};
use crate::error::{Error, Result};
use crate::host::git::Repository;
use crate::host::hidden::Hidden;
use crate::host::store::Store;
use crate::policy::{Backend, Policy, SandboxMode, paths};

/// Where the home goes if it cannot keep its path, as when the real one is granted.
const DISPLACED_HOME: &str = "/.tideyard/home";

impl Plan {
    /// It reads the host's files, so it may block.
    pub fn new(policy: &Policy, target: Target, storage: &mut Storage) -> Result<Self> {
        Self::announcing_overlays(policy, target, storage, &mut |_| {})
    }

    /// Like [`Self::new`], for a launch that mounts the overlays, which is slow, while the rest is planned.
    pub fn announcing_overlays(
        policy: &Policy,
        target: Target,
        storage: &mut Storage,
        announce: &mut dyn FnMut(&[Overlay]),
    ) -> Result<Self> {
        paths::remembering(|| Self::inspect(policy, target, storage, announce))
    }

    /// The paths stay the host's to the end, so that each guard is found once, wherever the workspace appears.
    fn inspect(
        policy: &Policy,
        target: Target,
        storage: &mut Storage,
        announce: &mut dyn FnMut(&[Overlay]),
    ) -> Result<Self> {
        let (store, named_home) = (Store::locate()?, paths::home().unwrap_or_default());
        let real_home = paths::resolve(&named_home).ok();
        let host_home = real_home.as_ref().map_or(named_home, |it| it.real.clone());
        let mut this = Self::empty(policy, target, &host_home);
        this.links.extend(real_home.into_iter().flat_map(|it| it.links));
        // A launch has no use for the reasons.
        let is_dry = storage.is_dry();
        let attribute = |this: &mut Self, reason| {
            if is_dry {
                this.view.attribute(reason);
            }
        };
        this.add_grants(policy, &store)?;
        attribute(&mut this, Reason::Grant);
        if policy.build_layer.is_some() {
            return this.for_build(policy, &store, storage, &host_home);
        }
        if target.workspace != Workspace::Copied {
            this.add_private_directories(policy, &store, storage)?;
        }
        attribute(&mut this, Reason::Home);
        let mut repositories = this.add_repository(policy, target.has_broker);
        attribute(&mut this, Reason::Git);
        match target.rootfs {
            Rootfs::Host => {
                this.add_toolchains(policy, &host_home, &repositories.programs(policy), storage)?
            }
            Rootfs::Image => {
                this.add_certificates(policy, &host_home);
                this.move_workspace(policy)?;
            }
        }
        attribute(&mut this, Reason::Toolchain(None));
        // Nothing below may change them.
        announce(&this.overlays);
        if target.workspace == Workspace::Mounted {
            this.add_chosen_directories(policy, &store, storage)?;
        }
        attribute(&mut this, Reason::Home);
        this.add_git_settings(policy, &mut repositories)?;
        attribute(&mut this, Reason::Git);
        let covers = this.add_agent(policy, &store, storage)?;
        attribute(&mut this, Reason::Agent);
        this.protect_own_files(policy, &store, storage)?;
        attribute(&mut this, Reason::OwnFiles);
        this.git = this.guard_repositories(policy, repositories);
        if target.workspace == Workspace::Mounted {
            this.view.scaffold_if_temporary(&host_home);
            this.keep_temporary_directories(policy, &store, storage)?;
        }
        attribute(&mut this, Reason::Git);
        this.add_layers(policy, &store, storage)?;
        this.add_login(policy);
        this.add_variables(policy);
        this.add_python(policy);
        if is_dry {
            this.hidden = std::mem::take(&mut this.hidden).search()?;
        }
        this.mounts = this.view.mounts(&this.host_workdir, &this.workdir);
        this.copy_generated_hooks();
        this.mounts.extend(covers);
        storage.renew_mount_points(this.mount_points_in_home())?;
        Ok(this)
    }

    /// A step of a build has the image and the grants, and no home or workspace.
    fn for_build(
        mut self,
        policy: &Policy,
        store: &Store,
        storage: &mut Storage,
        host_home: &Path,
    ) -> Result<Self> {
        // What would be written to the home stays out of the layer.
        (self.workdir, self.host_workdir, self.home) = ("/".into(), "/".into(), "/dev/shm".into());
        self.env.clear();
        self.add_certificates(policy, host_home);
        self.add_given_variables(policy);
        self.protect_own_files(policy, store, storage)?;
        self.add_layers(policy, store, storage)?;
        self.mounts = self.view.mounts(&self.workdir, &self.workdir);
        Ok(self)
    }

    /// With what the policy says outright, and nothing mounted yet.
    pub fn empty(policy: &Policy, Target { rootfs, workspace, .. }: Target, host_home: &Path) -> Self {
        let project = policy.workspace.as_ref().map(|it| it.real.clone());
        let workdir = project.clone().unwrap_or_else(|| policy.scratch_workspace().into());
        let usual_home = if rootfs == Rootfs::Host { host_home } else { Path::new(IMAGE_HOME) };
        Self {
            provider: policy.provider.clone(),
            rootfs,
            image: policy.image.clone(),
            layers: None,
            workspace,
            mode: policy.mode,
            project,
            is_kept: policy.kept.is_some(),
            kept_root: None,
            host_workdir: workdir.clone(),
            workdir,
            home: policy.home.path.as_deref().unwrap_or(usual_home).into(),
            login: Default::default(),
            mounts: Vec::new(),
            links: Default::default(),
            brokered: None,
            volumes: policy.volumes.clone(),
            roots: policy.roots().map(|root| root.real.clone()).collect(),
            programs: policy.programs.clone(),
            toolchains: Default::default(),
            overlays: Vec::new(),
            warnings: Vec::new(),
            network: policy.network.clone(),
            network_mode: policy.network_mode,
            is_audited: policy.audit_log.is_some(),
            limits: policy.limits,
            gpus: policy.gpus.clone(),
            allow_root: policy.allow_root,
            ssh_agent: None,
            allow_nested: policy.allow_nested,
            env: inherited(rootfs),
            seeds: Vec::new(),
            untrusted: policy.untrusted(),
            view: View::new(rootfs == Rootfs::Host),
            hidden: Hidden::of(policy),
            repository: Repository::None,
            git_paths: Vec::new(),
            git: None,
            unclaimed_config: None,
        }
    }

    fn move_workspace(&mut self, policy: &Policy) -> Result<()> {
        // A submodule and its repository find each other by relative paths.
        if policy.workspace.is_none()
            || (self.workspace == Workspace::Mounted
                && matches!(self.repository, Repository::Submodule { .. }))
        {
            return Ok(());
        }
        let clashes =
            |path: &&PathBuf| path.starts_with(IMAGE_WORKSPACE) && !path.starts_with(&self.host_workdir);
        if let Some(root) = policy.roots().map(|root| &root.real).find(clashes) {
            return Err(Error::invalid(format!(
                "{} cannot be granted, since the workspace appears at {IMAGE_WORKSPACE}; move it",
                root.display()
            )));
        }
        self.workdir = IMAGE_WORKSPACE.into();
        Ok(())
    }

    fn add_grants(&mut self, policy: &Policy, store: &Store) -> Result<()> {
        let workspace_access = match policy.mode {
            SandboxMode::ReadOnly => Access::ReadAsOwner,
            SandboxMode::WorkspaceWrite => Access::Write,
        };
        // For one path the later grant counts, and otherwise the innermost.
        let grants = (policy.readable_roots.iter().map(|root| (root, Access::Read)))
            .chain(policy.writable_roots.iter().map(|root| (root, Access::Write)))
            .chain(policy.workspace.iter().map(|root| (root, workspace_access)));
        let own: Vec<PathBuf> =
            [&store.data, &store.cache].iter().filter_map(|it| paths::real(it).ok()).collect();
        for (root, access) in grants {
            if own.iter().any(|directory| root.real.starts_with(directory)) {
                let root = root.real.display();
                return Err(Error::invalid(format!(
                    "{root} is in Tideyard's own store; copy the files elsewhere"
                )));
            }
            self.view.grant(root, access);
            self.links.extend(root.links.iter().cloned());
        }
        Ok(())
    }

    fn add_private_directories(
        &mut self,
        policy: &Policy,
        store: &Store,
        storage: &mut Storage,
    ) -> Result<()> {
        let is_granted = policy.roots().any(|root| self.home.starts_with(&root.real));
        let has_no_place =
            self.home.parent().is_none() || (paths::is_system_path(&self.home) && !self.home.is_dir());
        if is_granted || has_no_place || (self.home == self.workdir && policy.home.path.is_none()) {
            self.home = DISPLACED_HOME.into();
        }
        let path = self.provide_home(policy, store, storage)?;
        if self.workspace == Workspace::InPlace {
            return self.settle_in_place(path, policy, store, storage);
        }
        self.view.mount(&self.home, Source::Private { path });
        // Beside an image's files, the workspace will have another place.
        let staying =
            policy.roots().skip(usize::from(policy.workspace.is_some() && self.rootfs == Rootfs::Image));
        staying.for_each(|root| self.view.scaffold(&self.home, &root.real));
        Ok(())
    }

    /// The scratch workspace and the volumes, whose paths a caller may have picked.
    fn add_chosen_directories(
        &mut self,
        policy: &Policy,
        store: &Store,
        storage: &mut Storage,
    ) -> Result<()> {
        // Where commands start in the home, the usual place is still there for those who expect it.
        let place = if self.workdir == self.home { IMAGE_WORKSPACE.into() } else { self.workdir.clone() };
        let scratch =
            policy.workspace.is_none().then_some(&place).filter(|it| !policy.volumes.contains_key(*it));
        for path in scratch.into_iter().chain(policy.volumes.keys()) {
            let overlaps = |other: &&PathBuf| other.starts_with(path) || path.starts_with(other);
            let links = self.links.iter().map(|link| &link.path);
            // What a volume holds could not be trusted to be a mount point.
            let volumes = policy.volumes.keys().filter(|other| *other != path && path.starts_with(other));
            let taken = self
                .view
                .host_paths()
                .chain(policy.workspace.as_ref().map(|_| &self.workdir))
                .chain(links)
                .chain(volumes)
                .find(overlaps)
                .or(Some(&self.home).filter(|it| it.starts_with(path)));
            if let Some(taken) = taken {
                let (path, taken) = (path.display(), taken.display());
                return Err(Error::invalid(format!(
                    "nothing can be mounted at {path}, since {taken} is in use; pick another path"
                )));
            }
        }
        if let Some(path) = scratch {
            let source = match policy.mode {
                SandboxMode::ReadOnly => Source::Empty { writable: false },
                SandboxMode::WorkspaceWrite => Source::Private { path: storage.scratch(store, "workspace")? },
            };
            self.view.mount(path, source);
        }
        for (path, name) in &policy.volumes {
            self.view.mount(path, Source::Private { path: storage.volume(store, name)? });
        }
        Ok(())
    }

    /// Puts them on the disk, for a sandbox whose files outlive it.
    fn keep_temporary_directories(
        &mut self,
        policy: &Policy,
        store: &Store,
        storage: &mut Storage,
    ) -> Result<()> {
        if policy.kept.is_none() {
            return Ok(());
        }
        // With root, packages expect the image's own directories in /var/tmp, and an engine would not copy them in.
        let has_var_tmp = self.provider.backend == Backend::Native || !self.allow_root;
        for (path, name, is_wanted) in [("/tmp", "tmp", true), ("/var/tmp", "var-tmp", has_var_tmp)] {
            if is_wanted && self.view.enclosing(path.as_ref()).is_none() {
                self.view.mount(path.as_ref(), Source::Private { path: storage.temporary(store, name)? });
            }
        }
        Ok(())
    }

    fn protect_own_files(&mut self, policy: &Policy, store: &Store, storage: &Storage) -> Result<()> {
        env::current_exe()
            .iter()
            .chain(&policy.audit_log)
            .chain(&policy.protected_files)
            .for_each(|file| self.view.protect(file));
        if let Some(log) = policy.audit_log.as_ref().filter(|_| storage.is_dry()) {
            self.view.anticipate(log, Guard::ReadOnly);
        }
        policy.refuse_shown_secret_files(|file| {
            let holds = |it: &Source| matches!(it, Source::Host { path, .. } if file.starts_with(path));
            self.view.shows(file) || self.view.sources().any(|(_, source)| holds(source))
        })?;
        policy.hidden_files.iter().for_each(|file| self.view.hide(file));
        // Later runs read this file unasked, so it must not be made from inside either.
        if let Some(file) = crate::policy::default_config_path()
            && let (real, Some(directory)) = (paths::resolve_partly(&file).0.real, file.parent())
        {
            if self.view.writable_root(&real).is_some() && !real.starts_with(&self.host_workdir) {
                storage.make(directory)?;
                if storage.is_dry() {
                    self.view.anticipate(directory, Guard::ReadOnly);
                }
            }
            [directory, &file]
                .into_iter()
                .filter(|it| *it != self.host_workdir)
                .for_each(|path| self.view.protect(path));
            self.unclaimed_config =
                self.view.writable_root(&real).filter(|_| !file.exists()).map(|_| file.clone());
        }
        for directory in [&store.data, &store.cache] {
            // One that is missing could be made, and filled, from inside.
            if self.view.writable_root(&paths::resolve_partly(directory).0.real).is_some() {
                storage.make(directory)?;
            }
            self.view.hide(directory);
            if storage.is_dry() {
                self.view.anticipate(directory, Guard::HideDirectory);
            }
        }
        Ok(())
    }
}
