//! Reads the limits that the kernel really puts on a container. An engine may report some that it never set.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use super::wire::{self, CONTROL, CgroupLimits};

/// Writes them to stdout, as one frame after the greeting.
pub fn report() -> io::Result<()> {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let mut frame = wire::GREETING.to_vec();
    wire::put_frame(CONTROL, &limits(Path::new("/sys/fs/cgroup"), &membership), &mut frame);
    io::stdout().write_all(&frame).and_then(|()| io::stdout().flush())
}

fn limits(root: &Path, membership: &str) -> CgroupLimits {
    let lowest = |controller, read: &dyn Fn(&Path) -> Option<u64>| {
        let (mount, own) = match cgroup_of(membership, controller) {
            Some(own) => (root.join(controller), own),
            None => (root.to_owned(), cgroup_of(membership, "")?),
        };
        // The mount shows either the whole hierarchy, or only our own cgroup.
        Path::new(own).ancestors().filter_map(|cgroup| read(&mount.join(cgroup))).min()
    };
    CgroupLimits {
        memory_bytes: lowest("memory", &|cgroup| {
            number(cgroup, "memory.max", 0).or_else(|| number(cgroup, "memory.limit_in_bytes", 0))
        }),
        processes: lowest("pids", &|cgroup| number(cgroup, "pids.max", 0)),
        millicores: lowest("cpu", &|cgroup| {
            let quota = number(cgroup, "cpu.max", 0).or_else(|| number(cgroup, "cpu.cfs_quota_us", 0))?;
            let period = number(cgroup, "cpu.max", 1).or_else(|| number(cgroup, "cpu.cfs_period_us", 0))?;
            quota.saturating_mul(1000).checked_div(period)
        }),
    }
}

/// Our cgroup in the hierarchy that has this v1 controller, or with `""` in that of cgroup v2.
fn cgroup_of<'a>(membership: &'a str, controller: &str) -> Option<&'a str> {
    membership.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|name| name == controller).then(|| path.trim_start_matches('/'))
    })
}

/// `max` and `-1`, which mean no limit, give `None`.
fn number(cgroup: &Path, file: &str, field: usize) -> Option<u64> {
    fs::read_to_string(cgroup.join(file)).ok()?.split_ascii_whitespace().nth(field)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(membership: &str, files: &[(&str, &str)]) -> [Option<u64>; 3] {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        let CgroupLimits { memory_bytes, processes, millicores } = limits(root.path(), membership);
        [memory_bytes, processes, millicores]
    }

    #[test]
    fn version_2() {
        let set = [("memory.max", "4096"), ("pids.max", "66"), ("cpu.max", "50000 100000")];
        assert_eq!(found("0::/\n", &set), [Some(4096), Some(66), Some(500)]);
        let unset = [("memory.max", "max"), ("cpu.max", "max 100000")];
        assert_eq!(found("0::/\n", &unset), [None; 3]);
    }

    #[test]
    fn an_ancestors_limit_counts_and_a_siblings_does_not() {
        let files = [("a/b/pids.max", "99"), ("a/pids.max", "66"), ("a/c/pids.max", "3")];
        assert_eq!(found("0::/a/b\n", &files), [None, Some(66), None]);
    }

    #[test]
    fn version_1_mounts_the_containers_own_cgroups() {
        let membership = "3:cpu,cpuacct:/docker/a\n2:memory:/docker/a\n1:pids:/docker/a\n0::/\n";
        let files = [
            ("memory/memory.limit_in_bytes", "4096"),
            ("pids/pids.max", "66"),
            ("cpu/cpu.cfs_quota_us", "-1"),
            ("cpu/cpu.cfs_period_us", "100000"),
        ];
        assert_eq!(found(membership, &files), [Some(4096), Some(66), None]);
    }
}
