//! A child that outlives this process by a moment, so that its exit need not wait for the kernel.
//!
//! Whoever closes an inotify queue last sleeps for 15 ms or so, until the kernel has freed its watches.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Result;

use super::control::{self, Message};
use super::sys::{Body, Child};

struct Heir;

impl Body for Heir {
    fn run(&self, socket: BorrowedFd<'_>) -> Result<()> {
        while let Some(kept) = control::receive(socket)? {
            std::mem::forget(kept);
        }
        Ok(())
    }
}

/// Keeps `descriptor` open until this process has exited. The machine's init must collect orphans.
pub(super) fn bequeath(descriptor: OwnedFd) -> Result<()> {
    let (_, spawned) = Child::spawn(0, Heir)?;
    let sent = control::send(spawned.socket(), &Message::Descriptor(descriptor.as_fd()));
    std::mem::forget(spawned);
    sent
}
