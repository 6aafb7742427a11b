//! The settings as an operator gives them.
//!
//! The flags are their one definition. The config file and the `TIDEYARD_*` variables name the same
//! flags, and their values go through the same parsers.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Arg, ArgAction, Args, Command, FromArgMatches, value_parser};

use super::kubernetes::Kubernetes;
use super::modes::{Backend, GitMode, IsolationLevel, NetworkMode, SandboxMode};
use super::network::{GitHost, Publication, RequestRule, Rule, SecretFrom, SecretHosts, Source, secret_name};
use super::{image, limits, paths, units};
use crate::choice::Choice;
use crate::error::suggestion;

// The headings of `--help`.
const FILES: &str = "Files and variables";
const GIT: &str = "Git";
const NETWORK: &str = "Network";
const SECRETS: &str = "Secrets";
const LIMITS: &str = "Limits";
const PYTHON: &str = "Python and packages";
const SERVERS: &str = "A server's callers";
const BACKEND: &str = "Back end and image";
const MODAL: &str = "Modal";
const CONFIG: &str = "Config and logs";

#[derive(Args, Clone, Debug, Default)]
#[command(mut_args(as_switch))]
pub(crate) struct Settings {
    /// The one project directory [default: for `run`, the current directory; else an empty one]
    #[arg(long, value_name = "DIR", help_heading = FILES)]
    pub workspace: Option<PathBuf>,

    /// Whether the workspace is writable [default: workspace-write]
    #[arg(long, value_name = "MODE", value_parser = SandboxMode::parser(), help_heading = FILES)]
    pub sandbox_mode: Option<SandboxMode>,

    /// A file or directory that commands may read (repeatable)
    #[arg(long, value_name = "PATH", help_heading = FILES)]
    pub readable_root: Vec<PathBuf>,

    /// A file or directory that commands may read and write (repeatable)
    #[arg(long, value_name = "PATH", help_heading = FILES)]
    pub writable_root: Vec<PathBuf>,

    /// Hide what matches in the workspace or a root, as a line of .gitignore would; `ignored:GLOB` hides only
    /// files that git ignores (repeatable)
    #[arg(long, value_name = "GLOB", help_heading = FILES)]
    pub hide: Vec<String>,

    /// What commands may do to the git repository [default: protect]
    #[arg(long, value_name = "MODE", value_parser = GitMode::parser(), help_heading = GIT)]
    pub git: Option<GitMode>,

    /// Let git use your credential helper's login for this HTTPS host, unseen; allows the host (repeatable)
    #[arg(long, value_name = "HOST[:PORT]", help_heading = GIT)]
    pub git_credential: Vec<GitHost>,

    /// Let your ssh agent list its keys and sign, for ssh logins and for commits
    #[arg(long, value_name = SWITCH, help_heading = GIT)]
    pub ssh_agent: Option<bool>,

    /// Hide the toolchains on PATH, and their download caches
    #[arg(long, value_name = SWITCH, help_heading = FILES)]
    pub no_toolchains: Option<bool>,

    /// Set a variable, or without a value pass on yours (repeatable)
    #[arg(long, value_name = "KEY[=VALUE]", help_heading = FILES)]
    pub env: Vec<OsString>,

    /// Allow any public address; the host's loopback and private ranges stay closed
    #[arg(long, value_name = SWITCH, help_heading = NETWORK)]
    pub network: Option<bool>,

    /// Allow no network access, whatever a template or the config file says
    #[arg(long, value_name = SWITCH, help_heading = NETWORK)]
    pub no_network: Option<bool>,

    /// Allow a host, *.example.com or localhost:PORT; without a port, 80 and 443 (repeatable)
    #[arg(long, value_name = "HOST[:PORT]", help_heading = NETWORK)]
    pub allow_host: Vec<Rule>,

    /// Allow a host for such requests only, such as 'GET,HEAD api.example.com/v1/**' (repeatable)
    #[arg(long, value_name = "'METHOD HOST[:PORT]/PATH'", help_heading = NETWORK)]
    pub allow_request: Vec<RequestRule>,

    /// Hold a connection to any other host while you are asked; `tideyard allow` answers
    #[arg(long, value_name = SWITCH, help_heading = NETWORK)]
    pub ask: Option<bool>,

    /// How long such a connection waits, before it is denied [default: 60]
    #[arg(long, value_name = "SECS", value_parser = units::time_limit, help_heading = NETWORK)]
    pub ask_timeout: Option<Duration>,

