//! Refuses command lines that parse, and would not do what they say.

use std::ffi::OsString;

use crate::error::{Error, Result};
use crate::policy::{GitMode, Policy, Settings};

pub(super) const NOT_FOR_RUN: &[&str] =
    &["--allow-install", "--max-gpus", "--max-sandboxes", "--preload", "--volume", "--warm"];
pub(super) const NOT_FOR_WRAP: &[&str] =
    &["--allow-install", "--max-gpus", "--preload", "--volume", "--warm"];

/// The `--` before a command may be left out. But then a value that no flag has taken would become the
/// program: `run --network true -- make` would run `true`, and succeed.
pub(super) fn refuse_stray(command: &[OsString]) -> Result<()> {
    let Some(first) = command.first() else { return Ok(()) };
    let before = std::env::args_os().nth_back(command.len()).unwrap_or_default();
    let (first, before) = (first.to_string_lossy(), before.to_string_lossy());
    if before == "--" {
        return Ok(());
    }
    let follows_switch = before.starts_with("--") && !before.contains('=');
    if follows_switch && ["true", "false", "yes", "no", "on", "off", "1", "0"].contains(&&*first) {
        return Err(Error::invalid(format!("`{first}` is not taken as the value of {before}"))
            .advise("a switch takes =true or =false, as in --network=false, and a command goes after `--`"));
    }
    if command.iter().any(|word| word == "--") {
        return Err(Error::invalid(format!("`{first:.64}` stands before `--`, and is no flag's value"))
            .advise("repeat a flag for each value, or put `--` before the command"));
    }
    Ok(())
}

/// Refuses those of the `unusable` flags that were given. A config file may have them, for the other commands.
pub(super) fn refuse_unusable(flags: &Settings, unusable: &[&str], reason: &str) -> Result<()> {
    let for_callers = [
        ("--allow-install", flags.allow_install == Some(true)),
        ("--max-gpus", flags.max_gpus.is_some_and(|count| count > 0)),
        ("--max-sandboxes", flags.max_sandboxes.is_some()),
        ("--preload", !flags.preload.is_empty()),
        ("--volume", !flags.volume.is_empty()),
        ("--warm", flags.warm.is_some_and(|count| count > 0)),
    ];
    match for_callers.into_iter().find(|(name, is_given)| *is_given && unusable.contains(name)) {
        Some((name, _)) => {
            Err(Error::invalid(format!("{name} is for what callers ask of a server, and {reason}")))
        }
        None => Ok(()),
    }
}

/// Whoever asks for that may think that it guards the repositories in the writable roots.
pub(super) fn refuse_git_without_workspace(mode: Option<GitMode>, policy: &Policy) -> Result<()> {
    match mode.filter(|mode| *mode != GitMode::Write) {
        Some(mode) if policy.workspace.is_none() && !policy.writable_roots.is_empty() => Err(Error::invalid(
            format!("--git {mode} guards only the repository of --workspace, and there is none"),
        )
        .advise("make the repository the workspace, or a --readable-root")),
        _ => Ok(()),
    }
}
