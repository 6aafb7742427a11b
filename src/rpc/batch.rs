//! Batches, which the revision of 2025-03-26 requires. Their requests are served one by one, and the
//! replies go back together.

use std::sync::{Arc, Mutex};

use crate::sync::lock;

struct Batch<Id> {
    waiting: Vec<Id>,
    replies: Vec<String>,
}

/// Those of one client that are not complete.
#[derive(Clone)]
pub(crate) struct Batches<Id>(Arc<Mutex<Vec<Batch<Id>>>>);

impl<Id> Default for Batches<Id> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<Id: PartialEq> Batches<Id> {
    pub fn expect(&self, requests: Vec<Id>) {
        if !requests.is_empty() {
            lock(&self.0).push(Batch { waiting: requests, replies: Vec::new() });
        }
    }

    /// Takes the reply to a request, or `None` if it was cancelled, and returns what is to be sent now.
    pub fn settle(&self, id: &Id, reply: Option<String>) -> Option<String> {
        let mut batches = lock(&self.0);
        let place = |(index, batch): (usize, &Batch<Id>)| {
            Some((index, batch.waiting.iter().position(|it| it == id)?))
        };
        let Some((index, position)) = batches.iter().enumerate().find_map(place) else { return reply };
        batches[index].waiting.swap_remove(position);
        batches[index].replies.extend(reply);
        let replies = batches[index].waiting.is_empty().then(|| batches.swap_remove(index).replies)?;
        (!replies.is_empty()).then(|| format!("[{}]", replies.join(",")))
    }
}
