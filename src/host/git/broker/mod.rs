//! Makes a sandbox's writes in git directories, which are mounted read-only there.
//!
//! The mount is what refuses; the broker only grants exceptions. It judges each request by the file's name,
//! and for the few files that git obeys by their contents too. It follows no link and makes none, and it takes
//! git's real locks, so the host's git can work beside it. Requests come from the guest, and are hostile.
//!
//! `objects` stays writable, for speed. A private git directory that is copied back would be simpler, but loses data
//! when either side runs `git gc`.

mod draft;
mod names;
mod review;
mod writer;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use rustix::event::{PollFd, PollFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use super::reach::Reach;
use super::report::Reporter;
use super::watch::Watch;
use crate::guest::wire::notify::{BrokerRequest, MAX_BROKER_FRAME, WRITING_INTERVAL_MS};
use crate::guest::wire::take_frame;
use crate::policy::paths::Untrusted;
use crate::sync::lock;
use names::Class;
pub(crate) use names::is_for_worktrees;
pub(super) use names::is_state;
use writer::Writer;

#[derive(Clone, Debug, Default)]
pub(crate) struct Rules {
    pub repositories: Vec<Brokered>,
    /// What stays read-only in them, although its name would do: the user's config includes or runs it.
    pub closed: BTreeSet<PathBuf>,
    pub reach: Reach,
    pub untrusted: Untrusted,
    /// Where the sandbox sees the workspace, and where that is on the host.
    pub workspace: (PathBuf, PathBuf),
    pub index_filter: Option<super::IndexFilter>,
}

impl Rules {
    fn on_host(&self, inside: &Path) -> PathBuf {
        let (seen, real) = &self.workspace;
        inside.strip_prefix(seen).map_or(inside.into(), |rest| real.iter().chain(rest).collect())
    }

    /// The git directory that holds a path of the host's, the name in it, and what may be written there.
    fn classify<'a>(&self, path: &'a Path) -> Option<(&Brokered, &'a Path, Class)> {
        let repositories = self.repositories.iter().filter(|it| path.starts_with(&it.directory));
        let repository = repositories.max_by_key(|it| &it.directory)?;
        let name = path.strip_prefix(&repository.directory).ok()?;
        let own = repository.worktree.as_ref().and_then(|it| path.strip_prefix(it).ok());
        let is_closed = self.closed.iter().any(|it| path.starts_with(it))
            || (repository.worktree.is_some() && name.parent().is_some() && !names::is_shared(name))
            || own.is_some_and(|name| name.as_os_str().eq_ignore_ascii_case("gitdir"));
        Some((
            repository,
            name,
            if is_closed { Class::Closed } else { names::classify(&repository.directory, name) },
        ))
    }

