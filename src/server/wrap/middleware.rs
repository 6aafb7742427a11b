//! Code that stands between a client and a server.

use std::sync::Arc;

use super::Message;
use crate::backend::BoxFuture;

/// What becomes of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It goes on, with any changes that were made to it.
    Pass,
    /// It goes no further. The sender of a request gets an error with this reason, a response is
    /// replaced by such an error, and a notification is dropped.
    Refuse(String),
}

/// Sees, changes or refuses the messages between a client and a [`Server`](super::Server).
///
/// It stands next to the server, so it sees the revision of MCP that the server speaks. Messages on
/// their way to the server meet middleware in the order in which it was added, and those on their way
/// back in the reverse order. While one message is held up, later ones in its direction wait.
///
/// ```
/// use tideyard::wrap::{Message, Middleware, Verdict};
///
/// struct NoSampling;
///
/// impl Middleware for NoSampling {
///     async fn to_client(&self, message: &mut Message, _: Option<&Message>) -> Verdict {
///         match message.method() {
///             Some("sampling/createMessage") => Verdict::Refuse("this server may not use the model".into()),
///             _ => Verdict::Pass,
///         }
///     }
/// }
/// ```
#[allow(unused_variables)]
pub trait Middleware: Send + Sync + 'static {
    /// Judges a message of the client's.
    fn to_server(&self, message: &mut Message) -> impl Future<Output = Verdict> + Send {
        async { Verdict::Pass }
    }

    /// Judges a message of the server's. For a response, `request` is what it answers.
    fn to_client(
        &self,
        message: &mut Message,
        request: Option<&Message>,
    ) -> impl Future<Output = Verdict> + Send {
        async { Verdict::Pass }
    }

    /// Learns of each message that any middleware has refused.
    fn refused(&self, message: &Message, reason: &str) {}
}

/// [`Middleware`] in a form that can be kept in a list.
pub(super) trait Layer: Send + Sync {
    fn judge<'a>(&'a self, message: &'a mut Message, direction: Direction<'a>) -> BoxFuture<'a, Verdict>;
    fn tell(&self, message: &Message, reason: &str);
}

#[derive(Clone, Copy)]
pub(super) enum Direction<'a> {
    ToServer,
    ToClient { request: Option<&'a Message> },
}

impl<T: Middleware> Layer for T {
    fn judge<'a>(&'a self, message: &'a mut Message, direction: Direction<'a>) -> BoxFuture<'a, Verdict> {
        match direction {
            Direction::ToServer => Box::pin(self.to_server(message)),
            Direction::ToClient { request } => Box::pin(self.to_client(message, request)),
        }
    }

    fn tell(&self, message: &Message, reason: &str) {
        self.refused(message, reason);
    }
}

/// From the client's side to the server's.
#[derive(Clone, Default)]
pub(super) struct Chain(pub Vec<Arc<dyn Layer>>);

impl Chain {
    pub async fn judge(&self, message: &mut Message, direction: Direction<'_>) -> Verdict {
        for step in 0..self.0.len() {
            let index = if matches!(direction, Direction::ToServer) { step } else { self.0.len() - 1 - step };
            if let Verdict::Refuse(reason) = self.0[index].judge(message, direction).await {
                self.0.iter().for_each(|layer| layer.tell(message, &reason));
                return Verdict::Refuse(reason);
            }
        }
        Verdict::Pass
    }
}
