//! Gives a sandbox's accounts the directories and pipes that were made for it on the host.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::Mode;

use super::failure::SetupError;
use super::identity::Identity;
use crate::host::ids::{IdMap, Ids, USER_ID};
use crate::plan::{Plan, Source};

/// Other accounts start in the workspace too. On the host, the directories above keep everybody else out.
pub(super) fn open_to_accounts(plan: &Plan) {
    for (.., path) in plan.own_directories() {
        if rustix::fs::stat(path).is_ok_and(|it| it.st_mode & 0o7777 == 0o700) {
            // It fails only for a directory that root inside has given away.
            let _ = rustix::fs::chmod(path, Mode::from_raw_mode(0o755));
        }
    }
}

/// Lets the unprivileged uid use what root made for it.
pub(super) fn hand_over(
    plan: &Plan,
    lent: &[Option<OwnedFd>],
    identity: &Identity,
) -> Result<(), SetupError> {
    let private = plan.mounts.iter().filter_map(|mount| match &mount.source {
        Source::Private { path } => Some(path.clone()),
        _ => None,
    });
    let stores =
        plan.overlays.iter().map(|it| &it.store).chain(plan.layers.iter().flat_map(|it| &it.writable));
    hand_over_stores(stores.chain(&plan.kept_root), identity)?;
    // Root inside may have given a volume to an account.
    let has_owner = |path: &PathBuf| {
        plan.allow_root
            && path
                .metadata()
                .is_ok_and(|it| IdMap::get().in_image(Ids::of(&it)).is_some_and(|it| it.uid != USER_ID))
    };
    private.filter(|it| !has_owner(it)).try_for_each(|path| chown(path, identity))?;
    // `> /dev/stderr` opens the pipe anew, which its mode must allow. Only its holders can name it.
    for (pipe, access) in lent.iter().zip([Mode::ROTH, Mode::WOTH, Mode::WOTH]) {
        let Some(pipe) = pipe else { continue };
        rustix::fs::fstat(pipe)
            .and_then(|status| rustix::fs::fchmod(pipe, Mode::from_raw_mode(status.st_mode) | access))
            .map_err(|errno| SetupError::Descriptors(io::Error::from(errno)))?;
    }
    Ok(())
}

/// Each holds an overlay's upper and work directories.
pub(super) fn hand_over_stores<'a>(
    stores: impl Iterator<Item = &'a PathBuf>,
    identity: &Identity,
) -> Result<(), SetupError> {
    let mut paths = stores.flat_map(|store| ["", "upper", "work"].map(|name| store.join(name)));
    paths.try_for_each(|path| chown(path, identity))
}

fn chown(path: PathBuf, identity: &Identity) -> Result<(), SetupError> {
    std::os::unix::fs::lchown(&path, Some(identity.on_host.uid), Some(identity.on_host.gid))
        .map_err(|error| SetupError::Chown(path, error))
}
