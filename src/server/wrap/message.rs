//! One JSON-RPC message, kept as its sender wrote it.

use std::fmt;
use std::sync::Arc;

use serde_json::{Value, json};

use super::json;
use crate::json_limit::nests_deeper;
use crate::server::rpc::batch::{self, MAX_BATCH};
use crate::server::rpc::framing::{
    BYTE_ORDER_MARK, INVALID_REQUEST, MAX_DEPTH, PARSE_ERROR, TOO_DEEP, error_reply,
};

pub(super) const METHOD_NOT_FOUND: i32 = -32601;
pub(super) const INVALID_PARAMS: i32 = -32602;
pub(super) const INTERNAL_ERROR: i32 = -32603;
pub(super) const CANCELLED: &str = "notifications/cancelled";
pub(super) const LOG_MESSAGE: &str = "notifications/message";
pub(super) const PROGRESS: &str = "notifications/progress";
/// Where a request has its progress token, and where a report has it.
pub(super) const OFFERED_TOKEN: &[&str] = &["params", "_meta", "progressToken"];
pub(super) const REPORTED_TOKEN: &[&str] = &["params", "progressToken"];
pub(super) const CANCELLED_ID: &[&str] = &["params", "requestId"];

const ENVELOPE: &[&str] = &["id", "method", "params", "result", "error"];

/// A request's id or a progress token, as JSON. `1` and `"1"` differ.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Id(Box<str>);

impl Id {
    /// One spelling for each value, since a peer may spell it differently in its answer.
    fn read(json: &str) -> Option<Self> {
        let whole = json.strip_suffix(".0").unwrap_or(json);
        let number = || json.starts_with(|it: char| it == '-' || it.is_ascii_digit()).then(|| whole.into());
        json::string(json).map(|text| json::quote(&text).into()).or_else(number).map(Self)
    }

    pub fn as_json(&self) -> &str {
        &self.0
    }

    pub fn number(&self) -> Option<u64> {
        self.0.parse().ok()
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl From<u64> for Id {
    fn from(number: u64) -> Self {
        Self(number.to_string().into())
    }
}

/// A JSON-RPC request, notification or response. What is not changed is passed on as it was written.
///
/// A path names a member of each object on the way, and an index into each array:
/// `["result", "content", "0", "text"]`.
#[derive(Clone)]
pub struct Message {
    text: Arc<String>,
    id: Option<Id>,
    method: Option<String>,
}

/// What one line or one body held.
pub(super) struct Frame {
    pub messages: Vec<Message>,
    pub is_batch: bool,
}

impl Frame {
    /// Fails with the reply to it.
    pub fn parse(bytes: impl AsRef<[u8]>) -> Result<Self, Value> {
        let bytes = bytes.as_ref();
        let text = str::from_utf8(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes)).map_err(not_json)?;
        if !text.trim_start().starts_with('[') {
            return Ok(Self { messages: vec![Message::parse(text)?], is_batch: false });
        }
        let mut items = Vec::new();
        json::items(text, |item| items.extend((items.len() <= MAX_BATCH).then_some(item)))
            .map_err(not_json)?;
        if items.is_empty() || items.len() > MAX_BATCH {
            return Err(batch::wrong_length());
        }
        let messages = items.into_iter().map(Message::parse);
        Ok(Self { messages: messages.collect::<Result<_, _>>()?, is_batch: true })
    }
}

fn not_json(cause: impl fmt::Display) -> Value {
    error_reply(Value::Null, PARSE_ERROR, &format!("the message is not valid JSON: {cause}"))
}

impl Message {
    fn parse(text: &str) -> Result<Self, Value> {
        let (mut id, mut method, mut is_response, mut is_versioned) = (None, None, false, false);
        let (mut watch, mut ambiguous) = (json::Ambiguity::default(), false);
        let outcome = json::members(text, |key, value| {
            ambiguous |= watch.arises(key, ENVELOPE);
            match key {
                "id" => id = Some(value),
                "method" => method = Some(value),
                "result" | "error" => is_response = true,
                "jsonrpc" => is_versioned = true,
                _ => {}
            }
        });
        if let Some(error) = outcome.err().filter(|error| !error.is_data()) {
            return Err(not_json(error));
        }
        let (usable_id, name) = (id.and_then(Id::read), method.and_then(json::string).map(String::from));
        let is_valid = match method {
            Some(_) => name.is_some() && usable_id.is_some() == id.is_some() && !is_response,
            None => is_response && (id.is_some() || is_versioned),
        };
        let fault = if ambiguous {
            "the message names `id`, `method`, `params`, `result` or `error` twice, or not in lower case"
        } else if !is_valid {
            "not a JSON-RPC message: it needs a `method`, a `result` or an `error`, and an `id` must be a \
             string or a number"
        } else if nests_deeper(text.as_bytes(), MAX_DEPTH) {
            TOO_DEEP
        } else {
            // In valid JSON these can only be spacing, but a reader of lines would start a new message.
            let text = match memchr::memchr2(b'\n', b'\r', text.as_bytes()) {
                Some(_) => text.trim().replace(['\n', '\r'], " "),
                None => text.to_owned(),
            };
            return Ok(Self { text: text.into(), id: usable_id, method: name });
        };
        let id = usable_id.and_then(|id| serde_json::from_str(id.as_json()).ok());
        Err(error_reply(id.unwrap_or_default(), INVALID_REQUEST, fault))
    }

