//! The messages that the relay passes between a client and a server; see [`crate::fuzz`].

#![allow(clippy::unwrap_used, reason = "a panic is how a target reports a finding")]

use serde_json::{Value, json};

use super::message::{Frame, Id, Message, OFFERED_TOKEN};
use crate::fuzz_target::Target;

pub(crate) const TARGETS: &[Target] = &[Target { name: "relay", run, samples }];

fn samples() -> Vec<Vec<u8>> {
    let messages = [
        r#"{"jsonrpc":"2.0","id":1.0,"method":"tools/call","params":{"name":"a","_meta":{"progressToken":"\u0074"}}}"#,
        "[{\"id\":\"a\",\"result\":{\"n\":1e400}},\r\n{\"id\":null,\"error\":{\"code\":-1}}]",
        r#"{"method":"notifications/cancelled","params":{"requestId":7,"\ud800":[[]]}}"#,
    ];
    messages.map(Vec::from).into()
}

fn reread(message: &Message) -> Message {
    assert!(!message.as_str().contains(['\n', '\r']));
    let mut frame = Frame::parse(message.as_str()).unwrap();
    assert!(!frame.is_batch);
    frame.messages.remove(0)
}

/// What is passed on is one line, and means to its reader what it meant to us, also after an edit.
fn run(bytes: &[u8]) {
    let messages = match Frame::parse(bytes) {
        Ok(frame) => frame.messages,
        Err(reply) => return assert!(reply["error"]["code"].is_i64()),
    };
    for message in messages {
        let again = reread(&message);
        assert_eq!((again.method(), again.request_id()), (message.method(), message.request_id()));
        assert_eq!((again.response_id(), again.cancels()), (message.response_id(), message.cancels()));
        if let Some(id) = message.request_id() {
            assert_eq!(reread(&Message::error(id, -1, "no")).response_id(), Some(id));
        }

        let mut edited = message.clone().with_id(&Id::from(9));
        edited.set(OFFERED_TOKEN, "token");
        assert_eq!(reread(&edited).string(OFFERED_TOKEN).as_deref(), Some("token"));
        if let Ok(value) = serde_json::from_str::<Value>(edited.as_str()) {
            assert_eq!((&value["id"], value["method"].as_str()), (&json!(9), message.method()));
            assert_eq!(value["params"]["_meta"]["progressToken"], "token");
        }
        edited.remove(OFFERED_TOKEN);
        assert_eq!(reread(&edited).raw(OFFERED_TOKEN), None);
    }
}
