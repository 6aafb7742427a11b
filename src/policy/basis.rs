//! What a sandbox that is made ahead has taken from the host, and a launch at a later time may find changed.

use std::path::PathBuf;

use super::Config;
use super::paths::Identity;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Basis {
    /// `serve` reads its templates anew for each launch.
    config_file: Option<blake3::Hash>,
    /// A mount stays with a file or directory when another takes its name.
    roots: Vec<(PathBuf, Identity)>,
}

impl Basis {
    pub fn of(config: &Config) -> Self {
        let roots = config.policy.roots().map(|root| (root.real.clone(), Identity::of(&root.real)));
        Self { config_file: config.file.digest, roots: roots.collect() }
    }
}
