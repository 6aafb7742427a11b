//! The output of a context, with the replies in it; see [`crate::fuzz`].

use super::protocol::{Item, Splitter};
use crate::fuzz_target::{Target, in_pieces, streams};

pub(crate) const TARGETS: &[Target] = &[Target {
    name: "interpreter",
    run,
    samples: || streams([b"out\xffm\x01\x06\0\x04\0\0\0doput\xffm\x02\x02\0ne\xff"]),
}];

/// How the stream is cut makes no difference.
fn run(input: &[u8]) {
    fn split<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> (Vec<u8>, Vec<(usize, Item)>) {
        let (mut splitter, mut output, mut replies) =
            (Splitter::new(b"\xffm".into()), Vec::new(), Vec::new());
        for item in pieces.flat_map(|piece| splitter.push(piece)) {
            match item {
                Item::Output(bytes) => output.extend(bytes),
                reply => replies.push((output.len(), reply)),
            }
        }
        ([output, splitter.finish()].concat(), replies)
    }
    let (stream, pieces) = in_pieces(input);
    assert_eq!(split(pieces), split([stream].into_iter()));
}
