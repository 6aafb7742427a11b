//! One sandbox, on whatever back end: its life, its processes and its files.

pub(crate) mod command;
pub(crate) mod files;
pub(crate) mod fleet;
mod hints;
pub(crate) mod jobs;
mod layout;
mod lifetime;
pub(crate) mod log;
mod mirror;
pub(crate) mod preparation;
pub(crate) mod process;
pub(crate) mod python;
mod self_check;
mod transfer;
pub(crate) mod usage;
mod view;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::audit::{Audit, Notices};
use crate::backend::{self, Backend, Capabilities, Instance, Isolation, Launch};
use crate::egress::Gateway;
use crate::error::{ErrorCode, Result};
use crate::guest::wire::{Blob, Request, Setup, ToGuest, ToHost};
use crate::host::git::Watch;
use crate::link::{Channel, Link};
use crate::policy::Policy;
use crate::policy::network::Publication;
use crate::sync::lock;
pub(crate) use hints::TAIL_BYTES;
use layout::{Layout, Storage};

/// How long a guest may take over something that needs no work, before it counts as broken.
const GUEST_PATIENCE: Duration = Duration::from_secs(30);
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(1);
const LAST_COPY_PATIENCE: Duration = Duration::from_secs(600);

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
    /// Present if the workspace is a copy.
    mirror: Option<mirror::Mirror>,
    /// Allowed traffic leaves through the provider, and not through the gateway.
    bypasses_gateway: bool,
    /// The host directories that were shared, by their paths inside.
    shared: tokio::sync::Mutex<std::collections::BTreeSet<std::path::PathBuf>>,
    /// Makes edits of one file, which read and then write it, happen one after the other.
    writing: tokio::sync::Mutex<()>,
    git_watch: Option<Mutex<Watch>>,
    notices: Notices,
    audit: Audit,
    gateway: Gateway,
    // In this order: the processes must be gone before their directories are removed.
    instance: Box<dyn Instance>,
    storage: Arc<Mutex<Option<Storage>>>,
}

impl Sandbox {
    /// Starts a sandbox, and returns once it has proved its confinement.
    pub async fn launch(policy: &Policy) -> Result<Self> {
        let sandbox = Self::begin(&*backend::select(policy)?, policy, None).await?;
        sandbox.proved().await?;
        sandbox.copy_in().await.map(|()| sandbox)
    }

    /// Returns before the guest has answered. Requests may be sent at once, since it refuses them all
    /// unless [`Self::proved`] succeeds.
    ///
    /// With `lent`, the sandbox is all that this process does, and is for one command, which gets those
    /// as its standard descriptors.
    pub(crate) async fn begin(
        backend: &dyn Backend,
        policy: &Policy,
        lent: Option<[Option<OwnedFd>; 3]>,
    ) -> Result<Self> {
        let id = format!("sb{}", crate::host::random_hex(16)?);
        // First, so that the log exists to be protected.
        let (audit, notices) = (Audit::open(policy)?.about(&id), Notices::default());
        let (policy, (built, mut laid_out)) = (Arc::new(policy.clone()), tokio::sync::oneshot::channel());
        let mounts_host = backend.capabilities().mounts_host;
        let (one_command, for_layout) = (lent.is_some(), policy.clone());
        let spec = Box::new(move |image| {
            let parts = Layout::build(&for_layout, image, mounts_host)?;
            let spec = parts.0.spec(lent.unwrap_or_default());
            built
                .send(parts)
                .map(|()| spec)
                .map_err(|_| ErrorCode::SandboxNotRunning.because("the launch was cancelled"))
        });
        let launched =
            backend.launch(Launch { policy: policy.clone(), spec, id: id.clone(), one_command }).await?;
        let (layout, storage, git_watch) =
            laid_out.try_recv().map_err(|error| ErrorCode::Internal.because(error))?;
        let (link, control) = Link::start(launched.reader, launched.writer);
        launched.notices.iter().for_each(|notice| notices.add(notice));
        let bypasses_gateway = launched.interception.is_bypassed;
        let gateway = Gateway::start(&policy.network, launched.interception, &link, &audit, &notices)
            .inspect_err(|_| link.end("it could not start"))?;
        let setup = Setup {
            // An image's proxy settings must not beat the gateway's, though the operator's may.
            env: layout
                .env
                .clone()
                .into_iter()
                .chain(
                    gateway
                        .variables()
                        .into_iter()
                        .filter(|(name, _)| !bypasses_gateway && !policy.env.contains_key(name)),
                )
                .collect(),
            ports: gateway.guest_ports(),
            workdir: layout.workspace.clone(),
            seeds: layout
                .seeds
                .iter()
                .map(|(path, bytes)| (layout.home.join(path), Blob(bytes.clone())))
                .collect(),
            max_processes: policy.limits.processes,
            memory_is_limited: policy.limits.memory.is_some(),
            one_command,
            memory: policy.limits.memory.filter(|_| launched.duties.watches_memory),
            descriptor_limit: crate::host::descriptor_limit(),
            claims: launched.duties.claims,
            forgoes_privileges: launched.duties.forgoes_privileges,
            host_sockets: launched.duties.host_sockets,
            process_slack: launched.duties.process_slack,
            filter: Blob(launched.duties.filter),
            account: launched.duties.account,
        };
        control.sender().send(&ToGuest::Setup { setup });
        let sandbox = Self(Arc::new(Inner {
            id,
            lifetime: lifetime::Lifetime::new(policy.limits.lifetime),
            policy: policy.clone(),
            capabilities: backend.capabilities(),
            layout,
            link,
            control: control.into(),
            jobs: jobs::Table::default(),
            python: Default::default(),
            bypasses_gateway,
            mirror: policy
                .workspace
                .as_ref()
                .filter(|_| !mounts_host)
                .map(|it| mirror::Mirror::new(&it.real)),
            shared: Default::default(),
            writing: Default::default(),
            git_watch: git_watch.map(Mutex::new),
            notices,
            audit,
            gateway,
            instance: launched.instance,
            storage: Arc::new(Some(storage).into()),
        }));
        sandbox.start_timer();
        sandbox.0.gateway.accept_from_guest();
        policy.publish.iter().try_for_each(|it| sandbox.0.gateway.publish(*it).map(drop))?;
        Ok(sandbox)
    }

