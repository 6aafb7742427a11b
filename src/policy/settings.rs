//! The settings as an operator gives them. One definition serves the flags and the builder.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Whether the workspace can be changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum SandboxMode {
    /// Commands can read and write the workspace
    #[default]
    WorkspaceWrite,
    /// Commands can only read the workspace
    ReadOnly,
}

/// What a sandbox may do to the workspace's git repository.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum GitMode {
    /// Commits work; the config and the hooks, which the host's git would run, are read-only
    #[default]
    Protect,
    /// The whole repository is read-only
    ReadOnly,
    /// The config and the hooks are writable too
    Write,
}

/// The kernel mechanisms that confine a native sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum IsolationLevel {
    /// Namespaces, Landlock and seccomp
    #[default]
    Namespaces,
    /// Namespaces and seccomp alone, for kernels whose Landlock is missing or older than Linux 5.19
    NoLandlock,
}

/// How a sandbox's programs reach the gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum NetworkMode {
    /// DNS and TCP just work, for every program
    Transparent,
    /// Through HTTP_PROXY, HTTPS_PROXY and ALL_PROXY, for programs that honour them
    Proxy,
}

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Sandbox")]
pub(crate) struct Settings {
    /// The one project directory [default: for `run`, the current directory; else an empty one]
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,

    /// Whether the workspace is writable [default: workspace-write]
    #[arg(long, value_name = "MODE")]
    pub sandbox_mode: Option<SandboxMode>,

    /// A file or directory that commands may read (repeatable)
    #[arg(long, value_name = "PATH")]
    pub readable_root: Vec<PathBuf>,

    /// A file or directory that commands may read and write (repeatable)
    #[arg(long, value_name = "PATH")]
    pub writable_root: Vec<PathBuf>,

    /// What commands may do to the git repository [default: protect]
    #[arg(long, value_name = "MODE")]
    pub git: Option<GitMode>,

    /// Hide the toolchains on PATH (pyenv, uv, venv, conda, nvm, rustup, go)
    #[arg(long)]
    pub no_toolchains: bool,

    /// Set a variable, or without a value pass on yours (repeatable)
    #[arg(long, value_name = "KEY[=VALUE]")]
    pub env: Vec<OsString>,

    /// Allow any public address; the host's loopback and private ranges stay closed
    #[arg(long, overrides_with = "no_network")]
    pub network: bool,

    /// Allow no network access (the default)
    #[arg(long, conflicts_with = "allow_host")]
    pub no_network: bool,

    /// Allow a host, *.example.com or localhost:PORT; without a port, 80 and 443 (repeatable)
    #[arg(long, value_name = "HOST[:PORT]")]
    pub allow_host: Vec<String>,

    /// Insist on one kind of gateway [default: transparent where possible]
    #[arg(long, value_name = "MODE")]
    pub network_mode: Option<NetworkMode>,

    /// Make a port of the sandbox reachable on the host's loopback; HOSTPORT 0 picks one (repeatable)
    #[arg(long, value_name = "[HOSTPORT:]PORT")]
    pub publish: Vec<String>,

    /// Append each command, tool call and connection decision to this file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    pub audit_log: Option<PathBuf>,

    /// Use a throw-away home in place of the workspace's lasting one
    #[arg(long)]
    pub fresh_home: bool,

    /// The kernel mechanisms to use [default: namespaces]
    #[arg(long, value_name = "LEVEL")]
    pub isolation: Option<IsolationLevel>,
}
