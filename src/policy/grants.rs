//! Checks the paths and volumes that an operator grants.

use std::path::{Path, PathBuf};

use super::Policy;
use super::paths::{self, Resolved};
use crate::error::{Error, Result, describe};

impl Policy {
    pub(super) fn refuse_planted_link(&self, resolved: &Resolved) -> Result<()> {
        self.untrusted().planted_link(resolved).map_or(Ok(()), |link| {
            Err(Error::invalid(format!(
                "{} is a link that a sandbox could have changed, so it is not followed; if {} is what you \
                 mean, name that path",
                link.path.display(),
                resolved.real.display()
            )))
        })
    }

    /// A link among the files that a sandbox can write gains it nothing.
    pub(super) fn refuse_link_out(&self, resolved: &Resolved) -> Result<()> {
        if self.untrusted().contains(&resolved.real) { Ok(()) } else { self.refuse_planted_link(resolved) }
    }

    pub(super) fn log_path(&self, path: &Path) -> Result<PathBuf> {
        let path = Path::new(".").join(paths::expand_home(path));
        let (Some(directory), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(Error::invalid(format!("--audit-log {}: name a file", path.display())));
        };
        self.refuse_planted_link(&paths::resolve_partly(&path).0)?;
        Ok(existing("--audit-log", directory)?.real.join(name))
    }
}

pub(super) fn existing(flag: &str, path: &Path) -> Result<Resolved> {
    paths::resolve(&paths::expand_home(path)).map_err(|error| {
        Error::invalid(format!("{flag} {}: {}; name a path that exists", path.display(), describe(&error)))
    })
}

pub(super) fn grant(flag: &str, path: &Path) -> Result<Resolved> {
    let root = existing(flag, path)?;
    let real = root.real.as_path();
    let refuse = |reason| Err(Error::invalid(format!("{flag} {}: {reason}", real.display())));
    if real == Path::new("/") {
        return refuse("the root directory cannot be granted; name the directories that are needed");
    }
    let is_kernel = ["/proc", "/dev"].iter().any(|tree| real.starts_with(tree))
        || (real.starts_with("/sys") && flag != "--readable-root");
    if is_kernel && !real.starts_with("/dev/shm") {
        return refuse(
            "devices and the kernel's own files cannot be granted; name an ordinary file or directory",
        );
    }
    Ok(root)
}

pub(super) fn workspace(path: &Path) -> Result<Resolved> {
    let root = grant("--workspace", path)?;
    let refuse = |reason| Err(Error::invalid(format!("--workspace {}: {reason}", root.real.display())));
    if !root.is_directory {
        return refuse("not a directory; name the project's directory");
    }
    if paths::home().is_some_and(|home| paths::resolve_partly(&home).0.real.starts_with(&root.real)) {
        return refuse(
            "the home directory and its ancestors cannot be a workspace, as they hold your keys and \
             start-up files; name a project's directory",
        );
    }
    Ok(root)
}

/// It becomes a directory's name in the store.
/// It admits the names that Tideyard itself gives to homes.
pub(super) fn home_name(name: &str) -> Result<String, &'static str> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    match is_plain && (1..=64).contains(&name.len()) && !name.starts_with(['.', '-']) {
        true => Ok(name.into()),
        false => {
            Err("a home's name is up to 64 letters, digits, dots, hyphens and underscores, and is not a path")
        }
    }
}

pub(super) fn volume_name(name: &str) -> Result<String, &'static str> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    match name.starts_with(|first: char| first.is_ascii_alphanumeric()) && is_plain && name.len() <= 64 {
        true => Ok(name.into()),
        false => Err(
            "a volume's name is up to 64 letters, digits, dots, hyphens and underscores, and is not a path",
        ),
    }
}
