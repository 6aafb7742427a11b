//! Where a registry's images are to be fetched, by Podman's `registries.conf` and Docker's `daemon.json`.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use crate::error::{Error, ErrorCode, Result};
use crate::host::children;
use crate::host::engine_settings::{config_directory, read_settings};
use crate::policy::image::reference::{DOCKER_HUB, Name, Version};
use crate::policy::paths::Untrusted;
use crate::policy::read_text;

#[derive(Default, Deserialize)]
#[serde(default)]
struct RegistriesFile {
    registry: Vec<Registry>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Registry {
    prefix: String,
    location: String,
    blocked: bool,
    mirror_by_digest_only: bool,
    mirror: Vec<Mirror>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Mirror {
    location: String,
    pull_from_mirror: String,
}

/// The names to try in turn. The last is the registry's own.
pub(super) fn locations(name: &Name, untrusted: &Untrusted) -> Result<Vec<Name>> {
    let mut registries = Vec::new();
    for file in podman_files().into_iter().filter(|file| untrusted.trusted(file).is_some()) {
        let parsed = toml::from_str::<RegistriesFile>(&read_text("the file", &file)?);
        let wrong =
            |error: toml::de::Error| Error::invalid(format!("{}: {}", file.display(), error.message()));
        registries.extend(parsed.map_err(wrong)?.registry);
    }
    let settings = if name.registry() == DOCKER_HUB { docker_settings(untrusted)? } else { Value::Null };
    let urls = settings["registry-mirrors"].as_array().into_iter().flatten().flat_map(Value::as_str);
    choose(name, &registries, urls)
}

fn docker_settings(untrusted: &Untrusted) -> Result<Value> {
    let files = [config_directory().join("docker/daemon.json"), "/etc/docker/daemon.json".into()];
    match files.iter().find(|file| untrusted.trusted(file).is_some()) {
        Some(file) if std::fs::File::open(file).is_ok() => return read_settings(file),
        // The daemon's may be for root alone.
        Some(file) => crate::operator::warn(format!(
            "{} cannot be read, so its mirrors are left out; list them in {}",
            file.display(),
            files[0].display()
        )),
        None => {}
    }
    Ok(Value::Null)
}

fn choose<'a>(
    name: &Name,
    registries: &[Registry],
    hub_mirrors: impl Iterator<Item = &'a str>,
) -> Result<Vec<Name>> {
    let (full, mut locations) = (name.to_string(), Vec::new());
    for url in hub_mirrors.filter(|_| name.registry() == DOCKER_HUB) {
        let location = url.split_once("://").map_or(url, |(_, rest)| rest).trim_end_matches('/');
        locations.push(format!("{location}{}", &full[DOCKER_HUB.len()..]));
    }
    let matching = registries.iter().filter_map(|it| Some((it, it.rest_of(name, &full)?)));
    match matching.max_by_key(|(it, _)| it.prefix().len()) {
        Some((registry, _)) if registry.blocked => {
            return Err(ErrorCode::PermissionDenied.because("registries.conf blocks its registry"));
        }
        Some((registry, rest)) => {
            let has_tag = matches!(name.version, Version::Tag(_));
            let serves = |mirror: &&Mirror| match mirror.pull_from_mirror.as_str() {
                "digest-only" => !has_tag,
                "tag-only" => has_tag,
                _ => !(has_tag && registry.mirror_by_digest_only),
            };
            locations
                .extend(registry.mirror.iter().filter(serves).map(|it| format!("{}{rest}", it.location)));
            locations.push(if registry.location.is_empty() {
                full.clone()
            } else {
                format!("{}{rest}", registry.location)
            });
        }
        None => locations.push(full.clone()),
    }
    let wrong = |location: &str| {
        Error::invalid(format!("the settings of its mirrors make it {location}, which is no name"))
    };
    locations.iter().map(|it| Name::parse(it).map_err(|_| wrong(it))).collect()
}

impl Registry {
    fn prefix(&self) -> &str {
        if self.prefix.is_empty() { &self.location } else { &self.prefix }
    }

    /// What follows the prefix, if the name has it.
    fn rest_of<'a>(&self, name: &Name, full: &'a str) -> Option<&'a str> {
        match self.prefix().strip_prefix('*') {
            Some(domain) => name.registry().ends_with(domain).then(|| &full[name.registry().len()..]),
            None => full.strip_prefix(self.prefix()).filter(|rest| {
                let ends_repository =
                    self.prefix().contains('/') && (rest.is_empty() || rest.starts_with([':', '@']));
                rest.starts_with('/') || ends_repository
            }),
        }
    }
}

/// The user's own file takes the place of all the system's. Later files win.
fn podman_files() -> Vec<PathBuf> {
    let (own, system) = (config_directory().join("containers"), Path::new("/etc/containers"));
    let directories = if own.join("registries.conf").exists() { vec![&*own] } else { vec![system, &own] };
    let named = std::env::var_os("CONTAINERS_REGISTRIES_CONF").map(PathBuf::from);
    let mut files = vec![named.unwrap_or_else(|| directories[0].join("registries.conf"))];
    for directory in directories {
        let start = files.len();
        files.extend(
            children(&directory.join("registries.conf.d"))
                .filter(|it| it.extension().is_some_and(|it| it == "conf")),
        );
        files[start..].sort();
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tried(name: &str) -> Result<Vec<String>> {
        let file: RegistriesFile = toml::from_str(
            r#"registry = [
                { location = "a.io", mirror = [{ location = "m.io/a" }, { location = "d.io", pull-from-mirror = "digest-only" }] },
                { prefix = "a.io/moved", location = "b.io/here" },
                { prefix = "*.bad.io", blocked = true },
            ]"#,
        )
        .unwrap();
        let found = choose(&Name::parse(name).unwrap(), &file.registry, ["https://hub.io/"].into_iter())?;
        Ok(found.iter().map(Name::to_string).collect())
    }

    #[test]
    fn the_longest_prefix_decides() {
        assert_eq!(tried("a.io/x:1").unwrap(), ["m.io/a/x:1", "a.io/x:1"]);
        assert_eq!(tried("a.io/moved/x:1").unwrap(), ["b.io/here/x:1"]);
        assert_eq!(tried("a.io:5000/x:1").unwrap(), ["a.io:5000/x:1"]);
        assert_eq!(tried("debian:12").unwrap(), ["hub.io/library/debian:12", "docker.io/library/debian:12"]);
        assert_eq!(tried("x.bad.io/y").unwrap_err().code(), ErrorCode::PermissionDenied);
    }
}
