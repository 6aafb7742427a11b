//! What in one file the host would run, and the same file without that.

use std::collections::HashSet;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use blake3::Hash;

use super::config::{self, Setting};
use super::formats::{self, Format, STATE_FILES};
use super::settings::Effect;
use crate::host::{clients, read_bounded};
use crate::policy::paths::{self, Untrusted};

/// In the name of a file that could only be set aside in its own directory.
pub(super) const QUARANTINED: &str = ".quarantined-";

/// What a file is to the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Config,
    Hook,
    State(Format),
    /// An editor or an agent starts what it names.
    ClientSettings,
    /// An agent's skill or command, of which only some parts run anything.
    Prompt,
    /// It does harm if it is a link.
    Link,
    /// The same, on the way to an agent's files.
    ClientLink,
    /// It sends git to a config that cannot be checked, or past the right one.
    Pointer,
    /// It runs nothing of a sandbox's, as far as is known, so it is only reported.
    Doubt(&'static str),
}

#[derive(Clone)]
pub(super) enum Contents {
    Text {
        text: Vec<u8>,
        mode: u32,
    },
    Link(PathBuf),
    /// Too large to read, or no regular file. Its inode and times stand for it.
    Unread(Vec<u8>),
}

/// One thing that would be run.
pub(super) struct Item {
    pub digest: Hash,
    pub what: String,
}

pub(super) struct Hazard<'a> {
    pub path: &'a Path,
    pub kind: Kind,
    pub contents: Contents,
    pub untrusted: &'a Untrusted,
}

impl Contents {
    pub fn read(path: &Path, metadata: &Metadata) -> Self {
        let text =
            || read_bounded(path, config::MAX_BYTES).map(|text| Self::Text { text, mode: metadata.mode() });
        let stamp = [metadata.ino() as i64, metadata.size() as i64, metadata.ctime(), metadata.ctime_nsec()];
        let read = if metadata.is_symlink() { path.read_link().ok().map(Self::Link) } else { text() };
        read.unwrap_or_else(|| Self::Unread(stamp.map(i64::to_ne_bytes).concat()))
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Text { text: bytes, .. } | Self::Unread(bytes) => bytes,
            Self::Link(target) => target.as_os_str().as_bytes(),
        }
    }
}

