//! What /proc tells of the memory, the writes and the open files of a command's processes.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use super::super::tree::Process;
use super::pool::Volume;

/// A device and an inode.
pub type FileId = (u64, u64);

/// Counters that include the children that a process has collected.
#[derive(Clone, Copy, Default)]
pub struct Work {
    /// In bytes, to anything: pipes and shared mappings count too.
    pub written: u64,
    /// The bytes among those that are bound for a disk.
    pub dirtied: u64,
    /// It has no unit, and changes whenever a process runs.
    pub activity: u64,
}

impl Work {
    /// An upper bound. The kernel does not count what goes to files in memory apart.
    pub fn written_to(self, volume: &Volume) -> u64 {
        if volume.is_in_memory { self.written } else { self.dirtied }
    }

    pub fn since(self, earlier: Self) -> Self {
        Self {
            written: self.written.saturating_sub(earlier.written),
            dirtied: self.dirtied.saturating_sub(earlier.dirtied),
            activity: self.activity.abs_diff(earlier.activity),
        }
    }
}

#[derive(Default)]
pub struct Usage {
    /// Bytes that the kernel cannot drop. Pages that several processes share count for each.
    pub memory: u64,
    pub work: Work,
    /// A process keeps its writes and its files from us, as one of another user does.
    pub is_opaque: bool,
    /// The regular files that are open for writing, or open and deleted.
    pub files: BTreeMap<FileId, Metadata>,
}

/// The number after `name`, at the start of a line.
pub fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_ascii_whitespace().next()?.parse().ok())
}

pub fn allocated(file: &Metadata) -> u64 {
    file.blocks().saturating_mul(512)
}

fn read(path: &str) -> Option<String> {
    fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

impl Usage {
    pub fn of(processes: &[Process]) -> Self {
        // Also a command that is over before the first look has run.
        let mut usage = Self { work: Work { activity: 1, ..Work::default() }, ..Self::default() };
        for process in processes {
            let io = read(&format!("/proc/{}/io", process.pid));
            let status = read(&format!("/proc/{}/status", process.pid)).unwrap_or_default();
            let sum = |text: &str, names: &[&str]| names.iter().filter_map(|it| field(text, it)).sum::<u64>();
            let memory = sum(&status, &["RssAnon:", "RssShmem:", "VmSwap:", "VmPTE:"]) << 10;
            usage.memory += memory;
            // A process that is exiting has no memory, and hides its files too.
            usage.is_opaque |= io.is_none() && memory > 0;
            let io = io.unwrap_or_default();
            usage.work.written += sum(&io, &["wchar:"]) + (sum(&status, &["RssShmem:"]) << 10);
            usage.work.dirtied += sum(&io, &["write_bytes:"]);
            usage.work.activity += process.cpu_ticks * 1000
                + sum(&status, &["voluntary_ctxt_switches:", "nonvoluntary_ctxt_switches:"]);
            usage.add_files(process.pid);
        }
        usage
    }

    fn add_files(&mut self, pid: i32) {
        for link in fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten() {
            let Some(file) = fs::metadata(link.path()).ok().filter(Metadata::is_file) else { continue };
            // The link's own mode tells how the file was opened.
            let is_written = || link.metadata().is_ok_and(|it| it.mode() & 0o200 != 0);
            let is_memfd = || {
                fs::read_link(link.path()).is_ok_and(|it| it.as_os_str().as_bytes().starts_with(b"/memfd:"))
            };
            let id = (file.dev(), file.ino());
            if !self.files.contains_key(&id) && (file.nlink() == 0 || is_written()) {
                self.memory += if file.nlink() == 0 && is_memfd() { allocated(&file) } else { 0 };
                self.files.insert(id, file);
            }
        }
    }
}

/// The bytes in System V segments, which stay when no process has them attached.
pub fn shared_segments() -> u64 {
    const RESIDENT_COLUMN: usize = 14;
    let table = read("/proc/sysvipc/shm").unwrap_or_default();
    let sizes = table.lines().flat_map(|line| line.split_ascii_whitespace().skip(RESIDENT_COLUMN).take(2));
    sizes.filter_map(|bytes| bytes.parse::<u64>().ok()).sum()
}
