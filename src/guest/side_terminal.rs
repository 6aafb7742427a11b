//! A terminal that is a command's stdin, while its output goes elsewhere.
//!
//! The user's own terminal goes on editing and echoing lines, since a pager may share it, until the command
//! turns either off on this one. The host must hear of that before it shows the prompt for a password.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use super::sys::{self, Wakeups};

pub struct SideTerminal {
    master: File,
    /// A change of settings wakes whoever waits on the command's side, and nobody on ours.
    changes: Wakeups,
}

impl SideTerminal {
    pub fn new(master: &File, device: OwnedFd) -> io::Result<Self> {
        Ok(Self { master: master.try_clone()?, changes: Wakeups::of(device)? })
    }

    /// Readable when the settings may have changed.
    pub fn descriptor(&self) -> RawFd {
        self.changes.as_raw_fd()
    }

    pub fn reads_keys(&self) -> bool {
        self.changes.clear();
        sys::reads_keys(&self.master)
    }
}
