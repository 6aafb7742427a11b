//! What the engine is asked to make, and what the guest is left to do.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::{Value, json};

use super::Kind;
use super::engine::Engine;
use super::image::Image;
use super::instance::LABEL;
use super::limits::{Enforced, Resources};
use super::mounts::BROKER_SOCKET;
use crate::backend::guest_program::Program;
use crate::backend::tmpfs::TmpfsSize;
use crate::backend::{GuestConfig, account_entries, seccomp};
use crate::guest::wire::notify::BrokerSetup;
use crate::guest::wire::{Account, Claim, GUEST_PATH, ON_STDIO};
use crate::host::ids::RESERVED_ID;
use crate::plan::{Access, Mount, Plan, Source};

const HOSTNAME: &str = "tideyard";
/// What a package manager needs, each with its number.
const ROOTS_CAPABILITIES: [(&str, u8); 7] = [
    ("CHOWN", 0),
    ("DAC_OVERRIDE", 1),
    ("FOWNER", 3),
    ("FSETID", 4),
    ("KILL", 5),
    ("SETGID", 6),
    ("SETUID", 7),
];

/// The uid and gid inside under which files that commands write belong to the user.
pub(super) fn ids(engine: &Engine, plan: &Plan) -> (u32, u32) {
    let own = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let is_users = |source: &Source| matches!(source, Source::Host { path, .. } if plan.roots.contains(path));
    match plan.project.as_ref().and_then(|workspace| workspace.metadata().ok()) {
        _ if engine.is_rootless => (0, 0),
        _ if own.0 != 0 => own,
        Some(workspace) => (workspace.uid(), workspace.gid()),
        None if plan.mounts.iter().any(|mount| is_users(&mount.source)) => own,
        None => (RESERVED_ID, RESERVED_ID),
    }
}

/// With root, /var/tmp and /run are the image's, where packages expect their own directories.
fn in_memory(kind: Kind, plan: &Plan, (uid, gid): (u32, u32)) -> Value {
    let options = |size: TmpfsSize| format!("rw,exec,nosuid,nodev,mode=1777,size={}", size.bytes);
    // The runtime gives each the mode of the image's directory, and only its owner can write /run.
    let owner = if kind == Kind::Podman { "U".into() } else { format!("uid={uid},gid={gid}") };
    let small = format!("{},{owner}", options(TmpfsSize::small(&plan.limits)));
    let others =
        ["/var/tmp", "/run"].into_iter().filter(|_| !plan.allow_root).map(|path| (path, small.clone()));
    let all = others.chain([("/tmp", options(TmpfsSize::tmp(&plan.limits)))]);
    let free = all.filter(|(path, _)| plan.mounts.iter().all(|it| it.target != Path::new(path)));
    free.collect()
}

fn sysctls() -> Value {
    // Docker would turn IPv6 off, and leave ::1 in /etc/hosts.
    let ipv6 = Path::new("/proc/sys/net/ipv6").exists().then_some("net.ipv6.conf.lo.disable_ipv6");
    let zeros = ipv6.into_iter().chain(["net.ipv4.ip_unprivileged_port_start"]).map(|name| (name, "0"));
    // A container has only a loopback, with no queue to protect, yet the host's BBR would pace what it sends.
    let lists = |file: &str, name: &str| {
        let names = std::fs::read_to_string(Path::new("/proc/sys/net/ipv4").join(file)).unwrap_or_default();
        names.split_whitespace().any(|it| it == name)
    };
    let is_paced = lists("tcp_congestion_control", "bbr") && lists("tcp_allowed_congestion_control", "reno");
    zeros.chain(is_paced.then_some(("net.ipv4.tcp_congestion_control", "reno"))).collect()
}

