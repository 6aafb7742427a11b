//! A running sandbox under a supervisor.

use std::fs;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Child;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rustix::process::Pid;

use super::super::cgroup::Cgroup;
use super::super::limits;
use super::promises;
use crate::backend::share::link_tree;
use crate::backend::{BoxFuture, Enforcement, Instance};
use crate::error::{Error, Result};
use crate::host::random_hex;
use crate::host::store::remove_tree;
use crate::sync::{lock, on_thread};

pub(super) struct Supervised {
    supervisor: Arc<Supervisor>,
    reported_kills: AtomicU64,
    abi: u32,
    pid: Pid,
}

struct Supervisor {
    process: Mutex<Child>,
    /// The guest's stream, at whose end the supervisor kills every process and exits.
    lifeline: UnixStream,
    cgroups: Vec<Cgroup>,
}

impl Supervisor {
    /// Killing it would leave nobody to end the others.
    fn dismiss(&self) {
        // So that no fork bomb can refill what the supervisor kills.
        self.cgroups.iter().for_each(|cgroup| cgroup.set_max_processes(0));
        let _ = self.lifeline.shutdown(Shutdown::Both);
        let _ = lock(&self.process).wait();
    }
}

impl Supervised {
    pub fn new(process: Child, lifeline: UnixStream, cgroups: Vec<Cgroup>, abi: u32) -> Self {
        let pid = Pid::from_child(&process);
        let supervisor = Arc::new(Supervisor { process: process.into(), lifeline, cgroups });
        Self { supervisor, reported_kills: 0.into(), abi, pid }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }
}

pub(in super::super) fn enforcement() -> Enforcement {
    let usual = limits::enforcement();
    Enforcement {
        memory: if limits::in_cgroup().0 { usual.memory } else { "sampling by the guest" },
        processes: "counting by the guest, which kills the command that holds the most",
        ..usual
    }
}

impl Instance for Supervised {
    fn enforcement(&self) -> Enforcement {
        enforcement()
    }

    fn host_process(&self) -> Option<Pid> {
        Some(self.pid)
    }

    fn gaps(&self) -> Vec<String> {
        promises::gaps(self.abi).into_iter().map(|(_, gap)| gap.into()).collect()
    }

    /// No rule can be added to a running sandbox, so the files are linked into a directory that has one.
    fn share<'a>(&'a self, directory: &'a Path, target: &'a Path) -> BoxFuture<'a, Result<()>> {
        let (directory, target) = (directory.to_owned(), target.to_owned());
        Box::pin(async move {
            let staged = target.with_file_name(format!(".{}", random_hex(8)?));
            let share = move || {
                link_into_place(&directory, &staged, &target)
                    .map_err(|error| Error::io(format!("share {}", directory.display()), error))
            };
            on_thread(share).await
        })
    }

    fn take_memory_kill(&self) -> bool {
        let kills = self.supervisor.cgroups.iter().map(Cgroup::memory_kills).sum();
        self.reported_kills.fetch_max(kills, Ordering::Relaxed) < kills
    }

    fn terminate(&self) -> BoxFuture<'_, ()> {
        let supervisor = self.supervisor.clone();
        Box::pin(async move { _ = tokio::task::spawn_blocking(move || supervisor.dismiss()).await })
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        self.supervisor.dismiss();
    }
}

/// A shared directory's name stands for its contents, so one that another run has put there will do.
fn link_into_place(directory: &Path, staged: &Path, target: &Path) -> io::Result<()> {
    if target.exists() {
        return Ok(());
    }
    let placed = link_tree(directory, staged).and_then(|()| fs::rename(staged, target));
    placed.or_else(|error| {
        let _ = remove_tree(staged);
        if target.exists() { Ok(()) } else { Err(error) }
    })
}
