//! The variables that a sandbox starts from.

use std::env;
use std::ffi::OsStr;
use std::path::Path;

use super::{Plan, Rootfs, Variables, Workspace};
use crate::guest::wire::{OWN_PROGRAMS, SUDO_DIRECTORY};
use crate::policy::Policy;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// What a sandbox gets of ours. An image has its own programs, and may lack the user's locale.
pub(super) fn inherited(rootfs: Rootfs) -> Variables {
    let is_local = |name: &str| ["PATH", "LANG", "LANGUAGE"].contains(&name) || is_locale_category(name);
    let passes = |name: &str| ["TERM", "TZ"].contains(&name) || (rootfs == Rootfs::Host && is_local(name));
    env::vars_os().filter(|(name, _)| name.to_str().is_some_and(passes)).collect()
}

/// Not every `LC_` name: people pass secrets in those, because SSH lets them through.
fn is_locale_category(name: &str) -> bool {
    const CATEGORIES: &str = "ALL ADDRESS COLLATE CTYPE IDENTIFICATION MEASUREMENT MESSAGES MONETARY NAME NUMERIC PAPER TELEPHONE TIME";
    name.strip_prefix("LC_").is_some_and(|category| CATEGORIES.split(' ').any(|known| known == category))
}

impl Plan {
    /// Call it once the home and the ssh-agent have their paths.
    pub(super) fn add_variables(&mut self, policy: &Policy) {
        self.env.insert("HOME".into(), self.home.clone().into());
        self.add_given_variables(policy);
        self.env.extend(self.ssh_agent.iter().map(|it| ("SSH_AUTH_SOCK".into(), it.inside.clone().into())));
        if self.workspace == Workspace::InPlace && policy.network.is_on() {
            self.pass_on_proxy();
        }
    }

    /// The secrets' placeholders, and over those the policy's own variables.
    pub(super) fn add_given_variables(&mut self, policy: &Policy) {
        let secrets = policy.network.secrets.iter();
        self.env
            .extend(secrets.filter_map(|it| Some((it.variable()?.into(), it.placeholder.clone().into()))));
        self.env.extend(policy.env.clone());
    }

    /// What every command gets. An image's own variables are known only once its back end has found it.
    pub fn environment(&self, mut image: Variables) -> Variables {
        if self.rootfs == Rootfs::Image && !self.is_for_build() {
            image.entry("LANG".into()).or_insert("C.UTF-8".into());
        }
        image.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        let add_sudo = |variables: &mut Variables, directory: &str| {
            let path = variables.entry("PATH".into()).or_default();
            if self.allow_root && !env::split_paths(path).any(|it| it == Path::new(directory)) {
                *path = [OsStr::new(directory), path].join(OsStr::new(":"));
            }
        };
        if self.rootfs == Rootfs::Image && !self.is_for_build() {
            add_sudo(&mut image, SUDO_DIRECTORY);
        }
        image.extend(self.env.clone());
        if self.rootfs == Rootfs::Host {
            // The host's own `sudo` is on every PATH, and cannot work here.
            add_sudo(&mut image, OWN_PROGRAMS);
        }
        image
    }
}
