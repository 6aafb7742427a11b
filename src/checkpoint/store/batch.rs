//! The objects that one checkpoint adds. They are staged, and join the history together.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use blake3::Hash;
use rustix::fs::Advice;

use super::pack::{self, MAGIC, Span};
use super::{LARGE_FILES, Objects, PACKS, STAGING, Turn, failed, large, sync};
use crate::checkpoint::contents::Failure;
use crate::error::Result;
use crate::progress::Progress;
use crate::sync::lock;

const BUFFER_BYTES: usize = 2 << 20;

pub(in crate::checkpoint) struct Batch<'a> {
    turn: &'a Turn<'a>,
    /// What need not be stored again.
    stored: Option<&'a Objects>,
    staging: PathBuf,
    name: String,
    pack: File,
    pending: Mutex<Pending>,
    next_large: AtomicU64,
}

#[derive(Default)]
struct Pending {
    /// It goes at this offset of the pack.
    buffer: Vec<u8>,
    offset: u64,
    index: HashMap<Hash, Span>,
    large: HashSet<Hash>,
    /// Those of them that share no blocks with their files.
    copied: HashSet<Hash>,
}

/// Has the disk start on these bytes now, so that the flush at the end finds little left to do.
fn start_writing(file: &File, offset: u64, length: u64) {
    let _ = rustix::fs::fadvise(file, offset, NonZeroU64::new(length), Advice::DontNeed);
}

impl<'a> Batch<'a> {
    pub fn new(turn: &'a Turn<'a>, stored: Option<&'a Objects>) -> Result<Self> {
        let (staging, name) = (turn.place(STAGING)?, crate::host::random_hex(16)?);
        let pack = File::create(staging.join(&name)).map_err(|error| failed("write in", &staging, error))?;
        let pending = Mutex::new(Pending { buffer: MAGIC.into(), ..Pending::default() });
        Ok(Self { turn, stored, staging, name, pack, pending, next_large: 0.into() })
    }

    fn is_stored(&self, hash: &Hash) -> bool {
        self.stored.is_some_and(|objects| objects.contains(hash))
    }

    pub fn add(&self, hash: Hash, bytes: &[u8]) -> Result<()> {
        if self.is_stored(&hash) {
            return Ok(());
        }
        let mut pending = lock(&self.pending);
        let Pending { buffer, offset, index, .. } = &mut *pending;
        let Entry::Vacant(entry) = index.entry(hash) else { return Ok(()) };
        entry.insert(Span { offset: *offset + buffer.len() as u64, length: bytes.len() as u64 });
        buffer.extend_from_slice(bytes);
        if buffer.len() < BUFFER_BYTES {
            return Ok(());
        }
        let full = std::mem::replace(buffer, Vec::with_capacity(BUFFER_BYTES + super::LARGE as usize));
        let at = std::mem::replace(offset, *offset + full.len() as u64);
        drop(pending);
        self.pack.write_all_at(&full, at).map_err(|error| failed("write in", &self.staging, error))?;
        start_writing(&self.pack, at, full.len() as u64);
        Ok(())
    }

    pub fn add_large(&self, file: &File, size: u64, progress: &Progress) -> Result<(Hash, u64), Failure> {
        let blame = |error| Failure::Store(failed("write in", &self.staging, error));
        let path = self.staging.join(self.next_large.fetch_add(1, Ordering::Relaxed).to_string());
        let copy = File::create_new(&path).map_err(blame)?;
        let large::Copied { hash, size, is_shared } = large::copy((file, size), &copy, progress, blame)?;
        if self.is_stored(&hash) || !lock(&self.pending).large.insert(hash) {
            fs::remove_file(&path).map_err(blame)?;
        } else {
            lock(&self.pending).copied.extend((!is_shared).then_some(hash));
            start_writing(&copy, 0, size);
            fs::rename(&path, self.staging.join(hash.to_string())).map_err(blame)?;
        }
        Ok((hash, size))
    }

    /// The large files that have taken their whole size in the store.
    pub fn copied(&self) -> HashSet<Hash> {
        lock(&self.pending).copied.clone()
    }

    /// Returns once all is on the disk, under its final name.
    pub fn commit(self) -> Result<()> {
        let Pending { mut buffer, offset, index, large, .. } =
            self.pending.into_inner().unwrap_or_else(PoisonError::into_inner);
        let packs = Vec::from_iter((!index.is_empty()).then_some(self.name));
        buffer.extend(pack::encode_index(index.into_iter()));
        self.pack.write_all_at(&buffer, offset).map_err(|error| failed("write in", &self.staging, error))?;
        let large = large.iter().map(Hash::to_string).collect();
        for (kind, names) in [(LARGE_FILES, large), (PACKS, packs)].iter().filter(|it| !it.1.is_empty()) {
            let directory = self.turn.place(kind)?;
            names.iter().try_for_each(|name| sync(&self.staging.join(name)))?;
            let is_first = directory.read_dir().is_ok_and(|mut it| it.next().is_none());
            (names.iter())
                .try_for_each(|name| fs::rename(self.staging.join(name), directory.join(name)))
                .map_err(|error| failed("write in", &directory, error))?;
            directory.ancestors().take(1 + usize::from(is_first)).try_for_each(sync)?;
        }
        Ok(())
    }
}
