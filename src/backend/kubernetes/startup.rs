//! Waits for a pod's container to run, and says why if it does not.

use std::time::Duration;

use futures_util::StreamExt;
use kube::api::WatchEvent;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::api::{Api, EVENTS, PODS, text};
use super::status::{DELETED, Status};
use super::{guest, manifest};
use crate::error::{Error, ErrorCode, Result};
use crate::plan::Plan;
use crate::progress::Progress;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// For a pod of which nothing bad is known. Large images take minutes.
const LONGEST: Duration = Duration::from_secs(1800);
/// How long a pod may be quiet before its events are read.
pub(super) const QUIET: Duration = Duration::from_secs(2);

pub(super) fn start_timeout(plan: &Plan) -> Duration {
    plan.provider.kubernetes.start_timeout.unwrap_or(DEFAULT_TIMEOUT)
}

/// Returns the pod as it then is.
pub(super) async fn running(api: &Api, name: &str, plan: &Plan, progress: &Progress) -> Result<Value> {
    let (began, limit) = (Instant::now(), start_timeout(plan));
    let look = async || api.get(PODS, name).await?.ok_or_else(|| not_started(DELETED));
    let mut pod = look().await?;
    let mut changes = api.watch(&pod).await?;
    let (mut troubled_since, mut told) = (None, String::new());
    let mut first_failed_pull = None;
    loop {
        let mut event = Value::Null;
        match timeout(QUIET.min(limit), changes.next()).await {
            Ok(Some(Ok(WatchEvent::Added(new) | WatchEvent::Modified(new)))) => pod = new,
            Ok(Some(Ok(WatchEvent::Bookmark(_)))) => continue,
            Ok(Some(Ok(WatchEvent::Deleted(_)))) => return Err(not_started(DELETED)),
            Ok(_) => {
                sleep(QUIET / 4).await;
                pod = look().await?;
                changes = api.watch(&pod).await?;
                event = last_event(api, name).await;
            }
            // A connection can die without a word, so the watch is not relied on.
            Err(_) => (pod, event) = (look().await?, last_event(api, name).await),
        }
        let message = format!("{:.600}", text(&event["message"]));
        let (line, remedy) = match Status::of(&pod) {
            Status::Running => return Ok(pod),
            Status::Ended(reason) => return Err(not_started(&reason)),
            Status::Exited(message) => return Err(guest::unusable_image(plan, &message)),
            Status::NoImage(why) => return Err(no_image(plan, &why)),
            Status::PullFailed(why) => {
                // The first message has the registry's words, which older kubelets then replace.
                let (since, why) = first_failed_pull.get_or_insert_with(|| (Instant::now(), why));
                // The status stays as it is during the next pull, which may take minutes and succeed.
                if since.elapsed() >= limit && last_event(api, name).await["reason"] != "Pulling" {
                    return Err(no_image(plan, why));
                }
                (format!("its image could not be pulled, and the node tries again: {why}"), None)
            }
            Status::Unschedulable(why) => (
                format!("its pod is unschedulable: {why}"),
                Some("ask for less, or where nodes are added on demand raise --k8s-start-timeout"),
            ),
            Status::Failing(why) => (format!("its pod cannot start: {why}"), Some(SEE_EVENTS)),
            Status::Starting if event["type"] == "Warning" && event["reason"] != "FailedScheduling" => {
                (format!("its pod cannot start: {message}"), Some(SEE_EVENTS))
            }
            Status::Starting if event["reason"] == "Pulling" => (message, None),
            Status::Starting => (String::new(), None),
        };
        troubled_since = remedy.and(troubled_since.or(Some(Instant::now())));
        if let Some(remedy) = remedy.filter(|_| troubled_since.is_some_and(|it| it.elapsed() >= limit)) {
            return Err(not_started(&line).advise(remedy));
        }
        if began.elapsed() > LONGEST.max(limit * 2) {
            let waited = began.elapsed().as_secs();
            return Err(not_started(&format!("its pod is still pending after {waited} s")).advise(SEE_EVENTS));
        }
        if !line.is_empty() && line != told && began.elapsed() >= QUIET {
            progress.report(format!("waiting for the sandbox: {line}"));
            told = line;
        }
    }
}

const SEE_EVENTS: &str = "`kubectl get events` in the namespace may say more";

pub(super) fn not_started(reason: &str) -> Error {
    ErrorCode::BackendUnavailable.because(format!("the sandbox did not start: {reason}"))
}

fn no_image(plan: &Plan, why: &str) -> Error {
    ErrorCode::BackendUnavailable
        .because(format!("the cluster cannot pull the image {}: {why}", manifest::image(plan)))
        .advise("check its name, and for a private registry give --k8s-pull-secret")
}

/// Events only add to what we can say, so it is no failure if they cannot be read.
async fn last_event(api: &Api, pod: &str) -> Value {
    let events = api.without_retries().list(EVENTS, Some(format!("involvedObject.name={pod}"))).await;
    latest(events.unwrap_or_default())
}

/// An event that recurs keeps its place in the list, and gets a new `lastTimestamp`.
fn latest(events: Vec<Value>) -> Value {
    let time = |event: &Value| text(&event["lastTimestamp"]).max(text(&event["eventTime"])).to_owned();
    events.into_iter().max_by_key(time).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pull_that_is_tried_again_is_later_than_its_failure() {
        let events = |pulled_at| {
            vec![
                json!({"reason": "Scheduled", "lastTimestamp": null, "eventTime": "2026-01-01T10:00:01.250000Z"}),
                json!({"reason": "Pulling", "lastTimestamp": pulled_at}),
                json!({"reason": "Failed", "lastTimestamp": "2026-01-01T10:00:01Z"}),
            ]
        };
        assert_eq!(latest(events("2026-01-01T10:00:01Z"))["reason"], "Failed");
        assert_eq!(latest(events("2026-01-01T10:00:14Z"))["reason"], "Pulling");
    }
}
