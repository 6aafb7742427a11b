//! What a sandbox sees of the user's toolchains and CA bundles.

use std::path::{Path, PathBuf};

use super::{Access, Plan, Source, Workspace, in_place};
use crate::host::toolchains::{Exposure, Finder};
use crate::policy::Policy;
use crate::policy::network::Host;
use crate::policy::paths::Untrusted;

impl Plan {
    fn find(&self, policy: &Policy, host_home: &Path, search: impl FnOnce(&mut Finder<'_>)) -> Exposure {
        let mut finder = Finder {
            untrusted: &policy.untrusted(),
            home: host_home,
            inner_home: &self.home,
            can_reach: &|host| match host.map(Host::parse) {
                Some(host) => host.is_ok_and(|host| policy.network.decide(&host, None).is_some()),
                None => policy.network.is_on(),
            },
            exposure: Exposure::default(),
        };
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
    pub(super) fn add_toolchains(&mut self, policy: &Policy, host_home: &Path, filters: &[PathBuf]) {
        let mut exposure = self.find(policy, host_home, |finder| {
            if policy.toolchains {
                finder.add_toolchains();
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
        exposure.hidden.iter().filter(|path| !granted.contains(path)).for_each(|path| self.view.hide(path));
        self.links.extend(exposure.links);
        self.env.extend(exposure.env);
        self.seeds.extend(exposure.seeds);
        self.toolchains = exposure.found;
    }
}
