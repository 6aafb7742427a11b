//! The images of Tideyard's own store, as the back ends use them.

use super::BoxFuture;
use crate::error::{Error, ErrorCode, Result};
use crate::host::store::Store;
use crate::image::{Access, Image, Images, SnapshotRoot};
use crate::plan::Rootfs;
use crate::policy::Policy;
use crate::policy::image::{Base, Recipe};
use crate::policy::paths::Untrusted;
use crate::progress::Progress;

/// What the native back end has as the root, under this policy.
pub(super) fn rootfs(policy: &Policy) -> Rootfs {
    let recipe = &policy.image;
    match &recipe.base {
        _ if policy.build_layer.is_some() => Rootfs::Image,
        Base::Default if recipe.apt_packages.is_empty() => Rootfs::Host,
        Base::Named(name) if find(name).is_some_and(|image| root_of(&image) == Some(&SnapshotRoot::Host)) => {
            Rootfs::Host
        }
        _ => Rootfs::Image,
    }
}

/// A failure shows again when the image is obtained.
fn find(name: &str) -> Option<Image> {
    let store = Store::locate().ok().filter(|it| it.data.join("images").exists())?;
    Images::open(&store).and_then(|images| images.find(name)).ok()?
}

/// A caller's or a file's choice has become a stored image's id by now, so any other name is the operator's.
pub(super) fn obtain(
    recipe: &Recipe,
    untrusted: &Untrusted,
    progress: Progress,
) -> Option<BoxFuture<'static, Result<Image>>> {
    let name = match (&recipe.stored, &recipe.base) {
        (Some(name), _) | (None, Base::Named(name)) => name.clone(),
        _ => return None,
    };
    let access = Access::operator(untrusted);
    Some(Box::pin(async move {
        let image = Images::open(&Store::locate()?)?.obtain(&name, &access, &progress).await?;
        match root_of(&image) {
            Some(SnapshotRoot::Engine { backend, .. }) => Err(taken_elsewhere(&name, backend)),
            _ => Ok(image),
        }
    }))
}

/// The snapshot that a recipe names for a container, and its root's id in the engine.
#[cfg(feature = "containers")]
pub(super) fn for_engine(recipe: &Recipe, ours: &str) -> Result<Option<(Image, String)>> {
    let Base::Named(name) = &recipe.base else { return Ok(None) };
    let Some(found) = find(name) else { return Ok(None) };
    match root_of(&found).cloned() {
        Some(SnapshotRoot::Engine { backend, image }) if backend == ours => Ok(Some((found, image))),
        // A name may be an image's in the engine too.
        _ if name != found.id() => Ok(None),
        Some(SnapshotRoot::Engine { backend, .. }) => Err(taken_elsewhere(name, &backend)),
        Some(_) => Err(taken_elsewhere(name, "native")),
        None => Ok(None),
    }
}

fn root_of(image: &Image) -> Option<&SnapshotRoot> {
    image.config().snapshot.as_ref().map(|it| &it.root)
}

fn taken_elsewhere(name: &str, backend: &str) -> Error {
    ErrorCode::Unsupported
        .because(format!("the snapshot {name} was taken on the {backend} back end"))
        .advise(format!("start it with --backend {backend}"))
}
