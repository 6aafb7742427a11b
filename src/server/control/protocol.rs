//! What is said on a control socket: one JSON value a line, a request and then its replies.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use crate::audit::journal::Entry;
use crate::error::{Error, ErrorCode, Result};

/// A process that was started before an upgrade may have another.
pub(super) const VERSION: u32 = 1;
/// Until the other side has proved that it is in no sandbox.
const MAX_STRANGERS_LINE: u64 = 1024;
const MAX_LINE: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    List,
    /// The ids that start with this.
    Find(String),
    Act {
        sandbox: String,
        action: Action,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Action {
    Logs {
        since: u64,
        follow: bool,
    },
    Allow {
        rule: String,
        save: bool,
    },
    Deny {
        rule: String,
        save: bool,
    },
    Stop,
    /// `cwd` is the caller's own, on the host.
    Exec {
        cwd: Option<String>,
    },
    Attach,
    #[cfg(feature = "images")]
    Snapshot {
        name: String,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Reply {
    /// The first line. Its form is the same in every version.
    Challenge {
        version: u32,
        descriptor: i32,
    },
    Proof(String),
    Sandboxes(Vec<Summary>),
    Ids(Vec<String>),
    Entries(Vec<Entry>),
    /// From here on the stream carries a command. `position` is the journal's.
    Switching {
        position: u64,
    },
    Done,
    Failed {
        message: String,
        is_misuse: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Status {
    Running,
    Paused,
    /// Its Tideyard is suspended or does not answer, so little else is known.
    Stopped,
}

/// A row of `tideyard ps`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Summary {
    pub id: String,
    pub name: Option<String>,
    pub status: Status,
    pub backend: Option<String>,
    pub workspace: Option<String>,
    pub command: Option<String>,
    pub started_at: String,
    /// What its processes have to themselves. Absent if the guest was too slow to say.
    pub memory_bytes: Option<u64>,
    pub denied_hosts: Vec<String>,
    pub pending_hosts: Vec<String>,
    pub detached: bool,
    pub pid: i32,
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        let is_misuse = matches!(error.code(), ErrorCode::InvalidArgument | ErrorCode::Unsupported);
        Self::Failed { message: error.to_string(), is_misuse }
    }
}

pub(super) type Halves = (Box<dyn AsyncRead + Send + Unpin>, Box<dyn AsyncWrite + Send + Unpin>);

pub(super) struct Connection {
    reader: BufReader<OwnedReadHalf>,
    writer: OwnedWriteHalf,
    max_line: u64,
}

pub(super) fn gone() -> Error {
    ErrorCode::SandboxNotRunning.because("the sandbox is not running: its Tideyard has ended")
}

pub(super) fn garbled() -> Error {
    ErrorCode::Io
        .because("the other Tideyard said something unexpected")
        .advise("use the release that started it")
}

impl Connection {
    pub fn new(stream: UnixStream) -> Self {
        let (reader, writer) = stream.into_split();
        Self { reader: BufReader::new(reader), writer, max_line: MAX_STRANGERS_LINE }
    }

    pub fn trust(&mut self) {
        self.max_line = MAX_LINE;
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(message).map_err(Error::internal)?;
        line.push(b'\n');
        self.writer.write_all(&line).await.map_err(|_| gone())
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        let length = (&mut self.reader).take(self.max_line).read_until(b'\n', &mut line).await;
        if !line.ends_with(b"\n") && length.unwrap_or_default() as u64 != self.max_line {
            return Err(gone());
        }
        serde_json::from_slice(&line).map_err(|_| garbled())
    }

    pub async fn reply(&mut self) -> Result<Reply> {
        match self.receive().await? {
            Reply::Failed { message, is_misuse: true } => Err(Error::invalid(message)),
            Reply::Failed { message, .. } => Err(ErrorCode::Io.because(message)),
            reply => Ok(reply),
        }
    }

    /// For a peer that has nothing more to say.
    pub async fn closed(&mut self) {
        let _: io::Result<_> = self.reader.fill_buf().await;
    }

    pub fn into_halves(self) -> Halves {
        (Box::new(self.reader), Box::new(self.writer))
    }
}
