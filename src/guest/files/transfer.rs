//! The sandbox's side of copying files in and out.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::super::wire::archive::{self, Node};
use super::super::{sys, wire};
use super::atomic_file;

/// A link is followed only if it is `root` itself. Returns the size of all files.
pub fn pack(root: &Path, out: &mut impl Write) -> io::Result<u64> {
    let (mut pending, mut size) = (vec![PathBuf::new()], 0);
    while let Some(path) = pending.pop() {
        let is_root = path.as_os_str().is_empty();
        let full = if is_root { root.to_owned() } else { root.join(&path) };
        let found =
            if is_root { fs::metadata(&full) } else { fs::symlink_metadata(&full) }.and_then(|metadata| {
                let mode = metadata.mode() & 0o777;
                Ok(match metadata.file_type() {
                    kind if kind.is_file() => (
                        Node::File { mode },
                        Some(File::options().read(true).custom_flags(sys::O_NONBLOCK).open(&full)?),
                    ),
                    kind if kind.is_symlink() => (Node::Symlink { target: fs::read_link(&full)? }, None),
                    kind if kind.is_dir() => {
                        pending.extend(
                            fs::read_dir(&full)?
                                .map(|child| Ok(path.join(child?.file_name())))
                                .collect::<io::Result<Vec<_>>>()?,
                        );
                        (Node::Directory { mode }, None)
                    }
                    _ => return Err(io::Error::from_raw_os_error(sys::ENXIO)),
                })
            });
        match found {
            Ok((Node::File { mode }, Some(mut file))) => {
                size += archive::write_file(path, mode, &mut file, out)?
            }
            Ok((node, _)) => archive::write_record(path, node, out)?,
            Err(error) if is_root => return Err(error),
            Err(_) => archive::write_record(path, Node::LeftOut, out)?,
        }
    }
    archive::write_record("", Node::End, out)?;
    out.flush().map(|()| size)
}

/// Merges the stream into whatever is at `root`. Returns the size of all files.
pub fn unpack(root: &Path, input: &mut impl Read) -> io::Result<u64> {
    let mut size = 0;
    while let Some(record) = archive::read_record(input)? {
        let is_root = record.path.as_os_str().is_empty();
        let path = if is_root { root.to_owned() } else { root.join(record.path) };
        let old = fs::symlink_metadata(&path).ok();
        match record.node {
            Node::Directory { .. } if path.is_dir() => {}
            Node::Directory { mode } => {
                fs::create_dir_all(&path)?;
                fs::set_permissions(&path, Permissions::from_mode(mode | 0o700))?;
            }
            Node::File { mode } => {
                // Git's objects are read-only, and copying a tree twice must still work.
                if !is_root
                    && old
                        .is_some_and(|old| old.is_symlink() || old.is_file() && old.permissions().readonly())
                {
                    fs::remove_file(&path)?;
                }
                size += atomic_file::replace(&path, |file| wire::copy_chunks(input, file))?.value;
                fs::set_permissions(&path, Permissions::from_mode(mode))?;
            }
            Node::Symlink { target } => {
                old.map(|_| fs::remove_file(&path)).transpose()?;
                std::os::unix::fs::symlink(target, &path)?;
            }
            Node::LeftOut | Node::End => {}
        }
    }
    Ok(size)
}
