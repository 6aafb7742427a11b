//! Finds the toolchains on `PATH`, so that a project builds inside as it does outside.
//!
//! Only directories with a known layout are shown, and never one that a sandbox could have made look
//! like that. Their credential files are left out.

mod activation;
mod beside;
mod bun;
mod caches;
mod cargo;
mod environments;
mod layouts;
mod logins;
mod maven;
mod netrc;
pub(crate) mod npm;
mod npmrc;
pub(super) mod pattern;
pub(crate) mod pip;
mod pnpm;
mod program;
mod recorders;
mod records;
mod registries;
mod search_path;
mod versions;

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::{directory_from, read_bounded};
use crate::policy::paths::{Link, Resolved, Untrusted, is_system_path};
pub(crate) use caches::Cache;
use layouts::{LAYOUTS, Layout};
use pattern::{expand, expand_all, is_named};
pub(crate) use registries::WITHHELD_REGISTRY;
use search_path::Eclipsed;
pub(crate) use search_path::is_program;

const MAX_SETTINGS_BYTES: u64 = 8 << 20;

/// Variables that name a CA bundle. They are passed on, and what they name is made readable.
const CA_VARIABLES: &[&str] = &[
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
];

/// What a sandbox needs of the host for its toolchains to work.
#[derive(Debug, Default)]
pub(crate) struct Exposure {
    /// Each toolchain's directory, with its kind.
    pub found: BTreeMap<PathBuf, &'static str>,
    /// Read-only: the path inside, and the host's file or directory.
    pub binds: BTreeMap<PathBuf, Resolved>,
    pub hidden: BTreeSet<PathBuf>,
    pub links: BTreeSet<Link>,
    pub env: Vec<(OsString, OsString)>,
    /// Files for the sandbox's home, by their paths in it.
    pub seeds: Vec<(PathBuf, Vec<u8>)>,
    /// The same for those of [`SETTINGS_FILES`], which a sandbox may also make its own.
    pub settings: BTreeMap<&'static str, String>,
    /// Files in what is shown that hold credentials, each with its contents without them.
    pub scrubbed: BTreeMap<PathBuf, Vec<u8>>,
    pub caches: Vec<Cache>,
    pub eclipsed: Vec<Eclipsed>,
}

/// The files in a sandbox's home that are derived from the user's.
pub(crate) const SETTINGS_FILES: &[&str] = &[
    ".npmrc",
    ".yarnrc",
    ".yarnrc.yml",
    ".config/pnpm/rc",
    ".config/pnpm/auth.ini",
    ".config/pnpm/config.yaml",
    ".bunfig.toml",
    ".config/uv/uv.toml",
    ".config/uv/.python-version",
    ".m2/settings.xml",
    ".tool-versions",
    ".asdfrc",
    ".config/mise/config.toml",
];

/// What a sandbox gets besides the toolchains themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extras {
    /// For an installer, which is given the registries' settings whole.
    Nothing,
    /// The settings of the registries that it can reach.
    Registries,
    /// For the user's own workspace: all those settings, and the caches as far as they work read-only.
    ReadOnlyCaches { is_in_place: bool },
    /// The same, with every cache.
    Caches,
}

pub(crate) struct Finder<'a> {
    untrusted: &'a Untrusted,
    /// The user's real home, without links.
    home: &'a Path,
    /// Where the sandbox's home appears.
    inner_home: &'a Path,
    /// Whether the sandbox may reach a host, or with `None` any host at all.
    can_reach: &'a dyn Fn(Option<&str>) -> bool,
    /// The sandbox works on the user's own workspace.
    is_own: bool,
    /// The real directories on `PATH`, in order.
    search_path: Vec<PathBuf>,
    /// Where settings files have moved a cache, by the variable that would do the same.
    configured: BTreeMap<&'static str, String>,
    /// The names of those that the toolchains found so far obey.
    version_files: BTreeSet<&'static str>,
    /// What each prefix of no known layout has beside its programs.
    prefixes: BTreeMap<PathBuf, Vec<PathBuf>>,
    pub exposure: Exposure,
}

impl<'a> Finder<'a> {
    pub fn new(
        untrusted: &'a Untrusted,
        home: &'a Path,
        inner_home: &'a Path,
        can_reach: &'a dyn Fn(Option<&str>) -> bool,
    ) -> Self {
        let (is_own, search_path, configured, version_files, prefixes, exposure) = Default::default();
        Self {
            untrusted,
            home,
            inner_home,
            can_reach,
            is_own,
            search_path,
            configured,
            version_files,
            prefixes,
            exposure,
        }
    }

