//! Changes a file's mode, owner, times, attributes or length for a caller, if the file is in a writable
//! grant. Landlock would allow these anywhere.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::super::notify::caller::{Caller, handle, path_of};
use super::super::notify::set_mode;
use super::super::sys::{self, MAX_ATTRIBUTE, refusal};
use super::super::wire::supervisor::{Change, Subject};

pub struct Request {
    file: File,
    action: Action,
}

enum Action {
    Mode(u32),
    Owner(u32, u32),
    /// The kernel's two `timespec`s, or none for now.
    Times(Option<[u8; 32]>),
    SetAttribute {
        name: CString,
        value: Vec<u8>,
        flags: i32,
    },
    RemoveAttribute(CString),
    Length(i64),
}

impl Request {
    pub fn read(caller: Caller<'_>, subject: Subject, change: Change, at: u8) -> io::Result<Self> {
        let argument = |offset: u8| caller.argument(at + offset);
        let action = match change {
            Change::Mode => Action::Mode(argument(0) as u32),
            Change::Owner => Action::Owner(argument(0) as u32, argument(1) as u32),
            Change::Times if argument(0) == 0 => Action::Times(None),
            Change::Times => Action::Times(Some(caller.fill(argument(0), [0; 32])?)),
            Change::SetAttribute if argument(2) > MAX_ATTRIBUTE as u64 => return refusal(sys::E2BIG),
            Change::SetAttribute => Action::SetAttribute {
                name: caller.string(argument(0))?,
                value: caller.fill(argument(1), vec![0; argument(2) as usize])?,
                flags: argument(3) as i32,
            },
            Change::RemoveAttribute => Action::RemoveAttribute(caller.string(argument(0))?),
            Change::Length => Action::Length(argument(0) as i64),
        };
        Ok(Self { file: caller.locate(subject)?, action })
    }

    pub fn perform(self, writable: &[PathBuf]) -> io::Result<()> {
        // No file can be moved or linked into a grant from outside, so where it is now settles whose it is.
        let place = path_of(&self.file)?;
        let is_nameless = [b"pipe:[".as_slice(), b"socket:["]
            .iter()
            .any(|kind| place.as_os_str().as_bytes().starts_with(kind));
        if !is_nameless && !writable.iter().any(|root| place.starts_with(root)) {
            return refusal(sys::EACCES);
        }
        let path = handle(&self.file);
        match self.action {
            Action::Mode(mode) => set_mode(&self.file, mode),
            // All ones, which leaves an id as it is, is what `None` becomes too.
            Action::Owner(uid, gid) => std::os::unix::fs::chown(path, Some(uid), Some(gid)),
            Action::Times(times) => sys::set_times(&path, times.as_ref()),
            Action::SetAttribute { name, value, flags } => sys::set_attribute(&path, &name, &value, flags),
            Action::RemoveAttribute(name) => sys::remove_attribute(&path, &name),
            Action::Length(length) => sys::truncate(&path, length),
        }
    }
}
