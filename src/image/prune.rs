//! Lists the stored images, and removes them.
//!
//! An image that has lost its name to a newer one stays until `tideyard clean --images`. That removes nothing that is
//! in use, or that a paused sandbox needs.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::names::{NAMES, Pointer, STEPS};
use super::removal::Needed;
use super::store::{RECORDS, Record, failed, read_json, unless_missing};
use super::{Images, parse};
use crate::error::Result;
use crate::host::{all_children, children};
use crate::policy::image::reference::Reference;

/// One name of an image.
pub(crate) struct Listed {
    pub name: String,
    pub id: String,
    /// Of all its layers, which it may share with others.
    pub bytes: u64,
    pub stored_at: jiff::Timestamp,
    pub used_at: jiff::Timestamp,
}

#[derive(Default)]
pub(crate) struct Pruned {
    /// Names, as are the others.
    pub removed: Vec<String>,
    pub in_use: Vec<String>,
    /// Absent while a pull or a build is adding layers, when none can be told to be unused.
    pub freed_bytes: Option<u64>,
}

impl Images {
    /// By name. Listing is no use of an image.
    pub fn list(&self) -> Result<Vec<Listed>> {
        let mut all = Vec::new();
        for (_, Pointer { name, id, .. }) in self.pointers(NAMES)? {
            let Some(path) = self.record_of(&id) else { continue };
            let Some(record) = read_json::<Record>(&path)? else { continue };
            all.push(Listed {
                name,
                id,
                bytes: record.layers.iter().map(|layer| layer.bytes).sum(),
                stored_at: jiff::Timestamp::from_second(record.stored_at).unwrap_or_default(),
                used_at: last_use(&path).and_then(|time| time.try_into().ok()).unwrap_or_default(),
            });
        }
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    /// Takes a name away, or for an id all of its names. An image that is left with none goes too, or if it is in
    /// use, with a later sweep. Returns whether there was any such.
    pub fn remove(&self, reference: &str, needed: Needed<'_>) -> Result<bool> {
        let turn = self.turn_to_remove()?;
        let (names, reference) = (self.pointers(NAMES)?, self.in_full(reference)?);
        let reference = reference.as_str();
        let with = |name: &str| names.iter().find(|(_, it)| it.name == name);
        let named: Vec<_> = match (with(reference), parse(reference)) {
            (Some(exact), _) => vec![exact],
            (_, Ok(Reference::Id(id))) => names.iter().filter(|(_, it)| it.id == id).collect(),
            (_, Ok(Reference::Name(name))) => {
                with(&name.to_string()).or_else(|| with(&name.as_local()?.to_string())).into_iter().collect()
            }
            (_, Ok(Reference::Archive(archive))) => with(&archive.to_string()).into_iter().collect(),
            (_, Err(error)) => return Err(error),
        };
        let id = named.first().map_or(reference, |(_, it)| &it.id);
        let is_stored = id.starts_with("sha256:") && self.record_of(id).is_some();
        let is_unwanted = is_stored && names.iter().filter(|(_, it)| it.id == id).count() == named.len();
        if is_unwanted {
            self.mark_unwanted(id);
        }
        for (path, _) in &named {
            unless_missing(path, fs::remove_file(path))?;
        }
        self.remove_marked(&turn, is_unwanted.then_some(id), needed)?;
        drop(turn);
        self.remove_unused_layers()?;
        Ok(is_stored || !named.is_empty())
    }

    /// Removes the images that are not in use, and the builds' cached steps.
    pub fn prune(&self, unused_for: Option<Duration>, needed: Needed<'_>) -> Result<Pruned> {
        let is_old = |path: &PathBuf| {
            let age = last_use(path).and_then(|used| used.elapsed().ok()).unwrap_or_default();
            unused_for.is_none_or(|limit| age >= limit)
        };
        let old = Vec::from_iter(children(&self.root.join(RECORDS)).filter(is_old));
        let held = self.remove_records(&self.turn_to_remove()?, &old, needed)?;
        let mut pruned = Pruned::default();
        for kind in [NAMES, STEPS] {
            for (path, Pointer { name, id, .. }) in self.pointers(kind)? {
                let name = Some(name).filter(|_| kind == NAMES);
                match self.record_of(&id) {
                    Some(record) => pruned.in_use.extend(name.filter(|_| held.contains(&record))),
                    None => pruned.removed.extend(unless_missing(&path, fs::remove_file(&path))?.and(name)),
                }
            }
        }
        pruned.removed.sort();
        Ok(Pruned { freed_bytes: self.remove_unused_layers()?, ..pruned })
    }

    pub(super) fn pointers(&self, kind: &str) -> Result<Vec<(PathBuf, Pointer)>> {
        let read = |path: PathBuf| Some(read_json(&path).transpose()?.map(|pointer| (path, pointer)));
        let directory = self.root.join(kind);
        all_children(&directory)
            .map_err(|error| failed(&directory, error))?
            .into_iter()
            .filter_map(read)
            .collect()
    }

    pub(super) fn record_of(&self, id: &str) -> Option<PathBuf> {
        self.record_paths(id).into_iter().find(|path| path.exists())
    }
}

fn last_use(record: &Path) -> Option<SystemTime> {
    record.metadata().ok()?.modified().ok()
}
