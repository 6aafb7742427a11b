//! A sandbox's recent events, kept in memory for `tideyard logs`.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use crate::policy::network::{Host, Rule};
use crate::sync::lock;

/// The sandbox decides how many events there are, so the oldest give way.
const MAX_BYTES: usize = 128 << 10;
const MAX_DENIED_HOSTS: usize = 256;

/// For each [`Kind`], of all sandboxes that this process has had.
static TOTALS: [AtomicU64; Kind::Output as usize + 1] = [const { AtomicU64::new(0) }; _];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Command,
    Connection,
    Denial,
    Question,
    Warning,
    /// What the operator did, and how a detached command ended.
    Control,
    /// One of a detached command's last lines.
    Output,
}

impl Kind {
    pub fn total(self) -> u64 {
        TOTALS[self as usize].load(Ordering::Relaxed)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// From 0, so a gap shows what was dropped.
    pub number: u64,
    pub time: String,
    pub event: Kind,
    pub message: String,
    /// With its port, unless that is one of the web's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// The rule that would allow it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

impl Entry {
    fn bytes(&self) -> usize {
        let texts = [&self.time, &self.message].into_iter().chain(&self.host).chain(&self.remedy);
        size_of::<Self>() + texts.map(String::len).sum::<usize>()
    }
}

/// Its text may hold a sandbox's words and the operator's secrets, so clean it before showing it.
pub(crate) struct Journal {
    pub started: Timestamp,
    state: Mutex<State>,
    added: Notify,
}

#[derive(Default)]
struct State {
    entries: VecDeque<Entry>,
    bytes: usize,
    next: u64,
    last_second: i64,
    first_command: Option<String>,
    denied_hosts: VecDeque<String>,
}

impl Default for Journal {
    fn default() -> Self {
        Self { started: Timestamp::now(), state: Mutex::default(), added: Notify::new() }
    }
}

impl Journal {
    pub fn add(&self, event: Kind, message: String) {
        self.push(event, message, None, None);
    }

    pub fn add_about(
        &self,
        host: &Host,
        port: Option<u16>,
        event: Kind,
        message: String,
        remedy: Option<&Rule>,
    ) {
        let host = Rule::allowing(host, port).map_or_else(|| host.to_string(), |rule| rule.to_string());
        self.push(event, message, Some(host), remedy.map(Rule::to_string));
    }

    fn push(&self, event: Kind, message: String, host: Option<String>, remedy: Option<String>) {
        let (now, state) = (Timestamp::now(), &mut *lock(&self.state));
        TOTALS[event as usize].fetch_add(1, Ordering::Relaxed);
        // One request makes several look-ups, and a page many connections.
        if matches!(event, Kind::Connection | Kind::Denial | Kind::Warning)
            && state.last_second == now.as_second()
            && state.entries.back().is_some_and(|last| last.message == message)
        {
            return;
        }
        match (event, &host) {
            (Kind::Command, _) => _ = state.first_command.get_or_insert_with(|| message.clone()),
            (Kind::Denial, Some(host)) if !state.denied_hosts.contains(host) => {
                if state.denied_hosts.len() == MAX_DENIED_HOSTS {
                    state.denied_hosts.pop_front();
                }
                state.denied_hosts.push_back(host.clone());
            }
            _ => {}
        }
        let entry = Entry { number: state.next, time: format!("{now:.3}"), event, message, host, remedy };
        (state.next, state.last_second) = (state.next + 1, now.as_second());
        state.bytes += entry.bytes();
        while state.bytes > MAX_BYTES
            && let Some(oldest) = state.entries.pop_front()
        {
            state.bytes -= oldest.bytes();
        }
        state.entries.push_back(entry);
        self.added.notify_waiters();
    }

    /// The number that the next entry will get.
    pub fn position(&self) -> u64 {
        lock(&self.state).next
    }

    pub fn since(&self, number: u64) -> Vec<Entry> {
        lock(&self.state).entries.iter().filter(|entry| entry.number >= number).cloned().collect()
    }

    /// Completes at the first entry after this call.
    pub fn added(&self) -> Notified<'_> {
        self.added.notified()
    }

    pub fn first_command(&self) -> Option<String> {
        lock(&self.state).first_command.clone()
    }

    /// In the order of their first denial.
    pub fn denied_hosts(&self) -> Vec<String> {
        lock(&self.state).denied_hosts.clone().into()
    }
}
