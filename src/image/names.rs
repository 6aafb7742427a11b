//! Names and cached build steps: small files that each point to a stored image.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::store::{read_json, short_hash};
use super::{Image, Images};
use crate::error::{Error, Result};
use crate::policy::image::reference::{Name, Reference, Version};

pub(super) const NAMES: &str = "names";
pub(super) const STEPS: &str = "steps";

/// What a name or a build step stands for.
#[derive(Serialize, Deserialize)]
pub(super) struct Pointer {
    /// Empty for a step.
    pub name: String,
    pub id: String,
    /// The state of the archive that it was read from.
    stamp: Option<String>,
}

impl Images {
    /// Gives an image the names that its archive has for it. Only the operator may, since a registry's are among them.
    pub fn take_names(&self, image: &Image, names: &[Name]) -> Result<()> {
        names.iter().try_for_each(|name| self.set_name(&name.to_string(), image, None))
    }

    /// Lists an image under a text that says where it is from, by which it cannot be asked for.
    pub fn describe(&self, image: &Image, origin: &str) -> Result<()> {
        match self.named(origin, None)? {
            Some(listed) if listed.id() == image.id() => Ok(()),
            _ => self.set_name(origin, image, None),
        }
    }

    /// Gives an image that was made here a name, `NAME[:TAG]`, which any other image loses.
    pub fn name(&self, image: &Image, name: &str) -> Result<()> {
        self.set_name(&self.local_name(name)?, image, None)
    }

    /// How the store spells a name for [`Self::name`], if it may be used.
    pub fn local_name(&self, text: &str) -> Result<String> {
        let refused = |cause: &str| Error::invalid(format!("an image cannot be named {text:.80?}: {cause}"));
        let Ok(Reference::Name(name @ Name { version: Version::Tag(_), .. })) = Reference::parse(text) else {
            return Err(refused("expected NAME or NAME:TAG, of letters, digits and ._-"));
        };
        let local = name.as_local().ok_or_else(|| refused("that names a registry; leave the host out"))?;
        if local != name && self.named(&name.to_string(), None)?.is_some() {
            return Err(refused("a pulled image has that name; choose another"));
        }
        Ok(local.to_string())
    }

    /// `name` is in full. With a `stamp`, only if it has that.
    pub(super) fn named(&self, name: &str, stamp: Option<&str>) -> Result<Option<Image>> {
        self.follow(&self.name_path(name), stamp)
    }

    pub(super) fn set_name(&self, name: &str, image: &Image, stamp: Option<String>) -> Result<()> {
        self.point(&self.name_path(name), image, name, stamp)
    }

    pub(super) fn name_path(&self, name: &str) -> PathBuf {
        self.root.join(NAMES).join(short_hash(name))
    }

    /// What an earlier build has made of the inputs that `key` stands for.
    pub fn cached_step(&self, key: &str) -> Result<Option<Image>> {
        self.follow(&self.step_path(key), None)
    }

    pub fn cache_step(&self, key: &str, image: &Image) -> Result<()> {
        self.point(&self.step_path(key), image, "", None)
    }

    fn step_path(&self, key: &str) -> PathBuf {
        self.root.join(STEPS).join(self.layer_name(key))
    }

    fn follow(&self, path: &Path, stamp: Option<&str>) -> Result<Option<Image>> {
        let pointer = read_json::<Pointer>(path)?.filter(|it| it.stamp.as_deref() == stamp);
        pointer.map_or(Ok(None), |it| self.with_id(&it.id))
    }

    fn point(&self, path: &Path, image: &Image, name: &str, stamp: Option<String>) -> Result<()> {
        let pointer = Pointer { name: name.into(), id: image.id().into(), stamp };
        self.write_json(path, &pointer, |from, to| fs::rename(from, to)).map(|()| image.keep())
    }
}
