//! Why a server is not running, for the log and for each client that asks.

use serde_json::json;

use super::Message;
use super::message::{INTERNAL_ERROR, Id};
use crate::error::Error;

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    /// One line.
    pub error: Error,
    pub exit_code: Option<i32>,
    /// The last lines that it wrote there.
    pub stderr: String,
    /// Whether a request has been answered with it.
    pub was_reported: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, exit_code: None, stderr: String::new(), was_reported: false }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error.code().because(failure.words())
    }
}

impl Failure {
    fn words(&self) -> String {
        match self.stderr.as_str() {
            "" => self.error.to_string(),
            stderr => format!("{}. Its stderr ended with:\n{stderr}", self.error),
        }
    }

    pub(super) fn reply(&self, id: &Id) -> Message {
        let mut reply = Message::error(id, INTERNAL_ERROR, &format!("tideyard: {}", self.words()));
        let data =
            json!({"code": self.error.code().as_str(), "exitCode": self.exit_code, "stderr": self.stderr});
        reply.set(&["error", "data"], data);
        reply
    }
}
