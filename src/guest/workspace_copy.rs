//! The sandbox's side of keeping a copy of the workspace in step with the host's.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::sys;
use super::task::Task;
use super::wire::archive::{self, Node};
use super::wire::listing::{self, MirrorStep, Stamp};
use super::wire::{Blob, CHUNK, Outcome, Stage, Stream, Wire};

pub fn start(root: PathBuf, step: MirrorStep) -> io::Result<Task> {
    let mut task = Task::default();
    let output = File::from(task.pipe_output(Stream::Stdout)?);
    task.fork(vec![output.as_raw_fd()], |reporter| {
        let mut output = BufWriter::with_capacity(CHUNK, output);
        let outcome = match step {
            MirrorStep::List { skip, digests } => {
                list(&root, &skip.into_iter().collect(), &digests, &mut output)
            }
            MirrorStep::Pack { paths } => pack(&root, paths, &mut output),
            MirrorStep::Survey => survey(&root, &mut output),
            MirrorStep::Adjust { steps } => {
                steps.iter().try_for_each(|(path, mode)| adjust(&root.join(path), *mode))
            }
        };
        let outcome = outcome.and_then(|()| output.flush());
        reporter.finish(outcome.map_or_else(
            |error| Outcome::failed(Stage::FileOperation, &error),
            |()| Outcome::Done { size: 0 },
        ));
    })?;
    Ok(task)
}

/// `wanted` tells of each entry whether to list it, and whether to look into it. Also names the directories
/// that cannot be read, so that the host does not take their files for deleted.
fn walk(
    root: &Path,
    wanted: impl Fn(&Path, &Metadata) -> Option<(Stamp, bool)>,
) -> (Vec<(PathBuf, Stamp)>, Vec<PathBuf>) {
    let (mut pending, mut items, mut unreadable) = (vec![PathBuf::new()], Vec::new(), Vec::new());
    while let Some(directory) = pending.pop() {
        let listed = fs::read_dir(root.join(&directory)).and_then(|entries| {
            for entry in entries {
                let entry = entry?;
                let path = directory.join(entry.file_name());
                let found = match entry.metadata() {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                    other => wanted(&path, &other?),
                };
                if let Some((stamp, looks_into)) = found {
                    pending.extend((stamp.is_directory() && looks_into).then(|| path.clone()));
                    items.push((path, stamp));
                }
            }
            Ok(())
        });
        unreadable.extend(listed.err().map(|_| directory));
    }
    (items, unreadable)
}

fn survey(root: &Path, out: &mut impl Write) -> io::Result<()> {
    let mut answer = Vec::new();
    walk(root, |_, metadata| Some((Stamp { mode: metadata.mode(), ..Stamp::of(metadata)? }, true)))
        .put(&mut answer);
    out.write_all(&answer)
}

fn adjust(path: &Path, mode: Option<u32>) -> io::Result<()> {
    match (fs::symlink_metadata(path), mode) {
        (Err(error), None) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        (Err(error), _) => Err(error),
        (Ok(found), None) if found.is_dir() => fs::remove_dir(path),
        (Ok(_), None) => fs::remove_file(path),
        (Ok(found), Some(_)) if found.is_symlink() => Ok(()),
        (Ok(_), Some(mode)) => fs::set_permissions(path, Permissions::from_mode(mode)),
    }
}

fn list(root: &Path, skip: &BTreeSet<PathBuf>, known: &[u64], out: &mut impl Write) -> io::Result<()> {
    let (mut items, unreadable) = walk(root, |path, metadata| {
        Some((Stamp::of(metadata).filter(|_| !path.ends_with(".git"))?, !skip.contains(path)))
    });
    let digests = listing::digests(items.iter().map(|(path, stamp)| (path, stamp)), 0);
    let differing: Vec<u8> =
        (0..=u8::MAX).filter(|at| known.get(usize::from(*at)) != digests.get(usize::from(*at))).collect();
    items.retain(|(path, _)| differing.binary_search(&listing::bucket(path)).is_ok());
    let mut answer = Vec::new();
    ((Blob(differing), unreadable), items).put(&mut answer);
    out.write_all(&answer)
}

fn pack(root: &Path, paths: Vec<PathBuf>, out: &mut impl Write) -> io::Result<()> {
    archive::write_record("", Node::Directory { mode: 0o700 }, out)?;
    for path in paths {
        let full = root.join(&path);
        let open = || File::options().read(true).custom_flags(sys::O_NONBLOCK).open(&full);
        if let Ok(target) = fs::read_link(&full) {
            archive::write_record(path, Node::Symlink { target }, out)?;
            continue;
        }
        match open().and_then(|file| Ok((file.metadata()?, file))) {
            Ok((metadata, mut file)) if metadata.is_file() => {
                _ = archive::write_file(path, metadata.mode(), &mut file, out)?
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                archive::write_record(path, Node::LeftOut, out)?
            }
            // It has changed since the listing, and the next one will say how.
            _ => {}
        }
    }
    archive::write_record("", Node::End, out)
}
