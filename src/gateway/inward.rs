//! Connections from this process to a port of the sandbox.

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::Gateway;
use super::socket_table;
use super::stream::End;
use crate::error::Result;
use crate::guest::wire::{CHUNK, Request};

impl Gateway {
    /// Whether [`Self::connect`] would reach a server that is not for the loopback alone.
    pub async fn listens_on_every_address(&self, port: u16) -> bool {
        socket_table::listens_on_every_address(&self.link, port).await
    }

    /// If nothing listens there, the stream ends at once. Dropping it ends the connection.
    pub fn connect(&self, port: u16) -> Result<DuplexStream> {
        self.refuse_own_port(port)?;
        let End { mut source, sink } = self.link.open(Request::Connect { port })?.into();
        let (ours, theirs) = tokio::io::duplex(2 * CHUNK);
        let (mut reader, mut writer) = tokio::io::split(ours);
        tokio::spawn(async move {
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
        });
        Ok(theirs)
    }
}
