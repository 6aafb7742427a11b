//! Tells whoever waits what slow work is doing.

use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::error::printable;
use crate::operator;
use crate::sync::lock;

const QUIET_WAIT: Duration = Duration::from_secs(10);
const FIRST_COUNT: Duration = Duration::from_secs(1);
const COUNT_INTERVAL: Duration = Duration::from_secs(2);

/// The latest line about one piece of work. The operator sees it until the work finishes, or the last clone is
/// dropped.
#[derive(Clone, Default)]
pub(crate) struct Progress(Arc<Shared>);

#[derive(Default)]
struct Shared {
    line: watch::Sender<Option<String>>,
    tally: Mutex<Option<Tally>>,
    is_quiet: bool,
}

struct Tally {
    doing: &'static str,
    due: Instant,
    files: u64,
    bytes: u64,
}

impl Progress {
    /// For a caller alone, and not for the operator.
    pub fn quiet() -> Self {
        Self(Arc::new(Shared { line: Default::default(), tally: Default::default(), is_quiet: true }))
    }

    pub fn report(&self, line: impl Display) {
        let line = format!("{:.300}", printable(&line.to_string()));
        if !self.0.is_quiet {
            operator::show_progress(self.0.id(), &line);
        }
        self.0.line.send_replace(Some(line));
    }

    /// Starts a new [`count`](Self::count).
    pub fn counting(&self, doing: &'static str) -> &Self {
        *lock(&self.0.tally) = Some(Tally { doing, due: Instant::now() + FIRST_COUNT, files: 0, bytes: 0 });
        self
    }

    /// Adds to the totals, and reports them now and then.
    pub fn count(&self, files: u64, bytes: u64) {
        let Some(tally) = &mut *lock(&self.0.tally) else { return };
        (tally.files, tally.bytes) = (tally.files + files, tally.bytes + bytes);
        if Instant::now() >= tally.due {
            tally.due = Instant::now() + COUNT_INTERVAL;
            self.report(format_args!("{}: {} files, {} MiB", tally.doing, tally.files, tally.bytes >> 20));
        }
    }

    /// Awaits `work`, and reports `line` if that takes long enough for a user to wonder.
    pub async fn when_slow<T>(&self, line: &str, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        if let Ok(done) = tokio::time::timeout(QUIET_WAIT, &mut work).await {
            return done;
        }
        self.report(line);
        work.await
    }

    pub fn finish(&self) {
        operator::clear_progress(Some(self.0.id()));
        self.0.line.send_replace(None);
    }

    /// Nothing, unless work is under way.
    pub fn latest(&self) -> Option<String> {
        self.0.line.borrow().clone()
    }

    pub async fn under_way(&self) {
        let _ = self.0.line.subscribe().wait_for(Option::is_some).await;
    }

    /// Yields the present line, if any, and each later one. A slow reader gets only the newest.
    pub fn follow(&self) -> Lines {
        let mut lines = self.0.line.subscribe();
        lines.mark_changed();
        Lines(lines)
    }
}

impl Shared {
    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        operator::clear_progress(Some(self.id()));
    }
}

pub(crate) struct Lines(watch::Receiver<Option<String>>);

impl Lines {
    /// Never completes once the work is gone.
    pub async fn next(&mut self) -> String {
        while self.0.changed().await.is_ok() {
            if let Some(line) = self.0.borrow_and_update().clone() {
                return line;
            }
        }
        std::future::pending().await
    }
}
