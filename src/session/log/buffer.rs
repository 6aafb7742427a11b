//! The bytes that one log still has: its newest, and a copy of its first.

use std::collections::VecDeque;

/// Blocks of one size can be freed without moving the rest, and reused by any other log.
const BLOCK_BYTES: usize = 4096;

#[derive(Default)]
pub(super) struct Buffer {
    /// All but the last are full.
    blocks: VecDeque<Vec<u8>>,
    /// The offset of the first byte in `blocks`.
    start: u64,
    /// The very first bytes, saved when they are dropped from `blocks`.
    head: Vec<u8>,
}

impl Buffer {
    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn end(&self) -> u64 {
        self.start + self.length() as u64
    }

    fn length(&self) -> usize {
        self.blocks.back().map_or(0, |last| (self.blocks.len() - 1) * BLOCK_BYTES + last.len())
    }

    /// The bytes that it holds.
    pub fn size(&self) -> usize {
        self.length() + self.head.len()
    }

    pub fn append(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let block = match self.blocks.back_mut() {
                Some(last) if last.len() < BLOCK_BYTES => last,
                _ => self.blocks.push_back_mut(Vec::new()),
            };
            let taken;
            (taken, bytes) = bytes.split_at(bytes.len().min(BLOCK_BYTES - block.len()));
            block.reserve_exact((block.len() + taken.len()).next_power_of_two() - block.len());
            block.extend_from_slice(taken);
        }
    }

    /// Keeps no more than this many of the first bytes, and this many of the newest.
    pub fn trim(&mut self, head: usize, newest: usize) {
        let excess = self.length().saturating_sub(newest).div_ceil(BLOCK_BYTES);
        if excess > 0 && self.start == 0 {
            self.head = self.bytes(0, head);
        }
        self.head.truncate(head);
        self.head.shrink_to_fit();
        self.start += self.blocks.drain(..excess).map(|block| block.len() as u64).sum::<u64>();
        self.blocks.shrink_to(2 * self.blocks.len());
    }

    /// Up to `limit` bytes from an offset, or from the oldest that is kept if that is later.
    pub fn bytes(&self, from: u64, limit: usize) -> Vec<u8> {
        let skip = from.saturating_sub(self.start).min(self.length() as u64) as usize;
        let wanted = limit.min(self.length() - skip);
        let (mut bytes, mut offset) = (Vec::with_capacity(wanted), skip % BLOCK_BYTES);
        for block in self.blocks.range(skip / BLOCK_BYTES..) {
            let rest = &block[std::mem::take(&mut offset)..];
            bytes.extend_from_slice(&rest[..rest.len().min(wanted - bytes.len())]);
            if bytes.len() == wanted {
                break;
            }
        }
        bytes
    }

    /// Up to `limit` of the very first bytes.
    pub fn head(&self, limit: usize) -> Vec<u8> {
        if self.start == 0 { self.bytes(0, limit) } else { self.head[..limit.min(self.head.len())].to_vec() }
    }
}
