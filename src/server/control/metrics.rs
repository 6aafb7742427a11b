//! `/metrics`, in Prometheus's text format. No label names a sandbox or a host, so a sandbox cannot add series.

use std::fmt::Write;

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};

use super::summary;
use crate::audit::journal::Kind;
use crate::session::registry;

pub(crate) const PATH: &str = "/metrics";

#[derive(Default)]
struct Page(String);

impl Page {
    /// A name that ends in `_total` is a counter. Each sample has its labels, in braces, or none.
    fn add(&mut self, name: &str, help: &str, samples: &[(&str, u64)]) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = write!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}\n");
        for (labels, value) in samples {
            let _ = writeln!(self.0, "{name}{labels} {value}");
        }
    }
}

/// The caller checks the token. `limit` is `--max-sandboxes`.
pub(crate) async fn page(limit: u32) -> Response {
    let sessions = registry::running();
    let memory = summary::memory(&sessions).await.into_iter().flatten().sum();
    let paused = sessions.iter().filter(|it| it.sandbox().is_frozen()).count() as u64;
    let open = sessions.iter().map(|it| it.sandbox().gateway().open_questions().len() as u64).sum();
    let by_status =
        [(r#"{status="running"}"#, sessions.len() as u64 - paused), (r#"{status="paused"}"#, paused)];
    let by_decision = [
        (r#"{decision="allowed"}"#, Kind::Connection.total()),
        (r#"{decision="denied"}"#, Kind::Denial.total()),
    ];
    let version = concat!(r#"{version=""#, env!("CARGO_PKG_VERSION"), r#""}"#);

    let mut page = Page::default();
    page.add("tideyard_build_info", "The server's version.", &[(version, 1)]);
    page.add("tideyard_sandboxes", "Sandboxes that exist now, but for warm ones.", &by_status);
    page.add("tideyard_connections_total", "Decisions of the gateway, with denied look-ups.", &by_decision);
    let descriptors = crate::host::children("/proc/self/fd".as_ref()).count() as u64;
    let resident = crate::host::processes::own_memory();
    for (name, help, value) in [
        ("tideyard_sandboxes_limit", "The most that callers may launch at once.", limit.into()),
        ("tideyard_sandboxes_started_total", "Sandboxes that were started.", registry::started()),
        ("tideyard_sandboxes_memory_bytes", "The memory of all sandboxes' processes.", memory),
        ("tideyard_commands_total", "Commands and cells that were asked for.", Kind::Command.total()),
        ("tideyard_warnings_total", "Warnings, but for denials.", Kind::Warning.total()),
        ("tideyard_questions_total", "Hosts that the operator was asked about.", Kind::Question.total()),
        ("tideyard_questions_pending", "Hosts that wait for the operator's answer.", open),
        ("process_resident_memory_bytes", "The server's own resident memory.", resident),
        ("process_open_fds", "The server's open file descriptors.", descriptors),
    ] {
        page.add(name, help, &[("", value)]);
    }
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.0).into_response()
}
