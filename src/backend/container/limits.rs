//! Asks the engine for the limits, and reads back which of them it has taken.
//!
//! An engine drops, with a warning at most, a limit that it has no cgroup for.

use bollard::models::{ContainerCreateBody, ContainerInspectResponse, DeviceRequest, HostConfig};

use super::Kind;
use super::engine::Engine;
use crate::backend::Enforcement;
use crate::error::{ErrorCode, Result};
use crate::guest::wire::own_processes;
use crate::policy::Policy;

const BY_ENGINE: &str = "the engine's cgroup";

pub(super) struct Enforced {
    pub memory: bool,
    processes: bool,
    has_cgroup: bool,
}

/// Such a kernel's threads and memory are in the container's cgroup too, and it would not survive
/// reaching a limit. So there the cgroup is a backstop, and the guest enforces the limits.
fn has_own_kernel(policy: &Policy) -> bool {
    policy
        .runtime
        .as_deref()
        .is_some_and(|name| !["runc", "crun", "youki", "nvidia"].iter().any(|plain| name.ends_with(plain)))
}

pub(super) fn wanted(policy: &Policy, one_command: bool) -> HostConfig {
    let limits = &policy.limits;
    // Docker refuses more than there are, which would be no limit anyway.
    let cores = std::thread::available_parallelism().map_or(f64::MAX, |count| count.get() as f64);
    let gpus = DeviceRequest {
        count: Some(policy.gpus.count.into()),
        capabilities: Some(vec![vec!["gpu".into()]]),
        ..DeviceRequest::default()
    };

    let (more_processes, more_memory) = if has_own_kernel(policy) { (1024, 256 << 20) } else { (0, 0) };
    let memory = limits.memory.map(|bytes| bytes as i64 + more_memory);
    HostConfig {
        memory,
        memory_swap: memory,
        nano_cpus: limits.cpus.filter(|cpus| *cpus < cores).map(|cpus| (cpus * 1e9) as i64),
        pids_limit: Some(
            i64::from(limits.processes) + i64::from(own_processes(one_command)) + more_processes,
        ),
        device_requests: (policy.gpus.count > 0).then(|| vec![gpus]),
        ..HostConfig::default()
    }
}

pub(super) fn read_back(
    engine: &Engine,
    policy: &Policy,
    wanted: &ContainerCreateBody,
    given: &ContainerInspectResponse,
) -> Result<Enforced> {
    let nothing = HostConfig::default();
    let (wanted, given) =
        (wanted.host_config.as_ref().unwrap_or(&nothing), given.host_config.as_ref().unwrap_or(&nothing));
    let is_set = |limit: Option<i64>| limit.is_some_and(|limit| limit > 0);
    let has_devices = given.device_requests.iter().any(|it| !it.is_empty())
        || given.devices.iter().any(|it| !it.is_empty());
    let has_runtime =
        given.runtime == wanted.runtime || (engine.kind == Kind::Podman && engine.has_own_runtime());
    let ignored = [
        (
            "--cpus",
            wanted.nano_cpus.is_some() && !is_set(given.nano_cpus) && !is_set(given.cpu_quota),
            "delegate the cpu controller of cgroup v2 to the user, or drop the limit",
        ),
        ("`gpu_count`", wanted.device_requests.is_some() && !has_devices, "use docker, or a later Podman"),
        (
            "--runtime",
            wanted.runtime.is_some() && !has_runtime,
            "unset CONTAINER_HOST, so that Tideyard can start a service with that runtime",
        ),
    ];
    match ignored.into_iter().find(|(_, is_ignored, _)| *is_ignored) {
        Some((name, _, remedy)) => Err(ErrorCode::Unsupported
            .because(format!("this {} ignores {name}", engine.kind.name()))
            .advise(remedy)),
        None => {
            let has_cgroup = is_set(given.pids_limit);
            let has_memory = if wanted.memory.is_some() { is_set(given.memory) } else { has_cgroup };
            Ok(Enforced {
                memory: has_memory && !has_own_kernel(policy),
                processes: has_cgroup && !has_own_kernel(policy),
                has_cgroup,
            })
        }
    }
}

impl Enforced {
    /// The kernel's limit for a user counts their processes outside the container too, so it can only
    /// be a backstop for the time between two looks by the guest.
    pub fn process_slack(&self) -> u32 {
        if self.processes { u32::MAX } else { 1024 }
    }

    pub fn in_words(&self) -> Enforcement {
        let by = |by_engine| if by_engine { BY_ENGINE } else { "sampling by the guest" };
        Enforcement {
            memory: by(self.memory),
            cpus: if self.has_cgroup { BY_ENGINE } else { "nothing, so a limit is refused" },
            processes: by(self.processes),
        }
    }
}
