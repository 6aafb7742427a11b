//! Names the flag for a path or a host that a server lacks. The kernel tells the server only that a
//! file is missing, so its output is searched for paths that the host has.

use std::path::{Path, PathBuf};

use crate::error::is_unprintable;
use crate::plan::{SHARED, Workspace};
use crate::policy::paths;
use crate::session::Session;
use crate::session::hints::TAIL_BYTES;

const MAX_PATHS: usize = 3;
const READ_ONLY: &str = "Read-only file system";
const ERROR_PATTERNS: &[&str] = &[
    "enoent",
    "eacces",
    "erofs",
    "no such",
    "not found",
    "not exist",
    "cannot find",
    "cannot access",
    "denied",
    "read-only",
    "unreachable",
];

/// For a line of stderr, or an error that the server has answered with.
pub(super) fn for_error(session: &Session, text: &str) -> Vec<String> {
    let text = &text[..text.floor_char_boundary(TAIL_BYTES)];
    let folded = text.to_ascii_lowercase();
    if ERROR_PATTERNS.iter().any(|it| folded.contains(it)) { for_output(session, text) } else { Vec::new() }
}

pub(super) fn for_output(session: &Session, text: &str) -> Vec<String> {
    let is_quote = |it: char| "'\"`\\".contains(it) || is_unprintable(it);
    // A path with spaces in it can be told only by its quotes.
    let words = text.split(|it: char| is_quote(it) || it.is_whitespace() || "()[]<>,;=".contains(it));
    let named = text.split(is_quote).chain(words.map(|word| word.trim_end_matches([':', '.'])));
    let mut hints = Vec::new();
    for path in named.filter_map(|word| unseen(session, Path::new(word))).map(|path| advice(&path)) {
        if hints.len() < MAX_PATHS && !hints.contains(&path) {
            hints.push(path);
        }
    }
    // Node spells it in lower case.
    let text = text.replace("read-only file system", READ_ONLY);
    let is_refused_in_place = session.plan().workspace == Workspace::InPlace
        && text.to_lowercase().contains("permission denied")
        && text.contains(&*session.plan().shared().to_string_lossy());
    if is_refused_in_place || (text.contains(READ_ONLY) && text.contains(SHARED)) {
        let home = session.plan().home.display();
        hints
            .push(format!("the server's own files are read-only; have it keep its data in its home, {home}"));
    } else {
        hints.extend(crate::session::hints::for_output(session.sandbox(), text.as_bytes()));
    }
    hints
}

/// The real path, if the host has this file, the sandbox does not, and a flag could change that.
pub(super) fn unseen(session: &Session, path: &Path) -> Option<PathBuf> {
    let real = path.is_absolute().then(|| paths::resolve(path).ok())??.real;
    let is_own = session.plan().home.starts_with(&real) || real == Path::new("/tmp");
    (!is_own && can_be_granted(&real) && !session.plan().view.shows(&real)).then_some(real)
}

/// Whether a flag could grant this path, or a part of it.
pub(super) fn can_be_granted(real: &Path) -> bool {
    !["/proc", "/dev", "/sys"].iter().any(|tree| real.starts_with(tree))
}

pub(crate) fn advice(path: &Path) -> String {
    let holds_home = paths::home().is_some_and(|home| paths::resolve_partly(&home).0.real.starts_with(path));
    let path = path.display();
    match holds_home {
        true => format!(
            "the sandbox cannot see {path}, and has a private home in place of yours: what the server writes \
             there goes to Tideyard's homes/ directory. --readable-root and --writable-root grant the folders that it needs"
        ),
        false => format!(
            "the sandbox cannot see {path}; --readable-root {path} or --writable-root {path} grants it"
        ),
    }
}
