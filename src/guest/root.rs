//! Root inside a sandbox, for `--allow-root`.
//!
//! In a container no program can gain privileges, so a set-uid `sudo` would not work. The guest hands its few
//! capabilities on to every command, and our `sudo` uses them to change the uid. On the native back end, set-uid
//! programs work, and each account has only its own rights.
//!
//! There the guest keeps its capabilities, the bounding set holds root's few, and each fork takes on its account before
//! it works. Such a guest is asked to end, and not killed, since it first gives the user what other accounts have left
//! in the workspace.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use super::accounts::Login;
use super::notify::caller::handle;
use super::sys;
use super::wire::{Account, GUEST_PATH, OWN_PROGRAMS, OWNED_LIST, SUDO_DIRECTORY};

static IS_SET_UID: AtomicBool = AtomicBool::new(false);

/// Whether this is the guest of an [`Account::SetUid`], or a fork of it.
pub fn is_set_uid() -> bool {
    IS_SET_UID.load(Ordering::Relaxed)
}

pub fn set_up_account(account: &Account) -> io::Result<()> {
    match account {
        Account::Ambient { uid, gid, entries } => become_user(*uid, *gid, entries),
        Account::SetUid => {
            IS_SET_UID.store(true, Ordering::Relaxed);
            sys::capabilities().and_then(|held| sys::set_capabilities([held, held, 0]))
        }
    }
}

/// Without no-new-privileges, loading a filter takes this capability. Each thread gives it up once that is done.
pub fn drop_admin_capability() -> io::Result<()> {
    const CAP_SYS_ADMIN: u64 = 1 << 21;
    if !is_set_uid() {
        return Ok(());
    }
    sys::capabilities()
        .and_then(|held| sys::set_capabilities([held & !CAP_SYS_ADMIN, held & !CAP_SYS_ADMIN, 0]))
}

/// In a fork of the guest: works as this account, or as the default one, with no more rights than its programs have.
/// The permitted set stays for [`Assumed::end`], and no program inherits it.
pub fn assume(user: Option<&str>) -> io::Result<Assumed> {
    // In a container, the default account has root's rights over files already.
    let login = user.filter(|it| is_set_uid() || *it != "root").map(Login::find).transpose()?;
    if let Some(Login { uid, gid, groups, .. }) = &login {
        sys::keep_capabilities().and_then(|()| sys::set_ids(*uid, *gid, groups))?;
        sys::set_dumpable(false)?;
    }
    if is_set_uid() || login.is_some() {
        let effective = if sys::own_ids().0 == 0 { sys::bounding_set() } else { 0 };
        sys::set_capabilities([effective, sys::capabilities()?, 0])?;
    }
    Ok(Assumed(login))
}

/// As [`assume`] for the default account, but with the rights over files that its `sudo` would give it. What it makes
/// is still its own.
pub fn assume_with_override() -> io::Result<Assumed> {
    const CAP_DAC_OVERRIDE: u64 = 1 << 1;
    const CAP_FOWNER: u64 = 1 << 3;
    let account = assume(None)?;
    if is_set_uid() && sys::own_ids().0 != 0 {
        let held = sys::capabilities()?;
        sys::set_capabilities([held & (CAP_DAC_OVERRIDE | CAP_FOWNER), held, 0])?;
    }
    Ok(account)
}

/// With the account, unless it is the default one.
pub struct Assumed(pub Option<Login>);

impl Assumed {
    /// Gives the user what the account has left in their directories.
    pub fn end(&self) {
        let regain = || sys::capabilities().and_then(|held| sys::set_capabilities([held, held, 0]));
        if self.0.is_some() && regain().is_ok() {
            restore_ownership();
        }
    }
}

/// Adds the account and `sudo` to a container's image, and becomes that user.
fn become_user(uid: u32, gid: u32, entries: &[(PathBuf, String)]) -> io::Result<()> {
    fs::create_dir_all("/etc")?;
    for (path, entry) in entries {
        let old = fs::read(path).unwrap_or_default();
        // A snapshot's root has it already.
        if old.split_inclusive(|byte| *byte == b'\n').any(|line| line == entry.as_bytes()) {
            continue;
        }
        // After root's, and before any other of the same number, since the first one counts.
        let at = old.iter().position(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        fs::write(path, [&old[..at], entry.as_bytes(), &old[at..]].concat())?;
    }
    let sudo = Path::new(SUDO_DIRECTORY).join("sudo");
    fs::create_dir_all(SUDO_DIRECTORY)?;
    let _ = fs::remove_file(&sudo);
    symlink(GUEST_PATH, sudo)?;
    // gVisor cannot hand capabilities on, so there commands stay root.
    if sys::can_hand_on_capabilities() { sys::switch_user(uid, gid) } else { Ok(()) }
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
    // Another group may be a shared project's. On the native back end, all of those appear as nobody's.
    let is_native = Path::new(OWN_PROGRAMS).exists();
    let is_sandboxes = |group: u32| is_native && ![gid, 65534].contains(&group);
    let mut pending: Vec<PathBuf> = roots.map(|path| OsStr::from_bytes(path).into()).collect();
    let mut held = Vec::new();
    while let Some(path) = pending.pop() {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        if Some(changed(&metadata)) >= started {
            // Neither works on what is mounted read-only, which is not ours to change.
            if metadata.uid() != uid || is_sandboxes(metadata.gid()) {
                let _ = lchown(&path, Some(uid), Some(gid));
            }
            if metadata.is_file() && metadata.mode() & 0o6000 != 0 {
                let _ = fs::set_permissions(&path, fs::Permissions::from_mode(metadata.mode() & 0o777));
            }
        }
        if metadata.is_dir() {
            // The kernel takes no path of over 4,095 bytes, but a tree can be deeper.
            let place = (path.as_os_str().len() > 3800).then(|| sys::open_place(&path, false).ok()).flatten();
            let path = place.as_ref().map_or(path, handle);
            held.extend(place);
            pending.extend(fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()));
        }
    }
}
