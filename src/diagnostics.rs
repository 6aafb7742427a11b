//! The `tracing` events about a sandbox. All pass through here, so that none holds a secret.

use std::fmt::{Arguments, Display};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tracing::Level;

use crate::error::printable;
use crate::sync::lock;

const SANDBOX: &str = "tideyard::sandbox";
const LAUNCH: &str = "tideyard::launch";
const COMMAND: &str = "tideyard::command";
const NETWORK: &str = "tideyard::network";
pub(crate) const ERROR: &str = "tideyard::error";
pub(crate) const TARGETS: [&str; 5] = [SANDBOX, LAUNCH, COMMAND, NETWORK, ERROR];

/// Shorter values, such as `1`, are everywhere in ordinary text, and too short to be secret.
const MIN_SECRET_BYTES: usize = 4;
const REDACTED: &str = "[redacted]";

/// Values to keep out of a log. In lower case, and the longest first, since one may hold another.
#[derive(Clone, Default)]
pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    pub fn add(&mut self, values: impl IntoIterator<Item = impl AsRef<str>>) {
        for value in values.into_iter().map(|value| value.as_ref().to_ascii_lowercase()) {
            let can_be_secret = value.len() >= MIN_SECRET_BYTES && value != "true" && value != "false";
            if can_be_secret && !self.0.contains(&value) {
                self.0.insert(self.0.partition_point(|it| it.len() > value.len()), value);
            }
        }
    }

    /// Without regard to case, since a host name is logged in lower case.
    pub fn redact(&self, text: &mut String) {
        for secret in &self.0 {
            let places: Vec<_> = text.to_ascii_lowercase().match_indices(secret).map(|(at, _)| at).collect();
            places.iter().rev().for_each(|at| text.replace_range(*at..at + secret.len(), REDACTED));
        }
    }

    /// Also hides the credentials in URLs, and makes the text printable.
    pub fn clean(&self, mut text: String) -> String {
        self.redact(&mut text);
        let mut parts = text.split("://");
        let mut clean = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let authority = part.split(['/', ' ', '\n']).next().unwrap_or_default();
            clean += &match authority.rfind('@') {
                Some(at) => format!("://{REDACTED}{}", &part[at..]),
                None => format!("://{part}"),
            };
        }
        printable(&clean)
    }
}

/// Clones share their secrets.
#[derive(Clone, Default)]
pub(crate) struct Diagnostics {
    /// The start of the id. Whoever knows the whole of it can use the sandbox.
    sandbox: Arc<str>,
    secrets: Arc<Mutex<Secrets>>,
}

macro_rules! emit {
    ($this:ident, $target:expr, $level:expr, $message:expr) => {
        // Without a subscriber, `event!` alone would hand the event to the `log` crate.
        if tracing::enabled!(target: $target, $level) {
            let message = lock(&$this.secrets).clean($message.to_string());
            tracing::event!(target: $target, $level, sandbox = &*$this.sandbox, "{message}");
        }
    };
}

impl Diagnostics {
    pub fn new(sandbox: &str) -> Self {
        let this = Self { sandbox: format!("{sandbox:.8}").into(), secrets: Arc::default() };
        this.hide([sandbox]);
        this
    }

    pub fn hide(&self, values: impl IntoIterator<Item = impl AsRef<str>>) {
        lock(&self.secrets).add(values);
    }

    /// For the variables of one command or cell. They are kept only while something could show them.
    pub fn hide_variables<N>(&self, variables: &[(N, std::ffi::OsString)]) {
        if tracing::level_filters::LevelFilter::current() >= Level::DEBUG {
            self.hide(variables.iter().map(|(_, value)| value.to_string_lossy()));
        }
    }

    pub fn start_or_end(&self, message: Arguments<'_>) {
        emit!(self, SANDBOX, Level::INFO, message);
    }

    /// A step of a launch is done. Returns the time, at which the next one begins.
    pub fn step(&self, name: &str, began: Instant) -> Instant {
        emit!(self, LAUNCH, Level::DEBUG, format_args!("{name} took {:.1?}", began.elapsed()));
        Instant::now()
    }

    /// The parts of a step, such as each mount.
    pub fn details(&self, kind: &str, parts: impl IntoIterator<Item = impl Display>) {
        if tracing::enabled!(target: LAUNCH, Level::TRACE) {
            for part in parts {
                emit!(self, LAUNCH, Level::TRACE, format_args!("{kind}: {part}"));
            }
        }
    }

    pub fn command(&self, message: impl FnOnce() -> String) {
        emit!(self, COMMAND, Level::DEBUG, message());
    }

    pub fn network(&self, message: Arguments<'_>) {
        emit!(self, NETWORK, Level::DEBUG, message);
    }
}
