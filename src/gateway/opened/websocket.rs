//! Carries a WebSocket after its handshake, and scrubs the server's messages.

use std::sync::Arc;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::scrub::{Needles, Scrubber};
use crate::guest::wire::CHUNK;

const FIN: u8 = 0x80;
const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const BINARY: u8 = 2;
/// A longer frame goes on in fragments, so that it need not be in memory as a whole.
const MAX_FRAME_BYTES: u64 = 1 << 20;

/// The error says what the server sent that could not be scrubbed.
pub(super) async fn relay(
    client: OnUpgrade,
    server: OnUpgrade,
    needles: Arc<Needles>,
) -> Result<(), &'static str> {
    let (Ok(client), Ok(server)) = (client.await, server.await) else { return Ok(()) };
    let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(client));
    let (mut from_server, mut to_server) = tokio::io::split(TokioIo::new(server));
    let outward = async {
        let _ = tokio::io::copy(&mut from_client, &mut to_server).await;
        let _ = to_server.shutdown().await;
        std::future::pending().await
    };
    let inward = async {
        let mut frames = (!needles.is_empty()).then(|| Frames::new(needles));
        let mut bytes = Vec::with_capacity(CHUNK);
        while let Ok(1..) = from_server.read_buf(&mut bytes).await {
            let scrubbed = frames.as_mut().map(|frames| frames.push(&bytes)).transpose()?;
            let written = to_client.write_all(scrubbed.as_ref().unwrap_or(&bytes)).await;
            if written.is_err() || to_client.flush().await.is_err() {
                break;
            }
            bytes.clear();
        }
        let _ = to_client.shutdown().await;
        Ok(())
    };
    tokio::select! { outcome = inward => outcome, outcome = outward => outcome }
}

/// Reads a server's frames, and writes them anew. It does no I/O.
pub(super) struct Frames {
    needles: Arc<Needles>,
    unread: Vec<u8>,
    /// The first byte of the frame that is being read, and how much of its payload is still to come.
    frame: Option<(u8, u64)>,
    /// Present from a message's first frame to its last.
    message: Option<Scrubber>,
}

impl Frames {
    pub fn new(needles: Arc<Needles>) -> Self {
        Self { needles, unread: Vec::new(), frame: None, message: None }
    }

    pub fn push(&mut self, bytes: &[u8]) -> Result<Vec<u8>, &'static str> {
        let mut unread = std::mem::take(&mut self.unread);
        unread.extend_from_slice(bytes);
        let (mut rest, mut out) = (&unread[..], Vec::new());
        loop {
            if self.frame.is_none() {
                self.frame = read_header(&mut rest)?;
            }
            let Some((first, left)) = self.frame else { break };
            let Some(payload) = rest.split_off(..left.min(MAX_FRAME_BYTES) as usize) else { break };
            let left = left - payload.len() as u64;
            self.frame = (left > 0).then_some(((first & FIN) | CONTINUATION, left));
            let first = if left > 0 { first & !FIN } else { first };
            write_frame(first, &self.scrub(first, payload)?, &mut out);
        }
        let used = unread.len() - rest.len();
        unread.drain(..used);
        self.unread = unread;
        Ok(out)
    }

    fn scrub(&mut self, first: u8, payload: &[u8]) -> Result<hyper::body::Bytes, &'static str> {
        let (opcode, is_last, payload) = (first & !FIN, first & FIN != 0, payload.to_vec().into());
        let mut scrubber = match (opcode, self.message.take_if(|_| opcode <= BINARY)) {
            (CONTINUATION, Some(message)) => message,
            (TEXT | BINARY, None) => Scrubber::new(self.needles.clone(), opcode == BINARY),
            (CONTINUATION..=BINARY, _) => return Err("fragments out of order"),
            _ => return Ok(Scrubber::new(self.needles.clone(), true).push(payload, true)),
        };
        let scrubbed = scrubber.push(payload, is_last);
        self.message = (!is_last).then_some(scrubber);
        Ok(scrubbed)
    }
}

/// Takes a frame's first byte and its length, once all of its header has come.
fn read_header(bytes: &mut &[u8]) -> Result<Option<(u8, u64)>, &'static str> {
    let [first, second, ref rest @ ..] = **bytes else { return Ok(None) };
    let width = match (first & !FIN, second) {
        (8..=10, 0..=125) if first & FIN != 0 => 0,
        (CONTINUATION..=BINARY, 0..=125) => 0,
        (CONTINUATION..=BINARY, 126) => 2,
        (CONTINUATION..=BINARY, 127) => 8,
        _ => return Err("a frame that is compressed, masked or malformed"),
    };
    let Some((digits, rest)) = rest.split_at_checked(width) else { return Ok(None) };
    *bytes = rest;
    let length = digits.iter().fold(0, |length, byte| length << 8 | u64::from(*byte));
    Ok(Some((first, if width == 0 { second.into() } else { length })))
}

pub(super) fn write_frame(first: u8, payload: &[u8], out: &mut Vec<u8>) {
    let length = (payload.len() as u64).to_be_bytes();
    let (second, digits) = match payload.len() {
        0..=125 => (length[7], &[][..]),
        126..=0xffff => (126, &length[6..]),
        _ => (127, &length[..]),
    };
    [&[first, second], digits, payload].iter().for_each(|part| out.extend_from_slice(part));
}
