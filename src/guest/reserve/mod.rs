//! Keeps commands out of the host's reserve of memory and disk, and within `--disk`.
//!
//! While commands run, the guest samples what is left, which takes a few system calls. Only near a reserve
//! does it inspect processes, and only where that leaves a loss unexplained does it scan directories.
//! [`Record`] has the rule for a kill, and [`account`] decides whose a loss is.
//!
//! Some memory is traced to no command, and is left to the OOM killer: what only the kernel holds, such as sockets'
//! buffers, and what forks take by writing to pages that they share. So is the limit of Tideyard's own cgroup while
//! Tideyard is suspended, since the host samples that.

mod account;
mod pool;
mod quota;
mod scan;
mod upload;
mod usage;

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use super::limits::parked;
use super::oom::KernelKills;
use super::sys;
use super::tree::{Process, Tree};
use super::wire::{FileOperation, LONGEST_PAUSE, Level, Outcome, Resources, Shortage, ToHost, sample_time};
use account::{Account, attribute};
use pool::{INODE_BYTES, Pool, Record, Resource, Volume, memory_level};
use quota::Quota;
use scan::{Scan, Tally, file_clock};
pub use upload::Allowance;
use usage::Usage;

/// A command's first sample comes this soon, and no sooner does it cost a look at the kernel's kills.
const YOUTH: Duration = Duration::from_millis(10);

/// A command to kill, by its channel.
pub struct Verdict {
    pub channel: u32,
    pub shortage: Shortage,
    pub processes: Vec<Process>,
}

struct LastScan {
    started: Instant,
    /// From when the next scan counts files as changed.
    since: SystemTime,
    took: Duration,
}

impl LastScan {
    fn ended_ago(&self) -> Duration {
        self.started.elapsed().saturating_sub(self.took)
    }
}

pub struct Watch {
    resources: Resources,
    /// The private ones come first.
    volumes: Vec<Volume>,
    knows_inner_mounts: bool,
    pools: Vec<Pool>,
    cgroup: Level,
    segments: u64,
    quota: Option<Quota>,
    /// By the command's channel.
    accounts: BTreeMap<u32, Account>,
    scan: Option<Scan>,
    last_scan: LastScan,
    kernel_kills: KernelKills,
    woken_at: Instant,
    next_check: Instant,
}

impl Watch {
    pub fn new(resources: Resources) -> Self {
        let memory =
            [Resource::Memory, Resource::CgroupMemory].into_iter().filter(|_| resources.keeps_reserve);
        let now = Instant::now();
        let mut watch = Self {
            pools: memory.map(Pool::new).collect(),
            quota: resources.disk_limit.map(Quota::new),
            resources: resources.clone(),
            volumes: Vec::new(),
            knows_inner_mounts: false,
            cgroup: Level::default(),
            segments: 0,
            accounts: BTreeMap::new(),
            scan: None,
            last_scan: LastScan { started: now, since: file_clock(), took: Duration::ZERO },
            kernel_kills: KernelKills::default(),
            woken_at: now,
            next_check: now,
        };
        resources.temporary.iter().for_each(|path| watch.add_volume(path, true));
        resources.writable.iter().for_each(|path| watch.add_volume(path, false));
        watch
    }

    fn add_volume(&mut self, path: &Path, is_private: bool) {
        let is_new = |volume: &Volume| self.volumes.iter().all(|known| known.device != volume.device);
        let Some(volume) = Volume::open(path, is_private).filter(is_new) else { return };
        let has_reserve = self.resources.keeps_reserve && !(is_private && self.resources.temporary_may_fill);
        let resources = [Resource::Space, Resource::Inodes].map(|of| of(self.volumes.len()));
        self.pools.extend(resources.into_iter().filter(|_| has_reserve).map(Pool::new));
        self.volumes.push(volume);
        self.accounts.values_mut().for_each(|account| account.extend(self.volumes.len(), self.pools.len()));
    }

