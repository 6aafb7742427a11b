//! What a sandbox may do: plain, validated data.

mod assembly;
mod builder;
mod config;
mod environment;
mod errand;
mod grants;
pub(crate) mod image;
pub(crate) mod kubernetes;
mod limits;
pub(crate) mod modal;
mod modes;
pub(crate) mod network;
pub(crate) mod paths;
mod request;
mod settings;
mod text;
pub(crate) mod units;
mod variables;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use builder::PolicyBuilder;
use config::Config;
pub(crate) use config::default_path as default_config_path;
#[cfg(feature = "wrap")]
pub(crate) use config::flag_name;
pub(crate) use limits::{Gpus, Limits, SHELF_LIFE};
pub use modes::{Backend, GitMode, IsolationLevel, NetworkMode, SandboxMode};
use network::{Network, Publication};
use paths::{Resolved, Untrusted};
pub(crate) use request::Request;
pub(crate) use settings::Settings;
#[cfg(feature = "mcp")]
pub(crate) use settings::is_wheel_path;
#[cfg(any(feature = "wrap", feature = "containers", feature = "modal"))]
pub(crate) use text::read_text;
pub(crate) use variables::check_variable;

/// The variables that tell a back end where to go, or as whom.
const CREDENTIALS: [&str; 14] = [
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

/// What a sandbox may do. The default is an empty workspace, the system's programs and the user's
/// toolchains, and no network.
#[derive(Clone)]
pub struct Policy {
    /// Absent for an empty scratch directory.
    pub(crate) workspace: Option<Resolved>,
    /// Where a caller wants that scratch directory to appear.
    pub(crate) workdir: Option<PathBuf>,
    pub(crate) mode: SandboxMode,
    pub(crate) readable_roots: Vec<Resolved>,
    pub(crate) writable_roots: Vec<Resolved>,
    /// What the server's other sandboxes can write.
    written_by_others: Vec<PathBuf>,
    pub(crate) git: GitMode,
    pub(crate) toolchains: bool,
    pub(crate) env: BTreeMap<OsString, OsString>,
    /// Those of them whose values come from our own environment.
    pub(crate) passed_on: Vec<OsString>,
    /// Values that the audit log must not show. A caller's `env` is not among them, or it could blank
    /// out its own commands.
    pub(crate) secrets: Vec<String>,
    pub(crate) fresh_home: bool,
    /// Present if the workspace is to be checkpointed first, and then filled with a lock that keeps it from `clean`.
    pub(crate) checkpoint: Option<Arc<tokio::sync::OnceCell<Option<std::fs::File>>>>,
    /// Gives the sandbox a lasting home of its own, with or without a workspace.
    pub(crate) home_name: Option<String>,
    /// Where the home appears, if not at the back end's usual place.
    pub(crate) home: Option<PathBuf>,
    /// Python requirements: the operator's.
    pub(crate) packages: Vec<String>,
    /// And a caller's, which nothing has checked yet.
    pub(crate) requested_packages: Vec<String>,
    pub(crate) allow_install: bool,
    pub(crate) allow_root: bool,
    pub(crate) network: Network,
    pub(crate) network_mode: Option<NetworkMode>,
    pub(crate) publish: Vec<Publication>,
    pub(crate) limits: Limits,
    /// Those that may be mounted.
    pub(crate) volumes: Vec<String>,
    /// Those that are, by their path inside.
    pub(crate) mounts: BTreeMap<PathBuf, String>,
    pub(crate) max_sandboxes: u32,
    /// How many of those are started before anybody asks.
    pub(crate) warm: u32,
    /// Its directory has no links in it.
    pub(crate) audit_log: Option<PathBuf>,
    pub(crate) backend: Backend,
    pub(crate) isolation: IsolationLevel,
    pub(crate) image: image::Recipe,
    pub(crate) runtime: Option<String>,
    pub(crate) kubernetes: kubernetes::Kubernetes,
    pub(crate) guest_binary: Option<PathBuf>,
    pub(crate) max_gpus: u32,
    /// What this sandbox gets of them.
    pub(crate) gpus: Gpus,
    pub(crate) modal: modal::Modal,
    /// What a program has given in place of variables such as `E2B_API_KEY`.
    credentials: Arc<BTreeMap<String, String>>,
    /// Programs of the host's to make readable, with what they need.
    pub(crate) programs: Vec<PathBuf>,
    /// Files of the operator's that no sandbox may read.
    pub(crate) hidden_files: Vec<PathBuf>,
    /// What it was made from, so that a template can be laid over that.
    sources: Arc<(Settings, Arc<Config>)>,
}

impl std::fmt::Debug for Policy {
    /// Shows no variable, since those may be secrets.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Policy")
            .field("roots", &self.roots().map(|root| &root.real).collect::<Vec<_>>())
            .field("mode", &self.mode)
            .field("network", &self.network)
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}

impl Policy {
    /// Starts from the default policy.
    pub fn builder() -> PolicyBuilder {
        PolicyBuilder::default()
    }

    /// One of the [`CREDENTIALS`].
    #[cfg(feature = "_remote")]
    pub(crate) fn credential(&self, name: &str) -> Option<String> {
        debug_assert!(CREDENTIALS.contains(&name), "{name} is not listed");
        self.credentials
            .get(name)
            .cloned()
            .or_else(|| std::env::var(name).ok())
            .filter(|value| !value.is_empty())
    }

    pub(crate) fn scratch_workspace(&self) -> &Path {
        self.workdir.as_deref().unwrap_or(Path::new("/workspace"))
    }

    /// Whether `git` was asked for, and is not just the default.
    pub(crate) fn names_git_mode(&self) -> bool {
        self.sources.0.git.is_some()
    }

    pub(crate) fn config_file(&self) -> Option<&PathBuf> {
        self.sources.1.path.as_ref()
    }

    /// The files that decide what later sandboxes are, and so must not change from inside.
    pub(crate) fn own_files(&self) -> impl Iterator<Item = &PathBuf> {
        let (settings, config) = &*self.sources;
        let recipes = config
            .templates
            .values()
            .chain([settings])
            .flat_map(|it| it.containerfile.iter().chain(&it.guest_binary));
        self.audit_log.iter().chain(self.config_file()).chain(recipes)
    }

    pub(crate) fn templates(&self) -> impl Iterator<Item = &str> {
        self.sources.1.template_names()
    }

    /// The workspace counts even when it is read-only, since an earlier run may have written it.
    pub(crate) fn untrusted(&self) -> Untrusted {
        let own = self.workspace.iter().chain(&self.writable_roots).map(|root| &root.real);
        Untrusted(own.chain(&self.written_by_others).cloned().collect())
    }

    /// Every path that the operator has granted.
    pub(crate) fn roots(&self) -> impl Iterator<Item = &Resolved> {
        self.workspace.iter().chain(&self.readable_roots).chain(&self.writable_roots)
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
