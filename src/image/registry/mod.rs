//! Pulls from a registry. A mirror that fails or lacks a layer gives way to the next, and the last to the registry.

mod challenge;
mod download;
mod repository;
mod transport;

use super::fetch::{Blob, Fetch};
use super::manifest::{Document, parse};
use super::{Access, Image, mirrors};
use crate::error::{Error, ErrorCode, Result};
use crate::host::engine_settings::{Login, podman_login_files};
use crate::policy::image::reference::{Name, Version};
use crate::policy::paths::Untrusted;
use download::Download;
use repository::Repository;
#[cfg(feature = "serve")]
pub(crate) use transport::client_builder;

pub(super) fn pull(name: &Name, access: &Access, fetch: &Fetch) -> Result<Image> {
    let doing = format!("pulling the image {name}");
    let pull = || {
        fetch.progress.report(&doing);
        let image = from_first_that_has_it(name, access, fetch, &doing)?;
        fetch.images.set_name(&name.to_string(), &image, None).map(|()| image)
    };
    pull().map_err(|error: Error| error.within(format!("cannot pull the image {name}")))
}

/// A mirror that has the manifest may still lack a layer. Those that it has sent are kept.
fn from_first_that_has_it(name: &Name, access: &Access, fetch: &Fetch, doing: &str) -> Result<Image> {
    let from = |location: &Name| -> Result<Image> {
        // A caller's login is for the registry that it has named, and for no mirror.
        let given = access.login.clone().filter(|_| location.registry() == name.registry());
        let login = given.or_else(|| stored_login(location, &access.untrusted));
        let repository = Repository::connect(location, login, &access.untrusted)?;
        let (Version::Tag(reference) | Version::Digest(reference)) = &location.version;
        let top: Document = parse("manifest", &repository.manifest(reference)?)?;
        let found = top.resolve(|digest| repository.manifest(digest), |digest| repository.config(digest))?;
        fetch.store(doing, &found, |layer| Ok(Box::new(Download::start(&repository, layer)?) as Blob<'_>))
    };
    let mut mirrors = mirrors::locations(name, &access.untrusted)?;
    let last = mirrors.pop().unwrap_or_else(|| name.clone());
    for mirror in &mirrors {
        match from(mirror) {
            // No other source would mend a full disk, or a pull that nobody waits for.
            Err(error) if error.code() != ErrorCode::Io => {
                crate::operator::warn(format!("the mirror {mirror}: {error}"))
            }
            outcome => return outcome,
        }
    }
    from(&last)
}

fn stored_login(name: &Name, untrusted: &Untrusted) -> Option<Login> {
    let mut files = podman_login_files();
    files.retain(|file| untrusted.trusted(file).is_some());
    Login::stored(&files, name.registry(), &name.repository(), &untrusted.trusted_search_path())
}