    /// Other file systems may be mounted in a writable directory. A short command does not wait for this.
    fn find_inner_mounts(&mut self) {
        if !std::mem::replace(&mut self.knows_inner_mounts, true) {
            let mut mounts = pool::writable_mounts_in(&self.resources.writable);
            mounts.retain(|path| !self.resources.read_only.contains(path));
            for path in mounts {
                self.add_volume(&path, false);
                self.resources.writable.push(path);
            }
        }
    }

    /// When [`Self::check`] is due. With no command, it never is.
    pub fn deadline(&self) -> Option<Instant> {
        let is_on = !self.accounts.is_empty() && (self.resources.keeps_reserve || self.quota.is_some());
        self.scan.as_ref().map(|scan| scan.started).or(is_on.then_some(self.next_check))
    }

    /// Input has come for a command, which may have slept until now.
    pub fn wake(&mut self) {
        self.woken_at = Instant::now();
        self.next_check = self.next_check.min(self.woken_at + YOUTH);
    }

    pub fn set_cgroup_level(&mut self, level: Level) {
        (self.cgroup, self.next_check) = (level, Instant::now());
    }

    /// Whether an operation is an upload, which gets an [`Allowance`].
    pub fn governs(&self, operation: &FileOperation) -> bool {
        match operation {
            FileOperation::Write { .. } | FileOperation::Save { .. } => true,
            // Where the workspace is a copy, it arrives this way, and no command could run without it.
            FileOperation::Unpack { .. } => self.resources.keeps_reserve,
            _ => false,
        }
    }

    /// Whether a command or, with `is_upload`, a write can begin. If not, a scan is under way.
    pub fn is_ready(&mut self, is_upload: bool) -> bool {
        if is_upload && self.quota.is_some() {
            self.sample();
        }
        // The scan that was waited for will do, however busy the disk is.
        let is_fresh = self.scan.is_none() && self.last_scan.ended_ago() < YOUTH;
        let must_wait = (self.quota.as_ref()).is_some_and(|it| {
            !it.has_baseline() || it.is_settling() || (is_upload && it.is_vague() && !is_fresh)
        });
        if must_wait && self.scan.is_none() {
            self.sample();
            self.begin_scan();
        }
        !must_wait
    }

    /// Call it before the command starts.
    pub fn begin(&mut self, channel: u32) {
        self.woken_at = Instant::now();
        self.next_check = self.woken_at + self.sample().min(YOUTH);
        if self.accounts.is_empty() {
            // What was lost while nothing ran is nobody's here.
            self.volumes.iter_mut().for_each(Volume::clear_loss);
        }
        let records = self.pools.iter().map(|pool| Record::begin(pool.level)).collect();
        self.accounts.insert(channel, Account::new(self.volumes.len(), records));
    }

    pub fn forget(&mut self, channel: u32) {
        if self.accounts.remove(&channel).is_some() {
            self.quota.iter_mut().for_each(Quota::expect_writes);
        }
        if self.accounts.is_empty() {
            self.kernel_kills = KernelKills::default();
        }
    }

    /// What a file operation may write: all but the reserve, or half of what is left if that is more.
    pub fn allowance(&mut self) -> Allowance {
        self.sample();
        self.quota.iter_mut().for_each(Quota::expect_writes);
        let mut limits = Vec::new();
        for (index, Volume { device, space, is_private, .. }) in self.volumes.iter().enumerate() {
            let has_reserve = space.size > 0 && self.pools.iter().any(|pool| pool.volume() == Some(index));
            let room = space.left.saturating_sub(space.reserve()).max(space.left / 2);
            limits.extend(has_reserve.then_some((*device, room, sys::ENOSPC)));
            let quota = self.quota.as_ref().filter(|it| it.has_baseline() && !is_private);
            limits.extend(quota.map(|it| (*device, it.room(), sys::EDQUOT)));
        }
        Allowance(limits)
    }

