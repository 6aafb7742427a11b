//! Tells a model what its sandbox allows, from the policy that is really in force.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::{Call, NoArguments, Registry, Reply, SideEffect, shown};
use crate::backend::Capabilities;
use crate::choice::Word;
use crate::error::Result;
use crate::plan::{Rootfs, Workspace};
use crate::policy::paths::Resolved;
use crate::policy::{GitMode, NetworkMode, Policy, SandboxMode};
use crate::sandbox::Sandbox;

pub(super) fn register(registry: &mut Registry) {
    let description = "Show what the sandbox allows: its workspace, paths, network, toolchains and limits.";
    registry.add("workspace_info", SideEffect::ReadOnly, description, workspace_info);
}

fn paths(roots: &[Resolved]) -> Vec<String> {
    roots.iter().map(|root| shown(&root.real)).collect()
}

/// The facts that decide whether a command will work.
pub(super) fn summary(policy: &Policy, can: &Capabilities) -> String {
    let workspace = match &policy.workspace {
        None => "an empty scratch directory".into(),
        Some(root) if can.rootfs == Rootfs::Host => shown(&root.real),
        Some(root) => format!("the user's {}, at /workspace", shown(&root.real)),
    };
    let mode = match policy.mode {
        SandboxMode::WorkspaceWrite => "writable",
        SandboxMode::ReadOnly => "read-only",
    };
    let network = match (policy.network.open, allowed_hosts(policy).join(", ")) {
        _ if policy.provider.kubernetes.allows_open_network() => {
            "The network may be open; workspace_info says.".into()
        }
        (false, hosts) if policy.network.ask.is_some() => {
            let others = if hosts.is_empty() {
                "a host".into()
            } else {
                format!("a host other than {}", abridged(hosts))
            };
            format!("A connection to {others} waits while the user is asked.")
        }
        (false, hosts) if hosts.is_empty() => "There is no network access.".into(),
        (false, hosts) => format!("The network reaches only {}.", abridged(hosts)),
        (true, hosts) if hosts.is_empty() => "The network reaches any public address.".into(),
        (true, hosts) => format!("The network reaches any public address, and {}.", abridged(hosts)),
    };
    format!("The workspace is {workspace} ({mode}). {network}")
}

fn allowed_hosts(policy: &Policy) -> Vec<String> {
    texts(&policy.network.rules)
}

