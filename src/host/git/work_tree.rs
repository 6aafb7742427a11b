//! A work tree as the host's git would see it: its directories, its settings and its index.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use gix_ignore::glob::wildmatch;
use gix_ignore::glob::wildmatch::Mode;

use super::config::Setting;
use super::index::{Index, Tracked};
use super::{config, git_directory, read_pointer};
use crate::host::{directory_from, read_bounded};
use crate::policy::paths;

/// Git's own limits.
const MAX_INCLUDE_DEPTH: usize = 10;
const MAX_ALTERNATE_DEPTH: usize = 5;
/// Includes can multiply at each level.
const MAX_CONFIG_FILES: usize = 100;
const MAX_ALTERNATES: usize = 100;

#[derive(Default)]
pub(crate) struct WorkTree {
    top: PathBuf,
    /// The directory with `HEAD` and the index, and the one with what all work trees share.
    directories: Option<(PathBuf, PathBuf)>,
}

/// Of a work tree's settings, those that decide what git ignores.
#[derive(Default)]
pub(crate) struct IgnoreSettings {
    /// The repository's ignore file and the user's, in order of precedence.
    pub files: Vec<PathBuf>,
    pub ignores_case: bool,
}

impl WorkTree {
    /// `top` need have no repository.
    pub fn at(top: &Path) -> Self {
        let directories = git_directory(top).map(|directory| {
            let common = read_pointer(&directory.join("commondir"), "").and_then(|it| paths::real(&it).ok());
            (directory.clone(), common.unwrap_or(directory))
        });
        Self { top: top.into(), directories }
    }

    /// The top of the work tree that a directory is in, or else that directory.
    pub fn top_of(directory: &Path) -> &Path {
        directory.ancestors().find(|it| it.join(".git").exists()).unwrap_or(directory)
    }

    pub fn directory(&self) -> Option<&Path> {
        self.directories.as_ref().map(|it| it.0.as_path())
    }

    pub fn common(&self) -> Option<&Path> {
        self.directories.as_ref().map(|it| it.1.as_path())
    }

    /// `None` if it has an index that cannot be read.
    pub fn tracked(&self) -> Option<Tracked> {
        let Some((directory, common)) = &self.directories else { return Some(Tracked::default()) };
        let config = config::File::read(&common.join("config"));
        let is_long = config.values("extensions.objectformat").last().is_some_and(|it| it == "sha256");
        Index::read(directory, if is_long { 32 } else { 20 })?.tracked()
    }

    /// The system's and the user's settings, and the files that they come from, or would.
    pub(super) fn user_settings(&self) -> (Vec<Setting>, Vec<PathBuf>) {
        let mut files = Vec::new();
        if !env::var_os("GIT_CONFIG_NOSYSTEM").is_some_and(|it| !it.is_empty() && is_true(&it)) {
            files.push(env::var_os("GIT_CONFIG_SYSTEM").map_or("/etc/gitconfig".into(), PathBuf::from));
        }
        match env::var_os("GIT_CONFIG_GLOBAL") {
            Some(file) => files.push(file.into()),
            None => {
                files.extend(user_config_directory().map(|it| it.join("config")));
                files.extend(paths::home().map(|home| home.join(".gitconfig")));
            }
        }
        let (mut settings, mut sources) = Default::default();
        files.iter().for_each(|file| self.read_config(file, 0, &mut settings, &mut sources));
        (settings, sources)
    }

    /// The repository's.
    pub(super) fn own_settings(&self) -> Vec<Setting> {
        let (mut settings, mut sources) = Default::default();
        if let Some((directory, common)) = &self.directories {
            for file in [common.join("config"), directory.join("config.worktree")] {
                self.read_config(&file, 0, &mut settings, &mut sources);
            }
        }
        settings
    }

    pub fn ignore_settings(&self) -> IgnoreSettings {
        let settings = self.user_settings().0.into_iter().chain(self.own_settings());
        let settings = settings.map(|it| (it.key, OsString::from_vec(it.value)));
        let (mut named, mut ignores_case) = (user_config_directory().map(|it| it.join("ignore")), false);
        for (key, value) in settings.chain(variable_settings()) {
            match key.as_str() {
                "core.excludesfile" => named = Some(self.top.join(paths::expand_home(value.as_ref()))),
                "core.ignorecase" => ignores_case = is_true(&value),
                _ => {}
            }
        }
        let files = self.common().map(|it| it.join("info/exclude")).into_iter().chain(named).collect();
        IgnoreSettings { files, ignores_case }
    }

