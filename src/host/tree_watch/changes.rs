//! What a watch tells a scan.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

/// The paths that may have changed, each with all that is below it.
#[derive(Default)]
pub(crate) struct Changes {
    /// Has each directory that leads to one. With each name is whether it was merely opened.
    names: HashMap<PathBuf, HashMap<OsString, bool>>,
    /// Directories that must be listed again, although what is in them may be as it was.
    touched: Vec<PathBuf>,
}

impl Changes {
    pub fn add(&mut self, path: &Path) {
        self.insert(path, false);
    }

    pub(super) fn add_opened(&mut self, path: &Path) {
        self.insert(path, true);
    }

    pub(super) fn add_touched(&mut self, directory: &Path) {
        self.lead_into(directory);
        self.touched.push(directory.into());
    }

    fn lead_into(&mut self, directory: &Path) {
        if !self.reach_into(directory) {
            directory.ancestors().for_each(|outer| _ = self.names.entry(outer.into()).or_default());
        }
    }

    fn insert(&mut self, path: &Path, is_only_opened: bool) {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return };
        self.lead_into(parent);
        if let Some(names) = self.names.get_mut(parent) {
            *names.entry(name.into()).or_insert(true) &= is_only_opened;
        }
    }

    pub fn include(&self, directory: &Path, name: &OsStr) -> bool {
        self.names.get(directory).is_some_and(|names| names.contains_key(name))
    }

    /// Such a file is still watched, if it was, and need not be added again.
    pub fn is_only_opened(&self, directory: &Path, name: &OsStr) -> bool {
        self.names.get(directory).and_then(|names| names.get(name)) == Some(&true)
    }

    pub fn reach_into(&self, directory: &Path) -> bool {
        self.names.contains_key(directory)
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        let named = self.names.iter().flat_map(|(outer, names)| names.keys().map(move |it| outer.join(it)));
        named.chain(self.touched.iter().cloned())
    }
}
