//! File operations. Each runs in a fork with a command's rights, so the kernel confines it.

pub mod atomic_file;
mod attributes;
mod freeze;
pub mod mounts;
mod processes;
mod save;
mod status;
mod transfer;
mod watch;

use std::collections::VecDeque;
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::reserve::Allowance;
use super::root::{self, Assumed};
use super::sys;
use super::task::Task;
use super::wire::{self, CHUNK, Entry, EntryKind, FileOperation, Outcome, Stage, Stream, Wire};

enum Failure {
    Io(io::Error),
    NotRegularFile,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// Takes the place of /tmp, for writes that cannot be staged beside their file.
static TEMPORARY: std::sync::OnceLock<PathBuf> = std::sync::OnceLock::new();

pub fn set_temporary_directory(path: &std::ffi::OsStr) {
    let _ = TEMPORARY.set(path.into());
}

fn temporary_directory() -> &'static Path {
    TEMPORARY.get().map_or(Path::new("/tmp"), |path| path)
}

pub fn start(
    operation: FileOperation,
    user: Option<String>,
    overrides_modes: bool,
    allowance: Allowance,
) -> io::Result<Task> {
    let mut task = Task::default();
    let input = File::from(task.pipe_input()?);
    let output = File::from(task.pipe_output(Stream::Stdout)?);
    task.fork(vec![input.as_raw_fd(), output.as_raw_fd()], |reporter| {
        let account = match operation {
            // These are about every account's processes.
            FileOperation::Measure | FileOperation::Freeze => Ok(Assumed(None)),
            // Whoever has closed a file of their own expects that to hold.
            FileOperation::Read { ref path, .. } if overrides_modes && is_closed_by_owner(path) => {
                root::assume(None)
            }
            _ if overrides_modes => root::assume_with_override(),
            _ => root::assume(user.as_deref()),
        };
        let account = match account {
            Ok(account) => account,
            Err(error) => return reporter.finish(Outcome::failed(Stage::Account, &error)),
        };
        let writes = operation.written_path().is_some();
        if operation.written_path().is_some_and(|path| path.iter().any(|name| name == ".git")) {
            // The git broker makes such writes, and for that our arguments must be readable.
            let _ = sys::set_dumpable(true);
        }
        let outcome = perform(operation, &allowance, input, output);
        if writes {
            account.end();
        }
        reporter.finish(match outcome {
            Ok(size) => Outcome::Done { size },
            Err(Failure::Io(error)) => Outcome::failed(Stage::FileOperation, &error),
            Err(Failure::NotRegularFile) => Outcome::Failed { stage: Stage::NotRegularFile, errno: 0 },
        });
    })?;
    Ok(task)
}

fn is_closed_by_owner(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|it| it.uid() == sys::own_ids().0 && it.mode() & 0o400 == 0)
}

fn perform(
    operation: FileOperation,
    allowance: &Allowance,
    input: File,
    mut output: File,
) -> Result<u64, Failure> {
    match operation {
        FileOperation::Read { path, skip_lines, max_bytes } => {
            read(&path, skip_lines, max_bytes, &mut output)
        }
        FileOperation::Write { path } => {
            require_regular_or_missing(&path)?;
            let mut input = BufReader::with_capacity(CHUNK, allowance.meter(input, &path));
            let replaced = atomic_file::replace(&path, |file| wire::copy_chunks(&mut input, file))?;
            if replaced.split_link {
                output.write_all(wire::SPLIT_LINK)?;
            }
            Ok(replaced.value)
        }
        FileOperation::List { path, depth, limit } => Ok(list(&path, depth, limit, &mut output)?),
        FileOperation::MakeDirectory { path, parents: true } => Ok(fs::create_dir_all(path).map(|()| 0)?),
        FileOperation::MakeDirectory { path, parents: false } => Ok(fs::create_dir(path).map(|()| 0)?),
        FileOperation::Pack { path } => {
            Ok(transfer::pack(&path, &mut BufWriter::with_capacity(CHUNK, output))?)
        }
        FileOperation::Unpack { path } => {
            Ok(transfer::unpack(&path, &mut BufReader::with_capacity(CHUNK, allowance.meter(input, &path)))?)
        }
        FileOperation::Remove { path, recursive } => Ok(remove(&path, recursive).map(|()| 0)?),
        FileOperation::Save { path, labels } => {
            require_regular_or_missing(&path)?;
            Ok(save::save(
                &path,
                &labels,
                &mut BufReader::with_capacity(CHUNK, allowance.meter(input, &path)),
            )?)
        }
        FileOperation::Describe { path } => Ok(send(&status::Accounts::read().describe(&path)?, &output)?),
        FileOperation::Walk { path, depth } => Ok(status::Accounts::read().walk(&path, depth, &output)?),
        FileOperation::Move { from, to } => Ok(save::relocate(&from, &to).map(|()| 0)?),
        FileOperation::Watch { path, recursive, describe } => {
            Ok(watch::watch(path, recursive, describe, input, output).map(|()| 0)?)
        }
        FileOperation::Measure => Ok(send(&processes::measure(), &output)?),
        FileOperation::Freeze => Ok(freeze::freeze(input, output).map(|()| 0)?),
    }
}

