//! Lets packages be fetched again. An entry of the cache never changes, since sandboxes may be using it,
//! so a renewal changes a part of the key instead.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;

use super::digest;
use crate::error::{Error, Result};
use crate::host::random_hex;
use crate::host::store::{Store, make_private};
use crate::sync::lock;

/// The renewals that only this process knows of yet.
static PENDING: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

fn path_of(name: &str) -> Result<PathBuf> {
    Ok(Store::locate()?.cache.join("generations").join(name))
}

/// Empty until the first renewal.
pub(crate) fn of(key: &impl serde::Serialize) -> String {
    let name = digest(key);
    let pending = lock(&PENDING).get(&name).cloned();
    pending.or_else(|| fs::read_to_string(path_of(&name).ok()?).ok()).unwrap_or_default()
}

/// Unless it is committed, the last generation stays in use.
pub(crate) struct Renewal(String);

impl Renewal {
    pub fn begin(key: &impl serde::Serialize) -> Result<Self> {
        let (name, generation) = (digest(key), random_hex(8)?);
        lock(&PENDING).entry(name.clone()).or_insert(generation);
        Ok(Self(name))
    }

    pub fn commit(self) -> Result<()> {
        let Some(generation) = lock(&PENDING).get(&self.0).cloned() else { return Ok(()) };
        let path = path_of(&self.0)?;
        let staged = path.with_extension(&generation);
        (path.parent().map_or(Ok(()), make_private))
            .and_then(|()| fs::write(&staged, generation))
            .and_then(|()| fs::rename(&staged, &path))
            .map_err(|error| Error::io(format!("write {}", path.display()), error))
    }
}

impl Drop for Renewal {
    fn drop(&mut self) {
        lock(&PENDING).remove(&self.0);
    }
}
