//! Scrubs a response on its way to the sandbox, or refuses one that cannot be scrubbed.

use std::io;
use std::sync::{Arc, Mutex};

use async_compression::tokio::bufread::{GzipDecoder, ZlibDecoder};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body as _, Bytes, Frame, Incoming};
use hyper::header::{self, HeaderMap};
use hyper::http::response::Parts;
use hyper::{Response, StatusCode, Version};
use tokio_util::io::{ReaderStream, StreamReader};

use super::request::{items, remove_hop_by_hop};
use super::scrub::{Needles, Scrubber};
use crate::guest::wire::CHUNK;
use crate::sync::lock;

pub(super) type Body = UnsyncBoxBody<Bytes, io::Error>;
type Chunks = BoxStream<'static, io::Result<Bytes>>;
type Trailers = Arc<Mutex<Option<HeaderMap>>>;

/// `on_fault` hears why a body was cut. The error says why the whole response is withheld.
pub(super) fn for_sandbox(
    response: Response<Incoming>,
    needles: Arc<Needles>,
    on_fault: impl Fn(&str) + Send + 'static,
) -> Result<Response<Body>, String> {
    let (mut head, body) = response.into_parts();
    let transfer_codings = items(&head.headers, header::TRANSFER_ENCODING);
    if transfer_codings.iter().any(|coding| coding != "chunked") {
        return Err("the response has a transfer coding other than chunked".into());
    }
    if !transfer_codings.is_empty() {
        head.headers.remove(header::CONTENT_LENGTH);
    }
    let codings = items(&head.headers, header::CONTENT_ENCODING);
    let is_part = head.status == StatusCode::PARTIAL_CONTENT;
    let version = std::mem::replace(&mut head.version, Version::HTTP_11);
    remove_hop_by_hop(&mut head.headers);
    // It would send the client to a port, or a protocol, that is not opened.
    head.headers.remove(header::ALT_SVC);
    if !needles.is_empty() {
        head.extensions.remove::<hyper::ext::ReasonPhrase>();
        head.headers.remove(header::ACCEPT_RANGES);
        needles.scrub_headers(&mut head.headers);
    }
    if needles.is_empty() || body.is_end_stream() {
        return Ok(Response::from_parts(head, body.map_err(io::Error::other).boxed_unsync()));
    }
    if is_part {
        return Err("the response is a range, in which a part of a secret could not be recognised".into());
    }
    let envelopes = has_envelopes(&head, version).then(Envelopes::default);
    let (chunks, trailers) = split(body);
    let chunks = decoded(chunks, &codings, &mut head.headers)?;
    if !needles.keep_length() && envelopes.is_none() {
        head.headers.remove(header::CONTENT_LENGTH);
    }
    let scrubber = Scrubber::new(needles.clone(), envelopes.is_some());
    let last = stream::once(async move {
        let mut trailers = lock(&trailers).take()?;
        needles.scrub_headers(&mut trailers);
        Some(Ok(Frame::trailers(trailers)))
    });
    let frames =
        scrubbed(chunks, scrubber, envelopes).map_ok(Frame::data).chain(last.filter_map(std::future::ready));
    let frames = frames.inspect_err(move |error| {
        if error.kind() == io::ErrorKind::InvalidData {
            on_fault(&error.to_string());
        }
    });
    Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
}

/// The trailers are there once the chunks have ended.
fn split(body: Incoming) -> (Chunks, Trailers) {
    let trailers = Trailers::default();
    let place = trailers.clone();
    let chunks = BodyStream::new(body.map_err(io::Error::other)).map_ok(move |frame| {
        frame.into_data().unwrap_or_else(|frame| {
            *lock(&place) = frame.into_trailers().ok();
            Bytes::new()
        })
    });
    (Box::pin(chunks), trailers)
}

/// No encoding was asked for, but a server may use one all the same.
fn decoded(chunks: Chunks, codings: &[String], headers: &mut HeaderMap) -> Result<Chunks, String> {
    let codings = Vec::from_iter(codings.iter().map(String::as_str).filter(|it| *it != "identity"));
    let chunks: Chunks = match codings[..] {
        [] => return Ok(chunks),
        ["gzip" | "x-gzip"] => {
            let mut decoder = GzipDecoder::new(StreamReader::new(chunks));
            decoder.multiple_members(true);
            Box::pin(ReaderStream::with_capacity(decoder, CHUNK))
        }
        ["deflate"] => {
            Box::pin(ReaderStream::with_capacity(ZlibDecoder::new(StreamReader::new(chunks)), CHUNK))
        }
        _ => return Err("the response has an encoding in which a secret could not be recognised".into()),
    };
    headers.remove(header::CONTENT_ENCODING);
    headers.remove(header::CONTENT_LENGTH);
    Ok(chunks)
}

/// What is held back when the stream fails is dropped: it may be the start of a value.
fn scrubbed(chunks: Chunks, mut scrubber: Scrubber, mut envelopes: Option<Envelopes>) -> Chunks {
    let (marked, mut has_failed) = (chunks.map(Some).chain(stream::iter([None])), false);
    let scrubbed = marked.map(move |chunk| {
        let ends_stream = chunk.is_none();
        let checked = chunk.unwrap_or(Ok(Bytes::new())).and_then(|chunk| {
            Ok((envelopes.as_mut().map_or(Ok(false), |it| it.ends_message(&chunk))?, chunk))
        });
        has_failed |= checked.is_err();
        checked.map(|(ends_message, chunk)| match has_failed {
            true => Bytes::new(),
            false => scrubber.push(chunk, ends_stream || ends_message),
        })
    });
    Box::pin(scrubbed.try_filter(|chunk| std::future::ready(!chunk.is_empty())))
}

fn has_envelopes(head: &Parts, version: Version) -> bool {
    let kind = head.headers.get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let kind = kind.split(['+', ';']).next().unwrap_or_default();
    version == Version::HTTP_2 && ["application/grpc", "application/connect"].contains(&kind)
}

/// Follows gRPC's messages. A client may wait for the whole of one, so none is held back at its end.
#[derive(Default)]
pub(super) struct Envelopes {
    /// A byte of flags and four of length, as far as they have come.
    prefix: Vec<u8>,
    left: usize,
}

impl Envelopes {
    pub fn ends_message(&mut self, mut chunk: &[u8]) -> io::Result<bool> {
        const END_OF_STREAM: u8 = 2;
        loop {
            let skipped = self.left.min(chunk.len());
            self.left -= skipped;
            let Some((byte, rest)) = chunk[skipped..].split_first() else {
                return Ok(self.left == 0 && self.prefix.is_empty());
            };
            chunk = rest;
            self.prefix.push(*byte);
            match self.prefix[..] {
                [flags] if flags & !END_OF_STREAM != 0 => {
                    return Err(io::Error::new(io::ErrorKind::InvalidData, "a gRPC message is compressed"));
                }
                [_, a, b, c, d] => {
                    (self.left, self.prefix) = (u32::from_be_bytes([a, b, c, d]) as usize, Vec::new())
                }
                _ => {}
            }
        }
    }
}
