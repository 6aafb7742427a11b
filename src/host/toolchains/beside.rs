//! What a compiled program needs of the prefix that it was installed in, if that has no known layout.
//!
//! Shown alone, it would fail, or quietly load the system's library of the same name. The rest of such a prefix may
//! be anything, so only shared libraries and the directories that bear the program's name come along.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::Finder;
use super::pattern::{expand_all, is_named};
use crate::host::directory_from;

const PARTS: &[&str] = &["lib/*", "lib/*-linux-gnu/*", "lib64/*", "libexec/*", "share/*"];
/// Each takes a mount. A directory with more holds little else, and is shown whole.
const MAX_LIBRARIES: usize = 128;

impl Finder<'_> {
    /// `program` is a real path.
    pub(super) fn add_what_is_beside(&mut self, program: &Path) {
        let directory = program.parent().filter(|it| it.ends_with("bin"));
        let (Some(root), Some(name)) = (directory.and_then(Path::parent), program.file_name()) else {
            return;
        };
        // Where programs keep their data, the directory of a program's name has its logins.
        let holds_data = !self.is_narrow(root)
            || directory_from("XDG_DATA_HOME", self.home, ".local/share").starts_with(root);
        let is_new = !self.prefixes.contains_key(root);
        let parts = self.prefixes.entry(root.to_owned()).or_insert_with(|| expand_all(root, PARTS));
        let is_its_own = |part: &Path| {
            (!holds_data || part.parent().is_some_and(|it| it.ends_with("libexec")))
                && part.file_name().is_some_and(|it| is_named_after(it.as_bytes(), name.as_bytes()))
        };
        let mut wanted = Vec::from_iter(parts.iter().filter(|it| is_new && is_library(it)).cloned());
        if wanted.len() > MAX_LIBRARIES && !holds_data {
            wanted = wanted.iter().filter_map(|it| Some(it.parent()?.to_owned())).collect();
            wanted.dedup();
        }
        wanted.truncate(MAX_LIBRARIES);
        wanted.extend(parts.iter().filter(|it| is_its_own(it)).cloned());
        for path in wanted {
            let Some(part) = self.untrusted.trusted(&path) else { continue };
            // A link could lead to a directory of another kind.
            let fits = if part.is_directory { part.links.is_empty() } else { is_library(&part.real) };
            if fits && !self.is_shown(&part.real) {
                self.show(part);
            } else if fits {
                self.exposure.links.extend(part.links);
            }
        }
    }
}

fn is_library(path: &Path) -> bool {
    let is_versioned = |name: &[u8]| name.starts_with(b"lib") && name.windows(4).any(|it| it == b".so.");
    is_named(path, "lib*.so") || path.file_name().is_some_and(|it| is_versioned(it.as_bytes()))
}

/// As `cmake-4.1` and `git-core` are, and `python3.12` is after `python3`.
fn is_named_after(part: &[u8], program: &[u8]) -> bool {
    let is_version = |rest: &[u8]| rest.iter().all(|byte| byte.is_ascii_digit() || b"-.".contains(byte));
    part.strip_prefix(program).is_some_and(|rest| rest == b"-core" || is_version(rest))
}
