//! Which names in a git directory a sandbox may write.
//!
//! A submodule cannot be added with `refs`, `logs` or `hooks` as a later part of its name.

use std::path::Path;

use super::super::formats::{Format, LFS_HOOKS, STATE_FILES};

/// From the loosest to the strictest, but for the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
    /// Not git's. A hook or a setting of the user's might run it, so it is refused.
    Unknown,
    /// Git runs nothing that it says.
    Data,
    /// Git writes a file's next contents here, and then renames it.
    LockOf(Format),
    Checked(Format),
    Closed,
}

/// Git's longest have a third as many.
const MAX_DEPTH: usize = 64;

/// `directory` is the git directory on the host, and `name` a plain path in it.
pub(super) fn classify(directory: &Path, name: &Path) -> Class {
    // Some file systems take any case, and so all of these for the same name.
    let fold = |part: &std::ffi::OsStr| part.to_string_lossy().to_uppercase().to_lowercase();
    let mut folded: Vec<String> = name.iter().map(fold).collect();
    let lock = folded.last_mut().filter(|last| last.ends_with(".lock"));
    let is_lock = lock.map(|last| last.truncate(last.len() - ".lock".len())).is_some();
    let parts: Vec<&str> = folded.iter().map(String::as_str).collect();
    let last = name.file_name().unwrap_or_default().to_string_lossy();
    let last = last.strip_suffix(".lock").unwrap_or(&last);
    let is_repository = |below: usize| {
        let top = directory.join(name.ancestors().nth(below).unwrap_or(name));
        ["objects", "commondir"].iter().any(|it| top.join(it).symlink_metadata().is_ok())
    };
    let modules_at = match parts[..] {
        _ if parts.len() > MAX_DEPTH => return Class::Unknown,
        ["modules", _, ..] => Some(1),
        ["worktrees", _, "modules", _, ..] => Some(3),
        ["commondir"] => return Class::Closed,
        _ => None,
    };
    match modules_at
        .map_or_else(|| in_repository(&parts, last), |at| in_modules(&parts[at..], last, is_repository))
    {
        Class::Checked(format) if is_lock => Class::LockOf(format),
        other => other,
    }
}

/// Whether any directory may be made here, as a part of a submodule's name.
pub(super) fn is_in_modules(name: &Path) -> bool {
    name.starts_with("modules")
        || (name.starts_with("worktrees") && name.iter().nth(2) == Some("modules".as_ref()))
}

/// Whether the name is common to all worktrees of a repository, or lies in the entry of one.
pub(super) fn is_shared(name: &Path) -> bool {
    const SHARED: &str =
        "config packed-refs shallow objects refs logs reftable lfs rr-cache info hooks worktrees";
    let first = name.iter().next().unwrap_or_default().to_string_lossy();
    let stem = first.strip_suffix(".lock").or(first.strip_suffix(".new")).unwrap_or(&first);
    SHARED.split(' ').any(|it| it == stem) || stem.starts_with("shallow_")
}

/// Whether a linked worktree may see this entry of the main git directory. The main work tree's own state
/// tells it nothing that the objects do not.
pub(crate) fn is_for_worktrees(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    let text = name.to_string_lossy();
    let stem = text.strip_suffix(".lock").unwrap_or(&text);
    is_shared(name.as_ref())
        || !["config.worktree", "modules"].contains(&stem)
            && in_repository(&[&stem.to_lowercase()], stem) != Class::Unknown
}

/// Whether git would pass over a directory that lacks it, or it is `objects/info`: removing that on the host
/// would detach the mount that keeps the list of alternates read-only.
pub(super) fn is_essential(name: &Path) -> bool {
    let essential = ["HEAD", "config", "objects", "objects/info", "refs", "commondir", "gitdir"];
    essential.iter().any(|it| name.as_os_str().eq_ignore_ascii_case(it))
}

/// A submodule's name has any number of parts, and the sandbox can pick it. So every directory on the way
/// may be a git directory, and the strictest of those readings counts.
fn in_modules(parts: &[&str], last: &str, is_repository: impl Fn(usize) -> bool) -> Class {
    let reading = |at: usize| {
        let (name, inner) = parts.split_at(at);
        // Branches may have any name, such as `config`. So among them nothing may become a repository.
        match inner {
            _ if !name[1..].iter().any(|it| ["refs", "logs"].contains(it)) || is_repository(inner.len()) => {
                in_repository(inner, last)
            }
            ["objects" | "commondir"] => Class::Closed,
            _ => Class::Unknown,
        }
    };
    (1..parts.len()).map(reading).max().unwrap_or(Class::Unknown)
}

