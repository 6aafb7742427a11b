//! The settings that are a choice among a few words.

use crate::choice::choices;

choices! {
    /// Whether the workspace can be changed.
    #[derive(Default)]
    pub enum SandboxMode {
        /// Commands can read and write the workspace
        #[default]
        WorkspaceWrite => "workspace-write",
        /// Commands can only read the workspace
        ReadOnly => "read-only",
    }
}

choices! {
    /// What a sandbox may do to the workspace's git repository.
    #[derive(Default)]
    pub enum GitMode {
        /// Everyday git works; hooks and settings that the host's git would run are refused
        #[default]
        Protect => "protect",
        /// The whole repository is read-only
        ReadOnly => "read-only",
        /// The config and the hooks are writable too
        Write => "write",
    }
}

choices! {
    /// The kernel mechanisms that confine a native sandbox.
    #[derive(Default)]
    pub enum IsolationLevel {
        /// Namespaces, Landlock and seccomp
        #[default]
        Namespaces => "namespaces",
        /// Namespaces and seccomp alone, for kernels whose Landlock is missing or older than Linux 5.19
        NoLandlock => "no-landlock",
        /// Landlock and seccomp alone, for hosts that forbid user namespaces: weaker, and with no network
        Landlock => "landlock",
    }
}

choices! {
    /// How a sandbox's programs reach the gateway.
    pub enum NetworkMode {
        /// DNS and TCP just work, for every program
        Transparent => "transparent",
        /// Through HTTP_PROXY, HTTPS_PROXY and ALL_PROXY, for programs that honour them
        Proxy => "proxy",
    }
}

choices! {
    /// Where sandboxes run.
    #[derive(Default)]
    pub enum Backend {
        /// On this machine's kernel
        #[default]
        Native => "native",
        /// In a container of Docker's
        Docker => "docker",
        /// In a container of Podman's
        Podman => "podman",
        /// In a pod of a Kubernetes cluster
        Kubernetes => "kubernetes",
        /// At E2B, or at another server of its API
        E2b => "e2b",
        /// At Modal
        Modal => "modal",
    }
}

impl Backend {
    /// Each sandbox costs money.
    pub(super) fn is_metered(self) -> bool {
        matches!(self, Self::E2b | Self::Modal)
    }

    /// Modal ends a sandbox after a day. Ending it earlier leaves time to bring its changes back.
    pub(super) fn default_lifetime(self) -> Option<std::time::Duration> {
        (self == Self::Modal).then_some(std::time::Duration::from_secs(23 * 3600))
    }
}
