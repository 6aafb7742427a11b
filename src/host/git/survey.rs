//! Finds everything in a work tree that the host's git would load or run.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::formats::STATE_FILES;
use super::hazard::{Kind, QUARANTINED};
use super::index::Index;
use super::user::UserConfig;
use super::{config, git_directory, read_pointer};
use crate::host::children;
use crate::policy::paths::{self, Untrusted};

/// A sandbox can make any number of repositories, includes and hooks. Past this many paths the survey
/// stops, and says so.
const MAX_PATHS: usize = 20_000;
const TOO_MANY: &str = "more repositories, includes and hooks than can be checked";

pub(super) const HOOKS: &str = "applypatch-msg commit-msg fsmonitor-watchman p4-changelist p4-post-changelist \
    p4-pre-submit p4-prepare-changelist post-applypatch post-checkout post-commit post-index-change post-merge \
    post-receive post-rewrite post-update pre-applypatch pre-auto-gc pre-commit pre-merge-commit pre-push \
    pre-rebase pre-receive prepare-commit-msg proc-receive push-to-checkout reference-transaction \
    sendemail-validate update";

/// What must be protected.
#[derive(Default)]
pub(crate) struct Survey {
    /// The git directories, without links.
    pub repositories: BTreeSet<PathBuf>,
    /// Their config files, which everyday commands write.
    pub configs: BTreeSet<PathBuf>,
    /// Their hooks, and the pointers between them.
    pub standard: BTreeSet<PathBuf>,
    /// What the user's settings and links name, wherever it lies, and the entries of unseen worktrees.
    pub named: BTreeSet<PathBuf>,
}

impl Survey {
    pub fn of<'a>(
        tops: impl IntoIterator<Item = &'a Path>,
        user: &UserConfig,
        untrusted: &Untrusted,
    ) -> Self {
        let mut surveyor = Surveyor::new(user, untrusted, None);
        tops.into_iter().for_each(|top| surveyor.top(top));
        surveyor.survey.named.extend(user.sources.iter().cloned());
        surveyor.survey
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.configs.iter().chain(&self.standard).chain(&self.named)
    }
}

/// Whether git may take a directory for a repository of its own, where that has no valid `.git`.
pub(crate) fn looks_bare(directory: &Path) -> bool {
    let has = |name| directory.join(name).symlink_metadata().is_ok();
    has("HEAD") && (has("objects") || has("commondir"))
}

/// Is shown each file before the survey goes by it, so that it can undo a planted setting first.
pub(super) trait Inspector {
    /// The survey's result depends on this path, or with `lists` on the names in it.
    fn consult(&mut self, path: &Path, lists: bool);

    /// Whether a sandbox can write in this directory.
    fn covers(&self, directory: &Path) -> bool;

    fn inspect(&mut self, path: &Path, kind: Kind);

    /// `git status` enters this work tree too.
    fn add_nested(&mut self, top: PathBuf);
}

pub(super) struct Surveyor<'a> {
    user: &'a UserConfig,
    untrusted: &'a Untrusted,
    inspector: Option<&'a mut dyn Inspector>,
    survey: Survey,
    paths: usize,
    visited: BTreeSet<(PathBuf, Option<PathBuf>)>,
    /// Git directories, each with its work tree where that is known.
    pending: Vec<(PathBuf, Option<PathBuf>)>,
}

impl<'a> Surveyor<'a> {
    pub fn new(
        user: &'a UserConfig,
        untrusted: &'a Untrusted,
        inspector: Option<&'a mut dyn Inspector>,
    ) -> Self {
        let (survey, visited, pending) = Default::default();
        Self { user, untrusted, inspector, survey, paths: 0, visited, pending }
    }

