//! A cell's events as the lines of JSON that the SDKs read.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};

use crate::guest::wire::Stream;
use crate::interpreter::{Event, Exception, Rich};

#[derive(Clone, Copy)]
enum Form {
    Text,
    Binary,
    Json,
}

/// Each MIME type that has a field of its own.
const FIELDS: [(&str, &str, Form); 12] = [
    ("text/plain", "text", Form::Text),
    ("text/html", "html", Form::Text),
    ("text/markdown", "markdown", Form::Text),
    ("text/latex", "latex", Form::Text),
    ("image/svg+xml", "svg", Form::Text),
    ("application/javascript", "javascript", Form::Text),
    ("image/png", "png", Form::Binary),
    ("image/jpeg", "jpeg", Form::Binary),
    ("application/pdf", "pdf", Form::Binary),
    ("application/json", "json", Form::Json),
    ("e2b/data", "data", Form::Json),
    ("e2b/chart", "chart", Form::Json),
];

/// The Python SDK also splits lines at these, which JSON lets stand in a string.
fn line(value: &Value) -> String {
    let text = format!("{value}\n");
    text.replace('\u{85}', "\\u0085").replace('\u{2028}', "\\u2028").replace('\u{2029}', "\\u2029")
}

pub fn bare(kind: &str) -> String {
    line(&json!({"type": kind}))
}

pub fn error(name: &str, value: String) -> Event {
    Event::Error(Exception { traceback: format!("{name}: {value}\n"), name: name.into(), value })
}

pub fn of(event: Event) -> String {
    line(&match event {
        Event::Started { count } => json!({"type": "number_of_executions", "execution_count": count}),
        Event::Output(stream, text) => json!({
            "type": if stream == Stream::Stdout { "stdout" } else { "stderr" },
            "text": text,
            "timestamp": jiff::Timestamp::now().as_nanosecond() as u64,
        }),
        Event::Rich(rich) => result(rich),
        Event::Error(Exception { name, value, traceback }) => {
            json!({"type": "error", "name": name, "value": value, "traceback": traceback})
        }
        Event::Ended(_) => json!({"type": "end_of_execution"}),
    })
}

fn result(rich: Rich) -> Value {
    let (mut result, mut extra) = (json!({"type": "result", "is_main_result": rich.is_main}), Map::new());
    for (kind, bytes) in rich.forms {
        let field = FIELDS.iter().find(|(known, ..)| *known == kind);
        let guessed = if kind.ends_with("+json") { Form::Json } else { Form::Text };
        let text = || String::from_utf8_lossy(&bytes).into();
        let value = match field.map_or(guessed, |(.., form)| *form) {
            Form::Text => text(),
            Form::Binary => STANDARD.encode(&bytes).into(),
            Form::Json => serde_json::from_slice(&bytes).unwrap_or_else(|_| text()),
        };
        match field {
            Some((_, name, _)) => result[name] = value,
            None => _ = extra.insert(kind, value),
        }
    }
    if !extra.is_empty() {
        result["extra"] = extra.into();
    }
    result
}
