//! A sandbox before it is anybody's: its guest runs, has been told nothing, and takes no request.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::ID_BYTES;
use super::layout::{GitPlan, Layout, Storage};
use crate::audit::Audit;
use crate::backend::{Backend, Capabilities, GuestConfig, Instance, Interception, Launch, Launched};
use crate::error::{ErrorCode, Result};
use crate::link::{Channel, Link};
use crate::policy::Policy;
use crate::progress::Progress;

pub(super) struct Place {
    pub id: String,
    pub policy: Arc<Policy>,
    pub capabilities: Capabilities,
    pub one_command: bool,
    pub audit: Audit,
    pub layout: Layout,
    pub git: Option<GitPlan>,
    pub link: Idle,
    pub control: Channel,
    pub guest_config: GuestConfig,
    pub interception: Interception,
    pub notices: Vec<String>,
    // In this order: the processes must be gone before their directories are removed.
    pub instance: Box<dyn Instance>,
    pub storage: Storage,
}

/// Ends the link, unless a sandbox takes it over.
pub(super) struct Idle {
    link: Link,
    is_taken: bool,
}

impl Idle {
    pub fn take(mut self) -> Link {
        self.is_taken = true;
        self.link.clone()
    }
}

impl Drop for Idle {
    fn drop(&mut self) {
        if !self.is_taken {
            self.link.end("it was not used");
        }
    }
}

impl Place {
    /// [`Sandbox::begin`](super::Sandbox::begin) explains `lent`.
    pub async fn make(
        backend: &dyn Backend,
        policy: &Policy,
        lent: Option<[Option<OwnedFd>; 3]>,
        progress: Option<Progress>,
    ) -> Result<Self> {
        let id = format!("sb{}", crate::host::random_hex((ID_BYTES - 2) / 2)?);
        // First, so that the log exists to be protected, and to be left out of a checkpoint.
        let audit = Audit::open(policy)?.about(&id);
        super::checkpoints::before_first_run(policy).await?;
        let (policy, capabilities) = (Arc::new(policy.for_backend(backend)?), backend.capabilities());
        let (built, mut laid_out) = tokio::sync::oneshot::channel();
        let (one_command, for_layout) = (lent.is_some(), policy.clone());
        let writes_host = policy.workspace.is_some() || !policy.writable_roots.is_empty();
        let has_broker = writes_host && backend.has_room_for_broker(&policy).await;
        let spec = Box::new(move |image| {
            let parts = Layout::build(&for_layout, image, capabilities, has_broker)?;
            let spec = parts.0.spec(lent.unwrap_or_default());
            built
                .send(parts)
                .map(|()| spec)
                .map_err(|_| ErrorCode::SandboxNotRunning.because("the launch was cancelled"))
        });
        let launch = Launch { policy: policy.clone(), spec, id: id.clone(), one_command, progress };
        let Launched { reader, writer, guest_config, instance, interception, notices } =
            backend.launch(launch).await?;
        let (layout, storage, git) =
            laid_out.try_recv().map_err(|error| ErrorCode::Internal.because(error))?;
        let (link, control) = Link::start(reader, writer);
        Ok(Self {
            id,
            policy,
            capabilities,
            one_command,
            audit,
            layout,
            git,
            link: Idle { link, is_taken: false },
            control,
            guest_config,
            interception,
            notices,
            instance,
            storage,
        })
    }

    /// Adds what [`Request::for_place`](crate::policy::Request::for_place) has left out of `whole`.
    pub fn complete(mut self, whole: &Policy) -> Result<Self> {
        let policy = Arc::make_mut(&mut self.policy);
        policy.env.clone_from(&whole.env);
        policy.secrets.clone_from(&whole.secrets);
        policy.requested_packages.clone_from(&whole.requested_packages);
        self.layout.env.extend(whole.env.clone());
        self.audit = Audit::open(whole)?.about(&self.id);
        Ok(self)
    }

    pub fn is_up(&self) -> bool {
        self.link.link.is_up()
    }

    pub async fn discard(self) {
        drop(self.link);
        self.instance.terminate().await;
    }
}
