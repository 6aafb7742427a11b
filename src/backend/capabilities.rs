//! What a back end can do, and how well it confines.

use crate::plan::{Rootfs, Workspace};

/// All that the layers above may know about a back end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    pub name: &'static str,
    pub isolation: Isolation,
    /// The same more exactly: on the native back end, the level that `--isolation` names.
    pub level: &'static str,
    /// The mechanisms behind it, in words.
    pub mechanisms: &'static str,
    /// A command can be given the host's own pipes.
    pub lends_descriptors: bool,
    pub rootfs: Rootfs,
    pub workspace: Workspace,
    pub has_volumes: bool,
    /// Takes `--python-version`, `--apt-package` and `--containerfile`.
    pub builds_images: bool,
    pub has_runtimes: bool,
    pub has_gpus: bool,
    pub has_gpu_models: bool,
}

/// How each limit is enforced, in words.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Enforcement {
    pub memory: &'static str,
    pub cpus: &'static str,
    pub processes: &'static str,
}

/// The kind of boundary around a sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isolation {
    /// Confined processes on the host's kernel.
    Process,
    /// A container.
    Container,
    /// A virtual machine with a kernel of its own.
    MicroVm,
    /// Whatever the server behind another's API uses.
    Unknown,
}
