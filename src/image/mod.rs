//! Container images for the native back end: the store, and what fills it from registries and archives.
//!
//! An image is hostile input. `unpack.rs` keeps each layer to its own directory, and `budget.rs` has the limits.

mod archive;
mod budget;
mod config;
mod copy;
mod fetch;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod manifest;
mod mirrors;
mod names;
mod prune;
mod registry;
mod removal;
mod staging;
mod store;
mod stream;
mod unpack;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, ErrorCode, Result};
use crate::host::engine_settings::Login;
use crate::policy::image::reference::{LOCAL, Name, Reference};
use crate::policy::paths::Untrusted;
use crate::progress::Progress;
use crate::sync::on_thread;
pub(crate) use config::{Config, Snapshot, SnapshotRoot};
pub(crate) use copy::{Context, Filter, Source, Transfer, changed_mode};
use fetch::Fetch;
pub(crate) use prune::Listed;
#[cfg(feature = "serve")]
pub(crate) use registry::client_builder;
pub(crate) use staging::Staged;
pub(crate) use store::{Image, Images, Layer};

/// On whose word an image is fetched.
#[derive(Clone)]
pub(crate) struct Access {
    /// No setting of a pull is taken from there, and no link there is followed out.
    untrusted: Untrusted,
    /// Absent for the operator, who may name any registry or file.
    registries: Option<Vec<String>>,
    /// Takes the place of the user's stored logins.
    login: Option<Login>,
}

impl Access {
    pub fn operator(untrusted: &Untrusted) -> Self {
        Self { untrusted: untrusted.clone(), registries: None, login: None }
    }

    /// For a name from a caller, or from a file that a sandbox can write. `registries` are `--allow-registry`'s.
    pub fn limited(untrusted: &Untrusted, registries: &[String]) -> Self {
        Self { registries: Some(registries.to_vec()), ..Self::operator(untrusted) }
    }

    pub fn with_login(self, login: Option<Login>) -> Self {
        Self { login, ..self }
    }

    /// The registry that the image would be pulled from, if that is allowed.
    #[cfg(feature = "serve")]
    pub fn registry_of(&self, reference: &str) -> Result<String> {
        let parsed = parse(reference)?;
        self.check(&parsed)?;
        match parsed {
            Reference::Name(name) => Ok(name.registry().into()),
            _ => {
                Err(Error::invalid(format!("{reference:.200} names no registry"))
                    .advise("give the image's name"))
            }
        }
    }

    fn check(&self, reference: &Reference) -> Result<()> {
        let denied = |cause: String| ErrorCode::PermissionDenied.because(cause);
        match (reference, &self.registries) {
            (Reference::Name(name), Some(allowed)) if !allowed.iter().any(|it| it == name.registry()) => {
                Err(denied(format!("the image {name} is not stored, and its registry is not allowed"))
                    .advise(format!(
                        "the operator can run `tideyard pull {name}`, or add --allow-registry {}",
                        name.registry()
                    )))
            }
            (Reference::Archive(archive), Some(_)) => {
                Err(denied(format!("only the operator may name a file of the host's as an image: {archive}"))
                    .advise("store it with `tideyard pull`, and use its name or id"))
            }
            _ => Ok(()),
        }
    }
}

impl Images {
    /// The stored image of that name or id. A name without a registry is first that of a pulled image, so that no
    /// snapshot can take one's place.
    pub fn find(&self, reference: &str) -> Result<Option<Image>> {
        match parse(&self.in_full(reference)?)? {
            Reference::Id(id) => self.with_id(&id),
            Reference::Name(name) => {
                let named = |name: &Name| self.named(&name.to_string(), None).transpose();
                named(&name).or_else(|| named(&name.as_local()?)).transpose()
            }
            Reference::Archive(archive) => {
                let Ok(stamp) = archive::stamp(&archive) else { return Ok(None) };
                self.named(&archive.to_string(), Some(&stamp))
            }
        }
    }

    /// The stored image, or else [`Self::pull`]'s.
    pub async fn obtain(&self, reference: &str, access: &Access, progress: &Progress) -> Result<Image> {
        let parsed = parse(reference)?;
        if matches!(parsed, Reference::Archive(_)) {
            access.check(&parsed)?;
        }
        match self.find(reference)? {
            Some(image) => Ok(image),
            None => self.pull(reference, access, progress).await.map(|(image, _)| image),
        }
    }

    /// Asks the registry or reads the archive anew, and fetches the layers that are missing. Also returns the
    /// names that an archive has for the image.
    pub async fn pull(
        &self,
        reference: &str,
        access: &Access,
        progress: &Progress,
    ) -> Result<(Image, Vec<Name>)> {
        let parsed = parse(reference)?;
        let missing = ErrorCode::NotFound
            .because(format!("no stored image is named {reference}"))
            .advise("`tideyard images` lists them");
        let cancel = CancelOnDrop::default();
        let fetch =
            Fetch { images: self.clone(), progress: progress.clone(), is_cancelled: cancel.0.clone() };
        let access = access.clone();
        on_thread(move || match &parsed {
            Reference::Name(name) if name.registry() != LOCAL => {
                access.check(&parsed)?;
                registry::pull(name, &access, &fetch).map(|image| (image, Vec::new()))
            }
            Reference::Archive(archive) => {
                access.check(&parsed)?;
                archive::import(archive, &access.untrusted, &fetch)
            }
            _ => Err(missing),
        })
        .await
    }
}

fn parse(reference: &str) -> Result<Reference> {
    Reference::parse(reference)
        .map_err(|cause| Error::invalid(format!("{reference:.200?} is no image: {cause}")))
}

/// Stops a thread's work once nobody waits for it.
#[derive(Default)]
struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
