//! Adds the mounts of `--hide` to a running sandbox. As in the executor, nothing in the child allocates.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, Stat, Timespec, Timestamps};
use rustix::io::{Errno, Result};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags};
use rustix::thread::ThreadNameSpaceType;

use super::executor::{become_user, clone_tree, open_exactly};
use super::identity::Ids;
use super::steps::c_path;
use super::sys;
use crate::host::hidden::Cover;

const READ_ONLY: u64 = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_RDONLY;
/// In /.tideyard, with no rights for anyone. It holds the covers' sources, and the pins.
const STORE: &CStr = c"covers";

/// A slot is a name in the [`STORE`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum CoverStep {
    Hide(CString),
    Pin { target: CString, slot: CString },
    Substitute { parent: CString, name: CString, slot: CString, contents: Vec<u8>, modified: Duration },
}

/// Gives out one sandbox's slots.
#[derive(Default)]
pub(super) struct Slots {
    pins: usize,
    substitutes: HashMap<PathBuf, usize>,
}

impl Slots {
    pub fn step(&mut self, cover: Cover) -> CoverStep {
        let slot = |kind, number| c_path(format!("{kind}-{number}").as_ref());
        match cover {
            Cover::Hide(path) => CoverStep::Hide(c_path(&path)),
            Cover::Pin(path) => {
                self.pins += 1;
                CoverStep::Pin { target: c_path(&path), slot: slot("pin", self.pins) }
            }
            Cover::Substitute { path, contents, modified } => {
                let next = self.substitutes.len();
                CoverStep::Substitute {
                    parent: c_path(path.parent().unwrap_or(&path)),
                    name: c_path(Path::new(path.file_name().unwrap_or_default())),
                    slot: slot("substitute", *self.substitutes.entry(path).or_insert(next)),
                    contents,
                    modified: modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default(),
                }
            }
        }
    }
}

struct Store {
    /// As the sandbox has it. Only from there can a mount be cloned.
    sealed: OwnedFd,
    writable: OwnedFd,
    device: u64,
}

pub(super) fn perform(sandbox: BorrowedFd<'_>, owner: Ids, steps: &[CoverStep]) -> Result<()> {
    rustix::thread::move_into_thread_name_spaces(
        sandbox,
        ThreadNameSpaceType::USER | ThreadNameSpaceType::MOUNT,
    )?;
    become_user(owner)?;
    // The root is sealed, but a copy of its mount, which only we see, need not be.
    let own = open_exactly(CWD, c"/.tideyard")?;
    let copy = clone_one(&own)?;
    sys::unseal_mount(copy.as_fd())?;
    let is_new = rustix::fs::mkdirat(&copy, STORE, Mode::empty()).is_ok();
    let store = Store {
        sealed: open_exactly(own.as_fd(), STORE)?,
        writable: open_exactly(copy.as_fd(), STORE)?,
        device: rustix::fs::fstat(&own)?.st_dev,
    };
    if is_new {
        rustix::fs::mkdirat(&store.writable, c"directory", Mode::empty())?;
        store.create(c"file", Mode::empty())?;
    }
    steps.iter().try_for_each(|step| match store.perform(step) {
        // It was removed or renamed meanwhile, and whatever comes in its place is reported too.
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(()),
        outcome => outcome,
    })
}

impl Store {
    fn perform(&self, step: &CoverStep) -> Result<()> {
        match step {
            CoverStep::Hide(target) => {
                let target = open_exactly(CWD, target)?;
                match rustix::fs::fstat(&target)? {
                    status if self.is_hidden(&status) => Ok(()),
                    status if FileType::from_raw_mode(status.st_mode).is_dir() => {
                        self.bind(c"directory", &target)
                    }
                    _ => self.bind(c"file", &target),
                }
            }
            // The kernel refuses to rename a directory that is a mount point anywhere in the namespace. In its own
            // place, a mount would make each rename into it fail with EXDEV.
            CoverStep::Pin { target, slot } => {
                let target = match open_exactly(CWD, target)? {
                    it if FileType::from_raw_mode(rustix::fs::fstat(&it)?.st_mode).is_dir() => it,
                    _ => return Ok(()),
                };
                let copy = clone_one(&target).or_else(|_| clone_tree(target.as_fd(), READ_ONLY, None))?;
                rustix::fs::mkdirat(&self.writable, slot.as_c_str(), Mode::empty())?;
                attach(&copy, &open_exactly(self.sealed.as_fd(), slot)?)?;
                self.bind(c"directory", &copy)
            }
            CoverStep::Substitute { parent, name, slot, contents, modified } => {
                let parent = open_exactly(CWD, parent)?;
                let _ = rustix::fs::unlinkat(&self.writable, slot.as_c_str(), AtFlags::empty());
                let (file, mut rest) = (self.create(slot, Mode::RUSR)?, &contents[..]);
                while !rest.is_empty() {
                    rest = rest.get(rustix::io::write(&file, rest)?..).unwrap_or_default();
                }
                let time = Timespec::try_from(*modified).map_err(|_| Errno::INVAL)?;
                rustix::fs::futimens(&file, &Timestamps { last_access: time, last_modification: time })?;
                match rustix::fs::statat(&parent, name.as_c_str(), AtFlags::SYMLINK_NOFOLLOW)? {
                    status
                        if self.is_hidden(&status) || !FileType::from_raw_mode(status.st_mode).is_file() =>
                    {
                        return Ok(());
                    }
                    status if status.st_dev == self.device => {
                        rustix::process::fchdir(&parent)?;
                        // It fails if the host has just replaced the file, which unmounts it too.
                        let _ = rustix::mount::unmount(
                            name.as_c_str(),
                            UnmountFlags::DETACH | UnmountFlags::NOFOLLOW,
                        );
                    }
                    _ => {}
                }
                self.bind(slot, &open_exactly(parent.as_fd(), name)?)
            }
        }
    }

    fn is_hidden(&self, status: &Stat) -> bool {
        status.st_dev == self.device && status.st_mode & 0o777 == 0
    }

    fn create(&self, name: &CStr, mode: Mode) -> Result<OwnedFd> {
        rustix::fs::openat(&self.writable, name, OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY, mode)
    }

    fn bind(&self, name: &CStr, target: &OwnedFd) -> Result<()> {
        // A source that is missing must not pass for a target that is gone.
        let source = open_exactly(self.sealed.as_fd(), name).map_err(|_| Errno::IO)?;
        attach(&clone_tree(source.as_fd(), READ_ONLY, None)?, target)
    }
}

/// Without the mounts below it, which fails if some of those came from the host.
fn clone_one(source: &OwnedFd) -> Result<OwnedFd> {
    rustix::mount::open_tree(source, c"", OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_EMPTY_PATH)
}

fn attach(mount: &OwnedFd, target: &OwnedFd) -> Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    rustix::mount::move_mount(mount, c"", target, c"", flags)
}
