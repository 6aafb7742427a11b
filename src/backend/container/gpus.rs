//! Asks each engine for GPUs in the form that it takes.

use bollard::models::DeviceRequest;

use super::Kind;
use super::engine::Engine;
use crate::error::{Error, ErrorCode, Result};
use crate::plan::Plan;

/// Earlier ones drop a request without a word, and no Podman shows its devices before the start.
const PODMAN_WITH_CDI: (u32, u32) = (5, 4);

/// Docker takes a count. Podman takes only names of the Container Device Interface (CDI).
pub(super) async fn requests(engine: &Engine, plan: &Plan) -> Result<Option<Vec<DeviceRequest>>> {
    let request = match (plan.gpus.count, engine.kind) {
        (0, _) => return Ok(None),
        (count, Kind::Docker) => DeviceRequest {
            count: Some(count.into()),
            capabilities: Some(vec![vec!["gpu".into()]]),
            ..DeviceRequest::default()
        },
        (count, Kind::Podman) if engine.version().await? >= PODMAN_WITH_CDI => DeviceRequest {
            driver: Some("cdi".into()),
            device_ids: Some((0..count).map(|index| format!("nvidia.com/gpu={index}")).collect()),
            ..DeviceRequest::default()
        },
        (_, Kind::Podman) => {
            return Err(ErrorCode::Unsupported
                .because("this podman ignores `gpu_count`")
                .advise("use Podman 5.4 or later, or docker"));
        }
    };
    Ok(Some(vec![request]))
}

/// Adds the remedy for a container that did not start.
pub(super) fn explain(engine: &Engine, plan: &Plan, error: Error) -> Error {
    match (plan.gpus.count, engine.kind) {
        (0, _) => error,
        (_, Kind::Docker) => error
            .advise("`gpu_count` needs an engine that is set up for GPUs, as by NVIDIA's container toolkit"),
        (_, Kind::Podman) => error
            .advise("`gpu_count` needs that many GPUs in a CDI file, as `nvidia-ctk cdi generate` writes"),
    }
}
