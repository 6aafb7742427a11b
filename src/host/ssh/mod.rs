//! What a sandbox with `--ssh-agent` gets of the user's ssh files: public keys, known hosts and a part of the config.

mod config;
mod keys;

use std::path::{Path, PathBuf};

use super::{children, read_bounded};
use crate::error::{Error, Result};
use crate::policy::paths::{self, Untrusted};
pub(crate) use keys::Fields;

/// Where the copies go, in the sandbox's home.
const COPIES: &str = ".tideyard/ssh";
/// Of all copies together, which travel in one frame.
const MAX_BYTES: usize = 4 << 20;
const MAX_FILE_BYTES: u64 = 64 << 20;

/// The socket that `SSH_AUTH_SOCK` names. Its links are followed anew for each connection, as tmux users expect.
pub(crate) fn agent_socket(untrusted: &Untrusted) -> Result<PathBuf> {
    let refuse =
        |reason: String, remedy| Err(Error::invalid(format!("--ssh-agent: {reason}")).advise(remedy));
    let Some(path) = std::env::var_os("SSH_AUTH_SOCK").filter(|it| !it.is_empty()).map(PathBuf::from) else {
        return refuse(
            "SSH_AUTH_SOCK is not set".into(),
            "start ssh-agent, and pass that variable to Tideyard",
        );
    };
    if !path.is_absolute() || !path.exists() {
        return refuse(format!("there is no agent at {}", path.display()), "check `ssh-add -l` on the host");
    }
    // The sandbox could put a link to any other socket in its place.
    if untrusted.trusted(&path).is_none() {
        let reason = format!("{} lies where a sandbox can write", path.display());
        return refuse(reason, "grant less, or start the agent elsewhere with `ssh-agent -a`");
    }
    Ok(path)
}

/// Collects files for the sandbox's home. It reads none that a sandbox could have written.
pub(crate) struct Seeds<'a> {
    untrusted: &'a Untrusted,
    files: Vec<(PathBuf, Vec<u8>)>,
}

impl<'a> Seeds<'a> {
    pub fn new(untrusted: &'a Untrusted) -> Self {
        Self { untrusted, files: Vec::new() }
    }

    pub fn finish(self) -> Result<Vec<(PathBuf, Vec<u8>)>> {
        if self.files.iter().map(|(_, contents)| contents.len()).sum::<usize>() > MAX_BYTES {
            return Err(Error::invalid("--ssh-agent: your known hosts and ssh config take more than 4 MiB")
                .advise("remove the hosts that you no longer use"));
        }
        Ok(self.files)
    }

    /// Fills `~/.ssh`. The public keys keep their names, by which ssh and a repository's settings find them.
    pub fn add_ssh_directory(&mut self) {
        let directory = paths::expand_home("~/.ssh".as_ref());
        for file in children(&directory).filter(|it| it.extension().is_some_and(|it| it == "pub")) {
            let name = file.file_name().map(|name| Path::new(".ssh").join(name));
            self.files.extend(name.zip(self.public_key(&file).map(String::into_bytes)));
        }
        let config = config::for_sandbox(self, &directory);
        self.files.push((".ssh/config".into(), config.into()));
    }

    /// The file for a `user.signingKey`, which is a key, or names a public or a private one.
    pub fn add_signing_key(&mut self, setting: &str) -> Option<String> {
        let literal = keys::without_comment(setting.strip_prefix("key::").unwrap_or(setting));
        let key = literal.or_else(|| self.public_key(&paths::expand_home(setting.as_ref())))?;
        Some(self.add(key))
    }

    /// A copy of a list of keys, such as known hosts or allowed signers, or of a binary list of revoked ones.
    pub fn add_key_list(&mut self, path: &Path) -> Option<String> {
        let bytes = self.read(path)?;
        Some(match bytes.starts_with(b"SSHKRL\n\0") {
            true => self.add(bytes),
            false => self.add(keys::listed(&String::from_utf8_lossy(&bytes))),
        })
    }

    /// Returns its path, as ssh and git take it.
    fn add(&mut self, contents: impl Into<Vec<u8>>) -> String {
        let path = format!("{COPIES}/{}", self.files.len());
        self.files.push((path.clone().into(), contents.into()));
        format!("~/{path}")
    }

    fn public_key(&self, path: &Path) -> Option<String> {
        let listed = |path: &Path| self.read_text(path)?.lines().find_map(keys::without_comment);
        (listed(&path.with_added_extension("pub")).or_else(|| listed(path)))
            .or_else(|| keys::public_half(&self.read_text(path)?))
    }

    fn read(&self, path: &Path) -> Option<Vec<u8>> {
        read_bounded(&self.untrusted.trusted(path)?.real, MAX_FILE_BYTES)
    }

    fn read_text(&self, path: &Path) -> Option<String> {
        self.read(path).map(|bytes| String::from_utf8_lossy(&bytes).into())
    }
}
