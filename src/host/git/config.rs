//! Reads git's config files.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gix_config::file::{Metadata, includes, init};
use gix_config::path::interpolate;

use crate::host::{directory_from, read_bounded};
use crate::policy::paths::{self, Untrusted};

const MAX_CONFIG_BYTES: u64 = 4 << 20;
/// Of all keys together. Each repeats its section's name, so they can be far longer than their file.
const MAX_KEY_BYTES: usize = 16 << 20;

/// The user's settings that decide what a commit looks like.
const CARRIED_KEYS: &[&str] = &[
    "user.name",
    "user.email",
    "author.name",
    "author.email",
    "committer.name",
    "committer.email",
    "init.defaultbranch",
    "core.autocrlf",
    "core.eol",
    "pull.rebase",
];

/// One setting. The section and the name in its key are in lower case.
pub(super) struct Setting {
    pub key: String,
    pub value: Vec<u8>,
}

/// The settings of one file, without those that it includes.
#[derive(Default)]
pub(super) struct File {
    pub settings: Vec<Setting>,
    /// The file exists, but not all that it says is known.
    pub unreadable: bool,
}

impl File {
    pub fn read(path: &Path) -> Self {
        match parse(path) {
            Some(parsed) => Self::from_parsed(&parsed),
            None => Self { settings: Vec::new(), unreadable: path.exists() },
        }
    }

    fn from_parsed(parsed: &gix_config::File) -> Self {
        let (mut settings, mut key_bytes) = (Vec::new(), 0);
        for section in parsed.sections() {
            let mut prefix = section.header().name().to_string().to_lowercase();
            prefix.extend(section.header().subsection_name().map(|name| format!(".{name}")));
            for (name, value) in section.body() {
                let key = format!("{prefix}.{}", name.to_lowercase());
                key_bytes += key.len();
                if key_bytes > MAX_KEY_BYTES {
                    return Self { settings, unreadable: true };
                }
                settings.push(Setting { key, value: value.into() });
            }
        }
        Self { settings, unreadable: false }
    }

    pub fn values(&self, key: &str) -> impl Iterator<Item = &OsStr> {
        self.settings.iter().filter(move |it| it.key == key).map(|it| OsStr::from_bytes(&it.value))
    }

    /// Every file that it may include, whatever the condition.
    pub fn includes(&self) -> impl Iterator<Item = PathBuf> {
        let is_include =
            |key: &str| key == "include.path" || (key.starts_with("includeif.") && key.ends_with(".path"));
        let includes = self.settings.iter().filter(move |it| is_include(&it.key));
        includes.map(|it| paths::expand_home(Path::new(OsStr::from_bytes(&it.value))))
    }
}

/// Whether a config file with these contents is known to make git run nothing.
pub(crate) fn is_inert_config(text: &[u8]) -> bool {
    let options = init::Options { lossy: true, ..Default::default() };
    let parsed = gix_config::File::from_bytes_no_includes(text, Metadata::api(), options);
    parsed
        .map(|it| File::from_parsed(&it))
        .is_ok_and(|it| !it.unreadable && it.settings.iter().all(Setting::is_inert))
}

fn parse(path: &Path) -> Option<gix_config::File> {
    let metadata = Metadata::from(gix_config::Source::User).at(path);
    let options = init::Options { lossy: true, ..Default::default() };
    gix_config::File::from_bytes_no_includes(&read_bounded(path, MAX_CONFIG_BYTES)?, metadata, options).ok()
}

/// The user's own git settings, as they apply to one repository.
#[derive(Default)]
pub(crate) struct UserConfig {
    merged: File,
    /// The files that they came from.
    pub(super) sources: Vec<PathBuf>,
    default_ignore_file: PathBuf,
}

impl UserConfig {
    pub fn read(home: &Path, git_directory: Option<&Path>) -> Self {
        let directory = directory_from("XDG_CONFIG_HOME", home, ".config").join("git");
        let mut sources = match env::var_os("GIT_CONFIG_GLOBAL") {
            Some(path) => vec![path.into()],
            None => vec![directory.join("config"), home.join(".gitconfig")],
        };
        let follow = includes::Options::follow(
            interpolate::Context { home_dir: Some(home), ..Default::default() },
            includes::conditional::Context { git_dir: git_directory, branch_name: None },
        );
        let options = init::Options {
            includes: includes::Options { err_on_missing_config_path: false, ..follow },
            lossy: true,
            ignore_io_errors: true,
        };
        let mut merged = File::default();
        for mut parsed in sources.clone().iter().filter_map(|path| parse(path)) {
            // A broken include leaves the settings that were read up to it.
            let _ = parsed.resolve_includes_with_observer(options, |path| sources.push(path.to_owned()));
            merged.settings.extend(File::from_parsed(&parsed).settings);
        }
        Self { merged, sources, default_ignore_file: directory.join("ignore") }
    }

    pub(super) fn hooks_path(&self) -> Option<&OsStr> {
        self.merged.values("core.hookspath").last()
    }

