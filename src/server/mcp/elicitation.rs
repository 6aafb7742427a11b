//! Puts the questions of `--ask` to the client's user, during a tool call.
//!
//! The answer comes in a part of the protocol that the client fills in, and that no tool's arguments reach. Up to
//! 2025-11-25 that is the response to a request of ours. Since then servers send none: the call returns
//! `input_required` while its work goes on here, and the client repeats it with the answer.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmcp::model::{
    CallToolRequestParams, ClientResult, ElicitRequest, ElicitResult, ElicitationAction, InputRequest,
    InputRequiredResult, ServerRequest,
};
use rmcp::service::{PeerRequestOptions, RequestContext};
use rmcp::{ErrorData, Peer, RoleServer};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::error::{Error, Result};
use crate::host::random_hex;
use crate::progress::Progress;
use crate::server::control::questions::{self, Pending};
use crate::sync::lock;
use crate::tools::{ToolOutput, ToolSet};

/// The name of our one input request.
const KEY: &str = "host";
/// How long after its question's end a call waits to be repeated. Then it is dropped, which kills its work.
const REPEAT_TIMEOUT: Duration = Duration::from_secs(600);

/// One call's work. Dropping it cancels that.
type Work = JoinSet<Result<ToolOutput>>;

/// The calls that wait to be repeated, by their `requestState`.
static WAITING: Mutex<BTreeMap<String, (Work, Pending)>> = Mutex::new(BTreeMap::new());

pub(super) enum Step {
    Done(Result<ToolOutput>),
    NeedsInput(InputRequiredResult),
}

pub(super) async fn call(
    tools: Arc<ToolSet>,
    request: CallToolRequestParams,
    progress: Option<Progress>,
    context: &RequestContext<RoleServer>,
) -> Result<Step, ErrorData> {
    let CallToolRequestParams { name, arguments, input_responses, request_state, .. } = request;
    let asks = tools.policy().network.ask.is_some();
    let can_ask = asks
        && context.client_capabilities().and_then(|it| it.elicitation).is_some_and(|it| it.supports_form());
    let arguments = arguments.map_or(Value::Null, Value::Object);
    let call = Box::pin(async move { tools.call_with(&name, arguments, progress).await });
    let mut work = match request_state {
        Some(state) if asks => {
            let unknown =
                || ErrorData::invalid_params("that `requestState` is unknown, or has expired", None);
            let waiting = lock(&WAITING).remove(&state);
            let (work, pending) = waiting.ok_or_else(unknown)?;
            let response = input_responses.and_then(|mut responses| responses.remove(KEY));
            obey(pending, response.and_then(|it| serde_json::from_value(it).ok())).await;
            work
        }
        _ if !can_ask => return Ok(Step::Done(call.await)),
        _ if context.protocol_version().is_none_or(|it| it.has_initialize()) => {
            return tokio::select! {
                biased;
                never = send_requests(&context.peer) => match never {},
                outcome = call => Ok(Step::Done(outcome)),
            };
        }
        _ => Work::from_iter([call]),
    };
    let pending = tokio::select! {
        biased;
        pending = questions::claim(), if can_ask => pending,
        Some(outcome) = work.join_next() => return Ok(Step::Done(outcome.map_err(Error::internal).flatten())),
    };
    Ok(wait_for_repeat(work, pending).map_or_else(|error| Step::Done(Err(error)), Step::NeedsInput))
}

fn wait_for_repeat(work: Work, pending: Pending) -> Result<InputRequiredResult> {
    let (state, requests) = (random_hex(16)?, [(KEY.into(), InputRequest::Elicitation(form(&pending)?))]);
    let (key, expiry) = (state.clone(), pending.question.deadline + REPEAT_TIMEOUT);
    lock(&WAITING).insert(key.clone(), (work, pending));
    tokio::spawn(async move {
        tokio::time::sleep_until(expiry).await;
        lock(&WAITING).remove(&key);
    });
    Ok(InputRequiredResult::new(Some(requests.into()), Some(state)))
}

/// A request must be sent from within the call, and its answer may come after the call's end.
async fn send_requests(peer: &Peer<RoleServer>) -> std::convert::Infallible {
    loop {
        let pending = questions::claim().await;
        let Ok(request) = form(&pending).map(ServerRequest::ElicitRequest) else { continue };
        let Ok(mut sent) = peer.send_cancellable_request(request, PeerRequestOptions::no_options()).await
        else {
            continue;
        };
        tokio::spawn(async move {
            let response = tokio::select! {
                response = &mut sent.rx => Some(response),
                () = pending.question.closed() => None,
            };
            match response {
                Some(Ok(Ok(ClientResult::ElicitResult(result)))) => obey(pending, Some(result)).await,
                // The client could not ask. `tideyard allow` can still answer.
                Some(_) => {}
                None => _ = sent.cancel(Some("the question is closed".into())).await,
            }
        });
    }
}

/// The choice is required and has no default, since some clients accept a form by themselves if they can.
fn form(pending: &Pending) -> Result<ElicitRequest> {
    let (rule, sandbox) = (&pending.question.rule, questions::short_name(&pending.sandbox));
    let (choices, always) = match pending.can_be_saved() {
        true => (&["deny", "allow", "always"][..], "; always: in this workspace from now on"),
        false => (&["deny", "allow"][..], ""),
    };
    let params = json!({
        "mode": "form",
        "message": format!(
            "A program in the sandbox {sandbox} wants to connect to {rule}. If you allow that, it can send \
             there whatever the sandbox can read."
        ),
        "requestedSchema": {
            "type": "object",
            "properties": {"answer": {
                "type": "string",
                "title": format!("Allow {rule}?"),
                "description": format!("allow: until this sandbox ends{always}"),
                "enum": choices,
            }},
            "required": ["answer"],
        },
    });
    serde_json::from_value(params).map(ElicitRequest::new).map_err(Error::internal)
}

/// Anything but a plain yes is a no.
async fn obey(pending: Pending, result: Option<ElicitResult>) {
    let content = result.filter(|it| it.action == ElicitationAction::Accept).and_then(|it| it.content);
    match content.as_ref().and_then(|content| content["answer"].as_str()) {
        Some("allow") => pending.allow(false).await,
        Some("always") => pending.allow(true).await,
        _ => pending.question.close(),
    }
}
