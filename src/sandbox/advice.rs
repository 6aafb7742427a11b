//! The words for a limit or a refusal: the rule, and the flag that lifts it.

pub(crate) mod remedies;
mod sensitive;

use std::path::Path;

use super::Sandbox;
use crate::host::clients::{PROGRAM_DIRECTORIES, SETTINGS_FILES};
use crate::plan::Workspace;
use crate::policy::paths::normalize;
use crate::policy::units::show_size;
use crate::policy::{GitMode, Policy, SandboxMode};

pub(crate) const HIDDEN: &str = "--hide hides it, so it cannot be read, changed or moved";

pub(crate) fn process_limit(policy: &Policy) -> String {
    format!(
        "the sandbox reached its limit of {} processes and threads (--max-processes); a command that holds \
         most of them is killed when another needs room",
        policy.limits.processes
    )
}

pub(crate) fn memory_limit(policy: &Policy) -> String {
    let limit = policy.limits.memory.map(show_size).unwrap_or_default();
    format!("the sandbox went over its memory limit of {limit} (--memory), so what held the most was killed")
}

/// Why `path` could not be changed.
pub(crate) fn write_refusal(sandbox: &Sandbox, path: &Path) -> String {
    let path = normalize(path);
    if path == sandbox.workspace() {
        "the workspace itself cannot be removed; remove what is in it".into()
    } else if let Some(hint) = remedies::hidden(sandbox, &path, true) {
        hint
    } else if sandbox.plan().protected_paths().any(|it| path.starts_with(&it) || it.starts_with(&path)) {
        protection(sandbox, &path.to_string_lossy())
    } else if path.starts_with(sandbox.workspace()) {
        write_limit(sandbox)
    } else {
        remedies::unwritable(sandbox, &path).unwrap_or_else(|| remedies::no_remedy(sandbox))
    }
}

/// `refusal` is the text that names the path.
pub(crate) fn protection(sandbox: &Sandbox, refusal: &str) -> String {
    if let Some(file) = client_settings_in(refusal).filter(|_| sandbox.policy().mode != SandboxMode::ReadOnly)
    {
        let git = match refusal.contains("unable to unlink") {
            true => {
                "; git has left it as it was and may have stopped halfway, so check `git status`, and do not commit it"
            }
            false => "",
        };
        return format!(
            "{file} is read-only, since an editor or an agent on the host starts the programs that it names; \
             change it on the host, or start Tideyard with --writable-root {file}{git}"
        );
    }
    match (sandbox.policy().mode, sandbox.policy().git) {
        (SandboxMode::ReadOnly, _) => write_limit(sandbox),
        (_, GitMode::ReadOnly) => {
            "the git repository is read-only; --git protect allows commits, and --git write everything".into()
        }
        (_, GitMode::Protect) => "a protected path was hit: git's hooks, the settings that make it run a program, and \
                                  Tideyard's own files are read-only, because the host runs what they say. Everyday \
                                  git works; make this change on the host, or start Tideyard with --git write"
            .into(),
        (_, GitMode::Write) => "a protected path was hit: Tideyard's own files cannot be changed from inside".into(),
    }
}

pub(crate) fn write_limit(sandbox: &Sandbox) -> String {
    match sandbox.policy().mode {
        SandboxMode::ReadOnly if sandbox.plan().workspace == Workspace::InPlace => {
            "the workspace is read-only, and all but the grants, the home and $TMPDIR is closed; \
             --sandbox-mode workspace-write, --readable-root or --writable-root would allow more"
                .into()
        }
        _ if sandbox.plan().workspace == Workspace::InPlace => {
            "at this level of --isolation, all but the grants, the home and $TMPDIR is closed, /tmp and /dev/shm too; \
             --readable-root and --writable-root open another path"
                .into()
        }
        SandboxMode::ReadOnly => {
            "the workspace is read-only, and only /tmp, the home and the writable roots are \
             not; --sandbox-mode workspace-write opens it"
                .into()
        }
        SandboxMode::WorkspaceWrite => format!(
            "only the workspace ({}), /tmp, the home and the writable roots can be written; --writable-root \
             grants another path",
            sandbox.workspace().display()
        ),
    }
}

pub(crate) fn client_settings_in(text: &str) -> Option<&'static str> {
    SETTINGS_FILES
        .iter()
        .chain(PROGRAM_DIRECTORIES)
        .copied()
        .filter(|name| text.contains(name))
        .max_by_key(|name| name.len())
}
