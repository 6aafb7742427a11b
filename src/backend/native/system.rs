//! What a launch's steps need to know of the host's own directories.

use std::fs;
use std::path::{Path, PathBuf};

use super::identity::Identity;
use super::ssh::SshConfig;
use crate::backend::seccomp::Nesting;
use crate::plan::{Access, Guard, Mount, Plan, Source};
use crate::policy::paths::{Link, Resolved, SYSTEM_PATHS, relocated_system_paths};

pub(super) const HOSTNAME: &str = "tideyard";

/// In a rootless container, we own /etc without being able to change uid. These would then be readable.
const OWNERS_SECRETS: &[&str] = &[
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/ssh",
    "/etc/ssl/private",
    "/etc/pki/tls/private",
];

#[derive(Debug, Default)]
pub(super) struct System {
    pub mounts: Vec<Mount>,
    pub links: Vec<Link>,
}

impl System {
    /// Beside an image's files, only what describes the processors. Libraries for numbers size their threads by it.
    pub fn for_image() -> Self {
        let path = PathBuf::from("/sys/devices/system/cpu");
        let source = Source::Host { path: path.clone(), is_directory: true, access: Access::Read };
        let mounts = Vec::from_iter(path.is_dir().then_some(Mount { target: path, source }));
        Self { mounts, links: Vec::new() }
    }

    pub fn inspect(identity: &Identity) -> Self {
        let mut system = Self::default();
        for Resolved { real, links, is_directory } in relocated_system_paths() {
            let source =
                Source::Host { path: real.clone(), is_directory: *is_directory, access: Access::Read };
            system.mounts.push(Mount { target: real.clone(), source });
            system.links.extend_from_slice(links);
        }
        for path in SYSTEM_PATHS.iter().map(PathBuf::from) {
            // As `/nix/store` is, where `/nix` is a link.
            if system.links.iter().any(|link| path.starts_with(&link.path)) {
                continue;
            }
            match fs::read_link(&path) {
                Ok(target) => system.links.push(Link { path, target }),
                Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => {
                    let source =
                        Source::Host { path: path.clone(), is_directory: true, access: Access::Read };
                    system.mounts.push(Mount { target: path, source });
                }
                Err(_) => {}
            }
        }
        if identity.on_host.uid == 0 {
            for path in OWNERS_SECRETS.iter().map(PathBuf::from).filter(|path| path.exists()) {
                let guard = if path.is_dir() { Guard::HideDirectory } else { Guard::HideFile };
                system.mounts.push(Mount { target: path.clone(), source: Source::Guard { path, guard } });
            }
        }
        system
    }
}

/// What only the last part of the steps depends on, and so is read while the child is at work.
#[derive(Default)]
pub(super) struct Quirks {
    pub ssh: Option<SshConfig>,
    pub nesting: Option<Nesting>,
}

impl Quirks {
    pub fn inspect(plan: &Plan, identity: &Identity) -> Self {
        let is_root = identity.leaves_root || identity.on_host.uid == 0;
        let nesting = || Nesting {
            no_cgroups: super::cgroup::may_belong_to(identity.on_host.uid),
            no_attributes: is_root,
        };
        // Where we own /etc, its `ssh` is hidden. And a grant or a guard decides by itself what is there.
        let is_plain = |config: &SshConfig| {
            identity.on_host.uid != 0
                && plan.mounts.iter().all(|it| !Path::new(config.path).starts_with(&it.target))
        };
        let ssh = plan.layers.is_none().then(SshConfig::read).flatten();
        Self { ssh: ssh.filter(is_plain), nesting: plan.allow_nested.then(nesting) }
    }
}

/// Our own versions of the host's files in /etc.
pub(super) fn settings_files(identity: &Identity, plan: &Plan) -> Vec<(&'static str, String)> {
    let accounts =
        crate::backend::account_files(identity.inside.uid, identity.inside.gid, &plan.home, &plan.login);
    [accounts, network_files()].concat()
}

/// The host's and an image's name hosts and resolvers that the sandbox cannot reach.
pub(super) fn network_files() -> [(&'static str, String); 2] {
    [
        ("/etc/hosts", format!("127.0.0.1 localhost\n::1 localhost\n127.0.0.1 {HOSTNAME}\n::1 {HOSTNAME}\n")),
        ("/etc/resolv.conf", format!("nameserver {}\n", super::redirect::QUERIES.ip())),
    ]
}
