//! Surveys the sites that may have changed.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::super::hazard::Kind;
use super::super::report::{Report, Reporter};
use super::super::survey::{Inspector, Surveyor};
use super::Scope;
use super::events::Events;
use super::judge::{Arrival, Blame, Judge};
use super::signing::Commits;
use crate::host::children;
use crate::host::clients::{PLUGIN_FILES, PROGRAM_DIRECTORIES, PROMPT_FILES};
use crate::policy::paths;

pub(super) struct Patrol {
    scope: Arc<Scope>,
    report: Reporter,
    pub events: Events,
    pub judge: Judge,
    /// Those that have been surveyed.
    sites: BTreeSet<PathBuf>,
    pending: BTreeMap<PathBuf, Arrival>,
    /// Present until the user has been told that commits are not signed.
    commits: Option<Commits>,
}

impl Patrol {
    pub fn new(
        scope: &Arc<Scope>,
        report: &Reporter,
        queue: Option<OwnedFd>,
        known: HashSet<blake3::Hash>,
    ) -> Self {
        Self {
            events: Events::new(scope.trees.clone(), queue),
            judge: Judge::new(scope.clone(), report.clone(), known),
            sites: BTreeSet::new(),
            pending: scope.tops.iter().map(|top| (top.clone(), Arrival::Found)).collect(),
            commits: scope.signed_log.clone().map(Commits::new),
            scope: scope.clone(),
            report: report.clone(),
        }
    }

    fn add(&mut self, site: &Path, arrival: Arrival) {
        let arrival = if self.sites.contains(site) { Arrival::Seen } else { arrival };
        let known = self.pending.entry(site.into()).or_insert(arrival);
        *known = arrival.max(*known);
    }

    /// Returns false for a site that has been surveyed before, whose changes the events tell.
    pub fn add_unknown(&mut self, site: &Path) -> bool {
        let is_new = !self.sites.contains(site);
        is_new.then(|| self.add(site, Arrival::Found)).is_some()
    }

    fn add_all(&mut self) {
        self.pending.extend(self.sites.iter().map(|site| (site.clone(), Arrival::Seen)));
    }

    pub fn has_work(&self) -> bool {
        !self.pending.is_empty() || self.events.has_new_directories()
    }

    /// Surveys every known site that has changed. For some `time`, new ones are looked for in the new
    /// directories, and in as many `old` ones as that says. Returns whether any was surveyed.
    pub fn go(&mut self, blame: impl Fn() -> Blame, time: Duration, mut old: usize) -> bool {
        let (deadline, mut changed) = (Instant::now() + time, BTreeSet::new());
        if !self.events.drain(|site| _ = changed.insert(site.to_owned())) {
            self.add_all();
            self.events.restart_walk();
        }
        changed.iter().for_each(|site| self.add(site, Arrival::Seen));
        if self.events.has_gaps {
            self.add_all();
        }
        let mut has_surveyed = false;
        loop {
            let is_late = Instant::now() >= deadline;
            let is_due = |site: &PathBuf, arrival: &mut Arrival| {
                !is_late || *arrival != Arrival::Found || self.scope.tops.contains(site)
            };
            let next = self.pending.extract_if(.., is_due).next();
            match next {
                Some((site, arrival)) => {
                    self.survey(&site, arrival, blame());
                    has_surveyed = true;
                }
                None if !is_late
                    && (self.events.has_new_directories() || (old > 0 && self.events.is_walking())) =>
                {
                    old = old.saturating_sub(1);
                    self.events.walk().iter().for_each(|site| _ = self.add_unknown(site));
                }
                None => return has_surveyed,
            }
        }
    }

    fn survey(&mut self, site: &Path, arrival: Arrival, blame: Blame) {
        let (scope, lost) = (self.scope.clone(), self.judge.find_lost_guards());
        if !lost.is_empty() {
            // Each site must see the user's new files now, and only once.
            for site in self.sites.clone() {
                self.visit(&scope, &site, Arrival::Seen, blame, &lost);
            }
            (self.report)(Report::GuardLost);
        }
        self.visit(&scope, site, arrival, blame, &lost);
        let has_mark = [".git", "HEAD"].iter().any(|name| site.join(name).symlink_metadata().is_ok());
        match has_mark || scope.tops.iter().any(|top| top == site) {
            true => self.sites.insert(site.into()),
            false => self.sites.remove(site),
        };
        let is_sandboxes = matches!(blame, Blame::Sandbox { .. });
        if self.commits.take_if(|commits| commits.has_new() && is_sandboxes).is_some() {
            (self.report)(Report::Unsigned);
        }
    }

