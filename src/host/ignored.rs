//! What git ignores in a directory tree, found out without running git.
//!
//! [`Rules`] are the patterns, and [`Indexes`] the tracked files, to which no pattern applies. Checkpoints
//! use the two on trees that they have stored, and [`Ignored`] uses them on the disk.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::{Pattern, wildmatch};
use serde::{Deserialize, Serialize};

use super::git::{Tracked, WorkTree};

pub(crate) const MAX_FILE_BYTES: u64 = 1 << 20;

/// An ignore file that applies to a tree, and is not one of its `.gitignore` files. Checkpoints store these.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Outer {
    /// Where the tree is, seen from the directory for which the rules are written.
    workspace: String,
    rules: String,
    /// `core.ignoreCase`, which holds for the tree's own files too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    ignores_case: bool,
}

impl Outer {
    /// For the tree at `root`, in the work tree at `top`: the files of the directories between them, the
    /// repository's and the user's, in order of precedence.
    pub fn all(root: &Path, top: &Path, mut read: impl FnMut(&Path) -> Vec<u8>) -> Vec<Self> {
        let settings = WorkTree::at(top).ignore_settings();
        let above = root.ancestors().skip(1).take_while(|it| it.starts_with(top));
        let files = (above.map(|directory| (directory, directory.join(".gitignore"))))
            .chain(settings.files.into_iter().map(|file| (top, file)));
        let outer = files.map(|(directory, file)| Self {
            workspace: root.strip_prefix(directory).unwrap_or(Path::new("")).to_string_lossy().into(),
            rules: String::from_utf8_lossy(&read(&file)).into(),
            ignores_case: settings.ignores_case,
        });
        outer.filter(|it| !it.rules.is_empty() || it.ignores_case).collect()
    }

    /// Whether it ignores the tree itself.
    pub fn ignores_all(&self) -> bool {
        let from_its_own = Self { workspace: String::new(), ..self.clone() };
        Rules::none().with_outer(Path::new(""), &[from_its_own]).ignore_directory(self.workspace.as_ref())
    }
}

/// An ignore file's text, or none where it cannot be read.
pub(crate) fn read_file(file: &Path) -> Vec<u8> {
    super::read_bounded(file, MAX_FILE_BYTES).unwrap_or_default()
}

/// One file's patterns, and those that give way to them. Paths start at the top of the tree.
#[derive(Default)]
pub(crate) struct Rules {
    /// The directory that they are for.
    base: PathBuf,
    /// What goes before a path from there.
    prefix: PathBuf,
    text: Vec<u8>,
    patterns: OnceLock<Vec<Pattern>>,
    case: Case,
    lower: Option<Arc<Rules>>,
}

impl Rules {
    pub fn none() -> Arc<Self> {
        Arc::default()
    }

    /// With the files that apply to the tree at `directory` above them.
    pub fn with_outer(self: Arc<Self>, directory: &Path, outer: &[Outer]) -> Arc<Self> {
        outer.iter().rev().fold(self, |lower, outer| {
            Arc::new(Self {
                base: directory.into(),
                prefix: outer.workspace.clone().into(),
                text: outer.rules.clone().into(),
                patterns: OnceLock::new(),
                case: if outer.ignores_case { Case::Fold } else { Case::Sensitive },
                lower: Some(lower),
            })
        })
    }

    /// With a directory's `.gitignore` above them.
    pub fn with(self: Arc<Self>, directory: &Path, text: Vec<u8>) -> Arc<Self> {
        if text.is_empty() {
            return self;
        }
        Arc::new(Self { base: directory.into(), text, case: self.case, lower: Some(self), ..Self::default() })
    }

    /// Whether a directory is ignored, or lies in one that is.
    pub fn ignore_directory(&self, directory: &Path) -> bool {
        directory.ancestors().any(|it| self.name(it, true))
    }

    /// Whether the strongest pattern for this very path ignores it. Its directories are not asked about.
    fn name(&self, path: &Path, is_directory: bool) -> bool {
        let all = std::iter::successors(Some(self), |rules| rules.lower.as_deref());
        all.filter(|it| !it.text.is_empty()).find_map(|it| it.verdict(path, is_directory)).unwrap_or(false)
    }

    fn verdict(&self, path: &Path, is_directory: bool) -> Option<bool> {
        let below = self.prefix.join(path.strip_prefix(&self.base).ok().filter(|it| it.parent().is_some())?);
        let below = below.as_os_str().as_bytes();
        let (name_at, mode) =
            (memchr::memrchr(b'/', below).map(|at| at + 1), wildmatch::Mode::NO_MATCH_SLASH_LITERAL);
        let matches = |pattern: &&Pattern| {
            pattern.matches_repo_relative_path(below.into(), name_at, Some(is_directory), self.case, mode)
        };
        let patterns =
            self.patterns.get_or_init(|| gix_ignore::parse(&self.text, false).map(|it| it.0).collect());
        patterns.iter().rfind(matches).map(|pattern| !pattern.is_negative())
    }
}

/// The indexes of the work trees in and around a tree, by their tops. Each is read when it is first needed.
#[derive(Default)]
pub(crate) struct Indexes(HashMap<PathBuf, Option<Tracked>>);

