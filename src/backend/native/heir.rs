//! A child that outlives this process by a moment, so that its exit need not wait for the kernel.
//!
//! The last user of an address space takes it apart, which is a tenth of a short run. And whoever closes an inotify
//! queue last sleeps for 15 ms or so, until the kernel has freed its watches.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Result;

use super::control::{self, Message};
use super::sys::{Body, Child};

struct Heir;

impl Body for Heir {
    fn run(&self, socket: BorrowedFd<'_>) -> Result<()> {
        // Or it would keep the workspace's file system busy.
        rustix::process::chdir(c"/")?;
        while let Some(kept) = control::receive(socket)? {
            std::mem::forget(kept);
        }
        Ok(())
    }
}

/// Keeps our memory, and `descriptor`, until this process has exited. The machine's init must collect orphans.
pub(super) fn start(descriptor: Option<OwnedFd>) -> Result<()> {
    let (_, spawned) = Child::spawn(0, Heir)?;
    let sent =
        descriptor.map_or(Ok(()), |it| control::send(spawned.socket(), &Message::Descriptor(it.as_fd())));
    std::mem::forget(spawned);
    sent
}
