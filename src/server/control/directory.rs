//! Where the sockets are.
//!
//! That is in the store, and not in `XDG_RUNTIME_DIR`: the store is hidden from every sandbox already, MCP clients
//! start their servers without that variable, and logind removes that directory at logout, under a detached sandbox.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::io::Errno;
use rustix::process::Pid;
use tokio::net::{UnixListener, UnixStream};

use crate::audit::journal::Entry;
use crate::error::{Error, Result};
use crate::host::store::{Store, make_private};
use crate::host::{children, random_hex};

/// With a pid and an id, it must fit in a socket's address.
const MAX_NAME_BYTES: usize = 40;
/// A socket also refuses connections between its `bind` and its `listen`.
const TIME_TO_LISTEN: Duration = Duration::from_secs(5);
/// The logs of detached sandboxes that have ended.
const ENDED: &str = "ended";
const LOG_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

pub(crate) fn parse_name(text: &str) -> Result<String, String> {
    let is_valid = text.len() <= MAX_NAME_BYTES
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    is_valid.then(|| text.into()).ok_or_else(|| {
        format!(
            "a name is up to {MAX_NAME_BYTES} letters, digits, `_`, `.` and `-`, with a letter or digit first"
        )
    })
}

/// One process's socket. Its file is `PID.RANDOM` for a server, and else `PID.ID` or `PID.ID.NAME`, which tells of
/// the one sandbox even while its process is suspended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Socket {
    file: String,
    pub pid: Pid,
    pub sandbox: Option<String>,
    pub name: Option<String>,
}

impl Socket {
    pub fn ours(sandbox: Option<&str>, name: Option<&str>) -> Result<Self> {
        let pid = rustix::process::getpid();
        let label = sandbox.map_or_else(|| random_hex(8), |id| Ok(label(id, name)))?;
        let (sandbox, name) = (sandbox.map(String::from), name.map(String::from));
        Ok(Self { file: format!("{pid}.{label}"), pid, sandbox, name })
    }

    fn parse(file: &str) -> Option<Self> {
        let mut parts = file.splitn(3, '.');
        let pid = Pid::from_raw(parts.next()?.parse().ok().filter(|pid| *pid > 0)?)?;
        let sandbox = Some(parts.next()?).filter(|it| it.starts_with("sb")).map(String::from);
        Some(Self { file: file.into(), pid, sandbox, name: parts.next().map(String::from) })
    }

    fn has_no_process(&self) -> bool {
        rustix::process::test_kill_process(self.pid) == Err(Errno::SRCH)
    }
}

fn label(id: &str, name: Option<&str>) -> String {
    name.map_or_else(|| id.into(), |name| format!("{id}.{name}"))
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.symlink_metadata().and_then(|it| it.modified()).ok()
}

fn is_older(path: &Path, age: Duration) -> bool {
    modified(path).and_then(|time| time.elapsed().ok()).is_some_and(|elapsed| elapsed > age)
}

pub(super) struct Directory {
    pub path: PathBuf,
    handle: File,
}

impl Directory {
    /// Machines that share a home cannot reach each other's sockets, and must not take them for stale.
    fn locate() -> Result<PathBuf> {
        let machine = rustix::system::uname().nodename().to_string_lossy().replace(['/', '.'], "_");
        Ok(Store::locate()?.cache.join("control").join(machine))
    }

    fn unusable(path: &Path, error: io::Error) -> Error {
        Error::io(format!("use {}", path.display()), error)
            .advise("point HOME or XDG_CACHE_HOME at a directory of your own that can hold sockets")
    }

    pub fn make() -> Result<Self> {
        let path = Self::locate()?;
        let handle = File::open(&path).or_else(|_| make_private(&path).and_then(|()| File::open(&path)));
        Ok(Self { handle: handle.map_err(|error| Self::unusable(&path, error))?, path })
    }

    /// `None` if no sandbox has run yet.
    pub fn find() -> Result<Option<Self>> {
        let path = Self::locate()?;
        match File::open(&path) {
            Ok(handle) => Ok(Some(Self { path, handle })),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Self::unusable(&path, error)),
        }
    }

    /// An address holds 107 bytes, which the real path may well pass.
    fn address(&self, socket: &Socket) -> String {
        format!("/proc/self/fd/{}/{}", self.handle.as_raw_fd(), socket.file)
    }

    pub fn sockets(&self) -> Vec<Socket> {
        children(&self.path).filter_map(|path| Socket::parse(path.file_name()?.to_str()?)).collect()
    }

    pub fn bind(&self, socket: &Socket) -> Result<UnixListener> {
        UnixListener::bind(self.address(socket)).map_err(|error| Self::unusable(&self.path, error))
    }

    pub fn remove(&self, socket: &Socket) {
        let _ = rustix::fs::unlinkat(&self.handle, &socket.file, rustix::fs::AtFlags::empty());
    }

    pub fn made_at(&self, socket: &Socket) -> Option<SystemTime> {
        modified(&self.path.join(&socket.file))
    }

    /// `None` if its process has ended, and then the socket is removed. A full backlog is `WouldBlock`.
    pub async fn connect(&self, socket: &Socket) -> io::Result<Option<UnixStream>> {
        match UnixStream::connect(self.address(socket)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                if socket.has_no_process() || is_older(&self.path.join(&socket.file), TIME_TO_LISTEN) {
                    self.remove(socket);
                }
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// Removes what killed processes have left, and old logs.
    pub async fn sweep(&self) {
        for socket in self.sockets().into_iter().filter(Socket::has_no_process) {
            // A live process in another PID namespace looks the same, but takes the connection.
            let _ = self.connect(&socket).await;
        }
        let old_logs = children(&self.path.join(ENDED)).filter(|log| is_older(log, LOG_RETENTION));
        old_logs.for_each(|log| _ = fs::remove_file(log));
    }

    pub fn save_log(&self, id: &str, name: Option<&str>, entries: &[Entry]) -> io::Result<()> {
        make_private(&self.path.join(ENDED))?;
        fs::write(self.path.join(ENDED).join(label(id, name)), serde_json::to_vec(entries)?)
    }

    /// The newest with this name, or with an id that starts so.
    pub fn saved_log(&self, wanted: &str) -> Option<Vec<Entry>> {
        let matches = |log: &PathBuf| {
            let file = log.file_name().unwrap_or_default().to_string_lossy();
            file.starts_with(wanted) || file.split_once('.').is_some_and(|(_, name)| name == wanted)
        };
        let newest = children(&self.path.join(ENDED)).filter(matches).max_by_key(|log| modified(log))?;
        serde_json::from_slice(&fs::read(newest).ok()?).ok()
    }
}
