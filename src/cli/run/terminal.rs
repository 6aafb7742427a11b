//! The user's terminal. The command never gets it: it gets one of its own, and we relay.

use std::cell::{Cell, RefCell};
use std::os::fd::BorrowedFd;

use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, LocalModes, OptionalActions, OutputModes, Termios};

/// Rows and columns.
pub(super) fn size() -> (u16, u16) {
    let size = [stdout(), stderr(), stdin()].into_iter().find_map(|fd| termios::tcgetwinsize(fd).ok());
    let size = size.filter(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or((24, 80), |size| (size.ws_row, size.ws_col))
}

/// Whether the last switch in this output, if there is one, is to the alternate screen.
pub(super) fn last_screen_switch(output: &[u8]) -> Option<bool> {
    let [on, off] = [b"\x1b[?1049h", b"\x1b[?1049l"].map(|switch| memchr::memmem::rfind(output, switch));
    (on != off).then_some(on > off)
}

/// A background job that read the terminal, or changed its mode, would be stopped.
pub(super) fn in_foreground(terminal: BorrowedFd<'_>) -> bool {
    termios::tcgetpgrp(terminal).map_or(true, |group| group == rustix::process::getpgrp())
}

/// Whether the terminal hands over whole lines, and whether it shows them as they are typed.
pub(super) fn edits_and_echoes(terminal: BorrowedFd<'_>) -> (bool, bool) {
    let modes = termios::tcgetattr(terminal).map_or(LocalModes::empty(), |settings| settings.local_modes);
    (modes.contains(LocalModes::ICANON), modes.contains(LocalModes::ECHO))
}

/// While it is in force, every key goes to the command's terminal as it is, Ctrl-C included.
pub(super) struct RawMode {
    terminal: BorrowedFd<'static>,
    wanted: Cell<bool>,
    /// The command's terminal was opened without translating newlines, so ours must go on doing that.
    translates: bool,
    former: RefCell<Option<Termios>>,
}

impl RawMode {
    pub fn new(terminal: BorrowedFd<'static>, wanted: bool) -> Self {
        let mode = Self { terminal, wanted: wanted.into(), translates: !wanted, former: RefCell::default() };
        mode.enter();
        mode
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted.get()
    }

    /// We are in the background, and `fg` sends no signal to a job that is running.
    pub fn awaits_foreground(&self) -> bool {
        self.is_wanted() && self.former.borrow().is_none()
    }

    pub fn want(&self) {
        self.wanted.set(true);
        self.enter();
    }

    pub fn enter(&self) {
        if self.is_wanted()
            && in_foreground(self.terminal)
            && let Ok(mut settings) = termios::tcgetattr(self.terminal)
        {
            self.former.borrow_mut().get_or_insert_with(|| settings.clone());
            settings.make_raw();
            settings.output_modes.set(OutputModes::OPOST, self.translates);
            // If the terminal has gone, so has the need.
            let _ = termios::tcsetattr(self.terminal, OptionalActions::Now, &settings);
        }
    }

    pub fn leave(&self) {
        if let Some(former) = self.former.take() {
            let _ = termios::tcsetattr(self.terminal, OptionalActions::Now, &former);
        }
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        self.leave();
    }
}
