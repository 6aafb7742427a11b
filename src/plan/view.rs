//! The mounts that make up what a sandbox sees, and the guards that narrow them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::{Access, Guard, Mount, Reason, Source};
use crate::host::git::{Reach, Right};
use crate::policy::paths::{self, Resolved, TEMPORARY_PATHS, is_system_path};

/// The path, if it lies in `from`, as it is once that has been moved.
pub(super) fn moved(path: &Path, from: &Path, to: &Path) -> Option<PathBuf> {
    Some(to.iter().chain(path.strip_prefix(from).ok()?).collect())
}

#[derive(Debug)]
pub(crate) struct View {
    /// The host's /usr and /etc are there without a mount of ours.
    shows_system: bool,
    mounts: BTreeMap<PathBuf, Source>,
    guards: BTreeMap<PathBuf, Guard>,
    /// Why each mount (`false`) and guard (`true`) is there. Only a dry plan has these.
    reasons: BTreeMap<(PathBuf, bool), Reason>,
}

impl View {
    pub fn new(shows_system: bool) -> Self {
        Self { shows_system, mounts: BTreeMap::new(), guards: BTreeMap::new(), reasons: BTreeMap::new() }
    }

    pub fn mount(&mut self, target: &Path, source: Source) {
        self.mounts.insert(target.to_owned(), source);
    }

    pub fn unmount(&mut self, target: &Path) {
        self.mounts.remove(target);
    }

    pub fn grant(&mut self, root: &Resolved, access: Access) {
        let source = Source::Host { path: root.real.clone(), is_directory: root.is_directory, access };
        self.mount(&root.real, source);
    }

    pub fn sources(&self) -> impl Iterator<Item = (&PathBuf, &Source)> {
        self.mounts.iter()
    }

    /// The innermost mount that holds a path inside the sandbox.
    pub fn enclosing(&self, target: &Path) -> Option<(&PathBuf, &Source)> {
        target.ancestors().find_map(|ancestor| self.mounts.get_key_value(ancestor))
    }

    /// The mounts (`false`), and the guards (`true`) that do more than pin.
    fn entries(&self) -> impl Iterator<Item = (&PathBuf, bool)> {
        let guards = self.guards.iter().filter(|(_, guard)| **guard != Guard::Pin);
        self.mounts.keys().map(|path| (path, false)).chain(guards.map(|(path, _)| (path, true)))
    }

    pub fn places(&self) -> BTreeSet<&PathBuf> {
        self.entries().map(|(path, _)| path).collect()
    }

    /// Gives this reason to all that has none yet.
    pub fn attribute(&mut self, reason: Reason) {
        for key in Vec::from_iter(self.entries().map(|(path, is_guard)| (path.clone(), is_guard))) {
            self.reasons.entry(key).or_insert(reason);
        }
    }

