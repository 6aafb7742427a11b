//! Someone else's MCP server, in a sandbox, for any MCP client.
//!
//! ```
//! use tideyard::{Command, Policy, wrap::Server};
//! use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let command = Command::shell(r#"read request; echo '{"jsonrpc":"2.0","id":1,"result":{}}'; cat"#);
//! let policy = Policy::builder().fresh_home(true).build()?;
//! let (connection, (output, mut input)) = Server::new(policy, command).deny_tool("delete_*").connect().await?;
//! input.write_all(b"{\"jsonrpc\":\"2.0\",\"id\":1,\"method\":\"ping\"}\n").await?;
//! let reply = BufReader::new(output).lines().next_line().await?;
//! assert_eq!(reply.as_deref(), Some(r#"{"jsonrpc":"2.0","id":1,"result":{}}"#));
//! connection.disconnect().await?;
//! # Ok(()) }
//! ```

mod activity;
mod arguments;
mod bridge;
mod child;
mod copy;
pub(crate) mod failure;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod handshake;
pub(crate) mod hints;
pub(crate) mod http;
mod json;
pub(crate) mod launcher;
mod log;
mod message;
mod middleware;
mod multiplexer;
mod package;
mod pool;
mod program;
mod queue;
mod record;
mod refusal;
pub(crate) mod session;
mod tool_filter;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use crate::error::Result;
use crate::policy::Config;
use crate::sandbox::Command;
use crate::session::child::{ChildInput, ChildOutput};
use crate::sync::lock;
use failure::Failure;
use launcher::Launcher;
pub use message::Message;
pub use middleware::{Middleware, Verdict};
use session::Source;
use tool_filter::ToolFilter;

/// An MCP server that speaks on stdio, and what it may do.
///
/// Its program is made readable without a grant, and a package that `npx` or `uvx` would run is fetched
/// beforehand. Its home lasts between runs of the same command with the same name and grants.
#[derive(Clone)]
#[must_use]
pub struct Server {
    pub(crate) config: Config,
    command: Command,
    name: Option<String>,
    /// Where the command's relative paths start on the host, if not in our own directory.
    pub(crate) directory: Option<PathBuf>,
    ready_timeout: Duration,
    refresh: bool,
    allowed_tools: Vec<String>,
    denied_tools: Vec<String>,
    chain: middleware::Chain,
    sink: log::Sink,
}

impl Server {
    /// The server that `command` starts.
    pub fn new(policy: Config, command: Command) -> Self {
        Self {
            config: policy,
            command,
            name: None,
            directory: None,
            ready_timeout: Duration::from_secs(30),
            refresh: false,
            allowed_tools: Vec::new(),
            denied_tools: Vec::new(),
            chain: Default::default(),
            sink: Arc::new(crate::operator::write_line),
        }
    }

    /// What logs call it. By default, that is its program's or its package's name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// How long it may take over its first answer: 30 s by default.
    pub fn ready_timeout(self, ready_timeout: Duration) -> Self {
        Self { ready_timeout, ..self }
    }

    /// Whether to fetch its package again, although it is in the cache.
    pub fn refresh(self, refresh: bool) -> Self {
        Self { refresh, ..self }
    }

    /// Hides every tool that none of these globs matches, and refuses calls to it.
    pub fn allow_tool(mut self, glob: impl Into<String>) -> Self {
        self.allowed_tools.push(glob.into());
        self
    }

    /// Hides the tools that this glob matches, even if they are allowed, and refuses calls to them.
    pub fn deny_tool(mut self, glob: impl Into<String>) -> Self {
        self.denied_tools.push(glob.into());
        self
    }

    /// Adds middleware. The tool filter and the audit log stand between it and the server.
    pub fn middleware(mut self, middleware: impl Middleware) -> Self {
        self.chain.0.push(Arc::new(middleware));
        self
    }

    /// Takes each line of the server's stderr, and each warning, in place of this process's stderr.
    pub fn log(self, sink: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { sink: Arc::new(sink), ..self }
    }

    fn tool_filter(&self) -> Result<Option<ToolFilter>> {
        let is_needed = !self.allowed_tools.is_empty() || !self.denied_tools.is_empty();
        is_needed.then(|| ToolFilter::new(&self.allowed_tools, &self.denied_tools)).transpose()
    }

    /// Finds the mistakes that need no sandbox to be found.
    pub(crate) fn check(&self) -> Result<()> {
        self.tool_filter().map(drop)
    }

    /// Starts the server, and returns the streams on which a client reads from it and writes to it: one
    /// message on each line, as on stdio. If it dies, open requests get an error, and the streams end.
    pub async fn connect(&self) -> Result<(Connection, (ChildOutput, ChildInput))> {
        let launcher = Launcher::prepare(self).await?;
        let source = Source::started(launcher.clone()).await?;
        let ((input, requests), (answers, output)) =
            (tokio::io::duplex(64 << 10), tokio::io::duplex(64 << 10));
        let id = source.sandbox_id().to_owned();
        let relay = AbortOnDropHandle::new(tokio::spawn(session::serve_streams(source, requests, answers)));
        Ok((Connection { id, launcher, _relay: relay }, (ChildOutput(output), ChildInput(input))))
    }
}

/// A running [`Server`]. Dropping it ends the server without waiting.
pub struct Connection {
    id: String,
    launcher: Arc<Launcher>,
    _relay: AbortOnDropHandle<Result<Result<(), Failure>>>,
}

impl Connection {
    /// A name for logs. It is the id of the server's sandbox, which the audit log uses too.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Closes the server's input, kills it if it has not exited after 2 s, and returns when its sandbox
    /// is gone. Fails, with its exit code and the end of its stderr, if it had died before.
    pub async fn disconnect(self) -> Result<()> {
        self.launcher.stop().await;
        lock(&self.launcher.last_failure).clone().map_or(Ok(()), |failure| Err(failure.into()))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.launcher.stopping.cancel();
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("name", &self.label()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("id", &self.id).finish_non_exhaustive()
    }
}
