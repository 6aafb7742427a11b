//! Tells a sandbox's package managers which registries the user's use, and none of the credentials.
//!
//! A cache is keyed by its registry, so these settings matter offline too. Each file is built from a list of what
//! is known to be harmless, never by taking secrets out.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use super::logins::without_logins;
use super::{Finder, maven, npmrc};
use crate::host::directory_from;

/// Stands for a registry whose URL cannot be passed on. Without it, a tool would ask the public registry for
/// private packages' names, which anybody can take there.
pub(crate) const WITHHELD_REGISTRY: &str = "https://registry-withheld.invalid/";
/// Parts of the names of variables that are not filled in even in a host's name.
const SECRET_WORDS: &[&str] = &["TOKEN", "KEY", "SECRET", "PASS", "AUTH"];
const NPM_SWITCHES: &[&str] = &[
    "legacy-peer-deps",
    "ignore-scripts",
    "save-exact",
    "engine-strict",
    "strict-ssl",
    "audit",
    "fund",
    "update-notifier",
    "save-prefix",
    "package-lock",
    "lockfile-version",
    "omit-lockfile-registry-resolved",
    "minimum-release-age",
    "node-linker",
    "shamefully-hoist",
    "auto-install-peers",
];
const UV_KEYS: &[&str] = &[
    "index-strategy",
    "exclude-newer",
    "native-tls",
    "system-certs",
    "python-preference",
    "no-index",
    "prerelease",
    "resolution",
];
const UV_INDEX_KEYS: &[&str] = &["name", "default", "explicit", "format"];
const GO_PATTERNS: &[&str] = &[
    "GOPRIVATE",
    "GONOPROXY",
    "GONOSUMDB",
    "GOINSECURE",
    "GOTOOLCHAIN",
    "GOEXPERIMENT",
    "GO111MODULE",
    "CGO_ENABLED",
];
/// The starts of the `GOFLAGS` that are kept. Others, such as `-ldflags`, may hold a token.
const GO_FLAGS: &[&str] = &["-mod=", "-modcacherw", "-tags=", "-trimpath", "-buildvcs"];
/// They choose an interpreter, an environment or packages' versions, and hold no secret.
const CHOICE_VARIABLES: &[&str] = &[
    "UV_PYTHON",
    "UV_PYTHON_PREFERENCE",
    "UV_MANAGED_PYTHON",
    "UV_NO_MANAGED_PYTHON",
    "UV_PROJECT_ENVIRONMENT",
    "UV_EXCLUDE_NEWER",
    "UV_INDEX_STRATEGY",
    "UV_PRERELEASE",
    "UV_RESOLUTION",
    "PIPENV_VENV_IN_PROJECT",
];
/// Each holds a URL, or a list of them.
const URL_VARIABLES: &[&str] = &[
    "UV_DEFAULT_INDEX",
    "UV_INDEX",
    "UV_INDEX_URL",
    "UV_EXTRA_INDEX_URL",
    "BUN_CONFIG_REGISTRY",
    "pnpm_config_registry",
    "PNPM_CONFIG_REGISTRY",
    "YARN_REGISTRY",
    "YARN_NPM_REGISTRY_SERVER",
    "COREPACK_NPM_REGISTRY",
    "PLAYWRIGHT_DOWNLOAD_HOST",
    "MVNW_REPOURL",
];

