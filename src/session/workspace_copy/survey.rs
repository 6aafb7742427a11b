//! Lists the host's side of a copied workspace. With a watch, that is only what may have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, OFlags, Stat};

use crate::guest::wire::listing::Stamp;
use crate::host::confined::open_at;
use crate::host::tree_watch::{MIN_FILES, TreeWatch};

#[derive(Default)]
pub(super) struct Surveyor {
    watch: Option<TreeWatch>,
    /// Where the next survey must look, whatever the watch says. That includes all that is not copied, since
    /// git's rules and its index can change that from elsewhere.
    pub doubtful: BTreeSet<PathBuf>,
    /// What the last survey of the whole tree found.
    count: u64,
}

#[derive(Default)]
pub(super) struct Survey {
    /// It covers these, and all below them. None lies in another, and the empty path is the whole tree.
    pub tops: Vec<PathBuf>,
    pub present: BTreeMap<PathBuf, Stamp>,
    pub unreadable: Vec<(PathBuf, io::Error)>,
}

struct Walk<'a> {
    root: &'a Path,
    /// With a handle on the root.
    watch: Option<(&'a TreeWatch, &'a OwnedFd)>,
    doubtful: &'a mut BTreeSet<PathBuf>,
    is_copied: &'a mut dyn FnMut(&Path, bool) -> bool,
    /// The directories that are yet to be listed.
    pending: Vec<PathBuf>,
    survey: Survey,
}

impl Surveyor {
    /// `is_copied` takes a path, and whether it is a directory.
    pub fn survey(&mut self, root: &Path, mut is_copied: impl FnMut(&Path, bool) -> bool) -> Survey {
        let top = open_at(CWD, root, OFlags::PATH | OFlags::DIRECTORY).ok().map(|it| it.0);
        let (mut paths, is_large) = (std::mem::take(&mut self.doubtful), self.count >= MIN_FILES);
        let catch_up = |top: &OwnedFd| TreeWatch::catch_up(&mut self.watch, (root, top.as_fd()), || is_large);
        match top.as_ref().and_then(catch_up) {
            Some(changes) => paths.extend(changes.paths()),
            None => paths = BTreeSet::from([PathBuf::new()]),
        }
        let mut tops = Vec::from_iter(paths.into_iter().filter(|it| !it.iter().any(|name| name == ".git")));
        tops.dedup_by(|inner, outer| inner.starts_with(outer));
        let mut walk = Walk {
            root,
            watch: self.watch.as_ref().zip(top.as_ref()),
            doubtful: &mut self.doubtful,
            is_copied: &mut is_copied,
            pending: Vec::new(),
            survey: Survey::default(),
        };
        tops.iter().for_each(|path| walk.start_at(path));
        while let Some(directory) = walk.pending.pop() {
            walk.list(directory);
        }
        let survey = Survey { tops, ..walk.survey };
        if survey.tops.first().is_some_and(|it| it.parent().is_none()) {
            self.count = survey.present.len() as u64;
        }
        survey
    }
}

fn open_directory(top: &OwnedFd, path: &Path) -> io::Result<(OwnedFd, Stat)> {
    open_at(top, &Path::new(".").join(path), OFlags::PATH | OFlags::DIRECTORY)
}

impl Walk<'_> {
    fn start_at(&mut self, path: &Path) {
        let Some((parent, (_, top))) = path.parent().zip(self.watch) else {
            return self.pending.push(PathBuf::new());
        };
        let is_reached = parent.ancestors().all(|it| it.parent().is_none() || (self.is_copied)(it, true));
        match open_directory(top, parent) {
            Ok((directory, _)) if is_reached => self.visit(path.into(), Some(&directory), || {
                File::from(open_at(top, path, OFlags::PATH | OFlags::NOFOLLOW)?.0).metadata()
            }),
            Err(error)
                if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP)) => {}
            _ => _ = self.doubtful.insert(path.into()),
        }
    }

    fn list(&mut self, path: PathBuf) {
        let directory = self.watch.and_then(|(watch, top)| {
            let (directory, status) = open_directory(top, &path).ok()?;
            watch.add_directory(&path, &directory, &status).then_some(directory)
        });
        let listed = std::fs::read_dir(self.root.join(&path)).and_then(|entries| {
            for entry in entries {
                let entry = entry?;
                if entry.file_name() != ".git" {
                    self.visit(path.join(entry.file_name()), directory.as_ref(), || entry.metadata());
                }
            }
            Ok(())
        });
        if directory.is_none() || listed.is_err() {
            self.doubtful.insert(path.clone());
        }
        let failure = listed.err().filter(|error| error.kind() != io::ErrorKind::NotFound);
        self.survey.unreadable.extend(failure.map(|error| (path, error)));
    }

    /// `directory` is the one that it is in, if that is watched.
    fn visit(&mut self, path: PathBuf, directory: Option<&OwnedFd>, look: impl Fn() -> io::Result<Metadata>) {
        let mut found = look();
        let mut is_watched = found.as_ref().err().is_none_or(|it| it.kind() == io::ErrorKind::NotFound);
        let is_copied = found.as_ref().is_ok_and(|it| (self.is_copied)(&path, it.is_dir()));
        if let Some(((watch, _), directory)) = self.watch.zip(directory) {
            if is_copied && found.as_ref().is_ok_and(Metadata::is_file) {
                let (parent, name) = (path.parent().unwrap_or(&path), path.file_name().unwrap_or_default());
                is_watched = rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)
                    .is_ok_and(|status| watch.add_file((directory, parent, name), &status));
                // Only what is seen from now on is covered.
                found = look();
                is_watched &= found.is_ok();
            }
            if !is_watched || (found.is_ok() && !is_copied) {
                self.doubtful.insert(path.clone());
            }
        }
        if let Some(stamp) = found.ok().as_ref().and_then(Stamp::of).filter(|_| is_copied) {
            self.pending.extend(stamp.is_directory().then(|| path.clone()));
            self.survey.present.insert(path, stamp);
        }
    }
}
