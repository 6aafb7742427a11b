//! Policies that differ from another in one respect, and are for the same user's work. So they inherit all else.

use std::ffi::OsString;
use std::path::PathBuf;

use super::image::{PipInstall, Recipe};
use super::paths::Resolved;
use super::{Home, Policy};

impl Policy {
    /// For one call, beside the default sandbox, whose ports it cannot have too.
    pub fn throwaway(&self) -> Self {
        Self { home: Home { is_fresh: true, ..self.home.clone() }, publish: Vec::new(), ..self.clone() }
    }

    /// Adds what [`Request::for_warm_sandbox`](super::Request::for_warm_sandbox) has left out of `whole`.
    pub fn with_callers_part(&self, whole: &Self) -> Self {
        Self {
            env: whole.env.clone(),
            secrets: whole.secrets.clone(),
            requested_packages: whole.requested_packages.clone(),
            ..self.clone()
        }
    }

    /// Another's server must not get the home that the config file gives to the user's own work.
    pub fn with_home_name(&self, name: String) -> Self {
        let chosen = self.home.chosen.clone().filter(|_| !self.home.is_chosen_for_all);
        Self { home: Home { name: Some(name), chosen, ..self.home.clone() }, ..self.clone() }
    }

    /// For a wrapped server, which is somebody else's program even where it is given the workspace.
    pub fn with_programs(&self, programs: Vec<PathBuf>) -> Self {
        Self { programs, caches: false, ..self.clone() }
    }

    pub fn with_variable(&self, name: &str, value: OsString) -> Self {
        Self { env: self.env.clone().into_iter().chain([(name.into(), value)]).collect(), ..self.clone() }
    }

    pub fn with_readable_roots(&self, more: &[Resolved]) -> Self {
        Self { readable_roots: [&self.readable_roots, more].concat(), ..self.clone() }
    }

    pub fn with_hidden_files(&self, more: &[PathBuf]) -> Self {
        Self { hidden_files: [&self.hidden_files, more].concat(), ..self.clone() }
    }

    pub fn with_packages(&self, more: &[String]) -> Self {
        Self { packages: [&self.packages, more].concat(), ..self.clone() }
    }

    pub fn with_stored_image(&self, id: &str, is_untrusted: bool) -> Self {
        Self { image: Recipe { stored: Some(id.into()), is_untrusted, ..self.image.clone() }, ..self.clone() }
    }

    pub fn with_limits_of(&self, other: &Self) -> Self {
        Self { limits: other.limits, ..self.clone() }
    }

    pub fn with_pip_installs(&self, pip_installs: Vec<PipInstall>) -> Self {
        Self { image: Recipe { pip_installs, ..self.image.clone() }, ..self.clone() }
    }
}
