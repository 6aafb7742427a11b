//! Directories of the cache that a running sandbox is shown.

use std::path::{Path, PathBuf};

use super::Files;
use crate::error::{Error, Result};
use crate::plan::Workspace;
use crate::progress::Progress;

impl Files<'_> {
    /// Shows a directory of the cache under its own last name, and returns its path inside. Nothing there
    /// can change it; nor may we, since some back ends copy it.
    pub async fn share(&self, directory: &Path) -> Result<PathBuf> {
        let plan = self.0.plan();
        let target = plan.shared().join(directory.file_name().unwrap_or_default());
        let mut shared = self.0.0.shared.lock().await;
        if !shared.contains(&target) {
            self.0.require_running()?;
            let real = directory
                .canonicalize()
                .map_err(|error| Error::io(format!("share {}", directory.display()), error))?;
            match plan.workspace {
                Workspace::Mounted | Workspace::InPlace => self.0.instance().share(&real, &target).await?,
                Workspace::Copied => {
                    let progress = Progress::default();
                    progress.report("copying the packages to the sandbox");
                    self.push(&real, &target).await?;
                }
            }
            shared.insert(target.clone());
        }
        Ok(target)
    }
}
