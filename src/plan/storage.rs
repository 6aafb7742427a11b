//! The directories on the host that stand behind a sandbox's private ones.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};

use super::Layers;
use crate::error::{Error, Result};
use crate::host::ids::{IdMap, Owner};
use crate::host::store::{Lease, MOUNT_POINTS, Scratch, Store, make_private, remove_tree};
use crate::host::{confined, overlay};
use crate::policy::Policy;

const TEMPORARY_MODE: u32 = 0o1777;

/// Makes the directories that a plan names, and holds them for as long as its sandbox runs. It is the planner's
/// only way to write.
#[derive(Default)]
pub(crate) struct Storage {
    scratch: Option<Scratch>,
    /// Takes the place of `scratch`.
    kept: Option<KeptDirectory>,
    leases: Vec<Lease>,
    /// A lasting home's place among the leases, and its list of mount points.
    home: Option<(usize, Vec<u8>)>,
    /// What the user should hear about the home.
    news: Option<String>,
    overlay_locks: Vec<File>,
    /// Nothing removes it meanwhile.
    #[cfg(feature = "images")]
    image: Option<crate::image::Image>,
    is_dry: bool,
}

struct KeptDirectory {
    path: PathBuf,
    /// Until somebody has taken charge of it, it goes with the sandbox, as that of an unused warm one must.
    is_claimed: bool,
}

impl Drop for KeptDirectory {
    fn drop(&mut self) {
        if !self.is_claimed {
            let _ = remove_tree(&self.path);
        }
    }
}

impl Storage {
    pub fn for_sandbox(policy: &Policy, id: &str) -> Self {
        let kept = policy.kept.as_ref();
        let kept = kept.map(|it| KeptDirectory { path: it.parent.join(id), is_claimed: it.id.is_some() });
        Self { kept, ..Self::default() }
    }

    /// Leaves the directory that [`Policy::kept`] names in place from now on.
    #[cfg(feature = "serve")]
    pub fn claim_kept(&mut self) {
        self.kept.iter_mut().for_each(|it| it.is_claimed = true);
    }

    /// Only names the directories, for a plan that is to be read and never launched.
    pub fn dry() -> Self {
        Self { is_dry: true, ..Self::default() }
    }

    /// Has the plan use a stored image.
    #[cfg(feature = "images")]
    pub fn hold(&mut self, image: crate::image::Image) {
        self.image = Some(image);
    }

    #[cfg(feature = "images")]
    pub fn image(&self) -> Option<&crate::image::Image> {
        self.image.as_ref()
    }

    /// The stored image's, and whether they are a whole root file system.
    pub(super) fn layers(&self) -> Option<(Layers, bool)> {
        #[cfg(feature = "images")]
        if let Some(image) = &self.image {
            let layers = Layers {
                lower: image.layer_paths(),
                variables: image
                    .config()
                    .env
                    .iter()
                    .map(|(name, value)| (name.into(), value.into()))
                    .collect(),
                is_open_to_user: image.layers().iter().any(|layer| layer.needs_range),
                ..Layers::default()
            };
            return Some((layers, image.config().has_root()));
        }
        None
    }

    pub(super) fn is_dry(&self) -> bool {
        self.is_dry
    }

    pub fn has_scratch(&self) -> bool {
        self.scratch.is_some() || self.kept.as_ref().is_some_and(|it| !it.is_claimed)
    }

    /// An empty directory that goes with the sandbox. Under [`Policy::kept`] it stays, and may have files already.
    pub(super) fn scratch(&mut self, store: &Store, name: &str) -> Result<PathBuf> {
        if self.is_dry {
            return Ok(store.cache.join("scratch/ID").join(name));
        }
        let path = match (&self.kept, &mut self.scratch) {
            (Some(kept), _) => kept.path.join(name),
            (None, Some(scratch)) => scratch.path.join(name),
            (None, none) => none.insert(store.scratch()?).path.join(name),
        };
        self.make(&path).map(|()| path)
    }

    /// Whether an earlier launch has left that directory.
    pub(super) fn has_kept(&self, name: &str) -> bool {
        self.kept.as_ref().is_some_and(|it| it.path.join(name).exists())
    }

    /// As [`Self::scratch`], with the mode of /tmp.
    pub(super) fn temporary(&mut self, store: &Store, name: &str) -> Result<PathBuf> {
        let path = self.scratch(store, name)?;
        if self.is_dry {
            return Ok(path);
        }
        match rustix::fs::chmod(&path, Mode::from_raw_mode(TEMPORARY_MODE)) {
            Ok(()) => Ok(path),
            // An earlier launch has given it to root inside, who may have changed its mode.
            Err(rustix::io::Errno::PERM) => {
                if !path.metadata().is_ok_and(|it| it.mode() & 0o7777 == TEMPORARY_MODE) {
                    let roots = Owner { path: PathBuf::new(), uid: 0, gid: 0, mode: TEMPORARY_MODE };
                    IdMap::get().give(&path, &[roots])?;
                }
                Ok(path)
            }
            Err(errno) => Err(Error::io(format!("use {}", path.display()), errno)),
        }
    }

