//! Pseudo-terminals.

use std::ffi::{c_int, c_ulong};
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;

use super::super::is_supervised;
use super::super::wire::{Terminal, TerminalSize};
use super::{O_CLOEXEC, O_NOCTTY, c, check};

const O_RDWR: i32 = 2;
const TCGETS: c_ulong = 0x5401;

/// The kernel's `termios`, which is not the C library's.
#[repr(C)]
#[derive(Default)]
struct Termios {
    input: u32,
    output: u32,
    control: u32,
    local: u32,
    characters: [u8; 20],
}

/// Opens a new pseudo-terminal: our side, then the command's.
pub fn open_terminal(terminal: Terminal) -> io::Result<(File, OwnedFd)> {
    const TCSETS: c_ulong = 0x5402;
    const TIOCGPTN: c_ulong = 0x8004_5430;
    const TIOCGPTPEER: c_ulong = 0x5441;
    const TIOCSPTLCK: c_ulong = 0x4004_5431;
    const IUTF8: u32 = 0o40000;
    const OPOST: u32 = 1;
    let open =
        |path: &str| OpenOptions::new().read(true).write(true).custom_flags(O_RDWR | O_NOCTTY).open(path);
    let master = open("/dev/ptmx")?;
    let (fd, mut number, mut settings) = (master.as_raw_fd(), 0 as c_int, Termios::default());
    // SAFETY: each request gets a pointer to the type that the kernel defines for it.
    unsafe {
        check(c::ioctl(fd, TIOCSPTLCK, &raw const number))?;
        check(c::ioctl(fd, TIOCGPTN, &raw mut number))?;
        check(c::ioctl(fd, TCGETS, &raw mut settings))?;
        settings.input |= IUTF8;
        settings.output &= if terminal.raw_output { !OPOST } else { !0 };
        check(c::ioctl(fd, TCSETS, &raw const settings))?;
    }
    resize_terminal(&master, terminal.size);
    if !is_supervised() {
        return Ok((master, open(&format!("/dev/pts/{number}"))?.into()));
    }
    // SAFETY: the argument is a number, and the descriptor that comes back is new.
    Ok((master, unsafe {
        OwnedFd::from_raw_fd(check(c::ioctl(fd, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC))?)
    }))
}

/// Whether the program has turned off line editing or echo, as pagers and password prompts do.
pub fn reads_keys(master: &File) -> bool {
    const ICANON_AND_ECHO: u32 = 0o12;
    let mut settings = Termios::default();
    // SAFETY: the request gets a pointer to the type that the kernel defines for it.
    let result = unsafe { c::ioctl(master.as_raw_fd(), TCGETS, &raw mut settings) };
    result == 0 && settings.local & ICANON_AND_ECHO != ICANON_AND_ECHO
}

/// Readable each time that the kernel wakes those who wait to write to a file, even one that stays writable.
pub struct Wakeups {
    epoll: OwnedFd,
    _file: OwnedFd,
}

impl Wakeups {
    pub fn of(file: OwnedFd) -> io::Result<Self> {
        const EPOLL_CTL_ADD: c_int = 1;
        const EPOLLOUT_AND_EPOLLET: u32 = 4 | 1 << 31;
        // SAFETY: the descriptor is new.
        let epoll = unsafe { OwnedFd::from_raw_fd(check(c::epoll_create1(O_CLOEXEC))?) };
        // SAFETY: an `epoll_event` starts with its flags, and is no larger than this.
        check(unsafe {
            c::epoll_ctl(epoll.as_raw_fd(), EPOLL_CTL_ADD, file.as_raw_fd(), &[EPOLLOUT_AND_EPOLLET, 0, 0, 0])
        })?;
        Ok(Self { epoll, _file: file })
    }

    pub fn clear(&self) {
        // SAFETY: there is room for the one event.
        unsafe { c::epoll_wait(self.epoll.as_raw_fd(), &mut [0; 4], 1, 0) };
    }
}

impl AsRawFd for Wakeups {
    fn as_raw_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }
}

pub fn resize_terminal(master: &File, size: TerminalSize) {
    const TIOCSWINSZ: c_ulong = 0x5414;
    let size = [size.rows, size.columns, 0, 0];
    // SAFETY: a `winsize` is four 16-bit numbers.
    unsafe { c::ioctl(master.as_raw_fd(), TIOCSWINSZ, &raw const size) };
}

/// Makes the terminal on `fd` control the session that this process leads.
pub fn control_terminal(fd: RawFd) -> io::Result<()> {
    const TIOCSCTTY: c_ulong = 0x540e;
    // SAFETY: the argument is a number.
    check(unsafe { c::ioctl(fd, TIOCSCTTY, 0) }).map(drop)
}

/// Puts the process group that this process leads in the foreground. SIGTTOU must be blocked.
pub fn take_foreground(fd: RawFd) -> io::Result<()> {
    const TIOCSPGRP: c_ulong = 0x5410;
    let group = std::process::id() as c_int;
    // SAFETY: the request gets a pointer to the type that the kernel defines for it.
    check(unsafe { c::ioctl(fd, TIOCSPGRP, &raw const group) }).map(drop)
}
