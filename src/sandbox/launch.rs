//! From a policy to a sandbox that has proved its confinement.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::git_guard::{Audience, Finisher, GitGuard};
use super::place::Place;
use super::{GUEST_TIMEOUT, Inner, Sandbox, jobs, lifetime, mirror, reserve};
use crate::audit::{Notices, WarningKind};
use crate::backend::{self, Backend, Interception};
use crate::error::{ErrorCode, Result};
use crate::gateway::Gateway;
use crate::guest::wire::{Blob, Setup, ToGuest, ToHost};
use crate::policy::Policy;

impl Sandbox {
    /// Starts a sandbox, and returns once it has proved its confinement.
    pub async fn launch(policy: &Policy) -> Result<Self> {
        Self::launch_in(Place::make(&*backend::select(policy)?, policy, None, None).await?).await
    }

    pub(super) async fn launch_in(place: Place) -> Result<Self> {
        let sandbox = Self::occupy(place)?;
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
        Self::occupy(Place::make(backend, policy, lent, None).await?)
    }

    /// Tells the guest its variables and its guest_config.
    fn occupy(mut place: Place) -> Result<Self> {
        let Place { id, policy, capabilities, audit, layout, control, guest_config, interception, .. } =
            place;
        let (link, notices) = (place.link.take(), Notices::default());
        place.notices.iter().for_each(|notice| notices.add(WarningKind::Isolation, notice));
        let audit = match place.instance.secrets() {
            [] => audit,
            secrets => audit.hiding(secrets),
        };
        let Interception { is_bypassed: bypasses_gateway, keeps_plain_http, is_open, .. } = interception;
        let leads_to_gateway = |name: &OsStr| {
            let is_for_http = || ["http_proxy", "no_proxy"].iter().any(|it| name.eq_ignore_ascii_case(it));
            !bypasses_gateway || (keeps_plain_http && is_for_http())
        };
        let gateway = Gateway::start(&policy.network, interception, &link, &audit, &notices)
            .inspect_err(|_| link.end("it could not start"))?;
        let git_guard = place.git.map(|plan| {
            let (notices, audit, workspace) = (notices.clone(), audit.clone(), layout.host_workspace.clone());
            let audience = Audience { notices, audit, workspace, tells_operator: !place.one_command };
            GitGuard::start(plan, place.instance.take_broker_socket(), audience)
        });
        let (git_guard, orders) =
            git_guard.transpose().inspect_err(|_| link.end("it could not start"))?.unzip();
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
                        .filter(|(name, _)| leads_to_gateway(name) && !policy.env.contains_key(name)),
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
            memory: policy.limits.memory.filter(|_| guest_config.watches_memory),
            resources: reserve::resources(&policy, &layout, capabilities),
            descriptor_limit: crate::host::descriptor_limit(),
            claims: guest_config.claims,
            forgoes_privileges: guest_config.forgoes_privileges,
            host_sockets: guest_config.host_sockets,
            process_slack: guest_config.process_slack,
            filter: Blob(guest_config.filter),
            notify: guest_config.notify,
            account: guest_config.account,
        };
        control.sender().send(&ToGuest::Setup { setup });
        let sandbox = Self(Arc::new(Inner {
            id,
            lifetime: lifetime::Lifetime::new(policy.limits.lifetime),
            policy: policy.clone(),
            capabilities,
            layout,
            link,
            control: control.into(),
            jobs: jobs::Table::default(),
            python: Default::default(),
            checkpoints: Default::default(),
            bypasses_gateway,
            has_open_network: is_open,
            mirror: policy
                .workspace
                .as_ref()
                .filter(|_| !capabilities.mounts_host)
                .map(|it| mirror::Mirror::new(&it.real)),
            shared: Default::default(),
            writing: Default::default(),
            git_guard: git_guard.map(Finisher),
            notices,
            audit,
            gateway,
            instance: place.instance,
            storage: Arc::new(Some(place.storage).into()),
        }));
        sandbox.start_timer();
        orders.into_iter().for_each(|it| it.follow(Arc::downgrade(&sandbox.0), sandbox.0.link.clone()));
        sandbox.0.gateway.accept_from_guest();
        policy.publish.iter().try_for_each(|it| sandbox.0.gateway.publish(*it).map(drop))?;
        Ok(sandbox)
    }

    pub(crate) async fn proved(&self) -> Result<()> {
        let reason = match self.next_control_message().await {
            Some(ToHost::Ready) => return Ok(()),
            _ if self.has_expired() => return Err(self.0.link.not_running()),
            Some(ToHost::Refused { reason }) => reason,
            _ if !self.is_running() => format!("its guest did not answer ({})", self.0.link.not_running()),
            _ => "its guest did not answer".into(),
        };
        Err(ErrorCode::IsolationUnavailable
            .because(format!("the sandbox could not prove its confinement: {reason}"))
            .advise("nothing was run; `tideyard doctor` shows what this host can enforce"))
    }

    pub(super) async fn next_control_message(&self) -> Option<ToHost> {
        tokio::time::timeout(GUEST_TIMEOUT, async { self.0.control.lock().await.next().await })
            .await
            .ok()?
            .ok()
    }
}
