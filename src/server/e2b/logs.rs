//! A sandbox's log in E2B's form: the same events as `tideyard logs` shows.
//!
//! The last lines are saved when the sandbox's processes end, so a server that is killed loses them.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::Uri;
use axum::response::IntoResponse;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Server;
use super::instance::Instance;
use super::reply::{Reply, read_query};
use super::state::Kind;
use super::stored::StoredSandbox;
use crate::audit::journal::{self, Entry};
use crate::server::control::Log;

/// How many lines of earlier instances are stored, and how many a page has by default.
const LINES: usize = 1000;

/// Its fields are a part of the stored format.
#[derive(Serialize, Deserialize)]
pub struct Line {
    timestamp: Timestamp,
    message: String,
    level: Level,
    fields: BTreeMap<String, serde_json::Value>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Direction {
    Forward,
    Backward,
}

#[derive(Deserialize)]
struct Query {
    /// In Unix milliseconds.
    #[serde(alias = "start")]
    cursor: Option<i64>,
    limit: Option<usize>,
    direction: Option<Direction>,
    /// The lowest that is wanted.
    level: Option<Level>,
    search: Option<String>,
}

fn lines_of(instance: &Instance) -> impl Iterator<Item = Line> {
    let log = Log::of(&instance.session);
    let started = Line {
        // As exact as the journal's times, so that it is not after the first of them.
        timestamp: Timestamp::from_millisecond(log.journal().started.as_millisecond()).unwrap_or_default(),
        message: "the sandbox started".into(),
        level: Level::Info,
        fields: [("event".into(), "start".into())].into(),
    };
    let events = log.since(0).into_iter().map(|Entry { time, event, message, host, .. }| Line {
        timestamp: time.parse().unwrap_or_default(),
        message,
        level: if matches!(event, journal::Kind::Denial | journal::Kind::Warning) {
            Level::Warn
        } else {
            Level::Info
        },
        fields: [("event".into(), json!(event))]
            .into_iter()
            .chain(host.map(|it| ("host".into(), it.into())))
            .collect(),
    });
    std::iter::once(started).chain(events)
}

impl Server {
    fn earlier_log(&self, sandbox: &StoredSandbox) -> Vec<Line> {
        self.state.read(Kind::Logs, &sandbox.id).unwrap_or_default()
    }

    /// Oldest first.
    pub(super) fn log_of(&self, sandbox: &StoredSandbox) -> Vec<Line> {
        let instance = sandbox.instance();
        self.earlier_log(sandbox).into_iter().chain(instance.iter().flat_map(|it| lines_of(it))).collect()
    }

    /// Stores the lines of an instance that has ended.
    pub(super) fn keep_log(&self, sandbox: &StoredSandbox, instance: &Instance) {
        if self.has_local_files {
            let lines = Vec::from_iter(self.earlier_log(sandbox).into_iter().chain(lines_of(instance)));
            let latest = &lines[lines.len().saturating_sub(LINES)..];
            self.state.write(Kind::Logs, &sandbox.id, &latest).unwrap_or_else(crate::operator::warn);
        }
    }
}

pub fn page(mut lines: Vec<Line>, uri: &Uri, is_v2: bool) -> Reply {
    let Query { cursor, limit, direction, level, search } = read_query(uri)?;
    let is_backward = direction == Some(Direction::Backward);
    lines.retain(|line| {
        let time = line.timestamp.as_millisecond();
        cursor.is_none_or(|cursor| if is_backward { time <= cursor } else { time >= cursor })
            && level.is_none_or(|level| line.level >= level)
            && search.as_ref().is_none_or(|text| line.message.contains(text))
    });
    if is_backward {
        lines.reverse();
    }
    lines.truncate(limit.unwrap_or(LINES));
    if is_v2 {
        return Ok(Json(json!({"logs": lines})).into_response());
    }
    let plain = Vec::from_iter(lines.iter().map(|it| json!({"timestamp": it.timestamp, "line": it.message})));
    Ok(Json(json!({"logs": plain, "logEntries": lines})).into_response())
}
