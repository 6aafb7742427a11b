//! Turns a plan's mounts into binds, and makes the files of ours that they need.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, fchown, lchown};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use serde_json::{Value, json};

use super::Kind;
use crate::backend::account_files;
use crate::backend::guest_program::{EMBEDDED, Program};
use crate::backend::share::make_directory;
use crate::error::{Error, Result};
use crate::guest::wire::{GUEST_PATH, OWNED_LIST};
use crate::host::store::{Scratch, Store};
use crate::plan::{Access, Guard, Mount, Plan, SHARED, Source};

const OWN: &str = "/.tideyard";
pub(super) const BROKER_SOCKET: &str = "/.tideyard/git-broker";
pub(super) const HANDOVER_SOCKET: &str = "/.tideyard/handover";

/// One sandbox's scratch directory, and the binds for its container.
pub(super) struct Stage {
    scratch: Scratch,
    /// Whom to give what we make, if that is not ourselves.
    owner: Option<(u32, u32)>,
    /// Outer ones first.
    placed: Vec<Placed>,
    pub notices: Vec<String>,
}

struct Placed {
    source: PathBuf,
    target: PathBuf,
    writable: bool,
    /// Mount points may be made in it.
    is_ours: bool,
}

impl Stage {
    pub fn new(plan: &Plan, mounts: &[Mount], guest: &Program, ids: (u32, u32)) -> Result<Self> {
        let owner = (rustix::process::geteuid().is_root() && ids.0 != 0).then_some(ids);
        let mut stage =
            Self { scratch: Store::locate()?.scratch()?, owner, placed: Vec::new(), notices: Vec::new() };
        let outcome = stage.add_own_files(plan, guest, ids).and_then(|()| {
            let mut mounts: Vec<&Mount> = mounts.iter().collect();
            mounts.sort_by_key(|mount| &mount.target);
            mounts.into_iter().try_for_each(|mount| stage.add(mount))
        });
        outcome.map_err(|error| {
            Error::io("prepare the container's mounts", error)
                .advise("--fresh-home sets aside what an earlier run left")
        })?;
        Ok(stage)
    }

    /// The host's side of a path in [`OWN`].
    pub fn own(&self, inside: impl AsRef<Path>) -> PathBuf {
        self.scratch.path.join(inside.as_ref().strip_prefix("/").unwrap_or(inside.as_ref()))
    }

    fn add_own_files(&mut self, plan: &Plan, guest: &Program, (uid, gid): (u32, u32)) -> io::Result<()> {
        [OWN, SHARED].iter().try_for_each(|path| make_directory(&self.own(path)))?;
        make_file(&self.own(GUEST_PATH), &guest.bytes, 0o755)?;
        match guest.bytes == EMBEDDED {
            true => fs::hard_link(self.own(GUEST_PATH), self.hosts_guest())?,
            false => make_file(&self.hosts_guest(), EMBEDDED, 0o755)?,
        }
        self.place(self.own(OWN), Path::new(OWN), false, true)?;
        if plan.allow_root {
            let is_users = |it: &&Mount| {
                matches!(
                    it.source,
                    Source::Host { access: Access::Write, .. }
                        | Source::Private { .. }
                        | Source::Empty { .. }
                )
            };
            let mut list = format!("{uid}\0{gid}\0").into_bytes();
            for mount in plan.mounts.iter().filter(is_users) {
                list.extend([mount.target.as_os_str().as_bytes(), b"\0"].concat());
            }
            return make_file(&self.own(OWNED_LIST), &list, 0o644);
        }
        // With root, packages add accounts, so there the guest edits the image's own files.
        for (target, text) in account_files(uid, gid, &plan.home, &plan.login) {
            let file = self.unused_path();
            make_file(&file, text.as_bytes(), 0o644)?;
            self.place(file, Path::new(target), false, false)?;
        }
        Ok(())
    }

