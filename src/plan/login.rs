//! The account that commands run as.

use std::env;
use std::path::{Path, PathBuf};

use super::{Plan, Rootfs, USER};
use crate::policy::{Policy, paths};

#[derive(serde::Serialize)]
pub(crate) struct Login {
    pub name: String,
    pub shell: PathBuf,
}

impl Default for Login {
    fn default() -> Self {
        Self { name: USER.into(), shell: "/bin/sh".into() }
    }
}

impl Plan {
    /// Among the host's programs it is like the user's own, since ssh and database clients log in under its name.
    pub(super) fn add_login(&mut self, policy: &Policy) {
        // A home at a path of the caller's choice comes with E2B's account.
        if self.rootfs == Rootfs::Host && policy.home.path.is_none() {
            let usual = Login::default();
            let shell = users_shell().filter(|it| self.can_run(it)).unwrap_or(usual.shell);
            self.env.insert("SHELL".into(), shell.clone().into());
            self.login = Login { name: users_name().unwrap_or(usual.name), shell };
        }
        self.env.extend(["USER", "LOGNAME"].map(|name| (name.into(), self.login.name.clone().into())));
    }

    fn can_run(&self, shell: &Path) -> bool {
        paths::resolve(shell).is_ok_and(|it| {
            let has_links =
                it.links.iter().all(|link| self.view.shows(&link.path) || self.links.contains(link));
            !it.is_directory && has_links && self.view.shows(&it.real)
        })
    }
}

/// Not one that the sandbox's `passwd` has for another account.
fn users_name() -> Option<String> {
    let is_plain =
        |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-@".contains(&byte));
    let fits = |name: &String| {
        is_plain(name) && !name.starts_with('-') && !["", "root", "nobody"].contains(&&**name)
    };
    ["USER", "LOGNAME"].into_iter().find_map(|variable| env::var(variable).ok()).filter(fits)
}

fn users_shell() -> Option<PathBuf> {
    // A service or a desktop program may have no `SHELL`.
    let listed = || {
        let (accounts, uid) =
            (std::fs::read_to_string("/etc/passwd").ok()?, rustix::process::geteuid().as_raw());
        let own =
            accounts.lines().find(|line| line.split(':').nth(2).is_some_and(|it| it.parse() == Ok(uid)))?;
        own.rsplit(':').next().map(PathBuf::from)
    };
    let shell = env::var_os("SHELL").map(PathBuf::from).or_else(listed);
    shell.filter(|it| it.is_absolute() && !it.ends_with("nologin") && !it.ends_with("false"))
}
