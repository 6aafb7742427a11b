//! The filter between a sandbox and the user's ssh agent.
//!
//! The guest listens on a Unix socket, and carries each connection over its stream. Each gets a connection
//! of its own to the agent, since that is what OpenSSH binds to a session.

pub(super) mod request;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use super::Gateway;
use super::stream::End;
use crate::audit::{Audit, Notices, WarningKind};
use crate::error::describe;
use crate::guest::wire::{self, ToHost};
use crate::sync::lock;
use request::{Frame, MAX_MESSAGE_BYTES, Purpose, Request};

/// More wait in the guest's backlog.
const MAX_CONNECTIONS: usize = 32;
/// `SSH_AGENT_FAILURE`, with its length.
const FAILURE: [u8; 5] = [0, 0, 0, 1, 5];

struct Filter {
    agent: PathBuf,
    audit: Audit,
    notices: Notices,
}

impl Gateway {
    /// Call this once the guest has been told to listen. `agent` is the socket on the host.
    pub fn forward_ssh_agent(&self, agent: PathBuf) {
        let (link, audit, notices) =
            (self.link.clone(), self.keeper.audit.clone(), self.keeper.notices.clone());
        let filter = Arc::new(Filter { agent, audit, notices });
        lock(&self.tasks).spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok(mut channel) = link.open(wire::Request::AcceptAgent)
                && let Ok(ToHost::Connected { .. }) = channel.next().await
            {
                let filter = filter.clone();
                connections.spawn(async move { filter.serve(channel.into()).await });
                // A task counts until it is joined, so this waits only while all are still being served.
                if connections.len() == MAX_CONNECTIONS {
                    connections.join_next().await;
                }
            }
        });
    }
}

impl Filter {
    async fn serve(&self, mut client: End) {
        let (mut unread, mut agent) = (Vec::new(), None);
        loop {
            match request::next_frame(&unread) {
                Frame::Incomplete => match client.source.read().await {
                    Ok(bytes) if !bytes.is_empty() => unread.extend(bytes),
                    _ => return client.close().await,
                },
                Frame::TooLong => return self.refuse("a message of more than 256 KiB"),
                Frame::Whole(message) => {
                    let (used, reply) = (4 + message.len(), self.answer(message, &mut agent).await);
                    match reply {
                        Ok(reply) if client.sink.write(&reply).await.is_ok() => drop(unread.drain(..used)),
                        Ok(_) => return,
                        // A new connection would lack this one's binding, so the client's ends with it.
                        Err(error) => return self.warn_unreachable(&error),
                    }
                }
            }
        }
    }

    async fn answer(&self, message: &[u8], agent: &mut Option<UnixStream>) -> io::Result<Vec<u8>> {
        if !self.admits(message) {
            return Ok(FAILURE.into());
        }
        let agent = match agent {
            Some(agent) => agent,
            None => agent.insert(UnixStream::connect(&self.agent).await?),
        };
        agent.write_all(&[&(message.len() as u32).to_be_bytes(), message].concat()).await?;
        // There is no time limit, since the agent may be waiting for the user to touch a key.
        let length = agent.read_u32().await?;
        if length as usize > MAX_MESSAGE_BYTES {
            return Err(io::Error::other("its reply is too long"));
        }
        let mut reply = length.to_be_bytes().to_vec();
        reply.resize(4 + length as usize, 0);
        agent.read_exact(&mut reply[4..]).await?;
        Ok(reply)
    }

    fn admits(&self, message: &[u8]) -> bool {
        let (key, purpose) = match Request::parse(message) {
            Ok(Request::ListKeys | Request::BindSession) => return true,
            Ok(Request::Sign { key, purpose }) => (request::fingerprint(key), purpose),
            // Clients probe for these, and do without.
            Ok(Request::OtherExtension) => return false,
            Err(what) => {
                self.refuse(what);
                return false;
            }
        };
        let (purpose, user) = match purpose {
            Purpose::Login { user } => ("login", Some(String::from_utf8_lossy(user))),
            Purpose::Git => ("git", None),
        };
        self.audit.diagnostics.network(format_args!("asked the ssh agent to sign for {purpose} with {key}"));
        let fields = || json!({"decision": "allowed", "purpose": purpose, "key": key, "user": user});
        let recorded = self.audit.record("ssh_agent", fields);
        recorded.inspect_err(|error| self.notices.add(WarningKind::Audit, &error.to_string())).is_ok()
    }

    fn refuse(&self, what: &str) {
        // It is refused whether or not that can be recorded.
        let _ = self.audit.record("ssh_agent", || json!({"decision": "denied", "reason": what}));
        let message = format!(
            "the ssh agent was not given {what}; --ssh-agent only lists keys, and signs ssh logins and git's \
             commits and tags, so do that on the host"
        );
        self.notices.add(WarningKind::Network, &message);
    }

    fn warn_unreachable(&self, error: &io::Error) {
        let message = format!(
            "the ssh agent at {} did not answer: {}; check `ssh-add -l` on the host",
            self.agent.display(),
            describe(error)
        );
        self.notices.add(WarningKind::Network, &message);
    }
}
