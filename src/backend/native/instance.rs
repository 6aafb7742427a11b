//! A running native sandbox.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use super::cgroup::Cgroup;
use super::identity::Identity;
use super::step::Step;
use super::{launch, plan};
use crate::backend::{BoxFuture, Instance, Mount, Source};
use crate::error::Result;
use crate::sync::lock;

/// Tells a file from its replacement. File systems reuse an inode's number at once.
type Stamp = Option<(u64, Option<SystemTime>)>;

/// The mounts that the kernel drops, or leaves stale, when the host renames a new file over their
/// source. Git does that to its config on every change.
pub(super) struct Renewals(Mutex<Vec<(Mount, Stamp)>>);

impl Renewals {
    /// Call this before the mounts are made, so that no replacement can go unnoticed.
    pub fn of(mounts: &[Mount]) -> Self {
        let mut stamped: Vec<_> =
            mounts.iter().filter_map(|it| Some((it.clone(), stamp(host_path(it)?)))).collect();
        stamped.sort_by(|a, b| a.0.target.cmp(&b.0.target));
        Self(Mutex::new(stamped))
    }
}

fn host_path(mount: &Mount) -> Option<&Path> {
    match &mount.source {
        Source::Tracked { path } | Source::Guard { path, .. } => Some(path),
        _ => None,
    }
}

fn stamp(path: &Path) -> Stamp {
    let metadata = path.symlink_metadata().ok()?;
    let modified = || metadata.modified().ok().filter(|_| metadata.is_file());
    Some((metadata.ino(), metadata.created().ok().or_else(modified)))
}

pub(super) struct Running {
    pub pidfd: Arc<OwnedFd>,
    pub identity: Identity,
    pub renewals: Renewals,
    /// With the kills for memory that were reported.
    pub cgroup: Option<(Cgroup, AtomicU64)>,
}

impl Running {
    fn rebind(&self, step: Step) -> Result<()> {
        let (rebinder, ..) = launch::run(&[Step::AwaitHost], 0, |child| {
            child.go_on(vec![step], &self.identity)?;
            Ok(child.supply(self.pidfd.as_fd())?)
        })?;
        launch::kill_and_collect(rebinder.as_fd());
        Ok(())
    }
}

impl Instance for Running {
    fn renew(&self) -> Result<()> {
        for (mount, old) in lock(&self.renewals.0).iter_mut() {
            let new = host_path(mount).and_then(stamp);
            if new.is_none() || new == *old {
                continue;
            }
            if let Some((origin, flags)) =
                plan::renewable(&mount.target, &mount.source, self.identity.leaves_root, &|_| true)
            {
                self.rebind(Step::Rebind { origin, target: plan::c_path(&mount.target), flags, make: None })?;
            }
            *old = new;
        }
        Ok(())
    }

    fn share<'a>(&'a self, directory: &'a Path, target: &'a Path) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { self.rebind(plan::share(directory, target, &self.identity)) })
    }

    fn take_memory_kill(&self) -> bool {
        self.cgroup.as_ref().is_some_and(|(cgroup, reported)| {
            let kills = cgroup.memory_kills();
            reported.fetch_max(kills, Ordering::Relaxed) < kills
        })
    }

    fn can_be_left(&self) -> bool {
        // The guest is then PID 1's to collect, which a container's placeholder never does.
        let collects = |name: String| !["sleep", "tail", "cat"].contains(&name.trim());
        self.cgroup.is_none() && std::fs::read_to_string("/proc/1/comm").ok().is_none_or(collects)
    }

    fn terminate(&self) -> BoxFuture<'_, ()> {
        let pidfd = self.pidfd.clone();
        Box::pin(async move {
            _ = tokio::task::spawn_blocking(move || launch::kill_and_collect(pidfd.as_fd())).await
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        launch::kill_and_collect(self.pidfd.as_fd());
    }
}
