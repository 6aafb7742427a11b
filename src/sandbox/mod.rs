//! One running sandbox, on whatever back end: its processes, its files, its ports and its end.

pub(crate) mod advice;
pub(crate) mod caller;
mod command;
mod end;
pub(crate) mod files;
mod freeze;
mod git_guard;
mod granted_directories;
mod handle;
mod hiding;
mod hosts;
mod launch;
mod process;
mod reserve;
mod self_check;
#[cfg(feature = "images")]
pub(crate) mod snapshot;
mod start_error;
pub(crate) mod usage;
pub(crate) mod warm;
mod warnings;

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::audit::{Audit, Notices, WarningKind};
use crate::backend::{Capabilities, Instance};
use crate::diagnostics::Diagnostics;
use crate::error::{Error, ErrorCode, Result};
use crate::gateway::Gateway;
use crate::guest::wire::Request;
use crate::host::ids::IdMap;
use crate::link::{Channel, Link};
use crate::plan::{Plan, Storage, Variables, Workspace};
use crate::policy::network::Publication;
use crate::policy::{Config, Policy};
pub use command::Command;
use files::Files;
pub(crate) use freeze::Frozen;
use git_guard::GitGuard;
use granted_directories::GrantedDirectories;
pub use handle::Killed;
pub(crate) use handle::{BRIEF_GRACE, Handle, KILL_TIMEOUT, Members, OUTPUT_LIMIT};
pub(crate) use process::{Event, Exit, Process, Stream};
pub(crate) use self_check::self_check;
pub(crate) use start_error::StartError;
pub(crate) use warm::WarmSandbox;

pub(crate) const ID_BYTES: usize = 34;
/// How long a guest may take over something that needs no work, before it counts as broken.
const GUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// Clones refer to the same sandbox, which ends when the last is dropped.
#[derive(Clone)]
pub(crate) struct Sandbox(Arc<Inner>);

/// For a task that must not keep a sandbox alive.
pub(crate) struct WeakSandbox(Weak<Inner>);

struct Inner {
    id: String,
    config: Config,
    plan: Arc<Plan>,
    /// What every command gets.
    env: Variables,
    capabilities: Capabilities,
    link: Link,
    control: tokio::sync::Mutex<Channel>,
    /// The guest has been told to kill every process.
    is_shutting_down: AtomicBool,
    is_frozen: AtomicBool,
    /// For a snapshot, which cannot copy them.
    #[cfg(feature = "images")]
    callers_packages: Mutex<Vec<Vec<String>>>,
    /// How many were started. Diagnostics call each by its number.
    commands: AtomicU64,
    activity: usage::Activity,
    /// Allowed traffic leaves through the provider, and not through the gateway.
    bypasses_gateway: bool,
    /// Nothing keeps programs from going round the gateway.
    has_open_network: bool,
    granted: GrantedDirectories,
    hiding: Option<crate::host::hidden::Watch>,
    /// The host directories that were shared, by their paths inside.
    shared: tokio::sync::Mutex<BTreeSet<PathBuf>>,
    /// Makes edits of one file, which read and then write it, happen one after the other.
    writing: tokio::sync::Mutex<()>,
    notices: Notices,
    audit: Audit,
    gateway: Gateway,
    // In this order: the processes must be gone before their directories are removed.
    instance: Box<dyn Instance>,
    git_guard: Option<Arc<GitGuard>>,
    storage: Arc<Mutex<Option<Storage>>>,
}

impl WeakSandbox {
    pub fn upgrade(&self) -> Option<Sandbox> {
        self.0.upgrade().map(Sandbox)
    }
}

impl Sandbox {
    pub fn downgrade(&self) -> WeakSandbox {
        WeakSandbox(Arc::downgrade(&self.0))
    }

    pub fn id(&self) -> &str {
        &self.0.id
    }

    pub fn config(&self) -> &Config {
        &self.0.config
    }

    pub fn policy(&self) -> &Policy {
        &self.0.config.policy
    }

