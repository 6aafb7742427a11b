//! Root inside a container, for `--allow-root`.
//!
//! No program there can gain privileges, so a set-uid `sudo` would not work. The guest hands its few
//! capabilities on to every command, and our `sudo` uses them to change the uid.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use super::sys;
use super::wire::{Account, GUEST_PATH, OWNED_LIST, SUDO_DIRECTORY};

/// Adds the account and `sudo` to the image, and becomes that user.
pub fn set_up_account(account: &Account) -> io::Result<()> {
    fs::create_dir_all("/etc")?;
    for (path, entry) in &account.entries {
        let old = fs::read(path).unwrap_or_default();
        // After root's, and before any other of the same number, since the first one counts.
        let at = old.iter().position(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        fs::write(path, [&old[..at], entry.as_bytes(), &old[at..]].concat())?;
    }
    let sudo = Path::new(SUDO_DIRECTORY).join("sudo");
    fs::create_dir_all(SUDO_DIRECTORY)?;
    let _ = fs::remove_file(&sudo);
    symlink(GUEST_PATH, sudo)?;
    // gVisor cannot hand capabilities on, so there commands stay root.
    if sys::can_hand_on_capabilities() { sys::switch_user(account.uid, account.gid) } else { Ok(()) }
}

/// Executes a program as the user `id`, for a provider that starts everything as root. Returns only on failure.
pub fn run_as(id: &str, program: &OsStr, arguments: &[OsString]) -> io::Result<()> {
    let mut command = Command::new(program);
    if !id.is_empty() && sys::own_ids().0 == 0 {
        let id = id.parse().map_err(io::Error::other)?;
        // This drops root's other groups too.
        command.uid(id).gid(id);
    }
    Err(command.args(arguments).exec())
}

/// Chowns to the user what root has made in their directories, which they could not remove otherwise, and
/// clears set-id bits there, which would let a program run as root on the host.
pub fn restore_ownership() {
    let changed = |metadata: &fs::Metadata| (metadata.ctime(), metadata.ctime_nsec());
    let (list, started) =
        (fs::read(OWNED_LIST).unwrap_or_default(), fs::metadata(OWNED_LIST).ok().map(|it| changed(&it)));
    let mut roots = list.split(|byte| *byte == 0).filter(|path| !path.is_empty());
    let mut number = || str::from_utf8(roots.next()?).ok()?.parse().ok();
    let Some((uid, gid)) = number().zip(number()) else { return };
    let mut pending: Vec<PathBuf> = roots.map(|path| OsStr::from_bytes(path).into()).collect();
    while let Some(path) = pending.pop() {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        if Some(changed(&metadata)) >= started {
            // Neither works on what is mounted read-only, which is not ours to change.
            if metadata.uid() != uid {
                let _ = lchown(&path, Some(uid), Some(gid));
            }
            if metadata.is_file() && metadata.mode() & 0o6000 != 0 {
                let _ = fs::set_permissions(&path, fs::Permissions::from_mode(metadata.mode() & 0o777));
            }
        }
        if metadata.is_dir() {
            pending.extend(fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()));
        }
    }
}
