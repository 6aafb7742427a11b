//! Notices commits, for a user whose own would be signed.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

/// Follows the reflog of `HEAD`.
pub(super) struct Commits {
    log: PathBuf,
    length: u64,
}

impl Commits {
    pub fn new(log: PathBuf) -> Self {
        Self { length: log.metadata().map_or(0, |it| it.len()), log }
    }

    /// Whether one was made since the last call.
    pub fn has_new(&mut self) -> bool {
        const MAX_BYTES: u64 = 1 << 16;
        let length = self.log.symlink_metadata().ok().filter(|it| it.is_file()).map_or(0, |it| it.len());
        let start = std::mem::replace(&mut self.length, length);
        let mut added = vec![0; length.saturating_sub(start).min(MAX_BYTES) as usize];
        let open =
            || File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&self.log);
        !added.is_empty()
            && open().and_then(|file| file.read_exact_at(&mut added, start)).is_ok()
            && String::from_utf8_lossy(&added)
                .lines()
                .filter_map(|line| line.split_once('\t'))
                .any(|it| commits(it.1))
    }
}

fn commits(message: &str) -> bool {
    let (action, detail) = message.split_once(": ").unwrap_or((message, ""));
    let is_step = ["(pick)", "(reword)", "(edit)", "(squash)", "(fixup)", "(continue)"]
        .iter()
        .any(|it| action.ends_with(it));
    is_step
        || detail.starts_with("Merge made")
        || ["commit", "cherry-pick", "revert", "am"].contains(&action.split(' ').next().unwrap_or_default())
}
