//! What each of git's settings can make git do.
//!
//! Far too many run a program or load a file for a list of those to be safe, so this lists the others.

use super::config::Setting;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    /// Known to run and to load nothing.
    Inert,
    /// A repository on this machine, whose hooks a push would run.
    LocalUrl,
    /// A remote's name. If there is no such remote, git takes it for a path.
    RemoteName,
    /// Has git fetch from its remote unasked.
    Promisor,
    /// Where git checks files out.
    WorkTree,
    /// Not known, but it names no program of git's: it is a number or a switch, or another tool's.
    Unlisted,
    /// May run a program, or load a file.
    Runs,
}

/// Sections, each with its inert names. `*` stands for all.
const INERT: &[(&str, &str)] = &[
    ("user author committer color advice column index pack rerere status log grep tag stash feature", "*"),
    (
        "core",
        "repositoryformatversion filemode bare logallrefupdates ignorecase precomposeunicode symlinks autocrlf \
         safecrlf eol quotepath sparsecheckout sparsecheckoutcone untrackedcache splitindex abbrev compression \
         commentchar commitgraph longpaths multipackindex preloadindex trustctime whitespace",
    ),
    ("extensions", "objectformat refstorage worktreeconfig preciousobjects relativeworktrees"),
    ("remote", "fetch push tagopt prune prunetags skipfetchall followremotehead gh-resolved"),
    ("submodule", "active branch ignore shallow recurse fetchjobs fetchrecursesubmodules"),
    ("branch", "merge rebase description autosetupmerge autosetuprebase sort vscode-merge-base"),
    ("init", "defaultbranch"),
    ("commit", "gpgsign cleanup verbose"),
    ("checkout", "defaultremote guess workers"),
    (
        "pull push fetch",
        "rebase ff default autosetupremote followtags prune prunetags parallel recursesubmodules",
    ),
    ("merge rebase", "ff log conflictstyle renamelimit autostash autosquash updaterefs"),
    ("diff", "algorithm renames renamelimit context colormoved submodule"),
    ("apply blame", "whitespace ignorerevsfile"),
    ("gc maintenance", "auto autodetach"),
    ("http", "postbuffer version"),
    ("receive", "denycurrentbranch"),
    ("lfs", "repositoryformatversion access locksverify fetchinclude fetchexclude concurrenttransfers"),
];

/// What `git lfs install` sets. Git finds the program on the user's `PATH`.
const LFS_FILTER: &[(&str, &[&str])] = &[
    ("filter.lfs.clean", &["git-lfs clean -- %f"]),
    ("filter.lfs.smudge", &["git-lfs smudge -- %f", "git-lfs smudge --skip -- %f"]),
    ("filter.lfs.process", &["git-lfs filter-process", "git-lfs filter-process --skip"]),
    ("filter.lfs.required", &["true"]),
];

/// The sections in which git, or a program that runs as a part of git, looks for what to run or to trust.
const GITS_SECTIONS: &str = "alias branch browser bundle commit core credential diff difftool extensions fetch filter \
    format fsck fsmonitor gc gitflow gpg gui guitool help hook hooks http imap include includeif init instaweb \
    interactive lfs mailmap maintenance man merge mergetool pager promisor protocol pull push receive remote remotes \
    sendemail sequence ssh submodule svn-remote tar trace2 trailer transfer uploadpack url web";

