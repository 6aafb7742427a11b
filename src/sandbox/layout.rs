//! Turns a policy, and what is on this host, into the place that a back end is asked to make.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::view::View;
use crate::backend::{Access, Guard, Source, Spec, USER};
use crate::error::{Error, Result};
use crate::host::git::{Repository, UserConfig, Watch};
use crate::host::store::{Lease, Scratch, Store, make_private};
use crate::host::toolchains::{Exposure, Finder};
use crate::policy::network::Host;
use crate::policy::paths::{self, Link, Untrusted};
use crate::policy::{GitMode, Policy, SandboxMode};

/// Where the home goes if it cannot keep its path, as when the real one is granted.
const DISPLACED_HOME: &str = "/.tideyard/home";
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Of a main repository, what a linked worktree needs to commit.
const WORKTREE_WRITES: &[&str] = &["objects", "refs", "logs", "reftable", "lfs"];
const WORKTREE_READS: &[&str] = &["hooks", "info"];

pub(super) struct Layout {
    /// The workspace, as commands see it.
    pub workspace: PathBuf,
    pub home: PathBuf,
    pub env: BTreeMap<OsString, OsString>,
    pub seeds: Vec<(PathBuf, Vec<u8>)>,
    pub toolchains: BTreeMap<PathBuf, &'static str>,
    pub repository: Repository,
    /// What the host's git would load or run, and the policy protects.
    pub git_paths: Vec<PathBuf>,
    pub view: View,
    /// The default config file, if it is missing and the sandbox could make it.
    pub unclaimed_config: Option<PathBuf>,
    links: BTreeSet<Link>,
}

/// The directories that Tideyard holds for one sandbox.
#[derive(Default)]
pub(super) struct Storage {
    scratch: Option<Scratch>,
    leases: Vec<Lease>,
}

impl Storage {
    pub fn has_scratch(&self) -> bool {
        self.scratch.is_some()
    }

    fn scratch(&mut self, store: &Store, name: &str) -> Result<PathBuf> {
        let scratch = match &mut self.scratch {
            Some(scratch) => scratch,
            none => none.insert(store.scratch()?),
        };
        let path = scratch.path.join(name);
        make_private(&path).map_err(|error| Error::io(format!("make {}", path.display()), error))?;
        Ok(path)
    }

    /// A directory in a leased one, whose own mode and owner thus stay out of the sandbox's hands.
    fn keep(&mut self, lease: Lease) -> Result<PathBuf> {
        let path = lease.path.join("files");
        make_private(&path).map_err(|error| Error::io(format!("make {}", path.display()), error))?;
        self.leases.push(lease);
        Ok(path)
    }
}

impl Layout {
    pub fn build(policy: &Policy) -> Result<(Self, Storage, Option<Watch>)> {
        let store = Store::locate()?;
        let named_home = paths::home().unwrap_or_default();
        let real_home = paths::resolve(&named_home).ok();
        let mut this = Self {
            workspace: policy.workspace.as_ref().map_or(&policy.scratch_workspace, |it| &it.real).clone(),
            home: real_home.as_ref().map_or(named_home, |it| it.real.clone()),
            env: inherited(),
            seeds: Vec::new(),
            toolchains: BTreeMap::new(),
            repository: Repository::None,
            git_paths: Vec::new(),
            view: View::default(),
            unclaimed_config: None,
            links: real_home.iter().flat_map(|it| it.links.clone()).collect(),
        };
        let host_home = this.home.clone();
        if let Some(home) = &policy.home {
            this.home = home.clone();
        }
        let mut storage = Storage::default();
        this.add_grants(policy, &store)?;
        this.add_private_directories(policy, &store, &mut storage)?;
        let watch = this.add_git(policy, &host_home);
        this.add_toolchains(policy, &host_home);
        this.add_chosen_directories(policy, &store, &mut storage)?;
        this.protect_own_files(policy, &store)?;
        this.env.extend(
            [("HOME", this.home.as_os_str()), ("USER", USER.as_ref()), ("LOGNAME", USER.as_ref())]
                .map(|(name, value)| (OsString::from(name), value.to_owned())),
        );
        this.env.extend(policy.env.clone());
        this.add_python(policy);
        Ok((this, storage, watch))
    }

    pub fn spec(&self, lent: [Option<OwnedFd>; 3]) -> Spec {
        Spec {
            mounts: self.view.mounts(),
            links: self.links.iter().cloned().collect(),
            home: self.home.clone(),
            lent,
        }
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
            [&store.data, &store.cache].iter().filter_map(|it| it.canonicalize().ok()).collect();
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
        if is_granted || has_no_place || self.home == self.workspace {
            self.home = DISPLACED_HOME.into();
        }
        let label = policy
            .home_name
            .as_deref()
            .map(Path::new)
            .or(policy.workspace.as_ref().map(|it| it.real.as_path()));
        let path = match label.filter(|_| !policy.fresh_home) {
            Some(label) => storage.keep(store.home(label, &grants_digest(policy))?)?,
            None => storage.scratch(store, "home")?,
        };
        self.view.mount(&self.home, Source::Private { path });
        policy.roots().for_each(|root| self.view.scaffold(&self.home, &root.real));
        Ok(())
    }

