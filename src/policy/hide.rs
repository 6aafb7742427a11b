//! The globs of `--hide`, and the names that they match.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

use super::paths;
use crate::error::{Error, Result};

/// Before a glob: it hides a file only if git ignores that.
const IF_IGNORED: &str = "ignored:";
const WILDCARDS: &[char] = &['*', '?', '[', '{', '\\'];
/// What editors put before and after a file's name, for a swap file, a backup or its next contents.
const EDITORS_COPIES: &[(&str, &str)] = &[
    ("", "~"),
    ("", ".swp"),
    ("", ".swo"),
    (".", ".swp"),
    (".", ".swo"),
    (".", ".kate-swp"),
    ("#", "#"),
    ("", ".save"),
    ("", ".tmp"),
    ("", ".vsctmp"),
    ("", "___jb_tmp___"),
    ("", "___jb_old___"),
];

#[derive(Clone, Debug, Default)]
pub(crate) struct Hide {
    pub globs: Vec<Glob>,
    /// The workspace and the roots. To name a path as one is to open it.
    roots: Vec<PathBuf>,
}

#[derive(Clone, Debug)]
pub(crate) struct Glob {
    /// As the operator wrote it.
    pub text: String,
    pub only_if_ignored: bool,
    only_directories: bool,
    pattern: Pattern,
}

#[derive(Clone, Debug)]
enum Pattern {
    /// A name at any depth.
    Name(GlobMatcher),
    /// A path from one of the `bases`, of `depth` names unless it has `**`.
    Path { bases: Vec<PathBuf>, rest: GlobMatcher, depth: Option<usize> },
}

impl Hide {
    /// The `roots` have no links in them.
    pub fn new(globs: &[String], roots: Vec<PathBuf>) -> Result<Self> {
        let glob = |text: &String| {
            Glob::new(text, &roots).map_err(|reason| Error::invalid(format!("--hide {text:.200}: {reason}")))
        };
        Ok(Self { globs: globs.iter().map(glob).collect::<Result<_>>()?, roots })
    }

    pub fn is_empty(&self) -> bool {
        self.globs.is_empty()
    }

    pub fn texts(&self) -> Vec<String> {
        self.globs.iter().map(|it| it.text.clone()).collect()
    }

    /// The innermost root that a path lies in, or is.
    pub fn root_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        path.ancestors().find(|it| self.roots.iter().any(|root| root == it))
    }

    /// Whether it is a root, or lies on the way to one, and so must stay visible.
    pub fn holds_root(&self, path: &Path) -> bool {
        self.roots.iter().any(|root| root.starts_with(path))
    }
}

impl Glob {
    fn new(text: &str, roots: &[PathBuf]) -> Result<Self, String> {
        let glob = text.strip_prefix(IF_IGNORED).unwrap_or(text);
        let names: Vec<&str> = glob.split('/').filter(|it| !["", "."].contains(it)).collect();
        if glob.starts_with('!') {
            return Err(
                "a glob cannot be negated; --readable-root opens a path that another glob hides".into()
            );
        }
        let Some((last, directories)) = names.split_last().filter(|_| !names.contains(&"..")) else {
            return Err("name something inside the workspace or a root, without `..`".into());
        };
        let compile = |glob: &str| match GlobBuilder::new(glob).literal_separator(true).build() {
            Ok(glob) => Ok(glob.compile_matcher()),
            Err(error) => Err(format!("{}; a backslash makes the next character plain", error.kind())),
        };
        let pattern = if glob.trim_end_matches('/').contains('/') {
            let plain = directories.iter().take_while(|it| !it.contains(WILDCARDS)).count();
            let (start, rest) = (PathBuf::from_iter(&names[..plain]), names[plain..].join("/"));
            // As in .gitignore, a leading slash is the top of a root. It may be the host's own too.
            let absolute = match glob.split_once('/') {
                Some(("", _)) => Some(Path::new("/").join(&start)),
                Some(("~", _)) => Some(paths::expand_home(&start)),
                _ => None,
            };
            let named = Vec::from_iter(roots.iter().map(|root| root.join(&start)).chain(absolute));
            let real = Vec::from_iter(named.iter().filter_map(|it| paths::resolve_new(it).ok()));
            let depth = (!rest.contains("**")).then_some(names.len() - plain);
            Pattern::Path { bases: [named, real].concat(), rest: compile(&rest)?, depth }
        } else {
            Pattern::Name(compile(last)?)
        };
        let (only_if_ignored, only_directories) = (glob != text, glob.ends_with('/'));
        if only_if_ignored && only_directories {
            return Err(format!("`{IF_IGNORED}` is for files; drop it, or the slash at the end"));
        }
        Ok(Self { text: text.into(), only_if_ignored, only_directories, pattern })
    }

    /// By its spelling alone. The path is absolute.
    pub fn matches(&self, path: &Path, is_directory: bool) -> bool {
        // `.env` is also a usual name for a virtual environment.
        let is_of_its_kind = if is_directory { !self.only_if_ignored } else { !self.only_directories };
        is_of_its_kind
            && match &self.pattern {
                Pattern::Name(name) => path.file_name().is_some_and(|it| name.is_match(it)),
                Pattern::Path { bases, rest, .. } => (bases.iter())
                    .filter_map(|base| path.strip_prefix(base).ok())
                    .any(|below| below.parent().is_some() && rest.is_match(below)),
            }
    }

    pub fn may_match_below(&self, directory: &Path) -> bool {
        let Pattern::Path { bases, depth, .. } = &self.pattern else { return true };
        bases.iter().any(|base| match directory.strip_prefix(base) {
            Ok(below) => depth.is_none_or(|depth| below.iter().count() < depth),
            Err(_) => base.starts_with(directory),
        })
    }
}

/// The paths that editors would give to a file's copies.
pub(crate) fn copies(path: &Path) -> impl Iterator<Item = PathBuf> {
    let name = path.file_name().unwrap_or_default().as_bytes();
    let named = move |(before, after): &(&str, &str)| [before.as_bytes(), name, after.as_bytes()].concat();
    EDITORS_COPIES.iter().map(named).map(|copy| path.with_file_name(OsStr::from_bytes(&copy)))
}

/// The files of which this may be an editor's copy.
pub(crate) fn originals(path: &Path) -> impl Iterator<Item = PathBuf> {
    let name = path.file_name().unwrap_or_default().as_bytes();
    EDITORS_COPIES.iter().filter_map(move |(before, after)| {
        let original = name.strip_suffix(after.as_bytes())?.strip_prefix(before.as_bytes())?;
        (!matches!(original, b"" | b"." | b"..")).then(|| path.with_file_name(OsStr::from_bytes(original)))
    })
}
