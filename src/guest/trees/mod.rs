//! Changes, measures, copies and removes trees on the host whose files belong to the accounts of an image.
//!
//! The user can do that only from a user namespace, which a process with threads cannot enter.

mod copy;
mod read;

use std::fs::{self, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use super::sys;
use super::wire::{Owner, TreeJob, TreeSize, Wire, read_counted};
pub use copy::locate;

/// A sandbox that cannot become root has mounts of its own here, so what a layer has there does not count.
pub fn is_covered(path: &Path) -> bool {
    ["dev", "home/user", "run", "tmp", "var/tmp", "workspace"].iter().any(|it| path.starts_with(it))
}

pub fn serve(in_user_namespace: bool) -> io::Result<()> {
    let mut output = io::stdout();
    if in_user_namespace {
        sys::enter_new_user_namespace()?;
        output.write_all(&[0]).and_then(|()| output.flush())?;
    }
    let (job, mut answer) = (read_counted(&mut io::stdin())?, Vec::new());
    sys::set_descriptor_limit(u64::MAX);
    perform(job)?.put(&mut answer);
    output.write_all(&answer).and_then(|()| output.flush())
}

fn perform(job: TreeJob) -> io::Result<TreeSize> {
    match job {
        TreeJob::Measure { root, user } => return measure(&root, user),
        TreeJob::Give { root, owners } => owners.iter().try_for_each(|owner| give(&root, owner)),
        TreeJob::CopyLayer { from, to, left_out, grafts, root_ids } => {
            copy::layer(from.as_deref(), &to, &left_out, &grafts, root_ids)
        }
        TreeJob::Fill { layers, path, directory } => fill(&layers, &path, &directory),
        TreeJob::Read { layers } => read::serve(&layers),
        TreeJob::Move { from, to } => fs::rename(from, to),
        TreeJob::Remove { root } => remove_tree(&root),
    }
    .map(|()| TreeSize::default())
}

fn give(root: &Path, Owner { path, uid, gid, mode }: &Owner) -> io::Result<()> {
    let file = sys::open_beneath(root, path)?;
    let link = super::notify::caller::handle(&file);
    // In this order, since a change of owner clears the set-id bits.
    sys::set_owner(&file, *uid, *gid)?;
    if file.metadata()?.is_symlink() {
        Ok(())
    } else {
        fs::set_permissions(link, Permissions::from_mode(*mode))
    }
}

/// The copy takes the empty directory's place only when it is whole, and gets its owner and mode.
fn fill(layers: &[PathBuf], path: &Path, directory: &Path) -> io::Result<()> {
    let (draft, old) = (directory.with_extension("draft"), directory.symlink_metadata()?);
    if draft.exists() {
        remove_tree(&draft)?;
    }
    copy::export(layers, path, &draft)?;
    give(&draft, &Owner { path: PathBuf::new(), uid: old.uid(), gid: old.gid(), mode: old.mode() })?;
    fs::rename(draft, directory)
}

fn measure(root: &Path, user: Option<u32>) -> io::Result<TreeSize> {
    let is_writable = |it: &Metadata| {
        let by_group = Some(it.gid()) == user && it.mode() & 0o020 != 0;
        !it.is_symlink() && (Some(it.uid()) == user || by_group || it.mode() & 0o002 != 0)
    };
    let (mut size, mut pending) = (TreeSize::default(), vec![PathBuf::new()]);
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(root.join(&directory))? {
            let entry = entry?;
            let (path, found) = (directory.join(entry.file_name()), entry.metadata()?);
            size.files += 1;
            size.bytes += found.blocks() * 512 / if found.is_dir() { 1 } else { found.nlink().max(1) };
            size.needs_range |= is_writable(&found) && !is_covered(&path);
            pending.extend(found.is_dir().then_some(path));
        }
    }
    Ok(size)
}

fn make_directory(path: &Path, (uid, gid): (u32, u32)) -> io::Result<()> {
    fs::create_dir(path)?;
    lchown(path, Some(uid), Some(gid))?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

/// Removes what a dead sandbox left, however deep, and read-only directories (as in Go's module cache)
/// too. Each directory is moved to the top before it is emptied, so no path is ever long.
/// The files at the top go first.
pub fn remove_tree(root: &Path) -> io::Result<()> {
    let open_up = |path: &Path| fs::set_permissions(path, Permissions::from_mode(0o700));
    if !root.symlink_metadata()?.is_dir() {
        return fs::remove_file(root);
    }
    let (mut pending, mut moved) = (vec![root.to_owned()], 0u64);
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(&directory)?.collect::<io::Result<Vec<_>>>()? {
            let mut path = entry.path();
            if !entry.file_type()?.is_dir() {
                fs::remove_file(path)?;
                continue;
            }
            if let Err(error) = open_up(&path) {
                // Another account's goes all the same if it is empty, as an unused layer is.
                fs::remove_dir(path).map_err(|_| error)?;
                continue;
            }
            if directory != root {
                let unused = (moved..)
                    .map(|number| (number, root.join(format!(".{number}"))))
                    .find(|(_, it)| !it.exists());
                let (number, top) = unused.ok_or(io::ErrorKind::AlreadyExists)?;
                fs::rename(&path, &top)?;
                (moved, path) = (number + 1, top);
            }
            pending.push(path);
        }
        if directory != root {
            fs::remove_dir(directory)?;
        }
    }
    fs::remove_dir(root)
}
