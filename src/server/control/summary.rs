//! What the operator is shown of this process's sandboxes. All text is redacted and made printable here.

use std::time::Duration;

use tokio::task::JoinSet;

use super::endpoint::Endpoint;
use super::protocol::{Status, Summary};
use crate::audit::Notices;
use crate::audit::journal::{Entry, Journal};
use crate::diagnostics::Diagnostics;
use crate::error::printable;
use crate::host::processes::tree_memory;
use crate::sandbox::usage;
use crate::session::{Session, registry};

/// A guest that is busy or far away must not hold up the list.
const MEASURE_TIMEOUT: Duration = Duration::from_millis(750);

/// A sandbox's journal, which may outlast it.
pub(crate) struct Log(Notices, Diagnostics);

impl Log {
    pub fn of(session: &Session) -> Self {
        Self(session.notices().clone(), session.sandbox().diagnostics().clone())
    }

    pub fn journal(&self) -> &Journal {
        self.0.journal()
    }

    pub fn since(&self, number: u64) -> Vec<Entry> {
        let clean = |entry: Entry| Entry {
            message: self.1.clean(&entry.message),
            host: entry.host.as_deref().map(|host| self.1.clean(host)),
            remedy: entry.remedy.as_deref().map(|rule| self.1.clean(rule)),
            ..entry
        };
        self.journal().since(number).into_iter().map(clean).collect()
    }
}

pub(super) async fn list(endpoint: &Endpoint) -> Vec<Summary> {
    let sessions = registry::running();
    let sizes = memory(&sessions).await;
    sessions.iter().zip(sizes).map(|(session, memory)| summarize(endpoint, session, memory)).collect()
}

fn summarize(endpoint: &Endpoint, session: &Session, memory_bytes: Option<u64>) -> Summary {
    let (sandbox, journal) = (session.sandbox(), session.notices().journal());
    let clean = |text: &String| sandbox.diagnostics().clean(text);
    let is_for_one_command = endpoint.socket.sandbox.is_some() || endpoint.subcommand == "wrap";
    let command = journal.first_command().filter(|_| is_for_one_command);
    Summary {
        id: session.id().into(),
        name: endpoint.socket.name.clone(),
        status: if sandbox.is_frozen() { Status::Paused } else { Status::Running },
        backend: Some(sandbox.capabilities().name.into()),
        workspace: session.plan().project.as_ref().map(|path| printable(&path.to_string_lossy())),
        command: Some(command.unwrap_or_else(|| format!("tideyard {}", endpoint.subcommand))),
        started_at: format!("{:.3}", journal.started),
        memory_bytes,
        denied_hosts: journal.denied_hosts().iter().map(clean).collect(),
        pending_hosts: sandbox.gateway().open_questions().iter().map(|it| it.rule.to_string()).collect(),
        detached: endpoint.detached.get().is_some(),
        pid: endpoint.socket.pid.as_raw_nonzero().get(),
    }
}

/// Where the host can see a sandbox's processes it measures them itself, which saves the guest a fork.
pub(super) async fn memory(sessions: &[Session]) -> Vec<Option<u64>> {
    let roots: Vec<_> = sessions.iter().map(|it| it.sandbox().instance().host_process()).collect();
    let mut asked = JoinSet::new();
    for (index, session) in sessions.iter().enumerate().filter(|(index, _)| roots[*index].is_none()) {
        let sandbox = session.sandbox().clone();
        asked.spawn(
            async move { (index, tokio::time::timeout(MEASURE_TIMEOUT, usage::measure(&sandbox)).await) },
        );
    }
    let measure = move || Vec::from_iter(roots.into_iter().map(|root| root.map(tree_memory)));
    let mut sizes = tokio::task::spawn_blocking(measure).await.unwrap_or_else(|_| vec![None; sessions.len()]);
    while let Some(answer) = asked.join_next().await {
        if let Ok((index, Ok(Ok(usage)))) = answer {
            sizes[index] = Some(usage.memory);
        }
    }
    sizes
}
