//! Where sandboxes run. A back end only makes a place, starts the guest there, and hands over a stream.

pub(crate) mod native;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use crate::error::Result;
use crate::guest::wire::Claim;
use crate::link::{Reader, Writer};
use crate::policy::paths::Link;
use crate::policy::{self, Policy};

pub(crate) type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// The name of the account that commands run under.
pub(crate) const USER: &str = "user";
/// Where [`Instance::share`] puts things.
pub(crate) const SHARED: &str = "/.tideyard/shared";

pub(crate) trait Backend: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// Finding this out may take work, so ask only when it matters.
    fn enforcement(&self) -> Enforcement;

    fn launch(&self, launch: Launch) -> BoxFuture<'_, Result<Launched>>;
}

/// The back end that the policy names.
pub(crate) fn select(policy: &Policy) -> Box<dyn Backend> {
    match policy.backend {
        policy::Backend::Native => Box::new(native::Native::new(policy.isolation)),
    }
}

/// All that the layers above may know about a back end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    pub name: &'static str,
    pub isolation: Isolation,
    /// The same more exactly: on the native back end, the level that `--isolation` names.
    pub level: &'static str,
    /// The mechanisms behind it, in words.
    pub mechanisms: &'static str,
    /// A command can be given the host's own pipes.
    pub lends_descriptors: bool,
    /// The host's programs and toolchains are visible. Otherwise an image's are.
    pub shows_host: bool,
}

/// How each limit is enforced, in words.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Enforcement {
    /// The back end leaves the memory limit to the guest.
    pub guest_watches_memory: bool,
    pub memory: &'static str,
    pub cpus: &'static str,
    pub processes: &'static str,
}

/// The kind of boundary around a sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Isolation {
    /// Confined processes on the host's kernel.
    Process,
    /// A container.
    Container,
    /// A virtual machine with a kernel of its own.
    MicroVm,
}

pub(crate) struct Launch {
    pub policy: Arc<Policy>,
    /// This looks at the host, which takes a while, so a back end can get started before it asks.
    pub spec: Box<dyn FnOnce() -> Result<Spec> + Send>,
    /// Nothing else needs the runtime's thread, so starting another would be a waste.
    pub may_block: bool,
}

/// What the sandbox sees of the host.
#[derive(Debug, Default)]
pub(crate) struct Spec {
    /// Where two have the same target, the later one covers the earlier.
    pub mounts: Vec<Mount>,
    /// Links of the host's that lead to some of the mounts.
    pub links: Vec<Link>,
    pub home: PathBuf,
    /// The guest's stdin, stdout and stderr, for one command to use.
    pub lent: [Option<OwnedFd>; 3],
}

/// Non-blocking sockets in the sandbox's network, for the host to serve.
#[derive(Debug, Default)]
pub(crate) struct Interception {
    /// Gets the DNS queries. With the network off, it is how we learn which host was wanted.
    pub queries: Option<OwnedFd>,
    /// Gets the connections, if the policy allows any and the back end could redirect them.
    pub connections: Option<OwnedFd>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Mount {
    /// The path inside.
    pub target: PathBuf,
    pub source: Source,
}

/// Host paths have no links in them, and a back end must not follow one that has appeared since.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// A file or directory of the user's. Nothing is ever made in it.
    Host { path: PathBuf, is_directory: bool, access: Access },
    /// A read-only file of the user's that follows the host when it replaces or makes the file.
    Tracked { path: PathBuf },
    /// A writable directory that Tideyard keeps for the sandbox.
    Private { path: PathBuf },
    /// A directory in memory, to hold other mounts.
    Empty { writable: bool },
    /// Restricts what another mount shows at the target. `path` is the same file on the host.
    Guard { path: PathBuf, guard: Guard },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// Readable as far as any user could read it, or as its owner could if it [`is_private`].
    Read,
    /// Readable as its owner could read it.
    ReadAsOwner,
    Write,
}

/// Whether nobody but the owner could even look inside, so that a grant to others would be void.
pub(crate) fn is_private(metadata: &std::fs::Metadata) -> bool {
    let open_to_all = if metadata.is_dir() { 0o5 } else { 0o4 };
    std::os::unix::fs::MetadataExt::mode(metadata) & open_to_all != open_to_all
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Guard {
    /// Cannot be renamed, replaced or removed, and so neither can the way to what lies below.
    Pin,
    ReadOnly,
    HideFile,
    HideDirectory,
}

pub(crate) struct Launched {
    pub reader: Reader,
    pub writer: Writer,
    /// What the guest must find true before it runs anything.
    pub claims: Vec<Claim>,
    pub instance: Box<dyn Instance>,
    pub interception: Interception,
    /// What this host cannot give the sandbox, in words.
    pub notices: Vec<String>,
}

/// One running place. Dropping it ends everything in it, and needs no runtime.
pub(crate) trait Instance: Send + Sync {
    /// Restores the guards and tracked files that the host has replaced since the last call.
    fn renew(&self) -> Result<()>;

    /// Shows a host directory that will not change at `target`, a new name in [`SHARED`].
    fn share<'a>(
        &'a self,
        directory: &'a std::path::Path,
        target: &'a std::path::Path,
    ) -> BoxFuture<'a, Result<()>>;

    /// Whether the place itself has killed a process for memory since the last call.
    fn take_memory_kill(&self) -> bool;

    /// Whether it ends without a trace when our process exits.
    fn can_be_left(&self) -> bool;

    /// Kills everything in it, and returns when all of that is gone.
    fn terminate(&self) -> BoxFuture<'_, ()>;
}

/// One line of `tideyard doctor`.
#[derive(Debug, serde::Serialize)]
pub(crate) struct Finding {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    Ok,
    Warn,
    Fail,
}

impl Finding {
    pub fn ok(name: &'static str, detail: impl Into<String>) -> Self {
        Self { name, status: Status::Ok, detail: detail.into(), remedy: None }
    }

    pub fn warn(name: &'static str, detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { name, status: Status::Warn, detail: detail.into(), remedy: Some(remedy.into()) }
    }
}
