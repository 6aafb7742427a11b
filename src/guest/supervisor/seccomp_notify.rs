//! Answers the supervisor's seccomp notifications.
//!
//! A caller can change its memory and its descriptors while it waits, but not its registers. So a call
//! is let through only if numbers alone decide it. Any other is made here, on what was checked.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::super::notify::caller::Caller;
use super::super::sys::{self, Listener, Notification, Verdict, refusal};
use super::super::tree::{self, Tree};
use super::super::wire::supervisor::Call;
use super::files;

pub struct Responder {
    pub guest: i32,
    pub listener: Arc<Listener>,
    /// To the thread that makes `openat2`, which has the guest's Landlock rules and not ours.
    pub opener: Sender<(Arc<Listener>, Notification)>,
    pub calls: Vec<(u32, Call)>,
    pub writable: Vec<PathBuf>,
}

impl Responder {
    pub fn serve(&self) {
        while let Some(notification) = self.listener.next() {
            match self.calls.iter().find(|(number, _)| *number == notification.call) {
                Some((_, Call::Openat2)) => _ = self.opener.send((self.listener.clone(), notification)),
                Some((_, call)) => self.listener.answer(&notification, self.judge(&notification, *call)),
                None => self.listener.answer(&notification, refusal(sys::ENOSYS)),
            }
        }
    }

    fn judge(&self, notification: &Notification, call: Call) -> io::Result<Verdict> {
        let number = |at: u8| notification.argument(at) as i32;
        match call {
            Call::Process { at } => self.check_process(notification, number(at)),
            Call::Signal if number(0) < 0 => self.check_group(number(0).wrapping_neg()),
            Call::Signal => self.check_process(notification, number(0)),
            Call::Priority { one_process } if number(0) as u32 == one_process => {
                self.check_process(notification, number(1))
            }
            Call::Priority { .. } => refusal(sys::EPERM),
            Call::Openat2 => refusal(sys::ENOSYS),
            Call::TerminalPeer => open_peer(notification),
            Call::File { subject, change, at } => {
                let request = files::Request::read(Caller(notification), subject, change, at)?;
                self.listener.check_pending(notification)?;
                request.perform(&self.writable).map(|()| Verdict::Done)
            }
        }
    }

    fn check_process(&self, notification: &Notification, pid: i32) -> io::Result<Verdict> {
        if pid == 0 || pid == notification.thread {
            return Ok(Verdict::Proceed);
        }
        match is_below_us(pid) {
            None => refusal(sys::ESRCH),
            Some(true) if pid != self.guest => Ok(Verdict::Proceed),
            Some(_) => refusal(sys::EPERM),
        }
    }

    /// Group 1 stands for every process.
    fn check_group(&self, group: i32) -> io::Result<Verdict> {
        let has_member = || {
            let all = Tree::scan().take_descendants(std::process::id() as i32);
            all.iter().any(|process| process.group == group)
        };
        match is_below_us(group) {
            _ if group == 1 || group == self.guest => refusal(sys::EPERM),
            Some(true) => Ok(Verdict::Proceed),
            Some(false) => refusal(sys::EPERM),
            None if has_member() => Ok(Verdict::Proceed),
            None => refusal(sys::ESRCH),
        }
    }
}

/// `None` if there is no such process or thread.
fn is_below_us(pid: i32) -> Option<bool> {
    const MAX_STEPS: usize = 1 << 16;
    let mut next = tree::find(pid)?.parent;
    for _ in 0..MAX_STEPS {
        if next <= 0 || next as u32 == std::process::id() {
            return Some(next > 0);
        }
        next = match tree::find(next) {
            Some(ancestor) => ancestor.parent,
            // If that one has just ended, the way up has changed. If not, /proc hides it as another user's.
            None if sys::exists(next) => break,
            None => tree::find(pid)?.parent,
        };
    }
    Some(false)
}

/// A rule for /dev/pts would open all of the user's terminals. One whose master a process holds is its own.
fn open_peer(notification: &Notification) -> io::Result<Verdict> {
    let number = || {
        let info = fs::read_to_string(format!(
            "/proc/{}/fdinfo/{}",
            notification.thread,
            notification.argument(0) as i32
        ))?;
        let number =
            info.lines().find_map(|line| line.strip_prefix("tty-index:")?.trim().parse::<u32>().ok());
        number.ok_or(io::Error::from_raw_os_error(sys::ENOTTY))
    };
    let (first, flags) = (number()?, notification.argument(2) as i32);
    let peer = File::options()
        .read(true)
        .write(true)
        .custom_flags(sys::O_NOCTTY | flags & sys::O_NONBLOCK)
        .open(format!("/dev/pts/{first}"))?;
    // While we hold this side the number cannot go to another terminal, but until now it could.
    if number()? != first {
        return refusal(sys::ENOTTY);
    }
    Ok(Verdict::Descriptor { file: peer, flags: flags & sys::O_CLOEXEC })
}
