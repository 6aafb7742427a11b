//! Explains failures that the sandbox caused.
//!
//! The kernel tells a program "Read-only file system", and nobody why. So the end of a command's
//! output is searched for such words, and the result names the rule and the flag that lifts it.

mod credentials;

use crate::audit::WarningKind;
use crate::host::git::{Repository, WorkTree};
use crate::plan::{Rootfs, Workspace};
use crate::policy::GitMode;
use crate::policy::units::show_size;
use crate::sandbox::Sandbox;
use crate::sandbox::advice::{client_settings_in, process_limit, protection, write_limit};

/// How much of the end of the output is searched.
pub(crate) const TAIL_BYTES: usize = 4096;

const READ_ONLY: &str = "Read-only file system";
const BUSY: &str = "Device or resource busy";
const NO_MORE: &str = "Resource temporarily unavailable";
const LOOKUP_FAILURES: &[&str] =
    &["Could not resolve", "in name resolution", "Temporary failure resolving", "EAI_AGAIN", "bad address"];
const MISSING_OBJECTS: &[&str] = &["alternate object", "info/alternates", "bad object"];
const CONFIG_FAILURES: &[&str] =
    &["could not write config file", "could not lock config file", "update of config-file failed"];

pub(crate) fn for_output(sandbox: &Sandbox, output: &[u8]) -> Vec<String> {
    let output = String::from_utf8_lossy(output);
    let mut hints = Vec::new();
    if output.contains("not a git repository") {
        hints.extend(missing_repository(sandbox));
    }
    if MISSING_OBJECTS.iter().any(|words| output.contains(words)) {
        hints.extend(missing_objects(sandbox));
    }
    hints.extend(credentials::for_output(sandbox.policy(), &output));
    // Where the gateway gets the queries, it names the host itself.
    let unheard = if sandbox.plan().rootfs == Rootfs::Host && sandbox.plan().workspace == Workspace::Mounted {
        &[]
    } else {
        LOOKUP_FAILURES
    };
    if sandbox.gateway().mode().is_none()
        && ["Network is unreachable", "ENETUNREACH"].iter().chain(unheard).any(|words| output.contains(words))
    {
        hints.push(match sandbox.plan().workspace == Workspace::InPlace {
            false => {
                "the sandbox has no network; start Tideyard with --allow-host HOST to allow a host".into()
            }
            true => "at this level of --isolation the sandbox has no network, not even a loopback".into(),
        });
    }
    if output.contains(NO_MORE)
        && ["fork", "thread", "BlockingIOError"].iter().any(|word| output.contains(word))
    {
        sandbox.notices().add(WarningKind::Limit, &process_limit(sandbox.policy()));
    }
    if let Some(bytes) = sandbox.policy().limits.memory.filter(|_| output.contains("No space left on device"))
    {
        hints.push(format!(
            "files in /tmp and /dev/shm are memory, and may take a half and a quarter of --memory {}; the \
                 workspace and the home are on disk",
            show_size(bytes)
        ));
    }
    let refusals = || output.lines().filter(|line| line.contains(READ_ONLY) || line.contains(BUSY));
    let names_protected = |line: &str| {
        let mut names = sandbox
            .plan()
            .protected_paths()
            .filter_map(|path| Some(path.strip_prefix(sandbox.workspace()).ok()?.to_str()?.to_owned()));
        line.contains(".git") || names.any(|name| line.contains(&name))
    };
    // The broker says itself what it has refused, and why.
    let has_broker =
        sandbox.git_guard().is_some_and(|it| it.has_broker()) && sandbox.policy().git == GitMode::Protect;
    if let Some(line) = refusals().find(|line| names_protected(line) || client_settings_in(line).is_some()) {
        hints.extend((!(has_broker && line.contains(".git/"))).then(|| protection(sandbox, line)));
    } else if !has_broker && CONFIG_FAILURES.iter().any(|words| output.contains(words)) {
        hints.push(protection(sandbox, ""));
    } else if output.contains(READ_ONLY) {
        hints.push(write_limit(sandbox));
    }
    if sandbox.plan().workspace == Workspace::InPlace && output.contains("Permission denied") {
        hints.push(write_limit(sandbox));
    }
    hints
}

/// For a failed command whose output went straight to the caller, so that only its words are known.
pub(crate) fn for_command(sandbox: &Sandbox, command: &str) -> Vec<String> {
    let mentions =
        |word: &str| command.split(|it: char| it.is_whitespace() || it == '/').any(|it| it == word);
    let guarded = || (sandbox.policy().git == GitMode::ReadOnly).then(|| protection(sandbox, ""));
    let missing = || missing_repository(sandbox).or_else(|| missing_objects(sandbox));
    mentions("git").then(|| missing().or_else(guarded)).flatten().into_iter().collect()
}

fn missing_repository(sandbox: &Sandbox) -> Option<String> {
    match &sandbox.plan().repository {
        _ if sandbox.plan().workspace == Workspace::Copied && sandbox.plan().project.is_some() => Some(
            "the workspace is a copy without .git, so use git on the host, where the changes arrive".into(),
        ),
        Repository::Above { root } => Some(format!(
            "the workspace is a subfolder of the git repository {0}, which the sandbox cannot see; to use \
                 git, start Tideyard with --workspace {0}",
            root.display()
        )),
        Repository::Unverified => Some(
            "the workspace's .git points at a repository that does not point back, so that was not granted; \
                 run `git worktree repair` on the host, or grant it with --writable-root"
                .into(),
        ),
        _ => None,
    }
}

/// They are not granted unasked, since a sandbox can write the file that names them.
fn missing_objects(sandbox: &Sandbox) -> Option<String> {
    let borrowed = WorkTree::at(&sandbox.policy().workspace.as_ref()?.real).borrowed_objects();
    let unseen = borrowed.iter().filter(|objects| !sandbox.plan().view.shows(objects));
    let flags: Vec<_> = unseen.map(|objects| format!("--readable-root {}", objects.display())).collect();
    (!flags.is_empty()).then(|| {
            format!(
                "the git repository borrows objects from another, which the sandbox cannot see; start Tideyard with {}",
                flags.join(" ")
            )
        })
}
