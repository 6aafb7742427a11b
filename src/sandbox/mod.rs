//! One sandbox, on whatever back end: its life, its processes and its files.

pub(crate) mod checkpoints;
pub(crate) mod child;
pub(crate) mod command;
mod ending;
pub(crate) mod files;
pub(crate) mod fleet;
mod git_guard;
mod hints;
pub(crate) mod jobs;
mod launch;
mod layout;
mod lifetime;
pub(crate) mod log;
#[cfg(test)]
mod lying_guest;
mod mirror;
mod place;
pub(crate) mod preparation;
pub(crate) mod process;
pub(crate) mod python;
mod reserve;
mod self_check;
mod sharing;
mod transfer;
pub(crate) mod usage;
mod view;
mod warnings;

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::audit::{Audit, Notices, WarningKind};
use crate::backend::{self, Capabilities, Instance, Isolation};
use crate::error::{Error, Result};
use crate::gateway::Gateway;
use crate::guest::wire::Request;
use crate::link::{Channel, Link};
use crate::policy::network::Publication;
use crate::policy::{IsolationLevel, Policy};

pub(crate) use hints::TAIL_BYTES;
use layout::{Layout, Storage};

const ID_BYTES: usize = 34;
/// How long a guest may take over something that needs no work, before it counts as broken.
const GUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// A running sandbox. Clones refer to the same one, which ends when the last is dropped.
#[derive(Clone)]
pub struct Sandbox(Arc<Inner>);

struct Inner {
    id: String,
    lifetime: lifetime::Lifetime,
    policy: Arc<Policy>,
    capabilities: Capabilities,
    layout: Layout,
    link: Link,
    control: tokio::sync::Mutex<Channel>,
    jobs: jobs::Table,
    python: python::State,
    checkpoints: checkpoints::State,
    /// Present if the workspace is a copy.
    mirror: Option<mirror::Mirror>,
    /// Allowed traffic leaves through the provider, and not through the gateway.
    bypasses_gateway: bool,
    /// Nothing keeps programs from going round the gateway.
    has_open_network: bool,
    /// The host directories that were shared, by their paths inside.
    shared: tokio::sync::Mutex<BTreeSet<PathBuf>>,
    /// Makes edits of one file, which read and then write it, happen one after the other.
    writing: tokio::sync::Mutex<()>,
    notices: Notices,
    audit: Audit,
    gateway: Gateway,
    // In this order: the processes must be gone before their directories are removed.
    instance: Box<dyn Instance>,
    git_guard: Option<git_guard::Finisher>,
    storage: Arc<Mutex<Option<Storage>>>,
}

impl Sandbox {
    /// A name that nobody can guess, under which the audit log knows it.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// The workspace's path inside the sandbox. Relative paths start there.
    pub fn workspace(&self) -> &Path {
        &self.0.layout.workspace
    }

    /// The kind of boundary that is really around this sandbox.
    pub fn isolation(&self) -> Isolation {
        self.0.capabilities.isolation
    }

    /// For [`Isolation::Process`], the kernel's mechanisms. A config file or a variable may have chosen a
    /// weaker level than the default.
    pub fn isolation_level(&self) -> Option<IsolationLevel> {
        (self.isolation() == Isolation::Process).then_some(self.policy().isolation)
    }

    /// False once the sandbox has ended, for whatever reason.
    pub fn is_running(&self) -> bool {
        self.0.link.is_up()
    }

    fn require_running(&self) -> Result<()> {
        if self.is_running() { Ok(()) } else { Err(self.0.link.not_running()) }
    }

    pub(crate) fn policy(&self) -> &Policy {
        &self.0.policy
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        self.0.capabilities
    }

    pub(crate) fn home(&self) -> &Path {
        &self.0.layout.home
    }

