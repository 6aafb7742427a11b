//! Ctrl-Z and `fg`: `run` stops when its command does, and the command goes on when `run` does.

use std::time::Duration;

use super::super::say;
use super::terminal::RawMode;
use crate::sandbox::{Frozen, Sandbox};

/// A shell stops at once, while the full-screen program that it has started is still restoring the screen.
const SETTLE: Duration = Duration::from_millis(30);

/// Returns once we are continued, or at once where no shell could do that. With `whole_job`, a script around us
/// stops too, as it would have if our terminal had seen the key.
///
/// Nothing watches a `sandbox` of our own meanwhile, so all of it is stopped, and what it has planted is undone first.
pub(super) async fn suspend(sandbox: Option<&Sandbox>, raw_mode: &RawMode, whole_job: bool) {
    tokio::time::sleep(SETTLE).await;
    let Some(sandbox) = sandbox else {
        raw_mode.leave();
        crate::backend::stop_as_job(whole_job);
        return raw_mode.enter();
    };
    let frozen = match Frozen::freeze(sandbox).await {
        Ok(frozen) => frozen,
        Err(error) => return say(error.advise("the command goes on")),
    };
    let warnings = sandbox.take_warning_texts().await;
    raw_mode.leave();
    warnings.iter().for_each(crate::operator::warn);
    crate::backend::stop_as_job(whole_job);
    raw_mode.enter();
    frozen.thaw().await.unwrap_or_else(say);
}
