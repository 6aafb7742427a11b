//! The parent's part in running a list of steps.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use rustix::thread::CpuSet;

use super::control::{self, Message};
use super::executor;
use super::failure::SetupError;
use super::identity::{Identity, Ids};
use super::step::{Origin, Ownership, Step};
use super::sys::{Body, Child, Spawned};
use crate::error::Result;

/// The parent's hold on a child that is running the first part of a list of steps. Dropping it ends the child.
pub(super) struct Underway {
    pub pid: Pid,
    pidfd: Arc<OwnedFd>,
    spawned: Spawned<Steps>,
    is_finished: bool,
}

struct Steps {
    first: Vec<Step>,
    later: executor::Later,
}

impl Body for Steps {
    fn run(&self, socket: BorrowedFd<'_>) -> rustix::io::Result<()> {
        executor::run(&self.first, &self.later, socket)
    }
}

#[derive(Default)]
pub(super) struct Sent {
    pub sockets: Vec<OwnedFd>,
    /// Why the first optional step that failed did so. The later ones may depend on it.
    pub skipped: Option<SetupError>,
}

/// Runs `first` in a child in new `namespaces`, while `meanwhile` works out the rest of the steps and
/// supplies what it needs. Returns what [`Underway::finish`] does.
pub(super) fn run<T>(
    first: &[Step],
    namespaces: i32,
    meanwhile: impl FnOnce(&Underway) -> Result<T>,
) -> Result<(Arc<OwnedFd>, Sent, T)> {
    Underway::start(first.into(), namespaces)?.finish(meanwhile)
}

impl Drop for Underway {
    fn drop(&mut self) {
        if !self.is_finished {
            kill_and_collect(self.pidfd.as_fd());
        }
    }
}

impl Underway {
    pub fn start(first: Vec<Step>, namespaces: i32) -> Result<Self, SetupError> {
        let (Child { pid, pidfd }, spawned) =
            Child::spawn(namespaces, Steps { first, later: Default::default() })
                .map_err(|errno| SetupError::Namespaces(errno.into()))?;
        Ok(Self { pid, pidfd: pidfd.into(), spawned, is_finished: false })
    }

    /// Lets `rest` hand over the last steps and supply what they need. Returns, once the child has executed the
    /// guest or exited, its pidfd and what it sent.
    pub fn finish<T>(mut self, rest: impl FnOnce(&Self) -> Result<T>) -> Result<(Arc<OwnedFd>, Sent, T)> {
        let (outcome, socket, Steps { first, later }) =
            (rest(&self), self.spawned.socket(), self.spawned.body());
        // A child that waits for more will now give up.
        let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Write);
        let mut sent = Sent::default();
        while let Some(message) =
            control::receive(socket).map_err(|errno| SetupError::Descriptors(errno.into()))?
        {
            match message {
                Message::Descriptor(offered) => sent.sockets.push(offered),
                // Its own failure came first, and is likely to be the cause of ours.
                Message::Failed { step, errno } if errno != executor::ABANDONED || outcome.is_ok() => {
                    let step = executor::steps(first, later).nth(step as usize);
                    let step = step.unwrap_or(&Step::Execute);
                    let failure = SetupError::Step(Box::new(step.clone()), errno.into());
                    if !matches!(step, Step::Optional(_)) {
                        return Err(failure.into());
                    }
                    sent.skipped.get_or_insert(failure);
                }
                _ => {}
            }
        }
        self.is_finished = outcome.is_ok();
        Ok((self.pidfd.clone(), sent, outcome?))
    }

    fn send(&self, message: &Message<BorrowedFd<'_>>) -> Result<(), SetupError> {
        control::send(self.spawned.socket(), message).map_err(|errno| SetupError::Descriptors(errno.into()))
    }

    /// Moves the child off our core, until its list of steps sets its affinity again. A scheduler may queue it
    /// behind us while another core is idle, and the two halves of a launch would then not overlap.
    pub fn run_beside_us(&self, mut cores: CpuSet) {
        cores.unset(rustix::thread::sched_getcpu());
        // With one core this fails, and nothing is lost.
        let _ = rustix::thread::sched_setaffinity(Some(self.pid), &cores);
    }

    /// Gives the child the next descriptor that its steps ask for.
    pub fn supply(&self, fd: BorrowedFd<'_>) -> Result<(), SetupError> {
        self.send(&Message::Descriptor(fd))
    }

    /// Hands over the next part of the steps, and the trees that are for us to clone.
    pub fn go_on(&self, steps: Vec<Step>, identity: &Identity) -> Result<(), SetupError> {
        let next = self.spawned.body().later.iter().find(|part| part.get().is_none());
        let steps = next.map_or(&[][..], |part| part.get_or_init(|| steps));
        self.send(&Message::Proceed)?;
        for step in steps {
            let (step, is_optional) =
                if let Step::Optional(step) = step { (&**step, true) } else { (step, false) };
            if let Step::Bind { origin: Origin::Supplied(source, ownership), flags, .. }
            | Step::Rebind { origin: Origin::Supplied(source, ownership), flags, .. } = step
            {
                match clone_tree(source, *ownership, *flags, identity) {
                    // Anything but a descriptor makes the step fail.
                    Err(_) if is_optional => self.send(&Message::Proceed)?,
                    tree => self.supply(tree?.as_fd())?,
                }
            }
        }
        Ok(())
    }
}

/// For a guest, this returns only when every process in its namespace is gone.
pub(super) fn kill_and_collect(pidfd: BorrowedFd<'_>) {
    // Either call fails only if the process is gone and collected already.
    let _ = rustix::process::pidfd_send_signal(pidfd, Signal::KILL);
    let _ =
        rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::PidFd(pidfd), WaitIdOptions::EXITED));
}

pub(super) fn clone_tree(
    source: &CStr,
    ownership: Ownership,
    flags: u64,
    identity: &Identity,
) -> Result<OwnedFd, SetupError> {
    let path = || PathBuf::from(OsStr::from_bytes(source.to_bytes()));
    let failed = |error: io::Error| SetupError::Tree(path(), error);
    let source = File::from(executor::open_source(source).map_err(|errno| failed(errno.into()))?);
    let metadata = source.metadata().map_err(failed)?;
    let mapped = match ownership {
        Ownership::Unchanged => false,
        Ownership::OwnerIfPrivate => crate::plan::is_private(&metadata),
        Ownership::Owner => true,
    };
    let as_it_is = || executor::clone_tree(source.as_fd(), flags, None).map_err(|errno| failed(errno.into()));
    let as_own = || {
        let mapping = identity.mapping_from(Ids::of(&metadata)).map_err(SetupError::Namespaces)?;
        executor::clone_tree(source.as_fd(), flags, Some(mapping.as_fd()))
            .map_err(|errno| SetupError::MappedTree(path(), errno.into()))
    };
    match ownership {
        _ if metadata.uid() == identity.on_host.uid => as_it_is(),
        _ if mapped => as_own(),
        // Anybody may read it, but ssh and its like take their settings only from the user's own files.
        Ownership::OwnerIfPrivate if metadata.is_file() => as_own().or_else(|_| as_it_is()),
        _ => as_it_is(),
    }
}
