//! What a watch tells a scan.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

/// The paths that may have changed, each with all that is below it.
#[derive(Default)]
pub(crate) struct Changes(
    /// Has each directory that leads to one.
    HashMap<PathBuf, HashSet<OsString>>,
);

impl Changes {
    pub fn add(&mut self, path: &Path) {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return };
        if !self.reach_into(parent) {
            parent.ancestors().for_each(|outer| _ = self.0.entry(outer.into()).or_default());
        }
        if let Some(names) = self.0.get_mut(parent) {
            names.insert(name.into());
        }
    }

    pub fn include(&self, directory: &Path, name: &OsStr) -> bool {
        self.0.get(directory).is_some_and(|names| names.contains(name))
    }

    pub fn reach_into(&self, directory: &Path) -> bool {
        self.0.contains_key(directory)
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().flat_map(|(directory, names)| names.iter().map(move |name| directory.join(name)))
    }
}
