//! Reads a waiting call's arguments in order, and finds where its relative paths start.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::path::PathBuf;

use super::super::sys::{self, AT_FDCWD};
use super::caller::{Caller, as_path};

/// The links in /proc to recent callers' directories, by thread and descriptor. Walking to one costs as much as
/// reading it. An open link holds no directory: it tells where that thread's descriptor leads now, or fails.
#[derive(Default)]
pub struct DirectoryLinks(BTreeMap<(i32, i32), File>);

impl DirectoryLinks {
    fn read(&mut self, caller: Caller<'_>, directory: i32) -> io::Result<PathBuf> {
        const MAX_LINKS: usize = 16;
        let key = (caller.0.thread, directory);
        if let Some(Ok(path)) = self.0.get(&key).map(sys::link_target) {
            return Ok(path);
        }
        if self.0.len() == MAX_LINKS {
            self.0.clear();
        }
        let link = sys::open_place(&caller.link_to(directory), false)?;
        let path = sys::link_target(&link);
        self.0.insert(key, link);
        path
    }
}

/// A path as the caller spells it.
pub struct Name {
    /// The descriptor at which it starts, unless it is absolute.
    pub directory: i32,
    pub text: CString,
}

/// A call's arguments, from left to right.
pub struct Arguments<'a> {
    pub caller: Caller<'a>,
    links: &'a mut DirectoryLinks,
    next: u8,
}

impl<'a> Arguments<'a> {
    pub fn of(caller: Caller<'a>, links: &'a mut DirectoryLinks) -> Self {
        Self { caller, links, next: 0 }
    }

    pub fn number(&mut self) -> u64 {
        self.next += 1;
        self.caller.argument(self.next - 1)
    }

    pub fn name(&mut self, is_at: bool) -> io::Result<Name> {
        let directory = if is_at { self.number() as i32 } else { AT_FDCWD };
        Ok(Name { directory, text: self.caller.string(self.number())? })
    }

    /// No link in it is resolved.
    pub fn absolute(&mut self, name: &Name) -> io::Result<PathBuf> {
        let text = as_path(&name.text);
        if text.is_absolute() {
            return Ok(text.into());
        }
        let mut path = self.links.read(self.caller, name.directory)?;
        path.push(text);
        Ok(path)
    }

    pub fn path(&mut self, is_at: bool) -> io::Result<PathBuf> {
        let name = self.name(is_at)?;
        self.absolute(&name)
    }
}
