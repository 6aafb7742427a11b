//! A cell's events as the lines of JSON that the SDKs read.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Write};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;
use serde_json::json;
use serde_json::ser::Formatter;
use serde_json::value::RawValue;

use crate::sandbox::Stream;
use crate::session::interpreter::{Event, Exception, Rich};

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

/// Writes JSON in which no reader of lines finds a line's end.
struct OneLine;

impl Formatter for OneLine {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, writer: &mut W, text: &str) -> io::Result<()> {
        let mut written = 0;
        // The Python SDK splits lines at the last three too.
        for (at, end) in text.match_indices(['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}']) {
            writer.write_all(&text.as_bytes()[written..at])?;
            written = at + end.len();
            // Only between values can the first two stand as they are.
            for character in end.chars().filter(|it| !it.is_ascii()) {
                write!(writer, "\\u{:04x}", u32::from(character))?;
            }
        }
        writer.write_all(&text.as_bytes()[written..])
    }

    fn write_raw_fragment<W: ?Sized + Write>(&mut self, writer: &mut W, json: &str) -> io::Result<()> {
        self.write_string_fragment(writer, json)
    }
}

fn line(value: &impl Serialize) -> String {
    let mut line = Vec::new();
    let _ = value.serialize(&mut serde_json::Serializer::with_formatter(&mut line, OneLine));
    line.push(b'\n');
    String::from_utf8(line).unwrap_or_default()
}

pub fn marker(kind: &str) -> String {
    line(&json!({"type": kind}))
}

pub fn error(name: &str, value: String) -> Event {
    Event::Error(Exception::plain(name, value))
}

pub fn of(event: Event) -> String {
    line(&match event {
        Event::Started { count } => json!({"type": "number_of_executions", "execution_count": count}),
        Event::Output(stream, text) => json!({
            "type": if stream == Stream::Stdout { "stdout" } else { "stderr" },
            "text": text,
            "timestamp": jiff::Timestamp::now().as_nanosecond() as u64,
        }),
        Event::Rich(rich) => return result(rich),
        Event::Error(Exception { name, value, traceback }) => {
            json!({"type": "error", "name": name, "value": value, "traceback": traceback})
        }
        Event::Ended(_) => json!({"type": "end_of_execution"}),
    })
}

#[derive(Serialize)]
#[serde(untagged)]
enum Field<'a> {
    Flag(bool),
    Text(Cow<'a, str>),
    Json(&'a RawValue),
    Others(BTreeMap<&'a str, Field<'a>>),
}

/// JSON from the cell is checked and passed on as it is, since a tree of it could be many times its size.
fn result(rich: Rich) -> String {
    let (mut fields, mut extra) = (BTreeMap::new(), BTreeMap::new());
    for (kind, bytes) in &rich.forms {
        let field = FIELDS.iter().find(|(known, ..)| known == kind);
        let guessed = if kind.ends_with("+json") { Form::Json } else { Form::Text };
        let text = || Field::Text(String::from_utf8_lossy(bytes));
        let value = match field.map_or(guessed, |(.., form)| *form) {
            Form::Text => text(),
            Form::Binary => Field::Text(STANDARD.encode(bytes).into()),
            Form::Json => serde_json::from_slice(bytes).map_or_else(|_| text(), Field::Json),
        };
        match field {
            Some((_, name, _)) => fields.insert(*name, value),
            None => extra.insert(kind.as_str(), value),
        };
    }
    fields.insert("type", Field::Text("result".into()));
    fields.insert("is_main_result", Field::Flag(rich.is_main));
    fields.extend((!extra.is_empty()).then_some(("extra", Field::Others(extra))));
    line(&fields)
}
