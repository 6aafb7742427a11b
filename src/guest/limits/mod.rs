//! Watches a sandbox's memory and its number of processes, while commands run.
//!
//! Mostly the kernel refuses forks past the limit, and this only finds out whom to tell. What neither
//! that nor a cgroup enforces, this does.

pub mod parked;

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use super::sys;
use super::tree::{self, Process, Standstill, Tree};
use super::wire::{FILL_RATE, LONGEST_PAUSE, sample_time};

const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
/// More new threads than this between two looks may be the start of a fork bomb.
const SURGE: u64 = 8;

pub struct Limits {
    max_processes: u64,
    /// The kernel's, which counts our own processes too.
    process_limit: u64,
    memory: Option<u64>,
    pub next_check: Instant,
    /// The newest pid and the number of threads, at the last count.
    counted: (u64, u64),
    /// The machine's threads at the last count, and at the last look.
    machine_threads: (u64, u64),
    /// Without namespaces the kernel's limit may not hold, so the looks follow each other more closely.
    unshared_pause: Duration,
    kernel_kills: u64,
}

/// The reaper of the command that holds the most, for each limit that was reached.
#[derive(Default)]
pub struct Excess {
    pub memory: Option<i32>,
    pub processes: Option<(i32, u64)>,
    /// The kernel has not held the sandbox to it.
    pub is_past_process_limit: bool,
}

impl Limits {
    pub fn new(max_processes: u32, process_limit: u64, memory: Option<u64>) -> Self {
        Self {
            max_processes: max_processes.into(),
            process_limit,
            memory,
            next_check: Instant::now(),
            counted: (1, 1),
            machine_threads: (u64::MAX, u64::MAX),
            unshared_pause: SHORTEST_PAUSE,
            kernel_kills: 0,
        }
    }

    /// Call it before a command starts.
    pub fn expect_forks(&mut self) {
        if super::is_supervised() {
            (self.unshared_pause, self.next_check) = (SHORTEST_PAUSE / 2, Instant::now());
        }
    }

    pub fn max_processes(&self) -> u64 {
        self.max_processes
    }

