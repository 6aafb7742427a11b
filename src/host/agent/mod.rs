//! What the user has of a coding agent on this host: its program, its keys, its settings and its skills.

pub(crate) mod document;
mod keys;
pub(crate) mod login;
mod named;
pub(crate) mod program;
mod prose;
pub(crate) mod providers;
pub(crate) mod scrub;
pub(crate) mod shown;

use std::env;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::toolchains::pattern::expand;
use crate::error::{Error, Result};
use crate::policy::agent::{Below, Profile};
use crate::policy::paths::{self, Untrusted};

/// Claude Code's `~/.claude.json` has grown to tens of megabytes on some machines.
const MAX_FILE_BYTES: u64 = 64 << 20;

/// The agent's files in the user's home. Each is named by the path that it has in a home where no variable moves it.
pub(crate) struct UserFiles<'a> {
    profile: &'a Profile,
    pub home: PathBuf,
    pub untrusted: Untrusted,
}

impl<'a> UserFiles<'a> {
    pub fn new(profile: &'a Profile, untrusted: Untrusted) -> Self {
        Self { profile, home: paths::home().unwrap_or_default(), untrusted }
    }

    /// The paths that a variable such as `CODEX_HOME` has moved, each with its place.
    pub fn moved(&self) -> impl Iterator<Item = (&'a Path, PathBuf)> {
        self.profile.moved.iter().filter_map(|(usual, place)| {
            let (variable, rest) = place.split_once('/').unwrap_or((place, ""));
            let top = env::var_os(variable.strip_prefix('$')?).filter(|it| !it.is_empty())?;
            let top = std::path::absolute(paths::expand_home(top.as_ref())).ok()?;
            Some((usual.path(), top.join(rest).components().collect()))
        })
    }

    pub fn place(&self, name: &Path) -> PathBuf {
        let below = |(usual, place): (&Path, PathBuf)| Some(place.join(name.strip_prefix(usual).ok()?));
        self.moved().find_map(below).map_or_else(|| self.home.join(name), |it| it.components().collect())
    }

    /// The names that match, where the last part may have a `*`. One without need not exist.
    pub fn matching(&self, pattern: &Below) -> Vec<PathBuf> {
        let (parent, last) = pattern.0.rsplit_once('/').unwrap_or(("", &pattern.0));
        let found = expand(&self.place(parent.as_ref()), last);
        let mut names =
            Vec::from_iter(found.iter().filter_map(|it| Some(Path::new(parent).join(it.file_name()?))));
        names.sort();
        names
    }

    /// `None` if it is missing, or a sandbox could have written it.
    pub fn read(&self, name: &Path) -> Result<Option<Value>> {
        let place = self.place(name);
        let Some(file) = self.untrusted.trusted(&place).filter(|it| !it.is_directory) else {
            return Ok(None);
        };
        let bytes = super::read_bounded(&file.real, MAX_FILE_BYTES);
        let parsed = bytes.ok_or("it cannot be read, or is larger than 64 MiB".into());
        parsed.and_then(|bytes| document::parse(name, &bytes)).map(Some).map_err(|cause| {
            Error::invalid(format!("{}: {cause}", place.display())).advise(
                "mend it or move it away, since keys cannot be taken out of a file that cannot be read",
            )
        })
    }

    /// `address` is `FILE`, or `FILE#PATH` for a setting in it.
    pub fn setting(&self, address: &str) -> Result<Option<Value>> {
        let (name, path) = address.split_once('#').unwrap_or((address, ""));
        Ok(self.read(name.as_ref())?.and_then(|it| document::find(&it, path.split_terminator('/')).cloned()))
    }
}
