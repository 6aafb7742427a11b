//! The hosts that the operator has allowed or denied for a workspace, for good. Each is an empty file in the store, so
//! that several processes can add and remove them without a lock.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use super::children;
use super::store::Store;
use crate::error::{Error, Result};
use crate::policy::network::Rule;

/// Starts the name of a denial's file. No rule has it.
const DENIED: char = '!';

#[derive(Default)]
pub(crate) struct Saved {
    pub allowed: Vec<Rule>,
    pub denied: Vec<Rule>,
}

/// What cannot be read allows nothing.
pub(crate) fn load(workspace: &Path) -> Saved {
    let Ok(store) = Store::locate() else { return Saved::default() };
    let mut files: Vec<_> = children(&store.hosts_of(workspace)).collect();
    files.sort();
    let mut saved = Saved::default();
    for name in files.iter().filter_map(|file| file.file_name()?.to_str()) {
        match name.strip_prefix(DENIED) {
            Some(rule) => saved.denied.extend(rule.parse::<Rule>().ok()),
            None => saved.allowed.extend(name.parse::<Rule>().ok()),
        }
    }
    saved
}

pub(crate) fn allow(workspace: &Path, rule: &Rule) -> Result<()> {
    replace(workspace, &format!("{DENIED}{rule}"), &rule.to_string())
}

pub(crate) fn deny(workspace: &Path, rule: &Rule) -> Result<()> {
    replace(workspace, &rule.to_string(), &format!("{DENIED}{rule}"))
}

fn replace(workspace: &Path, old: &str, new: &str) -> Result<()> {
    let store = Store::locate()?;
    let directory = store.lease(store.hosts_of(workspace))?;
    let (old, new) = (directory.path.join(old), directory.path.join(new));
    match fs::remove_file(&old) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(Error::io(format!("remove {}", old.display()), error))
        }
        _ => fs::write(&new, "").map_err(|error| Error::io(format!("write {}", new.display()), error)),
    }
}
