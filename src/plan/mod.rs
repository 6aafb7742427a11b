//! What a sandbox gets, as plain data: a policy, applied to what is on this host.
//!
//! [`Plan::new`] reads the host and starts nothing. A back end builds the sandbox from the result alone.
//!
//! A plan is always worked out in the host's paths, so every guard is found once for all back ends. The workspace moves
//! to `/workspace` only in the final list of mounts.

mod agent;
mod caches;
mod earlier_homes;
mod environment;
mod generated_hooks;
mod git;
mod git_credential;
mod hidden_toolchains;
mod home;
mod image_paths;
mod in_place;
mod layers;
mod login;
mod mounts;
mod planner;
mod python;
mod sight;
mod ssh;
mod storage;
mod toolchains;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::choice::as_word;
#[cfg(feature = "serve")]
pub(crate) use crate::guest::wire::OWN_PROGRAMS;
use crate::host::git::Repository;
use crate::host::hidden::Hidden;
use crate::policy::image::Recipe;
use crate::policy::network::Network;
use crate::policy::paths::{Link, Untrusted};
use crate::policy::{Gpus, Limits, NetworkMode, Provider, SandboxMode};
pub(crate) use caches::{CACHE_WRITES, Overlay};
pub(crate) use git::GitPlan;
pub(crate) use layers::Layers;
pub(crate) use login::Login;
pub(crate) use mounts::{Access, CopiedFile, Guard, Mount, Source, is_private};
pub(crate) use sight::{Reason, Seen, Sight};
pub(crate) use storage::Storage;
use view::{View, moved};

/// The account that commands run as, unless it has the user's name.
pub(crate) const USER: &str = "user";
/// A script for login shells.
pub(crate) const RESTORE_PATH: &str = include_str!("path.sh");
/// Where directories of the cache appear.
pub(crate) const SHARED: &str = "/.tideyard/shared";
/// Where these appear among an image's files.
const IMAGE_HOME: &str = "/home/user";
pub(crate) const IMAGE_WORKSPACE: &str = "/workspace";

pub(crate) type Variables = BTreeMap<OsString, OsString>;

/// Whose programs a sandbox has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Rootfs {
    /// The host's system directories, and the user's toolchains.
    Host,
    Image,
}

/// How a sandbox gets the workspace, and the other grants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Workspace {
    /// They are the host's own files, in a mount namespace.
    Mounted,
    /// The sandbox is on another machine, and has a copy of the workspace. Nothing else of the host's is there.
    Copied,
    /// The sandbox has no mounts or network of its own. So its home and scratch directories stay at their paths
    /// on the host, nothing in a writable directory can be guarded, and /tmp is the host's.
    InPlace,
}

/// What the planner must know of the back end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub rootfs: Rootfs,
    pub workspace: Workspace,
    /// Whether a git broker can run there.
    pub has_broker: bool,
}

/// Its serialised form leaves out the variables and the files' contents, which may be secrets.
#[derive(Serialize)]
pub(crate) struct Plan {
    pub provider: Provider,
    pub rootfs: Rootfs,
    /// For [`Rootfs::Image`].
    pub image: Recipe,
    /// Present if the root is an image of Tideyard's own store. A dry plan has not looked for that.
    #[serde(skip)]
    pub layers: Option<Layers>,
    /// Its files outlive it, and a later launch may start on them.
    #[serde(skip)]
    pub is_kept: bool,
    /// Holds the `upper` and `work` of a root that is no image's, if what root writes there must be kept.
    #[serde(skip)]
    pub kept_root: Option<PathBuf>,
    pub workspace: Workspace,
    #[serde(serialize_with = "as_word")]
    pub mode: SandboxMode,
    /// The user's directory, unless the workspace is an empty one.
    pub project: Option<PathBuf>,
    /// The workspace, as commands see it.
    pub workdir: PathBuf,
    pub home: PathBuf,
    pub login: Login,
    /// Where two have the same target, the later one covers the earlier. A copied workspace has no use for them.
    pub mounts: Vec<Mount>,
    /// Links of the host's that lead to some of the mounts.
    pub links: BTreeSet<Link>,
    /// Present if there is a git broker: whether it makes the writes in each directory, as commands see that.
    pub brokered: Option<Vec<(PathBuf, bool)>>,
    /// The volumes' names, by their paths inside.
    pub volumes: BTreeMap<PathBuf, String>,
    /// The host's paths that the operator has granted by name.
    pub roots: Vec<PathBuf>,
    /// And the programs, which come with what they need.
    pub programs: Vec<PathBuf>,
    /// The kind of each that was found, by its path inside.
    pub toolchains: BTreeMap<PathBuf, &'static str>,
    /// What the mounts of the host's caches come from.
    #[serde(skip)]
    pub overlays: Vec<Overlay>,
    /// Of the programs on `PATH` in whose place another runs.
    pub warnings: Vec<String>,
    pub network: Network,
    #[serde(serialize_with = "crate::choice::as_optional_word")]
    pub network_mode: Option<NetworkMode>,
    /// Every connection must pass the gateway, to be logged.
    pub is_audited: bool,
    pub limits: Limits,
    pub gpus: Gpus,
    pub allow_root: bool,
    pub ssh_agent: Option<ssh::SshAgent>,
    pub allow_nested: bool,

