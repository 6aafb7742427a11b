//! Explains failures that the sandbox caused.
//!
//! The kernel tells a program "Read-only file system", and nobody why. So the end of a command's
//! output is searched for such words, and the result names the rule and the flag that lifts it.

mod credentials;
mod paths;
mod words;

use std::path::Path;

use crate::audit::WarningKind;
use crate::host::git::{Repository, WorkTree};
use crate::plan::{Rootfs, Sight, Workspace};
use crate::policy::GitMode;
use crate::policy::units::show_size;
use crate::sandbox::Sandbox;
use crate::sandbox::advice::{process_limit, protection, remedies};
use words::has_any;

/// How much of the end of the output is searched.
pub(crate) const TAIL_BYTES: usize = 4096;

/// Of each kind. The sandbox decides what its output says.
const MAX_HINTS: usize = 3;

const NO_MORE: &str = "Resource temporarily unavailable";
const LOOKUP_FAILURES: &[&str] =
    &["Could not resolve", "in name resolution", "Temporary failure resolving", "EAI_AGAIN", "bad address"];
const MISSING_OBJECTS: &[&str] = &["alternate object", "info/alternates", "bad object"];
const REFUSALS: &[&str] =
    &["onnection refused", "ECONNREFUSED", "Failed to connect", "Can't connect", "Could not connect"];
/// What `sudo`, `su` and package managers say.
const NO_ROOT: &[&str] = &[
    "sudo: ",
    "su: Authentication",
    "su: must be",
    "are you root?",
    "requires superuser privilege",
    "read only lock file",
];
/// Programs that change the system, or need its other accounts.
const ADMINISTRATION: &[&str] = &[
    "adduser", "apk", "apt", "apt-get", "chgrp", "chown", "dnf", "dpkg", "groupadd", "pacman", "runuser",
    "su", "useradd", "yum", "zypper",
];
/// What bubblewrap, Chromium, Firefox and Nix say.
const NO_NESTING: &[&str] = &[
    "No permissions to create",
    "Creating new namespace failed",
    "No usable sandbox",
    "Failed to move to new namespace",
    "SUID sandbox helper",
    "setuid sandbox is not running as root",
    "CanCreateUserNamespace",
    "does not support the kernel namespaces",
];

/// What was run, as far as that is known.
pub(crate) struct Attempt<'a> {
    pub command: &'a str,
    /// In the sandbox, from the workspace.
    pub cwd: &'a Path,
}

pub(crate) fn for_output(sandbox: &Sandbox, output: &[u8]) -> Vec<String> {
    for_attempt(sandbox, &Attempt { command: "", cwd: Path::new("") }, output)
}

