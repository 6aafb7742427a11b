//! The host's end of the stream to a guest.
//!
//! A guest shares its sandbox with hostile code, so nothing that it sends is trusted: whatever breaks
//! the protocol ends the link, and nothing that it sends or withholds makes the host's memory grow
//! without bound.

mod channel;
mod greeting;
mod time_limit;
mod turns;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, Semaphore, mpsc};

use crate::error::{Error, ErrorCode, Result};
use crate::guest::wire::{
    self, CHUNK, CONTROL, MAX_GUEST_FRAME, MAX_HOST_FRAME, MIN_FRAME_COST, Request, ToGuest, ToHost, WINDOW,
};
use crate::sync::lock;
pub(crate) use channel::{Channel, Sender, WriteError};
pub(crate) use greeting::read_greeting;
use time_limit::TimeLimit;
use turns::Turns;

/// Flow control keeps the backlog far below this, unless the guest has stopped reading.
const MAX_BACKLOG: usize = 256 << 20;

/// How long a guest may be silent on a request that has no time limit of its own. Removing a large tree
/// says nothing until it is done.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(600);

/// How long the stream is still read after a write has failed, since a guest that exits may have said why.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub(crate) type Writer = Box<dyn AsyncWrite + Send + Unpin>;

#[derive(Clone)]
pub(crate) struct Link(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    wake_writer: Notify,
    went_down: Notify,
}

#[derive(Default)]
struct State {
    slots: HashMap<u32, Slot>,
    /// What to call when a channel's processes are gone, which can be after the host has closed it.
    on_closed: HashMap<u32, Box<dyn FnOnce() + Send>>,
    last_channel: u32,
    unsent: Vec<u8>,
    /// How often the writer has taken `unsent`.
    batches: u64,
    /// In place of [`SILENCE_TIMEOUT`].
    silence_timeout: Option<Duration>,
    /// Why the link is down.
    ended: Option<String>,
    on_end: Option<OnEnd>,
}

struct Slot {
    events: mpsc::UnboundedSender<ToHost>,
    /// What the host may still send.
    credit: Arc<Semaphore>,
    time_limit: TimeLimit,
    /// The input in a batch, with that batch's number. No guest can have read it while that is unsent.
    queued: (u64, usize),
    /// The input that the guest has taken so far.
    taken: u64,
    /// What the guest has sent and has not been given credit for.
    unacknowledged: u32,
    /// The kinds of message seen so far, of those that may come only once.
    seen: Vec<std::mem::Discriminant<ToHost>>,
}

impl Slot {
    fn queued_in(&self, batch: u64) -> usize {
        if self.queued.0 == batch { self.queued.1 } else { 0 }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.credit.close();
    }
}

/// Ends the link if its task is dropped, so that no call waits for a runtime that is gone.
struct Driver(Link);

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.end("the runtime that launched it has shut down");
    }
}

type OnEnd = Box<dyn FnOnce(&str) + Send>;

