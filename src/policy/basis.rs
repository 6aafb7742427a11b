//! What a sandbox that is made ahead has taken from the host, and a launch at a later time may find changed.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use super::Config;

/// The device, the inode and the time of birth.
type Identity = (u64, u64, Option<SystemTime>);

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Basis {
    /// `serve` reads its templates anew for each launch.
    config_file: Option<blake3::Hash>,
    /// A mount stays with a file or directory when another takes its name.
    roots: Vec<(PathBuf, Option<Identity>)>,
}

impl Basis {
    pub fn of(config: &Config) -> Self {
        let roots = config.policy.roots().map(|root| {
            let identity = root.real.metadata().ok().map(|it| (it.dev(), it.ino(), it.created().ok()));
            (root.real.clone(), identity)
        });
        Self { config_file: config.file.digest, roots: roots.collect() }
    }
}
