//! Limits through cgroup v2, where a part of the tree has been delegated to us.
//!
//! We never make room for ourselves anywhere else: a cgroup that systemd or a container engine manages
//! is not ours to change, and moving out of it would shed the limits that it puts on us.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::process::Pid;

use crate::host::random_hex;
use crate::policy::Limits;

const MOUNT: &str = "/sys/fs/cgroup";
const PREFIX: &str = "tideyard-";
const PERIOD_MICROSECONDS: f64 = 100_000.0;

/// The cgroup below which we may make others, and the controllers that those get.
pub(super) struct Delegation {
    directory: PathBuf,
    pub memory: bool,
    pub cpu: bool,
    pids: bool,
}

pub(super) fn delegation() -> Option<&'static Delegation> {
    static FOUND: OnceLock<Option<Delegation>> = OnceLock::new();
    FOUND.get_or_init(claim).as_ref()
}

fn claim() -> Option<Delegation> {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    let directory = Path::new(MOUNT).join(membership.lines().find_map(|line| line.strip_prefix("0::/"))?);
    let lists = |file: &str, word: &str| {
        fs::read_to_string(directory.join(file)).is_ok_and(|it| it.split_whitespace().any(|it| it == word))
    };
    let offered: Vec<&str> =
        ["memory", "cpu", "pids"].into_iter().filter(|name| lists("cgroup.controllers", name)).collect();
    rustix::fs::access(directory.join("cgroup.procs"), rustix::fs::Access::WRITE_OK)
        .ok()
        .filter(|()| !offered.is_empty())?;

    let is_marked = ["user.delegate", "trusted.delegate"]
        .iter()
        .any(|name| rustix::fs::getxattr(&directory, *name, &mut [0; 8]).is_ok());
    let is_alone = fs::read_to_string(directory.join("cgroup.procs"))
        .is_ok_and(|it| it.trim() == std::process::id().to_string());
    if is_marked && is_alone {
        // A cgroup that hands controllers down may hold no process itself.
        let own = directory.join("tideyard");
        fs::create_dir_all(&own).and_then(|()| fs::write(own.join("cgroup.procs"), "0")).ok()?;
        offered
            .iter()
            .for_each(|name| _ = fs::write(directory.join("cgroup.subtree_control"), format!("+{name}")));
    }
    let (memory, cpu) = (lists("cgroup.subtree_control", "memory"), lists("cgroup.subtree_control", "cpu"));
    let pids = lists("cgroup.subtree_control", "pids");
    Some(Delegation { directory, memory, cpu, pids })
}

/// Whether a cgroup that we are in, or one below it, belongs to this user. If that cannot be told, it may.
pub(super) fn may_belong_to(uid: u32) -> bool {
    fn holds_any(directory: &Path, uid: u32) -> bool {
        directory.metadata().is_ok_and(|it| std::os::unix::fs::MetadataExt::uid(&it) == uid)
            || (fs::read_dir(directory).into_iter().flatten().flatten())
                .any(|entry| entry.file_type().is_ok_and(|it| it.is_dir()) && holds_any(&entry.path(), uid))
    }
    let locate = |line: &str| {
        let (controllers, own) = line.split_once(':')?.1.split_once(":/")?;
        let mounts =
            [controllers.trim_start_matches("name="), "unified"].map(|name| Path::new(MOUNT).join(name));
        mounts.into_iter().map(|it| it.join(own)).find(|it| it.join("cgroup.procs").exists())
    };
    let is_others = |line: &str| locate(line).is_some_and(|directory| !holds_any(&directory, uid));
    !fs::read_to_string("/proc/self/cgroup").is_ok_and(|membership| membership.lines().all(is_others))
}

/// In version 1, a cgroup can have children without any change to itself.
fn own_pids_cgroup_v1() -> Option<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = membership.lines().find_map(|line| Some(line.split_once(":pids:/")?.1))?;
    Some(Path::new(MOUNT).join("pids").join(own)).filter(|it| it.join("cgroup.procs").exists())
}

/// Those of a Tideyard that was killed. One that has members cannot be removed, and a new one is spared.
fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let suffix = name.to_str().and_then(|it| it.strip_prefix(PREFIX));
        let age = || entry.metadata().and_then(|it| it.modified()).ok()?.elapsed().ok();
        if suffix.is_some_and(|it| it.len() == 16 && it.bytes().all(|digit| digit.is_ascii_hexdigit()))
            && age().is_some_and(|age| age.as_secs() > 60)
        {
            let _ = fs::remove_dir(entry.path());
        }
    }
}

/// One sandbox's cgroup, which is removed when this is dropped.
pub(super) struct Cgroup(PathBuf);

impl Cgroup {
    /// `None` if no limit is asked for that a cgroup could enforce here.
    pub fn create(limits: &Limits) -> io::Result<Option<Self>> {
        let Some(parent) = limits.memory.map(drop).or(limits.cpus.map(drop)).and_then(|()| delegation())
        else {
            return Ok(None);
        };
        let (memory, cpus) = (limits.memory.filter(|_| parent.memory), limits.cpus.filter(|_| parent.cpu));
        if memory.is_none() && cpus.is_none() {
            return Ok(None);
        }
        let cgroup = Self::below(&parent.directory)?;
        if let Some(bytes) = memory {
            fs::write(cgroup.0.join("memory.max"), bytes.to_string())?;
            // The file is absent where swap is not accounted.
            if cgroup.0.join("memory.swap.max").exists() {
                fs::write(cgroup.0.join("memory.swap.max"), "0")?;
            }
        }
        if let Some(cpus) = cpus {
            fs::write(
                cgroup.0.join("cpu.max"),
                format!("{:.0} {PERIOD_MICROSECONDS}", cpus * PERIOD_MICROSECONDS),
            )?;
        }
        Ok(Some(cgroup))
    }

    fn below(parent: &Path) -> io::Result<Self> {
        let path = parent.join(format!("{PREFIX}{}", random_hex(8).map_err(io::Error::other)?));
        fs::create_dir(&path).map(|()| Self(path))
    }

    /// Caps the processes of a sandbox that has `cgroups`, and adds one if that takes it. It does nothing where
    /// no `pids` controller is ours to use, as in most containers.
    pub fn cap_processes(cgroups: &mut Vec<Self>, count: u64) {
        let unified = delegation().filter(|it| it.pids).map(|it| it.directory.clone());
        if unified.is_none() || cgroups.is_empty() {
            let Some(parent) = unified.or_else(own_pids_cgroup_v1) else { return };
            remove_abandoned(&parent);
            cgroups.extend(Self::below(&parent));
        }
        cgroups.iter().for_each(|cgroup| cgroup.set_max_processes(count));
    }

    /// Without the controller, the file is missing and cannot be made.
    pub fn set_max_processes(&self, count: u64) {
        let _ = fs::write(self.0.join("pids.max"), count.to_string());
    }

    /// The file that takes a new member's pid.
    pub fn members(&self) -> PathBuf {
        self.0.join("cgroup.procs")
    }

    pub fn admit(&self, pid: Pid) -> io::Result<()> {
        fs::write(self.members(), pid.to_string())
    }

    /// How many processes the kernel has killed for memory.
    pub fn memory_kills(&self) -> u64 {
        let events = fs::read_to_string(self.0.join("memory.events")).unwrap_or_default();
        events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or_default()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
