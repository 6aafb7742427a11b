//! Adds up the files in the writable directories, a slice of time at a go, so that the poll loop goes on.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata, ReadDir};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use super::usage::{FileId, allocated};

const SLICE: Duration = Duration::from_millis(2);
/// What an entry takes besides its blocks, so that empty files are not free.
pub const ENTRY_BYTES: u64 = 256;
const SMALL_FILE: u64 = 256 << 10;

/// A time before that of any file that is made or changed from now on. Files' times lag by a clock tick.
pub fn file_clock() -> SystemTime {
    SystemTime::now() - Duration::from_millis(10)
}

pub fn changed_since(file: &Metadata, time: SystemTime) -> bool {
    SystemTime::UNIX_EPOCH + Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32) >= time
}

pub fn made_since(file: &Metadata, time: SystemTime) -> bool {
    file.created().map_or_else(|_| changed_since(file, time), |made| made >= time)
}

#[derive(Clone, Copy, Default)]
pub struct Files {
    pub entries: u64,
    pub bytes: u64,
}

/// What was found on one device. Plain numbers are bytes.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub total: u64,
    /// The whole size of the files that have changed.
    pub changed: u64,
    pub made: Files,
    /// Those that may have been made without a write: all but small files with contents.
    pub made_unwritten: Files,
    pub largest_made: u64,
}

pub struct Scan {
    pub started: Instant,
    /// From when changed and made files count.
    since: SystemTime,
    /// Directories, each with its device. No other device is entered from there.
    pending: Vec<(PathBuf, u64)>,
    current: Option<(ReadDir, u64)>,
    /// Directories, which may be mounted twice, and files with several names.
    seen: BTreeSet<FileId>,
    pub tallies: BTreeMap<u64, Tally>,
}

impl Scan {
    pub fn new(roots: &[PathBuf], skipped: &[PathBuf], since: SystemTime) -> Self {
        let mut scan = Self {
            started: Instant::now(),
            since,
            pending: Vec::new(),
            current: None,
            seen: BTreeSet::new(),
            tallies: BTreeMap::new(),
        };
        for root in roots {
            fs::metadata(root).iter().for_each(|found| scan.add(found, || root.clone()));
        }
        scan.seen
            .extend(skipped.iter().filter_map(|it| fs::metadata(it).ok()).map(|it| (it.dev(), it.ino())));
        scan
    }

    /// Returns whether the scan is complete.
    pub fn advance(&mut self) -> bool {
        let until = Instant::now() + SLICE;
        while Instant::now() < until {
            let Some((entries, device)) = &mut self.current else {
                let Some((directory, device)) = self.pending.pop() else { return true };
                self.current = fs::read_dir(directory).ok().map(|entries| (entries, device));
                continue;
            };
            let Some(Ok(entry)) = entries.next() else {
                self.current = None;
                continue;
            };
            if let Some(found) = entry.metadata().ok().filter(|it| !it.is_dir() || it.dev() == *device) {
                self.add(&found, || entry.path());
            }
        }
        false
    }

    fn add(&mut self, found: &Metadata, path: impl FnOnce() -> PathBuf) {
        if (found.is_dir() || found.nlink() > 1) && !self.seen.insert((found.dev(), found.ino())) {
            return;
        }
        if found.is_dir() {
            self.pending.push((path(), found.dev()));
        }
        let (tally, bytes) = (self.tallies.entry(found.dev()).or_default(), allocated(found) + ENTRY_BYTES);
        tally.total += bytes;
        if changed_since(found, self.since) {
            tally.changed += bytes;
        }
        if made_since(found, self.since) {
            let count =
                |files: &mut Files| *files = Files { entries: files.entries + 1, bytes: files.bytes + bytes };
            count(&mut tally.made);
            if !(found.is_file() && (1..SMALL_FILE).contains(&found.len())) {
                count(&mut tally.made_unwritten);
            }
            tally.largest_made = tally.largest_made.max(bytes);
        }
    }
}
