//! Passes our signals on to the command, which is in another session and would get none of them.

use std::convert::Infallible;
use std::io;
use std::task::Poll;

use libc::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::terminal::{self, RawMode};
use crate::sandbox::Handle;

const HANDLED: [i32; 9] = [SIGINT, SIGQUIT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGWINCH, SIGTSTP, SIGCONT];

pub(super) struct Signals(Vec<(i32, Signal)>);

impl Signals {
    pub fn listen() -> io::Result<Self> {
        Self::among(&HANDLED)
    }

    /// Those that ask us to end.
    pub fn endings() -> io::Result<Self> {
        Self::among(&[SIGINT, SIGTERM, SIGHUP, SIGQUIT])
    }

    fn among(numbers: &[i32]) -> io::Result<Self> {
        // One that our parent ignored, as nohup does with HUP, stays ignored.
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let ignored = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
        let wanted =
            numbers.iter().copied().filter(|number| ignored.unwrap_or_default() & 1 << (number - 1) == 0);
        wanted
            .map(|number| Ok((number, signal(SignalKind::from_raw(number))?)))
            .collect::<io::Result<_>>()
            .map(Self)
    }

    pub async fn next(&mut self) -> i32 {
        std::future::poll_fn(|context| {
            let arrived = self
                .0
                .iter_mut()
                .find_map(|(number, it)| it.poll_recv(context).is_ready().then_some(*number));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    pub async fn forward(mut self, command: &Handle, raw_mode: &RawMode) -> Infallible {
        let to_group = |signal| command.signal(signal, true);
        loop {
            match self.next().await {
                SIGWINCH => command.resize(terminal::size()),
                SIGTSTP => {
                    to_group(SIGSTOP);
                    // Lets that go out before we stop too.
                    tokio::time::sleep(std::time::Duration::from_millis(10)).await;
                    raw_mode.leave();
                    let _ = rustix::process::kill_process(
                        rustix::process::getpid(),
                        rustix::process::Signal::STOP,
                    );
                }
                SIGCONT => {
                    raw_mode.enter();
                    command.resize(terminal::size());
                    to_group(SIGCONT);
                }
                // A terminal sends these to a whole job, and `kill` the others to one process.
                signal @ (SIGINT | SIGQUIT) => to_group(signal),
                signal => command.signal(signal, false),
            }
        }
    }
}
