//! A snapshot of the sandbox's processes, and who descends from whom.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Read;
use std::time::{Duration, Instant};

use super::sys;

/// After this long, a process that was killed is only giving back its memory.
const DYING: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub group: i32,
    pub threads: u64,
    pub resident_pages: u64,
    /// Its own, and those of the children that it has collected.
    pub cpu_ticks: u64,
    /// It has exited, and waits to be collected.
    pub is_zombie: bool,
    pub is_stopped: bool,
}

#[derive(Default)]
pub struct Tree {
    children: BTreeMap<i32, Vec<Process>>,
}

impl Tree {
    pub fn scan() -> Self {
        let mut children = BTreeMap::<i32, Vec<Process>>::new();
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
            if let Some(process) = find(pid) {
                children.entry(process.parent).or_default().push(process);
            }
        }
        Self { children }
    }

    /// Of a process and all below it. On another's machine, there are others than ours.
    pub fn threads_from(&self, pid: i32) -> u64 {
        let below = Self { children: self.children.clone() }.take_descendants(pid);
        find(pid).map_or(1, |own| own.threads) + below.iter().map(|process| process.threads).sum::<u64>()
    }

    pub fn children(&self, pid: i32) -> &[Process] {
        self.children.get(&pid).map_or(&[], Vec::as_slice)
    }

    /// The given processes and all that descend from them. Each is handed out once, so pids that were
    /// reused during the scan cannot make a loop.
    pub fn take_with_descendants(&mut self, mut found: Vec<Process>) -> Vec<Process> {
        let mut next = 0;
        while let Some(process) = found.get(next) {
            found.extend(self.children.remove(&process.pid).unwrap_or_default());
            next += 1;
        }
        found
    }

    pub fn take_descendants(&mut self, pid: i32) -> Vec<Process> {
        let children = self.children.remove(&pid).unwrap_or_default();
        self.take_with_descendants(children)
    }
}

pub fn find(pid: i32) -> Option<Process> {
    parse(pid, &fs::read(format!("/proc/{pid}/stat")).ok()?)
}

/// Its start, with spaces between the words.
pub fn command_line(pid: i32) -> String {
    let mut bytes = Vec::new();
    let _ = fs::File::open(format!("/proc/{pid}/cmdline"))
        .and_then(|file| file.take(200).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).replace('\0', " ").trim_end().into()
}

/// Kills the processes, and their groups too: that catches what they forked since the scan.
pub fn kill(processes: &[Process]) {
    for process in processes {
        // A helper that has not yet left the guest's group must not take the guest along.
        if process.group > 1 && process.group != std::process::id() as i32 {
            sys::kill(-process.group, sys::SIGKILL);
        }
        sys::kill(process.pid, sys::SIGKILL);
    }
}

/// Every other process of the sandbox is stopped, by one system call, until this is dropped. No fork bomb can
/// outrun a scan meanwhile, or starve it of CPU.
pub struct Standstill(());

impl Standstill {
    /// Only under a supervisor, which no signal of ours can reach. Then none reaches anything else outside.
    /// Before Landlock had scopes, the supervisor refuses this call and nothing is stopped.
    pub fn begin() -> Option<Self> {
        let is_confined =
            super::is_supervised() && !sys::may_signal(std::os::unix::process::parent_id() as i32);
        is_confined.then(|| sys::kill(-1, sys::SIGSTOP)).map(Self)
    }
}

impl Drop for Standstill {
    fn drop(&mut self) {
        sys::kill(-1, sys::SIGCONT);
    }
}

/// Kills a tree but for some of its processes, in rounds.
pub struct Pruning {
    spared: Vec<i32>,
    started: Instant,
    killed: BTreeSet<i32>,
}

impl Pruning {
    pub fn new(spared: Vec<i32>) -> Self {
        Self { spared, started: Instant::now(), killed: BTreeSet::new() }
    }

    /// `None` if another round is needed. Then false if new processes kept coming.
    pub fn round(&mut self, mut members: Vec<Process>) -> Option<bool> {
        members.retain(|process| !self.spared.contains(&process.pid));
        kill(&members);
        let fresh = members.iter().filter(|process| self.killed.insert(process.pid)).count();
        let elapsed = self.started.elapsed();
        (members.is_empty() || (elapsed > DYING && fresh == 0) || elapsed > 2 * DYING).then_some(fresh == 0)
    }
}

fn parse(pid: i32, stat: &[u8]) -> Option<Process> {
    // The name comes in parentheses and may hold any byte, so count fields from the last one.
    let rest = &stat[stat.iter().rposition(|byte| *byte == b')')? + 1..];
    let fields: Vec<&str> = str::from_utf8(rest).ok()?.split_ascii_whitespace().collect();
    Some(Process {
        pid,
        parent: fields.get(1)?.parse().ok()?,
        group: fields.get(2)?.parse().ok()?,
        threads: fields.get(17)?.parse().ok()?,
        resident_pages: fields.get(21)?.parse().ok()?,
        cpu_ticks: fields[11..15].iter().filter_map(|ticks| ticks.parse::<u64>().ok()).sum(),
        is_stopped: fields[0] == "T",
        // Its first thread shows this state also while the others go on.
        is_zombie: fields[0] == "Z" && matches!(fields[17], "0" | "1"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_cannot_forge_its_parent_through_its_name() {
        let process = parse(9, b"9 (x) S 1 1 \xff) S 7 8 8 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 5 0 3").unwrap();
        assert_eq!((process.parent, process.group), (7, 8));
    }
}