impl Hazard<'_> {
    pub fn items(&self) -> Vec<Item> {
        let whole = |what: &str| vec![self.item(what.into(), self.contents.bytes())];
        match (self.kind, &self.contents) {
            (Kind::Doubt(what), Contents::Unread(_)) => vec![self.item(what.into(), b"")],
            (Kind::Doubt(what), _) => whole(what),
            // With this one, `git init` tries whether links work.
            (_, Contents::Link(target)) if target == Path::new("testing") && !self.path.exists() => {
                Vec::new()
            }
            (_, Contents::Link(_)) => whole("a link"),
            (Kind::Link | Kind::ClientLink, _) => Vec::new(),
            // Its writer is not done yet.
            (_, Contents::Text { text, .. }) if text.is_empty() => Vec::new(),
            (Kind::Config, Contents::Text { text, .. }) => match config::File::parse(text) {
                Some(file) => file.settings.iter().filter_map(|it| self.setting_item(it)).collect(),
                None => whole("settings that could not be checked"),
            },
            (Kind::State(Format::Todo), Contents::Text { text, .. }) => {
                let item = |(_, command)| self.item("a command for `git rebase` to run".into(), command);
                formats::host_commands(text).map(item).collect()
            }
            (Kind::State(format), Contents::Text { text, .. }) if format.is_plain(text) => Vec::new(),
            (Kind::Hook, Contents::Text { text, .. }) if Format::LfsHook.is_plain(text) => Vec::new(),
            (Kind::Hook, _) => whole("a hook"),
            (Kind::Pointer, _) => whole("a pointer to another config"),
            (Kind::Prompt, Contents::Text { text, .. }) => {
                let is_opencodes = self.path.iter().any(|name| name == ".opencode");
                let parts = clients::active_parts(&String::from_utf8_lossy(text), is_opencodes);
                let what = "a command, a hook, a server or a permission in an agent's prompt";
                parts.iter().map(|part| self.item(what.into(), part.as_bytes())).collect()
            }
            (Kind::ClientSettings | Kind::Prompt, _) => {
                whole("settings from which an editor or an agent starts programs")
            }
            (Kind::Config | Kind::State(_), _) => whole("contents that git would not have written"),
        }
    }

    /// A hook counts as known in any directory, since a new worktree has copies of the tracked ones. So does a prompt.
    fn item(&self, what: String, contents: &[u8]) -> Item {
        let place = match (self.kind, &self.contents) {
            (Kind::Hook | Kind::Prompt, Contents::Text { .. }) => self.path.file_name().unwrap_or_default(),
            _ => self.path.as_os_str(),
        };
        Item { digest: blake3::hash(&[place.as_bytes(), what.as_bytes(), contents].join(&0)), what }
    }

    /// A remote on this machine is no hazard in itself: if a sandbox can write its hooks, they are watched too.
    fn setting_item(&self, setting: &Setting) -> Option<Item> {
        let runs = match setting.effect() {
            Effect::WorkTree => {
                let (tree, _) = paths::resolve_partly(&self.path.with_file_name("").join(setting.path()));
                !self.untrusted.contains(&tree.real)
                    || tree.real.iter().any(|name| name == ".git")
                    || tree.links.iter().any(|link| link.path.starts_with("/proc"))
            }
            effect => effect == Effect::Runs,
        };
        let what = || format!("the setting {:.80}", setting.key);
        runs.then(|| self.item(what(), &[setting.key.as_bytes(), &setting.value].join(&0)))
    }

    /// What to put in the file's place, if anything: itself without the `planted` items, or what the user
    /// had there `before`.
    pub fn without(&self, planted: &HashSet<Hash>, before: Option<&Contents>) -> Option<Contents> {
        let old = before.map_or(&[][..], Contents::bytes);
        let Contents::Text { text, mode } = &self.contents else { return before.cloned() };
        let text = match (self.kind, config::File::parse(text)) {
            (Kind::State(Format::Todo), _) => formats::confine_commands(text, old),
            (Kind::Config, Some(file)) => {
                let is_planted =
                    |it: &&Setting| self.setting_item(it).is_some_and(|it| planted.contains(&it.digest));
                let (removed, kept): (Vec<_>, Vec<_>) = file.settings.iter().partition(is_planted);
                let mut text = config::edit(text, removed.iter().map(|it| (*it, None)));
                let mut emptied: HashSet<&str> = removed.iter().map(|it| it.key.as_str()).collect();
                kept.iter().for_each(|it| _ = emptied.remove(it.key.as_str()));
                // The user's own value comes back, where the sandbox had overwritten it.
                for setting in config::File::parse(old).unwrap_or_default().settings {
                    if emptied.contains(setting.key.as_str()) {
                        config::put_setting(&setting.key, &setting.value, &mut text);
                    }
                }
                text
            }
            _ => return before.cloned(),
        };
        Some(Contents::Text { text, mode: *mode })
    }
}

/// Whether a file of this name in a git directory is known to run nothing, if it has these contents.
pub(crate) fn runs_nothing(path: &Path, text: &[u8]) -> bool {
    let state = STATE_FILES.iter().find(|(name, _)| path.ends_with(name)).map(|it| Kind::State(it.1));
    let config = (path.ends_with("config") || path.ends_with("config.worktree")).then_some(Kind::Config);
    let (contents, untrusted) = (Contents::Text { text: text.into(), mode: 0 }, &Untrusted(vec!["/".into()]));
    state.or(config).is_some_and(|kind| Hazard { path, kind, contents, untrusted }.items().is_empty())
}