    /// Insist on one kind of gateway [default: transparent where possible]
    #[arg(long, value_name = "MODE", value_parser = NetworkMode::parser(), help_heading = NETWORK)]
    pub network_mode: Option<NetworkMode>,

    /// Make a port of the sandbox reachable on the host's loopback; HOSTPORT 0 picks one (repeatable)
    #[arg(long, value_name = "[HOSTPORT:]PORT", help_heading = NETWORK)]
    pub publish: Vec<Publication>,

    /// Set NAME to a placeholder, which becomes your NAME in requests to these hosts; allows them (repeatable)
    #[arg(long, value_name = "NAME@HOST[:PORT][,...]", help_heading = SECRETS)]
    pub secret: Vec<SecretHosts>,

    /// Take a secret's value from file:PATH or command:CMD, and not from your variable (repeatable)
    #[arg(long, value_name = "NAME=SOURCE", help_heading = SECRETS)]
    pub secret_from: Vec<SecretFrom>,

    /// Put a secret's value into a URL's query too, where servers may log it (repeatable)
    #[arg(long, value_name = "NAME", value_parser = secret_name, help_heading = SECRETS)]
    pub secret_in_query: Vec<String>,

    /// The most memory for each sandbox, such as 512m or 2G
    #[arg(long, value_name = "SIZE", value_parser = limits::parse_memory, help_heading = LIMITS)]
    pub memory: Option<u64>,

    /// The most that each sandbox may add to the disk, such as 500m or 10G [default: all but the host's reserve]
    #[arg(long, value_name = "SIZE", value_parser = limits::parse_disk, help_heading = LIMITS)]
    pub disk: Option<u64>,

    /// The most cores for each sandbox
    #[arg(long, value_name = "N", value_parser = limits::parse_cpus, help_heading = LIMITS)]
    pub cpus: Option<f64>,

    /// The most processes and threads in each sandbox [default: 4096]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), help_heading = LIMITS)]
    pub max_processes: Option<u32>,

    /// The longest that a sandbox lives
    #[arg(long, value_name = "SECS", value_parser = units::time_limit, help_heading = LIMITS)]
    pub lifetime: Option<Duration>,

    /// Use a throw-away home in place of the workspace's lasting one
    #[arg(long, value_name = SWITCH, help_heading = FILES)]
    pub fresh_home: Option<bool>,

    /// Use the lasting home of this name, which several workspaces may share
    #[arg(long, value_name = "NAME", value_parser = super::grants::home_name, help_heading = FILES)]
    pub home: Option<String>,

    /// A lasting volume that a server's callers may mount (repeatable)
    #[arg(long, value_name = "NAME", value_parser = super::grants::volume_name, help_heading = SERVERS)]
    pub volume: Vec<String>,

    /// A Python requirement, which is installed once and cached (repeatable)
    #[arg(long, value_name = "SPEC", help_heading = PYTHON)]
    pub package: Vec<String>,
    /// A Python module to import ahead of every context's first cell (repeatable)
    #[arg(long, value_name = "MODULE", value_parser = super::preload::module_name, help_heading = PYTHON)]
    pub preload: Vec<String>,
    /// Import nothing ahead, not even a template's modules
    #[arg(long, value_name = SWITCH, help_heading = PYTHON)]
    pub no_preload: Option<bool>,
    /// Let callers ask for packages too: Debian's by name, and Python's by name and version, as wheels
    #[arg(long, value_name = SWITCH, help_heading = SERVERS)]
    pub allow_install: Option<bool>,
    /// Give commands a `sudo`; on native, a package manager needs --image too
    #[arg(long, value_name = SWITCH, help_heading = BACKEND)]
    pub allow_root: Option<bool>,
    /// Let programs build sandboxes of their own, as Chromium and bubblewrap do; this weakens the outer one
    #[arg(long, value_name = SWITCH, help_heading = BACKEND)]
    pub allow_nested: Option<bool>,
    /// The most sandboxes that a server's callers may launch at once [default: 256; 8 in a cloud]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), help_heading = SERVERS)]
    pub max_sandboxes: Option<u32>,
    /// How many of those to keep started ahead, for launches that ask for nothing special [default: 0]
    #[arg(long, value_name = "N", help_heading = SERVERS)]
    pub warm: Option<u32>,

