//! The copies of interpreters that are parked for checkpoints. They give way before a command is killed for memory.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::super::sys;
use super::super::tree::{self, Process};
use super::share_of;

/// A copy then exits, or keeps only what it needs to report the exit of the interpreter that came of it.
const GIVE_WAY: i32 = 12;
/// How long one that was told to may take over that. Then its memory counts again.
const GRACE: Duration = Duration::from_millis(500);

pub struct ParkedCopies {
    /// Oldest first.
    waiting: VecDeque<Process>,
    leaving: Vec<(i32, Instant)>,
    /// The sandbox's `--memory`.
    limit: Option<u64>,
}

/// Those of all commands, since any limit on memory may end any of them.
pub fn copies() -> MutexGuard<'static, ParkedCopies> {
    static COPIES: Mutex<ParkedCopies> =
        Mutex::new(ParkedCopies { waiting: VecDeque::new(), leaving: Vec::new(), limit: None });
    COPIES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn bytes_of(process: &Process) -> u64 {
    let share = share_of(process.pid);
    share.private + share.shared
}

impl ParkedCopies {
    pub fn add(&mut self, pid: i32, limit: Option<u64>) {
        self.forget_ended();
        self.waiting.extend(tree::find(pid));
        self.limit = limit;
    }

    /// Each copy has a process group of its own, which tells it from a later process with its pid.
    fn forget_ended(&mut self) {
        self.waiting
            .retain(|copy| tree::find(copy.pid).is_some_and(|it| it.group == copy.group && !it.is_zombie));
    }

    /// Where the kernel enforces `--memory`, it would kill the largest process. So the copies go well before.
    pub fn early_limit(&self) -> Option<u64> {
        self.limit.filter(|_| !self.waiting.is_empty()).map(|limit| limit - limit / 4)
    }

    pub fn is_leaving(&self, pid: i32) -> bool {
        self.leaving.iter().any(|(leaving, until)| *leaving == pid && Instant::now() < *until)
    }

    /// Ends the oldest copies among the commands' processes, until they make up `bytes`. Returns whether there was one.
    pub fn give_way(&mut self, commands: &[Process], bytes: u64) -> bool {
        self.forget_ended();
        self.waiting.retain(|copy| commands.iter().any(|it| it.pid == copy.pid));
        self.leaving.retain(|(_, until)| Instant::now() < *until);
        let (mut freed, had_one) = (0, !self.waiting.is_empty());
        while let Some(copy) = self.waiting.pop_front_if(|_| freed < bytes) {
            freed += bytes_of(&copy);
            sys::kill(copy.pid, GIVE_WAY);
            self.leaving.push((copy.pid, Instant::now() + GRACE));
        }
        had_one
    }

    /// The same, for a command that has grown into the host's reserve. Copies that hold next to nothing must not
    /// buy a runaway more time there.
    pub fn give_way_to(&mut self, command: &[Process], commands: &[Process]) -> bool {
        self.forget_ended();
        if self.waiting.is_empty() && self.leaving.is_empty() {
            return false;
        }
        let held: u64 = command.iter().map(bytes_of).sum();
        // On a busy machine, the memory of those that were told may still be on its way back.
        let leaving: u64 = commands.iter().filter(|it| self.is_leaving(it.pid)).map(bytes_of).sum();
        if leaving > held / 16 {
            return true;
        }
        self.waiting.iter().map(bytes_of).sum::<u64>() > held / 16 && self.give_way(commands, held / 4)
    }
}
