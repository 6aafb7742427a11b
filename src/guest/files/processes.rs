//! Lists all of a sandbox's processes, and measures what they use.

use std::fs;
use std::os::unix::process::parent_id;

use super::super::tree::Tree;
use super::super::wire::Usage;
use super::sys;

/// The unit of the times in /proc, on both of our architectures.
const TICK_MS: u64 = 10;

/// All that descend from the guest, but for this one. Parents come before their children.
pub(super) fn others() -> Vec<i32> {
    let all = Tree::scan().take_descendants(parent_id() as i32);
    all.iter().map(|process| process.pid).filter(|pid| *pid as u32 != std::process::id()).collect()
}

/// The words of one of a process's files, after its name if that is among them.
pub(super) fn fields(pid: i32, file: &str) -> Vec<String> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let rest = bytes.rsplit(|byte| *byte == b')').next().unwrap_or_default();
    String::from_utf8_lossy(rest).split_ascii_whitespace().map(String::from).collect()
}

pub fn measure() -> Usage {
    let (disk_used, disk_size) = sys::disk(c".");
    let memory = super::super::limits::temporary_bytes();
    let mut usage = Usage { cpu_ms: 0, memory, cached: 0, disk_used, disk_size };
    let number = |fields: &[String], at: usize| fields.get(at).and_then(|it| it.parse().ok()).unwrap_or(0u64);
    for pid in others().into_iter().chain([parent_id() as i32]) {
        let (stat, pages) = (fields(pid, "stat"), fields(pid, "statm"));
        // Its own times, and those of the children that it has collected.
        usage.cpu_ms += (11..15).map(|at| number(&stat, at)).sum::<u64>() * TICK_MS;
        usage.memory += number(&pages, 1).saturating_sub(number(&pages, 2)) * sys::page_bytes();
        usage.cached += number(&pages, 2) * sys::page_bytes();
    }
    usage
}