    pub(crate) async fn proved(&self) -> Result<()> {
        let reason = match self.next_control_message().await {
            Some(ToHost::Ready) => return Ok(()),
            _ if self.has_expired() => return Err(self.0.link.not_running()),
            Some(ToHost::Refused { reason }) => reason,
            _ => "its guest did not answer".into(),
        };
        Err(ErrorCode::IsolationUnavailable
            .because(format!("the sandbox could not prove its confinement: {reason}"))
            .advise("nothing was run; `tideyard doctor` shows what this host can enforce"))
    }

    async fn next_control_message(&self) -> Option<ToHost> {
        tokio::time::timeout(GUEST_PATIENCE, async { self.0.control.lock().await.next().await })
            .await
            .ok()?
            .ok()
    }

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

    pub(crate) fn toolchains(&self) -> impl Iterator<Item = (&Path, &'static str)> {
        self.0.layout.toolchains.iter().map(|(path, kind)| (path.as_path(), *kind))
    }

    pub(crate) fn protected_paths(&self) -> impl Iterator<Item = std::path::PathBuf> {
        self.0.layout.view.protected().map(|path| self.inside(path))
    }

    /// Where commands see a path of the host's, if they see it at all.
    pub(crate) fn inside(&self, real: &Path) -> std::path::PathBuf {
        self.0.layout.inside(real)
    }

    pub(crate) fn shows(&self, real: &Path) -> bool {
        self.0.layout.view.shows(real)
    }

    pub(crate) fn enforcement(&self) -> backend::Enforcement {
        self.0.instance.enforcement()
    }

    /// A path as a caller wrote it, made absolute. No shell sees it, so `~` is expanded here.
    pub(crate) fn resolve(&self, path: &Path) -> std::path::PathBuf {
        path.strip_prefix("~").map_or_else(|_| self.workspace().join(path), |rest| self.home().join(rest))
    }

    fn open(&self, request: Request) -> Result<Channel> {
        if self.is_running() {
            self.0.instance.renew()?.iter().for_each(|warning| self.0.notices.add(warning));
        }
        self.0.link.open(request)
    }

    /// Shows a directory of the cache under its own last name, and returns its path inside. Nothing there
    /// can change it; nor may we, since some back ends copy it.
    pub(crate) async fn share(&self, directory: &Path) -> Result<std::path::PathBuf> {
        let mounts = self.0.capabilities.mounts_host;
        let place = if mounts { backend::SHARED.into() } else { self.home().join(".tideyard/shared") };
        let target = place.join(directory.file_name().unwrap_or_default());
        let mut shared = self.0.shared.lock().await;
        if !shared.contains(&target) {
            self.require_running()?;
            let real = directory
                .canonicalize()
                .map_err(|error| crate::Error::io(format!("share {}", directory.display()), error))?;
            match mounts {
                true => self.0.instance.share(&real, &target).await?,
                false => _ = self.push(&real, &target).await?,
            }
            shared.insert(target.clone());
        }
        Ok(target)
    }

