//! The directory of images. Only the user can enter it, since layers have set-id files.
//!
//! A layer, a record and a name each appear whole, by one rename or link, and in that order. So whatever has a
//! name is complete, however its maker ended.
//!
//! `FORMAT` holds the version of this layout, and any other version is refused.
//!
//! `layers/NAME/` is a layer as overlayfs takes it: a deleted name is the character device 0:0, and a replaced
//! directory has `user.overlay.opaque=y`. `layers/NAME.json` is its [`Layer`]. A pull flushes each layer to the disk
//! before its record, and a build all of them at its end.
//!
//! `records/ID` is the [`Record`] of an image that was made here, and `records/ID-IDS` of one that was unpacked for
//! that map of ids. Its layers come lowest first. Its users hold a shared `flock`, and its time is that of its last
//! use.
//!
//! `names/HASH` is a JSON pointer to an image: the full `name`, the `id`, and for an archive the file's `stamp`. `HASH`
//! is the start of the name's BLAKE3 hash. `steps/` has the same for the steps of builds, and may be deleted.
//!
//! `unwanted/ID` marks an image that is to go once nothing uses it; see `removal.rs`.
//!
//! `staging/` is work in progress. What a killed Tideyard leaves there goes with the next pull, build or `clean`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Config;
use super::budget::{MAX_LAYERS, too_many_layers};
use super::unpack::OPAQUE_ATTRIBUTE;
use crate::error::{Error, Result};
use crate::host::ids::IdMap;
use crate::host::store::{Store, check_format, make_private, remove_tree};
use crate::host::{children, random_hex};
use crate::policy::image::reference::is_digest;

const FORMAT: &str = "1";
pub(super) const LAYERS: &str = "layers";
pub(super) const RECORDS: &str = "records";
/// Of a layer's name. With [`MAX_LAYERS`] of them, a mount's options fit one page.
const NAME_DIGITS: usize = 28;
/// Of an id, as `tideyard images` shows it.
const SHORT_ID_DIGITS: usize = 12;

#[derive(Clone, Debug)]
pub(crate) struct Images {
    /// Has no links in it.
    pub(super) root: Arc<Path>,
}

/// A stored image. Nothing removes it or its layers while a clone lives.
#[derive(Clone, Debug)]
pub(crate) struct Image(Arc<Held>);

#[derive(Debug)]
struct Held {
    record: Record,
    layer_directory: PathBuf,
    lock: Flock,
}

/// A `flock` that ends with its owner. One that is merely closed lives on in any child that is being started.
#[derive(Debug)]
pub(super) struct Flock(File);

impl Flock {
    pub fn shared(path: &Path) -> io::Result<Self> {
        File::open(path).and_then(|file| file.lock_shared().map(|()| Self(file)))
    }

    pub fn exclusive(path: &Path) -> io::Result<Self> {
        File::open(path).and_then(|file| file.lock().map(|()| Self(file)))
    }

    /// An exclusive one, unless anybody has a lock.
    pub fn if_free(path: &Path) -> io::Result<Option<Self>> {
        let file = File::open(path)?;
        Ok(file.try_lock().ok().map(|()| Self(file)))
    }
}

impl Drop for Flock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub id: String,
    pub config: Config,
    pub layers: Vec<Layer>,
    /// In seconds since 1970.
    pub stored_at: i64,
    /// A sandbox or a caller has chosen some of its files.
    is_untrusted: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Layer {
    pub name: String,
    pub bytes: u64,
    /// Whether it has files that only the user's subordinate ids can reach or own.
    pub needs_range: bool,
    /// Whether it hides all the layers below it, which overlayfs cannot be told.
    is_opaque: bool,
}

impl Record {
    fn new(id: String, config: Config, layers: Vec<Layer>) -> Self {
        Self { id, config, layers, stored_at: jiff::Timestamp::now().as_second(), is_untrusted: false }
    }
}

impl Image {
    pub fn id(&self) -> &str {
        &self.0.record.id
    }

    pub fn config(&self) -> &Config {
        &self.0.record.config
    }

    pub fn is_untrusted(&self) -> bool {
        self.0.record.is_untrusted
    }

    /// A caller could name its snapshot after an image that the operator has not pulled yet.
    pub fn warning_if_found_as(&self, name: &str) -> Option<String> {
        let is_id = self.id().contains(name) && name.len() >= SHORT_ID_DIGITS;
        let is_callers = self.config().snapshot.as_ref().is_some_and(|it| it.is_callers);
        (is_callers && !is_id && !name.starts_with("localhost/")).then(|| {
            format!("the image {name} is a snapshot that a client has taken; localhost/{name} says that you mean it")
        })
    }

    /// Lowest first, and each once. `FROM scratch` has none.
    pub fn layers(&self) -> &[Layer] {
        &self.0.record.layers
    }

