//! Starts a server's children, each in a sandbox of its own, and keeps count of them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::child::Child;
use super::failure::Failure;
use super::log::Log;
use super::middleware::Chain;
use super::program::Program;
use super::{Server, hints};
use crate::error::{ErrorCode, Result};
use crate::session::Session;
use crate::sync::lock;

pub(crate) struct Launcher {
    pub name: String,
    pub(super) ready_timeout: Duration,
    pub(super) chain: Chain,
    pub(super) log: Log,
    /// Set once a child has turned out to need the handshake, so that the next is not asked.
    pub(super) needs_handshake: AtomicBool,
    program: Program,
    was_checked: AtomicBool,
    /// What may keep the server from starting.
    pub(super) cautions: Mutex<Vec<String>>,
    /// The failure of the child that ended last, if it had one.
    pub(super) last_failure: Mutex<Option<Failure>>,
    running: watch::Sender<u32>,
    pub(super) stopping: CancellationToken,
}

/// Counts one child against the limit, until it is dropped.
pub(super) struct Slot(pub Arc<Launcher>);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.running.send_modify(|count| *count -= 1);
    }
}

impl Launcher {
    /// Finds the program, and fetches it if it is a package.
    pub async fn prepare(server: &Server) -> Result<Arc<Self>> {
        let mut chain = server.chain.clone();
        if let Some(filter) = server.tool_filter()? {
            chain.0.push(Arc::new(filter));
        }
        let name = server.label();
        let log = Log::new(server.sink.clone(), &name);
        Ok(Arc::new(Self {
            program: Program::find(server, &log).await?,
            name,
            ready_timeout: server.ready_timeout,
            chain,
            log,
            needs_handshake: false.into(),
            was_checked: false.into(),
            cautions: Mutex::new(server.caution().into_iter().collect()),
            last_failure: Mutex::default(),
            running: watch::Sender::new(0),
            stopping: CancellationToken::new(),
        }))
    }

    /// Shows that a sandbox can be had, and confines, before any client has come.
    pub async fn check(&self) -> Result<()> {
        let session = self.launch().await?;
        let installed = session.python().installed(true).await;
        session.close_or_warn().await;
        installed
    }

    async fn launch(&self) -> Result<Session> {
        let session = Session::launch(&self.program.config).await?;
        if !self.was_checked.load(Ordering::Relaxed) {
            crate::sandbox::self_check(session.sandbox()).await?;
            self.was_checked.store(true, Ordering::Relaxed);
            let unseen = self.program.path_arguments.iter().filter(|it| !session.plan().view.shows(it));
            let mut cautions = lock(&self.cautions);
            cautions.extend(unseen.map(|path| hints::advice(path)));
            cautions.iter().for_each(|caution| self.log.warn_once(caution));
        }
        Ok(session)
    }

    pub(super) fn is_full(&self) -> bool {
        *self.running.borrow() >= self.program.config.fleet.max_sandboxes
    }

    /// Like [`Self::spawn`], for a client that has come: a failure is logged.
    pub(super) async fn start(self: &Arc<Self>) -> Result<Child, Failure> {
        let child = tokio::select! {
            biased;
            () = self.stopping.cancelled() => return Err(ErrorCode::NotRunning.because("the server is being stopped").into()),
            child = self.spawn() => child,
        };
        Ok(child.inspect_err(|error| self.log.say(error))?)
    }

    pub(super) async fn spawn(self: &Arc<Self>) -> Result<Child> {
        let limit = self.program.config.fleet.max_sandboxes;
        let take_slot = |count: &mut u32| (*count < limit).then(|| *count += 1).is_some();
        if !self.running.send_if_modified(take_slot) {
            return Err(ErrorCode::LimitReached
                .because(format!("{limit} copies of the server are in use, one for each session"))
                .advise("end a session, or raise --max-sandboxes"));
        }
        let slot = Slot(self.clone());
        let session = self.launch().await?;
        for (port, url) in session.sandbox().gateway().published() {
            self.log.say(format!("port {port} is published at {url}"));
        }
        match async { session.spawn(self.program.command_in(&session, &self.log).await?).await }.await {
            Ok(process) => Ok(Child::supervise(slot, session, process)),
            Err(error) => {
                session.close_or_warn().await;
                Err(self.program.explain(error))
            }
        }
    }

    /// Ends every child, and returns when their sandboxes are gone.
    pub async fn stop(&self) {
        self.stopping.cancel();
        let _ = self.running.subscribe().wait_for(|count| *count == 0).await;
    }
}
