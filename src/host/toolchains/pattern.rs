//! The paths in the tables of layouts and caches. A name may hold one `*`, which also matches a leading dot.
//!
//! Every launch tries every layout on all of `PATH`, so these work on bytes, and compile nothing.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::host::children;

pub(in crate::host) fn matches(pattern: impl AsRef<[u8]>, name: &[u8]) -> bool {
    let pattern = pattern.as_ref();
    match pattern.iter().position(|byte| *byte == b'*') {
        Some(at) => name.strip_prefix(&pattern[..at]).is_some_and(|rest| rest.ends_with(&pattern[at + 1..])),
        None => pattern == name,
    }
}

pub(super) fn is_named(path: &Path, pattern: &str) -> bool {
    path.file_name().is_some_and(|name| matches(pattern, name.as_bytes()))
}

/// What is left of a real path without the last names, if those match.
pub(super) fn strip_suffix<'a>(path: &'a Path, pattern: &str) -> Option<&'a Path> {
    let mut rest = path.as_os_str().as_bytes();
    for wanted in pattern.as_bytes().rsplit(|byte| *byte == b'/').filter(|it| !it.is_empty()) {
        let (parent, name) = rest.split_at(rest.iter().rposition(|byte| *byte == b'/')?);
        rest = matches(wanted, &name[1..]).then_some(parent)?;
    }
    Some(if rest.is_empty() { Path::new("/") } else { Path::new(OsStr::from_bytes(rest)) })
}

/// The paths below `root` that match. Those that end in a plain name may be missing.
pub(in crate::host) fn expand(root: &Path, pattern: &str) -> Vec<PathBuf> {
    expand_all(root, &[pattern])
}

/// Each directory is listed once, however many of the patterns lead through it.
pub(super) fn expand_all(root: &Path, patterns: &[&str]) -> Vec<PathBuf> {
    let mut listings = BTreeMap::<OsString, Vec<PathBuf>>::new();
    let mut step = |paths: Vec<PathBuf>, name: &str| {
        if !name.contains('*') {
            return paths.iter().map(|it| it.join(name)).collect();
        }
        let mut found = Vec::new();
        for directory in paths {
            let listing =
                listings.entry(directory.into()).or_insert_with_key(|it| children(it.as_ref()).collect());
            found.extend(listing.iter().filter(|it| is_named(it, name)).cloned());
        }
        found
    };
    let mut paths = Vec::with_capacity(patterns.len());
    for pattern in patterns {
        match pattern.is_empty() || pattern.contains('*') {
            true => paths.extend(pattern.split_terminator('/').fold(vec![root.to_owned()], &mut step)),
            false => paths.push(root.join(pattern)),
        }
    }
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suffix_matches_by_whole_names() {
        let strip = |path: &'static str, pattern| strip_suffix(Path::new(path), pattern)?.to_str();
        assert_eq!(strip("/a/b/bin", "bin"), Some("/a/b"));
        assert_eq!(strip("/a/opt/x-1/bin", "opt/x-*/bin"), Some("/a"));
        assert_eq!(strip("/a/b", ""), Some("/a/b"));
        assert_eq!(strip("/bin", "bin"), Some("/"));
        for other in ["/a/sbin", "/a/bin/x", "/"] {
            assert_eq!(strip(other, "bin"), None);
        }
        assert_eq!(strip("/bin", "*/bin"), None);
    }
}
