//! The user's own git settings, and those of them that apply inside.
//!
//! What decides the contents of a commit is carried over, and so are plain preferences. The rest stays outside,
//! since it may hold tokens.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::config::{self, put_setting};
use super::settings::Effect;
use super::survey::HOOKS;
use super::work_tree::{WorkTree, is_true, user_config_directory};
use crate::host::{read_bounded, ssh};
use crate::policy::paths::{self, Resolved, Untrusted};

const IDENTITY: [&str; 6] =
    ["user.name", "user.email", "author.name", "author.email", "committer.name", "committer.email"];
const CARRIED: &str = "user.useconfigonly init.defaultbranch core.autocrlf core.eol core.safecrlf core.commentchar \
    core.whitespace apply.whitespace commit.cleanup i18n.commitencoding merge.renormalize";
/// Of these sections, every setting that is known to run nothing comes along.
const PREFERENCE_SECTIONS: &str =
    "advice branch checkout diff fetch grep lfs log merge pull push rebase rerere stash status submodule";
/// Carried where the user signs with ssh, and the sandbox has their agent.
const SIGNING: &str = "gpg.format commit.gpgsign tag.gpgsign tag.forcesignannotated push.gpgsign \
    gpg.ssh.defaultkeycommand";
/// These name programs, which then run in the sandbox.
const CARRIED_SECTIONS: [&str; 3] = ["filter", "hook", "trailer"];
/// Each key that names a file of patterns, and that file's usual name.
const PATTERN_FILES: [(&str, &str); 2] =
    [("core.excludesfile", "ignore"), ("core.attributesfile", "attributes")];

/// The system's and the user's settings, as they apply to one work tree.
#[derive(Clone, Default)]
pub(crate) struct UserConfig {
    merged: config::File,
    /// The files that they come from, or would.
    pub(super) sources: Vec<PathBuf>,
    /// The repository's own filters.
    local_filters: Vec<config::Setting>,
}

/// What a sandbox needs of the host for the user's hooks to run.
#[derive(Default)]
pub(crate) struct Hooks {
    /// The value for `core.hooksPath`, with the host's paths.
    pub directory: Option<PathBuf>,
    /// A directory comes before the files that its links lead to.
    pub shown: Vec<Resolved>,
}

/// Keys and values for the sandbox's config.
pub(crate) type GitSettings = Vec<(String, OsString)>;

impl UserConfig {
    pub fn read(tree: &WorkTree) -> Self {
        let (settings, sources) = tree.user_settings();
        let mut local_filters = tree.own_settings();
        local_filters.retain(|it| it.section() == "filter");
        Self { merged: config::File { settings }, sources, local_filters }
    }

    pub(super) fn values(&self, key: &str) -> impl Iterator<Item = &OsStr> {
        self.merged.values(key).last().into_iter()
    }

    fn path(&self, key: &str) -> Option<PathBuf> {
        self.values(key).next().map(|path| paths::expand_home(Path::new(path)))
    }

    /// A config that a sandbox could have written must not decide what a sandbox sees.
    fn is_trusted(&self, untrusted: &Untrusted) -> bool {
        self.sources.iter().all(|source| !untrusted.contains(&paths::resolve_partly(source).0.real))
    }

    pub fn signs_commits(&self) -> bool {
        self.values("commit.gpgsign").any(is_true)
    }

    /// A config file, or a file that a credential helper's command names, that a sandbox could change.
    pub fn writable_by_sandbox(&self, untrusted: &Untrusted) -> Option<PathBuf> {
        let is_helper = |it: &&config::Setting| it.section() == "credential" && it.name() == "helper";
        let named = self.merged.settings.iter().filter(is_helper).flat_map(|helper| {
            let command = String::from_utf8_lossy(&helper.value).replace("$HOME/", "~/");
            let words = command.split([' ', '\t', '!', '=', ';', '"', '\'']);
            Vec::from_iter(words.map(|word| paths::expand_home(word.as_ref())).filter(|it| it.is_absolute()))
        });
        self.sources.iter().cloned().chain(named).find(|path| {
            let resolved = paths::resolve_partly(path).0;
            untrusted.contains(&resolved.real) || untrusted.planted_link(&resolved).is_some()
        })
    }

