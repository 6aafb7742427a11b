//! The Docker and Podman back ends, over the Engine API that both serve.
//!
//! The guest is the container's PID 1, and its stream is the container's stdin and stdout. The engine
//! closes that stdin when our connection ends, however we end; the guest then exits, and the engine
//! removes the container.

mod api;
mod attach;
mod build;
mod context;
mod credentials;
mod engine;
mod gpus;
mod image;
mod instance;
mod limits;
mod mounts;
mod service;
mod settings;
mod syntax;

use std::sync::Arc;
use std::time::Instant;

use super::guest_program::Program;
use super::replaced::Replaceable;
use super::{Backend, BoxFuture, Capabilities, Finding, Interception, Isolation, Launch, Launched};
use crate::error::{Error, ErrorCode, Result};
use crate::plan::{Plan, Rootfs, Workspace};
use crate::policy::image::Recipe;
use crate::policy::paths::Untrusted;
use crate::policy::{Config, Provider};
use crate::progress::Progress;
use api::{target, text};
use attach::attach;
use engine::Engine;
use instance::{Cleanup, Container, Running};
use mounts::{BROKER_SOCKET, HANDOVER_SOCKET, Stage};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Docker,
    Podman,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::Podman => "podman",
        }
    }

    /// An engine that is missing is no fault of the host's. None is started, since Podman would leave its
    /// storage, a mount and a process behind.
    pub async fn finding(self) -> Finding {
        let answer = async {
            let engine = Engine::listening(self, None).await?.ok_or_else(|| {
                ErrorCode::BackendUnavailable
                    .because("no podman service is listening")
                    .advise("where Podman is installed, --backend podman starts a private one")
            })?;
            let version = engine.version_text().await?;
            let rootless = if engine.is_rootless { ", rootless" } else { "" };
            Ok::<_, Error>(format!("version {version}{rootless}, answers at {}", engine.url))
        };
        match answer.await {
            Ok(detail) => Finding::ok(self.name(), detail),
            Err(error) => Finding::from_error(self.name(), super::Status::Absent, &error),
        }
    }
}

/// One engine, and what it takes to reach that.
#[derive(Clone)]
pub(super) struct Containers {
    kind: Kind,
    provider: Provider,
    untrusted: Untrusted,
}

impl Containers {
    pub fn new(kind: Kind, config: &Config) -> Self {
        Self { kind, provider: config.policy.provider.clone(), untrusted: config.policy.untrusted() }
    }

    async fn connect(&self) -> Result<Engine> {
        Engine::connect(self.kind, self.provider.runtime.as_deref(), &self.untrusted).await
    }