    /// Whether the broker would make any write at this path, or below it if it is a git directory.
    pub fn may_admit(&self, path: &Path) -> bool {
        self.classify(path).is_some_and(|(_, name, class)| {
            name.as_os_str().is_empty() || !matches!(class, Class::Unknown | Class::Closed)
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Brokered {
    pub directory: PathBuf,
    /// The entry of the linked worktree that is the workspace. The main work tree's own files are then closed.
    pub worktree: Option<PathBuf>,
}

/// Opens a directory of the host's such that files opened through it belong to whom they do in the sandbox.
pub(crate) type Opener = Box<dyn Fn(&Path) -> io::Result<OwnedFd> + Send + Sync>;

/// The host's end of the guest's socket.
pub(crate) enum Endpoint {
    Connected(UnixStream),
    /// The guest connects before it runs anything, and nobody can after that.
    #[cfg_attr(not(feature = "containers"), allow(dead_code))]
    Listening(UnixListener),
}

/// When the sandbox last began a call that may write a file, wherever that file is.
#[derive(Default)]
pub(crate) struct Writes {
    socket: OnceLock<UnixStream>,
    last_heard: Mutex<Option<SystemTime>>,
}

impl Writes {
    /// No call has begun later than this.
    pub(super) fn latest(&self) -> Option<SystemTime> {
        // In this order, since the broker notes the time before it reads.
        let is_unheard = self.socket.get().is_some_and(|socket| is_readable(socket, Some(Duration::ZERO)));
        let heard = if is_unheard { Some(SystemTime::now()) } else { *lock(&self.last_heard) };
        Some(heard? + Duration::from_millis(WRITING_INTERVAL_MS))
    }
}

/// Serves one sandbox on a thread of its own, until it is stopped or dropped.
pub(crate) struct Broker {
    writes: Arc<Writes>,
    /// Shutting it down ends the wait for a guest that never came.
    listener: Option<UnixListener>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Broker {
    /// `watch` is started when the sandbox first writes, and that write waits for it.
    pub fn start(
        (endpoint, opener): (Endpoint, Opener),
        rules: Rules,
        writes: Arc<Writes>,
        watch: Watch,
        report: Reporter,
    ) -> io::Result<Self> {
        let listener = match endpoint {
            Endpoint::Connected(socket) => writes.socket.set(socket).ok().and(None),
            Endpoint::Listening(listener) => Some(listener),
        };
        let (shared, accepting) =
            (writes.clone(), listener.as_ref().map(UnixListener::try_clone).transpose()?);
        let work = move || {
            if let Some(listener) = accepting {
                let _ = listener.accept().map(|(socket, _)| shared.socket.set(socket));
                let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
            }
            if let Some(socket) = shared.socket.get() {
                let _ = serve(socket, &shared, &watch, Writer::new(rules, opener, report));
                let _ = socket.shutdown(Shutdown::Both);
            }
        };
        let thread = std::thread::Builder::new().name("git-broker".into()).spawn(work)?;
        Ok(Self { writes, listener, thread: Some(thread).into() })
    }

    /// Returns once the drafts are settled, and the locks given back.
    pub fn stop(&self) {
        self.listener.iter().for_each(|it| _ = rustix::net::shutdown(it, rustix::net::Shutdown::Both));
        self.writes.socket.get().iter().for_each(|it| _ = it.shutdown(Shutdown::Both));
        let _ = lock(&self.thread).take().map(JoinHandle::join);
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.stop();
    }
}

fn serve(mut socket: &UnixStream, writes: &Writes, watch: &Watch, mut writer: Writer) -> io::Result<()> {
    let (mut received, mut is_watched) = (Vec::new(), false);
    loop {
        if !is_readable(socket, writer.settle()) {
            continue;
        }
        let (mut piece, heard_before) = ([0; 4096], lock(&writes.last_heard).replace(SystemTime::now()));
        match socket.read(&mut piece)? {
            0 => break *lock(&writes.last_heard) = heard_before,
            length => received.extend(&piece[..length]),
        }
        let mut rest = &received[..];
        while let Some((_, request)) =
            take_frame(&mut rest, MAX_BROKER_FRAME).map_err(|_| io::ErrorKind::InvalidData)?
        {
            match request {
                BrokerRequest::Writing if std::mem::replace(&mut is_watched, true) => {}
                BrokerRequest::Writing => answer(socket, watch.start().map(|()| None))?,
                BrokerRequest::Repository { path } => {
                    watch.look_at(&writer.rules.on_host(&path));
                    answer(socket, Ok(None))?;
                }
                request => {
                    // The request may be about a draft that its sender has just closed.
                    writer.settle();
                    answer(socket, writer.perform(request))?;
                }
            }
        }
        received.drain(..received.len() - rest.len());
    }
    Ok(())
}

fn is_readable(socket: &UnixStream, timeout: Option<Duration>) -> bool {
    let timeout = timeout.and_then(|it| it.try_into().ok());
    let poll = || rustix::event::poll(&mut [PollFd::new(socket, PollFlags::IN)], timeout.as_ref());
    rustix::io::retry_on_intr(poll) != Ok(0)
}

fn answer(socket: &UnixStream, outcome: io::Result<Option<File>>) -> io::Result<()> {
    let errno = outcome.as_ref().err().map_or(0, |error| error.raw_os_error().unwrap_or(libc::EIO));
    let file = outcome.ok().flatten();
    let descriptors = Vec::from_iter(file.as_ref().map(File::as_fd));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
    }
    let body = errno.to_ne_bytes();
    let send = || rustix::net::sendmsg(socket, &[IoSlice::new(&body)], &mut control, SendFlags::NOSIGNAL);
    Ok(rustix::io::retry_on_intr(send).map(drop)?)
}
