//! The children that serve clients of 2026-07-28: one for all if the server speaks that revision, and
//! otherwise one for each set of capabilities, since a handshake fixes those. There are more
//! while calls must be kept apart, so that each question reaches its own client.

use std::sync::{Arc, Mutex};

use super::activity::Activity;
use super::bridge::{Bridge, KnownAskers};
use super::child::{Child, ExitWatch};
use super::failure::Failure;
use super::handshake::{self, CAPABILITIES};
use super::launcher::Launcher;
use super::message::{CANCELLED, METHOD_NOT_FOUND};
use super::multiplexer::{Caller, Multiplexer};
use super::{Message, queue};
use crate::sync::lock;

const PING_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

pub(super) struct Pool {
    launcher: Arc<Launcher>,
    /// Present if more than one client uses it.
    askers: Option<KnownAskers>,
    /// The oldest first.
    children: Mutex<Vec<Arc<PooledChild>>>,
    starting: tokio::sync::Mutex<()>,
}

/// One child. It ends when this is dropped.
pub(super) struct PooledChild {
    pub activity: Activity,
    key: String,
    mux: Arc<Multiplexer>,
    bridge: Option<Arc<Bridge>>,
}

impl Drop for PooledChild {
    fn drop(&mut self) {
        self.bridge.iter().for_each(|bridge| bridge.cancel_parked());
        self.mux.close();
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
            askers: is_shared.then(KnownAskers::default),
            children: Mutex::default(),
            starting: Default::default(),
        }
    }

    /// The child for a request, if that has been started.
    pub fn find(&self, request: &Message) -> Option<Arc<PooledChild>> {
        let mut children = lock(&self.children);
        children.retain(|pooled| !pooled.exit().has_ended() && !pooled.is_retired_and_idle());
        let has_parked =
            |pooled: &&Arc<PooledChild>| pooled.bridge.as_ref().is_none_or(|it| it.has_parked(request));
        let admitting = || {
            let key = key_of(request);
            children
                .iter()
                .find(|pooled| pooled.key == key && pooled.bridge.iter().all(|it| it.admits(request)))
        };
        // A child that needs no bridge serves all.
        children.iter().find(has_parked).or_else(admitting).cloned()
    }

    /// `make_room` is awaited if a child has to be started.
    pub async fn child_for(
        &self,
        request: &Message,
        make_room: impl Future<Output = ()>,
    ) -> Result<Arc<PooledChild>, Failure> {
        let _turn = self.starting.lock().await;
        if let Some(pooled) = self.find(request) {
            return Ok(pooled);
        }
        make_room.await;
        let (child, init_response) =
            handshake::negotiate(&self.launcher, self.launcher.start().await?, request).await?;
        Ok(self.adopt(child, init_response, request).await)
    }

    /// Takes a child whose revision has been negotiated.
    pub async fn adopt(
        &self,
        child: Child,
        init_response: Option<Message>,
        request: &Message,
    ) -> Arc<PooledChild> {
        let Child { input, mut output, exit, .. } = child;
        let mux = Multiplexer::new(self.launcher.clone(), input, exit);
        let key = key_of(request);
        let bridge = init_response
            .map(|init_response| Bridge::new(mux.clone(), init_response, request, self.askers.clone()));
        let pooled = Arc::new(PooledChild {
            activity: Activity::new(),
            key,
            mux: mux.clone(),
            bridge: bridge.clone(),
        });
        tokio::spawn(async move {
            while let Some(message) = output.recv().await {
                bridge.iter().for_each(|bridge| bridge.observe(&message));
                match (mux.route(message), &bridge) {
                    (Some(message), Some(bridge)) => bridge.receive(message),
                    (Some(message), None) => unclaimed(&mux, &message),
                    (None, _) => {}
                }
            }
        });
        if let Some(bridge) = &pooled.bridge {
            bridge.await_roots_request().await;
        }
        lock(&self.children).push(pooled.clone());
        pooled
    }

    /// Passes on a client's notification, which names no capabilities.
    pub fn notify(&self, notification: &Message) {
        lock(&self.children).iter().for_each(|pooled| pooled.mux.reply(notification.clone()));
    }

    pub fn children(&self) -> Vec<Arc<PooledChild>> {
        lock(&self.children).clone()
    }

    /// For when a client has given up on a call. If that call has left the child unable to answer anything,
    /// it would block every other client for good, so the child is replaced.
    pub async fn replace_if_stuck(&self, pooled: &Arc<PooledChild>) {
        let ping = pooled.mux.ask(Message::call("ping", serde_json::json!({})));
        if !pooled.mux.has_callers() && tokio::time::timeout(PING_TIMEOUT, ping).await.is_err() {
            self.launcher
                .log
                .say("it has answered nothing for 10 s since a client gave up on a call, so it is replaced");
            self.remove(pooled);
            pooled.mux.close();
        }
    }

    pub fn remove(&self, pooled: &Arc<PooledChild>) {
        lock(&self.children).retain(|it| !Arc::ptr_eq(it, pooled));
    }
}

/// Handles a message from a server of 2026-07-28 that belongs to no request.
fn unclaimed(mux: &Multiplexer, message: &Message) {
    match message.request_id() {
        Some(id) => mux.reply(Message::error(id, METHOD_NOT_FOUND, "clients of 2026-07-28 take no requests")),
        None => mux.pass_to_sole_call(message.clone()),
    }
}

impl PooledChild {
    pub fn exit(&self) -> &ExitWatch {
        &self.mux.exit
    }

    fn is_retired_and_idle(&self) -> bool {
        self.activity.idle_for().is_some() && self.bridge.as_ref().is_some_and(|bridge| bridge.is_retired())
    }

    /// Sends all that belongs to a request to `client`. Dropping the future cancels the request. Returns
    /// false if it must go to another child, which happens only where clients share the pool.
    pub async fn serve(&self, request: Message, client: &queue::Sender) -> bool {
        let Some(caller) = request.request_id().map(|id| Caller::of(&request, id)) else { return true };
        let _busy = self.activity.begin();
        if let Some(bridge) = &self.bridge {
            return bridge.serve(request, &caller, client).await;
        }
        let mut call = self.mux.call();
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
