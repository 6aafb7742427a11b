//! Pausing, resuming and removing stored sandboxes, for a caller or at a deadline.
//!
//! Each change is made in the sandbox's turn, and is on the disk before it is acknowledged.
//!
//! A pause copies no files. Under `Policy::kept`, the directories that would be scratch space lie in the server's state
//! directory, and a resume is an ordinary launch on them, with the first request's checks.
//!
//! `--disk` counts from each cold start. A sandbox whose guest has crashed is listed as paused, as after a restart.
//! What expires while no server runs is deleted at the next start of any of the user's servers, or by
//! `tideyard clean`.

use std::sync::Arc;

use axum::http::StatusCode;
use jiff::Timestamp;

use super::Server;
use super::create::narrow;
use super::instance::Instance;
use super::record::{Record, later, until};
use super::reply::{Refusal, Reply};
use super::state::{Kind, sweep_images};
use super::stored::{StoredSandbox, Turn};
use crate::audit::WarningKind;
use crate::e2b_wire::control::{Change, Network, PauseMode};
use crate::error::{Error, Result};
use crate::image::Image;
use crate::policy::Backend;
use crate::sandbox::Sandbox;
use crate::sync::{lock, on_thread};

pub const DEFAULT_TIMEOUT: u32 = 300;
pub const COLD_STARTS: &str = "filesystem-only pauses and reboots";

pub struct Resumed {
    pub was_paused: bool,
    /// Set if it has lost processes that nobody asked it to lose.
    pub warning: Option<String>,
}

impl Server {
    /// Offers a sandbox to callers, and keeps its deadlines.
    pub(super) fn adopt(self: &Arc<Self>, record: Record) -> Arc<StoredSandbox> {
        let sandbox = Arc::new(StoredSandbox::new(record));
        lock(&self.sandboxes).insert(sandbox.id.clone(), sandbox.clone());
        self.creations.remember(&sandbox);
        let (server, watched) = (self.clone(), sandbox.clone());
        tokio::spawn(async move { server.keep_deadlines(&watched).await });
        sandbox
    }

    /// Gives a sandbox its processes, and records their metrics until they end.
    pub(super) fn attach(self: &Arc<Self>, sandbox: &Arc<StoredSandbox>, instance: Arc<Instance>) {
        *lock(&sandbox.instance) = Some(instance.clone());
        let (server, sandbox) = (self.clone(), sandbox.clone());
        tokio::spawn(async move {
            let link = instance.session.sandbox().link();
            tokio::select! {
                () = link.ended() => {}
                never = instance.metrics.record(&instance) => never,
            }
            let Ok(turn) = sandbox.turn().await else { return };
            if !lock(&sandbox.instance).as_ref().is_some_and(|it| Arc::ptr_eq(it, &instance)) {
                return;
            }
            // A crash of the guest or of an engine must not cost the files.
            if server.has_local_files && !link.not_running().to_string().ends_with(Sandbox::STOPPED) {
                server.stop(&sandbox, &turn, Sandbox::CLOSED).await;
            } else {
                server.remove_or_warn(&sandbox, &turn, Sandbox::CLOSED).await;
            }
        });
    }

    pub(super) async fn save(&self, record: &Record) -> Result<()> {
        if !self.has_local_files && record.backend == self.backend() {
            return Ok(());
        }
        let (state, record) = (self.state.clone(), record.clone());
        on_thread(move || state.write(Kind::Sandboxes, &record.id, &record)).await
    }

    async fn commit(&self, sandbox: &StoredSandbox, _: &Turn<'_>, record: Record) -> Result<()> {
        self.save(&record).await.map(|()| _ = sandbox.record.send_replace(record.into()))
    }

    /// Changes what is only in the record.
    pub(super) async fn amend(
        &self,
        sandbox: &StoredSandbox,
        change: impl FnOnce(&mut Record) -> Reply<()>,
    ) -> Reply<StatusCode> {
        let (turn, mut record) = (sandbox.turn().await?, Record::clone(&sandbox.record()));
        change(&mut record)?;
        self.commit(sandbox, &turn, record).await?;
        Ok(StatusCode::NO_CONTENT)
    }