    /// Where sandboxes run [default: native]
    #[arg(long, value_name = "NAME", value_parser = Backend::parser(), help_heading = BACKEND)]
    pub backend: Option<Backend>,

    /// The kernel mechanisms to use [default: namespaces]
    #[arg(long, value_name = "LEVEL", value_parser = IsolationLevel::parser(), help_heading = BACKEND)]
    pub isolation: Option<IsolationLevel>,

    /// The container image, or the E2B template [default: on native, the host's system; else python:3.13-slim; base]
    #[arg(long, value_name = "REF", value_parser = image::name_or_archive, help_heading = BACKEND)]
    pub image: Option<String>,
    /// A registry to pull from when a caller or the project's Dockerfile names an image (repeatable)
    #[arg(long, value_name = "HOST[:PORT]", value_parser = image::reference::registry, help_heading = BACKEND)]
    pub allow_registry: Vec<String>,
    /// Use the official image of this Python, such as 3.12
    #[arg(long, value_name = "X.Y", value_parser = image::python_version, help_heading = PYTHON)]
    pub python_version: Option<String>,
    /// Build the image from this file, once for each content
    #[arg(long, value_name = "FILE", help_heading = BACKEND)]
    pub containerfile: Option<PathBuf>,
    /// A Debian package to add to the image, which is built once (repeatable)
    #[arg(long, value_name = "NAME", value_parser = image::apt_package, help_heading = PYTHON)]
    pub apt_package: Vec<String>,
    /// The engine's OCI runtime to use, such as runsc, or the pods' RuntimeClass
    #[arg(long, value_name = "NAME", help_heading = BACKEND)]
    pub runtime: Option<String>,
    /// A guest for another architecture, from `tideyard doctor --write-guest` there
    #[arg(long, value_name = "FILE", help_heading = BACKEND)]
    pub guest_binary: Option<PathBuf>,
    /// The most GPUs that all of a server's sandboxes may hold [default: 0]
    #[arg(long, value_name = "N", help_heading = SERVERS)]
    pub max_gpus: Option<u32>,
    /// The app at Modal that sandboxes belong to [default: tideyard]
    #[arg(long, value_name = "NAME", value_parser = super::modal::name, help_heading = MODAL)]
    pub modal_app: Option<String>,
    /// A secret that is stored at Modal, whose variables every command gets (repeatable)
    #[arg(long, value_name = "NAME", value_parser = super::modal::name, help_heading = MODAL)]
    pub modal_secret: Vec<String>,
    /// Checkpoint the workspace before anything runs, for `tideyard diff` and `tideyard restore`
    #[arg(long, value_name = SWITCH, help_heading = FILES)]
    pub checkpoint: Option<bool>,
    /// Append each command, tool call and connection decision to this file, as JSON Lines
    #[arg(long, value_name = "FILE", help_heading = CONFIG)]
    pub audit_log: Option<PathBuf>,

    /// A named set of these settings: data-science, or one from the config file
    #[arg(long, value_name = "NAME", help_heading = CONFIG)]
    pub template: Option<String>,

    /// A TOML file of these settings [default: ~/.config/tideyard/config.toml]
    #[arg(long, value_name = "FILE", help_heading = CONFIG)]
    pub config: Option<PathBuf>,

    /// The NAME of `tideyard agent`, whose section of the config file applies.
    #[arg(skip)]
    pub agent: Option<String>,

    #[command(flatten)]
    pub kubernetes: Kubernetes,
}

pub(super) const SWITCH: &str = "BOOL";

/// A switch is on by its name alone, and `--name=false` turns off what a file has turned on.
fn as_switch(flag: Arg) -> Arg {
    match flag.get_value_names() {
        Some([name]) if name == SWITCH => {
            flag.num_args(0..=1).require_equals(true).default_missing_value("true").hide_possible_values(true)
        }
        _ => flag,
    }
}

impl Settings {
    /// These settings, with `lower` filling the gaps. Lists add up.
    pub fn over(self, mut lower: Self) -> Self {
        if self.no_network == Some(true) || self.network == Some(false) {
            (lower.network, lower.allow_host) = (None, Vec::new());
            lower.ask = None;
            (lower.secret, lower.allow_request, lower.git_credential) = Default::default();
        }
        if self.network == Some(true) || self.ask == Some(true) || self.names_hosts() {
            lower.no_network = None;
        }
        // Each of these names the image, so the higher one takes the lower one's place.
        if self.image.is_some() || self.python_version.is_some() || self.containerfile.is_some() {
            (lower.image, lower.python_version, lower.containerfile) = (None, None, None);
        }
        if self.home.is_some() || self.fresh_home == Some(true) {
            (lower.home, lower.fresh_home) = (None, None);
        }
        self.beside(lower)
    }

