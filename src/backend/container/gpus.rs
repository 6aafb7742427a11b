//! Asks each engine for GPUs in the form that it takes.

use serde_json::{Value, json};

use super::Kind;
use super::engine::Engine;
use crate::error::{Error, ErrorCode, Result};
use crate::plan::Plan;

/// Earlier ones drop a request without a word, and no Podman shows its devices before the start.
const PODMAN_WITH_CDI: (u32, u32) = (5, 4);

/// Docker takes a count. Podman takes only names of the Container Device Interface (CDI).
pub(super) async fn request(engine: &Engine, plan: &Plan) -> Result<Option<Value>> {
    let request = match (plan.gpus.count, engine.kind) {
        (0, _) => return Ok(None),
        (count, Kind::Docker) => json!({"Count": count, "Capabilities": [["gpu"]]}),
        (count, Kind::Podman) if engine.version().await? >= PODMAN_WITH_CDI => {
            let names = Vec::from_iter((0..count).map(|index| format!("nvidia.com/gpu={index}")));
            json!({"Driver": "cdi", "DeviceIDs": names})
        }
        (_, Kind::Podman) => {
            return Err(ErrorCode::Unsupported
                .because("this podman ignores `gpu_count`")
                .advise("use Podman 5.4 or later, or docker"));
        }
    };
    Ok(Some(request))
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
