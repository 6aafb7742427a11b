//! The stream to the host, sockets, and waiting for descriptors.

use std::ffi::{c_int, c_ulong};
use std::fs::{File, OpenOptions};
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use super::super::wire::LINK_FD;
use super::{O_CLOEXEC, O_NONBLOCK, c, check};

pub const POLLIN: i16 = 1;
pub const POLLOUT: i16 = 4;
pub const POLLRDHUP: i16 = 0x2000;

#[repr(C)]
pub struct PollFd {
    pub fd: RawFd,
    pub events: i16,
    pub revents: i16,
}

/// Takes over the stream from the host, and the one to it. Call it once.
pub fn link() -> io::Result<[File; 2]> {
    // SAFETY: the back end starts the guest with this descriptor open, and nothing else here uses it.
    let link = unsafe { File::from_raw_fd(LINK_FD) };
    set_nonblocking(&link)?;
    // The copies are closed on exec, so no command inherits them.
    Ok([link.try_clone()?, link.try_clone()?])
}

/// The same, where they are stdin and stdout. Forks keep those two, so the stream is moved to others.
pub fn standard_link() -> io::Result<[File; 2]> {
    let link = [io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?];
    let null = null()?;
    (0..3).try_for_each(|fd| replace_standard(fd, &null))?;
    link.iter().try_for_each(set_nonblocking)?;
    Ok(link.map(File::from))
}

pub fn null() -> io::Result<File> {
    OpenOptions::new().read(true).write(true).open("/dev/null")
}

pub fn set_nonblocking(fd: &impl AsRawFd) -> io::Result<()> {
    const F_SETFL: c_int = 4;
    // SAFETY: the argument is a number.
    check(unsafe { c::fcntl(fd.as_raw_fd(), F_SETFL, O_NONBLOCK) }).map(drop)
}

/// Points one of the standard descriptors at what `file` is open on.
pub fn replace_standard(fd: RawFd, file: &File) -> io::Result<()> {
    // SAFETY: no Rust value owns descriptors 0 to 2, and they stay open.
    check(unsafe { c::dup2(file.as_raw_fd(), fd.clamp(0, 2)) }).map(drop)
}

pub fn poll(fds: &mut [PollFd], timeout_ms: i32) -> io::Result<()> {
    // SAFETY: the pointer and the count describe one slice.
    match check(unsafe { c::poll(fds.as_mut_ptr(), fds.len() as c_ulong, timeout_ms) }) {
        Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
        _ => Ok(()),
    }
}

/// Lets as many connections wait as the kernel allows.
pub fn deepen_backlog(listener: &TcpListener) -> io::Result<()> {
    check(c::listen(listener.as_raw_fd(), c_int::MAX)).map(drop)
}

pub fn may_make_socket(family: u8) -> bool {
    const SOCK_DGRAM: c_int = 2;
    // SAFETY: the descriptor is new.
    check(c::socket(family.into(), SOCK_DGRAM, 0)).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).is_ok()
}

/// Connects without waiting for the other side.
pub fn start_connecting(to: SocketAddr) -> io::Result<TcpStream> {
    const SOCK_STREAM: c_int = 1;
    const EINPROGRESS: i32 = 115;
    let (family, rest) = match to {
        SocketAddr::V4(to) => (2u16, [&to.ip().octets()[..], &[0; 8]].concat()),
        SocketAddr::V6(to) => (10, [&[0; 4], &to.ip().octets()[..], &[0; 4]].concat()),
    };
    let address = [&family.to_ne_bytes()[..], &to.port().to_be_bytes(), &rest].concat();
    let fd = check(c::socket(family.into(), SOCK_STREAM | O_NONBLOCK | O_CLOEXEC, 0))?;
    // SAFETY: the descriptor is new, and the address is as long as we say.
    let (stream, result) = unsafe {
        (TcpStream::from_raw_fd(fd), check(c::connect(fd, address.as_ptr(), address.len() as u32)))
    };
    match result {
        Err(error) if error.raw_os_error() != Some(EINPROGRESS) => Err(error),
        _ => Ok(stream),
    }
}