    /// A directory in `parent` that takes this sandbox's writes to an overlay of `lower`, and keeps them for the next.
    pub(super) fn overlay(&mut self, parent: &Path, lower: &Path) -> Result<PathBuf> {
        let digest = blake3::hash(lower.as_os_str().as_encoded_bytes()).to_hex();
        if self.is_dry {
            return Ok(parent.join(format!("{digest:.16}-0")));
        }
        let (path, lock) = overlay::claim(parent, &digest[..16])
            .map_err(|error| Error::io(format!("use {}", parent.display()), error))?;
        self.overlay_locks.push(lock);
        Ok(path)
    }

    pub(super) fn drop_outdated(&self, upper: &Path, copy: &Path, original: &Path) {
        if !self.is_dry {
            overlay::drop_outdated(upper, copy, original);
        }
    }

    /// `prepare` runs before the home's first use, under the store's lock, and may have news for the user.
    pub(super) fn home(
        &mut self,
        store: &Store,
        name: &str,
        prepare: impl FnOnce() -> Result<Option<String>>,
    ) -> Result<PathBuf> {
        let path = store.home(name);
        if !self.is_dry {
            let list = path.join(MOUNT_POINTS);
            let listed = fs::read(&list).ok();
            if listed.is_none() {
                let _lock = store.lock_homes()?;
                if !list.exists() {
                    self.news = prepare()?;
                    self.make(&path)?;
                    fs::write(&list, "")
                        .map_err(|error| Error::io(format!("make {}", list.display()), error))?;
                }
            }
            self.home = Some((self.leases.len(), listed.unwrap_or_default()));
        }
        self.keep(store, path)
    }

    pub fn take_news(&mut self) -> Option<String> {
        self.news.take()
    }

    /// Lists the mount points that this launch makes in a lasting home, and removes those of earlier ones, where
    /// a file that is no longer granted would seem to be empty. That would unmount it in a running sandbox, so it
    /// waits for a launch that is alone.
    pub(super) fn renew_mount_points(&mut self, wanted: BTreeSet<&Path>) -> Result<()> {
        let Some((lease, list)) = self.home.take() else { return Ok(()) };
        let (lease, names) = (&self.leases[lease], list.split(|byte| *byte == 0).filter(|it| !it.is_empty()));
        let listed: BTreeSet<&Path> = names.map(|name| Path::new(OsStr::from_bytes(name))).collect();
        if listed == wanted {
            return Ok(());
        }
        let files = lease.path.join("files");
        let tidy = || listed.difference(&wanted).for_each(|it| _ = remove_if_empty(&files.join(it)));
        let is_tidy = lease.if_alone(tidy).map_err(|error| Error::io("lock the home", error))?;
        let all = wanted.union(if is_tidy { &wanted } else { &listed });
        let names = Vec::from_iter(all.map(|it| it.as_os_str().as_bytes()));
        // On a full disk the list only gets out of date.
        let _ = fs::write(lease.path.join(MOUNT_POINTS), names.join(&0));
        Ok(())
    }

    pub(super) fn volume(&mut self, store: &Store, name: &str) -> Result<PathBuf> {
        self.keep(store, Store::volume_name(name))
    }

    /// A lasting directory that `tidy` is given first, unless another sandbox has it.
    pub(super) fn keep_tidied(
        &mut self,
        store: &Store,
        name: PathBuf,
        tidy: impl FnOnce(&Path),
    ) -> Result<PathBuf> {
        let path = self.keep(store, name)?;
        if let Some(lease) = self.leases.last().filter(|_| !self.is_dry) {
            lease
                .if_alone(|| tidy(&path))
                .map_err(|error| Error::io(format!("lock {}", path.display()), error))?;
        }
        Ok(path)
    }

    /// In place, since a running sandbox may have the file mounted.
    pub(super) fn write(&self, path: &Path, text: Option<String>) -> Result<()> {
        let written = text.filter(|_| !self.is_dry).map_or(Ok(()), |text| fs::write(path, text));
        written.map_err(|error| Error::io(format!("write {}", path.display()), error))
    }

    /// A directory in a leased one, whose own mode and owner thus stay out of the sandbox's hands.
    fn keep(&mut self, store: &Store, name: PathBuf) -> Result<PathBuf> {
        if self.is_dry {
            return store.check().map(|()| store.data.join(name).join("files"));
        }
        let lease = store.lease(name)?;
        let path = lease.path.join("files");
        self.leases.push(lease);
        self.make(&path).map(|()| path)
    }

    pub(super) fn make(&self, path: &Path) -> Result<()> {
        if self.is_dry {
            return Ok(());
        }
        make_private(path).map_err(|error| Error::io(format!("make {}", path.display()), error))
    }
}

/// Or if it is a link. A sandbox has written the way there, so no link is followed.
fn remove_if_empty(path: &Path) -> Option<()> {
    let (directory, _) = confined::open_at(CWD, path.parent()?, OFlags::PATH).ok()?;
    let status = rustix::fs::statat(&directory, path.file_name()?, AtFlags::SYMLINK_NOFOLLOW).ok()?;
    (confined::kind(&status) != FileType::RegularFile || status.st_size == 0).then_some(())?;
    confined::unlink(&directory, path.file_name()?, &status).ok()
}
