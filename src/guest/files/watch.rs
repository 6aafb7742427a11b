//! Reports the changes in a directory, from inotify.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::super::wire::{CHUNK, Change, ChangeKind, Wire};
use super::status::Accounts;
use super::sys::{self, POLLIN, PollFd};
use super::{children, send};

/// Bits of inotify's mask, with what each means.
const KINDS: [(u32, ChangeKind); 5] = [
    (0x100 | 0x80, ChangeKind::Created),
    (0x2, ChangeKind::Written),
    (0x200, ChangeKind::Removed),
    (0x40, ChangeKind::MovedAway),
    (0x4, ChangeKind::Attributes),
];
const OVERFLOW: u32 = 0x4000;
const FORGOTTEN: u32 = 0x8000;
const ONLY_DIRECTORY: u32 = 0x0100_0000;
/// Leaves out files that have no name.
const NAMED_ONLY: u32 = 0x0400_0000;
const IS_DIRECTORY: u32 = 0x4000_0000;

struct Watcher {
    queue: File,
    root: PathBuf,
    recursive: bool,
    /// Present if each change is to come with its file's status.
    accounts: Option<Accounts>,
    /// Each watch, with its directory's path below the root.
    directories: Vec<(i32, PathBuf)>,
    output: File,
}

pub fn watch(
    root: PathBuf,
    recursive: bool,
    describe: bool,
    mut input: File,
    output: File,
) -> io::Result<()> {
    let (queue, accounts) = (sys::watcher()?, describe.then(Accounts::read));
    let mut watcher = Watcher { queue, root, recursive, accounts, directories: Vec::new(), output };
    watcher.add(PathBuf::new(), false)?;
    let (mut buffer, mut is_asked) = (vec![0; CHUNK], true);
    loop {
        while let Ok(length) = watcher.queue.read(&mut buffer) {
            watcher.report_all(&buffer[..length])?;
        }
        if is_asked {
            send(&Change::CaughtUp, &watcher.output)?;
        }
        let mut fds =
            [&input, &watcher.queue].map(|it| PollFd { fd: it.as_raw_fd(), events: POLLIN, revents: 0 });
        sys::poll(&mut fds, -1)?;
        is_asked = fds[0].revents != 0;
        if is_asked && input.read(&mut [0])? == 0 {
            return Ok(());
        }
    }
}

impl Watcher {
    /// Watches a directory and those below it. What a new one holds got there unseen, so that is reported.
    fn add(&mut self, directory: PathBuf, is_new: bool) -> io::Result<()> {
        let mask = KINDS.iter().fold(ONLY_DIRECTORY | NAMED_ONLY, |mask, (bits, _)| mask | bits);
        let mut pending = vec![directory];
        while let Some(directory) = pending.pop() {
            let path = self.root.join(&directory);
            let id = match sys::add_watch(self.queue.as_raw_fd(), &path, mask) {
                Ok(id) => id,
                // Past the kernel's limit, changes would be missed. Anything else is gone or closed to us.
                Err(error) if self.directories.is_empty() || error.kind() == io::ErrorKind::StorageFull => {
                    return Err(error);
                }
                Err(_) => continue,
            };
            for child in self.recursive.then(|| children(&path)).into_iter().flatten().flatten() {
                let (name, Ok(metadata)) = (directory.join(child.file_name()), child.metadata()) else {
                    continue;
                };
                if is_new {
                    self.report(ChangeKind::Created, &name)?;
                }
                if metadata.is_dir() {
                    pending.push(name);
                } else if is_new && metadata.is_file() && metadata.len() > 0 {
                    self.report(ChangeKind::Written, &name)?;
                }
            }
            self.directories.push((id, directory));
        }
        Ok(())
    }

    fn report_all(&mut self, mut events: &[u8]) -> io::Result<()> {
        while let Some(((id, mask), (_cookie, length))) = <((i32, u32), (u32, u32))>::take(&mut events) {
            let padded = events.split_off(..length as usize).unwrap_or_default();
            let name = OsStr::from_bytes(padded.split(|byte| *byte == 0).next().unwrap_or_default());
            if mask & OVERFLOW != 0 {
                send(&Change::Lost, &self.output)?;
            } else if mask & FORGOTTEN != 0 {
                self.directories.retain(|(watch, _)| *watch != id);
            }
            let directory = self.directories.iter().find(|(watch, _)| *watch == id && !name.is_empty());
            let kind = KINDS.iter().find(|(bits, _)| mask & bits != 0);
            let (Some((_, directory)), Some(&(_, kind))) = (directory, kind) else { continue };
            let name = directory.join(name);
            self.report(kind, &name)?;
            match kind {
                _ if !self.recursive || mask & IS_DIRECTORY == 0 => {}
                ChangeKind::Created => self.add(name, true)?,
                ChangeKind::MovedAway => self.directories.retain(|(watch, path)| {
                    let stays = !path.starts_with(&name);
                    if !stays {
                        sys::remove_watch(self.queue.as_raw_fd(), *watch);
                    }
                    stays
                }),
                _ => {}
            }
        }
        Ok(())
    }

    fn report(&self, kind: ChangeKind, name: &Path) -> io::Result<u64> {
        let accounts =
            self.accounts.iter().find(|_| !matches!(kind, ChangeKind::Removed | ChangeKind::MovedAway));
        let status = accounts.and_then(|accounts| accounts.describe(&self.root.join(name)).ok());
        send(&Change::Seen { kind, name: name.into(), status }, &self.output)
    }
}
