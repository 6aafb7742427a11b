//! The identity of a lasting home.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;

use super::{Rootfs, Workspace};
use crate::choice::Choice;
use crate::policy::network::Network;
use crate::policy::{GitMode, Home, Policy, SandboxMode};

/// Runs with different grants get different homes. Otherwise one could leave a secret there for a
/// run that may send it away, or a start-up script for a run that may write more.
///
/// The digest names stored homes, so what goes into it for an existing setting must never change.
pub(super) fn identity(policy: &Policy, rootfs: Rootfs, access: Workspace) -> blake3::Hash {
    let Policy {
        workspace,
        mode,
        readable_roots,
        writable_roots,
        git,
        ssh_agent,
        toolchains,
        home: Home { name, is_fresh: _, path: _ },
        volumes,
        env,
        allow_root,
        network: Network { open, rules, local: _ },
        image,
        provider,
        // None of these lets a sandbox read, write or reach more.
        workdir: _,
        written_by_others: _,
        protected_files: _,
        hidden_files: _,
        secrets: _,
        packages: _,
        requested_packages: _,
        allow_install: _,
        network_mode: _,
        publish: _,
        limits: _,
        gpus: _,
        audit_log: _,
        // A home's name covers them.
        programs: _,
    } = policy;
    let mut grants = BTreeSet::<(&str, OsString)>::new();
    for workspace in workspace.iter().map(|it| &it.real) {
        let owner = workspace.metadata().map(|metadata| metadata.uid()).unwrap_or_default();
        grants.extend([("workspace", workspace.into()), ("owner", owner.to_string().into())]);
    }
    grants.extend(readable_roots.iter().map(|root| ("read", root.real.clone().into())));
    grants.extend(writable_roots.iter().map(|root| ("write", root.real.clone().into())));
    grants.extend(env.keys().map(|name| ("env", name.clone())));
    grants.extend(volumes.values().map(|name| ("volume", name.into())));
    grants.extend(rules.iter().map(|rule| ("host", rule.to_string().into())));
    grants.extend(name.iter().map(|name| ("name", name.into())));
    // What one system's programs leave in a home is of no use to another's.
    if rootfs == Rootfs::Image {
        grants.insert(("image", format!("{}:{}", provider.backend.name(), image.base).into()));
    }
    let switches = [
        ("read-only", *mode == SandboxMode::ReadOnly),
        ("git-read-only", *git == GitMode::ReadOnly),
        ("git-write", *git == GitMode::Write),
        ("ssh-agent", *ssh_agent),
        ("no-toolchains", !toolchains),
        ("network", *open),
        ("allow-root", *allow_root),
        ("in-place", access == Workspace::InPlace),
    ];
    grants.extend(switches.iter().filter(|(_, on)| *on).map(|(name, _)| (*name, OsString::new())));
    let mut digest = blake3::Hasher::new();
    for (kind, value) in grants {
        digest.update(kind.as_bytes()).update(b"=").update(value.as_encoded_bytes()).update(b"\0");
    }
    digest.finalize()
}
