//! The hosts that the operator has allowed for a workspace, for good. Each is an empty file in the store, so
//! that several processes can add and remove them without a lock.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use super::children;
use super::store::Store;
use crate::error::{Error, Result};
use crate::policy::network::Rule;

/// What cannot be read allows nothing.
pub(crate) fn load(workspace: &Path) -> Vec<Rule> {
    let Ok(store) = Store::locate() else { return Vec::new() };
    let mut files: Vec<_> = children(&store.hosts_of(workspace)).collect();
    files.sort();
    files.iter().filter_map(|file| file.file_name()?.to_str()?.parse().ok()).collect()
}

pub(crate) fn add(workspace: &Path, rule: &Rule) -> Result<()> {
    let store = Store::locate()?;
    let file = store.lease(store.hosts_of(workspace))?.path.join(rule.to_string());
    fs::write(&file, "").map_err(|error| Error::io(format!("write {}", file.display()), error))
}

pub(crate) fn remove(workspace: &Path, rule: &Rule) -> Result<()> {
    let file = Store::locate()?.hosts_of(workspace).join(rule.to_string());
    match fs::remove_file(&file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::invalid(format!(
            "{rule} is denied now, but is not among the workspace's saved hosts; `tideyard explain` lists them"
        ))),
        outcome => outcome.map_err(|error| Error::io(format!("remove {}", file.display()), error)),
    }
}
