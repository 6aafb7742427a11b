//! What a sandbox's user is told after the fact.

use super::Sandbox;
use crate::audit::{Warning, WarningKind};

impl Sandbox {
    /// What has happened since the last call, such as a host that was denied, or a file planted for the host's git.
    pub async fn take_warnings(&self) -> Vec<Warning> {
        if let Some(watch) = self.git_guard().map(|it| it.watch.clone()).filter(|it| !it.is_current()) {
            // The sandbox decides how much there is to read, so keep that off the runtime's thread.
            tokio::task::spawn_blocking(move || watch.check()).await.unwrap_or_default();
        }
        for warning in self.0.granted.take_warnings() {
            self.notices().add(WarningKind::Files, &warning);
        }
        if let Some(file) = self.plan().unclaimed_config.as_ref().filter(|file| file.exists()) {
            let file = file.display();
            let warning = format!(
                "{file} was made, and Tideyard would take its settings in other workspaces: check it"
            );
            self.notices().add(WarningKind::Planted, &warning);
        }
        self.notices().take()
    }

    pub async fn take_warning_texts(&self) -> Vec<String> {
        Warning::texts(self.take_warnings().await)
    }
}
