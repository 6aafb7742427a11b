//! The first half of a launch: from a policy to a plan, and from that to a running guest.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use super::ID_BYTES;
use super::granted_directories::GrantedDirectories;
use crate::audit::Audit;
use crate::backend::{
    Backend, BoxFuture, Capabilities, GuestConfig, Instance, Interception, Launch, Launched,
};
use crate::error::Result;
#[cfg(feature = "secrets")]
use crate::gateway::opened::Certificates;
use crate::link::{Channel, Link};
use crate::plan::{Plan, Storage, Target, Variables};
use crate::policy::{Config, Policy};
use crate::progress::Progress;
use crate::sync::on_thread;

/// A started sandbox that has no caller yet. Its guest has been told nothing, and takes no request.
pub(crate) struct WarmSandbox {
    pub(super) id: String,
    pub(super) config: Config,
    pub(super) plan: Arc<Plan>,
    pub(super) env: Variables,
    pub(super) capabilities: Capabilities,
    /// It is for one command, and is all that this process does.
    pub(super) is_alone: bool,
    pub(super) audit: Audit,
    pub(super) granted: GrantedDirectories,
    pub(super) link: UnusedLink,
    pub(super) control: Channel,
    pub(super) guest_config: GuestConfig,
    pub(super) interception: Interception,
    pub(super) notices: Vec<String>,
    #[cfg(feature = "secrets")]
    pub(super) certificates: Option<Certificates>,
    // In this order: the processes must be gone before their directories are removed.
    pub(super) instance: Box<dyn Instance>,
    pub(super) storage: Storage,
}

/// Ends the link, unless a sandbox takes it over.
pub(super) struct UnusedLink {
    link: Link,
    is_taken: bool,
}

impl UnusedLink {
    pub fn take(mut self) -> Link {
        self.is_taken = true;
        self.link.clone()
    }
}

impl Drop for UnusedLink {
    fn drop(&mut self) {
        if !self.is_taken {
            self.link.end("it was not used");
        }
    }
}

pub(crate) fn new_id() -> Result<String> {
    Ok(format!("sb{}", crate::host::random_hex((ID_BYTES - 2) / 2)?))
}

impl WarmSandbox {
    /// [`Launch`] explains `lent` and `progress`.
    pub async fn start(
        backend: &dyn Backend,
        config: Config,
        lent: Option<[Option<OwnedFd>; 3]>,
        progress: Progress,
    ) -> Result<Self> {
        let id = config.policy.kept.as_ref().and_then(|it| it.id.clone()).map_or_else(new_id, Ok)?;
        let (policy, capabilities, is_alone) =
            (config.policy.clone(), backend.capabilities(), lent.is_some());
        // Before the plan, so that the log exists to be protected.
        let audit = Audit::for_sandbox(&policy, &id)?;
        let (diagnostics, began) = (&audit.diagnostics, Instant::now());
        let writes_host = policy.workspace.is_some() || !policy.writable_roots.is_empty();
        let has_broker = writes_host && backend.has_room_for_broker().await;
        let target = Target { rootfs: capabilities.rootfs, workspace: capabilities.workspace, has_broker };
        let mut storage = Storage::for_sandbox(&policy, &id);
        #[cfg(feature = "images")]
        if let Some(image) = backend.stored_image(&policy.image, progress.clone()) {
            storage.hold(image.await?);
        }
        #[cfg(feature = "secrets")]
        let certificates = certificates_and_files(&policy);
        let begin = backend.begin(&policy, target, diagnostics);
        let make_plan = move || {
            let mut head_start = begin.map(|begin| begin(is_alone)).transpose();
            let granted = GrantedDirectories::of(&policy);
            let plan = Plan::announcing_overlays(&policy, target, &mut storage, &mut |overlays| {
                head_start.iter_mut().flatten().for_each(|it| it.mount_overlays(overlays));
            })?;
            Ok((Arc::new(plan), granted, storage, head_start?))
        };
        let (plan, granted, storage, head_start) =
            if is_alone { make_plan()? } else { on_thread(make_plan).await? };
        #[cfg(feature = "secrets")]
        let (certificates, files) = certificates.await?;
        #[cfg(not(feature = "secrets"))]
        let files = Vec::new();
        let began = diagnostics.step("plan", began);
        diagnostics.details("mount", &plan.mounts);

        let Launched { reader, writer, variables, guest_config, instance, interception, notices } = backend
            .launch(
                &plan,
                Launch {
                    id: id.clone(),
                    lent,
                    head_start,
                    files,
                    progress,
                    diagnostics: diagnostics.clone(),
                },
            )
            .await?;
        diagnostics.step("back end", began);
        let (link, control) = Link::start(reader, writer);
        Ok(Self {
            id,
            config,
            env: plan.environment(variables),
            plan,
            capabilities,
            is_alone,
            audit,
            granted,
            link: UnusedLink { link, is_taken: false },
            control,
            guest_config,
            interception,
            notices,
            #[cfg(feature = "secrets")]
            certificates,
            instance,
            storage,
        })
    }

    /// Gives it the variables and packages of the caller whose policy is `whole`.
    pub fn assign(mut self, whole: &Policy) -> Result<Self> {
        self.config = self.config.derive(|policy| policy.with_callers_part(whole));
        self.env.extend(whole.env.clone());
        self.audit = Audit::for_sandbox(whole, &self.id)?;
        Ok(self)
    }

    /// See [`Instance::recheck_isolation`].
    pub fn recheck_isolation(&self) -> BoxFuture<'_, Result<()>> {
        self.instance.recheck_isolation()
    }

    pub fn is_up(&self) -> bool {
        self.link.link.is_up()
    }

    pub async fn discard(self) {
        drop(self.link);
        self.instance.terminate().await;
    }
}

/// The work starts at once, so that it goes on beside the plan.
#[cfg(feature = "secrets")]
fn certificates_and_files(
    policy: &Arc<Policy>,
) -> impl Future<Output = Result<(Option<Certificates>, crate::backend::Files)>> + use<> {
    let policy = policy.clone();
    let making = policy.network.opens_any().then(|| {
        crate::sync::start_on_thread(move || {
            let certificates = Certificates::read(&policy)?;
            let files = certificates.files();
            Ok((Some(certificates), files))
        })
    });
    async move {
        let Some(making) = making else { return Ok((None, Vec::new())) };
        making.await
    }
}