    /// `reapers` has the reaper of each command that still has processes, by its channel.
    pub fn check(&mut self, reapers: &BTreeMap<u32, i32>) -> Vec<Verdict> {
        let finished = self.scan.take_if(|scan| scan.advance());
        let started = Instant::now();
        if finished.is_none() && started < self.next_check {
            return Vec::new();
        }
        if self.resources.keeps_reserve && self.accounts.values().any(|it| it.started.elapsed() >= YOUTH) {
            self.find_inner_mounts();
            self.kernel_kills.look();
        }
        let (pause, scan_time) = (self.sample(), self.last_scan.took);
        let rests_for = |time: Duration| self.scan.is_none() && self.last_scan.ended_ago() >= time;
        // Scans may take a quarter of a core near a limit, and a twentieth otherwise.
        let may_scan = finished.is_none() && rests_for(3 * scan_time);
        let is_routine = rests_for((19 * scan_time).max(Duration::from_secs(1)));
        let quota_is_due = may_scan
            && self.quota.as_ref().is_some_and(|it| it.may_be_exceeded() || (is_routine && it.is_stale()));
        let scan_is_due = self.scan.is_none()
            && self.shared_volumes().any(|index| self.has_unattributed_loss(index, may_scan));

        let mut verdicts = Vec::new();
        if finished.is_some() || quota_is_due || scan_is_due || self.pools.iter().any(Pool::needs_inspection)
        {
            let mut trees = self.inspect(reapers);
            let over_quota = finished.and_then(|scan| self.end_scan(&scan));
            let all = Vec::from_iter(trees.values().flatten().copied());
            let gives_way = |command: &Vec<_>| parked::copies().give_way_to(command, &all);
            // A write to a page that a parked copy shares takes memory, though no process grows by it.
            for (_, command) in trees.iter().filter(|(channel, _)| self.saw_memory_drained(**channel)) {
                gives_way(command);
            }
            for (channel, shortage) in over_quota.into_iter().chain(self.judge()) {
                if shortage == Shortage::Memory && trees.get(&channel).is_some_and(gives_way) {
                    continue;
                }
                if let Some(account) = self.accounts.get_mut(&channel).filter(|it| !it.is_killed) {
                    account.is_killed = true;
                    verdicts.push(Verdict {
                        channel,
                        shortage,
                        processes: trees.remove(&channel).unwrap_or_default(),
                    });
                }
            }
            if quota_is_due || scan_is_due {
                self.scan_unless_idle();
            }
        }
        // Inspections may take a third of a core.
        self.next_check = sample_time(pause.max(2 * started.elapsed()));
        verdicts
    }

    /// Judges a command whose own process has ended. Returns what to tell the host before that, or `None`
    /// while a scan must first show whether it has passed `--disk`.
    pub fn conclude(&mut self, channel: u32, outcome: &Outcome) -> Option<Option<ToHost>> {
        let Some(account) = self.accounts.get_mut(&channel).filter(|it| !it.is_killed) else {
            return Some(None);
        };
        let ended = *account.ended.get_or_insert_with(Instant::now);
        self.sample();
        // Another program's deletions can hide growth, so where a scan is quick, any change is worth one.
        let needs_scan =
            |quota: &Quota| quota.may_be_exceeded() || (quota.is_stale() && self.last_scan.took < YOUTH);
        if self.quota.as_ref().is_some_and(needs_scan) && self.last_scan.started < ended {
            if self.scan.is_none() {
                self.begin_scan();
            }
            return None;
        }
        let has_failed = *outcome != Outcome::Exited { code: 0 };
        let is_sigkill = matches!(outcome, Outcome::Signaled { signal: 9 } | Outcome::Exited { code: 137 });
        if is_sigkill && self.kernel_kills.has_risen() {
            return Some(Some(ToHost::KernelKilled));
        }
        let account = self.accounts.get_mut(&channel)?;
        account.ended = None;
        let mut pools = self.pools.iter().zip(&account.records);
        let drained =
            pools.find(|(pool, record)| pool.volume().is_some() && record.saw_it_drained(pool.level));
        Some(drained.map(|(pool, _)| {
            let shortage = pool.shortage(&self.volumes);
            // It has outrun the samples, and a write that failed has ended it.
            account.is_killed =
                has_failed && pool.level.left < pool.level.step() && pool.pace.has_just_fallen();
            if account.is_killed { ToHost::Exhausted { shortage } } else { ToHost::RunningLow { shortage } }
        }))
    }

