//! Finds the toolchains on `PATH`, so that a project builds inside as it does outside.
//!
//! Only directories with a known layout are shown, and never one that a sandbox could have made look
//! like that. Their credential files are left out.

mod cargo;
mod layouts;
#[cfg(feature = "wrap")]
pub(crate) mod npm;
pub(crate) mod pip;
mod program;

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::{directory_from, read_bounded};
use crate::policy::paths::{Link, Resolved, Untrusted, is_system_path};
use layouts::{LAYOUTS, LOOSE_PROGRAMS, Layout};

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
    /// Settings files, relative to the sandbox's home.
    pub seeds: Vec<(PathBuf, Vec<u8>)>,
}

pub(crate) struct Finder<'a> {
    pub untrusted: &'a Untrusted,
    /// The user's real home, without links.
    pub home: &'a Path,
    /// Where the sandbox's home appears.
    pub inner_home: &'a Path,
    /// Whether the sandbox may reach a host, or with `None` any host at all.
    pub can_reach: &'a dyn Fn(Option<&str>) -> bool,
    pub exposure: Exposure,
}

impl Finder<'_> {
    pub fn add_certificates(&mut self) {
        let named = CA_VARIABLES.iter().filter_map(|name| Some((OsString::from(name), env::var_os(name)?)));
        let named: Vec<_> = named.collect();
        for path in named.iter().flat_map(|(_, value)| env::split_paths(value)).collect::<BTreeSet<_>>() {
            self.show_path(&path);
        }
        self.exposure.env.extend(named);
    }

    pub fn add_toolchains(&mut self) {
        let entries: BTreeSet<PathBuf> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
        for entry in &entries {
            let Some(directory) = self.untrusted.trusted(entry).filter(|it| it.is_directory) else {
                continue;
            };
            let has_rustup = directory.real.ends_with("bin") && directory.real.join("rustup").is_file();
            if has_rustup && self.add_rustup(&directory) || is_system_path(&directory.real) {
                continue;
            }
            if !self.add_enclosing(&directory) {
                self.add_loose_programs(&directory);
            }
        }
        self.add_uv_pythons();
        self.add_go_modules();
        self.add_pip_index();
    }

    /// Shows the toolchain that `inner`, a directory of programs, belongs to.
    fn add_enclosing(&mut self, inner: &Resolved) -> bool {
        let recognised = LAYOUTS.iter().find_map(|layout| Some((layout, layout.root_of(&inner.real)?)));
        let Some((layout, root)) = recognised.filter(|(_, root)| self.is_narrow(root)) else { return false };
        self.exposure.links.extend(inner.links.iter().cloned());
        if self.exposure.found.insert(root.to_owned(), layout.kind).is_none() {
            self.add_layout(layout, root);
        }
        true
    }

    fn add_layout(&mut self, layout: &Layout, root: &Path) {
        for part in layout.shown {
            self.show_path(&root.join(part).components().collect::<PathBuf>());
        }
        self.exposure.hidden.extend(layout.hidden.iter().map(|name| root.join(name)));
        for name in layout.variables {
            self.exposure.env.extend(env::var_os(name).map(|value| (name.into(), value)));
        }
        if let Some(name) = layout.root_variable {
            self.exposure.env.push((name.into(), root.into()));
        }
        if layout.kind == "venv" {
            self.add_linked_program(&root.join("bin/python"));
        }
    }

    /// For directories such as `~/.local/bin`, which hold much more than toolchains.
    fn add_loose_programs(&mut self, directory: &Resolved) {
        for program in super::children(&directory.real) {
            let name = program.file_name().and_then(|name| name.to_str()).unwrap_or_default();
            let stem =
                name.trim_end_matches(|character: char| character.is_ascii_digit() || character == '.');
            let shown = match LOOSE_PROGRAMS.iter().find(|(known, _)| *known == stem) {
                Some((_, Some(kind))) => self.add_single_file(&program, kind),
                Some((_, None)) => self.add_linked_program(&program),
                None => false,
            };
            if shown {
                self.exposure.links.extend(directory.links.iter().cloned());
            }
        }
    }

    fn add_single_file(&mut self, program: &Path, kind: &'static str) -> bool {
        let is_namesake = |it: &Resolved| !it.is_directory && it.real.file_name() == program.file_name();
        let Some(file) = self.untrusted.trusted(program).filter(is_namesake) else { return false };
        self.exposure.found.insert(file.real.clone(), kind);
        self.show(file);
        true
    }

    /// Shows the toolchain that a link leads into.
    fn add_linked_program(&mut self, program: &Path) -> bool {
        let Some(mut target) = self.untrusted.trusted(program).filter(|it| !it.links.is_empty()) else {
            return false;
        };
        if is_system_path(&target.real) {
            self.exposure.links.extend(target.links);
            return true;
        }
        // Programs such as npm are links to scripts some levels down in their toolchain.
        (0..5).any(|_| target.real.pop() && self.add_enclosing(&target))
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

    /// Go's download cache has the layout of a module proxy, so offline it can stand in for one.
    fn add_go_modules(&mut self) {
        let modules = directory_from("GOMODCACHE", &directory_from("GOPATH", self.home, "go"), "pkg/mod");
        if !(self.can_reach)(None)
            && let Some(downloads) = self.untrusted.trusted(&modules.join("cache/download"))
        {
            let inside = "/.tideyard/go-modules";
            self.exposure.binds.insert(inside.into(), downloads);
            self.exposure.env.push(("GOPROXY".into(), format!("file://{inside}").into()));
        }
    }

    /// Rules out the home, its ancestors and the directories in it that hold a bit of everything.
    fn is_narrow(&self, root: &Path) -> bool {
        !self.home.starts_with(root)
            && ![".local", ".local/share", ".config", ".cache"]
                .iter()
                .any(|name| root == self.home.join(name))
    }

    fn show_path(&mut self, path: &Path) {
        if let Some(resolved) = self.untrusted.trusted(path).filter(|it| self.is_narrow(&it.real)) {
            self.show(resolved);
        }
    }

    fn show(&mut self, resolved: Resolved) {
        self.exposure.links.extend(resolved.links.iter().cloned());
        self.exposure.binds.insert(resolved.real.clone(), resolved);
    }
}

/// Our environment, without the variables that are not UTF-8.
fn text_variables() -> impl Iterator<Item = (String, String)> {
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
