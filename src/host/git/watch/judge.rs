//! Tells what a sandbox may have planted from what is the user's, and undoes the first.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use blake3::Hash;

use super::super::hazard::{Contents, Hazard, Item, Kind};
use super::super::reach::{Identity, Right, identity};
use super::super::report::{Report, Reporter};
use super::Scope;
use super::journal::Journal;
use super::quarantine::Quarantine;
use crate::policy::paths;

/// Of the user's own files, which are kept to be put back.
const MAX_KEPT_BYTES: usize = 32 << 20;
/// A sandbox is ended at this many plants for git within [`STRIKE_TIME`].
const MAX_STRIKES: usize = 10;
const STRIKE_TIME: Duration = Duration::from_secs(60);
/// Files that come this close together count as one plant, as when a tool installs its hooks.
const ONE_ACT: (Duration, usize) = (Duration::from_millis(200), 32);
/// File times tick this coarsely.
const CLOCK_TICK: Duration = Duration::from_millis(20);

/// Who may have made the changes that a survey finds.
#[derive(Clone, Copy)]
pub(super) enum Blame {
    /// The sandbox has had no process since the last survey.
    User,
    /// It has had some `since` then. If that is known, it has made no file after `made_by`.
    Sandbox { since: SystemTime, made_by: Option<SystemTime> },
    /// That of a Tideyard that was killed.
    Earlier { since: SystemTime },
}

/// How a site has come to be surveyed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Arrival {
    /// It may have been there all along, or have been moved here with its directory.
    Found,
    /// The same, but it was put in an index.
    Indexed,
    /// It has changed, or come about, under our eyes.
    Seen,
}

pub(super) struct Judge {
    scope: Arc<Scope>,
    report: Reporter,
    /// The items that are the user's, or that were reported and left.
    known: HashSet<Hash>,
    /// The files as they were when nothing in them was planted.
    clean: HashMap<PathBuf, Contents>,
    clean_bytes: usize,
    /// What each guard is mounted on. The kernel drops a mount whose file the host replaces.
    guards: BTreeMap<PathBuf, Identity>,
    lost_guards: BTreeSet<PathBuf>,
    quarantine: Quarantine,
    pub journal: Option<Journal>,
    /// When each plant began, and its files.
    strikes: VecDeque<(Instant, BTreeSet<PathBuf>)>,
}

impl Judge {
    pub fn new(scope: Arc<Scope>, report: Reporter, known: HashSet<Hash>) -> Self {
        let guards = scope.guards.clone();
        let (clean, lost_guards, strikes) = Default::default();
        let quarantine = Quarantine::new(scope.owner());
        Self {
            scope,
            report,
            known,
            clean,
            clean_bytes: 0,
            guards,
            lost_guards,
            quarantine,
            journal: None,
            strikes,
        }
    }

    /// Returns the guards that the host has replaced since the last call. Only the host can, so what is there
    /// now is the user's; from then on, a sandbox can write it.
    pub fn find_lost_guards(&mut self) -> Vec<PathBuf> {
        let lost: Vec<_> =
            self.guards.extract_if(.., |path, old| identity(path) != *old).map(|it| it.0).collect();
        self.lost_guards.extend(lost.iter().cloned());
        lost
    }

    /// Whatever exists has been mounted anew.
    pub fn restore_guards(&mut self) {
        let restored = self.lost_guards.extract_if(.., |path| identity(path).is_some());
        self.guards.extend(restored.map(|path| (path.clone(), identity(&path))));
    }

    pub fn covers(&self, real: &Path, blame: Blame) -> bool {
        let Scope { reach, untrusted, brokered, .. } = &*self.scope;
        match blame {
            // What was planted then may be guarded now.
            Blame::Earlier { .. } => {
                untrusted.contains(real) && !brokered.iter().any(|it| real.starts_with(it))
            }
            _ => {
                matches!(reach.enclosing(real, |it| !self.lost_guards.contains(it)), Some((_, Right::Write)))
            }
        }
    }

