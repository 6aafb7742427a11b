//! What a sandbox's user is told after the fact.

use super::Sandbox;
use crate::audit::{Warning, WarningKind};

impl Sandbox {
    /// What the user should know of what has happened since the last call, such as a host that was
    /// denied, or a file planted for the host's git.
    pub async fn take_warnings(&self) -> Vec<Warning> {
        self.copy_back().await;
        if let Some(watch) = self.git_guard().map(|it| it.watch.clone()).filter(|it| !it.is_current()) {
            // The sandbox decides how much there is to read, so keep that off the runtime's thread.
            tokio::task::spawn_blocking(move || watch.check()).await.unwrap_or_default();
        }
        self.pending_warnings()
    }

    pub(crate) async fn take_warning_texts(&self) -> Vec<String> {
        Warning::texts(self.take_warnings().await)
    }

    /// The same, for a caller that may block.
    pub(crate) fn check_now(&self) -> Vec<String> {
        self.git_guard().iter().for_each(|it| it.watch.check());
        Warning::texts(self.pending_warnings())
    }

    fn pending_warnings(&self) -> Vec<Warning> {
        self.0
            .layout
            .granted
            .take_warnings()
            .iter()
            .for_each(|it| self.0.notices.add(WarningKind::Files, it));
        if let Some(file) = self.0.layout.unclaimed_config.as_ref().filter(|file| file.exists()) {
            let file = file.display();
            self.0.notices.add(
                WarningKind::Planted,
                &format!(
                    "{file} was made, and Tideyard would take its settings in other workspaces: check it"
                ),
            );
        }
        self.0.notices.take()
    }
}
