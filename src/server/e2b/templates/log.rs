//! What a build tells its caller as it goes.

use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::sync::lock;

/// Of the steps' own output. The server's lines are always kept.
const MAX_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    #[default]
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    timestamp: Timestamp,
    pub level: Level,
    message: String,
    pub step: String,
}

#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Inner>>);

#[derive(Default)]
struct Inner {
    entries: Vec<Entry>,
    step: String,
    output_bytes: usize,
}

impl Log {
    /// Later lines belong to this step.
    pub fn begin(&self, step: impl ToString) {
        lock(&self.0).step = step.to_string();
    }

    pub fn step(&self) -> String {
        lock(&self.0).step.clone()
    }

    pub fn add(&self, level: Level, message: impl ToString) {
        let mut inner = lock(&self.0);
        let entry = Entry {
            timestamp: Timestamp::now(),
            level,
            message: message.to_string(),
            step: inner.step.clone(),
        };
        inner.entries.push(entry);
    }

    /// A line that a command has printed.
    pub fn output(&self, line: &str) {
        let (before, after) = {
            let mut inner = lock(&self.0);
            let before = inner.output_bytes;
            inner.output_bytes = before.saturating_add(line.len() + size_of::<Entry>());
            (before, inner.output_bytes)
        };
        if after <= MAX_BYTES {
            self.add(Level::Info, line);
        } else if before <= MAX_BYTES {
            self.add(Level::Warn, "the log has 16 MiB of output, so the rest is left out");
        }
    }

    pub fn read<T>(&self, read: impl FnOnce(&[Entry]) -> T) -> T {
        read(&lock(&self.0).entries)
    }
}
