//! The things that can run out, and the rule by which a command is killed for one.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::super::files::mounts;
use super::super::sys;
use super::super::wire::{Level, Pace, Shortage};
use super::scan::ENTRY_BYTES;
use super::usage::field;

/// Inodes are counted in bytes too, at this size each, so that one rule serves for everything.
pub const INODE_BYTES: u64 = 4096;

/// A file system that commands can write to.
pub struct Volume {
    pub path: PathBuf,
    pub device: u64,
    /// Only this sandbox can fill it.
    pub is_private: bool,
    pub is_in_memory: bool,
    pub space: Level,
    pub inodes: Level,
    /// The most space and inodes that were left since its loss was last cleared.
    peak: (u64, u64),
    handle: File,
}

impl Volume {
    pub fn open(path: &Path, is_private: bool) -> Option<Self> {
        let handle = File::options().read(true).custom_flags(sys::O_PATH).open(path).ok()?;
        let (device, (space, inodes, peak)) = (handle.metadata().ok()?.dev(), Default::default());
        Some(Self { path: path.into(), device, is_private, is_in_memory: false, space, inodes, peak, handle })
    }

    pub fn sample(&mut self) {
        let Ok(capacity) = sys::capacity(&self.handle) else { return };
        let in_bytes = |count: u64| count.saturating_mul(INODE_BYTES);
        self.inodes = Level { left: in_bytes(capacity.inodes.left), size: in_bytes(capacity.inodes.size) };
        (self.space, self.is_in_memory) = (capacity.space, capacity.is_in_memory);
        self.peak = (self.peak.0.max(self.space.left), self.peak.1.max(self.inodes.left));
    }

    /// In bytes, and in inodes.
    pub fn loss(&self) -> (u64, u64) {
        (self.peak.0 - self.space.left, (self.peak.1 - self.inodes.left) / INODE_BYTES)
    }

    pub fn clear_loss(&mut self) {
        self.peak = (self.space.left, self.inodes.left);
    }

    /// What is left, counted as a scan counts what is used.
    pub fn room(&self) -> u64 {
        self.space.left.saturating_add(self.inodes.left / INODE_BYTES * ENTRY_BYTES)
    }
}

/// The local, writable mounts below some directories. Below `/` there are only the kernel's and those that are known.
pub fn writable_mounts_in(directories: &[PathBuf]) -> Vec<PathBuf> {
    let is_inner = |path: &PathBuf| {
        !directories.contains(path)
            && directories.iter().any(|it| it.parent().is_some() && path.starts_with(it))
    };
    mounts::read()
        .unwrap_or_default()
        .into_iter()
        .filter(|it| it.is_writable && !it.is_remote)
        .map(|it| it.path)
        .filter(is_inner)
        .collect()
}

/// The machine's. Swap counts, so that a build that needs it still runs.
pub fn memory_level() -> Level {
    let mut start = [0; 1024];
    let length = File::open("/proc/meminfo").and_then(|mut it| it.read(&mut start)).unwrap_or(0);
    let text = str::from_utf8(&start[..length]).unwrap_or_default();
    let bytes = |name| field(text, name).map(|kilobytes| kilobytes << 10);
    let with_swap = |memory, swap| Some(bytes(memory)? + bytes(swap).unwrap_or(0));
    let sizes = with_swap("MemAvailable:", "SwapFree:").zip(with_swap("MemTotal:", "SwapTotal:"));
    sizes.map(|(left, size)| Level { left, size }).unwrap_or_default()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    Memory,
    /// What the cgroup that Tideyard runs in leaves. The host samples it.
    CgroupMemory,
    /// Of the volume with this index.
    Space(usize),
    Inodes(usize),
}

pub struct Pool {
    pub resource: Resource,
    pub level: Level,
    pub pace: Pace,
    /// The most that was left since the commands were last inspected.
    pub uninspected: u64,
}

impl Pool {
    pub fn new(resource: Resource) -> Self {
        Self { resource, level: Level::default(), pace: Pace::default(), uninspected: 0 }
    }

    pub fn volume(&self) -> Option<usize> {
        match self.resource {
            Resource::Memory | Resource::CgroupMemory => None,
            Resource::Space(index) | Resource::Inodes(index) => Some(index),
        }
    }

