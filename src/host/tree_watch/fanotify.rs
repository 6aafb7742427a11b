//! A fanotify group as any user can have one: marks on single inodes, and events that name them by their handles.
//!
//! Its marks have a limit of their own, so they take none of the inotify watches that an editor needs.

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use libc::{FAN_ATTRIB, FAN_CLOSE_WRITE, FAN_MODIFY, FAN_ONDIR, FAN_OPEN};
use rustix::io::Errno;

use crate::host::{machine_memory, sys};

const NAME_EVENTS: u64 = libc::FAN_CREATE | libc::FAN_DELETE | libc::FAN_MOVE;
const LEAVING_EVENTS: u64 = libc::FAN_DELETE_SELF | libc::FAN_MOVE_SELF;
/// `truncate` modifies a file without opening it, and a mapping does so without `FAN_MODIFY`.
const CHANGE_EVENTS: u64 = FAN_MODIFY | FAN_ATTRIB | FAN_CLOSE_WRITE;
pub(super) const DIRECTORY_EVENTS: u64 = NAME_EVENTS | LEAVING_EVENTS | FAN_ATTRIB | FAN_ONDIR;
pub(super) const FILE_EVENTS: u64 = CHANGE_EVENTS | LEAVING_EVENTS | FAN_OPEN;

/// Of an event, without its records.
const EVENT_BYTES: usize = 24;
/// Before the handle in a record: its type, its length and the file system's id.
const RECORD_BYTES: usize = 12;
/// A mark keeps its inode in the kernel's memory.
const MARK_BYTES: u64 = 1200;

/// Inodes are given as by [`sys::file_handle`].
pub(super) enum Event<'a> {
    /// In this directory, the name has come, gone, or passed to another inode.
    Renamed(&'a [u8], &'a OsStr),
    /// It was moved or deleted.
    Left(&'a [u8]),
    Changed(&'a [u8]),
    /// A directory's own times, mode, owner or attributes were set.
    Touched(&'a [u8]),
    /// The kernel does not say whether for writing.
    Opened(&'a [u8]),
    /// Anything may have happened.
    Lost,
}

pub(super) struct Group {
    queue: OwnedFd,
    /// For root, whom the kernel does not limit: a sixteenth of the memory.
    pub max_marks: usize,
}

impl AsFd for Group {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

impl Group {
    pub fn new() -> io::Result<Self> {
        let flags =
            libc::FAN_CLOEXEC | libc::FAN_NONBLOCK | libc::FAN_REPORT_FID | libc::FAN_REPORT_DFID_NAME;
        Ok(match sys::fanotify_init(flags | libc::FAN_UNLIMITED_MARKS) {
            Ok(queue) => Self { queue, max_marks: (machine_memory() / 16 / MARK_BYTES) as usize },
            Err(_) => Self { queue: sys::fanotify_init(flags)?, max_marks: usize::MAX },
        })
    }

    /// It lasts until the inode is deleted.
    pub fn mark(&self, directory: BorrowedFd<'_>, name: &CStr, events: u64) -> io::Result<()> {
        let flags = libc::FAN_MARK_ADD | libc::FAN_MARK_DONT_FOLLOW;
        sys::fanotify_mark(self.as_fd(), flags, events, directory, name)
    }

    /// All of them. One that stays only takes room.
    pub fn remove_marks(&self) {
        let _ = sys::fanotify_mark(self.as_fd(), libc::FAN_MARK_FLUSH, 0, rustix::fs::CWD, c".");
    }

    /// Takes the events that are waiting, and not many more, so that a flood holds nobody up.
    pub fn read(&self, mut each: impl FnMut(Event<'_>)) {
        let Ok(waiting) = rustix::io::ioctl_fionread(&self.queue) else { return each(Event::Lost) };
        // Older kernels do not count the records.
        let (mut left, mut buffer) = ((waiting as usize).div_ceil(EVENT_BYTES), [0u8; 16 << 10]);
        while left > 0 {
            let mut events = match rustix::io::read(&self.queue, &mut buffer[..]) {
                Ok(length @ 1..) => &buffer[..length],
                Err(Errno::AGAIN) => return,
                _ => return each(Event::Lost),
            };
            while !events.is_empty() {
                left = left.saturating_sub(1);
                if take_event(&mut events, &mut each).is_none() {
                    return each(Event::Lost);
                }
            }
        }
    }
}

fn bytes_at<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..at + N)?.try_into().ok()
}

/// `None` if it cannot be told what has happened.
fn take_event(events: &mut &[u8], each: &mut impl FnMut(Event<'_>)) -> Option<()> {
    let length = u32::from_ne_bytes(bytes_at(events, 0)?) as usize;
    let event = events.split_off(..length)?;
    let mask = u64::from_ne_bytes(bytes_at(event, 8)?);
    if mask & libc::FAN_Q_OVERFLOW != 0 {
        each(Event::Lost);
        return Some(());
    }
    let mut records = event.get(usize::from(u16::from_ne_bytes(bytes_at(event, 6)?))..)?;
    let (mut inode, mut place) = (None, None);
    while !records.is_empty() {
        let length = usize::from(u16::from_ne_bytes(bytes_at(records, 2)?));
        let (header, rest) = records.split_off(..length)?.split_at_checked(RECORD_BYTES)?;
        let handle_bytes = sys::HANDLE_HEADER_BYTES + u32::from_ne_bytes(bytes_at(rest, 0)?) as usize;
        let (handle, name) = rest.split_at_checked(handle_bytes)?;
        match (header[0], name.split(|byte| *byte == 0).next()?) {
            (libc::FAN_EVENT_INFO_TYPE_FID, _) | (libc::FAN_EVENT_INFO_TYPE_DFID_NAME, b".") => {
                inode = Some(handle)
            }
            (libc::FAN_EVENT_INFO_TYPE_DFID_NAME, name) => place = Some((handle, OsStr::from_bytes(name))),
            _ => return None,
        }
    }
    if mask & NAME_EVENTS != 0 {
        let (directory, name) = place?;
        each(Event::Renamed(directory, name));
    }
    if mask & LEAVING_EVENTS != 0 {
        each(Event::Left(inode?));
    }
    if mask & CHANGE_EVENTS != 0 {
        each(if mask & FAN_ONDIR == 0 { Event::Changed(inode?) } else { Event::Touched(inode?) });
    }
    if mask & (FAN_OPEN | FAN_CLOSE_WRITE) != 0 {
        each(Event::Opened(inode?));
    }
    Some(())
}