    /// Files for the sandbox's home, so that commits are the user's and leave out what theirs would.
    /// The user's own config stays outside: it may hold tokens.
    pub fn seeds(&self, untrusted: &Untrusted, partial_view: bool) -> Vec<(PathBuf, Vec<u8>)> {
        let mut config = b"# Written by Tideyard at each start. Put changes in ~/.gitconfig.\n".to_vec();
        for key in CARRIED_KEYS {
            let variable = env::var_os(format!("GIT_{}", key.replace('.', "_").to_uppercase()));
            if let Some(value) = variable.as_deref().or(self.merged.values(key).last()) {
                put_setting(key, value.as_bytes(), &mut config);
            }
        }
        put_setting("gc.worktreePruneExpire", b"never", &mut config);
        if partial_view {
            // Housekeeping that cannot see the other worktrees would take their objects for garbage.
            put_setting("gc.auto", b"0", &mut config);
            put_setting("maintenance.auto", b"false", &mut config);
        }
        let named =
            self.merged.values("core.excludesfile").last().map(|path| paths::expand_home(Path::new(path)));
        let from_user =
            self.sources.iter().all(|source| !untrusted.contains(&paths::resolve_partly(source).0.real));
        let ignore =
            untrusted.trusted(named.filter(|_| from_user).as_ref().unwrap_or(&self.default_ignore_file));
        let ignore = ignore.and_then(|file| read_bounded(&file.real, MAX_CONFIG_BYTES));
        let mut seeds = vec![(".config/git/config".into(), config)];
        seeds.extend(ignore.map(|patterns| (".config/git/ignore".into(), patterns)));
        seeds
    }
}

fn put_setting(key: &str, value: &[u8], config: &mut Vec<u8>) {
    config.extend(format!("[{} = \"", key.replacen('.', "]\n\t", 1)).bytes());
    for byte in value {
        match byte {
            b'"' | b'\\' => config.extend([b'\\', *byte]),
            b'\n' => config.extend(b"\\n"),
            _ => config.push(*byte),
        }
    }
    config.extend(b"\"\n");
}

impl Setting {
    /// Whether the setting is known not to make git run a program or load another file. Git has far
    /// too many that do for a list of those to be safe.
    pub fn is_inert(&self) -> bool {
        let section = self.key.split('.').next().unwrap_or_default();
        let name = self.key.rsplit('.').next().unwrap_or_default();
        let among = |names: &str| names.split(' ').any(|known| known == name);
        match section {
            "user" | "author" | "committer" | "extensions" | "color" | "advice" | "index" | "pack"
            | "rerere" => true,
            "core" => among(
                "repositoryformatversion filemode bare logallrefupdates ignorecase precomposeunicode symlinks \
                 autocrlf safecrlf eol quotepath sparsecheckout sparsecheckoutcone untrackedcache worktree",
            ),
            "remote" | "submodule" if among("url pushurl") => {
                !self.value.windows(2).any(|pair| pair == b"::")
            }
            "remote" => among("fetch push tagopt prune promisor partialclonefilter pushdefault gh-resolved"),
            "submodule" => among("active branch"),
            "branch" => among("remote pushremote merge rebase description vscode-merge-base"),
            "init" => among("defaultbranch"),
            "commit" | "tag" => among("gpgsign"),
            "pull" | "push" | "fetch" => among("rebase ff default autosetupremote prune"),
            "gc" | "maintenance" => among("auto"),
            "lfs" => among("repositoryformatversion"),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &[u8]) -> File {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        File::read(file.path())
    }

    #[test]
    fn settings_that_run_programs_are_told_from_those_that_do_not() {
        let config = read(
            b"[Core]\nbare = false\nFSMonitor = x\n[remote \"a.b\"]\nurl = /r\npushurl = ext::sh\n[filter.x]\nclean = y\n",
        );
        let active: Vec<_> = config.settings.iter().filter(|it| !it.is_inert()).map(|it| &it.key).collect();
        assert_eq!(active, ["core.fsmonitor", "remote.a.b.pushurl", "filter.x.clean"]);
    }

    #[test]
    fn a_repeated_key_gives_each_value_once() {
        let config = read(b"[a]\nb = 1\nc\nB = \"2\" \\\n3\n");
        assert!(config.values("a.b").eq(["1", "2 3"]));
        assert!(config.values("a.c").eq([""]));
    }

    #[test]
    fn a_long_section_name_does_not_multiply_without_bound() {
        let config = read(format!("[a \"{}\"]\n{}", "x".repeat(1 << 16), "b = 1\n".repeat(1000)).as_bytes());
        assert!(config.unreadable && config.settings.len() << 16 <= MAX_KEY_BYTES);
    }

    #[test]
    fn a_name_with_quotes_survives_being_carried_over() {
        let (mut text, name) = (Vec::new(), "A \"B\" \\ ;#\né");
        put_setting("user.name", name.as_bytes(), &mut text);
        assert_eq!(read(&text).values("user.name").last(), Some(OsStr::new(name)));
    }
}
