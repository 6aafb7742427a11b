//! How much of the machine a sandbox may use.

use std::time::Duration;

use super::units::{self, show_size};
use crate::error::{Error, ErrorCode, Result};

/// Enough for a large parallel build, and far below what would starve the host.
pub(super) const DEFAULT_MAX_PROCESSES: u32 = 4096;

/// Less than this does not start a shell. It also catches a size that lacks its unit.
const MIN_MEMORY: u64 = 8 << 20;
/// This catches a size that lacks its unit.
const MIN_DISK: u64 = 1 << 20;
/// A warm place is made anew after this long, so that its image and its proof are not old.
pub(crate) const SHELF_LIFE: Duration = Duration::from_secs(1800);

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub(crate) struct Limits {
    /// In bytes.
    pub memory: Option<u64>,
    /// In bytes, on top of what was there before the first command.
    pub disk: Option<u64>,
    pub cpus: Option<f64>,
    /// Threads count too.
    pub processes: u32,
    pub lifetime: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
pub(crate) struct Gpus {
    pub count: u32,
    pub model: Option<String>,
}

pub(super) fn default_max_sandboxes(backend: super::Backend) -> u32 {
    if backend.is_metered() { 8 } else { 256 }
}

pub(super) fn parse_memory(text: &str) -> Result<u64, &'static str> {
    units::size(text).and_then(check_memory)
}

pub(super) fn parse_disk(text: &str) -> Result<u64, &'static str> {
    units::size(text).and_then(check_disk)
}

pub(super) fn parse_cpus(text: &str) -> Result<f64, &'static str> {
    check_cpus(text.trim().parse().unwrap_or(f64::NAN))
}

fn check_memory(bytes: u64) -> Result<u64, &'static str> {
    match bytes {
        ..MIN_MEMORY => Err("no program runs in less than 8 MiB; give more, such as 512 MiB"),
        // Engines and clusters count it with a sign.
        _ if i64::try_from(bytes).is_err() => Err("no machine has that much; give less, such as 512 MiB"),
        _ => Ok(bytes),
    }
}

fn check_disk(bytes: u64) -> Result<u64, &'static str> {
    match bytes {
        ..MIN_DISK => Err("expected 1 MiB or more, such as 10G"),
        _ if i64::try_from(bytes).is_err() => Err("no disk holds that much; give less, such as 10G"),
        _ => Ok(bytes),
    }
}

fn check_cpus(cpus: f64) -> Result<f64, &'static str> {
    if (0.01..=65_536.0).contains(&cpus) { Ok(cpus) } else { Err("expected a number of cores, from 0.01 up") }
}

impl Limits {
    /// For values that did not come through a flag's parser.
    pub(super) fn checked(self) -> Result<Self> {
        let named = |name| move |reason| Error::invalid(format!("{name}: {reason}"));
        self.memory.map(check_memory).transpose().map_err(named("memory"))?;
        self.disk.map(check_disk).transpose().map_err(named("disk"))?;
        self.cpus.map(check_cpus).transpose().map_err(named("cpu"))?;
        if self.processes == 0 {
            return Err(named("max-processes")("expected 1 or more"));
        }
        if self.lifetime.is_some_and(|it| units::time_limit(&it.as_secs_f64().to_string()).is_err()) {
            return Err(named("lifetime")("expected more than 0 seconds, and less than a century"));
        }
        Ok(self)
    }

    /// Refuses limits that are looser than `ceiling`'s.
    pub(super) fn within(self, ceiling: &Self) -> Result<Self> {
        fn check<T: PartialOrd + Copy>(
            flag: &str,
            wanted: Option<T>,
            most: Option<T>,
            show: fn(T) -> String,
        ) -> Result<()> {
            match most {
                Some(most) if wanted.is_none_or(|wanted| wanted > most) => Err(ErrorCode::PermissionDenied
                    .because(format!("that is more than the operator's {flag} of {}", show(most)))
                    .advise("ask for that much or less")),
                _ => Ok(()),
            }
        }
        check("--memory", self.memory, ceiling.memory, show_size)?;
        check("--disk", self.disk, ceiling.disk, show_size)?;
        check("--cpus", self.cpus, ceiling.cpus, |cpus| cpus.to_string())?;
        check("--max-processes", Some(self.processes), Some(ceiling.processes), |count| count.to_string())?;
        check("--lifetime", self.lifetime, ceiling.lifetime, |time| format!("{} s", time.as_secs_f64()))?;
        self.checked()
    }
}
