//! One budget for the output that is kept, whichever process and sandbox it came from.
//!
//! A log's bytes fall into tiers: its first few kilobytes, then as much as a reply can show, then the rest.
//! Each tier has a share of the budget, and may use what the others leave. Over budget, a tier that is over
//! its share takes from the log that was written longest ago. So a flood drops old floods, and not the few
//! lines of a quiet server, and many small logs never crowd out the newest large one.

use std::collections::BTreeMap;

use super::CAPACITY;
use super::buffer::Buffer;

struct Tier {
    /// A log's bytes past this many belong to this tier or a later one.
    from: usize,
    to: usize,
    share: usize,
}

const FEW_LINES: usize = 16 << 10;
/// Half of it holds the head of the longest reply, and half its tail.
const ONE_REPLY: usize = 256 << 10;
const TIERS: [Tier; 3] = [
    Tier { from: 0, to: FEW_LINES, share: 8 << 20 },
    Tier { from: FEW_LINES, to: ONE_REPLY, share: 14 << 20 },
    Tier { from: ONE_REPLY, to: usize::MAX, share: 18 << 20 },
];
pub(super) const TOTAL: usize = TIERS[0].share + TIERS[1].share + TIERS[2].share;

pub(super) type Key = u64;

pub(super) struct Budget {
    entries: BTreeMap<Key, Entry>,
    usage: [Usage; TIERS.len()],
    /// Counts the writes.
    clock: u64,
}

#[derive(Default)]
struct Entry {
    buffer: Buffer,
    written: u64,
}

struct Usage {
    bytes: usize,
    /// The logs that have bytes in the tier, by when they were last written.
    logs: BTreeMap<u64, Key>,
}

impl Tier {
    fn part_of(&self, buffer: &Buffer) -> usize {
        buffer.size().min(self.to).saturating_sub(self.from)
    }
}

impl Budget {
    pub const fn new() -> Self {
        let usage = [const { Usage { bytes: 0, logs: BTreeMap::new() } }; TIERS.len()];
        Self { entries: BTreeMap::new(), usage, clock: 0 }
    }

    pub fn get(&self, key: Key) -> Option<&Buffer> {
        self.entries.get(&key).map(|entry| &entry.buffer)
    }

    pub fn used(&self) -> usize {
        self.usage.iter().map(|usage| usage.bytes).sum()
    }

    /// Appends to a log, or to a new one, and returns its key.
    pub fn append(&mut self, key: Option<Key>, bytes: &[u8]) -> Key {
        self.clock += 1;
        let key = key.unwrap_or(self.clock);
        let mut entry = self.take(key);
        entry.written = self.clock;
        entry.buffer.append(bytes);
        // Whole blocks are dropped, and a log keeps no less than its capacity.
        entry.buffer.trim(ONE_REPLY / 2, CAPACITY + FEW_LINES);
        self.put(key, entry);
        while let Some((key, kept)) = self.next_to_trim() {
            self.trim(key, kept);
        }
        key
    }

    /// Cuts a log down to its head and its tail.
    fn trim(&mut self, key: Key, size: usize) {
        let mut entry = self.take(key);
        entry.buffer.trim(size / 2, size / 2);
        self.put(key, entry);
    }

    pub fn remove(&mut self, key: Key) {
        self.take(key);
    }

    /// While the budget is exceeded: a log, and the size to cut it down to.
    fn next_to_trim(&self) -> Option<(Key, usize)> {
        let mut tiers = TIERS.iter().zip(&self.usage).filter(|_| self.used() > TOTAL);
        let (tier, usage) = tiers.rfind(|(tier, usage)| usage.bytes > tier.share)?;
        Some((*usage.logs.first_key_value()?.1, tier.from))
    }

    fn take(&mut self, key: Key) -> Entry {
        let entry = self.entries.remove(&key).unwrap_or_default();
        for (tier, usage) in TIERS.iter().zip(&mut self.usage) {
            usage.bytes -= tier.part_of(&entry.buffer);
            usage.logs.remove(&entry.written);
        }
        entry
    }

    fn put(&mut self, key: Key, entry: Entry) {
        for (tier, usage) in TIERS.iter().zip(&mut self.usage) {
            if let part @ 1.. = tier.part_of(&entry.buffer) {
                usage.bytes += part;
                usage.logs.insert(entry.written, key);
            }
        }
        self.entries.insert(key, entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_whole(budget: &Budget, key: Key) -> bool {
        budget.get(key).unwrap().start() == 0
    }

    #[test]
    fn floods_drop_older_floods_and_spare_a_quiet_log() {
        let (mut budget, flood) = (Budget::new(), vec![b'x'; CAPACITY]);
        let quiet = budget.append(None, b"listening");
        let floods: Vec<_> = (0..8).map(|_| budget.append(None, &flood)).collect();
        assert!(budget.used() <= TOTAL && is_whole(&budget, quiet) && is_whole(&budget, floods[7]));
        let oldest = budget.get(floods[0]).unwrap();
        assert_eq!((oldest.size(), oldest.end()), (ONE_REPLY, CAPACITY as u64));
    }

    #[test]
    fn small_logs_are_bounded_too_and_leave_room_for_a_large_one() {
        let mut budget = Budget::new();
        let mut keys: Vec<_> = (0..3000).map(|_| budget.append(None, &[b'x'; FEW_LINES])).collect();
        let large = budget.append(None, &vec![b'x'; CAPACITY]);
        assert!(budget.used() <= TOTAL && is_whole(&budget, large) && is_whole(&budget, keys[2999]));
        assert_eq!(budget.get(keys[0]).map(|it| (it.size(), it.start())), Some((0, FEW_LINES as u64)));

        keys.push(large);
        keys.into_iter().for_each(|key| budget.remove(key));
        assert!(budget.used() == 0 && budget.usage.iter().all(|usage| usage.logs.is_empty()));
    }
}
