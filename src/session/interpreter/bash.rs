//! A cell as `driver.sh` takes it, since bash cannot read the lengths of other languages' requests.
//!
//! `set -e` and `set -x` hold for their cell alone.

use std::ffi::OsStr;

use super::cell::{Cell, Source};
use crate::error::{Error, Result};

pub(super) fn check(cell: &Cell) -> Result<()> {
    for name in cell.env.iter().map(|(name, _)| name.to_string_lossy()) {
        if name.starts_with(|it: char| it.is_ascii_digit())
            || !name.bytes().all(|it| it == b'_' || it.is_ascii_alphanumeric())
        {
            return Err(Error::invalid(format!("bash cannot have a variable named {name:.64?}")));
        }
    }
    match &cell.source {
        Source::Code(code) if code.contains('\0') => Err(Error::invalid("a cell of bash cannot hold NUL")),
        _ => Ok(()),
    }
}

fn quoted(word: impl AsRef<OsStr>) -> Vec<u8> {
    let parts: Vec<_> = word.as_ref().as_encoded_bytes().split(|byte| *byte == b'\'').collect();
    [b"'", &parts.join(&br"'\''"[..])[..], b"' "].concat()
}

pub(super) fn request(cell: &Cell) -> Vec<u8> {
    let (file, code) = match &cell.source {
        Source::Code(code) => (quoted("/dev/fd/63"), code.trim_start_matches('\u{feff}')),
        Source::Path(path) => (quoted(path), ""),
    };
    let mut request = Vec::new();
    for (name, value) in &cell.env {
        request.extend([name.as_encoded_bytes(), b"=", &quoted(value)].concat());
    }
    request.extend([b"source ", &file[..]].concat());
    request.extend(cell.args.iter().flat_map(quoted));
    request.extend([b"\0", code.as_bytes(), b"\0"].concat());
    request
}
