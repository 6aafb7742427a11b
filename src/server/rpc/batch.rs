//! Batches, which the revision of 2025-03-26 requires. Their requests are served one by one, and the
//! replies go back together.

use std::fmt::Display;
use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::framing::{INVALID_REQUEST, MAX_MESSAGE_BYTES, error_reply};
use crate::sync::lock;

pub(crate) const MAX_BATCH: usize = 1024;
const NO_ROOM: &str = "the request was served, but the replies to its batch are longer than the limit of 64 MiB; \
                       send fewer requests in a batch";

/// The reply to a batch that is empty or too long.
pub(crate) fn wrong_length() -> Value {
    error_reply(Value::Null, INVALID_REQUEST, "a batch holds from 1 to 1024 messages")
}

struct Batch<Id> {
    waiting: Vec<Id>,
    /// Each after a comma.
    replies: String,
}

/// Those of one client that are not complete.
#[derive(Clone)]
pub(crate) struct Batches<Id>(Arc<Mutex<Vec<Batch<Id>>>>);

impl<Id> Default for Batches<Id> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

/// An id displays as JSON.
impl<Id: PartialEq + Display> Batches<Id> {
    pub fn expect(&self, requests: Vec<Id>) {
        if !requests.is_empty() {
            lock(&self.0).push(Batch { waiting: requests, replies: String::new() });
        }
    }

    /// Takes the reply to a request, or `None` if it was cancelled, and returns what is to be sent now.
    pub fn settle(&self, id: &Id, reply: Option<String>) -> Option<String> {
        let mut batches = lock(&self.0);
        let place = |(index, batch): (usize, &Batch<Id>)| {
            Some((index, batch.waiting.iter().position(|it| it == id)?))
        };
        let Some((index, position)) = batches.iter().enumerate().find_map(place) else { return reply };
        let Batch { waiting, replies } = &mut batches[index];
        waiting.swap_remove(position);
        match reply {
            Some(reply) if replies.len() + reply.len() <= MAX_MESSAGE_BYTES => replies.extend([",", &reply]),
            Some(_) => {
                let error = &error_reply(Value::Null, INVALID_REQUEST, NO_ROOM)["error"];
                *replies += &format!(r#",{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#);
            }
            None => {}
        }
        let mut replies =
            waiting.is_empty().then(|| batches.swap_remove(index).replies).filter(|it| !it.is_empty())?;
        replies.replace_range(..1, "[");
        Some(replies + "]")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_that_no_longer_fits_becomes_an_error() {
        let batches = Batches::default();
        batches.expect(vec![1, 2]);
        assert_eq!(batches.settle(&1, Some("true".into())), None);
        let replies = batches.settle(&2, Some(" ".repeat(MAX_MESSAGE_BYTES))).unwrap();
        let replies: Value = serde_json::from_str(&replies).unwrap();
        assert!(replies[0] == true && replies[1]["id"] == 2 && replies[1]["error"]["message"] == NO_ROOM);
    }
}
