//! What `tideyard agent` adds to a sandbox: the user's settings and skills, the agent's variables, and its login.

mod originals;
mod settings;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::{Access, Mount, Plan, Rootfs, Source, Storage, Workspace};
use crate::error::{Error, Result};
use crate::host::agent::scrub::Scrubber;
use crate::host::agent::shown::Entry;
use crate::host::agent::{UserFiles, document, login};
use crate::host::git::Repository;
use crate::host::read_bounded;
use crate::host::store::Store;
use crate::host::toolchains::is_program;
use crate::policy::Policy;
use crate::policy::agent::Agent;
use crate::policy::paths::Link;

/// Where the shared login appears.
const LOGIN: &str = "/.tideyard/login";
const MAX_SCRUBBED_BYTES: u64 = 1 << 20;

/// One agent's part of a plan, while that is made.
struct Furnisher<'a> {
    plan: &'a mut Plan,
    policy: &'a Policy,
    agent: &'a Agent,
    files: UserFiles<'a>,
    /// What a profile's `{name}`s stand for, where that is known.
    blanks: [(&'static str, Option<String>); 5],
    /// Of the files that are written to the home.
    written: Vec<PathBuf>,
    /// Of the scripts and imports that those name.
    named: Vec<PathBuf>,
    /// Each goes over a file that another mount shows.
    covers: Vec<Mount>,
}

impl Plan {
    /// The home and the workspace must have their places. Returns the mounts that are to cover others.
    pub(super) fn add_agent(
        &mut self,
        policy: &Policy,
        store: &Store,
        storage: &mut Storage,
    ) -> Result<Vec<Mount>> {
        let Some(agent) = policy.agent.as_deref() else { return Ok(Vec::new()) };
        let key = agent.key.as_ref().and_then(|name| {
            let secret = policy.network.secrets.iter().find(|it| it.name == *name);
            let given = || Some(policy.env.get(OsStr::new(name))?.to_str()?.to_owned());
            secret.map(|it| it.placeholder.clone()).or_else(given).or_else(|| agent.passed.get(name).cloned())
        });
        let blanks = [
            ("{home}", self.home.to_str().map(String::from)),
            ("{workspace}", self.workdir.to_str().map(String::from)),
            (
                "{key-end}",
                key.as_ref().and_then(|it| it.get(it.len().saturating_sub(20)..)).map(String::from),
            ),
            ("{key}", key),
            ("{url}", agent.url.clone()),
        ];
        let files = UserFiles::new(&agent.profile, policy.untrusted());
        // An agent keeps its commands' errors to itself, so the hint that follows one would never come.
        if let Repository::Above { root } = &self.repository
            && !self.view.shows(&root.join(".git"))
        {
            self.warnings.push(format!(
                "git will not work, since the workspace is only a subfolder of the repository; --workspace {} gives all of it",
                root.display()
            ));
        }
        let (written, named, covers) = Default::default();
        let mut this = Furnisher { plan: self, policy, agent, files, blanks, written, named, covers };
        this.add_variables();
        this.add_settings()?;
        this.guard_originals()?;
        this.add_shown();
        this.add_named();
        this.add_login(store, storage)?;
        this.copy_project_settings(storage)?;
        Ok(this.covers)
    }

    /// After the sandbox's end: shares a login that the agent has saved in its home, or takes one that it has removed.
    pub fn settle_login(&self) -> Result<()> {
        let (Some(home), Some(shared)) = (self.source_of(&self.home), self.source_of(LOGIN.as_ref())) else {
            return Ok(());
        };
        for link in &self.links {
            if let (Ok(name), Ok(file)) =
                (link.path.strip_prefix(&self.home), link.target.strip_prefix(LOGIN))
            {
                login::settle(&home.join(name), &shared.join(file))
                    .map_err(|it| Error::io("share the login", it))?;
            }
        }
        Ok(())
    }
}

impl Furnisher<'_> {
    /// `None` if it has a blank that cannot be filled.
    fn fill(&self, text: &str) -> Option<String> {
        let (mut filled, mut rest) = (String::new(), text);
        while let Some(at) = rest.find('{') {
            let (blank, value) = match self.blanks.iter().find(|(blank, _)| rest[at..].starts_with(blank)) {
                Some((blank, value)) => (*blank, value.as_deref()?),
                None => ("{", "{"),
            };
            filled.extend([&rest[..at], value]);
            rest = &rest[at + blank.len()..];
        }
        Some(filled + rest)
    }

    /// Whether a path of the home is the sandbox's own. Where the operator has granted the user's, that stays as it is.
    fn is_own(&self, name: &Path) -> bool {
        self.plan.view.enclosing(&self.plan.home.join(name)).is_none_or(|(mount, _)| *mount == self.plan.home)
    }

    fn write(&mut self, name: &Path, text: String) {
        if self.is_own(name) {
            self.plan.seeds.push((name.into(), text.into()));
        }
    }

    fn add_variables(&mut self) {
        let own = self
            .agent
            .profile
            .variables
            .iter()
            .filter_map(|(name, text)| Some((name.clone(), self.fill(text)?)));
        let all = Vec::from_iter(own.chain(self.agent.passed.clone()));
        self.plan.env.extend(all.into_iter().map(|(name, value)| (name.into(), value.into())));
    }

    fn add_shown(&mut self) {
        let patterns = &self.agent.profile.shown;
        let mut names = Vec::from_iter(patterns.iter().flat_map(|it| self.files.shown_names(it)));
        names.retain(|name| !self.written.contains(name) && self.is_own(name));
        if self.plan.workspace != Workspace::Mounted {
            let warning = "your skills, commands and plugins are left out, since this sandbox has no mounts";
            return self.plan.warnings.extend(names.first().map(|_| warning.into()));
        }
        for name in names {
            let place = self.files.place(&name);
            match self.files.entry(name.clone()) {
                Some(entry) => self.show(entry),
                None if self.files.untrusted.trusted(&place).is_some() => self.plan.warnings.push(format!(
                    "{} is left out, since it is a link to something that is no skill, prompt or script; copy that there",
                    place.display()
                )),
                None => {}
            }
        }
        // Plugins and hooks record full paths.
        for (usual, place) in self.files.moved().filter(|(_, place)| place.is_dir()) {
            let target = self.plan.home.join(usual);
            let overlaps = |other: &PathBuf| other.starts_with(&place) || place.starts_with(other);
            let is_taken = self.plan.view.shows(&place)
                || overlaps(&target)
                || self.plan.links.iter().any(|it| overlaps(&it.path))
                || self.plan.view.places().iter().any(|it| it.starts_with(&place));
            if !is_taken && self.plan.rootfs == Rootfs::Host {
                self.plan.links.insert(Link { path: place, target });
            }
        }
    }

    /// Those that are not there by now.
    fn add_named(&mut self) {
        for name in std::mem::take(&mut self.named) {
            let target = self.plan.home.join(&name);
            let has_room = self.plan.view.enclosing(&target).is_some_and(|(mount, source)| {
                *mount == self.plan.home || matches!(source, Source::Empty { .. })
            });
            if has_room
                && self.plan.workspace == Workspace::Mounted
                && !self.written.contains(&name)
                && !self.plan.links.iter().any(|link| target.starts_with(&link.path))
                && let Some(entry) = self.files.entry(name)
            {
                self.show(entry);
            }
        }
    }

    fn show(&mut self, Entry { name, source, manifests, credentials, texts, linked }: Entry) {
        let (mut scrubber, target) = (Scrubber::new(self.policy), self.plan.home.join(&name));
        let join = |top: &Path, below: &Path| PathBuf::from_iter(top.iter().chain(below));
        let read =
            |below: &Path| read_bounded(&join(&source.real, below), MAX_SCRUBBED_BYTES).unwrap_or_default();
        let mut covers = Vec::from_iter(credentials.into_iter().map(|below| (below, String::new())));
        for below in manifests {
            let original = document::parse(&below, &read(&below)).ok();
            let mut cleaned = original.clone().unwrap_or_default();
            scrubber.settings(&mut cleaned);
            covers.extend((original.as_ref() != Some(&cleaned)).then(|| (below, format!("{cleaned:#}\n"))));
        }
        for below in texts {
            let text = String::from_utf8(read(&below)).ok().filter(|it| scrubber.finds_key_in(it));
            covers.extend(text.map(|text| (below, scrubber.prose(&text))));
        }
        if self.plan.rootfs == Rootfs::Image && !covers.is_empty() {
            let warning =
                format!("{} is left out, since it may hold a key", self.files.place(&name).display());
            return self.plan.warnings.push(warning);
        }
        for (below, text) in covers {
            let original = join(&source.real, &below);
            if !text.is_empty() && is_program(&original) {
                let original = original.display();
                self.plan.warnings.push(format!(
                    "{original} holds a key, so the sandbox has a copy without it, which is not executable; have it \
                     read a variable, and give that with --secret"
                ));
            }
            self.covers.push(Mount {
                target: join(&target, &below),
                source: Source::Scrubbed { contents: text.into() },
            });
        }
        for file in linked.into_iter().filter(|_| self.plan.rootfs == Rootfs::Host) {
            let text = read_bounded(&file.real, MAX_SCRUBBED_BYTES).unwrap_or_default();
            if scrubber.finds_key_in(&String::from_utf8_lossy(&text)) {
                self.plan.warnings.push(format!("{} is left out, since it holds a key", file.real.display()));
            } else if !self.plan.view.shows(&file.real) {
                self.plan.view.grant(&file, Access::ReadAsOwner);
            }
        }
        let (path, is_directory) = (source.real, source.is_directory);
        self.plan.view.mount(&target, Source::Host { path, is_directory, access: Access::ReadAsOwner });
    }

    fn add_login(&mut self, store: &Store, storage: &mut Storage) -> Result<()> {
        let is_shared = self.plan.workspace == Workspace::Mounted && !self.policy.home.is_fresh;
        let Some(login) = self.agent.profile.login.as_ref().filter(|_| is_shared) else { return Ok(()) };
        let tidy = |shared: &Path| login::remove_strays(shared, login);
        let shared = storage.keep_tidied(store, login::directory_name(&self.agent.name), tidy)?;
        self.plan.view.mount(LOGIN.as_ref(), Source::Private { path: shared.clone() });
        if let Some(variable) = &login.variable {
            self.plan.env.insert(variable.0.clone().into(), LOGIN.into());
            return Ok(());
        }
        let home = self.plan.source_of(&self.plan.home).filter(|_| !storage.is_dry()).cloned();
        for file in login.files.iter().filter(|_| self.plan.rootfs == Rootfs::Host) {
            let name = login::shared_name(file);
            if let Some(home) = &home {
                login::adopt(&home.join(file.path()), &shared.join(name))
                    .map_err(|it| Error::io("share the login", it))?;
            }
            if self.is_own(file.path()) && !self.written.iter().any(|it| it == file.path()) {
                let (path, target) = (self.plan.home.join(file.path()), Path::new(LOGIN).join(name));
                self.plan.links.insert(Link { path, target });
            }
        }
        Ok(())
    }
}