impl Indexes {
    /// Whether the work tree at `top` tracks an absolute path, or something below it. `None` if its index
    /// cannot be read.
    pub fn track(&mut self, top: &Path, path: &Path, is_directory: bool) -> Option<bool> {
        let tracked = self.0.entry(top.to_owned()).or_insert_with(|| WorkTree::at(top).tracked()).as_ref()?;
        Some(path.strip_prefix(top).is_ok_and(|it| tracked.contains(it, is_directory)))
    }
}

/// What holds for the entries of one directory.
#[derive(Clone)]
struct Scope {
    rules: Arc<Rules>,
    /// Of the nearest work tree.
    top: Arc<Path>,
    /// The directory itself is, so no pattern can bring back anything in it.
    is_ignored: bool,
}

/// The rules of a tree's directories. Each file is read when it is first needed, and not again.
#[derive(Default)]
struct Scopes(HashMap<PathBuf, Scope>);

impl Scopes {
    /// Whether the rules ignore a path below `root`, and if so the top of its work tree.
    fn ignore(
        &mut self,
        root: &Path,
        path: &Path,
        is_directory: bool,
        troubles: &mut Vec<String>,
    ) -> Option<Arc<Path>> {
        let directory = path.parent()?;
        let missing: Vec<_> = directory.ancestors().take_while(|it| !self.0.contains_key(*it)).collect();
        for directory in missing.into_iter().rev() {
            let scope =
                Scope::read(root, directory, directory.parent().and_then(|it| self.0.get(it)), troubles);
            self.0.insert(directory.into(), scope);
        }
        let scope = self.0.get(directory)?;
        (scope.is_ignored || scope.rules.name(path, is_directory)).then(|| scope.top.clone())
    }
}

impl Scope {
    fn read(root: &Path, directory: &Path, parent: Option<&Self>, troubles: &mut Vec<String>) -> Self {
        // What such a file would keep back is not known, so it keeps back everything.
        let mut read = |file: &Path| match super::read_bounded(file, MAX_FILE_BYTES) {
            None if file.is_file() => {
                let file = file.display();
                troubles.push(format!(
                    "{file} cannot be read or is over 1 MiB, so all untracked files that it covers count as ignored"
                ));
                b"*".into()
            }
            text => text.unwrap_or_default(),
        };
        let absolute: PathBuf = root.iter().chain(directory).collect();
        let mut scope = match parent {
            Some(parent) => {
                Self { is_ignored: parent.is_ignored || parent.rules.name(directory, true), ..parent.clone() }
            }
            None => Self { rules: Rules::none(), top: WorkTree::top_of(root).into(), is_ignored: false },
        };
        let is_nested = parent.is_some() && absolute.join(".git").exists();
        if is_nested {
            scope.top = absolute.as_path().into();
        }
        // Where a nested repository's own rules say nothing, those around it still keep a secret back.
        if is_nested || parent.is_none() {
            scope.rules = scope.rules.with_outer(directory, &Outer::all(&absolute, &scope.top, &mut read));
        }
        Self { rules: scope.rules.with(directory, read(&absolute.join(".gitignore"))), ..scope }
    }
}

/// What git ignores in a tree that a sandbox has a copy of, now or by the rules that were first read. So a
/// sandbox that edits `.gitignore` does not get `.env` by that.
pub(crate) struct Ignored {
    root: PathBuf,
    first: Scopes,
    present: Scopes,
    indexes: Indexes,
    /// What could not be read, and what follows from that. The same may come several times.
    pub troubles: Vec<String>,
}

impl Ignored {
    pub fn new(root: &Path) -> Self {
        let (first, present, indexes, troubles) = Default::default();
        Self { root: root.into(), first, present, indexes, troubles }
    }

    /// Has the rules and the indexes read anew.
    pub fn refresh(&mut self) {
        self.present.0.clear();
        // An index that lies in the tree under another name than `.git` comes back from the sandbox.
        let is_copied = |directory: &Path| {
            directory.strip_prefix(&self.root).is_ok_and(|it| !it.iter().any(|name| name == ".git"))
        };
        self.indexes.0.retain(|top, _| WorkTree::at(top).directory().is_some_and(is_copied));
    }

    /// The path is relative to the root. A directory that holds a tracked file is not ignored.
    pub fn contains(&mut self, path: &Path, is_directory: bool) -> bool {
        let Self { root, first, present, indexes, troubles } = self;
        let ignored =
            [first, present].into_iter().find_map(|it| it.ignore(root, path, is_directory, troubles));
        ignored.is_some_and(|top| {
            let is_new = !indexes.0.contains_key(&*top);
            let is_tracked = indexes.track(&top, &root.join(path), is_directory);
            troubles.extend((is_new && is_tracked.is_none()).then(|| {
                format!(
                    "git's index of {} cannot be read, so the ignore rules apply to tracked files too",
                    top.display()
                )
            }));
            is_tracked != Some(true)
        })
    }

    /// The outermost of the path and its directories that is ignored.
    pub fn outermost<'a>(&mut self, path: &'a Path, is_directory: bool) -> Option<&'a Path> {
        let way: Vec<&Path> = path.ancestors().filter(|it| !it.as_os_str().is_empty()).collect();
        way.into_iter().rev().find(|it| self.contains(it, is_directory || *it != path))
    }
}
