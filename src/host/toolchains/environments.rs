//! The virtual environments that Poetry, Pipenv and Hatch keep for the workspace, outside it. Without its own,
//! `poetry run` would quietly use the system's Python.
//!
//! Each tool names an environment by a digest of the project's path. So the workspace's contents decide nothing, and
//! no other project's environment is shown.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE;
use sha2::{Digest, Sha256};

use super::Finder;
use super::layouts::PROJECT_VENV;
use super::pattern::expand;
use crate::host::{children, directory_from};
use crate::policy::paths::Link;

/// Where the tools look in a sandbox's home, which has none of the variables that move them.
const POETRY: &str = ".cache/pypoetry/virtualenvs";
const PIPENV: &str = ".local/share/virtualenvs";
const HATCH: &str = ".local/share/hatch/env/virtual";

impl Finder<'_> {
    pub(super) fn add_project_environments(&mut self, workspace: &Path) {
        let cache = directory_from("XDG_CACHE_HOME", self.home, ".cache");
        let data = directory_from("XDG_DATA_HOME", self.home, ".local/share");
        let id = digest(workspace);

        let poetry = directory_from("POETRY_CACHE_DIR", &cache, "pypoetry");
        let poetry = directory_from("POETRY_VIRTUALENVS_PATH", &poetry, "virtualenvs");
        if self.add_environments(&poetry, POETRY, named_with(&poetry, &format!("-{id}-py"))) {
            self.add_poetrys_choice(&poetry, &id);
        }
        let pipenv = directory_from("WORKON_HOME", &data, "virtualenvs");
        let suffix = format!("-{}", digest(&workspace.join("Pipfile")));
        self.add_environments(&pipenv, PIPENV, named_with(&pipenv, &suffix));
        let hatch = directory_from("HATCH_DATA_DIR", &data, "hatch").join("env/virtual");
        self.add_environments(&hatch, HATCH, expand(&hatch, &format!("*/{id}/*")));
    }

    /// Shows those of the `found` paths below `top` that are environments. Returns whether any is.
    fn add_environments(&mut self, top: &Path, usual: &str, found: Vec<PathBuf>) -> bool {
        let mut has_any = false;
        for path in found {
            let environment = self.untrusted.trusted(&path);
            let Some(real) = environment.map(|it| it.real).filter(|it| it.join("pyvenv.cfg").is_file())
            else {
                continue;
            };
            let Some(below) = path.strip_prefix(top).ok().filter(|_| self.is_narrow(&real)) else { continue };
            has_any = true;
            self.exposure.found.insert(real.clone(), PROJECT_VENV.kind);
            self.add_layout(&PROJECT_VENV, &real);
            // Its scripts name the first, and the tool looks at the second.
            for place in [path.clone(), self.inner_home.join(usual).join(below)] {
                if place != real && self.exposure.links.iter().all(|link| !place.starts_with(&link.path)) {
                    self.exposure.links.insert(Link { path: place, target: real.clone() });
                }
            }
        }
        has_any
    }

    /// What `poetry env use` has chosen for this project.
    fn add_poetrys_choice(&mut self, top: &Path, id: &str) {
        let mut choices = self.read_toml(&top.join("envs.toml")).unwrap_or_default();
        choices.retain(|name, _| name.ends_with(id));
        if !choices.is_empty() {
            self.exposure.seeds.push((Path::new(POETRY).join("envs.toml"), choices.to_string().into()));
        }
    }
}

fn digest(path: &Path) -> String {
    BASE64_URL_SAFE.encode(&Sha256::digest(path.as_os_str().as_encoded_bytes())[..6])
}

fn named_with(directory: &Path, part: &str) -> Vec<PathBuf> {
    children(directory)
        .filter(|it| it.file_name().is_some_and(|it| it.to_string_lossy().contains(part)))
        .collect()
}
