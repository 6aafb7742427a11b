//! A container's stdin and stdout, as the stream to its guest.

use std::io;

use futures_util::StreamExt;
use tokio_util::bytes::BytesMut;
use tokio_util::codec::{Decoder, FramedRead};
use tokio_util::io::StreamReader;

use super::engine::Engine;
use crate::error::Result;
use crate::link::{Reader, Writer};

const HEADER_BYTES: usize = 8;
/// The engines send at most some tens of KiB at a time.
const MAX_FRAME_BYTES: usize = 16 << 20;
const STDOUT: u8 = 1;

pub(super) async fn attach(engine: &Engine, name: &str) -> Result<(Reader, Writer)> {
    // Podman looks for ctrl-p ctrl-q even without a terminal, and would hold back or swallow those bytes.
    let target =
        format!("/containers/{name}/attach?stream=true&stdin=true&stdout=true&stderr=true&detachKeys=");
    let attached = engine.api.upgrade(&target).await;
    let attached = attached.map_err(|error| engine.failed("attach to the container", error))?;
    let ((output, input), engine) = (tokio::io::split(attached), engine.kind.name());
    let frames = FramedRead::new(output, Frames).map(move |frame| match frame {
        Ok(Frame::Stdout(bytes)) => Ok(bytes),
        // The guest writes nothing there, so this is the runtime's word on why it cannot run.
        Ok(Frame::Other(words)) => {
            Err(io::Error::other(format!("{engine} says: {:.300}", String::from_utf8_lossy(&words).trim())))
        }
        Err(error) => Err(io::Error::other(format!("the connection to {engine} broke: {error}"))),
    });
    let end =
        futures_util::stream::iter([Err(io::Error::other("its container was stopped, or its engine was"))]);
    Ok((Box::new(StreamReader::new(frames.chain(end))), Box::new(input)))
}

enum Frame {
    Stdout(BytesMut),
    Other(BytesMut),
}

/// Each starts with its stream's number, three zeros, and its length.
struct Frames;

impl Decoder for Frames {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, received: &mut BytesMut) -> io::Result<Option<Frame>> {
        let (stream, length) = match received[..] {
            // An engine's own complaint may come without a frame.
            [4..=u8::MAX, ..] => return Ok(Some(Frame::Other(received.split()))),
            [stream, _, _, _, a, b, c, d, ..] => (stream, u32::from_be_bytes([a, b, c, d]) as usize),
            _ => return Ok(None),
        };
        if length > MAX_FRAME_BYTES {
            return Err(io::Error::other(format!(
                "a frame is over the limit of {} MiB",
                MAX_FRAME_BYTES >> 20
            )));
        }
        if received.len() < HEADER_BYTES + length {
            received.reserve(HEADER_BYTES + length - received.len());
            return Ok(None);
        }
        let payload = received.split_to(HEADER_BYTES + length).split_off(HEADER_BYTES);
        Ok(Some(if stream == STDOUT { Frame::Stdout(payload) } else { Frame::Other(payload) }))
    }
}
