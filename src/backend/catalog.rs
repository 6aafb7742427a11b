//! The back ends that this build has: which one a policy names, where each is, and whether it answers.

#[cfg(feature = "containers")]
use super::container;
#[cfg(feature = "e2b")]
use super::e2b;
#[cfg(feature = "kubernetes")]
use super::kubernetes;
#[cfg(feature = "modal")]
use super::modal;
use super::{Backend, Capabilities, Finding, native, support};
use crate::error::Result;
use crate::policy::{self, Config};

/// The back end that the config names, if it can honour the rest of the config.
pub(crate) fn select(config: &Config) -> Result<Box<dyn Backend>> {
    let provider = &config.policy.provider;
    let backend: Box<dyn Backend> = match provider.backend {
        policy::Backend::Native if provider.isolation == policy::IsolationLevel::Landlock => {
            Box::new(native::LandlockOnly::new(config)?)
        }
        policy::Backend::Native => Box::new(native::Native::for_policy(&config.policy)),
        #[cfg(feature = "containers")]
        policy::Backend::Docker => Box::new(container::Containers::new(container::Kind::Docker, config)),
        #[cfg(feature = "containers")]
        policy::Backend::Podman => Box::new(container::Containers::new(container::Kind::Podman, config)),
        #[cfg(feature = "kubernetes")]
        policy::Backend::Kubernetes => Box::new(kubernetes::Kubernetes::new(config)),
        #[cfg(feature = "e2b")]
        policy::Backend::E2b => Box::new(e2b::E2b::new(config)),
        #[cfg(feature = "modal")]
        policy::Backend::Modal => Box::new(modal::Modal::new(config)?),
        #[allow(unreachable_patterns, reason = "each build leaves other ones out")]
        other => return Err(support::left_out(other)),
    };
    support::check(config, &backend.capabilities()).map(|()| backend)
}

pub(crate) fn capabilities(config: &Config) -> Result<Capabilities> {
    select(config).map(|backend| backend.capabilities())
}

/// The variables that say where a back end is. None of them is a secret.
#[cfg(feature = "mcp")]
pub(crate) fn locations(backend: policy::Backend) -> &'static [&'static str] {
    match backend {
        policy::Backend::Native => &[],
        policy::Backend::Docker | policy::Backend::Podman => {
            &["DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "CONTAINER_HOST", "XDG_RUNTIME_DIR"]
        }
        policy::Backend::Kubernetes => &["KUBECONFIG"],
        policy::Backend::E2b => &["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_DOMAIN"],
        policy::Backend::Modal => {
            &["MODAL_SERVER_URL", "MODAL_ENVIRONMENT", "MODAL_PROFILE", "MODAL_CONFIG_PATH"]
        }
    }
}

/// Whether each of the other back ends answers.
pub(crate) async fn findings() -> Vec<Finding> {
    Vec::from([
        #[cfg(feature = "containers")]
        container::Kind::Docker.finding().await,
        #[cfg(feature = "containers")]
        container::Kind::Podman.finding().await,
        #[cfg(feature = "kubernetes")]
        kubernetes::finding().await,
        #[cfg(feature = "e2b")]
        e2b::finding(),
        #[cfg(feature = "modal")]
        modal::finding(),
    ])
}
