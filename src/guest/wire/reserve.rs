//! The host's reserve of memory and disk: how large it is, and how often it must be looked at.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::codec::{Wire, wire};

/// How fast a program can fill memory or the page cache, in bytes a millisecond.
pub const FILL_RATE: u64 = 4 << 20;
/// The longest time between two samples while commands run.
pub const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const LARGEST_RESERVE: u64 = 2 << 30;

/// When to sample next. Samples that are in no hurry fall on the same ticks, and so share a wake-up.
pub fn sample_time(pause: Duration) -> Instant {
    static FIRST_TICK: LazyLock<Instant> = LazyLock::new(Instant::now);
    if pause < LONGEST_PAUSE {
        return Instant::now() + pause;
    }
    *FIRST_TICK + LONGEST_PAUSE * (FIRST_TICK.elapsed().div_duration_f64(LONGEST_PAUSE) as u32 + 1)
}

wire! {
    /// What the guest watches. Paths are as commands see them.
    #[derive(Default)]
    struct Resources {
        /// The sandbox runs on the user's machine, whose reserve it must leave alone.
        keeps_reserve: bool,
        /// Where commands can write to a file system that the sandbox shares with others.
        writable: Vec<PathBuf>,
        /// Mounts inside those, which no command can fill.
        read_only: Vec<PathBuf>,
        /// The sandbox's own file systems in memory.
        temporary: Vec<PathBuf>,
        /// They have no reserve of their own, and a write to a full one just fails.
        temporary_may_fill: bool,
        /// `--disk`, in bytes.
        disk_limit: Option<u64>,
    }
}

wire! {
    /// What a command was using up.
    enum Shortage {
        0 => Memory,
        /// One of [`Resources::temporary`].
        1 => Temporary { path: PathBuf },
        /// The file system that holds one of [`Resources::writable`].
        2 => Space { path: PathBuf },
        3 => Inodes { path: PathBuf },
        4 => DiskLimit,
    }
}

wire! {
    /// How full something is, in bytes.
    #[derive(Copy, Default)]
    struct Level {
        left: u64,
        /// 0 if it is unknown or has no limit.
        size: u64,
    }
}

impl Level {
    /// The cap lets builds use a large machine or disk almost whole.
    pub fn reserve(self) -> u64 {
        (self.size / 10).min(LARGEST_RESERVE)
    }

    /// A smaller change is noise.
    pub fn step(self) -> u64 {
        (self.reserve() / 64).max(1)
    }

    pub fn is_in_reserve(self) -> bool {
        self.left < self.reserve()
    }

    /// From here on it is worth finding out who takes it.
    pub fn is_near_reserve(self) -> bool {
        self.left < 2 * self.reserve()
    }
}

/// Decides when to sample a level again: before the fastest program could reach the reserve.
#[derive(Default)]
pub struct Pace {
    /// The most that was left since the last fall.
    peak: u64,
    fell_at: Option<Instant>,
}

impl Pace {
    /// Takes a sample, and returns the time until the next. `woken_at` is when work was last asked for.
    pub fn pause(&mut self, level: Level, woken_at: Instant) -> Duration {
        if level.size == 0 {
            return LONGEST_PAUSE;
        }
        if self.peak.saturating_sub(level.left) >= level.step() {
            (self.peak, self.fell_at) = (0, Some(Instant::now()));
        }
        self.peak = self.peak.max(level.left);
        let margin = level.left.saturating_sub(level.reserve()).max(level.left / 4);
        // Otherwise a process that sleeps beside a small disk would cost CPU for ever.
        let backoff = self.fell_at.map_or(woken_at, |it| it.max(woken_at)).elapsed() / 100;
        Duration::from_millis(margin / FILL_RATE).max(backoff).clamp(Duration::from_millis(1), LONGEST_PAUSE)
    }

    pub fn has_just_fallen(&self) -> bool {
        self.fell_at.is_some_and(|it| it.elapsed() < LONGEST_PAUSE)
    }
}
