//! Turns a policy, and what is on this host, into the place that a back end is asked to make.

mod digest;
mod environment;
mod git;
mod granted_directories;
mod in_place;
mod python;
mod storage;
mod toolchains;

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use super::view::{View, moved};
use crate::backend::{Access, Capabilities, IMAGE_HOME, IMAGE_WORKSPACE, Source, Spec, USER, Variables};
use crate::error::{Error, Result};
use crate::guest::wire::SUDO_DIRECTORY;
use crate::host::git::Repository;
use crate::host::store::Store;
use crate::policy::paths::{self, Link};
use crate::policy::{Policy, SandboxMode};
use digest::grants_digest;
use environment::inherited;
pub(super) use git::GitPlan;
use granted_directories::GrantedDirectories;
pub(super) use storage::Storage;
use storage::make_directory;

/// Where the home goes if it cannot keep its path, as when the real one is granted.
const DISPLACED_HOME: &str = "/.tideyard/home";

pub(super) struct Layout {
    /// The workspace, as commands see it.
    pub workspace: PathBuf,
    /// The same as the view has it: the operator's workspace is there under its path on the host.
    pub host_workspace: PathBuf,
    pub home: PathBuf,
    pub env: BTreeMap<OsString, OsString>,
    pub seeds: Vec<(PathBuf, Vec<u8>)>,
    pub toolchains: BTreeMap<PathBuf, &'static str>,
    pub repository: Repository,
    /// What the host's git would load or run, and the policy protects.
    pub git_paths: Vec<PathBuf>,
    /// Present if there is a git broker: whether it makes the writes in each directory, as commands see that.
    brokered: Option<Vec<(PathBuf, bool)>>,
    pub view: View,
    pub granted: GrantedDirectories,
    /// The default config file, if it is missing and the sandbox could make it.
    pub unclaimed_config: Option<PathBuf>,
    in_place: bool,
    links: BTreeSet<Link>,
}

impl Layout {
    /// `image` has the image's variables, where the sandbox has an image in place of the host's programs.
    pub fn build(
        policy: &Policy,
        image: Option<Variables>,
        capabilities: Capabilities,
        has_broker: bool,
    ) -> Result<(Self, Storage, Option<GitPlan>)> {
        paths::remembering(|| Self::inspect(policy, image, capabilities, has_broker))
    }

    fn inspect(
        policy: &Policy,
        image: Option<Variables>,
        capabilities: Capabilities,
        has_broker: bool,
    ) -> Result<(Self, Storage, Option<GitPlan>)> {
        let Capabilities { mounts_host, in_place, .. } = capabilities;
        let (store, shows_host) = (Store::locate()?, image.is_none());
        let named_home = paths::home().unwrap_or_default();
        let real_home = paths::resolve(&named_home).ok();
        let host_home = real_home.as_ref().map_or(named_home, |it| it.real.clone());
        let workspace = policy.workspace.as_ref().map_or(policy.scratch_workspace(), |it| &it.real);
        let mut this = Self {
            workspace: workspace.into(),
            host_workspace: workspace.into(),
            home: policy
                .home
                .clone()
                .unwrap_or_else(|| if shows_host { host_home.clone() } else { IMAGE_HOME.into() }),
            env: inherited(image),
            seeds: Vec::new(),
            toolchains: BTreeMap::new(),
            repository: Repository::None,
            git_paths: Vec::new(),
            brokered: None,
            view: View::new(shows_host),
            granted: GrantedDirectories::of(policy),
            unclaimed_config: None,
            in_place,
            links: real_home.iter().flat_map(|it| it.links.clone()).collect(),
        };
        let mut storage = Storage::default();
        this.add_grants(policy, &store)?;
        if mounts_host {
            this.add_private_directories(policy, &store, &mut storage)?;
        }
        let repositories = this.add_repository(policy, has_broker);
        if shows_host {
            this.add_toolchains(policy, &host_home, &repositories.programs(policy));
        } else {
            this.add_certificates(policy, &host_home);
            this.move_workspace(policy, mounts_host)?;
            if let Some(path) = this.env.get_mut(OsStr::new("PATH")).filter(|path| {
                policy.allow_root && !env::split_paths(path).any(|it| it == Path::new(SUDO_DIRECTORY))
            }) {
                *path = [OsStr::new(SUDO_DIRECTORY), path].join(OsStr::new(":"));
            }
        }
        if mounts_host && !in_place {
            this.add_chosen_directories(policy, &store, &mut storage)?;
        }
        this.add_git_settings(policy, &repositories, capabilities);
        this.protect_own_files(policy, &store)?;
        let git = this.guard_repositories(policy, repositories, capabilities);
        this.env.extend(
            [("HOME", this.home.as_os_str()), ("USER", USER.as_ref()), ("LOGNAME", USER.as_ref())]
                .map(|(name, value)| (OsString::from(name), value.to_owned())),
        );
        this.env.extend(policy.env.clone());
        if in_place && policy.network.is_on() {
            this.pass_on_proxy();
        }
        this.add_python(policy);
        Ok((this, storage, git))
    }

