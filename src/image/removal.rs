//! Removes images and layers that are no longer wanted, now or as soon as that is safe.
//!
//! The wish is written down first, as the empty file `unwanted/ID`, so that it outlasts a kill, and whoever is using
//! the image at that moment. A new image has that mark too, until it is named or kept. A sweep removes each marked
//! image that nobody holds and nothing needs, and the mark goes with the layers.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::names::NAMES;
use super::store::{Flock, LAYERS, RECORDS, Record, failed, read_json, unless_missing};
use super::{Image, Images, Layer};
use crate::error::Result;
use crate::host::ids::IdMap;
use crate::host::store::make_private;
use crate::host::{all_children, children, random_hex};

const UNWANTED: &str = "unwanted";
/// Each takes a descriptor.
const LOCKED_AT_ONCE: usize = 256;

/// Lists the ids of the images that must stay although nobody holds them, as those of paused sandboxes. Whoever
/// adds to that list holds the image meanwhile.
pub(crate) type Needed<'a> = &'a dyn Fn() -> Result<BTreeSet<String>>;

/// Layers that no record lists yet are safe from removal while this lives.
pub(super) struct Writing {
    images: Images,
    lock: Option<Flock>,
}

impl Drop for Writing {
    fn drop(&mut self) {
        self.lock = None;
        // A removal may have found us in its way. After a failure, the next sweep tries again.
        let _ = self.images.finish_removals();
    }
}

fn mark_path(root: &Path, id: &str) -> PathBuf {
    root.join(UNWANTED).join(id.trim_start_matches("sha256:"))
}

/// Of a mark or a record.
fn id_of(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    format!("sha256:{}", name.split('-').next().unwrap_or_default())
}

impl Image {
    /// For a new image, once something that [`Needed`] lists refers to it. A name or a step keeps it too.
    pub fn keep(&self) {
        // If the mark stays, a sweep finds what needs the image.
        let _ = fs::remove_file(mark_path(self.store_root(), self.id()));
    }

    /// Returns whether a sweep should follow, since it may have been waiting for this holder.
    #[cfg(feature = "serve")]
    pub fn release(self) -> bool {
        let mark = mark_path(self.store_root(), self.id());
        drop(self);
        mark.exists()
    }
}

impl Images {
    /// Has a sweep remove the image, once nothing needs it. A full disk takes no mark, and must not stop a removal:
    /// what is left then goes with `tideyard clean --images`.
    pub fn mark_unwanted(&self, id: &str) {
        let _ =
            make_private(&self.root.join(UNWANTED)).and_then(|()| File::create(mark_path(&self.root, id)));
    }

    /// Finishes the removals that had to wait, and removes what a killed Tideyard has left.
    pub fn sweep(&self, needed: Needed<'_>) -> Result<()> {
        self.remove_abandoned_work();
        self.remove_marked(&self.turn_to_remove()?, None, needed)?;
        self.finish_removals()
    }

    /// Removes an image that was made for a moment's use, and that nothing can need.
    pub fn discard(&self, id: &str) -> Result<()> {
        self.mark_unwanted(id);
        let records = Vec::from_iter(self.record_of(id));
        self.remove_records(&self.turn_to_remove()?, &records, &|| Ok(BTreeSet::new()))?;
        self.remove_unused_layers().map(drop)
    }

    /// Without turns, one remover would take another's lock on a record for a use.
    pub(super) fn turn_to_remove(&self) -> Result<Flock> {
        let path = self.root.join("FORMAT");
        Flock::exclusive(&path).map_err(|error| failed(&path, error))
    }

