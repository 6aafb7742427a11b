//! Refuses, by name, each setting that a back end cannot honour.

use super::Capabilities;
use crate::choice::Choice;
use crate::error::{Error, ErrorCode, Result};
use crate::plan::{Rootfs, Workspace};
use crate::policy::image::Base;
use crate::policy::image::reference::Archive;
use crate::policy::modal::Modal;
use crate::policy::{Backend, Config, IsolationLevel, NetworkMode};

const CONTAINERS: &str = "that takes a container: use --backend docker or --backend podman";
const IMAGES: &str = "that takes an image: use --backend native with its default isolation, docker or podman";
const NAMESPACES: &str =
    "that takes namespaces or a container, so drop --isolation landlock, or use --backend docker";
const NO_IMAGES: &str = "this Tideyard was built without the feature `images`, so build it with that";
const RESTRICTED: &str = "its pods meet the `restricted` level, so put what needs root into an --image";
const NATIVE: &str = "only --backend native has that";
const MODAL: &str = "only --backend modal has that";
const OPEN: &str = "programs can go round the gateway under --k8s-allow-open-network, so drop one of them";
const NO_SECRETS: &str = "this Tideyard was built without the feature `secrets`, so build it with that";
const UNCOVERS: &str = "a running container cannot cover a file anew when the host saves it, so use --backend native, or move the \
                        file out of the workspace";
const COPIES: &str = "only the workspace is copied to it, so put the files there";

pub(super) fn check(config: &Config, can: &Capabilities) -> Result<()> {
    let (policy, provider, has_mounts) =
        (&config.policy, &config.policy.provider, can.workspace != Workspace::Copied);
    let (base, has_image) = (&policy.image.base, can.rootfs == Rootfs::Image);
    let (has_pods, for_pods) = (provider.backend == Backend::Kubernetes, provider.kubernetes.first_given());
    let is_native = provider.backend == Backend::Native;
    // A snapshot of a sandbox on the host's own system is no root file system, but it is an image.
    let takes_image =
        if is_native { cfg!(feature = "images") && can.workspace == Workspace::Mounted } else { has_image };
    let settings = [
        (for_pods.unwrap_or_default(), for_pods.is_some(), has_pods, "only --backend kubernetes has that"),
        (
            "--git-credential",
            policy.network.git_logins().next().is_some(),
            cfg!(feature = "secrets"),
            NO_SECRETS,
        ),
        (
            "--allow-request",
            !policy.network.requests.is_empty(),
            !provider.kubernetes.allows_open_network(),
            OPEN,
        ),
        ("--secret", !policy.network.secrets.is_empty(), cfg!(feature = "secrets"), NO_SECRETS),
        ("--allow-request", !policy.network.requests.is_empty(), cfg!(feature = "secrets"), NO_SECRETS),
        ("--allow-root", policy.allow_root, !has_pods, RESTRICTED),
        (
            "--image",
            matches!(base, Base::Named(_)),
            takes_image,
            if cfg!(feature = "images") { NAMESPACES } else { NO_IMAGES },
        ),
        (
            "`python_version` (--python-version)",
            matches!(base, Base::Python(_)),
            can.builds_images || has_pods,
            IMAGES,
        ),
        (
            "an --image that is a file",
            matches!(base, Base::Named(name) if Archive::parse(name).is_some()),
            is_native,
            "load it into the engine or a registry and give its name, or use --backend native",
        ),
        ("--allow-registry", !policy.image.registries.is_empty(), is_native && takes_image, NATIVE),
        ("--containerfile", matches!(base, Base::Containerfile(_)), can.builds_images, IMAGES),
        ("`apt_packages` (--apt-package)", !policy.image.apt_packages.is_empty(), can.builds_images, IMAGES),
        ("--allow-root", policy.allow_root, can.workspace != Workspace::InPlace, NAMESPACES),
        ("--guest-binary", provider.guest_binary.is_some(), !is_native, CONTAINERS),
        ("--runtime", provider.runtime.is_some(), can.has_runtimes, CONTAINERS),
        (
            "`gpu_type`",
            policy.gpus.model.is_some(),
            can.has_gpu_models,
            "on docker and podman, ask for `gpu_count` alone; a choice of model takes a cloud such as modal",
        ),
        ("`gpu_count`", policy.gpus.count > 0, can.has_gpus, CONTAINERS),
        ("--readable-root", !policy.readable_roots.is_empty(), has_mounts, COPIES),
        ("--writable-root", !policy.writable_roots.is_empty(), has_mounts, COPIES),
        ("--home", policy.home.chosen.is_some(), has_mounts, "no home lasts there, so drop it"),
        ("--allow-nested", policy.allow_nested, is_native, NATIVE),
        ("--hide", !policy.hide.is_empty(), !has_mounts || provider.backend == Backend::Native, UNCOVERS),
        ("--volume", !config.fleet.volumes.is_empty(), can.has_volumes, "drop it, or use another back end"),
        (
            "--disk",
            policy.limits.disk.is_some(),
            has_mounts || has_pods,
            "the provider sets the disk's size, so drop it",
        ),
        ("--modal-app", provider.modal.app != Modal::DEFAULT_APP, provider.backend == Backend::Modal, MODAL),
        ("--modal-secret", !provider.modal.secrets.is_empty(), provider.backend == Backend::Modal, MODAL),
        ("--isolation", provider.isolation != IsolationLevel::default(), is_native, NATIVE),
        (
            "--network-mode transparent",
            policy.network_mode == Some(NetworkMode::Transparent),
            is_native,
            NATIVE,
        ),
    ];
    match settings.into_iter().find(|(_, asked, possible, _)| *asked && !possible) {
        Some((name, _, _, remedy)) => Err(ErrorCode::Unsupported
            .because(format!("the {} back end cannot honour {name}", can.name))
            .advise(remedy)),
        None => Ok(()),
    }
}

pub(super) fn left_out(backend: Backend) -> Error {
    let name = backend.name();
    ErrorCode::Unsupported
        .because(format!("this Tideyard was built without the {name} back end"))
        .advise("build it with the default features")
}
