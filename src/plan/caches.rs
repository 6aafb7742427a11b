//! Gives a sandbox copy-on-write views of the host's download caches.
//!
//! An overlay costs as much as dozens of bind mounts, so one serves all the caches below a directory, usually the
//! user's home. It is mounted where the sandbox cannot reach it, and only the caches are bound from there.
//!
//! A layer in memory, built at each launch, lies between the host's files and the sandbox's writes. It has whiteouts
//! for what is left out, and copies of files without their tokens. The upper directory is locked, and a second sandbox
//! takes another.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Access, Plan, Source, Storage, Workspace};
use crate::error::Result;
use crate::host::children;
use crate::host::store::Store;
use crate::host::toolchains::Cache;
use crate::policy::Policy;
use crate::policy::paths::{self, is_within};

/// Where the guest finds what a sandbox has written to the caches, so as to count it.
pub(crate) const CACHE_WRITES: &str = "/.tideyard/cache-writes";

/// Those on which the kernel takes an upper directory: ext4, XFS, Btrfs, F2FS, bcachefs, ZFS and tmpfs.
const UPPER_FILE_SYSTEMS: &[u32] =
    &[0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0xca45_1a4e, 0x2fc1_2fc1, 0x0102_1994];

/// Each mask is made anew at each launch.
const MAX_MASKED_RECORDS: usize = 256;

pub(crate) struct Overlay {
    /// The host's directory, in which nothing is mounted.
    pub lower: PathBuf,
    /// Holds `upper` and `work`, which no other running sandbox has.
    pub store: PathBuf,
    /// A layer between the two, by paths below `lower`: what is left out, or with `Some` has other contents.
    pub masks: BTreeMap<PathBuf, Option<Vec<u8>>>,
}

impl Plan {
    pub(super) fn can_overlay(&self) -> bool {
        let home = self.source_of(&self.home).into_iter().flat_map(|it| it.ancestors());
        let file_system = home.filter_map(|it| rustix::fs::statfs(it).ok()).next();
        self.workspace == Workspace::Mounted
            && file_system.is_some_and(|it| UPPER_FILE_SYSTEMS.contains(&(it.f_type as u32)))
            && (!rustix::process::geteuid().is_root() || maps_layers())
    }

    pub(super) fn add_caches(
        &mut self,
        mut caches: Vec<Cache>,
        policy: &Policy,
        host_home: &Path,
        storage: &mut Storage,
    ) -> Result<()> {
        let Some(stores) = self.source_of(&self.home).map(|home| home.with_file_name("caches")) else {
            return Ok(());
        };
        // What the operator has granted by name stays as it was granted.
        let overlaps = |path: &Path, other: &Path| is_within(path, other) || is_within(other, path);
        let is_granted = |target: &Path| policy.roots().any(|root| overlaps(target, &root.real));
        // A link of the host's that the sandbox has leads to the cache by itself.
        let is_linked = |target: &Path| {
            self.view.shows(target) || self.links.iter().any(|link| is_within(target, &link.path))
        };
        for Cache { real, targets, .. } in &mut caches {
            targets.retain(|target| !is_granted(target) && (target == real || !is_linked(target)));
        }
        let holds_ours =
            |cache: &Cache| policy.hidden_files.iter().chain([&stores]).any(|it| overlaps(it, &cache.real));
        caches.retain(|cache| !holds_ours(cache));
        let memory = Store::locate()?.cache.join("scans");
        caches.retain_mut(|cache| {
            cache.targets.retain(|target| !self.keeps_own(target));
            !cache.targets.is_empty() && self.mask_records(cache, &memory, storage.is_dry())
        });
        if caches.is_empty() {
            return Ok(());
        }
        // An outer one first, so that an inner one shares its overlay, and its masks hold in both.
        caches.sort_by(|a, b| a.real.cmp(&b.real));
        let mut mount_points = mount_points();
        mount_points.retain(|point| {
            is_within(point, host_home) || caches.iter().any(|it| is_within(point, &it.real))
        });
        for cache in caches {
            // The kernel refuses a layer that would uncover what is under a mount.
            let is_whole =
                |it: &&Path| !mount_points.iter().any(|point| point.starts_with(it) && point != it);
            let candidates =
                cache.real.ancestors().filter(|it| *it == cache.real || it.starts_with(host_home));
            let Some(widest) = candidates.take_while(is_whole).last() else { continue };
            if self.overlay_of(&cache.real).is_none() {
                let store = storage.overlay(&stores, widest)?;
                let source =
                    Source::Host { path: store.join("upper"), is_directory: true, access: Access::Read };
                self.view.mount(&Path::new(CACHE_WRITES).join(self.overlays.len().to_string()), source);
                self.overlays.push(Overlay { lower: widest.into(), store, masks: BTreeMap::new() });
            }
            let Some(overlay) = self.overlays.iter_mut().find(|it| cache.real.starts_with(&it.lower)) else {
                continue;
            };
            let below = |path: &Path| Some(path.strip_prefix(&overlay.lower).ok()?.to_owned());
            overlay.masks.extend(cache.masks.into_iter().filter_map(|(path, it)| Some((below(&path)?, it))));
            for (index, copy) in cache.indexes.iter().filter_map(|it| Some((it, below(it)?))) {
                storage.drop_outdated(&overlay.store.join("upper"), &copy, index);
            }
            for target in &cache.targets {
                let is_in_cache = matches!(self.view.enclosing(target), Some((_, Source::Overlaid { .. })));
                let or_read_only = self.view.shows(target) && !is_in_cache;
                self.view.mount(target, Source::Overlaid { path: cache.real.clone(), or_read_only });
            }
            self.toolchains.entry(cache.real).or_insert(cache.kind);
        }
        for Overlay { masks, .. } in &mut self.overlays {
            // Nothing can be made below a whiteout. A directory sorts right before what is in it.
            let mut whiteout: Option<PathBuf> = None;
            masks.retain(|path, contents| {
                let is_below = whiteout.as_ref().is_some_and(|it| path.starts_with(it));
                if !is_below && contents.is_none() {
                    whiteout = Some(path.clone());
                }
                !is_below
            });
        }
        Ok(())
    }