    /// With these, git signs through the ssh agent.
    ///
    /// `None` unless the user signs with ssh, and with a key whose public half can be found. `gpg.ssh.program`
    /// stays outside, since `ssh-keygen` signs with any agent.
    pub fn ssh_signing(&self, seeds: &mut ssh::Seeds<'_>, untrusted: &Untrusted) -> Option<GitSettings> {
        self.values("gpg.format").next().filter(|it| *it == "ssh" && self.is_trusted(untrusted))?;
        let carried = |key: &str| Some((key.to_owned(), self.values(key).next()?.to_owned()));
        let mut settings = Vec::from_iter(SIGNING.split_whitespace().filter_map(carried));
        if let Some(key) = self.values("user.signingkey").next() {
            settings.push(("user.signingkey".into(), seeds.add_signing_key(key.to_str()?)?.into()));
        }
        for key in ["gpg.ssh.allowedsignersfile", "gpg.ssh.revocationfile"] {
            // One that cannot be copied may be in the workspace, where git finds it by the same name.
            let copy = self.path(key).and_then(|path| seeds.add_key_list(&path));
            settings.extend(copy.map(|path| (key.into(), path.into())).or_else(|| carried(key)));
        }
        Some(settings)
    }

    pub fn hooks(&self, untrusted: &Untrusted) -> Hooks {
        let Some(named) = self.path("core.hookspath") else { return Hooks::default() };
        let Some(directory) =
            untrusted.trusted(&named).filter(|it| it.is_directory && self.is_trusted(untrusted))
        else {
            return Hooks { directory: Some(named), shown: Vec::new() };
        };
        let hooks = HOOKS.split_whitespace().filter_map(|name| untrusted.trusted(&directory.real.join(name)));
        let mut shown: Vec<Resolved> = hooks.filter(|hook| !hook.is_directory).collect();
        // Hooks call their neighbours, but a directory such as the home holds more than that.
        let is_for_hooks =
            directory.real.file_name().is_some_and(|it| it.to_string_lossy().to_lowercase().contains("hook"));
        if is_for_hooks {
            shown.retain(|hook| !hook.real.starts_with(&directory.real));
            shown.insert(0, directory.clone());
        }
        Hooks { directory: Some(directory.real), shown }
    }

    /// The programs and scripts that the carried settings start. Their other arguments may be keys.
    pub fn programs(&self, untrusted: &Untrusted) -> Vec<PathBuf> {
        const SCRIPTS: [&str; 5] = [".sh", ".py", ".js", ".pl", ".rb"];
        let path = env::var_os("PATH").unwrap_or_default();
        let (mut sought, mut programs) = (BTreeSet::new(), Vec::new());
        let starts_one = |it: &&config::Setting| {
            is_program_setting(it)
                && matches!(it.name(), "clean" | "smudge" | "process" | "driver" | "command" | "cmd")
        };
        for setting in self.merged.settings.iter().filter(starts_one) {
            let command = String::from_utf8_lossy(&setting.value).replace("$HOME/", "~/");
            let mut words = command.split_whitespace().map(|word| word.trim_matches(['"', '\'']));
            let (first, second) =
                (words.next(), words.next().filter(|it| SCRIPTS.iter().any(|end| it.ends_with(end))));
            for word in first.into_iter().chain(second).map(|word| paths::expand_home(Path::new(word))) {
                if !sought.insert(word.clone()) {
                    continue;
                }
                let mut candidates = env::split_paths(&path).map(|directory| directory.join(&word));
                programs.extend(candidates.find(|it| it.is_file()).filter(|it| !programs.contains(it)));
            }
        }
        programs.retain(|_| self.is_trusted(untrusted));
        programs
    }

