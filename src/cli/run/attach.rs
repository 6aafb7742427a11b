//! `tideyard attach`

use std::io::{IsTerminal, Read, Write};

use memchr::memmem;
use rustix::stdio::stdin;
use tokio::sync::oneshot;

use super::exec::say_warnings;
use super::signals::Signals;
use super::terminal::{self, RawMode};
use crate::cli::control::Which;
use crate::cli::say;
use crate::error::{Error, Result};
use crate::sandbox::{Event, Handle, Process};
use crate::server::control::client::Target;
use crate::server::control::reset_modes;

/// Ctrl-\, also as a terminal reports it once a program has asked for kitty's or xterm's extended keys.
const DETACH_KEY: [&[u8]; 3] = [b"\x1c", b"\x1b[92;5u", b"\x1b[27;5;92~"];

enum Parting {
    Exited(u8),
    Detached,
    Replaced,
}

pub(in crate::cli) async fn run(Which { sandbox }: Which) -> Result<u8> {
    let mut target = Target::find(&sandbox).await?;
    let (mut process, position) = target.attach().await?;
    let mut signals = Signals::listen().map_err(|error| Error::io("listen for signals", error))?;
    let (handle, has_screen) = (process.handle.clone(), std::io::stdout().is_terminal());
    let has_keyboard = std::io::stdin().is_terminal();
    if has_keyboard {
        say(r"Ctrl-\ detaches, and leaves the command running");
    }
    let raw_mode = RawMode::new(stdin(), has_keyboard);
    if has_screen {
        handle.resize(terminal::size());
        // A full-screen program redraws at that, and gets none if the size is the same.
        handle.signal(libc::SIGWINCH, true);
    }
    let (detach, detached) = oneshot::channel();
    let (command, runtime) = (handle.clone(), tokio::runtime::Handle::current());
    std::thread::spawn(move || {
        if relay_input(&command, &runtime, has_keyboard) {
            let _ = detach.send(());
        }
    });
    let follow_signals = async {
        loop {
            match signals.next().await {
                libc::SIGWINCH => handle.resize(terminal::size()),
                libc::SIGCONT => raw_mode.enter(),
                _ => return,
            }
        }
    };
    let mut uses_alternate_screen = false;
    let parting = tokio::select! {
        parting = relay_output(&mut process, &mut uses_alternate_screen) => parting,
        Ok(()) = detached => Ok(Parting::Detached),
        () = follow_signals => Ok(Parting::Detached),
    };
    if has_screen && (uses_alternate_screen || !matches!(parting, Ok(Parting::Exited(_)))) {
        let _ = write_output((reset_modes(uses_alternate_screen) + "\r\n").into_bytes()).await;
    }
    drop((raw_mode, process));
    let parting = parting?;
    say_warnings(&mut target, position).await;
    match parting {
        Parting::Exited(code) => return Ok(code),
        Parting::Detached => say(format!("detached; `tideyard attach {sandbox}` returns")),
        Parting::Replaced => say("detached, since another terminal has attached"),
    }
    Ok(0)
}

async fn relay_output(process: &mut Process, uses_alternate_screen: &mut bool) -> Result<Parting> {
    loop {
        match process.next().await? {
            Event::Output(_, bytes) => {
                *uses_alternate_screen =
                    terminal::last_screen_switch(&bytes).unwrap_or(*uses_alternate_screen);
                if write_output(bytes).await.is_err() {
                    return Ok(Parting::Detached);
                }
            }
            Event::Exited(exit) => return Ok(Parting::Exited(exit.code())),
            Event::Closed => return Ok(Parting::Replaced),
            _ => {}
        }
    }
}

/// On another thread, so that the key and signals still work while the terminal is slow.
async fn write_output(bytes: Vec<u8>) -> std::io::Result<()> {
    let write = move || std::io::stdout().write_all(&bytes).and_then(|()| std::io::stdout().flush());
    tokio::task::spawn_blocking(write).await?
}

/// Returns whether to detach. The end of piped input is not passed on, since the command outlasts us.
fn relay_input(command: &Handle, runtime: &tokio::runtime::Handle, is_keyboard: bool) -> bool {
    let mut buffer = [0; 4096];
    loop {
        let bytes = match std::io::stdin().read(&mut buffer) {
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => continue,
            Ok(length @ 1..) => &buffer[..length],
            _ => return is_keyboard,
        };
        let key = DETACH_KEY.iter().filter_map(|key| memmem::find(bytes, key)).min().filter(|_| is_keyboard);
        let _ = runtime.block_on(command.write(&bytes[..key.unwrap_or(bytes.len())], None));
        if key.is_some() {
            return true;
        }
    }
}