impl Link {
    /// Returns the link and its control channel. It lasts until [`Self::end`] or the stream's end.
    pub fn start(reader: Reader, writer: Writer) -> (Self, Channel) {
        let link = Self(Arc::default());
        link.state().unsent = wire::GREETING.to_vec();
        let control = link.register(&mut link.state(), CONTROL);
        let driver = Driver(link.clone());
        tokio::spawn(async move {
            let Driver(driver) = &driver;
            let write = async {
                let result = driver.write_frames(writer).await;
                if result.is_err() {
                    tokio::time::sleep(DRAIN_TIMEOUT).await;
                }
                result
            };
            let result = tokio::select! {
                result = driver.read_frames(reader) => result,
                result = write => result,
            };
            driver.end(&match result {
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    "its guest broke the protocol".into()
                }
                // These carry a message for the user, from a back end or from this module.
                Err(error) if matches!(error.kind(), io::ErrorKind::Other | io::ErrorKind::Unsupported) => {
                    error.to_string()
                }
                _ => "its guest process ended".into(),
            });
        });
        (link, control)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }

    pub fn open(&self, request: Request) -> Result<Channel> {
        self.open_in(&mut self.state(), request)
    }

    /// `on_closed` is called once the request has no processes, or never if the link ends first. It must not block.
    pub fn open_until_closed(
        &self,
        request: Request,
        on_closed: Box<dyn FnOnce() + Send>,
    ) -> Result<Channel> {
        let mut state = self.state();
        let (opened, id) = (self.open_in(&mut state, request), state.last_channel);
        if opened.is_ok() {
            _ = state.on_closed.insert(id, on_closed)
        } else {
            on_closed()
        }
        opened
    }

    fn open_in(&self, state: &mut State, request: Request) -> Result<Channel> {
        let id = match state.last_channel.checked_add(1) {
            Some(id) if state.ended.is_none() => id,
            _ => return Err(not_running(state)),
        };
        let mut frame = Vec::new();
        wire::put_frame(id, &ToGuest::Open { request }, &mut frame);
        if frame.len() > MAX_HOST_FRAME {
            return Err(ErrorCode::TooLarge.because(
                "the command, its variables and its paths are longer than 8 MiB; write long input to a file",
            ));
        }
        state.last_channel = id;
        state.unsent.append(&mut frame);
        self.0.wake_writer.notify_one();
        Ok(self.register(state, id))
    }

    fn register(&self, state: &mut State, id: u32) -> Channel {
        let (events, receiver) = mpsc::unbounded_channel();
        let credit = Arc::new(Semaphore::new(WINDOW as usize));
        let time_limit = TimeLimit::default();
        let slot = Slot {
            events,
            credit: credit.clone(),
            time_limit: time_limit.clone(),
            queued: (0, 0),
            taken: 0,
            unacknowledged: 0,
            seen: Vec::new(),
        };
        state.slots.insert(id, slot);
        Channel::new(Sender { link: self.clone(), id, credit, time_limit }, receiver)
    }

    fn send(&self, id: u32, message: &ToGuest) {
        let mut state = self.state();
        let batch = state.batches;
        let Some(slot) = state.slots.get_mut(&id) else { return };
        match message {
            ToGuest::Credit { bytes } => slot.unacknowledged = slot.unacknowledged.saturating_sub(*bytes),
            ToGuest::Data { bytes } => slot.queued = (batch, slot.queued_in(batch) + bytes.0.len()),
            _ => {}
        }
        wire::put_frame(id, message, &mut state.unsent);
        let stalled = state.unsent.len() > MAX_BACKLOG;
        drop(state);
        self.0.wake_writer.notify_one();
        if stalled {
            self.end("its guest stopped reading");
        }
    }

    /// How long to wait for a channel's next message, and how much of its input has been taken.
    fn progress(&self, id: u32) -> (Duration, u64) {
        let state = self.state();
        (state.silence_timeout.unwrap_or(SILENCE_TIMEOUT), state.slots.get(&id).map_or(0, |slot| slot.taken))
    }

    #[cfg(test)]
    pub fn set_silence_timeout(&self, timeout: Duration) {
        self.state().silence_timeout = Some(timeout);
    }

    fn close(&self, id: u32) {
        self.send(id, &ToGuest::Close);
        self.state().slots.remove(&id);
    }

    /// Fails every channel, now and later. The first reason given is the one that is reported.
    pub fn end(&self, reason: &str) {
        let mut state = self.state();
        state.ended.get_or_insert_with(|| reason.to_owned());
        (state.slots, state.unsent) = Default::default();
        self.0.wake_writer.notify_one();
        self.0.went_down.notify_waiters();
        let on_end = state.on_end.take();
        drop(state);
        on_end.into_iter().for_each(|call| call(reason));
    }

    /// Calls this once, with the reason. A task that awaits [`Self::ended`] may not run before the process exits.
    pub fn on_end(&self, call: impl FnOnce(&str) + Send + 'static) {
        let mut state = self.state();
        let Some(reason) = state.ended.clone() else { return state.on_end = Some(Box::new(call)) };
        drop(state);
        call(&reason);
    }

    pub async fn ended(&self) {
        let went_down = self.0.went_down.notified();
        if self.is_up() {
            went_down.await;
        }
    }

    /// The error for a call on a link that is down.
    pub fn not_running(&self) -> Error {
        not_running(&self.state())
    }

    pub fn is_up(&self) -> bool {
        self.state().ended.is_none()
    }

    async fn read_frames(&self, mut reader: Reader) -> io::Result<()> {
        const IDLE_CAPACITY: usize = 1024;
        read_greeting(&mut reader).await?;
        let (mut received, mut turns) = (Vec::with_capacity(IDLE_CAPACITY), Turns::default());
        while let length @ 1.. = reader.read_buf(&mut received).await? {
            let (mut rest, mut bulk) = (&received[..], received.len() >= IDLE_CAPACITY);
            while let Some((id, message)) =
                wire::take_frame(&mut rest, MAX_GUEST_FRAME).map_err(|_| io::ErrorKind::InvalidData)?
            {
                if let (CONTROL, ToHost::Panicked { location, message }) = (id, &message) {
                    return Err(io::Error::other(format!("its guest {}", describe_panic(location, message))));
                }
                bulk &= message != ToHost::Closed;
                self.deliver(id, message).ok_or(io::ErrorKind::InvalidData)?;
            }
            received.drain(..received.len() - rest.len());
            // A thousand idle sandboxes should not each keep the buffer of their busiest moment.
            if bulk {
                received.reserve(2 * CHUNK)
            } else {
                received.shrink_to(received.len() + IDLE_CAPACITY)
            }
            turns.moved(length).await;
        }
        Ok(())
    }

    /// `None` if the message breaks the protocol.
    fn deliver(&self, id: u32, message: ToHost) -> Option<()> {
        let mut state = self.state();
        let batch = state.batches;
        if message == ToHost::Closed
            && let Some(on_closed) = state.on_closed.remove(&id)
        {
            on_closed();
        }
        // The host may have closed the channel while this was under way.
        let Some(slot) = state.slots.get_mut(&id) else { return Some(()) };
        match &message {
            ToHost::Credit { bytes } => {
                // One more than was sent is the end-of-file character that a terminal was given.
                let room = WINDOW as usize - slot.credit.available_permits().min(WINDOW as usize);
                let granted = room.saturating_sub(slot.queued_in(batch)).min(*bytes as usize);
                slot.credit.add_permits(granted);
                slot.taken += granted as u64;
                return Some(());
            }
            ToHost::Data { bytes, .. } => {
                let length = u32::try_from(bytes.0.len()).ok().filter(|length| *length > 0)?;
                (slot.unacknowledged + length <= WINDOW).then_some(())?;
                slot.unacknowledged += length.max(MIN_FRAME_COST);
            }
            // These may come again, but only one of each waits to be read.
            ToHost::Stopped { .. } | ToHost::Members { .. }
                if slot.seen.contains(&std::mem::discriminant(&message)) =>
            {
                return Some(());
            }
            _ if slot.seen.contains(&std::mem::discriminant(&message)) => return None,
            _ => slot.seen.push(std::mem::discriminant(&message)),
        }
        if slot.time_limit.hear(&message) {
            return Some(());
        }
        if message == ToHost::InputClosed {
            slot.credit.close();
            return Some(());
        }
        let last = message == ToHost::Closed;
        let _ = slot.events.send(message);
        if last {
            state.slots.remove(&id);
        }
        Some(())
    }

    async fn write_frames(&self, mut writer: Writer) -> io::Result<()> {
        let mut turns = Turns::default();
        while self.is_up() {
            let frames = {
                let mut state = self.state();
                state.batches += 1;
                std::mem::take(&mut state.unsent)
            };
            if frames.is_empty() {
                self.0.wake_writer.notified().await;
            } else {
                writer.write_all(&frames).await?;
                writer.flush().await?;
                turns.moved(frames.len()).await;
            }
        }
        Ok(())
    }
}

