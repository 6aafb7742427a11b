//! The files in which pnpm keeps its settings from version 11 on. Earlier ones use npm's syntax and files.

use super::Finder;
use super::registries::{is_npm_registry, npm_setting, unquoted};

const SWITCHES: &[&str] =
    &["autoInstallPeers", "ignoreScripts", "minimumReleaseAge", "nodeLinker", "saveExact", "shamefullyHoist"];

impl Finder<'_> {
    pub(super) fn add_pnpm_settings(&mut self) {
        let directory = self.config_home().join("pnpm");
        let text = self.read_text(&directory.join("auth.ini")).unwrap_or_default();
        let registries = text.lines().filter_map(npm_setting).filter(|(name, _)| is_npm_registry(name));
        let lines =
            registries.filter_map(|(name, url)| Some(format!("{name}={}\n", self.registry_url(&url)?)));
        let registries: String = lines.collect();
        self.set(".config/pnpm/auth.ini", registries);

        let (mut settings, mut scopes, mut top) = (String::new(), String::new(), "");
        let text = self.read_text(&directory.join("config.yaml")).unwrap_or_default();
        for (key, value) in text.lines().filter_map(|line| line.split_once(':')) {
            let is_top = !key.starts_with([' ', '#']);
            top = if is_top { key } else { top };
            let (name, value) = (unquoted(key), unquoted(value));
            let url = self.registry_url(&value);
            match (top, is_top) {
                ("storeDir", true) => _ = self.configured.insert("pnpm_config_store_dir", value),
                ("cacheDir", true) => _ = self.configured.insert("npm_config_cache_dir", value),
                ("registry", true) => settings.extend(url.map(|url| format!("registry: \"{url}\"\n"))),
                ("registries", false) if name == "default" || name.starts_with('@') => {
                    scopes.extend(url.map(|url| format!("  \"{name}\": \"{url}\"\n")));
                }
                (_, true) if self.is_own && SWITCHES.contains(&top) => {
                    settings += &format!("{top}: {value}\n")
                }
                _ => {}
            }
        }
        if !scopes.is_empty() {
            settings += &format!("registries:\n{scopes}");
        }
        self.set(".config/pnpm/config.yaml", settings);
    }
}
