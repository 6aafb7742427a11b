//! Where sandboxes run. A back end only builds what a plan says, starts the guest in it, and hands over a stream.

mod account;
mod capabilities;
mod catalog;
#[cfg(feature = "containers")]
mod container;
#[cfg(feature = "e2b")]
mod e2b;
mod finding;
pub(crate) mod guest_program;
#[cfg(feature = "kubernetes")]
mod kubernetes;
#[cfg(feature = "modal")]
mod modal;
pub(crate) mod native;
#[cfg(feature = "_remote")]
mod remote;
mod replaced;
mod seccomp;
mod share;
#[cfg(feature = "images")]
mod stored;
mod support;
mod tmpfs;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;

use crate::diagnostics::Diagnostics;
use crate::error::Result;
use crate::guest::wire::notify::Notify;
use crate::guest::wire::{Account, Claim};
use crate::host::git::{Endpoint, Opener};
use crate::host::hidden::Coverer;
use crate::link::{Reader, Writer};
use crate::plan::{Plan, Target, Variables};
use crate::policy::Policy;
use crate::policy::image::Recipe;
use crate::progress::Progress;
use account::{account_entries, account_files};
pub use capabilities::Isolation;
pub(crate) use capabilities::{Capabilities, Enforcement};
#[cfg(feature = "mcp")]
pub(crate) use catalog::locations;
pub(crate) use catalog::{capabilities, findings, select};
pub(crate) use finding::{Finding, Status};
pub(crate) use native::{prepare_process, release_memory, shorten_time_slice, stop_as_job};

pub(crate) type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// By their paths in a sandbox's /dev/shm. Many sandboxes share the contents.
pub(crate) type Files = Vec<(PathBuf, Arc<Vec<u8>>)>;

/// It may block, and is told whether the sandbox is all that this process does.
pub(crate) type Begin = Box<dyn FnOnce(bool) -> Result<native::HeadStart> + Send>;

pub(crate) trait Backend: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// Whether it takes Python packages as a part of the image.
    fn installs_packages(&self) -> bool {
        false
    }

    /// Whether a launch itself may wait for long, as for a node, and says so to [`Launch::progress`].
    fn queues_launches(&self) -> bool {
        false
    }

    /// Pulls or builds an image. A launch does that too, so this is for callers that must know what takes
    /// so long.
    fn prepare(&self, _: &Recipe, _: Progress) -> Option<BoxFuture<'static, Result<()>>> {
        None
    }

    /// The image in Tideyard's own store that a launch needs, pulled if it is missing.
    #[cfg(feature = "images")]
    fn stored_image(
        &self,
        _: &Recipe,
        _: Progress,
    ) -> Option<BoxFuture<'static, Result<crate::image::Image>>> {
        None
    }

    /// Whether its guests can take seccomp notifications, read their callers' memory, and be handed the host's
    /// descriptors, as the git broker needs.
    fn has_room_for_broker(&self) -> BoxFuture<'_, bool> {
        Box::pin(async { self.may_have_broker() })
    }

    /// The same, as far as it can be told without asking an engine.
    fn may_have_broker(&self) -> bool {
        false
    }

    /// The part of a launch that needs only the policy, and can go on while the plan is made.
    fn begin(&self, _: &Policy, _: Target, _: &Diagnostics) -> Option<Begin> {
        None
    }

    fn launch<'a>(&'a self, plan: &'a Arc<Plan>, launch: Launch) -> BoxFuture<'a, Result<Launched>>;
}

/// For a `Drop`, which may have no runtime, or one that must not be blocked on.
#[cfg(any(feature = "containers", feature = "_remote"))]
fn finish_on_own_thread(work: impl AsyncFnOnce() + Send) {
    let run =
        || tokio::runtime::Builder::new_current_thread().enable_all().build().map(|it| it.block_on(work()));
    std::thread::scope(|scope| drop(std::thread::Builder::new().spawn_scoped(scope, run)));
}

/// What is particular to one launch of a plan.
pub(crate) struct Launch {
    pub id: String,
    /// Present if the sandbox is for one command, and is all that this process does, so that the runtime's thread
    /// may block. Those that are given become the guest's stdin, stdout and stderr, for that command to use.
    pub lent: Option<[Option<OwnedFd>; 3]>,
    /// What [`Backend::begin`] has started.
    pub head_start: Option<native::HeadStart>,
    /// A back end that makes these says so in [`GuestConfig::has_files`]. Otherwise they go over the stream, which
    /// takes several copies.
    pub files: Files,
    /// Is told what the launch waits for.
    pub progress: Progress,
    pub diagnostics: Diagnostics,
}