/// Both texts are the guest's, so they are cut short, quoted and escaped.
fn describe_panic(location: &str, message: &str) -> String {
    let quote = |text: &str, limit: usize| match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    };
    let (location, message) = (quote(location, 200), quote(message, 500));
    format!("panicked at {location}: {message}; this is a bug in Tideyard, so please report it")
}

fn not_running(state: &State) -> Error {
    let reason = state.ended.as_deref().unwrap_or("its guest closed a request early");
    ErrorCode::SandboxNotRunning.because(format!("the sandbox is not running: {reason}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guest::wire::{Blob, FileOperation, Stream};

    /// Plays a guest that answers one request with these messages, and returns how the channel ends.
    async fn ending(messages: Vec<ToHost>) -> String {
        let mut frames = wire::GREETING.to_vec();
        messages.iter().for_each(|message| wire::put_frame(1, message, &mut frames));
        ending_after(&frames).await
    }

    async fn ending_after(frames: &[u8]) -> String {
        let (ours, mut theirs) = tokio::io::duplex(1 << 20);
        let (reader, writer) = tokio::io::split(ours);
        let (link, _control) = Link::start(Box::new(reader), Box::new(writer));
        let operation = FileOperation::Write { path: "x".into() };
        let _channel = link.open(Request::File { operation, user: None, overrides_modes: false }).unwrap();
        theirs.write_all(frames).await.unwrap();
        theirs.shutdown().await.unwrap();
        while link.is_up() {
            tokio::task::yield_now().await;
        }
        link.not_running().to_string()
    }

    #[tokio::test]
    async fn credit_for_input_that_was_never_read_does_not_fill_the_hosts_memory() {
        let (ours, mut theirs) = tokio::io::duplex(1024);
        let (reader, writer) = tokio::io::split(ours);
        let (link, control) = Link::start(Box::new(reader), Box::new(writer));
        theirs.write_all(&wire::GREETING).await.unwrap();
        let mut credit = Vec::new();
        wire::put_frame(CONTROL, &ToHost::Credit { bytes: WINDOW }, &mut credit);
        let (sender, input) = (control.sender(), vec![0; 32 << 20]);
        let lie = async {
            for _ in 0..200 {
                theirs.write_all(&credit).await.unwrap();
                tokio::task::yield_now().await;
            }
        };
        tokio::select! {
            written = sender.write(&input, None) => panic!("{written:?}"),
            () = lie => assert!(link.state().unsent.len() < 2 * WINDOW as usize),
        }
    }

    #[tokio::test]
    async fn a_guest_of_another_version_is_refused_before_its_frames_are_parsed() {
        let ours = format!("this Tideyard uses version {};", wire::VERSION);
        let error = ending_after(b"TYRD\x63\0\0\0\xff\xff\xff\xff").await;
        assert!(error.contains("version 99 of") && error.contains(&ours), "{error}");
        let mut ready = Vec::new();
        wire::put_frame(CONTROL, &ToHost::Ready, &mut ready);
        let error = ending_after(&ready).await;
        assert!(error.contains("without a version") && error.contains("--write-guest"), "{error}");
    }

    #[tokio::test]
    async fn the_report_of_a_panic_is_bounded_and_escaped() {
        let (hostile, mut frames) = ("\u{1b}[2J\n\"é".repeat(3000), wire::GREETING.to_vec());
        wire::put_frame(
            CONTROL,
            &ToHost::Panicked { location: hostile.clone(), message: hostile },
            &mut frames,
        );
        let error = ending_after(&frames).await;
        assert!(error.contains(r#"panicked at "\u{1b}[2J\n\"é"#), "{error}");
        assert!(error.len() < 2000 && !error.contains(char::is_control), "{error}");
    }

    #[tokio::test]
    async fn a_guest_that_breaks_the_rules_loses_its_link() {
        let data = |length| ToHost::Data { stream: Stream::Stdout, bytes: Blob(vec![0; length]) };
        let started = ToHost::Started { pid: 2, cwd: "/".into() };
        let full_window = vec![data(CHUNK); WINDOW as usize / CHUNK];
        assert!(ending(full_window.clone()).await.contains("process ended"));
        let crumbs = vec![data(1); (WINDOW / MIN_FRAME_COST) as usize + 1];
        for lie in
            [[full_window, vec![data(1)]].concat(), crumbs, vec![data(0)], vec![started.clone(), started]]
        {
            assert!(ending(lie).await.contains("broke the protocol"));
        }
    }
}
