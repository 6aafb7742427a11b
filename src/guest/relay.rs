//! Keeps the guest's stream intact across the host's reconnections.
//!
//! `--serve` lives as long as the sandbox, with the guest proper as its child. For each connection the
//! host runs `--attach` through its provider's exec API, which joins its stdin and stdout to that.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use super::server;
use super::sys::{self, POLLIN, POLLOUT, PollFd};
use super::wire::session::{ABANDONED_SECONDS, Session, TOKEN_BYTES};
use super::wire::{self, CHUNK, CONTROL, READY_LINE};

const ABANDONED: Duration = Duration::from_secs(ABANDONED_SECONDS);
/// Connections that have not shown the token yet.
const MAX_UNAUTHENTICATED: usize = 8;

/// A descriptor that is written without blocking.
struct Endpoint {
    file: File,
    unwritten: Vec<u8>,
}

impl Endpoint {
    fn new(fd: impl Into<OwnedFd>) -> io::Result<Self> {
        let file = File::from(fd.into());
        sys::set_nonblocking(&file).map(|()| Self { file, unwritten: Vec::new() })
    }

    fn interest(&self, may_read: bool) -> PollFd {
        let events = if may_read { POLLIN } else { 0 } | if self.unwritten.is_empty() { 0 } else { POLLOUT };
        // `poll` would report a hang-up again and again.
        PollFd { fd: if events == 0 { -1 } else { self.file.as_raw_fd() }, events, revents: 0 }
    }

    /// `None` once it has ended.
    fn read<'a>(&mut self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        match self.file.read(buffer) {
            Ok(length @ 1..) => Some(&buffer[..length]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Some(&[]),
            _ => None,
        }
    }

    fn flush(&mut self) -> Option<()> {
        while !self.unwritten.is_empty() {
            match self.file.write(&self.unwritten) {
                Ok(length) => drop(self.unwritten.drain(..length)),
                Err(error) => return (error.kind() == io::ErrorKind::WouldBlock).then_some(()),
            }
        }
        Some(())
    }
}

struct Relay {
    listener: UnixListener,
    guest: Endpoint,
    host: Option<Endpoint>,
    /// Each with as much of a token as it has sent.
    unauthenticated: Vec<(Endpoint, Vec<u8>)>,
    token: Option<Vec<u8>>,
    session: Session,
    last_heard: Instant,
    /// For PID 1, which the kernel would not end for a TERM.
    signals: Option<File>,
}

pub fn serve(name: &str) -> io::Result<()> {
    sys::hide(super::NAME)?;
    let bound = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?);
    let listener = match bound {
        // The host did not hear that its first try had worked.
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => return io::stdout().write_all(READY_LINE),
        other => other?,
    };
    listener.set_nonblocking(true)?;
    io::stdout().write_all(READY_LINE)?;
    drop(sys::standard_link()?);
    let (ours, theirs) = UnixStream::pair()?;
    let theirs = Endpoint::new(theirs)?.file;
    sys::fork(vec![theirs.as_raw_fd()], move || {
        drop(theirs.try_clone().and_then(|copy| server::serve([copy, theirs], None)))
    })?;

    let mut session = Session::default();
    let mut variables = Vec::new();
    wire::put_frame(CONTROL, &std::env::vars_os().collect::<Vec<_>>(), &mut variables);
    session.push(&variables);
    let mut relay = Relay {
        listener,
        guest: Endpoint::new(ours)?,
        host: None,
        unauthenticated: Vec::new(),
        token: None,
        session,
        last_heard: Instant::now(),
        signals: (std::process::id() == 1).then(sys::child_events).transpose()?,
    };
    let mut buffer = vec![0; CHUNK];
    while relay.last_heard.elapsed() < ABANDONED && relay.turn(&mut buffer).is_some() {}
    // The guest kills what is left when its stream ends. So does the end of PID 1.
    if relay.signals.is_none() {
        drop(relay);
        sys::reap(true);
    }
    Ok(())
}

