//! What a sandbox sees of the user's toolchains and CA bundles.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::{Access, Plan, Source, Storage, Workspace, hidden_toolchains, in_place};
use crate::error::Result;
use crate::host::read_bounded;
use crate::host::toolchains::{Exposure, Extras, Finder, SETTINGS_FILES, WITHHELD_REGISTRY};
use crate::policy::Policy;
use crate::policy::network::Host;
use crate::policy::paths::{self, Link, Resolved, Untrusted};

const DERIVED: &str =
    "Tideyard derives this file from yours at each start. To keep changes, delete this line.";
/// In the home: what was last derived for `.npmrc`.
const LAST_NPMRC: &str = ".npmrc.tideyard";
const MAX_SETTINGS_BYTES: u64 = 1 << 20;

impl Plan {
    fn find(&self, policy: &Policy, host_home: &Path, search: impl FnOnce(&mut Finder<'_>)) -> Exposure {
        let untrusted = policy.untrusted();
        let can_reach = |host: Option<&str>| match host.map(Host::parse) {
            Some(host) => host.is_ok_and(|host| policy.network.decide(&host, None).is_some()),
            None => policy.network.is_on(),
        };
        let mut finder = Finder::new(&untrusted, host_home, &self.home, &can_reach);
        finder.add_certificates();
        search(&mut finder);
        finder.exposure
    }

    /// The user's CA bundles go into the home, and not over the image's, which its package manager may want to rewrite.
    pub(super) fn add_certificates(&mut self, policy: &Policy, host_home: &Path) {
        if !policy.network.is_on() {
            return;
        }
        let exposure = self.find(policy, host_home, |_| {});
        for (name, value) in exposure.env {
            // A directory of them is made of links to files that the image may lack.
            let Some((number, bundle)) = Path::new(&value)
                .canonicalize()
                .ok()
                .and_then(|real| Some((exposure.binds.keys().position(|it| *it == real)?, real)))
            else {
                continue;
            };
            let copy = PathBuf::from(format!(".tideyard/certificates-{number}.pem"));
            if self.seeds.iter().all(|(path, _)| *path != copy) {
                let Ok(contents) = std::fs::read(bundle) else { continue };
                self.seeds.push((copy.clone(), contents));
            }
            self.env.insert(name, self.home.join(copy).into());
        }
    }

    /// `filters` are the programs that the user's git settings start.
    pub(super) fn add_toolchains(
        &mut self,
        policy: &Policy,
        host_home: &Path,
        filters: &[PathBuf],
        storage: &mut Storage,
    ) -> Result<()> {
        let mut exposure = self.find(policy, host_home, |finder| {
            if policy.toolchains {
                finder.add_toolchains(self.project.as_deref(), self.extras(policy));
                filters.iter().for_each(|program| finder.add_program(program));
            }
            policy.programs.iter().for_each(|program| finder.add_program(program));
        });
        let left_out = hidden_toolchains::leave_out(&mut exposure, &policy.hide, host_home);
        if self.workspace == Workspace::InPlace {
            in_place::leave_in_place(&mut exposure, &self.home);
        }
        for (target, source) in exposure.binds {
            if !self.view.shows(&target) {
                let source = Source::Host {
                    path: source.real,
                    is_directory: source.is_directory,
                    access: Access::Read,
                };
                self.view.mount(&target, source);
            }
        }
        // What the operator has granted by name stays granted.
        let granted = Untrusted(policy.roots().map(|root| root.real.clone()).collect());
        let emptied = exposure.hidden.into_iter().map(|path| (path, Vec::new()));
        for (path, contents) in emptied.chain(exposure.scrubbed).filter(|(path, _)| !granted.contains(path)) {
            // Programs complain of settings that they cannot read.
            match paths::resolve(&path).ok().filter(|it| self.view.shows(&it.real)) {
                Some(file)
                    if file.real.is_file()
                        && self.workspace == Workspace::Mounted
                        && !self.untrusted.contains(&file.real) =>
                {
                    let warning = || withheld(file.real.display(), "set it in the project");
                    self.warnings.extend(is_withheld(&contents).then(warning));
                    self.view.mount(&file.real, Source::Scrubbed { contents });
                }
                Some(_) => self.view.hide(&path),
                None => {}
            }
        }
        let variables = exposure.env.iter().filter(|(name, _)| !policy.env.contains_key(name));
        for (name, _) in variables.filter(|(_, value)| is_withheld(value.as_encoded_bytes())) {
            self.warnings.push(withheld(name.display(), &format!("pass --env {}=URL", name.display())));
        }
        for (file, _) in exposure.seeds.iter().filter(|(_, contents)| is_withheld(contents)) {
            self.warnings.push(withheld(Path::new("~").join(file).display(), "set it in the project"));
        }
        self.links.extend(exposure.links);
        self.env.extend(exposure.env);
        self.seeds.extend(exposure.seeds);
        self.toolchains = exposure.found;
        self.add_settings(exposure.settings);
        // npm's own prefix is read-only here.
        self.env.insert("NPM_CONFIG_PREFIX".into(), self.home.join(".local").into());
        let is_there =
            |link: &Link| self.view.shows(&link.path) || self.links.iter().any(|it| it.path == link.path);
        let runs = |target: &Resolved| self.view.shows(&target.real) && target.links.iter().all(is_there);
        let unseen = exposure.eclipsed.iter().filter(|it| !runs(&it.withheld.target));
        let warnings = Vec::from_iter(unseen.map(|it| it.warning()));
        self.warnings.extend(warnings);
        self.warnings.extend(left_out);
        self.add_caches(exposure.caches, policy, host_home, storage)
    }

    fn extras(&self, policy: &Policy) -> Extras {
        match policy.caches && policy.workspace.is_some() {
            true if self.can_overlay() => Extras::Caches,
            true => Extras::ReadOnlyCaches { is_in_place: self.workspace == Workspace::InPlace },
            false if policy.network.local => Extras::Nothing,
            false => Extras::Registries,
        }
    }

    /// A file that the sandbox has made its own stays. One of ours is emptied when the user's settings go.
    fn add_settings(&mut self, mut settings: BTreeMap<&str, String>) {
        self.follow_npm_settings(settings.get(".npmrc").map_or("", String::as_str));
        for name in SETTINGS_FILES {
            let (heading, empty) = match name.ends_with(".xml") {
                true => (format!("<!-- {DERIVED} -->\n"), "<settings/>\n"),
                false => (format!("# {DERIVED}\n"), ""),
            };
            let old = self
                .source_of(&self.home)
                .and_then(|home| read_bounded(&home.join(name), MAX_SETTINGS_BYTES));
            let text = settings.remove(name).or(old.as_ref().map(|_| empty.into()));
            let Some(new) = text.map(|text| [heading.as_bytes(), text.as_bytes()].concat()) else { continue };
            let is_ours = old.as_ref().is_none_or(|old| old.starts_with(heading.as_bytes()));
            if is_ours && *name != ".npmrc" && is_withheld(&new) {
                let remedy = "in the sandbox, write it into that file and delete the first line";
                self.warnings.push(withheld(format!("~/{name}"), remedy));
            }
            if is_ours && old.as_ref() != Some(&new) {
                self.seeds.push((name.into(), new));
            }
        }
    }

    /// `npm config set` drops the heading with all other comments, so the user's changes also go into an `.npmrc`
    /// that has none. Bun reads no other file, which rules out passing them as npm's global one.
    fn follow_npm_settings(&mut self, derived: &str) {
        if self.view.shows(&self.home.join(".npmrc")) {
            return;
        }
        let read = |name: &str| read_unless_link(&self.source_of(&self.home)?.join(name));
        let own = read(".npmrc").filter(|it| !it.starts_with(&format!("# {DERIVED}\n")));
        let last = read(LAST_NPMRC).unwrap_or_default();
        let merged = own.map(|own| with_changes(&own, &last, derived));
        let is_in_force = |line: &&str| merged.as_ref().is_none_or(|text| text.lines().any(|it| it == *line));
        let names = derived.lines().filter(is_in_force).filter_map(|it| it.strip_suffix(WITHHELD_REGISTRY));
        self.warnings.extend(names.map(|it| it.trim_end_matches('=')).map(|name| {
            format!(
                "the URL of npm's {name} may hold a token or lacks a variable, so installs from it fail; \
                 run `npm config set {name} URL` in the sandbox"
            )
        }));
        if last != derived {
            self.seeds.extend(merged.map(|text| (".npmrc".into(), text.into_bytes())));
            self.seeds.push((LAST_NPMRC.into(), derived.into()));
        }
    }
}

fn is_withheld(setting: &[u8]) -> bool {
    memchr::memmem::find(setting, WITHHELD_REGISTRY.as_bytes()).is_some()
}

fn withheld(place: impl Display, remedy: &str) -> String {
    format!("a registry in {place} is no plain URL and may hold a token, so installs from it fail; {remedy}")
}

/// Applies the change from `last` to `new` to the lines of `own`. A setting to which `own` gives another value keeps it.
fn with_changes(own: &str, last: &str, new: &str) -> String {
    fn name(line: &str) -> Option<&str> {
        line.split_once('=').map(|(name, _)| name.trim())
    }
    let (last, new) = (BTreeSet::from_iter(last.lines()), BTreeSet::from_iter(new.lines()));
    let kept = Vec::from_iter(own.lines().filter(|line| new.contains(line) || !last.contains(line)));
    let added = new.difference(&last).filter(|line| kept.iter().all(|it| name(it) != name(line)));
    kept.iter().chain(added).flat_map(|line| [*line, "\n"]).collect()
}

/// For a file directly in a sandbox's home whose text goes back to the sandbox, where a link could name one of the host's.
fn read_unless_link(path: &Path) -> Option<String> {
    let file =
        File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path).ok()?;
    file.metadata().ok().filter(|it| it.is_file() && it.len() <= MAX_SETTINGS_BYTES)?;
    std::io::read_to_string(file.take(MAX_SETTINGS_BYTES)).ok()
}
