//! Carries a stream whole over connections that may break at any byte. Both ends use this.
//!
//! A connection carries records: a length, how many bytes the sender has received so far, and data.
//! Each end keeps what the other has not acknowledged. The first record on a connection is empty, and
//! so says where the other end must go on from.

use std::collections::VecDeque;

use super::{Malformed, Wire};

/// How much may be unacknowledged.
const CAPACITY: usize = 4 << 20;
const MAX_RECORD: usize = 256 << 10;
/// Acknowledgements travel with data, unless this much is waiting for one.
const BATCH: u64 = 512 << 10;
/// What the host sends first on each connection. The guest accepts only the first token that it gets.
pub const TOKEN_BYTES: usize = 32;
/// The host sends a record at least this often, and the guest answers it.
pub const HEARTBEAT_SECONDS: u64 = 10;
/// Without any for this long, the guest takes the host for gone.
pub const ABANDONED_SECONDS: u64 = 120;

#[derive(Default)]
pub struct Session {
    kept: VecDeque<u8>,
    /// The offset of `kept`'s first byte.
    acknowledged: u64,
    /// How much of `kept` this connection has had. `None` until the other end has spoken on it.
    sent: Option<usize>,
    received: u64,
    /// What the other end was last told of that. `None` if it is due a record whatever happens.
    told: Option<u64>,
    unparsed: Vec<u8>,
}

impl Session {
    pub fn new_connection(&mut self) {
        (self.sent, self.told) = (None, None);
        self.unparsed.clear();
    }

    pub fn has_room(&self) -> bool {
        self.kept.len() < CAPACITY
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.kept.extend(bytes);
    }

    pub fn beat(&mut self) {
        self.told = None;
    }

    /// What to write next, or nothing.
    pub fn next_record(&mut self) -> Vec<u8> {
        // A beat is empty, also so that the first record is.
        let from = self.sent.filter(|_| self.told.is_some());
        let range = from.map_or(0..0, |from| from..self.kept.len().min(from + MAX_RECORD));
        let mut record = Vec::new();
        if !range.is_empty() || self.told.is_none_or(|told| self.received - told >= BATCH) {
            (range.len() as u32, self.received).put(&mut record);
            (self.sent, self.told) = (self.sent.map(|sent| sent + range.len()), Some(self.received));
            record.extend(self.kept.range(range));
        }
        record
    }

    /// Appends the data of the records that are whole by now. Returns whether one of them was empty.
    pub fn receive(&mut self, bytes: &[u8], data: &mut Vec<u8>) -> Result<bool, Malformed> {
        self.unparsed.extend_from_slice(bytes);
        let (mut rest, mut had_beat) = (&self.unparsed[..], false);
        loop {
            let mut after = rest;
            let Some((length, offset)) = <(u32, u64)>::take(&mut after) else { break };
            let arrived = offset.checked_sub(self.acknowledged).and_then(|count| usize::try_from(count).ok());
            let most = self.sent.unwrap_or(self.kept.len());
            let arrived =
                arrived.filter(|count| *count <= most && length as usize <= MAX_RECORD).ok_or(Malformed)?;
            let Some(body) = after.split_off(..length as usize) else { break };
            self.kept.drain(..arrived);
            (self.acknowledged, self.sent) = (offset, Some(self.sent.map_or(0, |sent| sent - arrived)));
            self.received += u64::from(length);
            data.extend_from_slice(body);
            (rest, had_beat) = (after, had_beat || length == 0);
        }
        self.unparsed.drain(..self.unparsed.len() - rest.len());
        Ok(had_beat)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
            /// Each step: which end acts, what it writes, how much of its connection arrives, and a break.
            #[test]
            fn both_streams_arrive_whole_and_once(
                steps in prop::collection::vec((0..2usize, prop::collection::vec(any::<u8>(), 0..9), 0..40usize, 0..6u8), 0..80),
            ) {
                let mut ends = [Session::default(), Session::default()];
                let [mut wires, mut written, mut read] = <[[Vec<u8>; 2]; 3]>::default();
                let calm = (0..12).map(|turn| (turn % 2, Vec::new(), usize::MAX, 1));
                for (end, bytes, arriving, luck) in steps.into_iter().chain(calm) {
                    ends[end].push(&bytes);
                    written[end].extend(bytes);
                    wires[end].extend(ends[end].next_record());
                    let count = arriving.min(wires[end].len());
    let arrived: Vec<u8> = wires[end].drain(..count).collect();
                    ends[1 - end].receive(&arrived, &mut read[end]).unwrap();
                    if luck == 0 {
                        wires = Default::default();
                        ends.iter_mut().for_each(Session::new_connection);
                    }
                }
                prop_assert_eq!(read, written);
            }
        }

    #[test]
    fn acknowledging_what_was_never_sent_is_refused() {
        let mut record = Vec::new();
        (0u32, 1u64).put(&mut record);
        assert_eq!(Session::default().receive(&record, &mut Vec::new()), Err(Malformed));
    }
}