    fn visit(&mut self, scope: &Scope, site: &Path, arrival: Arrival, blame: Blame, users: &[PathBuf]) {
        let (subscribed, is_missing) = Default::default();
        let mut visit = Visit { patrol: self, site, arrival, blame, users, subscribed, is_missing };
        paths::remembering(|| {
            Surveyor::new(&scope.user, &scope.untrusted, Some(&mut visit)).top(site);
            if site != scope.owner() {
                return;
            }
            let clients = scope.client_settings.iter().map(|path| (path, Kind::ClientSettings));
            for (path, kind) in clients.chain(scope.user.sources.iter().map(|path| (path, Kind::Config))) {
                if !visit.lacks_start_of(path) {
                    visit.consult(path, false);
                    visit.inspect(path, kind);
                }
            }
            if !scope.client_settings.is_empty() {
                for directory in PROGRAM_DIRECTORIES {
                    visit.inspect_matches(site, &format!("{directory}/*"), Kind::ClientSettings);
                }
                PLUGIN_FILES.iter().for_each(|it| visit.inspect_matches(site, it, Kind::ClientSettings));
                PROMPT_FILES.iter().for_each(|it| visit.inspect_matches(site, it, Kind::Prompt));
            }
            scope.signed_log.iter().for_each(|log| visit.consult(log, false));
        });
    }
}

/// One survey of one site.
struct Visit<'a> {
    patrol: &'a mut Patrol,
    site: &'a Path,
    arrival: Arrival,
    blame: Blame,
    /// What the host has just replaced.
    users: &'a [PathBuf],
    subscribed: BTreeSet<PathBuf>,
    /// By the names at the site's top that have been looked for.
    is_missing: BTreeMap<OsString, bool>,
}

impl Visit<'_> {
    /// Whether the first name on the way from the site to `path` is missing. Few clients' directories exist, and this
    /// settles all their files with one look. If the name appears, the site is surveyed again.
    fn lacks_start_of(&mut self, path: &Path) -> bool {
        let Some(name) = path.strip_prefix(self.site).ok().and_then(|it| it.iter().next()) else {
            return false;
        };
        if !self.is_missing.contains_key(name) {
            let start = self.site.join(name);
            self.consult(&start, false);
            let is_missing = start.symlink_metadata().is_err_and(|it| it.kind() == io::ErrorKind::NotFound);
            self.is_missing.insert(name.into(), is_missing);
        }
        let is_missing = self.is_missing.get(name) == Some(&true);
        if is_missing {
            self.patrol.judge.note_missing(path, blame_for(path, self.users, self.blame));
        }
        is_missing
    }

    /// A new link on the way is undone first, so that the files behind it are not taken for plants.
    fn inspect_matches(&mut self, directory: &Path, pattern: &str, kind: Kind) {
        let (name, rest) = pattern.split_once('/').unwrap_or((pattern, ""));
        let found = match name.strip_prefix('*') {
            Some(end) => {
                self.consult(directory, true);
                let matches = |it: &PathBuf| it.to_string_lossy().to_ascii_lowercase().ends_with(end);
                Vec::from_iter(children(directory).filter(matches))
            }
            None => vec![directory.join(name)],
        };
        for path in found {
            if self.patrol.scope.opened.iter().any(|root| path.starts_with(root))
                || self.lacks_start_of(&path)
            {
                continue;
            }
            if !self.subscribed.contains(&path) || rest.is_empty() {
                self.consult(&path, false);
            }
            self.inspect(&path, if rest.is_empty() { kind } else { Kind::ClientLink });
            if !rest.is_empty() && path.is_dir() {
                self.inspect_matches(&path, rest, kind);
            }
        }
    }
}

/// What the host has just replaced is the user's.
fn blame_for(real: &Path, users: &[PathBuf], otherwise: Blame) -> Blame {
    if users.iter().any(|it| real.starts_with(it)) { Blame::User } else { otherwise }
}

impl Inspector for Visit<'_> {
    fn consult(&mut self, path: &Path, lists: bool) {
        let Patrol { events, scope, .. } = self.patrol;
        events.subscribe(self.site, (path, lists), &scope.untrusted, &mut self.subscribed);
    }

    fn covers(&self, directory: &Path) -> bool {
        paths::real(directory).is_ok_and(|real| self.patrol.judge.covers(&real, self.blame))
    }

    fn inspect(&mut self, path: &Path, kind: Kind) {
        self.patrol.judge.inspect(path, kind, self.arrival, |real| blame_for(real, self.users, self.blame));
    }

    fn add_nested(&mut self, top: PathBuf) {
        let is_known = self.patrol.sites.contains(&top) || top == self.site;
        if !is_known && top.join(".git").symlink_metadata().is_ok() {
            // In a site that is new to us, it may have been in the index all along.
            self.patrol
                .add(&top, if self.arrival == Arrival::Seen { Arrival::Indexed } else { self.arrival });
        }
    }
}
