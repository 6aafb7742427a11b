//! What /proc says of the host's processes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use rustix::process::Pid;

use super::children;

/// As by Ctrl-Z, or by a debugger.
pub(crate) fn is_suspended(pid: Pid) -> bool {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let after_name = stat.rsplit(|byte| *byte == b')').next().unwrap_or_default();
    matches!(after_name, [b' ', b'T' | b't', ..])
}

/// In bytes, with what is shared.
pub(crate) fn own_memory() -> u64 {
    size_in_status("self", "VmRSS:")
}

/// The anonymous memory of a guest or its supervisor, and of all that descend from it, in bytes.
pub(crate) fn tree_memory(root: Pid) -> u64 {
    let root = root.as_raw_nonzero().get() as u64;
    let (mut pending, mut bytes) = (vec![root], 0);
    while let Some(pid) = pending.pop() {
        bytes += size_in_status(pid, "RssAnon:");
        // Only the root's main thread forks, and most sandboxes of a large fleet have nothing else.
        if pid == root {
            pending.extend(numbers_in(format!("/proc/{pid}/task/{pid}/children")));
        } else {
            let threads = children(format!("/proc/{pid}/task").as_ref());
            pending.extend(threads.flat_map(|thread| numbers_in(thread.join("children"))));
        }
    }
    bytes
}

fn size_in_status(process: impl std::fmt::Display, field: &str) -> u64 {
    let status = read(format!("/proc/{process}/status"));
    let value = status.lines().find_map(|line| line.strip_prefix(field));
    value.and_then(|it| it.trim().strip_suffix(" kB")?.parse::<u64>().ok()).map_or(0, |size| size << 10)
}

fn numbers_in(path: impl AsRef<Path>) -> Vec<u64> {
    read(path).split_ascii_whitespace().filter_map(|word| word.parse().ok()).collect()
}

/// Empty for a process that has ended.
fn read(path: impl AsRef<Path>) -> String {
    let mut bytes = Vec::with_capacity(2048);
    // Through `take`, std does not first ask for the size, which is always 0 here.
    let _ = File::open(path).and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}