    async fn start(&self, plan: &Plan, Launch { id, progress, diagnostics, .. }: Launch) -> Result<Launched> {
        let began = Instant::now();
        let program = Program::of(&plan.provider)?;
        let engine = self.connect().await?;
        let resources = limits::wanted(plan, gpus::request(&engine, plan).await?);
        let began = diagnostics.step("connect", began);
        // Also after `prepare`: the image may have been removed since, or its tag moved.
        let image = image::obtain(&engine, &plan.image, &self.untrusted, &progress).await?;
        let began = diagnostics.step("image", began);
        image.check_architecture(&program)?;
        let mounts = [plan.mounts.clone(), engine.hide_socket(plan)].concat();
        let ids = settings::ids(&engine, plan);
        let replaceable = Replaceable::among(&mounts);
        let stage = Stage::new(plan, &mounts, &program, ids)?;
        let broker_socket = plan.brokered.as_ref().map(|_| stage.listen_at(BROKER_SOCKET)).transpose();
        let broker_socket = broker_socket.map_err(|error| Error::io("listen for the git broker", error))?;
        // Without it, connections go over the stream, which is only slower.
        let handover = plan.network.is_on().then(|| stage.listen_at(HANDOVER_SOCKET).ok()).flatten();
        let handover = handover.map(|listener| (listener, HANDOVER_SOCKET.into()));
        let binds = stage.binds(self.kind)?;
        let wanted = settings::container(self.kind, plan, &image, binds, ids, &id, &resources);
        let name = format!("tideyard-{}", crate::host::random_hex(6)?);
        let container = Container::claim(engine, name, plan.allow_root);
        let (engine, name) = (&container.engine, &container.name);
        let _cleanup = Cleanup::start(&container, &stage.hosts_guest())?;

        let create = target("/containers/create", &[("name", name.as_str())]);
        let created = engine.api.post(&create, Some(&wanted));
        created.await.map_err(|error| engine.failed("create the container", error))?;
        let began = diagnostics.step("create", began);
        let inspect = format!("/containers/{name}/json");
        let (given, streams) =
            tokio::join!(engine.api.get_fields::<limits::Inspected>(&inspect), attach(engine, name));
        let given = given.map_err(|error| engine.failed("inspect the container", error))?;
        let given = &given.host_config;
        limits::check_runtime(engine, plan, given)?;
        // Podman sets up a container's devices when it is attached to, and Docker when it starts.
        let explain = |error| gpus::explain(engine, plan, error);
        let (mut reader, writer) = streams.map_err(explain)?;
        let started = engine.api.post(&format!("/containers/{name}/start"), None).await;
        started.map_err(|error| explain(engine.failed("start the container", error)))?;
        let found = limits::reported(&mut reader).await?;
        diagnostics.step("start", began);
        let enforced = limits::verify(engine, plan, &resources, given, &found)?;

        Ok(Launched {
            reader,
            writer,
            variables: image.variables,
            guest_config: settings::guest_config(plan, &program, ids, &enforced),
            interception: Interception { handover, ..Interception::default() },
            notices: stage.notices.clone(),
            instance: Box::new(Running { container, stage, enforced, replaceable, broker_socket }),
        })
    }
}

impl Backend for Containers {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            name: self.kind.name(),
            isolation: Isolation::Container,
            level: "container",
            mechanisms: "a container without a network, with no-new-privileges and seccomp",
            lends_descriptors: false,
            rootfs: Rootfs::Image,
            workspace: Workspace::Mounted,
            has_volumes: true,
            builds_images: true,
            has_runtimes: true,
            has_gpus: true,
            has_gpu_models: false,
        }
    }

    fn prepare(&self, image: &Recipe, progress: Progress) -> Option<BoxFuture<'static, Result<()>>> {
        let (this, image) = (self.clone(), image.clone());
        Some(Box::pin(async move {
            image::obtain(&this.connect().await?, &image, &this.untrusted, &progress).await.map(drop)
        }))
    }

    #[cfg(feature = "images")]
    fn stored_image(
        &self,
        recipe: &Recipe,
        _: Progress,
    ) -> Option<BoxFuture<'static, Result<crate::image::Image>>> {
        let found = super::stored::for_engine(recipe, self.kind.name()).transpose()?;
        Some(Box::pin(async { found.map(|(snapshot, _)| snapshot) }))
    }

    /// The container must run on our own kernel, and not on gVisor's or in Docker Desktop's machine.
    fn has_room_for_broker(&self) -> BoxFuture<'_, bool> {
        let runtime = self.provider.runtime.as_deref();
        // Podman takes longer than a launch to say the same.
        let docker_agrees = async move || {
            let info = self.connect().await.ok()?.api.get("/info").await.ok()?;
            let is_our_kernel =
                text(&info["KernelVersion"]).as_bytes() == rustix::system::uname().release().to_bytes();
            Some(is_our_kernel && (runtime.is_some() || limits::shares_kernel(text(&info["DefaultRuntime"]))))
        };
        Box::pin(async move {
            self.may_have_broker() && (self.kind == Kind::Podman || docker_agrees().await == Some(true))
        })
    }

    fn may_have_broker(&self) -> bool {
        super::native::has_room_for_broker()
            && self.provider.runtime.as_deref().is_none_or(limits::shares_kernel)
            && Program::of(&self.provider).is_ok_and(|guest| guest.is_for_our_architecture())
    }

    fn launch<'a>(&'a self, plan: &'a Arc<Plan>, launch: Launch) -> BoxFuture<'a, Result<Launched>> {
        Box::pin(self.start(plan, launch))
    }
}
