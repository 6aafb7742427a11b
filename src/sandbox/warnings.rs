//! What a sandbox's user is told after the fact.

use std::ffi::OsString;

use super::{Command, Sandbox};
use crate::audit::journal::Kind;
use crate::audit::{Warning, WarningKind};

/// Of a command in the journal. Far more is searched for secrets first, so that the cut leaves no part of one.
const SHOWN_CHARACTERS: usize = 1000;
const SEARCHED_BYTES: usize = 32 << 10;

impl Sandbox {
    pub fn journal_command(&self, command: &Command) {
        let words = command.words().join(" ".as_ref());
        let words = words.to_string_lossy();
        let text = if words.is_empty() { "(a shell)" } else { words.trim_start_matches("-c -- ") };
        self.journal_code(text, &command.spawn.env);
    }

    pub fn journal_code<N>(&self, code: &str, variables: &[(N, OsString)]) {
        let mut text =
            self.diagnostics().clean_with(&code[..code.floor_char_boundary(SEARCHED_BYTES)], variables);
        if let Some((end, _)) = text.char_indices().nth(SHOWN_CHARACTERS) {
            text = format!("{}...", &text[..end]);
        }
        self.notices().journal().add(Kind::Command, text);
    }

    /// What has happened since the last call, such as a host that was denied, or a file planted for the host's git.
    pub async fn take_warnings(&self) -> Vec<Warning> {
        self.gateway().catch_up().await;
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
