//! Has the kernel's OOM killer pick a command first, then a guest, and only then a program of the user's.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

const COMMAND: i32 = 1000;
/// A tenth of the machine's memory is added to its size. Its end frees the sandbox's /tmp.
const GUEST: i32 = 100;

/// How long a kill by the kernel may precede the end of the command that it hit.
const KILL_DELAY: Duration = Duration::from_secs(2);

/// The machine's count of processes that the kernel has killed for memory, at the last two looks.
#[derive(Default)]
pub struct KernelKills {
    older: Option<u64>,
    newer: Option<u64>,
    looked_at: Option<Instant>,
}

impl KernelKills {
    pub fn look(&mut self) {
        if self.looked_at.is_none_or(|at| at.elapsed() > KILL_DELAY) {
            let now = Self::count();
            *self = Self { older: self.newer.or(now), newer: now, looked_at: Some(Instant::now()) };
        }
    }

    /// Whether there was a kill in the last few seconds, and since the first look.
    pub fn has_risen(&self) -> bool {
        self.older.is_some() && Self::count() > self.older
    }

    fn count() -> Option<u64> {
        let text = fs::read_to_string("/proc/vmstat").ok()?;
        text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    }
}

/// This process's `oom_score_adj`. Raising it takes no privilege, and nor does lowering it back.
pub struct OomScore {
    file: Option<File>,
    inherited: i32,
}

impl OomScore {
    /// Call it before the process is hidden or confined, since the file cannot be opened after that.
    pub fn open() -> Self {
        let file = File::options().read(true).write(true).open("/proc/self/oom_score_adj").ok();
        let mut text = [0; 8];
        let length = file.as_ref().and_then(|it| it.read_at(&mut text, 0).ok()).unwrap_or(0);
        let inherited = str::from_utf8(&text[..length]).ok().and_then(|it| it.trim().parse().ok());
        Self { file, inherited: inherited.unwrap_or(0) }
    }

    /// A process that `start` makes has a command's score from its first instruction.
    pub fn for_command<T>(&self, start: impl FnOnce() -> T) -> T {
        self.set(COMMAND);
        let started = start();
        self.set(GUEST.max(self.inherited));
        started
    }

    fn set(&self, score: i32) {
        // Some kernels, such as gVisor's, have no such killer.
        self.file.iter().for_each(|file| _ = file.write_at(score.to_string().as_bytes(), 0));
    }
}
