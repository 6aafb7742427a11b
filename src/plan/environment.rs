//! The variables that a sandbox starts from.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::{Plan, Rootfs, Variables};
use crate::guest::wire::SUDO_DIRECTORY;
use crate::policy::paths;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
pub(super) const DEFAULT_SHELL: &str = "/bin/sh";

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

/// A service or a desktop program may have no `SHELL`.
fn users_shell() -> Option<PathBuf> {
    env::var_os("SHELL").map(PathBuf::from).or_else(|| {
        let (accounts, uid) =
            (std::fs::read_to_string("/etc/passwd").ok()?, rustix::process::geteuid().as_raw());
        let own =
            accounts.lines().find(|line| line.split(':').nth(2).is_some_and(|it| it.parse() == Ok(uid)))?;
        own.rsplit(':').next().map(PathBuf::from)
    })
}

impl Plan {
    /// The user's own, if the sandbox sees it. What an image has is not known here.
    pub(super) fn add_login_shell(&mut self) {
        if self.rootfs != Rootfs::Host {
            return;
        }
        let is_shell =
            |path: &PathBuf| path.is_absolute() && !path.ends_with("nologin") && !path.ends_with("false");
        let is_shown = |path: &PathBuf| {
            paths::resolve(path).is_ok_and(|it| {
                let has_links =
                    it.links.iter().all(|link| self.view.shows(&link.path) || self.links.contains(link));
                !it.is_directory && has_links && self.view.shows(&it.real)
            })
        };
        if let Some(shell) = users_shell().filter(is_shell).filter(is_shown) {
            self.shell = shell;
        }
        self.env.insert("SHELL".into(), self.shell.clone().into());
    }

    /// What every command gets. An image's own variables are known only once its back end has found it.
    pub fn environment(&self, mut image: Variables) -> Variables {
        if self.rootfs == Rootfs::Image {
            image.entry("LANG".into()).or_insert("C.UTF-8".into());
        }
        let path = image.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        if self.allow_root && !env::split_paths(path).any(|it| it == Path::new(SUDO_DIRECTORY)) {
            *path = [OsStr::new(SUDO_DIRECTORY), path].join(OsStr::new(":"));
        }
        image.extend(self.env.clone());
        image
    }
}
