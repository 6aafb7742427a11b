//! `subscriptions/listen`, for a server that sends its changes unasked, and takes `resources/subscribe`.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use serde_json::{Map, Value, json};

use super::Bridge;
use crate::server::wrap::handshake::FILTER;
use crate::server::wrap::message::INVALID_PARAMS;
use crate::server::wrap::multiplexer::{Caller, Multiplexer, NOTIFIED_SUBSCRIPTION};
use crate::server::wrap::{Message, queue};
use crate::sync::lock;

/// Each list that can change: its key in a filter, and its capability.
const LISTS: &[(&str, &str)] = &[
    ("toolsListChanged", "tools"),
    ("promptsListChanged", "prompts"),
    ("resourcesListChanged", "resources"),
];
const RESOURCES: &str = "resourceSubscriptions";
const UPDATED: &str = "notifications/resources/updated";

pub(super) struct Subscriptions {
    mux: Arc<Multiplexer>,
    listeners: Mutex<HashMap<u64, Listener>>,
}

struct Listener {
    methods: Vec<String>,
    uris: BTreeSet<String>,
    inbox: queue::Sender,
}

/// Ends a subscription when it is dropped.
struct Registration<'a>(&'a Subscriptions, u64);

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let mut listeners = lock(&self.0.listeners);
        for uri in listeners.remove(&self.1).into_iter().flat_map(|listener| listener.uris) {
            if !listeners.values().any(|other| other.uris.contains(&uri)) {
                self.0.mux.ask_and_forget(Message::call("resources/unsubscribe", json!({"uri": uri})));
            }
        }
    }
}

impl Subscriptions {
    pub fn new(mux: Arc<Multiplexer>) -> Self {
        Self { mux, listeners: Mutex::default() }
    }

    pub fn publish(&self, notification: Message) {
        let method = notification.method().unwrap_or_default();
        if method != UPDATED && !method.ends_with("/list_changed") {
            return self.mux.pass_to_sole_call(notification);
        }
        let uri = notification.string(&["params", "uri"]).filter(|_| method == UPDATED);
        // An update may be of a part of what was subscribed to.
        let covers = |whole: &String| {
            let rest = uri.as_deref().and_then(|uri| uri.strip_prefix(whole.trim_end_matches('/')));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', '#', '?']))
        };
        for listener in lock(&self.listeners).values() {
            if listener.methods.iter().any(|it| it == method) || listener.uris.iter().any(covers) {
                self.mux.notify(&listener.inbox, notification.clone());
            }
        }
    }
}

impl Bridge {
    /// Returns a response only when the server is gone.
    pub(super) async fn listen(&self, request: &Message, caller: &Caller, client: &queue::Sender) -> Message {
        let Some(Value::Object(wanted)) = request.get(FILTER) else {
            return Message::error(&caller.id, INVALID_PARAMS, "`params.notifications` must be an object");
        };
        let is_granted =
            |(key, list): &&(&str, &str)| wanted.get(*key) == Some(&true.into()) && self.offers(&[list]);
        let mut granted: Map<_, _> =
            LISTS.iter().filter(is_granted).map(|(key, _)| ((*key).into(), true.into())).collect();
        let methods =
            LISTS.iter().filter(is_granted).map(|(_, list)| format!("notifications/{list}/list_changed"));
        let uris = wanted
            .get(RESOURCES)
            .and_then(Value::as_array)
            .filter(|_| self.offers(&["resources", "subscribe"]));
        let uris: BTreeSet<String> =
            uris.into_iter().flatten().filter_map(Value::as_str).map(String::from).collect();

        let mut stream = self.mux.call();
        let listener =
            Listener { methods: methods.collect(), uris: uris.clone(), inbox: stream.inbox.clone() };
        lock(&self.subscriptions.listeners).insert(stream.number, listener);
        let _registration = Registration(&self.subscriptions, stream.number);
        let mut accepted = Vec::new();
        for uri in uris {
            let response = self.mux.ask(Message::call("resources/subscribe", json!({"uri": uri}))).await;
            accepted.extend(response.raw(&["result"]).map(|_| uri));
        }
        if !accepted.is_empty() {
            granted.insert(RESOURCES.into(), accepted.into());
        }
        let mut next =
            Message::call("notifications/subscriptions/acknowledged", json!({"notifications": granted}));
        loop {
            client.send(next.with(NOTIFIED_SUBSCRIPTION, caller.id.as_json())).await;
            next = tokio::select! {
                notification = stream.next() => notification,
                failure = self.mux.exit.failure() => return failure.reply(&caller.id),
            };
        }
    }
}
