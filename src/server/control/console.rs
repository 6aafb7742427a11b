//! A detached command's terminal: its recent output, and whoever is attached.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;

use memchr::memmem;
use tokio::sync::{Notify, mpsc};

use crate::sandbox::{Event, Exit, Handle, Stream};
use crate::sync::lock;

const RECENT_BYTES: usize = 256 << 10;
const LAST_LINES: usize = 20;
const MAX_LINE_BYTES: usize = 2048;

/// The DEC private modes that programs set once, and that outlast them: cursor keys, the cursor (25), the mouse,
/// focus reports, the alternate screen and bracketed paste.
const MODES: [u16; 9] = [1, 25, 1000, 1002, 1003, 1004, 1006, 1049, 2004];
/// A terminal answers these as if they were typed, so they must not be replayed.
const QUERIES: [&[u8]; 12] = [
    b"\x1b[c",
    b"\x1b[0c",
    b"\x1b[>c",
    b"\x1b[>0c",
    b"\x1b[>q",
    b"\x1b[>0q",
    b"\x1b[6n",
    b"\x1b[?u",
    b"\x1b]10;?\x07",
    b"\x1b]10;?\x1b\\",
    b"\x1b]11;?\x07",
    b"\x1b]11;?\x1b\\",
];

/// Gives the user's terminal back as a shell expects it, after a program that goes on elsewhere. Leaving the
/// alternate screen moves the cursor even if that screen was not in use.
pub(crate) fn reset_modes(uses_alternate_screen: bool) -> String {
    let modes = MODES.iter().filter(|mode| **mode != 1049 || uses_alternate_screen);
    let modes = String::from_iter(modes.map(|mode| set_mode(*mode, *mode == 25)));
    // Then colours, and the two ways to report keys: kitty's and xterm's.
    modes + "\x1b[0m\x1b[<99u\x1b[>4;0m"
}

fn set_mode(mode: u16, is_on: bool) -> String {
    format!("\x1b[?{mode}{}", if is_on { 'h' } else { 'l' })
}

pub(crate) struct Console {
    pub(super) command: Handle,
    screen: Mutex<Screen>,
    viewer_changed: Notify,
}

#[derive(Default)]
struct Screen {
    recent: VecDeque<u8>,
    /// As the output that was dropped has left them.
    modes: BTreeMap<u16, bool>,
    viewer: Option<mpsc::Sender<Event>>,
}

impl Screen {
    fn remember(&mut self, bytes: &[u8]) {
        self.recent.extend(bytes);
        if self.recent.len() <= RECENT_BYTES {
            return;
        }
        // A good part at a time, and where there is one up to a line's end, which is in no escape sequence.
        let least = self.recent.len() - RECENT_BYTES * 3 / 4;
        let line_end = self.recent.range(least..).take(RECENT_BYTES / 4).position(|byte| *byte == b'\n');
        let dropped = Vec::from_iter(self.recent.drain(..least + line_end.map_or(0, |at| at + 1)));
        for mode in MODES {
            let [on, off] =
                [true, false].map(|is_on| memmem::rfind(&dropped, set_mode(mode, is_on).as_bytes()));
            if on != off {
                self.modes.insert(mode, on > off);
            }
        }
    }

    fn replay(&mut self) -> Vec<u8> {
        let mut replay =
            Vec::from_iter(self.modes.iter().flat_map(|(mode, is_on)| set_mode(*mode, *is_on).into_bytes()));
        let mut rest = &*self.recent.make_contiguous();
        while let Some((first, after)) = rest.split_first() {
            rest = QUERIES.iter().find_map(|query| rest.strip_prefix(*query)).unwrap_or_else(|| {
                replay.push(*first);
                after
            });
        }
        replay
    }
}

impl Console {
    pub fn new(command: Handle) -> Self {
        Self { command, screen: Mutex::default(), viewer_changed: Notify::new() }
    }

    /// Takes the place of any earlier viewer.
    pub(super) fn attach(&self) -> mpsc::Receiver<Event> {
        let ((viewer, events), mut screen) = (mpsc::channel(4), lock(&self.screen));
        let _ = viewer.try_send(Event::Output(Stream::Stdout, screen.replay()));
        screen.viewer = Some(viewer);
        self.viewer_changed.notify_waiters();
        events
    }

    /// A slow viewer holds the command up, as a terminal would. Without one, nothing does.
    pub async fn show(&self, bytes: Vec<u8>) {
        self.room().await;
        lock(&self.screen).remember(&bytes);
        self.offer(Event::Output(Stream::Stdout, bytes));
    }

    /// For the present viewer alone, if there is one and it keeps up.
    pub(super) fn alert(&self, text: &str) {
        self.offer(Event::Output(Stream::Stdout, text.into()));
    }

    pub(super) async fn finish(&self, code: u8) {
        self.room().await;
        self.offer(Event::Exited(Exit::Code(code)));
        lock(&self.screen).viewer = None;
    }

    pub(super) fn last_lines(&self) -> Vec<String> {
        let mut screen = lock(&self.screen);
        let lines = screen.recent.make_contiguous().rsplit(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end);
        // Cutting a line could leave a part of a secret, which would not be recognised.
        let text = |line: &[u8]| match line.len() {
            ..=MAX_LINE_BYTES => String::from_utf8_lossy(line).into_owned(),
            length => format!("[a line of {length} bytes]"),
        };
        let mut last = Vec::from_iter(lines.filter(|line| !line.is_empty()).take(LAST_LINES).map(text));
        last.reverse();
        last
    }

    async fn room(&self) {
        loop {
            let (changed, viewer) = (self.viewer_changed.notified(), self.viewer());
            let Some(viewer) = viewer else { return };
            tokio::select! { _ = viewer.reserve() => return, () = changed => {} }
        }
    }

    fn viewer(&self) -> Option<mpsc::Sender<Event>> {
        lock(&self.screen).viewer.clone()
    }

    fn offer(&self, event: Event) {
        if let Some(viewer) = self.viewer() {
            let _ = viewer.try_send(event);
        }
    }
}
