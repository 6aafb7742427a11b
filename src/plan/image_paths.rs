//! Finds paths among an image's layers, and follows its links as a sandbox would: never out of the image.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::Layers;
use crate::guest::trees::locate;
use crate::host::read_bounded;

/// The kernel's limit.
const MAX_LINKS: usize = 40;

impl Layers {
    /// What is at a path that has no link on the way.
    pub fn find(&self, path: &Path) -> Option<(File, Metadata)> {
        let place = locate(&self.lower, path).ok()?.into_iter().next()?;
        place.metadata().ok().map(|metadata| (place, metadata))
    }

    pub fn read(&self, path: &Path, max_bytes: u64) -> Option<Vec<u8>> {
        let file = |path: &Path| self.find(path).filter(|it| it.1.is_file());
        let (place, _) = file(path).or_else(|| file(&self.resolve(path)?))?;
        read_bounded(format!("/proc/self/fd/{}", place.as_raw_fd()).as_ref(), max_bytes)
    }

    /// Where something at `path` lies, or would be made. Only the links to directories on the way are followed.
    pub fn real_place(&self, path: &Path) -> PathBuf {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return path.into() };
        let parent = self.real_place(parent);
        self.linked_directory(&parent).unwrap_or(parent).join(name)
    }

    /// Where the link at `place` leads, if there is one and that is a directory below the root.
    pub fn linked_directory(&self, place: &Path) -> Option<PathBuf> {
        self.link_at(place)?;
        self.resolve(place)
            .filter(|it| it.parent().is_some() && self.find(it).is_some_and(|it| it.1.is_dir()))
    }

    fn link_at(&self, place: &Path) -> Option<PathBuf> {
        // Far cheaper than a look through the overlay, and nearly always the end.
        let relative = place.strip_prefix("/").ok()?;
        self.lower.iter().find(|layer| layer.join(relative).is_symlink())?;
        let (link, _) = self.find(place).filter(|it| it.1.is_symlink())?;
        let target = rustix::fs::readlinkat(&link, "", Vec::new()).ok()?;
        Some(OsString::from_vec(target.into_bytes()).into())
    }

    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let (mut real, mut links) = (PathBuf::from("/"), 0);
        let mut pending = Vec::from_iter(path.iter().rev().map(OsString::from));
        while let Some(name) = pending.pop() {
            match name.as_encoded_bytes() {
                b"." => {}
                b".." => _ = real.pop(),
                _ => match self.link_at(&real.join(&name)) {
                    Some(_) if links == MAX_LINKS => return None,
                    Some(target) => {
                        links += 1;
                        pending.extend(target.iter().rev().map(OsString::from));
                    }
                    None => real.push(&name),
                },
            }
        }
        Some(real)
    }
}
