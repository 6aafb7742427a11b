//! The images of Tideyard's own store, as the back ends use them.

use super::BoxFuture;
use crate::error::Result;
use crate::host::store::Store;
use crate::image::{Access, Image, Images};
use crate::plan::Rootfs;
use crate::policy::image::{Base, Recipe};
use crate::policy::paths::Untrusted;
use crate::progress::Progress;

/// What the native back end has as the root, with this recipe.
pub(super) fn rootfs(recipe: &Recipe) -> Rootfs {
    match &recipe.base {
        Base::Default if recipe.apt_packages.is_empty() => Rootfs::Host,
        Base::Named(name) if find(name).is_some_and(|image| !image.is_root_file_system()) => Rootfs::Host,
        _ => Rootfs::Image,
    }
}

/// A failure shows again when the image is obtained.
pub(super) fn find(name: &str) -> Option<Image> {
    let store = Store::locate().ok().filter(|it| it.data.join("images").exists())?;
    Images::open(&store).and_then(|images| images.find(name)).ok()?
}

/// A caller's or a file's choice has become a stored image's id by now, so any other name is the operator's.
pub(super) fn obtain(
    recipe: &Recipe,
    untrusted: &Untrusted,
    progress: Progress,
) -> Option<BoxFuture<'static, Result<Image>>> {
    let Base::Named(name) = recipe.base.clone() else { return None };
    let access = Access::operator(untrusted);
    Some(Box::pin(async move { Images::open(&Store::locate()?)?.obtain(&name, &access, &progress).await }))
}
