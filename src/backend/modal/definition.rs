//! From a plan to the sandbox that Modal is asked for.

use std::path::Path;
use std::time::Duration;

use super::api::Api;
use super::messages::{
    GPUConfig, ObjectCreationType, OidcSubjectVersion, Resources, Sandbox, SecretGetOrCreateRequest,
    VolumeGetOrCreateRequest, VolumeMount, control,
};
use super::{guest, network};
use crate::backend::remote::{self, Egress};
use crate::error::{Error, ErrorCode, Result, suggestion};
use crate::plan::Plan;
use crate::policy::{Gpus, Policy, SHELF_LIFE};

const GPU_TYPES: [&str; 9] = ["T4", "L4", "A10G", "A100-40GB", "A100-80GB", "L40S", "H100", "H200", "B200"];
const LONGEST_LIFE: Duration = Duration::from_secs(24 * 3600);
/// Modal's clock starts before ours, and the workspace's last changes come back after ours has run out.
const SPARE_TIME: Duration = Duration::from_secs(300);
/// For a sandbox whose guest was kept from ending it. Ours is never idle, since the stream is a command.
const IDLE_SECONDS: u32 = 180;
/// The guest should find a command over its limit before Modal ends the whole sandbox for it.
const SPARE_MEBIBYTES: u64 = 256;

pub(super) fn check_limits(policy: &Policy) -> Result<()> {
    gpus(&policy.gpus)?;
    if policy.limits.lifetime.is_some_and(|lifetime| lifetime > LONGEST_LIFE) {
        return Err(ErrorCode::Unsupported
            .because("the modal back end cannot honour a --lifetime of more than 24 hours")
            .advise(format!("give at most {}", LONGEST_LIFE.as_secs())));
    }
    Ok(())
}

pub(super) fn check_volumes(plan: &Plan) -> Result<()> {
    let [workspace, home] = remote::directories(plan);
    for (path, name) in &plan.volumes {
        if path == Path::new("/root") {
            return Err(Error::invalid("Modal mounts no volume at /root; pick another path"));
        }
        let others = || plan.volumes.iter().filter(|(other, _)| *other != path);
        if others().any(|(_, other)| other == name) {
            return Err(Error::invalid(format!(
                "Modal cannot mount the volume `{name}` twice; keep one path"
            )));
        }
        let overlaps = |other: &&Path| other.starts_with(path) || path.starts_with(other);
        // A copy of the host's files must not be mixed up with a volume's.
        let taken =
            (others().map(|(other, _)| other.as_path()).chain(plan.project.as_ref().map(|_| workspace)))
                .find(overlaps)
                .or(Some(home).filter(|it| it.starts_with(path)));
        if let Some(taken) = taken {
            let (path, taken) = (path.display(), taken.display());
            return Err(Error::invalid(format!(
                "nothing can be mounted at {path}, since {taken} is in use; pick another path"
            )));
        }
    }
    Ok(())
}

fn gpus(Gpus { count, model }: &Gpus) -> Result<Option<GPUConfig>> {
    let choices = GPU_TYPES.join(", ");
    match (model.as_deref().map(|it| it.trim().to_uppercase()), *count) {
        (None, 0) => Ok(None),
        (None, _) => {
            Err(Error::invalid(format!("on Modal, `gpu_count` needs a `gpu_type`; pick one of {choices}")))
        }
        (Some(_), 0) => Err(Error::invalid("a `gpu_type` contradicts a `gpu_count` of 0; drop one of them")),
        (Some(gpu_type), count) if GPU_TYPES.contains(&gpu_type.as_str()) => {
            Ok(Some(GPUConfig { count, gpu_type }))
        }
        (Some(other), _) => {
            let other = format!("{other:.32}");
            Err(Error::invalid(format!(
                "`gpu_type` cannot be {other:?}: expected one of {choices}{}",
                suggestion(&other, GPU_TYPES)
            )))
        }
    }
}

/// All but the image. The policy's variables are left out: they may be secrets, and travel over the
/// guest's stream.
pub(super) async fn sandbox(api: &Api, plan: &Plan, egress: &Egress, may_be_warm: bool) -> Result<Sandbox> {
    let limits = plan.limits;
    let memory_mb = limits.memory.map_or(0, |bytes| bytes.div_ceil(1 << 20) + SPARE_MEBIBYTES);
    let memory_mb = memory_mb.try_into().unwrap_or(u32::MAX);
    let milli_cpu = limits.cpus.map_or(0, |cpus| (cpus * 1000.0).round() as u32);
    // Its clock also runs while a warm sandbox waits for a user.
    let spare = if may_be_warm { SHELF_LIFE + SPARE_TIME } else { SPARE_TIME };
    let lifetime = limits.lifetime.map_or(LONGEST_LIFE, |it| (it + spare).min(LONGEST_LIFE));
    Ok(Sandbox {
        entrypoint_args: guest::main_process(plan),
        image_id: String::new(),
        secret_ids: secrets(api, plan).await?,
        resources: Some(Resources {
            memory_mb,
            memory_mb_max: memory_mb,
            milli_cpu,
            milli_cpu_max: milli_cpu,
            gpu_config: gpus(&plan.gpus)?,
        }),
        timeout_secs: lifetime.as_secs() as u32,
        idle_timeout_secs: Some(IDLE_SECONDS),
        volume_mounts: volumes(api, plan).await?,
        network_access: Some(network::access(egress)),
        outbound_policy: network::routes(egress),
        oidc_subject_version: OidcSubjectVersion::V2.into(),
    })
}

async fn secrets(api: &Api, plan: &Plan) -> Result<Vec<String>> {
    let mut ids = Vec::new();
    for name in &plan.provider.modal.secrets {
        let request = SecretGetOrCreateRequest {
            deployment_name: name.clone(),
            environment_name: api.account.environment.clone(),
        };
        let remedy = "check --modal-secret and MODAL_ENVIRONMENT, or make it with `modal secret create`";
        let reply = api.call(control::SecretGetOrCreate, &request).await;
        let failed = |status| api.failed_to_find(&format!("find the secret `{name}`"), &status, remedy);
        ids.push(reply.map_err(failed)?.secret_id);
    }
    Ok(ids)
}

async fn volumes(api: &Api, plan: &Plan) -> Result<Vec<VolumeMount>> {
    let mut mounts = Vec::new();
    for (path, name) in &plan.volumes {
        let request = VolumeGetOrCreateRequest {
            deployment_name: name.clone(),
            environment_name: api.account.environment.clone(),
            object_creation_type: ObjectCreationType::CreateIfMissing.into(),
        };
        let reply = api.call(control::VolumeGetOrCreate, &request).await;
        mounts.push(VolumeMount {
            volume_id: reply.map_err(|it| api.failed(&format!("open the volume `{name}`"), &it))?.volume_id,
            mount_path: path.to_string_lossy().into(),
            allow_background_commits: true,
        });
    }
    Ok(mounts)
}