    /// The scratch workspace and the volumes, whose paths a caller may have picked.
    fn add_chosen_directories(
        &mut self,
        policy: &Policy,
        store: &Store,
        storage: &mut Storage,
    ) -> Result<()> {
        let scratch = policy
            .workspace
            .is_none()
            .then_some(&self.workspace)
            .filter(|it| !policy.mounts.contains_key(*it));
        for path in scratch.into_iter().chain(policy.mounts.keys()) {
            let overlaps = |other: &&PathBuf| other.starts_with(path) || path.starts_with(other);
            let links = self.links.iter().map(|link| &link.path);
            // What a volume holds could not be trusted to be a mount point.
            let volumes = policy.mounts.keys().filter(|other| *other != path && path.starts_with(other));
            let taken = self
                .view
                .host_paths()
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

    fn add_git(&mut self, policy: &Policy, host_home: &Path) -> Option<Watch> {
        let mut untrusted = policy.untrusted();
        if policy.workspace.is_some() {
            self.repository = Repository::locate(&self.workspace, &untrusted);
        }
        let directory = self.repository.directory(&self.workspace);
        let user = UserConfig::read(host_home, directory.as_deref());
        self.seeds.extend(user.seeds(&untrusted, matches!(self.repository, Repository::Worktree { .. })));
        policy.workspace.as_ref()?;

        let commits = policy.mode == SandboxMode::WorkspaceWrite && policy.git != GitMode::ReadOnly;
        untrusted.0.extend(
            self.add_outer_repository(if commits { Access::Write } else { Access::ReadAsOwner }, policy.git),
        );
        if policy.mode == SandboxMode::ReadOnly && policy.writable_roots.is_empty() {
            return None;
        }
        let (watch, sensitive) = Watch::start(&self.workspace, user, untrusted);
        if policy.git == GitMode::ReadOnly {
            directory.iter().for_each(|directory| self.view.protect(directory));
        }
        if policy.git != GitMode::Write {
            directory.iter().for_each(|directory| self.view.guard(directory, Guard::Pin));
            self.git_paths = sensitive
                .iter()
                .flat_map(|path| [paths::normalize(path), paths::resolve_partly(path).0.real])
                .collect();
            // Hooks kept at the top of the workspace can only be watched.
            let is_top = |path: &Path| path.canonicalize().is_ok_and(|real| self.workspace.starts_with(real));
            sensitive.iter().filter(|path| !is_top(path)).for_each(|path| self.view.protect(path));
        }
        Some(watch)
    }

    /// Shows the parts of a repository that lie outside the workspace, and returns the writable ones.
    fn add_outer_repository(&mut self, access: Access, mode: GitMode) -> Vec<PathBuf> {
        let mut parts = Vec::new();
        match self.repository.clone() {
            Repository::Submodule { directory } => parts.push((directory, access)),
            Repository::Worktree { common, .. } if mode == GitMode::Write => parts.push((common, access)),
            Repository::Worktree { entry, common } => {
                if !self.view.shows(&common) {
                    // Git takes its locks next to these files. Without a packed-refs that it cannot
                    // replace, `git pack-refs` would move the branches into this short-lived directory.
                    self.view.mount(&common, Source::Empty { writable: access == Access::Write });
                    let always = ["HEAD", "config", "packed-refs"].map(|name| common.join(name));
                    for path in
                        always.into_iter().chain(Some(common.join("shallow")).filter(|it| it.exists()))
                    {
                        self.view.mount(&path.clone(), Source::Tracked { path });
                    }
                    self.view.scaffold(&self.home, &common);
                }
                parts.extend(WORKTREE_WRITES.iter().map(|name| (common.join(name), access)));
                parts.extend(WORKTREE_READS.iter().map(|name| (common.join(name), Access::ReadAsOwner)));
                parts.push((entry, access));
            }
            _ => {}
        }
        parts.retain(|(path, _)| path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()));
        for (path, access) in &parts {
            self.view.mount(path, Source::Host { path: path.clone(), is_directory: true, access: *access });
            self.view.scaffold(&self.home, path);
        }
        parts.into_iter().filter(|(_, access)| *access == Access::Write).map(|(path, _)| path).collect()
    }

    fn add_toolchains(&mut self, policy: &Policy, host_home: &Path) {
        let mut finder = Finder {
            untrusted: &policy.untrusted(),
            home: host_home,
            inner_home: &self.home,
            can_reach: &|host| match host.map(Host::parse) {
                Some(host) => host.is_ok_and(|host| policy.network.decide(&host, None).is_some()),
                None => policy.network.is_on(),
            },
            exposure: Exposure::default(),
        };
        finder.add_certificates();
        if policy.toolchains {
            finder.add_toolchains();
        }
        let exposure = finder.exposure;
        for (target, source) in exposure.binds {
            if !self.view.shows(&target) {
                let source = Source::Host {
                    path: source.real,
                    is_directory: source.is_directory,
                    access: Access::Read,
                };
                self.view.mount(&target, source);
            }
        }
        // What the operator has granted by name stays granted.
        let granted = Untrusted(policy.roots().map(|root| root.real.clone()).collect());
        exposure.hidden.iter().filter(|path| !granted.contains(path)).for_each(|path| self.view.hide(path));
        self.links.extend(exposure.links);
        self.env.extend(exposure.env);
        self.seeds.extend(exposure.seeds);
        self.toolchains = exposure.found;
    }

    fn protect_own_files(&mut self, policy: &Policy, store: &Store) -> Result<()> {
        env::current_exe()
            .iter()
            .chain(&policy.audit_log)
            .chain(policy.config_file())
            .for_each(|file| self.view.protect(file));
        // Later runs read this file unasked, so it must not be made from inside either.
        if let Some(file) = crate::policy::default_config_path()
            && let (real, Some(directory)) = (paths::resolve_partly(&file).0.real, file.parent())
        {
            if self.view.writable_root(&real).is_some() && !real.starts_with(&self.workspace) {
                make_private(directory)
                    .map_err(|error| Error::io(format!("make {}", directory.display()), error))?;
            }
            [directory, &file]
                .into_iter()
                .filter(|it| *it != self.workspace)
                .for_each(|path| self.view.protect(path));
            self.unclaimed_config =
                self.view.writable_root(&real).filter(|_| !file.exists()).map(|_| file.clone());
        }
        for directory in [&store.data, &store.cache] {
            // One that is missing could be made, and filled, from inside.
            if self.view.writable_root(&paths::resolve_partly(directory).0.real).is_some() {
                make_private(directory)
                    .map_err(|error| Error::io(format!("make {}", directory.display()), error))?;
            }
            self.view.hide(directory);
        }
        Ok(())
    }
}

fn inherited() -> BTreeMap<OsString, OsString> {
    let passes =
        |name: &str| ["PATH", "TERM", "TZ", "LANG", "LANGUAGE"].contains(&name) || is_locale_category(name);
    let mut variables = BTreeMap::from([("PATH".into(), DEFAULT_PATH.into())]);
    variables.extend(env::vars_os().filter(|(name, _)| name.to_str().is_some_and(passes)));
    variables
}

/// Not every `LC_` name: people pass secrets in those, because SSH lets them through.
fn is_locale_category(name: &str) -> bool {
    const CATEGORIES: &str = "ALL ADDRESS COLLATE CTYPE IDENTIFICATION MEASUREMENT MESSAGES MONETARY NAME NUMERIC PAPER TELEPHONE TIME";
    name.strip_prefix("LC_").is_some_and(|category| CATEGORIES.split(' ').any(|known| known == category))
}

/// Runs with different grants get different homes. Otherwise one could leave a secret there for a
/// run that may send it away, or a start-up script for a run that may write more.
///
/// The digest names stored homes, so what goes into it for an existing setting must never change.
fn grants_digest(policy: &Policy) -> blake3::Hash {
    let mut grants = BTreeSet::<(&str, OsString)>::new();
    for workspace in policy.workspace.iter().map(|it| &it.real) {
        let owner = workspace.metadata().map(|metadata| metadata.uid()).unwrap_or_default();
        grants.extend([("workspace", workspace.into()), ("owner", owner.to_string().into())]);
    }
    grants.extend(policy.readable_roots.iter().map(|root| ("read", root.real.clone().into())));
    grants.extend(policy.writable_roots.iter().map(|root| ("write", root.real.clone().into())));
    grants.extend(policy.env.keys().map(|name| ("env", name.clone())));
    grants.extend(policy.mounts.values().map(|name| ("volume", name.into())));
    grants.extend(policy.network.rules.iter().map(|rule| ("host", rule.to_string().into())));
    grants.extend(policy.home_name.iter().map(|name| ("name", name.into())));
    let switches = [
        ("read-only", policy.mode == SandboxMode::ReadOnly),
        ("git-read-only", policy.git == GitMode::ReadOnly),
        ("git-write", policy.git == GitMode::Write),
        ("no-toolchains", !policy.toolchains),
        ("network", policy.network.open),
    ];
    grants.extend(switches.iter().filter(|(_, on)| *on).map(|(name, _)| (*name, OsString::new())));
    let mut digest = blake3::Hasher::new();
    for (kind, value) in grants {
        digest.update(kind.as_bytes()).update(b"=").update(value.as_encoded_bytes()).update(b"\0");
    }
    digest.finalize()
}
