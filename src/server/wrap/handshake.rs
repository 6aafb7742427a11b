//! What a client of 2026-07-28 sends in place of a handshake, and how a server that needs one gets it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde_json::{Value, json};

use super::child::Child;
use super::failure::Failure;
use super::launcher::Launcher;
use super::message::{INVALID_PARAMS, Id};
use super::{Message, json as raw};
use crate::error::ErrorCode;
use crate::json_limit::{TOO_MANY_VALUES, has_too_many_values};

pub(super) const STATELESS_REVISION: &str = "2026-07-28";
pub(super) const HANDSHAKE_REVISIONS: &[&str] = &["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"];

pub(super) const VERSION: &[&str] = &["params", "_meta", "io.modelcontextprotocol/protocolVersion"];
pub(super) const CAPABILITIES: &[&str] = &["params", "_meta", "io.modelcontextprotocol/clientCapabilities"];
pub(super) const CLIENT_INFO: &[&str] = &["params", "_meta", "io.modelcontextprotocol/clientInfo"];
pub(super) const LOG_LEVEL: &[&str] = &["params", "_meta", "io.modelcontextprotocol/logLevel"];
pub(super) const FILTER: &[&str] = &["params", "notifications"];
pub(super) const LISTEN: &str = "subscriptions/listen";
pub(super) const SUBSCRIPTION_KEY: &str = "io.modelcontextprotocol/subscriptionId";

/// Numbers, which every server takes, and far from any that a client would use.
const DISCOVER_ID: u64 = 2_000_000_001;
const INITIALIZE_ID: u64 = 2_000_000_002;
/// Some servers ignore whatever comes before `initialize`.
const DISCOVER_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) fn is_stateless(message: &Message) -> bool {
    message.is_request() && message.method() != Some("initialize") && message.raw(VERSION).is_some()
}

/// The refusal of a request that lacks what 2026-07-28 has every request carry.
pub(super) fn check_envelope(request: &Message, id: &Id) -> Result<(), Message> {
    // Of all that is relayed, only these are parsed into trees.
    let parsed =
        [CAPABILITIES, CLIENT_INFO].into_iter().chain((request.method() == Some(LISTEN)).then_some(FILTER));
    if parsed.filter_map(|path| request.raw(path)).any(|json| has_too_many_values(json.as_bytes())) {
        return Err(Message::error(id, INVALID_PARAMS, TOO_MANY_VALUES));
    }
    let missing = match (request.string(VERSION), request.raw(CAPABILITIES)) {
        (Some(_), Some(capabilities)) if capabilities.starts_with('{') => return Ok(()),
        (Some(_), _) => CAPABILITIES[2],
        (None, _) => VERSION[2],
    };
    Err(Message::error(id, INVALID_PARAMS, &format!("`params._meta` must have `{missing}`")))
}

/// Whether this answers a request that [`negotiate`] has stopped waiting for.
pub(super) fn is_late_response(message: &Message) -> bool {
    message.response_id().and_then(Id::number).is_some_and(|id| [DISCOVER_ID, INITIALIZE_ID].contains(&id))
}

/// Finds out which kind of server a child is. One that needs the handshake is given it, on behalf of
/// the sender of `request`, and its response to that is returned.
pub(super) async fn negotiate(
    launcher: &Arc<Launcher>,
    mut child: Child,
    request: &Message,
) -> Result<(Child, Option<Message>), Failure> {
    let mut is_probing = !launcher.needs_handshake.load(Ordering::Relaxed);
    child.input.push(if is_probing { discover(request) } else { initialize(request) });
    let timer = tokio::time::sleep(DISCOVER_TIMEOUT.min(launcher.ready_timeout / 3));
    let (mut timer, mut may_restart) = (std::pin::pin!(timer), is_probing);
    loop {
        let message = tokio::select! {
            message = child.output.recv() => message,
            () = &mut timer, if is_probing => {
                is_probing = false;
                child.input.push(initialize(request));
                continue;
            }
        };
        let Some(message) = message else {
            let failure = child.exit.failure().await;
            // Others exit when anything but `initialize` comes first.
            if !std::mem::take(&mut may_restart) || failure.exit_code.is_none() {
                return Err(failure);
            }
            launcher.log.say("starting it again, in case it takes nothing before `initialize`");
            (child, is_probing) = (launcher.start().await?, false);
            child.input.push(initialize(request));
            continue;
        };
        if let Some(id) = message.request_id().filter(|_| message.method() == Some("ping")) {
            child.input.offer(Message::result(id, "{}"));
        }
        match message.response_id().and_then(Id::number) {
            Some(_) if offers_stateless(&message) => return Ok((child, None)),
            Some(DISCOVER_ID) if std::mem::take(&mut is_probing) => _ = child.input.push(initialize(request)),
            Some(INITIALIZE_ID) if message.raw(&["result"]).is_some() => {
                launcher.needs_handshake.store(true, Ordering::Relaxed);
                child
                    .input
                    .push(Message::new(json!({"jsonrpc": "2.0", "method": "notifications/initialized"})));
                return Ok((child, Some(message)));
            }
            // With its input closed, this error is the relay's report that it has died, and its exit follows.
            Some(INITIALIZE_ID) if !child.input.is_closed() => {
                let reason = message.string(&["error", "message"]).unwrap_or_default();
                let words = format!("the server refused `initialize`: {reason:.1000}");
                launcher.log.say(&words);
                return Err(ErrorCode::NotRunning.because(words).into());
            }
            _ => {}
        }
    }
}

fn offers_stateless(response: &Message) -> bool {
    let versions =
        response.raw(&["result", "supportedVersions"]).or(response.raw(&["error", "data", "supported"]));
    let mut offers = false;
    let _ = raw::items(versions.unwrap_or_default(), |version| {
        offers |= raw::string(version).is_some_and(|version| *version >= *STATELESS_REVISION);
    });
    offers
}

fn discover(request: &Message) -> Message {
    let mut probe = Message::call("server/discover", json!({})).with_id(&DISCOVER_ID.into());
    probe.set(VERSION, STATELESS_REVISION);
    [CAPABILITIES, CLIENT_INFO].into_iter().for_each(|path| probe.edit(path, request.raw(path)));
    probe
}

fn initialize(request: &Message) -> Message {
    let unnamed = || json!({"name": "unknown", "version": "unknown"});
    let params = json!({
        "protocolVersion": HANDSHAKE_REVISIONS[0],
        "capabilities": request.get(CAPABILITIES),
        "clientInfo": request.get(CLIENT_INFO).filter(Value::is_object).unwrap_or_else(unnamed),
    });
    Message::call("initialize", params).with_id(&INITIALIZE_ID.into())
}
