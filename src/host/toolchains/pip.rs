//! Where the user's pip and uv get packages from.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};

use super::logins::{WITHHELD_FROM_IMAGE, has_login, without_logins};
use super::{Extras, Finder, WITHHELD_REGISTRY, netrc, read_trusted, text_variables};
use crate::host::directory_from;
use crate::policy::network::Host;
use crate::policy::paths::{self, Resolved, Untrusted, expand_home, is_system_path};

/// The settings that decide which files are found.
const SOURCES: &[&str] = &["index-url", "extra-index-url", "find-links", "no-index", "pre"];
const OTHERS: &[&str] = &["trusted-host", "cert", "client-cert", "timeout", "retries", "proxy"];
const SWITCHES: &[&str] = &["no-index", "pre"];
/// What pip takes for its CA bundle where it has no setting of its own.
const CA_VARIABLES: &[&str] = &["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"];
const UV_VARIABLES: &[&str] = &[
    "UV_INDEX",
    "UV_DEFAULT_INDEX",
    "UV_EXTRA_INDEX_URL",
    "UV_FIND_LINKS",
    "UV_INSECURE_HOST",
    "UV_EXCLUDE_NEWER",
];
/// Of `uv.toml` and its `pip` table. Others, such as `no-binary`, would have uv run a package's code.
const UV_SOURCES: &str = "index index-url extra-index-url find-links no-index index-strategy allow-insecure-host \
                          exclude-newer exclude-newer-package prerelease resolution native-tls system-certs";
const NOT_IN_URLS: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'#').add(b'?');

type Settings = BTreeMap<&'static str, String>;

/// Holds credentials.
#[derive(Default)]
pub(crate) struct Index {
    /// By pip's names. A list is separated by spaces.
    pub settings: Settings,
    /// What to write in the installer's sandbox, by path. Some are named after the setting that they are for.
    pub files: BTreeMap<&'static str, Vec<u8>>,
    /// The directories that the settings name.
    pub local: Vec<Resolved>,
    pub uv_variables: BTreeMap<String, String>,
    /// The settings that could not be followed, and why.
    pub caveats: Vec<String>,
    /// The user's whole file.
    netrc: Option<Vec<u8>>,
}

impl Index {
    /// Takes nothing from a file that a sandbox could have written.
    pub fn read(untrusted: &Untrusted) -> Self {
        let home = paths::home().unwrap_or_default();
        let mut this = Self { settings: read_settings(untrusted, &home), ..Self::default() };
        if let Some(bundle) =
            CA_VARIABLES.iter().find_map(|name| env::var(name).ok().filter(|it| !it.is_empty()))
        {
            this.settings.entry("cert").or_insert(bundle);
        }
        if this.settings.remove("proxy").is_some() {
            this.caveats.push("pip's `proxy` setting is not used: set HTTPS_PROXY for Tideyard".into());
        }
        for name in ["cert", "client-cert"] {
            this.add_certificate(name, untrusted);
        }
        for name in ["index-url", "extra-index-url", "find-links"] {
            let places = this.settings.remove(name).unwrap_or_default();
            // As for pip, missing links are no error. A missing index must not make way for the public one.
            let locate = |it: &str| this.locate(it, untrusted).or((name != "find-links").then(|| it.into()));
            let places: Vec<_> = places.split_whitespace().filter_map(locate).collect();
            this.settings.extend((!places.is_empty()).then(|| (name, places.join(" "))));
        }
        this.netrc = read_netrc(untrusted, &home);
        if !this.settings.contains_key("index-url") {
            let file = directory_from("XDG_CONFIG_HOME", &home, ".config").join("uv/uv.toml");
            let named = env::var_os("UV_CONFIG_FILE").map(PathBuf::from);
            let mut files = named.into_iter().chain([file, "/etc/uv/uv.toml".into()]);
            let sources = files.find_map(|it| read_trusted(untrusted, &it)).map(|it| uv_sources(&it));
            this.files.extend(sources.filter(|it| !it.is_empty()).map(|it| ("uv.toml", it.into_bytes())));
            let is_wanted = |name: &str| UV_VARIABLES.contains(&name) || name.starts_with("UV_INDEX_");
            this.uv_variables = text_variables().filter(|(name, _)| is_wanted(name)).collect();
        }
        this
    }

