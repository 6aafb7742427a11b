//! Gives a sandbox copy-on-write views of the host's download caches.
//!
//! An overlay costs as much as dozens of bind mounts, so one serves all the caches below a directory, usually the
//! user's home. It is mounted where the sandbox cannot reach it, and only the caches are bound from there.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Access, Plan, Source, Storage, Workspace};
use crate::error::Result;
use crate::host::toolchains::Cache;
use crate::policy::Policy;

/// Where the guest finds what a sandbox has written to the caches, so as to count it.
pub(crate) const CACHE_WRITES: &str = "/.tideyard/cache-writes";

/// Those on which the kernel takes an upper directory: ext4, XFS, Btrfs, F2FS, bcachefs, ZFS and tmpfs.
const UPPER_FILE_SYSTEMS: &[u32] =
    &[0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0xca45_1a4e, 0x2fc1_2fc1, 0x0102_1994];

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
        let overlaps = |path: &Path, other: &Path| path.starts_with(other) || other.starts_with(path);
        let is_granted = |target: &Path| policy.roots().any(|root| overlaps(target, &root.real));
        // A link of the host's that the sandbox has leads to the cache by itself.
        let is_linked = |target: &Path| {
            self.view.shows(target) || self.links.iter().any(|link| target.starts_with(&link.path))
        };
        for Cache { real, targets, .. } in &mut caches {
            targets.retain(|target| !is_granted(target) && (target == real || !is_linked(target)));
        }
        let holds_ours =
            |cache: &Cache| policy.hidden_files.iter().chain([&stores]).any(|it| overlaps(it, &cache.real));
        caches.retain(|cache| !cache.targets.is_empty() && !holds_ours(cache));
        if caches.is_empty() {
            return Ok(());
        }
        // An outer one first, so that an inner one shares its overlay, and its masks hold in both.
        caches.sort_by(|a, b| a.real.cmp(&b.real));
        let mut mount_points = mount_points();
        mount_points.retain(|point| {
            point.starts_with(host_home) || caches.iter().any(|it| point.starts_with(&it.real))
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
        Ok(())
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
