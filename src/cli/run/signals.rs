//! Passes our signals on to the command, which is in another session and would get none of them.

use std::convert::Infallible;
use std::io;
use std::task::Poll;
use std::time::Duration;

use libc::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::suspend::suspend;
use super::terminal::{self, RawMode};
use crate::sandbox::{Handle, Sandbox};

/// How long a command gets to restore the screen and stop by itself.
const STOP_TIMEOUT: Duration = Duration::from_millis(300);
const FOREGROUND_INTERVAL: Duration = Duration::from_millis(100);
const HANDLED: [i32; 9] = [SIGINT, SIGQUIT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGWINCH, SIGTSTP, SIGCONT];

pub(in crate::cli) struct Signals(Vec<(i32, Signal)>);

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

    /// With `has_terminal`, there is a user who can continue a command that stops by itself. `sandbox` is given if
    /// it is this process's own.
    pub(super) async fn forward(
        mut self,
        sandbox: Option<&Sandbox>,
        command: &Handle,
        raw_mode: &RawMode,
        has_terminal: bool,
    ) -> Infallible {
        let to_group = |signal| command.signal(signal, true);
        let (mut stops, mut resumes, mut expects_continue) = (command.stops(), 0u32, false);
        loop {
            // A report that has waited behind output may be from before the last SIGCONT.
            let mut stopped = async || _ = stops.wait_for(|stop| *stop == Some(resumes)).await;
            let signal = tokio::select! {
                signal = self.next() => Some(signal),
                () = stopped(), if has_terminal => None,
                () = sleep(FOREGROUND_INTERVAL), if raw_mode.awaits_foreground() => {
                    raw_mode.enter();
                    command.resize(terminal::size());
                    continue;
                }
            };
            match signal {
                None => suspend(sandbox, raw_mode, true).await,
                Some(SIGTSTP) => {
                    to_group(SIGTSTP);
                    // It may ignore that, or its report may wait for a reader that has stopped already.
                    let _ = timeout(STOP_TIMEOUT, stopped()).await;
                    suspend(sandbox, raw_mode, false).await;
                }
                Some(SIGCONT) if std::mem::take(&mut expects_continue) => continue,
                Some(SIGCONT) => raw_mode.enter(),
                Some(signal) => {
                    match signal {
                        SIGWINCH => command.resize(terminal::size()),
                        // A terminal sends these to a whole job, and `kill` the others to one process.
                        SIGINT | SIGQUIT => to_group(signal),
                        _ => command.signal(signal, false),
                    }
                    continue;
                }
            }
            (resumes, expects_continue) = (resumes.wrapping_add(1), signal != Some(SIGCONT));
            command.resize(terminal::size());
            to_group(SIGCONT);
        }
    }
}
