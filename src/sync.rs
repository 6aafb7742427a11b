//! Locks and threads.

use std::any::Any;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::error::{ErrorCode, Result};

/// No code that can panic runs under our locks, so the data is sound even if one is poisoned.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs work that may block, off the runtime's thread.
pub(crate) async fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    start_on_thread(work).await
}

/// The same, but the work starts before its result is awaited.
pub(crate) fn start_on_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    // With the types erased, Tokio's task is compiled once and not for each caller.
    let work: Box<dyn FnOnce() -> Outcome + Send> = Box::new(move || Outcome(Box::new(work())));
    let task = tokio::task::spawn_blocking(work);
    async move {
        let Outcome(outcome) = task.await.map_err(|error| ErrorCode::Internal.because(error))?;
        match outcome.downcast::<Result<T>>() {
            Ok(outcome) => *outcome,
            Err(_) => Err(ErrorCode::Internal.because("a thread has returned another type")),
        }
    }
}

struct Outcome(Box<dyn Any + Send>);
