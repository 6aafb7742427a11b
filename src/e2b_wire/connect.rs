//! The Connect protocol with its JSON codec: errors, and the frames of a stream.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::messages;
use crate::json_limit::{TOO_MANY_VALUES, has_too_many_values};

pub const STREAM_TYPE: &str = "application/connect+json";
const END_OF_STREAM: u8 = 2;

messages! {
    /// The body of a failed call, and the `error` of a stream's last frame.
    pub struct Failure {
        pub code: Code,
        pub message: String,
    }

    pub struct End {
        #[serde(skip_serializing_if = "Option::is_none")]
        pub error: Option<Failure>,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidArgument,
    DeadlineExceeded,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    ResourceExhausted,
    FailedPrecondition,
    Unimplemented,
    Internal,
    Unavailable,
    DataLoss,
    Unauthenticated,
    #[default]
    #[serde(other)]
    Unknown,
}

impl Code {
    pub fn because(self, message: impl ToString) -> Failure {
        Failure { code: self, message: message.to_string() }
    }

    pub fn http_status(self) -> u16 {
        match self {
            Self::InvalidArgument | Self::FailedPrecondition => 400,
            Self::Unauthenticated => 401,
            Self::PermissionDenied => 403,
            Self::NotFound => 404,
            Self::AlreadyExists => 409,
            Self::ResourceExhausted => 429,
            Self::Internal | Self::DataLoss | Self::Unknown => 500,
            Self::Unimplemented => 501,
            Self::Unavailable => 503,
            Self::DeadlineExceeded => 504,
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Frame<T> {
    Message(T),
    End(Option<Failure>),
}

fn encode(flags: u8, value: &impl Serialize) -> Vec<u8> {
    let mut frame = vec![flags, 0, 0, 0, 0];
    // Only a map whose keys are not strings could fail.
    let _ = serde_json::to_writer(&mut frame, value);
    with_length(frame)
}

/// Completes a frame that has room for its flags and its length, and then its JSON.
pub(super) fn with_length(mut frame: Vec<u8>) -> Vec<u8> {
    let length = (frame.len() - 5) as u32;
    frame[1..5].copy_from_slice(&length.to_be_bytes());
    frame
}

pub fn message(value: &impl Serialize) -> Vec<u8> {
    encode(0, value)
}

/// The last frame of a response.
pub fn end(error: Option<Failure>) -> Vec<u8> {
    encode(END_OF_STREAM, &End { error })
}

/// Takes the frames out of a stream that arrives in pieces.
pub struct Decoder {
    received: Vec<u8>,
    limit: usize,
}

impl Decoder {
    /// `limit` is the most bytes that a frame may have.
    pub fn new(limit: usize) -> Self {
        Self { received: Vec::new(), limit }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.received.extend_from_slice(bytes);
    }

    /// Whether a part of a frame has arrived.
    pub fn is_mid_frame(&self) -> bool {
        !self.received.is_empty()
    }

    /// The next frame, if all of it is here.
    pub fn next<T: DeserializeOwned>(&mut self) -> Result<Option<Frame<T>>, Failure> {
        let Some((&[flags, a, b, c, d], rest)) = self.received.split_first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        if length > self.limit {
            return Err(
                Code::InvalidArgument.because(format!("a message is at most {} MiB", self.limit >> 20))
            );
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        if has_too_many_values(body) {
            return Err(Code::InvalidArgument.because(TOO_MANY_VALUES));
        }
        let frame = match flags {
            0 => serde_json::from_slice(body).map(Frame::Message),
            END_OF_STREAM => serde_json::from_slice(body).map(|end: End| Frame::End(end.error)),
            _ => return Err(Code::Unimplemented.because("compressed messages are not supported")),
        };
        self.received.drain(..5 + length);
        frame
            .map(Some)
            .map_err(|error| Code::InvalidArgument.because(format!("a message is malformed: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_any_cut() {
        let failure = Code::NotFound.because("gone");
        let stream = [message(&7), end(Some(failure.clone()))].concat();
        for size in 1..=stream.len() {
            let (mut decoder, mut frames) = (Decoder::new(100), Vec::new());
            for piece in stream.chunks(size) {
                decoder.feed(piece);
                frames.extend(std::iter::from_fn(|| decoder.next::<u8>().unwrap()));
            }
            assert_eq!(frames, [Frame::Message(7), Frame::End(Some(failure.clone()))]);
        }
    }

    #[test]
    fn a_long_frame_is_refused_before_it_arrives() {
        let mut decoder = Decoder::new(100);
        decoder.feed(&[0, 0, 0, 0, 101]);
        assert!(decoder.next::<u8>().is_err());
    }
}