fn send(record: &impl Wire, mut output: &File) -> io::Result<u64> {
    let mut frame = Vec::new();
    wire::put_frame(wire::CONTROL, record, &mut frame);
    output.write_all(&frame).map(|()| 0)
}

fn require_regular(metadata: &fs::Metadata) -> Result<(), Failure> {
    match metadata {
        _ if metadata.is_file() => Ok(()),
        _ if metadata.is_dir() => Err(io::Error::from_raw_os_error(sys::EISDIR).into()),
        _ => Err(Failure::NotRegularFile),
    }
}

fn require_regular_or_missing(path: &Path) -> Result<(), Failure> {
    fs::metadata(path).map_or(Ok(()), |old| require_regular(&old))
}

fn read(path: &Path, skip_lines: u64, max_bytes: u64, output: &mut File) -> Result<u64, Failure> {
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    let file = OpenOptions::new().read(true).custom_flags(sys::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    require_regular(&metadata)?;
    let mut reader = BufReader::with_capacity(CHUNK, file);
    for _ in 0..skip_lines {
        if reader.skip_until(b'\n')? == 0 {
            break;
        }
    }
    io::copy(&mut reader.take(max_bytes), output)?;
    Ok(metadata.len())
}

/// In the order of their names.
fn children(directory: &Path) -> io::Result<Vec<fs::DirEntry>> {
    let mut children: Vec<_> = fs::read_dir(directory)?.flatten().collect();
    children.sort_by_cached_key(fs::DirEntry::file_name);
    Ok(children)
}

/// Breadth first, so that a cut list still shows the top of the tree.
fn list(root: &Path, depth: u32, limit: u32, output: &mut File) -> io::Result<u64> {
    let mut pending = VecDeque::from([(PathBuf::new(), 1)]);
    let (mut encoded, mut count) = (Vec::new(), 0);
    while let Some((directory, level)) = pending.pop_front()
        && count < limit
    {
        let children = match children(&root.join(&directory)) {
            Ok(children) => children,
            Err(_) if level > 1 => continue,
            Err(error) => return Err(error),
        };
        for child in children.iter().take((limit - count) as usize) {
            let Ok(metadata) = child.metadata() else { continue };
            let kind = kind_of(&metadata);
            let size = if kind == EntryKind::File { metadata.len() } else { 0 };
            let entry = Entry { path: directory.join(child.file_name()), kind, size };
            entry.put(&mut encoded);
            count += 1;
            if kind == EntryKind::Directory && level < depth {
                pending.push_back((entry.path, level + 1));
            }
        }
    }
    output.write_all(&encoded)?;
    Ok(count.into())
}

fn kind_of(metadata: &fs::Metadata) -> EntryKind {
    match metadata.file_type() {
        kind if kind.is_file() => EntryKind::File,
        kind if kind.is_dir() => EntryKind::Directory,
        kind if kind.is_symlink() => EntryKind::Symlink,
        _ => EntryKind::Other,
    }
}

fn remove(path: &Path, recursive: bool) -> io::Result<()> {
    // Without its trailing slash, a link to a directory names the link.
    let path: PathBuf = path.components().collect();
    if !fs::symlink_metadata(&path)?.is_dir() {
        return fs::remove_file(path);
    }
    if !recursive {
        return fs::remove_dir(path);
    }
    // A mount point cannot be removed, so find that out before deleting all that lies around it.
    let real = fs::canonicalize(&path)?;
    let holds_mount_point = mounts::read()?.iter().any(|mount| mount.path.starts_with(&real));
    if holds_mount_point || (super::is_supervised() && is_grant(&real)?) {
        return Err(io::Error::from_raw_os_error(sys::EBUSY));
    }
    fs::remove_dir_all(path)
}

/// Without mounts: whether it holds the workspace, or only what is in it could be removed.
fn is_grant(directory: &Path) -> io::Result<bool> {
    // Renaming a directory to itself changes nothing, and takes the right to remove it.
    let is_fixed =
        || fs::rename(directory, directory).is_err_and(|it| it.raw_os_error() == Some(sys::EACCES));
    Ok(std::env::current_dir()?.starts_with(directory) || is_fixed())
}