    /// Adds the logins for the hosts that the settings and the `requirements` name, and for no others.
    pub fn add_logins(&mut self, requirements: &BTreeSet<String>) {
        let Some(whole) = self.netrc.take() else { return };
        let text = requirements.iter().fold(self.sources(), |text, it| text + " " + it);
        let host = |url: &str| {
            let place = url.split(['/', ' ', '"', '\'', '\n']).next()?.rsplit('@').next()?;
            let name = place.split(':').next().filter(|it| Host::parse(it).is_ok())?;
            Some(name.to_lowercase())
        };
        let hosts = text.split("://").skip(1).filter_map(host).collect();
        let logins = netrc::for_hosts(&String::from_utf8_lossy(&whole), &hosts);
        self.files.extend((!logins.is_empty()).then(|| ("~/.netrc", logins.into_bytes())));
    }

    /// Leaves out every password and key, those in the `requirements` too, for a Python that could be anybody's.
    pub fn withhold_logins(&mut self, requirements: &mut BTreeSet<String>) {
        let before = (self.settings.clone(), self.contents(), requirements.clone());
        self.settings.remove("client-cert");
        self.files.retain(|name, _| !["client-cert", "~/.netrc"].contains(name));
        self.uv_variables.retain(|name, _| !is_login_variable(name));
        for text in self.settings.values_mut().chain(self.uv_variables.values_mut()) {
            *text = without_logins(text);
        }
        if let Some(file) = self.files.get_mut("uv.toml") {
            *file = without_logins(&String::from_utf8_lossy(file)).into_bytes();
        }
        *requirements = requirements.iter().map(|it| without_logins(it)).collect();
        if before != (self.settings.clone(), self.contents(), requirements.clone()) {
            self.caveats.push(WITHHELD_FROM_IMAGE.into());
        }
    }

    /// All that an installer is given, each with its name for the user.
    pub fn contents(&self) -> Vec<(String, String)> {
        let pip = self.settings.iter().map(|(name, it)| (format!("pip's `{name}`"), it.clone()));
        let files = ["~/.netrc", "uv.toml"].into_iter().filter_map(|name| self.files.get_key_value(name));
        let files = files.map(|(name, it)| (name.to_string(), String::from_utf8_lossy(it).into()));
        pip.chain(self.uv_variables.clone()).chain(files).filter(|(_, text)| !text.is_empty()).collect()
    }

    fn add_certificate(&mut self, name: &'static str, untrusted: &Untrusted) {
        let Some(path) = self.settings.remove(name).map(|it| expand_home(it.as_ref())) else { return };
        match (untrusted.trusted(&path), read_trusted(untrusted, &path)) {
            (_, Some(contents)) => {
                self.files.insert(name, contents);
                self.settings.insert(name, String::new());
            }
            (Some(directory), None) if directory.is_directory => {
                self.settings.insert(name, directory.real.to_string_lossy().into());
                self.show(directory);
            }
            _ => self
                .caveats
                .push(format!("{} is not used: it is missing, or a sandbox could write it", path.display())),
        }
    }

    /// A place as the installer can reach it.
    fn locate(&mut self, place: &str, untrusted: &Untrusted) -> Option<String> {
        let path = match place.strip_prefix("file://") {
            Some(path) => PathBuf::from(&*percent_decode_str(path).decode_utf8_lossy()),
            None if place.contains("://") => return Some(place.into()),
            None => expand_home(place.as_ref()),
        };
        let found = paths::resolve(&path).ok().filter(|it| untrusted.planted_link(it).is_none())?;
        let url =
            format!("file://{}", percent_encode(found.real.as_os_str().as_encoded_bytes(), NOT_IN_URLS));
        self.show(found);
        Some(url)
    }

    fn show(&mut self, resolved: Resolved) {
        self.local.extend(Some(resolved).filter(|it| !is_system_path(&it.real)));
    }

    /// All that decides which files are found, as words.
    pub fn sources(&self) -> String {
        let pip =
            self.settings.iter().filter(|(name, _)| SOURCES.contains(name)).map(|(name, it)| (*name, it));
        let uv = self
            .uv_variables
            .iter()
            .map(|(name, it)| (name.as_str(), it))
            .filter(|(name, _)| !is_login_variable(name));
        let words: String = pip.chain(uv).map(|(name, value)| format!("{name} {value} ")).collect();
        words + &String::from_utf8_lossy(self.files.get("uv.toml").map_or(&[], Vec::as_slice))
    }
}

