//! What a pod's status says, in words for the caller.

use serde_json::Value;

use super::api::{items, text};

pub(super) const DELETED: &str = "its pod was deleted";

#[derive(Debug, PartialEq)]
pub(super) enum Status {
    Starting,
    Unschedulable(String),
    /// The node keeps trying.
    Failing(String),
    /// The node tries again, after 10 s and then ever more slowly.
    PullFailed(String),
    /// No further try can succeed.
    NoImage(String),
    Running,
    /// This completes "the sandbox is not running: ...".
    Ended(String),
    /// The same, where it is the container's own program that has stopped, with this message.
    Exited(String),
}

impl Status {
    pub fn of(pod: &Value) -> Self {
        let status = &pod["status"];
        let condition = |kind: &str, holds: &str| {
            items(&status["conditions"]).find(|it| it["type"] == kind && it["status"] == holds)
        };
        let container = items(&status["containerStatuses"]).find(|it| it["name"] == super::guest::CONTAINER);
        let state = container.map_or(&Value::Null, |it| &it["state"]);
        let (waiting, terminated) = (&state["waiting"], &state["terminated"]);
        let words = |value: &Value| format!("{:.600}", text(&value["message"]).trim());

        if let Some(disruption) = condition("DisruptionTarget", "True") {
            Self::Ended(format!("its pod was evicted ({})", words(disruption)))
        } else if status["reason"] == "Evicted" {
            Self::Ended(format!("its pod was evicted ({})", words(status)))
        } else if !pod["metadata"]["deletionTimestamp"].is_null() {
            Self::Ended(DELETED.into())
        } else if terminated["reason"] == "OOMKilled" {
            Self::Ended("its pod ran out of memory, and was killed".into())
        } else if status["phase"] == "Failed" && !status["reason"].is_null() {
            Self::Ended(format!("its pod has failed: {} ({})", text(&status["reason"]), words(status)))
        } else if !terminated.is_null() {
            Self::Exited(words(terminated))
        } else if !state["running"].is_null() {
            Self::Running
        } else if let Some(refusal) = condition("PodScheduled", "False") {
            Self::Unschedulable(words(refusal))
        } else {
            match text(&waiting["reason"]) {
                // The kubelet's own limit, which many pods at once run into.
                _ if words(waiting).contains("QPS exceeded") => Self::Starting,
                "ErrImagePull" | "ImagePullBackOff" | "RegistryUnavailable" | "SignatureValidationFailed" => {
                    Self::PullFailed(words(waiting))
                }
                "ErrImageNeverPull" | "InvalidImageName" => Self::NoImage(words(waiting)),
                reason if reason.ends_with("Error") => Self::Failing(words(waiting)),
                _ => Self::Starting,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_a_node_does_to_a_pod_is_named() {
        let failed =
            |reason| json!({"status": {"phase": "Failed", "reason": reason, "message": "low on disk"}});
        assert_eq!(Status::of(&failed("Evicted")), Status::Ended("its pod was evicted (low on disk)".into()));
        assert_eq!(
            Status::of(&failed("OutOfcpu")),
            Status::Ended("its pod has failed: OutOfcpu (low on disk)".into())
        );
    }

    #[test]
    fn a_pull_that_only_waits_its_turn_is_no_failure() {
        let pulling = |message| {
            let state = json!({"waiting": {"reason": "ErrImagePull", "message": message}});
            Status::of(&json!({"status": {"containerStatuses": [{"name": "sandbox", "state": state}]}}))
        };
        assert_eq!(pulling("pull QPS exceeded"), Status::Starting);
        assert_eq!(pulling("not found"), Status::PullFailed("not found".into()));
    }
}
