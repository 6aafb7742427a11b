//! Names the flag for a path or a host that a server lacks. The kernel tells the server only that a
//! file is missing, so its output is searched for paths that the host has.

use std::path::Path;

use crate::plan::{SHARED, Workspace};
use crate::policy::paths;
use crate::session::Session;
use crate::session::hints::TAIL_BYTES;

const READ_ONLY: &str = "Read-only file system";

/// For a line of stderr, or an error that the server has answered with.
pub(super) fn for_error(session: &Session, text: &str) -> Vec<String> {
    for_output(session, &text[..text.floor_char_boundary(TAIL_BYTES)])
}

pub(super) fn for_output(session: &Session, text: &str) -> Vec<String> {
    let mut hints = Vec::new();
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
