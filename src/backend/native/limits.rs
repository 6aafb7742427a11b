//! How each limit is enforced on this host.

use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::thread::CpuSet;

use super::cgroup;
use crate::backend::Enforcement;
use crate::error::{ErrorCode, Result};
use crate::policy::Limits;

pub(super) const DELEGATION_REMEDY: &str =
    "start Tideyard with `systemd-run --user --scope -p Delegate=yes tideyard ...`";

/// Whether a cgroup enforces the limit on memory, and the one on CPUs.
pub(super) fn in_cgroup() -> (bool, bool) {
    cgroup::delegation().map_or((false, false), |it| (it.memory, it.cpu))
}

pub(super) fn enforcement() -> Enforcement {
    let (memory, cpu) = in_cgroup();
    Enforcement {
        memory: if memory {
            "cgroup v2"
        } else {
            "sampling by the guest, and the sizes of /tmp and /dev/shm"
        },
        cpus: if cpu { "cgroup v2" } else { "CPU affinity, in whole cores" },
        processes: "RLIMIT_NPROC",
    }
}

/// The cores that a sandbox runs on.
#[derive(Clone, Copy, Default)]
pub(super) struct Cores {
    pub set: CpuSet,
    /// They are what limits its CPUs. Otherwise they are just ours.
    pub is_limit: bool,
}

/// Successive sandboxes that are limited get different cores.
pub(super) fn cores(limits: &Limits, own: CpuSet) -> Result<Cores> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let needs_affinity =
        |cpus: &f64| *cpus < own.count().into() && !cgroup::delegation().is_some_and(|it| it.cpu);
    let Some(cpus) = limits.cpus.filter(needs_affinity) else {
        return Ok(Cores { set: own, is_limit: false });
    };
    let cores: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|core| own.is_set(*core)).collect();
    if cpus.fract() != 0.0 {
        return Err(ErrorCode::Unsupported
            .because(format!(
                "{cpus} CPUs (--cpus, or a launch's `cpu`): without a delegated cgroup, only whole cores can be enforced"
            ))
            .advise(format!("give a whole number, or {DELEGATION_REMEDY}")));
    }
    let first = std::process::id() as usize + NEXT.fetch_add(cpus as usize, Ordering::Relaxed);
    let mut chosen = CpuSet::new();
    cores.iter().cycle().skip(first % cores.len()).take(cpus as usize).for_each(|core| chosen.set(*core));
    Ok(Cores { set: chosen, is_limit: true })
}
