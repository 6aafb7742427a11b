//! Brings the questions of `--ask` to the operator. Nothing here reads an answer from a terminal, which the sandbox
//! can make say anything: answers come over the control socket, or from an MCP client.

use std::collections::VecDeque;
use std::io::{Write, stderr};
use std::sync::Mutex;

use rustix::termios::{LocalModes, tcgetattr};
use tokio::sync::Notify;

use super::endpoint;
use crate::audit::WarningKind;
use crate::gateway::Question;
use crate::operator;
use crate::session::{Session, registry};
use crate::sync::lock;

/// The open questions that have not been put to an MCP client.
static UNCLAIMED: Mutex<VecDeque<Pending>> = Mutex::new(VecDeque::new());
static ARRIVED: Notify = Notify::const_new();

pub(crate) struct Pending {
    pub sandbox: String,
    pub question: Question,
}

/// What the operator can type for a sandbox. It is too little for a server's caller to use it by.
pub(crate) fn short_name(id: &str) -> String {
    let name = endpoint::current().and_then(|endpoint| endpoint.socket.name.clone());
    name.unwrap_or_else(|| format!("{id:.12}"))
}

pub(super) fn listen_to(session: &Session) {
    let id = session.id().to_owned();
    session.sandbox().gateway().on_question(move |question| {
        announce(&short_name(&id), question.clone());
        let mut unclaimed = lock(&UNCLAIMED);
        unclaimed.retain(|it| it.question.is_open());
        unclaimed.push_back(Pending { sandbox: id.clone(), question });
        ARRIVED.notify_waiters();
    });
}

/// Each is given out once. Safe to cancel.
pub(crate) async fn claim() -> Pending {
    loop {
        let arrived = ARRIVED.notified();
        let next = std::iter::from_fn(|| lock(&UNCLAIMED).pop_front()).find(|it| it.question.is_open());
        match next {
            Some(pending) => return pending,
            None => arrived.await,
        }
    }
}

impl Pending {
    pub fn can_be_saved(&self) -> bool {
        registry::find(&self.sandbox).is_some_and(|session| session.policy().workspace.is_some())
    }

    pub async fn allow(self, save: bool) {
        if let Some(session) = registry::find(&self.sandbox)
            && let Err(error) = session.sandbox().allow_host(self.question.rule.clone(), save).await
        {
            session.notices().add(WarningKind::Network, &error.to_string());
        }
        self.question.close();
    }
}

/// A line would garble a full-screen program. There the question becomes the window's title for as long as it is
/// open, a desktop notification where the terminal has them, and a bell. Both names hold only ASCII that is safe.
fn announce(sandbox: &str, question: Question) {
    let command = format!("tideyard allow {sandbox} {}", question.rule);
    let is_detached = endpoint::current().is_some_and(|endpoint| endpoint.detached.get().is_some());
    if !is_detached && !tcgetattr(stderr()).is_ok_and(|it| !it.local_modes.contains(LocalModes::ICANON)) {
        return operator::tell(format!(
            "a connection to {} is waiting; `{command}` lets it through",
            question.rule
        ));
    }
    alert(&format!(
        "\x1b[22;2t\x1b]2;waiting for: {command}\x07\x1b]9;A connection is waiting for: {command}\x07\x07"
    ));
    let title = PushedTitle;
    tokio::spawn(async move {
        question.closed().await;
        drop(title);
    });
}

/// Brings the former title back, also if the process ends first.
struct PushedTitle;

impl Drop for PushedTitle {
    fn drop(&mut self) {
        alert("\x1b[23;2t");
    }
}

fn alert(sequence: &str) {
    match endpoint::current().and_then(|endpoint| endpoint.detached.get()) {
        Some((console, _)) => console.alert(sequence),
        None => _ = stderr().write_all(sequence.as_bytes()),
    }
}
