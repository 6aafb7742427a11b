//! The Kubernetes back end: one pod for each sandbox, and one exec stream to its guest.
//!
//! These limits for 10,000 sandboxes follow from the design, and were not measured:
//!
//! - Each stream is a connection through an API server and a kubelet, with a heartbeat every 10 s. When an API server
//!   restarts, all of its streams come back at once, and have 60 s for it. Several API servers spread that load.
//! - A launch takes about ten API requests, and a stock scheduler places some 50 pods a second.
//! - A kubelet takes 110 pods by default, so it takes 91 nodes. Each pod has two processes of the guest's, and one
//!   for the stream.
//! - The server has a descriptor for each sandbox and each open connection of the gateway's, and holds up to 4 MiB
//!   for each stream that is behind. All streams pass through its one thread.

mod access;
mod api;
mod connector;
mod exec;
mod guest;
mod lease;
mod manifest;
mod network;
mod plugin;
mod pod;
mod startup;
mod status;

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::guest_program::Program;
use super::{
    Backend, BoxFuture, Capabilities, Finding, GuestConfig, Interception, Isolation, Launch, Launched,
    Status, remote, seccomp,
};
use crate::error::{ErrorCode, Result};
use crate::guest::wire::Claim;
use crate::plan::{Plan, Rootfs, Workspace};
use crate::policy::Config;
use access::Access;
use api::{Api, CLAIMS, NETWORK_POLICIES, PODS};
use lease::Lease;
use pod::Pod;

const DOCTOR_TIMEOUT: Duration = Duration::from_secs(5);
/// Where pods share a user, the kernel's limit counts the processes of all of them on the node.
const SHARED_SLACK: u32 = 16_384;

/// What is wrong with the kubeconfig is told at a launch.
pub(super) struct Kubernetes(Result<Access>);

impl Kubernetes {
    pub fn new(config: &Config) -> Self {
        Self(Access::of(config))
    }
}

impl Backend for Kubernetes {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            name: "kubernetes",
            isolation: Isolation::Container,
            level: "container",
            mechanisms: "a pod at the `restricted` security level, with seccomp and no service-account token",
            lends_descriptors: false,
            rootfs: Rootfs::Image,
            workspace: Workspace::Copied,
            has_volumes: true,
            builds_images: false,
            has_runtimes: true,
            has_gpus: true,
            has_gpu_models: true,
        }
    }

    fn queues_launches(&self) -> bool {
        true
    }

    fn launch<'a>(&'a self, plan: &'a Arc<Plan>, launch: Launch) -> BoxFuture<'a, Result<Launched>> {
        Box::pin(async { start(self.0.clone()?, plan, launch).await })
    }
}

async fn start(
    access: Access,
    plan: &Plan,
    Launch { id, progress, diagnostics, .. }: Launch,
) -> Result<Launched> {
    let began = Instant::now();
    let program = Program::of(&plan.provider)?;
    let (lease, job, owner) = Lease::take(access, plan).await?;
    let (api, mut pod) = (&job.api, Pod::claim(lease, job.clone())?);
    let (name, architecture) = (&pod.name, program.architecture);
    let wanted = manifest::pod(plan, name, &id, owner, architecture)?;
    network::refuse_unless_allowed(&network::cover(api, &wanted).await?, plan)?;
    for volume in plan.volumes.values() {
        // A quota would refuse the claim before anything said that it exists.
        if api.get(CLAIMS, &manifest::claim_name(volume)).await?.is_none() {
            api.create(CLAIMS, &manifest::claim(volume)).await?;
        }
    }
    api.create(PODS, &wanted).await?;
    let began = diagnostics.step("create", began);
    let running = startup::running(api, name, plan, &progress).await?;
    let began = diagnostics.step("start", began);

    let script =
        format!("{}\n{}", guest::delivery_script(program.bytes.len()), network::proof_script(&running));
    let output = pod.guest.run(&script, &program.bytes, plan).await?;
    let verdict = network::prove(&pod.guest, &running, output, plan, &progress).await?;
    // Again, since admission may have added labels, and a pull may have taken long.
    let gap = network::review(api, &running).await?.or(verdict.gap);
    network::refuse_unless_allowed(&gap, plan)?;
    diagnostics.step("network check", began);

    let (reader, writer, variables) = remote::connect(pod.guest.clone()).await?;
    pod.proved_closed = gap.is_none().then_some(running);
    let notice = match &gap {
        Some(gap) => Some(format!("the sandbox's network is open, whatever hosts are allowed: {gap}")),
        None => {
            verdict.reaches_node.then(|| "this cluster lets the sandbox reach ports of its own node".into())
        }
    };
    Ok(Launched {
        reader,
        writer,
        variables: manifest::image_variables(variables),
        guest_config: guest_config(plan, &program),
        interception: Interception { is_open: gap.is_some(), ..Interception::default() },
        notices: notice.into_iter().collect(),
        instance: Box::new(pod),
    })
}

fn guest_config(plan: &Plan, guest: &Program) -> GuestConfig {
    let mut guest_config = remote::guest_config(plan);
    guest_config.claims.push(Claim::Capabilities { at_most: 0 });
    if guest.is_for_our_architecture() {
        let extras = seccomp::Extras { no_set_id: true, no_affinity: false, nesting: None };
        guest_config.filter = seccomp::encode(&seccomp::compile(extras));
        guest_config.claims.push(Claim::SyscallFilter);
    }
    if manifest::shares_user(plan) {
        guest_config.process_slack = SHARED_SLACK;
    }
    guest_config
}

/// Makes nothing, so whether the network is closed shows only at a launch.
pub(super) async fn finding() -> Finding {
    let answer = async {
        let api = Api::new(Access::of(&Config::builder().build()?)?.load(&Default::default()).await?.into())
            .await?
            .without_retries();
        let found = format!("answers at {}, for the namespace {}", api.config.cluster_url, api.namespace());
        match api.list(NETWORK_POLICIES, None).await {
            Err(error) if error.code() == ErrorCode::PermissionDenied => {
                Ok(Finding::from_error("kubernetes", Status::Warn, &error))
            }
            other => other.map(|_| Finding::ok("kubernetes", found)),
        }
    };
    let silence = || {
        ErrorCode::BackendUnavailable.because("the API server does not answer").advise("check the kubeconfig")
    };
    let answer = tokio::time::timeout(DOCTOR_TIMEOUT, answer).await.unwrap_or_else(|_| Err(silence()));
    answer.unwrap_or_else(|error| Finding::from_error("kubernetes", Status::Absent, &error))
}
