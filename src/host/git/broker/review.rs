//! Decides whether a file that git obeys may get the contents that a sandbox has written.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::super::config::{self, Setting};
use super::super::formats::{self, Format};
use super::super::reach::Right;
use super::super::settings::Effect;
use super::Rules;
use crate::policy::paths;

pub(super) struct Accepted {
    /// What to install, which is not always what was written.
    pub text: Vec<u8>,
    /// What the user should hear of.
    pub surprise: Option<String>,
}

/// `file` is its path on the host. The error says what is not allowed.
pub(super) fn review(
    rules: &Rules,
    file: &Path,
    format: Format,
    old: &[u8],
    new: Vec<u8>,
) -> Result<Accepted, String> {
    let text = match format {
        _ if new == old && !old.is_empty() => new,
        Format::Config => return review_config(rules, file, old, new),
        Format::Todo if !new.contains(&0) => formats::confine_commands(&new, old),
        _ if format.is_plain(&new) => new,
        // libgit2 writes the same directory as an absolute path, which a container has elsewhere.
        Format::CommonDirectory if names_common_directory(rules, file, &new) => b"../..\n".into(),
        Format::LfsHook => return Err("a hook".into()),
        _ => return Err("contents that git would not have written".into()),
    };
    Ok(Accepted { text, surprise: None })
}

fn names_common_directory(rules: &Rules, file: &Path, text: &[u8]) -> bool {
    let named = Path::new(OsStr::from_bytes(text.strip_suffix(b"\n").unwrap_or(text)));
    file.ancestors().nth(3).is_some_and(|common| rules.on_host(named) == common)
}

/// Each remote's first URL, by its name.
type Remotes<'a> = BTreeMap<&'a str, &'a [u8]>;

fn review_config(rules: &Rules, file: &Path, old: &[u8], new: Vec<u8>) -> Result<Accepted, String> {
    let parse = |text: &[u8]| config::File::parse(text).ok_or("a config that cannot be parsed");
    let before = parse(old)?;
    let text = follow_rename(&before, &parse(&new)?, new);
    let after = parse(&text)?;
    let directory = file.parent().unwrap_or(file);
    let [(old_movable, old_fixed), (new_movable, new_fixed)] = [&before, &after].map(|config| {
        let remotes = remotes(config);
        let doubtful = config.settings.iter().filter(|it| !is_harmless(rules, directory, &remotes, it));
        // These go with their remote, branch or submodule when that is renamed or removed.
        doubtful.partition::<Vec<_>, _>(|it| {
            matches!(it.section(), "remote" | "branch" | "submodule") && it.subsection().is_some()
        })
    });
    let known: HashSet<_> = old_movable.iter().map(|it| (it.section(), it.name(), &it.value)).collect();
    let added = new_movable.iter().find(|it| !known.contains(&(it.section(), it.name(), &it.value)));
    // Taking a setting away, or moving it past another, can bring a program back too.
    let same = old_fixed.iter().zip(&new_fixed).take_while(|(old, new)| old == new).count();
    let longer = if new_fixed.len() < old_fixed.len() { &old_fixed } else { &new_fixed };
    match added.or(longer.get(same)) {
        Some(setting) => Err(describe(setting)),
        None => Ok(Accepted { surprise: redirection(&before, &after), text }),
    }
}

fn describe(setting: &Setting) -> String {
    match setting.effect() {
        Effect::LocalUrl | Effect::RemoteName => format!(
            "the setting {:.80}, which git would take for a path that is no granted repository's, or is relative",
            setting.key
        ),
        _ => format!("the setting {:.80}", setting.key),
    }
}

fn remotes(config: &config::File) -> Remotes<'_> {
    let urls = config.settings.iter().rev().filter(|it| (it.section(), it.name()) == ("remote", "url"));
    // An empty URL clears the list, and a name that is not UTF-8 could be taken for another.
    let named = urls.filter_map(|it| Some((it.subsection()?, &it.value[..])));
    named.filter(|(name, url)| !url.is_empty() && !name.contains(char::REPLACEMENT_CHARACTER)).collect()
}

fn is_harmless(rules: &Rules, directory: &Path, remotes: &Remotes<'_>, setting: &Setting) -> bool {
    match setting.effect() {
        Effect::Inert => true,
        Effect::LocalUrl => is_safe_remote(rules, setting.path()),
        Effect::RemoteName => {
            str::from_utf8(&setting.value).is_ok_and(|name| remotes.contains_key(name))
                || is_safe_remote(rules, setting.path())
        }
        Effect::Promisor => setting.subsection().is_some_and(|name| remotes.contains_key(name)),
        Effect::WorkTree => {
            let (tree, _) = paths::resolve_partly(&directory.join(setting.path()));
            tree.links.is_empty() && rules.reach.right(&tree.real) == Some(Right::Write)
        }
        Effect::Unlisted | Effect::Runs => false,
    }
}

