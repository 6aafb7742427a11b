//! Finds out whether a pod's network is closed. It is if the namespace's NetworkPolicies say so, and
//! the pod shows that they are enforced.
//!
//! The policies are read again when a warm pod is taken. Kubernetes lets a plugin exempt the pod's own node, so a
//! kubelet that answers is a warning and no refusal.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::api::{Api, NETWORK_POLICIES, items, text};
use super::guest::Guest;
use super::{manifest, startup};
use crate::error::{ErrorCode, Result};
use crate::guest::wire::{GUEST_PATH, REACH, reach};
use crate::plan::Plan;
use crate::progress::Progress;

const PROOF_INTERVAL: Duration = Duration::from_millis(750);
const KUBELET_PORT: u16 = 10250;

/// Why the network cannot be taken for closed.
pub(super) type Gap = Option<String>;

/// Like [`review`], but makes our policy if none denies all. That must come before the proof.
pub(super) async fn cover(api: &Api, pod: &Value) -> Result<Gap> {
    inspect(api, pod, true).await
}

/// Looks for a policy that denies all, and for one that allows something, since they add up.
pub(super) async fn review(api: &Api, pod: &Value) -> Result<Gap> {
    inspect(api, pod, false).await
}

/// For a pod that has passed its review, and may have waited long for a user since, as a warm one does.
pub(super) async fn recheck(api: &Api, pod: &Value) -> Result<()> {
    review(api, pod).await?.map_or(Ok(()), |gap| {
        Err(ErrorCode::IsolationUnavailable
            .because(format!("the sandbox's network is no longer closed: {gap}"))
            .advise("nothing was run; restore the namespace's NetworkPolicies"))
    })
}

async fn inspect(api: &Api, pod: &Value, may_make: bool) -> Result<Gap> {
    let policies = match api.list(NETWORK_POLICIES, None).await {
        Err(error) if error.code() == ErrorCode::PermissionDenied => return Ok(Some(error.to_string())),
        other => other?,
    };
    let labels = BTreeMap::deserialize(&pod["metadata"]["labels"]).unwrap_or_default();
    let selects = |policy: &&Value| {
        let selector = LabelSelector::deserialize(&policy["spec"]["podSelector"]).ok();
        selector.and_then(|it| Selector::try_from(it).ok()).is_none_or(|it| it.matches(&labels))
    };
    let governs = |policy: &Value, way: &str| items(&policy["spec"]["policyTypes"]).any(|it| it == way);
    let (ours, ways) = (Vec::from_iter(policies.iter().filter(selects)), ["Ingress", "Egress"]);
    if !ways.iter().all(|way| ours.iter().any(|policy| governs(policy, way))) {
        if !may_make {
            return Ok(Some("no NetworkPolicy covers the pod".into()));
        }
        let wanted = manifest::network_policy();
        let name = &wanted["metadata"]["name"];
        if policies.iter().any(|policy| policy["metadata"]["name"] == *name) {
            return Ok(Some(format!("the NetworkPolicy {} does not close it both ways", text(name))));
        }
        match api.create(NETWORK_POLICIES, &wanted).await {
            Err(error) if error.code() == ErrorCode::PermissionDenied => {
                return Ok(Some("no NetworkPolicy covers the pod, and this account may not make one".into()));
            }
            other => other?,
        }
    }
    let allows = |policy: &Value| {
        ways.iter().any(|way| governs(policy, way) && items(&policy["spec"][way.to_lowercase()]).len() > 0)
    };
    let open = ours.into_iter().find(|policy| allows(policy));
    Ok(open.map(|it| format!("the NetworkPolicy {} allows the pod traffic", text(&it["metadata"]["name"]))))
}

/// Tries two addresses of the cluster's own: the API server's service, and the kubelet of the pod's node.
pub(super) fn proof_script(pod: &Value) -> String {
    let node = text(&pod["status"]["hostIP"]).parse::<IpAddr>();
    let node = node.map(|address| format!("{address} {KUBELET_PORT}")).unwrap_or_default();
    format!(r#"{GUEST_PATH} {REACH} "$KUBERNETES_SERVICE_HOST" "$KUBERNETES_SERVICE_PORT" {node}"#)
}

pub(super) struct Verdict {
    pub gap: Gap,
    /// Kubernetes lets a network plugin exempt the pod's own node.
    pub reaches_node: bool,
}

/// `output` is that of a first run of the [`proof_script`]. Some network plugins, as on EKS and k3s, apply a
/// policy only seconds after the pod has started, so the proof is repeated until the start timeout.
pub(super) async fn prove(
    guest: &Guest,
    pod: &Value,
    mut output: String,
    plan: &Plan,
    progress: &Progress,
) -> Result<Verdict> {
    let (began, timeout, mut has_told) = (Instant::now(), startup::start_timeout(plan), false);
    loop {
        let mut answers = output.lines();
        let gap = match answers.next() {
            Some(reach::BLOCKED) => None,
            Some(reach::CONNECTED) => Some("the pod reaches the API server, so no NetworkPolicy is enforced"),
            _ => Some(
                "the pod has no route to the API server, so nothing shows that a NetworkPolicy is enforced",
            ),
        };
        if gap.is_none() || plan.provider.kubernetes.allows_open_network() || began.elapsed() > timeout {
            return Ok(Verdict {
                gap: gap.map(String::from),
                reaches_node: answers.any(|it| it == reach::CONNECTED),
            });
        }
        if began.elapsed() >= startup::QUIET && !std::mem::replace(&mut has_told, true) {
            progress.report("waiting for the sandbox: the cluster has not closed its network yet");
        }
        sleep(PROOF_INTERVAL).await;
        output = guest.run(&proof_script(pod), &[], plan).await?;
    }
}

pub(super) fn refuse_unless_allowed(gap: &Gap, plan: &Plan) -> Result<()> {
    match gap {
        Some(gap) if !plan.provider.kubernetes.allows_open_network() => Err(ErrorCode::IsolationUnavailable
            .because(format!("the sandbox's network is not closed: {gap}"))
            .advise("nothing was run; close it as docs/kubernetes.md says, raise --k8s-start-timeout if the cluster is slow to, or accept that with --k8s-allow-open-network")),
        _ => Ok(()),
    }
}
