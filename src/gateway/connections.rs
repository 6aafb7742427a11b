//! The connections of one listener, and the removal of those that their clients have closed.
//!
//! A client that has closed its socket and one that has only shut down its sending side look the same from
//! here: both have sent FIN. The first must not hold a slot for as long as its server hangs, and the second
//! must get its answer however long that takes. The kernel's table of sockets tells them apart.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use super::socket_table::{Owner, Ports, SocketTable, TableSource};
use crate::audit::{Notices, WarningKind};
use crate::sync::lock;

/// For each listener. Beyond it, connections wait to be accepted.
pub(super) const MAX_CONNECTIONS: usize = 2048;
/// Each time that there are this many more connections, the closed ones are removed.
const SWEEP_STEP: usize = 256;
/// While any client has finished sending. The kernel lists a closed socket for a minute.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const SWEEP_INTERVAL_WHEN_FULL: Duration = Duration::from_millis(500);

/// Where the direction from the client to the server stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Waiting for the client, whose close would be noticed.
    Reading,
    /// Waiting for the server to accept the connection, or to take what the client has sent.
    Delivering,
    /// The client has finished sending, and all of it has been passed on.
    Delivered,
}

/// What a connection's task shares with its listener.
pub(super) struct Connection {
    ports: Ports,
    phase: Mutex<Phase>,
    abandoned: watch::Sender<bool>,
    wake_sweeper: Arc<Notify>,
}

impl Connection {
    pub fn phase(&self) -> Phase {
        *lock(&self.phase)
    }

    pub fn enter(&self, phase: Phase) {
        *lock(&self.phase) = phase;
        if phase == Phase::Delivered {
            self.wake_sweeper.notify_one();
        }
    }

    /// Completes when the client is known to be gone, and the task must end.
    pub async fn abandoned(&self) {
        let _ = self.abandoned.subscribe().wait_for(|it| *it).await;
    }
}

pub(super) struct Connections {
    clients: TableSource,
    notices: Notices,
    /// By age, the oldest first.
    open: Mutex<BTreeMap<u64, Arc<Connection>>>,
    has_finished_sender: Arc<Notify>,
    is_crowded: Notify,
}

impl Connections {
    /// `clients` lists the sockets of the network that the clients are in.
    pub fn new(clients: TableSource, notices: Notices) -> Self {
        let (open, has_finished_sender, is_crowded) = Default::default();
        Self { clients, notices, open, has_finished_sender, is_crowded }
    }

    /// Serves each accepted connection in a task of its own, until `accept` yields none.
    pub async fn serve<C, A, S>(self, accept: impl Fn() -> A, serve: impl Fn(C, Arc<Connection>) -> S)
    where
        A: Future<Output = Option<(C, Ports)>>,
        S: Future<Output = ()> + Send + 'static,
    {
        let this = Arc::new(self);
        let admit = async {
            let (mut tasks, mut swept_at) = (JoinSet::new(), 0);
            for number in 0.. {
                let Some((client, ports)) = accept().await else { break };
                let (work, listener) = (serve(client, this.add(number, ports)), this.clone());
                tasks.spawn(async move {
                    work.await;
                    lock(&listener.open).remove(&number);
                });
                while tasks.try_join_next().is_some() {}
                swept_at = swept_at.min(tasks.len());
                if tasks.len() >= swept_at + SWEEP_STEP {
                    swept_at = tasks.len();
                    this.is_crowded.notify_one();
                }
                while tasks.len() >= MAX_CONNECTIONS {
                    this.is_crowded.notify_one();
                    let _ = tokio::time::timeout(SWEEP_INTERVAL_WHEN_FULL, tasks.join_next()).await;
                }
            }
            tasks.join_all().await;
        };
        tokio::select! { () = admit => {}, () = this.keep_sweeping() => {} }
    }

    fn add(&self, number: u64, ports: Ports) -> Arc<Connection> {
        let connection = Arc::new(Connection {
            ports,
            phase: Phase::Reading.into(),
            abandoned: watch::Sender::new(false),
            wake_sweeper: self.has_finished_sender.clone(),
        });
        lock(&self.open).insert(number, connection.clone());
        connection
    }

    async fn keep_sweeping(&self) {
        loop {
            let is_due = async {
                self.has_finished_sender.notified().await;
                tokio::time::sleep(SWEEP_INTERVAL).await;
            };
            tokio::select! { () = is_due => {}, () = self.is_crowded.notified() => {} }
            self.sweep().await;
            if lock(&self.open).values().any(|it| it.phase() == Phase::Delivered) {
                self.has_finished_sender.notify_one();
            }
        }
    }

    async fn sweep(&self) {
        // Taken first, since the table says nothing of a connection that is newer than it.
        let open: Vec<_> = lock(&self.open).values().cloned().collect();
        let is_full = open.len() >= MAX_CONNECTIONS;
        let matters = |it: &Arc<Connection>| match it.phase() {
            Phase::Reading => false,
            Phase::Delivering => is_full,
            Phase::Delivered => true,
        };
        let suspects: Vec<_> = open.into_iter().filter(matters).collect();
        if suspects.is_empty() {
            return;
        }
        for connection in choose(&suspects, &self.clients.read().await, is_full) {
            if connection.phase() == Phase::Delivering {
                self.notices.add(
                    WarningKind::Network,
                    &format!(
                        "at the limit of {MAX_CONNECTIONS} connections, closed ones were cut whose server had not \
                         taken all that was sent"
                    ),
                );
            }
            connection.abandoned.send_replace(true);
        }
    }
}

/// Ending a closed connection that has nothing left to deliver loses nothing. Only if the listener is full
/// and there is none of those do the oldest of the next best kind go.
fn choose<'a>(
    suspects: &'a [Arc<Connection>],
    table: &SocketTable,
    is_full: bool,
) -> Vec<&'a Arc<Connection>> {
    let those = |owner, phase| {
        suspects.iter().filter(move |it| it.phase() == phase && table.owner(it.ports) == owner)
    };
    let harmless: Vec<_> = those(Owner::Nobody, Phase::Delivered).collect();
    if !is_full || !harmless.is_empty() {
        return harmless;
    }
    let kinds = [
        (Owner::Nobody, Phase::Delivering),
        (Owner::Unlisted, Phase::Delivered),
        (Owner::Unlisted, Phase::Delivering),
    ];
    let oldest =
        kinds.into_iter().map(|(owner, phase)| those(owner, phase).take(SWEEP_STEP).collect::<Vec<_>>());
    oldest.into_iter().find(|chosen| !chosen.is_empty()).unwrap_or_default()
}
