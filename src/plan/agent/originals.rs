//! Guards the user's own agent files where they lie in the workspace, as in a repository of dotfiles.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Furnisher;
use crate::checkpoint::report::listed;
use crate::error::{Error, Result};
use crate::host::agent::UserFiles;
use crate::policy::agent::Profile;
use crate::policy::paths;

impl Furnisher<'_> {
    /// Those of every agent, since it does not matter which one plants a hook.
    pub(super) fn guard_originals(&mut self) -> Result<()> {
        let (agent, built_in) = (self.agent, Profile::built_in()?);
        let mut places = BTreeSet::from_iter(self.named.iter().map(|it| self.files.place(it)));
        for profile in built_in.values().chain([&agent.profile]) {
            let files = UserFiles::new(profile, self.files.untrusted.clone());
            // As a whole, since what is missing there could be made.
            let directories = profile.settings.keys().filter_map(|it| it.path().parent());
            for place in directories.filter(|it| it.parent().is_some()).map(|it| files.place(it)) {
                self.refuse_as_workspace(&place)?;
                places.insert(place);
            }
            let patterns = profile.settings.keys().chain(&profile.instructions).chain(&profile.shown);
            let entries = profile.shown.iter().flat_map(|it| files.shown_names(it));
            places
                .extend(patterns.flat_map(|it| files.matching(it)).chain(entries).map(|it| files.place(&it)));
            for file in profile.login.iter().flat_map(|it| &it.files) {
                self.hide_login(&files.place(file.path()));
            }
        }

        let mut guarded: Vec<PathBuf> = Vec::new();
        for place in places {
            let Ok(real) = paths::real(&place) else { continue };
            let is_exposed = self.files.untrusted.trusted(&place).is_none() && !self.is_opened(&real);
            // A workspace that is itself a skill is there to be edited.
            if is_exposed && !self.plan.host_workdir.starts_with(&real) {
                self.plan.view.protect(&place);
                if !guarded.iter().any(|it| real.starts_with(it)) {
                    guarded.push(real);
                }
            }
        }
        let top = self.plan.host_workdir.clone();
        if let Some(names) = listed(guarded.iter().map(|it| it.strip_prefix(&top).unwrap_or(it))) {
            self.plan.warnings.push(format!(
                "your agents on the host obey these, so they are read-only in the workspace, and are not taken as your \
                 settings: {names}; --writable-root PATH opens one"
            ));
        }
        Ok(())
    }

    fn is_opened(&self, real: &Path) -> bool {
        self.policy.writable_roots.iter().any(|it| real.starts_with(&it.real))
    }

    fn refuse_as_workspace(&self, directory: &Path) -> Result<()> {
        let top = &self.plan.host_workdir;
        let is_it = paths::real(directory).is_ok_and(|real| real == *top);
        if !is_it || self.is_opened(top) || self.plan.view.writable_root(top).is_none() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the workspace is {}, from which an agent on the host takes its hooks and servers",
            directory.display()
        ))
        .advise("start in one skill's directory, or add --writable-root . to let it change all that"))
    }

    fn hide_login(&mut self, place: &Path) {
        let Ok(real) = paths::real(place) else { return };
        if real.starts_with(&self.plan.host_workdir) && self.policy.roots().all(|it| it.real != real) {
            self.plan.view.hide(place);
        }
    }
}
