//! The variables that a sandbox starts from.

use std::env;
use std::ffi::OsStr;
use std::path::Path;

use super::{Plan, Rootfs, Variables};
use crate::guest::wire::{OWN_PROGRAMS, SUDO_DIRECTORY};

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
