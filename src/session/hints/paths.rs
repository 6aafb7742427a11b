//! Explains failures on a path: one that the sandbox lacks, may not write, or must not see.

use std::path::{Path, PathBuf};

use super::Attempt;
use super::words::{self, has_any};
use crate::plan::Workspace;
use crate::policy::GitMode;
use crate::policy::paths::normalize;
use crate::sandbox::Sandbox;
use crate::sandbox::advice::{client_settings_in, protection, remedies, write_limit};

/// These are looked for in lower case.
const READ_ONLY: &[&str] = &["read-only file system", "erofs"];
const BUSY: &[&str] = &["resource busy", "ebusy"];
const DENIED: &[&str] = &["permission denied", "eacces", "access denied"];
const MISSING: &[&str] = &[
    "enoent",
    "no such",
    "not found",
    "not exist",
    "n't exist",
    "nonexistent",
    "non-existing",
    "cannot find",
    "cannot open",
    "cannot access",
    "unable to open",
    "unable to access",
    "can't cd",
    "can't open",
    "not a directory",
    "not appear to be a git repository",
];
const WRITING: &[&str] = &["create", "touch", "mkdir", "write", "writing", "save", "cannot move"];
const CONFIG_FAILURES: &[&str] =
    &["could not write config file", "could not lock config file", "update of config-file failed"];
/// An error's last lines say the most.
const MAX_LINES: usize = 12;

/// A word, and the absolute path in the sandbox that it would name.
type Guess<'a> = (&'a str, PathBuf);

fn guesses<'a>(sandbox: &Sandbox, attempt: &Attempt<'_>, text: &'a str) -> Vec<Guess<'a>> {
    let absolute = |word: &str| match Path::new(word).strip_prefix("~") {
        Ok(rest) => sandbox.plan().home.join(rest),
        Err(_) => sandbox.workspace().join(attempt.cwd).join(word),
    };
    words::paths(text).map(|word| (word, normalize(&absolute(word)))).collect()
}

pub(super) fn in_output(sandbox: &Sandbox, attempt: &Attempt<'_>, output: &str) -> Vec<String> {
    let lines = output.lines().rev().map(|line| (line, line.to_lowercase()));
    let is_failure = |folded: &str| {
        [READ_ONLY, BUSY, DENIED, MISSING, CONFIG_FAILURES].iter().any(|it| has_any(folded, it))
    };
    let failures = lines.filter(|(_, folded)| is_failure(folded)).take(MAX_LINES);
    let mut hints: Vec<_> =
        failures.filter_map(|(line, folded)| in_line(sandbox, attempt, line, &folded)).collect();
    hints.reverse();
    hints
}

/// Where only the command's words are known.
pub(super) fn in_command(sandbox: &Sandbox, attempt: &Attempt<'_>) -> Vec<String> {
    let makes = words::programs(attempt.command).all(|it| ["touch", "mkdir", "tee"].contains(&it));
    let hint = |(word, path): Guess<'_>| {
        remedies::hidden(sandbox, &path, false).or_else(|| {
            match makes || words::writes_to(attempt.command, word) {
                true => remedies::unwritable(sandbox, &path),
                false => remedies::unseen(sandbox, &path),
            }
        })
    };
    guesses(sandbox, attempt, attempt.command).into_iter().filter_map(hint).collect()
}

fn in_line(sandbox: &Sandbox, attempt: &Attempt<'_>, line: &str, folded: &str) -> Option<String> {
    let guesses = guesses(sandbox, attempt, line);
    let (is_busy, is_missing) = (has_any(folded, BUSY), has_any(folded, MISSING));
    if let Some(hint) = guesses.iter().find_map(|(_, path)| remedies::hidden(sandbox, path, is_busy)) {
        return Some(hint);
    }
    // Without mounts, Landlock is what refuses.
    let is_confined = sandbox.plan().workspace == Workspace::InPlace && has_any(folded, DENIED);
    if has_any(folded, READ_ONLY) || is_busy || has_any(folded, CONFIG_FAILURES) {
        return refused_write(sandbox, attempt, line, &guesses, has_any(folded, READ_ONLY));
    }
    // A path's own words say nothing of what was done to it.
    let prose = String::from_iter(folded.split(' ').filter(|it| !it.contains('/')).flat_map(|it| [it, " "]));
    // A shell's message has the path as the shell has expanded it.
    let is_written = |word: &str| {
        let in_home = Path::new(word).strip_prefix(&sandbox.plan().home).ok();
        let typed =
            in_home.into_iter().flat_map(|it| ["~", "$HOME"].map(|home| format!("{home}/{}", it.display())));
        has_any(&prose, WRITING)
            || typed.chain([word.to_owned()]).any(|it| words::writes_to(attempt.command, &it))
    };
    let hint = guesses.iter().rev().filter(|_| is_missing || is_confined).find_map(|(word, path)| {
        match is_written(word) {
            // If the host lacks the directory too, the command would fail there as well.
            true if path.parent().is_some_and(Path::exists) => remedies::unwritable(sandbox, path),
            true => None,
            false => remedies::unseen(sandbox, path),
        }
    });
    hint.or_else(|| is_confined.then(|| write_limit(sandbox)))
}

fn refused_write(
    sandbox: &Sandbox,
    attempt: &Attempt<'_>,
    line: &str,
    guesses: &[Guess<'_>],
    is_read_only: bool,
) -> Option<String> {
    let plan = sandbox.plan();
    let is_protected = |path: &Path| plan.protected_paths().any(|it| path.starts_with(it));
    // A message starts with the program's own path.
    let named =
        guesses.iter().rfind(|(word, _)| word.contains('/') && !line.starts_with(&format!("{word}: ")));
    let is_outside = |path: &&PathBuf| !path.starts_with(&plan.workdir) && !is_protected(path);
    if let Some(path) = named.map(|it| &it.1).filter(is_outside).filter(|it| !is_gits(sandbox, it)) {
        // `mkdir -p` names only the first directory that it lacks.
        let asked = self::guesses(sandbox, attempt, attempt.command).into_iter().map(|it| it.1);
        let whole = asked.filter(|it| it.starts_with(path)).max().unwrap_or(path.clone());
        return is_read_only
            .then(|| remedies::unwritable(sandbox, &whole).unwrap_or_else(|| remedies::no_remedy(sandbox)));
    }
    // The broker says itself what it has refused, and why.
    let has_broker =
        sandbox.git_guard().is_some_and(|it| it.has_broker()) && sandbox.policy().git == GitMode::Protect;
    let names_git =
        guesses.iter().any(|(_, path)| is_gits(sandbox, path) || path.iter().any(|it| it == ".git"));
    if names_git || has_any(line, CONFIG_FAILURES) {
        (!has_broker).then(|| protection(sandbox, line))
    } else if client_settings_in(line).is_some() || guesses.iter().any(|(_, path)| is_protected(path)) {
        Some(protection(sandbox, line))
    } else {
        is_read_only.then(|| write_limit(sandbox))
    }
}

/// Whether it lies in the workspace's repository, which for a linked worktree is outside it.
fn is_gits(sandbox: &Sandbox, inside: &Path) -> bool {
    let plan = sandbox.plan();
    let tree = plan.project.as_deref().map(crate::host::git::WorkTree::at);
    tree.is_some_and(|it| it.common().is_some_and(|it| plan.on_host(inside).starts_with(it)))
}
