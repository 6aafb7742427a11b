//! What a watch tells a scan.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

/// The paths that may have changed, each with all that is below it.
#[derive(Default)]
pub(crate) struct Changes(
    /// Has each directory that leads to one. With each name is whether it was merely opened.
    HashMap<PathBuf, HashMap<OsString, bool>>,
);

impl Changes {
    pub fn add(&mut self, path: &Path) {
        self.insert(path, false);
    }

    pub(super) fn add_opened(&mut self, path: &Path) {
        self.insert(path, true);
    }

    fn insert(&mut self, path: &Path, is_only_opened: bool) {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return };
        if !self.reach_into(parent) {
            parent.ancestors().for_each(|outer| _ = self.0.entry(outer.into()).or_default());
        }
        if let Some(names) = self.0.get_mut(parent) {
            *names.entry(name.into()).or_insert(true) &= is_only_opened;
        }
    }

    pub fn include(&self, directory: &Path, name: &OsStr) -> bool {
        self.0.get(directory).is_some_and(|names| names.contains_key(name))
    }

    /// Such a file is still watched, if it was, and need not be added again.
    pub fn is_only_opened(&self, directory: &Path, name: &OsStr) -> bool {
        self.0.get(directory).and_then(|names| names.get(name)) == Some(&true)
    }

    pub fn reach_into(&self, directory: &Path) -> bool {
        self.0.contains_key(directory)
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().flat_map(|(directory, names)| names.keys().map(move |name| directory.join(name)))
    }
}
