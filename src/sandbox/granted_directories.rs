//! Notices when the host moves, deletes or replaces a directory that a sandbox writes.
//!
//! A mount follows the directory, and the host's own file work follows the path. After a replacement the two
//! differ, so a write would go elsewhere than it says, and a restore or a copy would hit the new directory.

use std::path::PathBuf;
use std::sync::Mutex;

use crate::policy::Policy;
use crate::policy::paths::Identity;
use crate::sync::lock;

pub(super) struct GrantedDirectories {
    workspace: Option<(PathBuf, Identity)>,
    /// The workspace and the writable roots, until they have been reported.
    unreported: Mutex<Vec<(PathBuf, Identity)>>,
}

fn is_replaced((path, first): &(PathBuf, Identity)) -> bool {
    Identity::of(path) != *first
}

impl GrantedDirectories {
    pub fn of(policy: &Policy) -> Self {
        let roots = policy.workspace.iter().chain(&policy.writable_roots).filter(|it| it.is_directory);
        let all: Vec<_> = roots.map(|it| (it.real.clone(), Identity::of(&it.real))).collect();
        Self { workspace: policy.workspace.as_ref().and(all.first().cloned()), unreported: Mutex::new(all) }
    }

    /// Why the sandbox cannot go on, if its workspace is no longer at its path.
    pub fn lost_workspace(&self) -> Option<String> {
        let (path, _) = self.workspace.as_ref().filter(|it| is_replaced(it))?;
        Some(format!("its workspace {} was moved, deleted or replaced on the host", path.display()))
    }

    /// One for each directory that has been lost since the last call.
    pub fn take_warnings(&self) -> Vec<String> {
        let warning = |(path, _): (PathBuf, _)| {
            format!(
                "{} was moved, deleted or replaced on the host, so what the sandbox writes there no longer arrives \
                 at that path; restart Tideyard to use the new directory",
                path.display()
            )
        };
        lock(&self.unreported).extract_if(.., |it| is_replaced(it)).map(warning).collect()
    }
}