    /// Reads every level. Returns how long the next sample can wait.
    fn sample(&mut self) -> Duration {
        for volume in &mut self.volumes {
            let before = volume.room();
            volume.sample();
            if let Some(quota) = self.quota.as_mut().filter(|_| !volume.is_private) {
                quota.note(before, volume.room());
            }
        }
        let backoff = self.woken_at.elapsed() / 100;
        let mut pause = self.quota.as_ref().map_or(LONGEST_PAUSE, |quota| quota.pause().max(backoff));
        for (index, pool) in self.pools.iter_mut().enumerate() {
            pool.level = match pool.resource {
                Resource::Memory => memory_level(),
                Resource::CgroupMemory => self.cgroup,
                Resource::Space(volume) => self.volumes[volume].space,
                Resource::Inodes(volume) => self.volumes[volume].inodes,
            };
            // The first level that the host sends for the cgroup may be low already.
            let is_unknown = pool.level.size == 0;
            pool.uninspected = if is_unknown { u64::MAX } else { pool.uninspected.max(pool.level.left) };
            pause = pause.min(pool.pace.pause(pool.level, self.woken_at));
            self.accounts.values_mut().for_each(|account| account.records[index].note(pool.level));
        }
        // Only what is lost near a reserve is traced to a command.
        for index in 0..self.volumes.len() {
            if self.scarce_pools(index).next().is_none() {
                self.volumes[index].clear_loss();
                // Under `--disk` the record of who has worked is needed far from any reserve.
                let is_behind = self.volumes[index].is_private || self.quota.is_none();
                self.accounts.values_mut().for_each(|account| account.charges[index].is_behind = is_behind);
            }
        }
        if self.shared_volumes().all(|index| self.scarce_pools(index).next().is_none()) {
            self.last_scan.since = file_clock();
        }
        pause
    }

    /// The pools near their reserves that writing to a volume would drain.
    fn scarce_pools(&self, volume: usize) -> impl Iterator<Item = &Pool> {
        let drains =
            move |pool: &Pool| pool.volume().map_or(self.volumes[volume].is_in_memory, |it| it == volume);
        self.pools.iter().filter(move |pool| pool.level.is_near_reserve() && drains(pool))
    }

    /// Unless `is_rested`, only a loss that will not wait counts.
    fn has_unattributed_loss(&self, index: usize, is_rested: bool) -> bool {
        let (bytes, inodes) = self.volumes[index].loss();
        self.scarce_pools(index).any(|Pool { resource, level, .. }| {
            let lost = if *resource == Resource::Inodes(index) { inodes * INODE_BYTES } else { bytes };
            lost >= if is_rested { level.step() } else { level.step().max(level.left / 16) }
        })
    }

    fn attribute(&mut self, index: usize, found: Option<Tally>) {
        attribute(&mut self.accounts, index, &self.volumes[index], found);
        self.volumes[index].clear_loss();
    }

    /// Brings the accounts up to date. Returns each command's processes.
    fn inspect(&mut self, reapers: &BTreeMap<u32, i32>) -> BTreeMap<u32, Vec<Process>> {
        let mut all = Tree::scan();
        let trees: BTreeMap<_, _> =
            reapers.iter().map(|(channel, pid)| (*channel, all.take_descendants(*pid))).collect();
        // Without namespaces the table is the host's, and the filter refuses System V's calls.
        let segments = if super::is_supervised() { 0 } else { usage::shared_segments() };
        let mut busiest = None;
        for (channel, account) in &mut self.accounts {
            let before = account.usage.work;
            account.update(Usage::of(trees.get(channel).map_or(&[], Vec::as_slice)), &self.volumes);
            busiest = busiest
                .max(Some((account.usage.work.since(before).activity, *channel)).filter(|it| it.0 > 0));
        }
        if let Some(account) = busiest.and_then(|(_, channel)| self.accounts.get_mut(&channel)) {
            account.segments = (account.segments + segments).saturating_sub(self.segments);
        }
        self.segments = segments;
        for index in 0..self.volumes.len() {
            if self.volumes[index].is_private {
                self.attribute(index, None);
            }
        }
        self.pools.iter_mut().for_each(|pool| pool.uninspected = pool.level.left);
        trees
    }