pub(super) fn container(
    kind: Kind,
    plan: &Plan,
    image: &Image,
    (mounts, binds): (Vec<Value>, Vec<String>),
    (uid, gid): (u32, u32),
    id: &str,
    resources: &Resources,
) -> Value {
    // A shared project may be open to the user only through one of these.
    let groups = rustix::process::getgroups()
        .ok()
        .filter(|_| uid != 0 && uid == rustix::process::geteuid().as_raw())
        .map(|groups| Vec::from_iter(groups.iter().map(|group| group.as_raw().to_string())));
    let capabilities = plan.allow_root.then(|| ROOTS_CAPABILITIES.map(|(name, _)| name));
    let mut host_config = json!({
        "AutoRemove": true,
        "Init": false,
        "NetworkMode": "none",
        "ExtraHosts": [format!("{HOSTNAME}:127.0.0.1")],
        "Sysctls": sysctls(),
        "GroupAdd": groups,
        "CapDrop": ["ALL"],
        "CapAdd": capabilities,
        // With SELinux's labels on, the workspace would have to be relabelled for good.
        // The guest sets no-new-privileges: under snap's Docker, a container that starts with it cannot exec.
        "SecurityOpt": ["label=disable"],
        "ReadonlyRootfs": !plan.allow_root,
        "Tmpfs": in_memory(kind, plan, (uid, gid)),
        "ShmSize": TmpfsSize::shm(&plan.limits).bytes as i64,
        "Mounts": mounts,
        "Binds": binds,
        // The stream holds every secret, and all output.
        "LogConfig": {"Type": "none"},
        "Runtime": plan.provider.runtime,
        "Memory": resources.memory,
        "MemorySwap": resources.memory,
        "NanoCpus": resources.nano_cpus,
        "PidsLimit": resources.pids_limit,
        "DeviceRequests": resources.gpus.as_ref().map(|request| [request]),
    });
    if let Some(fields) = host_config.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    let user = if plan.allow_root { "0:0".into() } else { format!("{uid}:{gid}") };
    json!({
        "Image": image.id,
        "Entrypoint": [GUEST_PATH],
        "Cmd": [ON_STDIO],
        "User": user,
        "WorkingDir": "/",
        "Hostname": HOSTNAME,
        "Labels": {LABEL: id},
        "Healthcheck": {"Test": ["NONE"]},
        "OpenStdin": true,
        "StdinOnce": true,
        "AttachStdin": true,
        "AttachStdout": true,
        "AttachStderr": true,
        "HostConfig": host_config,
    })
}

pub(super) fn guest_config(
    plan: &Plan,
    guest: &Program,
    (uid, gid): (u32, u32),
    enforced: &Enforced,
) -> GuestConfig {
    let capabilities = ROOTS_CAPABILITIES.iter().filter(|_| plan.allow_root).map(|(_, number)| 1 << number);
    let mut claims = vec![
        Claim::OwnProcessNamespace,
        Claim::Capabilities { at_most: capabilities.sum() },
        Claim::NoNewPrivileges,
        Claim::LoopbackOnly,
    ];
    let (mut filter, mut notify) = (Vec::new(), None);
    let broker = plan
        .brokered
        .clone()
        .map(|directories| BrokerSetup { address: Some(BROKER_SOCKET.into()), directories });
    let mut sockets = Vec::from_iter(broker.as_ref().and_then(|it| it.address.clone()));
    if guest.is_for_our_architecture() {
        let no_set_id = !plan.allow_root;
        filter = seccomp::encode(&seccomp::compile(seccomp::Extras {
            no_set_id,
            no_affinity: false,
            nesting: None,
        }));
        notify = seccomp::notify::compile(no_set_id, false, false, broker);
        claims.push(Claim::SyscallFilter);
    }
    let is_writable_file =
        |it: &&Mount| matches!(it.source, Source::Host { is_directory: false, access: Access::Write, .. });
    let entries = account_entries(uid, gid, &plan.home, &plan.login).map(|(path, line)| (path.into(), line));
    sockets.extend(plan.mounts.iter().filter(is_writable_file).map(|it| it.target.clone()));
    GuestConfig {
        claims,
        filter,
        notify,
        forgoes_privileges: true,
        host_sockets: Some(sockets),
        watches_memory: !enforced.memory,
        process_slack: enforced.process_slack(),
        account: plan.allow_root.then(|| Account::Ambient { uid, gid, entries: entries.into() }),
        has_files: false,
    }
}
