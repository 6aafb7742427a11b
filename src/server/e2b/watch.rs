//! Watches on directories: those whose events are streamed, and those that are polled.

use std::collections::HashMap;
use std::sync::Mutex;

use tokio::sync::{mpsc, oneshot};

use super::filesystem::entry;
use super::rpc::{Call, RpcResult};
use super::user::User;
use crate::e2b_wire::Empty;
use crate::e2b_wire::connect::{self, Code, Failure};
use crate::e2b_wire::filesystem::{Event, EventType, Events, Watch, WatchUpdate, Watcher};
use crate::host::random_hex;
use crate::sandbox::files::records::{Change, ChangeKind};
use crate::sandbox::files::streaming::{FileApi, Records};
use crate::sync::lock;

/// How much of a watcher's events may wait here. More wait in the kernel, until its queue is full too.
const MAX_WAITING_BYTES: usize = 4 << 20;
const MAX_WATCHERS: usize = 64;

type Poll = oneshot::Sender<RpcResult<Events>>;

/// The watchers that are polled.
#[derive(Default)]
pub struct Table(Mutex<HashMap<String, mpsc::Sender<Poll>>>);

/// `None` where the watch has caught up.
async fn next(changes: &mut Records<Change>) -> RpcResult<Option<(Event, usize)>> {
    match changes.first().await? {
        Change::CaughtUp => Ok(None),
        Change::Lost => {
            Err(Code::DataLoss.because("changes came faster than they were fetched, and some are lost"))
        }
        Change::Seen { kind, name, metadata, bytes } => {
            let kind = match kind {
                ChangeKind::Created => EventType::Create,
                ChangeKind::Written => EventType::Write,
                ChangeKind::Removed => EventType::Remove,
                ChangeKind::MovedAway => EventType::Rename,
                ChangeKind::Attributes => EventType::Chmod,
            };
            let event = Event {
                name: name.to_string_lossy().into(),
                r#type: Some(kind),
                entry: metadata.map(|it| entry(*it)),
            };
            Ok(Some((event, bytes + size_of::<Event>())))
        }
    }
}

async fn begin(files: &FileApi, user: &User, watch: &Watch) -> RpcResult<Records<Change>> {
    Ok(files.watch(&user.resolve(&watch.path), watch.recursive, watch.include_entry).await?)
}

pub async fn stream(files: &FileApi, user: &User, mut call: Call) -> RpcResult {
    let mut changes = begin(files, user, &call.single_message().await?).await?;
    call.stream(call.deadline(), &WatchUpdate::Keepalive(Empty {}), async move |sink| {
        sink.send(connect::message(&WatchUpdate::Start(Empty {}))).await;
        loop {
            if let Some((event, _)) = next(&mut changes).await? {
                sink.send(connect::message(&WatchUpdate::Filesystem(event.into()))).await;
            }
        }
    })
}

impl Table {
    pub async fn create(&self, files: &FileApi, user: &User, watch: Watch) -> RpcResult<Watcher> {
        if lock(&self.0).len() >= MAX_WATCHERS {
            return Err(
                Code::ResourceExhausted.because(format!("{MAX_WATCHERS} watchers are open; stop one"))
            );
        }
        let (changes, watcher_id) = (begin(files, user, &watch).await?, random_hex(16)?);
        let (sender, polls) = mpsc::channel(1);
        lock(&self.0).insert(watcher_id.clone(), sender);
        tokio::spawn(collect(changes, polls));
        Ok(Watcher { watcher_id })
    }

    /// The answer has every change that was made before the call.
    pub async fn poll(&self, watcher: &Watcher) -> RpcResult<Events> {
        let polls = lock(&self.0).get(&watcher.watcher_id).cloned().ok_or_else(|| not_found(watcher))?;
        let (poll, answer) = oneshot::channel();
        let _ = polls.send(poll).await;
        drop(polls);
        answer.await.map_err(|_| not_found(watcher))?
    }

    pub fn remove(&self, watcher: &Watcher) -> RpcResult<()> {
        lock(&self.0).remove(&watcher.watcher_id).map(drop).ok_or_else(|| not_found(watcher))
    }
}

fn not_found(watcher: &Watcher) -> Failure {
    Code::NotFound.because(format!("watcher with id {:.64} not found", watcher.watcher_id))
}

/// Runs until the watcher is removed. A failure is reported after the events that came before it.
async fn collect(mut changes: Records<Change>, mut polls: mpsc::Receiver<Poll>) {
    let (mut events, mut bytes, mut failure) = (Vec::new(), 0, None);
    // The poll that waits, and how many requests to catch up are unanswered.
    let (mut waiting, mut behind) = (None::<Poll>, 0u32);
    loop {
        let has_room = failure.is_none() && bytes < MAX_WAITING_BYTES;
        if let Some(poll) = waiting.take_if(|_| behind == 0 || !has_room).filter(|poll| !poll.is_closed()) {
            let failure = failure.clone().filter(|_| events.is_empty());
            let _ =
                poll.send(failure.map_or_else(|| Ok(Events { events: std::mem::take(&mut events) }), Err));
            bytes = 0;
            continue;
        }
        tokio::select! {
            poll = polls.recv(), if waiting.is_none() => {
                let Some(poll) = poll else { return };
                waiting = Some(poll);
                if has_room {
                    behind += 1;
                    changes.catch_up().await;
                }
            }
            change = next(&mut changes), if has_room => match change {
                Ok(Some((event, size))) => {
                    events.push(event);
                    bytes += size;
                }
                Ok(None) => behind = behind.saturating_sub(1),
                Err(error) => failure = Some(error),
            },
        }
    }
}