    pub fn add_certificates(&mut self) {
        let named = CA_VARIABLES.iter().filter_map(|name| Some((OsString::from(name), env::var_os(name)?)));
        let named: Vec<_> = named.collect();
        for path in named.iter().flat_map(|(_, value)| env::split_paths(value)).collect::<BTreeSet<_>>() {
            self.show_path(&path);
        }
        self.exposure.env.extend(named);
    }

    pub fn add_toolchains(&mut self, workspace: Option<&Path>, extras: Extras) {
        self.is_own = matches!(extras, Extras::ReadOnlyCaches { .. } | Extras::Caches);
        self.add_uv_pythons();
        self.add_search_path();
        self.add_java_home();
        self.add_version_files(workspace);
        self.add_cargo_settings();
        self.add_pip_index(extras);
        if extras != Extras::Nothing {
            self.add_registries();
        }
        if self.is_own {
            let is_in_place = extras == Extras::ReadOnlyCaches { is_in_place: true };
            self.add_user_site(is_in_place);
            workspace.filter(|_| !is_in_place).into_iter().for_each(|it| self.add_project_environments(it));
        }
        if extras == Extras::Caches {
            return self.add_caches();
        }
        self.exposure.caches.clear();
        if self.is_own {
            self.add_read_only_caches();
        }
    }

