//! The paths that an `ignored:` glob has ever hidden. A sandbox can edit `.gitignore` and the index, and must not
//! get a file in its next run by that.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::host::store::{Store, make_private};

/// The empty file in the store that stands for a path.
pub(crate) fn marker(path: &Path) -> Result<PathBuf> {
    let name = blake3::hash(path.as_os_str().as_encoded_bytes()).to_hex();
    Ok(Store::locate()?.data.join("hidden").join(name.as_str()))
}

pub(super) fn was_ignored(path: &Path) -> bool {
    marker(path).is_ok_and(|it| it.exists())
}

pub(super) fn remember(path: &Path) -> Result<()> {
    let marker = marker(path)?;
    if marker.exists() {
        return Ok(());
    }
    (marker.parent().map_or(Ok(()), make_private))
        .and_then(|()| std::fs::write(&marker, ""))
        .map_err(|error| Error::io(format!("make {}", marker.display()), error))
}
