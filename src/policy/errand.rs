//! The policies of the sandboxes that fetch and install packages for another.

use super::network::Network;
use super::{Limits, NetworkMode, Policy, SandboxMode};

impl Policy {
    /// The same back end and image, with an empty workspace and home, and none of the grants or variables.
    pub(crate) fn for_offline_work(&self) -> Self {
        Self {
            workspace: None,
            workdir: None,
            mode: SandboxMode::WorkspaceWrite,
            readable_roots: Vec::new(),
            writable_roots: Vec::new(),
            written_by_others: self.untrusted().0,
            env: Default::default(),
            home_name: None,
            home: None,
            packages: Vec::new(),
            requested_packages: Vec::new(),
            allow_root: false,
            programs: Vec::new(),
            gpus: Default::default(),
            modal: super::modal::Modal { secrets: Vec::new(), ..self.modal.clone() },
            network: Network::default(),
            network_mode: None,
            publish: Vec::new(),
            limits: Limits { processes: super::limits::DEFAULT_MAX_PROCESSES, ..Limits::default() },
            mounts: Default::default(),
            volumes: Vec::new(),
            ..self.clone()
        }
    }

    /// The same, reaching what the user's own package manager would. Run no package's code in it.
    pub(crate) fn for_download(&self) -> Self {
        Self {
            network: Network { open: true, local: true, ..Network::default() },
            // Only a proxy carries every port of the host's loopback, where a mirror may be.
            network_mode: Some(NetworkMode::Proxy),
            env: ["NO_PROXY", "no_proxy"].map(|name| (name.into(), "".into())).into(),
            ..self.for_offline_work()
        }
    }
}
