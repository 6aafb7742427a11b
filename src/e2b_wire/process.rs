//! The messages of `process.Process`.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::Simd;
use base64::engine::general_purpose::{PAD, STANDARD, STANDARD_NO_PAD};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Empty, connect, messages};

pub const SERVICE: &str = "/process.Process/";

messages! {
    pub struct Config {
        pub cmd: String,
        pub args: Vec<String>,
        pub envs: BTreeMap<String, String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub cwd: Option<String>,
    }

    pub struct Pty {
        pub size: Size,
    }

    pub struct Size {
        pub cols: u16,
        pub rows: u16,
    }

    pub struct Start {
        pub process: Config,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub pty: Option<Pty>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub tag: Option<String>,
        /// Missing means true.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub stdin: Option<bool>,
    }

    pub enum Selector {
        Pid(u32),
        Tag(String),
    }

    /// The request of `Connect` and `CloseStdin`, and with its other field of `Update`, `SendInput` and
    /// `SendSignal`.
    pub struct Target {
        pub process: Option<Selector>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub pty: Option<Pty>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub input: Option<Input>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub signal: Option<Signal>,
    }

    pub enum Input {
        Stdin(Bytes),
        Pty(Bytes),
    }

    pub enum Signal {
        #[serde(rename = "SIGNAL_SIGTERM")]
        Terminate,
        #[serde(rename = "SIGNAL_SIGKILL")]
        Kill,
    }

    pub enum StreamInput {
        Start { process: Selector },
        Data { input: Input },
        Keepalive(Empty),
    }

    pub struct List {
        pub processes: Vec<Info>,
    }

    pub struct Info {
        pub config: Config,
        pub pid: u32,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub tag: Option<String>,
    }

    /// A message of the responses to `Start` and `Connect`.
    pub struct Update {
        pub event: Option<Event>,
    }

    pub enum Event {
        Start { pid: u32 },
        Data(Output),
        End(End),
        Keepalive(Empty),
    }

    pub enum Output {
        Stdout(Bytes),
        Stderr(Bytes),
        Pty(Bytes),
    }

    pub struct End {
        /// -1 after a signal.
        pub exit_code: i32,
        pub exited: bool,
        pub status: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub error: Option<String>,
    }
}

impl Output {
    /// The frame of an [`Update`] with this output. Base64 needs no escaping, and serde's search for what does would
    /// take most of the time that a flood costs.
    pub fn frame(&self) -> Vec<u8> {
        let (name, Bytes(bytes)) = match self {
            Self::Stdout(bytes) => ("stdout", bytes),
            Self::Stderr(bytes) => ("stderr", bytes),
            Self::Pty(bytes) => ("pty", bytes),
        };
        let (mut frame, end) =
            (["\0\0\0\0\0", r#"{"event":{"data":{""#, name, r#"":""#].concat().into_bytes(), br#""}}}"#);
        let (start, length) = (frame.len(), bytes.len().div_ceil(3) * 4);
        frame.reserve_exact(length + end.len());
        frame.resize(start + length, 0);
        // That fails only for lack of room.
        let _ = Simd::standard(PAD).encode_slice(bytes, &mut frame[start..]);
        frame.extend_from_slice(end);
        connect::with_length(frame)
    }
}

/// Base64 on the wire, of either alphabet.
#[derive(Clone, Debug, PartialEq)]
pub struct Bytes(pub Vec<u8>);

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let text = text.trim_end_matches('=');
        let url_safe = |_| base64::engine::general_purpose::URL_SAFE_NO_PAD.decode(text);
        STANDARD_NO_PAD.decode(text).or_else(url_safe).map(Self).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_frame_of_output_is_the_one_that_serde_makes() {
        for length in (0..300).chain([1 << 16]) {
            let bytes = Bytes((0..length).map(|at: usize| (at * 7) as u8).collect());
            for output in [Output::Stdout, Output::Stderr, Output::Pty].map(|kind| kind(bytes.clone())) {
                let frame = output.frame();
                assert_eq!(frame, connect::message(&Update { event: Some(Event::Data(output)) }));
            }
        }
    }
}