    pub fn top(&mut self, top: &Path) {
        if !top.join(".git").symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            self.survey.standard.insert(top.join(".git"));
        }
        self.work_tree(top);
        ["HEAD", "objects", "commondir"].iter().for_each(|name| self.consult(&top.join(name), false));
        if looks_bare(top) {
            self.pending.push((top.to_owned(), None));
        }
        while let Some(next) = self.pending.pop().filter(|_| !self.is_full()) {
            if self.visited.insert(next.clone()) {
                self.repository(&next.0, next.1.as_deref());
            }
        }
        if self.is_full() {
            self.inspect(top, Kind::Doubt(TOO_MANY));
        }
    }

    fn is_full(&self) -> bool {
        self.paths > MAX_PATHS
    }

    fn consult(&mut self, path: &Path, lists: bool) {
        self.paths += 1;
        self.inspector.iter_mut().for_each(|it| it.consult(path, lists));
    }

    fn inspect(&mut self, path: &Path, kind: Kind) {
        self.consult(path, false);
        self.inspector.iter_mut().for_each(|it| it.inspect(path, kind));
    }

    fn list(&mut self, directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
        self.consult(directory, true);
        children(directory)
    }

    fn is_covered(&self, directory: &Path) -> bool {
        self.inspector.as_ref().is_some_and(|it| it.covers(directory))
    }

    fn work_tree(&mut self, top: &Path) {
        let dot_git = top.join(".git");
        self.consult(&dot_git, false);
        self.pointer(&dot_git, &read_pointer(&dot_git, "gitdir: ").unwrap_or(dot_git.clone()));
        let Some(directory) = git_directory(top) else { return };
        if !self.untrusted.contains(&directory) {
            self.inspect(&dot_git, Kind::Doubt("a pointer to another repository"));
        }
        self.pending.push((directory, Some(top.to_owned())));
    }

    /// A way through /proc leads elsewhere for git than it does for us.
    fn pointer(&mut self, file: &Path, target: &Path) {
        self.consult(target, false);
        if paths::resolve_partly(target).0.links.iter().any(|link| link.path.starts_with("/proc")) {
            self.inspect(file, Kind::Pointer);
        }
    }

    fn repository(&mut self, directory: &Path, work_tree: Option<&Path>) {
        let common = &self.common_directory(directory);
        self.survey.repositories.extend([directory.to_owned(), common.clone()]);
        let own = [common.join("config"), directory.join("config.worktree")];
        self.survey.configs.extend(own.clone());
        let configs = self.configs(own.into());
        let values = |key| configs.iter().flat_map(move |file| file.values(key));

        self.survey.standard.insert(common.join("hooks"));
        self.hooks(&common.join("hooks"), true);
        let moved = values("core.worktree").map(|path| directory.join(path));
        let trees: BTreeSet<PathBuf> =
            moved.filter_map(|it| paths::real(&it).ok()).chain(work_tree.map(Into::into)).collect();
        for path in self.user.values("core.hookspath").chain(values("core.hookspath")) {
            let path = paths::expand_home(Path::new(path));
            for base in trees.iter().map(PathBuf::as_path).chain(trees.is_empty().then_some(directory)) {
                self.named_hooks(base.join(&path).components().collect());
            }
        }
        let hash_bytes = if values("extensions.objectformat").any(|it| it == "sha256") { 32 } else { 20 };
        trees.iter().for_each(|top| self.nested_work_trees(directory, top, hash_bytes));
        if self.is_covered(directory) {
            STATE_FILES
                .iter()
                .for_each(|(name, format)| self.inspect(&directory.join(name), Kind::State(*format)));
        }
        self.links(vec![directory.to_owned(), common.join("logs")]);
        if self.untrusted.contains(directory) {
            self.worktrees(directory);
            self.modules(directory.join("modules"));
        }
    }

    fn common_directory(&mut self, directory: &Path) -> PathBuf {
        let pointer = directory.join("commondir");
        self.survey.standard.extend([pointer.clone(), directory.join("gitdir")]);
        self.consult(&pointer, false);
        let read = || read_pointer(&pointer, "").map(|path| paths::real(&path).unwrap_or(path));
        let usual = directory.parent().filter(|it| it.ends_with("worktrees")).and_then(Path::parent);
        if read().is_some_and(|common| Some(&*common) != usual) {
            self.pointer(&pointer, &read_pointer(&pointer, "").unwrap_or_default());
            // In a whole repository, it could only be there to replace the config.
            let is_whole = directory.join("objects").exists();
            self.inspect(
                &pointer,
                if is_whole { Kind::Pointer } else { Kind::Doubt("a pointer to another config") },
            );
        }
        read().unwrap_or(directory.to_owned())
    }

    fn configs(&mut self, mut pending: Vec<PathBuf>) -> Vec<config::File> {
        let (mut files, mut seen) = (Vec::new(), BTreeSet::new());
        while let Some(path) = pending.pop().filter(|_| !self.is_full()) {
            self.inspect(&path, Kind::Config);
            if path.is_symlink() {
                self.survey.named.insert(path.clone());
            }
            if paths::real(&path).is_ok_and(|real| seen.insert(real)) {
                let file = config::File::read(&path);
                let includes: Vec<_> = file.includes().map(|it| path.with_file_name("").join(it)).collect();
                self.survey.named.extend(includes.iter().take(MAX_PATHS).cloned());
                pending.extend(includes);
                files.push(file);
            }
        }
        files
    }

    fn named_hooks(&mut self, directory: PathBuf) {
        if self.is_full() {
            return;
        }
        // Husky's generated hooks run the scripts of the same name one level up.
        let scripts = directory.parent().filter(|_| directory.ends_with(".husky/_") && directory.is_dir());
        for directory in scripts.into_iter().chain([&*directory]) {
            self.survey.named.insert(directory.to_owned());
            self.hooks(directory, false);
        }
    }

    /// In a git directory's own, a hook may run its neighbours. Elsewhere they can be the project's files.
    fn hooks(&mut self, directory: &Path, is_own: bool) {
        self.inspect(directory, Kind::Link);
        if directory.is_symlink() {
            self.survey.named.insert(directory.to_owned());
        }
        let is_hook = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
            HOOKS.split_whitespace().any(|it| it == name)
                || (is_own && !name.ends_with(".sample") && !name.contains(QUARANTINED))
        };
        // Git needs no right to list them.
        let unlisted =
            directory.read_dir().is_err_and(|it| it.kind() == std::io::ErrorKind::PermissionDenied);
        let probed = HOOKS.split_whitespace().filter(|_| unlisted).map(|name| directory.join(name));
        for hook in self.list(directory).filter(is_hook).take(MAX_PATHS).chain(probed) {
            self.inspect(&hook, Kind::Hook);
            if hook.is_symlink() {
                self.survey.named.insert(hook);
            }
        }
    }

    /// The host's git writes through a link, and what it writes, such as a branch's name in a log, a sandbox
    /// can choose. That makes a line of a shell script.
    fn links(&mut self, mut pending: Vec<PathBuf>) {
        const WRITTEN: [&str; 5] = ["logs", "info", "rebase-merge", "rebase-apply", "sequencer"];
        let top = pending.first().cloned().unwrap_or_default();
        pending.retain(|it| self.is_covered(it) && (*it == top || !it.starts_with(&top)));
        while let Some(directory) = pending.pop().filter(|_| !self.is_full()) {
            self.consult(&directory, true);
            for entry in directory.read_dir().into_iter().flatten().flatten() {
                let (Ok(kind), path) = (entry.file_type(), entry.path()) else { continue };
                let is_written = directory != top || WRITTEN.iter().any(|it| path.ends_with(it));
                // A bare look-alike may be a project's directory, with links of its own.
                let is_gits = || {
                    is_written
                        || top.ends_with(".git")
                        || super::broker::is_state(&entry.file_name().to_string_lossy())
                };
                if kind.is_symlink() && is_gits() {
                    self.inspect(&path, Kind::Link);
                } else if kind.is_dir() && is_written {
                    pending.push(path);
                }
            }
        }
    }

    fn nested_work_trees(&mut self, directory: &Path, top: &Path, hash_bytes: usize) {
        let index = directory.join("index");
        self.consult(&index, false);
        if self.inspector.is_some() {
            let is_shared = |it: &PathBuf| it.file_stem().is_some_and(|stem| stem == "sharedindex");
            children(directory).filter(is_shared).take(MAX_PATHS).for_each(|it| self.consult(&it, false));
        }
        let Some(nested) = Index::read(directory, hash_bytes).and_then(|index| index.gitlinks()) else {
            return self.inspect(&index, Kind::Doubt("an index that could not be checked"));
        };
        for name in nested.iter().take(MAX_PATHS) {
            self.consult(&top.join(name).join(".git"), false);
            let Some(top) = paths::real(&top.join(name)).ok().filter(|it| self.untrusted.contains(it)) else {
                continue;
            };
            match &mut self.inspector {
                Some(inspector) => inspector.add_nested(top),
                None => self.work_tree(&top),
            }
        }
    }

    fn worktrees(&mut self, directory: &Path) {
        for entry in self.list(&directory.join("worktrees")).take(MAX_PATHS) {
            // Git inside takes a worktree that it cannot see for abandoned, and would prune its entry.
            let tree = read_pointer(&entry.join("gitdir"), "").map(|it| paths::normalize(&it));
            if !tree.is_some_and(|it| self.untrusted.contains(&it) || !it.exists()) {
                self.survey.named.insert(entry.clone());
            }
            self.pending.push((entry, None));
        }
    }

    /// Submodules' git directories lie at their names, which may have several parts.
    fn modules(&mut self, top: PathBuf) {
        let mut pending = vec![top];
        while let Some(directory) = pending.pop().filter(|_| !self.is_full()) {
            self.consult(&directory.join("HEAD"), false);
            if directory.join("HEAD").exists() {
                self.pending.push((directory, None));
            } else if !directory.is_symlink() {
                pending.extend(self.list(&directory).take(MAX_PATHS));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Doubts(Vec<&'static str>);

    impl Inspector for Doubts {
        fn consult(&mut self, _: &Path, _: bool) {}

        fn covers(&self, _: &Path) -> bool {
            true
        }

        fn inspect(&mut self, _: &Path, kind: Kind) {
            if let Kind::Doubt(what) = kind {
                self.0.push(what);
            }
        }

        fn add_nested(&mut self, _: PathBuf) {}
    }

    #[test]
    fn a_survey_that_stops_in_its_last_repository_says_so() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        std::fs::create_dir(root.join(".git")).unwrap();
        let is_cut = |hook_directories: usize| {
            let lines: String =
                (0..hook_directories).map(|it| format!("hooksPath = /missing/{it}\n")).collect();
            std::fs::write(root.join(".git/config"), format!("[core]\n{lines}")).unwrap();
            let (mut doubts, untrusted) = (Doubts::default(), Untrusted(vec![root.clone()]));
            Surveyor::new(&UserConfig::default(), &untrusted, Some(&mut doubts)).top(&root);
            doubts.0.contains(&TOO_MANY)
        };
        assert!(!is_cut(1) && is_cut(MAX_PATHS));
    }
}
