//! Tells whoever waits what a slow preparation is doing.

use std::sync::{Arc, OnceLock};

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
