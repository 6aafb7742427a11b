//! Works out how much each command has added to each file system. The kernel keeps no such count.
//!
//! The growth of the files that a command has open is certain, and is charged at once. What that leaves
//! unexplained, and a scan finds in the sandbox's own directories, goes to the command that has worked most.

use std::collections::BTreeMap;
use std::time::{Instant, SystemTime};

use super::pool::{INODE_BYTES, Record, Resource, Volume};
use super::scan::{Tally, changed_since, file_clock, made_since};
use super::usage::{Usage, Work, allocated};

/// What a command has added to one volume.
#[derive(Clone, Copy, Default)]
pub struct Charge {
    bytes: u64,
    inodes: u64,
    /// The part of `bytes` that its open files have shown since the last [`attribute`], and its work by then.
    explained: u64,
    work: Work,
    /// Of the new files that no write accounts for.
    largest_made: u64,
    /// The volume has had room since the last look, so what the command did until now is no evidence.
    pub is_behind: bool,
}

pub struct Account {
    pub started: Instant,
    pub started_by_file_clock: SystemTime,
    pub usage: Usage,
    inspected_at: SystemTime,
    /// By the index of the volume.
    pub charges: Vec<Charge>,
    /// By the index of the pool.
    pub records: Vec<Record>,
    /// Memory that it has left in System V segments.
    pub segments: u64,
    /// When its own process ended, until that has been judged.
    pub ended: Option<Instant>,
    pub is_killed: bool,
}

impl Account {
    pub fn new(volumes: usize, records: Vec<Record>) -> Self {
        Self {
            started: Instant::now(),
            started_by_file_clock: file_clock(),
            usage: Usage::default(),
            inspected_at: file_clock(),
            charges: vec![Charge::default(); volumes],
            records,
            segments: 0,
            ended: None,
            is_killed: false,
        }
    }

    /// For volumes that were found after its start.
    pub fn extend(&mut self, volumes: usize, pools: usize) {
        self.charges.resize_with(volumes, Charge::default);
        self.records.resize_with(pools, Record::default);
    }

    /// Takes a new look at the command, and charges the growth of its open files.
    pub fn update(&mut self, usage: Usage, volumes: &[Volume]) {
        let work = usage.work.since(self.usage.work);
        for (id, file) in &usage.files {
            let Some(index) = volumes.iter().position(|volume| volume.device == id.0) else { continue };
            let growth = match self.usage.files.get(id) {
                Some(before) => allocated(file).saturating_sub(allocated(before)),
                None if made_since(file, self.inspected_at) => allocated(file),
                None if changed_since(file, self.inspected_at) => {
                    allocated(file).min(work.written_to(&volumes[index]))
                }
                None => 0,
            };
            self.charges[index].bytes += growth;
            self.charges[index].explained += growth;
        }
        for charge in self.charges.iter_mut().filter(|charge| charge.is_behind) {
            (charge.explained, charge.work, charge.is_behind) = (0, usage.work, false);
        }
        (self.usage, self.inspected_at) = (usage, file_clock());
    }

    pub fn holds(&self, resource: Resource, volumes: &[Volume]) -> u64 {
        match resource {
            Resource::Space(index) => self.charges[index].bytes,
            Resource::Inodes(index) => self.charges[index].inodes * INODE_BYTES,
            Resource::Memory | Resource::CgroupMemory => {
                let in_memory = self.charges.iter().zip(volumes).filter(|(_, volume)| volume.is_in_memory);
                // An inode takes about a kilobyte of the kernel's memory.
                let files = in_memory.map(|(charge, _)| charge.bytes + (charge.inodes << 10));
                self.usage.memory + self.segments + files.sum::<u64>()
            }
        }
    }

    /// How likely it is to have written to a volume since the last [`attribute`]. `None` if it has not run.
    pub fn suspicion(&self, volume: usize) -> Option<(u64, u64, u64)> {
        let charge = &self.charges[volume];
        let Work { written, activity, .. } = self.usage.work.since(charge.work);
        (activity > 0 || written > 0 || self.ended.is_some()).then_some((charge.explained, written, activity))
    }
}

/// Charges what a volume has lost since the last call, as far as `found` bears it out.
/// Only the sandbox writes to a private volume, so there is no scan of that.
pub fn attribute(accounts: &mut BTreeMap<u32, Account>, volume: usize, kind: &Volume, found: Option<Tally>) {
    let lost = kind.loss();
    let explained: u64 = accounts.values().map(|account| account.charges[volume].explained).sum();
    let suspects = accounts.values_mut().filter(|account| account.suspicion(volume).is_some());
    if let Some(suspect) = suspects.max_by_key(|account| account.suspicion(volume)) {
        let (unexplained, charge) = (lost.0.saturating_sub(explained), &mut suspect.charges[volume]);
        let (bytes, inodes) = found.map_or((unexplained, lost.1), |found| {
            let written = match suspect.usage.is_opaque {
                true => u64::MAX,
                false => suspect.usage.work.since(charge.work).written_to(kind),
            };
            // Directories, empty files and `fallocate` take no write. Nor do tiny files show in a count of bytes.
            let unproved = if kind.is_in_memory { found.made } else { found.made_unwritten };
            // Many such files are taken to be the command's. A single large one may be the user's.
            let spared = found.largest_made.saturating_sub(charge.largest_made);
            charge.largest_made += spared;
            let bytes = found.changed.min(written.saturating_sub(charge.explained));
            let inodes = found.made.entries.min(unproved.entries.saturating_add(written / INODE_BYTES));
            (unexplained.min(bytes.max(unproved.bytes.saturating_sub(spared))), lost.1.min(inodes))
        });
        charge.bytes += bytes;
        charge.inodes += inodes;
    }
    for account in accounts.values_mut() {
        let charge = &mut account.charges[volume];
        (charge.explained, charge.work) = (0, account.usage.work);
    }
}
