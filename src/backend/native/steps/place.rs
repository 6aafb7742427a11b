//! The steps that put one thing in place: a mount with its mount point and its Landlock rule, a link or a file.

use std::ffi::CStr;
use std::path::{Path, PathBuf};

use libc::{MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};

use super::super::landlock::Rights;
use super::super::step::{Node, Options, Origin, Ownership, Step};
use super::renewal::{renewable, scrubbed_copy};
use super::root::Root;
use super::{Builder, Exists, READ_ONLY, WRITABLE, c_path, making, on_host, tmpfs_options};
use crate::backend::tmpfs::TmpfsSize;
use crate::plan::{Access, Guard, Mount, Source};
use crate::policy::paths::{Link, is_within};

/// Read-only stops `chmod` on a device, not writing to it.
const DEVICE: u64 = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NOEXEC | MOUNT_ATTR_RDONLY;

pub(super) enum Item<'a> {
    Mount(&'a Source),
    Link(&'a Path),
    File(&'a str),
    Device,
    Proc {
        allows_nested: bool,
    },
    Terminals,
    SharedMemory(TmpfsSize),
    /// A directory of the root's file system that stays writable. That is cheaper than another file system, and all
    /// of them share one size.
    Temporary,
    Directory,
}

impl Builder {
    /// Puts each thing in place after whatever encloses it.
    pub(super) fn place_all<'a>(
        &mut self,
        own: impl Iterator<Item = (&'a str, Item<'a>)>,
        mounts: &'a [Mount],
        links: impl IntoIterator<Item = &'a Link>,
        exists: Exists<'_>,
    ) {
        let mut items: Vec<_> = (own.map(|(path, item)| (Path::new(path), item)))
            .chain(mounts.iter().map(|it| (it.target.as_path(), Item::Mount(&it.source))))
            .chain(links.into_iter().map(|link| (link.path.as_path(), Item::Link(&link.target))))
            .collect();
        items.sort_by_key(|(target, _)| *target);
        let overlaid = || mounts.iter().filter(|it| matches!(it.source, Source::Overlaid { .. }));
        for (target, item) in items {
            let is_cover = matches!(
                item,
                Item::Mount(
                    Source::Scrubbed { .. }
                        | Source::Guard { guard: Guard::HideFile | Guard::HideDirectory, .. }
                )
            );
            self.place(target, item, exists);
            if is_cover
                && overlaid().any(|it| target.starts_with(&it.target))
                && let Some(bind) = self.steps.pop_if(|it| matches!(it, Step::Bind { .. }))
            {
                self.steps.push(Step::IfPresent(Box::new(bind)));
            }
        }
    }

    pub(super) fn place(&mut self, target: &Path, item: Item<'_>, exists: Exists<'_>) {
        match item {
            Item::Mount(source) => self.place_mount(target, source, exists),
            Item::Link(to) if !self.made.contains(target) => self.make(target, Node::Symlink(c_path(to))),
            Item::Link(_) => {}
            Item::File(contents) => {
                let staged = Path::new("/.tideyard").join(target.file_name().unwrap_or_default());
                self.make(&staged, Node::File { contents: contents.into(), mode: 0o444 });
                self.bind(Origin::Inside(c_path(&staged)), target, READ_ONLY);
            }
            Item::Device => {
                self.make(target, Node::MountPoint);
                self.bind(Origin::Host(c_path(target)), target, DEVICE);
            }
            Item::Proc { allows_nested } => {
                self.mount(c"proc", &Options::new(), target, WRITABLE | MOUNT_ATTR_NOEXEC);
                self.steps.push(Step::Sysctl(c"proc/sys/net/ipv4/ip_unprivileged_port_start", "0"));
                // The kernel gives a nested namespace a new /proc only if no part of ours is covered.
                match allows_nested {
                    true => self.steps.push(Step::Sysctl(c"proc/sys/user/max_user_namespaces", "1024")),
                    false => {
                        self.bind(Origin::Inside(c"/proc/sys".into()), Path::new("/proc/sys"), READ_ONLY)
                    }
                }
            }
            Item::Terminals => {
                let options = &[(c"ptmxmode", c"0666"), (c"mode", c"0620"), (c"max", c"256")];
                self.mount(c"devpts", options, target, MOUNT_ATTR_NOSUID | MOUNT_ATTR_NOEXEC);
            }
            Item::SharedMemory(size) => self.mount(c"tmpfs", &tmpfs_options(size, c"1777"), target, WRITABLE),
            Item::Temporary => self.keep_in_memory(target),
            Item::Directory => self.make(target, Node::Directory),
        }
    }

    fn place_mount(&mut self, target: &Path, source: &Source, exists: Exists<'_>) {
        match source {
            Source::Host { path, is_directory, access } => {
                let (ownership, flags, rights) = match (access, is_directory) {
                    (Access::Write, true) => (Ownership::Owner, WRITABLE, Rights::WriteTree),
                    (Access::Write, false) => (Ownership::Owner, WRITABLE, Rights::WriteFile),
                    (Access::ReadAsOwner, true) => (Ownership::Owner, READ_ONLY, Rights::ReadTree),
                    (Access::ReadAsOwner, false) => (Ownership::Owner, READ_ONLY, Rights::ReadFile),
                    (Access::Read, true) => (Ownership::OwnerIfPrivate, READ_ONLY, Rights::ReadTree),
                    (Access::Read, false) => (Ownership::OwnerIfPrivate, READ_ONLY, Rights::ReadFile),
                };
                self.make_mount_point(target, if *is_directory { Node::Directory } else { Node::MountPoint });
                self.bind(on_host(path, ownership, self.supplied), target, flags);
                if *access == Access::Write || !self.has_rule_above(target) {
                    self.allow(target, rights);
                }
                self.mounted.push((target.to_owned(), false));
            }
            Source::Private { path } => {
                self.make(target, Node::Directory);
                self.bind(on_host(path, Ownership::Unchanged, self.supplied), target, WRITABLE);
                self.mounted.push((target.to_owned(), true));
                self.lasting.push(target.to_owned());
                self.allow(target, Rights::WriteTree);
            }
            Source::Scrubbed { contents } => {
                let file = scrubbed_copy(target);
                self.make(&file, Node::File { contents: contents.clone(), mode: 0o444 });
                self.bind(Origin::Inside(c_path(&file)), target, READ_ONLY);
            }
            Source::Overlaid { path, or_read_only } => {
                // An earlier run may have left a file or a link on the way.
                let first = self.steps.len();
                self.make_mount_point(target, Node::Directory);
                let making = self.steps.split_off(first);
                self.steps.extend(making.into_iter().map(|step| Step::Optional(Box::new(step))));
                let mut read_only = or_read_only.then(|| Step::Bind {
                    origin: on_host(path, Ownership::OwnerIfPrivate, self.supplied),
                    target: c_path(target),
                    flags: READ_ONLY,
                });
                // A tree that the parent has cloned is quicker to mount underneath than to discard.
                self.steps.extend(read_only.take_if(|_| self.supplied));
                let within =
                    |(lower, top): &(PathBuf, PathBuf)| Some(top.join(path.strip_prefix(lower).ok()?));
                let origin = Origin::Host(c_path(&self.overlaid.iter().find_map(within).unwrap_or_default()));
                let bind = Step::Bind { origin, target: c_path(target), flags: WRITABLE };
                self.steps.push(Step::Optional(Box::new(bind)));
                self.steps.extend(read_only.map(|it| Step::Otherwise(Box::new(it))));
                if !self.has_rule_above(target) {
                    self.allow(target, Rights::WriteTree);
                }
                self.mounted.push((target.to_owned(), false));
            }
            Source::Empty { writable } => {
                self.mount(c"tmpfs", &[(c"mode", c"0755"), (c"size", c"16m")], target, WRITABLE);
                self.sealed.extend((!writable).then(|| c_path(target)));
            }
            Source::Copy { files } => {
                self.mount(c"tmpfs", &[(c"mode", c"0755"), (c"size", c"16m")], target, WRITABLE);
                for file in files {
                    self.make(
                        &target.join(&file.name),
                        Node::File { contents: file.contents.clone(), mode: file.mode },
                    );
                }
            }
            Source::Tracked { .. } | Source::Guard { .. } => {
                self.make(target, Node::MountPoint);
                if let Some((origin, flags)) = renewable(target, source, self.supplied, exists) {
                    self.bind(origin, target, flags);
                }
            }
        }
    }

    /// In a home that lasts, one look mostly finds it, with all its parents.
    fn make_mount_point(&mut self, path: &Path, node: Node) {
        let first = self.steps.len();
        self.make(path, node);
        if self.steps.len() > first && self.lasting.iter().any(|it| is_within(path, it)) {
            let steps = self.steps.split_off(first);
            self.steps.push(Step::MakeIfMissing { path: c_path(path), steps });
        }
    }

    /// Makes a node and its missing parents, unless a directory of the user's is mounted there.
    pub(super) fn make(&mut self, path: &Path, node: Node) {
        let Some(parent) = path.parent().filter(|_| !self.made.contains(path)) else { return };
        let enclosing = self.mounted.iter().rev().find(|(mount, _)| is_within(path, mount));
        if enclosing.is_some_and(|(mount, own)| !own || mount == path) {
            return;
        }
        let is_on_root = enclosing.is_none() && !matches!(self.root, Root::Sealed);
        self.make(parent, Node::Directory);
        self.made.insert(path.to_owned());
        if is_on_root { self.make_on_root(path, node) } else { self.steps.push(making(path, node)) }
    }

    pub(super) fn bind(&mut self, origin: Origin, target: &Path, flags: u64) {
        self.steps.push(Step::Bind { origin, target: c_path(target), flags });
    }

    pub(super) fn mount(
        &mut self,
        kind: &'static CStr,
        options: &[(&'static CStr, impl AsRef<CStr>)],
        target: &Path,
        flags: u64,
    ) {
        self.make(target, Node::MountDirectory);
        let options = options.iter().map(|(key, value)| (*key, value.as_ref().into())).collect();
        self.steps.push(Step::Mount { kind, options, target: c_path(target), flags });
        self.mounted.push((target.to_owned(), kind == c"tmpfs"));
        self.allow(target, Rights::WriteTree);
    }

    /// Whether it lies in a directory of the sandbox's own, whose Landlock rule holds for the mounts in it too.
    fn has_rule_above(&self, target: &Path) -> bool {
        self.mounted.iter().any(|(mount, own)| *own && is_within(target, mount))
    }

    pub(super) fn allow(&mut self, target: &Path, rights: Rights) {
        self.rules.push((c_path(target), rights));
    }
}