    pub fn names_hosts(&self) -> bool {
        self.allow_host.len() + self.allow_request.len() + self.secret.len() + self.git_credential.len() > 0
    }

    /// The same within one layer, where a contradiction must stay visible.
    pub fn beside(self, lower: Self) -> Self {
        macro_rules! merged {
            ($($single:ident)*; $($list:ident)*) => {
                Self {
                    $($single: self.$single.or(lower.$single),)*
                    $($list: [lower.$list, self.$list].concat(),)*
                    kubernetes: self.kubernetes.beside(lower.kubernetes),
                }
            };
        }
        merged!(
            workspace sandbox_mode git no_toolchains network no_network network_mode memory disk cpus max_processes
            lifetime fresh_home checkpoint allow_install allow_root max_sandboxes backend isolation audit_log template config
            ssh_agent
            ask ask_timeout agent
            home allow_nested no_preload
            image python_version containerfile runtime guest_binary warm max_gpus modal_app;
            readable_root writable_root env allow_host publish volume package apt_package modal_secret
            git_credential allow_request secret secret_from secret_in_query
            hide preload
            allow_registry
        )
    }

    /// Makes relative paths start at `base`.
    pub fn anchor(&mut self, base: &Path) {
        let singles = self
            .workspace
            .iter_mut()
            .chain(&mut self.audit_log)
            .chain(&mut self.containerfile)
            .chain(&mut self.guest_binary);
        for path in singles.chain(&mut self.readable_root).chain(&mut self.writable_root) {
            if !path.as_os_str().is_empty() {
                *path = base.join(paths::expand_home(path));
            }
        }
        self.image = self.image.take().map(|it| image::anchored(&it, base));
        for from in &mut self.secret_from {
            if let Source::File(path) = &mut from.source {
                *path = base.join(paths::expand_home(path));
            }
        }
        for wheel in self.package.iter_mut().filter(|it| is_wheel_path(it)) {
            *wheel = base.join(paths::expand_home(wheel.as_ref())).to_string_lossy().into();
        }
    }
}

/// Whether a value of `--package` is a path.
pub(crate) fn is_wheel_path(package: &str) -> bool {
    package.ends_with(".whl") && !package.contains("://")
}

/// Reads settings that come as names with values.
pub(super) struct Keys(Command);

impl Keys {
    pub fn new() -> Self {
        let command = Command::new("").no_binary_name(true).disable_help_flag(true);
        Self(Settings::augment_args(command))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.get_arguments().filter_map(Arg::get_long)
    }

    /// Whether the setting takes a list, or the complaint that there is no such setting.
    pub fn is_list(&self, name: &str) -> Result<bool, String> {
        let flag = self.0.get_arguments().find(|flag| flag.get_long() == Some(name));
        let unknown = || {
            format!(
                "unknown key `{name:.64}`{}",
                suggestion(&format!("{name:.64}"), self.names().chain(["agents", "templates"]))
            )
        };
        flag.map(|flag| matches!(flag.get_action(), ArgAction::Append)).ok_or_else(unknown)
    }

    /// The settings that hold just this value.
    pub fn parse(&mut self, name: &str, value: &OsStr) -> Result<Settings, String> {
        let word = [OsStr::new(&format!("--{name}=")), value].join(OsStr::new(""));
        self.0
            .try_get_matches_from_mut([word])
            .and_then(|matches| Settings::from_arg_matches(&matches))
            .map_err(|error| {
                let choices = self
                    .0
                    .get_arguments()
                    .filter(|flag| flag.get_long() == Some(name))
                    .flat_map(Arg::get_possible_values);
                let choices: Vec<String> = choices.map(|choice| choice.get_name().to_owned()).collect();
                let reason = match std::error::Error::source(&error) {
                    Some(reason) => reason.to_string(),
                    None if choices.is_empty() => "expected a value".into(),
                    None => format!("expected one of: {}", choices.join(", ")),
                };
                format!("`{name}` cannot be {:.64?}: {reason}", value.to_string_lossy())
            })
    }
}
