//! Which home a sandbox gets.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{Plan, Rootfs, Storage, Workspace, earlier_homes};
use crate::choice::Choice;
use crate::error::Result;
use crate::host::store::{Store, labelled};
use crate::policy::image::Base;
use crate::policy::network::Network;
use crate::policy::{GitMode, Home, Policy, SandboxMode};

/// A kind, and a value unless it is a switch.
pub(super) type Grant = (&'static str, OsString);
pub(super) type Grants = BTreeSet<Grant>;

pub(super) const READ_ONLY: &str = "read-only";
pub(super) const IN_PLACE: &str = "in-place";

impl Plan {
    /// The directory on the host.
    ///
    /// A writable workspace has one home, since it carries data from run to run by itself. Any other sandbox has one
    /// for each set of grants. Otherwise a run could leave a secret there for one that may send it away, or a
    /// start-up script for one that may write more.
    pub(super) fn provide_home(
        &self,
        policy: &Policy,
        store: &Store,
        storage: &mut Storage,
    ) -> Result<PathBuf> {
        // A home is filled once, and would hide what a later snapshot or build has there.
        let version = storage.layers().and_then(|(layers, _)| layers.home_version());
        let grants = || {
            let mut grants = grants(policy, self.rootfs, self.workspace);
            grants.extend(version.clone().map(|it| ("image", it)));
            grants
        };
        match (&policy.home, &self.project) {
            (Home { is_fresh: true, .. }, _) | (Home { chosen: None, name: None, .. }, None) => {
                storage.scratch(store, "home")
            }
            (Home { chosen: Some(name), .. }, _) => storage.home(store, name, || Ok(None)),
            (Home { name: Some(server), .. }, _) => {
                let name = name_for(server.as_ref(), &grants());
                storage.home(store, &name, || Ok(news_for_server(store, &name)))
            }
            (_, Some(workspace)) if policy.mode == SandboxMode::ReadOnly => {
                storage.home(store, &name_for(workspace, &grants()), || Ok(None))
            }
            (_, Some(workspace)) => {
                let grants = grants();
                let name =
                    name_for(workspace, &grants.iter().filter(|it| is_about_place(it)).cloned().collect());
                storage.home(store, &name, || match policy.agent {
                    Some(_) => Ok(None),
                    None => earlier_homes::adopt(store, workspace, &grants, &name),
                })
            }
        }
    }

    /// What a launch makes in the home in order to mount on it or to link, relative to the home.
    pub(super) fn mount_points_in_home(&self) -> BTreeSet<&Path> {
        let is_in_home = |path: &&PathBuf| {
            path.parent().and_then(|it| self.view.enclosing(it)).is_some_and(|(mount, _)| *mount == self.home)
        };
        let made = self.mounts.iter().map(|it| &it.target).chain(self.links.iter().map(|it| &it.path));
        made.filter(is_in_home).filter_map(|path| path.strip_prefix(&self.home).ok()).collect()
    }
}

/// A server whose flags have changed would otherwise seem to have lost its data.
fn news_for_server(store: &Store, name: &str) -> Option<String> {
    let homes = store.homes_labelled_like(name);
    let last =
        homes.iter().max_by_key(|it| it.last_used).filter(|_| homes.iter().all(|it| it.name != name))?;
    Some(format!(
        "the server gets a new home, since its command or its grants are new; if it may have what the last server \
         of this name has saved, add --home {}",
        last.name
    ))
}

/// Whether it says whose files a home has and where they are, and not what a sandbox may do.
pub(super) fn is_about_place((kind, _): &Grant) -> bool {
    ["workspace", "owner", "image", "agent", IN_PLACE].contains(kind)
}

/// It names stored homes, so what goes into it for an existing setting must never change.
pub(super) fn name_for(owner: &Path, grants: &Grants) -> String {
    let mut digest = blake3::Hasher::new();
    for (kind, value) in grants {
        digest.update(kind.as_bytes()).update(b"=").update(value.as_encoded_bytes()).update(b"\0");
    }
    labelled(owner, &digest.finalize())
}

fn grants(policy: &Policy, rootfs: Rootfs, access: Workspace) -> Grants {
    let Policy {
        workspace,
        mode,
        readable_roots,
        writable_roots,
        git,
        ssh_agent,
        toolchains,
        agent,
        home: Home { name, is_fresh: _, chosen: _, is_chosen_for_all: _, path: _ },
        volumes,
        env,
        allow_root,
        // What the operator allows while a sandbox runs, for now or for good, must not cost it its home.
        network:
            Network { open, rules, secrets, requests, saved, ask: _, unasked: _, local: _, may_set_headers: _ },
        image,
        provider,
        // None of these lets a sandbox read, write or reach more.
        workdir: _,
        build_layer: _,
        kept: _,
        written_by_others: _,
        protected_files: _,
        hidden_files: _,
        hide: _,
        secrets: _,
        packages: _,
        requested_packages: _,
        preload: _,
        allow_install: _,
        allow_nested: _,
        network_mode: _,
        publish: _,
        limits: _,
        gpus: _,
        audit_log: _,
        // A home's name covers them.
        programs: _,
        caches: _,
    } = policy;
    let mut grants = Grants::new();
    for workspace in workspace.iter().map(|it| &it.real) {
        let owner = workspace.metadata().map(|metadata| metadata.uid()).unwrap_or_default();
        grants.extend([("workspace", workspace.into()), ("owner", owner.to_string().into())]);
    }
    grants.extend(readable_roots.iter().map(|root| ("read", root.real.clone().into())));
    grants.extend(writable_roots.iter().map(|root| ("write", root.real.clone().into())));
    grants.extend(env.keys().map(|name| ("env", name.clone())));
    grants.extend(volumes.values().map(|name| ("volume", name.into())));
    grants
        .extend(rules.iter().filter(|it| !saved.contains(it)).map(|rule| ("host", rule.to_string().into())));
    for secret in secrets {
        grants.extend(secret.hosts.iter().map(|host| ("secret", format!("{}@{host}", secret.name).into())));
    }
    grants.extend(requests.iter().map(|rule| ("request", rule.to_string().into())));
    grants.extend(agent.iter().map(|agent| ("agent", agent.name.clone().into())));
    grants.extend(name.iter().map(|name| ("name", name.into())));
    // What one system's programs leave in a home is of no use to another's.
    if rootfs == Rootfs::Image || image.base != Base::Default {
        grants.insert(("image", format!("{}:{}", provider.backend.name(), image.base).into()));
    }
    let switches = [
        (READ_ONLY, *mode == SandboxMode::ReadOnly),
        ("git-read-only", *git == GitMode::ReadOnly),
        ("git-write", *git == GitMode::Write),
        ("ssh-agent", *ssh_agent),
        ("no-toolchains", !toolchains),
        ("network", *open),
        ("allow-root", *allow_root),
        (IN_PLACE, access == Workspace::InPlace),
    ];
    grants.extend(switches.iter().filter(|(_, on)| *on).map(|(name, _)| (*name, OsString::new())));
    grants
}