pub(crate) fn for_attempt(sandbox: &Sandbox, attempt: &Attempt<'_>, output: &[u8]) -> Vec<String> {
    let output = String::from_utf8_lossy(output);
    let mut hints = first_few(paths::in_output(sandbox, attempt, &output));
    let programs =
        output.lines().filter_map(words::missing_program).filter(|it| *it != "sudo").take(MAX_HINTS);
    hints.extend(first_few(programs.filter_map(|name| remedies::missing_program(sandbox, name))));
    if has_any(&output, REFUSALS) {
        let ports = [&*output, attempt.command].map(words::local_ports).concat();
        hints.extend(remedies::closed_port(sandbox, &ports));
    }
    if has_any(&output, NO_ROOT) {
        hints.extend(remedies::no_root(sandbox));
    }
    // With one id, the kernel calls any other invalid.
    if administers(attempt.command)
        && (sandbox.plan().rootfs == Rootfs::Host || has_any(&output, &["Invalid argument", "dpkg: error"]))
    {
        hints.extend(remedies::limited_root(sandbox));
    }
    if has_any(&output, NO_NESTING) || (output.contains("unshare failed") && nests(attempt.command)) {
        hints.extend(remedies::no_nesting(sandbox));
    }
    if output.contains("not a git repository") {
        hints.extend(missing_repository(sandbox));
    }
    if MISSING_OBJECTS.iter().any(|words| output.contains(words)) {
        hints.extend(missing_objects(sandbox));
    }
    hints.extend(withheld_from_conda(sandbox, attempt.command));
    hints.extend(credentials::for_output(sandbox.policy(), &output));
    // Where the gateway gets the queries, it names the host itself.
    let unheard = if sandbox.plan().is_built_here() && sandbox.plan().workspace == Workspace::Mounted {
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
    hints
}

/// For a failed command whose output went straight to the caller, so that only its words are known.
pub(crate) fn for_command(sandbox: &Sandbox, attempt: &Attempt<'_>, code: u8) -> Vec<String> {
    const NOT_FOUND: u8 = 127;
    let programs = || words::programs(attempt.command).map(|it| it.rsplit('/').next().unwrap_or(it));
    let mut hints = first_few(paths::in_command(sandbox, attempt));
    if code == NOT_FOUND {
        let missing = programs().filter(|it| *it != "sudo").take(MAX_HINTS);
        hints.extend(first_few(missing.filter_map(|name| remedies::missing_program(sandbox, name))));
    }
    let ports = words::local_ports(attempt.command);
    if !ports.is_empty() {
        hints.extend(remedies::closed_port(sandbox, &ports));
    }
    hints.extend(withheld_from_conda(sandbox, attempt.command));
    if programs().any(|it| it == "sudo") || (sandbox.plan().layers.is_some() && administers(attempt.command))
    {
        hints.extend(remedies::no_root(sandbox));
    }
    if administers(attempt.command) {
        hints.extend(remedies::limited_root(sandbox));
    }
    if nests(attempt.command) {
        hints.extend(remedies::no_nesting(sandbox));
    }
    if attempt.command.split(|it: char| it.is_whitespace() || it == '/').any(|it| it == "git") {
        let guarded = || (sandbox.policy().git == GitMode::ReadOnly).then(|| protection(sandbox, ""));
        let login = || credentials::for_command(sandbox.policy(), attempt.command);
        hints.extend(
            missing_repository(sandbox).or_else(|| missing_objects(sandbox)).or_else(guarded).or_else(login),
        );
    }
    hints
}

fn first_few(hints: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut few = Vec::new();
    for hint in hints {
        if few.len() < MAX_HINTS && !few.contains(&hint) {
            few.push(hint);
        }
    }
    few
}

fn administers(command: &str) -> bool {
    command
        .split(|it: char| it.is_whitespace() || "/;&|('\"".contains(it))
        .any(|it| ADMINISTRATION.contains(&it))
}

/// Whether it makes a user namespace. Without one, `unshare` fails on the host too.
fn nests(command: &str) -> bool {
    let is_for_users = |word: &str| match word.strip_prefix("--") {
        Some(long) => long == "user" || long.starts_with("map-"),
        None => word.starts_with('-') && word.contains(['U', 'r']),
    };
    words::programs(command)
        .any(|it| it == "bwrap" || (it == "unshare" && command.split(' ').any(is_for_users)))
}

/// Conda may take an environment without its records for an empty one, so this does not wait for an error.
fn withheld_from_conda(sandbox: &Sandbox, command: &str) -> Option<String> {
    let is_conda = |it: &str| ["conda", "mamba", "micromamba"].contains(&it.rsplit('/').next().unwrap_or(it));
    words::programs(command).find(|it| is_conda(it))?;
    let plan = sandbox.plan();
    let lacks_records =
        |root: &Path| plan.sight(&root.join("conda-meta")).is_ok_and(|it| it.sight < Sight::ReadOnly);
    let (root, _) = plan.toolchains.iter().find(|(root, kind)| **kind == "conda" && lacks_records(root))?;
    Some(format!(
        "conda's records and activation scripts in {0} are left out, since they hold channels' tokens; to list or \
         activate its environments, start Tideyard with --readable-root {0}",
        root.display()
    ))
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
