//! The files that go to the engine for a build.

use std::io;
use std::path::{Path, PathBuf};

use crate::host::dockerignore::{Exclusions, IGNORE_FILES};

pub(super) const FILE_NAME: &str = ".tideyard.Containerfile";
const MAX_BYTES: u64 = 256 << 20;

/// The same files give the same bytes, whatever their times and owners.
pub(super) fn pack(containerfile: &str, directory: Option<&Path>) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    // The second keeps both out of the image.
    for (name, text) in
        [(FILE_NAME, containerfile), (".dockerignore", &format!("{FILE_NAME}\n.dockerignore\n"))]
    {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, text.as_bytes())?;
    }
    let Some(root) = directory else { return archive.into_inner() };
    let rules = IGNORE_FILES
        .iter()
        .map(|name| root.join(name))
        .find(|file| file.exists())
        .map(std::fs::read_to_string);
    let exclusions = Exclusions::parse(&rules.transpose()?.unwrap_or_default())?;
    let mut pending = vec![PathBuf::new()];
    while let Some(directory) = pending.pop() {
        let mut entries = std::fs::read_dir(root.join(&directory))?.collect::<io::Result<Vec<_>>>()?;
        entries.sort_by_key(std::fs::DirEntry::file_name);
        for entry in entries {
            let (path, metadata) = (directory.join(entry.file_name()), entry.metadata()?);
            if IGNORE_FILES.iter().chain(&[".git"]).any(|name| path == Path::new(name)) {
                continue;
            }
            let is_excluded = exclusions.exclude(&path);
            pending.extend(
                (metadata.is_dir() && (!is_excluded || exclusions.may_spare_some_of(&path)))
                    .then(|| path.clone()),
            );
            if is_excluded {
                continue;
            }
            if archive.get_ref().len() as u64 + metadata.len() > MAX_BYTES {
                return Err(io::Error::other(format!(
                    "{} holds more than 256 MiB; leave some out with a .containerignore",
                    root.display()
                )));
            }
            archive.append_path_with_name(entry.path(), path)?;
        }
    }
    archive.into_inner()
}
