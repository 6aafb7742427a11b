//! What git ignores in a directory tree, found out without running git.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Each `.gitignore` is read when it is first needed, and not again.
pub(crate) struct Ignored {
    root: PathBuf,
    /// By directory, relative to the root.
    own: HashMap<PathBuf, Gitignore>,
    /// Those of the directories above, the repository's and the user's, in order of precedence.
    outer: Vec<Gitignore>,
}

fn read(directory: &Path, file: &Path) -> Gitignore {
    let (mut rules, text) =
        (GitignoreBuilder::new(directory), super::read_bounded(file, MAX_FILE_BYTES).unwrap_or_default());
    // Git passes over a line that it cannot use, too.
    String::from_utf8_lossy(&text)
        .trim_start_matches('\u{feff}')
        .lines()
        .for_each(|line| _ = rules.add_line(None, line));
    rules.build().unwrap_or_else(|_| Gitignore::empty())
}

impl Ignored {
    pub fn new(root: &Path) -> Self {
        let top = root.ancestors().find(|it| it.join(".git").exists()).unwrap_or(root);
        let above = root.ancestors().skip(1).take_while(|it| it.starts_with(top));
        let mut outer: Vec<_> =
            above.map(|directory| read(directory, &directory.join(".gitignore"))).collect();
        outer.push(read(top, &top.join(".git/info/exclude")));
        outer.extend(ignore::gitignore::gitconfig_excludes_path().map(|file| read(top, &file)));
        Self { root: root.to_owned(), own: HashMap::new(), outer }
    }

    /// Whether a rule names this very path, which is relative to the root. Its directories are not asked about.
    pub fn names(&mut self, path: &Path, is_directory: bool) -> bool {
        let full = self.root.join(path);
        for directory in path.ancestors().skip(1) {
            if !self.own.contains_key(directory) {
                let absolute = self.root.join(directory);
                self.own.insert(directory.to_owned(), read(&absolute, &absolute.join(".gitignore")));
            }
        }
        let rules =
            path.ancestors().skip(1).filter_map(|directory| self.own.get(directory)).chain(&self.outer);
        rules
            .map(|rules| rules.matched(&full, is_directory))
            .find(|verdict| !verdict.is_none())
            .is_some_and(|it| it.is_ignore())
    }

    /// The outermost of the path and its directories that is ignored.
    pub fn outermost<'a>(&mut self, path: &'a Path, is_directory: bool) -> Option<&'a Path> {
        let way: Vec<&Path> = path.ancestors().filter(|it| !it.as_os_str().is_empty()).collect();
        way.into_iter().rev().find(|it| self.names(it, is_directory || *it != path))
    }
}
