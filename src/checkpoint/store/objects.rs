//! Finds a history's objects by their hashes, and checks each as it is read.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use blake3::Hash;

use super::pack::{self, Span};
use super::{DAMAGED, LARGE_FILES, PACKS, failed, large, names_in};
use crate::checkpoint::stamps::Stamp;
use crate::checkpoint::tree::{self, Entry};
use crate::error::{Error, ErrorCode, Result};
use crate::progress::Progress;

static NEXT_GENERATION: AtomicU64 = AtomicU64::new(1);

#[derive(Default)]
pub(in crate::checkpoint) struct Objects {
    /// It stays the same for as long as objects are only added.
    pub generation: u64,
    directory: PathBuf,
    /// Their names.
    pub(super) packs: Vec<String>,
    pub(super) places: HashMap<Hash, Place>,
    /// Of each pack, when its index was read.
    stamps: HashMap<String, Stamp>,
    /// The names in the directories of those kinds.
    large: HashSet<String>,
    damaged: HashSet<String>,
}

#[derive(Clone, Copy)]
pub(super) enum Place {
    Packed { pack: u32, span: Span, is_sound: bool },
    Large,
}

fn hash_of(file: &File, progress: &Progress) -> io::Result<Hash> {
    large::pass(file, u64::MAX, progress, |_, _| Ok(())).map(|(hash, _)| hash)
}

impl Objects {
    /// Reads only the new packs, if all that the `earlier` ones had is still as it was.
    pub(super) fn load(directory: &Path, earlier: Option<Self>) -> Result<Self> {
        let names = |kind: &str| names_in(&directory.join(kind)).map(HashSet::<String>::from_iter);
        let (damaged, large) = (names(DAMAGED)?, names(LARGE_FILES)?);
        let stamp_of =
            |name: &str| rustix::fs::stat(directory.join(PACKS).join(name)).map(|it| Stamp::of(&it));
        let is_intact = |it: &Self| {
            it.directory == directory
                && it.damaged == damaged
                && it.large.is_subset(&large)
                && it
                    .stamps
                    .iter()
                    .all(|(name, then)| stamp_of(name).is_ok_and(|now| now.has_contents_of(then)))
        };
        let mut this = earlier.filter(is_intact).unwrap_or_else(|| Self {
            generation: NEXT_GENERATION.fetch_add(1, Ordering::Relaxed),
            directory: directory.into(),
            ..Self::default()
        });
        for name in names_in(&directory.join(PACKS))? {
            if this.stamps.contains_key(&name) {
                continue;
            }
            let (path, pack) = (directory.join(PACKS).join(&name), this.packs.len() as u32);
            let read = || -> io::Result<_> { Ok((stamp_of(&name)?, pack::read_index(&File::open(&path)?)?)) };
            let (stamp, pack::Index { entries, is_sound }) =
                read().map_err(|error| failed("read", &path, error))?;
            let has_damage = damaged.iter().any(|mark| mark.starts_with(&name));
            this.places.reserve(entries.len());
            for (hash, span) in entries {
                let is_sound = is_sound && !(has_damage && damaged.contains(&format!("{name}.{hash}")));
                if is_sound || !this.places.contains_key(&hash) {
                    this.places.insert(hash, Place::Packed { pack, span, is_sound });
                }
            }
            this.stamps.insert(name.clone(), stamp);
            this.packs.push(name);
        }
        this.places.extend(large.iter().filter_map(|name| Some((name.parse::<Hash>().ok()?, Place::Large))));
        Ok(Self { large, damaged, ..this })
    }

    /// Whether a new checkpoint may refer to it without storing it.
    pub fn contains(&self, hash: &Hash) -> bool {
        matches!(self.places.get(hash), Some(Place::Large | Place::Packed { is_sound: true, .. }))
    }

    fn path(&self, hash: &Hash, place: Place) -> PathBuf {
        match place {
            Place::Packed { pack, .. } => self.directory.join(PACKS).join(&self.packs[pack as usize]),
            Place::Large => self.directory.join(LARGE_FILES).join(hash.to_string()),
        }
    }