    /// Replaces the rules for what goes out, and keeps those for what comes in.
    pub(super) async fn update_network(&self, sandbox: &StoredSandbox, update: Network) -> Reply<()> {
        let (turn, before) = (sandbox.turn().await?, sandbox.record());
        let mut record = Record::clone(&before);
        record.requested.allow_internet_access = update.allow_internet_access;
        let network = record.requested.network.get_or_insert_default();
        *network = Network {
            allow_public_traffic: network.allow_public_traffic,
            expose_localhost_ports: network.expose_localhost_ports,
            https_ports: network.https_ports.take(),
            mask_request_host: network.mask_request_host.take(),
            allow_internet_access: None,
            ..update
        };
        let instance = sandbox.instance();
        let policy = instance.as_ref().map_or(self.fleet.policy(), |it| it.session.policy());
        let rules = self.network_rules(&record.requested, policy)?;
        super::egress_proxy::check(record.requested.network.as_ref(), &policy.network).await?;
        self.commit(sandbox, &turn, record).await?;
        if let Some(Err(error)) = instance.as_ref().map(|it| narrow(&it.session, rules)) {
            self.commit(sandbox, &turn, Record::clone(&before)).await?;
            return Err(error.into());
        }
        Ok(())
    }

    fn backend(&self) -> &'static str {
        crate::choice::Choice::name(self.fleet.policy().provider.backend)
    }

    /// With root, a container has files of its own, which go with it.
    fn keeps_all_files(&self) -> bool {
        let policy = self.fleet.policy();
        self.has_local_files && (policy.provider.backend == Backend::Native || !policy.allow_root)
    }

    pub(super) fn require_all_files_kept(&self, feature: &str) -> Reply<()> {
        if self.keeps_all_files() {
            return Ok(());
        }
        let (backend, root) = (self.backend(), if self.has_local_files { " with --allow-root" } else { "" });
        Err(Refusal::unsupported(format!(
            "{feature} on {backend}{root}, where files would go with the processes"
        )))
    }

    pub(super) async fn pause(&self, sandbox: &StoredSandbox, mode: PauseMode) -> Reply<()> {
        let (turn, before) = (sandbox.turn().await?, sandbox.record());
        if before.pause.is_some() {
            return Err(Refusal::new(
                StatusCode::CONFLICT,
                format!("the sandbox {} is paused already", sandbox.id),
            ));
        }
        if mode == PauseMode::Filesystem {
            self.require_all_files_kept(COLD_STARTS)?;
        }
        let paused = Record { pause: Some(mode), end: Timestamp::now(), ..Record::clone(&before) };
        self.commit(sandbox, &turn, paused).await?;
        if let Err(error) = self.suspend(sandbox, &turn, mode).await {
            self.commit(sandbox, &turn, Record::clone(&before)).await?;
            return Err(failed(sandbox, error));
        }
        Ok(())
    }

    async fn suspend(&self, sandbox: &StoredSandbox, turn: &Turn<'_>, mode: PauseMode) -> Result<()> {
        match (mode, sandbox.instance()) {
            (PauseMode::Full, Some(instance)) => instance.freeze().await?,
            _ => self.stop(sandbox, turn, "it was paused, with only its files").await,
        }
        Ok(())
    }

    /// Ends its processes, and keeps its files.
    async fn stop(&self, sandbox: &StoredSandbox, _: &Turn<'_>, reason: &str) {
        if let Some(instance) = sandbox.detach() {
            let _uploads = instance.hold_uploads().await;
            self.end(&instance, reason).await;
            self.keep_log(sandbox, &instance);
        }
    }

    /// Returns once its place in the fleet is free.
    async fn end(&self, instance: &Instance, reason: &str) {
        instance.session.end(reason).await;
        // This fails only if the fleet has let go of it long ago.
        let _ = self.fleet.terminate(instance.session.id()).await;
    }

    /// Leaves it running for at least `timeout` seconds. The rest of `change` is for one that is paused.
    pub(super) async fn resume(
        self: &Arc<Self>,
        sandbox: &Arc<StoredSandbox>,
        timeout: u32,
        change: &Change,
    ) -> Reply<Resumed> {
        let (turn, mut record) = (sandbox.turn().await?, Record::clone(&sandbox.record()));
        let (was_paused, reboots) = (sandbox.running().is_none(), change.memory == Some(false));
        if let Some(instance) = sandbox.instance().filter(|_| !(was_paused && reboots)) {
            let differs = |wanted: Option<u32>, now| wanted.is_some_and(|wanted| wanted != now);
            if was_paused
                && (differs(change.cpu_count, record.cpu_count)
                    || differs(change.memory_mb, record.memory_mb))
            {
                return Err(Refusal::unsupported(
                    "changing the cores or memory of live processes, only with a reboot",
                ));
            }
            record.run_for(timeout);
            self.commit(sandbox, &turn, record).await?;
            instance.thaw().await.map_err(|error| failed(sandbox, error))?;
            return Ok(Resumed { was_paused, warning: None });
        }
        if sandbox.instance().is_some() {
            self.require_all_files_kept(COLD_STARTS)?;
        }
        self.stop(sandbox, &turn, "it was rebooted").await;
        let warning = (!reboots && record.pause != Some(PauseMode::Filesystem)).then(|| self.losses());
        record.requested.cpu_count = change.cpu_count.or(record.requested.cpu_count);
        record.requested.memory_mb = change.memory_mb.or(record.requested.memory_mb);
        let instance = self.cold_start(&mut record).await.map_err(|refusal| {
            // The SDKs would take a 404, as for its template, to mean that the sandbox is gone.
            let status =
                if refusal.status == StatusCode::NOT_FOUND { StatusCode::CONFLICT } else { refusal.status };
            Refusal::new(
                status,
                format!("the sandbox keeps its files, and cannot resume: {}", refusal.message),
            )
        })?;
        record.run_for(timeout);
        if let Err(error) = self.commit(sandbox, &turn, record).await {
            self.end(&instance, Sandbox::CLOSED).await;
            return Err(error.into());
        }
        warning.iter().for_each(|it| instance.session.notices().add(WarningKind::Files, it));
        self.attach(sandbox, instance);
        Ok(Resumed { was_paused, warning })
    }

    fn losses(&self) -> String {
        let kept = if self.keeps_all_files() { "its files" } else { "its home, /workspace and /tmp" };
        format!(
            "this sandbox was interrupted, as by a restart of the server: it has {kept}, but its processes are gone, \
             and with them the variables of `run_code`"
        )
    }

    /// Launches a stored sandbox, perhaps under another ceiling than it was made under.
    async fn cold_start(self: &Arc<Self>, record: &mut Record) -> Reply<Arc<Instance>> {
        if !self.has_local_files || record.backend != self.backend() {
            let message =
                format!("it ran on the back end {}, and this server has {}", record.backend, self.backend());
            return Err(Refusal::new(StatusCode::CONFLICT, message));
        }
        let instance = self.launch(record, None).await?;
        let allowed_end = instance.session.policy().limits.lifetime.map(|it| later(record.started, it));
        record.latest_end = record.latest_end.into_iter().chain(allowed_end).min();
        match record.latest_end.map(until) {
            Some(left) if left.is_zero() => {
                self.end(&instance, Sandbox::CLOSED).await;
                return Err(Refusal::new(
                    StatusCode::FORBIDDEN,
                    "it is older than the operator's --lifetime",
                ));
            }
            Some(left) => instance.session.lifetime().shorten(left),
            None => {}
        }
        Ok(instance)
    }

    /// Before any traffic: resumes a sandbox that asked for that, and refuses for another that is paused.
    pub(super) async fn wake(self: &Arc<Self>, sandbox: &Arc<StoredSandbox>) -> Reply<Arc<Instance>> {
        let record = sandbox.record();
        if sandbox.running().is_none() && record.auto_resumes() && record.pause != Some(PauseMode::Filesystem)
        {
            let timeout = record.requested.timeout.unwrap_or_default().max(DEFAULT_TIMEOUT);
            // In a task of its own, so that a client that gives up does not leave it half done.
            let (server, woken) = (self.clone(), sandbox.clone());
            let resumed =
                tokio::spawn(async move { server.resume(&woken, timeout, &Change::default()).await });
            if let Err(refusal) = resumed.await.map_err(Error::internal)? {
                return Err(Refusal::gone(&sandbox.id, &format!(": {}", refusal.message)));
            }
        }
        let why = if sandbox.exists() { ": it is paused, and connecting resumes it" } else { "" };
        sandbox.running().ok_or_else(|| Refusal::gone(&sandbox.id, why))
    }

    pub(super) async fn kill(self: &Arc<Self>, sandbox: &StoredSandbox) -> Reply<()> {
        Ok(self.remove(sandbox, &sandbox.turn().await?, "it was terminated").await?)
    }

    /// The record goes first, so that a crash leaves only files that the next server will remove. The
    /// processes end even if it cannot be removed.
    async fn remove(self: &Arc<Self>, sandbox: &StoredSandbox, _: &Turn<'_>, reason: &str) -> Result<()> {
        let forgotten = self.state.remove(Kind::Sandboxes, &sandbox.id);
        sandbox.removed.cancel();
        self.creations.forget(sandbox);
        if let Some(instance) = sandbox.detach() {
            self.end(&instance, reason).await;
        }
        lock(&self.sandboxes).remove(&sandbox.id);
        forgotten?;
        self.state.remove_files(&sandbox.id).await;
        self.sweep_volumes();
        let image = lock(&sandbox.image).take();
        if image.is_some_and(Image::release) {
            sweep_images().await;
        }
        Ok(())
    }

    async fn remove_or_warn(self: &Arc<Self>, sandbox: &StoredSandbox, turn: &Turn<'_>, reason: &str) {
        self.remove(sandbox, turn, reason).await.unwrap_or_else(crate::operator::warn);
    }

    /// Returns once the sandbox has been removed.
    async fn keep_deadlines(self: &Arc<Self>, sandbox: &StoredSandbox) {
        let mut changes = sandbox.record.subscribe();
        loop {
            let due = {
                let record = changes.borrow_and_update();
                record.expiry().into_iter().chain(record.next_pause()).min()
            };
            tokio::select! {
                () = sandbox.removed.cancelled() => return,
                _ = changes.changed() => continue,
                () = tokio::time::sleep(due.map(until).unwrap_or_default()), if due.is_some() => {}
            }
            let Ok(turn) = sandbox.turn().await else { return };
            let record = sandbox.record();
            if record.has_expired() {
                let reason = match record.pause {
                    _ if record.expiry() == record.latest_end => "its lifetime expired",
                    Some(_) => "it was paused for longer than it was to be kept",
                    None => "it reached its timeout",
                };
                self.remove_or_warn(sandbox, &turn, reason).await;
            } else if record.next_pause().is_some_and(|it| until(it).is_zero()) {
                self.pause_on_timeout(sandbox, &turn).await;
            }
        }
    }

    /// Nothing is written, since a later server works out the same from the record.
    async fn pause_on_timeout(self: &Arc<Self>, sandbox: &StoredSandbox, turn: &Turn<'_>) {
        let record = sandbox.record();
        let mode = PauseMode::keeping_memory(record.requested.auto_pause_memory);
        sandbox.record.send_replace(Record { pause: Some(mode), ..Record::clone(&record) }.into());
        if self.suspend(sandbox, turn, mode).await.is_err() {
            let reason = "it reached its timeout, and could not be paused";
            match self.has_local_files {
                true => self.stop(sandbox, turn, reason).await,
                false => self.remove_or_warn(sandbox, turn, reason).await,
            }
        }
    }
}

/// A sandbox that has ended during the call is reported as not found.
fn failed(sandbox: &StoredSandbox, error: Error) -> Refusal {
    if sandbox.instance().is_some() {
        error.into()
    } else {
        Refusal::no_sandbox(&sandbox.id, &format!(": {error}"))
    }
}