impl Setting {
    pub fn effect(&self) -> Effect {
        let among = |words: &str, word: &str| words.split_whitespace().any(|it| it == word || it == "*");
        let (section, name, value) = (self.section(), self.name(), &self.value[..]);
        let is_listed = |(sections, names): &(&str, &str)| among(sections, section) && among(names, name);
        let is_lfs = |(key, values): &(&str, &[&str])| {
            *key == self.key && values.iter().any(|it| it.as_bytes() == value)
        };
        let mentions = |words: &str| words.split(' ').any(|word| name.contains(word));
        match (section, name) {
            ("remote" | "submodule" | "lfs", "url" | "pushurl") => url_effect(value),
            ("branch", "remote" | "pushremote")
            | ("remote", "pushdefault")
            | ("extensions", "partialclone") => match url_effect(value) {
                _ if value == b"." => Effect::Inert,
                Effect::LocalUrl => Effect::RemoteName,
                other => other,
            },
            ("remote", "promisor" | "partialclonefilter") => Effect::Promisor,
            ("core", "worktree") => Effect::WorkTree,
            ("submodule", "update") if !value.starts_with(b"!") => Effect::Inert,
            _ if INERT.iter().any(is_listed) || LFS_FILTER.iter().any(is_lfs) => Effect::Inert,
            // Even `1` is a path.
            _ if mentions("path dir file template") && !name.ends_with("mode") => Effect::Runs,
            _ if is_number_or_switch(value) => Effect::Unlisted,
            // Editors and hosts keep notes on each branch.
            ("branch", _) if name != "mergeoptions" => Effect::Unlisted,
            _ if among(GITS_SECTIONS, section) || mentions("cmd command exec helper hook program") => {
                Effect::Runs
            }
            _ => Effect::Unlisted,
        }
    }
}

fn is_number_or_switch(value: &[u8]) -> bool {
    let is_switch = |word: &&str| value.eq_ignore_ascii_case(word.as_bytes());
    value.iter().all(u8::is_ascii_digit) || ["true", "false", "yes", "no", "on", "off"].iter().any(is_switch)
}

fn url_effect(url: &[u8]) -> Effect {
    let Some(colon) = url.iter().position(|byte| *byte == b':') else { return Effect::LocalUrl };
    match url.split_at(colon) {
        (before, _) if before.is_empty() || before.contains(&b'/') => Effect::LocalUrl,
        (b"file", [_, b'/', b'/', ..]) => Effect::LocalUrl,
        // It would be an option of ssh's.
        ([b'-', ..], _) | (_, [_, b'/', b'/', b'-', ..]) => Effect::Runs,
        (b"https" | b"http" | b"ssh" | b"git+ssh" | b"git", [_, b'/', b'/', ..]) => Effect::Inert,
        // Each of these names a remote helper.
        (_, [_, b':', ..] | [_, b'/', b'/', ..]) => Effect::Runs,
        // As for scp.
        _ => Effect::Inert,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_judged_by_its_key_and_its_value() {
        let cases = [
            (
                Effect::Inert,
                "core.bare=false remote.a.b.url=https://h/r remote.a.url=me@h:r branch.x.remote=.",
            ),
            (
                Effect::Inert,
                "submodule.a.update=rebase lfs.https://h/r.access=basic filter.lfs.required=true",
            ),
            (
                Effect::LocalUrl,
                "remote.a.url=/r remote.a.pushurl=r remote.a.url=./a:b submodule.a.url=file:///r",
            ),
            (Effect::RemoteName, "branch.x.remote=origin remote.pushdefault=./r extensions.partialclone=r"),
            (Effect::Unlisted, "http.sslverify=false core.fsmonitor=true myapp.colour=red branch.x.note=y"),
            (
                Effect::Runs,
                "core.fsmonitor=x core.hookspath=1 include.path=true filter.lfs.clean=x alias.a=!b",
            ),
            (Effect::Runs, "remote.a.url=ext::sh remote.a.url=x://h remote.a.url=-o:r remote.a.uploadpack=x"),
            (Effect::Runs, "branch.x.mergeoptions=-sx submodule.a.update=!x pull.twohead=x new.command=x"),
        ];
        for (effect, settings) in cases {
            for (key, value) in settings.split(' ').map(|it| it.split_once('=').unwrap()) {
                let setting = Setting { key: key.into(), value: value.into(), span: 0..0 };
                assert_eq!(setting.effect(), effect, "{key}={value}");
            }
        }
    }
}
