//! The socket between the parent and the child that runs a list of steps. Neither side allocates to use it.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

pub(super) enum Message<Fd> {
    /// From the parent: what the child waits for is ready.
    Proceed,
    Descriptor(Fd),
    /// The child's last, unless the step is optional. `step` counts from the first step of the first part.
    Failed {
        step: u32,
        errno: Errno,
    },
}

pub(super) fn send(socket: BorrowedFd<'_>, message: &Message<BorrowedFd<'_>>) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let mut body = 0;
    match message {
        Message::Proceed => {}
        Message::Descriptor(fd) => {
            _ = control.push(SendAncillaryMessage::ScmRights(std::slice::from_ref(fd)))
        }
        Message::Failed { step, errno } => body = u64::from(*step) << 32 | errno.raw_os_error() as u64,
    }
    let send = || {
        rustix::net::sendmsg(socket, &[IoSlice::new(&body.to_ne_bytes())], &mut control, SendFlags::NOSIGNAL)
    };
    rustix::io::retry_on_intr(send).map(drop)
}

/// `None` once the other side has gone, or has executed the guest.
pub(super) fn receive(socket: BorrowedFd<'_>) -> Result<Option<Message<OwnedFd>>> {
    let (mut body, mut space) = ([0; 8], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = loop {
        match rustix::net::recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut body)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        ) {
            // A reset says that the other side left something unread. What it sent is still here.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            other => break other?,
        }
    };
    Ok(match (control.drain().next(), u64::from_ne_bytes(body)) {
        _ if received.flags.contains(ReturnFlags::CTRUNC) => return Err(Errno::MFILE),
        (Some(RecvAncillaryMessage::ScmRights(mut fds)), _) => fds.next().map(Message::Descriptor),
        _ if received.bytes == 0 => None,
        (_, 0) => Some(Message::Proceed),
        (_, body) => {
            Some(Message::Failed { step: (body >> 32) as u32, errno: Errno::from_raw_os_error(body as i32) })
        }
    })
}