impl Relay {
    /// `None` once the guest has ended, or its container is being stopped.
    fn turn(&mut self, buffer: &mut [u8]) -> Option<()> {
        let mut interests = vec![
            PollFd { fd: self.listener.as_raw_fd(), events: POLLIN, revents: 0 },
            self.guest.interest(self.session.has_room()),
        ];
        interests.extend(
            self.host.iter().chain(self.unauthenticated.iter().map(|(it, _)| it)).map(|it| it.interest(true)),
        );
        interests.extend(self.signals.iter().map(|it| PollFd {
            fd: it.as_raw_fd(),
            events: POLLIN,
            revents: 0,
        }));
        sys::poll(&mut interests, 10_000).ok()?;

        if let Some(signals) = &mut self.signals {
            if sys::take_stop_signal(signals) {
                return None;
            }
            while sys::reap(false).is_some() {}
        }
        self.admit(buffer);
        if self.session.has_room() {
            self.session.push(self.guest.read(buffer)?);
        }
        if self.exchange(buffer).is_none() {
            self.host = None;
        }
        self.guest.flush()
    }

    fn admit(&mut self, buffer: &mut [u8]) {
        if let Ok(connection) = self.listener.accept().and_then(|(stream, _)| Endpoint::new(stream)) {
            self.unauthenticated.truncate(MAX_UNAUTHENTICATED - 1);
            self.unauthenticated.insert(0, (connection, Vec::new()));
        }
        for (mut connection, mut shown) in std::mem::take(&mut self.unauthenticated) {
            let Some(more) = connection.read(&mut buffer[..TOKEN_BYTES - shown.len()]) else { continue };
            shown.extend_from_slice(more);
            if shown.len() < TOKEN_BYTES {
                self.unauthenticated.push((connection, shown));
            } else if *self.token.get_or_insert_with(|| shown.clone()) == shown {
                self.host = Some(connection);
                self.session.new_connection();
            }
        }
    }

    /// `None` if there is no connection, or it has ended.
    fn exchange(&mut self, buffer: &mut [u8]) -> Option<()> {
        let host = self.host.as_mut()?;
        let bytes = host.read(buffer)?;
        if !bytes.is_empty() {
            self.last_heard = Instant::now();
        }
        if self.session.receive(bytes, &mut self.guest.unwritten).ok()? {
            self.session.beat();
        }
        loop {
            host.flush()?;
            if !host.unwritten.is_empty() {
                return Some(());
            }
            host.unwritten = self.session.next_record();
            if host.unwritten.is_empty() {
                return Some(());
            }
        }
    }
}

pub fn attach(name: &str) -> io::Result<()> {
    sys::hide(super::NAME)?;
    let (address, started) = (SocketAddr::from_abstract_name(name)?, Instant::now());
    let relay = loop {
        match UnixStream::connect_addr(&address) {
            Ok(stream) => break stream,
            Err(_) if started.elapsed() < Duration::from_secs(2) => {
                std::thread::sleep(Duration::from_millis(2))
            }
            Err(_) => return Err(io::Error::other(wire::GUEST_GONE)),
        }
    };
    // containerd closes a program's stdin as soon as its stderr ends.
    let _stderr = io::stderr().as_fd().try_clone_to_owned();
    let [input, output] = sys::standard_link()?;
    let mut ends = [Endpoint::new(input)?, Endpoint::new(output)?, Endpoint::new(relay)?];
    // The session's records are versioned too, so every connection starts with the greeting.
    ends[1].unwritten = wire::GREETING.to_vec();
    let (mut buffer, mut last_heard) = (vec![0; CHUNK], Instant::now());
    let mut turn = |[input, output, relay]: &mut [Endpoint; 3]| {
        let (takes_input, takes_output) = (relay.unwritten.is_empty(), output.unwritten.is_empty());
        sys::poll(
            &mut [input.interest(takes_input), output.interest(false), relay.interest(takes_output)],
            10_000,
        )
        .ok()?;
        if takes_input && let bytes @ [_, ..] = input.read(&mut buffer)? {
            relay.unwritten.extend_from_slice(bytes);
            last_heard = Instant::now();
        }
        if takes_output {
            output.unwritten.extend_from_slice(relay.read(&mut buffer)?);
        }
        relay.flush().and(output.flush()).filter(|()| last_heard.elapsed() < ABANDONED)
    };
    while turn(&mut ends).is_some() {}
    Ok(())
}
