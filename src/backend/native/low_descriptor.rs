//! A low number at which a child finds its socket, in a process that has many descriptors.
//!
//! A clone copies every descriptor, and the child then closes them, which takes a millisecond for each thousand
//! sandboxes. A child that starts on our own table can ask for a copy of only its first entries.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard};

use rustix::event::{EventfdFlags, PollFd, PollFlags};
use rustix::io::DupFlags;
use rustix::net::RecvFlags;

/// Copying fewer than these costs less than the wait for the child.
const MANY: RawFd = 512;

struct Reserved {
    place: OwnedFd,
    /// Keeps the number taken between two loans.
    filler: OwnedFd,
}

static RESERVED: Mutex<Option<Reserved>> = Mutex::new(None);

/// While this lives, a socket is also at [`Self::number`].
pub(super) struct Loan {
    pub number: RawFd,
    reserved: MutexGuard<'static, Option<Reserved>>,
}

impl Loan {
    /// `None` if we have never had many descriptors, or another child has the number. It is at least `lowest`.
    pub fn of(socket: BorrowedFd<'_>, lowest: RawFd) -> Option<Self> {
        let mut reserved = RESERVED.try_lock().ok()?;
        if reserved.is_none() && socket.as_raw_fd() >= MANY {
            let filler = rustix::event::eventfd(0, EventfdFlags::CLOEXEC).ok()?;
            let place = rustix::io::fcntl_dupfd_cloexec(&filler, lowest).ok()?;
            *reserved = Some(Reserved { place, filler });
        }
        let place = &mut reserved.as_mut()?.place;
        rustix::io::dup3(socket, place, DupFlags::CLOEXEC).ok()?;
        let number = place.as_raw_fd();
        Some(Self { number, reserved })
    }

    /// Waits until the child has said on `ours` that it has a table of its own, or has ended. Any sooner, it could
    /// find another child's socket at the number.
    pub fn end(self, ours: &OwnedFd, pidfd: &OwnedFd) {
        let mut events = [PollFd::new(ours, PollFlags::IN), PollFd::new(pidfd, PollFlags::IN)];
        while !matches!(rustix::event::poll(&mut events, None), Ok(1..)) {}
        let _ = rustix::net::recv(ours, &mut [0; 1], RecvFlags::DONTWAIT);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // Our copy must go in any case, or the socket would never end.
        self.reserved.take_if(|it| rustix::io::dup3(&it.filler, &mut it.place, DupFlags::CLOEXEC).is_err());
    }
}