fn is_login_variable(name: &str) -> bool {
    name.ends_with("_USERNAME") || name.ends_with("_PASSWORD")
}

fn read_netrc(untrusted: &Untrusted, home: &Path) -> Option<Vec<u8>> {
    read_trusted(untrusted, &env::var_os("NETRC").map_or(home.join(".netrc"), PathBuf::from))
}

/// Whether the user's pip may send credentials to an index that its settings name.
pub(super) fn logs_in(untrusted: &Untrusted) -> bool {
    let home = paths::home().unwrap_or_default();
    let settings = read_settings(untrusted, &home);
    let mut urls = ["index-url", "extra-index-url"].into_iter().filter_map(|it| settings.get(it));
    urls.any(|url| has_login(url) || read_netrc(untrusted, &home).is_some())
}

impl Finder<'_> {
    /// Points pip in the sandbox at the user's index, without its login. On the user's own workspace it does so even
    /// if that cannot be reached, or pip would ask the public index for private packages' names.
    pub(super) fn add_pip_index(&mut self, extras: Extras) {
        if !self.is_own && !(self.can_reach)(None) {
            return;
        }
        let is_reachable = |url: &String| {
            if url == WITHHELD_REGISTRY {
                return extras != Extras::Nothing && (self.can_reach)(None);
            }
            let host = url.split_once("://").and_then(|(_, rest)| rest.split(['/', ':']).next());
            self.is_own || host.is_some_and(|host| (self.can_reach)(Some(host)))
        };
        let settings = read_settings(self.untrusted, self.home);
        let mut lines = Vec::new();
        for (name, variable) in [("index-url", "PIP_INDEX_URL"), ("extra-index-url", "PIP_EXTRA_INDEX_URL")] {
            let urls = settings.get(name).into_iter().flat_map(|it| it.split_whitespace());
            let urls: Vec<_> = urls.filter_map(|it| self.registry_url(it)).filter(is_reachable).collect();
            lines.extend((!urls.is_empty()).then(|| (variable, urls.join(" "))));
        }
        if self.is_own {
            let places = settings.get("find-links").into_iter().flat_map(|it| it.split_whitespace());
            let places: Vec<_> = places.filter_map(|it| self.package_place(it)).collect();
            lines.extend((!places.is_empty()).then(|| ("PIP_FIND_LINKS", places.join(" "))));
            for (name, variable) in [("no-index", "PIP_NO_INDEX"), ("pre", "PIP_PRE")] {
                lines.extend(settings.contains_key(name).then(|| (variable, "1".to_owned())));
            }
        }
        // pip uses its cache for a host without TLS only if that is trusted, so this matters offline too.
        if let Some(hosts) = settings.get("trusted-host").filter(|_| self.is_own || !lines.is_empty()) {
            lines.push(("PIP_TRUSTED_HOST", hosts.clone()));
        }
        self.exposure.env.extend(lines.into_iter().map(|(name, value)| (name.into(), value.into())));
    }
}

/// The settings in a `uv.toml` that decide which files are found.
fn uv_sources(file: &[u8]) -> String {
    // uv then fails and quotes this line. Without a file, it would ask the public index.
    const BROKEN: &str = "your uv.toml is not valid TOML";
    let text = String::from_utf8_lossy(file);
    let Ok(mut settings) = text.trim_start_matches('\u{feff}').parse::<toml::Table>() else {
        return BROKEN.into();
    };
    let is_source = |key: &str| UV_SOURCES.split(' ').any(|it| it == key);
    settings.retain(|key, value| match value.as_table_mut().filter(|_| key == "pip") {
        Some(pip) => {
            pip.retain(|key, _| is_source(key));
            !pip.is_empty()
        }
        None => is_source(key),
    });
    settings.to_string()
}