impl Finder<'_> {
    pub(super) fn add_registries(&mut self) {
        self.add_npm_settings();
        self.add_pnpm_settings();
        self.add_yarn_settings();
        self.add_bun_settings();
        self.add_uv_settings();
        self.add_go_settings();
        self.add_maven_settings();
        for name in URL_VARIABLES {
            let value = env::var(name).ok().and_then(|it| self.public_urls(&it));
            self.exposure.env.extend(value.map(|value| (name.into(), value.into())));
        }
        if self.is_own {
            let choices = CHOICE_VARIABLES.iter().filter_map(|name| Some((name.into(), env::var_os(name)?)));
            self.exposure.env.extend(choices);
        }
    }

    /// One of `find-links`. A directory is named and not shown, since it may be one such as `~/Downloads`.
    pub(super) fn package_place(&self, place: &str) -> Option<String> {
        match place.contains("://") {
            true => self.registry_url(place),
            false => self.is_own.then(|| place.into()),
        }
    }

    /// A URL without its login. Only a sandbox that has the caches learns of a registry that it cannot reach.
    pub(super) fn public_url(&self, url: &str) -> Option<String> {
        let url = without_logins(url);
        let host = url.split_once("://")?.1.split(['/', ':']).next()?;
        // A query, or a variable that the tool fills in, is likely to be a token.
        let is_plain = !url.contains(['?', '$', '"']) && !url.contains(char::is_whitespace);
        (is_plain && (self.is_own || (self.can_reach)(Some(host)))).then_some(url)
    }

    /// A list keeps its separators, and words such as Go's `direct`.
    fn public_urls(&self, list: &str) -> Option<String> {
        const SEPARATORS: [char; 3] = [' ', ',', '|'];
        let public = |item: &str| {
            let url = item.trim_end_matches(SEPARATORS);
            let is_word = url.bytes().all(|byte| byte.is_ascii_lowercase());
            Some(if is_word { item.into() } else { self.registry_url(url)? + &item[url.len()..] })
        };
        list.split_inclusive(SEPARATORS).map(public).collect::<Option<String>>().filter(|it| !it.is_empty())
    }

    pub(super) fn config_home(&self) -> PathBuf {
        directory_from("XDG_CONFIG_HOME", self.home, ".config")
    }

    fn add_npm_settings(&mut self) {
        let named = ["NPM_CONFIG_USERCONFIG", "npm_config_userconfig"].into_iter().find_map(env::var_os);
        let is_prefix = |kind: &str| ["node", "npm"].contains(&kind);
        let global = self.exposure.found.iter().filter(|it| is_prefix(it.1)).map(|it| it.0.join("etc/npmrc"));
        let user =
            [self.config_home().join("pnpm/rc"), named.map_or(self.home.join(".npmrc"), PathBuf::from)];
        let texts: Vec<_> = global.chain(user).filter_map(|file| self.read_text(&file)).collect();
        let lines = texts.iter().flat_map(|it| it.lines());
        let settings: BTreeMap<_, _> = lines.filter_map(npm_setting).chain(npmrc::from_variables()).collect();
        let mut text = String::new();
        for (name, value) in settings {
            let kept = match name.as_str() {
                "cache" => self.configured.insert("npm_config_cache", value).and(None),
                "cache-dir" => self.configured.insert("npm_config_cache_dir", value).and(None),
                "store-dir" => self.configured.insert("npm_config_store_dir", value).and(None),
                name if is_npm_registry(name) => self.registry_url(&value),
                name if self.is_own && (npmrc::is_source(name) || NPM_SWITCHES.contains(&name)) => {
                    Some(value)
                }
                _ => None,
            };
            text.extend(kept.map(|value| format!("{name}={value}\n")));
        }
        self.set(".npmrc", text);
    }

    /// The same as [`Self::public_url`], or else [`WITHHELD_REGISTRY`] for a sandbox that would miss it.
    pub(super) fn registry_url(&self, url: &str) -> Option<String> {
        let is_withheld = url == WITHHELD_REGISTRY || url.contains('?');
        let fails_closed = !url.is_empty() && (self.is_own || is_withheld && (self.can_reach)(None));
        self.public_url(url).or_else(|| fails_closed.then(|| WITHHELD_REGISTRY.into()))
    }

    /// pnpm would start a store in the project, since it cannot link from the home; and it reinstalls a project
    /// whose store has moved. Version 11 reads the variable, and earlier ones the file.
    pub(super) fn set_pnpm_store(&mut self, store: &Path) {
        self.exposure.env.push(("pnpm_config_store_dir".into(), store.into()));
        self.set(".config/pnpm/rc", format!("store-dir={}\n", store.display()));
    }

    fn add_yarn_settings(&mut self) {
        let classic = self.read_text(&self.home.join(".yarnrc")).unwrap_or_default();
        let registry = |line: &str| {
            let (name, url) = line.split_once(' ').filter(|(name, _)| is_npm_registry(&unquoted(name)))?;
            Some(format!("{name} \"{}\"\n", self.registry_url(&unquoted(url))?))
        };
        let classic = classic.lines().filter_map(registry).collect();

        let (mut berry, mut scopes, mut top, mut scope) = (String::new(), String::new(), "", "");
        let text = self.read_text(&self.home.join(".yarnrc.yml")).unwrap_or_default();
        for (key, value) in text.lines().filter_map(|line| line.split_once(':')) {
            top = if key.starts_with([' ', '#']) { top } else { key };
            scope = if value.trim().is_empty() { key.trim() } else { scope };
            let url = self.registry_url(&unquoted(value)).filter(|_| key.trim() == "npmRegistryServer");
            match (top, url) {
                ("npmRegistryServer", Some(url)) => berry = format!("npmRegistryServer: \"{url}\"\n"),
                ("npmScopes", Some(url)) => {
                    scopes += &format!("  {scope}:\n    npmRegistryServer: \"{url}\"\n")
                }
                _ => {}
            }
        }
        if !scopes.is_empty() {
            berry += &format!("npmScopes:\n{scopes}");
        }
        self.set(".yarnrc", classic);
        self.set(".yarnrc.yml", berry);
    }

    fn add_uv_settings(&mut self) {
        let file = env::var_os("UV_CONFIG_FILE").map_or(self.config_home().join("uv/uv.toml"), PathBuf::from);
        let Some(settings) = self.read_toml(&file) else { return };
        if let Some(directory) = settings.get("cache-dir").and_then(toml::Value::as_str) {
            self.configured.insert("UV_CACHE_DIR", directory.into());
        }
        self.set(".config/uv/uv.toml", self.public_uv_settings(&settings).to_string());
    }

    /// Of the file, or of its `pip` table.
    fn public_uv_settings(&self, settings: &toml::Table) -> toml::Table {
        let place = |value: &toml::Value| Some(toml::Value::from(self.package_place(value.as_str()?)?));
        let url = |value: &toml::Value| Some(toml::Value::from(self.registry_url(value.as_str()?)?));
        let index = |value: &toml::Value| {
            let mut index = value.as_table()?.clone();
            index.retain(|key, _| UV_INDEX_KEYS.contains(&key));
            index.insert("url".into(), url(value.get("url")?)?);
            Some(toml::Value::from(index))
        };
        let kept = |(key, value): (&String, &toml::Value)| {
            let value = match key.as_str() {
                "pip" => toml::Value::Table(self.public_uv_settings(value.as_table()?)),
                "find-links" => toml::Value::Array(value.as_array()?.iter().filter_map(place).collect()),
                "index-url" => url(value)?,
                "extra-index-url" => toml::Value::Array(value.as_array()?.iter().filter_map(url).collect()),
                "index" => toml::Value::Array(value.as_array()?.iter().filter_map(index).collect()),
                key if self.is_own && UV_KEYS.contains(&key) => value.clone(),
                _ => return None,
            };
            Some((key.clone(), value))
        };
        settings.iter().filter_map(kept).collect()
    }

    /// From the variables, or from the file that `go env -w` writes.
    fn add_go_settings(&mut self) {
        let file = env::var_os("GOENV").map_or(self.config_home().join("go/env"), PathBuf::from);
        let text = self.read_text(&file).unwrap_or_default();
        let setting = |name: &str| {
            let written =
                || text.lines().find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into()));
            env::var(name).ok().or_else(written)
        };
        self.configured
            .extend(["GOPATH", "GOMODCACHE"].into_iter().filter_map(|it| Some((it, setting(it)?))));
        // Go takes a name with a dot in it for an HTTPS URL.
        let with_scheme = |it: &str| match it.contains('.') && !it.contains(":/") && !it.starts_with('/') {
            true => format!("https://{it}"),
            false => it.into(),
        };
        let proxy =
            setting("GOPROXY").map(|it| String::from_iter(it.split_inclusive([',', '|']).map(with_scheme)));
        let proxy = proxy.and_then(|it| self.public_urls(&it));
        self.exposure.env.extend(proxy.map(|it| ("GOPROXY".into(), it.into())));
        if self.is_own {
            let is_off = setting("GOSUMDB").filter(|it| it == "off").map(|it| (&"GOSUMDB", it));
            let patterns = GO_PATTERNS.iter().filter_map(|name| Some((name, setting(name)?)));
            self.exposure.env.extend(patterns.chain(is_off).map(|(name, it)| (name.into(), it.into())));
            let flags: String = setting("GOFLAGS").unwrap_or_default();
            let is_kept = |flag: &&str| GO_FLAGS.iter().any(|it| flag.starts_with(it));
            let kept = Vec::from_iter(flags.split_whitespace().filter(is_kept)).join(" ");
            self.exposure.env.extend((!kept.is_empty()).then(|| ("GOFLAGS".into(), kept.into())));
        }
    }

    fn add_maven_settings(&mut self) {
        let text = self.read_text(&self.home.join(".m2/settings.xml"));
        let settings = text.and_then(|it| maven::Settings::read(&it, &|url| self.registry_url(url)));
        let options = ["MAVEN_ARGS", "MAVEN_OPTS"].map(|name| env::var(name).unwrap_or_default()).join(" ");
        let option =
            options.split(' ').find_map(|it| it.strip_prefix("-Dmaven.repo.local=")).map(String::from);
        let repository = option.or(settings.as_ref().and_then(|it| it.local_repository.clone()));
        self.configured.extend(repository.map(|it| ("maven.repo.local", it.replace("${user.home}", "~"))));
        self.set(
            ".m2/settings.xml",
            settings.filter(|it| it.has_sources).map(|it| it.public).unwrap_or_default(),
        );
    }
}