    fn from_text(text: String) -> Self {
        let id = json::find(&text, &["id"]).and_then(Id::read);
        let method = json::find(&text, &["method"]).and_then(json::string).map(String::from);
        Self { text: text.into(), id, method }
    }

    /// A message of our own.
    pub(super) fn new(value: Value) -> Self {
        Self::from_text(value.to_string())
    }

    pub(super) fn call(method: &str, params: Value) -> Self {
        Self::new(json!({"jsonrpc": "2.0", "method": method, "params": params}))
    }

    pub(super) fn result(id: &Id, result: impl fmt::Display) -> Self {
        Self::from_text(format!(r#"{{"jsonrpc":"2.0","id":{},"result":{result}}}"#, id.as_json()))
    }

    pub(super) fn error(id: &Id, code: i32, reason: &str) -> Self {
        Self::new(error_reply(Value::Null, code, reason)).with_id(id)
    }

    /// The method of a request or a notification. A response has none.
    pub fn method(&self) -> Option<&str> {
        self.method.as_deref()
    }

    /// Whether its sender waits for a response.
    pub fn is_request(&self) -> bool {
        self.request_id().is_some()
    }

    /// The value at a path.
    pub fn get(&self, path: &[&str]) -> Option<Value> {
        serde_json::from_str(self.raw(path)?).ok()
    }

    /// Puts a value at a path, and makes the objects on the way, in place of whatever else is there. An
    /// index past the end of an array adds an item.
    pub fn set(&mut self, path: &[&str], value: impl Into<Value>) {
        self.edit(path, Some(&value.into().to_string()));
    }

    /// Removes what is at a path.
    pub fn remove(&mut self, path: &[&str]) {
        if self.raw(path).is_some() {
            self.edit(path, None);
        }
    }

    /// All of it, as one line of JSON.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub(super) fn into_string(self) -> String {
        Arc::unwrap_or_clone(self.text)
    }

    pub(super) fn request_id(&self) -> Option<&Id> {
        self.id.as_ref().filter(|_| self.method.is_some())
    }

    pub(super) fn response_id(&self) -> Option<&Id> {
        self.id.as_ref().filter(|_| self.method.is_none())
    }

    /// The request that this notification cancels.
    pub(super) fn cancels(&self) -> Option<Id> {
        (self.method() == Some(CANCELLED)).then(|| self.id_at(CANCELLED_ID))?
    }

    pub(super) fn raw(&self, path: &[&str]) -> Option<&str> {
        json::find(&self.text, path)
    }

    pub(super) fn string(&self, path: &[&str]) -> Option<String> {
        json::string(self.raw(path)?).map(String::from)
    }

    pub(super) fn id_at(&self, path: &[&str]) -> Option<Id> {
        Id::read(self.raw(path)?)
    }

    pub(super) fn error_code(&self) -> Option<i32> {
        self.raw(&["error", "code"])?.parse().ok()
    }

    pub(super) fn edit(&mut self, path: &[&str], json: Option<&str>) {
        let text = json::edit(&self.text, path, json);
        match path.first() {
            None | Some(&"id" | &"method") => *self = Self::from_text(text),
            _ => self.text = text.into(),
        }
    }

    pub(super) fn with(mut self, path: &[&str], json: &str) -> Self {
        self.edit(path, Some(json));
        self
    }

    pub(super) fn with_id(mut self, id: &Id) -> Self {
        (self.text, self.id) = (json::edit(&self.text, &["id"], Some(id.as_json())).into(), Some(id.clone()));
        self
    }
}

impl fmt::Debug for Message {
    /// Shows no parameters, since those may be secrets.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message").field("id", &self.id).field("method", &self.method).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Message, Value> {
        Frame::parse(text).map(|mut frame| frame.messages.remove(0))
    }

    #[test]
    fn a_message_stays_one_line() {
        let message = parse("{\"id\":1,\"method\":\"a\",\"params\":\r{\"method\":\"b\"}\n}\r\n").unwrap();
        assert_eq!(message.as_str(), r#"{"id":1,"method":"a","params": {"method":"b"} }"#);
    }

    #[test]
    fn ids_are_compared_by_value_and_type() {
        let id = |json| Id::read(json).unwrap();
        assert_eq!((id(r#""\u0061""#), id("1.0")), (id(r#""a""#), id("1")));
        assert_ne!(id("1"), id(r#""1""#));
        assert_eq!(id("123456789012345678901234567890").as_json(), "123456789012345678901234567890");
    }

    #[test]
    fn what_is_no_message_is_answered() {
        for text in ["7", "[]", "{}", r#"{"id":[],"method":"a"}"#, r#"{"id":1,"result":{},"Method":"a"}"#] {
            assert_eq!(parse(text).unwrap_err()["error"]["code"], INVALID_REQUEST, "{text}");
        }
        assert_eq!(parse("Server started").unwrap_err()["error"]["code"], PARSE_ERROR);
    }
}