    /// Laid over an image's own; see [`Self::environment`].
    #[serde(skip)]
    env: Variables,
    /// Files for the home, by their paths in it.
    #[serde(skip)]
    pub seeds: Vec<(PathBuf, Vec<u8>)>,
    /// What a sandbox can write on the host, and so no back end may take its settings from.
    #[serde(skip)]
    pub untrusted: Untrusted,
    /// The mounts and guards in the host's paths, for work that the host does on the sandbox's behalf.
    #[serde(skip)]
    pub view: View,
    /// What `--hide` is to hide. Only a dry plan has searched for it, since a sandbox does so as it begins to watch.
    #[serde(skip)]
    pub hidden: Hidden,
    /// The workspace as the view has it: the project is there under its path on the host.
    #[serde(skip)]
    pub host_workdir: PathBuf,
    #[serde(skip)]
    pub repository: Repository,
    /// What the host's git would load or run, and the policy protects.
    #[serde(skip)]
    pub git_paths: Vec<PathBuf>,
    /// Present if the sandbox can write a work tree.
    #[serde(skip)]
    pub git: Option<GitPlan>,
    /// The default config file, if it is missing and the sandbox could make it.
    #[serde(skip)]
    pub unclaimed_config: Option<PathBuf>,
}

impl Plan {
    /// Whether there is a `--hide` glob, and something that it could match in.
    pub fn hides_files(&self) -> bool {
        !self.hidden.hide.is_empty() && !self.roots.is_empty()
    }

    /// Where commands see a path of the host's, if they see it at all.
    pub fn inside(&self, path: &Path) -> PathBuf {
        moved(path, &self.host_workdir, &self.workdir).unwrap_or_else(|| path.to_owned())
    }

    /// The opposite.
    pub fn on_host(&self, path: &Path) -> PathBuf {
        moved(path, &self.workdir, &self.host_workdir).unwrap_or_else(|| path.to_owned())
    }

    /// A path as a caller wrote it, made absolute. No shell sees it, so `~` is expanded here.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        path.strip_prefix("~").map_or_else(|_| self.workdir.join(path), |rest| self.home.join(rest))
    }

    /// The paths that are read-only although they lie in a writable grant, as commands see them.
    pub fn protected_paths(&self) -> impl Iterator<Item = PathBuf> {
        self.view.protected().map(|path| self.inside(path))
    }

    /// Whether a path looks like one in the user's home, and is in the sandbox's own.
    pub fn only_seems_users(&self, path: &Path) -> bool {
        crate::policy::paths::home().is_some_and(|users| users == self.home)
            && !path.starts_with(&self.workdir)
            && self.view.enclosing(path).is_some_and(|(mount, _)| *mount == self.home)
    }

    /// Where directories of the cache appear. Without mounts they are copies, which last as long as the home.
    pub fn shared(&self) -> PathBuf {
        match self.workspace {
            Workspace::Mounted => SHARED.into(),
            Workspace::InPlace => self.home.with_file_name("shared"),
            Workspace::Copied => self.home.join(".tideyard/shared"),
        }
    }
}
