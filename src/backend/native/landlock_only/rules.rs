//! Turns what a sandbox should see into Landlock rules on the host's own paths.
//!
//! A rule allows all that lies beneath it, and no other can take a part away. So a readable tree with
//! something hidden in it is granted piece by piece. A writable one cannot be, since new files would
//! belong to no piece, and that is refused.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::super::landlock::{ABI_WITH_SOCKETS, Rights};
use super::promises::refusal;
use crate::error::{Error, Result};
use crate::host::children;
use crate::host::store::make_private;
use crate::plan::{Access, Guard, Plan, Source, is_private};
use crate::policy::paths::{self, SYSTEM_PATHS};

/// `tty` is the caller's own terminal, and `ptmx` makes a new one.
const DEVICES: &[&str] =
    &["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/ptmx"];
const NO_HOLES: &str = "no part of a writable directory can be closed";

#[derive(Default)]
pub(super) struct Grants {
    pub rules: Vec<(PathBuf, Rights)>,
    pub writable: Vec<PathBuf>,
    /// What would have been mounted in the home.
    pub links: Vec<(PathBuf, PathBuf)>,
    hidden: Vec<PathBuf>,
}

impl Grants {
    pub fn of(plan: &Plan, abi: u32) -> Result<Self> {
        let mut this = Self::default();
        let mut readable = Vec::new();
        for mount in &plan.mounts {
            match &mount.source {
                Source::Private { path } | Source::Host { path, access: Access::Write, .. } => {
                    this.allow_writing(path, abi)?
                }
                Source::Host { path, .. } | Source::Tracked { path } => {
                    readable.push(path.clone());
                    if mount.target.starts_with(&plan.home) {
                        this.links.push((mount.target.clone(), path.clone()));
                    }
                }
                Source::Guard { path, guard: Guard::HideFile | Guard::HideDirectory } => {
                    this.hidden.push(path.clone())
                }
                Source::Guard { .. }
                | Source::Empty { .. }
                | Source::Copy { .. }
                | Source::Overlaid { .. }
                | Source::Scrubbed { .. } => {}
            }
        }
        this.refuse_holes(plan, &readable)?;
        if !plan.programs.is_empty() {
            this.allow_imports(&readable);
        }
        if rustix::process::geteuid().is_root() {
            this.hide_private_files(Path::new("/etc"));
        }

        let shared = plan.shared();
        make_private(&shared).map_err(|error| Error::io(format!("make {}", shared.display()), error))?;
        // The resolver's settings are often a link into /run.
        let resolver = plan.network.is_on().then_some("/etc/resolv.conf");
        let system = SYSTEM_PATHS.iter().copied().chain(resolver).chain(["/proc"]);
        readable.extend(system.filter_map(|path| fs::canonicalize(path).ok()).chain([shared]));
        readable.extend(paths::relocated_system_paths().iter().map(|it| it.real.clone()));
        readable.iter().for_each(|path| this.allow_reading(path));
        let devices = DEVICES.iter().filter_map(|path| fs::canonicalize(path).ok());
        this.rules.extend(devices.map(|path| (path, Rights::WriteDevices)));
        Ok(this)
    }

    fn allow_writing(&mut self, path: &Path, abi: u32) -> Result<()> {
        let kind = path.metadata().map_err(|error| Error::io(format!("grant {}", path.display()), error))?;
        if kind.file_type().is_socket() && abi < ABI_WITH_SOCKETS {
            let reason = "this kernel's Landlock cannot tell one Unix socket from another";
            return Err(refusal(format!("--writable-root {}", path.display()), reason, "drop it"));
        }
        self.rules.push((path.into(), if kind.is_dir() { Rights::WriteTree } else { Rights::WriteFile }));
        self.writable.push(path.into());
        Ok(())
    }

    fn refuse_holes(&self, plan: &Plan, readable: &[PathBuf]) -> Result<()> {
        let around = |path: &Path| self.writable.iter().find(|root| path.starts_with(root));
        // The last guard is the innermost. Those before it only pin the way there.
        let guarded = plan.mounts.iter().rev().filter(|it| matches!(it.source, Source::Guard { .. }));
        if let Some((path, root)) = guarded.map(|it| &it.target).find_map(|it| Some((it, around(it)?))) {
            let what = format!("the protection of {}, which Tideyard itself relies on", path.display());
            return Err(refusal(what, NO_HOLES, &format!("keep it out of {}", root.display())));
        }
        match readable.iter().find_map(|path| Some((path, around(path)?))) {
            Some((path, root)) => Err(refusal(
                format!(
                    "a read-only {} (--readable-root, --sandbox-mode) in {}",
                    path.display(),
                    root.display()
                ),
                NO_HOLES,
                "grant the writable parts one by one",
            )),
            None => Ok(()),
        }
    }

    /// A wrapped program's modules are granted one by one, and Python finds them by listing their directory.
    fn allow_imports(&mut self, readable: &[PathBuf]) {
        let is_module = |path: &&PathBuf| {
            path.extension().is_some_and(|it| it == "py") || path.join("__init__.py").is_file()
        };
        let home = paths::home().and_then(|home| home.canonicalize().ok()).unwrap_or_default();
        let directories: BTreeSet<_> =
            readable.iter().filter(is_module).filter_map(|it| it.parent()).collect();
        let narrow = directories.into_iter().filter(|directory| !home.starts_with(directory));
        self.rules.extend(narrow.map(|directory| (directory.into(), Rights::List)));
    }

    /// Root owns these, so that their modes do not keep its commands out.
    fn hide_private_files(&mut self, directory: &Path) {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            match entry.metadata() {
                Ok(metadata) if is_private(&metadata) => self.hidden.push(entry.path()),
                Ok(metadata) if metadata.is_dir() => self.hide_private_files(&entry.path()),
                Ok(_) => {}
                Err(_) => self.hidden.push(entry.path()),
            }
        }
    }

    fn allow_reading(&mut self, path: &Path) {
        // A link needs no rule, and where it leads has its own or none.
        let Some(metadata) = path.symlink_metadata().ok().filter(|it| !it.is_symlink()) else { return };
        if self.hidden.iter().any(|hidden| hidden == path) {
            return;
        }
        if !metadata.is_dir() {
            self.rules.push((path.into(), Rights::ReadFile));
        } else if self.hidden.iter().any(|hidden| hidden.starts_with(path)) {
            self.rules.push((path.into(), Rights::List));
            children(path).for_each(|child| self.allow_reading(&child));
        } else {
            self.rules.push((path.into(), Rights::ReadTree));
        }
    }
}