    /// Whether the cgroup that a container sees as its own has had a kill for memory since the last call.
    pub fn take_kernel_kill(&mut self) -> bool {
        let files = ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"];
        let text = files.iter().find_map(|path| fs::read_to_string(path).ok()).unwrap_or_default();
        let kills = text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0);
        std::mem::replace(&mut self.kernel_kills, kills) < kills
    }

    /// `room` is how many more processes must fit.
    pub fn check(&mut self, reapers: &[i32], room: u64) -> Excess {
        let started = Instant::now();
        let (load, limit) = (load(), self.process_limit);
        let (threads, newest) = (load.map_or(0, |it| it.0), load.map(|it| it.1));
        let (when_counted, when_seen) = self.machine_threads;
        self.machine_threads = (when_counted.min(threads), threads);
        if super::is_supervised() {
            let is_surging = threads.saturating_sub(when_seen) > SURGE;
            self.unshared_pause =
                if is_surging { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(2 * self.unshared_pause) };
        }
        let longest = if super::is_supervised() { self.unshared_pause } else { LONGEST_PAUSE };
        self.next_check = sample_time(longest);
        // There cannot be more threads than there were, plus the pids handed out since.
        let at_most =
            newest.and_then(|newest| newest.checked_sub(self.counted.0)).map(|new| new + self.counted.1);
        let memory = self.memory.or(parked::copies().early_limit());
        if memory.is_none() && at_most.is_some_and(|count| count + room <= limit) {
            return Excess::default();
        }
        let may_be_overrun = self.counted.1 + threads.saturating_sub(when_counted) > limit;
        let _standstill = may_be_overrun.then(Standstill::begin);
        let mut all = Tree::scan();
        self.machine_threads.0 = threads;
        self.counted = (newest.unwrap_or_default(), all.threads_from(std::process::id() as i32));
        let trees: BTreeMap<i32, Vec<Process>> =
            reapers.iter().map(|pid| (*pid, all.take_descendants(*pid))).collect();
        let totals = |measure: &dyn Fn(&Process) -> u64| -> Vec<(u64, i32)> {
            trees.iter().map(|(reaper, tree)| (tree.iter().map(measure).sum(), *reaper)).collect()
        };
        // Reapers and file workers come and go without a say from the kernel's limit.
        let commands: u64 = trees.values().flatten().map(|it| it.threads).sum();
        let mut excess = Excess { is_past_process_limit: commands > limit, ..Excess::default() };
        if self.counted.1 + room > limit {
            let largest = totals(&|it| it.threads).into_iter().max().filter(|(threads, _)| *threads > 0);
            excess.processes = largest.map(|(threads, reaper)| (reaper, threads));
        }
        // Without namespaces, nothing else keeps it from growing until its reaper is gone.
        if let Some((reaper, _)) =
            excess.processes.filter(|_| excess.is_past_process_limit && super::is_supervised())
        {
            tree::kill(&trees[&reaper]);
        }
        let Some(limit) = memory else { return excess };
        // Without namespaces, those directories are the host's.
        let files = if super::is_supervised() { 0 } else { temporary_bytes() };
        let sum = |totals: &[(u64, i32)]| totals.iter().map(|(bytes, _)| bytes).sum::<u64>();
        // Resident sizes are cheap to get, but count shared pages and mapped files many times over.
        let mut used = files + sum(&totals(&|it| it.resident_pages * sys::page_bytes()));
        if used > limit {
            let processes: Vec<Process> = trees.values().flatten().copied().collect();
            let share = |pid| if parked::copies().is_leaving(pid) { Share::default() } else { share_of(pid) };
            let shares: BTreeMap<i32, Share> = processes.iter().map(|it| (it.pid, share(it.pid))).collect();
            let (private, shared) =
                shares.values().fold((0, 0), |sum, it| (sum.0 + it.private, sum.1 + it.shared));
            // Shared memory is often a file in /dev/shm, and must not be counted twice.
            used = private + shared.max(files);
            let largest = totals(&|it| shares[&it.pid].private + shares[&it.pid].shared).into_iter().max();
            let is_over = used > limit && !parked::copies().give_way(&processes, used - limit);
            excess.memory = largest.filter(|_| is_over && self.memory.is_some()).map(|(_, reaper)| reaper);
        }
        // Watching may take a tenth of a core, and no more.
        let pause = Duration::from_millis(limit.saturating_sub(used) / FILL_RATE).max(started.elapsed() * 9);
        self.next_check = sample_time(pause.min(longest).max(SHORTEST_PAUSE));
        excess
    }
}

/// What the sandbox's files in memory take. Some of these directories may share a file system.
pub fn temporary_bytes() -> u64 {
    let by_device = [c"/tmp", c"/var/tmp", c"/run", c"/dev/shm"].into_iter().filter_map(|path| {
        Some((std::os::unix::fs::MetadataExt::dev(&fs::metadata(path.to_str().ok()?).ok()?), path))
    });
    BTreeMap::from_iter(by_device).into_values().map(sys::used_bytes).sum()
}

/// The number of the machine's threads, and the newest pid.
fn load() -> Option<(u64, u64)> {
    let text = fs::read_to_string("/proc/loadavg").ok()?;
    let (threads, newest) = text.trim_end().rsplit_once('/')?.1.split_once(' ')?;
    Some((threads.parse().ok()?, newest.parse().ok()?))
}

/// A process's part of the memory that the kernel cannot simply drop, in bytes.
#[derive(Default)]
struct Share {
    private: u64,
    shared: u64,
}

fn share_of(pid: i32) -> Share {
    // A process can hide the first file, and is then charged in full for the pages that it shares.
    let (text, [anonymous, swapped, shared]) = match fs::read(format!("/proc/{pid}/smaps_rollup")) {
        Ok(text) if !text.is_empty() => (text, ["Pss_Anon:", "SwapPss:", "Pss_Shmem:"]),
        _ => (
            fs::read(format!("/proc/{pid}/status")).unwrap_or_default(),
            ["RssAnon:", "VmSwap:", "RssShmem:"],
        ),
    };
    let text = String::from_utf8_lossy(&text);
    let bytes = |name| {
        let kilobytes =
            text.lines().find_map(|line| line.strip_prefix(name)?.trim().strip_suffix(" kB")?.parse().ok());
        kilobytes.unwrap_or(0u64) << 10
    };
    Share { private: bytes(anonymous) + bytes(swapped), shared: bytes(shared) }
}
