//! The policies of the install sandboxes, which fetch and build packages for another.

use super::modal::Modal;
use super::network::Network;
use super::{Gpus, Home, Limits, NetworkMode, Policy, Provider, SandboxMode, limits};

impl Policy {
    /// The same back end and image, with an empty workspace and home, and none of the grants or variables.
    pub fn for_offline_work(&self) -> Self {
        let provider = &self.provider;
        Self {
            workspace: None,
            workdir: None,
            mode: SandboxMode::WorkspaceWrite,
            readable_roots: Vec::new(),
            writable_roots: Vec::new(),
            written_by_others: self.untrusted().0,
            protected_files: self.protected_files.clone(),
            hidden_files: self.hidden_files.clone(),
            hide: Default::default(),
            git: self.git,
            ssh_agent: false,
            toolchains: self.toolchains,
            caches: false,
            programs: Vec::new(),
            agent: None,
            home: Home::default(),
            kept: None,
            volumes: Default::default(),
            env: Default::default(),
            secrets: self.secrets.clone(),
            packages: Vec::new(),
            requested_packages: Vec::new(),
            preload: Vec::new(),
            allow_install: false,
            allow_root: false,
            allow_nested: false,
            network: Network::default(),
            network_mode: None,
            publish: Vec::new(),
            limits: Limits { processes: limits::DEFAULT_MAX_PROCESSES, ..Limits::default() },
            gpus: Gpus::default(),
            audit_log: self.audit_log.clone(),
            image: self.image.clone(),
            build_layer: None,
            provider: Provider {
                backend: provider.backend,
                isolation: provider.isolation,
                runtime: provider.runtime.clone(),
                guest_binary: provider.guest_binary.clone(),
                kubernetes: provider.kubernetes.clone(),
                modal: Modal { app: provider.modal.app.clone(), secrets: Vec::new() },
            },
        }
    }

    /// On the host's programs, where a sandbox has had a hand in the image's. Only the native back end has such images.
    pub fn without_untrusted_image(&self) -> Self {
        let image = if self.image.is_untrusted { Default::default() } else { self.image.clone() };
        Self { image, ..self.clone() }
    }

    /// For a step of a build on the native back end. It has root, and no home, workspace or account of ours.
    #[cfg(feature = "images")]
    pub fn for_build_step(self, layer: &std::path::Path) -> Self {
        Self { workspace: None, allow_root: true, build_layer: Some(layer.into()), ..self }
    }

    /// As [`Self::for_offline_work`], with this policy's hosts, and if `is_open` every public address.
    pub fn for_own_network(&self, is_open: bool) -> Self {
        let Network { open, local, rules, secrets, requests, may_set_headers, saved, ask: _, unasked } =
            self.network.clone();
        let open = open || is_open;
        let network =
            Network { open, local, rules, secrets, requests, may_set_headers, saved, ask: None, unasked };
        Self { network, network_mode: self.network_mode, ..self.for_offline_work() }
    }

    /// The same, reaching what the user's own package manager would, within the request rules. Run no package's
    /// code in it.
    ///
    /// Where a sandbox has had a hand in the image, its programs may be that sandbox's, and get only its network.
    pub fn for_download(&self) -> Self {
        if self.image.is_untrusted {
            return self.for_own_network(false);
        }
        Self {
            network: Network {
                open: true,
                local: true,
                requests: self.network.requests.clone(),
                ..Network::default()
            },
            // A mirror may be on any port of the host's loopback, and the transparent gateway redirects only named ones.
            network_mode: Some(NetworkMode::Proxy),
            env: ["NO_PROXY", "no_proxy"].map(|name| (name.into(), "".into())).into(),
            ..self.for_offline_work()
        }
    }
}
