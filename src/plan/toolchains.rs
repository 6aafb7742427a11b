//! What a sandbox sees of the user's toolchains and CA bundles.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{Access, Plan, Source, Storage, Workspace, in_place};
use crate::error::Result;
use crate::host::read_bounded;
use crate::host::toolchains::{Exposure, Extras, Finder, SETTINGS_FILES};
use crate::policy::Policy;
use crate::policy::network::Host;
use crate::policy::paths::{self, Untrusted};

const DERIVED: &str =
    "Tideyard derives this file from yours at each start. To keep changes, delete this line.";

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
                    self.view.mount(&file.real, Source::Scrubbed { contents });
                }
                Some(_) => self.view.hide(&path),
                None => {}
            }
        }
        self.links.extend(exposure.links);
        self.env.extend(exposure.env);
        self.seeds.extend(exposure.seeds);
        self.toolchains = exposure.found;
        self.add_settings(exposure.settings);
        // npm's own prefix is read-only here.
        self.env.insert("NPM_CONFIG_PREFIX".into(), self.home.join(".local").into());
        let is_there =
            |program: &Path| self.view.shows(program) || self.links.iter().any(|it| it.path == program);
        let unseen =
            exposure.eclipsed.iter().filter(|it| !(is_there(&it.program) && self.view.shows(&it.real)));
        self.warnings = unseen.map(|it| it.warning()).collect();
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
        for name in SETTINGS_FILES {
            let (heading, empty) = match name.ends_with(".xml") {
                true => (format!("<!-- {DERIVED} -->\n"), "<settings/>\n"),
                false => (format!("# {DERIVED}\n"), ""),
            };
            let old = self.source_of(&self.home).and_then(|home| read_bounded(&home.join(name), 1 << 20));
            let text = settings.remove(name).or(old.as_ref().map(|_| empty.into()));
            let Some(new) = text.map(|text| [heading.as_bytes(), text.as_bytes()].concat()) else { continue };
            if old.is_none_or(|old| old.starts_with(heading.as_bytes()) && old != new) {
                self.seeds.push((name.into(), new));
            }
        }
    }
}
