//! Lists everything in a workspace that the host's git would load or run.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::config::{self, UserConfig};
use super::index::Index;
use super::{git_directory, read_pointer};
use crate::host::{children, read_bounded};
use crate::policy::paths::{self, Untrusted};

/// A sandbox can make any number of repositories, includes and hooks. Past this many paths the survey
/// stops, and says so.
const MAX_PATHS: usize = 20_000;
const TOO_MANY: &str = "more repositories, includes and hooks than can be checked";
const MAX_HOOK_BYTES: u64 = 64 << 20;

/// A file, and what in it the host's git would act on.
pub(super) type Hazard = (PathBuf, String);

#[derive(Default)]
pub(super) struct Survey {
    /// What to make read-only, where it exists.
    pub sensitive: BTreeSet<PathBuf>,
    /// Every path that the result depends on.
    pub consulted: BTreeSet<PathBuf>,
    /// With a digest of the contents that matter.
    pub hazards: BTreeMap<Hazard, blake3::Hash>,
}

pub(super) struct Surveyor<'a> {
    user: &'a UserConfig,
    writable: &'a Untrusted,
    survey: Survey,
    visited: BTreeSet<(PathBuf, Option<PathBuf>)>,
    /// Git directories, each with its work tree where that is known.
    pending: Vec<(PathBuf, Option<PathBuf>)>,
}

