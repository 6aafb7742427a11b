//! Moves a task's input, output and reports, within its channel's window and without blocking.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Instant;

use super::super::side_terminal::SideTerminal;
use super::super::sockets::{Listener, Socket};
use super::super::sys::{self, POLLIN, POLLOUT};
use super::super::tree;
use super::super::wire::{self, Blob, CHUNK, MAX_GUEST_FRAME, MIN_FRAME_COST, Outcome, ToHost, WINDOW};
use super::{Phase, Task};

/// How much output may come between a command's end and the report of it. A pipe holds no more, so
/// anything beyond this is from a background process, which must not delay the report for ever.
const DRAIN_LIMIT: usize = 1 << 20;

fn would_block(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

impl Task {
    fn may_send(&self) -> bool {
        self.unacknowledged < WINDOW && !matches!(self.phase, Phase::Starting)
    }

    /// The descriptors whose readiness would let [`Self::pump`] do something.
    pub fn interests(&self) -> impl Iterator<Item = (RawFd, i16)> {
        let input = self.input.iter().filter(|_| !self.unwritten.is_empty());
        let outputs = self.outputs.iter().map(|(_, file)| file).filter(|_| self.may_send());
        let readable = self.reports.iter().chain(outputs).map(File::as_raw_fd);
        let readable = readable.chain(self.listener.iter().map(Listener::descriptor));
        let side_terminal = self.side_terminal.iter().filter(|_| self.may_send());
        let readable = readable.chain(side_terminal.map(SideTerminal::descriptor));
        input.map(|file| (file.as_raw_fd(), POLLOUT)).chain(readable.map(|fd| (fd, POLLIN)))
    }

    /// Moves whatever can move without blocking. Returns false once the channel has closed.
    pub fn pump(&mut self, buffer: &mut [u8], send: &mut impl FnMut(&ToHost)) -> bool {
        let open = if self.is_connection() {
            self.pump_connection(buffer, send)
        } else {
            self.pump_helper(buffer, send)
        };
        if !open {
            send(&ToHost::Closed);
        }
        open
    }

    fn pump_connection(&mut self, buffer: &mut [u8], send: &mut impl FnMut(&ToHost)) -> bool {
        if let Some(listener) = &self.listener {
            let Ok((socket, client_port)) = listener.accept() else { return true };
            let Ok(accepted) = Self::for_socket(socket) else { return true };
            *self = accepted;
            send(&ToHost::Connected { client_port });
        }
        self.write_input(send);
        self.read_outputs(buffer, send);
        if self.outputs.is_empty() && matches!(self.phase, Phase::Running) {
            self.phase = Phase::Reported;
            send(&ToHost::Finished { outcome: Outcome::Done { size: 0 } });
        }
        self.input.is_some() || !self.outputs.is_empty()
    }

    fn pump_helper(&mut self, buffer: &mut [u8], send: &mut impl FnMut(&ToHost)) -> bool {
        if self.kill_at.is_some_and(|deadline| deadline <= Instant::now()) {
            self.kill();
        }
        self.read_reports(buffer, send);
        if self.report_by.take_if(|deadline| *deadline <= Instant::now()).is_some() && self.leader.is_some() {
            self.kill();
        }
        self.write_input(send);
        let gone = self.helper.is_none() && !self.orphaned;
        if gone && matches!(self.phase, Phase::Starting | Phase::Running) {
            self.phase = Phase::Draining(Outcome::Signaled { signal: sys::SIGKILL as u8 }, 0);
        }
        let (moved, emptied) = if self.may_send() { self.read_outputs(buffer, send) } else { (0, false) };
        if (moved > 0 || self.input_ended)
            && !self.input_is_terminal
            && self.input.is_none()
            && let Some(master) = self.terminal.as_ref().filter(|master| sys::reads_keys(master))
        {
            (self.input, self.input_is_terminal, self.input_ended) = (master.try_clone().ok(), true, false);
            send(&ToHost::WantsKeys);
        }
        self.stopped = self.stopped.map(|drained| drained + moved);
        if self.stopped.take_if(|drained| emptied || *drained > DRAIN_LIMIT).is_some()
            && self.leader.and_then(tree::find).is_some_and(|it| it.is_stopped)
        {
            send(&ToHost::Stopped { resumes: self.resumes });
        }
        if gone && emptied {
            // Whoever else still holds a pipe was handed it by this tree, and is not waited for.
            self.outputs.clear();
        }
        if self.outputs.is_empty() {
            self.tell_once(ToHost::OutputEnded, send);
        }
        if self.unjudged().is_some() {
            return true;
        }
        if let Phase::Draining(outcome, drained) = &mut self.phase {
            *drained += moved;
            if emptied || *drained > DRAIN_LIMIT {
                send(&ToHost::Finished { outcome: outcome.clone() });
                self.phase = Phase::Reported;
            }
        }
        !(gone && self.outputs.is_empty())
    }

    pub(super) fn read_reports(&mut self, buffer: &mut [u8], send: &mut impl FnMut(&ToHost)) {
        while let Some(reports) = &mut self.reports {
            match reports.read(buffer) {
                Ok(length @ 1..) => self.unparsed_reports.extend_from_slice(&buffer[..length]),
                Err(error) if would_block(&error) => break,
                _ => self.reports = None,
            }
        }
        let mut rest = &self.unparsed_reports[..];
        while let Ok(Some((_, report))) = wire::take_frame(&mut rest, MAX_GUEST_FRAME) {
            match report {
                ToHost::Finished { outcome } => {
                    (self.leader, self.phase) = (None, Phase::Draining(outcome, 0))
                }
                ToHost::Started { pid, .. } => {
                    (self.leader, self.phase) = (Some(pid as i32), Phase::Running);
                    self.told = Some(Vec::new());
                    send(&report);
                }
                ToHost::Stopped { .. } => self.stopped = Some(0),
                ToHost::Panicked { .. } => send(&report),
                _ => {}
            }
        }
        self.unparsed_reports = rest.to_vec();
    }

    fn write_input(&mut self, send: &mut impl FnMut(&ToHost)) {
        while let Some(input) = &mut self.input
            && !self.unwritten.is_empty()
        {
            match input.write(self.unwritten.as_slices().0) {
                Ok(length) => {
                    self.unwritten.drain(..length);
                    send(&ToHost::Credit { bytes: length as u32 });
                }
                Err(error) if would_block(&error) => return,
                Err(_) => {
                    (self.input, self.unwritten) = (None, VecDeque::new());
                    send(&ToHost::InputClosed);
                }
            }
        }
        if self.input_ended && self.input.take().is_some() {
            self.socket.iter().for_each(Socket::finish);
        }
    }

    /// Returns how many bytes were sent, and whether every output was seen empty.
    fn read_outputs(&mut self, buffer: &mut [u8], send: &mut impl FnMut(&ToHost)) -> (usize, bool) {
        let (mut moved, mut emptied) = (0, true);
        let mut watch_terminal = |send: &mut dyn FnMut(&ToHost)| {
            if self.side_terminal.take_if(|terminal| terminal.reads_keys()).is_some() {
                send(&ToHost::WantsKeys);
            }
        };
        watch_terminal(send);
        self.outputs.retain_mut(|(stream, file)| {
            while self.unacknowledged < WINDOW {
                let room = CHUNK.min((WINDOW - self.unacknowledged) as usize);
                match file.read(&mut buffer[..room]) {
                    Ok(length @ 1..) => {
                        self.unacknowledged += MIN_FRAME_COST.max(length as u32);
                        watch_terminal(send);
                        moved += length;
                        send(&ToHost::Data { stream: *stream, bytes: Blob(buffer[..length].to_vec()) });
                    }
                    Err(error) if would_block(&error) => return true,
                    // A terminal reports its end as an error.
                    _ => return false,
                }
            }
            emptied = false;
            true
        });
        // Take turns, so that a flood on one stream cannot use up all the credit.
        self.outputs.reverse();
        (moved, emptied)
    }
}