    /// Has `read` find an object's hash, and reports the object as damaged unless that is the right one.
    fn checked<T>(&self, hash: &Hash, read: impl FnOnce(&File, Place) -> io::Result<(Hash, T)>) -> Result<T> {
        let place = *self.places.get(hash).ok_or_else(|| self.damage(hash, "missing"))?;
        let path = self.path(hash, place);
        match File::open(&path).and_then(|file| read(&file, place)) {
            Ok((found, value)) if found == *hash => return Ok(value),
            Err(error) if error.raw_os_error() != Some(libc::EIO) => {
                return Err(failed("read", &path, error));
            }
            _ => {}
        }
        // The next checkpoint that comes upon these contents then stores them anew.
        let marks = self.directory.join(DAMAGED);
        let _ = fs::create_dir_all(&marks).and_then(|()| match place {
            Place::Packed { pack, .. } => {
                fs::write(marks.join(format!("{}.{hash}", self.packs[pack as usize])), "")
            }
            Place::Large => fs::rename(&path, marks.join(hash.to_string())),
        });
        Err(self.damage(hash, "damaged"))
    }

    fn damage(&self, hash: &Hash, how: &str) -> Error {
        let (name, directory) = (&hash.to_hex()[..16], self.directory.display());
        ErrorCode::Io.because(format!("the object {name} in {directory} is {how}"))
    }

    pub fn read(&self, hash: &Hash) -> Result<Vec<u8>> {
        self.checked(hash, |file, place| {
            let Place::Packed { span, .. } = place else {
                let whole = Span { offset: 0, length: file.metadata()?.len() };
                let found = hash_of(file, &Progress::quiet())?;
                return Ok((large::stored_hash(file, found, hash)?, pack::read(file, whole)?));
            };
            pack::read(file, span).map(|bytes| (blake3::hash(&bytes), bytes))
        })
    }

    pub fn tree(&self, hash: &Hash) -> Result<Vec<Entry>> {
        let bytes =
            self.read(hash).map_err(|error| error.advise("nothing was changed; use another checkpoint"))?;
        tree::decode(&bytes).ok_or_else(|| self.damage(hash, "no directory's listing"))
    }

    fn is_large(&self, hash: &Hash) -> bool {
        matches!(self.places.get(hash), Some(Place::Large))
    }

    /// What a large file takes on the disk.
    pub fn allocated(&self, hash: &Hash) -> Option<u64> {
        self.path(hash, Place::Large).metadata().ok().map(|it| it.blocks() * 512)
    }

    /// The hash that a large file would get if it were stored now; see [`large::stored_hash`].
    pub fn rehash(&self, hash: &Hash, progress: &Progress) -> Option<Hash> {
        File::open(self.path(hash, Place::Large)).and_then(|file| hash_of(&file, progress)).ok()
    }

    pub fn verify(&self, hash: &Hash, progress: &Progress) -> Result<()> {
        progress.count(1, 0);
        match self.is_large(hash) {
            true => self
                .checked(hash, |file, _| Ok((large::stored_hash(file, hash_of(file, progress)?, hash)?, ()))),
            false => self.read(hash).map(|bytes| progress.count(0, bytes.len() as u64)),
        }
    }

    /// Fills an empty file.
    pub fn copy_to(&self, hash: &Hash, mut to: &File, progress: &Progress) -> io::Result<()> {
        if !self.is_large(hash) {
            let bytes = self.read(hash).map_err(io::Error::other)?;
            progress.count(0, bytes.len() as u64);
            return to.write_all(&bytes);
        }
        let from = File::open(self.path(hash, Place::Large))?;
        let found = large::copy((&from, u64::MAX), to, progress, |error| error)?.hash;
        if large::stored_hash(&from, found, hash)? == *hash {
            Ok(())
        } else {
            Err(io::Error::other(self.damage(hash, "damaged")))
        }
    }
}
