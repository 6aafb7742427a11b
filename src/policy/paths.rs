//! Turns the paths that an operator names into real ones, remembering every link on the way.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};
use std::{env, fs, io};

/// The host's programs, libraries and settings, which a native sandbox always sees, read-only.
pub(crate) const SYSTEM_PATHS: &[&str] = &[
    "/usr",
    "/etc",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/run/current-system",
    "/gnu/store",
    "/sys/devices/system/cpu",
];

pub(crate) fn is_system_path(real: &Path) -> bool {
    SYSTEM_PATHS.iter().any(|system| real.starts_with(system))
}

/// A path without links, and the links that led there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Resolved {
    pub real: PathBuf,
    pub links: Vec<Link>,
    pub is_directory: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Link {
    /// Where the link itself is. This path has no other link in it.
    pub path: PathBuf,
    pub target: PathBuf,
}

/// The user's home, as the environment names it.
pub(crate) fn home() -> Option<PathBuf> {
    env::home_dir().filter(|home| home.is_absolute())
}

/// A directory from an environment variable, or its default below the home.
pub(crate) fn directory_from(variable: &str, home: &Path, default: &str) -> PathBuf {
    let named = env::var_os(variable).map(PathBuf::from);
    named.filter(|path| path.is_absolute()).unwrap_or_else(|| home.join(default))
}

/// Expands a leading `~`: MCP clients start us without a shell that would.
pub(crate) fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), home()) {
        (Ok(rest), Some(home)) => home.join(rest).components().collect(),
        _ => path.to_owned(),
    }
}

/// Removes `.` and `..` by their spelling alone. That is good for messages, and never for decisions.
pub(crate) fn normalize(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => _ = plain.pop(),
            Component::CurDir => {}
            _ => plain.push(part),
        }
    }
    plain
}

/// As `canonicalize`, which does not tell whose links it followed.
pub(crate) fn resolve(path: &Path) -> io::Result<Resolved> {
    let (resolved, outcome) = resolve_partly(path);
    outcome.map(|()| resolved)
}

/// Resolves a path whose last parts need not exist yet. A link that dangles is an error.
pub(crate) fn resolve_new(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let existing = path.ancestors().find(|it| it.symlink_metadata().is_ok()).unwrap_or(&path);
    let new = path.strip_prefix(existing).ok().filter(|new| !new.iter().any(|name| name == ".."));
    Ok(resolve(existing)?.real.iter().chain(new.ok_or(io::ErrorKind::NotFound)?).collect())
}

/// Resolves as much of `path` as exists.
pub(crate) fn resolve_partly(path: &Path) -> (Resolved, io::Result<()>) {
    let mut resolved = Resolved { real: "/".into(), links: Vec::new(), is_directory: true };
    let outcome = std::path::absolute(path).and_then(|path| walk(&path, &mut resolved));
    (resolved, outcome)
}

fn walk(path: &Path, resolved: &mut Resolved) -> io::Result<()> {
    const MAX_LINKS: usize = 40;
    let names = |path: &Path| -> Vec<OsString> {
        let named =
            path.components().filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
        named.map(|part| part.as_os_str().to_owned()).collect()
    };
    let mut pending = VecDeque::from(names(path));
    while let Some(name) = pending.pop_front() {
        if name == ".." {
            resolved.real.pop();
            resolved.is_directory = true;
            continue;
        }
        let next = resolved.real.join(name);
        let metadata = fs::symlink_metadata(&next)?;
        if !metadata.is_symlink() {
            (resolved.real, resolved.is_directory) = (next, metadata.is_dir());
            continue;
        }
        if resolved.links.len() == MAX_LINKS {
            return Err(rustix::io::Errno::LOOP.into());
        }
        let target = fs::read_link(&next)?;
        if target.is_absolute() {
            resolved.real = "/".into();
        }
        names(&target).into_iter().rev().for_each(|name| pending.push_front(name));
        resolved.links.push(Link { path: next, target });
    }
    Ok(())
}

/// The directories that a sandbox can write, now or in another run. Nothing in them may decide what
/// a sandbox gets to see.
#[derive(Clone, Debug, Default)]
pub(crate) struct Untrusted(pub Vec<PathBuf>);

impl Untrusted {
    pub fn contains(&self, real: &Path) -> bool {
        self.0.iter().any(|root| real.starts_with(root))
    }

    /// The first link on the way that a sandbox could have made.
    pub fn planted_link<'a>(&self, resolved: &'a Resolved) -> Option<&'a Link> {
        resolved.links.iter().find(|link| self.contains(&link.path))
    }

    /// Resolves a path, unless it is missing or a sandbox could have chosen where it leads.
    pub fn trusted(&self, path: &Path) -> Option<Resolved> {
        // Most candidates are missing, which one call finds out.
        let resolved = (path.is_absolute() && path.exists()).then(|| resolve(path).ok())??;
        (!self.contains(&resolved.real) && self.planted_link(&resolved).is_none()).then_some(resolved)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn resolution_agrees_with_the_kernel_and_lists_the_links() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        fs::create_dir_all(root.join("a/b")).unwrap();
        symlink("a/b", root.join("relative")).unwrap();
        symlink(root.join("relative/.."), root.join("absolute")).unwrap();
        symlink("loop", root.join("loop")).unwrap();

        let resolved = resolve(&root.join("absolute/./b")).unwrap();
        assert_eq!(resolved.real, root.join("absolute/./b").canonicalize().unwrap());
        assert_eq!(resolved.links.len(), 2);
        assert!(resolve(&root.join("loop")).is_err());
        assert_eq!(resolve_partly(&root.join("relative/missing/x")).0.real, root.join("a/b"));
    }

    #[test]
    fn a_shared_prefix_is_not_containment() {
        let untrusted = Untrusted(vec!["/a/work".into()]);
        assert!(untrusted.contains(Path::new("/a/work/x")));
        assert!(!untrusted.contains(Path::new("/a/workshop")));
    }
}