    /// Judges the link at `path`, if it is one, and what it leads to.
    pub fn inspect(&mut self, path: &Path, kind: Kind, arrival: Arrival, blame: impl Fn(&Path) -> Blame) {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return };
        let (resolved, _) = paths::resolve_partly(path);
        let is_through_proc = resolved.links.iter().any(|link| link.path.starts_with("/proc"));
        if path.symlink_metadata().is_err() && !is_through_proc {
            return self.note_missing(path, blame(path));
        }
        let mut judge = |real: &Path, kind| self.judge(real, kind, arrival, blame(real));
        // Such a way leads elsewhere for another process.
        if is_through_proc {
            return resolved.links.iter().for_each(|link| judge(&link.path, Kind::Link));
        }
        let Ok(real) = paths::real(parent).map(|parent| parent.join(name)) else { return };
        judge(&real, kind);
        if real.is_symlink() && !matches!(kind, Kind::Doubt(_)) {
            paths::real(&real).iter().for_each(|target| judge(target, kind));
        }
    }

    /// What the user has removed is never put back.
    pub fn note_missing(&mut self, path: &Path, blame: Blame) {
        if matches!(blame, Blame::User) {
            self.forget(path);
        }
    }

    fn judge(&mut self, real: &Path, kind: Kind, arrival: Arrival, blame: Blame) {
        let is_doubt = matches!(kind, Kind::Doubt(_));
        // An index in a brokered directory is the sandbox's to write too.
        let is_covered = self.covers(real, blame) || (is_doubt && self.scope.untrusted.contains(real));
        let Some(metadata) = real.symlink_metadata().ok().filter(|_| is_covered) else { return };
        if !metadata.is_symlink()
            && (matches!(kind, Kind::Link | Kind::ClientLink) || (metadata.is_dir() && !is_doubt))
        {
            return;
        }
        let scope = self.scope.clone();
        let hazard = Hazard {
            path: real,
            kind,
            contents: Contents::read(real, &metadata),
            untrusted: &scope.untrusted,
        };
        let planted: Vec<Item> =
            hazard.items().into_iter().filter(|it| !self.known.contains(&it.digest)).collect();
        let (path, what) = (real.to_owned(), describe(&planted));
        let is_recent = |since| changed(&metadata) + CLOCK_TICK >= since;
        let is_gits = !matches!(kind, Kind::ClientSettings | Kind::Prompt | Kind::ClientLink);
        match blame {
            _ if planted.is_empty() => {}
            Blame::User => {}
            Blame::Earlier { since } if is_recent(since) => (self.report)(Report::Left { path, what }),
            Blame::Earlier { .. } => {}
            Blame::Sandbox { made_by: Some(by), .. } if metadata.created().is_ok_and(|made| made > by) => {}
            Blame::Sandbox { since, .. } if arrival == Arrival::Seen || is_recent(since) => {
                if !is_doubt && (scope.undoes_git || !is_gits) {
                    return self.undo(&hazard, &planted, is_gits);
                }
                (self.report)(Report::Found { path, what });
            }
            Blame::Sandbox { .. } if arrival == Arrival::Indexed => {
                (self.report)(Report::Found { path, what })
            }
            Blame::Sandbox { .. } => {}
        }
        for item in planted {
            self.journal.iter().for_each(|journal| journal.add(&item.digest));
            self.known.insert(item.digest);
        }
        // An empty file is one that is being overwritten.
        if !is_doubt && !hazard.contents.bytes().is_empty() {
            self.remember(real, hazard.contents);
        }
    }

    fn remember(&mut self, real: &Path, contents: Contents) {
        self.forget(real);
        if self.clean_bytes + contents.bytes().len() <= MAX_KEPT_BYTES {
            self.clean_bytes += contents.bytes().len();
            self.clean.insert(real.into(), contents);
        }
    }

    fn forget(&mut self, real: &Path) {
        self.clean_bytes -= self.clean.remove(real).map_or(0, |old| old.bytes().len());
    }

    fn undo(&mut self, hazard: &Hazard<'_>, planted: &[Item], is_gits: bool) {
        let (path, what) = (hazard.path.to_owned(), describe(planted));
        let clean = |contents: &Contents| {
            let hazard = Hazard { contents: contents.clone(), ..*hazard };
            let planted =
                hazard.items().into_iter().map(|it| it.digest).filter(|it| !self.known.contains(it));
            hazard.without(&planted.collect(), self.clean.get(&path))
        };
        let must_end = match self.quarantine.undo(&path, &hazard.contents, clean) {
            Ok(kept) => {
                (self.report)(Report::Undone { path: path.clone(), what, kept, is_gits });
                (is_gits && self.strike(path))
                    .then_some("it kept planting programs for the host's git to run")
            }
            // It has moved, which is an event of its own.
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => {
                (self.report)(Report::Found {
                    path,
                    what: format!("{what}, which could not be removed: {error}"),
                });
                is_gits.then_some("it planted a program for the host's git, and that could not be removed")
            }
        };
        must_end.into_iter().for_each(|reason| (self.report)(Report::End { reason: reason.into() }));
    }

    /// Returns whether that was one too many.
    fn strike(&mut self, path: PathBuf) -> bool {
        self.strikes.retain(|(time, _)| time.elapsed() < STRIKE_TIME);
        match self.strikes.back_mut() {
            Some((time, files))
                if time.elapsed() < ONE_ACT.0 && files.len() < ONE_ACT.1 && !files.contains(&path) =>
            {
                files.insert(path);
                false
            }
            _ => {
                self.strikes.push_back((Instant::now(), [path].into()));
                self.strikes.len() == MAX_STRIKES
            }
        }
    }
}

fn changed(metadata: &Metadata) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32)
}

fn describe(items: &[Item]) -> String {
    const SHOWN: usize = 5;
    let kinds: BTreeSet<&str> = items.iter().map(|it| it.what.as_str()).collect();
    let more = (kinds.len() > SHOWN).then_some("and more");
    kinds.into_iter().take(SHOWN).chain(more).collect::<Vec<_>>().join(", ")
}