    /// `also` is the id of one more, whose mark may be missing.
    pub(super) fn remove_marked(&self, turn: &Flock, also: Option<&str>, needed: Needed<'_>) -> Result<()> {
        let mut ids = BTreeSet::from_iter(children(&self.root.join(UNWANTED)).map(|it| id_of(&it)));
        ids.extend(also.map(String::from));
        let records = Vec::from_iter(ids.iter().filter_map(|id| self.record_of(id)));
        let named_or_needed = || -> Result<BTreeSet<String>> {
            let mut all = needed()?;
            all.extend(self.pointers(NAMES)?.into_iter().map(|(_, it)| it.id));
            Ok(all)
        };
        self.remove_records(turn, &records, &named_or_needed).map(drop)
    }

    /// Returns those that stay, since they are held or needed.
    pub(super) fn remove_records(
        &self,
        _turn: &Flock,
        records: &[PathBuf],
        needed: Needed<'_>,
    ) -> Result<Vec<PathBuf>> {
        let mut staying = Vec::new();
        for some in records.chunks(LOCKED_AT_ONCE) {
            let mut free = Vec::new();
            for path in some {
                match unless_missing(path, Flock::if_free(path))? {
                    Some(Some(lock)) => free.push((path, lock)),
                    Some(None) => staying.push(path.clone()),
                    None => {}
                }
            }
            // Only under the locks can the answer not go out of date.
            let ids = if free.is_empty() { BTreeSet::new() } else { needed()? };
            for (path, _lock) in free {
                if ids.contains(&id_of(path)) {
                    staying.push(path.clone());
                } else {
                    unless_missing(path, fs::remove_file(path))?;
                }
            }
        }
        Ok(staying)
    }

    pub(super) fn lock_for_writing(&self) -> Result<Writing> {
        self.remove_abandoned_work();
        let lock = Flock::shared(&self.root).map_err(|error| failed(&self.root, error))?;
        Ok(Writing { images: self.clone(), lock: Some(lock) })
    }

    /// Those of the images that are gone but for their layers, or that are still being written.
    fn marks_without_record(&self) -> Vec<PathBuf> {
        children(&self.root.join(UNWANTED)).filter(|it| self.record_of(&id_of(it)).is_none()).collect()
    }

    fn finish_removals(&self) -> Result<()> {
        if self.marks_without_record().is_empty() { Ok(()) } else { self.remove_unused_layers().map(drop) }
    }

    /// Returns the bytes that it has freed, or `None` if another has the store's lock. Whoever gives that up looks
    /// for marks, and so does the work then.
    pub(super) fn remove_unused_layers(&self) -> Result<Option<u64>> {
        // Declared first, so that the slow part comes after the lock has gone.
        let (bin, mut freed) = (self.stage()?, None::<u64>);
        while let Some(lock) = Flock::if_free(&self.root).map_err(|error| failed(&self.root, error))? {
            let marks = self.marks_without_record();
            *freed.get_or_insert(0) += self.move_unused_layers(bin.path())?;
            for mark in &marks {
                unless_missing(mark, fs::remove_file(mark))?;
            }
            drop(lock);
            if self.marks_without_record().is_empty() {
                break;
            }
        }
        Ok(freed)
    }

    fn move_unused_layers(&self, bin: &Path) -> Result<u64> {
        let (mut used, mut freed, records) = (HashSet::new(), 0, self.root.join(RECORDS));
        for path in all_children(&records).map_err(|error| failed(&records, error))? {
            used.extend(read_json::<Record>(&path)?.into_iter().flat_map(|it| it.layers).map(|it| it.name));
        }
        for path in children(&self.root.join(LAYERS)) {
            let name = path.file_stem().unwrap_or_default();
            if name.to_str().is_some_and(|it| used.contains(it)) {
                continue;
            }
            if path.extension().is_some() {
                freed += read_json::<Layer>(&path).ok().flatten().map_or(0, |layer| layer.bytes);
                unless_missing(&path, fs::remove_file(&path))?;
            } else {
                // A layer may have been pulled anew since an earlier round put it there.
                IdMap::get().move_tree(&path, &bin.join(random_hex(8)?))?;
            }
        }
        Ok(freed)
    }
}
