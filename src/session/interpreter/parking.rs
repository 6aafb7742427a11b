//! Parks copies of an interpreter, and revives them. `python/park.py` is the other side.
//!
//! The copies and the interpreters that come of them all share the first one's streams, and at most one of
//! them serves cells at a time.
//!
//! A parked Python is a fork that sleeps under its context's reaper, and keeps that context's streams. To restore, the
//! guest kills the whole tree but the parked copies, and wakes one, whose new fork takes the cells.

use std::time::Duration;

use super::kernel::{Kernel, ending_words};
use super::protocol;
use crate::checkpoint::report::counted;
use crate::sandbox::{Exit, Handle};

const SOURCE: &str = include_str!("python/park.py");
/// A fork takes milliseconds for each gigabyte.
const TIMEOUT: Duration = Duration::from_secs(20);

/// Which process takes the cells.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Serving {
    /// The one that the guest started.
    First,
    /// A fork of the parked copy `parent`.
    Revived {
        pid: i32,
        parent: i32,
    },
    None,
}

#[derive(Clone)]
pub(super) struct Parked {
    pub tag: String,
    pub pid: i32,
    /// What it cannot bring back, in words.
    pub losses: Vec<String>,
}

/// In words.
pub(super) type Failure = String;

fn number(field: Option<&Vec<u8>>) -> Option<i32> {
    str::from_utf8(field?).ok()?.parse().ok()
}

impl Serving {
    pub fn interrupt(self, handle: &Handle) {
        match self {
            Self::Revived { pid, .. } => handle.signal_member(pid, libc::SIGINT, true),
            _ => handle.signal(libc::SIGINT, true),
        }
    }

    /// Its exit, if that is what a reply tells of.
    pub fn exit_in(self, fields: &[Vec<u8>]) -> Option<Exit> {
        let Self::Revived { pid, .. } = self else { return None };
        let code =
            number(fields.get(2)).filter(|_| fields[0] == b"exited" && number(fields.get(1)) == Some(pid))?;
        Some(if code < 0 { Exit::Signal(code.unsigned_abs() as u8) } else { Exit::Code(code as u8) })
    }
}

impl Kernel {
    /// Sends `request`, and returns the rest of the reply of this kind and tag, which comes on both streams.
    async fn exchange(&mut self, request: &[u8], kind: &str, tag: &str) -> Result<Vec<Vec<u8>>, Failure> {
        let (handle, mut replies) = (self.handle(), Vec::new());
        let is_last = |fields: &[Vec<u8>]| {
            let is_ours = matches!(fields, [first, second, ..] if (first == kind.as_bytes() || first == b"failed") && second == tag.as_bytes());
            replies.extend(is_ours.then(|| fields.to_vec()));
            replies.len() == 2
        };
        let both = async { tokio::join!(handle.write(request, None), self.idle(is_last)).1 };
        match tokio::time::timeout(TIMEOUT, both).await {
            Ok(Ok(None)) if replies[0][0] == b"failed" => {
                Err(format!("{:.200}", String::from_utf8_lossy(&replies[0][2..].concat())))
            }
            Ok(Ok(None)) => Ok(replies.swap_remove(0).split_off(2)),
            Ok(Ok(Some(exit))) => {
                self.serving = Serving::None;
                Err(ending_words(exit))
            }
            Ok(Err(error)) => Err(error.to_string()),
            Err(_) => Err(format!("it did not answer in {} s", TIMEOUT.as_secs())),
        }
    }

    /// Between cells. `memory` is the sandbox's limit.
    pub async fn park(&mut self, tag: &str, memory: Option<u64>) -> Result<Parked, Failure> {
        let request = protocol::request(&[("park", SOURCE.into()), ("tag", tag.into())]);
        let reply = self.exchange(&request, "parked", tag).await?;
        let [pid, threads, connections] = [0, 1, 2].map(|at| number(reply.get(at)).unwrap_or_default());
        self.handle().mark_expendable(pid, memory);
        let losses = [(threads, "thread"), (connections, "socket or pipe end")].into_iter();
        let losses =
            losses.filter(|(count, _)| *count > 0).map(|(count, noun)| counted(count, noun)).collect();
        Ok(self.parked.push_mut(Parked { tag: tag.into(), pid, losses }).clone())
    }

    /// Kills the interpreter and all that its cells started, but not the parked copies.
    pub fn stop_serving(&mut self) {
        self.handle().kill_all_but(self.parked.iter().map(|it| it.pid).collect());
        self.serving = Serving::None;
        self.forget();
    }

    /// Has a copy serve in place of none. Returns the open files that it has not found again.
    pub async fn revive(&mut self, Parked { tag, pid: parent, .. }: &Parked) -> Result<Vec<String>, Failure> {
        self.handle().signal_member(*parent, libc::SIGUSR1, false);
        let start = [b"\n", &self.marker[..], tag.as_bytes(), b"\n"].concat();
        let reply = self.exchange(&start, "revived", tag).await?;
        let pid = number(reply.first()).ok_or("its answer is malformed")?;
        self.follow(Serving::Revived { pid, parent: *parent });
        Ok(reply[1..]
            .iter()
            .map(|path| format!("its open file {:.200}", String::from_utf8_lossy(path)))
            .collect())
    }

    /// Ends the copy with this tag, if there is one.
    pub fn release(&mut self, tag: &str) {
        let Some(Parked { pid, .. }) = self.parked.extract_if(.., |it| it.tag == tag).next() else { return };
        // One that must still report an exit goes with that interpreter.
        if !matches!(self.serving, Serving::Revived { parent, .. } if parent == pid) {
            self.handle().signal_member(pid, libc::SIGKILL, false);
        }
    }
}
