//! The `tracing` events about a sandbox. All pass through here, so that none holds a secret.

use std::collections::BTreeSet;
use std::fmt::{Arguments, Display};
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};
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

/// Our own variables with these in their names are hidden too, though no sandbox is given them.
const SECRET_NAMES: [&str; 4] = ["TOKEN", "KEY", "SECRET", "PASS"];

static OWN_SECRETS: LazyLock<Secrets> = LazyLock::new(|| {
    let mut secrets = Secrets::default();
    for (name, value) in std::env::vars_os() {
        let (name, value) = (name.to_string_lossy().to_ascii_uppercase(), value.to_string_lossy());
        secrets.add(SECRET_NAMES.iter().any(|it| name.contains(it)).then_some(&value));
        secrets.add(passwords(&value));
    }
    secrets
});

/// Values to keep out of a log, in lower case, since that is how a host name is logged.
#[derive(Clone, Default)]
pub(crate) struct Secrets(BTreeSet<String>);

impl Secrets {
    /// Of a URL, the password is also hidden where it stands alone.
    pub fn add(&mut self, values: impl IntoIterator<Item = impl AsRef<str>>) {
        for value in values.into_iter().map(|value| value.as_ref().to_ascii_lowercase()) {
            let can_be_secret = |it: &&str| it.len() >= MIN_SECRET_BYTES && !["true", "false"].contains(it);
            self.0.extend(passwords(&value).chain([&*value]).filter(can_be_secret).map(String::from));
        }
    }

    pub fn redact(&self, text: &str) -> String {
        without(text, self.places(text))
    }

    /// Also hides our own secrets and the credentials in URLs, and makes the text printable.
    pub fn clean(&self, text: &str) -> String {
        let places = [self.places(text), OWN_SECRETS.places(text), credentials(text).collect()];
        printable(&without(text, places.concat()))
    }

    fn places(&self, text: &str) -> Vec<Range<usize>> {
        let text = text.to_ascii_lowercase();
        self.0.iter().flat_map(|it| text.match_indices(it)).map(|(at, it)| at..at + it.len()).collect()
    }
}

/// All places are found before any is replaced, since one secret may overlap another.
fn without(text: &str, mut places: Vec<Range<usize>>) -> String {
    places.sort_by_key(|place| place.start);
    let (mut shown, mut done) = (String::new(), 0);
    for place in places {
        if place.start >= done {
            shown.extend([&text[done..place.start], REDACTED]);
        }
        done = done.max(place.end);
    }
    shown + &text[done..]
}

/// Where each URL has its `USER[:PASSWORD]`. People leave a `/` in a password unescaped.
fn credentials(text: &str) -> impl Iterator<Item = Range<usize>> {
    let starts = text.match_indices("://").map(|(at, mark)| at + mark.len());
    starts.zip(text.split("://").skip(1)).filter_map(|(start, rest)| {
        let url = rest.split([' ', '\n']).next()?;
        let authority = url.split('/').next().filter(|it| !it.contains(':')).unwrap_or(url);
        Some(start..start + authority.rfind('@')?)
    })
}

/// One URL, as it can be shown and used by what is sent no login.
#[cfg(feature = "containers")]
pub(crate) fn without_credentials(mut url: String) -> String {
    let place = credentials(&url).next();
    place.into_iter().for_each(|it| url.replace_range(it.start..=it.end, ""));
    url
}

fn passwords(text: &str) -> impl Iterator<Item = &str> {
    credentials(text).filter_map(|place| Some(text[place].split_once(':')?.1))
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
            let message = lock(&$this.secrets).clean(&$message.to_string());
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

    pub fn clean(&self, text: &str) -> String {
        lock(&self.secrets).clean(text)
    }

    /// The same, also without the values of one command's own variables.
    pub fn clean_with<N>(&self, text: &str, variables: &[(N, std::ffi::OsString)]) -> String {
        let mut secrets = lock(&self.secrets).clone();
        secrets.add(variables.iter().map(|(_, value)| value.to_string_lossy()));
        secrets.clean(text)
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
