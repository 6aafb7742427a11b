//! The files outside the workspace by which version managers choose a version. Without them, a shim would quietly
//! run another.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use super::Finder;
use super::logins::has_login;
use super::pattern::expand;
use crate::host::directory_from;

/// In each directory; the later counts.
const MISE_FILES: &[&str] =
    &[".config/mise.toml", "mise.toml", ".mise.toml", "mise.local.toml", ".mise.local.toml"];
/// `env`, `tasks` and the other settings may hold tokens.
const MISE_SETTINGS: &[&str] =
    &["idiomatic_version_file_enable_tools", "legacy_version_file", "disable_tools", "experimental"];
const MISE_TOOL_OPTIONS: &[&str] = &["version", "exe", "bin", "bin_path", "matching", "os"];

impl Finder<'_> {
    pub(super) fn add_version_files(&mut self, workspace: Option<&Path>) {
        let above: Vec<_> = workspace.iter().flat_map(|it| it.ancestors().skip(1)).collect();
        if self.is_own {
            self.add_uvs_choice();
        }
        // The nearest goes to the root directory, where each manager's search ends, and where its mount point
        // does not last as one in the home would.
        for name in std::mem::take(&mut self.version_files) {
            let nearest = above.iter().find_map(|directory| self.chooser(directory, name));
            if let Some(file) =
                nearest.and_then(|it| self.untrusted.trusted(&it)).filter(|it| !it.is_directory)
            {
                self.exposure.binds.insert(Path::new("/").join(name), file);
            }
        }
        let outermost_first: Vec<_> = [self.home]
            .into_iter()
            .filter(|it| !above.contains(it))
            .chain(above.iter().rev().copied())
            .collect();
        let has = |kind| self.exposure.found.values().any(|it| *it == kind);
        let (has_asdf, has_mise) = (has("asdf"), has("mise"));
        if has_asdf {
            let tools: BTreeMap<_, _> =
                outermost_first.iter().flat_map(|it| self.tool_versions(it)).collect();
            self.set(
                ".tool-versions",
                tools.iter().map(|(tool, it)| format!("{tool} {}\n", it.join(" "))).collect(),
            );
            let settings = self.read_text(&self.home.join(".asdfrc")).unwrap_or_default();
            let legacy = settings.lines().find(|line| line.starts_with("legacy_version_file"));
            self.set(".asdfrc", legacy.map(|line| format!("{line}\n")).unwrap_or_default());
        }
        if has_mise {
            self.add_mise_config(&outermost_first);
            // Its record of what the user trusts is not shown, and here a project's config can do no harm.
            self.exposure.env.extend(workspace.map(|it| ("MISE_TRUSTED_CONFIG_PATHS".into(), it.into())));
        }
    }

    /// uv has no layout by which to know of it, since any package manager may have installed it.
    fn add_uvs_choice(&mut self) {
        self.version_files.insert(".python-version");
        let pinned = self.read_text(&self.config_home().join("uv/.python-version")).unwrap_or_default();
        let versions = pinned.lines().filter(|it| !it.starts_with('#'));
        self.set(".config/uv/.python-version", versions.flat_map(|it| [it, "\n"]).collect());
    }

    /// A directory above the workspace may be another sandbox's, which could point a link at a secret.
    fn chooser(&self, directory: &Path, name: &str) -> Option<PathBuf> {
        let file = self.untrusted.trusted(&directory.join(name))?;
        (file.links.is_empty() || directory == self.home).then_some(file.real)
    }

    fn tool_versions(&self, directory: &Path) -> Vec<(String, Vec<String>)> {
        let text = self.chooser(directory, ".tool-versions").and_then(|it| self.read_text(&it));
        let entry = |line: &str| {
            let mut words = line.split('#').next()?.split_whitespace().map(String::from);
            Some((words.next()?, words.collect()))
        };
        text.unwrap_or_default().lines().filter(|it| !has_login(it)).filter_map(entry).collect()
    }

    /// One global config that chooses as the user's own and those above the workspace do together.
    fn add_mise_config(&mut self, directories: &[&Path]) {
        let own = directory_from("MISE_CONFIG_DIR", &self.config_home(), "mise");
        let mut global = expand(&own, "conf.d/*.toml");
        global.sort();
        global.push(env::var_os("MISE_GLOBAL_CONFIG_FILE").map_or(own.join("config.toml"), PathBuf::from));
        let mut layers: Vec<_> = global.iter().filter_map(|file| self.read_toml(file)).collect();
        for directory in directories {
            let tools = self.tool_versions(directory).into_iter().map(|(tool, it)| (tool, it.into()));
            layers.push(toml::Table::from_iter([("tools".into(), toml::Value::Table(tools.collect()))]));
            layers
                .extend(MISE_FILES.iter().filter_map(|name| self.read_toml(&self.chooser(directory, name)?)));
        }
        let mut merged = BTreeMap::<String, toml::Table>::new();
        for (section, entries) in layers.into_iter().flatten() {
            let toml::Value::Table(entries) = entries else { continue };
            for (key, mut value) in entries {
                let is_public = match section.as_str() {
                    "tools" => {
                        drop_options(&mut value);
                        true
                    }
                    "settings" => MISE_SETTINGS.contains(&key.as_str()),
                    other => ["alias", "tool_alias"].contains(&other),
                };
                if is_public && !has_login(format!("{key} {value}")) {
                    merged.entry(section.clone()).or_default().insert(key, value);
                }
            }
        }
        let merged: toml::Table = merged.into_iter().map(|(name, it)| (name, it.into())).collect();
        self.set(".config/mise/config.toml", merged.to_string());
    }
}

fn drop_options(tool: &mut toml::Value) {
    match tool {
        toml::Value::Table(options) => options.retain(|key, _| MISE_TOOL_OPTIONS.contains(&key)),
        toml::Value::Array(versions) => versions.iter_mut().for_each(drop_options),
        _ => {}
    }
}