    /// Holds each layer's files under its name.
    pub fn layer_directory(&self) -> &Path {
        &self.0.layer_directory
    }

    pub(super) fn store_root(&self) -> &Path {
        self.layer_directory().parent().unwrap_or(self.layer_directory())
    }

    pub fn layer_paths(&self) -> Vec<PathBuf> {
        self.layers().iter().map(|layer| self.layer_directory().join(&layer.name)).collect()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // Marks the last use, for `tideyard clean --older-than`.
        let _ = self.lock.0.set_modified(SystemTime::now());
    }
}

impl Images {
    pub fn open(store: &Store) -> Result<Self> {
        let root = store.area("images")?;
        check_format(&root, FORMAT)?;
        let root = root.canonicalize().map_err(|error| failed(&root, error))?;
        Ok(Self { root: root.into() })
    }

    /// A new image: `base`'s layers, and on top the directory `files`, which is moved into the store. That is in
    /// the form of an upper directory, and on the store's file system. Once nobody holds it, a sweep removes it,
    /// unless it was named or [kept](Image::keep).
    pub fn commit(&self, base: Option<&Image>, files: Option<&Path>, config: Config) -> Result<Image> {
        self.add_image(base, files, config, true)
    }

    /// The same for a build, where it is trusted if both `base` and `files` are.
    pub fn commit_above(&self, base: &Image, files: &Path, is_trusted: bool) -> Result<Image> {
        self.add_image(Some(base), Some(files), Config::default(), !is_trusted || base.is_untrusted())
    }

    /// The same, as the result of a build's step, which [`Self::cached_step`] then finds by `key`.
    pub fn commit_step(
        &self,
        key: &str,
        base: Option<&Image>,
        files: Option<&Path>,
        config: Config,
        is_trusted: bool,
    ) -> Result<Image> {
        let image =
            self.add_image(base, files, config, !is_trusted || base.is_some_and(Image::is_untrusted))?;
        self.cache_step(key, &image).map(|()| image)
    }

    fn add_image(
        &self,
        base: Option<&Image>,
        files: Option<&Path>,
        config: Config,
        is_untrusted: bool,
    ) -> Result<Image> {
        let (_writing, id) = (self.lock_for_writing()?, format!("sha256:{}", random_hex(32)?));
        self.mark_unwanted(&id);
        let mut layers = base.map(|it| it.layers().to_vec()).unwrap_or_default();
        if let Some(files) = files {
            if layers.len() >= MAX_LAYERS {
                return Err(too_many_layers().within("cannot add to the image"));
            }
            layers.push(self.add_layer(files, &random_hex(NAME_DIGITS / 2)?)?);
        }
        let [_, path] = self.record_paths(&id);
        self.add_record(&path, Record { is_untrusted, ..Record::new(id, config, layers) })
    }

    /// Stores an image whose layers have been unpacked.
    pub(super) fn add_unpacked(&self, id: &str, config: Config, layers: &[String]) -> Result<Image> {
        let described = |name: &String| {
            let path = self.description_path(name);
            read_json(&path)?.ok_or_else(|| failed(&path, io::ErrorKind::NotFound.into()))
        };
        let mut layers: Vec<Layer> = layers.iter().map(described).collect::<Result<_>>()?;
        layers.drain(..layers.iter().rposition(|layer| layer.is_opaque).unwrap_or_default());
        // Overlayfs takes no directory twice, and the upper of two covers all that the lower has.
        let is_last =
            |(at, layer): &(usize, &Layer)| !layers[at + 1..].iter().any(|it| it.name == layer.name);
        let distinct = layers.iter().enumerate().filter(is_last).map(|(_, layer)| layer.clone()).collect();
        let [path, _] = self.record_paths(id);
        self.add_record(&path, Record::new(id.into(), config, distinct))
    }

