//! The files that a home is given for Python's sake, and the virtual environments that are in view.

use std::path::{Path, PathBuf};

use super::{Plan, Source};
use crate::policy::Policy;

/// The system's Python is read-only here, so pip installs in the home and can break nothing.
const PIP_SETTINGS: &str = "[global]\nbreak-system-packages = true\ndisable-pip-version-check = true\n";

impl Plan {
    pub(super) fn add_python(&mut self, policy: &Policy) {
        // Installers add lines to it, which must last.
        if self.source_of(&self.home).is_none_or(|home| home.join(".profile").symlink_metadata().is_err()) {
            self.seeds.push((
                ".profile".into(),
                [super::RESTORE_PATH, include_str!("profile.sh")].join("\n").into(),
            ));
        }
        // A host that is refused stays so, however often pip tries.
        let retries = if policy.network.is_on() { "" } else { "retries = 0\n" };
        self.seeds.push((".pip/pip.conf".into(), [PIP_SETTINGS, retries].concat().into()));
    }

    pub(super) fn source_of(&self, mount_point: &Path) -> Option<&PathBuf> {
        match self.view.enclosing(mount_point)? {
            (target, Source::Host { path, .. } | Source::Private { path }) if target == mount_point => {
                Some(path)
            }
            _ => None,
        }
    }

    /// The workspace's virtual environment, and whether it has pip.
    pub fn venv(&self) -> Option<(PathBuf, bool)> {
        let workspace = self.source_of(&self.host_workdir)?;
        let (inside, programs) = (self.workdir.join(".venv"), workspace.join(".venv/bin"));
        programs.join("python3").symlink_metadata().ok()?;
        // One that was made at another path, as on the host of a container, does not work here.
        let is_for_here =
            *workspace == self.workdir || crate::host::toolchains::is_venv_at(&programs, &inside);
        is_for_here.then(|| (inside, programs.join("pip").exists()))
    }
}
