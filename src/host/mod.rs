//! What Tideyard reads and keeps on the host: its store, the user's toolchains and git repository.

pub(crate) mod agent;
pub(crate) mod cgroup_memory;
pub(crate) mod clients;
pub(crate) mod confined;
#[cfg(any(feature = "containers", feature = "images"))]
pub(crate) mod dockerignore;
#[cfg(any(feature = "containers", feature = "images"))]
pub(crate) mod engine_settings;
pub(crate) mod git;
pub(crate) mod guest_file;
pub(crate) mod hidden;
pub(crate) mod ids;
pub(crate) mod ignored;
pub(crate) mod overlay;
pub(crate) mod processes;
#[cfg(any(feature = "images", feature = "e2b"))]
pub(crate) mod reply;
pub(crate) mod reserve;
pub(crate) mod saved_hosts;
pub(crate) mod ssh;
pub(crate) mod store;
#[allow(unsafe_code)]
mod sys;
pub(crate) mod toolchains;
pub(crate) mod tree_watch;

use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::policy::paths::directory_from;
pub(crate) use sys::file_clock;

/// In bytes.
pub(crate) fn machine_memory() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram.saturating_mul(machine.mem_unit.into())
}

/// Reads a file that a sandbox may have replaced with a pipe, a device or something huge.
pub(crate) fn read_bounded(path: &Path, limit: u64) -> Option<Vec<u8>> {
    let fits = |metadata: &Metadata| metadata.is_file() && metadata.len() <= limit;
    // Checked before opening, since merely opening a device can have effects, and again after.
    path.metadata().ok().filter(fits)?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).ok()?;
    let mut bytes = Vec::with_capacity(file.metadata().ok().filter(fits)?.len() as usize + 1);
    file.take(limit).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// The entries of a directory, or none where it cannot be read.
pub(crate) fn children(directory: &Path) -> impl Iterator<Item = std::path::PathBuf> + use<> {
    std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The same for a caller that removes what is not listed, and so must hear of any failure but a missing directory.
#[cfg(feature = "images")]
pub(crate) fn all_children(directory: &Path) -> std::io::Result<Vec<std::path::PathBuf>> {
    match std::fs::read_dir(directory) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| entry.map(|it| it.path())).collect(),
    }
}

/// Hex digits that nobody can guess.
pub(crate) fn random_hex(bytes: usize) -> crate::error::Result<String> {
    let mut random = vec![0; bytes];
    rustix::rand::getrandom(&mut random[..], rustix::rand::GetRandomFlags::empty())
        .map_err(|errno| crate::error::Error::io("get random bytes", errno))?;
    Ok(hex(&random))
}

/// Two lower-case digits for each byte.
pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// 32 or more hex digits, in the form of a random UUID.
pub(crate) fn as_uuid(hex: &str) -> String {
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..32])
}

/// The TLS libraries take their cryptography from the process, where a program may have put its own.
#[cfg(any(feature = "images", feature = "_remote"))]
#[allow(
    deprecated,
    reason = "the other provider takes minutes to build, and runs code at every start of ours"
)]
pub(crate) fn enable_tls() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// The soft limit on descriptors that this process started with. The first call raises ours to the
/// hard limit, since each sandbox takes a few; commands get the original, which `select` relies on.
pub(crate) fn descriptor_limit() -> u64 {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    static ORIGINAL: std::sync::OnceLock<u64> = std::sync::OnceLock::new();
    *ORIGINAL.get_or_init(|| {
        let limit = getrlimit(Resource::Nofile);
        // If this fails, running out of descriptors is reported when it happens.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        limit.current.unwrap_or(u64::MAX)
    })
}
