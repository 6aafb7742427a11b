//! rustup's toolchains, and the crates that the host's cargo has already fetched.

use std::env;
use std::path::PathBuf;

use super::logins::{has_login, in_clone, without_logins};
use super::{Finder, WITHHELD_REGISTRY};
use crate::host::{children, directory_from};

/// The tables of cargo's config that decide how a build goes. The others may hold tokens.
const SHARED_TABLES: &[&str] = &[
    "alias",
    "build",
    "patch",
    "paths",
    "profile",
    "registries",
    "resolver",
    "source",
    "target",
    "term",
    "unstable",
];

impl Finder<'_> {
    pub(super) fn add_rustup(&mut self) {
        let rustup = self.untrusted.trusted(&directory_from("RUSTUP_HOME", self.home, ".rustup"));
        let Some(rustup) =
            rustup.filter(|it| self.is_narrow(&it.real) && it.real.join("toolchains").is_dir())
        else {
            return;
        };
        if self.exposure.found.insert(rustup.real.clone(), "rustup").is_some() {
            return;
        }
        self.exposure.env.push(("RUSTUP_HOME".into(), rustup.real.clone().into()));
        self.exposure
            .env
            .extend(env::var_os("RUSTUP_TOOLCHAIN").map(|name| ("RUSTUP_TOOLCHAIN".into(), name)));
        self.version_files.extend(["rust-toolchain", "rust-toolchain.toml"]);
        self.show(rustup);
    }

    fn cargo_home(&self) -> Option<PathBuf> {
        let home = self.untrusted.trusted(&directory_from("CARGO_HOME", self.home, ".cargo"))?;
        self.has_program("cargo").then_some(home.real)
    }

    pub(super) fn add_cargo_settings(&mut self) {
        let Some(cargo_home) = self.cargo_home() else { return };
        let secrets = ["credentials.toml", "credentials", "config.toml", "config"];
        self.exposure.hidden.extend(secrets.map(|name| cargo_home.join(name)));
        let text = ["config.toml", "config"].into_iter().find_map(|it| self.read_text(&cargo_home.join(it)));
        if let Some(config) = text.as_deref().and_then(without_credentials) {
            self.exposure.seeds.push((".cargo/config.toml".into(), config.into_bytes()));
        }
        if !(self.can_reach)(None) {
            self.exposure.env.push(("CARGO_NET_OFFLINE".into(), "true".into()));
        }
    }

    /// A registry that the sandbox cannot reach is shown from the host's cache, read-only, and cargo unpacks what
    /// it needs into its own home. One that it can reach starts empty, since cargo must be able to add to it.
    pub(super) fn add_crates(&mut self) {
        let Some(cargo_home) = self.cargo_home() else { return };
        let online = (self.can_reach)(None);
        let mut shared = Vec::new();
        if online {
            for index in children(&cargo_home.join("registry/index")) {
                let name = index.file_name().and_then(|name| name.to_str()).unwrap_or_default();
                if name.rsplit_once('-').is_some_and(|(host, _hash)| !(self.can_reach)(Some(host))) {
                    shared.extend([format!("registry/index/{name}"), format!("registry/cache/{name}")]);
                }
            }
        } else {
            shared.extend(["registry/index", "registry/cache"].map(String::from));
            if children(&cargo_home.join("git/db")).all(|clone| in_clone(&clone).is_empty()) {
                shared.push("git/db".into());
            }
        }
        for part in shared {
            if let Some(cache) = self.untrusted.trusted(&cargo_home.join(&part)) {
                self.exposure.binds.insert(self.inner_home.join(".cargo").join(part), cache);
            }
        }
    }
}

fn without_credentials(config: &str) -> Option<String> {
    let mut config: toml::Table = config.parse().ok()?;
    config.retain(|name, _| SHARED_TABLES.contains(&name));
    for (name, table) in &mut config {
        if ["patch", "registries", "source"].contains(&name.as_str()) {
            drop_credentials(table);
        }
    }
    Some(config.to_string())
}

fn drop_credentials(value: &mut toml::Value) {
    match value {
        toml::Value::Table(table) => {
            // `[patch]` has URLs as keys.
            table.retain(|key, _| {
                !["token", "secret-key", "credential-provider"].contains(&key) && !has_login(key)
            });
            table.iter_mut().for_each(|(_, inner)| drop_credentials(inner));
        }
        toml::Value::String(url) => {
            *url = if url.contains('?') { WITHHELD_REGISTRY.into() } else { without_logins(url) };
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_config_keeps_mirrors_and_loses_tokens() {
        let config = without_credentials(
            r#"
            registry.token = "canary"
            env.KEY = "canary"
            registries.corp = { index = "sparse+https://corp.example/", token = "canary" }
            registries.old = { index = "https://me:canary@old.example/" }
            registries.key = { index = "sparse+https://key.example/?canary" }
            source.crates-io.replace-with = "corp"
            "#,
        )
        .unwrap();
        assert!(!config.contains("canary") && config.contains("https://old.example/"), "{config}");
        assert!(config.contains("corp.example") && config.contains("replace-with"), "{config}");
    }
}
