//! Connections between this process and a port of the sandbox.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::Gateway;
use super::socket_table;
use super::stream::End;
use crate::error::Result;
use crate::guest::wire::{CHUNK, Request, ToHost};
use crate::link::Channel;
use crate::sync::lock;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

impl Gateway {
    /// Whether [`Self::connect`] would reach a server that is not for the loopback alone.
    pub async fn listens_on_every_address(&self, port: u16) -> bool {
        socket_table::listens_on_every_address(&self.link, port).await
    }

    /// If nothing listens there, the stream ends at once. Dropping it ends the connection.
    pub fn connect(&self, port: u16) -> Result<DuplexStream> {
        self.refuse_own_port(port)?;
        let (stream, copying) = as_stream(self.link.open(Request::Connect { port })?);
        tokio::spawn(copying);
        Ok(stream)
    }

    /// Listens on a port of the sandbox's loopback, ahead of any later command, unless that port is in use.
    /// Connections take turns, each for a short time, so a sandbox cannot make this process hold many.
    pub fn answer_inside<A>(&self, port: u16, answer: impl Fn(DuplexStream) -> A + Send + 'static)
    where
        A: Future<Output = ()> + Send + 'static,
    {
        // Without a network of its own, its loopback is the host's.
        if self.is_absent || self.refuse_own_port(port).is_err() {
            return;
        }
        let link = self.link.clone();
        let mut next = link.open(Request::Accept { port });
        lock(&self.tasks).spawn(async move {
            while let Ok(mut channel) = next {
                let Ok(ToHost::Connected { .. }) = channel.next().await else { return };
                let (stream, copying) = as_stream(channel);
                let answered = futures_util::future::join(answer(stream), copying);
                let _ = tokio::time::timeout(ANSWER_TIMEOUT, answered).await;
                next = link.open(Request::Accept { port });
            }
        });
    }
}

/// Bytes flow while the future is polled. That ends with the connection, or soon after the stream is dropped.
fn as_stream(channel: Channel) -> (DuplexStream, impl Future<Output = ()>) {
    let End { mut source, sink } = channel.into();
    let (ours, theirs) = tokio::io::duplex(2 * CHUNK);
    let (mut reader, mut writer) = tokio::io::split(ours);
    let copying = async move {
        let inward = async {
            let mut bytes = Vec::new();
            while let Ok(1..) = (&mut reader).take(CHUNK as u64).read_buf(&mut bytes).await {
                // A server may answer without reading all of a request.
                let _ = sink.write(&bytes).await;
                bytes.clear();
                bytes.reserve(CHUNK);
            }
            sink.finish();
        };
        let outward = async {
            while let Ok(bytes) = source.read().await
                && !bytes.is_empty()
                && writer.write_all(&bytes).await.is_ok()
            {}
            let _ = writer.shutdown().await;
        };
        tokio::pin!(inward, outward);
        tokio::select! {
            () = &mut inward => drop(tokio::time::timeout(super::DRAIN_TIMEOUT, outward).await),
            () = &mut outward => inward.await,
        }
    };
    (theirs, copying)
}
