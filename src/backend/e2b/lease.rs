//! Keeps a sandbox alive at E2B, and finds out when the account's plan will end it all the same.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::api::Api;
use crate::e2b_wire::control::Detail;
use crate::error::{Error, ErrorCode};

/// How long a sandbox outlives a Tideyard that was killed, at most.
pub(super) const SECONDS: u32 = 180;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(45);
/// How far the times that E2B reports may be from those that we measure.
const TOLERANCE: Duration = Duration::from_secs(15);
const REMEDY: &str = "launch a new sandbox, or have E2B raise that limit";

/// The end that no renewal moves, once that is known.
#[derive(Clone, Default)]
pub(super) struct Deadline(Arc<OnceLock<Cutoff>>);

struct Cutoff {
    at: Instant,
    /// The longest that the account's plan lets a sandbox run.
    lifetime: Duration,
}

impl Deadline {
    pub fn warning(&self) -> Option<String> {
        let Cutoff { at, lifetime } = self.0.get()?;
        Some(format!(
            "E2B will end this sandbox in {} s, since the account's plan lets one run for {} s; {REMEDY}",
            at.saturating_duration_since(Instant::now()).as_secs(),
            lifetime.as_secs()
        ))
    }

    /// Names the account's limit, if that is why the sandbox is gone.
    pub fn explain(&self, error: Error) -> Error {
        match self.0.get().filter(|it| Instant::now() + TOLERANCE >= it.at) {
            Some(Cutoff { lifetime, .. }) if error.code() == ErrorCode::SandboxNotRunning => {
                let seconds = lifetime.as_secs();
                let reason = format!("E2B ended it, since the account's plan lets one run for {seconds} s");
                error.code().because(reason).advise(REMEDY)
            }
            _ => error,
        }
    }
}

/// A renewal that fails has three more chances. If the sandbox goes, its stream says so.
///
/// E2B cuts a renewal short at the account's limit and still answers 204, so the end is read back.
pub(super) async fn renew(api: Api, id: String, deadline: Deadline) {
    let created = Instant::now();
    loop {
        tokio::time::sleep(RENEWAL_INTERVAL).await;
        let wanted = created.elapsed() + Duration::from_secs(SECONDS.into());
        if api.set_timeout(&id, SECONDS).await.is_ok()
            && let Ok(detail) = api.detail(&id).await
            && let Some(lifetime) = shortened_lifetime(&detail, wanted)
            && deadline.0.set(Cutoff { at: created + lifetime, lifetime }).is_ok()
            && let Some(warning) = deadline.warning()
        {
            crate::operator::warn(warning);
        }
    }
}

/// Both times are by E2B's clock, so it does not matter whether ours agrees.
fn shortened_lifetime(detail: &Detail, wanted: Duration) -> Option<Duration> {
    let [start, end] = [&detail.started_at, &detail.end_at].map(|time| time.parse::<Timestamp>().ok());
    Duration::try_from(end?.duration_since(start?)).ok().filter(|granted| *granted < wanted - TOLERANCE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_renewal_that_was_cut_short_shows_the_limit() {
        let limit = |end_at: &str| {
            let started_at = "2026-01-01T10:00:00.5Z".into();
            let detail = Detail { started_at, end_at: end_at.into(), ..Detail::default() };
            shortened_lifetime(&detail, Duration::from_secs(3690))
        };
        assert_eq!(limit("2026-01-01T11:00:00.5Z"), Some(Duration::from_secs(3600)));
        assert_eq!(limit("2026-01-01T12:01:29+01:00"), None);
        assert_eq!(limit("0001-01-01T00:00:00Z"), None);
        assert_eq!(limit(""), None);
    }

    #[test]
    fn a_sandbox_that_goes_long_before_the_deadline_is_not_blamed_on_it() {
        let explained = |left| {
            let cutoff = Cutoff { at: Instant::now() + left, lifetime: Duration::from_secs(3600) };
            Deadline(Arc::new(cutoff.into()))
                .explain(ErrorCode::SandboxNotRunning.because("gone"))
                .to_string()
        };
        assert_eq!(explained(Duration::from_secs(170)), "gone");
        assert!(explained(Duration::ZERO).contains("3600 s"));
    }
}
