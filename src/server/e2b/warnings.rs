//! Carries a sandbox's warnings, such as a denied host, to the stderr of what is running in it.
//!
//! The gateway cannot tell which process made a connection, so every command that runs gets the warning.

use tokio::sync::broadcast::{self, error::TryRecvError};

use crate::audit::Notices;
use crate::session::Session;

const BACKLOG: usize = 8;

pub struct Warnings {
    notices: Notices,
    shared: broadcast::Sender<String>,
}

pub struct Listener {
    notices: Notices,
    shared: broadcast::Sender<String>,
    own: broadcast::Receiver<String>,
}

impl Warnings {
    pub fn new(notices: &Notices) -> Self {
        // What this host cannot give a sandbox was said when the server started.
        notices.take();
        Self { notices: notices.clone(), shared: broadcast::Sender::new(BACKLOG) }
    }

    pub fn listen(&self) -> Listener {
        Listener { notices: self.notices.clone(), shared: self.shared.clone(), own: self.shared.subscribe() }
    }
}

impl Listener {
    fn share(&self) {
        if let Some(lines) = as_lines(self.notices.take_texts()) {
            let _ = self.shared.send(lines);
        }
    }

    /// Waits for some lines. Safe to cancel.
    pub async fn next(&mut self) -> String {
        loop {
            tokio::select! {
                lines = self.own.recv() => return lines.unwrap_or_else(|_| missed()),
                () = self.notices.added() => self.share(),
            }
        }
    }

    /// The lines that are waiting, if any.
    pub fn rest(&mut self) -> Option<String> {
        self.share();
        let next = || match self.own.try_recv() {
            Err(TryRecvError::Lagged(_)) => Some(missed()),
            other => other.ok(),
        };
        Some(String::from_iter(std::iter::from_fn(next))).filter(|lines| !lines.is_empty())
    }
}

fn as_lines(warnings: Vec<String>) -> Option<String> {
    (!warnings.is_empty()).then(|| warnings.iter().map(|it| format!("tideyard: {it}\n")).collect())
}

/// What the sandbox had to do with a failure, judging by the end of its stderr.
pub fn hints(session: &Session, stderr: &[u8]) -> Option<String> {
    as_lines(crate::session::hints::for_output(session.sandbox(), stderr))
}

fn missed() -> String {
    "tideyard: there were more warnings; --audit-log records every denial\n".into()
}
