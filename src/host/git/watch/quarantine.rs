//! Takes a planted file out of the host's way, and keeps it where the user can get it back.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::super::entry::{Entry, handle};
use super::super::hazard::{Contents, QUARANTINED};
use crate::host::random_hex;
use crate::host::store::Store;

/// For one sandbox. What it plants after that is deleted.
const MAX_KEPT: usize = 1000;

pub(super) struct Quarantine {
    /// The workspace, after which the directory in the store is named.
    owner: PathBuf,
    kept: usize,
}

impl Quarantine {
    pub fn new(owner: &Path) -> Self {
        Self { owner: owner.into(), kept: 0 }
    }

    /// Replaces a file that has the contents `found` with what `clean` makes of those, or removes it. Returns where
    /// they are now.
    pub fn undo(
        &mut self,
        real: &Path,
        found: &Contents,
        clean: impl Fn(&Contents) -> Option<Contents>,
    ) -> io::Result<Option<PathBuf>> {
        let replacement = &clean(found);
        let entry = Entry::at(real)?;
        // A sandbox can close the directory to its owner.
        let mode = rustix::fs::fstat(&entry.parent)?.st_mode;
        if mode & 0o300 != 0o300 {
            rustix::fs::chmod(handle(&entry.parent), Mode::from_raw_mode(mode | 0o300))?;
        }
        self.kept += 1;
        let stored = (self.kept <= MAX_KEPT).then(|| self.place_for(real));
        // In one step where that can be, since a repository must not be without its config for a moment.
        if let (Contents::Text { .. }, Some(Contents::Text { text, mode })) = (found, replacement)
            && let Ok(kept) = stored.as_ref().map(|place| copy(found, place.as_ref().ok())).transpose()
            && let Ok(displaced) = entry.exchange(text, *mode)
        {
            // The user's git may have written the file since it was read, and what that added must stay.
            if let Some(text) = displaced.filter(|text| text != found.bytes()) {
                let newer = Contents::Text { text, mode: *mode };
                let place = kept.as_ref().and_then(|_| self.place_for(real).ok());
                if let Some(Contents::Text { text, mode }) = clean(&newer) {
                    entry.replace(&text, mode)?;
                }
                return Ok(copy(&newer, place.as_ref()).ok().or(kept));
            }
            return Ok(kept);
        }
        let kept = match stored {
            Some(place) => Some(set_aside(&entry, found, place.ok())?),
            None => entry.unlink().map(|()| None)?,
        };
        match replacement {
            Some(Contents::Text { text, mode }) => entry.replace(text, *mode)?,
            Some(Contents::Link(target)) => rustix::fs::symlinkat(target, &entry.parent, &entry.name)?,
            _ => {}
        }
        Ok(kept)
    }

    /// The name is flat, so that no repository comes about in the store.
    fn place_for(&self, real: &Path) -> io::Result<Entry> {
        let directory = Store::locate().and_then(|store| store.quarantine(&self.owner));
        let name = real.strip_prefix(&self.owner).unwrap_or(real).as_os_str().as_bytes();
        let plain =
            |byte: &u8| if byte.is_ascii_alphanumeric() || b".-".contains(byte) { *byte } else { b'_' };
        let name: String =
            name[name.len().saturating_sub(150)..].iter().map(|it| char::from(plain(it))).collect();
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S");
        let unique = random_hex(3).map_err(io::Error::other)?;
        Entry::at(&directory.map_err(io::Error::other)?.path.join(format!("{time}-{unique}-{name}")))
    }
}

fn set_aside(entry: &Entry, found: &Contents, place: Option<Entry>) -> io::Result<PathBuf> {
    if let Some(place) = place.as_ref().filter(|place| entry.rename_to(place).is_ok()) {
        return Ok(place.path.clone());
    }
    // The store is on another file system, or is full.
    let mut name = entry.name.clone();
    name.push(format!("{QUARANTINED}{}", random_hex(4).map_err(io::Error::other)?));
    let aside = entry.sibling(name)?;
    entry.rename_to(&aside)?;
    let copied = copy(found, place.as_ref()).and_then(|kept| aside.unlink().map(|()| kept));
    Ok(copied.unwrap_or(aside.path))
}

fn copy(contents: &Contents, place: Option<&Entry>) -> io::Result<PathBuf> {
    let place = place.ok_or(io::ErrorKind::NotFound)?;
    match contents {
        Contents::Text { text, mode } => {
            place.open(OFlags::WRONLY | OFlags::CREATE, mode | 0o600)?.write_all(text)?
        }
        Contents::Link(target) => rustix::fs::symlinkat(target, &place.parent, &place.name)?,
        Contents::Unread(_) => return Err(io::ErrorKind::Unsupported.into()),
    }
    Ok(place.path.clone())
}
