//! What a sandbox's user is told after the fact.

use super::Sandbox;
use crate::audit::{Warning, WarningKind};
use crate::sync::lock;

impl Sandbox {
    /// What the user should know of what has happened since the last call, such as a host that was
    /// denied, or a file planted for the host's git.
    pub async fn take_warnings(&self) -> Vec<Warning> {
        self.copy_back().await;
        if self.0.git_watch.as_ref().is_none_or(|watch| watch.try_lock().is_ok_and(|it| it.is_current())) {
            return self.pending_warnings();
        }
        // The sandbox decides how much there is to read, so keep that off the runtime's thread.
        let this = self.clone();
        tokio::task::spawn_blocking(move || this.check_repository()).await.unwrap_or_default();
        self.pending_warnings()
    }

    pub(crate) async fn take_warning_texts(&self) -> Vec<String> {
        Warning::texts(self.take_warnings().await)
    }

    /// The same, for a caller that may block.
    pub(crate) fn check_now(&self) -> Vec<String> {
        self.check_repository();
        Warning::texts(self.pending_warnings())
    }

    fn check_repository(&self) {
        if let Some(mut watch) = self.0.git_watch.as_ref().map(lock).filter(|watch| !watch.is_current()) {
            watch.check().iter().for_each(|warning| self.0.notices.add(WarningKind::Planted, warning));
        }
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
