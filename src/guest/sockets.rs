//! Connections on the sandbox's loopback, which the guest carries to and from the host's gateway.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};

use super::sys;

pub fn listen(port: u16) -> io::Result<TcpListener> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    listener.set_nonblocking(true)?;
    sys::deepen_backlog(&listener)?;
    Ok(listener)
}

/// Connects to a server in the sandbox. Some listen on ::1 alone, as Node's do for `localhost`.
///
/// On the loopback a refusal is known at once. A server whose queue is full would make a blocking call
/// wait, so then the connection is returned while it is still being made.
pub fn connect(port: u16) -> io::Result<TcpStream> {
    let attempt = |address| {
        let stream = sys::start_connecting((address, port).into())?;
        stream.take_error()?.map_or(Ok(stream), Err)
    };
    attempt(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST))
        .or_else(|error| attempt(Ipv6Addr::LOCALHOST.into()).or(Err(error)))
}