/// In pip's own order, where the later counts: the files, their `install` sections, and the variables.
fn read_settings(untrusted: &Untrusted, home: &Path) -> Settings {
    let named = env::var_os("PIP_CONFIG_FILE").map(PathBuf::from);
    let shared = env::var_os("XDG_CONFIG_DIRS").filter(|it| !it.is_empty()).unwrap_or("/etc/xdg".into());
    let mut files: Vec<_> = env::split_paths(&shared).map(|it| it.join("pip/pip.conf")).collect();
    files.push("/etc/pip.conf".into());
    if !named.as_ref().is_some_and(|it| it.exists()) {
        files.push(home.join(".pip/pip.conf"));
        files.push(directory_from("XDG_CONFIG_HOME", home, ".config").join("pip/pip.conf"));
    }
    files.extend(env::var_os("VIRTUAL_ENV").map(|it| Path::new(&it).join("pip.conf")));
    if named.as_deref() == Some(Path::new("/dev/null")) {
        files.clear();
    }
    let texts = files.iter().chain(&named).filter_map(|file| read_trusted(untrusted, file));
    let texts: Vec<_> = texts.map(|it| String::from_utf8_lossy(&it).replace('\u{feff}', "")).collect();
    let written =
        ["global", "install"].into_iter().flat_map(|name| texts.iter().flat_map(move |it| section(it, name)));
    let variables =
        text_variables().filter_map(|(name, value)| Some((name.strip_prefix("PIP_")?.to_owned(), value)));
    let mut settings = Settings::new();
    for (name, value) in written.chain(variables).filter(|(_, value)| !value.trim().is_empty()) {
        let name = name.to_lowercase().replace('_', "-");
        let name = name.trim_start_matches("--").trim_start_matches("default-");
        settings.extend(
            SOURCES.iter().chain(OTHERS).find(|it| **it == name).map(|it| (*it, value.trim().into())),
        );
    }
    let is_on = |value: &str| ["1", "y", "yes", "t", "true", "on"].contains(&&*value.to_lowercase());
    settings.retain(|name, value| !SWITCHES.contains(name) || is_on(value));
    settings
}

/// The names and values in one section of an INI file, as Python reads it.
fn section(text: &str, wanted: &str) -> Vec<(String, String)> {
    let (mut pairs, mut is_inside, mut key_indent) = (Vec::<(String, String)>::new(), false, None);
    for line in text.lines().filter(|it| !it.trim().is_empty() && !it.trim_start().starts_with(['#', ';'])) {
        let (indent, line) = (line.len() - line.trim_start().len(), line.trim());
        if key_indent.is_some_and(|key| indent > key) {
            if is_inside && let Some((_, value)) = pairs.last_mut() {
                value.extend([" ", line]);
            }
        } else if let Some((name, _)) = line.strip_prefix('[').and_then(|it| it.split_once(']')) {
            (is_inside, key_indent) = (name == wanted, None);
        } else if let Some((name, value)) = line.split_once(['=', ':']) {
            key_indent = Some(indent);
            pairs.extend(is_inside.then(|| (name.trim().into(), value.trim().into())));
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_login_is_withheld_and_the_sources_stay() {
        let mut index = Index::default();
        index.settings.insert("index-url", "https://me:canary@a.test/".into());
        index.settings.insert("client-cert", String::new());
        for name in ["client-cert", "~/.netrc", "uv.toml"] {
            index.files.insert(name, b"index-url = \"https://canary@b.test/\"".to_vec());
        }
        index.uv_variables.insert("UV_INDEX_OWN_PASSWORD".into(), "canary".into());
        let mut requirements = BTreeSet::from(["a @ https://canary@c.test/a.whl".to_owned()]);
        index.withhold_logins(&mut requirements);
        let all = format!("{:?} {requirements:?}", index.contents());
        assert!(!all.contains("canary") && all.matches(".test/").count() == 3, "{all}");
        assert_eq!((index.files.len(), index.settings.len(), index.caveats.len()), (1, 1, 1));
    }

    #[test]
    fn a_section_is_read_with_its_continued_lines() {
        let text = "[list]\r\na = 0\r\n  x\r\n[global]\r\n  a: http://h/\r\n; no\r\n  b =\r\n\r\n    one\r\n    two\r\n[c]\r\nd=1";
        assert_eq!(
            section(text, "global"),
            [("a".into(), "http://h/".into()), ("b".into(), " one two".into())]
        );
    }
}