impl<'a> Surveyor<'a> {
    pub fn survey(workspace: &Path, user: &'a UserConfig, writable: &'a Untrusted) -> Survey {
        let mut this =
            Self { user, writable, survey: Survey::default(), visited: BTreeSet::new(), pending: Vec::new() };
        this.survey.sensitive.extend(user.sources.iter().cloned());
        if !workspace.join(".git").symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            this.survey.sensitive.insert(workspace.join(".git"));
        }
        this.work_tree(workspace);
        // Git takes a directory with a HEAD for a bare repository, where `.git` is absent or broken.
        if this.consult(workspace.join("HEAD")).symlink_metadata().is_ok() {
            this.pending.push((workspace.to_owned(), None));
        }
        while let Some(next) = this.pending.pop().filter(|_| !this.is_full()) {
            if this.visited.insert(next.clone()) {
                this.repository(&next.0, next.1.as_deref());
            }
        }
        if this.is_full() {
            this.hazard(workspace, TOO_MANY, b"");
        }
        this.survey
    }

    fn is_full(&self) -> bool {
        self.survey.consulted.len() > MAX_PATHS
    }

    fn consult(&mut self, path: PathBuf) -> PathBuf {
        self.survey.consulted.insert(path.clone());
        path
    }

    fn guard(&mut self, path: PathBuf) -> PathBuf {
        self.survey.sensitive.insert(path.clone());
        self.consult(path)
    }

    /// Files out of a sandbox's reach are not its doing, and what they say is not for it to learn.
    fn hazard(&mut self, file: &Path, what: &str, contents: &[u8]) {
        if self.writable.contains(&paths::resolve_partly(file).0.real) {
            self.note(file, what, contents);
        }
    }

    fn note(&mut self, file: &Path, what: &str, contents: &[u8]) {
        let digest = self.survey.hazards.entry((file.to_owned(), what.to_owned())).or_insert([0; 32].into());
        *digest = blake3::keyed_hash(digest.as_bytes(), contents);
    }

    fn work_tree(&mut self, root: &Path) {
        let dot_git = self.consult(root.join(".git"));
        let Some(directory) = git_directory(root) else { return };
        if !self.writable.contains(&directory) && self.writable.contains(root) {
            self.note(&dot_git, "a pointer to another repository", directory.as_os_str().as_bytes());
        }
        self.pending.push((directory, Some(root.to_owned())));
    }

    fn repository(&mut self, directory: &Path, work_tree: Option<&Path>) {
        self.consult(directory.to_owned());
        let pointer = self.guard(directory.join("commondir"));
        let common = read_pointer(&pointer, "").map(|path| path.canonicalize().unwrap_or(path));
        let usual = directory.parent().filter(|it| it.ends_with("worktrees")).and_then(Path::parent);
        if let Some(common) = common.as_deref().filter(|it| Some(*it) != usual) {
            self.note(&pointer, "a pointer to another config", common.as_os_str().as_bytes());
        }
        let common = common.as_deref().unwrap_or(directory);
        self.guard(directory.join("gitdir"));

        let configs = self.configs(vec![common.join("config"), directory.join("config.worktree")]);
        let values = |key| configs.iter().flat_map(move |file| file.values(key));
        let named: Vec<OsString> =
            self.user.hooks_path().into_iter().chain(values("core.hookspath")).map(Into::into).collect();
        self.hooks(common.join("hooks"));
        for path in named {
            self.hooks(work_tree.unwrap_or(directory).join(paths::expand_home(Path::new(&path))));
        }
        if let Some(root) = work_tree {
            let hash_bytes = if values("extensions.objectformat").any(|it| it == "sha256") { 32 } else { 20 };
            let moved: Vec<PathBuf> = values("core.worktree").map(|path| directory.join(path)).collect();
            for other in moved.iter().filter(|it| it.canonicalize().ok().as_deref() != Some(root)) {
                self.hazard(
                    &common.join("config"),
                    "the setting core.worktree",
                    other.as_os_str().as_bytes(),
                );
            }
            self.nested_work_trees(directory, root, hash_bytes);
        }
        if self.writable.contains(directory) {
            let entries = children(&self.consult(directory.join("worktrees"))).take(MAX_PATHS);
            for entry in entries {
                // Git inside takes a worktree that it cannot see for abandoned, and would prune its entry.
                if !read_pointer(&entry.join("gitdir"), "")
                    .is_some_and(|it| self.writable.contains(&paths::normalize(&it)))
                {
                    self.survey.sensitive.insert(entry.clone());
                }
                self.pending.push((entry, None));
            }
            self.modules(directory.join("modules"));
        }
    }

    fn configs(&mut self, mut pending: Vec<PathBuf>) -> Vec<config::File> {
        let (mut files, mut seen) = (Vec::new(), BTreeSet::new());
        while let Some(path) = pending.pop().filter(|_| !self.is_full()) {
            let path = self.guard(path);
            if !paths::real(&path).is_ok_and(|real| seen.insert(real)) {
                continue;
            }
            let file = config::File::read(&path);
            if file.unreadable {
                self.hazard(&path, "settings that could not be checked", b"");
            }
            for setting in file.settings.iter().filter(|it| !it.is_inert()).take(MAX_PATHS) {
                self.hazard(&path, &format!("the setting {:.80}", setting.key), &setting.value);
            }
            if path.is_symlink() {
                self.link(&path);
            }
            pending.extend(file.includes().map(|include| path.with_file_name("").join(include)));
            files.push(file);
        }
        files
    }

    /// A link of the sandbox's making can lead to a file of the host's that does harm in this place.
    fn link(&mut self, path: &Path) {
        if let Ok(target) = path.read_link()
            && let Some(Ok(parent)) = path.parent().map(Path::canonicalize)
            && self.writable.contains(&parent)
        {
            self.note(path, "a link", target.as_os_str().as_bytes());
        }
    }

    fn hooks(&mut self, directory: PathBuf) {
        let directory: PathBuf = directory.components().collect();
        // Husky's generated hooks run the scripts of the same name one level up.
        if directory.ends_with(".husky/_") {
            self.hooks(directory.with_file_name(""));
        }
        if self.survey.consulted.contains(&directory) {
            return;
        }
        self.link(&directory);
        let hooks = children(&self.guard(directory));
        for hook in hooks.filter(|hook| hook.extension().is_none_or(|it| it != "sample")).take(MAX_PATHS) {
            if hook.is_symlink() {
                self.link(&hook);
                self.survey.sensitive.insert(hook.clone());
            }
            if !self.consult(hook.clone()).is_dir() {
                self.hazard(&hook, "a hook", &read_bounded(&hook, MAX_HOOK_BYTES).unwrap_or_default());
            }
        }
    }

    fn nested_work_trees(&mut self, directory: &Path, root: &Path, hash_bytes: usize) {
        let is_index = |path: &PathBuf| {
            path.file_name()
                .is_some_and(|name| name == "index" || name.as_bytes().starts_with(b"sharedindex."))
        };
        children(directory).filter(is_index).take(MAX_PATHS).for_each(|path| _ = self.consult(path));
        let Some(nested) = Index::read(directory, hash_bytes).and_then(|index| index.gitlinks()) else {
            return self.hazard(&directory.join("index"), "an index that could not be checked", b"");
        };
        for name in nested {
            self.consult(root.join(&name).join(".git"));
            if let Some(root) = root.join(name).canonicalize().ok().filter(|it| self.writable.contains(it)) {
                self.work_tree(&root);
            }
        }
    }

    /// Submodules' git directories lie at their names, which may have several parts.
    fn modules(&mut self, top: PathBuf) {
        let mut pending = vec![top];
        while let Some(directory) = pending.pop().filter(|_| !self.is_full()) {
            if self.consult(directory.clone()).join("HEAD").exists() {
                self.pending.push((directory, None));
            } else if !directory.is_symlink() {
                pending.extend(children(&directory).take(MAX_PATHS));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_survey_that_stops_in_its_last_repository_says_so() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        std::fs::create_dir(root.join(".git")).unwrap();
        let is_cut = |hook_directories: usize| {
            let lines: String =
                (0..hook_directories).map(|it| format!("hooksPath = /missing/{it}\n")).collect();
            std::fs::write(root.join(".git/config"), format!("[core]\n{lines}")).unwrap();
            let survey = Surveyor::survey(&root, &UserConfig::default(), &Untrusted(vec![root.clone()]));
            survey.hazards.contains_key(&(root.clone(), TOO_MANY.into()))
        };
        assert!(!is_cut(1) && is_cut(MAX_PATHS));
    }
}