    /// Files for the sandbox's home, so that its commits are what the user's would be. `hooks` is the
    /// directory of hooks as the sandbox sees it.
    pub fn seeds(
        &self,
        untrusted: &Untrusted,
        hooks: Option<&Path>,
        partial_view: bool,
        credentials: &GitSettings,
    ) -> Vec<(PathBuf, Vec<u8>)> {
        let mut config = b"# Written by Tideyard at each start. Put changes in ~/.gitconfig.\n".to_vec();
        for key in IDENTITY.into_iter().chain(CARRIED.split_whitespace()) {
            let variable = env::var_os(format!("GIT_{}", key.replace('.', "_").to_uppercase()));
            let value = variable.as_deref().filter(|_| IDENTITY.contains(&key)).or(self.values(key).next());
            value.iter().for_each(|value| put_setting(key, value.as_bytes(), &mut config));
        }
        credentials.iter().for_each(|(key, value)| put_setting(key, value.as_bytes(), &mut config));
        let carried = self.merged.settings.iter().filter(|it| is_preference(it) || is_program_setting(it));
        carried.for_each(|it| put_setting(&it.key, &it.value, &mut config));
        self.require_filters(&mut config);
        hooks.iter().for_each(|path| put_setting("core.hooksPath", path.as_os_str().as_bytes(), &mut config));
        // A granted repository may seem another user's, and whatever it runs, it runs in the sandbox.
        put_setting("safe.directory", b"*", &mut config);
        put_setting("gc.worktreePruneExpire", b"never", &mut config);
        // The guest hears of each call that makes or removes a name, and the usual way takes two.
        put_setting("core.createObject", b"rename", &mut config);
        if partial_view {
            // Housekeeping that cannot see the other worktrees would take their objects for garbage.
            put_setting("gc.auto", b"0", &mut config);
            put_setting("maintenance.auto", b"false", &mut config);
        }
        let mut seeds = Vec::new();
        for (key, name) in PATTERN_FILES {
            let named = self.path(key).filter(|_| self.is_trusted(untrusted));
            let file = named.or_else(|| Some(user_config_directory()?.join(name)));
            let file = file.and_then(|file| untrusted.trusted(&file));
            match file.and_then(|file| read_bounded(&file.real, config::MAX_BYTES)) {
                Some(patterns) => seeds.push((Path::new(".config/git").join(name), patterns)),
                // The home may still have a copy of one that the user has removed.
                None => put_setting(key, b"/dev/null", &mut config),
            }
        }
        seeds.push((".config/git/config".into(), config));
        seeds
    }

    /// Where a filter's program is missing, git would otherwise commit the file as it is.
    fn require_filters(&self, config: &mut Vec<u8>) {
        let mut filters = BTreeMap::<&str, Vec<&str>>::new();
        let settings = self.merged.settings.iter().chain(&self.local_filters);
        for setting in settings.filter(|it| it.section() == "filter" && !it.value.is_empty()) {
            filters.entry(setting.subsection().unwrap_or_default()).or_default().push(setting.name());
        }
        for (filter, names) in
            filters.iter().filter(|it| it.1.contains(&"clean") || it.1.contains(&"process"))
        {
            put_setting(&format!("filter.{filter}.required"), b"true", config);
            if !names.contains(&"smudge") && !names.contains(&"process") {
                put_setting(&format!("filter.{filter}.smudge"), b"cat", config);
            }
        }
    }
}

/// Changes what a command does, and has no room for a token, as a URL or a shell command has.
fn is_preference(setting: &config::Setting) -> bool {
    let value = String::from_utf8_lossy(&setting.value);
    match setting.section() {
        _ if setting.subsection().is_some() || value.contains("://") => false,
        // Options before the command, as in `-c http.extraHeader=...`, can set anything.
        "alias" => value.starts_with(|first: char| first.is_ascii_alphabetic()),
        section => {
            PREFERENCE_SECTIONS.split_whitespace().any(|it| it == section)
                && setting.effect() == Effect::Inert
        }
    }
}

fn is_program_setting(setting: &config::Setting) -> bool {
    CARRIED_SECTIONS.contains(&setting.section())
        || (setting.section() == "merge" && setting.subsection().is_some())
}
