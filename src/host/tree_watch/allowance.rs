//! How much of the user's inotify limits a watch may take.
//!
//! It only saves time, while an editor, `--hide` and the git watch need theirs. So it takes nothing once the
//! user's processes together have half.

use std::fs;
use std::os::fd::RawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::host::children;

/// Watches are taken in this many steps of the limit, so that two who start at once soon see each other.
const STEPS: usize = 8;

pub(super) struct Allowance {
    /// What the `/proc` of this process says of the watch's own queue.
    own: PathBuf,
    limit: usize,
    granted: usize,
    is_final: bool,
}

/// The machine's limit, or the user namespace's if that is lower.
fn limit(of: &str) -> usize {
    let files = [format!("/proc/sys/fs/inotify/max_user_{of}"), format!("/proc/sys/user/max_inotify_{of}")];
    files.iter().filter_map(|it| fs::read_to_string(it).ok()?.trim().parse().ok()).min().unwrap_or(0)
}

/// The `fdinfo` file of each inotify queue that the user's processes have.
fn queues() -> impl Iterator<Item = PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let is_users_process = move |path: &PathBuf| {
        path.file_name().and_then(|it| it.to_str()).is_some_and(|it| it.parse::<u32>().is_ok())
            && path.metadata().is_ok_and(|it| it.uid() == user)
    };
    children(Path::new("/proc")).filter(is_users_process).flat_map(|process| {
        children(&process.join("fd"))
            .filter(|it| it.read_link().is_ok_and(|it| it == Path::new("anon_inode:inotify")))
            .filter_map(move |it| Some(process.join("fdinfo").join(it.file_name()?)))
    })
}

fn watches_in(queue: &Path) -> usize {
    memchr::memmem::find_iter(&fs::read(queue).unwrap_or_default(), b"inotify wd:").count()
}

impl Allowance {
    /// `None` if the user cannot spare the `queue`, or any watch.
    pub fn new(queue: RawFd) -> Option<Self> {
        let own = Path::new("/proc/self").canonicalize().ok()?.join(format!("fdinfo/{queue}"));
        let mut this = Self { own, limit: limit("watches"), granted: 0, is_final: false };
        (queues().count() <= limit("instances") / 2 && this.has_more_than(0)).then_some(this)
    }

    pub fn has_more_than(&mut self, taken: usize) -> bool {
        if taken >= self.granted && !self.is_final {
            let others: usize = queues().filter(|it| *it != self.own).map(|it| watches_in(&it)).sum();
            self.granted = (self.limit / 2).saturating_sub(others).min(taken + self.limit / STEPS);
            self.is_final = taken >= self.granted;
        }
        taken < self.granted
    }
}
