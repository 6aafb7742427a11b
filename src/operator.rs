//! The operator's stderr: whole lines, and on a terminal a spinner below them.

use std::fmt::Display;
use std::io::{Write, stderr};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{OutputModes, tcgetattr};

use crate::error::printable;
use crate::sync::lock;

const SPINNER_TICK: Duration = Duration::from_millis(100);
/// How long a server waits for room on stderr, before it takes the reader for gone.
const READER_TIMEOUT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

static IS_SERVER: OnceLock<bool> = OnceLock::new();
/// With the owner of its line.
static SPINNER: Mutex<Option<(usize, ProgressBar)>> = Mutex::new(None);

/// The command line calls this. Without it, [`tell`], [`warn`] and [`show_progress`] keep quiet, as a library must.
pub(crate) fn enable(is_server: bool) {
    let _ = IS_SERVER.set(is_server);
}

pub(crate) fn tell(message: impl Display) {
    if IS_SERVER.get().is_some() {
        say(message);
    }
}

pub(crate) fn warn(message: impl Display) {
    tell(format_args!("warning: {message}"));
}

/// One line under our name. Unlike `eprintln`, it does not panic if stderr is closed.
pub(crate) fn say(message: impl Display) {
    write_line(&format!("tideyard: {}", printable(&message.to_string())));
}

/// Client programs often leave a server's stderr unread. So a server drops lines once that is full, and says
/// how many when there is room again.
pub(crate) fn write_line(line: &str) {
    static DROPPED: Mutex<u64> = Mutex::new(0);
    let mut dropped = lock(&DROPPED);
    let timeout = if *dropped == 0 { READER_TIMEOUT } else { Timespec::default() };
    let wait_for_room = || poll(&mut [PollFd::new(&stderr(), PollFlags::OUT)], Some(&timeout));
    if IS_SERVER.get() == Some(&true) && rustix::io::retry_on_intr(wait_for_room) == Ok(0) {
        *dropped += 1;
        return;
    }
    let is_raw = tcgetattr(stderr()).is_ok_and(|it| !it.output_modes.contains(OutputModes::OPOST));
    let end = if is_raw { "\r\n" } else { "\n" };
    let text = match std::mem::take(&mut *dropped) {
        0 => format!("{line}{end}"),
        count => format!("tideyard: warning: stderr was full, so {count} lines were dropped{end}{line}{end}"),
    };
    let write = || _ = stderr().write_all(text.as_bytes());
    match &*lock(&SPINNER) {
        Some((_, spinner)) => spinner.suspend(write),
        None => write(),
    }
}

/// Replaces the spinner's line, or prints a plain one where stderr cannot be redrawn.
pub(crate) fn show_progress(owner: usize, line: &str) {
    if IS_SERVER.get().is_none() {
        return;
    }
    let mut shown = lock(&SPINNER);
    let spinner = shown.take().map_or_else(ProgressBar::new_spinner, |(_, spinner)| spinner);
    if spinner.is_hidden() {
        drop(shown);
        return say(line);
    }
    if let Ok(style) = ProgressStyle::with_template("tideyard: {spinner} {wide_msg}") {
        spinner.set_style(style.tick_chars(r"-\|/ "));
    }
    spinner.set_message(line.to_owned());
    spinner.enable_steady_tick(SPINNER_TICK);
    *shown = Some((owner, spinner));
}

/// Takes the spinner off the screen, unless an `owner` is given and the line is another's by now.
pub(crate) fn clear_progress(owner: Option<usize>) {
    if let Some((_, spinner)) = lock(&SPINNER).take_if(|(shown, _)| owner.is_none_or(|it| it == *shown)) {
        spinner.finish_and_clear();
    }
}
