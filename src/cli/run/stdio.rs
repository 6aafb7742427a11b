//! Connects our stdin, stdout and stderr to the command's.
//!
//! Only pipes are handed over, which costs nothing per byte. Anything else would give the sandbox more
//! than a stream: a file can be truncated or chmod-ed through its descriptor, a socket connected anew
//! in the host's network, and a terminal read after we have left. Those are relayed.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{FileType, Mode, OFlags, SeekFrom};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdin, stdout};

use super::echo::Echo;
use super::terminal::{self, RawMode};
use crate::error::{Error, Result};
use crate::guest::wire::{Attach, CHUNK};
use crate::host::reserve::DiskMeter;
use crate::sandbox::{Command, Exit, Handle, Stream};
use crate::server::control::reset_modes;
use crate::session::hints::TAIL_BYTES;
use crate::sync::lock;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Null,
    Pipe,
    Terminal,
    File,
    Other,
}

/// What a descriptor is open on, and that thing's identity.
fn inspect(fd: BorrowedFd<'_>) -> io::Result<(Kind, (u64, u64))> {
    const PIPE_FS: rustix::fs::FsWord = 0x5049_5045;
    let status = rustix::fs::fstat(fd)?;
    let kind = match FileType::from_raw_mode(status.st_mode) {
        FileType::CharacterDevice if status.st_rdev == rustix::fs::makedev(1, 3) => Kind::Null,
        FileType::CharacterDevice if rustix::termios::isatty(fd) => Kind::Terminal,
        FileType::Fifo if rustix::fs::fstatfs(fd)?.f_type == PIPE_FS => Kind::Pipe,
        FileType::RegularFile => Kind::File,
        _ => Kind::Other,
    };
    Ok((kind, (status.st_dev, status.st_ino)))
}

pub(super) struct Wiring {
    attached: [Attach; 3],
    lent: [Option<OwnedFd>; 3],
    /// Our terminal, opened for writing, if the command has one as stdin and not as stdout.
    screen: Option<Arc<OwnedFd>>,
    feeder: Option<FileFeeder>,
    /// Whether our stdout and stderr are files.
    to_files: [bool; 2],
}

impl Wiring {
    pub fn inspect(may_lend: bool) -> io::Result<Self> {
        let ((input, _), (output, output_id), (errors, errors_id)) =
            (inspect(stdin())?, inspect(stdout())?, inspect(stderr())?);
        let mut wiring = Self {
            attached: [Attach::Channel; 3],
            lent: Default::default(),
            screen: None,
            feeder: None,
            to_files: [output == Kind::File, errors == Kind::File],
        };
        match input {
            Kind::Null => wiring.attached[0] = Attach::Null,
            Kind::Terminal => {
                wiring.attached[0] = Attach::Terminal;
                wiring.screen = (output != Kind::Terminal).then(open_screen).transpose()?.map(Arc::new);
            }
            Kind::Pipe if may_lend => wiring.lend(0, stdin())?,
            Kind::File if may_lend => {
                let feeder = FileFeeder::start()?;
                wiring.lend(0, feeder.reader.as_fd())?;
                wiring.feeder = Some(feeder);
            }
            _ => {}
        }
        match output {
            Kind::Null => wiring.attached[1] = Attach::Null,
            Kind::Terminal => wiring.attached[1] = Attach::Terminal,
            // A prompt for a password must pass through us, so that echo is off before it shows.
            Kind::Pipe if may_lend && wiring.screen.is_none() => wiring.lend(1, stdout())?,
            _ => {}
        }
        // Sharing one descriptor keeps the two in order. Otherwise stderr is relayed, even to a pipe,
        // so that we can explain the errors that the sandbox caused.
        wiring.attached[2] = match errors {
            _ if errors_id == output_id => Attach::Stdout,
            Kind::Null => Attach::Null,
            _ => Attach::Channel,
        };
        Ok(wiring)
    }

    fn lend(&mut self, number: usize, fd: BorrowedFd<'_>) -> io::Result<()> {
        (self.attached[number], self.lent[number]) = (Attach::Lent, Some(fd.try_clone_to_owned()?));
        Ok(())
    }

    pub fn take_lent(&mut self) -> [Option<OwnedFd>; 3] {
        std::mem::take(&mut self.lent)
    }

    pub fn has_terminal(&self) -> bool {
        self.attached.contains(&Attach::Terminal)
    }

