//! Refuses the names that `--hide` hides, whichever file they lead to.
//!
//! When the host replaces a hidden file, its mount goes, and the next one comes a moment later. This bridges that
//! moment. It is no boundary, since the kernel reads the arguments again: a caller that changes them while it waits,
//! or keeps us from reading them, meets only the mounts.
//!
//! Measured on a debug build and two busy cores, over 200 saves by rename: a process that polled the hidden name read
//! none. One that polled a link, which another kept redirecting, read 141, up to 21 ms after the rename (median 3.2
//! ms). One that polled every name in the directory read 80 through the editor's temporary file, up to 3.9 ms after
//! (median 0.2 ms). The check adds about 20 µs to each open.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::io;
use std::iter::successors;
use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};

use super::super::sys::{self, refusal};
use super::super::wire::notify::FileCall;
use super::arguments::Arguments;

const O_CREAT: u64 = 0o100;
/// The kernel follows no more.
const MAX_LINKS: usize = 40;

/// The main thread adds to it, and the listener's reads it.
#[derive(Default)]
pub struct HiddenPaths(RwLock<Paths>);

#[derive(Default)]
struct Paths {
    /// Without links, but for their last names.
    whole: BTreeSet<PathBuf>,
    /// Those last names, which settle most calls.
    names: BTreeSet<OsString>,
}

impl HiddenPaths {
    pub fn add(&self, paths: Vec<PathBuf>) {
        let mut known = self.0.write().unwrap_or_else(PoisonError::into_inner);
        known.names.extend(paths.iter().filter_map(|it| it.file_name().map(OsString::from)));
        known.whole.extend(paths);
    }

    pub fn screen(&self, arguments: Arguments<'_>, call: FileCall) -> io::Result<()> {
        let known = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let errno = if known.whole.is_empty() { None } else { known.errno(arguments, call) };
        errno.map_or(Ok(()), refusal)
    }
}

impl Paths {
    fn errno(&self, mut arguments: Arguments<'_>, call: FileCall) -> Option<i32> {
        let caller = arguments.caller;
        let mut path = |is_at| arguments.path(is_at).ok().map(|it| caller.as_we_see(&it));
        let held = |path: Option<PathBuf>| path.filter(|it| self.holds(it));
        let (hidden, makes) = match call {
            FileCall::Open { is_at } => {
                (self.follow(path(is_at)?)?, caller.argument(1 + u8::from(is_at)) & O_CREAT != 0)
            }
            FileCall::Creat => (self.follow(path(false)?)?, true),
            FileCall::Openat2 => (self.follow(path(true)?)?, false),
            FileCall::Unlink { is_at } => (held(path(is_at))?, false),
            FileCall::Rename { is_at, .. } | FileCall::Link { is_at } => match held(path(is_at)) {
                Some(from) => (from, false),
                None => (held(path(is_at))?, true),
            },
            _ => return None,
        };
        let is_missing = hidden.symlink_metadata().is_err_and(|it| it.kind() == io::ErrorKind::NotFound);
        Some(if is_missing && !makes { sys::ENOENT } else { sys::EACCES })
    }

    /// Reads each link itself. A descriptor's path would be that of a file which may be replaced meanwhile.
    fn follow(&self, path: PathBuf) -> Option<PathBuf> {
        let target = |link: &PathBuf| fs::read_link(link).ok().map(|it| link.with_file_name(it));
        successors(Some(path), target).take(MAX_LINKS).find(|it| self.holds(it))
    }

    fn holds(&self, path: &Path) -> bool {
        let real = |path: &Path| {
            let name = path.file_name().filter(|it| self.names.contains(*it))?;
            Some(path.parent()?.canonicalize().ok()?.join(name))
        };
        path.ancestors().filter_map(real).any(|it| self.whole.contains(&it))
    }
}