    fn saw_memory_drained(&self, channel: u32) -> bool {
        let records = self.accounts.get(&channel).into_iter().flat_map(|account| &account.records);
        self.pools
            .iter()
            .zip(records)
            .any(|(pool, it)| pool.volume().is_none() && it.saw_it_drained(pool.level))
    }

    /// For each pool, the command that has grown most of those that are to be killed.
    fn judge(&mut self) -> Vec<(u32, Shortage)> {
        let mut verdicts = Vec::new();
        for (index, pool) in self.pools.iter().enumerate().filter(|(_, pool)| pool.level.is_near_reserve()) {
            let alive = self.accounts.iter_mut().filter(|(_, account)| !account.is_killed);
            let guilty = alive.filter_map(|(channel, account)| {
                let held = account.holds(pool.resource, &self.volumes);
                Some((account.records[index].judge(held, pool.level)?, *channel))
            });
            verdicts.extend(guilty.max().map(|(_, channel)| (channel, pool.shortage(&self.volumes))));
        }
        verdicts
    }

    fn shared_volumes(&self) -> impl Iterator<Item = usize> + use<> {
        self.volumes.iter().take_while(|it| it.is_private).count()..self.volumes.len()
    }

    /// What is lost while no command runs is another program's, and costs no scan.
    fn scan_unless_idle(&mut self) {
        let has_run = |index| self.accounts.values().any(|account| account.suspicion(index).is_some());
        if self.shared_volumes().any(has_run) || self.quota.as_mut().is_some_and(|it| !it.dismiss_loss()) {
            self.woken_at = Instant::now();
            return self.begin_scan();
        }
        self.shared_volumes().for_each(|index| self.attribute(index, Some(Tally::default())));
        self.last_scan.took = self.last_scan.took.max(YOUTH);
        self.last_scan.started = Instant::now();
    }

    fn begin_scan(&mut self) {
        self.find_inner_mounts();
        let oldest = self.accounts.values().map(|account| account.started_by_file_clock).min();
        let since = std::mem::replace(&mut self.last_scan.since, file_clock())
            .max(oldest.unwrap_or(SystemTime::UNIX_EPOCH));
        self.scan = Some(Scan::new(&self.resources.writable, &self.resources.read_only, since));
        self.quota.iter_mut().for_each(Quota::begin_scan);
    }

    /// Returns the command to kill for `--disk`, if there is one.
    fn end_scan(&mut self, scan: &Scan) -> Option<(u32, Shortage)> {
        (self.last_scan.started, self.last_scan.took) = (scan.started, scan.started.elapsed());
        let open: BTreeMap<_, &Metadata> = self.accounts.values().flat_map(|it| &it.usage.files).collect();
        let deleted =
            open.iter().filter(|((device, _), file)| file.nlink() == 0 && scan.tallies.contains_key(device));
        let total =
            scan.tallies.values().map(|it| it.total).chain(deleted.map(|(_, it)| usage::allocated(it))).sum();
        let is_over = self.quota.as_mut().is_some_and(|quota| quota.end_scan(total));
        let suspects = self.accounts.iter().filter_map(|(channel, account)| {
            let (explained, written, activity) =
                self.shared_volumes().filter_map(|it| account.suspicion(it)).max()?;
            Some((explained, account.ended.is_some(), written, activity, *channel))
        });
        let victim = suspects.max().filter(|_| is_over).map(|(.., channel)| (channel, Shortage::DiskLimit));
        for index in self.shared_volumes() {
            self.attribute(
                index,
                Some(scan.tallies.get(&self.volumes[index].device).copied().unwrap_or_default()),
            );
        }
        victim
    }
}
