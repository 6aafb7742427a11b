//! What this level keeps, what it gives up, and the settings that it therefore refuses.

use std::os::unix::fs::MetadataExt;

use super::super::landlock::{ABI_WITH_SCOPES, ABI_WITH_SOCKETS};
use crate::backend::Finding;
use crate::error::{Error, ErrorCode, Result};
use crate::policy::{Config, GitMode, Policy, SandboxMode};

const USE_NAMESPACES: &str = "use the default level on a host that allows user namespaces";
const DROP: &str = "drop it";
const NO_NETWORK: &str = "there is no network namespace for a gateway";
const NO_MOUNTS: &str = "nothing can be mounted at another path";

pub(super) fn refusal(what: impl std::fmt::Display, reason: &str, remedy: &str) -> Error {
    ErrorCode::Unsupported
        .because(format!("--isolation landlock cannot honour {what}, since {reason}"))
        .advise(format!("{remedy}, or {USE_NAMESPACES}"))
}

pub(super) fn check(config: &Config) -> Result<()> {
    let policy = &config.policy;
    // An installer may reach whatever the user can, which takes no gateway.
    let needs_gateway = !policy.network.local;
    let drop_hosts = match config.file() {
        Some(file) => &format!("{DROP} (--no-network drops what {} allows)", file.display()),
        None => DROP,
    };
    let settings = [
        ("--network", needs_gateway && policy.network.open, NO_NETWORK, drop_hosts),
        ("--git-credential", policy.network.git_logins().next().is_some(), NO_NETWORK, drop_hosts),
        ("--secret", !policy.network.secrets.is_empty(), NO_NETWORK, drop_hosts),
        ("--allow-request", !policy.network.requests.is_empty(), NO_NETWORK, drop_hosts),
        ("--allow-host", !policy.network.rules.is_empty(), NO_NETWORK, drop_hosts),
        ("--ask", policy.network.ask.is_some(), NO_NETWORK, DROP),
        ("--network-mode", needs_gateway && policy.network_mode.is_some(), NO_NETWORK, DROP),
        ("--publish", !policy.publish.is_empty(), NO_NETWORK, DROP),
        ("--ssh-agent", policy.ssh_agent, "a socket for it would open the host's other sockets too", DROP),
        ("--hide", !policy.hide.is_empty(), "no part of a granted directory can be closed", DROP),
        ("--volume", !config.fleet.volumes.is_empty(), NO_MOUNTS, DROP),
        ("the /home/user of `tideyard serve`", policy.home.path.is_some(), NO_MOUNTS, "use `tideyard mcp`"),
        ("--allow-nested", policy.allow_nested, "Landlock forbids every mount", DROP),
        ("`workdir`", policy.workdir.is_some(), NO_MOUNTS, DROP),
    ];
    if let Some((name, _, reason, remedy)) = settings.into_iter().find(|(_, asked, ..)| *asked) {
        return Err(refusal(name, reason, remedy));
    }
    if config.names_git_mode() && may_change_repository(policy) {
        let flag = if policy.git == GitMode::ReadOnly { "--git read-only" } else { "--git protect" };
        let remedy = "choose --git write or --sandbox-mode read-only";
        return Err(refusal(flag, "no part of a writable directory can be made read-only", remedy));
    }
    let owner = policy.workspace.as_ref().and_then(|it| it.real.metadata().ok()).map_or(0, |it| it.uid());
    if rustix::process::geteuid().is_root() && owner != 0 && policy.mode == SandboxMode::WorkspaceWrite {
        return Err(refusal(
            format!("a --workspace that belongs to uid {owner}"),
            "root's commands keep uid 0 here, without the right to write others' files",
            &format!("start Tideyard as that user (`docker run --user {owner}`)"),
        ));
    }
    Ok(())
}

fn may_change_repository(policy: &Policy) -> bool {
    let writes = policy.mode == SandboxMode::WorkspaceWrite || !policy.writable_roots.is_empty();
    policy.git != GitMode::Write && policy.workspace.is_some() && writes
}

/// For the default of `--git`, which nobody has asked for.
pub(super) fn unguarded_git(policy: &Policy) -> Option<String> {
    let has_repository = policy.workspace.iter().any(|it| it.real.join(".git").symlink_metadata().is_ok());
    (has_repository && may_change_repository(policy)).then(|| {
        "under --isolation landlock, git's config and hooks are writable, and a program that is planted there \
         is removed a moment later, not refused; --git write leaves it"
            .into()
    })
}

/// All that is weaker here than with namespaces, each under a name for `doctor`.
pub(super) fn gaps(abi: u32) -> Vec<(&'static str, &'static str)> {
    let mut gaps = vec![
        (
            "git",
            "git's config and hooks are writable; a program that is planted there is removed a moment later",
        ),
        (
            "metadata",
            "the names, sizes, times and attributes of files outside can be learnt, but not their contents",
        ),
        ("process list", "the host's processes and their command lines can be listed in /proc"),
        ("temporary", "/tmp and /dev/shm are closed unless granted; TMPDIR names a private directory"),
        ("loopback", "no network socket can be made, not even for the loopback"),
    ];
    if abi < ABI_WITH_SOCKETS {
        gaps.push((
            "unix sockets",
            "on this kernel no Unix socket can be made, but for connected stream pairs",
        ));
    }
    if abi < ABI_WITH_SCOPES {
        gaps.push((
            "signals",
            "on this kernel SIGIO cannot be asked for, and no signal be sent through a pidfd",
        ));
    }
    if rustix::process::geteuid().is_root() {
        gaps.push(("root", "commands keep uid 0, without capabilities, so root's own files in a grant and in /proc are readable"));
    }
    gaps
}

pub(in super::super) fn findings(abi: u32) -> Vec<Finding> {
    let kept = [
        ("reading", "no file's contents can be read outside the grants, the system directories and /proc"),
        ("writing", "nothing outside the writable grants can be changed, not even its mode or times"),
        ("network", "no host and no socket of this machine can be reached"),
        (
            "containment",
            "no other process can be signalled or traced, and all of the sandbox's end with Tideyard",
        ),
    ];
    let kept = kept.into_iter().map(|(name, promise)| Finding::ok(name, promise));
    kept.chain(gaps(abi).into_iter().map(|(name, gap)| Finding::warn(name, gap, USE_NAMESPACES))).collect()
}
