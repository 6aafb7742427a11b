//! The values of one sandbox's secrets: the current ones, and the earlier ones that a server might still echo.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use super::scrub::Needles;
use super::source;
use crate::policy::network::{Destination, Secret, Value};
use crate::policy::paths::Untrusted;

const REMEMBERED_VALUES: usize = 8;
/// A sandbox can provoke failures and 401s, and must not have a command run as often as it likes.
const RETRY_AFTER: Duration = Duration::from_secs(2);

pub(super) struct Vault {
    entries: Vec<Entry>,
    untrusted: Untrusted,
}

pub(super) struct Entry {
    pub secret: Secret,
    /// Held while the source is read, so that requests share one reading.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// With the time at which it expires.
    current: Option<(Result<Value, String>, Instant)>,
    last_rejected: Option<Instant>,
    /// The newest first.
    seen: VecDeque<String>,
    /// Those in every form.
    needles: Needles,
}

impl Vault {
    pub fn new(secrets: &[Secret], untrusted: Untrusted) -> Self {
        let entries = secrets.iter().map(|it| Entry { secret: it.clone(), state: Mutex::default() });
        Self { entries: entries.collect(), untrusted }
    }

    pub fn entries_for(&self, Destination { host, port }: &Destination) -> Vec<&Entry> {
        self.entries.iter().filter(|entry| entry.secret.is_for(host, Some(*port))).collect()
    }

    /// Adds it to `needles`, with the earlier ones.
    pub async fn value(&self, entry: &Entry, needles: &mut Needles) -> Result<Value, String> {
        let (Secret { name, source, placeholder, .. }, mut state) = (&entry.secret, entry.state.lock().await);
        let value = match state.current.as_ref().filter(|(_, expiry)| Instant::now() < *expiry) {
            Some((value, _)) => value.clone(),
            None => {
                let (value, lifetime) =
                    (source::read(source, &self.untrusted).await, source::lifetime(source));
                let lifetime = if value.is_ok() { lifetime } else { lifetime.min(RETRY_AFTER) };
                state.current = Some((value.clone(), Instant::now() + lifetime));
                value
            }
        };
        if let Ok(Value { text, .. }) = &value
            && !state.seen.contains(text)
        {
            state.seen.push_front(text.clone());
            state.seen.truncate(REMEMBERED_VALUES);
            let mut all = Needles::default();
            state.seen.iter().for_each(|text| all.add_in_every_form(text, placeholder));
            state.needles = all;
        }
        needles.add_all(&state.needles);
        value.map_err(|cause| format!("{source} gives no value for {name}: {cause}; try it on the host"))
    }
}

impl Entry {
    /// A server has answered 401, so the value may have expired.
    pub async fn reject(&self) {
        let mut state = self.state.lock().await;
        if state.last_rejected.is_none_or(|time| time.elapsed() > RETRY_AFTER) {
            (state.current, state.last_rejected) = (None, Some(Instant::now()));
        }
    }
}