    /// Whether the sandbox's home has files there, which a cache would cover. If so, the user is told.
    fn keeps_own(&mut self, target: &Path) -> bool {
        let is_in_home = self.view.enclosing(target).is_some_and(|(at, _)| *at == self.home);
        let home = self.source_of(&self.home).filter(|_| is_in_home);
        let Some((home, below)) = home.zip(target.strip_prefix(&self.home).ok()) else { return false };
        let own = home.join(below);
        // A sandbox has written the way there, so a link on it could lead anywhere.
        let is_direct = || paths::real(home).is_ok_and(|it| paths::real(&own).ok() == Some(it.join(below)));
        let is_kept = children(&own).next().is_some() && is_direct() && holds_files(&own);
        if is_kept {
            self.warnings.push(format!(
                "the sandbox's home has its own {}, so your cache is not shown there; to use yours, move or \
                 delete that directory in the sandbox",
                target.display()
            ));
        }
        is_kept
    }

    /// Leaves out the files that hold a registry's credentials. Returns whether anything is left to show.
    fn mask_records(&mut self, cache: &mut Cache, memory: &Path, is_dry: bool) -> bool {
        for records in &cache.records {
            let (found, is_news) = records.with_credentials(memory, is_dry);
            let (count, top) = (found.len(), records.top.display());
            if count <= MAX_MASKED_RECORDS {
                self.warnings.extend(is_news.then(|| {
                    format!("registry credentials are in {count} of the files in {top}; those are left out")
                }));
                cache.masks.extend(found.into_iter().map(|path| (path, None)));
                continue;
            }
            self.warnings.push(format!(
                "{top} is left out, since {count} of its files hold registry credentials; take the login out of \
                 the registry's URL, and clear that cache"
            ));
            if records.top == cache.real {
                return false;
            }
            cache.masks.push((records.top.clone(), None));
        }
        true
    }

    pub(super) fn is_masked(&self, real: &Path) -> bool {
        self.overlay_of(real)
            .is_some_and(|(_, it)| it.masks.keys().any(|mask| real.starts_with(it.lower.join(mask))))
    }

    /// The overlay from which a [`Source::Overlaid`] comes, with its number.
    pub fn overlay_of(&self, path: &Path) -> Option<(usize, &Overlay)> {
        self.overlays.iter().enumerate().find(|(_, it)| path.starts_with(&it.lower))
    }
}

/// Besides npm's logs, and the empty files and directories that mounts leave.
fn holds_files(directory: &Path) -> bool {
    let mut pending = vec![directory.to_owned()];
    while let Some(path) = pending.pop() {
        match path.symlink_metadata() {
            Ok(it) if it.is_dir() => pending.extend(children(&path).filter(|it| !it.ends_with("_logs"))),
            Ok(it) if it.len() > 0 => return true,
            _ => {}
        }
    }
    false
}

/// Root's sandboxes need an ID-mapped layer, which came with Linux 5.19.
fn maps_layers() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    release.split(['.', '-']).map_while(|it| it.parse::<u32>().ok()).ge([5, 19])
}

fn mount_points() -> Vec<PathBuf> {
    let table = fs::read("/proc/self/mounts").unwrap_or_default();
    let points = table.split(|byte| *byte == b'\n').filter_map(|it| it.split(|byte| *byte == b' ').nth(1));
    let unescaped = |point: &[u8]| match str::from_utf8(point) {
        Ok(text) => text.replace("\\040", " ").replace("\\011", "\t").replace("\\134", "\\").into(),
        Err(_) => PathBuf::from(OsStr::from_bytes(point)),
    };
    points.map(unescaped).collect()
}
