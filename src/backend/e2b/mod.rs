//! The E2B back end: a client of the API that E2B, and `tideyard serve`, offer.

mod agent;
mod api;
mod lease;
mod size;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use tokio_util::task::AbortOnDropHandle;

use super::guest_program::Program;
use super::remote::{self, Egress};
use super::{
    Backend, BoxFuture, Capabilities, Enforcement, Finding, Instance, Interception, Isolation, Launch,
    Launched, Status, finish_on_own_thread,
};
use crate::e2b_wire::control::{Network, NewSandbox, Sandbox};
use crate::error::{ErrorCode, Result};
use crate::plan::{Plan, Rootfs, Workspace};
use crate::policy::image::Base;
use crate::policy::{Config, Credentials};
use crate::progress::Progress;
use agent::Agent;
use api::{Address, Api};
use lease::Deadline;
use size::Size;

pub(super) struct E2b(Address);

impl E2b {
    pub fn new(config: &Config) -> Self {
        Self(Address::of(&config.credentials))
    }

    async fn start(&self, plan: &Plan, Launch { id, diagnostics, .. }: Launch) -> Result<Launched> {
        let (api, guest, size) =
            (Api::new(self.0.clone())?, Program::of(&plan.provider)?, Size::of(&plan.limits)?);
        // E2B gets no list of names. With one it opens 8.8.8.8 on every port, so any name could be looked up.
        let is_open = Egress::of(plan) == Egress::Public;
        let wanted = wanted(plan, is_open);
        let (waiting, began) =
            (format!("waiting for E2B to make a sandbox from `{}`", wanted.template_id), Instant::now());
        let sandbox =
            Arc::new(Progress::default().when_slow(&waiting, create(&api, &wanted, size, &id)).await?);
        diagnostics.step("create", began);
        let deadline = Deadline::default();
        let renewal = lease::renew(api.clone(), sandbox.sandbox_id.clone(), deadline.clone());
        let agent = Agent { api, sandbox, deadline };
        let instance = Running {
            renewal: AbortOnDropHandle::new(tokio::spawn(renewal)),
            agent: agent.clone(),
            is_deleted: false.into(),
            has_warned: false.into(),
        };
        let notices = match &*agent.sandbox {
            _ if size == Size::default() => Vec::new(),
            // Older servers ignore a size, and give the machine's only when it is looked up.
            Sandbox { cpu_count: 0, sandbox_id, .. } => {
                size.compare(&agent.api.detail(sandbox_id).await?.sandbox, &wanted.template_id)?
            }
            given => size.compare(given, &wanted.template_id)?,
        };
        agent.deliver(&guest.bytes, remote::directories(plan)).await?;
        let (reader, writer, variables) = remote::connect(agent).await?;
        Ok(Launched {
            reader,
            writer,
            variables,
            guest_config: remote::guest_config(plan),
            instance: Box::new(instance),
            interception: Interception { is_bypassed: is_open, ..Interception::default() },
            notices,
        })
    }
}

/// Nothing is asked of the service, since `doctor` should cost nothing and tell nobody.
pub(super) fn finding() -> Finding {
    let address = Address::of(&Credentials::default());
    match address.key() {
        Ok(_) => Finding::ok("e2b", format!("E2B_API_KEY is set, for {} (not contacted)", address.api)),
        Err(error) => Finding::from_error("e2b", Status::Absent, &error),
    }
}

impl Backend for E2b {
    fn capabilities(&self) -> Capabilities {
        let (isolation, level, mechanisms) = match self.0.is_e2b_itself() {
            true => (Isolation::MicroVm, "microvm", "a microVM of E2B's"),
            false => (Isolation::Unknown, "unknown", "whatever the server at E2B_API_URL or E2B_DOMAIN uses"),
        };
        Capabilities {
            name: "e2b",
            isolation,
            level,
            mechanisms,
            lends_descriptors: false,
            rootfs: Rootfs::Image,
            workspace: Workspace::Copied,
            has_volumes: false,
            builds_images: false,
            has_runtimes: false,
            has_gpus: false,
            has_gpu_models: false,
        }
    }

    fn launch<'a>(&'a self, plan: &'a Arc<Plan>, launch: Launch) -> BoxFuture<'a, Result<Launched>> {
        Box::pin(self.start(plan, launch))
    }
}

/// Variables are left out: they may be secrets, and travel over the guest's stream.
fn wanted(plan: &Plan, has_internet: bool) -> NewSandbox {
    NewSandbox {
        template_id: if let Base::Named(name) = &plan.image.base { name.clone() } else { "base".into() },
        timeout: Some(lease::SECONDS),
        metadata: [("tideyard".into(), env!("CARGO_PKG_VERSION").into())].into(),
        allow_internet_access: Some(has_internet),
        network: Some(Network { allow_public_traffic: Some(false), ..Network::default() }),
        ..NewSandbox::default()
    }
}

/// A request that gets a 400 has made nothing. If the size was not its fault, the last try fails alike.
async fn create(api: &Api, wanted: &NewSandbox, size: Size, id: &str) -> Result<Sandbox> {
    let sized = |size: Size| NewSandbox { cpu_count: size.cpus, memory_mb: size.mebibytes, ..wanted.clone() };
    let mut outcome = api.create(&sized(size), id).await;
    for (number, fallback) in size.fallbacks().into_iter().enumerate() {
        if outcome.as_ref().is_err_and(|error| error.code() == ErrorCode::InvalidArgument) {
            // An idempotency key stands for one body.
            outcome = api.create(&sized(fallback), &format!("{id}-{number}")).await;
        }
    }
    outcome
}

struct Running {
    agent: Agent,
    renewal: AbortOnDropHandle<()>,
    is_deleted: AtomicBool,
    has_warned: AtomicBool,
}

impl Running {
    async fn delete(&self, api: &Api) {
        self.renewal.abort();
        if self.is_deleted.load(Ordering::Relaxed) {
            return;
        }
        let id = &self.agent.sandbox.sandbox_id;
        if let Err(error) = api.delete(id).await {
            crate::operator::warn(format!(
                "{error}; the sandbox {id} ends by itself within {} s",
                lease::SECONDS
            ));
        }
        self.is_deleted.store(true, Ordering::Relaxed);
    }
}

impl Instance for Running {
    fn enforcement(&self) -> Enforcement {
        Enforcement {
            memory: "sampling by the guest, and the machine's size",
            cpus: "the machine's size",
            processes: "sampling by the guest",
        }
    }

    fn renew(&self) -> Result<Vec<String>> {
        let warning = self.agent.deadline.warning();
        Ok(warning.into_iter().filter(|_| !self.has_warned.swap(true, Ordering::Relaxed)).collect())
    }

    fn terminate(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.delete(&self.agent.api))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // A new client, since the old one's connections belong to another runtime.
        if !*self.is_deleted.get_mut()
            && let Ok(api) = Api::new(self.agent.api.address.clone())
        {
            finish_on_own_thread(async || self.delete(&api).await);
        }
    }
}
