//! How each limit is enforced on this host.

use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::thread::CpuSet;

use super::cgroup;
use crate::backend::Enforcement;
use crate::error::{Error, ErrorCode, Result};
use crate::policy::Limits;

pub(super) const DELEGATION_REMEDY: &str =
    "start Tideyard with `systemd-run --user --scope -p Delegate=yes tideyard ...`";

pub(super) fn enforcement() -> Enforcement {
    let (memory, cpu) = cgroup::delegation().map_or((false, false), |it| (it.memory, it.cpu));
    Enforcement {
        guest_watches_memory: !memory,
        memory: if memory {
            "cgroup v2"
        } else {
            "sampling by the guest, and the sizes of /tmp and /dev/shm"
        },
        cpus: if cpu { "cgroup v2" } else { "CPU affinity, in whole cores" },
        processes: "RLIMIT_NPROC",
    }
}

/// The cores to bind a sandbox to, if its limit needs that. Successive sandboxes get different ones.
pub(super) fn affinity(limits: &Limits) -> Result<Option<CpuSet>> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let Some(cpus) = limits.cpus.filter(|_| !cgroup::delegation().is_some_and(|it| it.cpu)) else {
        return Ok(None);
    };
    let own =
        rustix::thread::sched_getaffinity(None).map_err(|errno| Error::io("read the CPU affinity", errno))?;
    let cores: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|core| own.is_set(*core)).collect();
    if cpus >= cores.len() as f64 {
        return Ok(None);
    }
    if cpus.fract() != 0.0 {
        return Err(ErrorCode::Unsupported
            .because(format!(
                "--cpus (cpu) {cpus}: without a delegated cgroup, only whole cores can be enforced"
            ))
            .advise(format!("give a whole number, or {DELEGATION_REMEDY}")));
    }
    let first = std::process::id() as usize + NEXT.fetch_add(cpus as usize, Ordering::Relaxed);
    let mut chosen = CpuSet::new();
    cores.iter().cycle().skip(first % cores.len()).take(cpus as usize).for_each(|core| chosen.set(*core));
    Ok(Some(chosen))
}
