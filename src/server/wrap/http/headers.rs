//! The headers of Streamable HTTP. From 2026-07-28 on they repeat parts of the body for proxies to act
//! on, so a request in which the two differ is refused.

use std::collections::HashMap;
use std::sync::Mutex;

use axum::http::{HeaderMap, header};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::server::http::text;
use crate::server::wrap::handshake::{self, HANDSHAKE_REVISIONS, STATELESS_REVISION, VERSION};
use crate::server::wrap::message::Id;
use crate::server::wrap::{Message, json};
use crate::sync::lock;

const HEADER_MISMATCH: i32 = -32020;
const VERSION_HEADER: &str = "MCP-Protocol-Version";
const ANNOTATION: &str = "x-mcp-header";
const MAX_TOOLS: usize = 4096;
const MAX_PARAMETERS: usize = 32;
const MAX_NAME_BYTES: usize = 256;
const MAX_NESTING: usize = 8;

pub(super) fn takes_events(headers: &HeaderMap) -> bool {
    let mut accepted = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
    accepted.any(|value| value.contains("text/event-stream"))
}

/// A web page can send other types without asking first.
pub(super) fn sends_json(headers: &HeaderMap) -> bool {
    let kind = text(headers, "Content-Type").and_then(|value| value.split(';').next());
    kind.is_some_and(|kind| kind.trim().eq_ignore_ascii_case("application/json"))
}

pub(super) fn is_stateless(headers: &HeaderMap, message: &Message) -> bool {
    let says_so = text(headers, VERSION_HEADER).is_some_and(|version| version >= STATELESS_REVISION);
    match message.method() {
        Some("initialize") => says_so && message.raw(VERSION).is_some(),
        _ => says_so || handshake::is_stateless(message),
    }
}

pub(super) fn fits_session(headers: &HeaderMap, revision: &str) -> bool {
    text(headers, VERSION_HEADER)
        .is_none_or(|version| version == revision || HANDSHAKE_REVISIONS.contains(&version))
}

/// A header's value, which is in Base64 if it could not travel otherwise.
fn decoded(headers: &HeaderMap, name: &str) -> Option<String> {
    let value = text(headers, name)?;
    match value.strip_prefix("=?base64?").and_then(|rest| rest.strip_suffix("?=")) {
        Some(encoded) => String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok(),
        None => Some(value.into()),
    }
}

pub(super) fn check(
    headers: &HeaderMap,
    request: &Message,
    id: &Id,
    known: &Parameters,
) -> Result<(), Message> {
    let method = request.method().unwrap_or_default();
    let name = match method {
        "tools/call" | "prompts/get" => request.string(&["params", "name"]),
        "resources/read" => request.string(&["params", "uri"]),
        "tasks/get" | "tasks/update" | "tasks/cancel" => request.string(&["params", "taskId"]),
        _ => None,
    };
    let wrong = if text(headers, VERSION_HEADER) != request.string(VERSION).as_deref() {
        Some(VERSION_HEADER.into())
    } else if text(headers, "Mcp-Method") != Some(method) {
        Some("Mcp-Method".into())
    } else if name.is_some() && decoded(headers, "Mcp-Name") != name {
        Some("Mcp-Name".into())
    } else {
        name.filter(|_| method == "tools/call").and_then(|tool| known.mismatch(&tool, headers, request))
    };
    let refusal =
        |name| Message::error(id, HEADER_MISMATCH, &format!("the {name} header must match the body"));
    wrong.map(refusal).map_or(Ok(()), Err)
}

/// The arguments that each tool wants repeated in headers, as far as tools have been listed.
#[derive(Default)]
pub(super) struct Parameters(Mutex<HashMap<String, Vec<Parameter>>>);

struct Parameter {
    header: String,
    path: Vec<String>,
}

impl Parameters {
    pub fn learn(&self, response: &Message) {
        let mut known = lock(&self.0);
        if known.is_empty() && !response.as_str().contains(ANNOTATION) {
            return;
        }
        let _ = json::items(response.raw(&["result", "tools"]).unwrap_or_default(), |tool| {
            let Some(name) = json::find(tool, &["name"]).and_then(json::string) else { return };
            let mut found = Vec::new();
            collect(json::find(tool, &["inputSchema"]).unwrap_or_default(), &[], &mut found);
            known.remove(&*name);
            if !found.is_empty() && known.len() < MAX_TOOLS && name.len() <= MAX_NAME_BYTES {
                known.insert(name.into(), found);
            }
        });
    }

    fn mismatch(&self, tool: &str, headers: &HeaderMap, request: &Message) -> Option<String> {
        let differs = |parameter: &&Parameter| {
            let path: Vec<_> = ["params", "arguments"]
                .into_iter()
                .chain(parameter.path.iter().map(String::as_str))
                .collect();
            match (request.raw(&path).filter(|value| *value != "null"), decoded(headers, &parameter.header)) {
                (Some(value), Some(header)) => match json::string(value) {
                    Some(text) => text != header,
                    None => {
                        value != header && value.parse::<f64>().ok().is_none_or(|it| header.parse() != Ok(it))
                    }
                },
                (Some(value), None) => !value.starts_with(['{', '[']),
                (None, _) => headers.contains_key(&parameter.header),
            }
        };
        lock(&self.0).get(tool)?.iter().find(differs).map(|parameter| parameter.header.clone())
    }
}

fn collect(schema: &str, path: &[String], found: &mut Vec<Parameter>) {
    let _ = json::members(json::find(schema, &["properties"]).unwrap_or_default(), |name, property| {
        if name.len() > MAX_NAME_BYTES || found.len() == MAX_PARAMETERS || path.len() == MAX_NESTING {
            return;
        }
        let path = [path, &[name.into()]].concat();
        match json::find(property, &[ANNOTATION]).and_then(json::string) {
            Some(header) => found.push(Parameter { header: format!("Mcp-Param-{header:.256}"), path }),
            None => collect(property, &path, found),
        }
    });
}
