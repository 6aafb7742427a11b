//! Saves a sandbox's root file system, home and scratch workspace as an image, while it goes on.
//!
//! Sandboxes share a snapshot's root, and each gets a copy of its home and workspace. A sandbox without an image has
//! the host's system, so its snapshot has only those two. Caches, and the settings and certificates that Tideyard
//! puts into a home, are left out. A caller's Python packages are saved by name, and come from the package cache, or
//! else are installed again through the sandbox's hosts. A caller cannot take a name from the operator's images.

use std::path::PathBuf;

use super::{Frozen, Sandbox};
use crate::backend::Capabilities;
use crate::error::{Error, ErrorCode, Result};
use crate::host::ids::IdMap;
use crate::host::store::Store;
use crate::image::{Config, Image, Images, Snapshot, SnapshotRoot};
use crate::plan::{Storage, Workspace};
use crate::sync::{lock, on_thread};

/// Who asks for a snapshot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Taker {
    Operator,
    /// It cannot take a name from an image of the operator's, who might run that with more rights.
    Caller,
}

/// The snapshot of that name or id, for a caller who wants a sandbox from it.
pub(crate) fn find(name: &str) -> Result<Image> {
    let image = Images::open(&Store::locate()?)?.find(name)?.filter(|it| it.config().snapshot.is_some());
    image.ok_or_else(|| {
        ErrorCode::NotFound
            .because(format!("there is no snapshot {name:.80?}"))
            .advise("give what snapshot_sandbox has returned")
    })
}

pub(crate) fn require_support(can: &Capabilities) -> Result<()> {
    let level = match can.workspace {
        Workspace::Mounted => return Ok(()),
        Workspace::InPlace => format!(" under --isolation {}", can.level),
        Workspace::Copied => String::new(),
    };
    Err(ErrorCode::Unsupported
        .because(format!("the {} back end has no snapshots{level}", can.name))
        .advise("use native with namespaces, docker or podman"))
}

impl Sandbox {
    /// The stored image that it runs on, until it has ended.
    pub fn image(&self) -> Option<Image> {
        lock(&self.0.storage).as_ref().and_then(Storage::image).cloned()
    }

    /// Those of the snapshot that it runs on; see [`Snapshot::packages`].
    pub fn saved_packages(&self) -> Vec<Vec<String>> {
        self.image().and_then(|it| it.config().snapshot.clone()).map(|it| it.packages).unwrap_or_default()
    }

    /// Says what its snapshots are to list.
    pub fn set_callers_packages(&self, sets: Vec<Vec<String>>) {
        *lock(&self.0.callers_packages) = sets;
    }

    /// Its processes stand still while the files are copied. Without a name, the image is known by its id alone,
    /// and the caller must [keep](Image::keep) it.
    pub async fn snapshot(&self, name: Option<&str>, taker: Taker) -> Result<Image> {
        require_support(&self.capabilities())?;
        let images = Images::open(&Store::locate()?)?;
        name.iter().try_for_each(|name| check_name(&images, name, taker))?;
        self.audit().record("snapshot", || serde_json::json!({"name": name}))?;
        // In a task of its own, so that a caller who leaves does not leave the sandbox stopped.
        let (this, name) = (self.clone(), name.map(String::from));
        tokio::spawn(async move { this.save(images, name, taker).await }).await.map_err(Error::internal)?
    }

    async fn save(&self, images: Images, name: Option<String>, taker: Taker) -> Result<Image> {
        let (staged, turn) = (images.stage()?, self.0.writing.lock().await);
        let (base, packages) = (self.image(), lock(&self.0.callers_packages).clone());
        let policy = self.policy();
        let workdir = policy.workdir.as_ref().filter(|_| policy.home.path.is_none());
        let workdir = workdir.map(|it| it.to_string_lossy().into_owned());
        let frozen = if self.is_frozen() { None } else { Some(Frozen::freeze(self).await?) };
        let files = staged.path().join("files");
        let root = self.copy_files(files.clone()).await;
        if let Some(frozen) = frozen {
            frozen.thaw().await?;
        }
        drop(turn);
        // Had it ended meanwhile, some of its files would have been gone.
        let root = self.require_running().and(root)?;
        on_thread(move || {
            let base = base.filter(|_| root == SnapshotRoot::Layers);
            let config = Config {
                snapshot: Some(Snapshot { root, is_callers: taker == Taker::Caller, packages, workdir }),
                ..base.as_ref().map(|it| it.config().clone()).unwrap_or_default()
            };
            // Or after a loss of power, the name could stand for empty files.
            images.flush()?;
            let image = images.commit(base.as_ref(), Some(&files), config)?;
            drop(staged);
            name.iter().try_for_each(|name| images.name(&image, name)).map(|()| image)
        })
        .await
    }

    async fn copy_files(&self, to: PathBuf) -> Result<SnapshotRoot> {
        let layers = self.plan().layers.as_ref();
        let upper = layers.and_then(|it| it.writable.as_ref()).map(|it| it.join("upper"));
        let grafts = self.plan().snapshot_grafts(self.policy());
        on_thread(move || IdMap::get().copy_layer(upper.as_deref(), &to, &[], &grafts)).await?;
        Ok(match self.instance().commit().await? {
            Some(image) => SnapshotRoot::Engine { backend: self.capabilities().name.into(), image },
            None if layers.is_some() => SnapshotRoot::Layers,
            None => SnapshotRoot::Host,
        })
    }
}

fn check_name(images: &Images, name: &str, taker: Taker) -> Result<()> {
    let is_callers = |image: Image| image.config().snapshot.as_ref().is_some_and(|it| it.is_callers);
    let full = images.local_name(name)?;
    match taker == Taker::Operator || images.find(&full)?.is_none_or(is_callers) {
        true => Ok(()),
        false => Err(ErrorCode::AlreadyExists
            .because(format!("the operator has an image named {name}"))
            .advise("choose another name")),
    }
}
