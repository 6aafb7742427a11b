//! The login that an agent has made inside a sandbox, which all of the user's workspaces share.
//!
//! It is one directory, and no set of copies: a refresh token works once, so agents that run side by side must find
//! the same file and the same lock. Sandboxes write both that directory and their homes, so no link is followed here.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, OFlags};

use crate::error::Result;
use crate::host::children;
use crate::host::confined::{kind, open_at};
use crate::host::store::{Store, remove_tree};
use crate::policy::agent::{Below, Login, Profile};
use crate::policy::network::PLACEHOLDER_PREFIX;

const MAX_BYTES: u64 = 1 << 20;

/// In the store's data directory.
pub(crate) fn directory_name(agent: &str) -> PathBuf {
    Path::new("logins").join(agent)
}

/// What a login's file is called in the shared directory.
pub(crate) fn shared_name(file: &Below) -> &OsStr {
    file.path().file_name().unwrap_or_default()
}

pub(super) fn exists(agent: &str, profile: &Profile) -> Result<bool> {
    let shared = Store::locate()?.data.join(directory_name(agent)).join("files");
    let mut files = profile.login.iter().flat_map(|it| &it.files);
    // Some agents log out by leaving `{}`.
    Ok(files.any(|it| {
        shared.join(shared_name(it)).symlink_metadata().is_ok_and(|it| it.is_file() && it.len() > 4)
    }))
}

/// Removes all but the login itself. Call it only while no sandbox has the directory.
pub(crate) fn remove_strays(shared: &Path, login: &Login) {
    let is_login = |path: &PathBuf| {
        login.files.iter().any(|it| path.file_name() == Some(shared_name(it)))
            && path.symlink_metadata().is_ok_and(|it| it.is_file())
    };
    for path in children(shared).filter(|it| !is_login(it)) {
        // `remove_tree` opens up only the directories below the top.
        if path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
            let _ = rustix::fs::chmod(&path, rustix::fs::Mode::RWXU);
        }
        let _ = remove_tree(&path);
    }
}

/// An agent may save a login by renaming a file over the link at `path`. That file is moved to `shared`, unless the
/// one there is newer, or it holds only a key's placeholder.
pub(crate) fn adopt(path: &Path, shared: &Path) -> io::Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    let opened = open_at(CWD, parent, OFlags::PATH).and_then(|(directory, _)| {
        let (file, status) = open_at(&directory, name.as_ref(), OFlags::NONBLOCK | OFlags::NOCTTY)?;
        Ok((directory, File::from(file), kind(&status)))
    });
    let Ok((directory, file, FileType::RegularFile)) = opened else { return Ok(()) };
    let (written, mut text) = (file.metadata()?.modified()?, Vec::new());
    file.take(MAX_BYTES).read_to_end(&mut text)?;
    let is_outdated = shared.symlink_metadata().and_then(|it| it.modified()).is_ok_and(|it| it > written);
    match is_outdated || memchr::memmem::find(&text, PLACEHOLDER_PREFIX.as_bytes()).is_some() {
        true => Ok(rustix::fs::unlinkat(&directory, name, rustix::fs::AtFlags::empty())?),
        false => Ok(rustix::fs::renameat(&directory, name, CWD, shared)?),
    }
}

/// After a sandbox that had a link at `path`. An agent logs out by removing that.
pub(crate) fn settle(path: &Path, shared: &Path) -> io::Result<()> {
    let is_missing = path.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
    match is_missing && path.parent().is_some_and(Path::is_dir) && shared.is_file() {
        true => std::fs::remove_file(shared),
        false => adopt(path, shared),
    }
}