fn texts(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

/// Keeps a long list from using up the model's context.
pub(super) fn abridged(list: String) -> String {
    match list.match_indices(", ").find(|(at, _)| *at > 600) {
        Some((at, _)) => format!("{} and more (see workspace_info)", &list[..at]),
        None => list,
    }
}

pub(super) fn instructions(policy: &Policy, can: &Capabilities) -> String {
    let in_place = can.workspace == Workspace::InPlace;
    let mut text = format!(
        "These tools work in a sandbox. {} Relative paths start at the workspace. {} and the home directory are \
         private to the sandbox and writable; system programs{} are readable.",
        summary(policy, can),
        if in_place { "$TMPDIR (not /tmp)" } else { "/tmp" },
        match can.rootfs == Rootfs::Host {
            true if policy.toolchains => " and the user's toolchains",
            true => "",
            false => " (an image's, not the user's)",
        }
    );
    for (kind, roots) in [("readable", &policy.readable_roots), ("writable", &policy.writable_roots)] {
        text.extend(
            (!roots.is_empty()).then(|| format!(" Also {kind}: {}.", abridged(paths(roots).join(", ")))),
        );
    }
    text += match in_place {
        false => " Nothing else of the host is visible.",
        true => " No other file of the host can be read, and there is no loopback.",
    };
    let secrets = Vec::from_iter(policy.network.secrets.iter().filter_map(|it| it.variable()));
    if !secrets.is_empty() {
        let names = abridged(secrets.join(", "));
        text += &format!(" These variables hold placeholders, which work as keys in HTTPS headers: {names}.");
    }
    if !policy.hide.is_empty() {
        text += &format!(" Hidden on purpose: {}.", abridged(policy.hide.texts().join(", ")));
    }
    let logins = Vec::from_iter(policy.network.git_logins().map(|(host, _)| host)).join(", ");
    if !logins.is_empty() {
        text += &format!(" Git is logged in at {} over HTTPS.", abridged(logins));
    }
    if policy.ssh_agent {
        text += " ssh and git can use the user's ssh agent.";
    }
    if policy.allow_root {
        text += " `sudo` works.";
    }
    if policy.workspace.is_some() && policy.mode == SandboxMode::WorkspaceWrite && !in_place {
        text += match policy.git {
            GitMode::Protect => {
                " Everyday git works, but hooks, and settings that make git run a program, cannot be added."
            }
            GitMode::ReadOnly => " The git repository is read-only.",
            GitMode::Write => "",
        };
    }
    text + " Only the user can widen these limits: if a result's warnings name a flag, tell them."
}

#[derive(Serialize, JsonSchema)]
struct Toolchain {
    kind: &'static str,
    path: String,
}

#[derive(Serialize, JsonSchema)]
struct Limit {
    /// Null where there is no limit.
    value: Option<serde_json::Number>,
    enforced_by: &'static str,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Info {
    workspace: String,
    home: String,
    sandbox_mode: Word<SandboxMode>,
    git: Word<GitMode>,
    network_access: bool,
    allowed_hosts: Vec<String>,
    /// Hosts, by a secret's name. That variable holds a placeholder, which works as the key in headers sent to them.
    secrets: BTreeMap<String, Vec<String>>,
    /// A host that has any of these takes no other request.
    request_rules: Vec<String>,
    /// off, open (nothing is enforced), transparent, provider, or proxy: only programs that honour HTTPS_PROXY get through.
    network_mode: &'static str,
    /// URLs on the host, by the sandbox's port.
    exposed_ports: BTreeMap<String, String>,
    backend: &'static str,
    /// Absent where the programs are the host's, or the back end's usual ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    image: Option<String>,
    isolation: &'static str,
    mechanisms: &'static str,
    /// What is weaker, or does not work, at this level of isolation.
    gaps: Vec<String>,
    readable_roots: Vec<String>,
    writable_roots: Vec<String>,
    protected_paths: Vec<String>,
    /// The globs of --hide.
    hide: Vec<String>,
    /// The first 100 paths that they hide now.
    hidden_paths: Vec<String>,
    toolchains: Vec<Toolchain>,
    /// memory (in bytes), cpus, max_processes and lifetime_seconds.
    limits: BTreeMap<&'static str, Limit>,
    /// Volumes' names, by their path.
    volumes: BTreeMap<String, String>,
}

async fn workspace_info(call: Call, _: NoArguments) -> Result<Reply<Info>> {
    let info = describe(call.session.sandbox()).await;
    let fields = serde_json::to_value(&info).unwrap_or_default();
    let line = |(name, value): (&String, &serde_json::Value)| match value.as_str() {
        Some(text) => format!("{name}: {text}"),
        None => format!("{name}: {value}"),
    };
    let lines: Vec<String> = fields.as_object().into_iter().flatten().map(line).collect();
    Ok(Reply::new(lines.join("\n"), info))
}

pub(super) async fn describe(sandbox: &Sandbox) -> Info {
    let hidden = sandbox.hidden().await.unwrap_or_default();
    let (policy, plan, capabilities) = (sandbox.policy(), sandbox.plan(), sandbox.capabilities());
    Info {
        workspace: shown(sandbox.workspace()),
        home: shown(&plan.home),
        sandbox_mode: Word(policy.mode),
        git: Word(if capabilities.workspace == Workspace::InPlace { GitMode::Write } else { policy.git }),
        network_access: sandbox.gateway().mode().is_some() || sandbox.has_open_network(),
        allowed_hosts: texts(&sandbox.gateway().allowed()),
        secrets: (policy.network.secrets.iter())
            .filter_map(|it| Some((it.variable()?.into(), texts(&it.hosts))))
            .collect(),
        request_rules: texts(&policy.network.requests),
        network_mode: match sandbox.gateway().mode() {
            _ if sandbox.has_open_network() => "open",
            None => "off",
            _ if sandbox.bypasses_gateway() => "provider",
            Some(NetworkMode::Transparent) => "transparent",
            Some(NetworkMode::Proxy) => "proxy",
        },
        exposed_ports: sandbox.gateway().published().map(|(port, url)| (port.to_string(), url)).collect(),
        backend: capabilities.name,
        image: Some(policy.image.base.to_string()).filter(|it| !it.is_empty()),
        isolation: capabilities.level,
        mechanisms: capabilities.mechanisms,
        gaps: sandbox.instance().gaps(),
        readable_roots: paths(&policy.readable_roots),
        writable_roots: paths(&policy.writable_roots),
        protected_paths: plan.protected_paths().map(|path| shown(&path)).collect(),
        hide: policy.hide.texts(),
        // It fails only once the sandbox has ended.
        hidden_paths: (hidden.existing().take(100)).map(|(path, _)| shown(&plan.inside(path))).collect(),
        toolchains: plan
            .toolchains
            .iter()
            .map(|(path, kind)| Toolchain { kind, path: shown(path) })
            .collect(),
        limits: limits(sandbox),
        volumes: policy.volumes.iter().map(|(path, name)| (shown(path), name.clone())).collect(),
    }
}

fn limits(sandbox: &Sandbox) -> BTreeMap<&'static str, Limit> {
    let (limits, enforcement) = (sandbox.policy().limits, sandbox.instance().enforcement());
    let number = |value: f64| {
        if value.fract() == 0.0 { Some((value as u64).into()) } else { serde_json::Number::from_f64(value) }
    };
    let disk_enforcement = match (limits.disk, sandbox.capabilities().workspace) {
        (Some(_), _) => "sampling by the guest",
        (None, Workspace::Copied) => "the size of the machine's disk",
        (None, _) => "sampling by the guest, which keeps the host's reserve",
    };
    let rows = [
        ("memory", limits.memory.map(Into::into), enforcement.memory),
        ("disk", limits.disk.map(Into::into), disk_enforcement),
        ("cpus", limits.cpus.and_then(number), enforcement.cpus),
        ("max_processes", Some(limits.processes.into()), enforcement.processes),
        ("lifetime_seconds", limits.lifetime.and_then(|it| number(it.as_secs_f64())), "a timer on the host"),
    ];
    rows.map(|(name, value, enforced_by)| (name, Limit { value, enforced_by })).into()
}