    /// Adds the settings of a file, and of what it includes, in git's order. A sandbox may have written the
    /// file, so every include is read with the same bounds.
    fn read_config(
        &self,
        path: &Path,
        depth: usize,
        settings: &mut Vec<Setting>,
        sources: &mut Vec<PathBuf>,
    ) {
        if depth > MAX_INCLUDE_DEPTH || sources.len() >= MAX_CONFIG_FILES {
            return;
        }
        sources.push(path.into());
        for setting in config::File::read(path).settings {
            let condition = setting.key.strip_prefix("includeif.").and_then(|it| it.strip_suffix(".path"));
            if setting.key == "include.path"
                || condition.is_some_and(|it| sources.len() < MAX_CONFIG_FILES && self.meets(it, path))
            {
                let included = path.with_file_name("").join(paths::expand_home(setting.path()));
                self.read_config(&included, depth + 1, settings, sources);
            }
            settings.push(setting);
        }
    }

    /// Whether the condition of an `includeIf` in this `file` holds.
    fn meets(&self, condition: &str, file: &Path) -> bool {
        let (Some((directory, common)), Some((kind, pattern))) =
            (&self.directories, condition.split_once(':'))
        else {
            return false;
        };
        let case = if kind == "gitdir/i" { Mode::IGNORE_CASE } else { Mode::empty() };
        let matches = |pattern: &[u8], text: &[u8]| {
            wildmatch(pattern.into(), text.into(), case | Mode::NO_MATCH_SLASH_LITERAL)
        };
        let widened = format!("{pattern}{}", if pattern.ends_with('/') { "**" } else { "" });
        match (kind, pattern.strip_prefix("remote.*.url:")) {
            ("gitdir" | "gitdir/i", _) => {
                let real = |path: &Path| paths::resolve_partly(path).0.real;
                let pattern = match widened.split_once('/') {
                    Some(("", _)) => widened.into(),
                    Some((".", rest)) => real(file).with_file_name("").join(rest),
                    Some(("~", rest)) => real(&paths::home().unwrap_or_default()).join(rest),
                    _ => Path::new("**").join(widened),
                };
                matches(pattern.as_os_str().as_bytes(), directory.as_os_str().as_bytes())
            }
            ("onbranch", _) => read_bounded(&directory.join("HEAD"), 8192).is_some_and(|head| {
                let branch = head.trim_ascii().strip_prefix(b"ref: refs/heads/");
                branch.is_some_and(|branch| matches(widened.as_bytes(), branch))
            }),
            ("hasconfig", Some(pattern)) => {
                config::File::read(&common.join("config")).settings.iter().any(|it| {
                    it.key.starts_with("remote.")
                        && it.key.ends_with(".url")
                        && matches(pattern.as_bytes(), &it.value)
                })
            }
            _ => false,
        }
    }

    /// The other repositories' object directories that it borrows from, as after `git clone --shared`.
    /// A sandbox can write this list, so it must never decide what is granted.
    pub fn borrowed_objects(&self) -> Vec<PathBuf> {
        let (mut found, mut level) = (Vec::new(), Vec::from_iter(self.common().map(|it| it.join("objects"))));
        for _ in 0..=MAX_ALTERNATE_DEPTH {
            for objects in std::mem::take(&mut level) {
                let list = read_bounded(&objects.join("info/alternates"), 1 << 20).unwrap_or_default();
                let lines = list.split(|byte| *byte == b'\n').filter(|it| !matches!(it, [] | [b'#', ..]));
                for line in lines.take(MAX_ALTERNATES) {
                    let Ok(other) = paths::real(&objects.join(OsStr::from_bytes(line))) else { continue };
                    if other.join("pack").is_dir() && !found.contains(&other) && found.len() < MAX_ALTERNATES
                    {
                        found.push(other.clone());
                        level.push(other);
                    }
                }
            }
        }
        found
    }
}

pub(super) fn user_config_directory() -> Option<PathBuf> {
    Some(directory_from("XDG_CONFIG_HOME", &paths::home()?, ".config").join("git"))
}

/// A key without a value is true.
pub(super) fn is_true(value: &OsStr) -> bool {
    !["false", "no", "off", "0"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

/// Those of `GIT_CONFIG_COUNT`, with their keys in lower case.
fn variable_settings() -> impl Iterator<Item = (String, OsString)> {
    let count = env::var("GIT_CONFIG_COUNT").ok().and_then(|it| it.parse().ok()).unwrap_or(0u32);
    (0..count).map_while(|number| {
        let key = env::var(format!("GIT_CONFIG_KEY_{number}")).ok()?.to_lowercase();
        Some((key, env::var_os(format!("GIT_CONFIG_VALUE_{number}"))?))
    })
}