    pub fn attach(&self, command: Command) -> Command {
        command.attach(self.attached, terminal::size)
    }

    pub fn connect(self, command: &Handle) -> (Relay, RawMode) {
        // In a pipeline, the terminal's mode is for whatever shows the output to set, until the command asks.
        let raw_mode = match self.screen {
            Some(_) => RawMode::new(stdin(), false),
            None => RawMode::new(stdout(), self.attached[0] == Attach::Terminal),
        };
        let side = self.screen.map(|screen| SideTerminal { screen, echo: Arc::default() });
        if matches!(self.attached[0], Attach::Channel | Attach::Terminal) {
            let (command, runtime) = (command.clone(), tokio::runtime::Handle::current());
            let (is_terminal, echo) =
                (self.attached[0] == Attach::Terminal, side.as_ref().map(|it| it.echo.clone()));
            thread::spawn(move || relay_input(stdin(), &command, &runtime, is_terminal, echo.as_deref()));
        }
        let errors = match self.attached {
            [.., Attach::Channel] => Some(Stream::Stderr),
            [_, Attach::Channel | Attach::Terminal, Attach::Stdout] => Some(Stream::Stdout),
            _ => None,
        };
        let relay = Relay {
            command: command.clone(),
            errors,
            tail: Vec::new(),
            failure: None,
            uses_alternate_screen: (self.attached[1] == Attach::Terminal).then_some(false),
            feeder: self.feeder,
            side,
            to_files: self.to_files,
            meter: DiskMeter::default(),
        };
        (relay, raw_mode)
    }
}

fn open_screen() -> io::Result<OwnedFd> {
    match rustix::fs::fcntl_getfl(stdin())? & OFlags::RWMODE {
        OFlags::RDWR => stdin().try_clone_to_owned(),
        _ => {
            let flags = OFlags::WRONLY | OFlags::NOCTTY | OFlags::CLOEXEC;
            let open = |path| rustix::fs::open(path, flags, Mode::empty());
            // After `su`, the device itself is another user's.
            Ok(open("/proc/self/fd/0").or_else(|_| open("/dev/tty"))?)
        }
    }
}

/// Whoever shares the descriptor may have made it non-blocking.
fn wait_for(fd: BorrowedFd<'_>, events: PollFlags) {
    let _ = rustix::event::poll(&mut [PollFd::new(&fd, events)], None);
}

/// `echo` is given if our terminal may be editing lines for the command's.
fn relay_input(
    input: BorrowedFd<'_>,
    command: &Handle,
    runtime: &tokio::runtime::Handle,
    is_terminal: bool,
    echo: Option<&Mutex<Echo>>,
) {
    let mut buffer = vec![0; CHUNK];
    loop {
        wait_for(input, PollFlags::IN);
        if is_terminal && !terminal::in_foreground(input) {
            thread::sleep(Duration::from_millis(100));
            continue;
        }
        let read = rustix::io::read(input, &mut buffer);
        // A terminal that has hung up does neither.
        let (edits, echoes) = echo.map_or((false, false), |_| terminal::edits_and_echoes(input));
        let bytes = match read {
            Err(Errno::INTR | Errno::AGAIN) => continue,
            Ok(length) if length > 0 || edits => &buffer[..length],
            _ => break,
        };
        echo.filter(|_| echoes).inspect(|echo| lock(echo).expect(bytes));
        if runtime.block_on(command.write(bytes, None)).is_err() {
            break;
        }
        // Only Ctrl-D hands over a line without its end, and the command's terminal must get it too.
        if edits && !bytes.ends_with(b"\n") {
            command.end_input();
        }
    }
    command.end_input();
}

/// The command has a terminal as stdin, and its stdout is redirected.
struct SideTerminal {
    screen: Arc<OwnedFd>,
    echo: Arc<Mutex<Echo>>,
}

pub(super) struct Relay {
    command: Handle,
    /// The stream on which we get to see the command's errors.
    errors: Option<Stream>,
    tail: Vec<u8>,
    failure: Option<Errno>,
    /// `None` if our stdout is no terminal.
    uses_alternate_screen: Option<bool>,
    side: Option<SideTerminal>,
    feeder: Option<FileFeeder>,
    to_files: [bool; 2],
    meter: DiskMeter,
}

