//! Turns the paths that an operator names into real ones, remembering every link on the way.

mod system;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;
use std::{env, fs, io};

pub(crate) use system::{SYSTEM_PATHS, TEMPORARY_PATHS, is_system_path, relocated_system_paths};

/// Tells what is at a path from its replacement. File systems reuse an inode's number at once, so the time of birth
/// counts too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Identity(Option<(u64, u64, Option<SystemTime>)>);

impl Identity {
    pub fn of(path: &Path) -> Self {
        Self(path.symlink_metadata().ok().map(|it| (it.dev(), it.ino(), it.created().ok())))
    }
}

/// A path without links, and the links that led there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Resolved {
    pub real: PathBuf,
    pub links: Vec<Link>,
    pub is_directory: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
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

/// The same as `path.starts_with(base)`, for a launch's loops. It parses neither where they differ within a name.
pub(crate) fn is_within(path: &Path, base: &Path) -> bool {
    let (ours, theirs) = (path.as_os_str().as_bytes(), base.as_os_str().as_bytes());
    let shared = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
    // A further slash or a `.` could be another spelling of the same path.
    let is_in_name = |bytes: &[u8]| !matches!(bytes[shared..], [] | [b'/', ..] | [b'.'] | [b'.', b'/', ..]);
    !(is_in_name(ours) && is_in_name(theirs)) && path.starts_with(base)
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
    let real = PathBuf::with_capacity(path.as_os_str().len() + 1);
    let mut resolved = Resolved { real, links: Vec::new(), is_directory: true };
    let known = split_remembered(path);
    resolved.real.push(known.map_or("/".as_ref(), |(start, _)| start));
    let outcome = match known {
        Some((_, rest)) => walk(rest, &mut resolved),
        None => std::path::absolute(path).and_then(|path| walk(&path, &mut resolved)),
    };
    (resolved, outcome)
}

/// As `canonicalize`, with the help of [`remembering`].
pub(crate) fn real(path: &Path) -> io::Result<PathBuf> {
    resolve(path).map(|resolved| resolved.real)
}

thread_local! {
    static DIRECTORIES: RefCell<Option<BTreeSet<OsString>>> = const { RefCell::new(None) };
}

/// Looks at each directory only once during `work`, in which most paths share their first parts. That
/// is sound for a result that may be out of date by the time it is used anyway, as a layout is: whoever
/// uses one must follow no link.
pub(crate) fn remembering<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(Option<BTreeSet<OsString>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            DIRECTORIES.set(self.0.take());
        }
    }
    let _outer = Restore(DIRECTORIES.replace(Some(BTreeSet::new())));
    work()
}

/// The longest start of a path that is spelled as a remembered directory is, and the relative rest.
fn split_remembered(path: &Path) -> Option<(&OsStr, &Path)> {
    let bytes = path.as_os_str().as_bytes();
    let mut ends = [bytes.len()].into_iter().chain(memchr::memrchr_iter(b'/', bytes));
    let end = DIRECTORIES.with_borrow(|known| {
        let known = known.as_ref()?;
        ends.find(|end| known.contains(OsStr::from_bytes(&bytes[..*end])))
    })?;
    let slashes = bytes[end..].iter().take_while(|byte| **byte == b'/').count();
    Some((OsStr::from_bytes(&bytes[..end]), OsStr::from_bytes(&bytes[end + slashes..]).as_ref()))
}

fn walk(path: &Path, resolved: &mut Resolved) -> io::Result<()> {
    for part in path.components() {
        match part {
            Component::Normal(name) => enter(name, resolved)?,
            Component::RootDir => resolved.real.push("/"),
            Component::ParentDir => (_, resolved.is_directory) = (resolved.real.pop(), true),
            _ => {}
        }
    }
    Ok(())
}