    /// A socket at this path in [`OWN`]. Only the container can reach it, since the scratch directory is private.
    pub fn listen_at(&self, inside: &str) -> io::Result<UnixListener> {
        // The whole path may be too long for a socket's address.
        let (path, directory) = (self.own(inside), fs::File::open(self.own(OWN))?);
        let short = PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd()));
        let listener = UnixListener::bind(short.join(path.file_name().unwrap_or_default()))?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o666)).map(|()| listener)
    }

    /// A guest that this machine can run.
    pub fn hosts_guest(&self) -> PathBuf {
        self.scratch.path.join("guest")
    }

    fn unused_path(&self) -> PathBuf {
        (0..)
            .map(|number| self.scratch.path.join(number.to_string()))
            .find(|path| !path.exists())
            .unwrap_or_default()
    }

    fn add(&mut self, Mount { target, source }: &Mount) -> io::Result<()> {
        let new = self.unused_path();
        let (path, writable, is_ours) = match source {
            Source::Host { path, access, .. } => (path, *access == Access::Write, false),
            Source::Overlaid { .. } | Source::Scrubbed { .. } => {
                return Err(io::ErrorKind::Unsupported.into());
            }
            Source::Private { path } => (path, true, true),
            Source::Empty { writable } => make_directory(&new).map(|()| (&new, *writable, true))?,
            Source::Copy { files } => {
                make_directory(&new)?;
                for file in files {
                    let path = new.join(&file.name);
                    make_file(&path, &file.contents, file.mode)?;
                    self.owner.iter().try_for_each(|(uid, gid)| lchown(&path, Some(*uid), Some(*gid)))?;
                }
                (&new, true, true)
            }
            Source::Tracked { path } if path.exists() => (path, false, false),
            Source::Tracked { .. } => make_file(&new, b"", 0o444).map(|()| (&new, false, false))?,
            // An engine would follow the link, and mount what it leads to.
            Source::Guard { path, .. } if path.is_symlink() => {
                let link = target.display();
                self.notices.push(format!("{link} is a link, which a container cannot hold in place; a change to what git runs is undone, not refused"));
                return Ok(());
            }
            Source::Guard { path, guard: Guard::Pin | Guard::Writable } => (path, true, false),
            Source::Guard { path, guard: Guard::ReadOnly | Guard::Brokered } => (path, false, false),
            Source::Guard { guard: Guard::HideFile, .. } => {
                make_file(&new, b"", 0).map(|()| (&new, false, false))?
            }
            Source::Guard { guard: Guard::HideDirectory, .. } => {
                make_directory(&new).map(|()| (&new, false, false))?
            }
        };
        if is_ours {
            self.owner.iter().try_for_each(|(uid, gid)| lchown(path, Some(*uid), Some(*gid)))?;
        }
        self.place(path.clone(), target, writable, is_ours)
    }

    fn place(&mut self, source: PathBuf, target: &Path, writable: bool, is_ours: bool) -> io::Result<()> {
        self.placed.retain(|earlier| earlier.target != target);
        // A rootful engine would make the mount point as root, and the user could never remove it.
        if let Some(outer) =
            self.placed.iter().rev().find(|it| target.starts_with(&it.target)).filter(|it| it.is_ours)
        {
            let below = target.strip_prefix(&outer.target).map_err(io::Error::other)?;
            self.make_mount_point(&outer.source, below, source.is_dir())?;
        }
        self.placed.push(Placed { source, target: target.into(), writable, is_ours });
        Ok(())
    }

    /// A lasting home holds whatever the last run left, so no link is followed.
    fn make_mount_point(&self, root: &Path, below: &Path, is_directory: bool) -> io::Result<()> {
        let (mut parent, mut names): (OwnedFd, _) = (fs::File::open(root)?.into(), below.iter().peekable());
        while let Some(name) = names.next() {
            let mut flags = OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK;
            if is_directory || names.peek().is_some() {
                let _ = rustix::fs::mkdirat(&parent, name, Mode::from_raw_mode(0o755));
                flags |= OFlags::DIRECTORY;
            } else {
                flags |= OFlags::CREATE;
            }
            parent = rustix::fs::openat(&parent, name, flags, Mode::from_raw_mode(0o644))?;
            if let Some((uid, gid)) = self.owner {
                fchown(&parent, Some(uid), Some(gid))?;
            }
        }
        Ok(())
    }

    /// In the API's two forms. Podman joins the fields of the first with commas, unquoted, and the second
    /// has colons between them.
    pub fn binds(&self, kind: Kind) -> Result<(Vec<Value>, Vec<String>)> {
        let (mut structured, mut joined) = (Vec::new(), Vec::new());
        for Placed { source, target, writable, .. } in &self.placed {
            let refused = |reason| {
                Error::invalid(format!(
                    "{} cannot mount {}, whose path {reason}; rename it",
                    kind.name(),
                    source.display()
                ))
            };
            let (from, to) = source.to_str().zip(target.to_str()).ok_or_else(|| refused("is not UTF-8"))?;
            let holds = |marks: &[char]| from.contains(marks) || to.contains(marks);
            if kind == Kind::Docker || !holds(&[',', '"', '\n', '\r', '=']) {
                structured.push(json!({"Type": "bind", "Source": from, "Target": to, "ReadOnly": !writable}));
            } else if holds(&[':']) {
                return Err(refused("has both a colon and a comma, a quote or the like"));
            } else {
                joined.push(format!("{from}:{to}:{}", if *writable { "rw" } else { "ro" }));
            }
        }
        Ok((structured, joined))
    }
}

fn make_file(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    fs::write(path, contents).and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(mode)))
}