/// Non-blocking sockets in the sandbox's network, for the host to serve.
#[derive(Debug, Default)]
pub(crate) struct Interception {
    /// Gets the DNS queries. With the network off, it is how we learn which host was wanted.
    pub queries: Option<OwnedFd>,
    /// Gets the connections, if the policy allows any and the back end could redirect them.
    pub connections: Option<OwnedFd>,
    /// Otherwise, the listeners at the proxy's ports, if the back end has made them.
    pub proxies: Vec<std::net::TcpListener>,
    /// Or a socket to which the guest can send those, with its path inside.
    pub handover: Option<(std::os::unix::net::UnixListener, PathBuf)>,
    /// The operator insists on a proxy, which must then be there from the start, even with no host allowed.
    pub is_proxy: bool,
    /// The provider enforces the policy, and allowed traffic leaves from there.
    pub is_bypassed: bool,
    /// But for plain HTTP, which the provider cannot judge.
    pub keeps_plain_http: bool,
    /// Nothing enforces the policy on programs that do not use the gateway. The operator has accepted that.
    pub is_open: bool,
    /// The sandbox has no network of its own, so the gateway has no place in it.
    pub is_absent: bool,
}

pub(crate) struct Launched {
    pub reader: Reader,
    pub writer: Writer,
    /// The image's own.
    pub variables: Variables,
    pub guest_config: GuestConfig,
    pub instance: Box<dyn Instance>,
    pub interception: Interception,
    /// What this host cannot give the sandbox, in words.
    pub notices: Vec<String>,
}

/// What the back end leaves to the guest. [`crate::guest::wire::Setup`] explains each.
#[derive(Default)]
pub(crate) struct GuestConfig {
    pub claims: Vec<Claim>,
    pub host_sockets: Option<Vec<PathBuf>>,
    pub watches_memory: bool,
    pub process_slack: u32,
    pub filter: Vec<u8>,
    pub notify: Option<Notify>,
    pub forgoes_privileges: bool,
    pub account: Option<Account>,
    /// The back end has made [`Launch::files`].
    pub has_files: bool,
}

/// One running sandbox, as its back end holds it. Dropping it ends everything in it, and needs no runtime.
pub(crate) trait Instance: Send + Sync {
    /// Finding this out may take work, so ask only when it matters.
    fn enforcement(&self) -> Enforcement;

    /// The usual promises that do not hold here, and the usual things that do not work, in words.
    fn gaps(&self) -> Vec<String> {
        Vec::new()
    }

    /// Fails if isolation that the launch has checked, and that others can change, no longer holds. It is asked
    /// before a caller gets the sandbox, which may be long after its start.
    fn recheck_isolation(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    /// Restores the guards and tracked files that the host has replaced since the last call. Returns a
    /// warning for each that cannot be.
    fn renew(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Whether [`Self::renew`] can do more than warn.
    fn renews_guards(&self) -> bool {
        false
    }

    /// Present if mounts can be added while it runs, as `--hide` needs.
    fn coverer(&self) -> Option<Coverer> {
        None
    }

    /// The host's end of the socket that [`Plan::brokered`] has asked for.
    fn take_broker_socket(&mut self) -> Option<(Endpoint, Opener)> {
        None
    }

    /// Shows a host directory that will not change at the second path, a new name in [`Plan::shared`].
    fn share<'a>(&'a self, _: &'a Path, _: &'a Path) -> BoxFuture<'a, Result<()>> {
        Box::pin(async {
            Err(crate::error::ErrorCode::Unsupported.because("this back end mounts nothing of the host's"))
        })
    }

    /// Redirects a running sandbox's connections to these ports of the loopback. With `needs_listener` it has had
    /// no redirect yet: all its outward connections are then redirected too, to the listener that is returned.
    fn redirect(&self, _ports: &[std::net::SocketAddrV4], _needs_listener: bool) -> Result<Option<OwnedFd>> {
        Err(crate::error::ErrorCode::Unsupported.because("this back end cannot redirect connections"))
    }

    /// Has the engine, if there is one, save the root file system as an image. Returns that image's id.
    #[cfg(feature = "images")]
    fn commit(&self) -> BoxFuture<'_, Result<Option<String>>> {
        Box::pin(async { Ok(None) })
    }

    /// The process from which all of the sandbox's descend, if that is a child of ours.
    fn host_process(&self) -> Option<rustix::process::Pid> {
        None
    }

    /// Values that the provider has given the sandbox, and that no log may show.
    fn secrets(&self) -> &[String] {
        &[]
    }

    /// Whether the back end itself has killed a process for memory since the last call.
    fn take_memory_kill(&self) -> bool {
        false
    }

    /// Whether it ends without a trace when our process exits.
    fn can_be_left(&self) -> bool {
        false
    }

    /// For one that is being left: spares our exit the wait for the kernel to free our memory and this descriptor.
    fn hasten_exit(&self, _: Option<OwnedFd>) {}

    /// Kills everything in it, and returns when all of that is gone.
    fn terminate(&self) -> BoxFuture<'_, ()>;
}
