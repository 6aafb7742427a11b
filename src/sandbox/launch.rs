//! The second half of a launch: from a running guest to a sandbox that has proved its confinement.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Instant;

use super::git_guard::{Audience, GitGuard};
use super::{GUEST_TIMEOUT, Inner, Sandbox, WarmSandbox, hiding, reserve};
use crate::audit::{Notices, WarningKind};
use crate::backend::{self, Interception};
use crate::error::{Error, ErrorCode, Result};
use crate::gateway::Gateway;
use crate::guest::wire::{Blob, Setup, ToGuest, ToHost};
use crate::policy::Config;

impl Sandbox {
    /// Returns once it has proved its confinement. A caller's sandbox needs more, and is a
    /// [`Session`](crate::session::Session).
    pub async fn launch(config: Config) -> Result<Self> {
        let warm = WarmSandbox::start(&*backend::select(&config)?, config, None, Default::default()).await?;
        let sandbox = Self::begin(warm).await?;
        sandbox.proved().await.map(|()| sandbox)
    }

    /// Starts the gateway and the git guards, and sends the guest its config. Requests may be sent at once,
    /// since the guest refuses them all unless [`Self::proved`] succeeds.
    pub async fn begin(mut warm: WarmSandbox) -> Result<Self> {
        let WarmSandbox { id, config, plan, env, control, guest_config, interception, .. } = warm;
        let (policy, link, notices) = (config.policy.clone(), warm.link.take(), Notices::default());
        warm.notices.iter().for_each(|notice| notices.add(WarningKind::Isolation, notice));
        if let Some(news) = warm.storage.take_news() {
            notices.add(WarningKind::Files, &news);
            // A server's warnings go to its caller, and `wrap` prints its own.
            if !warm.is_alone && policy.home.name.is_none() {
                crate::operator::warn(news);
            }
        }
        plan.warnings.iter().for_each(|warning| notices.add(WarningKind::Files, warning));
        warm.audit.diagnostics.hide(warm.instance.secrets());
        let audit = match warm.instance.secrets() {
            [] => warm.audit,
            secrets => warm.audit.hiding(secrets),
        };
        let Interception { is_bypassed: bypasses_gateway, keeps_plain_http, is_open, .. } = interception;
        let handover = interception.handover.as_ref().map(|(_, inside)| inside.clone());
        let leads_to_gateway = |name: &OsStr| {
            let is_for_http = || ["http_proxy", "no_proxy"].iter().any(|it| name.eq_ignore_ascii_case(it));
            !bypasses_gateway || (keeps_plain_http && is_for_http())
        };
        #[cfg(feature = "secrets")]
        let unmade = warm
            .certificates
            .as_ref()
            .filter(|_| !bypasses_gateway && !guest_config.has_files)
            .map(|it| it.files());
        let give_up = |_: &Error| link.end("it could not start");
        let gateway = Gateway::start(
            &policy,
            #[cfg(feature = "secrets")]
            warm.certificates,
            interception,
            &link,
            &audit,
            &notices,
        )
        .inspect_err(give_up)?;
        let hiding = hiding::start(&plan, &*warm.instance, &link, control.sender(), &notices)
            .await
            .inspect_err(give_up)?;
        let git_guard = plan.git.clone().map(|mut git| {
            git.rules.iter_mut().for_each(|it| it.index_filter = hiding.as_ref().map(|it| it.index_filter()));
            let (notices, audit, workspace) = (notices.clone(), audit.clone(), plan.host_workdir.clone());
            let audience = Audience { notices, audit, workspace, tells_operator: !warm.is_alone };
            GitGuard::start(git, warm.instance.take_broker_socket(), audience)
        });
        let (git_guard, orders) = git_guard.transpose().inspect_err(give_up)?.unzip();
        // An image's proxy settings must not beat the gateway's, though the operator's may.
        let proxies = gateway.variables().into_iter();
        let proxies = proxies.filter(|(name, _)| leads_to_gateway(name) && !policy.env.contains_key(name));
        let seeds = plan.seeds.iter().map(|(path, bytes)| (plan.home.join(path), Blob(bytes.clone())));
        let mut variables = env.clone();
        variables.extend(proxies);
        #[cfg(feature = "secrets")]
        let seeds = {
            if !bypasses_gateway {
                gateway.add_trust(&mut variables, &policy.env);
            }
            seeds.chain(unmade.into_iter().flatten().map(|(path, bytes)| (path, Blob(bytes.to_vec()))))
        };
        let setup = Setup {
            env: variables.into_iter().collect(),
            ports: gateway.guest_ports(),
            handover,
            agent_socket: plan.ssh_agent.as_ref().map(|it| it.inside.clone()),
            workdir: plan.workdir.clone(),
            seeds: seeds.collect(),
            max_processes: policy.limits.processes,
            memory_is_limited: policy.limits.memory.is_some(),
            memory: policy.limits.memory.filter(|_| guest_config.watches_memory),
            resources: reserve::resources(&plan),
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
            config,
            plan,
            env,
            capabilities: warm.capabilities,
            link,
            control: control.into(),
            is_shutting_down: false.into(),
            is_frozen: false.into(),
            #[cfg(feature = "images")]
            callers_packages: Default::default(),
            commands: 0.into(),
            activity: Default::default(),
            bypasses_gateway,
            has_open_network: is_open,
            granted: warm.granted,
            hiding,
            shared: Default::default(),
            writing: Default::default(),
            git_guard: git_guard.map(Arc::new),
            notices,
            audit,
            gateway,
            instance: warm.instance,
            storage: Arc::new(Some(warm.storage).into()),
        }));
        orders.into_iter().for_each(|it| it.follow(sandbox.downgrade(), sandbox.0.link.clone()));
        sandbox.0.gateway.accept_from_guest();
        sandbox
            .plan()
            .ssh_agent
            .iter()
            .for_each(|it| sandbox.0.gateway.forward_ssh_agent(it.on_host.clone()));
        policy.publish.iter().try_for_each(|it| sandbox.0.gateway.publish(*it).map(drop))?;
        Ok(sandbox)
    }

    pub async fn proved(&self) -> Result<()> {
        let began = Instant::now();
        let reason = match self.next_control_message().await {
            Some(ToHost::Ready) => {
                let diagnostics = self.diagnostics().clone();
                diagnostics.step("handshake and proof", began);
                diagnostics.start_or_end(format_args!("started on {}", self.capabilities().name));
                self.0.link.on_end(move |reason| diagnostics.start_or_end(format_args!("ended: {reason}")));
                return Ok(());
            }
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