/// `parts` are in lower case, and `last` is the last of them as it was spelt.
fn in_repository(parts: &[&str], last: &str) -> Class {
    let is_named = |name: &&(&str, Format)| {
        name.0.split('/').count() == parts.len()
            && name.0.split('/').zip(parts).all(|(known, part)| known.eq_ignore_ascii_case(part))
    };
    if let Some((_, format)) = STATE_FILES.iter().find(is_named) {
        return Class::Checked(*format);
    }
    match *parts {
        ["head"] => Class::Checked(Format::Head),
        ["config" | "config.worktree"] => Class::Checked(Format::Config),
        ["commondir"] => Class::Checked(Format::CommonDirectory),
        ["hooks", hook] if LFS_HOOKS.contains(&hook) => Class::Checked(Format::LfsHook),
        ["hooks", hook] if hook.ends_with(".sample") => Class::Data,
        // The last two are the older ways to define a remote.
        ["hooks", _, ..] | ["remotes" | "branches", _] => Class::Closed,
        // Git reads the config of each repository that these name.
        ["objects", "info", "alternates" | "http-alternates"] => Class::Closed,
        ["worktrees", _] | ["worktrees", _, "gitdir" | "locked"] => Class::Data,
        ["worktrees", _, "config" | "objects" | "worktrees", ..] => Class::Closed,
        ["worktrees", _, ref inner @ ..] => in_repository(inner, last),
        ["objects" | "refs" | "logs" | "reftable" | "lfs" | "rr-cache" | "notes_merge_worktree", ..] => {
            Class::Data
        }
        ["hooks" | "remotes" | "branches" | "info" | "modules" | "worktrees"] => Class::Data,
        ["rebase-merge" | "rebase-apply" | "sequencer", ref file @ ..]
            if file.len() <= 1 && last.is_ascii() =>
        {
            Class::Data
        }
        ["info", "exclude" | "attributes" | "sparse-checkout" | "refs"] => Class::Data,
        ["info", _] if last.starts_with("refs_") || is_temporary(last) => Class::Data,
        [_] if is_state(last) || is_temporary(last) => Class::Data,
        _ => Class::Unknown,
    }
}

/// Whether git itself writes a file of this name at the top of a git directory.
pub(in super::super) fn is_state(name: &str) -> bool {
    const NAMES: &str = "index packed-refs packed-refs.new shallow description gc.pid gc.log rebased-patches";
    const STARTS: &str = "index. next-index- sharedindex. sharedindex_ shallow_ .MERGE_ .merge_file_";
    // Such as ORIG_HEAD, MERGE_MSG and BISECT_LOG.
    let is_in_capitals = name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
    name.is_ascii()
        && (is_in_capitals
            || NAMES.split(' ').any(|it| it == name)
            || STARTS.split(' ').any(|it| name.starts_with(it)))
}

/// What git, editors and hooks put beside a file that they rewrite.
fn is_temporary(name: &str) -> bool {
    const PARTS: &str = "_EDITMSG _MSG EDIT_DESCRIPTION .patch .diff .tideyard- _git2_ .probe- exclude";
    // `mkstemp` fills in letters of both cases and digits. Vim tries a number.
    let is_random = name.bytes().all(|byte| byte.is_ascii_alphanumeric())
        && matches!((name.len(), name.as_bytes()), (9, [b's', b'e', b'd', ..]) | (7, [b't', ..]) | (8, _))
        && !name.bytes().all(|byte| byte.is_ascii_lowercase() && name.len() == 8);
    name.is_ascii()
        && (is_random
            || name.bytes().all(|byte| byte.is_ascii_digit())
            || PARTS.split(' ').any(|it| name.contains(it)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_all(directory: &Path, class: Class, names: &str) {
        for name in names.split_whitespace() {
            assert_eq!(classify(directory, Path::new(name)), class, "{name}");
        }
    }

    #[test]
    fn names_are_classed_in_any_case_and_at_any_depth() {
        let none = Path::new("/nonexistent");
        let data = "index.lock ORIG_HEAD refs/heads/config logs/HEAD .COMMIT_EDITMSG.swp sedAb12cd worktrees/a/index \
                    rebase-merge/git-rebase-todo~ hooks/update.sample modules/a/b/index modules/a/logs/HEAD \
                    modules/a/refs/heads/hooks/x modules/a/refs/remotes/origin modules/a/lfs/objects/ab";
        assert_all(none, Class::Data, data);
        let configs = "config CONFIG worktrees/a/config.worktree modules/a/b/config modules/a/lfs/x/config \
                       worktrees/a/modules/b/config modules/logs/config";
        assert_all(none, Class::Checked(Format::Config), configs);
        assert_all(none, Class::LockOf(Format::Head), "HEAD.lock modules/a/HEAD.LOCK");
        let closed = "commondir COMMONDIR hooks/update HOO\u{212a}S/update remotes/origin objects/info/alternates \
                      worktrees/a/config worktrees/a/hooks/update modules/a/hooks/update modules/a/b/branches/x \
                      modules/a/refs/x/objects modules/a/logs/commondir";
        assert_all(none, Class::Closed, closed);
        assert_all(none, Class::Unknown, "script.sh .git annex/x info/grafts modules/a/script.sh");
    }

    #[test]
    fn a_submodule_of_the_users_is_guarded_whatever_its_name() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(directory.path().join("modules/vendor/logs/objects")).unwrap();
        assert_all(directory.path(), Class::Checked(Format::Config), "modules/vendor/logs/config");
        assert_all(directory.path(), Class::Closed, "modules/vendor/logs/hooks/update");
    }
}
