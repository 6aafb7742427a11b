//! Tells whoever waits what a slow preparation is doing.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

const QUIET_WAIT: Duration = Duration::from_secs(10);

/// Takes one line at a time.
pub(crate) type Progress = Arc<dyn Fn(String) + Send + Sync>;

static OPERATOR: OnceLock<fn(&str)> = OnceLock::new();

/// The command line calls this. A library keeps quiet.
pub(crate) fn announce_with(print: fn(&str)) {
    let _ = OPERATOR.set(print);
}

pub(crate) fn announce(line: impl AsRef<str>) {
    OPERATOR.get().iter().for_each(|print| print(line.as_ref()));
}

/// Awaits `work`, and calls `tell` if that takes long enough for a user to wonder.
pub(crate) async fn when_slow<T>(work: impl Future<Output = T>, tell: impl FnOnce()) -> T {
    let mut work = std::pin::pin!(work);
    if let Ok(done) = tokio::time::timeout(QUIET_WAIT, &mut work).await {
        return done;
    }
    tell();
    work.await
}
