//! What a sandbox has used over the last hour.
//!
//! The disk figures are those of the host's disk that holds the sandbox.
//!
//! A sandbox that has no process and gets no request is not measured, since its figures cannot change. Its last
//! sample is repeated for that time when somebody asks, so the disk's figures there are the last that were seen.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;

use super::instance::Instance;
use crate::e2b_wire::control::Metric;
use crate::sandbox::usage::{self, Usage};
use crate::sync::lock;

const INTERVAL: Duration = Duration::from_secs(5);
const KEPT: usize = 720;

#[derive(Default)]
pub struct History {
    samples: Mutex<VecDeque<Sample>>,
    /// The last sample still holds.
    is_idle: AtomicBool,
}

#[derive(Clone, Copy)]
struct Sample {
    time: Timestamp,
    usage: Usage,
    /// How many cores were busy since the sample before.
    busy: f64,
}

fn push(samples: &mut VecDeque<Sample>, sample: Sample) {
    if samples.len() == KEPT {
        samples.pop_front();
    }
    samples.push_back(sample);
}

impl History {
    /// Never returns.
    pub async fn record<T>(&self, instance: &Instance) -> T {
        let sandbox = instance.session.sandbox();
        loop {
            instance.runs_for(INTERVAL).await;
            let (mut requests, had_processes) = (sandbox.requests(), sandbox.has_processes());
            if self.measure(instance).await && !had_processes {
                self.is_idle.store(true, Ordering::Relaxed);
                let _ = requests.changed().await;
                self.repeat_last();
                self.is_idle.store(false, Ordering::Relaxed);
            }
        }
    }

    /// Brings the history up to this second. A sample that cannot be taken leaves a gap.
    pub async fn refresh(&self, instance: &Instance) {
        if self.is_idle.load(Ordering::Relaxed) {
            self.repeat_last();
        }
        self.measure(instance).await;
    }

    /// For each interval that has passed since, as far as they are kept.
    fn repeat_last(&self) {
        let (mut samples, now) = (lock(&self.samples), Timestamp::now());
        let Some(&last) = samples.back() else { return };
        // The present second is left to a real sample.
        let intervals = (now.as_second() - last.time.as_second() - 1) / INTERVAL.as_secs() as i64;
        for number in (intervals - KEPT as i64).max(0) + 1..=intervals {
            let Ok(time) = last.time.checked_add(INTERVAL * number as u32) else { return };
            push(&mut samples, Sample { time, usage: last.usage, busy: 0.0 });
        }
    }

    /// Returns whether it took a sample, which it does not if there is one of this second.
    async fn measure(&self, instance: &Instance) -> bool {
        let is_current = |samples: &VecDeque<Sample>| {
            samples.back().is_some_and(|it| it.time.as_second() == Timestamp::now().as_second())
        };
        if instance.is_paused() || is_current(&lock(&self.samples)) {
            return false;
        }
        let Ok(usage) = usage::measure(instance.session.sandbox()).await else { return false };
        let (mut samples, time) = (lock(&self.samples), Timestamp::now());
        if is_current(&samples) {
            return false;
        }
        let (since, cpu_ms) = samples.back().map_or((instance.started, 0), |it| (it.time, it.usage.cpu_ms));
        let busy =
            usage.cpu_ms.saturating_sub(cpu_ms) as f64 / time.duration_since(since).as_millis().max(1) as f64;
        push(&mut samples, Sample { time, usage, busy });
        true
    }

    /// 0 until the first sample.
    pub fn disk_size(&self) -> u64 {
        lock(&self.samples).back().map_or(0, |it| it.usage.disk_size)
    }

    /// The bounds are in Unix seconds.
    pub fn between(&self, instance: &Instance, start: Option<i64>, end: Option<i64>) -> Vec<Metric> {
        let (range, cpu_count) = (start.unwrap_or(i64::MIN)..=end.unwrap_or(i64::MAX), instance.cpu_count());
        let samples = lock(&self.samples);
        let metric = |&Sample { time, usage, busy }| Metric {
            timestamp: format!("{time:.0}"),
            timestamp_unix: time.as_second(),
            cpu_count,
            cpu_used_pct: ((busy / f64::from(cpu_count)).min(1.0) * 10_000.0).round() / 100.0,
            mem_used: usage.memory,
            mem_total: instance.memory(),
            mem_cache: usage.cached,
            disk_used: usage.disk_used,
            disk_total: usage.disk_size,
        };
        samples.iter().filter(|it| range.contains(&it.time.as_second())).map(metric).collect()
    }
}