    pub fn spec(&self, lent: [Option<OwnedFd>; 3]) -> Spec {
        Spec {
            mounts: self.view.mounts(&self.host_workspace, &self.workspace),
            links: self.links.iter().cloned().collect(),
            home: self.home.clone(),
            brokered: self.brokered.clone(),
            lent,
        }
    }

    /// Where commands see a path of the view's.
    pub fn inside(&self, path: &Path) -> PathBuf {
        moved(path, &self.host_workspace, &self.workspace).unwrap_or_else(|| path.to_owned())
    }

    /// The opposite.
    pub fn on_host(&self, path: &Path) -> PathBuf {
        moved(path, &self.workspace, &self.host_workspace).unwrap_or_else(|| path.to_owned())
    }

    fn move_workspace(&mut self, policy: &Policy, mounts_host: bool) -> Result<()> {
        // A submodule and its repository find each other by relative paths.
        if policy.workspace.is_none()
            || (mounts_host && matches!(self.repository, Repository::Submodule { .. }))
        {
            return Ok(());
        }
        let clashes =
            |path: &&PathBuf| path.starts_with(IMAGE_WORKSPACE) && !path.starts_with(&self.host_workspace);
        if let Some(root) = policy.roots().map(|root| &root.real).find(clashes) {
            return Err(Error::invalid(format!(
                "{} cannot be granted, since the workspace appears at {IMAGE_WORKSPACE}; move it",
                root.display()
            )));
        }
        self.workspace = IMAGE_WORKSPACE.into();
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
        if is_granted || has_no_place || (self.home == self.workspace && policy.home.is_none()) {
            self.home = DISPLACED_HOME.into();
        }
        let label = policy
            .home_name
            .as_deref()
            .map(Path::new)
            .or(policy.workspace.as_ref().map(|it| it.real.as_path()));
        let path = match label.filter(|_| !policy.fresh_home) {
            Some(label) => {
                let grants = grants_digest(policy, self.view.shows_system, self.in_place);
                storage.keep(store.home(label, &grants)?)?
            }
            None => storage.scratch(store, "home")?,
        };
        if self.in_place {
            return self.settle_in_place(path, policy, store, storage);
        }
        self.view.mount(&self.home, Source::Private { path });
        // Beside an image's files, the workspace will have another place.
        let staying = policy.roots().skip(usize::from(policy.workspace.is_some() && !self.view.shows_system));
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
        let place = if self.workspace == self.home { IMAGE_WORKSPACE.into() } else { self.workspace.clone() };
        let scratch =
            policy.workspace.is_none().then_some(&place).filter(|it| !policy.mounts.contains_key(*it));
        for path in scratch.into_iter().chain(policy.mounts.keys()) {
            let overlaps = |other: &&PathBuf| other.starts_with(path) || path.starts_with(other);
            let links = self.links.iter().map(|link| &link.path);
            // What a volume holds could not be trusted to be a mount point.
            let volumes = policy.mounts.keys().filter(|other| *other != path && path.starts_with(other));
            let taken = self
                .view
                .host_paths()
                .chain(policy.workspace.as_ref().map(|_| &self.workspace))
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
        for (path, name) in &policy.mounts {
            self.view.mount(path, Source::Private { path: storage.keep(store.volume(name)?)? });
        }
        Ok(())
    }

    fn protect_own_files(&mut self, policy: &Policy, store: &Store) -> Result<()> {
        env::current_exe().iter().chain(policy.own_files()).for_each(|file| self.view.protect(file));
        policy.hidden_files.iter().for_each(|file| self.view.hide(file));
        // Later runs read this file unasked, so it must not be made from inside either.
        if let Some(file) = crate::policy::default_config_path()
            && let (real, Some(directory)) = (paths::resolve_partly(&file).0.real, file.parent())
        {
            if self.view.writable_root(&real).is_some() && !real.starts_with(&self.host_workspace) {
                make_directory(directory)?;
            }
            [directory, &file]
                .into_iter()
                .filter(|it| *it != self.host_workspace)
                .for_each(|path| self.view.protect(path));
            self.unclaimed_config =
                self.view.writable_root(&real).filter(|_| !file.exists()).map(|_| file.clone());
        }
        for directory in [&store.data, &store.cache] {
            // One that is missing could be made, and filled, from inside.
            if self.view.writable_root(&paths::resolve_partly(directory).0.real).is_some() {
                make_directory(directory)?;
            }
            self.view.hide(directory);
        }
        Ok(())
    }
}
