//! The program of `tideyard serve -- CMD`. It runs on the host, and the server lasts until it has ended.
//!
//! A signal that would stop the server goes to the program, so that it can still kill its sandboxes.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::pin::pin;
use std::process::Command;

use rustix::process::{Pid, Resource, Rlimit, Signal, getpgrp, getrlimit, kill_process, prlimit};

use super::port_names::Preloads;
use super::variables::Variables;
use crate::cli::run::signals::Signals;
use crate::cli::say;
use crate::error::{Error, Result};
use crate::sync::on_thread;

const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Returns its exit code, as a shell would give it.
pub(super) async fn run(program: &OsStr, arguments: &[OsString], variables: &Variables) -> Result<u8> {
    let mut signals = Signals::endings().map_err(|error| Error::io("listen for signals", error))?;
    let mut command = Command::new(program);
    // With E2B_DEBUG, the SDKs would go to fixed ports instead.
    command.args(arguments).envs(variables.all.iter().cloned()).env_remove("E2B_DEBUG").envs(no_proxy());
    command.envs(variables.preloads.iter().flat_map(Preloads::variables));
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            let code = if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE };
            say(Error::io(format!("run {}", program.display()), error));
            return Ok(code);
        }
    };
    let pid = Pid::from_child(&child);
    // Ours was raised for the sandboxes, and `select` fails with such high numbers.
    let descriptors =
        Rlimit { current: Some(crate::host::descriptor_limit()), ..getrlimit(Resource::Nofile) };
    let _ = prlimit(Some(pid), Resource::Nofile, descriptors);
    let mut ended =
        pin!(on_thread(move || child.wait().map_err(|error| Error::io("wait for the command", error))));
    let status = loop {
        tokio::select! {
            biased;
            status = &mut ended => break status?,
            number = signals.next() => {
                let signal = Signal::from_named_raw(number).filter(|it| !may_be_from_terminal(*it));
                signal.into_iter().for_each(|it| _ = kill_process(pid, it));
            }
        }
    };
    Ok(status.code().or(status.signal().map(|it| 128 + it)).unwrap_or(1) as u8)
}

/// A terminal sends these to the command too, and a second Ctrl-C would cut its cleanup short.
fn may_be_from_terminal(signal: Signal) -> bool {
    let is_in_foreground = |terminal| rustix::termios::tcgetpgrp(terminal).is_ok_and(|it| it == getpgrp());
    [Signal::INT, Signal::QUIT].contains(&signal)
        && std::fs::File::open("/dev/tty").is_ok_and(is_in_foreground)
}

/// Keeps the SDKs' requests, and the key in them, away from the user's proxy.
fn no_proxy() -> Vec<(&'static str, String)> {
    const NAMES: [&str; 2] = ["no_proxy", "NO_PROXY"];
    let has_proxy =
        std::env::vars_os().any(|(name, _)| name.to_string_lossy().to_lowercase().ends_with("_proxy"));
    let given = NAMES.iter().find_map(|name| std::env::var(name).ok().filter(|it| !it.is_empty()));
    if !has_proxy || given.as_deref() == Some("*") {
        return Vec::new();
    }
    let list = given.map(|it| it + ",").unwrap_or_default() + "localhost,.localhost,127.0.0.1";
    NAMES.map(|name| (name, list.clone())).into()
}
