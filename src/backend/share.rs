//! Shares a directory with a running sandbox that can be given no new mount.

use std::fs;
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

/// Fills `to` with hard links to the files in `from`, or with copies where that fails. What is there already
/// stays. A sandbox made the tree, so a symbolic link is made anew: a copy would hold the host's file.
pub(super) fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    let mut pending = vec![(from.to_owned(), to.to_owned())];
    while let Some((from, to)) = pending.pop() {
        make_directory(&to)?;
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            let (kind, old, new) = (entry.file_type()?, entry.path(), to.join(entry.file_name()));
            if kind.is_dir() {
                pending.push((old, new));
            } else if new.symlink_metadata().is_ok() {
                continue;
            } else if kind.is_symlink() {
                symlink(fs::read_link(old)?, new)?;
            } else if fs::hard_link(&old, &new).is_err() {
                fs::copy(old, new)?;
            }
        }
    }
    Ok(())
}

pub(super) fn make_directory(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path).and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(0o755)))
}
