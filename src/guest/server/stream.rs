//! The guest's end of the stream to the host.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::super::sys::{self, POLLIN, POLLOUT, PollFd};
use super::super::wire::{self, CONTROL, GREETING, MAX_HOST_FRAME, ToGuest, ToHost};
use super::super::{is_supervised, panic};

/// How long a guest that has panicked waits for the host to take the report.
const PANIC_TIMEOUT: Duration = Duration::from_secs(2);

pub struct HostStream {
    input: File,
    received: Vec<u8>,
    has_checked_version: bool,
    /// Shared with the panic hook, which may run on any thread.
    output: Arc<Mutex<Output>>,
}

struct Output {
    file: File,
    /// It ends where a frame does, so another can always be appended.
    unwritten: Vec<u8>,
}

impl HostStream {
    /// Sends the greeting. From here on, a panic is reported to the host.
    pub fn open([input, file]: [File; 2]) -> io::Result<Self> {
        // A supervisor has sent the greeting already.
        let unwritten = if is_supervised() { Vec::new() } else { GREETING.to_vec() };
        let output = Arc::new(Mutex::new(Output { file, unwritten }));
        let for_hook = output.clone();
        panic::report_with(move |report| lock(&for_hook).send_last(report));
        lock(&output).write()?;
        Ok(Self { input, received: Vec::new(), has_checked_version: false, output })
    }

    /// What to poll for on the input and on the output.
    pub fn interests(&self) -> [(RawFd, i16); 2] {
        let output = lock(&self.output);
        // `poll` passes over a negative descriptor.
        let output = if output.unwritten.is_empty() { -1 } else { output.file.as_raw_fd() };
        [(self.input.as_raw_fd(), POLLIN), (output, POLLOUT)]
    }

    /// The frames that are complete after one more read, or `None` once the host is gone.
    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<Option<Vec<(u32, ToGuest)>>> {
        match self.input.read(buffer) {
            Ok(0) => return Ok(None),
            Ok(length) => self.received.extend_from_slice(&buffer[..length]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        let (mut rest, mut frames) = (&self.received[..], Vec::new());
        if !self.has_checked_version {
            match rest.split_off(..GREETING.len()) {
                None => return Ok(Some(frames)),
                Some(greeting) if greeting == GREETING => self.has_checked_version = true,
                // The host has our greeting, and explains the difference to the user.
                Some(_) => return Err(io::ErrorKind::Unsupported.into()),
            }
        }
        while let Some(frame) =
            wire::take_frame(&mut rest, MAX_HOST_FRAME).map_err(|_| io::ErrorKind::InvalidData)?
        {
            frames.push(frame);
        }
        self.received.drain(..self.received.len() - rest.len());
        Ok(Some(frames))
    }

    /// Takes `frames`, and writes as much as can be written without blocking.
    pub fn flush(&self, frames: &mut Vec<u8>) -> io::Result<()> {
        let mut output = lock(&self.output);
        if output.unwritten.is_empty() {
            std::mem::swap(&mut output.unwritten, frames);
        }
        output.unwritten.append(frames);
        output.write()
    }
}

impl Output {
    fn write(&mut self) -> io::Result<()> {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        match self.file.write(&self.unwritten) {
            Ok(length) => _ = self.unwritten.drain(..length),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Blocks until `message` is written, since the process exits next.
    fn send_last(&mut self, message: &ToHost) {
        wire::put_frame(CONTROL, message, &mut self.unwritten);
        let deadline = Instant::now() + PANIC_TIMEOUT;
        while self.write().is_ok() && !self.unwritten.is_empty() && Instant::now() < deadline {
            let _ = sys::poll(&mut [PollFd { fd: self.file.as_raw_fd(), events: POLLOUT, revents: 0 }], 100);
        }
    }
}

fn lock(output: &Mutex<Output>) -> MutexGuard<'_, Output> {
    output.lock().unwrap_or_else(PoisonError::into_inner)
}