impl Relay {
    /// Hands every key to the command, unseen, for a pager or a prompt.
    pub fn pass_keys(&self, raw_mode: &RawMode) {
        if self.side.is_some() {
            return raw_mode.want();
        }
        let Ok(keyboard) = std::fs::File::open("/dev/tty") else { return };
        raw_mode.want();
        let (command, runtime) = (self.command.clone(), tokio::runtime::Handle::current());
        thread::spawn(move || relay_input(keyboard.as_fd(), &command, &runtime, true, None));
    }

    /// The file that a stream leads to, if `length` more bytes would go into the host's reserve of its disk.
    pub fn overfull_file(&self, stream: Stream, length: usize) -> Option<PathBuf> {
        let (fd, is_file) = match stream {
            Stream::Stdout => (stdout(), self.to_files[0]),
            Stream::Stderr => (stderr(), self.to_files[1]),
            Stream::Terminal => return None,
        };
        let name = || std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd())).unwrap_or_default();
        (is_file && !self.meter.admits(fd, length)).then(name)
    }

    pub async fn write(&mut self, stream: Stream, bytes: Vec<u8>) {
        if self.errors == Some(stream) {
            self.tail.extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
            self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        }
        if let Some(is_used) = &mut self.uses_alternate_screen {
            *is_used = terminal::last_screen_switch(&bytes).unwrap_or(*is_used);
        }
        let (screen, bytes) = match self.side.as_ref().filter(|_| stream == Stream::Terminal) {
            Some(side) => (Some(side.screen.clone()), lock(&side.echo).remove_from(bytes)),
            None => (None, bytes),
        };
        let standard = if stream == Stream::Stdout { stdout() } else { stderr() };
        let write = move || write_all(screen.as_ref().map_or(standard, AsFd::as_fd), &bytes);
        // On another thread, so that signals and the time limit still work while the reader is slow.
        if let Ok(Err(errno)) = tokio::task::spawn_blocking(write).await {
            self.command.close_output(stream);
            self.failure =
                self.failure.or(Some(errno).filter(|errno| ![Errno::PIPE, Errno::CONNRESET].contains(errno)));
        }
    }

    /// A full-screen program that was killed leaves its screen and its mouse reports on.
    pub fn restore_screen(&self, exit: Exit) {
        if exit != Exit::Code(0) && self.uses_alternate_screen == Some(true) {
            let _ = write_all(stdout(), reset_modes(true).as_bytes());
        }
    }

    /// Returns the end of the command's error output, if that came through us.
    pub fn finish(self) -> Result<Option<Vec<u8>>> {
        self.feeder
            .into_iter()
            .try_for_each(FileFeeder::finish)
            .map_err(|error| Error::io("read stdin", error))?;
        match self.failure {
            Some(errno) => Err(Error::io("write the command's output", errno)),
            None => Ok(self.errors.map(|_| self.tail)),
        }
    }
}

fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(length) => bytes = &bytes[length..],
            Err(Errno::INTR | Errno::AGAIN) => wait_for(fd, PollFlags::OUT),
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

/// Feeds a file on stdin through a pipe, and afterwards gives back what the command did not read, so
/// that `while read line; do tideyard run ...; done < file` sees every line.
struct FileFeeder {
    reader: PipeReader,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<io::Result<()>>,
}

impl FileFeeder {
    fn start() -> io::Result<Self> {
        let ((reader, writer), stop) = (io::pipe()?, Arc::<AtomicBool>::default());
        let stopped = stop.clone();
        Ok(Self { reader, stop, thread: thread::spawn(move || Self::feed(writer, &stopped)) })
    }

    fn feed(mut writer: PipeWriter, stop: &AtomicBool) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK];
        while !stop.load(Ordering::Relaxed) {
            match rustix::io::retry_on_intr(|| rustix::io::read(stdin(), &mut buffer)) {
                // nohup leaves a stdin that is open for writing only.
                Ok(0) | Err(Errno::BADF) => break,
                length => writer.write_all(&buffer[..length?])?,
            }
        }
        Ok(())
    }

    /// Call this once the sandbox has ended.
    fn finish(mut self) -> io::Result<()> {
        self.stop.store(true, Ordering::Relaxed);
        rustix::io::ioctl_fionbio(&self.reader, false)?;
        let unread = io::copy(&mut self.reader, &mut io::sink())?;
        let _ = rustix::fs::seek(stdin(), SeekFrom::Current(-(unread as i64)));
        self.thread.join().unwrap_or(Ok(()))
    }
}