fn enter(name: &OsStr, resolved: &mut Resolved) -> io::Result<()> {
    const MAX_LINKS: usize = 40;
    resolved.real.push(name);
    let next = resolved.real.as_os_str();
    if DIRECTORIES.with_borrow(|known| known.as_ref().is_some_and(|known| known.contains(next))) {
        resolved.is_directory = true;
        return Ok(());
    }
    let metadata = fs::symlink_metadata(next).inspect_err(|_| _ = resolved.real.pop())?;
    if !metadata.is_symlink() {
        resolved.is_directory = metadata.is_dir();
        DIRECTORIES.with_borrow_mut(|known| {
            known
                .as_mut()
                .filter(|_| metadata.is_dir())
                .map(|known| known.insert(resolved.real.clone().into()))
        });
        return Ok(());
    }
    let path = resolved.real.clone();
    resolved.real.pop();
    if resolved.links.len() == MAX_LINKS {
        return Err(rustix::io::Errno::LOOP.into());
    }
    let target = fs::read_link(&path)?;
    resolved.links.push(Link { path, target: target.clone() });
    walk(&target, resolved)
}

/// The directories that a sandbox can write, now or in another run. Nothing in them may decide what
/// a sandbox gets to see.
#[derive(Clone, Debug, Default)]
pub(crate) struct Untrusted(pub Vec<PathBuf>);

impl Untrusted {
    pub fn contains(&self, real: &Path) -> bool {
        self.0.iter().any(|root| is_within(real, root))
    }

    /// Whether a sandbox can write a directory, or anything in it.
    pub fn overlaps(&self, real: &Path) -> bool {
        self.contains(real) || self.0.iter().any(|root| root.starts_with(real))
    }

    /// The first link on the way that a sandbox could have made.
    pub fn planted_link<'a>(&self, resolved: &'a Resolved) -> Option<&'a Link> {
        resolved.links.iter().find(|link| self.contains(&link.path))
    }

    /// For the programs that we run on the host: our `PATH`, without what a sandbox can write.
    pub fn trusted_search_path(&self) -> OsString {
        let entries = env::var_os("PATH").unwrap_or_default();
        let trusted = env::split_paths(&entries).filter(|entry| self.trusted(entry).is_some());
        env::join_paths(trusted).ok().filter(|path| !path.is_empty()).unwrap_or("/usr/bin:/bin".into())
    }

    /// Resolves a path, unless it is missing or a sandbox could have chosen where it leads.
    pub fn trusted(&self, path: &Path) -> Option<Resolved> {
        // The kernel refuses to follow some links, such as a stranger's in /tmp.
        let is_followed = |it: &Resolved| it.links.is_empty() || path.exists();
        let resolved = path.is_absolute().then(|| resolve(path).ok().filter(is_followed))??;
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
    fn directories_are_remembered_only_for_the_time_of_the_work() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        fs::create_dir(root.join("a")).unwrap();
        assert_eq!(remembering(|| real(&root.join("a"))).unwrap(), root.join("a"));
        fs::rename(root.join("a"), root.join("b")).unwrap();
        symlink("b", root.join("a")).unwrap();
        assert_eq!(real(&root.join("a")).unwrap(), root.join("b"));
    }

    #[test]
    fn remembering_changes_no_result() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        fs::create_dir_all(root.join("a/b")).unwrap();
        fs::write(root.join("a/file"), "").unwrap();
        symlink("a/b", root.join("link")).unwrap();
        let spellings =
            ["a/b", "a/b/", "a//b", "a/./b/..", "a/b//../file", "link/../b", "a/missing/x", "a/bb"];
        let all = || {
            let resolve = |it| resolve_partly(format!("{}/{it}", root.display()).as_ref());
            spellings.map(resolve).map(|(it, outcome)| (it.real.as_os_str().to_owned(), it, outcome.is_ok()))
        };
        assert_eq!(remembering(|| [all(), all()]), [all(), all()]);
    }

    proptest::proptest! {
        #[test]
        fn is_within_agrees_with_starts_with(start in "[ab./]{0,4}", a in "[ab./]{0,4}", b in "[ab./]{0,4}") {
            let (path, base) = (PathBuf::from(format!("{start}{a}")), PathBuf::from(format!("{start}{b}")));
            assert_eq!(is_within(&path, &base), path.starts_with(&base));
        }
    }

    #[test]
    fn a_shared_prefix_is_not_containment() {
        let untrusted = Untrusted(vec!["/a/work".into()]);
        assert!(untrusted.contains(Path::new("/a/work/x")));
        assert!(!untrusted.contains(Path::new("/a/workshop")));
    }
}
