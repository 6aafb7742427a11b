//! The memory limits of the cgroups that Tideyard itself runs in, as in a container or a systemd unit.

use std::fs;
use std::path::{Path, PathBuf};

use crate::guest::wire::Level;

const MOUNT: &str = "/sys/fs/cgroup";

/// A cgroup, ours or one above it, whose limit is below the machine's memory.
pub(crate) struct Limited {
    directory: PathBuf,
    is_v1: bool,
}

pub(crate) fn limited_cgroups() -> Vec<Limited> {
    find(&fs::read_to_string("/proc/self/cgroup").unwrap_or_default(), MOUNT.as_ref())
}

fn find(membership: &str, mount: &Path) -> Vec<Limited> {
    let path_for = |controller: &str| {
        membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|it| it == controller).then_some(Path::new(path))
        })
    };
    let (mount, own, is_v1) = match (path_for("memory"), path_for("")) {
        (Some(own), _) => (mount.join("memory"), own, true),
        (None, Some(own)) => (mount.to_owned(), own, false),
        (None, None) => return Vec::new(),
    };
    let machine = super::machine_memory();
    // In a container, the mount's top may be the only one of these that exists.
    let all = own.ancestors().map(|path| Limited { directory: mount.join(path), is_v1 });
    all.filter(|it| it.limit().is_some_and(|bytes| bytes < machine)).collect()
}

impl Limited {
    /// `None` also for `max`.
    fn number(&self, file: &str) -> Option<u64> {
        fs::read_to_string(self.directory.join(file)).ok()?.trim().parse().ok()
    }

    fn limit(&self) -> Option<u64> {
        self.number(if self.is_v1 { "memory.limit_in_bytes" } else { "memory.max" })
    }

    /// What the kernel can drop or swap out counts as left.
    pub fn level(&self) -> Option<Level> {
        let (size, stat) = (self.limit()?, fs::read_to_string(self.directory.join("memory.stat")).ok()?);
        let sum = |names: &[&str]| -> u64 {
            let fields = stat.lines().filter_map(|line| line.split_once(' '));
            fields.filter(|(name, _)| names.contains(name)).filter_map(|(_, it)| it.parse::<u64>().ok()).sum()
        };
        let used = match self.is_v1 {
            true => sum(&["total_rss", "total_shmem"]),
            false => self.number("memory.current")?.saturating_sub(sum(&[
                "active_file",
                "inactive_file",
                "slab_reclaimable",
            ])),
        };
        let machine = rustix::system::sysinfo();
        let swap = match machine.freeswap.saturating_mul(machine.mem_unit.into()) {
            0 => 0,
            free if self.is_v1 => (self.number("memory.memsw.limit_in_bytes"))
                .map_or(free, |both| both.saturating_sub(size + sum(&["total_swap"])).min(free)),
            free => (self.number("memory.swap.max").zip(self.number("memory.swap.current")))
                .map_or(free, |(most, swapped)| most.saturating_sub(swapped).min(free)),
        };
        Some(Level { left: size.saturating_sub(used) + swap, size })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn levels(membership: &str, files: &[(&str, &str)]) -> Vec<Level> {
        let mount = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = mount.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        find(membership, mount.path()).iter().filter_map(Limited::level).collect()
    }

    #[test]
    fn a_limit_above_our_own_cgroup_counts_and_the_page_cache_is_free() {
        let files = [
            ("slice/unit/memory.max", "max\n"),
            ("slice/memory.max", "1000\n"),
            ("slice/memory.current", "990\n"),
            ("slice/memory.stat", "anon 300\nactive_file 200\ninactive_file 400\nslab_reclaimable 40\n"),
            ("slice/memory.swap.max", "0\n"),
            ("slice/memory.swap.current", "0\n"),
        ];
        assert_eq!(levels("0::/slice/unit\n", &files), [Level { left: 650, size: 1000 }]);
    }

    #[test]
    fn a_container_on_cgroup_v1_has_its_limit_at_the_top_of_the_mount() {
        let files = [
            ("memory/memory.limit_in_bytes", "1000\n"),
            ("memory/memory.memsw.limit_in_bytes", "1000\n"),
            ("memory/memory.stat", "rss 1\ntotal_cache 700\ntotal_rss 200\ntotal_shmem 100\n"),
        ];
        assert_eq!(levels("4:memory:/docker/abc\n0::/\n", &files), [Level { left: 700, size: 1000 }]);
    }
}
