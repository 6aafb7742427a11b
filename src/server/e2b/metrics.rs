//! What a sandbox has used over the last hour.
//!
//! The disk figures are those of the host's disk that holds the sandbox.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;

use super::instance::Instance;
use crate::e2b_wire::control::Metric;
use crate::sandbox::usage::{self, Usage};
use crate::sync::lock;

const INTERVAL: Duration = Duration::from_secs(5);
const KEPT: usize = 720;

#[derive(Default)]
pub struct History(Mutex<VecDeque<Sample>>);

#[derive(Clone, Copy)]
struct Sample {
    time: Timestamp,
    usage: Usage,
    /// How many cores were busy since the sample before.
    busy: f64,
}

impl History {
    /// Never returns.
    pub async fn record<T>(&self, instance: &Instance) -> T {
        loop {
            instance.runs_for(INTERVAL).await;
            self.refresh(instance).await;
        }
    }

    /// Takes a sample, unless there is one of this second. One that cannot be taken leaves a gap.
    pub async fn refresh(&self, instance: &Instance) {
        let is_current = |samples: &VecDeque<Sample>| {
            samples.back().is_some_and(|it| it.time.as_second() == Timestamp::now().as_second())
        };
        if instance.is_paused() || is_current(&lock(&self.0)) {
            return;
        }
        let Ok(usage) = usage::measure(instance.session.sandbox()).await else { return };
        let (mut samples, time) = (lock(&self.0), Timestamp::now());
        if is_current(&samples) {
            return;
        }
        let (since, cpu_ms) = samples.back().map_or((instance.started, 0), |it| (it.time, it.usage.cpu_ms));
        let busy =
            usage.cpu_ms.saturating_sub(cpu_ms) as f64 / time.duration_since(since).as_millis().max(1) as f64;
        if samples.len() == KEPT {
            samples.pop_front();
        }
        samples.push_back(Sample { time, usage, busy });
    }

    /// 0 until the first sample.
    pub fn disk_size(&self) -> u64 {
        lock(&self.0).back().map_or(0, |it| it.usage.disk_size)
    }

    /// The bounds are in Unix seconds.
    pub fn between(&self, instance: &Instance, start: Option<i64>, end: Option<i64>) -> Vec<Metric> {
        let (range, cpu_count) = (start.unwrap_or(i64::MIN)..=end.unwrap_or(i64::MAX), instance.cpu_count());
        let samples = lock(&self.0);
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
