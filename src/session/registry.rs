//! Every session of this process, whichever server or command has made it. It keeps none alive.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::{Inner, Session};
use crate::sync::lock;

type Observer = Box<dyn Fn(&Session) + Send + Sync>;

static SESSIONS: Mutex<BTreeMap<String, Weak<Inner>>> = Mutex::new(BTreeMap::new());
static STARTED: AtomicU64 = AtomicU64::new(0);
static OBSERVER: OnceLock<Observer> = OnceLock::new();

/// `observer` sees each later session before anything runs in it. A process has one.
pub(crate) fn observe(observer: impl Fn(&Session) + Send + Sync + 'static) {
    let _ = OBSERVER.set(Box::new(observer));
}

pub(super) fn add(session: &Session) {
    lock(&SESSIONS).insert(session.id().into(), Arc::downgrade(&session.0));
    STARTED.fetch_add(1, Ordering::Relaxed);
    OBSERVER.get().into_iter().for_each(|observer| observer(session));
}

impl Drop for Inner {
    fn drop(&mut self) {
        let (mut sessions, id) = (lock(&SESSIONS), self.sandbox.id());
        // A sandbox that was resumed has a later session under the same id.
        if sessions.get(id).is_some_and(|it| it.strong_count() == 0) {
            sessions.remove(id);
        }
    }
}

/// It may have stopped running.
pub(crate) fn find(id: &str) -> Option<Session> {
    lock(&SESSIONS).get(id)?.upgrade().map(Session)
}

pub(crate) fn running() -> Vec<Session> {
    // Dropping the last clone takes the lock, so none is dropped under it.
    let mut all: Vec<_> = lock(&SESSIONS).values().filter_map(Weak::upgrade).map(Session).collect();
    all.retain(Session::is_running);
    all
}

/// How many there have been.
pub(crate) fn started() -> u64 {
    STARTED.load(Ordering::Relaxed)
}