    fn add_record(&self, path: &Path, record: Record) -> Result<Image> {
        // Held from the moment that it appears, or a sweep could take it.
        let mut first_lock = None;
        self.write_json(path, &record, |from, to| {
            first_lock = Some(Flock::shared(from)?);
            // Never in the place of another, on which its users have their locks.
            match fs::hard_link(from, to) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
                other => other,
            }
        })?;
        let image = self.hold(path)?;
        drop(first_lock);
        image.ok_or_else(|| failed(path, io::ErrorKind::NotFound.into()))
    }

    pub(super) fn with_id(&self, id: &str) -> Result<Option<Image>> {
        self.record_paths(id).iter().find_map(|path| self.hold(path).transpose()).transpose()
    }

    /// The id of the stored image, if `reference` is the start of one. Anything else stays as it is.
    pub(super) fn in_full(&self, reference: &str) -> Result<String> {
        let start = reference.strip_prefix("sha256:").unwrap_or(reference);
        let is_hex = start.len() >= SHORT_ID_DIGITS && start.bytes().all(|it| it.is_ascii_hexdigit());
        if !is_hex || is_digest(reference) {
            return Ok(reference.into());
        }
        let id = |path: PathBuf| {
            let digits = path.file_name()?.to_str()?.split('-').next()?;
            digits.starts_with(start).then(|| format!("sha256:{digits}"))
        };
        let mut ids: BTreeSet<String> = children(&self.root.join(RECORDS)).filter_map(id).collect();
        match (ids.pop_first(), ids.is_empty()) {
            (id, true) => Ok(id.unwrap_or_else(|| reference.into())),
            _ => Err(Error::invalid(format!("the ids of several images start with {start}"))
                .advise("`tideyard images --json` has them in full")),
        }
    }

    /// Where it is if it was unpacked, which is done anew when the user's ids change; and if it was made here.
    pub(super) fn record_paths(&self, id: &str) -> [PathBuf; 2] {
        let digits = id.trim_start_matches("sha256:");
        [format!("{digits}-{}", IdMap::get().key()), digits.into()]
            .map(|name| self.root.join(RECORDS).join(name))
    }

    fn hold(&self, path: &Path) -> Result<Option<Image>> {
        let read = || {
            let (mut lock, mut bytes) = (Flock::shared(path)?, Vec::new());
            if lock.0.metadata()?.nlink() == 0 {
                return Err(io::ErrorKind::NotFound.into());
            }
            if lock.0.read_to_end(&mut bytes)? == 0 {
                return fs::remove_file(path).and(Err(io::ErrorKind::NotFound.into()));
            }
            let record = serde_json::from_slice(&bytes)?;
            Ok(Image(Arc::new(Held { record, layer_directory: self.root.join(LAYERS), lock })))
        };
        unless_missing(path, read())
    }

    pub(super) fn layer_name(&self, diff_id: &str) -> String {
        short_hash(&format!("{diff_id} {}", IdMap::get().key()))
    }

    pub(super) fn has_layer(&self, name: &str) -> bool {
        self.root.join(LAYERS).join(name).exists()
            && self.description_path(name).metadata().is_ok_and(|it| it.len() > 0)
    }

    fn description_path(&self, layer: &str) -> PathBuf {
        self.root.join(LAYERS).join(format!("{layer}.json"))
    }

    /// The caller has [`Self::lock_for_writing`].
    pub(super) fn add_layer(&self, files: &Path, name: &str) -> Result<Layer> {
        let (ids, path) = (IdMap::get(), self.root.join(LAYERS).join(name));
        let usage = ids.measure(files)?;
        let is_opaque = rustix::fs::getxattr(files, OPAQUE_ATTRIBUTE, &mut [0; 1]).is_ok();
        let layer =
            Layer { name: name.into(), bytes: usage.bytes, needs_range: usage.needs_range, is_opaque };
        self.write_json(&self.description_path(name), &layer, |from, to| fs::rename(from, to))?;
        unless_missing(&path, remove_tree(&path))?;
        ids.move_tree(files, &path).map(|()| layer)
    }

    /// Waits until all that has been stored is on the disk. Until then, a loss of power can leave a layer with
    /// empty files.
    pub fn flush(&self) -> Result<()> {
        let flushed = File::open(&self.root).and_then(|root| Ok(rustix::fs::syncfs(root)?));
        flushed.map_err(|error| failed(&self.root, error))
    }

    pub(super) fn write_json(
        &self,
        path: &Path,
        value: &impl Serialize,
        place: impl FnOnce(&Path, &Path) -> io::Result<()>,
    ) -> Result<()> {
        let staged = self.stage()?;
        let draft = staged.path().join("draft");
        let write = || {
            fs::write(&draft, serde_json::to_vec(value)?)?;
            make_private(path.parent().unwrap_or(path))?;
            place(&draft, path)
        };
        write().map_err(|error| failed(path, error))
    }
}

/// An empty file is what a loss of power leaves of a new one, and counts as missing.
pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = unless_missing(path, fs::read(path))?.filter(|bytes| !bytes.is_empty());
    bytes.map(|bytes| serde_json::from_slice(&bytes).map_err(|error| failed(path, error.into()))).transpose()
}

pub(super) fn unless_missing<T>(path: &Path, outcome: io::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some).map_err(|error| failed(path, error)),
    }
}

pub(super) fn short_hash(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex()[..NAME_DIGITS].into()
}

pub(super) fn failed(path: &Path, error: io::Error) -> Error {
    let is_damaged = matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof);
    let error = Error::io(format!("use {}", path.display()), error);
    if is_damaged { error.advise("that file is damaged, so delete it") } else { error }
}
