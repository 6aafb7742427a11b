//! Kills the commands that pass a limit or reach the host's reserve, and tells the host why.

use std::time::{Duration, Instant};

use super::super::reserve::Verdict;
use super::super::wire::{self, ToHost};
use super::super::{sys, tree};
use super::Server;

/// How long a new command waits for the processes of one that was killed to make room for it.
const ROOM_TIMEOUT: Duration = Duration::from_secs(2);

impl Server {
    /// Checks the limits on memory and processes, if that is due.
    pub(super) fn check_limits(&mut self) {
        if self.commands().next().is_some() {
            if self.a_command_is_ending() {
                // The command, and the program in it that could not fork, have just made room.
                self.enforce_limits(3);
            } else if self.limits.next_check <= Instant::now() {
                self.enforce_limits(1);
            }
        }
    }

    /// A command that fails for a limit is often over before the next check is due.
    fn a_command_is_ending(&mut self) -> bool {
        self.changed.iter().any(|channel| {
            let send = &mut |message: &ToHost| wire::put_frame(*channel, message, &mut self.unsent);
            self.tasks.get_mut(channel).is_some_and(|task| task.is_ending(&mut self.buffer, send))
        })
    }

    /// Kills for memory. If `room` more processes would not fit, returns who holds most, and how many.
    fn enforce_limits(&mut self, room: u64) -> Option<(i32, u64)> {
        let excess = self.limits.check(&self.commands().collect::<Vec<_>>(), room);
        for (channel, task) in self.tasks.iter_mut().filter(|(_, task)| task.helper().is_some()) {
            let send = &mut |message: &ToHost| wire::put_frame(*channel, message, &mut self.unsent);
            let helper = task.helper();
            if helper == excess.processes.map(|(reaper, _)| reaper) {
                task.tell(ToHost::OutOfProcesses, &mut self.buffer, send);
                if excess.is_past_process_limit {
                    task.kill();
                }
            }
            if helper == excess.memory {
                task.tell(ToHost::OverMemory, &mut self.buffer, send);
                task.kill();
            }
        }
        excess.processes
    }

    pub(super) fn keep_reserve(&mut self) {
        let commands = self.tasks.iter().filter(|(_, task)| task.is_command);
        let reapers = commands.filter_map(|(channel, task)| Some((*channel, task.helper()?))).collect();
        for Verdict { channel, shortage, processes } in self.reserve.check(&reapers) {
            let Some(task) = self.tasks.get_mut(&channel) else { continue };
            // The reaper goes first, so that it cannot report the exit code of a shell whose child was killed.
            task.kill();
            tree::kill(&processes);
            let send = &mut |message: &ToHost| wire::put_frame(channel, message, &mut self.unsent);
            task.tell(ToHost::Exhausted { shortage }, &mut self.buffer, send);
        }
    }

    /// One runaway command must not lock out all others, so it is killed when another needs room. Returns
    /// false until its processes are gone.
    pub(super) fn make_room(&mut self) -> bool {
        if let Some((reaper, until)) = self.evicted {
            let is_dying = self.tasks.values().any(|task| task.orphaned || task.helper() == Some(reaper));
            if is_dying && Instant::now() < until {
                return false;
            }
            self.evicted = None;
        } else if self.commands().next().is_some() {
            let limit = self.limits.max_processes();
            let largest = self.enforce_limits((limit / 8).clamp(2, 8)).filter(|(_, held)| *held > limit / 2);
            self.evicted = largest.map(|(reaper, _)| (reaper, Instant::now() + ROOM_TIMEOUT));
            self.evicted.iter().for_each(|(reaper, _)| sys::kill(*reaper, sys::SIGKILL));
        }
        self.evicted.is_none()
    }
}