    pub fn plan(&self) -> &Plan {
        &self.0.plan
    }

    /// The workspace's path inside. Relative paths start there.
    pub fn workspace(&self) -> &Path {
        &self.0.plan.workdir
    }

    pub fn env(&self) -> &Variables {
        &self.0.env
    }

    pub fn capabilities(&self) -> Capabilities {
        self.0.capabilities
    }

    pub fn instance(&self) -> &dyn Instance {
        &*self.0.instance
    }

    pub fn link(&self) -> &Link {
        &self.0.link
    }

    pub fn gateway(&self) -> &Gateway {
        &self.0.gateway
    }

    pub fn audit(&self) -> &Audit {
        &self.0.audit
    }

    pub fn diagnostics(&self) -> &Diagnostics {
        &self.0.audit.diagnostics
    }

    pub fn notices(&self) -> &Notices {
        &self.0.notices
    }

    pub fn git_guard(&self) -> Option<&GitGuard> {
        self.0.git_guard.as_deref()
    }

    pub fn files(&self) -> Files<'_> {
        Files(self)
    }

    pub fn bypasses_gateway(&self) -> bool {
        self.0.bypasses_gateway
    }

    pub fn has_open_network(&self) -> bool {
        self.0.has_open_network
    }

    pub fn is_running(&self) -> bool {
        self.0.link.is_up()
    }

    pub fn require_running(&self) -> Result<()> {
        if self.is_running() { Ok(()) } else { Err(self.0.link.not_running()) }
    }

    /// `what` is refused unless the policy allows root.
    fn require_root(&self, what: &str, user: &str) -> Result<()> {
        if self.policy().allow_root {
            return Ok(());
        }
        Err(ErrorCode::PermissionDenied
            .because(format!("{what} {user:.64} in this sandbox"))
            .advise("--allow-root allows it"))
    }

    /// Guards again the files that the host has replaced.
    pub async fn renew_guards(&self) -> Result<()> {
        let warnings = self.0.instance.renew()?;
        warnings.iter().for_each(|it| self.0.notices.add(WarningKind::Isolation, it));
        self.await_hiding().await?;
        if let Some(guard) = self.git_guard().filter(|_| self.0.instance.renews_guards()) {
            guard.watch.restore_guards();
        }
        Ok(())
    }

    /// Every request to the guest passes here, so that none runs before the guards are in place.
    pub async fn open(&self, request: Request) -> Result<Channel> {
        self.require_running()?;
        self.renew_guards().await?;
        self.0.activity.note(&request);
        // Where the workspace is a copy, it is the copying back that writes on the host.
        let writes_host = self.plan().workspace != Workspace::Copied && request.may_write();
        match self.git_guard().filter(|_| writes_host).map(GitGuard::enter).transpose()? {
            Some(release) => self.0.link.open_until_closed(request, Box::new(release)),
            None => self.0.link.open(request),
        }
    }

    /// Returns the address on the host's loopback.
    pub fn expose_port(&self, port: u16) -> Result<SocketAddr> {
        if port == 0 {
            return Err(Error::invalid("`port` must be from 1 to 65535"));
        }
        self.require_running()?;
        // The kernel picks the host's port, so that a sandbox cannot pose as a well-known service.
        Ok((Ipv4Addr::LOCALHOST, self.0.gateway.publish(Publication { host_port: 0, port })?).into())
    }
}

/// Why the guest could not become an account.
fn account_error(user: &str, errno: i32) -> Error {
    let lacks_range = || IdMap::get().require_range(&format!("the account {user:.64}")).err();
    match errno {
        libc::ENOENT => ErrorCode::NotFound
            .because(format!("the sandbox has no account {user:.64?}"))
            .advise("name one that is in its /etc/passwd"),
        libc::EINVAL => lacks_range().unwrap_or_else(|| {
            ErrorCode::Unsupported.because(format!("the ids of {user:.64} are above 65535"))
        }),
        _ => Error::io(format!("become {user:.64}"), std::io::Error::from_raw_os_error(errno)),
    }
}