    /// The mount or guard that decides what can be done at a path, with its place and its reason.
    pub fn cover<'a>(&self, real: &'a Path) -> Option<(&'a Path, Source, Reason)> {
        real.ancestors().find_map(|at| {
            let guard = self.guards.get(at).filter(|guard| **guard != Guard::Pin);
            let source = match guard {
                Some(guard) => Source::Guard { path: at.into(), guard: *guard },
                None => self.mounts.get(at)?.clone(),
            };
            let reason = self.reasons.get(&(at.into(), guard.is_some()));
            Some((at, source, reason.copied().unwrap_or(Reason::Grant)))
        })
    }

    /// Guards a missing path that a launch would have made by now.
    pub fn anticipate(&mut self, path: &Path, guard: Guard) {
        let Some(real) = paths::resolve_new(path).ok().filter(|it| !it.exists() && self.shows(it)) else {
            return;
        };
        self.guard(&real, guard);
        if guard == Guard::HideDirectory {
            self.guards.insert(real, guard);
        }
    }

    /// Whether the host's file of this name is what the sandbox sees there.
    pub fn shows(&self, real: &Path) -> bool {
        match self.enclosing(real) {
            Some((target, Source::Host { path, .. } | Source::Overlaid { path, .. })) => target == path,
            Some(_) => false,
            None => self.shows_system && is_system_path(real),
        }
    }

    /// The writable grant through which the host's file can be changed.
    pub fn writable_root(&self, real: &Path) -> Option<PathBuf> {
        let guard = |path: &Path| self.guards.get(path).filter(|guard| **guard != Guard::Pin);
        match self.enclosing(real)? {
            (root, Source::Host { access: Access::Write, .. }) => {
                let innermost = real.ancestors().take_while(|it| it.starts_with(root)).find_map(guard);
                innermost.is_none_or(|guard| *guard == Guard::Writable).then(|| root.clone())
            }
            _ => None,
        }
    }

    /// Makes a host path read-only, and the way to it, links included, unchangeable.
    pub fn protect(&mut self, path: &Path) {
        let (resolved, outcome) = paths::resolve_partly(path);
        for link in &resolved.links {
            self.guard(&link.path, Guard::Pin);
        }
        if outcome.is_ok() {
            self.guard(&resolved.real, Guard::ReadOnly);
        }
    }

    pub fn hide(&mut self, path: &Path) {
        let Ok(resolved) = paths::resolve(path) else { return };
        if self.shows(&resolved.real) {
            self.protect(path);
            let guard = if resolved.is_directory { Guard::HideDirectory } else { Guard::HideFile };
            self.guards.insert(resolved.real, guard);
        }
    }

    /// A mount point cannot be renamed, but the directory above it can, unless that is one too.
    pub fn guard(&mut self, real: &Path, guard: Guard) {
        let Some(root) = self.writable_root(real) else { return };
        if guard == Guard::Pin && (real == root || self.guards.contains_key(real)) {
            return;
        }
        for ancestor in real.ancestors().skip(1).take_while(|it| it.starts_with(&root) && *it != root) {
            self.guards.entry(ancestor.to_owned()).or_insert(Guard::Pin);
        }
        self.guards.insert(real.to_owned(), guard);
    }

    /// Makes a git directory read-only, but for its objects, which are too many to go through the broker.
    /// Returns what in it the broker must leave alone, since it had a guard or a mount of its own.
    pub fn broker(&mut self, directory: &Path) -> Vec<PathBuf> {
        let (objects, info) = (directory.join("objects"), directory.join("objects/info"));
        let is_plain = |path: &Path| path.symlink_metadata().is_ok_and(|it| it.is_dir());
        let opens_objects = is_plain(&objects)
            && is_plain(&info)
            && self.writable_root(&objects) == self.writable_root(directory);
        let is_inside = |path: &&PathBuf| path.starts_with(directory) && *path != directory;
        let guarded = self.guards.iter().filter(|it| *it.1 != Guard::Pin || it.0.is_symlink()).map(|it| it.0);
        let closed = guarded.chain(self.mounts.keys()).filter(is_inside).cloned().collect();
        // An engine would mount a pinned directory writable.
        let mounts = &self.mounts;
        self.guards.retain(|path, guard| {
            let has_own_mount =
                || path.ancestors().take_while(|it| *it != directory).any(|it| mounts.contains_key(it));
            !(is_inside(&path) && matches!(guard, Guard::Pin | Guard::ReadOnly))
                || path.starts_with(&objects)
                || has_own_mount()
        });
        self.guard(directory, Guard::Brokered);
        if opens_objects {
            self.guards.insert(objects, Guard::Writable);
            // It holds the list of alternates.
            self.guard(&info, Guard::Brokered);
        }
        closed
    }

    /// Whether the broker makes the writes in each directory, by its path inside. The innermost counts.
    pub fn brokered(&self, workspace: &Path, inside: &Path) -> Vec<(PathBuf, bool)> {
        let mounts = self.mounts(workspace, inside);
        let is_brokered = |it: &Mount| matches!(it.source, Source::Guard { guard: Guard::Brokered, .. });
        let tops: Vec<_> = mounts.iter().filter(|it| is_brokered(it)).map(|it| &it.target).collect();
        let is_writable = |it: &Mount| {
            matches!(
                it.source,
                Source::Guard { guard: Guard::Writable, .. } | Source::Host { access: Access::Write, .. }
            )
        };
        let is_exception = |it: &Mount| {
            is_writable(it)
                && !tops.contains(&&it.target)
                && tops.iter().any(|top| it.target.starts_with(top))
        };
        mounts
            .iter()
            .filter(|it| is_brokered(it) || is_exception(it))
            .map(|it| (it.target.clone(), is_brokered(it)))
            .collect()
    }

    pub fn reach(&self) -> Reach {
        let granted = self.mounts.iter().filter_map(|(target, source)| match source {
            Source::Host { path, .. } if path != target => None,
            Source::Host { access: Access::Write, .. } => Some((target.clone(), Right::Write)),
            Source::Host { .. } => Some((target.clone(), Right::Read)),
            _ => None,
        });
        let guarded = self.guards.iter().filter_map(|(path, guard)| match guard {
            Guard::Pin => None,
            Guard::Writable => Some((path.clone(), Right::Write)),
            _ => Some((path.clone(), Right::Guarded)),
        });
        Reach(granted.chain(guarded).collect())
    }

    /// A grant deep in the private home or /tmp needs directories above it. They are made read-only,
    /// so that a write to `../other-project` fails and does not land somewhere that nobody will look.
    pub fn scaffold(&mut self, home: &Path, target: &Path) {
        if target.parent().and_then(|parent| self.enclosing(parent)).is_none_or(|(mount, _)| mount != home) {
            return self.scaffold_if_temporary(target);
        }
        let top = target.strip_prefix(home).ok().and_then(|rest| rest.iter().next());
        // Programs expect to write next to whatever is granted in ~/.cache or ~/.config.
        if let Some(top) = top.filter(|top| !top.as_encoded_bytes().starts_with(b".")) {
            self.mounts.entry(home.join(top)).or_insert(Source::Empty { writable: false });
        }
    }

    /// The same for a path of the host's that lies where the sandbox has its own /tmp, /var/tmp or /run.
    pub fn scaffold_if_temporary(&mut self, path: &Path) {
        let top_in =
            |private: &str| Some(Path::new(private).join(path.strip_prefix(private).ok()?.iter().next()?));
        if let Some(top) =
            TEMPORARY_PATHS.into_iter().find_map(top_in).filter(|top| self.enclosing(top).is_none())
        {
            self.mount(&top, Source::Empty { writable: false });
        }
    }

    /// Gives each path at which the sandbox sees one of the host's, with the workspace at its place `inside`.
    pub fn places_inside(
        &self,
        workspace: &Path,
        inside: &Path,
    ) -> impl Fn(&Path) -> Vec<PathBuf> + Clone + use<> {
        // A grant around it shows it at its old path too, where it needs the same guards.
        let stays = workspace != inside && workspace.parent().is_some_and(|parent| self.shows(parent));
        let (workspace, inside) = (workspace.to_owned(), inside.to_owned());
        move |path: &Path| match moved(path, &workspace, &inside) {
            Some(new) => [new].into_iter().chain(stays.then(|| path.to_owned())).collect(),
            None => vec![path.to_owned()],
        }
    }

    /// With the workspace at its place `inside`.
    pub fn mounts(&self, workspace: &Path, inside: &Path) -> Vec<Mount> {
        let places = self.places_inside(workspace, inside);
        let hidden = |path: &Path| {
            path.ancestors().skip(1).any(|it| self.guards.get(it) == Some(&Guard::HideDirectory))
        };
        let guards = self
            .guards
            .iter()
            .map(|(path, guard)| (path, Source::Guard { path: path.clone(), guard: *guard }));
        (self.mounts.iter().map(|(target, source)| (target, source.clone())).chain(guards))
            // A home that is used in place lies in the store, which is hidden around it.
            .filter(|(target, source)| {
                !hidden(target) || matches!(source, Source::Private { path } if path == *target)
            })
            .flat_map(|(target, source)| {
                places(target).into_iter().map(move |target| Mount { target, source: source.clone() })
            })
            .collect()
    }

    /// What a sandbox cannot read, or with `write` cannot change, although it lies in the grant `root`.
    pub fn closed_below(&self, root: &Path, write: bool) -> impl Iterator<Item = &Path> {
        let guarded = self.guards.iter().filter(move |(path, guard)| match guard {
            Guard::HideFile | Guard::HideDirectory => true,
            Guard::ReadOnly | Guard::Brokered => write,
            Guard::Writable => false,
            Guard::Pin => write && path.is_symlink(),
        });
        let is_read_only =
            move |source: &Source| write && !matches!(source, Source::Host { access: Access::Write, .. });
        let mounted =
            self.mounts.iter().filter(move |(_, source)| is_read_only(source)).map(|(path, _)| path);
        guarded
            .map(|(path, _)| path)
            .chain(mounted)
            .filter(move |path| path.starts_with(root))
            .map(PathBuf::as_path)
    }

    /// The paths at which something of the host's is mounted.
    pub fn host_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.mounts
            .iter()
            .filter(|(_, source)| !matches!(source, Source::Private { .. }))
            .map(|(path, _)| path)
    }

    /// The paths that are read-only although they lie in a writable grant.
    pub fn protected(&self) -> impl Iterator<Item = &Path> {
        let protected =
            self.guards.iter().filter(|(_, guard)| matches!(guard, Guard::ReadOnly | Guard::Brokered));
        protected.map(|(path, _)| path.as_path())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn directory(path: &str) -> Resolved {
        Resolved { real: path.into(), links: Vec::new(), is_directory: true }
    }

    #[test]
    fn a_guard_pins_the_way_to_it_and_only_inside_writable_grants() {
        let mut view = View::new(true);
        view.grant(&directory("/w"), Access::Write);
        view.grant(&directory("/r"), Access::Read);
        for path in ["/w/a/b/c", "/w/a/b/c/d", "/r/x", "/elsewhere"] {
            view.guard(Path::new(path), Guard::ReadOnly);
        }
        let expected = [("/w/a", Guard::Pin), ("/w/a/b", Guard::Pin), ("/w/a/b/c", Guard::ReadOnly)];
        assert_eq!(view.guards, expected.map(|(path, guard)| (path.into(), guard)).into());
    }

    #[test]
    fn a_private_home_hides_the_hosts_even_inside_a_system_directory() {
        let mut view = View::new(true);
        view.mount(Path::new("/usr/home/me"), Source::Private { path: "/store".into() });
        assert!(view.shows(Path::new("/usr/bin")));
        assert!(!view.shows(Path::new("/usr/home/me/.cargo")));
    }
}
