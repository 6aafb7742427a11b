//! The framing of clients' requests: JSON-RPC's lines, and Connect's frames.

use crate::fuzz_target::Target;

pub(super) const TARGETS: &[Target] = &[
    #[cfg(feature = "mcp")]
    Target { name: "json-rpc", run: lines::run, samples: lines::samples },
    #[cfg(any(feature = "serve", feature = "e2b"))]
    Target { name: "connect", run: frames::run, samples: frames::samples },
];

#[cfg(feature = "mcp")]
mod lines {
    use crate::fuzz_target::{block_on, in_pieces, streams};
    use crate::server::rpc::framing;

    /// Every line that is not blank comes out, and is a message or gets an error with a usable id.
    pub fn run(input: &[u8]) {
        let (stream, mut pieces) = in_pieces(input);
        let mut reader = tokio::io::BufReader::with_capacity(pieces.next().map_or(1, <[u8]>::len), stream);
        let mut expected = stream.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
        block_on(async {
            while let Some(Ok(line)) = framing::read_line(&mut reader).await.unwrap() {
                assert_eq!(Some(&line[..]), expected.next());
                if let Err(reply) = framing::parse(&line) {
                    let id = &reply["id"];
                    assert!(
                        reply["error"]["code"].is_i64() && (id.is_null() || id.is_string() || id.is_number())
                    );
                }
            }
        });
        assert_eq!(expected.next(), None);
    }

    pub fn samples() -> Vec<Vec<u8>> {
        let deep = format!(r#"{{"id": "a", "params": {}{}}}"#, "[".repeat(130), "]".repeat(130));
        streams(["{\"id\": 1, \"method\": \"ping\"}\r\n\n{\"id\": 2, \"text\": \"\\ud800\"}\n", &deep])
    }
}

#[cfg(any(feature = "serve", feature = "e2b"))]
mod frames {
    use serde::de::DeserializeOwned;
    use serde_json::json;

    use crate::e2b_wire::connect::{self, Code, Decoder, Frame};
    use crate::e2b_wire::process::{Start, StreamInput, Update};
    use crate::fuzz_target::{in_pieces, streams};

    /// The frames up to the first fault, and whether there was one.
    fn decode<'a, T: DeserializeOwned>(pieces: impl Iterator<Item = &'a [u8]>) -> (Vec<Frame<T>>, bool) {
        let (mut decoder, mut frames) = (Decoder::new(1024), Vec::new());
        for piece in pieces {
            decoder.feed(piece);
            while let Some(frame) = decoder.next().transpose() {
                let Ok(frame) = frame else { return (frames, true) };
                frames.push(frame);
            }
        }
        (frames, false)
    }

    /// How a stream is cut makes no difference.
    pub fn run(input: &[u8]) {
        fn check<T: DeserializeOwned + PartialEq + std::fmt::Debug>(input: &[u8]) {
            let (stream, pieces) = in_pieces(input);
            assert_eq!(decode::<T>(pieces), decode([stream].into_iter()));
        }
        check::<Start>(input);
        check::<StreamInput>(input);
        check::<Update>(input);
    }

    pub fn samples() -> Vec<Vec<u8>> {
        let messages = [
            json!({"process": {"cmd": "sh", "args": ["-c"], "envs": {"A": "b"}}, "pty": {"size": {"cols": 1}}}),
            json!({"data": {"input": {"stdin": "YQ=="}}}),
            json!({"event": {"data": {"stdout": "_-8"}}}),
        ];
        let end = connect::end(Some(Code::NotFound.because("gone")));
        streams(messages.map(|message| [connect::message(&message), end.clone()].concat()))
    }
}
