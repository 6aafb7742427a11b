//! Asks the engine for the limits, and finds out from the guest which of them hold.
//!
//! An engine drops, with a warning at most, a limit that it has no cgroup for. Rootless Podman without a
//! systemd session even goes on reporting it.

use std::io;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use tokio::io::AsyncReadExt;

use super::Kind;
use super::engine::Engine;
use crate::backend::Enforcement;
use crate::error::{ErrorCode, Result};
use crate::guest::wire::{self, CgroupLimits, own_processes};
use crate::link::{Reader, read_greeting};
use crate::plan::Plan;

const REPORT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPORT_BYTES: usize = 64;
const BY_ENGINE: &str = "the engine's cgroup";

/// What the engine is asked for.
pub(super) struct Resources {
    pub memory: Option<i64>,
    pub nano_cpus: Option<i64>,
    pub pids_limit: i64,
    pub gpus: Option<Value>,
}

/// A container as the engine describes it, without its mounts, of which there may be thousands.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Inspected {
    pub host_config: Given,
}

/// What the engine says that it has set.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Given {
    runtime: Option<String>,
    pids_limit: Option<i64>,
    nano_cpus: Option<i64>,
    cpu_quota: Option<i64>,
}

pub(super) struct Enforced {
    pub memory: bool,
    processes: bool,
    cpus: bool,
}

/// Such a kernel's threads and memory are in the container's cgroup too, and it would not survive
/// reaching a limit. So there the cgroup is a backstop, and the guest enforces the limits.
fn has_own_kernel(plan: &Plan) -> bool {
    plan.provider.runtime.as_deref().is_some_and(|name| !shares_kernel(name))
}

pub(super) fn shares_kernel(runtime: &str) -> bool {
    ["runc", "runc.v2", "crun", "youki", "nvidia"].iter().any(|plain| runtime.ends_with(plain))
}

pub(super) fn wanted(plan: &Plan, gpus: Option<Value>) -> Resources {
    let limits = &plan.limits;
    // Docker refuses more than there are, which would be no limit anyway.
    let cores = std::thread::available_parallelism().map_or(f64::MAX, |count| count.get() as f64);
    let (more_processes, more_memory) = if has_own_kernel(plan) { (1024, 256 << 20) } else { (0, 0) };
    Resources {
        memory: limits.memory.map(|bytes| bytes as i64 + more_memory),
        nano_cpus: limits.cpus.filter(|cpus| *cpus < cores).map(|cpus| (cpus * 1e9) as i64),
        pids_limit: i64::from(limits.processes) + i64::from(own_processes(true)) + more_processes,
        gpus,
    }
}

/// Before the start, since a container under another runtime must not run at all.
pub(super) fn check_runtime(engine: &Engine, plan: &Plan, given: &Given) -> Result<()> {
    if plan.provider.runtime.is_none()
        || given.runtime == plan.provider.runtime
        || (engine.kind == Kind::Podman && engine.has_own_runtime())
    {
        return Ok(());
    }
    Err(ErrorCode::Unsupported
        .because(format!("this {} ignores --runtime", engine.kind.name()))
        .advise("unset CONTAINER_HOST, so that Tideyard can start a service with that runtime"))
}

/// Takes the guest's greeting and first frame, and nothing after it.
pub(super) async fn reported(reader: &mut Reader) -> Result<CgroupLimits> {
    let read = async {
        read_greeting(reader).await?;
        let mut frame = Vec::new();
        loop {
            match wire::take_frame(&mut &frame[..], MAX_REPORT_BYTES) {
                Ok(Some((_, limits))) => return Ok(limits),
                Ok(None) => frame.push(reader.read_u8().await?),
                Err(_) => return Err(io::Error::other("it broke the protocol")),
            }
        }
    };
    let outcome = tokio::time::timeout(REPORT_TIMEOUT, read).await.unwrap_or_else(|late| Err(late.into()));
    outcome.map_err(|cause| {
        if cause.kind() == io::ErrorKind::Unsupported {
            return ErrorCode::Unsupported
                .because(format!("the sandbox did not start: {cause}"))
                .caused_by(cause);
        }
        ErrorCode::IsolationUnavailable
            .because(format!("the container's guest did not answer ({cause})"))
            .caused_by(cause)
            .advise("nothing was run; check the engine's log, and any --guest-binary or --runtime")
    })
}

/// A limit holds if the container's cgroup has it, or a lower one. Refuses a `--cpus` that does not hold,
/// since the guest can enforce only the other two.
pub(super) fn verify(
    engine: &Engine,
    plan: &Plan,
    wanted: &Resources,
    given: &Given,
    found: &CgroupLimits,
) -> Result<Enforced> {
    let holds = |wanted: Option<i64>, found: Option<u64>| {
        wanted.zip(found).is_some_and(|(wanted, found)| found <= wanted.unsigned_abs())
    };
    let (has_cgroup, has_cpus) = if has_own_kernel(plan) {
        // That kernel hides the host's cgroups. An engine that is root's reports only what it has set.
        let is_set = |limit: Option<i64>| !engine.is_rootless && limit.is_some_and(|it| it > 0);
        (is_set(given.pids_limit), is_set(given.nano_cpus) || is_set(given.cpu_quota))
    } else {
        // One more, since the engine rounds in its own way.
        let millicores = wanted.nano_cpus.map(|nanocores| nanocores / 1_000_000 + 1);
        (holds(Some(wanted.pids_limit), found.processes), holds(millicores, found.millicores))
    };
    if wanted.nano_cpus.is_some() && !has_cpus {
        return Err(ErrorCode::Unsupported
            .because(format!("this {} ignores --cpus", engine.kind.name()))
            .advise("delegate the cpu controller of cgroup v2 to the user, or drop the limit"));
    }
    let has_memory =
        if wanted.memory.is_some() { holds(wanted.memory, found.memory_bytes) } else { has_cgroup };
    Ok(Enforced {
        memory: has_memory && !has_own_kernel(plan),
        processes: has_cgroup && !has_own_kernel(plan),
        cpus: has_cpus || has_cgroup,
    })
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
            cpus: if self.cpus { BY_ENGINE } else { "nothing, so a limit is refused" },
            processes: by(self.processes),
        }
    }
}
