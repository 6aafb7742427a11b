//! Reads a plan back: what a sandbox finds at a path, and which part of the plan decides that.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access as Permission;

use super::{Access, Guard, Plan, Rootfs, Source, Workspace, is_private};
use crate::host::hidden::Finder;
use crate::policy::paths::{self, Link, SYSTEM_PATHS};

/// Every sandbox with mounts has its own of these.
const OWN_DIRECTORIES: &[&str] = &["/tmp", "/var/tmp", "/run", "/dev", "/proc"];
const OWN_FILES: &[&str] = &["/etc/passwd", "/etc/group", "/etc/hosts", "/etc/resolv.conf"];
/// One without mounts uses the host's.
const DEVICES: &[&str] = &["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

/// A later one lets a sandbox do more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Sight {
    Hidden,
    /// The sandbox has its own there, and not the host's.
    Private,
    ReadOnly,
    /// It reads the host's, and its writes go to a copy of its own.
    CopyOnWrite,
    ThroughGit,
    /// No mount can guard it, so what is planted there is taken out afterwards.
    Watched,
    Copied,
    Writable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    NotGranted,
    Grant,
    Home,
    System,
    /// With its kind, if that is known.
    Toolchain(Option<&'static str>),
    Git,
    ClientSettings,
    Agent,
    OwnFiles,
    Hide,
    FileMode,
}

pub(crate) struct Seen {
    pub sight: Sight,
    pub reason: Reason,
    /// The host's path, without links.
    pub real: PathBuf,
    /// The mount or guard that decides it.
    pub at: PathBuf,
}

impl Seen {
    fn hidden(real: &Path, at: &Path) -> Self {
        Self { sight: Sight::Hidden, reason: Reason::Hide, real: real.into(), at: at.into() }
    }
}

impl Plan {
    /// Each place at which what the sandbox sees changes.
    pub fn sights(&self) -> Vec<Seen> {
        let system = SYSTEM_PATHS.iter().chain(OWN_DIRECTORIES).map(Path::new).filter(|it| it.exists());
        let system = system.filter(|_| self.workspace != Workspace::Copied).map(|it| self.sight_at(it));
        let places = self.view.places().into_iter().map(|it| self.sight_at(it));
        let hidden = self.hidden.existing().map(|(path, _)| Seen::hidden(path, path));
        places.chain(hidden).chain(system.filter(|it| it.reason == Reason::System)).collect()
    }

    /// What a command finds under the name of a host's path, which need not exist.
    pub fn sight(&self, path: &Path) -> io::Result<Seen> {
        let mut links = Vec::new();
        let real = follow(&std::path::absolute(path)?, &mut links)?;
        let mut finder = Finder::new(self.hidden.clone());
        for path in links.iter().map(|it| &it.path).chain([&real]) {
            if let Some((at, _)) = finder.cause(path, path.is_dir() && !path.is_symlink()) {
                return Ok(Seen::hidden(&real, at));
            }
        }
        let system_links = || paths::relocated_system_paths().iter().flat_map(|it| &it.links);
        let is_there = |link: &&Link| match self.rootfs {
            Rootfs::Host => {
                self.workspace == Workspace::InPlace
                    || self.view.shows(&link.path)
                    || self.links.iter().chain(system_links()).any(|it| it == *link)
            }
            Rootfs::Image => {
                self.view.shows(&link.path) && (link.target.is_relative() || self.inside(&real) == real)
            }
        };
        let seen = match links.iter().find(|link| !is_there(link)).map(|link| self.sight_at(&link.path)) {
            Some(seen) if seen.sight == Sight::Private => seen,
            Some(seen) => Seen { sight: Sight::Hidden, reason: Reason::NotGranted, ..seen },
            None => self.sight_at(&real),
        };
        Ok(Seen { real, ..seen })
    }

    /// Where a host's path is mounted under another name, as some toolchains are.
    pub fn alias(&self, real: &Path) -> Option<PathBuf> {
        self.view.sources().find_map(|(target, source)| match source {
            Source::Host { path, .. } | Source::Overlaid { path, .. } if path != target => {
                super::moved(real, path, target)
            }
            _ => None,
        })
    }

    fn sight_at(&self, real: &Path) -> Seen {
        let (sight, reason, at) = self.by_mounts(real);
        let (sight, reason) = match sight {
            Sight::Hidden | Sight::Private => (sight, reason),
            _ if self.is_unreadable(real) => (Sight::Hidden, Reason::FileMode),
            _ => self.by_git(real, sight).unwrap_or((sight, reason)),
        };
        let (sight, reason) = match sight {
            Sight::Writable if self.workspace == Workspace::Copied => (Sight::Copied, reason),
            Sight::Writable if is_denied(real, Permission::WRITE_OK) => (Sight::ReadOnly, Reason::FileMode),
            _ => (sight, reason),
        };
        Seen { sight, reason, real: real.into(), at: at.into() }
    }

    fn by_mounts<'a>(&self, real: &'a Path) -> (Sight, Reason, &'a Path) {
        let is_in = |places: &[&str]| places.iter().any(|it| real.starts_with(it));
        let Some((at, source, reason)) = self.view.cover(real) else {
            let sight = match self.workspace {
                Workspace::Mounted
                    if (is_in(OWN_DIRECTORIES) || is_in(OWN_FILES))
                        && !(is_in(&["/run"]) && self.view.shows(real)) =>
                {
                    Sight::Private
                }
                Workspace::InPlace if is_in(DEVICES) => Sight::Writable,
                Workspace::InPlace if is_in(&["/proc"]) => Sight::ReadOnly,
                _ if self.view.shows(real) => Sight::ReadOnly,
                _ => return (Sight::Hidden, Reason::NotGranted, real),
            };
            return (sight, Reason::System, real);
        };
        let sight = match source {
            Source::Empty { writable: false } => return (Sight::Hidden, Reason::NotGranted, at),
            Source::Empty { .. } | Source::Private { .. } => Sight::Private,
            Source::Guard { guard: Guard::HideFile | Guard::HideDirectory, .. } => Sight::Hidden,
            Source::Overlaid { path, .. } if path != at || self.is_masked(real) => Sight::Private,
            Source::Overlaid { .. } => Sight::CopyOnWrite,
            Source::Scrubbed { .. } => Sight::Hidden,
            Source::Guard { guard: Guard::Brokered, .. } => Sight::ThroughGit,
            Source::Guard { guard: Guard::Writable, .. } | Source::Host { access: Access::Write, .. } => {
                Sight::Writable
            }
            _ => Sight::ReadOnly,
        };
        let kind = || self.toolchains.iter().find(|(path, _)| at.starts_with(path) || path.starts_with(at));
        match reason {
            Reason::Toolchain(_) => (sight, Reason::Toolchain(kind().map(|it| *it.1)), at),
            _ => (sight, reason, at),
        }
    }

    /// What the broker, the watch and the copy add to the mounts.
    fn by_git(&self, real: &Path, sight: Sight) -> Option<(Sight, Reason)> {
        if self.workspace == Workspace::Copied && self.inside(real).iter().any(|name| name == ".git") {
            return Some((Sight::Hidden, Reason::Git));
        }
        let git = self.git.as_ref()?;
        let is_for_client = git.scope.client_settings.iter().any(|it| real.starts_with(it));
        // Hooks at the top of a work tree do not make all of it a hook.
        let holds_it = |path: &PathBuf| {
            let is_top = |path: &Path| git.scope.tops.iter().any(|top| top.starts_with(path));
            paths::resolve_new(path).is_ok_and(|it| real.starts_with(&it) && !is_top(&it))
        };
        match sight {
            Sight::ThroughGit if !git.rules.as_ref()?.may_admit(real) => Some((Sight::ReadOnly, Reason::Git)),
            Sight::Writable if is_for_client => Some((Sight::Watched, Reason::ClientSettings)),
            Sight::ReadOnly if is_for_client && self.view.cover(real)?.2 == Reason::Git => {
                Some((sight, Reason::ClientSettings))
            }
            Sight::Writable if git.scope.undoes_git && git.survey.paths().any(holds_it) => {
                Some((Sight::Watched, Reason::Git))
            }
            _ => None,
        }
    }

    /// Root's commands read the system's files, and a public [`Access::Read`] grant, only as any user could.
    fn is_unreadable(&self, real: &Path) -> bool {
        let is_closed = |path: &Path| path.metadata().is_ok_and(|it| is_private(&it));
        let is_locked = |path: &Path| path.metadata().is_ok_and(|it| it.mode() & 0o1 == 0);
        let top = match self.view.enclosing(real) {
            None => Some(Path::new("/")),
            Some((top, Source::Host { access: Access::Read, .. }))
                if self.workspace == Workspace::Mounted =>
            {
                Some(top.as_path()).filter(|it| !is_closed(it))
            }
            Some(_) => None,
        };
        let is_closed_to_others = |top: &Path| {
            is_closed(real) || real.ancestors().skip(1).take_while(|it| it.starts_with(top)).any(is_locked)
        };
        let drops_root = self.rootfs == Rootfs::Host && rustix::process::geteuid().is_root();
        is_denied(real, Permission::READ_OK) || (drops_root && top.is_some_and(is_closed_to_others))
    }
}

fn is_denied(path: &Path, permission: Permission) -> bool {
    rustix::fs::access(path, permission) == Err(rustix::io::Errno::ACCESS)
}

/// As [`paths::resolve`], but the last parts may be missing or out of our reach, and a link may dangle.
fn follow(path: &Path, links: &mut Vec<Link>) -> io::Result<PathBuf> {
    let error = match paths::resolve(path) {
        Ok(resolved) => {
            links.extend(resolved.links);
            return Ok(resolved.real);
        }
        Err(error) => error,
    };
    let (ErrorKind::NotFound | ErrorKind::PermissionDenied, Some(parent), Some(name)) =
        (error.kind(), path.parent(), path.file_name())
    else {
        return Err(error);
    };
    let parent = follow(parent, links)?;
    let path = parent.join(name);
    let Ok(target) = path.read_link() else { return Ok(path) };
    links.push(Link { path, target: target.clone() });
    follow(&parent.join(target), links)
}
