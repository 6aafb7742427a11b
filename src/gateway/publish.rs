//! Makes ports of the sandbox reachable on the host's loopback.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use tokio::net::TcpSocket;

use super::connections::MAX_CONNECTIONS;
use super::socket_table::{Ports, TableSource};
use super::{Gateway, accept, relay, stream};
use crate::error::{Error, ErrorCode, Result};
use crate::guest::wire::Request;
use crate::policy::network::Publication;
use crate::sync::lock;

const MAX_PUBLISHED: usize = 64;

impl Gateway {
    /// Returns the host's port.
    pub fn publish(&self, Publication { host_port, port }: Publication) -> Result<u16> {
        if self.is_absent {
            return Err(ErrorCode::Unsupported.because(
                "at this level of --isolation the sandbox has no network, and so no port to expose",
            ));
        }
        let mut published = lock(&self.published);
        if let Some(known) = published.get(&port).filter(|known| host_port == 0 || host_port == **known) {
            return Ok(*known);
        }
        self.refuse_own_port(port)?;
        if published.len() >= MAX_PUBLISHED {
            return Err(ErrorCode::LimitReached
                .because(format!("{MAX_PUBLISHED} ports are exposed already; reuse one")));
        }
        let bind = || {
            let socket = TcpSocket::new_v4()?;
            socket.set_reuseaddr(true)?;
            stream::forgo_pacing(&socket);
            socket.bind((Ipv4Addr::LOCALHOST, host_port).into())?;
            io::Result::Ok((socket.local_addr()?.port(), Arc::new(socket.listen(MAX_CONNECTIONS as u32)?)))
        };
        let (bound, listener) = bind().map_err(|error| {
            Error::io(format!("publish port {port} on the host's port {host_port}"), error)
                .advise(format!("--publish 0:{port} picks a free one"))
        })?;
        let link = self.link.clone();
        self.listen(
            TableSource::Host,
            move || {
                let accepted = accept(listener.clone());
                async move {
                    let (socket, client) = accepted.await;
                    Some((socket, Ports { local: client.port(), remote: bound }))
                }
            },
            move |socket, connection, sent| {
                let channel = link.open(Request::Connect { port });
                async move {
                    if let (Ok(channel), Some(client)) = (channel, stream::Client::Socket(socket).into_end())
                    {
                        relay::inbound([channel.into(), client], &connection, sent).await;
                    }
                }
            },
        );
        published.insert(port, bound);
        Ok(bound)
    }

    /// The sandbox's ports, each with its URL on the host.
    pub fn published(&self) -> impl Iterator<Item = (u16, String)> {
        lock(&self.published)
            .clone()
            .into_iter()
            .map(|(port, on_host)| (port, format!("http://127.0.0.1:{on_host}")))
    }
}
