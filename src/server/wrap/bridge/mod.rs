//! Translates between a client of MCP 2026-07-28 and a server of an earlier revision, which needs a handshake.

mod call_router;
mod pending_call;
mod subscriptions;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;

use super::handshake::{CAPABILITIES, CLIENT_INFO, LISTEN, LOG_LEVEL, STATELESS_REVISION, VERSION};
use super::message::{CANCELLED, INVALID_PARAMS, Id, LOG_MESSAGE, METHOD_NOT_FOUND};
use super::multiplexer::{Caller, Multiplexer};
use super::{Message, queue};
use crate::sync::lock;
use call_router::CallRouter;
pub(super) use call_router::KnownAskers;
use subscriptions::Subscriptions;

const RESOURCE_NOT_FOUND: i32 = -32002;
const UNSUPPORTED_VERSION: i32 = -32022;
const REMOVED: &[&str] =
    &["initialize", "ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe"];
const CACHEABLE: &[&str] = &[
    "server/discover",
    "tools/list",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "resources/read",
];
/// The requests that a server may send to a client ("questions"), and the capability that each needs.
const QUESTIONS: &[(&str, &str)] = &[
    ("sampling/createMessage", "sampling"),
    ("elicitation/create", "elicitation"),
    (call_router::ROOTS, "roots"),
];
const SETUP_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Bridge {
    mux: Arc<Multiplexer>,
    /// The server's response to `initialize`.
    init_response: Message,
    /// The questions that these clients can answer.
    answerable: Vec<&'static str>,
    router: Arc<CallRouter>,
    /// The calls that wait for a client's answers, by their `requestState`.
    parked: Arc<Mutex<HashMap<String, pending_call::Parked>>>,
    subscriptions: Subscriptions,
    logging: tokio::sync::OnceCell<()>,
}

impl Bridge {
    /// `request` is the one for which the child was started. `askers` is given if clients share the child.
    pub fn new(
        mux: Arc<Multiplexer>,
        init_response: Message,
        request: &Message,
        askers: Option<KnownAskers>,
    ) -> Arc<Self> {
        let has = |capability: &str| request.raw(&[CAPABILITIES, &[capability]].concat()).is_some();
        let answerable: Vec<_> =
            QUESTIONS.iter().filter(|(_, it)| has(it)).map(|(method, _)| *method).collect();
        Arc::new(Self {
            router: Arc::new(CallRouter::new(mux.clone(), askers, &answerable)),
            subscriptions: Subscriptions::new(mux.clone()),
            mux,
            init_response,
            answerable,
            parked: Arc::default(),
            logging: Default::default(),
        })
    }

    /// Servers ask for roots right after the handshake. That must arrive before the first call goes out.
    pub async fn await_roots_request(&self) {
        if self.answerable.contains(&call_router::ROOTS) {
            let _ = tokio::time::timeout(SETUP_TIMEOUT, self.mux.ask(Message::call("ping", json!({})))).await;
        }
    }

    pub fn cancel_parked(&self) {
        drop(std::mem::take(&mut *lock(&self.parked)));
    }

    pub fn is_retired(&self) -> bool {
        self.router.is_retired()
    }

    /// Sees each message of the server's, before it is routed.
    pub fn observe(&self, message: &Message) {
        if message.method().is_none() {
            self.router.take_response(message);
        }
    }

    fn offers(&self, capability: &[&str]) -> bool {
        self.init_response
            .raw(&[&["result", "capabilities"], capability].concat())
            .is_some_and(|it| it != "false")
    }

    /// Takes a message of the server's that names no call.
    pub fn receive(&self, message: Message) {
        match (message.method().unwrap_or_default(), message.request_id()) {
            ("ping", Some(id)) => self.mux.reply(Message::result(id, "{}")),
            (method, Some(_)) if self.answerable.contains(&method) => self.router.take_question(message),
            (_, Some(id)) => {
                self.mux.reply(Message::error(id, METHOD_NOT_FOUND, "the client does not take this request"));
            }
            (CANCELLED, None) => message.cancels().iter().for_each(|id| self.router.withdraw(id)),
            (LOG_MESSAGE, None) => self.router.take_log(message),
            (_, None) => self.subscriptions.publish(message),
        }
    }

    /// Returns false if the request must go to another child.
    pub async fn serve(&self, request: Message, caller: &Caller, client: &queue::Sender) -> bool {
        let (id, method) = (&caller.id, request.method().unwrap_or_default().to_owned());
        let version = request.string(VERSION).unwrap_or_default();
        let response = match method.as_str() {
            _ if version != STATELESS_REVISION => {
                let mut refusal = Message::error(id, UNSUPPORTED_VERSION, "unsupported protocol version");
                refusal.set(
                    &["error", "data"],
                    json!({"supported": [STATELESS_REVISION], "requested": version}),
                );
                refusal
            }
            _ if REMOVED.contains(&method.as_str()) => {
                Message::error(id, METHOD_NOT_FOUND, &format!("{STATELESS_REVISION} has no `{method}`"))
            }
            "server/discover" => self.discovery(id),
            LISTEN => self.listen(&request, caller, client).await,
            _ => match self.forward(request, caller, client).await {
                Some(response) => response,
                None => return false,
            },
        };
        client.send(self.finish(response, &method)).await;
        true
    }

    fn discovery(&self, id: &Id) -> Message {
        let mut response = self.init_response.clone().with_id(id);
        response.set(&["result", "supportedVersions"], json!([STATELESS_REVISION]));
        // The tasks of 2025-11-25 are not those of the later extension.
        for path in [&["protocolVersion"][..], &["serverInfo"], &["capabilities", "tasks"]] {
            response.remove(&[&["result"], path].concat());
        }
        response
    }

    /// Adds what 2026-07-28 requires of a response.
    fn finish(&self, mut response: Message, method: &str) -> Message {
        if response.error_code() == Some(RESOURCE_NOT_FOUND) && method == "resources/read" {
            response.set(&["error", "code"], INVALID_PARAMS);
        }
        if !response.raw(&["result"]).is_some_and(|result| result.starts_with('{')) {
            return response;
        }
        let is_final = response.raw(&["result", "resultType"]).is_none();
        let mut fill = |path: &[&str], json: &str| {
            if response.raw(path).is_none() {
                response.edit(path, Some(json));
            }
        };
        fill(&["result", "resultType"], r#""complete""#);
        if is_final && CACHEABLE.contains(&method) {
            // The server gave no caching hints.
            fill(&["result", "ttlMs"], "0");
            fill(&["result", "cacheScope"], r#""private""#);
        }
        if let Some(info) = self.init_response.raw(&["result", "serverInfo"]) {
            fill(&["result", "_meta", "io.modelcontextprotocol/serverInfo"], info);
        }
        response
    }

    /// The server's level is for the whole session, so it sends all, and each call gets what it wants.
    async fn enable_logging(&self) {
        let enable = async || {
            if self.offers(&["logging"]) {
                let request = Message::call("logging/setLevel", json!({"level": "debug"}));
                let _ = tokio::time::timeout(SETUP_TIMEOUT, self.mux.ask(request)).await;
            }
        };
        self.logging.get_or_init(enable).await;
    }
}

/// The request as a client of 2025 would have sent it.
fn without_envelope(mut request: Message) -> Message {
    for path in [VERSION, CAPABILITIES, CLIENT_INFO, LOG_LEVEL, pending_call::STATE, pending_call::ANSWERS] {
        request.remove(path);
    }
    if request.raw(&["params", "_meta"]) == Some("{}") {
        request.remove(&["params", "_meta"]);
    }
    request
}
