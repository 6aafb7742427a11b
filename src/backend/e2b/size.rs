//! The size of the machine: what to ask E2B for, and whether what it gave will do.
//!
//! A template takes only its own size, unless it was built to grow and the account may use that. So a
//! size that E2B refuses is left to the template, and judged afterwards.

use crate::e2b_wire::control::Sandbox;
use crate::error::{Error, ErrorCode, Result};
use crate::policy::Limits;

/// The machine's own kernel and agent need memory too.
const SYSTEM_MEBIBYTES: u64 = 256;
const MEMORY_STEP_MEBIBYTES: u64 = 128;

/// `None` is for the template's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Size {
    pub cpus: Option<u32>,
    pub mebibytes: Option<u32>,
}

impl Size {
    pub fn of(limits: &Limits) -> Result<Self> {
        if let Some(cpus) = limits.cpus.filter(|cpus| cpus.fract() != 0.0) {
            return Err(cannot_honour(cpus).advise("give a whole number"));
        }
        let mebibytes = |bytes: u64| {
            let rounded =
                (bytes.div_ceil(1 << 20) + SYSTEM_MEBIBYTES).next_multiple_of(MEMORY_STEP_MEBIBYTES);
            rounded.try_into().unwrap_or(u32::MAX)
        };
        Ok(Self { cpus: limits.cpus.map(|cpus| cpus as u32), mebibytes: limits.memory.map(mebibytes) })
    }

    /// What to ask for, in this order, if E2B refuses this size.
    pub fn fallbacks(self) -> Vec<Self> {
        match (self.cpus, self.mebibytes) {
            (None, None) => Vec::new(),
            (Some(_), Some(_)) => {
                vec![Self { mebibytes: None, ..self }, Self { cpus: None, ..self }, Self::default()]
            }
            _ => vec![Self::default()],
        }
    }

    /// Returns a warning for each way in which the machine is too small. Too much memory is harmless, since
    /// the guest enforces the limit. Nothing but the machine's size limits the CPUs.
    pub fn compare(self, given: &Sandbox, template: &str) -> Result<Vec<String>> {
        let Sandbox { cpu_count, memory_mb, .. } = *given;
        if let Some(cpus) = self.cpus.filter(|cpus| !(1..=*cpus).contains(&cpu_count)) {
            return Err(cannot_honour(cpus.into()).advise(format!(
                "E2B gives the template `{template}` {cpu_count} CPUs, so ask for that many, or use another template"
            )));
        }
        let sizes =
            [(self.cpus, cpu_count, "CPUs", "--cpus"), (self.mebibytes, memory_mb, "MiB", "--memory")];
        let warning = |(wanted, given, unit, flag): (Option<u32>, u32, &str, &str)| {
            let wanted = wanted.filter(|wanted| given < *wanted)?;
            Some(format!(
                "E2B gives the template `{template}` {given} {unit}, and {flag} needs {wanted}; use a larger template"
            ))
        };
        Ok(sizes.into_iter().filter_map(warning).collect())
    }
}

fn cannot_honour(cpus: f64) -> Error {
    ErrorCode::Unsupported
        .because(format!("the e2b back end cannot honour {cpus} CPUs (--cpus, or a launch's `cpu`)"))
}
