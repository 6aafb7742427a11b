//! The objects that the cluster is asked to make. None holds a variable of the sandbox's: those may be
//! secrets, and travel over the guest's stream.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::guest::{self, CONTAINER, DIRECTORY};
use crate::backend::{account_files, remote};
use crate::error::{Error, Result};
use crate::host::ids::RESERVED_ID;
use crate::plan::{IMAGE_WORKSPACE, Plan, Variables};
use crate::policy::SandboxMode;
use crate::policy::image::{Base, DEFAULT_PYTHON, python_image};
use crate::policy::kubernetes::{Toleration, is_object_name};

const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
/// Its value is the sandbox's id.
const SANDBOX_LABEL: &str = "tideyard.sandbox";
/// With cgroup v2, a container that reaches its limit is killed whole. So the guest, which kills only the
/// largest command, enforces `--memory`, and the container's limit is this much higher.
const SPARE_MEMORY: u64 = 256 << 20;
const GRACE_SECONDS: u32 = 5;
const VOLUME_SIZE: &str = "10Gi";
/// CUDA's images ask for every GPU of the node with this.
const VISIBLE_GPUS: &str = "NVIDIA_VISIBLE_DEVICES";

pub(super) fn image(plan: &Plan) -> String {
    match &plan.image.base {
        Base::Named(name) => name.clone(),
        Base::Python(version) => python_image(version),
        _ => python_image(DEFAULT_PYTHON),
    }
}

/// The kernel counts a user's processes over the whole node, so each pod has a user of its own. Only the
/// files in a volume must have the same owner every time.
pub(super) fn shares_user(plan: &Plan) -> bool {
    !plan.volumes.is_empty()
}

fn user(plan: &Plan) -> Result<u32> {
    let random = u32::from_str_radix(&crate::host::random_hex(3)?, 16).unwrap_or_default();
    // Low enough for every tar format.
    Ok(if shares_user(plan) { RESERVED_ID } else { 1_000_000 + random % 1_000_000 })
}

pub(super) fn pod(plan: &Plan, name: &str, id: &str, owner: Value, architecture: &str) -> Result<Value> {
    let (settings, uid, [workspace, home]) =
        (&plan.provider.kubernetes, user(plan)?, remote::directories(plan));
    let [(_, passwd), (_, group)] = account_files(uid, uid, home, &plan.login);
    let (volumes, mounts) = storage(plan)?;
    // Root owns the top of a pod's volume, and git distrusts a repository in another's directory.
    let quoted = workspace.to_string_lossy().replace('\'', r"'\''").replace('$', "$$");
    let mut env =
        vec![json!({"name": "GIT_CONFIG_PARAMETERS", "value": format!("'safe.directory={quoted}'")})];
    env.extend((plan.gpus.count == 0).then(|| json!({"name": VISIBLE_GPUS, "value": "void"})));

    let mut nodes = BTreeMap::from([("kubernetes.io/os", "linux"), ("kubernetes.io/arch", architecture)]);
    nodes.extend(plan.gpus.model.as_deref().map(|model| ("nvidia.com/gpu.product", model)));
    nodes.extend(settings.node_selectors.iter().map(|(key, value)| (key.as_str(), value.as_str())));
    let toleration = |Toleration { key, value, effect }: &Toleration| {
        let operator = if value.is_some() { "Equal" } else { "Exists" };
        json!({"key": key, "operator": operator, "value": value, "effect": effect})
    };
    let mut security = pod_security(uid);
    security["sysctls"] = json!([{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}]);
    if shares_user(plan) {
        (security["fsGroup"], security["fsGroupChangePolicy"]) = (uid.into(), "OnRootMismatch".into());
    }
    Ok(json!({
        "metadata": {
            "name": name,
            "labels": {MANAGED_BY: "tideyard", SANDBOX_LABEL: id, "tideyard.lease": owner["name"]},
            "annotations": {
                "tideyard.passwd": passwd,
                "tideyard.group": group,
                // Without these, a node that is little used is emptied, and a sandbox cannot be moved.
                "karpenter.sh/do-not-disrupt": "true",
                "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
            },
            "ownerReferences": [owner],
        },
        "spec": {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": GRACE_SECONDS,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "hostname": "tideyard",
            // A lookup fails at once, where one that is dropped would take half a minute.
            "dnsPolicy": "None",
            "dnsConfig": {"nameservers": ["127.0.0.1"]},
            "runtimeClassName": plan.provider.runtime,
            "nodeSelector": nodes,
            "tolerations": Vec::from_iter(settings.tolerations.iter().map(toleration)),
            "imagePullSecrets": Vec::from_iter(settings.pull_secrets.iter().map(|it| json!({"name": it}))),
            "securityContext": security,
            "volumes": volumes,
            "containers": [{
                "name": CONTAINER,
                "image": image(plan),
                "command": ["/bin/sh", "-c", guest::waiting_script()],
                "workingDir": "/",
                "env": env,
                "resources": resources(plan),
                "securityContext": container_security(),
                "volumeMounts": mounts,
                "terminationMessagePolicy": "FallbackToLogsOnError",
            }],
        },
    }))
}

/// The guest's variables, less those that the kubelet, the shell and we have added to the image's.
pub(super) fn image_variables(mut variables: Variables) -> Variables {
    let is_added = |name: &str| {
        name.starts_with("KUBERNETES_")
            || ["HOSTNAME", "OLDPWD", "PWD", "SHLVL", "_", VISIBLE_GPUS].contains(&name)
    };
    variables.retain(|name, _| !name.to_str().is_some_and(is_added));
    variables
}