    /// The layout and the root of the toolchain that a directory of programs belongs to.
    fn recognise<'p>(&self, directory: &'p Path) -> Option<(&'static Layout, &'p Path)> {
        LAYOUTS.iter().find_map(|it| Some((it, it.root_of(directory).filter(|root| self.is_narrow(root))?)))
    }

    /// Shows that toolchain.
    fn add_enclosing(&mut self, inner: &Resolved) -> bool {
        let Some((layout, root)) = self.recognise(&inner.real) else { return false };
        self.exposure.links.extend(inner.links.iter().cloned());
        if self.exposure.found.insert(root.to_owned(), layout.kind).is_none() {
            self.add_layout(layout, root);
        }
        true
    }

    fn add_layout(&mut self, layout: &Layout, root: &Path) {
        let (exceptions, shown): (Vec<&str>, Vec<&str>) =
            layout.shown(root).iter().partition(|it| it.starts_with('!'));
        for part in expand_all(root, &shown) {
            if !exceptions.iter().any(|name| is_named(&part, &name[1..])) {
                self.show_path(&part);
            }
            if layout.takes_installs && self.exposure.binds.get(&part).is_some_and(|it| it.is_directory) {
                let (kind, targets) = (layout.kind, vec![part.clone()]);
                self.exposure.caches.push(Cache { kind, real: part, targets, ..Cache::default() });
            }
        }
        self.leave_out_credentials(layout, root);
        self.pass_on_variables(layout, root);
        self.version_files.extend(layout.version_files);
        for programs in layout.linked_programs {
            expand(root, programs).iter().take(1).for_each(|it| _ = self.add_linked_program(it));
        }
        expand_all(root, layout.linked_roots).iter().for_each(|it| _ = self.add_prefix(it));
    }

    fn leave_out_credentials(&mut self, layout: &Layout, root: &Path) {
        self.exposure.hidden.extend(expand_all(root, layout.hidden));
        for file in expand_all(root, layout.activations) {
            self.exposure.scrubbed.extend(activation::replacement(&file).map(|contents| (file, contents)));
        }
        for file in expand_all(root, layout.scrubbed) {
            self.exposure.scrubbed.extend(logins::blanked(&file).map(|contents| (file, contents)));
        }
        self.exposure
            .scrubbed
            .extend(expand_all(root, layout.clones).iter().flat_map(|it| logins::in_clone(it)));
        for file in expand_all(root, layout.maven_settings) {
            match self
                .read_text(&file)
                .and_then(|it| maven::Settings::read(&it, &|url| self.registry_url(url)))
            {
                Some(settings) if settings.is_private => {
                    self.exposure.scrubbed.insert(file, settings.public.into_bytes());
                }
                Some(_) => {}
                None => _ = self.exposure.hidden.insert(file),
            }
        }
    }

    fn pass_on_variables(&mut self, layout: &Layout, root: &Path) {
        let named = layout.variables.iter().flat_map(|pattern| match pattern.contains('*') {
            true => text_variables().filter(|(name, _)| pattern::matches(pattern, name.as_bytes())).collect(),
            false => Vec::from_iter(env::var(pattern).ok().map(|value| (pattern.to_string(), value))),
        });
        for (name, value) in named {
            let into_root =
                |path: PathBuf| self.untrusted.trusted(&path).filter(|it| it.real.starts_with(root));
            let place = env::split_paths(&value).find_map(into_root);
            if place.is_some() || !value.starts_with('/') {
                self.exposure.links.extend(place.into_iter().flat_map(|it| it.links));
                self.exposure.env.push((name.into(), value.into()));
            }
        }
        self.exposure.env.extend(layout.root_variable.map(|name| (name.into(), root.into())));
    }

    /// Shows the toolchain that a program is in or links into. Never another file, since a script may name any.
    fn add_linked_program(&mut self, program: &Path) -> bool {
        let Some(target) = self.untrusted.trusted(program) else { return false };
        let is_known = layouts::SINGLE_FILES.iter().any(|(name, _)| is_named(&target.real, name));
        (is_known || is_system_path(&target.real) || self.add_toolchain_around(&target))
            && self.add_target(&target)
    }

    /// Shows the toolchain that is at `root`, or that this links to.
    fn add_prefix(&mut self, root: &Path) -> bool {
        let Some(programs) = self.untrusted.trusted(&root.join("bin")) else { return false };
        let is_shown = is_system_path(&programs.real) || self.add_enclosing(&programs);
        self.exposure.links.extend(programs.links.into_iter().filter(|_| is_shown));
        is_shown
    }

    /// Maven and Gradle prefer it to the `java` on `PATH`, which in its turn is often a link out of /usr.
    fn add_java_home(&mut self) {
        if let Some(home) = env::var_os("JAVA_HOME").filter(|it| self.add_prefix(Path::new(it))) {
            self.exposure.env.push(("JAVA_HOME".into(), home));
        }
        let chosen = std::fs::read_link("/etc/alternatives/java").ok();
        chosen.filter(|it| !is_system_path(it)).iter().for_each(|java| _ = self.add_linked_program(java));
    }

    /// The interpreters that uv has downloaded, which projects' `.venv`s link to.
    fn add_uv_pythons(&mut self) {
        let data = directory_from("XDG_DATA_HOME", self.home, ".local/share");
        let directory = directory_from("UV_PYTHON_INSTALL_DIR", &data, "uv/python");
        let holds_python =
            |it: &Resolved| super::children(&it.real).any(|child| child.join("bin/python3").exists());
        if let Some(pythons) =
            self.untrusted.trusted(&directory).filter(|it| self.is_narrow(&it.real) && holds_python(it))
        {
            self.exposure.found.insert(pythons.real.clone(), "uv");
            self.exposure.env.push(("UV_PYTHON_INSTALL_DIR".into(), pythons.real.clone().into()));
            self.show(pythons);
        }
    }

    /// Rules out the home, its ancestors and the directories in it that hold a bit of everything.
    fn is_narrow(&self, root: &Path) -> bool {
        match root.strip_prefix(self.home) {
            Ok(rest) => !["", ".local", ".local/share", ".config", ".cache"].map(Path::new).contains(&rest),
            Err(_) => !self.home.starts_with(root),
        }
    }

    fn show_path(&mut self, path: &Path) {
        if let Some(resolved) = self.untrusted.trusted(path).filter(|it| self.is_narrow(&it.real)) {
            self.show(resolved);
        }
    }

    fn is_shown(&self, real: &Path) -> bool {
        real.ancestors().any(|it| self.exposure.binds.contains_key(it))
    }

    fn set(&mut self, file: &'static str, text: String) {
        self.exposure.settings.extend((!text.is_empty()).then_some((file, text)));
    }

    fn read_text(&self, file: &Path) -> Option<String> {
        let text = String::from_utf8(read_trusted(self.untrusted, file)?).ok()?;
        Some(text.trim_start_matches('\u{feff}').into())
    }

    fn read_toml(&self, file: &Path) -> Option<toml::Table> {
        self.read_text(file)?.parse().ok()
    }

    fn show(&mut self, resolved: Resolved) {
        self.exposure.links.extend(resolved.links.iter().cloned());
        self.exposure.binds.insert(resolved.real.clone(), resolved);
    }
}

/// Our environment, without the variables that are not UTF-8.
pub(super) fn text_variables() -> impl Iterator<Item = (String, String)> {
    env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
}

/// Reads a file of the user's, unless a sandbox could have written it.
fn read_trusted(untrusted: &Untrusted, path: &Path) -> Option<Vec<u8>> {
    read_bounded(&untrusted.trusted(path)?.real, MAX_SETTINGS_BYTES)
}

/// Whether the virtual environment that has these `programs` was made at `path`.
pub(crate) fn is_venv_at(programs: &Path, path: &Path) -> bool {
    let script = read_bounded(&programs.join("activate"), 1 << 16).unwrap_or_default();
    script.split(|byte| b"=\"' \n".contains(byte)).any(|word| word == path.as_os_str().as_encoded_bytes())
}
