//! Reads a text file that an operator has written.

use std::io::Read;
use std::path::Path;

use crate::error::{Error, Result, describe};

pub(crate) const MAX_TEXT_BYTES: u64 = 1 << 20;

/// Reads a file of settings, which `flag` named. Its lines may end in any system's way.
pub(crate) fn read_text(flag: &str, path: &Path) -> Result<String> {
    let failed = |cause: &str| Error::invalid(format!("{flag} {}: {cause}", path.display()));
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| failed(&describe(&error)).advise("name a file that can be read"))?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        return Err(failed("the file is larger than the limit of 1 MiB"));
    }
    decode_text(flag, path, &bytes)
}

/// The same, for a file that has been read.
pub(crate) fn decode_text(flag: &str, path: &Path, bytes: &[u8]) -> Result<String> {
    let failed = || {
        Error::invalid(format!("{flag} {}: the file is not UTF-8; save it in that encoding", path.display()))
    };
    let text = decode(bytes).ok_or_else(failed)?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Takes what Windows editors save, too: a byte-order mark, or UTF-16 with one.
pub(crate) fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| match rest.as_chunks() {
        (pairs, []) => {
            char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>().ok()
        }
        _ => None,
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
}
