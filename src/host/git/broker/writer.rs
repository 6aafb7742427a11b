//! Makes the permitted writes in the git directories.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use rustix::fs::{AtFlags, FileType, OFlags, RenameFlags, Timespec, Timestamps, UTIME_NOW};
use rustix::io::Errno;

use super::super::entry::{Entry, handle, open_beneath};
use super::super::formats::Format;
use super::super::report::{Report, Reporter};
use super::draft::{Lock, Rewrite};
use super::names::{self, Class};
use super::review::review;
use super::{Opener, Rules};
use crate::guest::wire::notify::BrokerRequest;
use crate::host::children;

/// Each holds some descriptors.
const MAX_DRAFTS: usize = 64;

pub(super) struct Writer {
    pub rules: Rules,
    opener: Opener,
    report: Reporter,
    /// The git directories that were opened, each with its inode.
    roots: BTreeMap<PathBuf, (u64, OwnedFd)>,
    locks: BTreeMap<PathBuf, Lock>,
    rewrites: BTreeMap<PathBuf, (Format, Rewrite)>,
}

/// What a request names.
struct Target {
    entry: Entry,
    class: Class,
    /// It may not be removed.
    is_essential: bool,
    is_in_modules: bool,
}

impl std::ops::Deref for Target {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        &self.entry
    }
}

impl Writer {
    pub fn new(rules: Rules, opener: Opener, report: Reporter) -> Self {
        let (roots, locks, rewrites) = Default::default();
        Self { rules, opener, report, roots, locks, rewrites }
    }