/// A value in YAML, without its quotes and a comment.
pub(super) fn unquoted(text: &str) -> String {
    text.split(" #").next().unwrap_or(text).trim().trim_matches(['"', '\'']).to_owned()
}

pub(super) fn is_npm_registry(name: &str) -> bool {
    name.ends_with("registry") && npmrc::is_source(name)
}

/// What a variable fills in may be a token, so only `${HOME}` and those in a registry's host are filled in.
pub(super) fn npm_setting(line: &str) -> Option<(String, String)> {
    if !line.replace("${HOME}", "").contains("${") {
        return npmrc::assignment(line);
    }
    let (name, value) = line.split_once('=').filter(|(name, _)| is_npm_registry(name.trim()))?;
    let url = value.split([';', '#']).next()?.trim().trim_matches(['"', '\'']);
    Some((name.trim().into(), with_host_filled(url).unwrap_or_else(|| WITHHELD_REGISTRY.into())))
}

/// Fails if a variable is unset, is in another part of the URL, or holds more than a host and a port.
fn with_host_filled(url: &str) -> Option<String> {
    let url = without_logins(url);
    let (scheme, rest) = url.split_once("://")?;
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let mut pieces = authority.split("${");
    let mut host = pieces.next()?.to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_once('}')?;
        let is_secret = SECRET_WORDS.iter().any(|word| name.to_uppercase().contains(word));
        host += &env::var(name.trim_end_matches('?')).ok().filter(|it| !it.is_empty() && !is_secret)?;
        host += rest;
    }
    let is_host = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte));
    Some(format!("{scheme}://{host}/{path}")).filter(|it| is_host && !it.contains('$'))
}
