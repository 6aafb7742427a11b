//! The Kubernetes back end: one pod for each sandbox, and one exec stream to its guest.

mod access;
mod api;
mod exec;
mod gate;
mod guest;
mod lease;
mod manifest;
mod network;
mod plugin;
mod pod;
mod startup;
mod status;

use std::time::Duration;

use super::guest_program::Program;
use super::{
    Backend, BoxFuture, Capabilities, Finding, GuestConfig, Interception, Isolation, Launch, Launched,
    Status, remote, seccomp,
};
use crate::error::{ErrorCode, Result};
use crate::guest::wire::Claim;
use crate::policy::Policy;
use access::Access;
use api::{Api, CLAIMS, NETWORK_POLICIES, PODS};
use lease::Lease;
use manifest::Plan;
use pod::Pod;

const DOCTOR_TIMEOUT: Duration = Duration::from_secs(5);
/// Where pods share a user, the kernel's limit counts the processes of all of them on the node.
const SHARED_SLACK: u32 = 16_384;

pub(super) struct Kubernetes;

impl Backend for Kubernetes {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            name: "kubernetes",
            isolation: Isolation::Container,
            level: "container",
            mechanisms: "a pod at the `restricted` security level, with seccomp and no service-account token",
            lends_descriptors: false,
            shows_host: false,
            mounts_host: false,
            in_place: false,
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

    fn launch(&self, launch: Launch) -> BoxFuture<'_, Result<Launched>> {
        Box::pin(start(launch))
    }
}

async fn start(Launch { policy, spec, id, progress, .. }: Launch) -> Result<Launched> {
    let program = Program::for_policy(&policy)?;
    let (lease, job, owner) = Lease::take(&policy).await?;
    let (api, pod) = (&job.api, Pod::claim(lease, job.clone())?);
    let (name, architecture) = (&pod.name, program.architecture);
    let wanted = manifest::pod(Plan { policy: &policy, name, id: &id, owner, architecture })?;
    network::refuse_unless_allowed(&network::cover(api, &wanted).await?, &policy)?;
    for volume in policy.mounts.values() {
        // A quota would refuse the claim before anything said that it exists.
        if api.get(CLAIMS, &manifest::claim_name(volume)).await?.is_none() {
            api.create(CLAIMS, &manifest::claim(volume)).await?;
        }
    }
    api.create(PODS, &wanted).await?;
    let progress = progress.unwrap_or_else(|| std::sync::Arc::new(crate::progress::announce));
    let running = startup::running(api, name, &policy, &progress).await?;

    let script =
        format!("{}\n{}", guest::delivery_script(program.bytes.len()), network::proof_script(&running));
    let output = pod.guest.run(&script, &program.bytes, &policy).await?;
    let verdict = network::prove(&pod.guest, &running, output, &policy, &progress).await?;
    // Again, since admission may have added labels, and a pull may have taken long.
    let gap = network::review(api, &running).await?.or(verdict.gap);
    network::refuse_unless_allowed(&gap, &policy)?;

    let (reader, mut writer, variables) = remote::connect(pod.guest.clone()).await?;
    if gap.is_none() {
        writer = gate::after(network::recheck(api.clone(), running), writer);
    }
    spec(Some(manifest::image_variables(variables)))?;
    let notice = match &gap {
        Some(gap) => Some(format!("the sandbox's network is open, whatever hosts are allowed: {gap}")),
        None => {
            verdict.reaches_node.then(|| "this cluster lets the sandbox reach ports of its own node".into())
        }
    };
    Ok(Launched {
        reader,
        writer,
        guest_config: guest_config(&policy, &program),
        interception: Interception { is_open: gap.is_some(), ..Interception::default() },
        notices: notice.into_iter().collect(),
        instance: Box::new(pod),
    })
}

fn guest_config(policy: &Policy, guest: &Program) -> GuestConfig {
    let mut guest_config = remote::guest_config(policy);
    guest_config.claims.push(Claim::Capabilities { at_most: 0 });
    if guest.is_for_our_architecture() {
        let extras = seccomp::Extras { no_set_id: true, no_affinity: false };
        guest_config.filter = seccomp::encode(&seccomp::compile(extras));
        guest_config.claims.push(Claim::SyscallFilter);
    }
    if manifest::shares_user(policy) {
        guest_config.process_slack = SHARED_SLACK;
    }
    guest_config
}

/// Makes nothing, so whether the network is closed shows only at a launch.
pub(super) async fn finding() -> Finding {
    let answer = async {
        let policy = Policy::builder().build()?;
        let api = Api::new(Access::of(&policy)?.load(&policy).await?.into()).await?.hasty();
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
