//! Locking, as the whole crate does it.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No code that can panic runs under our locks, so the data is sound even if one is poisoned.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