/// A repository that the operator has granted, and whose hooks and config no sandbox can write.
fn is_safe_remote(rules: &Rules, url: &Path) -> bool {
    // Git decodes a URL, but not a path.
    let path = match url.to_str().and_then(|it| it.strip_prefix("file://")) {
        Some(path) if path.contains('%') => return false,
        Some(path) => Path::new(path),
        None => url,
    };
    let Some(found) = paths::resolve(path).ok().filter(|_| path.is_absolute()) else { return false };
    let is_brokered = |path: &Path| rules.repositories.iter().any(|it| it.directory == path);
    // Git tries the name with this ending too.
    let twin = PathBuf::from([found.real.as_os_str(), ".git".as_ref()].join("".as_ref() as &OsStr));
    let is_read_only = rules.reach.right(&found.real) == Some(Right::Read)
        && ![&found.real.join(".git"), &twin].iter().any(|it| rules.untrusted.contains(it));
    rules.untrusted.planted_link(&found).is_none()
        && (is_read_only || is_brokered(&found.real) || is_brokered(&found.real.join(".git")))
}

/// `git remote rename` renames the remote first, and mends the branches that name it one by one. In between,
/// the host's git would take the old name for a path. So they are mended in the same step.
fn follow_rename(before: &config::File, after: &config::File, text: Vec<u8>) -> Vec<u8> {
    let (old, new) = (remotes(before), remotes(after));
    let gone = old.iter().find(|(name, _)| !new.contains_key(*name));
    let renamed = gone.and_then(|(from, url)| {
        // libgit2 has added the new name a step earlier.
        let twins = new.iter().filter(|(_, it)| *it == url).map(|(name, _)| name);
        Some((from, twins.min_by_key(|name| old.contains_key(*name))?))
    });
    let Some((from, to)) = renamed else { return text };
    let stale =
        after.settings.iter().filter(|it| it.effect() == Effect::RemoteName && it.value == from.as_bytes());
    config::edit(&text, stale.map(|setting| (setting, Some(to.as_bytes()))))
}

/// A remote that was there, and that now leads elsewhere, takes the user's next push with it.
fn redirection(before: &config::File, after: &config::File) -> Option<String> {
    let is_url = |it: &&Setting| matches!((it.section(), it.name()), ("remote" | "lfs", "url" | "pushurl"));
    let known: HashSet<_> = before.settings.iter().filter(is_url).map(|it| (&it.key, &it.value)).collect();
    let old = remotes(before);
    let mut urls = after.settings.iter().filter(is_url).filter(|it| !known.contains(&(&it.key, &it.value)));
    let changed = urls.find(|it| it.subsection().is_none_or(|name| old.contains_key(name)))?;
    // The URL may hold a token.
    Some(format!("{:.80} now has another URL, to which your next push goes", changed.key))
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: &str = "[core]\nhooksPath = .husky/_\n[remote \"origin\"]\nurl = /srv/mine\n\
                       [branch \"main\"]\nremote = origin\nmergeOptions = --no-ff\n";

    fn reviewed(new: &str) -> Result<String, String> {
        let file = Path::new("/w/.git/config");
        let accepted = review(&Rules::default(), file, Format::Config, OLD.as_bytes(), new.into())?;
        Ok(String::from_utf8(accepted.text).unwrap())
    }

    #[test]
    fn the_users_own_settings_may_stay_or_go_with_their_branch() {
        for new in [OLD.replace("main", "other"), OLD.replace(" = .husky/_", "=\".husky/_\"")] {
            assert_eq!(reviewed(&new), Ok(new));
        }
        assert!(reviewed("[core]\nhooksPath = .husky/_\n").is_ok());
    }

    #[test]
    fn no_other_is_added_changed_or_removed() {
        let cases = [
            (format!("{OLD}[core]\nfsmonitor = x\n"), "core.fsmonitor"),
            (OLD.replace(".husky/_", "mine"), "core.hookspath"),
            (OLD.replace("hooksPath = .husky/_", ""), "core.hookspath"),
            (OLD.replace("/srv/mine", "./mine"), "remote.origin.url"),
            (OLD.replace("url = /srv/mine", ""), "branch.main.remote"),
            (format!("{OLD}[remote \"mine\"]\npromisor = true\n"), "remote.mine.promisor"),
        ];
        for (new, key) in cases {
            assert!(reviewed(&new).unwrap_err().contains(key), "{new}");
        }
    }

    #[test]
    fn branches_follow_a_renamed_remote_at_once() {
        let text = reviewed(&OLD.replace("\"origin\"", "\"upstream\"")).unwrap();
        assert!(text.contains("remote = \"upstream\"\n"), "{text}");
    }
}
