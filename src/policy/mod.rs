//! What a sandbox may do: plain, validated data.
//!
//! Flags, the config file and the builder give [`Settings`], which become a [`Config`]. Every other
//! [`Policy`] is derived from that one's, in this module alone.

pub(crate) mod agent;
mod amend;
mod assembly;
mod basis;
mod builder;
pub(crate) mod built_in;
mod config;
mod environment;
mod file;
mod grants;
pub(crate) mod hide;
pub(crate) mod image;
mod installer;
pub(crate) mod kubernetes;
mod limits;
pub(crate) mod modal;
mod modes;
pub(crate) mod network;
pub(crate) mod paths;
mod preload;
mod request;
mod settings;
mod text;
pub(crate) mod units;
mod variables;
mod widen;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

pub(crate) use basis::Basis;
pub use builder::PolicyBuilder;
pub use config::Config;
#[cfg(feature = "e2b")]
pub(crate) use config::Credentials;
pub(crate) use config::FleetLimits;
pub(crate) use file::default_path as default_config_path;
#[cfg(feature = "wrap")]
pub(crate) use file::flag_name;
pub(crate) use limits::{Gpus, Limits, SHELF_LIFE};
pub use modes::{Backend, GitMode, IsolationLevel, NetworkMode, SandboxMode};
use network::{Network, Publication};
use paths::{Resolved, Untrusted};
pub(crate) use request::Request;
pub(crate) use settings::Settings;
#[cfg(feature = "mcp")]
pub(crate) use settings::is_wheel_path;
pub(crate) use text::decode;
#[cfg(any(feature = "wrap", feature = "images", feature = "containers", feature = "modal"))]
pub(crate) use text::read_text;
#[cfg(feature = "images")]
pub(crate) use text::{MAX_TEXT_BYTES, decode_text};
pub(crate) use variables::check_variable;

/// What one sandbox may do. It is shared behind an `Arc`, and never changes.
///
/// A new field does not compile until it has been decided about in three places, each of which names every field:
/// a caller's request (`request.rs`), the install sandbox (`installer.rs`) and the home's identity (`plan/home.rs`).
#[derive(Clone)]
pub(crate) struct Policy {
    /// Absent for an empty scratch directory.
    pub workspace: Option<Resolved>,
    /// Where a caller wants that scratch directory to appear.
    pub workdir: Option<PathBuf>,
    pub mode: SandboxMode,
    pub readable_roots: Vec<Resolved>,
    pub writable_roots: Vec<Resolved>,
    /// What the server's other sandboxes can write.
    pub written_by_others: Vec<PathBuf>,
    /// Files that decide what later sandboxes are, and so must not change from inside.
    pub protected_files: Vec<PathBuf>,
    /// Files of the operator's that no sandbox may read.
    pub hidden_files: Vec<PathBuf>,
    pub hide: hide::Hide,
    pub git: GitMode,
    pub ssh_agent: bool,
    pub toolchains: bool,
    /// With the toolchains and a workspace come the host's download caches, which may hold private packages.
    pub caches: bool,
    /// Programs of the host's to make readable, with what they need.
    pub programs: Vec<PathBuf>,
    /// The coding agent whose settings and login it gets.
    pub agent: Option<std::sync::Arc<agent::Agent>>,
    pub home: Home,
    pub kept: Option<Kept>,
    /// The names of the volumes that are mounted, by their paths inside.
    pub volumes: BTreeMap<PathBuf, String>,
    pub env: BTreeMap<OsString, OsString>,
    /// Values that no log may show. A caller's `env` is not among them, or it could blank out its own commands.
    pub secrets: Vec<String>,
    /// The operator's Python requirements.
    pub packages: Vec<String>,
    /// A caller's, which nothing has checked yet.
    pub requested_packages: Vec<String>,
    /// The modules that each Python context starts with.
    pub preload: Vec<String>,
    pub allow_install: bool,
    pub allow_root: bool,
    pub allow_nested: bool,
    pub network: Network,
    pub network_mode: Option<NetworkMode>,
    pub publish: Vec<Publication>,
    pub limits: Limits,
    pub gpus: Gpus,
    /// Its directory has no links in it.
    pub audit_log: Option<PathBuf>,
    pub image: image::Recipe,
    /// Present for a step of a build: the directory in whose `upper` the step's changes to the image stay.
    pub build_layer: Option<PathBuf>,
    pub provider: Provider,
}

/// Which home a sandbox gets. By default it is the workspace's lasting one, or without a workspace a new one.
#[derive(Clone, Default)]
pub(crate) struct Home {
    pub is_fresh: bool,
    /// The operator's choice, which any sandbox may share.
    pub chosen: Option<String>,
    /// That choice is the config file's, for every command.
    pub is_chosen_for_all: bool,
    /// Gives a wrapped server a lasting home of its own, with or without a workspace.
    pub name: Option<String>,
    /// Where it appears, if not at the back end's usual place.
    pub path: Option<PathBuf>,
}

/// Where a sandbox keeps its own files, if they are to outlive it: in `parent`, under its id.
#[derive(Clone, PartialEq)]
pub(crate) struct Kept {
    pub parent: PathBuf,
    /// Given to start a sandbox on the files that are there. Without it, the id and the directory are new.
    pub id: Option<String>,
}

/// Where a sandbox runs.
#[derive(Clone, Debug, serde::Serialize)]
pub(crate) struct Provider {
    #[serde(serialize_with = "crate::choice::as_word")]
    pub backend: Backend,
    #[serde(serialize_with = "crate::choice::as_word")]
    pub isolation: IsolationLevel,
    pub runtime: Option<String>,
    pub guest_binary: Option<PathBuf>,
    #[serde(skip)]
    pub kubernetes: kubernetes::Kubernetes,
    #[serde(skip)]
    pub modal: modal::Modal,
}

impl Policy {
    pub fn scratch_workspace(&self) -> &Path {
        self.workdir.as_deref().unwrap_or(Path::new("/workspace"))
    }

    /// The workspace counts even when it is read-only, since an earlier run may have written it.
    pub fn untrusted(&self) -> Untrusted {
        let own = self.workspace.iter().chain(&self.writable_roots).map(|root| &root.real);
        Untrusted(own.chain(&self.written_by_others).cloned().collect())
    }

    /// Every path that the operator has granted.
    pub fn roots(&self) -> impl Iterator<Item = &Resolved> {
        self.workspace.iter().chain(&self.readable_roots).chain(&self.writable_roots)
    }

    /// The audit log, if it is in the workspace. A restore must not take back the record of what was done.
    pub fn log_in_workspace(&self) -> Option<PathBuf> {
        Some(self.audit_log.as_ref()?.strip_prefix(&self.workspace.as_ref()?.real).ok()?.to_owned())
    }
}

/// Keeps the order, and drops repeats.
fn distinct<T: Clone + PartialEq>(values: &[T]) -> Vec<T> {
    values
        .iter()
        .enumerate()
        .filter(|(at, value)| !values[..*at].contains(value))
        .map(|(_, value)| value.clone())
        .collect()
}