    /// Whether a path looks like one in the user's home, and is in the sandbox's own.
    pub(crate) fn only_seems_users(&self, path: &Path) -> bool {
        let (layout, home) = (&self.0.layout, self.home());
        crate::policy::paths::home().is_some_and(|users| users == home)
            && !path.starts_with(&layout.workspace)
            && layout.view.enclosing(path).is_some_and(|(mount, _)| mount == home)
    }

    pub(crate) fn toolchains(&self) -> impl Iterator<Item = (&Path, &'static str)> {
        self.0.layout.toolchains.iter().map(|(path, kind)| (path.as_path(), *kind))
    }

    pub(crate) fn protected_paths(&self) -> impl Iterator<Item = PathBuf> {
        self.0.layout.view.protected().map(|path| self.inside(path))
    }

    /// Where commands see a path of the host's, if they see it at all.
    pub(crate) fn inside(&self, real: &Path) -> PathBuf {
        self.0.layout.inside(real)
    }

    pub(crate) fn shows(&self, real: &Path) -> bool {
        self.0.layout.view.shows(real)
    }

    pub(crate) fn enforcement(&self) -> backend::Enforcement {
        self.0.instance.enforcement()
    }

    pub(crate) fn gaps(&self) -> Vec<String> {
        self.0.instance.gaps()
    }

    /// A path as a caller wrote it, made absolute. No shell sees it, so `~` is expanded here.
    pub(crate) fn resolve(&self, path: &Path) -> PathBuf {
        path.strip_prefix("~").map_or_else(|_| self.workspace().join(path), |rest| self.home().join(rest))
    }

    /// Guards again the files that the host has replaced.
    fn renew_guards(&self) -> Result<()> {
        let warnings = self.0.instance.renew()?;
        warnings.iter().for_each(|it| self.0.notices.add(WarningKind::Isolation, it));
        self.git_guard()
            .filter(|_| self.0.instance.renews_guards())
            .iter()
            .for_each(|it| it.watch.restore_guards());
        Ok(())
    }

    fn git_guard(&self) -> Option<&git_guard::GitGuard> {
        self.0.git_guard.as_ref().map(|it| &it.0)
    }

    fn open(&self, request: Request) -> Result<Channel> {
        self.require_running()?;
        self.renew_guards()?;
        // Where the workspace is a copy, it is the copying back that writes on the host.
        let guard = self.git_guard().filter(|_| self.0.capabilities.mounts_host && request.may_write());
        match guard.map(git_guard::GitGuard::enter).transpose()? {
            Some(release) => self.0.link.open_until_closed(request, Box::new(release)),
            None => self.0.link.open(request),
        }
    }

    /// Does for a command that takes requests what each new command gets: files that the host has
    /// replaced are guarded again, and a workspace that is a copy gets the host's changes.
    #[cfg(feature = "wrap")]
    pub(crate) async fn catch_up(&self) -> Result<()> {
        if self.is_running() {
            self.renew_guards()?;
            self.copy_in().await?;
        }
        Ok(())
    }

    /// Makes a port of the sandbox reachable from the host, and returns the address on its loopback.
    pub async fn expose_port(&self, port: u16) -> Result<SocketAddr> {
        if port == 0 {
            return Err(Error::invalid("`port` must be from 1 to 65535"));
        }
        self.require_running()?;
        // The kernel picks the host's port, so that a sandbox cannot pose as a well-known service.
        Ok((Ipv4Addr::LOCALHOST, self.0.gateway.publish(Publication { host_port: 0, port })?).into())
    }

    pub(crate) fn bypasses_gateway(&self) -> bool {
        self.0.bypasses_gateway
    }

    pub(crate) fn has_open_network(&self) -> bool {
        self.0.has_open_network
    }

    pub(crate) fn gateway(&self) -> &Gateway {
        &self.0.gateway
    }

    pub(crate) fn audit(&self) -> &Audit {
        &self.0.audit
    }

    pub(crate) fn notices(&self) -> &Notices {
        &self.0.notices
    }
}
