//! The host's programs, libraries and settings, which a native sandbox always sees, read-only.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;

use super::{Link, Resolved, home, remembering, resolve};

pub(crate) const SYSTEM_PATHS: &[&str] = &[
    "/usr",
    "/etc",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/run/current-system",
    "/gnu/store",
    "/sys/devices/system/cpu",
];

/// Parts of those that a distribution may keep elsewhere, behind a link: `/usr/local` is `/var/usrlocal` on
/// Fedora Atomic, and openSUSE generates its certificates in `/var/lib`. Other links are not followed, since
/// those in `/etc` also lead to secrets and sockets in `/run`.
const RELOCATABLE: &[&str] = &[
    "/usr/local",
    "/usr/share",
    // Java's key store is there too, behind a link in each JDK.
    "/var/lib/ca-certificates",
    "/etc/ssl/certs",
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/localtime",
];

/// A sandbox with mounts has its own of these, in memory, and can write them.
pub(crate) const TEMPORARY_PATHS: [&str; 3] = ["/tmp", "/var/tmp", "/run"];

/// A sandbox has its own of these, or must not see the host's.
const NEVER_SHOWN: &[&str] = &["/dev", "/proc", "/run", "/sys", "/tmp"];

pub(crate) fn is_system_path(real: &Path) -> bool {
    is_in_place(real) || relocated_system_paths().iter().any(|it| real.starts_with(&it.real))
}

fn is_in_place(path: &Path) -> bool {
    // A plan asks hundreds of times, and comparing paths is far slower than comparing bytes.
    let top = path.iter().nth(1).unwrap_or_default().as_encoded_bytes();
    SYSTEM_PATHS.iter().any(|system| system.as_bytes()[1..].starts_with(top) && path.starts_with(system))
}

/// What the system's own links lead to outside [`SYSTEM_PATHS`], each with the links on the way that those do
/// not hold. None lies in another.
pub(crate) fn relocated_system_paths() -> &'static [Resolved] {
    static FOUND: LazyLock<Vec<Resolved>> = LazyLock::new(|| {
        let mut found: Vec<Resolved> = Vec::new();
        let all = SYSTEM_PATHS.iter().chain(RELOCATABLE).filter_map(|path| relocated(Path::new(path)));
        for path in remembering(|| Vec::from_iter(all)) {
            if !found.iter().any(|outer| path.real.starts_with(&outer.real)) {
                found.retain(|inner| !inner.real.starts_with(&path.real));
                found.push(path);
            }
        }
        found
    });
    &FOUND
}

fn relocated(path: &Path) -> Option<Resolved> {
    let mut resolved = resolve(path).ok().filter(|it| !is_in_place(&it.real))?;
    resolved.links.retain(|link| !is_in_place(&link.path));
    // No sandbox can write `/`. A link anywhere else could be one that a sandbox has made.
    let is_at_top = |link: &Link| link.path.parent() == Some(Path::new("/"));
    let is_shown = resolved.links.iter().all(is_at_top) && is_public(&resolved.real);
    is_shown.then_some(resolved)
}

/// Whether any user of the host may read it, and it has nothing to do with this user's home.
fn is_public(real: &Path) -> bool {
    let overlaps = |other: &Path| real.starts_with(other) || other.starts_with(real);
    let home = home().and_then(|home| home.canonicalize().ok()).filter(|home| home.parent().is_some());
    let allows = |path: &Path, bits| path.metadata().is_ok_and(|it| it.mode() & bits == bits);
    !NEVER_SHOWN.iter().map(Path::new).chain(home.as_deref()).any(overlaps)
        && allows(real, if real.is_dir() { 0o5 } else { 0o4 })
        && real.ancestors().skip(1).all(|directory| allows(directory, 0o1))
}
