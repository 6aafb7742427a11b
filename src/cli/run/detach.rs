//! `--detach`: this program starts itself again with the same arguments, and that process owns the sandbox.
//!
//! Until the command has started, the new process shares our stderr and our process group, so that progress, a
//! refusal and Ctrl-C work as they do without the flag. Then it prints the id, and lets go of the terminal.

use std::io::{BufRead, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::Arc;

use super::signals::Signals;
use super::{REFUSED, TIMED_OUT};
use crate::cli::{own_path, print};
use crate::error::{Error, Result};
use crate::sandbox::{BRIEF_GRACE, Event, Exit, Killed, Process};
use crate::server::control::{self, Console};
use crate::session::Session;

/// The new process's `argv[0]`. Unlike a variable, nothing inherits it.
const OWNER: &str = "tideyard-detached";

pub(super) fn is_owner() -> bool {
    std::env::args_os().next().is_some_and(|name| name == OWNER)
}

pub(super) fn start_owner() -> Result<u8> {
    let failed = |error| Error::io("start the detached Tideyard", error);
    let mut command = Command::new(own_path()?);
    command.arg0(OWNER).args(std::env::args_os().skip(1)).stdin(Stdio::null()).stdout(Stdio::piped());
    let (mut owner, mut id) = (command.spawn().map_err(failed)?, String::new());
    if let Some(output) = owner.stdout.take() {
        BufReader::new(output).read_line(&mut id).map_err(failed)?;
    }
    if id.ends_with('\n') {
        return print(&id).map(|()| 0);
    }
    // It has said why.
    let status = owner.wait().map_err(failed)?;
    Ok(status.code().or(status.signal().map(|signal| signal | 128)).map_or(REFUSED, |code| code as u8))
}

/// Keeps the command's terminal for `attach`, and returns our exit code.
pub(super) async fn own(session: &Session, mut process: Process, mut signals: Signals) -> Result<u8> {
    let handle = process.handle.clone();
    let console = Arc::new(Console::new(handle.clone()));
    control::set_console(session, console.clone());
    session.notices().take_texts().iter().for_each(crate::operator::warn);
    leave_terminal(session.id()).map_err(|error| Error::io("leave the terminal", error))?;

    let follow = async {
        loop {
            match process.next().await? {
                Event::Output(_, bytes) => console.show(bytes).await,
                Event::Exited(exit) => return Result::<Exit>::Ok(exit),
                Event::Closed => return Ok(Exit::KILLED),
                _ => {}
            }
        }
    };
    let forward = async {
        loop {
            let signal = signals.next().await;
            if ![libc::SIGWINCH, libc::SIGTSTP, libc::SIGCONT].contains(&signal) {
                handle.signal(signal, false);
            }
        }
    };
    let exit = tokio::select! {
        exit = follow => exit?,
        // Its last output may be waiting for a viewer that has stalled.
        () = handle.killed_for(BRIEF_GRACE * 2) => Exit::KILLED,
        never = forward => never,
    };
    Ok(if handle.killed() == Some(Killed::Timeout) { TIMED_OUT } else { exit.code() })
}

/// Whoever reads the first process's output waits until no process holds it, so ours goes before the id does.
fn leave_terminal(id: &str) -> std::io::Result<()> {
    rustix::process::setsid()?;
    let null = std::fs::File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stderr(&null)?;
    rustix::io::write(rustix::stdio::stdout(), format!("{id}\n").as_bytes())?;
    Ok(rustix::stdio::dup2_stdout(&null)?)
}