    pub fn needs_inspection(&self) -> bool {
        self.level.is_near_reserve()
            && self.uninspected.saturating_sub(self.level.left) > self.level.step() / 2
    }

    pub fn shortage(&self, volumes: &[Volume]) -> Shortage {
        let Some(volume) = self.volume().map(|index| &volumes[index]) else { return Shortage::Memory };
        let path = volume.path.clone();
        match self.resource {
            _ if volume.is_private => Shortage::Temporary { path },
            Resource::Inodes(_) => Shortage::Inodes { path },
            _ => Shortage::Space { path },
        }
    }
}

/// One command's record with one pool.
///
/// A command is killed when the pool is in its reserve, the command is still growing, and it has taken
/// more than is left. So one that starts on a host that is low already may take half of what remains.
/// What a command holds is an estimate, so it counts only as far as the pool has really fallen.
#[derive(Clone, Copy, Default)]
pub struct Record {
    /// The most that was left during the command's life.
    peak: u64,
    /// What it held and what was left before it grew into the reserve. Unknown while nobody was looking.
    baseline: Option<(u64, u64)>,
    last_held: u64,
}

impl Record {
    pub fn begin(level: Level) -> Self {
        // A cgroup's level may arrive only after the command has started.
        let peak = if level.size == 0 { u64::MAX } else { level.left };
        Self { peak, baseline: Some((0, peak)), last_held: 0 }
    }

    pub fn note(&mut self, level: Level) {
        self.peak = self.peak.max(level.left);
        if !level.is_near_reserve() {
            self.forget_baseline();
        }
    }

    pub fn forget_baseline(&mut self) {
        self.baseline = None;
    }

    /// Whether the pool is in its reserve, and has lost more than half during the command's life.
    pub fn saw_it_drained(&self, level: Level) -> bool {
        level.is_in_reserve() && self.peak.saturating_sub(level.left) > level.left.max(level.step())
    }

    /// Takes note of what the command holds. If it is to be killed, returns by how much it has grown.
    pub fn judge(&mut self, held: u64, level: Level) -> Option<u64> {
        let is_growing = held > std::mem::replace(&mut self.last_held, held);
        let (least_held, most_left) = match self.baseline {
            Some((before, left)) if level.is_in_reserve() => (before.min(held), left.max(level.left)),
            _ => (held, level.left),
        };
        self.baseline = Some((least_held, most_left));
        let growth = (held - least_held).min(most_left - level.left);
        (is_growing && growth >= level.step() && held > level.left && self.saw_it_drained(level))
            .then_some(growth)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays a command's life on a pool of 1000 MiB, in pairs of what it holds and what is left. Returns
    /// what was left when it was killed.
    fn killed_at(start: u64, life: &[(u64, u64)]) -> Option<u64> {
        let level = |left: u64| Level { left: left << 20, size: 1000 << 20 };
        let mut record = Record::begin(level(start));
        let mut is_fatal = |(held, left): (u64, u64)| {
            record.note(level(left));
            level(left).is_near_reserve() && record.judge(held << 20, level(left)).is_some()
        };
        life.iter().find(|sample| is_fatal(**sample)).map(|(_, left)| *left)
    }

    #[test]
    fn a_command_may_take_all_but_the_reserve() {
        assert_eq!(killed_at(900, &[(400, 500), (750, 150), (799, 101), (805, 95)]), Some(95));
    }

    #[test]
    fn a_large_command_that_does_not_grow_outlives_another_programs_runaway() {
        assert_eq!(killed_at(900, &[(600, 300), (600, 50), (600, 10), (601, 1)]), None);
    }

    #[test]
    fn on_a_low_host_a_command_may_take_half_of_what_is_left() {
        assert_eq!(killed_at(60, &[(10, 50), (29, 31), (32, 28)]), Some(28));
    }

    #[test]
    fn growth_that_the_pool_does_not_show_is_not_counted() {
        // As when a large process forks, and its pages seem to be held twice.
        assert_eq!(killed_at(900, &[(700, 150), (700, 90), (700, 150), (700, 100), (1400, 99)]), None);
    }
}
