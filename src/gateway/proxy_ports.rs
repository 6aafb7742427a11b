//! Where the connections to a sandbox's proxy ports come from.
//!
//! On the host's own kernel, the gateway holds the listeners, and so gets real sockets that it can splice. On another
//! kernel the guest accepts, and carries each connection over its stream.

use std::collections::BTreeMap;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use tokio::net::TcpListener;
use tokio::sync::OnceCell;

use super::socket_table::Ports;
use super::stream::{self, Client};
use crate::guest::wire::{Request, ToHost};
use crate::link::Link;
use crate::sync::lock;

type Listeners = BTreeMap<u16, Arc<TcpListener>>;

pub(super) struct ProxyPorts {
    link: Link,
    /// Those that the back end has made. The guest is not told of these ports.
    made: Listeners,
    /// Where the guest sends those that it makes, until they have been taken from there.
    handover: Mutex<Option<UnixListener>>,
    handed: OnceCell<Listeners>,
}

impl ProxyPorts {
    pub fn new(
        link: &Link,
        made: Vec<std::net::TcpListener>,
        handover: Option<UnixListener>,
    ) -> io::Result<Self> {
        let made = made.into_iter().map(register).collect::<io::Result<Listeners>>()?;
        Ok(Self { link: link.clone(), made, handover: handover.into(), handed: OnceCell::new() })
    }

    pub fn is_made(&self, port: u16) -> bool {
        self.made.contains_key(&port)
    }

    /// `None` once the guest has ended.
    pub async fn accept(self: Arc<Self>, port: u16) -> Option<(Client, Ports)> {
        let handed = self.handed.get_or_init(|| self.take_over()).await;
        if let Some(listener) = self.made.get(&port).or(handed.get(&port)).cloned() {
            let (socket, client) = super::accept(listener).await;
            return Some((Client::Socket(socket), Ports { local: client.port(), remote: port }));
        }
        // If a listener was lost on its way here, this makes the guest listen again.
        let mut channel = self.link.open(Request::Accept { port }).ok()?;
        let ToHost::Connected { client_port } = channel.next().await.ok()? else { return None };
        Some((Client::Guest(channel), Ports { local: client_port, remote: port }))
    }

    /// Only the first connection is read. That is the guest's, which it makes before anything else has run.
    async fn take_over(&self) -> Listeners {
        let Some(handover) = lock(&self.handover).take() else { return Listeners::new() };
        // The guest answers only after its set-up.
        if let Ok(mut ping) = self.link.open(Request::Ping) {
            let _ = ping.next().await;
        }
        let Ok((guest, _)) = handover.set_nonblocking(true).and_then(|()| handover.accept()) else {
            return Listeners::new();
        };
        std::iter::from_fn(|| receive(&guest)).filter_map(|listener| register(listener).ok()).collect()
    }
}

fn receive(guest: &UnixStream) -> Option<std::net::TcpListener> {
    let (mut body, mut space) = ([0], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    rustix::net::recvmsg(guest, &mut [IoSliceMut::new(&mut body)], &mut control, flags).ok()?;
    let Some(RecvAncillaryMessage::ScmRights(mut sent)) = control.drain().next() else { return None };
    let listener = sent.next()?;
    Some(listener.into())
}

fn register(listener: std::net::TcpListener) -> io::Result<(u16, Arc<TcpListener>)> {
    let port = listener.local_addr()?.port();
    listener.set_nonblocking(true)?;
    stream::forgo_pacing(&listener);
    Ok((port, Arc::new(TcpListener::from_std(listener)?)))
}
