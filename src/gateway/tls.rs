//! Finds the site that a TLS ClientHello names.

pub(super) const HANDSHAKE: u8 = 0x16;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: [u8; 2] = [0, 0];

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Hello {
    Incomplete,
    Malformed,
    /// Every name that it holds, since servers differ in which of several they go by.
    Names(Vec<Vec<u8>>),
}

/// Whether a stream that starts so is TLS. `None` until there are enough bytes to tell.
pub(super) fn recognise(start: &[u8]) -> Option<bool> {
    match start {
        [] | [0x14..=0x18] => None,
        // Some servers take any low version, or let other records come before the hello.
        [HANDSHAKE, 0..0x10, ..] | [0x14..=0x18, 3, ..] => Some(true),
        _ => Some(false),
    }
}

/// Reads a hello from the start of a stream, in however many records it comes.
pub(super) fn read_hello(mut stream: &[u8]) -> Hello {
    let mut handshake = Vec::new();
    loop {
        let Some([kind, ..]) = stream.split_off(..3) else { return Hello::Incomplete };
        if *kind != HANDSHAKE {
            return Hello::Malformed;
        }
        let Some(record) = counted(&mut stream, 2) else { return Hello::Incomplete };
        handshake.extend_from_slice(record);
        let Some((kind, mut message)) = handshake.split_first() else { return Hello::Malformed };
        if *kind != CLIENT_HELLO {
            return Hello::Malformed;
        }
        if let Some(body) = counted(&mut message, 3) {
            return names(body).map_or(Hello::Malformed, Hello::Names);
        }
    }
}

/// Takes a length of `width` bytes, and then that many bytes.
fn counted<'a>(input: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = input.split_off(..width)?.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
    input.split_off(..length)
}

fn names(mut hello: &[u8]) -> Option<Vec<Vec<u8>>> {
    // The version and the random bytes; then the session id, the ciphers and the compressions.
    hello.split_off(..34)?;
    [1, 2, 1].into_iter().try_for_each(|width| counted(&mut hello, width).map(drop))?;
    let mut extensions = if hello.is_empty() { hello } else { counted(&mut hello, 2)? };
    let mut names = Vec::new();
    while !extensions.is_empty() {
        let (kind, mut body) = (extensions.split_off(..2)?, counted(&mut extensions, 2)?);
        let mut list =
            if kind == SERVER_NAME { counted(&mut body, 2).filter(|_| body.is_empty())? } else { &[] };
        while list.split_off_first().is_some() {
            names.push(counted(&mut list, 2)?.to_vec());
        }
    }
    hello.is_empty().then_some(names)
}

#[cfg(any(test, fuzzing))]
pub(super) fn sample_hello(name: &str, record_bytes: usize) -> Vec<u8> {
    let count =
        |width: usize, body: &[u8]| [&body.len().to_be_bytes()[size_of::<usize>() - width..], body].concat();
    let entry = [&[0], &count(2, name.as_bytes())[..]].concat();
    let extensions = [&[0, 43, 0, 1, 9], &SERVER_NAME[..], &count(2, &count(2, &entry))].concat();
    let body = [&[3; 34], &[0, 0, 2, 0x13, 1, 1, 0][..], &count(2, &extensions)].concat();
    let message = [&[CLIENT_HELLO], &count(3, &body)[..]].concat();
    message
        .chunks(record_bytes)
        .flat_map(|piece| [&[HANDSHAKE, 3, 1], &count(2, piece)[..]].concat())
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_name_is_found_in_any_records_and_never_early(record_bytes in 1usize..100, cut: prop::sample::Index) {
            let hello = sample_hello("a.example", record_bytes);
            prop_assert_eq!(read_hello(&hello[..cut.index(hello.len())]), Hello::Incomplete);
            prop_assert_eq!(read_hello(&hello), Hello::Names(vec![b"a.example".to_vec()]));
        }

        #[test]
        fn a_damaged_hello_yields_only_bytes_that_it_holds(at: prop::sample::Index, byte: u8) {
            let mut hello = sample_hello("a.example", 1000);
            *at.get_mut(&mut hello) = byte;
            if let Hello::Names(names) = read_hello(&hello) {
                prop_assert!(names.iter().all(|name| memchr::memmem::find(&hello, name).is_some()));
            }
        }
    }
}
