//! Copies a file or a tree between a confined place and an archive.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, OFlags};
use rustix::io::Errno;

use super::{Confined, READ, SEARCH, kind, read_link};
use crate::guest::wire::archive::{self, Node, Record};
use crate::guest::wire::copy_chunks;

const MAX_DEPTH: usize = 256;

/// What a copy did.
#[derive(Debug, Default)]
pub(crate) struct Copied {
    pub size: u64,
    /// The first few, and how many there are.
    pub left_out: (Vec<PathBuf>, usize),
    /// What was being copied last, for the message if that failed.
    pub current: PathBuf,
}

impl Copied {
    fn leave_out(&mut self, path: &Path) {
        self.left_out.1 += 1;
        self.left_out.0.extend((self.left_out.1 <= 10).then(|| path.to_owned()));
    }
}

impl Confined {
    /// Writes the file or tree as an archive.
    pub fn pack(&self, out: &mut impl Write, copied: &mut Copied) -> io::Result<()> {
        let (directory, _) = self.descend(self.path.parent().unwrap_or(Path::new("")), None)?;
        let name = self.path.file_name().unwrap_or(".".as_ref());
        self.pack_entry(&directory, name, Path::new(""), out, copied)?;
        archive::write_record("", Node::End, out)?;
        out.flush()
    }

    fn pack_entry(
        &self,
        directory: &OwnedFd,
        name: &OsStr,
        path: &Path,
        out: &mut impl Write,
        copied: &mut Copied,
    ) -> io::Result<()> {
        path.clone_into(&mut copied.current);
        let is_top = path.as_os_str().is_empty();
        let found = rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW).map(|it| kind(&it));
        let opened = match found {
            Ok(kind) if self.hides(&self.path.join(path), kind == FileType::Directory) => {
                Err(Errno::ROFS.into())
            }
            Ok(FileType::Symlink) if !is_top => {
                let target = read_link(directory, name)?;
                return archive::write_record(path, Node::Symlink { target }, out);
            }
            Ok(FileType::RegularFile) => self.open(directory, name, OFlags::RDONLY, READ),
            Ok(FileType::Directory) if path.iter().count() < MAX_DEPTH => {
                self.open(directory, name, OFlags::DIRECTORY, READ | SEARCH)
            }
            Ok(_) => Err(Errno::NXIO.into()),
            Err(errno) => Err(errno.into()),
        };
        match opened.map(|(fd, status)| (fd, kind(&status), status.st_mode)) {
            Ok((file, FileType::RegularFile, mode)) => {
                copied.size += archive::write_file(path, mode, &mut File::from(file), out)?
            }
            Ok((directory, FileType::Directory, mode)) => {
                archive::write_record(path, Node::Directory { mode: mode & 0o777 }, out)?;
                for entry in Dir::read_from(&directory)? {
                    let name = OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned();
                    if name != "." && name != ".." {
                        self.pack_entry(&directory, &name, &path.join(&name), out, copied)?;
                    }
                }
            }
            Err(error) if is_top => return Err(error),
            _ => copied.leave_out(path),
        }
        Ok(())
    }

    /// Merges an archive, which a sandbox made and may have forged, into whatever is at the path.
    pub fn unpack(&self, mut input: &mut dyn Read, copied: &mut Copied) -> io::Result<()> {
        let mut is_tree = None;
        while let Some(Record { path, node }) = archive::read_record(&mut input)? {
            // Only the first record is the thing itself, and only a directory has more.
            if is_tree == Some(false) || is_tree.is_some() == path.as_os_str().is_empty() {
                return Err(io::ErrorKind::InvalidData.into());
            }
            is_tree.get_or_insert(matches!(node, Node::Directory { .. }));
            path.clone_into(&mut copied.current);
            let full: PathBuf = self.path.iter().chain(&path).collect();
            match node {
                Node::Directory { mode } => drop(self.descend(&full, Some(mode))?),
                Node::File { mode } => {
                    copied.size += self.put_file(&full, mode, |file| copy_chunks(&mut input, file))?
                }
                Node::Symlink { target } if stays_inside(&path, &target) => self.put_link(&full, &target)?,
                _ => copied.leave_out(&path),
            }
        }
        Ok(())
    }
}

/// Whether a link at `path` in a tree leads to a place in that tree. It may climb only at its start,
/// through real directories: after a name, which could be another link, `..` might lead anywhere.
fn stays_inside(path: &Path, target: &Path) -> bool {
    let climbs = target.components().take_while(|part| *part == Component::ParentDir).count();
    climbs < path.iter().count()
        && target
            .components()
            .skip(climbs)
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unpack(root: &Path, records: &[(&str, Node)]) -> io::Result<Copied> {
        let mut stream = Vec::new();
        for (path, node) in records.iter().cloned().chain([("", Node::End)]) {
            match node {
                Node::File { mode } => {
                    archive::write_record(path, Node::File { mode }, &mut stream)?;
                    [&b"new"[..], b""]
                        .iter()
                        .try_for_each(|chunk| crate::guest::wire::write_chunk(chunk, &mut stream))?;
                }
                node => archive::write_record(path, node, &mut stream)?,
            }
        }
        let (place, mut copied) = (
            Confined { root: root.canonicalize()?, path: "out".into(), ..Confined::default() },
            Copied::default(),
        );
        place.unpack(&mut &stream[..], &mut copied).map(|()| copied)
    }

    const DIRECTORY: Node = Node::Directory { mode: 0o755 };

    #[test]
    fn a_forged_archive_cannot_write_through_its_own_link() {
        let root = tempfile::tempdir().unwrap();
        let link = Node::Symlink { target: "real".into() };
        let file = Node::File { mode: 0o644 };
        assert!(
            unpack(root.path(), &[("", DIRECTORY), ("real", DIRECTORY), ("link", link), ("link/file", file)])
                .is_err()
        );
        assert!(!root.path().join("out/real/file").exists());
    }

    #[test]
    fn a_forged_mode_gives_no_set_id_bit() {
        let root = tempfile::tempdir().unwrap();
        unpack(root.path(), &[("", Node::File { mode: 0o6755 })]).unwrap();
        assert_eq!(rustix::fs::stat(root.path().join("out")).unwrap().st_mode & 0o7700, 0o700);
    }

    #[test]
    fn only_links_that_stay_inside_are_made() {
        for (path, target, stays) in [
            ("a/l", "../b", true),
            ("l", "./a/b", true),
            ("l", "../b", false),
            ("a/l", "x/../..", false),
            ("l", "/etc", false),
            ("", "a", false),
        ] {
            assert_eq!(stays_inside(Path::new(path), Path::new(target)), stays, "{path} -> {target}");
        }
    }
}
