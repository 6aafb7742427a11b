//! The E2B back end: a client of the API that E2B, and `tideyard serve`, offer.

mod agent;
mod api;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use super::guest_program::Program;
use super::remote::{self, Egress};
use super::{
    Backend, BoxFuture, Capabilities, Enforcement, Finding, Instance, Interception, Isolation, Launch,
    Launched, Status, finish_on_own_thread,
};
use crate::e2b_wire::control::{Network, NewSandbox};
use crate::error::{ErrorCode, Result};
use crate::policy::Policy;
use crate::policy::image::Base;
use crate::progress::{announce, when_slow};
use agent::Agent;
use api::{Address, Api};

/// How long a sandbox outlives a Tideyard that was killed, at most.
const LEASE_SECONDS: u32 = 180;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(45);
/// The machine's own kernel and agent need memory too.
const SYSTEM_MEBIBYTES: u64 = 256;

pub(super) struct E2b(Address);

impl E2b {
    pub fn new(policy: &Policy) -> Self {
        Self(Address::of(policy))
    }

    async fn start(&self, Launch { policy, spec, id, .. }: Launch) -> Result<Launched> {
        let (api, guest, egress) =
            (Api::new(self.0.clone())?, Program::for_policy(&policy)?, Egress::of(&policy));
        let wanted = wanted(&policy, &egress)?;
        let tell = || announce(format!("waiting for E2B to make a sandbox from `{}`", wanted.template_id));
        let sandbox = Arc::new(when_slow(api.create(&wanted, &id), tell).await?);
        let agent = Agent { api, sandbox };
        let instance = Running {
            renewal: AbortOnDropHandle::new(tokio::spawn(renew(agent.clone()))),
            agent: agent.clone(),
            is_deleted: false.into(),
        };
        agent.deliver(&guest.bytes, remote::directories(&policy)).await?;
        let (reader, writer, variables) = remote::connect(agent).await?;
        spec(Some(variables))?;
        Ok(Launched {
            reader,
            writer,
            duties: remote::duties(&policy),
            instance: Box::new(instance),
            interception: Interception { is_bypassed: egress != Egress::Nothing, ..Interception::default() },
            notices: Vec::new(),
        })
    }
}

/// Nothing is asked of the service, since `doctor` should cost nothing and tell nobody.
pub(super) fn finding() -> Finding {
    let address = Policy::builder().build().map(|policy| Address::of(&policy));
    match address.and_then(|address| address.key().map(drop).map(|()| address)) {
        Ok(address) => Finding::ok("e2b", format!("E2B_API_KEY is set, for {} (not contacted)", address.api)),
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
            shows_host: false,
            mounts_host: false,
            in_place: false,
            has_volumes: false,
            builds_images: false,
            has_runtimes: false,
            has_gpus: false,
            has_gpu_models: false,
        }
    }

    fn launch(&self, launch: Launch) -> BoxFuture<'_, Result<Launched>> {
        Box::pin(self.start(launch))
    }
}

/// Variables are left out: they may be secrets, and travel over the guest's stream.
fn wanted(policy: &Policy, egress: &Egress) -> Result<NewSandbox> {
    if let Some(cpus) = policy.limits.cpus.filter(|cpus| cpus.fract() != 0.0) {
        return Err(ErrorCode::Unsupported
            .because(format!("the e2b back end cannot honour {cpus} CPUs (--cpus, or a launch's `cpu`)"))
            .advise("give a whole number"));
    }
    let mut network = Network { allow_public_traffic: Some(false), ..Network::default() };
    if let Egress::Names(names) = egress {
        (network.allow_out, network.deny_out) = (Some(names.clone()), Some(vec!["0.0.0.0/0".into()]));
    }
    let mebibytes = |bytes: u64| {
        (bytes.div_ceil(1 << 20) + SYSTEM_MEBIBYTES).next_multiple_of(2).try_into().unwrap_or(u32::MAX)
    };
    Ok(NewSandbox {
        template_id: if let Base::Named(name) = &policy.image.base { name.clone() } else { "base".into() },
        timeout: Some(LEASE_SECONDS),
        metadata: [("tideyard".into(), env!("CARGO_PKG_VERSION").into())].into(),
        cpu_count: policy.limits.cpus.map(|cpus| cpus as u32),
        memory_mb: policy.limits.memory.map(mebibytes),
        allow_internet_access: Some(*egress != Egress::Nothing),
        network: Some(network),
        ..NewSandbox::default()
    })
}

/// A renewal that fails has three more chances. If the sandbox goes, its stream says so.
async fn renew(Agent { api, sandbox }: Agent) {
    loop {
        tokio::time::sleep(RENEWAL_INTERVAL).await;
        let _ = api.set_timeout(&sandbox.sandbox_id, LEASE_SECONDS).await;
    }
}

struct Running {
    agent: Agent,
    renewal: AbortOnDropHandle<()>,
    is_deleted: AtomicBool,
}

impl Running {
    async fn delete(&self, api: &Api) {
        self.renewal.abort();
        if self.is_deleted.load(Ordering::Relaxed) {
            return;
        }
        let id = &self.agent.sandbox.sandbox_id;
        if let Err(error) = api.delete(id).await {
            crate::progress::announce(format!(
                "warning: {error}; the sandbox {id} ends by itself within {LEASE_SECONDS} s"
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
