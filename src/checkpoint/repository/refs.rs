//! Reads a repository's refs, whether they are loose, packed or in a reftable.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::reftable;
use crate::checkpoint::files::Files;

const MAX_REF_BYTES: u64 = 8192;
const MAX_PACKED_BYTES: u64 = 256 << 20;

/// By name: an object's hash in hex, or `ref: ` and another name.
pub(super) type Refs = BTreeMap<PathBuf, String>;

pub(super) fn has_table(files: &Files<'_>) -> bool {
    files.entry("reftable/tables.list".as_ref()).is_some()
}

/// Those of the common directory. `None` if the file that holds many of them is damaged.
pub(super) fn all(files: &Files<'_>) -> Option<Refs> {
    if has_table(files) {
        return reftable::read(files, Path::new(""));
    }
    let (mut refs, path) = (Refs::new(), Path::new("packed-refs"));
    let packed = if files.entry(path).is_some() { files.read(path, MAX_PACKED_BYTES)? } else { Vec::new() };
    for line in packed.split(|byte| *byte == b'\n').filter(|it| !matches!(it, [] | [b'#' | b'^', ..])) {
        let (hash, name) = line.split_at(memchr::memchr(b' ', line)?);
        refs.insert(plain_name(&name[1..])?, value(hash)?);
    }
    overlay_loose(files, &mut refs);
    Some(refs)
}

pub(super) fn loose(files: &Files<'_>) -> Refs {
    let mut refs = Refs::new();
    overlay_loose(files, &mut refs);
    refs
}

/// A damaged file hides the packed ref of its name from git, too.
fn overlay_loose(files: &Files<'_>, refs: &mut Refs) {
    let mut pending = vec![PathBuf::from("refs")];
    while let Some(directory) = pending.pop() {
        for entry in files.list(&directory).iter().filter(|it| !it.name.as_bytes().ends_with(b".lock")) {
            let path = directory.join(&entry.name);
            if entry.node.is_directory() {
                pending.push(path);
            } else if let Some(value) =
                files.contents(&path, &entry.node, MAX_REF_BYTES).and_then(|it| value(&it))
            {
                refs.insert(path, value);
            } else {
                refs.remove(&path);
            }
        }
    }
}

/// A restore writes to the path of this name, so it must lead nowhere but into `refs`.
fn plain_name(name: &[u8]) -> Option<PathBuf> {
    let is_plain = |part: &[u8]| !matches!(part, [] | [b'.', ..]) && !part.contains(&0);
    (name.starts_with(b"refs/") && name.split(|byte| *byte == b'/').all(is_plain))
        .then(|| OsStr::from_bytes(name).into())
}

fn value(text: &[u8]) -> Option<String> {
    let text = text.trim_ascii();
    let is_hash = [40, 64].contains(&text.len()) && text.iter().all(u8::is_ascii_hexdigit);
    (is_hash || text.starts_with(b"ref: refs/")).then(|| String::from_utf8_lossy(text).into())
}

/// The branch of the work tree with this entry, which a rebase names only in its own files.
pub(super) fn checked_out(files: &Files<'_>, entry: &Path) -> Vec<String> {
    let text = |path: &str| {
        Some(String::from_utf8_lossy(files.read(&entry.join(path), MAX_REF_BYTES)?.trim_ascii()).into_owned())
    };
    let head =
        reftable::read(files, entry).and_then(|mut it| it.remove(Path::new("HEAD"))).or_else(|| text("HEAD"));
    let head = head.and_then(|it| Some(it.strip_prefix("ref: ")?.to_owned()));
    let names = [head, text("rebase-merge/head-name"), text("rebase-apply/head-name")];
    names.into_iter().flatten().filter(|it| it.starts_with("refs/heads/")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packed_name_leads_nowhere_but_into_refs() {
        assert_eq!(plain_name(b"refs/heads/a.b/c"), Some("refs/heads/a.b/c".into()));
        for name in ["hooks/pre-commit", "refs/../config", "/refs/a", "refs//a", "refs/a/", "refs/a\0"] {
            assert_eq!(plain_name(name.as_bytes()), None, "{name}");
        }
    }
}
