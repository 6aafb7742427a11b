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

    /// Use a throw-away home in place of the workspace's lasting one
    #[arg(long)]
    pub fresh_home: bool,

    /// The kernel mechanisms to use [default: namespaces]
    #[arg(long, value_name = "LEVEL")]
    pub isolation: Option<IsolationLevel>,
}
