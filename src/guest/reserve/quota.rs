//! `--disk`: how much the writable directories have grown since before the first command.
//!
//! Only a scan can tell. Between scans, what the file systems have lost is an upper bound that costs nothing.

use std::time::Duration;

use super::super::wire::FILL_RATE;

/// Of the limit, what may still be added after a kill, as by `git status` for its lock, while the user looks for what
/// to delete.
const SLACK_PARTS: u64 = 16;

pub struct Quota {
    limit: u64,
    /// The limit, or while that is passed, a little more than there is.
    tolerated: u64,
    baseline: Option<u64>,
    /// As the last scan found it.
    added: u64,
    /// What the file systems have lost, to anybody, before the running scan began and since.
    scanning: u64,
    unscanned: u64,
    /// Their levels have moved since the last scan began. Freed space may hide growth, or have made room.
    has_changed: bool,
    /// The last scan had a command killed. What that wrote meanwhile must not be put down to another.
    is_settling: bool,
    /// A command has gone, or an upload has begun, since the last scan began.
    has_had_work: bool,
}

impl Quota {
    pub fn new(limit: u64) -> Self {
        Self {
            limit,
            tolerated: limit,
            baseline: None,
            added: 0,
            scanning: 0,
            unscanned: 0,
            has_changed: false,
            is_settling: false,
            has_had_work: false,
        }
    }

    pub fn has_baseline(&self) -> bool {
        self.baseline.is_some()
    }

    pub fn is_settling(&self) -> bool {
        self.is_settling
    }

    /// Takes note of a file system's free bytes at two samples.
    pub fn note(&mut self, before: u64, now: u64) {
        self.unscanned = self.unscanned.saturating_add(before.saturating_sub(now));
        self.has_changed |= before != now;
    }

    /// The least that may still be added.
    pub fn room(&self) -> u64 {
        self.limit.saturating_sub(self.added).saturating_sub(self.scanning.saturating_add(self.unscanned))
    }

    pub fn may_be_exceeded(&self) -> bool {
        self.is_settling || (self.room() == 0 && (self.scanning > 0 || self.unscanned > 0))
    }

    pub fn is_stale(&self) -> bool {
        self.has_changed || self.scanning > 0
    }

    /// Whether a scan might find much more [`Self::room`].
    pub fn is_vague(&self) -> bool {
        self.is_stale() && self.room() <= self.limit / 2
    }

    /// Until the fastest program could be past the limit.
    pub fn pause(&self) -> Duration {
        Duration::from_millis((self.room().max(self.limit / 16) / FILL_RATE).max(1))
    }

    pub fn expect_writes(&mut self) {
        self.has_had_work = true;
    }

    /// No command that is still here has run since the last scan. Returns false if one is needed all the same.
    pub fn dismiss_loss(&mut self) -> bool {
        let is_others = !self.has_had_work && !self.is_settling;
        if is_others {
            (self.unscanned, self.has_changed) = (0, false);
        }
        is_others
    }

    pub fn begin_scan(&mut self) {
        self.has_had_work = false;
        (self.scanning, self.has_changed) = (std::mem::take(&mut self.unscanned), false);
    }

    /// Returns whether the directories are over the limit and have grown, so that deleting stays possible.
    pub fn end_scan(&mut self, total: u64) -> bool {
        let added = total.saturating_sub(*self.baseline.get_or_insert(total));
        self.scanning = 0;
        let (was_settling, slack) = (self.is_settling, added.saturating_add(self.limit / SLACK_PARTS));
        self.is_settling = added > self.tolerated && !was_settling;
        self.tolerated = match added > self.limit {
            true if self.is_settling || was_settling => slack,
            true => self.tolerated.min(slack),
            false => self.limit,
        };
        self.added = added;
        self.is_settling
    }
}