fn pod_security(uid: u32) -> Value {
    json!({"runAsNonRoot": true, "runAsUser": uid, "runAsGroup": uid, "seccompProfile": {"type": "RuntimeDefault"}})
}

fn container_security() -> Value {
    json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}})
}

fn resources(plan: &Plan) -> Value {
    let mut requests = BTreeMap::new();
    requests.extend(plan.limits.cpus.map(|cpus| ("cpu", format!("{:.0}m", cpus * 1000.0))));
    requests.extend((plan.gpus.count > 0).then(|| ("nvidia.com/gpu", plan.gpus.count.to_string())));
    let mut limits = requests.clone();
    if let Some(bytes) = plan.limits.memory {
        requests.insert("memory", bytes.to_string());
        limits.insert("memory", bytes.saturating_add(SPARE_MEMORY).to_string());
    }
    // The guest enforces it. With a limit here, the kubelet would evict the pod, also for the workspace's copy.
    requests.extend(plan.limits.disk.map(|bytes| ("ephemeral-storage", bytes.to_string())));
    json!({"requests": requests, "limits": limits})
}

/// The pod's volumes, and the container's mounts of them.
fn storage(plan: &Plan) -> Result<(Vec<Value>, Vec<Value>)> {
    let [workspace, home] = remote::directories(plan);
    // Where commands start in the home, the usual place is still there for those who expect it.
    let own = [
        Path::new(DIRECTORY),
        Path::new("/tmp"),
        home,
        if workspace == home { IMAGE_WORKSPACE.as_ref() } else { workspace },
        Path::new("/var/tmp"),
        Path::new("/run"),
    ];
    let mut names: BTreeMap<PathBuf, String> = BTreeMap::new();
    let mut volumes = BTreeMap::new();
    for (number, path) in own.into_iter().enumerate().filter(|(_, path)| !plan.volumes.contains_key(*path)) {
        names.insert(path.into(), format!("files-{number}"));
        volumes.insert(format!("files-{number}"), json!({"emptyDir": {}}));
    }
    for (path, volume) in &plan.volumes {
        if let Some(outer) = plan.volumes.keys().find(|other| *other != path && path.starts_with(other)) {
            let (path, outer) = (path.display(), outer.display());
            return Err(Error::invalid(format!("nothing can be mounted at {path}, since {outer} is in use"))
                .advise("pick another path"));
        }
        names.insert(path.clone(), claim_name(volume));
        volumes
            .insert(claim_name(volume), json!({"persistentVolumeClaim": {"claimName": claim_name(volume)}}));
    }
    // As on the other back ends, files in memory may not fill the limit.
    let size = plan.limits.memory.map_or(2 << 30, |bytes| bytes / 4).to_string();
    names.insert("/dev/shm".into(), "shm".into());
    volumes.insert("shm".into(), json!({"emptyDir": {"medium": "Memory", "sizeLimit": size}}));

    // A copy of the operator's workspace must be written to be filled.
    let is_frozen = plan.mode == SandboxMode::ReadOnly && plan.project.is_none();
    let mount = |(path, name): (&PathBuf, &String)| {
        let read_only = is_frozen && path == workspace && !plan.volumes.contains_key(path);
        json!({"name": name, "mountPath": path.to_string_lossy(), "readOnly": read_only})
    };
    let mut mounts: Vec<Value> = names.iter().map(mount).collect();
    let files = ["passwd", "group"];
    let item =
        |it| json!({"path": it, "fieldRef": {"fieldPath": format!("metadata.annotations['tideyard.{it}']")}});
    volumes.insert("account".into(), json!({"downwardAPI": {"items": files.map(item)}}));
    mounts
        .extend(files.map(|it| json!({"name": "account", "subPath": it, "mountPath": format!("/etc/{it}")})));
    let named = |(name, mut volume): (String, Value)| {
        volume["name"] = name.into();
        volume
    };
    Ok((volumes.into_iter().map(named).collect(), mounts))
}

/// A volume's name may have capitals, dots and underscores, and a claim's may not.
pub(super) fn claim_name(volume: &str) -> String {
    let plain = format!("tideyard-{volume}");
    if is_object_name(&plain) {
        plain
    } else {
        format!("tideyard--{:.32}", blake3::hash(volume.as_bytes()).to_hex())
    }
}

pub(super) fn claim(volume: &str) -> Value {
    json!({
        "metadata": {
            "name": claim_name(volume),
            "labels": {MANAGED_BY: "tideyard"},
            "annotations": {"tideyard.volume": volume},
        },
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": VOLUME_SIZE}}},
    })
}

pub(super) fn lease(name: &str, seconds: u64) -> Value {
    let never_run = json!({"name": "none", "image": python_image(DEFAULT_PYTHON), "securityContext": container_security()});
    json!({
        "metadata": {"name": name, "labels": {MANAGED_BY: "tideyard"}},
        "spec": {
            "parallelism": 0,
            "activeDeadlineSeconds": seconds,
            "ttlSecondsAfterFinished": 0,
            "template": {"spec": {
                "restartPolicy": "Never",
                "automountServiceAccountToken": false,
                "securityContext": pod_security(RESERVED_ID),
                "containers": [never_run],
            }},
        },
    })
}

/// It covers our pods alone, since the namespace may hold others.
pub(super) fn network_policy() -> Value {
    json!({
        "metadata": {"name": "tideyard-deny-all", "labels": {MANAGED_BY: "tideyard"}},
        "spec": {
            "podSelector": {"matchExpressions": [{"key": SANDBOX_LABEL, "operator": "Exists"}]},
            "policyTypes": ["Ingress", "Egress"],
        },
    })
}
