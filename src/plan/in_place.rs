//! The plan where nothing can be mounted, so that every directory is used at its path on the host.

use std::env;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Access, Plan, Source, Storage};
use crate::error::Result;
use crate::host::store::Store;
use crate::host::toolchains::Exposure;
use crate::policy::{Policy, SandboxMode};

impl Plan {
    /// The home at `home`, a directory that takes the place of /tmp, and the scratch workspace if there is to be one.
    pub(super) fn settle_in_place(
        &mut self,
        home: PathBuf,
        policy: &Policy,
        store: &Store,
        storage: &mut Storage,
    ) -> Result<()> {
        let temporary = storage.scratch(store, "tmp")?;
        self.env.insert("TMPDIR".into(), temporary.clone().into());
        self.home = home.clone();
        for path in [home, temporary] {
            self.view.mount(&path.clone(), Source::Private { path });
        }
        if policy.workspace.is_none() {
            let path = storage.scratch(store, "workspace")?;
            (self.workdir, self.host_workdir) = (path.clone(), path.clone());
            let source = match policy.mode {
                SandboxMode::ReadOnly => {
                    Source::Host { path, is_directory: true, access: Access::ReadAsOwner }
                }
                SandboxMode::WorkspaceWrite => Source::Private { path },
            };
            self.view.mount(&self.workdir, source);
        }
        Ok(())
    }

    /// Only an installer has a network here, and with no gateway it goes through the user's proxy itself.
    pub(super) fn pass_on_proxy(&mut self) {
        let is_proxy = |name: &[u8]| name.to_ascii_uppercase().ends_with(b"_PROXY");
        self.env.extend(env::vars_os().filter(|(name, _)| is_proxy(name.as_bytes())));
    }
}

/// Points the variables that name a toolchain's place inside at its place on the host.
pub(super) fn leave_in_place(exposure: &mut Exposure, home: &Path) {
    let moved = exposure.binds.iter().filter(|(target, it)| **target != it.real && !target.starts_with(home));
    for (target, source) in moved {
        let (Some(target), Some(real)) = (target.to_str(), source.real.to_str()) else { continue };
        for (_, value) in &mut exposure.env {
            if let Some(text) = value.to_str() {
                *value = text.replace(target, real).into();
            }
        }
    }
}
