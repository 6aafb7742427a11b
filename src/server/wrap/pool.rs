//! The children that serve clients of 2026-07-28: one for all if the server speaks that revision, and
//! otherwise one for each set of capabilities, since a handshake fixes those. There are more
//! while calls must be kept apart, so that each question reaches its own client.

use std::sync::{Arc, Mutex};

use super::activity::Activity;
use super::bridge::{Askers, Bridge};
use super::child::{Child, Life};
use super::exchange::{Caller, Exchange};
use super::failure::Failure;
use super::handshake::{self, CAPABILITIES};
use super::launcher::Launcher;
use super::message::{CANCELLED, METHOD_NOT_FOUND};
use super::{Message, queue};
use crate::sync::lock;

const STUCK: std::time::Duration = std::time::Duration::from_secs(10);

pub(super) struct Pool {
    launcher: Arc<Launcher>,
    /// Present if more than one client uses it.
    askers: Option<Askers>,
    /// The oldest first.
    lanes: Mutex<Vec<Arc<Lane>>>,
    starting: tokio::sync::Mutex<()>,
}

/// One child. It ends when this is dropped.
pub(super) struct Lane {
    pub activity: Activity,
    key: String,
    exchange: Arc<Exchange>,
    bridge: Option<Arc<Bridge>>,
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.bridge.iter().for_each(|bridge| bridge.abandon());
        self.exchange.close();
    }
}

fn key_of(request: &Message) -> String {
    let mut capabilities = request.get(CAPABILITIES).unwrap_or_default();
    capabilities.sort_all_objects();
    capabilities.to_string()
}

impl Pool {
    pub fn new(launcher: Arc<Launcher>, is_shared: bool) -> Self {
        Self {
            launcher,
            askers: is_shared.then(Askers::default),
            lanes: Mutex::default(),
            starting: Default::default(),
        }
    }

    /// The lane for a request, if that has been started.
    pub fn find(&self, request: &Message) -> Option<Arc<Lane>> {
        let mut lanes = lock(&self.lanes);
        lanes.retain(|lane| !lane.life().has_ended() && !lane.is_spent());
        let has_parked = |lane: &&Arc<Lane>| lane.bridge.as_ref().is_none_or(|it| it.has_parked(request));
        let admitting = || {
            let key = key_of(request);
            lanes.iter().find(|lane| lane.key == key && lane.bridge.iter().all(|it| it.admits(request)))
        };
        // A child that needs no bridge serves all.
        lanes.iter().find(has_parked).or_else(admitting).cloned()
    }

    /// `make_room` is awaited if a child has to be started.
    pub async fn lane_for(
        &self,
        request: &Message,
        make_room: impl Future<Output = ()>,
    ) -> Result<Arc<Lane>, Failure> {
        let _turn = self.starting.lock().await;
        if let Some(lane) = self.find(request) {
            return Ok(lane);
        }
        make_room.await;
        let (child, greeting) =
            handshake::introduce(&self.launcher, self.launcher.start().await?, request).await?;
        Ok(self.adopt(child, greeting, request).await)
    }

    /// Takes a child that has been introduced.
    pub async fn adopt(&self, child: Child, greeting: Option<Message>, request: &Message) -> Arc<Lane> {
        let Child { input, mut output, life, .. } = child;
        let exchange = Exchange::new(self.launcher.clone(), input, life);
        let key = key_of(request);
        let bridge =
            greeting.map(|greeting| Bridge::new(exchange.clone(), greeting, request, self.askers.clone()));
        let lane = Arc::new(Lane {
            activity: Activity::new(),
            key,
            exchange: exchange.clone(),
            bridge: bridge.clone(),
        });
        tokio::spawn(async move {
            while let Some(message) = output.recv().await {
                bridge.iter().for_each(|bridge| bridge.observe(&message));
                match (exchange.route(message), &bridge) {
                    (Some(message), Some(bridge)) => bridge.receive(message),
                    (Some(message), None) => unclaimed(&exchange, &message),
                    (None, _) => {}
                }
            }
        });
        if let Some(bridge) = &lane.bridge {
            bridge.settle().await;
        }
        lock(&self.lanes).push(lane.clone());
        lane
    }

    /// Passes on a client's notification, which names no capabilities.
    pub fn notify(&self, notification: &Message) {
        lock(&self.lanes).iter().for_each(|lane| lane.exchange.reply(notification.clone()));
    }

    pub fn lanes(&self) -> Vec<Arc<Lane>> {
        lock(&self.lanes).clone()
    }

    /// For when a client has given up on a call. If that call has left the child unable to answer anything,
    /// it would block every other client for good, so the child is replaced.
    pub async fn replace_if_stuck(&self, lane: &Arc<Lane>) {
        let ping = lane.exchange.ask(Message::call("ping", serde_json::json!({})));
        if !lane.exchange.has_callers() && tokio::time::timeout(STUCK, ping).await.is_err() {
            self.launcher
                .log
                .say("it has answered nothing for 10 s since a client gave up on a call, so it is replaced");
            self.remove(lane);
            lane.exchange.close();
        }
    }

    pub fn remove(&self, lane: &Arc<Lane>) {
        lock(&self.lanes).retain(|it| !Arc::ptr_eq(it, lane));
    }
}

/// A server of 2026-07-28 has said something that it has not tied to any request.
fn unclaimed(exchange: &Exchange, message: &Message) {
    match message.request_id() {
        Some(id) => {
            exchange.reply(Message::error(id, METHOD_NOT_FOUND, "clients of 2026-07-28 take no requests"))
        }
        None => exchange.pass_to_sole_call(message.clone()),
    }
}

impl Lane {
    pub fn life(&self) -> &Life {
        &self.exchange.life
    }

    fn is_spent(&self) -> bool {
        self.activity.idle_for().is_some() && self.bridge.as_ref().is_some_and(|bridge| bridge.is_spent())
    }

    /// Sends all that belongs to a request to `client`. Dropping the future cancels the request. Returns
    /// false if it must go to another child, which happens only where clients share the pool.
    pub async fn serve(&self, request: Message, client: &queue::Sender) -> bool {
        let Some(caller) = request.request_id().map(|id| Caller::of(&request, id)) else { return true };
        let _busy = self.activity.begin();
        if let Some(bridge) = &self.bridge {
            return bridge.serve(request, &caller, client).await;
        }
        let mut call = self.exchange.call();
        call.start(request).await;
        loop {
            let message = call.next().await;
            let is_last = message.method().is_none_or(|method| method == CANCELLED);
            if let Some(message) = caller.address(message) {
                client.send(message).await;
            }
            if is_last {
                return true;
            }
        }
    }
}
