//! Connections within the sandbox, which the guest carries to and from the host's gateway.

use std::fs::{self, Permissions};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use super::sys;

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

pub enum Socket {
    Tcp(TcpStream),
    Unix(UnixStream),
}

impl Listener {
    pub fn try_clone(&self) -> io::Result<Self> {
        match self {
            Self::Tcp(listener) => listener.try_clone().map(Self::Tcp),
            Self::Unix(listener) => listener.try_clone().map(Self::Unix),
        }
    }

    pub fn descriptor(&self) -> RawFd {
        match self {
            Self::Tcp(listener) => listener.as_raw_fd(),
            Self::Unix(listener) => listener.as_raw_fd(),
        }
    }

    /// With the client's port, or 0 if it has none.
    pub fn accept(&self) -> io::Result<(Socket, u16)> {
        match self {
            Self::Tcp(listener) => {
                listener.accept().and_then(|(it, client)| Ok((Socket::tcp(it)?, client.port())))
            }
            Self::Unix(listener) => listener.accept().map(|(stream, _)| (Socket::Unix(stream), 0)),
        }
    }
}

impl Socket {
    fn tcp(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true).map(|()| Self::Tcp(stream))
    }

    pub fn duplicate(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Tcp(stream) => stream.try_clone().map(Into::into),
            Self::Unix(stream) => stream.try_clone().map(Into::into),
        }
    }

    /// Says that no more will be written.
    pub fn finish(&self) {
        let _ = match self {
            Self::Tcp(stream) => stream.shutdown(Shutdown::Write),
            Self::Unix(stream) => stream.shutdown(Shutdown::Write),
        };
    }
}

pub fn listen(port: u16) -> io::Result<Listener> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    listener.set_nonblocking(true)?;
    sys::deepen_backlog(&listener)?;
    Ok(Listener::Tcp(listener))
}

/// For our own user alone, since a provider's machine has others.
pub fn listen_at(path: &Path) -> io::Result<Listener> {
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    listener.set_nonblocking(true)?;
    Ok(Listener::Unix(listener))
}

/// Connects to a server in the sandbox. Some listen on ::1 alone, as Node's do for `localhost`.
///
/// On the loopback a refusal is known at once. A server whose queue is full would make a blocking call
/// wait, so then the connection is returned while it is still being made.
pub fn connect(port: u16) -> io::Result<Socket> {
    let attempt = |address| {
        let stream = sys::start_connecting((address, port).into())?;
        stream.take_error()?.map_or(Ok(stream), Err)
    };
    attempt(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST))
        .or_else(|error| attempt(Ipv6Addr::LOCALHOST.into()).or(Err(error)))
        .and_then(Socket::tcp)
}