    pub fn perform(&mut self, request: BrokerRequest) -> io::Result<Option<File>> {
        const HANDED_ON: OFlags = OFlags::RWMODE
            .union(OFlags::CREATE)
            .union(OFlags::EXCL)
            .union(OFlags::TRUNC)
            .union(OFlags::APPEND);
        match request {
            BrokerRequest::Open { path, flags, mode } => {
                let (entry, flags) = (self.find(&path)?, OFlags::from_bits_retain(flags as u32) & HANDED_ON);
                return self.open(entry, flags, mode).map(Some);
            }
            BrokerRequest::Mkdir { path, mode } => match self.find(&path)? {
                entry if entry.status().is_ok() => Err(Errno::EXIST.into()),
                entry
                    if entry.class == Class::Data
                        || (entry.is_in_modules && entry.class != Class::Closed) =>
                {
                    entry.make_directory(mode)
                }
                entry => self.refuse(&entry),
            },
            BrokerRequest::Remove { path, is_directory } => {
                self.find(&path).and_then(|entry| self.remove(&entry, is_directory))
            }
            BrokerRequest::Rename { from, to, flags } => {
                let (from, to) = (self.find(&from)?, self.find(&to)?);
                self.rename(&from, &to, RenameFlags::from_bits_retain(flags))
            }
            BrokerRequest::Chmod { path, mode } => {
                let entry = self.find(&path)?;
                self.require_changeable(&entry).and_then(|()| entry.set_mode(mode))
            }
            BrokerRequest::SetTimes { path, times } => {
                let entry = self.find(&path)?;
                self.require_changeable(&entry)?;
                let time = |at: usize| match times.get(at..at + 2) {
                    Some(&[seconds, nanoseconds]) => {
                        Timespec { tv_sec: seconds as _, tv_nsec: nanoseconds as _ }
                    }
                    _ => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
                };
                let times = Timestamps { last_access: time(0), last_modification: time(2) };
                Ok(rustix::fs::utimensat(&entry.parent, &entry.name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
            }
            BrokerRequest::MayWrite { path } => match self.find(&path)? {
                entry if entry.is(FileType::Directory)? && entry.class != Class::Closed => Ok(()),
                Target { class: Class::Checked(Format::Config | Format::LfsHook), .. }
                | Target { class: Class::Unknown | Class::Closed, .. } => Err(Errno::ROFS.into()),
                _ => Ok(()),
            },
            BrokerRequest::Symlink { path, target } => {
                // `git init` tries whether links work. Through any other, the host's git could be made to
                // write what a sandbox chose, such as a branch's name, into a script.
                match (self.find(&path)?, target.to_str()) {
                    (entry, Some(probe @ "testing")) if entry.class == Class::Data && is_probe(&entry) => {
                        Ok(rustix::fs::symlinkat(probe, &entry.parent, &entry.name)?)
                    }
                    (entry, _) => self.refuse_for(&entry, "a link".into(), Errno::PERM),
                }
            }
            BrokerRequest::Writing | BrokerRequest::Repository { .. } => Ok(()),
        }
        .map(|()| None)
    }

    /// Installs the drafts that were closed. Returns when to look again, if any is still open.
    pub fn settle(&mut self) -> Option<Duration> {
        let closed: Vec<_> = self.rewrites.extract_if(.., |_, (_, rewrite)| rewrite.is_closed()).collect();
        for (_, (format, rewrite)) in closed {
            let Rewrite { entry, draft, old, is_new, .. } = &rewrite;
            let text = draft.text().and_then(|new| self.accept(entry, format, old, new));
            if let Err(error) = text.and_then(|text| rewrite.install(&text)) {
                // The writer has been told that all went well.
                if error.raw_os_error() != Some(libc::EPERM) {
                    let _: io::Result<()> =
                        self.refuse_for(entry, format!("new contents ({error})"), Errno::IO);
                }
                let _ = is_new.then(|| entry.unlink());
            }
        }
        let youngest = self.rewrites.values().map(|(_, rewrite)| rewrite.begun.elapsed()).min()?;
        Some((youngest / 4).clamp(Duration::from_micros(100), Duration::from_secs(1)))
    }

    fn find(&mut self, inside: &Path) -> io::Result<Target> {
        let path = self.rules.on_host(inside);
        let is_plain = path.components().skip(1).all(|part| matches!(part, Component::Normal(_)));
        let (repository, name, class) = self.rules.classify(&path).filter(|_| is_plain).ok_or(Errno::ROFS)?;
        let own = repository.worktree.as_ref().and_then(|it| path.strip_prefix(it).ok());

        let inode = repository.directory.symlink_metadata()?.ino();
        if self.roots.get(&repository.directory).is_none_or(|(known, _)| *known != inode) {
            self.roots.insert(repository.directory.clone(), (inode, (self.opener)(&repository.directory)?));
        }
        let (_, root) = self.roots.get(&repository.directory).ok_or(Errno::ROFS)?;
        Ok(Target {
            class,
            is_essential: names::is_essential(own.unwrap_or(name)),
            is_in_modules: names::is_in_modules(name),
            entry: Entry {
                parent: open_beneath(root, name.parent().unwrap_or(name), OFlags::PATH | OFlags::DIRECTORY)?,
                name: name.file_name().unwrap_or(".".as_ref()).into(),
                path,
            },
        })
    }

    fn open(&mut self, entry: Target, flags: OFlags, mode: u32) -> io::Result<File> {
        let exists = entry.status().is_ok();
        if exists && flags.contains(OFlags::CREATE | OFlags::EXCL) {
            return Err(Errno::EXIST.into());
        }
        if !exists && !flags.contains(OFlags::CREATE) {
            return Err(Errno::NOENT.into());
        }
        let held = self.locks.get(&entry.path).filter(|lock| lock.is_held()).map(|lock| &lock.draft);
        if let Some(draft) = held.or(self.rewrites.get(&entry.path).map(|(_, rewrite)| &rewrite.draft)) {
            return draft.open(flags);
        }
        match entry.class {
            Class::Data => entry.open(flags, mode),
            _ if self.locks.len() + self.rewrites.len() >= MAX_DRAFTS => Err(Errno::NFILE.into()),
            Class::LockOf(_) => {
                let current =
                    entry.sibling(Path::new(&entry.name).file_stem().unwrap_or_default())?.read()?;
                let lock = Lock::take(entry.entry, mode, &current)?;
                let file = lock.draft.open(flags);
                self.locks.insert(lock.entry.path.clone(), lock);
                file
            }
            // A draft's writer cannot be told of a refusal, so what is likely to get one is refused now.
            Class::Checked(Format::Config) if exists => self.refuse_for(
                &entry,
                "a change in place; `git config` makes harmless ones".into(),
                Errno::ROFS,
            ),
            Class::Checked(Format::LfsHook) if mode & 0o100 == 0 || is_users_hook(&entry) => {
                self.refuse(&entry)
            }
            Class::Checked(format) => {
                let rewrite = Rewrite::begin(entry.entry, flags, mode)?;
                let file = rewrite.draft.open(flags);
                self.rewrites.insert(rewrite.entry.path.clone(), (format, rewrite));
                file
            }
            Class::Unknown | Class::Closed => self.refuse(&entry),
        }
    }

    fn remove(&mut self, entry: &Target, is_directory: bool) -> io::Result<()> {
        // After a file, git tries to remove each directory above it.
        if is_directory
            && entry.is(FileType::Directory)?
            && children(&Path::new(&handle(&entry.parent)).join(&entry.name)).next().is_some()
        {
            return Err(Errno::NOTEMPTY.into());
        }
        self.require_removable(entry)?;
        let flags = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        rustix::fs::unlinkat(&entry.parent, &entry.name, flags)?;
        self.locks.remove(&entry.path);
        self.rewrites.remove(&entry.path);
        Ok(())
    }

    fn rename(&mut self, from: &Target, to: &Target, flags: RenameFlags) -> io::Result<()> {
        self.require_removable(from)?;
        // What is in a directory was judged by its name there. `mv` copies instead.
        if !from.is(FileType::RegularFile)? {
            return Err(Errno::XDEV.into());
        }
        match flags {
            RenameFlags::NOREPLACE if to.status().is_ok() => return Err(Errno::EXIST.into()),
            _ if !RenameFlags::NOREPLACE.contains(flags) => return Err(Errno::INVAL.into()),
            _ => {}
        }
        match (from.class, to.class) {
            (Class::LockOf(_), Class::Checked(format))
                if from.path == to.path.with_added_extension("lock") =>
            {
                let Some(lock) = self.locks.get(&from.path) else { return self.refuse(from) };
                self.rewrites.remove(&to.path);
                lock.commit(&self.accept(to, format, &to.read()?, lock.draft.text()?)?, to)?;
                self.locks.remove(&from.path);
                Ok(())
            }
            (Class::Data, Class::Checked(format)) if format != Format::LfsHook => {
                self.rewrites.remove(&to.path);
                to.replace(&self.accept(to, format, &to.read()?, from.read()?)?, from.status()?.st_mode)?;
                from.unlink()
            }
            // An editor's backup. It is a copy, so that nothing that git has open becomes writable.
            (Class::Checked(_), Class::Data) => {
                self.rewrites.remove(&from.path);
                to.replace(&from.read()?, from.status()?.st_mode).and_then(|()| from.unlink())
            }
            (Class::Data, Class::Data) => {
                match self.rules.index_filter.as_ref().filter(|_| to.name == "index") {
                    Some(filter) => {
                        filter.0(&to.path, &|| from.entry.open(OFlags::RDWR, 0), &|| from.rename_to(to))
                    }
                    None => from.rename_to(to),
                }
            }
            _ => self.refuse(to),
        }
    }

    fn require_changeable(&self, entry: &Target) -> io::Result<()> {
        let is_directory = entry.is(FileType::Directory)?;
        match entry.class {
            Class::Unknown if is_directory && entry.is_in_modules => Ok(()),
            Class::Checked(Format::LfsHook) if is_users_hook(entry) => self.refuse(entry),
            Class::Unknown | Class::Closed => self.refuse(entry),
            _ => Ok(()),
        }
    }

    fn require_removable(&self, entry: &Target) -> io::Result<()> {
        self.require_changeable(entry)?;
        match entry.class {
            _ if entry.is_essential => self.refuse_for(entry, "its removal".into(), Errno::ROFS),
            _ => Ok(()),
        }
    }

    fn accept(&self, entry: &Entry, format: Format, old: &[u8], new: Vec<u8>) -> io::Result<Vec<u8>> {
        let accepted = review(&self.rules, &entry.path, format, old, new);
        let accepted = accepted.or_else(|what| self.refuse_for(entry, what, Errno::PERM))?;
        accepted
            .surprise
            .into_iter()
            .for_each(|what| (self.report)(Report::Changed { path: entry.path.clone(), what }));
        Ok(accepted.text)
    }

    fn refuse<T>(&self, entry: &Target) -> io::Result<T> {
        let what = match entry.class {
            _ if entry.path.parent().is_some_and(|it| it.ends_with("hooks")) => "a hook",
            Class::Unknown => "a file that is not git's own",
            _ => "a protected file",
        };
        self.refuse_for(entry, what.into(), Errno::ROFS)
    }

    fn refuse_for<T>(&self, entry: &Entry, what: String, errno: Errno) -> io::Result<T> {
        // Our own tools write under a temporary name first, which would tell the reader nothing.
        let is_staged = entry.name.as_encoded_bytes().starts_with(b".tideyard-");
        let path = if is_staged { entry.path.with_file_name("") } else { entry.path.clone() };
        (self.report)(Report::Refused { path, what });
        Err(errno.into())
    }
}

impl Drop for Writer {
    /// The sandbox has ended, and a lock that it left would stop the host's git.
    fn drop(&mut self) {
        self.settle();
        self.locks.values().filter(|lock| lock.is_held()).for_each(|lock| _ = lock.entry.unlink());
    }
}

fn is_users_hook(entry: &Entry) -> bool {
    !entry.read().is_ok_and(|text| text.is_empty() || Format::LfsHook.is_plain(&text))
}

fn is_probe(entry: &Entry) -> bool {
    matches!(entry.name.as_encoded_bytes(), [b't', random @ ..] if random.len() == 6)
}
