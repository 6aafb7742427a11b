//! Cuts a byte stream into JSON-RPC messages, and answers what is too long, too deep or not JSON.

use std::io;

use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::json_limit::{TOO_MANY_VALUES, has_too_many_values, nests_deeper};

pub(crate) const MAX_MESSAGE_BYTES: usize = 64 << 20;
pub(crate) const MAX_DEPTH: usize = 128;
pub(crate) const PARSE_ERROR: i32 = -32700;
pub(crate) const INVALID_REQUEST: i32 = -32600;
pub(crate) const TOO_DEEP: &str = "the message nests deeper than the limit of 128 levels";
pub(crate) const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub(crate) fn error_reply(id: Value, code: i32, message: &str) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}})
}

pub(crate) fn too_long(id: Value) -> Value {
    error_reply(id, INVALID_REQUEST, "the message is longer than the limit of 64 MiB; send less at a time")
}

/// A message, or the reply to it.
pub(crate) fn parse(bytes: &[u8]) -> Result<Value, Value> {
    if has_too_many_values(bytes) {
        let limit = if nests_deeper(bytes, MAX_DEPTH) { TOO_DEEP } else { TOO_MANY_VALUES };
        return Err(error_reply(outline(bytes).id, INVALID_REQUEST, limit));
    }
    serde_json::from_slice(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes)).map_err(|error| {
        // Skipping over JSON has no depth limit, and lets lone surrogates pass.
        let id = serde_json::from_slice::<IgnoredAny>(bytes).map_or(Value::Null, |_| outline(bytes).id);
        if error.to_string().starts_with("recursion limit") {
            return error_reply(id, INVALID_REQUEST, TOO_DEEP);
        }
        error_reply(id, PARSE_ERROR, &format!("the message is not valid JSON: {error}"))
    })
}

/// What is known of a message that is too long to keep, or cannot be parsed.
pub(crate) struct Outline {
    pub id: Value,
    pub has_method: bool,
}

pub(crate) fn outline(bytes: &[u8]) -> Outline {
    let mut finder = IdFinder::default();
    finder.feed(bytes);
    finder.outline()
}

/// The next line that is not blank, or `None` at the end of the stream.
pub(crate) async fn read_line(
    input: &mut (impl AsyncBufRead + Unpin),
) -> io::Result<Option<Result<Vec<u8>, Outline>>> {
    let (mut line, mut overflow) = (Vec::new(), None::<IdFinder>);
    loop {
        let available = input.fill_buf().await?;
        let (newline, ended) = (memchr::memchr(b'\n', available), available.is_empty());
        let piece = &available[..newline.unwrap_or(available.len())];
        if overflow.is_none() && line.len() + piece.len() > MAX_MESSAGE_BYTES {
            overflow.insert(IdFinder::default()).feed(&std::mem::take(&mut line));
        }
        match &mut overflow {
            Some(finder) => finder.feed(piece),
            None => line.extend_from_slice(piece),
        }
        let used = piece.len() + usize::from(newline.is_some());
        input.consume(used);
        match overflow {
            _ if newline.is_none() && !ended => {}
            Some(finder) => return Ok(Some(Err(finder.outline()))),
            None if !line.trim_ascii().is_empty() => return Ok(Some(Ok(line))),
            None if ended => return Ok(None),
            None => line.clear(),
        }
    }
}

/// The same from a client, which may also end its stream by leaving.
pub(crate) async fn read_from_client(
    input: &mut (impl AsyncBufRead + Unpin),
) -> crate::error::Result<Option<Result<Vec<u8>, Outline>>> {
    read_line(input).await.or_else(|error| unless_left("read from the client", error).map(|()| None))
}

/// Writes each message as a line, until there are no more or the stream is closed.
pub(crate) async fn write_lines(
    mut lines: mpsc::Receiver<String>,
    mut output: impl AsyncWrite + Unpin,
) -> crate::error::Result<()> {
    let write = async {
        while let Some(line) = lines.recv().await {
            output.write_all((line + "\n").as_bytes()).await?;
            output.flush().await?;
        }
        Ok(())
    };
    write.await.or_else(|error| unless_left("write to the client", error))
}

/// A client that has left is the usual end of its streams. Any other failure has lost a message.
fn unless_left(attempt: &str, error: io::Error) -> crate::error::Result<()> {
    match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Ok(()),
        _ => Err(crate::error::Error::io(attempt, error)),
    }
}

/// Picks the id out of a message that cannot be kept, so that its sender is not left waiting.
#[derive(Default)]
struct IdFinder {
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The start of the current member of the outermost object.
    member: Vec<u8>,
    id: Option<Value>,
    has_method: bool,
}

impl IdFinder {
    fn feed(&mut self, bytes: &[u8]) {
        const MAX_MEMBER_BYTES: usize = 1024;
        for byte in bytes {
            match byte {
                _ if self.escaped => self.escaped = false,
                b'\\' => self.escaped = self.in_string,
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => {}
                b'{' if self.depth == 0 => {
                    self.depth = 1;
                    continue;
                }
                b',' | b'}' if self.depth == 1 => {
                    let member = [b"{", &std::mem::take(&mut self.member)[..], b"}"].concat();
                    let member = serde_json::from_slice::<Value>(&member).unwrap_or_default();
                    self.id = member.get("id").cloned().or(self.id.take());
                    self.has_method |= member.get("method").is_some();
                    continue;
                }
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            if self.member.len() < MAX_MEMBER_BYTES {
                self.member.push(*byte);
            }
        }
    }

    fn outline(self) -> Outline {
        let id = self.id.filter(|id| id.is_string() || id.is_number()).unwrap_or_default();
        Outline { id, has_method: self.has_method }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_message_is_answered_under_its_own_id_wherever_that_stands() {
        let deep = format!("{}{}", "[".repeat(200), "]".repeat(200));
        let message =
            format!(r#"{{"params": {{"id": 1, "text": "\\\",\"id\":2}}", "deep": {deep}}}, "id": "mine"}}"#);
        let reply = parse(message.as_bytes()).unwrap_err();
        assert_eq!((&reply["id"], &reply["error"]["code"]), (&json!("mine"), &json!(INVALID_REQUEST)));
        assert_eq!(parse(br#"{"id": 3, "text": "\ud800"}"#).unwrap_err()["id"], 3);
        assert_eq!(parse(br#"{"id": 3, "#).unwrap_err()["id"], Value::Null);
    }
}