    /// Makes a port of the sandbox reachable from the host, and returns the address on its loopback.
    pub async fn expose_port(&self, port: u16) -> Result<std::net::SocketAddr> {
        if port == 0 {
            return Err(crate::Error::invalid("`port` must be from 1 to 65535"));
        }
        self.require_running()?;
        // The kernel picks the host's port, so that a sandbox cannot pose as a well-known service.
        Ok((std::net::Ipv4Addr::LOCALHOST, self.0.gateway.publish(Publication { host_port: 0, port })?)
            .into())
    }

    pub(crate) fn bypasses_gateway(&self) -> bool {
        self.0.bypasses_gateway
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

    /// What the user should know of what has happened since the last call, such as a host that was
    /// denied, or a file planted for the host's git.
    pub async fn take_warnings(&self) -> Vec<String> {
        self.copy_back().await;
        if self.0.git_watch.as_ref().is_none_or(|watch| watch.try_lock().is_ok_and(|it| it.is_current())) {
            return self.pending_warnings();
        }
        // The sandbox decides how much there is to read, so keep that off the runtime's thread.
        let this = self.clone();
        tokio::task::spawn_blocking(move || this.check_repository()).await.unwrap_or_default();
        self.pending_warnings()
    }

    /// The same, for a caller that may block.
    pub(crate) fn check_now(&self) -> Vec<String> {
        self.check_repository();
        self.pending_warnings()
    }

    fn check_repository(&self) {
        if let Some(mut watch) = self.0.git_watch.as_ref().map(lock).filter(|watch| !watch.is_current()) {
            watch.check().iter().for_each(|warning| self.0.notices.add(warning));
        }
    }

    fn pending_warnings(&self) -> Vec<String> {
        if let Some(file) = self.0.layout.unclaimed_config.as_ref().filter(|file| file.exists()) {
            let file = file.display();
            self.0.notices.add(&format!(
                "{file} was made, and Tideyard would take its settings in other workspaces: check it"
            ));
        }
        self.0.notices.take()
    }

    /// Kills every process in the sandbox, and removes what it does not keep.
    pub async fn close(&self) {
        self.end("it was closed").await;
    }

    /// Like [`Self::close`], for a process that is about to exit. It does not wait for the kernel to take
    /// the namespaces apart, which takes as long as a short command does.
    pub(crate) async fn leave(&self, command_ended: bool) {
        let is_quiet = command_ended && !self.0.gateway.carries_traffic();
        if !(self.0.instance.can_be_left() && (is_quiet || self.end_processes().await)) {
            return self.close().await;
        }
        self.0.link.end("it was closed");
        *lock(&self.0.storage) = None;
        std::mem::forget(self.clone());
    }

    /// Has the guest kill every process, and lets what they sent go out. Returns whether it did.
    async fn end_processes(&self) -> bool {
        if !self.is_running() {
            return false;
        }
        self.0.jobs.doom_all();
        self.0.control.lock().await.sender().send(&ToGuest::Shutdown);
        let answer = tokio::time::timeout(SHUTDOWN_PATIENCE, self.next_control_message()).await;
        if self.0.gateway.carries_traffic() {
            self.0.gateway.drain().await;
        }
        answer == Ok(Some(ToHost::Closed))
    }

    /// `reason` completes "the sandbox is not running: ...".
    pub(crate) async fn end(&self, reason: &str) {
        if tokio::time::timeout(LAST_COPY_PATIENCE, self.copy_back()).await.is_err() {
            self.0
                .notices
                .add("the sandbox took too long to send the workspace's last changes, and they are lost");
        }
        if self.0.gateway.carries_traffic() {
            self.end_processes().await;
        }
        self.0.gateway.stop();
        self.0.link.end(reason);
        self.0.instance.terminate().await;
        self.0.jobs.clear();
        // Whoever else is ending it waits here too, so that none returns before the directories are gone.
        let storage = self.0.storage.clone();
        let remove = move || *lock(&storage) = None;
        if self.0.storage.try_lock().is_ok_and(|it| !it.as_ref().is_some_and(Storage::has_scratch)) {
            remove();
        } else {
            let _ = tokio::task::spawn_blocking(remove).await;
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.link.end("it was dropped");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Command;

    #[tokio::test]
    async fn a_shared_directory_is_readable_and_not_writable() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("note"), "hello").unwrap();
        let sandbox = Sandbox::launch(&Policy::builder().build().unwrap()).await.unwrap();
        let inside = sandbox.share(directory.path()).await.unwrap();
        assert_eq!(sandbox.share(directory.path()).await.unwrap(), inside);

        let script = "cat $1/note; touch $1/new || touch $1/../new || echo ' refused'";
        let output = sandbox.run(Command::shell(script).arg(&inside)).await.unwrap();
        assert_eq!(output.stdout, b"hello refused\n");
    }
}
